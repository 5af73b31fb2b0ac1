"""No offset into an array overflows 32 bits. Nothing runs here, so the arrays are never made."""

import math
import re
from functools import partial
from itertools import product
from operator import add, floordiv, mul, sub

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from jaxcp.attn.kernels.backend import settings_from
from jaxcp.attn.kernels.contract import BackwardInputs, Keys, Queries, Scoring
from jaxcp.attn.kernels.registry import make_kernel
from jaxcp.attn.masks import Labels, Mask
from jaxcp.attn.schedule import MOST_CHANGES
from jaxcp.kernels.cards import HAS_MMA_SYNC
from tests import grids
from tests.instruments.absent import absent_mesh
from tests.instruments.usage import usage_on
from tests.skips import skip_unless_it_compiles, skip_without_triton

pytestmark = pytest.mark.every_jax

TILE = 64  # on both sides of every program, so that all three have the same grid
ARITHMETIC = {"arith.addi": add, "arith.subi": sub, "arith.muli": mul, "arith.divsi": floordiv, "arith.divui": floordiv}
SAME_VALUES = "arith.extsi", "arith.extui", "arith.trunci", "tt.splat", "tt.broadcast", "tt.expand_dims"


def lower(name, shape, dtype, fp8=False, options=False, vmap=None):
    """Lowers a kernel's three programs for an H100. q, k and v all have the given shape."""
    mesh, (batch, length, heads, _) = absent_mesh("h100"), shape
    kernel = make_kernel(name, mesh.devices[0], settings_from([(TILE, TILE, 4, 1)] * 3))
    scoring = Scoring(Mask(None, 0), 1.0, dropout_rate=0.1 if options else 0.0, fp8=fp8)

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct((vmap, *shape) if vmap else shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    matrix, labels = array(dtype, *shape), Labels(*[array("int32", batch, length)] * 2)
    queries, keys = Queries(matrix, labels), Keys(matrix, matrix, labels)
    if options:
        vector, seeds = (array(each, batch, length, heads, 1) for each in ("float32", "uint32"))
        queries = queries._replace(bias=array("float32", batch, length, heads, length), slopes=vector, seeds=seeds)
        keys = keys._replace(bias=vector)

    def both(queries, keys):
        out, lse = kernel.forward(queries, keys, scoring)
        return kernel.backward(queries, keys, BackwardInputs(out.astype(dtype), lse, jnp.zeros_like(lse)), scoring)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(jax.vmap(both) if vmap else both).lower(queries, keys)


def largest_offset(program, grid, tiles):
    """Follows the range of each integer through a program in Triton's IR, and fails where one leaves its type.

    The only scalars that a program loads come from its schedule, and lie between 0 and the number of `tiles`.
    """
    ranges, largest = {}, 0
    for line in program.splitlines():
        line = re.split(r' loc\(| "', line)[0]  # without its place in the source
        ranges |= dict.fromkeys(re.findall(r"(%[\w-]+) = ", line))  # a later loop uses an earlier one's names again
        if loop := re.search(r"scf\.for (%\w+) = (%\w+) to (%\w+)", line):
            index, start, stop = loop[1], ranges.get(loop[2]), ranges.get(loop[3])
            ranges[index] = start and stop and (start[0], stop[1] - 1)
        if not (found := re.match(r"\s*(%[\w-]+) = ([\w.]+) (.*)", line)):
            continue
        name, operation, rest = found.groups()
        operands = [ranges.get(each) for each in re.findall(r"%[\w#-]+", rest)]
        if operation == "tt.addptr":
            assert operands[1], f"the range of the offset is unknown in {line}"
            assert operands[1][0] >= 0, f"a stride has wrapped round to a negative number before {line}"
            largest = max(largest, operands[1][1])
        elif operation == "tt.load" and re.search(r": !tt\.ptr<i32>", rest):
            ranges[name] = 0, tiles
        elif operation == "tt.get_program_id":
            ranges[name] = 0, grid["xyz".index(rest[0])] - 1
        elif operation == "tt.make_range":
            end, start = map(int, re.findall(r"(?:end|start) = (\d+)", rest))
            ranges[name] = start, end - 1
        elif operation == "arith.constant" and (value := re.match(r"(?:dense<)?(-?\d+)>? :", rest)):
            ranges[name] = int(value[1]), int(value[1])
        elif operation == "arith.remui" and operands[1]:
            ranges[name] = 0, operands[1][1] - 1
        elif operation in SAME_VALUES:
            ranges[name] = operands[0]
        elif operation in ARITHMETIC and all(operands):
            corners = [ARITHMETIC[operation](*pair) for pair in product(*operands)]
            ranges[name] = min(corners), max(corners)
        if ranges[name] and re.findall(r"i(\d+)\b", rest)[-1] == "32":
            assert ranges[name][0] >= -(2**31) and ranges[name][1] < 2**31, f"{ranges[name]} overflows in {line}"
    return largest


def assert_offsets_fit(programs, grid, tiles, elements):
    assert len(programs) == 3
    for program in programs:
        assert elements // 2 <= largest_offset(program, grid, tiles) < elements


@pytest.fixture
def pallas_programs(monkeypatch, capsys):
    """A function that returns the IR of the programs that have been lowered."""
    monkeypatch.setattr(pl, "pallas_call", partial(pl.pallas_call, debug=True))
    return lambda: re.findall(r"^module .*?^}", capsys.readouterr().out, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("shape", "fp8"),
    [
        pytest.param((1, 131072, 128, 192), True, id="fp8 between 2^31 and 2^32"),
        pytest.param((2, 2**18, 128, 64), True, id="fp8 at 2^32"),
        pytest.param((1, 2**18, 128, 64), True, id="fp8 at 2^31"),
        pytest.param((1, 2**18 + TILE, 128, 64), False, id="bfloat16 just over 2^31"),
    ],
)
def test_pallas_offsets_fit(shape, fp8, pallas_programs):
    batch, length, heads, _ = shape
    lower("pallas", shape, "bfloat16", fp8=fp8)
    programs = pallas_programs()
    assert_offsets_fit(programs, (length // TILE, heads, batch), length // TILE, math.prod(shape))
    assert [bool(re.search(r"tt\.dot .*f8E4M3FN> \* ", program)) for program in programs] == [fp8] * 3


def test_pallas_offsets_fit_in_biases_and_vectors(pallas_programs):
    """The vectors have more than 2^31 elements here."""
    batch, length, heads, _ = shape = 3, 2**21, 512, 16
    lower("pallas", shape, "float32", options=True)
    grid = length // TILE, heads, batch
    assert_offsets_fit(pallas_programs(), grid, length // TILE, batch * length * heads * length)


def test_pallas_offsets_fit_under_vmap(pallas_programs):
    """Each call's q has 2^30 elements, and only the lowering sees that there are three."""
    _, length, heads, _ = shape = 1, 2**17, 128, 64
    lower("pallas", shape, "bfloat16", fp8=True, vmap=3)
    grid = length // TILE * heads, 1, 3  # a card's grid has three axes, so Pallas merges the first two of these four
    assert_offsets_fit(pallas_programs(), grid, length // TILE, 3 * math.prod(shape))


@pytest.mark.parametrize("card", grids.grid(["h100", "a100"], in_ci=[] if HAS_MMA_SYNC else ["h100"]))
def test_mosaic_multiplies_by_a_rows_stride_in_64_bits(card):
    """Mosaic's offsets are 64 bits wide, but for those inside a tile. LLVM narrows only what cannot overflow."""
    skip_unless_it_compiles("mosaic", card)
    rows, tokens = 257, 2**21 + 128
    forward = usage_on("mosaic", card, 64, 64, "bfloat16", every_option=False, rows=rows, tokens=tokens)[0]
    tiles = tokens // (128 if card == "h100" else 64)
    for stride in (tokens * 8 * 64, tiles * (2 * MOST_CHANGES + 5)):  # of the output, and of the table of work
        assert (rows - 1) * stride > 2**31
        constants = "|".join(str(each) for size in (1, 2, 4) for each in (stride * size, stride * size - 2**32))
        products = re.findall(rf"(?:mul|mad)\.(\w+\.\w+)\s[^;]*, (?:{constants})\b", forward.ptx)
        assert products
        assert all("wide" in each or each.endswith("64") for each in products), products


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((4, 2**20 - TILE, 1024, 64), id="matrices and vectors over 2^31"),
        pytest.param((129, 2**20, 1, 64), id="the schedule over 2^31"),
        pytest.param((2**12, TILE, 2**20, 64), id="rows times heads and one tile over 2^31"),
    ],
)
def test_triton_offsets_fit(shape, monkeypatch):
    skip_without_triton()
    from triton.backends.nvidia.compiler import CUDABackend

    batch, length, heads, _ = shape
    programs, optimise = [], CUDABackend.make_ttir

    def recorded(*arguments):
        module = optimise(*arguments)
        programs.append(str(module))
        return module

    monkeypatch.setattr(CUDABackend, "make_ttir", staticmethod(recorded))
    lower("triton", shape, "bfloat16")
    tiles = length // TILE
    assert_offsets_fit(programs, (tiles, heads, batch), tiles, math.prod(shape))
