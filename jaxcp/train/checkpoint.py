"""Saves and restores a run's state. Only this module knows Orbax."""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

from jaxcp._errors import InputError, RunError
from jaxcp.models.decoder import Weights
from jaxcp.train.step import State

FORMAT = 1


class DamagedError(InputError):
    """A checkpoint that cannot be read, in whose place an earlier one may do."""


@dataclass(frozen=True)
class Checkpoint:
    """A saved step. Reading it changes nothing in the run's folder, and waits for no other process."""

    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name)

    def metadata(self) -> dict[str, Any]:
        with self._reading():
            saved: Any = orbax.metadata(self.path.absolute()).custom_metadata
            found = saved["format"]
        if found != FORMAT:
            raise InputError(
                f"{self.path} has checkpoint format {found}, but this jaxcp reads {FORMAT}; upgrade jaxcp."
            )
        return saved

    def state(self, like: State) -> State:
        """Unchecked, since `check` takes all processes."""
        with self._reading():
            return State(**orbax.load(self.path.absolute(), like._asdict()))

    def weights(self, like: Weights) -> Weights:
        with self._reading(partly=True):
            loaded = orbax.load(self.path.absolute(), {"weights": like})
        self.check(loaded)
        return loaded["weights"]

    def check(self, parts: dict[str, Any]) -> None:
        """The arrays' files have no checksums of their own."""
        saved = self.metadata()["checksums"]
        if wrong := [name for name, found in _checksums(parts).items() if found != saved[name]]:
            raise self._damaged(f"the checksum of its {wrong[0]} is wrong")

    @contextlib.contextmanager
    def _reading(self, partly: bool = False) -> Iterator[None]:
        context = orbax.Context()
        context.pytree.loading.partial_load = partly
        if jax.distributed.is_initialized():
            context.multiprocessing.primary_host = jax.process_index()
            context.multiprocessing.active_processes = {jax.process_index()}
        try:
            with context:
                yield
        except Exception as error:  # Orbax and TensorStore raise many types for a damaged folder
            if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError):
                raise
            raise self._damaged(_gist(error)) from error

    def _damaged(self, reason: str) -> DamagedError:
        return DamagedError(f"checkpoint {self.path} cannot be read ({reason}); move it away to use the one before.")


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """The newest first."""
    found = (Checkpoint(path) for path in folder.glob("*/") if re.fullmatch("[1-9][0-9]*", path.name))
    return sorted(found, key=lambda checkpoint: -checkpoint.step)


def clear_leftovers(folder: Path) -> None:
    """Of a kill or a full disk."""
    for leftover in (*folder.glob("*.orbax-checkpoint-tmp*"), *folder.glob("*.old"), *folder.glob(".probe-*")):
        shutil.rmtree(leftover, ignore_errors=True)


def _checksums(parts: dict[str, Any]) -> dict[str, int]:
    """The sum of each part's 32-bit words, which no layout changes."""

    def of(tree: Any) -> int:
        leaves = jax.tree.leaves(tree)
        sums = _word_sums(leaves) if isinstance(leaves[0], np.ndarray) else _word_sums_on_devices(leaves)
        return sum(map(int, sums)) % 2**32

    return {name: of(tree) for name, tree in parts.items()}


def _word_sums(leaves: list[Any]) -> list[Any]:
    return [x.view(np.uint32).sum(dtype=np.uint32) for x in leaves]


_word_sums_on_devices = jax.jit(_word_sums)


class Saver:
    """One folder per step, which appears only when it is complete. The oldest go once a new one is there."""

    def __init__(self, folder: Path, keep: int, metadata: dict[str, Any], tidies: bool) -> None:
        """Of several processes, one `tidies`."""
        self._folder, self._keep, self._metadata, self._tidies = folder, keep, metadata, tidies
        self._finishing: threading.Thread | None = None
        self._error: Exception | None = None

    def save(self, step: int, state: State) -> None:
        """Returns once the state is copied off the devices. The writing goes on in the background."""
        self.wait()
        metadata = {"format": FORMAT, "checksums": _checksums(state._asdict())} | self._metadata
        try:
            writing = orbax.save_async((self._folder / str(step)).absolute(), state._asdict(), custom_metadata=metadata)
        except Exception as error:
            raise self._failure(error) from error
        self._finishing = threading.Thread(target=self._finish, args=[writing], daemon=True)
        self._finishing.start()

    def wait(self, seconds: float | None = None) -> None:
        """Raises if a save has failed."""
        if self._finishing:
            self._finishing.join(seconds)
        if self._error:
            raise self._failure(self._error) from self._error

    def _finish(self, writing: Any) -> None:
        try:
            writing.result()
            for old in checkpoints_in(self._folder)[self._keep :] if self._tidies else ():
                # Renamed first, so that a kill cannot leave half of a checkpoint under a step's name.
                shutil.rmtree(old.path.rename(old.path.with_suffix(".old")))
        except Exception as error:
            self._error = error

    def _failure(self, error: Exception) -> RunError:
        standing = "".join(f", and step {each.step} stands" for each in checkpoints_in(self._folder)[:1])
        return RunError(
            f"saving a checkpoint in {self._folder} failed ({_gist(error)}){standing}. Make room or restore access, "
            "and run again to resume."
        )


def _gist(error: Exception) -> str:
    """TensorStore's messages run to pages, with the system's error code somewhere inside."""
    text = " ".join(str(error).split())
    code = re.search(r"os_error_code='(\d+)'", text)
    return os.strerror(int(code[1])) if code else f"{type(error).__name__}: {text[:200]}"
