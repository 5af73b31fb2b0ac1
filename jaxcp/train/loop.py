"""Holds a run's state between its steps, and makes one step at a time. Both `run` and `Trainer` drive it.

`Loop.step` runs the compiled step on a prefetched batch or on records, scores the held-out data if that is due, and
records the metrics. `Loop.save_if_due` then starts a checkpoint if one is due or the held-out loss is among the lowest.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn, Self

import jax
import numpy as np
from jax.stages import Compiled
from pydantic import JsonValue

from jaxcp._arrays import to_host
from jaxcp._errors import InputError, Interrupted, RunError
from jaxcp.data.batches import Batches, HeldOutBatches, Start
from jaxcp.data.config import Reading
from jaxcp.data.memory import PLACE, RecordPacker, RowsInOrder, StepRecords
from jaxcp.data.prefetch import Prefetch
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.models.execution import Execution
from jaxcp.models.lora import overlaid
from jaxcp.parallel.layout import Fetched, Layout
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.parallel.sharded_model import Frozen
from jaxcp.runs.folder import SAMPLES, RunFolder
from jaxcp.runs.saver import Saver, Standing
from jaxcp.runs.source import record_stop_tokens
from jaxcp.runtime.model import LanguageModel
from jaxcp.train.job import Job
from jaxcp.train.metrics import step_metrics, with_objective_metrics
from jaxcp.train.optimizer import updates_made
from jaxcp.train.program import StateLostError, StepProgram, StepPrograms
from jaxcp.train.step import State
from jaxcp.train.watch import Metrics, MetricsFile, Tracer, peak_tflops, reporting
from jaxcp.train.watchdog import Patience, Watchdog

_IF_DIVERGED = "move the newest checkpoint away, and lower optimizer.learning_rate with checkpoint.allow_changes=true."
_AFTER_A_BAD_SCORE = (
    f"Either a record of data.held_out overflows the model, so remove it; or the run has diverged, so {_IF_DIVERGED}"
)


class Beginning(NamedTuple):
    """What a loop begins with: a checkpoint's content, or the start of a run."""

    state: State
    frozen: Frozen
    data_start: Start
    steps_done: int = 0
    carry: JsonValue = None
    stops: Sequence[str] = ()  # the tokens that have ended the answers in records from memory


class Packed(NamedTuple):
    """The records of a step, in rows."""

    records: StepRecords
    metrics: Metrics
    carry: JsonValue
    is_of_data: bool = False  # whether the step takes its place in the order of the config's data
    samples: Sequence[Metrics] = ()


