"""The public `Trainer`, which leaves the loop over the steps to the user's program."""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike, fspath
from types import TracebackType
from typing import Any, Self

import jax
import optax

from jaxcp._errors import InputError, RunError
from jaxcp.distributed.hosts import Hosts
from jaxcp.objectives import Objective
from jaxcp.runs.folder import claim
from jaxcp.runtime.model import LanguageModel
from jaxcp.train import check_objective, check_optimizer, check_overrides
from jaxcp.train.compile_cache import restoring_compile_cache
from jaxcp.train.config import load_config
from jaxcp.train.host_memory import set_xlas_limit
from jaxcp.train.loop import Loop, Packed
from jaxcp.train.program import StateLostError, StepPrograms
from jaxcp.train.record import record_step_on_records
from jaxcp.train.start import explaining_failures, join_with_one_config, loop_from, newest_state, prepared
from jaxcp.train.stop import Signals, deferring_signals

_LEAVING = "closes the trainer"


class Trainer:
    """A run that makes one step whenever it is asked to. It takes what `run` takes, but needs no `data.files`.

    It locks `output_dir`, and resumes from the newest checkpoint there. Use it in a `with` block, or call `close`. With
    several processes, all must make the same calls.

    Raises:
        ValueError: The config, a file or the machine cannot be used.
    """

    def __init__(
        self,
        config: str | PathLike[str],
        overrides: Sequence[str] = (),
        *,
        objective: Objective | None = None,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        check_overrides(overrides)
        check_objective(objective)
        check_optimizer(optimizer)
        settings = load_config(fspath(config), overrides)
        set_xlas_limit(settings.train)
        signals = Signals()  # they are never caught, and so stay the program's
        self._hosts = hosts = join_with_one_config(settings, signals)
        self._loop: Loop | None = None
        self._last_model: LanguageModel | None = None  # these two outlast the loop
        self._last_step = 0
        self._running = contextlib.ExitStack()  # the loop's logs and threads
        with contextlib.ExitStack() as stack, explaining_failures(settings, hosts), jax.set_mesh(None):
            stack.enter_context(restoring_compile_cache())
            self._job = job = prepared(settings, objective, optimizer, hosts, signals, has_default_data=False)
            self._programs = StepPrograms(job, hosts)
            self._run = stack.enter_context(claim(job.config.output_dir, hosts))
            hosts.say("\n".join(job.describe()))
            stack.enter_context(self._running)
            with jax.set_mesh(job.stepper.layout.mesh):
                self._open_loop()
            self._resources = stack.pop_all()
        self._is_in_a_block = False
        self._if_abandoned = weakref.finalize(self, _abandon, self._resources, hosts)

    @property
    def steps_done(self) -> int:
        """The number of steps that the run has made, with those before a resume."""
        return self._loop.steps_done if self._loop else self._last_step

    @property
    def model(self) -> LanguageModel:
        """The present weights with no copy, on the run's mesh, in the form that `jaxcp.hf.load` returns.

        The next step reuses the memory of its arrays, so take the model anew after each. Under LoRA it keeps its
        adapters unmerged. After `close` it holds the last weights.
        """
        return self._last_model or self._open().model

    def step(self, records: Iterable[Any] | None = None) -> dict[str, Any]:
        """Makes one update from all the `records`, and returns its line of `metrics.jsonl`.

        Args:
            records: Dicts in any form that a file may hold, in which arrays may stand for lists. They may fill any
                number of rows. If the run samples its answers, they are prompts. The default is the next batch of the
                config's data.

        Raises:
            ValueError: A record cannot be trained, or the run is at its last step. The trainer is as it was.
            RuntimeError: The step was not finite, so it was dropped; or the run had to stop.
        """
        if isinstance(records, str | bytes | Mapping) or not isinstance(records, Iterable | None):
            raise TypeError(f"records is a {type(records).__name__}, but must be a list of records; pass [record].")
        given = None if records is None else list(records)  # the user's generator runs outside the run's mesh
        self._check_has_a_step(given)
        step = self.steps_done + 1
        with self._working(), deferring_signals():
            packed = self._packed(given)
            while self.steps_done + 1 == step:
                if given is not None:
                    self._record_use_of_records()
                with contextlib.suppress(StateLostError):
                    metrics = self._open().step(packed)
                    self._open().save_if_due()
                    if not self._is_in_a_block:  # nothing would finish the checkpoint if the program ended now
                        self._open().saver.wait()
                    return metrics
                self._go_back()
        raise RunError(
            f"step {step} ran out of memory and spoilt the state, so the trainer has gone back to step "
            f"{self.steps_done}, with a leaner remat policy. Go on from there; `steps_done` gives that step."
        )

    def save(self) -> None:
        """Returns once a checkpoint of the last step is committed. Before the first step there is nothing to save."""
        loop = self._open()
        with self._working():
            self._agree_on("saves")
            with deferring_signals():
                loop.save()

    def close(self) -> None:
        """Saves the last step, closes the logs, and unlocks the folder."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self._open()
        self._is_in_a_block = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._loop is None or not self._loop.has_state:
            self._leave(error)
            return
        try:
            with self._working():
                # After an exception, another process may be waiting for this one in a collective.
                self._hosts.exchange(_LEAVING, self._job.config.distributed.heartbeat_seconds if error else None)
                self._save_and_leave()
        except RunError as failure:
            if error is None:
                raise
            error.add_note(f"The trainer could not save its last step: {failure}")
        finally:
            self._leave(error)

    def _open(self) -> Loop:
        if self._loop is None:
            raise RunError("the trainer is closed; make a new one, which resumes from the newest checkpoint.")
        if not self._loop.has_state:
            raise RunError(
                "a step has failed on the devices and spoilt the state; close the trainer, and make a new one, which "
                "resumes from the newest checkpoint."
            )
        return self._loop

    def _open_loop(self) -> None:
        self._has_taken_records = False
        restored = newest_state(self._job, self._run, self._hosts)
        loop = loop_from(restored, self._job, self._programs, self._run, self._hosts)
        self._loop = self._running.enter_context(loop.running(has_bar=False))  # a bar would take over the terminal

    def _record_use_of_records(self) -> None:
        if self._has_taken_records:
            return
        with self._hosts.together():
            if self._hosts.is_first:
                record_step_on_records(self._job, self._run.stored, self.steps_done + 1)
        self._has_taken_records = True

    def _go_back(self) -> None:
        self._loop = None
        self._running.close()
        gc.collect()  # the failed attempt's arrays must leave the devices before they are read again
        self._open_loop()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """The run's mesh is in context only during a call, so the user's own arrays go where they would without it."""
        with explaining_failures(self._job.config, self._hosts), jax.set_mesh(self._job.stepper.layout.mesh):
            yield

    def _check_has_a_step(self, records: list[Any] | None) -> None:
        job = self._job
        done = self._open().steps_done
        if done >= job.last_step:
            if done < job.config.train.last_step:
                raise InputError(f"the run is at train.stop_after={job.last_step}; make a new Trainer without that.")
            raise InputError(
                f"the run is at step {done}, and train.steps={job.last_step}; make a new Trainer with more. If the "
                "learning rate's schedule depends on that number, set checkpoint.allow_changes=true too."
            )
        if records is None and not job.dataset.sizes:
            raise InputError("step got no records, and the config names no data; pass some, or set data.files.")

    def _packed(self, records: list[Any] | None) -> Packed | None:
        if records is None:
            self._agree_on("takes the config's data")
            return self._open().from_feed()
        if self._job.feed:
            self._agree_on(f"samples answers to {len(records):,} records")
            return self._open().from_feed(records)
        try:
            packed = self._open().pack(records)
        except InputError as error:
            self._agree_on(f"refuses its records ({error})")
            raise
        self._agree_on(f"has {len(records):,} records with the digest {packed.records.digest()}")
        return packed

    def _agree_on(self, action: str) -> None:
        """Refuses a call unless all processes make it alike. If one is leaving, all save the last step and leave."""
        actions = self._hosts.exchange(action)
        if _LEAVING in actions:
            self._save_and_leave()
            raise RunError(
                f"process {actions.index(_LEAVING)} has closed its trainer, so all have saved step {self.steps_done} "
                "and closed theirs; see that process's output."
            )
        if others := [index for index, each in enumerate(actions) if each != actions[0]]:
            raise InputError(
                f"process 0 {actions[0]}, but process {others[0]} {actions[others[0]]}; make the same call, with the "
                "same list of records, in every process."
            )

    def _save_and_leave(self) -> None:
        with deferring_signals():
            self._open().save()
        self._leave(None)

    def _leave(self, error: BaseException | None) -> None:
        if loop := self._loop:
            self._last_step = loop.steps_done
            self._last_model = loop.model if loop.has_state else None
        self._loop = None  # which frees the optimizer's state
        if self._job.teacher:
            self._job.teacher.free()
        self._if_abandoned.detach()
        self._resources.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)


def _abandon(resources: contextlib.ExitStack, hosts: Hosts) -> None:
    """It cannot save, since that takes all processes at once, and threads that an ending program no longer gets."""
    hosts.say("note: a trainer was not closed, so any steps after its newest checkpoint are not saved.")
    resources.close()
