"""Takes all processes from a config to the first step.

`_prepared` makes all that needs no claim on the run's folder. `_train` then claims it, restores or initialises the
state, and starts the loop.
"""

import gc
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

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
from jaxcp.runs.checkpoint import Restored, restore
from jaxcp.runs.folder import RunFolder, checkpoints_of, claim
from jaxcp.runs.saver import Saver, Standings, base_metadata, best_step, held_out_digest, save_base
from jaxcp.runs.settings import Settings
from jaxcp.runs.source import Source, record_inputs
from jaxcp.storage.files import check_bucket, location
from jaxcp.train import Callback, Result
from jaxcp.train.compile_cache import use_compile_cache
from jaxcp.train.config import Config, with_dtype, with_steps
from jaxcp.train.host_memory import check_host_memory, set_xlas_limit
from jaxcp.train.inputs import accepted_changes, dataset_of, settings_of, source_of, with_dtype_of_run, with_sharing
from jaxcp.train.kernel_check import checked_kernels
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.loop import Loop
from jaxcp.train.program import StateLostError, StepProgram
from jaxcp.train.remat import describe_remat, limit_of_devices, with_first_remat
from jaxcp.train.step import State, Stepper
from jaxcp.train.stop import Signals
from jaxcp.train.watch import check_installed

_PER_HOST = ("distributed.", "data.cache_dir", "train.compile_cache")
_LESS_MEMORY = "raise train.microbatches, parallel.context or parallel.fsdp"
_LESS_MEMORY_IF_DYNAMIC = "lower parallel.tokens_per_device, raise parallel.fsdp"
# `auto` gives up only after `full`.
_LEANER_REMAT = {"auto": "offload", "full": "offload", "offload": "offload_inputs", "offload_inputs": None}


class _Job(NamedTuple):
    config: Config  # with `train.dtype=auto` and `train.epochs` resolved
    source: Source
    dataset: Dataset
    stepper: Stepper
    settings: Settings
    memory_limit: float | None  # the bytes that JAX has on each device, if they report it


def train(config: Config, callbacks: Sequence[Callback], signals: Signals, objective: Objective | None) -> Result:
    set_xlas_limit(config.train)
    hosts = join_with_one_config(config, signals)
    remedies = _LESS_MEMORY_IF_DYNAMIC if config.parallel.dynamic else _LESS_MEMORY
    if leaner := _LEANER_REMAT.get(config.train.remat, "auto"):
        remedies += f", set train.remat={leaner}"
    advice = f"see what fits with `jaxcp plan` or `jaxcp plan --longest`, {remedies}"
    try:
        with hosts.explaining_a_loss(), explaining_lack_of_memory(advice):
            return _train(_prepared(config, objective, hosts, signals), callbacks, hosts, signals)
    except Interrupted as interruption:
        hosts.say(str(interruption))
        return Result("preempted", max((each.step for each in checkpoints_of(config.output_dir)), default=0))


def join_with_one_config(config: Config, signals: Signals) -> Hosts:
    hosts = join(config.distributed, lambda: signals.came)
    shared = {key: value for key, value in config.flat().items() if not key.startswith(_PER_HOST)}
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


def _prepared(config: Config, objective: Objective | None, hosts: Hosts, signals: Signals) -> _Job:
    """Makes the mesh, opens the model and the data, and checks the kernels. The quick checks come first."""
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
        sharded = sharded_model_of(config, source.architecture, mesh, hosts.machines, objective)
        dataset = dataset_of(config, source, files, objective)
        config = _with_epochs_as_steps(config, dataset, hosts)
        if config.data.share_prefixes == "auto" and dataset.purpose.sharing:  # the rows turned out to hold trees
            sharded = sharded_model_of(with_sharing(config), source.architecture, mesh, hosts.machines, objective)
        layout = sharded.layout.fitted(dataset.batches(config.seed).documents)
    layout = replace(layout, kernels=checked_kernels(layout, hosts))
    limit = limit_of_devices(mesh, hosts)
    with hosts.together(), signals.at_once():
        stepper = Stepper(config, with_first_remat(config, replace(sharded, layout=layout), limit))
        check_host_memory(stepper, config.data.batch_size, hosts.machines)
    settings = settings_of(config, source.architecture, dataset, objective)
    hosts.check_same(settings)
    return _Job(config, source, dataset, stepper, settings, limit)


def _train(job: _Job, callbacks: Sequence[Callback], hosts: Hosts, signals: Signals) -> Result:
    program = StepProgram(job.config, job.stepper, hosts, job.memory_limit)
    with claim(job.config.output_dir, hosts, signals.at_once) as run, jax.set_mesh(job.stepper.layout.mesh):
        hosts.say("\n".join(_describe(job)))
        while True:
            with suppress(StateLostError):
                return _from_newest_state(job, program, run, callbacks, hosts, signals)
            gc.collect()  # the failed attempt's arrays must leave the devices before they are read again
            hosts.say(
                "note: that step has spoilt the state, so the run goes back to its newest checkpoint or its start."
            )


