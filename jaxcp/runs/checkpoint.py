"""Saves a run's state, and restores the newest checkpoint that all processes can read. Only this module uses Orbax."""

import contextlib
import math
import os
import re
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
import tensorstore
from orbax.checkpoint import v1 as orbax

from jaxcp._arrays import to_host
from jaxcp._errors import InputError, RunError, UnreachableError
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.runs.config import CheckpointConfig
from jaxcp.runs.migrations import migrated_settings
from jaxcp.runs.retention import UNSCORED, Standing, ranked, steps_to_keep
from jaxcp.runs.streaming import DiskArray, copy_chunks
from jaxcp.storage.files import Location, bucket_failure, files_under, reaching

FORMAT = 3  # formats 1 and 2 hold the same arrays, and `migrations.py` reads their settings
# On a disk Orbax commits a checkpoint by renaming its folder. A bucket cannot do that, so there it writes this last.
_COMMIT_FILE = "commit_success.txt"
_SAVED_FILES = ("_CHECKPOINT_METADATA", "orbax.checkpoint", "state")  # what else Orbax puts in a step's folder

Value = TypeVar("Value")
State = TypeVar("State", bound=NamedTuple)


class DamagedError(InputError):
    """A checkpoint cannot be read, but an earlier one may still be usable."""


@dataclass(frozen=True)
class Checkpoint:
    """A saved step. Reading it changes nothing in the run's folder, and waits for no other process."""

    path: Location

    @property
    def step(self) -> int:
        return int(self.path.name)

    def metadata(self) -> dict[str, Any]:
        def read(path: str) -> tuple[Any, int]:
            saved: Any = orbax.metadata(path).custom_metadata
            return saved, saved["format"]

        saved, found = self._read(read)
        if found not in range(1, FORMAT + 1):
            raise InputError(
                f"{self.path} has checkpoint format {found}, but this jaxcp reads 1 to {FORMAT}; upgrade jaxcp."
            )
        return saved | {"settings": migrated_settings(saved)} if "settings" in saved else saved  # a base has none

    def state(self, like: State) -> State:
        """Loads the state without checking it. `check` is separate, because all processes must call it together."""
        return type(like)(**self._read(lambda path: orbax.load(path, like._asdict())))

    def weights(self, like: Weights) -> Weights:
        if isinstance(jax.tree.leaves(like)[0], DiskArray):
            loaded = {"weights": self._read(partial(copy_chunks, like))}
        else:
            loaded = self._read(lambda path: orbax.load(path, {"weights": like}), partly=True)
        self.check(loaded, self.metadata())
        return loaded["weights"]

    def check(self, parts: dict[str, Any], metadata: dict[str, Any]) -> None:
        for kind, found in checksums(parts).items():
            if wrong := [name for name in found if kind in metadata and found[name] != metadata[kind][name]]:
                raise self._damaged(f"the checksum of its {wrong[0]} is wrong")

    def _read(self, read: Callable[[str], Value], partly: bool = False, is_second_try: bool = False) -> Value:
        context = _local_context()
        context.pytree.loading.partial_load = partly
        try:
            with context:
                return read(str(self.path.absolute()))
        except Exception as error:  # Orbax and TensorStore raise many types for a damaged folder
            if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError | RunError):
                raise
            if failure := bucket_failure(error, self.path):
                raise failure from error
            if isinstance(self.path, Path) or is_second_try:
                raise self._damaged(_short_reason(error)) from error
        # Orbax takes a file that it failed to fetch for a missing one, so a bucket's fault can look like damage.
        with reaching(self.path), contextlib.suppress(FileNotFoundError):
            (self.path / "_CHECKPOINT_METADATA").read_bytes()
        return self._read(read, partly, is_second_try=True)

    def _damaged(self, reason: str) -> DamagedError:
        return DamagedError(f"checkpoint {self.path} cannot be read ({reason}); move it away to use the one before.")


def _local_context() -> Any:
    """Returns a context in which Orbax waits for no other process."""
    context = orbax.Context()
    if jax.distributed.is_initialized():
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    return context


def checkpoints_in(folder: Location) -> list[Checkpoint]:
    """Lists the complete checkpoints, with the newest first."""
    with reaching(folder):
        found = [Checkpoint(path) for path in _step_folders(folder) if _is_committed(path)]
    return sorted(found, key=lambda checkpoint: -checkpoint.step)


def _step_folders(folder: Location) -> list[Location]:
    paths: list[Location] = []
    if isinstance(folder, Path):
        paths += folder.glob("*/")
    else:  # a bucket's `glob` would take a failure for an empty folder
        with contextlib.suppress(FileNotFoundError):
            paths += (folder / name.rpartition("/")[2] for name in folder.fs.ls(folder.path, detail=False))
    return [path for path in paths if re.fullmatch("[1-9][0-9]*", path.name)]


