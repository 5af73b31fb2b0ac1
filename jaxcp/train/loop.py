"""A run from start to end."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxcp._errors import RunError
from jaxcp._files import user_path, whole_or_nothing
from jaxcp._terminal import say
from jaxcp.data.batches import PackedRows, shuffled_batches
from jaxcp.data.documents import read_corpus
from jaxcp.data.tokens import tokenize
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.models.stretch import lengthened, rescaled
from jaxcp.train import devices
from jaxcp.train.checkpoint import Saver, find_checkpoint
from jaxcp.train.config import Config
from jaxcp.train.folder import CHECKPOINTS, METRICS, MODEL, claim
from jaxcp.train.metrics import MetricsFile, StepMetrics
from jaxcp.train.progress import progress
from jaxcp.train.resume import accepted_changes, settings_of
from jaxcp.train.source import Source, is_file_of_sizes, open_run, open_source
from jaxcp.train.step import State, Trainer


def train(config: Config) -> None:
    corpus = read_corpus(config.data.files)
    mesh = devices.make_mesh(config.parallel)
    source = _source_of(config)
    architecture, tokenizer = source.architecture, source.tokenizer(config.data.tokenizer)
    trainer = Trainer(config, architecture, mesh)
    rows = PackedRows(tokenize(corpus.documents, tokenizer, architecture.vocab_size), config.data.seq_len)
    batches = shuffled_batches(rows, config.data.batch_size, config.seed)
    settings = settings_of(config, architecture, corpus, tokenizer)

    with (
        claim(config.output_dir) as folder,
        contextlib.closing(Saver(folder / CHECKPOINTS, config.checkpoint.keep)) as saver,
        jax.set_mesh(mesh),
        devices.explaining_lack_of_memory("lower data.batch_size or data.seq_len, raise parallel.context"),
    ):
        checkpoint = find_checkpoint(folder / CHECKPOINTS)
        done, last = checkpoint.step if checkpoint else 0, config.train.stop_after or config.train.steps
        changes = accepted_changes(checkpoint.settings(), settings, config.output_dir) if checkpoint else []
        say(f"mesh:     {devices.describe(mesh)}")
        say(f"strategy: {trainer.layout.describe_strategy()}")
        say(f"kernel:   {trainer.layout.describe_kernel()}")
        say(f"model:    {_describe_model(source, trainer)}")
        say(f"data:     {corpus.description}, as {len(rows):,} rows of {rows.seq_len:,} tokens in {tokenizer.name}")
        if done >= last:
            say(f"{folder} is at step {done} already; raise train.steps, or set output_dir to a new folder.")
            return
        if checkpoint:
            say(f"resuming from step {done}{', now with ' * bool(changes)}{', '.join(changes)}")
            state = checkpoint.state(trainer.abstract_state)
        else:
            state = trainer.initial_state(source.read_weights and source.read_weights(trainer.abstract_state.weights))
            _keep_a_copy(source, tokenizer, folder / MODEL)

        metrics_file = MetricsFile(folder / METRICS, done)
        with progress(done, last) as show:
            for new_state, metrics in _steps(trainer, state, batches, range(done + 1, last + 1)):
                metrics_file.append(metrics)
                show(metrics)
                saver.raise_if_a_save_failed()
                if metrics.step % config.checkpoint.every == 0 or metrics.step == last:
                    saver.save(metrics.step, new_state, settings)
    say(f"{'finished' if last == config.train.steps else 'stopped'} at step {last}; saved in {folder}")


def _source_of(config: Config) -> Source:
    """A resume needs only the run's own folder, though the hub is out of reach or an earlier stage is deleted."""
    if not is_file_of_sizes(config.model.source) and find_checkpoint(user_path(config.output_dir) / CHECKPOINTS):
        return open_run(config.output_dir)
    source, length = open_source(config.model.source), config.data.seq_len
    architecture = rescaled(source.architecture, config.model)
    if source.read_weights and length > (known := architecture.max_position_embeddings):
        say(f"note: data.seq_len={length} is past the model's {known} tokens; model.rope_scaling stretches it.")
    return source.with_architecture(lengthened(architecture, length))


def _describe_model(source: Source, trainer: Trainer) -> str:
    architecture = source.architecture
    count = sum(x.size for x in jax.tree.leaves(trainer.abstract_state.weights))
    weights = f"{count:,} weights of {source.name}" if source.read_weights else f"{count:,} fresh weights"
    rope = f", RoPE {architecture.scaling.as_json()}" if architecture.scaling else ""
    return f"{architecture.model_type}, {weights}, {architecture.num_hidden_layers} layers, {trainer.model.dtype}{rope}"


def _keep_a_copy(source: Source, tokenizer: Tokenizer, folder: Path) -> None:
    try:
        with whole_or_nothing(folder) as partial:
            source.description.write(partial, tokenizer)
    except OSError as error:
        raise RunError(f"writing {folder} failed ({error}). Make room or restore access, and run again.") from error


def _steps(trainer: Trainer, state: State, batches: Any, steps: range) -> Iterator[tuple[State, StepMetrics]]:
    batch = trainer.layout.distribute(batches[steps.start - 1])
    started = time.perf_counter()
    for step in steps:
        state, outcome = trainer.step(state, batch)
        batch = trainer.layout.distribute(batches[step])  # while the devices work
        loss, grad_norm, rate, tokens, is_finite = (x.item() for x in jax.device_get(outcome))
        if not is_finite:
            raise RunError(
                f"step {step} is not finite (loss {loss}, gradient norm {grad_norm}), so its update was dropped and "
                "nothing was saved. Lower optimizer.learning_rate and run again."
            )
        now = time.perf_counter()
        yield state, StepMetrics(step, loss, grad_norm, rate, tokens, tokens / (now - started))
        started = now
