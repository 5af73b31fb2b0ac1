"""Stand-ins for what Mosaic's interpreter lacks: `mma.sync`, `cp.async`, atomic adds, and stores to an accumulator.

With them it checks indices, algebra and barriers. It does not check that a `cp.async` is waited for.
`gpu_compile/test_atomics.py` checks the addresses of the real atomic adds.
"""

import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.core import MemorySpace, WGMMAAbstractAccumulatorRef
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
from jax._src.pallas.mosaic_gpu.interpret.shared_memory import get_memory_space_idx
from jax._src.state import AbstractRef
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp.attn.kernels.mosaic import fused
from jaxcp.kernels.mosaic import copies, products

_check_write = GPURaceDetectionState.check_write


def _check_writes_outside(spaces):
    def check_write(self, thread, clock, key, *rest, **options):
        if key.memory_space_id not in map(get_memory_space_idx, spaces):
            _check_write(self, thread, clock, key, *rest, **options)

    return check_write


def _mma(addend, a, b):
    return addend + jnp.dot(a, b, preferred_element_type=jnp.float32)


def _copy(source, target):
    target[...] = source[...]


def in_register_order(square):
    """Lists a square by group of 8 columns, warp, row, pair of columns, row 8 below, and element of the pair."""
    return square.reshape(4, 2, 8, 8, 4, 2).transpose(3, 0, 2, 4, 1, 5).reshape(-1)


def _add_square(square, target):
    target[...] += in_register_order(square)


def _add_key_gradients(block, dkv, *gradients):
    """The interpreter cannot reshape a ref, so this updates the warpgroup's tokens with all their heads."""
    batch, length, heads, width = block.own.matrices[0].shape
    head = block.head // (block.heads[0] // heads)
    for index, gradient in enumerate(gradients):
        token = (index * batch + block.row) * length + block.own_tokens.start
        span = dkv.at[pl.ds(token * heads * width, block.rows * heads * width)]
        sums = span[...].view(jnp.float32).reshape(block.rows, heads, width)
        span[...] = sums.at[:, head].add(gradient).ravel().view(dkv.dtype)


def teach(monkeypatch, is_fused):
    """For one test only, since the compiler does not take the interpreter's store."""
    # Registers are a warpgroup's own, but the interpreter gives those of different blocks the same key.
    # The fused kernel's blocks add to the same sums. A card adds atomically, but the stand-in would count as a race.
    unchecked = [MemorySpace.REGS, MemorySpace.GMEM] if is_fused else [MemorySpace.REGS]
    monkeypatch.setattr(WGMMAAbstractAccumulatorRef, "_setitem", AbstractRef._setitem)
    monkeypatch.setattr(GPURaceDetectionState, "check_write", _check_writes_outside(unchecked))
    monkeypatch.setattr(plgpu, "mma", _mma)
    monkeypatch.setattr(products, "as_left_operand", lambda x: x)
    monkeypatch.setattr(copies, "copy_async", _copy)
    monkeypatch.setattr(copies, "wait_for_copies", lambda: None)
    monkeypatch.setattr(fused, "add_square", _add_square)
    monkeypatch.setattr(fused, "add_key_gradients", _add_key_gradients)
