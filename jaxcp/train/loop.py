"""A run from start to end."""

import contextlib
import math
import time
from collections.abc import Generator
from functools import partial
from pathlib import Path

import jax

from jaxcp._errors import RunError
from jaxcp._files import whole_or_nothing, write_json
from jaxcp._terminal import say
from jaxcp.data.batches import Batches, HeldOutBatches
from jaxcp.data.dataset import Dataset, list_sources
from jaxcp.data.prefetch import Prefetch
from jaxcp.data.rows import Batch
from jaxcp.train import devices
from jaxcp.train.checkpoint import Saver, find_checkpoint
from jaxcp.train.config import Config
from jaxcp.train.folder import CHECKPOINTS, DIGESTS, METRICS, MODEL, claim
from jaxcp.train.inputs import dataset_of, source_of
from jaxcp.train.metrics import MetricsFile, StepMetrics
from jaxcp.train.progress import progress
from jaxcp.train.resume import accepted_changes, settings_of
from jaxcp.train.source import Source
from jaxcp.train.step import State, Trainer


def train(config: Config) -> None:
    files = list_sources(config.data)
    mesh = devices.make_mesh(config.parallel)
    source = source_of(config)
    trainer = Trainer(config, source.architecture, mesh)
    dataset = dataset_of(config, source, files)
    settings, held_out = settings_of(config, source.architecture, dataset), dataset.held_out_batches()

    with (
        claim(config.output_dir) as folder,
        contextlib.closing(Saver(folder / CHECKPOINTS, config.checkpoint.keep)) as saver,
        jax.set_mesh(mesh),
        devices.explaining_lack_of_memory("lower data.batch_size or data.seq_len, raise parallel.context"),
    ):
        checkpoint = find_checkpoint(folder / CHECKPOINTS)
        done, last = checkpoint.step if checkpoint else 0, config.train.stop_after or config.train.steps
        changes = accepted_changes(checkpoint.settings(), settings, folder, dataset) if checkpoint else []
        say(f"mesh:     {devices.describe(mesh)}")
        say(f"strategy: {trainer.layout.describe_strategy()}")
        say(f"kernel:   {trainer.layout.describe_kernel()}")
        say(f"model:    {_describe_model(source, trainer)}")
        say("\n".join(dataset.describe()))
        if done >= last:
            say(f"{folder} is at step {done} already; raise train.steps, or set output_dir to a new folder.")
            return
        if checkpoint:
            say(f"resuming from step {done}{', now with ' * bool(changes)}{', '.join(changes)}")
            state = checkpoint.state(trainer.abstract_state)
        else:
            state = trainer.initial_state(source.read_weights and source.read_weights(trainer.abstract_state.weights))
            _record_inputs(source, dataset, folder)

        metrics_file = MetricsFile(folder / METRICS, done)
        steps = _steps(trainer, state, dataset.batches(config.seed), range(done + 1, last + 1))
        with progress(done, last) as show, contextlib.closing(steps):
            for new_state, metrics in steps:
                if held_out and (metrics.step % held_out.every == 0 or metrics.step == config.train.steps):
                    metrics = _with_held_out(metrics, trainer, new_state, held_out)
                metrics_file.append(metrics)
                show(metrics)
                saver.raise_if_a_save_failed()
                if metrics.step % config.checkpoint.every == 0 or metrics.step == last:
                    saver.save(metrics.step, new_state, settings)
    say(f"{'finished' if last == config.train.steps else 'stopped'} at step {last}; saved in {folder}")


def _describe_model(source: Source, trainer: Trainer) -> str:
    architecture = source.architecture
    count = sum(x.size for x in jax.tree.leaves(trainer.abstract_state.weights))
    weights = f"{count:,} weights of {source.name}" if source.read_weights else f"{count:,} fresh weights"
    rope = f", RoPE {architecture.scaling.as_json()}" if architecture.scaling else ""
    return f"{architecture.model_type}, {weights}, {architecture.num_hidden_layers} layers, {trainer.model.dtype}{rope}"


def _record_inputs(source: Source, dataset: Dataset, folder: Path) -> None:
    try:
        with whole_or_nothing(folder / MODEL) as model:
            source.description.write(model, dataset.tokenizer)
        write_json(folder / DIGESTS, dataset.file_digests())
    except OSError as error:
        raise RunError(f"writing in {folder} failed ({error}). Make room or restore access, and run again.") from error


def _on_devices(trainer: Trainer, batches: Batches | HeldOutBatches, steps: range) -> Prefetch[Batch]:
    return Prefetch(lambda step: trainer.layout.fetch(partial(batches.read, step), batches.size), steps)


def _steps(
    trainer: Trainer, state: State, batches: Batches, steps: range
) -> Generator[tuple[State, StepMetrics], None, None]:
    with _on_devices(trainer, batches, steps) as ready:
        for step in steps:
            started = time.perf_counter()
            batch = ready.take()
            waited = time.perf_counter() - started
            state, outcome = trainer.step(state, batch)
            ready.top_up()
            loss, grad_norm, rate, tokens, is_finite = (x.item() for x in jax.device_get(outcome))
            if not is_finite:
                raise RunError(
                    f"step {step} is not finite (loss {loss}, gradient norm {grad_norm}), so its update was dropped "
                    "and nothing was saved. Lower optimizer.learning_rate and run again."
                )
            seconds = time.perf_counter() - started
            yield state, StepMetrics(step, loss, grad_norm, rate, tokens, tokens / seconds, seconds, waited)


def _with_held_out(metrics: StepMetrics, trainer: Trainer, state: State, batches: HeldOutBatches) -> StepMetrics:
    total, tokens = 0.0, 0
    with _on_devices(trainer, batches, batches.steps) as ready:
        for _ in batches.steps:
            loss, count = trainer.score(state.weights, ready.take())
            ready.top_up()
            total, tokens = total + loss.item(), tokens + count.item()
    if not math.isfinite(total):
        raise RunError(
            f"the held-out loss after step {metrics.step} is {total}, so nothing was saved. Lower "
            "optimizer.learning_rate and run again."
        )
    return metrics._replace(held_out_loss=total / tokens, held_out_tokens=tokens)
