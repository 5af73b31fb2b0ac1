"""The GPU kernels compiled for cards that are not there. Nothing here runs GPU code."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu_compile import training_call, usage_on
from benchmarks.schedule import exchanges
from benchmarks.usage import absent_mesh
from jaxcp import attention, ring_attention
from jaxcp.kernels.select import obstacle_to_jax_triton
from jaxcp.parallel.hardware import CARDS as HARDWARE
from jaxcp.plan.absent import compile_for

CARDS = ["a100", "l4", "h100"]
slow = pytest.mark.slow


@pytest.mark.parametrize("card", ["h100", *(pytest.param(card, marks=slow) for card in CARDS[:2])])
@pytest.mark.parametrize(
    ("dim", "dtype", "every_option"),
    [
        (128, "bfloat16", True),
        pytest.param(128, "float16", False, marks=slow),
        pytest.param(128, "float32", True, marks=slow),
        pytest.param(64, "bfloat16", False, marks=slow),
        pytest.param(64, "float16", True, marks=slow),
        pytest.param(64, "float32", False, marks=slow),
    ],
)
@pytest.mark.every_jax
def test_no_spills_at_dims_64_and_128(card, dim, dtype, every_option):
    assert_is_sound(usage_on("pallas", card, dim, dim, dtype, every_option=every_option), card, may_spill=False)


def assert_is_sound(programs, card, may_spill):
    assert {usage.program for usage in programs} == {"forward", "query_gradient", "key_gradients"}
    for usage in programs:
        assert may_spill or usage.spilled_bytes == 0, usage
        assert 0 < usage.shared_bytes <= HARDWARE[card].shared_memory - 1024, usage
        assert "mma." in usage.ptx
        assert not usage.serialized_wgmma
        assert not re.search(r"\s(atom|red)\.", usage.ptx)  # so the result cannot depend on the order of programs


SHIPPED = [
    (128, 128, "bfloat16", True),
    *(
        pytest.param(*row, marks=slow)
        for row in [
            (128, 128, "float16", False),
            (64, 64, "float16", True),
            (192, 128, "bfloat16", True),
            (256, 256, "bfloat16", True),
        ]
    ),
]


LOPSIDED = [pytest.param(*dims, "bfloat16", False, marks=slow) for dims in [(64, 256), (192, 64)]]


@pytest.mark.parametrize(("dim", "value_dim", "dtype", "every_option"), [*SHIPPED, *LOPSIDED])
def test_mosaic_uses_hoppers_hardware(dim, value_dim, dtype, every_option):
    programs = usage_on("mosaic", "h100", dim, value_dim, dtype, every_option=every_option)
    assert_is_sound(programs, "h100", may_spill=dim > 128)
    assert all(each in usage.ptx for usage in programs for each in ("cp.async.bulk.tensor", "wgmma.", "setmaxnreg"))
    assert {usage.registers for usage in programs} == {168}  # with fewer, the warpgroups would wait for more for good


if obstacle_to_jax_triton():

    def test_triton_says_which_versions_it_needs():
        with pytest.raises(NotImplementedError, match=r"needs jax-triton.*JAX 0.1.*use implementation='pallas'"):
            trace("triton")

else:

    @pytest.mark.parametrize("card", ["h100", *(pytest.param(card, marks=slow) for card in CARDS[:2])])
    @pytest.mark.parametrize(("dim", "value_dim", "dtype", "every_option"), SHIPPED)
    def test_triton_compiles(card, dim, value_dim, dtype, every_option):
        programs = usage_on("triton", card, dim, value_dim, dtype, every_option=every_option)
        assert_is_sound(programs, card, may_spill=dim > 128)


def trace(implementation, card="h100", dtype="bfloat16", **options):
    mesh = absent_mesh(card)
    call, *shapes = training_call(mesh, 64, 64, dtype, every_option=False, implementation=implementation, **options)
    return jax.jit(call).trace(*shapes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"card": "a100"}, "needs a Hopper GPU, such as an H100, not NVIDIA A100"),
        ({"dtype": "float32"}, "takes bfloat16 and float16, not float32"),
        ({"quantize": "fp8", "alibi_slopes": np.ones(8)}, "does not take alibi_slopes or quantize"),
    ],
)
def test_a_named_kernel_refuses_what_it_lacks(options, message):
    with pytest.raises(NotImplementedError, match=f"{message}.*; use implementation='pallas'"):
        trace("mosaic", **options)


@slow
@pytest.mark.every_jax
@pytest.mark.parametrize("name", ["mosaic", *["triton"] * (not obstacle_to_jax_triton())])
def test_the_other_kernels_compile_in_a_ring(name):
    mesh = absent_mesh("h100", 2)
    call = training_call(mesh, 64, 64, "bfloat16", every_option=False, implementation=name)
    found = exchanges(compile_for(mesh, *call).as_text())
    assert [exchange.spans_kernel for exchange in found if exchange.name in ("keys", "sums")] == [True] * 3


@slow
@pytest.mark.parametrize(
    ("card", "dim"),
    [pytest.param("h100", 128, marks=pytest.mark.every_jax), ("h100", 64), ("l4", 128), ("l4", 64), ("a100", 128)],
)
def test_fp8_is_multiplied_where_the_card_can(card, dim):
    programs = usage_on("pallas", card, dim, dim, "bfloat16", every_option=True, quantize="fp8")
    assert_is_sound(programs, card, may_spill=False)
    assert [bool(re.search(r"mma\S*\.e4m3\.e4m3", usage.ptx)) for usage in programs] == [card != "a100"] * 3


def assert_compiles(card, dim, value_dim, dtype):
    mesh = absent_mesh(card)
    program = compile_for(mesh, *training_call(mesh, dim, value_dim, dtype, every_option=True)).as_text()
    assert all(f"jaxcp_{name}" in program for name in ("forward", "query_gradient", "key_gradients"))


@slow
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        *((dim, dim, "bfloat16") for dim in (32, 80, 96, 256)),
        (192, 128, "bfloat16"),
        (192, 192, "float32"),
        (256, 256, "float32"),
    ],
)
def test_other_dims_compile(card, dim, value_dim, dtype):
    assert_compiles(card, dim, value_dim, dtype)


@slow
@pytest.mark.parametrize("dim", [128, 256])
def test_blackwell_compiles(dim):
    assert_compiles("b200", dim, dim, "bfloat16")


@slow
@pytest.mark.parametrize("dim", [128, 256])
def test_full_float32_precision_compiles(dim):
    with jax.default_matmul_precision("highest"):
        assert_compiles("l4", dim, dim, "float32")


@slow
@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("strategy", "card", "dim", "dtype", "bias_rows"),
    [
        ("ring", "h100", 128, "bfloat16", 4096),
        ("all_gather", "l4", 256, "float32", 4096),
        ("ulysses", "h100", 256, "bfloat16", 1),
        ("hierarchical", "a100", 192, "bfloat16", 1),
        ("halo", "l4", 128, "float32", 1),
        ("halo", "l4", 256, "bfloat16", 1),
    ],
)
def test_each_strategy_compiles_with_every_option(strategy, card, dim, dtype, bias_rows):
    mesh = absent_mesh(card, 4)

    def loss(q, k, v, bias, per_head):
        options = {"bias": bias, "alibi_slopes": per_head, "sinks": per_head, "local_window_size": (1500, 0)}
        options |= {"dropout_rate": 0.1, "dropout_key": jax.random.key(0), "logits_soft_cap": 30.0}
        size = 2 if strategy == "hierarchical" else None
        return jnp.square(attention(q, k, v, mesh=mesh, strategy=strategy, ulysses_size=size, **options)).sum()

    shapes = (1, 4096, 6, dim), (1, 4096, 2, dim), (1, 4096, 2, dim), (6, bias_rows, 4096), (6,)
    arguments = (jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P())) for shape in shapes)
    program = compile_for(mesh, jax.grad(loss, range(5)), *arguments).as_text()
    assert all(f"jaxcp_{name}" in program for name in ("forward", "query_gradient", "key_gradients"))


def test_with_no_mesh_the_platform_decides_when_lowering():
    x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
    traced = jax.jit(lambda q, k, v: ring_attention(q, k, v)).trace(x, x, x)
    assert "triton" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    with jax.default_device(absent_mesh("h100").devices[0]):
        assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("devices", [4, *(pytest.param(devices, marks=slow) for devices in (2, 3, 8))])
@pytest.mark.every_jax
def test_every_exchange_of_keys_spans_a_kernel(devices):
    """K and V are 32 MiB each here, past the size up to which the compiler merges exchanges by itself."""
    mesh = absent_mesh("h100", devices)
    found = exchanges(compile_for(mesh, *training_call(mesh, 128, 128, "bfloat16", every_option=False)).as_text())
    assert {exchange.is_backward for exchange in found if exchange.name == "keys"} == {False, True}
    assert all(exchange.spans_kernel for exchange in found if exchange.name in ("keys", "sums"))
    # The gradients' last hop has no kernel left to run beside, which shows that the check can fail.
    assert [exchange.spans_kernel for exchange in found if exchange.name == "home"] == [False]
