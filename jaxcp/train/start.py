"""Takes all processes from a config to the first step.

`_train` joins the steps in order: it makes the mesh, opens the model and the data, checks the kernel, claims the run's
folder, restores or initialises the state, and starts the loop.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from jaxcp._errors import Interrupted, RunError
from jaxcp._terminal import say
from jaxcp._xla_flags import asks_for_determinism
from jaxcp.data.dataset import Dataset, list_sources
from jaxcp.distributed.hosts import Hosts, join
from jaxcp.distributed.launch import warn_of_few_cores
from jaxcp.hf.vllm import difference_in_vllm
from jaxcp.kernels.tuning import agree
from jaxcp.models.decoder import Weights
from jaxcp.objectives import Objective
from jaxcp.parallel.mesh import describe, explaining_lack_of_memory, make_mesh
from jaxcp.runs.checkpoint import restore
from jaxcp.runs.folder import checkpoints_of, claim
from jaxcp.runs.saver import Saver, Standings, base_metadata, best_step, held_out_digest, save_base
from jaxcp.runs.source import Source, record_inputs
from jaxcp.storage.files import check_bucket, location
from jaxcp.train import Callback, Result
from jaxcp.train.compile_cache import use_compile_cache
from jaxcp.train.config import Config, with_dtype, with_steps
from jaxcp.train.host_memory import check_host_memory, set_xlas_limit
from jaxcp.train.inputs import dataset_of, source_of, with_dtype_of_run, with_sharing_of
from jaxcp.train.kernel_check import checked_kernels
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.loop import Loop
from jaxcp.train.settings import accepted_changes, settings_of
from jaxcp.train.step import Trainer
from jaxcp.train.stop import Signals
from jaxcp.train.watch import check_installed, peak_tflops
from jaxcp.train.watchdog import Patience, Watchdog

_OF_ONE_HOST = ("distributed.", "data.cache_dir", "train.compile_cache")
_LESS_MEMORY = "raise train.microbatches, parallel.context or parallel.fsdp, set train.remat=full"
_LESS_MEMORY_IF_DYNAMIC = "lower parallel.tokens_per_device, raise parallel.fsdp, set train.remat=full"


def train(config: Config, callbacks: Sequence[Callback], signals: Signals, own: Objective | None = None) -> Result:
    set_xlas_limit(config.train)
    hosts = join_with_one_config(config, signals)
    remedies = _LESS_MEMORY_IF_DYNAMIC if config.parallel.dynamic else _LESS_MEMORY
    try:
        with (
            hosts.explaining_a_loss(),
            explaining_lack_of_memory(f"see what fits with `jaxcp plan` or `jaxcp plan --longest`, {remedies}"),
        ):
            return _train(config, callbacks, signals, hosts, own)
    except Interrupted as interruption:
        hosts.say(str(interruption))
        saved = checkpoints_of(config.output_dir)
        return Result("preempted", saved[0].step if saved else 0)


def join_with_one_config(config: Config, signals: Signals) -> Hosts:
    hosts = join(config.distributed, lambda: signals.came)
    shared = {key: value for key, value in config.flat().items() if not key.startswith(_OF_ONE_HOST)}
    hosts.check_same(shared | {"determinism in XLA_FLAGS": asks_for_determinism()})  # it chooses the kernel
    return hosts


def mesh_with_one_tuning(config: Config, hosts: Hosts) -> Mesh:
    mesh = make_mesh(config.parallel, hosts.machines)
    if not agree(mesh.devices.flat[0].device_kind, hosts.exchange):
        hosts.say("note: the processes' tuning files differ, so none is used; copy one to all, or share its folder.")
    return mesh


def with_one_dtype(config: Config, mesh: Mesh, hosts: Hosts) -> Config:
    """Resolves `train.dtype=auto`. All processes take the type that process 0 finds."""
    with hosts.together():
        local = with_dtype_of_run(config, mesh.devices.flat[0]).train.dtype
    return with_dtype(config, hosts.exchange(local)[0])


def _train(
    config: Config, callbacks: Sequence[Callback], signals: Signals, hosts: Hosts, own: Objective | None
) -> Result:
    with hosts.together():
        check_installed(config.watch)
        check_bucket(location(config.output_dir))
        files = list_sources(config.data)
    mesh = mesh_with_one_tuning(config, hosts)
    warn_of_few_cores(sum(device.platform == "gpu" for device in mesh.local_devices))
    config = with_one_dtype(config, mesh, hosts)
    use_compile_cache(config.train.compile_cache, config.output_dir, hosts)
    with hosts.together(), signals.at_once():
        source = source_of(config)
        sharded = sharded_model_of(config, source.architecture, mesh, hosts.machines, own)
        dataset = dataset_of(config, source, files, own)
        config = _with_epochs_as_steps(config, dataset, hosts)
        for_layout = with_sharing_of(config, dataset)
        if for_layout is not config:
            sharded = sharded_model_of(for_layout, source.architecture, mesh, hosts.machines, own)
        layout = sharded.layout.fitted(dataset.batches(config.seed).documents)
    layout = replace(layout, kernels=checked_kernels(layout, hosts))
    with hosts.together(), signals.at_once():
        trainer = Trainer(config, replace(sharded, layout=layout))
        check_host_memory(trainer, config.data.batch_size, hosts.machines)
    settings = settings_of(config, source.architecture, dataset, own)
    hosts.check_same(settings)

    with claim(config.output_dir, hosts, signals.at_once) as run, jax.set_mesh(mesh):
        hosts.say("\n".join(_describe(source, trainer, dataset)))
        accept = partial(accepted_changes, config=config, present=settings, dataset=dataset)
        if restored := restore(run.checkpoints, trainer.abstract_state, accept, hosts):
            done = restored.checkpoint.step
            if done < dataset.start.step:
                raise RunError(
                    f"the data was arranged to follow step {dataset.start.step}, which is damaged; run again."
                )
            if done >= (config.train.stop_after or config.train.last_step):
                hosts.say(
                    f"{run.stored} is at step {done} already; raise train.steps, or set output_dir to a new folder."
                )
                return Result("finished" if done >= config.train.last_step else "stopped", done)
            state = restored.state
            base_shapes = trainer.sharded.base_shapes
            with hosts.together():
                base = base_shapes and restored.checkpoint.base(base_shapes)
            changes = ", ".join(restored.changes)
            hosts.say(f"resuming from step {done}" + (f", now with {changes}" if changes else ""))
        else:
            done = 0
            state, base = trainer.start(_first_weights(source, trainer, hosts))
            if base:
                save_base(run, base, config.checkpoint, hosts)
        metadata = {"settings": settings, "config": config.model_dump(mode="json")} | base_metadata(base)
        with hosts.together():
            saver = Saver(run.checkpoints, config.checkpoint, metadata, run.check_claim, run.store_logs)
            if hosts.is_first:
                record_inputs(run.stored, source, dataset, is_new=not restored)
            held_out_set = _held_out_set(dataset, settings, saver.standings) if hosts.is_first else None

        watchdog = Watchdog(_patience(config, trainer), hosts, saver.wait)
        loop = Loop(config, trainer, dataset, hosts, run.logs, saver, signals, callbacks, watchdog, held_out_set, base)
        result = loop.run(state, done)
    if config.checkpoint.keep_best and (best := best_step(saver.standings)):
        loss = saver.standings[best].held_out_loss
        hosts.say(f"the best checkpoint is step {best}, with a held-out loss of {loss:.4f}")
    hosts.say(f"{result.outcome} at step {result.step}; saved in {run.stored}")
    return result


def _first_weights(source: Source, trainer: Trainer, hosts: Hosts) -> Weights | None:
    """Returns None if the run starts from fresh weights."""
    with hosts.together():
        weights = source.read_weights(trainer.source_shapes) if source.read_weights else None
    if weights and (fresh := source.architecture.mtp_depth - len(weights.get("mtp", {}))):
        hosts.say(f"note: {source.name} has no weights for {fresh} of the MTP modules; they start fresh.")
    return weights


def _held_out_set(dataset: Dataset, settings: dict[str, Any], standings: Standings) -> str | None:
    """Returns the set's digest, and says so if the best checkpoint so far was scored on another set."""
    batches = dataset.held_out_batches()
    digest = held_out_digest(batches, settings) if batches else None
    if digest and (best := best_step(standings)) and standings[best].held_out_set != digest:
        say(f"note: the held-out rows or the objective changed, so later losses are not ranked against step {best}'s.")
    return digest


