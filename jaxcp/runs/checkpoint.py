"""Lists and reads a run's checkpoints, and restores the newest one that all processes can read.

A run's *base* is what LoRA leaves frozen, or the reference model of an objective such as DPO. It is stored once, and
each checkpoint holds its checksum. So a run needs nothing of `model.source` once it has started.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from orbax.checkpoint import v1 as orbax

from jaxcp._errors import InputError, RunError
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.runs.checksums import checksum
from jaxcp.runs.migrations import migrated_settings
from jaxcp.runs.streaming import DiskArray, copy_chunks
from jaxcp.storage.files import Location, bucket_failure, folders_in, is_local, reaching, rename_folder

FORMAT = 4  # the earlier formats hold the same arrays, and `migrations.py` reads their settings
CHECKSUMS = "ordered_checksums"  # their key in a checkpoint's metadata
BASE = "base"  # a folder beside the checkpoints, which holds the base as a checkpoint of step 1

Value = TypeVar("Value")
State = TypeVar("State", bound=NamedTuple)  # its fields, the *parts*, are trees of arrays


class DamagedError(InputError):
    """A checkpoint cannot be read, but an earlier one may still be usable."""

    @property
    def fault(self) -> str:
        """The message without its remedy."""
        return str(self).rpartition(";")[0]


@dataclass(frozen=True)
class Checkpoint:
    """A saved step. Reading it changes nothing in the run's folder, and waits for no other process."""

    path: Location

    @property
    def step(self) -> int:
        return int(self.path.name)

    def is_committed(self) -> bool:
        """On a disk Orbax commits a checkpoint by giving its folder its name, and in a bucket by writing this file."""
        return is_local(self.path) or (self.path / "commit_success.txt").exists()

    def metadata(self) -> dict[str, Any]:
        def read(path: str) -> dict[str, Any]:
            saved: Any = orbax.metadata(path).custom_metadata
            return saved | {"format": saved["format"]}  # one that names no format counts as damaged

        saved = self._read(read)
        if (found := saved["format"]) not in range(1, FORMAT + 1):
            raise InputError(
                f"{self.path} has checkpoint format {found}, but this jaxcp reads 1 to {FORMAT}; upgrade jaxcp."
            )
        return saved | {"settings": migrated_settings(saved)} if "settings" in saved else saved  # a base has none

    def state(self, like: State) -> State:
        """Loads the state without checking it. `check` is separate, because all processes must call it together."""
        return like._replace(**self._read(lambda path: orbax.load(path, like._asdict())))

    def weights(self, like: Weights) -> Weights:
        if isinstance(jax.tree.leaves(like)[0], DiskArray):
            parts = {"weights": self._read(partial(copy_chunks, like))}
        else:
            parts = self._read(lambda path: orbax.load(path, {"weights": like}), partly=True)
        self.check(parts, self.metadata())
        return parts["weights"]

    def base(self, like: Weights) -> Weights:
        """Reads the run's base, and makes sure that this checkpoint was trained on it."""
        base = Checkpoint(self.path.parent / BASE / "1")
        remedy = f"restore {base.path} from a copy of this run. The checkpoints hold only the weights that were trained"
        try:
            if base.metadata()[CHECKSUMS] != self.metadata()[BASE]:
                raise InputError(f"{self.path} was trained on other frozen weights than {base.path} holds; {remedy}.")
            return base.weights(like)
        except DamagedError as error:
            raise InputError(f"the run's frozen weights are lost: {error.fault}; {remedy}.") from error

    def check(self, parts: dict[str, Weights], metadata: dict[str, Any]) -> None:
        is_ordered = CHECKSUMS in metadata
        stored = metadata.get(CHECKSUMS if is_ordered else "checksums")
        for name, tree in parts.items():
            if stored and checksum(tree, is_ordered) != stored[name]:
                raise self._damaged(f"the checksum of its {name} is wrong")

    def _read(self, read: Callable[[str], Value], partly: bool = False, is_second_try: bool = False) -> Value:
        context = local_context()
        context.pytree.loading.partial_load = partly
        try:
            with context:
                return read(str(self.path.absolute()))
        except Exception as error:  # Orbax and TensorStore raise many types for a damaged folder
            if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError | RunError):
                raise
            if failure := bucket_failure(error, self.path):
                raise failure from error
            if is_local(self.path) or is_second_try:
                raise self._damaged(short_reason(error)) from error
        # Orbax takes a file that it failed to fetch for a missing one, so a bucket's fault can look like damage.
        with reaching(self.path), contextlib.suppress(FileNotFoundError):
            (self.path / "_CHECKPOINT_METADATA").read_bytes()
        return self._read(read, partly, is_second_try=True)

    def _damaged(self, reason: str) -> DamagedError:
        return DamagedError(f"checkpoint {self.path} cannot be read ({reason}); move it away to use the one before.")


