"""Runs steps until the run is finished or is asked to stop.

Each turn of the loop runs the compiled step on a prefetched batch, scores the held-out data if that is due, records the
metrics, calls the callbacks, and starts a checkpoint if one is due or the held-out loss is among the lowest so far.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jax

from jaxcp._arrays import to_host
from jaxcp._errors import InputError, RunError
from jaxcp.data.batches import Batches, HeldOutBatches
from jaxcp.data.dataset import Dataset
from jaxcp.data.prefetch import Prefetch
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.models.lora import overlaid
from jaxcp.parallel.layout import Fetched
from jaxcp.runs.folder import METRICS
from jaxcp.runs.saver import Saver, Standing
from jaxcp.runtime.mesh import Parallelism
from jaxcp.runtime.model import LanguageModel
from jaxcp.train import Callback, Result, Step
from jaxcp.train.config import Config
from jaxcp.train.metrics import Metrics, MetricsFile, mtp_and_moe_metrics, progress
from jaxcp.train.optimizer import updates_made
from jaxcp.train.step import State, Trainer
from jaxcp.train.stop import Signals
from jaxcp.train.watch import Tracer, dashboards, peak_memory_bytes, peak_tflops
from jaxcp.train.watchdog import Watchdog


@dataclass(frozen=True)
class Loop:
    config: Config
    trainer: Trainer
    dataset: Dataset
    hosts: Hosts
    folder: Path
    saver: Saver
    signals: Signals
    callbacks: Sequence[Callback]
    watchdog: Watchdog
    held_out_set: str | None  # the digest under which the checkpoints' held-out losses compare
    base: Weights | None = None  # the frozen weights

    def run(self, state: State, done: int) -> Result:
        config = self.config
        held_out = self.dataset.held_out_batches()
        steps = range(done + 1, (config.train.stop_after or config.train.last_step) + 1)
        batches = self.dataset.batches(config.seed)
        skipped = done - int(to_host(updates_made(state.optimizer)))
        with (
            self._recording(done, steps[-1]) as record,
            self._on_devices(batches, steps) as ready,
            self._finishing_saves(),
            self.watchdog,
            Tracer(config.watch, self.folder) as tracer,
        ):
            with self.hosts.together():  # all wait for the compile, or the first collective could time out
                program = self.trainer.step.lower(state, ready.peek().batch, self.base).compile()
            initial = self._score(state, held_out, "initial_held_out") if held_out and not done else {}
            for step in steps:
                with tracer.step(step):
                    state, metrics = self._step(program, state, ready, step)
                if metrics.get("skipped"):
                    skipped += 1
                    if skipped > config.train.skip_bad_steps:
                        self._fail(state, step - 1, *_bad_step_message(metrics, skipped, config))
                    self.hosts.say(
                        f"note: {_not_finite(metrics)}, so it is skipped; that is {skipped} of "
                        f"train.skip_bad_steps={config.train.skip_bad_steps}."
                    )
                metrics |= initial
                initial = {}
                if held_out and (step % held_out.every == 0 or step == config.train.last_step):
                    metrics |= self._score(state, held_out, "held_out")
                record(metrics)
                if not math.isfinite(metrics.get("held_out_loss", 0)):
                    self._fail(state, step, *_bad_score_message(metrics))
                event = Step(metrics.copy(), partial(self._model, state))
                for callback in self.callbacks:
                    callback(event)

                self.saver.wait(seconds=0)
                stops = self._in_any_process(self.signals.came or event._stops)
                is_due = stops or step % config.checkpoint.every == 0 or step == steps[-1]
                standing = Standing(self.held_out_set, metrics.get("held_out_loss"), is_extra=not is_due)
                if is_due or self._is_among_best(step, standing):
                    self.saver.save(step, state, standing)
                if stops:
                    break
        if step == config.train.last_step:
            return Result("finished", step)
        is_preempted = step < steps[-1] and any(self.hosts.exchange(self.signals.came))
        return Result("preempted" if is_preempted else "stopped", step)

    def _in_any_process(self, is_true: bool) -> bool:
        with self.watchdog.waiting():
            return self.hosts.any(is_true, self.trainer.layout.mesh)

    def _is_among_best(self, step: int, standing: Standing) -> bool:
        return standing.held_out_loss is not None and self._in_any_process(self.saver.is_among_best(step, standing))

    def _fail(self, state: State, step: int, fault: str, remedy: str) -> NoReturn:
        """Saves `state` as `step` and stops the run. It keeps older checkpoints, since this state may be diverging."""
        if step:
            self.saver.save(step, state, Standing(self.held_out_set), keep_all=True)
        self.saver.wait()
        kept = f"Step {step} is saved." if step else "Nothing was trained."
        raise RunError(f"{fault}. {kept} {remedy}")

    def _step(
        self, program: Callable[..., Any], state: State, ready: Prefetch[Fetched], step: int
    ) -> tuple[State, Metrics]:
        started = time.perf_counter()
        batch, layout_metrics = ready.take()
        waited = time.perf_counter() - started
        with self.watchdog.waiting():
            state, outcome = program(state, batch, self.base)
            ready.top_up()
            outcome = to_host(outcome)
        loss, tokens, grad_norm, rate, flops, is_finite, processed = (
            x.item() for x in (outcome.loss, outcome.tokens, *outcome[1:])
        )
        seconds, mesh = time.perf_counter() - started, self.trainer.layout.mesh
        self.watchdog.patience.learn(seconds - waited, flops)
        tflops, peak = flops / seconds / 1e12, peak_tflops(self.config.watch, mesh)
        metrics = {
            "step": step,
            **({} if is_finite else {"skipped": True}),
            "loss": loss,
            "grad_norm": grad_norm,
            "learning_rate": rate,
            "tokens": tokens,
            "tokens_per_second": tokens / seconds,
            "processed_tokens": processed,
            "processed_tokens_per_second": processed / seconds,
            "seconds": seconds,
            "data_wait_seconds": waited,
            "tflops": tflops,
            **({"mfu": tflops / peak} if peak else {}),
            "peak_memory_bytes": peak_memory_bytes(mesh),
            **mtp_and_moe_metrics(outcome.metrics),
            **layout_metrics,
        }
        added = outcome.metrics.objective_metrics
        if taken := [name for name in added if name in metrics or name == "skipped" or "held_out" in name]:
            raise InputError(f"the objective has a metric {taken[0]!r}, which is a name of the trainer's; rename it.")
        return state, metrics | {name: x.item() for name, x in added.items()}

    def _score(self, state: State, batches: HeldOutBatches, prefix: str) -> Metrics:
        scores = []
        with self._on_devices(batches, batches.steps) as ready:
            program = self.trainer.score.lower(state.weights, ready.peek().batch, self.base).compile()
            for _ in batches.steps:
                batch = ready.take().batch
                with self.watchdog.waiting():
                    score = program(state.weights, batch, self.base)
                    ready.top_up()
                    scores.append(jax.tree.map(lambda x: x.item(), to_host(score)))
        sums, count, tokens = jax.tree.map(lambda *x: sum(x), *scores)
        return {f"{prefix}_{name}": total / count for name, total in sums.items()} | {f"{prefix}_tokens": tokens}

    def _on_devices(self, batches: Batches | HeldOutBatches, steps: range) -> Prefetch[Fetched]:
        return Prefetch(lambda step: self.trainer.layout.fetch(partial(batches.row, step), batches.size), steps)

    def _model(self, state: State) -> LanguageModel:
        """The run's strategy may be one for a whole pool, so the loaded model chooses its own. It rounds to no FP8."""
        model = self.trainer.model
        layout = self.trainer.layout
        execution = layout.execution.model_copy(update={"strategy": "auto", "ulysses_size": None, "quantize": None})
        parallelism = Parallelism(layout.mesh, execution=execution)
        blank = LanguageModel.blank(model.architecture, model.dtype, lora=model.lora, parallelism=parallelism)
        return blank.with_weights(overlaid(self.base, state.weights))

    @contextlib.contextmanager
    def _recording(self, done: int, last: int) -> Iterator[Callable[[Metrics], None]]:
        """Yields the function that records a step's metrics. Only process 0 writes them."""
        with contextlib.ExitStack() as stack:
            sinks: list[Callable[[Metrics], None]] = []
            with self.hosts.together():
                if self.hosts.is_first:
                    file = MetricsFile(self.folder / METRICS, done)
                    sinks.append(lambda metrics: file.append(_as_json(metrics)))
                    sinks.append(stack.enter_context(dashboards(self.config, self.folder, done)))
                    sinks.append(stack.enter_context(progress(done, last)))

            def record(metrics: Metrics) -> None:
                for sink in sinks:
                    sink(metrics)

            yield record

    @contextlib.contextmanager
    def _finishing_saves(self) -> Iterator[None]:
        """Waits for a save in progress. After a failure the wait is limited, since another process may be gone."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(RunError):
                self.saver.wait(self.config.distributed.heartbeat_seconds / 2 if self.hosts.count > 1 else None)
            raise
        self.saver.wait()


def _not_finite(metrics: Metrics) -> str:
    return "step {step} is not finite (loss {loss:.4g}, gradient norm {grad_norm:.4g})".format_map(metrics)


def _bad_step_message(metrics: Metrics, count: int, config: Config) -> tuple[str, str]:
    """Returns the fault and its remedy. `count` is the number of bad steps in the run, including this one."""
    fault = f"{_not_finite(metrics)}, so its update was dropped"
    if count > 1:
        fault += f"; the run has skipped {count - 1} already, and train.skip_bad_steps={config.train.skip_bad_steps}"
    return fault, (
        f"`jaxcp data show --step {metrics['step']}`, with this config, prints its batch. To go on without that "
        f"batch, set train.skip_bad_steps={count} or more. If the loss had been rising, move the newest checkpoint "
        "away, and lower optimizer.learning_rate with checkpoint.allow_changes=true."
    )


def _bad_score_message(metrics: Metrics) -> tuple[str, str]:
    return f"the held-out loss after step {metrics['step']} is {metrics['held_out_loss']}", (
        "Either a record of data.held_out overflows the model, so remove it; or the run has diverged, so move the "
        "newest checkpoint away, and lower optimizer.learning_rate with checkpoint.allow_changes=true."
    )


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {name: _as_json(each) for name, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
