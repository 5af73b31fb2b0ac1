"""The library under JAX's strict promotion, with 64-bit types, and with committed arrays."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcp
from jaxcp.attn import plan
from jaxcp.attn.kernels.mosaic.launch import MosaicKernel
from tests.cases import cpu_mesh
from tests.grids import grid

LENGTH = 8
Q, K, V = np.random.default_rng(0).standard_normal((3, 1, LENGTH, 2, 8), np.float32)
GATE, PER_HEAD = np.full((1, LENGTH, 2), 0.5, np.float32), np.float32([0.5, 0.25])
IDS = np.repeat([[0, 1]], LENGTH // 2, axis=1)


@contextlib.contextmanager
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def gradients(attend, *inputs):
    def loss(*inputs):
        return sum(jnp.square(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(attend(*inputs)))

    return jax.jit(jax.grad(loss, range(len(inputs))))


def with_every_option(q, k, v, per_head, bias, function=jaxcp.attention, **options):
    given = {"alibi_slopes": per_head, "sinks": per_head, "dropout_rate": 0.25, "dropout_key": jax.random.key(0)}
    given |= {} if bias is None else {"bias": bias}
    return function(q, k, v, **given, logits_soft_cap=5.0, is_causal=True, return_lse=True, **options)


def test_strict_promotion_gives_the_same_gradients():
    inputs, attend = (Q, K, V, PER_HEAD, Q[0, :, 0]), partial(with_every_option, segment_ids=IDS)
    expected = gradients(attend, *inputs)(*inputs)
    with strict():
        found = gradients(attend, *inputs)(*inputs)
    assert all(np.abs(x).max() > 0 for x in expected)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), found, expected)


def ordered(kind, q, k, v, **options):
    is_dealt = kind == "dealt"
    order = jaxcp.TokenOrder.dealt(IDS, 4, is_causal=True) if is_dealt else getattr(jaxcp.TokenOrder, kind)(LENGTH, 4)
    return [x.restore() for x in jaxcp.attention(*map(order.reorder, (q, k, v)), **options)]


def varlen(q, k, v, **options):
    return jaxcp.varlen_attention(q[0], k[0], v[0], jnp.array([0, 3, LENGTH]), **options)


def dynamic(q, k, v, **options):
    (microbatch,) = jaxcp.Scheduler(4, 4).plan([5, 3])
    return jaxcp.dynamic_attention(*(microbatch.take(x[0], 0) for x in (q, k, v)), microbatch, **options)


def deltanet(q, k, v, mesh, **_):
    gate, taps = q[..., 0], [q[0, :3]] * 3
    return jaxcp.gated_deltanet(q, k, v, -gate * gate, gate, mesh=mesh, segment_ids=IDS, convolution=taps)


def through_flax(q, k, v, mesh, bias, **_):
    return jaxcp.flax_attention_fn(mesh=mesh)(q, k, v, bias, mask=np.tri(LENGTH, dtype=bool))


WAYS = {
    "ring": ((LENGTH, LENGTH), {"strategy": "ring", "segment_ids": IDS}),
    "pallas": ((1, LENGTH), {"strategy": "ring", "implementation": "pallas"}),
    "pallas, dense bias": ((LENGTH, LENGTH), {"strategy": "ring", "implementation": "pallas"}),
    "fp8": ((LENGTH, 1), {"strategy": "ring", "quantize": "fp8"}),
    "pallas, fp8": (None, {"strategy": "all_gather", "quantize": "fp8", "implementation": "pallas"}),
    "all_gather": ((1, LENGTH), {"strategy": "all_gather"}),
    "hierarchical": (None, {"strategy": "hierarchical", "ulysses_size": 2}),
    "halo": (None, {"strategy": "halo", "local_window_size": 2}),
    "zigzag": ((LENGTH, LENGTH), {"function": partial(ordered, "zigzag"), "segment_ids": IDS}),
    "dealt": ((1, LENGTH), {"function": partial(ordered, "dealt"), "segment_ids": IDS}),
    "varlen": (None, {"function": varlen}),
    "dynamic": (None, {"function": dynamic}),
    "deltanet": (None, {"function": deltanet}),
    "flax": ((LENGTH, LENGTH), {"function": through_flax}),
}


@pytest.mark.parametrize("way", grid(WAYS, in_ci=["ring", "pallas, fp8", "dealt", "varlen", "dynamic", "deltanet"]))
def test_every_way_to_attend_traces_under_strict_promotion(way):
    """Both modes raise while tracing. In bfloat16, float32 options and sums meet values of another type."""
    bias_shape, options = WAYS[way]
    inputs = [*(x.astype(jnp.bfloat16) for x in (Q, K, V)), PER_HEAD, bias_shape and np.ones(bias_shape, jnp.bfloat16)]
    with strict():
        found = gradients(partial(with_every_option, mesh=cpu_mesh(4), **options), *inputs).eval_shape(*inputs)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(found)] == [(x.shape, x.dtype) for x in jax.tree.leaves(inputs)]


def test_the_default_kernel_of_an_h100_lowers_under_strict_promotion(monkeypatch):
    monkeypatch.setattr(plan, "choose_kernel", lambda *_: MosaicKernel((9, 0)))
    inputs = *(np.tile(x, 8).astype(jnp.bfloat16) for x in (Q, K, V)), PER_HEAD, np.ones((1, LENGTH), np.float32)
    with strict():
        lowered = gradients(with_every_option, *inputs).trace(*inputs).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("@mosaic_gpu") == 3


def in_zigzag_order(ids):
    order = jaxcp.TokenOrder.zigzag(LENGTH, 1)
    return jaxcp.attention(*map(order.reorder, (Q, K, V)), segment_ids=order.reorder(ids)).restore()


@pytest.mark.parametrize(
    "attend",
    [
        pytest.param(lambda ids: jaxcp.attention(Q, K, V, segment_ids=ids), id="plain"),
        pytest.param(lambda ids: jaxcp.attention(Q, K, V, segment_ids=(IDS, ids)), id="pair", marks=pytest.mark.slow),
        pytest.param(in_zigzag_order, id="ordered", marks=pytest.mark.slow),
        pytest.param(
            lambda ids: jaxcp.gated_deltanet(Q, K, V, -GATE, GATE, segment_ids=ids),
            id="deltanet",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_traced_ids_that_do_not_fit_int32_give_nan(attend):
    with jax.enable_x64():
        compiled = jax.jit(attend)
        assert np.isfinite(compiled(IDS)).all()
        assert np.isfinite(compiled(IDS * (2**31 - 1))).all()
        assert all(np.isnan(compiled(IDS * wide)).all() for wide in (2**32, 2**31, -(2**32)))


def test_traced_unsigned_ids_do_not_wrap_into_padding():
    compiled = jax.jit(lambda ids: jaxcp.attention(Q, K, V, segment_ids=ids))
    assert np.isfinite(compiled(np.uint32(IDS))).all()
    assert np.isnan(compiled(np.uint32(IDS << 31))).all()


@pytest.mark.parametrize(
    "attend",
    [
        pytest.param(lambda q, mesh: jaxcp.ring_attention(q, K, V, mesh=mesh), id="attention"),
        *(
            pytest.param(attend, id=name, marks=pytest.mark.slow)
            for name, attend in {
                "gradient": lambda q, mesh: jax.grad(lambda q: jaxcp.attention(q, K, V, mesh=mesh).sum())(q),
                "varlen": lambda q, mesh: varlen(q, K, V, mesh=mesh),
                "deltanet": lambda q, mesh: deltanet(q, K, V, mesh),
            }.items()
        ),
    ],
)
def test_an_array_that_is_committed_to_one_device_gets_a_remedy_that_works(attend):
    mesh, committed = cpu_mesh(2), jax.device_put(Q, jax.devices("cpu")[0])
    with pytest.raises(ValueError, match=r"jax.device_put\(x, jax.NamedSharding\(mesh, jax.P\(\)\)\)"):
        attend(committed, mesh)
    moved = jax.device_put(committed, jax.NamedSharding(mesh, jax.P()))
    np.testing.assert_allclose(attend(moved, mesh), attend(Q, mesh), atol=1e-6)
