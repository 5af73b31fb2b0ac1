"""Teaches Mosaic's interpreter to store into an accumulator, which its compiler can."""

from jax._src.pallas.mosaic_gpu.core import MemorySpace, WGMMAAbstractAccumulatorRef
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
from jax._src.pallas.mosaic_gpu.interpret.shared_memory import get_memory_space_idx
from jax._src.state import AbstractRef

_check_write = GPURaceDetectionState.check_write


def _check_write_to_memory(self, thread, clock, key, *rest, **options):
    """Registers are a warpgroup's own, but the interpreter gives those of different blocks the same key."""
    if key.memory_space_id != get_memory_space_idx(MemorySpace.REGS):
        _check_write(self, thread, clock, key, *rest, **options)


def teach(monkeypatch):
    """For one test only, since the compiler does not take the interpreter's store."""
    monkeypatch.setattr(WGMMAAbstractAccumulatorRef, "_setitem", AbstractRef._setitem)
    monkeypatch.setattr(GPURaceDetectionState, "check_write", _check_write_to_memory)