def _from_newest_state(
    job: _Job, program: StepProgram, run: RunFolder, callbacks: Sequence[Callback], hosts: Hosts, signals: Signals
) -> Result:
    config, source, dataset, stepper, settings, _ = job
    accept = partial(accepted_changes, config=config, present=settings, dataset=dataset)
    restored = restore(run.checkpoints, stepper.abstract_state, accept, hosts)
    done = restored.checkpoint.step if restored else 0
    if restored and done < dataset.start.step:
        raise RunError(f"the data was arranged to follow step {dataset.start.step}, which is damaged; run again.")
    if done >= (config.train.stop_after or config.train.last_step):
        hosts.say(f"{run.stored} is at step {done} already; raise train.steps, or set output_dir to a new folder.")
        return Result("finished" if done >= config.train.last_step else "stopped", done)
    state, base = _resumed(restored, stepper, hosts) if restored else _begun(job, run, hosts)

    metadata = {"settings": settings, "config": config.model_dump(mode="json")} | base_metadata(base)
    with hosts.together():
        saver = Saver(run.checkpoints, config.checkpoint, metadata, run.check_claim, run.store_logs)
        if hosts.is_first:
            record_inputs(run.stored, source, dataset, is_new=not restored)
        held_out_set = _held_out_set(dataset, settings, saver.standings) if hosts.is_first else None
    loop = Loop(config, stepper, program, dataset, hosts, run.logs, saver, signals, callbacks, held_out_set, base)
    result = loop.run(state, done)
    if config.checkpoint.keep_best and (best := best_step(saver.standings)):
        loss = saver.standings[best].held_out_loss
        hosts.say(f"the best checkpoint is step {best}, with a held-out loss of {loss:.4f}")
    hosts.say(f"{result.outcome} at step {result.step}; saved in {run.stored}")
    return result


def _resumed(restored: Restored[State], stepper: Stepper, hosts: Hosts) -> tuple[State, Weights | None]:
    with hosts.together():
        base = stepper.sharded.base_shapes and restored.checkpoint.base(stepper.sharded.base_shapes)
    changes = ", ".join(restored.changes)
    hosts.say(f"resuming from step {restored.checkpoint.step}" + (f", now with {changes}" if changes else ""))
    return restored.state, base


def _begun(job: _Job, run: RunFolder, hosts: Hosts) -> tuple[State, Weights | None]:
    """Returns the first state, and the frozen base if there is one, which it also saves."""
    source = job.source
    with hosts.together():
        weights = source.read_weights(job.stepper.source_shapes) if source.read_weights else None
    if weights and (fresh := source.architecture.mtp_depth - len(weights.get("mtp", {}))):
        hosts.say(f"note: {source.name} has no weights for {fresh} of the MTP modules; they start fresh.")
    state, base = job.stepper.start(weights)
    if base:
        save_base(run, base, job.config.checkpoint, hosts)
    return state, base


def _held_out_set(dataset: Dataset, settings: Settings, standings: Standings) -> str | None:
    """Returns the set's digest, and says so if the best checkpoint so far was scored on another set."""
    batches = dataset.held_out_batches()
    digest = held_out_digest(batches, settings) if batches else None
    if digest and (best := best_step(standings)) and standings[best].held_out_set != digest:
        say(f"note: the held-out rows or the objective changed, so later losses are not ranked against step {best}'s.")
    return digest


def _with_epochs_as_steps(config: Config, dataset: Dataset, hosts: Hosts) -> Config:
    rows = [len(part.rows) for part in dataset.training]
    if (epochs := config.train.epochs) and len(rows) > 1:
        sources = zip(config.data.shares, rows, strict=True)
        passes = ", ".join(f"{epochs * sum(rows) * share / count:.2f}" for share, count in sources)
        hosts.say(f"note: by their weights, train.epochs={epochs:g} goes through the sources {passes} times.")
    return with_steps(config, sum(rows), dataset.start)


def _describe(job: _Job) -> list[str]:
    config, source, dataset, stepper, _, memory_limit = job
    architecture = source.architecture
    layout = stepper.layout
    count = sum(x.size for x in jax.tree.leaves(stepper.source_shapes))
    trained = sum(x.size for x in jax.tree.leaves(stepper.sharded.shapes))
    weights = f"{count:,} weights of {source.name}" if source.files else f"{count:,} fresh weights"
    rope = f", RoPE {architecture.scaling.as_json()}" if architecture.scaling else ""
    layers = f"{architecture.num_hidden_layers} layers"
    if architecture.mtp_depth:
        layers += f" and {architecture.mtp_depth} for multi-token prediction"
    return [
        f"mesh:     {describe(layout.mesh)}",
        f"strategy: {layout.describe_strategy()}",
        f"kernel:   {layout.kernels.describe()}" + (", with FP8" if layout.execution.quantize else ""),
        f"remat:    {describe_remat(config, stepper.sharded, memory_limit)}",
        f"model:    {architecture.model_type}, {weights}, {layers}, {stepper.model.dtype}{rope}",
        *(["linear:   the linear layers multiply in FP8"] if layout.execution.quantize_linear else []),
        *([f"LoRA:     rank {lora.rank}, with {trained:,} weights to train"] if (lora := stepper.model.lora) else []),
        *dataset.describe(),
        *([f"note: {difference}"] if (difference := difference_in_vllm(architecture)) else []),
    ]
