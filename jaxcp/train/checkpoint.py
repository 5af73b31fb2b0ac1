"""Saves and restores a run's state. Only this module knows Orbax."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orbax.checkpoint import v1 as orbax

from jaxcp._errors import InputError, RunError
from jaxcp.models.decoder import Weights
from jaxcp.train.step import State

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    """A saved step. Reading it changes nothing in the run's folder."""

    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name)

    def settings(self) -> dict[str, Any]:
        with self._reading():
            saved: Any = orbax.metadata(self.path.absolute()).custom_metadata
            found = saved["format"]
        if found != FORMAT:
            raise InputError(
                f"{self.path} has checkpoint format {found}, but this jaxcp reads {FORMAT}; upgrade jaxcp."
            )
        return saved["settings"]

    def state(self, like: State) -> State:
        return State(**self._load(like._asdict()))

    def weights(self, like: Weights) -> Weights:
        context = orbax.Context()
        context.pytree.loading.partial_load = True
        with context:
            return self._load({"weights": like})["weights"]

    def _load(self, like: dict[str, Any]) -> Any:
        with self._reading():
            return orbax.load(self.path.absolute(), like)

    # Orbax and TensorStore raise errors of many types for a damaged or unwritable folder.
    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise InputError(
                f"checkpoint {self.path} cannot be read ({_gist(error)}); move it away to use the one before."
            ) from error


def find_checkpoint(folder: Path, step: int | None = None) -> Checkpoint | None:
    """By default the newest, if there is any."""
    steps = sorted(int(path.name) for path in folder.glob("*/") if re.fullmatch("[1-9][0-9]*", path.name))
    if step is not None and step not in steps:
        raise InputError(f"{folder} has no checkpoint of step {step}; use one of {steps}.")
    return Checkpoint(folder / str(step or steps[-1])) if steps else None


class Saver:
    """One folder per step, which appears only when it is complete. Each holds the settings of its run."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        self._orbax = orbax.training.Checkpointer(
            folder.absolute(),
            preservation_policy=orbax.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
        )

    def save(self, step: int, state: State, settings: dict[str, Any]) -> None:
        """Returns once the state is copied off the devices. The writing goes on in the background."""
        with self._writing():
            metadata = {"format": FORMAT, "settings": settings}
            self._orbax.save_async(step, state._asdict(), force=True, custom_metadata=metadata)

    def raise_if_a_save_failed(self) -> None:
        """Does not wait for one that is under way."""
        with self._writing():
            if not self._orbax.is_saving_in_progress():
                self._orbax.wait()

    def close(self) -> None:
        with self._writing():
            self._orbax.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RunError(
                f"saving a checkpoint in {self._folder} failed ({_gist(error)}); earlier ones are untouched. "
                "Make room or restore access, and run again to resume."
            ) from error


def _gist(error: Exception) -> str:
    """TensorStore's messages run to pages, with the system's error code somewhere inside."""
    text = " ".join(str(error).split())
    code = re.search(r"os_error_code='(\d+)'", text)
    return os.strerror(int(code[1])) if code else f"{type(error).__name__}: {text[:200]}"
