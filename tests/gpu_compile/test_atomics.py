"""The addresses of `mosaic_fused`'s atomic additions, which the interpreter replaces with stand-ins.

Each test compiles a kernel that only loads matrices and adds them as the fused program does, and executes its PTX.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._compat import load_in_layout, mosaic_call
from jaxcp.attn.kernels.mosaic.block import Block, Side
from jaxcp.attn.kernels.mosaic.fused import add_key_gradients, add_square, from_register_order
from jaxcp.attn.kernels.mosaic.settings import for_fused
from jaxcp.kernels.mosaic.basics import MATRIX, WARPGROUP
from jaxcp.tools.absent import compile_for
from tests.gpu_compile.ptx import atomic_additions
from tests.grids import grid
from tests.instruments.absent import absent_mesh

pytestmark = pytest.mark.every_jax
# The kernels' arguments lie at these addresses. The matrices' addresses fit the 32 bits of a float.
MATRICES, LINE, SUMS = 2**20, 2**30, 2**40
GRID = "row", "head", "rank"


def ptx_of(body, sums, matrices, blocks, folder, monkeypatch):
    """Compiles `body(sums, load, line)` for two warpgroups. `load(i)` gives this warpgroup's matrix number i."""

    def kernel(inputs, results):
        matrices, line = inputs
        body(*results, lambda index: load_in_layout(matrices.at[lax.axis_index(WARPGROUP), index], MATRIX), line)

    def call(sums, *inputs):
        mesh = plgpu.Mesh(grid=blocks, grid_names=GRID, num_threads=2, thread_name=WARPGROUP, kernel_name="adds")
        options = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True)
        return mosaic_call(kernel, inputs, [sums], mesh=mesh, compiler_params=options)

    mesh = absent_mesh("h100")
    shape = partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(folder))
    compile_for(mesh, call, shape(*sums), shape(matrices, jnp.float32), shape((1,), jnp.int32))
    (path,) = folder.rglob("*.ptx")
    return path.read_text()


def targets_of(ptx, matrices, block, tile):
    """Returns the index in the sums to which each element of the matrices is added. Each must be added once."""
    sources, targets = atomic_additions(ptx, [MATRICES, LINE, SUMS], block[::-1], 256, {LINE: tile})
    order = np.argsort(sources)
    np.testing.assert_array_equal(sources[order], MATRICES + 4 * np.arange(np.prod(matrices)))
    return ((targets[order] - SUMS) // 4).reshape(matrices)


@pytest.mark.parametrize(("dim", "length"), grid([64, 128], [512, 2**23], quick=[(64, 512)], in_ci=[(128, 2**23)]))
def test_dk_and_dv_land_in_their_places_in_a_rings_message(dim, length, tmp_path, monkeypatch):
    """At the greater length, the offsets do not fit 32 bits."""
    batch, heads, kv_heads = 3, 6, 2
    k = jax.ShapeDtypeStruct((batch, length, kv_heads, dim), jnp.bfloat16)

    def body(sums, load, line):
        row, head, _ = map(lax.axis_index, GRID)
        block = Block(for_fused(dim), (heads, heads), Side((k,), None, None), None, row, head, line, None)
        add_key_gradients(block, sums, load(0), load(1))

    matrices = 2, 2, 64, dim
    ptx = ptx_of(body, ((3 * k.size,), jnp.uint32), matrices, (batch, heads, 1), tmp_path, monkeypatch)
    for row, head, tile in [(0, 0, 0), (1, 2, 1), (2, 3, length // 128 - 1)]:
        warpgroup, gradient, token, column = np.indices(matrices)
        place = gradient, row, 128 * tile + 64 * warpgroup + token, head // 3, column
        expected = np.ravel_multi_index(place, (2, *k.shape))
        np.testing.assert_array_equal(targets_of(ptx, matrices, (row, head, 0), tile), expected)


def test_the_squares_of_dq_are_sorted_back_into_their_places(tmp_path, monkeypatch):
    squares = 2, 3, 4, 2, 4096

    def body(sums, load, line):
        row, head, _ = map(lax.axis_index, GRID)
        add_square(load(0), sums.at[row, head, line[0], lax.axis_index(WARPGROUP)])

    matrices = 2, 1, 64, 64
    ptx = ptx_of(body, (squares, jnp.float32), matrices, (2, 3, 1), tmp_path, monkeypatch)
    places = from_register_order(np.arange(np.prod(squares)).reshape(squares))
    for row, head, tile in [(0, 0, 0), (1, 2, 3)]:
        left, right = targets_of(ptx, matrices, (row, head, 0), tile)[:, 0]
        np.testing.assert_array_equal(np.hstack([left, right]), places[row, 64 * tile : 64 * tile + 64, head])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_sort_is_one_plain_pass_over_dq(dtype):
    """XLA's tiled transpose, whose kind is `kInput`, would have tiles of only 16 floats here."""
    mesh = absent_mesh("h100")
    squares = jax.ShapeDtypeStruct((1, 32, 256, 2, 4096), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    program = compile_for(mesh, lambda x: from_register_order(x).astype(dtype), squares).as_text()
    assert re.findall(r" fusion\(.*kind=(\w+)", program) == ["kLoop"]