def local_context() -> orbax.Context:
    """Returns a context in which Orbax waits for no other process."""
    context = orbax.Context()
    if jax.distributed.is_initialized():
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    return context


def short_reason(error: Exception) -> str:
    """Shortens an error. TensorStore's messages run to pages, with the system's error code somewhere inside."""
    text = " ".join(str(error).split())
    if isinstance(error, InputError | RunError):
        return text.partition(";")[0]
    code = re.search(r"os_error_code='(\d+)'", text)
    return os.strerror(int(code[1])) if code else f"{type(error).__name__}: {text[:200]}"


def saves_in(folder: Location) -> list[Checkpoint]:
    """Lists the folders that are named for a step, committed or not, with the newest first."""
    saves = [Checkpoint(path) for path in folders_in(folder) if re.fullmatch("[1-9][0-9]*", path.name)]
    return sorted(saves, key=lambda save: -save.step)


def checkpoints_in(folder: Location) -> list[Checkpoint]:
    """Lists the committed checkpoints, with the newest first."""
    with reaching(folder):
        return [save for save in saves_in(folder) if save.is_committed()]


class Restored(NamedTuple, Generic[State]):
    checkpoint: Checkpoint
    state: State
    changes: list[str]


def restore(
    folder: Location, like: State, accept: Callable[[dict[str, Any]], list[str]], hosts: Hosts
) -> Restored[State] | None:
    """Restores the newest readable checkpoint, and renames newer ones that are damaged.

    `accept` takes the saved settings, and either lists how the present ones differ or refuses them.
    """
    damaged: dict[Checkpoint, str] = {}
    with hosts.together():
        steps = [checkpoint.step for checkpoint in checkpoints_in(folder)] if hosts.is_first else []
    for step in hosts.exchange(steps)[0]:
        checkpoint = Checkpoint(folder / str(step))
        try:
            metadata = _read_in_all(checkpoint.metadata, hosts)
            changes = accept(metadata["settings"])
            state = _read_in_all(partial(checkpoint.state, like), hosts)
            checkpoint.check(state._asdict(), metadata)
        except DamagedError as error:
            damaged[checkpoint] = error.fault
            continue
        # They are renamed only after a success. If none can be read, the fault probably lies elsewhere.
        with hosts.together():
            for newer, fault in damaged.items() if hosts.is_first else ():
                hosts.say(f"note: {fault}, so it is now {_set_aside(newer.path)}, and step {step} is used.")
        return Restored(checkpoint, state, changes)
    if damaged:
        fault = next(iter(damaged.values()))
        raise InputError(f"{fault}, and no earlier one can; restore one, or set output_dir to a new folder.")
    return None


def _read_in_all(read: Callable[[], Value], hosts: Hosts) -> Value:
    """If one process finds the checkpoint damaged, all raise `DamagedError`."""
    message = None
    with hosts.together():
        try:
            result = read()
        except DamagedError as error:
            message = str(error)
    if messages := list(filter(None, hosts.exchange(message))):
        raise DamagedError(messages[0])
    return result


def _set_aside(path: Location) -> Location:
    try:
        return rename_folder(path, f"{path.name}.damaged-{time.time_ns()}")
    except OSError as error:
        raise RunError(f"{path} is damaged and cannot be renamed ({error}); move it.") from None
