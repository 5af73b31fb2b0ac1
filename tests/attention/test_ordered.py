import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp import TokenOrder, attention
from tests.cases import Case, cpu_mesh
from tests.instruments.balance import imbalance
from tests.instruments.corpus import standard_library_rows

IDS = np.array([[0] * 3 + [1] * 10, [0] * 9 + [1] * 4])
X = np.ones((2, 13, 1, 4), np.float32)


def dealt(ids):
    return TokenOrder.dealt(ids, 2, is_causal=True)


@pytest.mark.parametrize(
    ("order", "places"),
    [
        (TokenOrder.contiguous(7, 2), [0, 1, 2, 3, 4, 5, 6, -1]),
        (TokenOrder.zigzag(7, 2), [0, 1, 6, -1, 2, 3, 4, 5]),
        (TokenOrder.striped(7, 2), [0, 2, 4, 6, 1, 3, 5, -1]),
        # These tokens see 1, 2, 3, 4, 1, 2 and 1 keys, so each device gets 7 pairs.
        (dealt(np.array([[0, 0, 0, 0, 1, 1, 2]])), [3, 4, 5, -1, 0, 1, 2, 6]),
    ],
)
def test_reorder_and_restore(order, places):
    for tokens in (np.arange(7)[None], jnp.arange(7)[None]):
        ordered = order.reorder(tokens, fill=-1)
        assert isinstance(ordered.array, np.ndarray) == isinstance(tokens, np.ndarray)
        assert ordered.array.tolist() == [places]
        assert ordered.restore().tolist() == tokens.tolist()


def test_ordered_arrays_pass_through_the_callers_shard_map():
    case, tokens = Case(length=13, window=(4, 0), dropout=0.2), jax.P(None, "sequence")
    options = {name: value for name, value in case.options().items() if name != "segment_ids"}
    mapped = jax.shard_map(
        lambda q, k, v: attention(q, k, v, **options), mesh=cpu_mesh(2), in_specs=tokens, out_specs=tokens
    )
    case.check(lambda *qkv: tuple(x.restore() for x in mapped(*map(TokenOrder.zigzag(13, 2).reorder, qkv))))


def test_ordered_arrays_on_explicit_axes():
    case = Case(length=13, packed=True, bias="qk")
    mesh = jax.make_mesh((2,), ("sequence",), devices=jax.devices("cpu")[:2])

    def attend(*qkv, **options):
        split = jax.sharding.reshard(tuple(map(dealt(IDS).reorder, qkv)), jax.P(None, "sequence"))
        return tuple(x.restore() for x in attention(*split, **options))

    with jax.set_mesh(mesh):
        case.check(case.bound(attend))


def test_reordering_keeps_explicit_axes():
    mesh = jax.make_mesh((2, 2), ("data", "sequence"), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        x = jax.device_put(np.arange(16).reshape(2, 8), jax.P("data", "sequence"))
        ordered = TokenOrder.zigzag(8, 2).reorder(x)
        assert ordered.array.sharding.spec == ordered.restore().sharding.spec == x.sharding.spec


def test_one_shard_cannot_be_restored():
    tokens = jax.P(None, "sequence")
    with pytest.raises(ValueError, match="restore got 8 of a row's 13 tokens"):
        jax.shard_map(lambda x: x.restore(), mesh=cpu_mesh(2), in_specs=tokens, out_specs=tokens)(ZIGZAG)


ZIGZAG = TokenOrder.zigzag(13, 2).reorder(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": ZIGZAG.array}, "q is Ordered and k is a plain array"),
        ({"q": TokenOrder.striped(13, 2).reorder(X)}, "q is in striped order and k in zigzag order"),
        ({"v": TokenOrder.zigzag(14, 2).reorder(np.ones((2, 14, 1, 4), np.float32))}, "must be in one order"),
        ({"segment_ids": dealt(IDS).reorder(IDS)}, r"q \(zigzag, 13 .* and segment_ids \(dealt"),
        ({"segment_ids": TokenOrder.zigzag(13, 2).reorder(IDS).array}, r"must be \[batch, seq\] = \(2, 13\)"),
        ({"mesh": cpu_mesh(4)}, "q is ordered for 2 devices, but axis='sequence' has 4"),
        (dict.fromkeys("qkv", X) | {"segment_ids": dealt(IDS).reorder(IDS)}, "segment_ids is Ordered, but q"),
        (dict.fromkeys("qk", dealt(IDS).reorder(X)) | {"v": dealt(IDS[::-1]).reorder(X)}, "must be in one order"),
    ],
)
def test_a_mismatch_of_order_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**dict.fromkeys("qkv", ZIGZAG) | {"mesh": cpu_mesh(2)} | arguments)


def test_a_mismatch_that_only_the_running_program_can_see_gives_nan():
    attend = jax.jit(lambda k, v: attention(k, k, v, mesh=cpu_mesh(2)).restore())
    assert jnp.allclose(attend(dealt(IDS).reorder(X), dealt(IDS).reorder(X)), 1)
    assert jnp.isnan(attend(dealt(IDS).reorder(X), dealt(IDS[::-1]).reorder(X))).all()


def test_dealing_balances_long_tailed_rows_where_zigzag_does_not():
    ids = standard_library_rows(65_536, rows=16)
    for tile in (128, 512):
        assert imbalance(TokenOrder.dealt(ids, 8, is_causal=True), ids, tile)[0].max() <= 1.05
    assert imbalance(TokenOrder.zigzag(65_536, 8), ids)[0].max() > 1.2
