"""Decides when a run saves a checkpoint, and what that holds beside the arrays."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from pydantic import JsonValue

from jaxcp._errors import RunError
from jaxcp.data.batches import Start
from jaxcp.distributed.hosts import Hosts
from jaxcp.runs.saver import Saver, Standing
from jaxcp.train.job import Job
from jaxcp.train.program import StateLostError
from jaxcp.train.step import State


class Progress(NamedTuple):
    """Where a run stands after its last finished step."""

    steps_done: int
    state: State
    data_start: Start
    carry: JsonValue
    stops: Collection[str]  # the tokens that have ended the answers in records from memory
    held_out_loss: float | None  # None if the step was not scored


class Saving(NamedTuple):
    """All processes must call its methods in the same order."""

    job: Job
    saver: Saver
    hosts: Hosts
    held_out_set: str | None  # the digest under which the checkpoints' held-out losses compare
    in_any_process: Callable[[bool], bool]

    def start_if_due(self, progress: Progress, stops: bool) -> bool:
        """Starts a checkpoint if one is due, or if the held-out loss is among the lowest.

        It returns whether any process `stops` after this step.
        """
        step = progress.steps_done
        self.saver.wait(seconds=0)
        stops = self.in_any_process(stops)
        is_due = stops or step % self.job.config.checkpoint.every == 0 or step == self.job.last_step
        standing = Standing(self.held_out_set, progress.held_out_loss, is_extra=not is_due)
        if is_due or self._is_among_best(step, standing):
            self._start(progress, standing)
        return stops

    def save(self, progress: Progress, keep_all: bool = False) -> None:
        """Returns once the step is committed. With `keep_all`, it deletes no older checkpoint."""
        if progress.steps_done:
            self._start(progress, Standing(self.held_out_set, progress.held_out_loss), keep_all)
        self.saver.wait()

    def after_a_fault(self, progress: Progress) -> str:
        """Keeps older checkpoints, since this state may be diverging. It returns a sentence on what was kept."""
        self.save(progress, keep_all=True)
        return f"Step {progress.steps_done} is saved." if progress.steps_done else "Nothing was trained."

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Waits for a save in progress. After a failure the wait is limited, since another process may be gone."""
        try:
            yield
        except StateLostError:  # the run goes on from that checkpoint
            self.saver.wait()
            raise
        except BaseException:
            with contextlib.suppress(RunError):
                self.saver.wait(self.job.config.distributed.heartbeat_seconds / 2 if self.hosts.count > 1 else None)
            raise
        self.saver.wait()

    def _is_among_best(self, step: int, standing: Standing) -> bool:
        if standing.held_out_loss is None:
            return False
        return self.in_any_process(self.saver.is_among_best(step, standing))

    def _start(self, progress: Progress, standing: Standing, keep_all: bool = False) -> None:
        settings = self.job.settings | {"data_start": progress.data_start._asdict()}
        metadata = {"settings": settings, "carry": progress.carry, "stops": sorted(progress.stops)}
        self.saver.save(progress.steps_done, progress.state, standing, keep_all, metadata)
