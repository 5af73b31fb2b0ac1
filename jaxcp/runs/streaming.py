"""Reads a checkpoint's arrays into a temporary file, so that `export` can write a model larger than the host's memory.

A checkpoint stores each array in chunks, one from each device, and a chunk holds a slice of every layer. An export
needs whole tensors of one layer. So each chunk is copied once to the file, and the tensors are put together from
there one at a time.
"""

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
import tensorstore
from flax.traverse_util import flatten_dict

from jaxcp._errors import RunError
from jaxcp.models.decoder import Weights


@dataclass(frozen=True, eq=False)
class DiskArray:
    """An array whose chunks lie in a file, in the order in which they were set.

    They are appended with plain writes. Writing through a memory map would end the process with SIGBUS on a full disk.
    """

    file: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: list[tuple[tuple[slice, ...], int]] = field(default_factory=list)  # each one's place, and its offset

    def __setitem__(self, place: tuple[slice, ...], chunk: np.ndarray) -> None:
        try:
            self.chunks.append((place, self.file.seek(0, os.SEEK_END)))
            self.file.write(chunk.ravel().view(np.uint8).data)
            self.file.flush()
        except OSError as error:
            raise RunError(
                f"writing a temporary file beside the export failed ({error.strerror}), so nothing was exported. Make "
                "room, and run again."
            ) from error

    def __getitem__(self, index: tuple[int, ...]) -> np.ndarray:
        """Reads the part at this index along the first axes."""
        part = np.empty(self.shape[len(index) :], self.dtype)
        for place, offset in self.chunks:
            within = tuple(at - axis.start for at, axis in zip(index, place, strict=False))
            sizes = tuple(axis.stop - axis.start for axis in place)
            if all(0 <= at < size for at, size in zip(within, sizes, strict=False)):
                part[place[len(index) :]] = self._mapped(offset, sizes)[within]
        return part

    def _mapped(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        """Each access maps the file anew, so the pages of earlier ones are given back."""
        try:
            return np.memmap(self.file, self.dtype, "r", offset, shape)
        except OSError as error:
            raise RunError(
                f"a temporary file beside the export cannot be mapped ({error}); export to a local disk."
            ) from error


@contextlib.contextmanager
def on_disk(shapes: Any, folder: Path, dtype: str) -> Iterator[Any]:
    """Yields an empty array for each shape. They are in memory if the disk has no room for them beside the export."""
    leaves = jax.tree.leaves(shapes)
    stored = sum(x.size * x.dtype.itemsize for x in leaves)
    needed = stored + jax.numpy.dtype(dtype).itemsize * sum(x.size for x in leaves)
    if (free := shutil.disk_usage(folder).free) < needed:
        warnings.warn(
            f"the export and a temporary copy need {needed / 2**30:,.1f} GiB, but the disk has {free / 2**30:,.1f}. So "
            f"the weights are held in {stored / 2**30:,.1f} GiB of memory; make room if the machine has less.",
            stacklevel=2,
        )
        yield jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
        return
    with tempfile.TemporaryFile(dir=folder) as file:
        yield jax.tree.map(lambda x: DiskArray(file, x.shape, x.dtype), shapes)


def copy_chunks(weights: Weights, checkpoint: str) -> Weights:
    """Fills the `DiskArray`s from a checkpoint's folder or URL. Orbax stores Zarr 3 arrays in one OCDBT database."""
    local = {"driver": "file", "path": f"{Path(checkpoint).resolve()}/state/"}  # TensorStore takes no ".." in a path
    base = f"{checkpoint}/state/" if "://" in checkpoint else local
    for path, array in flatten_dict({"weights": weights}).items():
        database = {"driver": "ocdbt", "base": base, "path": ".".join(map(str, path))}
        stored = tensorstore.open(
            {"driver": "zarr3", "kvstore": database}, shape=array.shape, dtype=array.dtype
        ).result()
        steps: Any = stored.chunk_layout.read_chunk.shape
        by_axis = (
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(array.shape, steps, strict=True)
        )
        for chunk in product(*by_axis):
            array[chunk] = stored[chunk].read().result()
    return weights