def _patience(config: Config, trainer: Trainer) -> Patience:
    flops = trainer.counts.most_flops(config.data.batch_size, config.data.seq_len)
    return Patience(config.watch.stall_seconds or math.inf, flops, peak_tflops(config.watch, trainer.layout.mesh))


def _with_epochs_as_steps(config: Config, dataset: Dataset, hosts: Hosts) -> Config:
    rows, epochs = [len(part.rows) for part in dataset.training], config.train.epochs
    if epochs and len(rows) > 1:
        passes = (
            f"{epochs * sum(rows) * share / own:.2f}" for share, own in zip(config.data.shares, rows, strict=True)
        )
        hosts.say(
            f"note: by their weights, train.epochs={epochs:g} goes through the sources {', '.join(passes)} times."
        )
    return with_steps(config, sum(rows), dataset.start)


def _describe(source: Source, trainer: Trainer, dataset: Dataset) -> list[str]:
    architecture, layout = source.architecture, trainer.layout
    count, trained = (
        sum(x.size for x in jax.tree.leaves(tree)) for tree in (trainer.source_shapes, trainer.sharded.shapes)
    )
    weights = f"{count:,} weights of {source.name}" if source.files else f"{count:,} fresh weights"
    rope = f", RoPE {architecture.scaling.as_json()}" if architecture.scaling else ""
    layers = f"{architecture.num_hidden_layers} layers"
    if architecture.mtp_depth:
        layers += f" and {architecture.mtp_depth} for multi-token prediction"
    return [
        f"mesh:     {describe(layout.mesh)}",
        f"strategy: {layout.describe_strategy()}",
        f"kernel:   {layout.kernels.describe()}" + (", with FP8" if layout.execution.quantize else ""),
        f"model:    {architecture.model_type}, {weights}, {layers}, {trainer.model.dtype}{rope}",
        *([f"LoRA:     rank {lora.rank}, with {trained:,} weights to train"] if (lora := trainer.model.lora) else []),
        *dataset.describe(),
        *([f"note: {difference}"] if (difference := difference_in_vllm(architecture)) else []),
    ]
