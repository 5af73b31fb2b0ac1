"""Holds a run's state between its steps, and makes one step at a time. Both `run` and `Trainer` drive it.

`Loop.step` runs the compiled step on a prefetched batch or on records, scores the held-out data if that is due, and
records the metrics. `Loop.save_if_due` then starts a checkpoint. `scoring.py` and `saving.py` do that work.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn, Self

import jax
from jax.sharding import Mesh
from jax.stages import Compiled
from pydantic import JsonValue

from jaxcp._arrays import to_host
from jaxcp._errors import InputError, Interrupted, RunError
from jaxcp.data.batches import Start
from jaxcp.data.config import Reading
from jaxcp.data.memory import RecordPacker, RowsInOrder, StepRecords
from jaxcp.data.prefetch import Prefetch
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.models.execution import Execution
from jaxcp.models.lora import overlaid
from jaxcp.parallel.layout import Fetched
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.parallel.sharded_model import Frozen
from jaxcp.runs.folder import SAMPLES, RunFolder
from jaxcp.runs.saver import Saver
from jaxcp.runs.source import record_stop_tokens
from jaxcp.runtime.model import LanguageModel
from jaxcp.train.job import Job
from jaxcp.train.metrics import step_metrics, with_objective_metrics
from jaxcp.train.optimizer import updates_made
from jaxcp.train.program import StepProgram, StepPrograms
from jaxcp.train.saving import Progress, Saving
from jaxcp.train.scoring import Scorer, on_devices
from jaxcp.train.step import State
from jaxcp.train.watch import Metrics, MetricsFile, Tracer, peak_tflops, reporting
from jaxcp.train.watchdog import Patience, Watchdog

_IF_DIVERGED = "move the newest checkpoint away, and lower the learning rate with checkpoint.allow_changes=true."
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
        self._held_out_loss: float | None = None  # of the last finished step
        self._held_out = job.dataset.held_out_batches()
        # The model may sample a padding id that its teacher lacks, though no record may hold one.
        vocab_size = job.source.architecture.vocab_size if job.feed else job.dataset.vocab_size
        self._packer = RecordPacker(job.config.data, job.dataset, vocab_size)
        self._noted: set[str] = set()
        self._stops = set(beginning.stops)
        self._prefetch: Prefetch[Fetched] | None = None
        self._samples: MetricsFile | None = None
        watch = job.config.watch
        patience = Patience(watch.stall_seconds or math.inf, self._most_flops(1), peak_tflops(watch, self._layout.mesh))
        self.watchdog = Watchdog(patience, hosts, saver.wait)
        # A method would tie the loop into a cycle, and its state would then stay on the devices after its end.
        self.in_any_process = partial(_in_any_process, hosts, self.watchdog, self._layout.mesh)
        self._saving = Saving(job, saver, hosts, held_out_set, self.in_any_process)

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
            stack.enter_context(self._saving.finishing())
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
    def scorer(self) -> Scorer:
        """Scores rows with the present weights. The next step overwrites them."""
        return Scorer(self.state.weights, self._frozen, self.programs, self._packer, self.hosts, self.watchdog)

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
        self._held_out_loss = None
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
        self._held_out_loss = metrics.get("held_out_loss")
        return metrics

    def save_if_due(self, stops: bool = False) -> bool:
        """Starts a checkpoint of the last step if one is due. It returns whether any process `stops` after it."""
        return self._saving.start_if_due(self._progress, stops)

    def save(self) -> None:
        """Returns once the last finished step is committed."""
        self._saving.save(self._progress)

    @property
    def _progress(self) -> Progress:
        return Progress(self.steps_done, self.state, self.data_start, self.carry, self._stops, self._held_out_loss)

    @contextlib.contextmanager
    def _saving_after_a_fault(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            raise type(error)(f"{error} {self._saving.after_a_fault(self._progress)}") from error
        except Interrupted:
            raise Interrupted(f"stopped by a signal. {self._saving.after_a_fault(self._progress)}") from None

    def _fail(self, fault: str, remedy: str) -> NoReturn:
        raise RunError(f"{fault}. {self._saving.after_a_fault(self._progress)} {remedy}")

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
            self._prefetch = on_devices(self._layout, batches, range(self.steps_done + 1, self.job.last_step + 1))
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
                scores = self.job.feed.score(self)
        else:
            assert self._held_out
            scores = self.scorer.means(self._stepper, self._held_out)
        return {f"{prefix}_{name}": x for name, x in scores.items()}

    @cached_property
    def _blank_model(self) -> LanguageModel:
        """The loaded model chooses its strategy and kernels anew, so after a fault in one it takes only plain JAX.

        It does not take the policy that `train.remat=auto` chose, which was only known to fit the trainer's own step.
        """
        model = self._stepper.model
        for_training = {"strategy", "ulysses_size", "quantize", "quantize_linear", "gradient_dtype"}
        kept = self.config.execution.model_dump(exclude=for_training) | {"expert": self._layout.execution.expert}
        plain = {"implementation": "xla"} if self._layout.kernels.has_replacement else {}
        parallelism = Parallelism(self._layout.mesh, execution=Execution(**kept | plain))
        return LanguageModel.blank(model.architecture, model.dtype, lora=model.lora, parallelism=parallelism)


def _in_any_process(hosts: Hosts, watchdog: Watchdog, mesh: Mesh, is_true: bool) -> bool:
    with watchdog.waiting():
        return hosts.any(is_true, mesh)
