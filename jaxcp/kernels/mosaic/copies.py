"""Copies tiles into shared memory: by TMA through a `Stream`, or on Ampere and Ada by `cp.async`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp.kernels.mosaic.basics import Ref


class Stream(NamedTuple):
    """A circular buffer for the tiles of several arrays. In its methods, `count` is how many tiles came before."""

    buffers: Any  # a tree of [stages, ...]
    filled: Any
    emptied: Any

    @classmethod
    def of(cls, buffers: Any, stages: int, readers: int) -> "Stream":
        filled = plgpu.Barrier(num_arrivals=len(refs_in(buffers)), num_barriers=stages)
        return cls(buffers, filled, plgpu.Barrier(num_arrivals=readers, num_barriers=stages))

    @property
    def _stages(self) -> Array:
        return jnp.int32(self.filled.shape[0])

    def fill(self, count: Array, sources: Any) -> None:
        stage = lax.rem(count, self._stages)
        pl.when(count >= self._stages)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
        for source, buffer in zip(refs_in(sources), refs_in(self.buffers), strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.filled.at[stage])

    def drain(self, count: Array) -> None:
        """Every completion of a barrier must be waited for before the block ends."""
        pl.loop(jnp.int32(0), lax.min(count, self._stages))(lambda stage: plgpu.barrier_wait(self.emptied.at[stage]))

    def arrived(self, count: Array) -> Any:
        stage = lax.rem(count, self._stages)
        plgpu.barrier_wait(self.filled.at[stage])
        return jax.tree.map(lambda buffer: buffer.at[stage], self.buffers, is_leaf=_is_ref)

    def release(self, count: Array, was_loaded: bool) -> None:
        """Frees a stage. TMA waits for wgmma's reads by itself, but needs a fence to wait for loads into registers."""
        if was_loaded:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.emptied.at[lax.rem(count, self._stages)])


def _is_ref(x: Any) -> bool:
    """A ref with transforms is a tree of its own, which must not be taken apart."""
    return hasattr(x, "shape")


refs_in = partial(jax.tree.leaves, is_leaf=_is_ref)


def copy_async(source: Ref, buffer: Ref) -> None:
    plgpu.copy_gmem_to_smem(source, buffer, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)  # type: ignore[call-arg]


def wait_for_copies() -> None:
    plgpu.wait_gmem_to_smem(0)  # type: ignore[attr-defined]
