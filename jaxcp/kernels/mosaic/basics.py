"""The layouts of matrices in registers and in shared memory, and the small tools that every kernel needs."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
WARPGROUP = "warpgroup"
WIDEST_SWIZZLE = 128  # bytes
MATRIX = plgpu.Layout.WGMMA  # the layout of wgmma's results, which is also that of `mma.sync`'s results
DOWN = MATRIX.reduce(1)  # of a vector with a value for each row
ACROSS = MATRIX.reduce(0)  # and for each column


def shared_matrices(shape: tuple[int, ...], dtype: Any, swizzle: int = WIDEST_SWIZZLE) -> Any:
    """Declares shared memory in the layout that the tensor cores read without bank conflicts."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(swizzle, shape[-1] * itemsize)
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def along_rows(vector: Array, width: int) -> Array:
    """Broadcasts each row's value along that row."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (len(vector), width), (0,)), MATRIX)


def opaque_zero(value: Array) -> Array:
    """Returns an index that the compiler cannot tell is zero, from a float that is not negative or an int below 2^30.

    The compiler then computes what depends on it anew for each use, such as a tile's descriptors. It would otherwise
    keep those in registers for a whole loop, and spill others.
    """
    if jnp.issubdtype(value.dtype, jnp.floating):
        return (value < 0).astype(jnp.int32)
    return lax.shift_right_logical(value, jnp.int32(30))


def interpreter_if(interpret: bool) -> Any:
    """Returns a kernel's option `interpret`. The interpreter also detects races."""
    return plgpu.InterpretGPUParams(detect_races=True) if interpret else False  # type: ignore[attr-defined]
