"""Saves checkpoints in the background, and keeps the newest few and those with the lowest held-out loss.

An old checkpoint is deleted only once a new one is committed. Each stores its `Standing`, so the ranking holds across
resumes. Losses compare only within one held-out set. If a resume changes the set, the best on the earlier set stay.
"""

import contextlib
import hashlib
import json
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from orbax.checkpoint import v1 as orbax

from jaxcp._errors import RunError, UnreachableError
from jaxcp.data.batches import HeldOutBatches
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.runs.checkpoint import BASE, CHECKSUMS, FORMAT, DamagedError, checkpoints_in, local_context, short_reason
from jaxcp.runs.checksums import checksum, is_offloaded, on_device
from jaxcp.runs.config import CheckpointConfig
from jaxcp.runs.folder import RunFolder
from jaxcp.runs.migrations import objective_as_hashed
from jaxcp.storage.files import Location, bucket_failure, is_local, make_folder, reaching, remove_folder


class Standing(NamedTuple):
    held_out_set: str | None = None  # from `held_out_digest`
    held_out_loss: float | None = None  # None if the step was not scored
    is_extra: bool = False  # the step was saved only for its loss, and does not count toward `checkpoint.keep`


Standings = Mapping[int, Standing]  # by step
UNSCORED = Standing()


def standings_in(folder: Location) -> dict[int, Standing]:
    """A checkpoint that is damaged, or that stores no standing, counts as one that was not scored."""
    standings = {}
    for checkpoint in checkpoints_in(folder):
        standings[checkpoint.step] = UNSCORED
        with contextlib.suppress(DamagedError):
            standings[checkpoint.step] = Standing(**checkpoint.metadata().get("standing", {}))
    return standings


def held_out_digest(batches: HeldOutBatches, settings: dict[str, Any]) -> str:
    """Identifies what a held-out loss measures: the rows that are scored, and the objective."""
    digest = hashlib.sha256(json.dumps(objective_as_hashed(settings), sort_keys=True).encode())
    for position in range(batches.rows_scored):
        step, index = divmod(position, batches.size)
        row = batches.row(step + 1, index).whole()
        # The samples' numbers follow the batch's size, and the further targets the model. Neither changes the loss.
        for array in jax.tree.leaves(row._replace(samples=None, ahead=())):
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _ranked(standings: Standings, held_out_set: str | None) -> list[int]:
    """Lists the steps that were scored on this set, from the lowest loss up. Of equals, the earlier comes first."""
    scores = [
        (standing.held_out_loss, step)
        for step, standing in standings.items()
        if standing.held_out_set == held_out_set and standing.held_out_loss is not None
    ]
    return [step for _, step in sorted(scores)]


def best_step(standings: Standings) -> int | None:
    """Returns the step with the lowest loss on the run's latest held-out set that has scored any."""
    for step in sorted(standings, reverse=True):
        if steps := _ranked(standings, standings[step].held_out_set):
            return steps[0]
    return None


def steps_to_keep(standings: Standings, config: CheckpointConfig) -> set[int]:
    regular = sorted(step for step, standing in standings.items() if not standing.is_extra)
    kept = {max(standings), *regular[-config.keep :]}
    for held_out_set in {standing.held_out_set for standing in standings.values()}:
        kept.update(_ranked(standings, held_out_set)[: config.keep_best])
    return kept


class _KeepAllBut:
    """A preservation policy for Orbax."""

    steps: Collection[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: object) -> list[bool]:
        return [checkpoint.step not in self.steps for checkpoint in checkpoints]


