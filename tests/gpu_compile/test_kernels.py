"""The GPU kernels compiled for cards that are not there. Nothing here runs GPU code."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from jaxcp import attention, ring_attention, varlen_attention
from jaxcp.attn.kernels.backend import Setting, Settings
from jaxcp.kernels.cards import HAS_MMA_SYNC
from jaxcp.tools.absent import compile_for
from tests.grids import grid
from tests.instruments.absent import CARDS as HARDWARE
from tests.instruments.absent import absent_mesh
from tests.instruments.overlap import exchanges
from tests.instruments.ring_hop import compiled_ring, writes_in
from tests.instruments.usage import training_call, usage_on
from tests.skips import skip_unless_it_compiles, skip_without_mma_sync, skip_without_triton

CARDS = ["a100", "l4", "h100"]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("card", "dim", "dtype", "every_option"),
    grid(
        CARDS,
        [
            (128, "bfloat16", True),
            (128, "float16", False),
            (128, "float32", True),
            (64, "bfloat16", False),
            (64, "float16", True),
            (64, "float32", False),
        ],
        in_ci=[("a100", 128, "bfloat16", True), ("l4", 64, "float16", True)],
    ),
)
def test_pallas_has_no_spills_at_dims_64_and_128(card, dim, dtype, every_option):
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
    (128, 128, "float16", False),
    (64, 64, "float16", True),
    (64, 64, "bfloat16", False),
    (192, 128, "bfloat16", True),
    (256, 256, "bfloat16", True),
]
LOPSIDED = [(64, 256, "bfloat16", False), (192, 64, "bfloat16", True), (256, 192, "bfloat16", False)]
# What each form of `mosaic` copies and multiplies with.
INSTRUCTIONS = {
    "a100": ("cp.async.cg", "mma.sync"),
    "l4": ("cp.async.cg", "mma.sync"),
    "h100": ("cp.async.bulk.tensor", "wgmma.", "setmaxnreg"),
    "b200": ("cp.async.bulk.tensor", "mma.sync"),
    "rtx-pro-6000": ("cp.async.bulk.tensor", "mma.sync"),
}
MOSAIC_CARDS = list(INSTRUCTIONS)
EACH_CARD = [
    ("a100", 128, 128, "bfloat16", True),
    ("l4", 64, 64, "float16", True),
    ("b200", 128, 128, "float16", False),
    ("rtx-pro-6000", 256, 256, "bfloat16", True),
    ("h100", 64, 64, "float16", True) if HAS_MMA_SYNC else ("h100", 192, 128, "bfloat16", True),
]


def assert_mosaic_is_sound(programs, card, dim):
    assert_is_sound(programs, card, may_spill=dim > 128 or card not in CARDS)
    assert all(each in usage.ptx for usage in programs for each in INSTRUCTIONS[card])
    # With fewer registers at the start, the warpgroups would wait for more for good.
    assert {usage.registers for usage in programs if "setmaxnreg" in usage.ptx} <= {168}


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("card", "dim", "value_dim", "dtype", "every_option"),
    grid(
        MOSAIC_CARDS,
        [*SHIPPED, *LOPSIDED],
        quick=[("h100", 128, 128, "float16", False)],
        in_ci=EACH_CARD,
    ),
)
def test_mosaic_uses_each_cards_hardware(card, dim, value_dim, dtype, every_option):
    skip_unless_it_compiles("mosaic", card)
    programs = usage_on("mosaic", card, dim, value_dim, dtype, every_option=every_option)
    assert_mosaic_is_sound(programs, card, max(dim, value_dim))


@pytest.mark.parametrize(
    ("card", "dim", "every_option"), grid(MOSAIC_CARDS, [64, 128], [False, True], in_ci=[("h100", 128, True)])
)
def test_mosaic_continues_in_a_ring_with_alibi_dropout_and_a_bias_for_each_key(card, dim, every_option):
    skip_unless_it_compiles("mosaic", card)
    options = {"alibi_slopes": np.ones(8), "dropout_rate": 0.1, "dropout_key": np.zeros(2, np.uint32)}
    options["bias"] = np.zeros((8, 1, 16_384), np.float32)
    programs = usage_on("mosaic", card, dim, dim, "bfloat16", devices=2, every_option=every_option, **options)
    assert_mosaic_is_sound(programs, card, dim)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("kernel", "card", "dim", "every_option"),
    grid(
        ["pallas", "mosaic"],
        CARDS,
        [64, 128],
        [False, True],
        in_ci=[("mosaic", "h100", 128, True), ("pallas", "a100", 128, False)],
    ),
)
def test_ranges_cause_no_spills_at_dims_64_and_128(kernel, card, dim, every_option):
    skip_unless_it_compiles(kernel, card)
    programs = usage_on(kernel, card, dim, dim, "bfloat16", devices=2, every_option=every_option, ranges=True)
    assert_is_sound(programs, card, may_spill=False)


WIDE_CALLS = {
    "plain": {"every_option": False},
    "a ring with every mask and a soft cap": {"every_option": True, "devices": 2, "ranges": True},
    "a bias for each key": {"every_option": True, "devices": 2, "ranges": True, "bias": np.zeros((8, 1, 16_384))},
    "fp8": {"every_option": True, "devices": 2, "quantize": "fp8"},
}


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype", "call"),
    grid(
        [(512, 512, "bfloat16"), (320, 128, "float16")],
        WIDE_CALLS,
        in_ci=[(512, 512, "bfloat16", "a ring with every mask and a soft cap")],
    ),
)
def test_mosaic_has_no_spills_above_head_dim_256(dim, value_dim, dtype, call):
    programs = usage_on("mosaic", "h100", dim, value_dim, dtype, **WIDE_CALLS[call])
    assert_is_sound(programs, "h100", may_spill=False)
    assert {usage.registers for usage in programs} == {168}


@pytest.mark.exhaustive
def test_a_third_stage_that_tuning_tries_compiles_at_head_dim_384(monkeypatch):
    tuned = Settings(*(Setting(tile, 32, 8, 3) for tile in (128, 64, 128)))
    monkeypatch.setattr("jaxcp.kernels.operation.tuning_for", lambda _: {"bfloat16 384/384": {"mosaic": tuned}})
    programs = usage_on("mosaic", "h100", 384, 384, "bfloat16", every_option=False)
    assert_is_sound(programs, "h100", may_spill=False)
    assert all(usage.shared_bytes > 200 * 1024 for usage in programs)  # two stages take 168 KiB


def most_spilled(program, dim):
    """Nothing spills from JAX 0.11 on. JAX 0.10 lowers the fused program to code that needs a few more registers."""
    return {64: 80, 128: 8}[dim] if program == "all_gradients" and jax.__version_info__ < (0, 11) else 0


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("dim", "devices", "ranges"), grid([64, 128], [1, 2], [False, True], in_ci=[(128, 2, True), (64, 1, False)])
)
def test_the_fused_backward_pass_is_one_program_with_no_spills(dim, devices, ranges):
    programs = usage_on(
        "mosaic_fused", "h100", dim, dim, "bfloat16", devices=devices, every_option=False, ranges=ranges
    )
    adds = {(usage.program, "red.global.relaxed.gpu.add.v4.f32" in usage.ptx) for usage in programs}
    assert adds == {("forward", False), ("all_gradients", True)}
    for usage in programs:
        assert usage.spilled_bytes <= most_spilled(usage.program, dim), usage
        assert (usage.registers, usage.serialized_wgmma) == (168, False)
        assert usage.shared_bytes <= 227 * 1024


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("kernel", "dim", "devices"),
    grid(["mosaic_fused"], [64, 128], [1, 2], in_ci=[("mosaic_fused", 128, 2)])
    + grid(["mosaic"], [64, 128, 192, 256], [1, 2]),
)
def test_mosaic_multiplies_q_by_k_in_fp8_on_hopper(kernel, dim, devices):
    programs = usage_on(kernel, "h100", dim, dim, "bfloat16", devices=devices, every_option=False, quantize="fp8")
    for usage in programs:
        assert bool(re.search(r"wgmma\S*\.e4m3\.e4m3", usage.ptx)) == (usage.program == "forward")
        assert not usage.serialized_wgmma
        assert usage.spilled_bytes <= most_spilled(usage.program, dim) or dim > 128, usage
        assert usage.shared_bytes <= 227 * 1024


@slow
def test_the_variations_that_tuning_tries_compile(monkeypatch):
    tuned = Settings(*[Setting(128, 64, 8, 2, stores_by_tma=True)] * 3)
    monkeypatch.setattr("jaxcp.kernels.operation.tuning_for", lambda _: {"bfloat16 64/64": {"mosaic": tuned}})
    programs = usage_on("mosaic", "h100", 64, 64, "bfloat16", every_option=False)
    assert_mosaic_is_sound(programs, "h100", 64)
    assert all(re.search(r"cp\.async\.bulk\.tensor\.\dd\.global\.shared", usage.ptx) for usage in programs)


@pytest.mark.every_jax
def test_a_result_is_a_left_operand_of_mma_sync_as_it_stands():
    """The interpreter cannot check `as_left_operand`, so this compares who holds each element, and where."""
    skip_without_mma_sync()
    from jax.experimental.pallas.mosaic_gpu import Layout

    def holders(layout, shape=(128, 64)):
        tiled, registers = layout.tiling.tile_shape(shape), layout.registers_shape(shape)
        axes = (*layout.warp_dims, *layout.lane_dims, layout.vector_dim)
        # An axis that is replicated once tells no threads apart.
        of_thread = [axis % len(tiled) for axis in axes if getattr(axis, "times", None) != 1]
        for element in np.ndindex(shape):
            index = layout.tiling.tile_indices(element)
            register = [0 if axis in of_thread else each for axis, each in enumerate(index)]
            yield [index[axis] for axis in of_thread], np.ravel_multi_index(register, registers)

    assert list(holders(Layout.WGMMA.to_mgpu())) == list(holders(Layout.MMA_LHS(jnp.bfloat16).to_mgpu()))


def test_triton_says_which_versions_it_needs(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda **_: [])
    with pytest.raises(NotImplementedError, match=r"needs jax-triton.*JAX 0.1.*use implementation='mosaic_fused'"):
        trace("triton")


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("card", "dim", "value_dim", "dtype", "every_option"),
    grid(CARDS, SHIPPED, in_ci=[("a100", 128, 128, "bfloat16", True)]),
)
def test_triton_compiles(card, dim, value_dim, dtype, every_option):
    skip_without_triton()
    programs = usage_on("triton", card, dim, value_dim, dtype, every_option=every_option)
    assert_is_sound(programs, card, may_spill=dim > 128)


@pytest.mark.parametrize(("card", "dim"), grid(CARDS, [64, 128]))
def test_triton_has_no_spills_with_ranges(card, dim):
    skip_without_triton()
    programs = usage_on("triton", card, dim, dim, "bfloat16", every_option=True, ranges=True)
    assert_is_sound(programs, card, may_spill=False)


def trace(implementation, card="h100", dtype="bfloat16", dim=64, **options):
    mesh = absent_mesh(card)
    call, *shapes = training_call(mesh, dim, dim, dtype, every_option=False, implementation=implementation, **options)
    return jax.jit(call).trace(*shapes)


@pytest.mark.parametrize(
    ("name", "options", "message", "other"),
    [
        ("mosaic_fused", {"card": "a100"}, "needs a Hopper GPU, such as an H100, not NVIDIA A100", "pallas"),
        ("mosaic_fused", {"alibi_slopes": np.ones(8)}, "does not take alibi_slopes", "mosaic"),
        ("mosaic", {"dtype": "float32"}, "takes bfloat16 and float16, not float32", "pallas"),
        ("triton", {"quantize": "fp8"}, "does not take quantize", "mosaic_fused"),
        ("mosaic", {"bias": np.broadcast_to(0.0, (8192, 8192))}, "varies over both queries and keys", "pallas"),
        ("mosaic", {"dim": 512, "alibi_slopes": np.ones(8)}, "does not take alibi_slopes above head dim 256", "pallas"),
        ("mosaic", {"dim": 512, "card": "b200"}, "(takes head dims up to 256, not 512|needs JAX 0.11.2)", "pallas"),
        ("triton", {"bias": np.zeros(8192)}, "does not take a bias for each key", "mosaic"),
    ],
)
def test_a_named_kernel_refuses_what_it_lacks_and_names_one_that_serves(name, options, message, other):
    with pytest.raises(NotImplementedError, match=f"{message}.*; use implementation='{other}'"):
        trace(name, **options)


@pytest.mark.parametrize("name", grid(["pallas", "triton"], in_ci=["pallas"]))
def test_the_other_kernels_compile_in_a_ring(name):
    skip_unless_it_compiles(name)
    mesh = absent_mesh("h100", 2)
    call = training_call(mesh, 64, 64, "bfloat16", every_option=False, implementation=name)
    found = exchanges(compile_for(mesh, *call).as_text())
    assert [exchange.spans_kernel for exchange in found if exchange.name in ("keys", "sums")] == [True] * 3


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("card", "dim"), grid([("h100", 128), ("h100", 64), ("l4", 128), ("l4", 64), ("a100", 128)], in_ci=[("h100", 128)])
)
def test_fp8_is_multiplied_where_the_card_can(card, dim):
    programs = usage_on("pallas", card, dim, dim, "bfloat16", every_option=True, quantize="fp8")
    assert_is_sound(programs, card, may_spill=False)
    assert [bool(re.search(r"mma\S*\.e4m3\.e4m3", usage.ptx)) for usage in programs] == [card != "a100"] * 3


def assert_compiles(card, dim, value_dim, dtype):
    mesh = absent_mesh(card)
    call = training_call(mesh, dim, value_dim, dtype, every_option=True, implementation="pallas")
    program = compile_for(mesh, *call).as_text()
    assert all(f"jaxcp_{name}" in program for name in ("forward", "query_gradient", "key_gradients"))


@pytest.mark.parametrize(
    ("card", "dim", "value_dim", "dtype"),
    grid(
        CARDS,
        [
            *((dim, dim, "bfloat16") for dim in (32, 80, 96, 256, 512)),
            (192, 128, "bfloat16"),
            (192, 192, "float32"),
            (256, 256, "float32"),
        ],
        in_ci=[("l4", 256, 256, "bfloat16"), ("h100", 512, 512, "bfloat16")],
    ),
)
def test_other_dims_compile(card, dim, value_dim, dtype):
    assert_compiles(card, dim, value_dim, dtype)


@pytest.mark.parametrize("dim", grid([128, 256], in_ci=[128]))
def test_blackwell_compiles(dim):
    assert_compiles("b200", dim, dim, "bfloat16")


@pytest.mark.parametrize("dim", grid([128, 256], in_ci=[128]))
def test_full_float32_precision_compiles(dim):
    with jax.default_matmul_precision("highest"):
        assert_compiles("l4", dim, dim, "float32")


@pytest.mark.parametrize(
    ("strategy", "card", "dim", "dtype", "bias_rows"),
    grid(
        [
            ("ring", "h100", 128, "bfloat16", 4096),
            ("all_gather", "l4", 256, "float32", 4096),
            ("ulysses", "h100", 256, "bfloat16", 1),
            ("hierarchical", "a100", 192, "bfloat16", 1),
            ("halo", "l4", 128, "float32", 1),
            ("halo", "l4", 256, "bfloat16", 1),
            ("all_gather", "h100", 64, "bfloat16", 1),
            ("halo", "h100", 64, "bfloat16", 1),
        ],
        in_ci=[("ring", "h100", 128, "bfloat16", 4096)],
    ),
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


@pytest.mark.every_jax
def test_mosaic_lowers_under_vmap_and_a_users_checked_shard_map():
    mesh = absent_mesh("h100", 2)
    split = jax.P(None, None, "sequence")
    attend = jax.shard_map(
        jax.vmap(partial(ring_attention, is_causal=True)), mesh=mesh, in_specs=split, out_specs=split
    )
    x = jax.ShapeDtypeStruct((3, 1, 1024, 2, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, split))
    gradients = jax.jit(jax.grad(lambda *qkv: attend(*qkv).astype(jnp.float32).sum(), (0, 1, 2)))
    assert gradients.lower(x, x, x).as_text().count("mosaic_gpu") >= 3


@pytest.mark.every_jax
@pytest.mark.parametrize("way", ["explicit axes", "a partly manual shard_map", "varlen under remat"])
def test_the_default_kernel_lowers_on_a_mesh_of_several_axes(way):
    types = (AxisType.Explicit if way == "explicit axes" else AxisType.Auto,) * 2
    mesh = Mesh(absent_mesh("h100", 4).devices.reshape(2, 2), ("data", "sequence"), axis_types=types).abstract_mesh
    shape, split, attend = (2, 500, 2, 64), jax.P("data", "sequence"), partial(ring_attention, is_causal=True)
    if way == "a partly manual shard_map":
        own = jax.P(None, "sequence")
        attend = jax.shard_map(attend, mesh=mesh, axis_names={"sequence"}, in_specs=own, out_specs=own)
    if way == "varlen under remat":
        shape, split = shape[1:], jax.P("sequence")
        attend = jax.checkpoint(lambda *qkv: varlen_attention(*qkv, np.array([0, 100, 500]), mesh=mesh))
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, split))
    gradients = jax.jit(jax.grad(lambda *qkv: attend(*qkv).astype(jnp.float32).sum(), (0, 1, 2)))
    with jax.sharding.use_abstract_mesh(mesh):
        program = gradients.trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text(debug_info=True)
    assert all(name in program for name in ("@mosaic_gpu", "jaxcp_forward", "jaxcp_all_gradients"))


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mosaic", {"alibi_slopes": np.ones(8), "dropout_rate": 0.1, "dropout_key": np.zeros(2, np.uint32)}),
        ("mosaic_fused", {"bias": np.zeros(1024)}),
    ],
)
def test_mosaic_lowers_with_64_bit_types_switched_on(name, options):
    with jax.enable_x64():
        call, *shapes = training_call(
            absent_mesh("h100", 2), 64, 64, "bfloat16", every_option=False, tokens=512, implementation=name, **options
        )
        assert "mosaic_gpu" in jax.jit(call).lower(*shapes).as_text()


@pytest.mark.every_jax
def test_with_no_mesh_the_platform_decides_when_lowering():
    x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
    traced = jax.jit(lambda q, k, v: ring_attention(q, k, v)).trace(x, x, x)
    assert "triton" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    with jax.default_device(absent_mesh("h100").devices[0]):
        assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("devices", grid([2, 3, 4]))
def test_every_exchange_of_keys_spans_a_kernel(devices):
    """K and V are 32 MiB each here, past the size up to which the compiler merges exchanges by itself."""
    mesh = absent_mesh("h100", devices)
    assert_exchanges_span_kernels(
        compile_for(mesh, *training_call(mesh, 128, 128, "bfloat16", every_option=False)).as_text()
    )


@slow
@pytest.mark.every_jax
def test_a_hop_on_eight_h100s_makes_no_pass_over_dq_or_the_sums():
    program = compiled_ring()
    writes = writes_in(program)
    # Except on JAX 0.11, each hop copies K and V, of 32 MiB each, out of its message. The rest is lse and the tables.
    assert 4 < sum(write.mib for write in writes) < (10 if jax.__version_info__[:2] == (0, 11) else 140)
    assert not [write for write in writes if "copy" in write.operation and write.mib > 1]
    assert "jaxcp_all_gradients" in program
    assert_exchanges_span_kernels(program)


def assert_exchanges_span_kernels(program):
    found = exchanges(program)
    assert {exchange.is_backward for exchange in found if exchange.name == "keys"} == {False, True}
    assert all(exchange.spans_kernel for exchange in found if exchange.name in ("keys", "sums"))
    # The gradients' last hop has no kernel left to run beside, which shows that the check can fail.
    assert [exchange.spans_kernel for exchange in found if exchange.name == "home"] == [False]