def _is_committed(path: Location) -> bool:
    return isinstance(path, Path) or (path / _COMMIT_FILE).exists()


def clear_leftovers(folder: Location) -> None:
    """Deletes what a kill, a full disk or a lost connection left of a save."""
    if isinstance(folder, Path):
        for leftover in (*folder.glob("*.orbax-checkpoint-tmp*"), *folder.glob("*.old"), *folder.glob(".probe-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        return
    leftovers = [path for path in _step_folders(folder) if not _is_committed(path)]
    for path in leftovers:
        if foreign := [name for name in files_under(path) if name.partition("/")[0] not in _SAVED_FILES]:
            raise InputError(
                f"{path} holds {foreign[0]}, which is no part of a checkpoint of jaxcp's; move it away, or choose "
                "another output_dir."
            )
    for path in leftovers:
        folder.fs.rm(str(path), recursive=True)


def check_arrays_can_be_written(probe: Location) -> None:
    """Overwrites an object in a bucket with TensorStore, as a save will. Call it once gcsfs has written that object.

    TensorStore is a second client. It knows fewer kinds of credentials, and finds the CA certificates by itself.
    """
    from orbax.checkpoint._src.path.gcs_utils import get_kvstore_for_gcs  # it chooses the driver for the kind of bucket

    spec = get_kvstore_for_gcs(str(probe.parent)) | {"context": {"gcs_request_retries": {"max_retries": 5}}}
    try:
        (tensorstore.KvStore.open(spec).result() / probe.name).write("", b"probe").result()
    except ValueError as error:
        if isinstance(failure := bucket_failure(error, probe), UnreachableError):
            raise failure from error
        remedy = (
            "set TENSORSTORE_CA_BUNDLE to a file of CA certificates, such as the one that `python -m certifi` names"
            if "CURL error" in str(error)
            else "it reads no federated or impersonated credentials, so use the machine's service account, a service "
            "account's key in GOOGLE_APPLICATION_CREDENTIALS, or a plain `gcloud auth application-default login`"
        )
        raise InputError(
            f"TensorStore, which writes the checkpoints, cannot write in {probe.parent} ({_short_reason(error)}); "
            f"{remedy}."
        ) from error


def standings_in(folder: Location) -> dict[int, Standing]:
    """A checkpoint that is damaged, or that stores no standing, counts as one that was not scored."""
    standings = {}
    for checkpoint in checkpoints_in(folder):
        standings[checkpoint.step] = UNSCORED
        with contextlib.suppress(DamagedError):
            standings[checkpoint.step] = Standing(**checkpoint.metadata().get("standing", {}))
    return standings


class _KeepAllBut:
    """A preservation policy for Orbax."""

    steps: Collection[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step not in self.steps for checkpoint in checkpoints]


class Saver:
    """Writes one folder for each saved step. Once a new one is complete, Orbax deletes those that are not kept."""

    def __init__(
        self,
        folder: Location,
        config: CheckpointConfig,
        metadata: dict[str, Any],
        check_claim: Callable[[], None] = lambda: None,
        before_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_claim` raises an error if another trainer has taken over the folder.

        Process 0 calls `before_commit` in the background once all arrays are written. If that raises, the save fails.
        """
        self._folder, self._config, self._metadata, self._check_claim = folder, config, metadata, check_claim
        self._finishing: threading.Thread | None = None
        self._error: Exception | None = None
        self._retention = _KeepAllBut()
        self._shared_context = orbax.Context()
        self._shared_context.asynchronous.timeout_secs = config.timeout_seconds
        self._shared_context.asynchronous.post_finalization_callback = lambda: before_commit()
        # Only a save itself runs in the context of all processes. Otherwise a process whose save has failed would wait
        # for the others until the timeout before it raised, while they waited for its shards.
        with reaching(folder):
            self._checkpointer = orbax.training.Checkpointer(
                str(folder.absolute()),
                context=_local_context(),
                preservation_policy=self._retention,
                lightweight_initialize=True,
            )
        self._newest = max((checkpoint.step for checkpoint in checkpoints_in(folder)), default=None)
        # Only process 0 deletes checkpoints, so only it reads what they stand for.
        self.standings = standings_in(folder) if jax.process_index() == 0 else {}

    def is_among_best(self, step: int, standing: Standing) -> bool:
        """Whether a checkpoint of this step would be kept for its held-out loss. Only process 0 knows."""
        steps = ranked(self.standings | {step: standing}, standing.held_out_set)
        return jax.process_index() == 0 and step in steps[: self._config.keep_best]

    def save(self, step: int, state: Any, standing: Standing = UNSCORED, keep_all: bool = False) -> None:
        """Returns once the state is copied off the devices. The writing goes on in the background.

        `state` is a named tuple of trees. With `keep_all`, this save deletes no older checkpoint. A step that is saved
        already is left as it is.
        """
        self.wait()
        if step == self._newest:
            return
        if jax.process_index() == 0:
            self.standings[step] = standing
            kept = set(self.standings) if keep_all else steps_to_keep(self.standings, self._config)
            self._retention.steps = self.standings.keys() - kept
            self.standings = {each: self.standings[each] for each in kept}
        metadata = {"format": FORMAT, "standing": standing._asdict()} | checksums(state._asdict()) | self._metadata
        started = time.monotonic()
        try:
            self._check_claim()
            parts = jax.tree.map(_safe_from_donation, state._asdict())
            with self._shared_context:
                writing = self._checkpointer.save_async(step, parts, force=True, custom_metadata=metadata)
        except Exception as error:
            raise self._failure(error, started) from error
        self._finishing = threading.Thread(target=self._finish, args=[writing, step, started], daemon=True)
        self._finishing.start()

    def wait(self, seconds: float | None = None) -> None:
        """Waits for the save in progress, and raises its error if it has failed."""
        if self._finishing:
            self._finishing.join(seconds)
        if self._error:
            raise self._error

    def _finish(self, writing: Any, step: int, started: float) -> None:
        try:
            writing.result()
            self._newest = step
        except Exception as error:
            failure = self._failure(error, started)
            failure.__cause__ = error
            self._error = failure

    def _failure(self, error: Exception, started: float) -> RunError:
        kind, reason, remedy = RunError, _short_reason(error), "Make room or restore access"
        if isinstance(error, TimeoutError) and time.monotonic() - started >= self._config.timeout_seconds - 1:
            kind = RunError if isinstance(self._folder, Path) else UnreachableError
            reason = f"it took more than checkpoint.timeout_seconds={self._config.timeout_seconds}"
            remedy = "Raise that limit or check the storage"
        elif isinstance(bucket_failure(error, self._folder) or error, UnreachableError):
            kind, remedy = UnreachableError, "Check the connection to the bucket"
        standing = f", and step {self._newest} stands" if self._newest else ""
        return kind(
            f"saving a checkpoint in {self._folder} failed ({reason}){standing}. {remedy}, and run again to resume."
        )


def _safe_from_donation(array: Any) -> Any:
    """Copies an array that is offloaded to the host.

    Orbax writes such an array from its own buffer, which the next step could then not overwrite. The copy goes by way
    of the device, and is awaited so that only one array is there at a time.
    """
    if not isinstance(array, jax.Array) or array.sharding.memory_kind != "pinned_host":
        return array
    return jax.device_put(_on_device(array), array.sharding, may_alias=False).block_until_ready()


def _on_device(array: jax.Array) -> jax.Array:
    """It uses `jit`, because on a CPU JAX 0.12 cannot otherwise move an array that a step has offloaded."""
    return _moved(array, array.sharding.with_memory_kind("device"))


_moved = jax.jit(jax.device_put, static_argnums=1)


def _short_reason(error: Exception) -> str:
    """Shortens an error. TensorStore's messages run to pages, with the system's error code somewhere inside."""
    text = " ".join(str(error).split())
    if isinstance(error, InputError | RunError):
        return text.partition(";")[0]
    code = re.search(r"os_error_code='(\d+)'", text)
    return os.strerror(int(code[1])) if code else f"{type(error).__name__}: {text[:200]}"


class Restored(NamedTuple, Generic[State]):
    step: int
    state: State
    changes: list[str]


def restore(
    folder: Location, like: State, accept: Callable[[dict[str, Any]], list[str]], hosts: Hosts
) -> Restored | None:
    """Restores the newest readable checkpoint, and renames newer ones that are damaged.

    `accept` takes the saved settings, and either lists how the present ones differ or refuses them.
    """

    def on_all(read: Callable[[], Value]) -> Value:
        reason = None
        with hosts.together():
            try:
                result = read()
            except DamagedError as error:
                reason = str(error)
        if reasons := list(filter(None, hosts.exchange(reason))):
            raise DamagedError(reasons[0])
        return result

    def read(checkpoint: Checkpoint) -> Restored:
        metadata = on_all(checkpoint.metadata)
        changes = accept(metadata["settings"])
        state = on_all(lambda: checkpoint.state(like))
        checkpoint.check(state._asdict(), metadata)
        return Restored(checkpoint.step, state, changes)

    damaged: dict[Checkpoint, str] = {}
    with hosts.together():
        steps = [checkpoint.step for checkpoint in checkpoints_in(folder)] if hosts.is_first else []
    for step in hosts.exchange(steps)[0]:
        try:
            restored = read(checkpoint := Checkpoint(folder / str(step)))
        except DamagedError as error:
            damaged[checkpoint] = str(error).rpartition(";")[0]
            continue
        # They are renamed only after a success. If none can be read, the fault probably lies elsewhere.
        with hosts.together():
            for checkpoint, reason in damaged.items() if hosts.is_first else ():
                hosts.say(f"note: {reason}, so it is now {_set_aside(checkpoint)}, and step {step} is used.")
        return restored
    if damaged:
        raise InputError(
            f"{next(iter(damaged.values()))}, and no earlier one can; restore one, or set output_dir to a new folder."
        )
    return None


def _set_aside(checkpoint: Checkpoint) -> Location:
    path = checkpoint.path
    name = f"{path.name}.damaged-{time.time_ns()}"
    if not isinstance(path, Path):
        with reaching(path):
            path.fs.mv(path.path, path.with_name(name).path, recursive=True)
        return path.with_name(name)
    try:
        return path.rename(path.with_name(name))
    except OSError as error:
        raise RunError(f"{checkpoint.path} is damaged and cannot be renamed ({error.strerror}); move it.") from None


_CHUNK = 2**16  # words that NumPy mixes at a time, so that they stay in the processor's cache
# These three odd numbers are part of the checkpoint's format.
_SPREAD, _FIRST, _SECOND = 0x9E3779B1, np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def checksums(parts: dict[str, Any]) -> dict[str, dict[str, int]]:
    """Returns two kinds of checksum for each part, under the keys that they have in the checkpoint's metadata.

    `checksums` is the sum of the part's 32-bit words. `ordered_checksums` mixes each word with its index first, so it
    also changes when rows or whole arrays are swapped. Older checkpoints have only the first kind.
    """
    plain, ordered = {}, {}
    for name, tree in parts.items():
        leaves = jax.tree.leaves(tree)
        on_host = isinstance(leaves[0], np.ndarray | DiskArray)
        sums = np.array(list(map(_sums_on_host, leaves)) if on_host else _sums_of_shards(leaves))
        plain[name] = int(sums[:, 0].sum()) % 2**32
        ordered[name] = zlib.crc32(sums[:, 1].astype("<u4").tobytes())
    return {"checksums": plain, "ordered_checksums": ordered}


def _words(array: Any) -> Any:
    """Returns one 32-bit word for each element."""
    return array.view(np.uint32) if array.dtype.itemsize == 4 else array.view(np.uint16).astype(np.uint32)


def _mixed_sum(words: Any) -> Any:
    words = (words ^ (words >> 16)) * _FIRST
    words = (words ^ (words >> 13)) * _SECOND
    return (words ^ (words >> 16)).sum(dtype=np.uint32)


def _sums_on_host(array: np.ndarray | DiskArray) -> tuple[int, int]:
    flat, plain, mixed = array.ravel(), 0, 0
    offsets = np.arange(min(flat.shape[0], _CHUNK), dtype=np.uint32) * np.uint32(_SPREAD)
    for start in range(0, flat.shape[0], _CHUNK):
        words = _words(flat[start : start + _CHUNK])
        plain += int(words.sum(dtype=np.uint32))
        mixed += int(_mixed_sum(words + offsets[: words.size] + np.uint32(start * _SPREAD % 2**32)))
    return plain % 2**32, mixed % 2**32


def _sums_of_shards(leaves: list[jax.Array]) -> list[Any]:
    """An offloaded optimizer's arrays visit their devices one at a time, since those may have no room for all."""
    if all(x.sharding.memory_kind != "pinned_host" for x in leaves):
        return to_host(_sums_on_devices(leaves))
    return [to_host(_sums_on_devices([_on_device(x)]))[0] for x in leaves]


@jax.jit
def _sums_on_devices(leaves: list[jax.Array]) -> list[tuple[jax.Array, jax.Array]]:
    def sums(array: jax.Array) -> tuple[jax.Array, jax.Array]:
        words = indexed = _words(array)
        # The index is added one axis at a time, since flattening a sharded array would gather it.
        for axis, size in enumerate(array.shape):
            stride = np.uint32(math.prod(array.shape[axis + 1 :]) * _SPREAD % 2**32)
            shape = [size if each == axis else 1 for each in range(array.ndim)]
            indexed += jax.lax.broadcasted_iota(np.uint32, shape, axis) * stride
        return words.sum(dtype=np.uint32), _mixed_sum(indexed)

    return list(map(sums, leaves))
