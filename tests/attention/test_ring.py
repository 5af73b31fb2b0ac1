"""What is particular to the ring."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp import ring_attention
from jaxcp.attn import plan
from jaxcp.attn import run as sharded
from jaxcp.attn.orders import zigzag_order
from tests.attention.adding_kernel import AddingKernel
from tests.cases import Case, cpu_mesh
from tests.grids import grid
from tests.instruments.attention_memory import temporary_bytes


@pytest.mark.parametrize("devices", [3, 6])
def test_ring_attention(devices):
    case = Case(length=50, value_dim=8, packed=True, window=(30, 0), soft_cap=3.0, scale=0.3)
    case.check(case.bound(ring_attention, mesh=cpu_mesh(devices)))


@pytest.mark.parametrize("devices", grid([2, 3, 5, 6, 9], in_ci=[6]))
def test_a_kernel_that_adds_to_the_sums_itself(devices, monkeypatch):
    """The loops are unrolled for it, as for a GPU's kernel. On 6 devices both have a step left over."""
    monkeypatch.setattr(plan, "choose_kernel", lambda *_: AddingKernel())
    case = Case(length=50, value_dim=8, packed=True, is_causal=False, bias="hk")
    case.check(case.bound(ring_attention, mesh=cpu_mesh(devices)))


def test_a_causal_ring_runs_in_zigzag_order(monkeypatch):
    def report_places(choice, reach, query_count, job, queries, keys):
        """Gives each token its slot: the device that holds it, and where."""
        length = queries.q.shape[1]
        slot = (jax.lax.axis_index(job.axis) * length + jnp.arange(length, dtype=jnp.float32))[None, :, None]
        return sharded.AttentionOutput(queries.q, slot)

    monkeypatch.setattr(sharded, "attend", report_places)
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
