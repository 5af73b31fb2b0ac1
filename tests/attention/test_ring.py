"""`ring_attention` against dense attention, and against the faults that ring implementations are prone to."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.memory import temporary_bytes
from jaxcp import ring_attention
from jaxcp.api import sharded
from jaxcp.layout import zigzag_order
from tests.cases import NAMES, Case, assert_close, cpu_mesh, outputs_and_gradients


def on(devices, case, **options):
    return partial(ring_attention, mesh=cpu_mesh(devices), **case.options() | options)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))])
def test_generated_cases(seed):
    case = Case.generated(100 + seed, max_length=80)
    case.check(on((3, 6, 4, 2, 8, 1, 5, 7)[seed % 8], case))


@pytest.mark.parametrize("devices", [3, pytest.param(4, marks=pytest.mark.slow)])
def test_the_pallas_kernel_in_the_ring(devices):
    case = Case(batch=1, length=50, packed=True, window=(30, 0), soft_cap=3.0)
    case.check(on(devices, case, implementation="pallas"))


@pytest.mark.gpu
def test_the_default_kernel_on_all_gpus():
    case = Case(length=1500, dim=128, packed=True, dtype="bfloat16")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("sequence",))
    case.check(partial(ring_attention, mesh=mesh, **case.options()))


def probe(length, devices, **options):
    """With q = 0 and v[j] = j, each output is the mean index of the keys that its token sees."""
    zeros = jnp.zeros((1, length, 1, 1))
    v = jnp.arange(length, dtype=jnp.float32).reshape(zeros.shape)
    return np.asarray(ring_attention(zeros, zeros, v, mesh=cpu_mesh(devices), is_causal=True, **options)).ravel()


@pytest.mark.parametrize(("length", "devices"), [(698, 4), (7, 2), (1, 6)])
def test_no_remainder_is_dropped(length, devices):
    np.testing.assert_allclose(probe(length, devices), np.arange(length) / 2, rtol=1e-6)


def test_documents_do_not_see_each_other():
    out = probe(16, 2, segment_ids=np.repeat([[0, 1]], [5, 11], axis=1))
    np.testing.assert_allclose(out[[4, 5, 15]], [2, 5, 10], rtol=1e-6)


@pytest.mark.parametrize(("length", "left", "token", "mean"), [(64, 7, 63, 59.5), (32, 5, 28, 25.5)])
def test_the_window_follows_the_original_order(length, left, token, mean):
    assert probe(length, 4, local_window_size=(left, 0))[token] == pytest.approx(mean)


def test_padding_gives_zeros_whatever_it_holds():
    ids = np.array([[0] * 4 + [1] * 4 + [2] * 4 + [-1] * 4, [-7] * 16])
    case = Case(length=16)
    attend = on(4, case, segment_ids=ids)
    clean = outputs_and_gradients(attend, *case.arrays())
    arrays = case.arrays()
    for x in jax.tree.leaves(arrays):
        x[ids < 0] = np.nan
    out, lse, *gradients = map(np.asarray, outputs_and_gradients(attend, *arrays))

    assert_close((out, lse, *gradients), clean, 0)
    assert np.isneginf(lse[ids < 0]).all()
    assert np.isfinite(lse[ids >= 0]).all()
    assert not any(x[ids < 0].any() for x in (out, *gradients))


def test_the_merge_survives_logits_that_lie_far_apart():
    case = Case(length=16, is_causal=False, scale=1.0)
    (q, k, v), cotangents = case.arrays()
    q[..., 0], k[..., 0] = 10, 0
    k[:, 4:8, :, 0] = 10
    actual, expected = (outputs_and_gradients(attend, (q, k, v), cotangents) for attend in (on(4, case), case.dense))
    assert_close(actual, expected, 1e-4)


def test_gradients_come_home_from_a_loss_on_the_last_token():
    case = Case(length=32, scale=0.3)
    inputs, (dout, dlse) = case.arrays()
    dout[:, :-1] = 0
    actual, expected = (outputs_and_gradients(f, inputs, (dout, 0 * dlse)) for f in (on(4, case), case.dense))
    for name, got, wanted in zip(NAMES, actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5, err_msg=name)


def test_bfloat16_error_does_not_grow_with_the_ring():
    case = Case(batch=1, length=256, dtype="bfloat16")
    expected = case.expected()

    def errors(devices):
        actual = outputs_and_gradients(on(devices, case), *case.arrays())
        out, lse, *gradients = (np.std(np.float32(a) - b) for a, b in zip(actual, expected, strict=True))
        assert lse < 1e-6  # it is never rounded to bfloat16
        return np.array([out, *gradients])

    assert (errors(16) <= 2 * errors(1)).all()


def test_a_causal_ring_runs_in_zigzag_order(monkeypatch):
    def report_places(axis, kernel, scoring, queries, keys):
        """Gives each token its slot: the device that holds it, and where."""
        length = queries.q.shape[1]
        slot = (jax.lax.axis_index(axis) * length + jnp.arange(length, dtype=jnp.float32))[None, :, None]
        return sharded.Attended(queries.q, slot)

    monkeypatch.setattr(sharded, "ring", report_places)
    x = jnp.zeros((1, 36, 1, 5))  # no other test has this shape, so none meets this trace
    _, slots = ring_attention(x, x, x, mesh=cpu_mesh(3), is_causal=True, return_lse=True)
    np.testing.assert_array_equal(np.argsort(np.ravel(slots)), zigzag_order(36, 3))


def test_no_device_gathers_the_sequence():
    mesh = cpu_mesh(4)
    x = jax.ShapeDtypeStruct((1, 64, 2, 8), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P(None, "sequence")))
    gradient = jax.grad(lambda *qkv: ring_attention(*qkv, is_causal=True).sum(), (0, 1, 2))
    program = jax.jit(gradient).lower(x, x, x).compile().as_text()
    assert set(re.findall(r" (all-\w+|reduce-scatter|collective-permute)\(", program)) == {"collective-permute"}


@pytest.mark.slow
def test_memory_falls_with_devices_and_grows_with_length():
    assert temporary_bytes(8, 32_768) <= 0.3 * temporary_bytes(2, 32_768)
    assert temporary_bytes(8, 327_680) <= 11 * temporary_bytes(8, 32_768)
