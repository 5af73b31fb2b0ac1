"""Runs steps until the run is finished or is asked to stop.

Each turn of the loop runs the compiled step on a prefetched batch, scores the held-out data if that is due, records the
metrics, calls the callbacks, and starts a checkpoint if one is due or the held-out loss is among the lowest so far.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn

import jax
from jax.stages import Compiled

from jaxcp._arrays import to_host
from jaxcp._errors import InputError, RunError
from jaxcp.data.batches import Batches, HeldOutBatches
from jaxcp.data.dataset import Dataset
from jaxcp.data.prefetch import Prefetch
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.models.execution import Execution
from jaxcp.models.lora import overlaid
from jaxcp.parallel.layout import Fetched
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.parallel.sharded_model import StepMetrics
from jaxcp.runs.saver import Saver, Standing
from jaxcp.runtime.model import LanguageModel
from jaxcp.train import Callback, Result, Step
from jaxcp.train.config import Config
from jaxcp.train.optimizer import updates_made
from jaxcp.train.program import StateLostError, StepProgram
from jaxcp.train.step import State, Stepper
from jaxcp.train.stop import Signals
from jaxcp.train.watch import Metrics, Tracer, Write, peak_memory_bytes, peak_tflops, reporting
from jaxcp.train.watchdog import Patience, Watchdog

_IF_DIVERGED = "move the newest checkpoint away, and lower optimizer.learning_rate with checkpoint.allow_changes=true."
_AFTER_A_BAD_SCORE = (
    f"Either a record of data.held_out overflows the model, so remove it; or the run has diverged, so {_IF_DIVERGED}"
)


@dataclass(frozen=True)
class Loop:
    config: Config
    stepper: Stepper
    program: StepProgram
    dataset: Dataset
    hosts: Hosts
    folder: Path
    saver: Saver
    signals: Signals
    callbacks: Sequence[Callback]
    held_out_set: str | None  # the digest under which the checkpoints' held-out losses compare
    base: Weights | None = None  # the frozen weights

    @cached_property
    def watchdog(self) -> Watchdog:
        watch = self.config.watch
        flops = self.stepper.counts.most_flops(self.config.data.batch_size, self.config.data.seq_len)
        patience = Patience(watch.stall_seconds or math.inf, flops, peak_tflops(watch, self.stepper.layout.mesh))
        return Watchdog(patience, self.hosts, self.saver.wait)

    def run(self, state: State, done: int) -> Result:
        config = self.config
        held_out = self.dataset.held_out_batches()
        steps = range(done + 1, (config.train.stop_after or config.train.last_step) + 1)
        batches = self.dataset.batches(config.seed)
        skipped = done - int(to_host(updates_made(state.optimizer)))
        with (
            self._reporting(done, steps[-1]) as report,
            self._on_devices(batches, steps) as ready,
            self._finishing_saves(),
            self.watchdog,
            Tracer(config.watch, self.folder) as tracer,
        ):
            program = self._fitted(state, ready)
            initial = self._score(state, held_out, "initial_held_out") if held_out and not done else {}
            for step in steps:
                if self.program.is_watched and self._in_any_process(bool(self.program.lack_of_room())):
                    program = self._fitted(state, ready)
                with tracer.step(step):
                    state, metrics = self._step(program, state, ready, step)
                if metrics.get("skipped"):
                    skipped += 1
                    self._skip_or_fail(state, metrics, skipped)
                metrics |= initial
                initial = {}
                if held_out and (step % held_out.every == 0 or step == config.train.last_step):
                    metrics |= self._score(state, held_out, "held_out")
                report(metrics)
                if not math.isfinite(loss := metrics.get("held_out_loss", 0)):
                    self._fail(state, step, f"the held-out loss after step {step} is {loss}", _AFTER_A_BAD_SCORE)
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

    def _fitted(self, state: State, ready: Prefetch[Fetched]) -> Compiled:
        with self.hosts.together():
            batch = ready.peek().batch
        return self.program.fitted(state, batch, self.base)

    def _in_any_process(self, is_true: bool) -> bool:
        with self.watchdog.waiting():
            return self.hosts.any(is_true, self.stepper.layout.mesh)

    def _is_among_best(self, step: int, standing: Standing) -> bool:
        return standing.held_out_loss is not None and self._in_any_process(self.saver.is_among_best(step, standing))

    def _skip_or_fail(self, state: State, metrics: Metrics, count: int) -> None:
        """`count` is the number of steps in the run that were not finite, including this one."""
        allowed = self.config.train.skip_bad_steps
        fault = "step {step} is not finite (loss {loss:.4g}, gradient norm {grad_norm:.4g})".format_map(metrics)
        if count > allowed:
            before = (
                f"; the run has skipped {count - 1} already, and train.skip_bad_steps={allowed}" if count > 1 else ""
            )
            remedy = (
                f"`jaxcp data show --step {metrics['step']}`, with this config, prints its batch. To go on without "
                f"that batch, set train.skip_bad_steps={count} or more. If the loss had been rising, {_IF_DIVERGED}"
            )
            self._fail(state, metrics["step"] - 1, f"{fault}, so its update was dropped{before}", remedy)
        self.hosts.say(f"note: {fault}, so it is skipped; that is {count} of train.skip_bad_steps={allowed}.")

    def _fail(self, state: State, step: int, fault: str, remedy: str) -> NoReturn:
        """Saves `state` as `step` and stops the run. It keeps older checkpoints, since this state may be diverging."""
        if step:
            self.saver.save(step, state, Standing(self.held_out_set), keep_all=True)
        self.saver.wait()
        kept = f"Step {step} is saved." if step else "Nothing was trained."
        raise RunError(f"{fault}. {kept} {remedy}")

    def _step(self, program: Compiled, state: State, ready: Prefetch[Fetched], step: int) -> tuple[State, Metrics]:
        started = time.perf_counter()
        batch, layout_metrics = ready.take()
        waited = time.perf_counter() - started
        with self.program.recovering(), self.watchdog.waiting():
            state, outcome = program(state, batch, self.base)
            ready.top_up()
            outcome = to_host(outcome)
        seconds = time.perf_counter() - started
        self.watchdog.patience.learn(seconds - waited, outcome.flops.item())
        tflops = outcome.flops.item() / seconds / 1e12
        peak = peak_tflops(self.config.watch, self.stepper.layout.mesh)
        metrics = {
            "step": step,
            **({} if outcome.is_finite else {"skipped": True}),
            "loss": outcome.loss.item(),
            "grad_norm": outcome.grad_norm.item(),
            "learning_rate": outcome.learning_rate.item(),
            "tokens": outcome.tokens.item(),
            "tokens_per_second": outcome.tokens.item() / seconds,
            "processed_tokens": outcome.processed_tokens.item(),
            "processed_tokens_per_second": outcome.processed_tokens.item() / seconds,
            "seconds": seconds,
            "data_wait_seconds": waited,
            "tflops": tflops,
            **({"mfu": tflops / peak} if peak else {}),
            "peak_memory_bytes": peak_memory_bytes(self.stepper.layout.mesh),
            **_mtp_and_moe_metrics(outcome.metrics),
            **layout_metrics,
        }
        added = outcome.metrics.objective_metrics
        if taken := [name for name in added if name in metrics or name == "skipped" or "held_out" in name]:
            raise InputError(f"the objective has a metric {taken[0]!r}, which is a name of the trainer's; rename it.")
        return state, metrics | {name: x.item() for name, x in added.items()}

    def _score(self, state: State, batches: HeldOutBatches, prefix: str) -> Metrics:
        scores = []
        with self._on_devices(batches, batches.steps) as ready:
            program = self.stepper.score.lower(state.weights, ready.peek().batch, self.base).compile()
            for _ in batches.steps:
                batch = ready.take().batch
                with self.watchdog.waiting():
                    score = program(state.weights, batch, self.base)
                    ready.top_up()
                    scores.append(jax.tree.map(lambda x: x.item(), to_host(score)))
        total = jax.tree.map(lambda *x: sum(x), *scores)
        means = {f"{prefix}_{name}": x / total.weight for name, x in total.sums.items()}
        return means | {f"{prefix}_tokens": total.targets}

    def _on_devices(self, batches: Batches | HeldOutBatches, steps: range) -> Prefetch[Fetched]:
        return Prefetch(lambda step: self.stepper.layout.fetch(partial(batches.row, step), batches.size), steps)

    def _model(self, state: State) -> LanguageModel:
        """The loaded model chooses its strategy and kernels anew, so after a fault in one it takes only plain JAX.

        It does not take the policy that `train.remat=auto` chose, which was only known to fit the trainer's own step.
        """
        model = self.stepper.model
        layout = self.stepper.layout
        for_training = {"strategy", "ulysses_size", "quantize", "quantize_linear", "gradient_dtype"}
        kept = self.config.execution.model_dump(exclude=for_training)
        plain = {"implementation": "xla"} if layout.kernels.has_replacement else {}
        parallelism = Parallelism(layout.mesh, execution=Execution(**kept | plain))
        blank = LanguageModel.blank(model.architecture, model.dtype, lora=model.lora, parallelism=parallelism)
        return blank.with_weights(overlaid(self.base, state.weights))

    @contextlib.contextmanager
    def _reporting(self, done: int, last: int) -> Iterator[Write]:
        """Only process 0 reports the steps."""
        with contextlib.ExitStack() as stack:
            with self.hosts.together():
                reports = reporting(self.config, self.folder, done, last)
                report = stack.enter_context(reports) if self.hosts.is_first else lambda _: None
            yield report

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


def _mtp_and_moe_metrics(figures: StepMetrics) -> Metrics:
    metrics: Metrics = {}
    if len(figures.losses) > 1:
        by_name = {"mtp_loss": figures.losses, "mtp_acceptance": figures.acceptance, "mtp_tokens": figures.targets}
        for name, values in by_name.items():
            metrics[name] = {str(depth): value for depth, value in enumerate(values.tolist()) if depth}
    if figures.counts:
        metrics["expert_imbalance"] = max((x.max(-1) / x.mean(-1).clip(1e-9)).max().item() for x in figures.counts)
    return metrics