class Saver:
    """Writes one folder for each saved step. Only a trainer that has claimed the run's folder may make one."""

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
        self._folder = folder
        self._config = config
        self._metadata = metadata
        self._check_claim = check_claim
        self._is_first = jax.process_index() == 0
        self._finishing: threading.Thread | None = None
        self._error: RunError | None = None
        self._retention = _KeepAllBut()
        self._shared_context = orbax.Context()
        self._shared_context.asynchronous.timeout_secs = config.timeout_seconds
        self._shared_context.asynchronous.post_finalization_callback = lambda: before_commit()
        # Only a save itself runs in the context of all processes. Otherwise a process whose save has failed would wait
        # for the others until the timeout before it raised, while they waited for its shards.
        with reaching(folder):
            self._checkpointer = orbax.training.Checkpointer(
                str(folder.absolute()),
                context=local_context(),
                preservation_policy=self._retention,
                lightweight_initialize=True,
                # In a bucket this would delete every folder that has no commit file, such as the frozen base's.
                cleanup_tmp_directories=self._is_first and is_local(folder),
            )
        self._newest = max((checkpoint.step for checkpoint in checkpoints_in(folder)), default=None)
        # Only process 0 deletes checkpoints, so only it reads their standings.
        self.standings = standings_in(folder) if self._is_first else {}

    def is_among_best(self, step: int, standing: Standing) -> bool:
        """Whether a checkpoint of this step would be kept for its held-out loss. Only process 0 knows."""
        steps = _ranked(self.standings | {step: standing}, standing.held_out_set)
        return self._is_first and step in steps[: self._config.keep_best]

    def save(
        self,
        step: int,
        state: NamedTuple,
        standing: Standing = UNSCORED,
        keep_all: bool = False,
        step_metadata: Mapping[str, Any] = {},
    ) -> None:
        """Returns once the state is copied off the devices. The writing goes on in the background.

        With `keep_all`, this save deletes no older checkpoint. A step that is saved already is left as it is.
        """
        self.wait()
        if step == self._newest:
            return
        if self._is_first:
            self.standings[step] = standing
            kept = set(self.standings) if keep_all else steps_to_keep(self.standings, self._config)
            self._retention.steps = self.standings.keys() - kept
            self.standings = {each: self.standings[each] for each in kept}
        checksums = {name: checksum(tree) for name, tree in state._asdict().items()}
        metadata = {
            "format": FORMAT,
            "standing": standing._asdict(),
            CHECKSUMS: checksums,
            **step_metadata,
        } | self._metadata
        started = time.monotonic()
        try:
            self._check_claim()
            parts = jax.tree.map(_safe_from_donation, state._asdict())
            with self._shared_context:
                writing = self._checkpointer.save_async(step, parts, force=True, custom_metadata=metadata)
        except Exception as error:
            raise self._failure(error, started) from error
        self._finishing = threading.Thread(target=self._finish, args=[writing.result, step, started], daemon=True)
        self._finishing.start()

    def wait(self, seconds: float | None = None) -> None:
        """Waits for the save in progress, and raises its error if it has failed."""
        if self._finishing:
            self._finishing.join(seconds)
        if self._error:
            raise self._error

    def _finish(self, await_commit: Callable[[], object], step: int, started: float) -> None:
        try:
            await_commit()
            self._newest = step
        except Exception as error:
            self._error = self._failure(error, started)

    def _failure(self, error: Exception, started: float) -> RunError:
        reason = short_reason(error)
        is_unreachable = isinstance(bucket_failure(error, self._folder) or error, UnreachableError)
        remedy = "Check the connection to the bucket" if is_unreachable else "Make room or restore access"
        if isinstance(error, TimeoutError) and time.monotonic() - started >= self._config.timeout_seconds - 1:
            reason = f"it took more than checkpoint.timeout_seconds={self._config.timeout_seconds}"
            is_unreachable = not is_local(self._folder)
            remedy = "Raise that limit or check the storage"
        stands = f", and step {self._newest} stands" if self._newest else ""
        message = f"saving a checkpoint in {self._folder} failed ({reason}){stands}. {remedy}, and run again to resume."
        failure = UnreachableError(message) if is_unreachable else RunError(message)
        failure.__cause__ = error
        return failure


class _Base(NamedTuple):
    weights: Weights


def save_base(run: RunFolder, base: Weights, config: CheckpointConfig, hosts: Hosts) -> None:
    """Replaces the base of any earlier attempt. Call it only for a run that has no checkpoint."""
    folder = run.checkpoints / BASE
    with hosts.together():
        if hosts.is_first:
            remove_folder(folder)
            make_folder(folder)
    with hosts.together():
        saver = Saver(folder, config, {}, run.check_claim)
    saver.save(1, _Base(base))
    saver.wait()


def base_metadata(base: Weights | None) -> dict[str, object]:
    """Returns what each checkpoint stores of its base."""
    return {BASE: {"weights": checksum(base)}} if base else {}


def _safe_from_donation(array: jax.Array) -> jax.Array:
    """Copies an array that is offloaded to the host.

    Orbax writes such an array from its own buffer, which the next step could then not overwrite. The copy goes by way
    of the device, and is awaited so that only one array is there at a time.
    """
    if not is_offloaded(array):
        return array
    return jax.device_put(on_device(array), array.sharding, may_alias=False).block_until_ready()
