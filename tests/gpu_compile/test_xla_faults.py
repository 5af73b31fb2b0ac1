"""The faults of XLA's dynamic-slice fusion, which `guarded_call` prevents. Only a compiled program shows them.

The fusion is on by default in JAX 0.11, and these tests turn it on in every version.
JAX 0.12 does not fuse the kernels.
"""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp import _compat, attention
from jaxcp.tools import plan
from jaxcp.tools.absent import compile_for
from tests.gpu_compile.test_train_step import TINY
from tests.grids import grid
from tests.instruments.absent import absent_mesh
from tests.instruments.overlap import kernel_calls
from tests.skips import skip_unless_it_compiles
from tests.training.helpers import make_stepper

KERNELS = ["mosaic_fused", "mosaic", "pallas", "triton"]
FUSING = {"xla_gpu_enable_dynamic_slice_fusion": True}


def compiled(function, *shapes, devices=1, dtype="bfloat16"):
    mesh = absent_mesh("h100", devices)
    arguments = (jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P())) for shape in shapes)
    return compile_for(mesh, function, *arguments, **FUSING).as_text()


def forward_calls(program):
    return sum("jit(forward)" in line for line in kernel_calls(program))


def operands_of(call, program):
    """Returns the arrays that a kernel is given, and those of them that it updates in place."""
    reshaped = dict(re.findall(r"(%\S+) = \S+ bitcast\((%[^\s)]+)\)", program))

    def source(name):
        return source(reshaped[name]) if name in reshaped else name

    operands = list(map(source, re.findall(r"%[\w.-]+", re.search(r"custom-call\((.*?)\)", call)[1])))
    return operands, [operands[int(index)] for index in re.findall(r"\{\d*\}: \((\d+), \{\}\)", call)]


def sharing_memory(program):
    """Lists the kernels that are given one array twice, at least once to update it in place.

    XLA's buffer assignment gives such operands the same address.
    """
    found = []
    for line in kernel_calls(program):
        operands, updated = operands_of(line, program)
        found += [line[:200] for name in updated if operands.count(name) > 1]
    return found


def losing_their_starts(program):
    """Lists the kernels that are fused with a slice that they update, or with the update of a slice by their result.

    Such a result does not get the memory of its start.
    """
    found = []
    for fusion in (text for text in program.split("\n\n") if text.startswith("%dynamic-slice-fusion")):
        parameters = re.findall(r"(%\S+) = \S+ parameter\(", fusion)
        for line in kernel_calls(fusion):
            updated = operands_of(line, fusion)[1]
            if updated and (set(updated) - set(parameters) or "dynamic-update-slice(" in fusion):
                found.append(line[:200])
    return found


def under_vmap(kernel):
    def loss(x):
        attend = partial(attention, is_causal=True, implementation=kernel, strategy="ring")
        return jax.vmap(attend)(x, x, x).astype(jnp.float32).sum()

    jax.clear_caches()
    return compiled(jax.grad(loss), (3, 1, 1024, 2, 64), devices=2)


def users_scan(kernel, devices=1, **options):
    """The gradient of layers that add attention to their input. The scan both stores and uses attention's output."""

    def layer(x, weight):
        q = x * weight
        return x + attention(q, q, q, is_causal=True, implementation=kernel, strategy="ring", **options), None

    def loss(weights, x):
        return lax.scan(layer, x, weights)[0].astype(jnp.float32).sum()

    jax.clear_caches()  # a kernel that was traced with other guards must not be reused
    return compiled(jax.grad(loss), (3, 64), (1, 1024, 2, 64), devices=devices)


def from_equal_zeros(xs):
    """Two results and one input of this kernel start as equal zeros, and its other input is a slice."""

    def body(inputs, results):
        for result in results:
            result[...] += inputs[0][...] + inputs[1][...]

    def step(total, x):
        zeros = jnp.zeros_like(x)
        options = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
        mesh = plgpu.Mesh(kernel_name="jaxcp_adds")
        first, second = _compat.mosaic_call(body, (x, zeros), [zeros, zeros], mesh, compiler_params=options)
        return total + first * second, None

    return lax.scan(step, xs[0], xs)[0]


@pytest.mark.parametrize("kernel", grid(KERNELS, in_ci=["mosaic_fused"]))
def test_the_forward_kernel_runs_once_in_a_users_scan(kernel):
    skip_unless_it_compiles(kernel)
    program = users_scan(kernel)
    assert forward_calls(program) == 1
    assert not sharing_memory(program)


def test_results_that_start_from_equal_zeros_get_memory_of_their_own():
    program = compiled(from_equal_zeros, (4, 1024), dtype="float32")
    assert len(kernel_calls(program)) == 1
    assert not sharing_memory(program)


@pytest.mark.parametrize("kernel", grid(KERNELS))
def test_no_kernel_of_a_ring_updates_memory_that_another_operand_has(kernel):
    """The bias is zeros of the shape from which its gradient starts."""
    skip_unless_it_compiles(kernel)
    options = {} if kernel == "triton" else {"bias": jnp.zeros((2, 1, 1024))}
    program = users_scan(kernel, devices=2, **options)
    assert forward_calls(program) == 2
    assert not losing_their_starts(program) + sharing_memory(program)


@pytest.mark.parametrize("kernel", grid(KERNELS, in_ci=["mosaic_fused"]))
def test_a_ring_under_vmap_keeps_its_running_results(kernel):
    skip_unless_it_compiles(kernel)
    program = under_vmap(kernel)
    assert forward_calls(program) == 2
    assert not losing_their_starts(program) + sharing_memory(program)


@pytest.mark.parametrize(
    ("remat", "forwards", "backwards"),
    grid([("none", 2, 2), ("layer", 1, 1), ("full", 2, 1)], in_ci=[("none", 2, 2), ("layer", 1, 1)]),
)
def test_a_train_step_has_none_of_the_faults(remat, forwards, backwards, monkeypatch):
    """`none` unrolls the model's two layers, and `full` computes attention again by design."""
    monkeypatch.setattr(plan, "compile_for", partial(compile_for, **FUSING))
    overrides = f"train.remat={remat}", "parallel.context=1", "data.seq_len=1024", "train.dtype=auto"
    stepper, _ = make_stepper(*overrides, architecture=TINY, devices=list(absent_mesh("h100").devices))
    program = plan.compile_step(stepper, 2, 1024).as_text()
    assert (forward_calls(program), len(kernel_calls(program))) == (forwards, forwards + backwards)
    assert not losing_their_starts(program) + sharing_memory(program)


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="XLA has these faults only before JAX 0.12")
def test_each_fault_is_seen_without_the_barriers(monkeypatch):
    monkeypatch.setattr(_compat, "lax", SimpleNamespace(optimization_barrier=lambda arrays: arrays))
    assert forward_calls(users_scan("mosaic_fused")) == 2
    assert sharing_memory(compiled(partial(from_equal_zeros), (4, 1024), dtype="float32"))
    assert losing_their_starts(under_vmap("mosaic_fused"))
    jax.clear_caches()
