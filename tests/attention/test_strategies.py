"""Every strategy with every order, mask and option, and the faults that such code is prone to."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp import TokenOrder, attention
from tests.cases import NAMES, Case, assert_close, cpu_mesh, outputs_and_gradients
from tests.grids import grid
from tests.instruments.attention_memory import temporary_bytes

STRATEGIES = ["ring", "all_gather", "ulysses", "hierarchical", "halo", "split_kv"]
ORDERS = ["natural", "contiguous", "zigzag", "striped", "dealt"]
PAIRS = list(itertools.product([*STRATEGIES[:-1], "auto", "split_kv"], ORDERS))


def in_order(kind, devices):
    """`attention` on tokens that were reordered before the call and are restored after it."""
    if kind == "natural":
        return attention

    def attend(q, k, v, **options):
        def order(x, side):
            if kind != "dealt":
                return getattr(TokenOrder, kind)(x.shape[1], devices)
            ids = options["segment_ids"][side] if options["segment_ids"] else np.zeros(x.shape[:2], int)
            mask = {name: options[name] for name in ("is_causal", "local_window_size")}
            if q.shape[1] == k.shape[1]:
                mask |= {name: options.get(name) for name in ("key_range", "query_range")}
            return TokenOrder.dealt(ids, devices, **mask)

        q, (k, v) = order(q, 0).reorder(q), map(order(k, 1).reorder, (k, v))
        return tuple(x.restore() for x in attention(q, k, v, **options))

    return attend


@pytest.mark.parametrize("seed", grid(range(70), quick=[2, 8, 14, 15, 21], in_ci=[4, 5, 11, 17, 22, 23, 29, 34]))
def test_generated_cases(seed):
    """Each strategy meets each order twice, on 1 to 8 devices."""
    check_generated(seed, Case.generated(100 + seed + seed // 5, max_length=80))


@pytest.mark.parametrize("seed", grid(range(70), quick=[0, 14, 30], in_ci=[5, 15, 22]))
def test_generated_cases_with_ranges(seed, monkeypatch):
    monkeypatch.setattr("jaxcp.attn.balance._TILE_SIZES", (2, 1))  # so that such short rows are dealt too
    ranges = ("kKqQ", "K", "kKqQ", "Q", "kK", "qQ", "kq", "KQ")[seed % 8]
    check_generated(seed, replace(Case.generated(300 + seed + seed // 5, max_length=80), ranges=ranges))


def check_generated(seed, case):
    rng, (strategy, order) = np.random.default_rng(seed), PAIRS[seed % len(PAIRS)]
    devices = int(rng.choice([1, 2, 3, 4, 4, 5, 6, 6, 7, 8, 8]))
    options = {"mesh": cpu_mesh(devices), "strategy": strategy}
    if strategy == "hierarchical":
        sizes = [size for size in range(2, devices) if devices % size == 0]
        options["ulysses_size"] = int(rng.choice(sizes)) if sizes else None
    if strategy == "halo":
        has_window = case.window is not None and (case.window[0] is not None or (case.window[1] and not case.is_causal))
        if order in ("striped", "dealt") or not has_window:
            with pytest.raises(ValueError, match=r"strategy='halo' needs a (window|token's neighbours)"):
                case.check(case.bound(in_order(order, devices), **options))
            order = "zigzag" if order in ("striped", "dealt") else order
            case = replace(case, window=tuple(rng.integers(0, 30, 2).tolist()))
    case.check(case.bound(in_order(order, devices), **options))


def on(devices, strategy, reach=1000):
    """The halo gets a window that hides nothing, unless a test sets its own."""
    options = {"mesh": cpu_mesh(devices), "strategy": strategy}
    if strategy == "hierarchical":
        options["ulysses_size"] = min(devices, 2)
    return options | ({"local_window_size": reach} if strategy == "halo" else {})


def each_strategy(*quick, in_ci):
    return pytest.mark.parametrize("strategy", grid(STRATEGIES, quick=quick, in_ci=[in_ci]))


@each_strategy("hierarchical", in_ci="ring")
def test_the_pallas_kernel_with_every_option(strategy):
    options = {"packed": True, "window": (30, 0), "soft_cap": 3.0, "alibi": True, "sinks": True, "dropout": 0.2}
    case = Case(batch=1, length=50, bias="qk", **options)
    case.check(case.bound(attention, **on(4, strategy, reach=(30, 0)), implementation="pallas"))


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("ranges", ["", "kKqQ"])
def test_the_default_kernel_on_all_gpus(strategy, ranges):
    case = Case(length=1500, dim=128, packed=True, window=(700, 0), dtype="bfloat16", ranges=ranges)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("sequence",))
    case.check(case.bound(attention, mesh=mesh, strategy=strategy))


@pytest.mark.parametrize("strategy", ["ulysses", pytest.param("hierarchical", marks=pytest.mark.slow)])
def test_nine_query_and_three_key_heads_on_four_devices(strategy):
    case = Case(heads=9, kv_heads=3, alibi=True, bias="hk")
    case.check(case.bound(attention, **on(4, strategy)))


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
def test_a_halo_of_several_hops_on_both_sides(order):
    case = Case(length=40, is_causal=False, window=(19, 11), packed=True)
    case.check(case.bound(in_order(order, 5), mesh=cpu_mesh(5), strategy="halo"))


def probe(length, **options):
    """With q = 0 and v[j] = j, each output is the mean index of the keys that its token sees."""
    zeros = jnp.zeros((1, length, 1, 1))
    v = jnp.arange(length, dtype=jnp.float32).reshape(zeros.shape)
    return np.asarray(attention(zeros, zeros, v, is_causal=True, **options)).ravel()


@each_strategy("ring", in_ci="ulysses")
def test_no_remainder_is_dropped(strategy):
    for length, devices in [(698, 4), (7, 2), (1, 6)]:
        np.testing.assert_allclose(probe(length, **on(devices, strategy)), np.arange(length) / 2, rtol=1e-6)


@each_strategy("ring", "all_gather", in_ci="hierarchical")
def test_documents_do_not_see_each_other(strategy):
    out = probe(16, **on(2, strategy), segment_ids=np.repeat([[0, 1]], [5, 11], axis=1))
    np.testing.assert_allclose(out[[4, 5, 15]], [2, 5, 10], rtol=1e-6)


@each_strategy("ring", "halo", in_ci="all_gather")
def test_the_window_follows_the_original_order(strategy):
    for length, left, token, mean in [(64, 7, 63, 59.5), (32, 5, 28, 25.5)]:
        assert probe(length, **on(4, strategy) | {"local_window_size": (left, 0)})[token] == pytest.approx(mean)


@each_strategy("ulysses", in_ci="hierarchical")
def test_head_groups_are_not_scrambled(strategy):
    v = jnp.broadcast_to(jnp.arange(2.0)[:, None], (1, 8, 2, 1))
    out = attention(jnp.zeros((1, 8, 8, 1)), v, v, **on(4, strategy))
    np.testing.assert_allclose(out[0, :, :, 0], [[0, 0, 0, 0, 1, 1, 1, 1]] * 8)


@each_strategy("ring", in_ci="all_gather")
def test_padding_gives_zeros_whatever_it_holds(strategy):
    ids = np.array([[0] * 4 + [1] * 4 + [2] * 4 + [-1] * 4, [-7] * 16])
    case = Case(length=16, sinks=True)
    attend = case.bound(attention, **on(4, strategy), segment_ids=ids)
    inputs, cotangents = case.arrays()
    clean = outputs_and_gradients(attend, inputs, cotangents)
    for x in (*inputs[:3], *cotangents):
        x[ids < 0] = np.nan
    out, lse, *gradients = map(np.asarray, outputs_and_gradients(attend, inputs, cotangents))

    assert_close((out, lse, *gradients), clean, 0, [*NAMES, "sinks"])
    assert np.isneginf(lse[ids < 0]).all()
    assert np.isfinite(lse[ids >= 0]).all()
    assert not any(x[ids < 0].any() for x in (out, *gradients[:3]))


@each_strategy("ring", in_ci="halo")
def test_the_merge_survives_logits_that_lie_far_apart(strategy):
    case = Case(length=16, is_causal=False, scale=1.0)
    (q, k, v), cotangents = case.arrays()
    q[..., 0], k[..., 0] = 10, 0
    k[:, 4:8, :, 0] = 10
    ours = case.bound(attention, **on(4, strategy))
    assert_close(*(outputs_and_gradients(attend, (q, k, v), cotangents) for attend in (ours, case.dense)), 1e-4)


@each_strategy("ring", in_ci="halo")
def test_gradients_come_home_from_a_loss_on_the_last_token_with_its_own_scale(strategy):
    case = Case(length=32, scale=0.3)
    inputs, (dout, dlse) = case.arrays()
    dout[:, :-1] = 0
    ours = case.bound(attention, **on(4, strategy))
    actual, expected = (outputs_and_gradients(attend, inputs, (dout, 0 * dlse)) for attend in (ours, case.dense))
    for name, got, wanted in zip(NAMES, actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5, err_msg=name)


@each_strategy("ring", in_ci="all_gather")
def test_bfloat16_error_does_not_grow_with_the_devices(strategy):
    case = Case(batch=1, length=256, dtype="bfloat16")
    expected = case.expected()

    def errors(devices):
        actual = outputs_and_gradients(case.bound(attention, **on(devices, strategy)), *case.arrays())
        out, lse, *gradients = (np.std(np.float32(a) - b) for a, b in zip(actual, expected, strict=True))
        assert lse < 1e-6  # it is never rounded to bfloat16
        return np.array([out, *gradients])

    assert (errors(16) <= 2 * errors(1)).all()


def test_dropout_is_even_and_independent_along_every_axis():
    size, rate = 128, 0.25
    zeros = jnp.zeros((2, size, 2, size))
    identity = jnp.broadcast_to(jnp.eye(size)[:, None], zeros.shape)
    keys = jax.random.key(0), jax.random.PRNGKey(1)
    weights = np.array([attention(zeros, zeros, identity, dropout_rate=rate, dropout_key=key) for key in keys])
    is_kept = weights > 0  # [random key, row, query, head, key]

    np.testing.assert_allclose(weights[is_kept], 1 / size / (1 - rate), rtol=1e-5)
    assert is_kept.mean() == pytest.approx(1 - rate, abs=0.005)
    for other in (*(np.roll(is_kept, 1, axis) for axis in range(5)), is_kept.swapaxes(2, 4)):
        assert abs(np.corrcoef(is_kept.ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.slow
def test_all_gather_holds_a_few_heads_of_the_sequence_and_keeps_none():
    length, heads = 32_768, 64
    all_keys_and_values = 2 * length * heads * 64 * 4
    assert temporary_bytes(16, length, "all_gather", heads) < 0.75 * all_keys_and_values