class Loop:
    """Its methods need the run's mesh in context, and all processes must call them in the same order."""

    def __init__(
        self,
        job: Job,
        programs: StepPrograms,
        hosts: Hosts,
        run: RunFolder,
        saver: Saver,
        beginning: Beginning,
        held_out_set: str | None,
    ) -> None:
        """`held_out_set` is the digest under which the checkpoints' held-out losses compare."""
        self.job = job
        self.config = job.config
        self.programs = programs
        self.hosts = hosts
        self.folder = run.logs
        self.saver = saver
        self.state = beginning.state
        self.steps_done = beginning.steps_done
        self.carry = beginning.carry
        self._run = run
        self._frozen = beginning.frozen
        self.data_start = beginning.data_start
        self._stepper = job.stepper
        self._layout = job.stepper.layout
        self._skipped = self.steps_done - int(to_host(updates_made(self.state.optimizer)))
        self._standing = Standing(held_out_set)  # of the last finished step
        self._held_out = job.dataset.held_out_batches()
        self._packer = RecordPacker(job.config.data, job.dataset, job.source.architecture.vocab_size)
        self._noted: set[str] = set()
        self._stops = set(beginning.stops)
        self._prefetch: Prefetch[Fetched] | None = None
        self._samples: MetricsFile | None = None
        watch = job.config.watch
        patience = Patience(watch.stall_seconds or math.inf, self._most_flops(1), peak_tflops(watch, self._layout.mesh))
        self.watchdog = Watchdog(patience, hosts, saver.wait)

    @contextlib.contextmanager
    def running(self, has_bar: bool) -> Iterator[Self]:
        """Opens the logs and starts the watchdog. Only process 0 reports the steps."""
        with contextlib.ExitStack() as stack:
            with self.hosts.together():
                reports = reporting(self.config, self.folder, self.steps_done, self.job.last_step, has_bar)
                self._report = stack.enter_context(reports) if self.hosts.is_first else lambda _: None
                if self.job.feed and self.hosts.is_first:
                    self._samples = MetricsFile(self.folder / SAMPLES, self.steps_done)
            stack.callback(self._stop_prefetching)
            stack.enter_context(self._finishing_saves())
            stack.enter_context(self.watchdog)
            self._tracer = stack.enter_context(Tracer(self.config.watch, self.folder))
            yield self

    @property
    def model(self) -> LanguageModel:
        """The present weights, with no copy. The next step overwrites them."""
        return self.model_with(self.state.weights)

    def model_with(self, weights: Weights) -> LanguageModel:
        dataset = self.job.dataset
        model = self._blank_model.with_weights(overlaid(self._frozen.base, weights))
        trained = [*dataset.stop_tokens, *dataset.ids_of_stops(self._stops)]
        model.stop_tokens = self.job.source.stop_tokens(dataset.tokenizer, trained)
        return model

    @property
    def has_state(self) -> bool:
        """A step that fails on the devices takes the state with it."""
        return not any(x.is_deleted() for x in jax.tree.leaves(self.state))

    def pack(self, records: Sequence[Any]) -> Packed:
        """Packs a user's records. No other process takes part."""
        return Packed(self._packer.pack(records, self.config.data), {}, self.carry)

    def from_feed(self, given: Sequence[Any] | None = None) -> Packed | None:
        """Returns the records of the next step, or None if the run has no feed."""
        if not self.job.feed:
            return None
        with self._saving_after_a_fault():
            supply = self.job.feed.supply(self, given)
            with self.hosts.together():
                records = self._packer.pack(supply.records, Reading())
            self.hosts.check_same({"the digest of the step's records": records.digest()})
        return Packed(records, supply.metrics, supply.carry, given is None, supply.samples)

    def step(self, packed: Packed | None) -> Metrics:
        """Trains on the records, or else on the next batch of the config's data. It returns the step's metrics."""
        step = self.steps_done + 1
        held_out = self.config.data.held_out
        is_of_data = not packed or packed.is_of_data
        program = self.programs.of(packed.records.capacity, packed.records.has_trees) if packed else self.programs.of(1)
        with self._records(packed, program) if packed else self._data() as ready:
            compiled = self._fitted(program, ready)
            initial = self._score("initial_held_out") if held_out and step == 1 else {}
            with self._tracer.step(step), program.recovering():
                self.state, metrics = self._step(compiled, self.state, ready, step)
            if metrics.get("skipped"):
                self._skip_or_fail(metrics, is_of_data)
        self.steps_done = step
        self._standing = Standing(self._standing.held_out_set)
        if packed:
            self.carry = packed.carry
        if packed and self._samples:
            for sample in packed.samples:
                self._samples.append({"step": step} | sample)
        if not is_of_data:
            self.data_start = self.data_start._replace(other_steps=self.data_start.other_steps + 1)
        metrics |= initial
        try:
            if held_out and (step % held_out.every == 0 or step == self.config.train.last_step):
                metrics |= self._score("held_out")
        finally:  # the step stands even if it cannot be scored
            self._report(metrics.copy())
        if not math.isfinite(loss := metrics.get("held_out_loss", 0)):
            self._fail(f"the held-out loss after step {step} is {loss}", _AFTER_A_BAD_SCORE)
        self._standing = self._standing._replace(held_out_loss=metrics.get("held_out_loss"))
        return metrics

    def log_probs(self, records: Sequence[Any]) -> list[np.ndarray]:
        """Returns the log-probabilities of each record's targets, as the objective would get them from these weights.

        The records need none of the objective's columns.
        """
        with self.hosts.together():
            packed = self._packer.pack_with_places(records, Reading())
        batches = RowsInOrder(packed.rows, self.config.data.batch_size)
        stepper = self.programs.of(1, packed.has_trees).stepper
        results = self._on_each_batch(stepper.log_probs, stepper.layout, batches)
        places = np.concatenate([each.columns[PLACE][each.is_target] for each in results])
        return packed.by_record(places, np.concatenate([each.log_probs[each.is_target] for each in results]))

    def save_if_due(self, stops: bool = False) -> bool:
        """Starts a checkpoint of the last step if one is due. It returns whether any process `stops` after it."""
        step = self.steps_done
        self.saver.wait(seconds=0)
        stops = self.in_any_process(stops)
        is_due = stops or step % self.config.checkpoint.every == 0 or step == self.job.last_step
        standing = self._standing._replace(is_extra=not is_due)
        if is_due or self._is_among_best(standing):
            self._start_saving(standing)
        return stops

    def save(self, keep_all: bool = False) -> None:
        """Returns once the last finished step is committed. With `keep_all`, it deletes no older checkpoint."""
        if self.steps_done:
            self._start_saving(self._standing, keep_all)
        self.saver.wait()

    def in_any_process(self, is_true: bool) -> bool:
        with self.watchdog.waiting():
            return self.hosts.any(is_true, self._layout.mesh)

    def _start_saving(self, standing: Standing, keep_all: bool = False) -> None:
        settings = self.job.settings | {"data_start": self.data_start._asdict()}
        metadata = {"settings": settings, "carry": self.carry, "stops": sorted(self._stops)}
        self.saver.save(self.steps_done, self.state, standing, keep_all, metadata)

    def _save_after_a_fault(self) -> str:
        """Keeps older checkpoints, since this state may be diverging. It returns a sentence on what was kept."""
        self.save(keep_all=True)
        return f"Step {self.steps_done} is saved." if self.steps_done else "Nothing was trained."

    @contextlib.contextmanager
    def _saving_after_a_fault(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            raise type(error)(f"{error} {self._save_after_a_fault()}") from error
        except Interrupted:
            raise Interrupted(f"stopped by a signal. {self._save_after_a_fault()}") from None

    def _fail(self, fault: str, remedy: str) -> NoReturn:
        raise RunError(f"{fault}. {self._save_after_a_fault()} {remedy}")

    def _skip_or_fail(self, metrics: Metrics, is_of_data: bool) -> None:
        count = self._skipped + 1
        allowed = self.config.train.skip_bad_steps
        fault = "step {step} is not finite (loss {loss:.4g}, gradient norm {grad_norm:.4g})".format_map(metrics)
        if count > allowed:
            before = (
                f"; the run has skipped {count - 1} already, and train.skip_bad_steps={allowed}" if count > 1 else ""
            )
            show = f"`jaxcp data show --step {metrics['step']}`, with this config, prints its batch. "
            remedy = (
                f"{show if is_of_data else ''}To go on without that batch, set train.skip_bad_steps={count} or more. "
                f"If the loss had been rising, {_IF_DIVERGED}"
            )
            self._fail(f"{fault}, so its update was dropped{before}", remedy)
        self._skipped = count
        self.hosts.say(f"note: {fault}, so it is skipped; that is {count} of train.skip_bad_steps={allowed}.")

    @contextlib.contextmanager
    def _data(self) -> Iterator[Prefetch[Fetched]]:
        """Yields the next batches of the config's data. After a step that fails, they start with its batch again."""
        if self._prefetch is None:
            batches = self.job.dataset.batches(self.config.seed, self.data_start)
            self._prefetch = _on_devices(self._layout, batches, range(self.steps_done + 1, self.job.last_step + 1))
            self._prefetch.top_up()
        try:
            yield self._prefetch
        except BaseException:
            self._stop_prefetching()
            raise

    def _stop_prefetching(self) -> None:
        if self._prefetch:
            self._prefetch.close()
        self._prefetch = None

    def _records(self, packed: Packed, program: StepProgram) -> Prefetch[Fetched]:
        records = packed.records
        for kind in sorted(records.notes.keys() - self._noted):
            self.hosts.say(f"note: in step {self.steps_done + 1}, {records.notes[kind]}. This is said only once.")
        self._noted.update(records.notes)
        if not self._stops.issuperset(records.stops):
            self._stops.update(records.stops)
            with self.hosts.together():
                if self.hosts.is_first:
                    record_stop_tokens(self._run.stored, self.job.dataset.ids_of_stops(self._stops))
        self.watchdog.patience.allow_for(self._most_flops(records.capacity))
        batches = RowsInOrder(records.rows, records.capacity * self.config.data.batch_size)

        def fetch(step: int) -> Fetched:
            batch, metrics = program.stepper.layout.fetch(partial(batches.row, step), batches.size)
            return Fetched(batch, metrics | records.metrics() | packed.metrics)

        return Prefetch(fetch, batches.steps)

    def _most_flops(self, capacity: int) -> float:
        return self._stepper.counts.most_flops(capacity * self.config.data.batch_size, self.config.data.seq_len)

    def _fitted(self, program: StepProgram, ready: Prefetch[Fetched]) -> Compiled:
        if program.compiled and not (program.is_watched and self.in_any_process(bool(program.lack_of_room()))):
            return program.compiled
        with self.hosts.together():
            batch = ready.peek().batch
        return program.fitted(self.state, batch, self._frozen)

    def _step(self, compiled: Compiled, state: State, ready: Prefetch[Fetched], step: int) -> tuple[State, Metrics]:
        started = time.perf_counter()
        batch, batch_metrics = ready.take()
        waited = time.perf_counter() - started
        with self.watchdog.waiting():
            state, outcome = compiled(state, batch, self._frozen)
            ready.top_up()
            outcome = to_host(outcome)
        seconds = time.perf_counter() - started
        self.watchdog.patience.learn(seconds - waited, outcome.flops.item())
        metrics = step_metrics(outcome, seconds, waited, self.config.watch, self._layout.mesh)
        return state, with_objective_metrics({"step": step} | metrics | batch_metrics, outcome)

    def _score(self, prefix: str) -> Metrics:
        if self.job.feed:
            with self._saving_after_a_fault():
                return {f"{prefix}_{name}": x for name, x in self.job.feed.score(self).items()}
        assert self._held_out
        scores = self._on_each_batch(self._stepper.score, self._layout, self._held_out)
        scores = jax.tree.map(lambda x: x.item(), scores)
        total = jax.tree.map(lambda *x: sum(x), *scores)
        means = {f"{prefix}_{name}": x / total.weight for name, x in total.sums.items()}
        return means | {f"{prefix}_tokens": total.targets}

    def _on_each_batch(
        self, function: jax.stages.Wrapped, layout: Layout, batches: HeldOutBatches | RowsInOrder
    ) -> list[Any]:
        """Applies a function of the weights, a batch and the frozen weights, and brings its results to the host."""
        results = []
        with _on_devices(layout, batches, batches.steps) as ready:
            compiled = function.lower(self.state.weights, ready.peek().batch, self._frozen).compile()
            for _ in batches.steps:
                batch = ready.take().batch
                with self.watchdog.waiting():
                    result = compiled(self.state.weights, batch, self._frozen)
                    ready.top_up()
                    results.append(to_host(result))
        return results

    def _is_among_best(self, standing: Standing) -> bool:
        if standing.held_out_loss is None:
            return False
        return self.in_any_process(self.saver.is_among_best(self.steps_done, standing))

    @cached_property
    def _blank_model(self) -> LanguageModel:
        """The loaded model chooses its strategy and kernels anew, so after a fault in one it takes only plain JAX.

        It does not take the policy that `train.remat=auto` chose, which was only known to fit the trainer's own step.
        """
        model = self._stepper.model
        for_training = {"strategy", "ulysses_size", "quantize", "quantize_linear", "gradient_dtype"}
        kept = self.config.execution.model_dump(exclude=for_training)
        plain = {"implementation": "xla"} if self._layout.kernels.has_replacement else {}
        parallelism = Parallelism(self._layout.mesh, execution=Execution(**kept | plain))
        return LanguageModel.blank(model.architecture, model.dtype, lora=model.lora, parallelism=parallelism)

    @contextlib.contextmanager
    def _finishing_saves(self) -> Iterator[None]:
        """Waits for a save in progress. After a failure the wait is limited, since another process may be gone."""
        try:
            yield
        except StateLostError:  # the run goes on from that checkpoint
            self.saver.wait()
            raise
        except BaseException:
            with contextlib.suppress(RunError):
                self.saver.wait(self.config.distributed.heartbeat_seconds / 2 if self.hosts.count > 1 else None)
            raise
        self.saver.wait()


def _on_devices(layout: Layout, batches: Batches | HeldOutBatches | RowsInOrder, steps: range) -> Prefetch[Fetched]:
    return Prefetch(lambda step: layout.fetch(partial(batches.row, step), batches.size), steps)
