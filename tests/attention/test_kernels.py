"""The one suite that every kernel passes."""

import faulthandler
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp import attention
from jaxcp.attn import plan
from jaxcp.attn.kernels.backend import Needs, Setting, Settings, settings_from
from jaxcp.attn.kernels.contract import AttentionOutput, Keys, Queries
from jaxcp.attn.kernels.pallas.launch import PallasKernel
from jaxcp.attn.kernels.registry import make_kernel, obstacle
from jaxcp.attn.kernels.xla import XlaKernel
from jaxcp.attn.message import Message
from jaxcp.attn.strategies.base import Job, backward_inputs, nothing_seen, zero_sums
from jaxcp.kernels.cards import nvidia_capability
from tests.cases import TOLERANCE, Case, assert_close
from tests.grids import grid
from tests.skips import skip_without_mma_sync, skip_without_mosaics_interpreter, skip_without_triton

TAKE_EVERYTHING = "xla", "pallas"
# Small tiles of different sizes, so that short rows have tiles of every kind.
SMALL_TILES = Settings(Setting(32, 16, 4, 2), Setting(16, 32, 4, 2), Setting(32, 16, 4, 2))


# The forms of `mosaic`, each with the card that it is for, and the variations that only tuning selects.
MOSAIC_FORMS = {
    "mosaic": {"capability": (9, 0)},
    "mosaic_fused": {"capability": (9, 0)},
    "mosaic with mma.sync": {"capability": (12, 0)},
    "mosaic with cp.async": {"capability": (8, 0)},
    "mosaic with stores by TMA": {"capability": (9, 0), "stores_by_tma": True},
}
FORMS = "pallas", *MOSAIC_FORMS, "triton"
# A card that needs `cp.async` runs that form under the plain name.
ON_A_GPU = [pytest.param(f"{form} on a gpu", marks=pytest.mark.gpu) for form in FORMS if "cp.async" not in form]


def kernels(mark_of_other_forms, marks_of_triton):
    marks = {"pallas": [], "mosaic_fused": [pytest.mark.every_jax], "triton": marks_of_triton}
    others = [pytest.mark.every_jax, mark_of_other_forms]
    return ["xla", *(pytest.param(f"{form} interpreted", marks=marks.get(form, others)) for form in FORMS), *ON_A_GPU]


# Mosaic's interpreter is slow, so CI runs the forms other than Hopper's default only on the tests with this mark.
# Triton's interpreter runs on every JAX, so only these tests repeat it on the newest.
for_every_form = pytest.mark.parametrize("kernel", kernels(pytest.mark.slow, [pytest.mark.every_jax]), indirect=True)


@pytest.fixture(params=kernels(pytest.mark.exhaustive, []))
def kernel(request, monkeypatch):
    name = request.param.split()[0]
    if request.param.endswith("gpu"):
        made = on_this_gpu(request.param)
    elif name.startswith("mosaic"):
        made = interpreted_mosaic(monkeypatch, request.param.removesuffix(" interpreted"))
    elif name == "triton":
        skip_without_triton()
        from jaxcp.attn.kernels.triton import launch
        from tests.triton_interpreter import interpreted_call

        monkeypatch.setattr(launch, "triton_call", interpreted_call)
        made = launch.TritonKernel((9, 0), settings_from([(64, 32, 4, 2), (32, 64, 4, 2), (64, 32, 4, 2)]))
    else:
        made = PallasKernel((9, 0), True, SMALL_TILES) if name == "pallas" else XlaKernel(32, scores_per_step=2048)

    faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)  # a deadlock hangs, on a card or off it
    with jax.default_matmul_precision("highest" if made.name in TAKE_EVERYTHING else "default"):  # or float32 is TF32
        yield made
    faulthandler.cancel_dump_traceback_later()


