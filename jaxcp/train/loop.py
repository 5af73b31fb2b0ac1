"""A run from start to end."""

import contextlib
import re
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from jaxcp._errors import InputError, RunError
from jaxcp.data.batches import PackedRows, shuffled_batches
from jaxcp.data.config import BYTE_VOCAB
from jaxcp.data.documents import read_corpus
from jaxcp.models.architecture import read_architecture
from jaxcp.train import devices
from jaxcp.train.checkpoint import Checkpoints
from jaxcp.train.config import Config
from jaxcp.train.folder import claim
from jaxcp.train.metrics import MetricsFile, StepMetrics
from jaxcp.train.progress import progress
from jaxcp.train.resume import accepted_changes, settings_of
from jaxcp.train.step import State, Trainer

say = partial(print, flush=True)


def train(config: Config) -> None:
    architecture = read_architecture(config.model.source)
    if architecture.vocab_size < BYTE_VOCAB:
        raise InputError(f"vocab_size={architecture.vocab_size} is too small for bytes; use {BYTE_VOCAB} or more.")
    corpus = read_corpus(config.data.files)
    rows = PackedRows(corpus.documents, config.data.seq_len)
    batches = shuffled_batches(rows, config.data.batch_size, config.seed)
    mesh = devices.make_mesh(config.parallel)
    trainer = Trainer(config, architecture, mesh)
    settings = settings_of(config, architecture, corpus)

    with (
        claim(config.output_dir) as folder,
        contextlib.closing(Checkpoints(folder / "checkpoints", config.checkpoint.keep)) as checkpoints,
        jax.set_mesh(mesh),
        _explaining_lack_of_memory(),
    ):
        done, last = checkpoints.latest_step, config.train.stop_after or config.train.steps
        changes = accepted_changes(checkpoints.saved_settings(), settings, config.output_dir) if done else []
        abstract_state = trainer.abstract_state()
        weights = sum(x.size for x in jax.tree.leaves(abstract_state.weights))
        say(f"mesh:     {devices.describe(mesh)}")
        say(f"strategy: {trainer.layout.describe_strategy()}")
        say(f"kernel:   {trainer.layout.describe_kernel()}")
        say(f"model:    {weights:,} weights in {architecture.num_hidden_layers} layers, {config.train.dtype}")
        say(f"data:     {corpus.description}, as {len(rows):,} rows of {config.data.seq_len:,} bytes")
        if done >= last:
            say(f"{folder} is at step {done} already; raise train.steps, or set output_dir to a new folder.")
            return
        if done:
            say(f"resuming from step {done}{', now with ' * bool(changes)}{', '.join(changes)}")

        state = checkpoints.restore(abstract_state) if done else trainer.initial_state()
        metrics_file = MetricsFile(folder / "metrics.jsonl", done)
        with progress(done, last) as show:
            for new_state, metrics in _steps(trainer, state, batches, range(done + 1, last + 1)):
                metrics_file.append(metrics)
                show(metrics)
                checkpoints.raise_if_a_save_failed()
                if metrics.step % config.checkpoint.every == 0 or metrics.step == last:
                    checkpoints.save(metrics.step, new_state, settings)
    say(f"{'finished' if last == config.train.steps else 'stopped'} at step {last}; saved in {folder}")


def _steps(trainer: Trainer, state: State, batches: Any, steps: range) -> Iterator[tuple[State, StepMetrics]]:
    batch = trainer.distribute(batches[steps.start - 1])
    started = time.perf_counter()
    for step in steps:
        state, outcome = trainer.step(state, batch)
        batch = trainer.distribute(batches[step])  # while the devices work
        loss, grad_norm, rate, tokens, is_finite = (x.item() for x in jax.device_get(outcome))
        if not is_finite:
            raise RunError(
                f"step {step} is not finite (loss {loss}, gradient norm {grad_norm}), so its update was dropped and "
                "nothing was saved. Lower optimizer.learning_rate and run again."
            )
        now = time.perf_counter()
        yield state, StepMetrics(step, loss, grad_norm, rate, tokens, tokens / (now - started))
        started = now


@contextlib.contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (found := re.search(r"out of memory[^\n]*", str(error), re.IGNORECASE)):
            raise
        raise RunError(
            f"{found[0][:200].rstrip('.')}. Every device holds all weights and their optimizer state, and its share of "
            "the batch; raise parallel.context, lower data.batch_size or data.seq_len, or use a smaller model."
        ) from error