def on_this_gpu(param, dim=64):
    """A card with TMA can run the `mma.sync` form of a later card, and tuning tries the variations on any such card."""
    form = param.removesuffix(" on a gpu")
    name = form.split()[0]
    if reason := obstacle(name, jax.devices()[0], Needs("bfloat16", dim, dim)):
        pytest.skip(f"{name} {reason}")
    if name != form and nvidia_capability(jax.devices()[0]) != (9, 0):
        pytest.skip("the other forms of mosaic are tested on a Hopper GPU")
    if "mma.sync" in form:
        skip_without_mma_sync()
    return mosaic(form) if " with " in form else make_kernel(form, jax.devices()[0])


def mosaic(form, steps=None):
    """With the shipped tiles, or with these steps in the three programs. A variation's tiles suit dims up to 128."""
    from jaxcp.attn.kernels.mosaic.launch import FusedKernel, MosaicKernel

    variations = dict(MOSAIC_FORMS[form])
    made = (FusedKernel if form == "mosaic_fused" else MosaicKernel)(variations.pop("capability"))
    if not steps and not variations:
        return made
    tile = 128 if made.capability >= (9, 0) else 64
    return replace(made, settings=Settings(*(Setting(tile, x, tile // 16, 2, **variations) for x in steps or [64] * 3)))


def interpreted_mosaic(monkeypatch, form="mosaic"):
    skip_without_mosaics_interpreter()
    from tests.mosaic_interpreter import teach

    teach(monkeypatch, is_fused=form == "mosaic_fused")
    return replace(mosaic(form, steps=(64, 128, 64)), interpret=True)


def suited(kernel, case):
    """Without what the kernel refuses."""
    if kernel.name in TAKE_EVERYTHING:
        return case
    if kernel.interpret and case.length > 128:  # Mosaic's interpreter takes a second for each tile
        case = replace(case, batch=1, heads=min(case.heads, 2), kv_heads=1)
    case = replace(case, dtype=case.dtype.replace("float32", "float16"))
    if kernel.name == "triton":
        return replace(case, bias=None, alibi=False, dropout=0.0)
    bias = case.bias.replace("q", "") if case.bias and "k" in case.bias else case.bias
    case = replace(case, bias=bias)
    return (
        replace(case, alibi=False, dim=min(case.dim, 128), value_dim=case.value_dim and min(case.value_dim, 128))
        if kernel.name == "mosaic_fused"
        else case
    )


def run(kernel, case, inputs, cotangents, labels):
    @jax.jit
    def both(queries, keys, cotangents):
        result = kernel.forward(queries, keys, case.scoring())
        gradients = kernel.backward(
            queries, keys, backward_inputs(result, AttentionOutput(*cotangents)), case.scoring()
        )
        return *result, gradients.queries.q, gradients.keys.k, gradients.keys.v

    q, k, v = inputs
    return both(Queries(q, labels[0]), Keys(k, v, labels[1]), cotangents)


def check(kernel, case, monkeypatch):
    """On one device `attention` only turns the options into the kernel's inputs."""
    monkeypatch.setattr(plan, "choose_kernel", lambda *_: kernel)
    case = suited(kernel, case)
    case.check(case.bound(attention))


@pytest.mark.parametrize("seed", grid(range(15), quick=range(3)))
def test_generated_cases(kernel, seed, monkeypatch):
    check(kernel, Case.generated(seed, max_length=200), monkeypatch)


OPTIONS = {"packed": True, "window": (40, 25), "soft_cap": 3.0, "alibi": True, "sinks": True, "dropout": 0.2}


@for_every_form
def test_every_option_at_once(kernel, monkeypatch):
    check(kernel, Case(length=90, key_length=100, is_causal=False, bias="bhk", **OPTIONS), monkeypatch)


@pytest.mark.parametrize("ranges", grid(["kKqQ", "K", "q"], quick=["kKqQ"]))
def test_ranges(kernel, ranges, monkeypatch):
    case = Case(batch=1, length=200, key_length=250, heads=2, kv_heads=1, is_causal=False, ranges=ranges)
    check(kernel, case, monkeypatch)


def test_one_query_whose_heads_share_a_tile(kernel, monkeypatch):
    options = {"alibi": True, "dropout": 0.2, "ranges": "K"}
    check(kernel, Case(seed=1, batch=1, length=1, key_length=100, heads=6, kv_heads=2, **options), monkeypatch)


@pytest.mark.parametrize(
    "kernel", ["xla", "pallas interpreted", pytest.param("pallas on a gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_every_option_with_a_dense_bias(kernel, monkeypatch):
    check(kernel, Case(length=90, key_length=100, is_causal=False, bias="bhqk", **OPTIONS), monkeypatch)


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    grid(
        [(192, 128), *((dim, dim) for dim in (32, 64, 80, 96, 112, 128, 256))],
        quick=[(80, 80)],
        in_ci=[(192, 128)],
    ),
)
def test_head_dims_with_the_tiles_that_ship(kernel, dim, value_dim, monkeypatch):
    shipped = XlaKernel() if kernel.name == "xla" else replace(kernel, settings=None)
    check(
        shipped,
        Case(batch=1, length=300, heads=2, kv_heads=1, dim=dim, value_dim=value_dim, dtype="float16"),
        monkeypatch,
    )


@pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.gpu)]
)
def test_pallas_takes_heads_of_512(on_gpu, monkeypatch):
    kernel = make_kernel("pallas", jax.devices()[0]) if on_gpu else PallasKernel((9, 0), interpret=True)
    check(kernel, Case(batch=1, length=150, heads=2, kv_heads=1, dim=512, value_dim=512, dtype="float16"), monkeypatch)


@pytest.fixture
def wide(kernel):
    """`mosaic` with the tiles that ship, which above head dim 256 are those of other programs."""
    if kernel.capability != (9, 0):
        pytest.skip("mosaic takes head dims above 256 only on a Hopper GPU")
    return replace(kernel, settings=None)


WIDE = Case(batch=1, length=160, heads=2, kv_heads=1, dim=512, dtype="float16")
WIDE_CASES = {
    "causal": WIDE,
    "every option": replace(WIDE, length=100, packed=True, window=(40, 0), soft_cap=3.0, sinks=True, bias="bhk"),
    "ranges": replace(WIDE, length=100, key_length=150, is_causal=False, ranges="kKqQ", dtype="bfloat16"),
    "rows and groups": replace(WIDE, batch=2, length=70, heads=4, kv_heads=2, packed=True, scale=-0.04),
    "padded to 384": replace(WIDE, length=100, dim=320, value_dim=200),
    "padded to 512": replace(WIDE, length=100, heads=1, dim=64, value_dim=400),
}


def on_wide_heads(mark):
    """Runs a test in the interpreter, and on a GPU."""
    interpreted = pytest.param("mosaic interpreted", marks=[pytest.mark.every_jax, *mark])
    gpu = pytest.param("mosaic on a gpu", marks=pytest.mark.gpu)
    return pytest.mark.parametrize("kernel", [interpreted, gpu], indirect=True)


@on_wide_heads([pytest.mark.slow])
def test_mosaic_takes_heads_of_512(wide, monkeypatch):
    check(wide, WIDE_CASES["every option"], monkeypatch)


@on_wide_heads([pytest.mark.exhaustive])
@pytest.mark.parametrize("name", [name for name in WIDE_CASES if name != "every option"])
def test_mosaic_takes_any_mask_and_size_above_head_dim_256(wide, name, monkeypatch):
    check(wide, WIDE_CASES[name], monkeypatch)


def test_the_order_of_tokens_does_not_matter(kernel):
    case = suited(kernel, Case(length=70, packed=True, window=(20, 0)))
    order = np.random.default_rng(0).permutation(case.length)
    inputs, cotangents, labels, expected = jax.tree.map(
        lambda x: np.asarray(x)[:, order], (*case.arrays(), case.labels(), case.expected())
    )
    assert_close(run(kernel, case, inputs, cotangents, labels), expected, TOLERANCE[case.dtype])


def in_blocks(kernel, case, inputs, cotangents, labels, cuts):
    """As a ring calls the kernel: on each block of keys in turn, continuing from the blocks before."""

    @jax.jit
    def both(queries, keys, cotangents):
        job = Job((), kernel, case.scoring())
        blocks = [jax.tree.map(lambda x, cut=cut: x[:, slice(*cut)], keys) for cut in pairwise(cuts)]
        result = nothing_seen(queries, keys)
        for block in blocks:
            result = job.forward(queries, block, result)
        bwd = backward_inputs(result, AttentionOutput(*cotangents))
        dq, dkv = job.zero_dq(queries, blocks[0]), []
        for block in blocks:
            earlier = jax.tree.map(lambda x: x + 0.5, zero_sums(block))  # as if from other devices
            dq, message = job.accumulate(queries, block, bwd, dq, Message.pack((earlier, block)))
            sums, sent_on = message.unpack()
            is_intact = (sent_on.k == block.k).all() & (sent_on.v == block.v).all()
            dkv.append([jnp.where(is_intact, x - 0.5, jnp.nan) for x in sums[:2]])
        return *result, job.sorted_dq(dq, queries).q, *(jnp.concatenate(x, axis=1) for x in zip(*dkv, strict=True))

    q, k, v = inputs
    return both(Queries(q, labels[0]), Keys(k, v, labels[1]), cotangents)


@for_every_form
def test_a_call_continues_from_a_running_result(kernel):
    """The first queries have no live tile in the last block, and the last ones have none in the first.

    `mosaic_fused` adds straight into the first block's message, and pads the others.
    """
    case = Case(batch=1, length=384, heads=2, kv_heads=1, dim=64, dtype="float16", window=(50, 0), packed=True)
    case = suited(kernel, case)
    found = in_blocks(kernel, case, *case.arrays(), case.labels(), cuts=(0, 256, 320, 384))
    assert {x.dtype.name for x in found} == {"float32"}
    assert_close(found, case.expected(), TOLERANCE[case.dtype])


@on_wide_heads([pytest.mark.slow])
def test_a_call_continues_from_a_running_result_at_head_dim_512(wide):
    """The first 128 queries have no live tile in the second block."""
    case = replace(WIDE, heads=1)
    found = in_blocks(wide, case, *case.arrays(), case.labels(), cuts=(0, 128, 160))
    assert {x.dtype.name for x in found} == {"float32"}
    assert_close(found, case.expected(), TOLERANCE[case.dtype])


@pytest.mark.parametrize(
    "cause", grid(["causality", "documents", "window", "key_range", "query_range"], quick=["documents", "key_range"])
)
def test_empty_tiles_are_never_read(kernel, cause, request):
    """A masked tile would still spread its NaN, since zero times NaN is NaN."""
    case = Case(batch=1, length=512, is_causal=cause == "causality", window=(9, 9) if cause == "window" else None)
    case = suited(kernel, replace(case, heads=1, kv_heads=1))
    if kernel.name not in TAKE_EVERYTHING and "gpu" not in request.node.name:  # larger tiles are quicker to interpret
        kernel = replace(
            kernel, settings=Settings(*(x._replace(block_own=128, block_other=128) for x in kernel.settings))
        )
    labels = case.labels()
    if cause == "documents":
        labels = [each._replace(segment=each.token_index // 256) for each in labels]
    if cause == "key_range":
        labels[0] = labels[0]._replace(stop=labels[0].token_index // 256 * 256 + 256)
    if cause == "query_range":
        labels[1] = labels[1]._replace(start=labels[1].token_index // 256 * 256)
    (q, k, v), (dout, dlse) = case.arrays()
    clean = run(kernel, case, (q, k, v), (dout, dlse), labels)

    early, late = np.s_[:, :128], np.s_[:, 384:]
    late_values, early_dout = v.copy(), dout.copy()
    late_values[late] = early_dout[early] = np.nan
    out, _, dq, _, _ = run(kernel, case, (q, k, late_values), (dout, dlse), labels)
    *_, dk, dv = run(kernel, case, (q, k, v), (early_dout, dlse), labels)
    expected = clean[0][early], clean[2][early], clean[3][late], clean[4][late]
    tolerance = TOLERANCE[case.dtype] if (kernel.name, kernel.interpret) == ("mosaic_fused", False) else 0
    assert_close((out[early], dq[early], dk[late], dv[late]), expected, tolerance, ("out", "dq", "dk", "dv"))
    assert jnp.isnan(out[late]).any()


def test_key_heads_are_not_repeated(kernel):
    case = suited(kernel, Case(batch=1, length=16, key_length=8192, heads=32, kv_heads=1, dim=64))
    traced = jax.make_jaxpr(lambda *arguments: run(kernel, case, *arguments))(*case.arrays(), case.labels())

    one_head = case.key_length * case.dim

    def sizes(jaxpr):
        for output in (output.aval for equation in jaxpr.eqns for output in equation.outvars):
            holds_dk_and_dv = kernel.name == "mosaic_fused" and output.size > one_head and output.dtype == jnp.float32
            yield output.size / 2 if holds_dk_and_dv else output.size
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from sizes(inner)

    assert one_head <= max(sizes(traced.jaxpr)) < 2 * one_head


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dim"), [*((each.values[0], 128) for each in ON_A_GPU), ("mosaic on a gpu", 512)])
@pytest.mark.parametrize("options", [{}, {"packed": True, "window": (900, 0)}], ids=["causal", "packed"])
def test_long_rows_are_right_and_repeat_bit_for_bit_on_a_gpu(name, dim, options):
    """A race shows only with many blocks in flight, each going round its stages many times.

    Packed rows have several stretches of masked tiles, and only a card shows whether the compiler keeps them all.
    """
    case = Case(length=4096, dim=dim, dtype="bfloat16", **options)
    kernel = on_this_gpu(name, dim)
    first, second = (run(kernel, case, *case.arrays(), case.labels()) for _ in range(2))
    assert_close(first, second, TOLERANCE[case.dtype] if kernel.name == "mosaic_fused" else 0)
    expected, blocks = case.expected(), in_blocks(kernel, case, *case.arrays(), case.labels(), cuts=(0, 2048, 4096))
    assert_close(first, expected, TOLERANCE[case.dtype])
    assert_close(blocks, expected, TOLERANCE[case.dtype])


def test_mosaic_lowers_for_a_gpu_on_a_machine_that_has_none():
    """It needs no CUDA plugin, and so also covers a JAX that has none yet."""
    case = Case(batch=1, length=128, dim=64, dtype="bfloat16")
    traced = jax.jit(partial(run, mosaic("mosaic"), case)).trace(*case.arrays(), case.labels())
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 3


RELEASED_TOO_SOON = """
import jax, pytest
jax.config.update("jax_num_cpu_devices", 16)  # XLA has as many threads, and each warpgroup blocks one
from jaxcp.kernels.mosaic.copies import Stream
from tests.attention.test_kernels import Case, interpreted_mosaic, run

arrived, release = Stream.arrived, Stream.release
Stream.arrived = lambda *given: (arrived(*given), release(*given, was_loaded=True))[0]
Stream.release = lambda *_, **__: None
case = Case(batch=1, length=192, key_length=1, heads=1, kv_heads=1, dtype="float16", is_causal=False)
jax.block_until_ready(run(interpreted_mosaic(pytest.MonkeyPatch()), case, *case.arrays(), case.labels()))
"""


@pytest.mark.slow
@pytest.mark.every_jax
def test_mosaics_interpreter_would_see_a_stage_reused_too_soon(request):
    """In a process of its own, since a race leaves the interpreter unusable."""
    skip_without_mosaics_interpreter()
    options = {"cwd": request.config.rootpath, "capture_output": True, "text": True, "timeout": 600}
    assert "RACE DETECTED" in subprocess.run([sys.executable, "-c", RELEASED_TOO_SOON], **options).stderr
