"""Takes all processes from a config to the first step.

`prepared` makes all that needs no claim on the run's folder. Once that is claimed, `newest_state` and `loop_from`
restore or initialise the state.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import jax
import optax
from jax.sharding import Mesh

from jaxcp._errors import InputError, RunError
from jaxcp._terminal import say
from jaxcp._xla_flags import asks_for_determinism
from jaxcp.data.batches import Start
from jaxcp.data.dataset import Dataset, list_sources
from jaxcp.data.prompt_set import PromptSet
from jaxcp.distributed.hosts import Hosts, join
from jaxcp.distributed.launch import warn_of_few_cores
from jaxcp.kernels.tuning import agree
from jaxcp.objectives import Objective
from jaxcp.objectives.rewards import Rewards
from jaxcp.parallel.mesh import explaining_lack_of_memory, make_mesh
from jaxcp.parallel.sharded_model import Frozen, ShardedModel
from jaxcp.runs.checkpoint import Restored, restore
from jaxcp.runs.folder import RunFolder
from jaxcp.runs.saver import Saver, Standings, base_metadata, best_step, held_out_digest, save_base
from jaxcp.runs.source import record_inputs
from jaxcp.storage.files import check_bucket, location
from jaxcp.train.compile_cache import use_compile_cache
from jaxcp.train.config import Config, with_dtype, with_steps
from jaxcp.train.custom_optimizer import CustomOptimizer, refuse_optimizer_keys
from jaxcp.train.distill_feed import DistillFeed
from jaxcp.train.feed import Feed
from jaxcp.train.grpo_feed import GrpoFeed
from jaxcp.train.host_memory import check_host_memory
from jaxcp.train.inputs import (
    accepted_changes,
    dataset_of,
    settings_of,
    source_of,
    with_adapter_of,
    with_dtype_of_run,
    with_sharing,
)
from jaxcp.train.job import Job
from jaxcp.train.kernel_check import with_checked_kernels
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.loop import Beginning, Loop
from jaxcp.train.program import StepPrograms
from jaxcp.train.record import as_first_written, check_from_python, record_start
from jaxcp.train.remat import limit_of_devices, with_first_remat
from jaxcp.train.rollouts import Rollouts
from jaxcp.train.rows import purpose_of, with_rows_for_groups
from jaxcp.train.step import State, Stepper
from jaxcp.train.stop import Signals
from jaxcp.train.teacher import read_teacher, teacher_of
from jaxcp.train.watch import check_installed

_PER_HOST = ("distributed.", "data.cache_dir", "train.compile_cache")
_LESS_MEMORY = "raise train.microbatches, parallel.context or parallel.fsdp"
_LESS_MEMORY_IF_DYNAMIC = "lower parallel.tokens_per_device, raise parallel.fsdp"
# `auto` gives up only after `full`.
_LEANER_REMAT = {"auto": "offload", "full": "offload", "offload": "offload_inputs", "offload_inputs": None}


@contextlib.contextmanager
def explaining_failures(config: Config, hosts: Hosts) -> Iterator[None]:
    """Turns XLA's errors for a lost process and for a lack of memory into plain messages."""
    remedies = _LESS_MEMORY_IF_DYNAMIC if config.parallel.dynamic else _LESS_MEMORY
    if leaner := _LEANER_REMAT.get(config.train.remat, "auto"):
        remedies += f", set train.remat={leaner}"
    advice = f"see what fits with `jaxcp plan` or `jaxcp plan --longest`, {remedies}"
    with hosts.explaining_a_loss(), explaining_lack_of_memory(advice):
        yield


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


def prepared(
    config: Config,
    objective: Objective | None,
    optimizer: optax.GradientTransformation | None,
    hosts: Hosts,
    signals: Signals,
    has_default_data: bool = True,
) -> Job:
    """Makes the mesh, opens the model and the data, and checks the kernels. The quick checks come first.

    Without `has_default_data`, a config that names no data gives a dataset with nothing to train on.
    """
    given = config
    with hosts.together():
        check_from_python(config, objective, optimizer, takes_records=not has_default_data)
        if optimizer is not None:
            refuse_optimizer_keys(config)
        check_installed(config.watch)
        check_bucket(location(config.output_dir))
        files = list_sources(config.data, has_default_data)
        rewards = Rewards(config.objective) if config.objective.is_grpo and hosts.is_first else None
        config = as_first_written(config)
    mesh = mesh_with_one_tuning(config, hosts)
    warn_of_few_cores(sum(device.platform == "gpu" for device in mesh.local_devices))
    config = with_one_dtype(config, mesh, hosts)
    use_compile_cache(config.train.compile_cache, config.output_dir, hosts)
    with hosts.together(), signals.at_once():
        source = source_of(config)
        config = with_adapter_of(config, source)
        teacher = teacher_of(config)
        teacher_architecture = teacher.architecture if teacher else None

        def sharded_for(config: Config) -> ShardedModel:
            return sharded_model_of(config, source.architecture, mesh, hosts.machines, objective, teacher_architecture)

        config = with_rows_for_groups(config, source.architecture, mesh.shape)
        sharded = sharded_for(config)
        feed: Feed | None = None
        dataset = dataset_of(config, source, files, objective, teacher)
        if isinstance(dataset, PromptSet):
            longest = dataset.longest
            config = with_rows_for_groups(config, source.architecture, mesh.shape, longest, teacher_architecture)
            sharded = sharded_for(config)
            dataset.purpose = purpose_of(config, source.architecture, teacher=teacher_architecture)
            rollouts = Rollouts(config, dataset, signals)
            feed = GrpoFeed(config.objective, rollouts, rewards) if config.objective.is_grpo else DistillFeed(rollouts)
        config = _with_epochs_as_steps(config, dataset, hosts)
        if config.data.share_prefixes == "auto" and dataset.purpose.sharing:  # the rows turned out to hold trees
            sharded = sharded_for(with_sharing(config))
        layout = sharded.layout.fitted(dataset.batches(config.seed).documents) if dataset.training else sharded.layout
    sharded = with_checked_kernels(replace(sharded, layout=layout), hosts)
    limit = limit_of_devices(mesh, hosts)
    with hosts.together(), signals.at_once():
        custom = None if optimizer is None else CustomOptimizer(optimizer, config, sharded)
        stepper = Stepper(config, with_first_remat(config, sharded, limit, custom), custom)
        check_host_memory(stepper, config.data.batch_size, hosts.machines)
    # Reading a run takes a collective. A process that failed or took a signal in this block would miss that.
    with hosts.together():
        loaded_teacher = read_teacher(teacher, sharded.frozen_shapes.teacher) if teacher else None
    settings = settings_of(config, source.architecture, dataset, objective, custom, loaded_teacher)
    hosts.check_same(settings)

    @cache
    def with_trees() -> ShardedModel:
        with jax.set_mesh(None):  # the kernels are checked on one device
            return with_checked_kernels(sharded_for(with_sharing(config)), hosts)

    return Job(config, given, source, dataset, feed, stepper, settings, limit, with_trees, loaded_teacher)


def newest_state(job: Job, run: RunFolder, hosts: Hosts) -> Restored[State] | None:
    dataset = job.dataset
    accept = partial(accepted_changes, config=job.config, present=job.settings, dataset=dataset)
    restored = restore(run.checkpoints, job.stepper.abstract_state, accept, hosts)
    if restored and restored.checkpoint.step < dataset.start.step:
        raise RunError(f"the data was arranged to follow step {dataset.start.step}, which is damaged; run again.")
    return restored


def loop_from(restored: Restored[State] | None, job: Job, programs: StepPrograms, run: RunFolder, hosts: Hosts) -> Loop:
    """Returns a loop that goes on from the checkpoint, or else starts the run."""
    config = job.config
    beginning = _resumed(restored, job, hosts) if restored else _begun(job, run, hosts)
    metadata = {"config": config.model_dump(mode="json")} | base_metadata(beginning.frozen.base)
    with hosts.together():
        saver = Saver(run.checkpoints, config.checkpoint, metadata, run.check_claim, run.store_logs)
        if hosts.is_first:
            record_inputs(run.stored, job.source, job.dataset, is_new=not restored)
            record_start(job, run.stored, restored.checkpoint if restored else None)
        held_out_set = _held_out_set(job, saver.standings) if hosts.is_first else None
    return Loop(job, programs, hosts, run, saver, beginning, held_out_set)


def _resumed(restored: Restored[State], job: Job, hosts: Hosts) -> Beginning:
    checkpoint = restored.checkpoint
    base_shapes = job.stepper.sharded.frozen_shapes.base
    with hosts.together():
        base = checkpoint.base(base_shapes) if base_shapes else None
        metadata = checkpoint.metadata()
    changes = ", ".join(restored.changes)
    hosts.say(f"resuming from step {checkpoint.step}" + (f", now with {changes}" if changes else ""))
    # The dataset's start was found from the newest checkpoint at that time, which need not be this one.
    start = job.dataset.start
    saved = Start(**metadata["settings"]["data_start"])
    if saved.step == start.step and saved.row == start.row:
        start = saved
    state = restored.state
    custom = job.custom_optimizer
    if custom and job.settings["optimizer.fingerprint"] != metadata["settings"]["optimizer.fingerprint"]:
        state = state._replace(optimizer=custom.with_given_hyperparameters(state.optimizer, state.weights))
    frozen = Frozen(base, job.teacher_weights)
    return Beginning(state, frozen, start, checkpoint.step, metadata.get("carry"), metadata.get("stops", ()))


def _begun(job: Job, run: RunFolder, hosts: Hosts) -> Beginning:
    """Makes the first state, and the frozen base if there is one, which it also saves."""
    source = job.source
    with hosts.together():
        weights = source.read_weights(job.stepper.source_shapes) if source.read_weights else None
    if weights and (fresh := source.architecture.mtp_depth - len(weights.get("mtp", {}))):
        hosts.say(f"note: {source.name} has no weights for {fresh} of the MTP modules; they start fresh.")
    state, frozen = job.stepper.start(weights)
    if frozen.base:
        save_base(run, frozen.base, job.config.checkpoint, hosts)
    return Beginning(state, frozen._replace(teacher=job.teacher_weights), job.dataset.start)


def _held_out_set(job: Job, standings: Standings) -> str | None:
    """Returns the set's digest, and says so if the best checkpoint so far was scored on another set."""
    batches = job.dataset.held_out_batches()
    digest = held_out_digest(batches, job.settings) if batches else None
    if job.feed:
        digest = job.feed.held_out_digest(job.settings)
    if digest and (best := best_step(standings)) and standings[best].held_out_set != digest:
        say(f"note: the held-out rows or the objective changed, so later losses are not ranked against step {best}'s.")
    return digest


def _with_epochs_as_steps(config: Config, dataset: Dataset, hosts: Hosts) -> Config:
    rows = dataset.sizes
    if (epochs := config.train.epochs) and not rows:
        raise InputError(f"train.epochs={epochs:g} counts passes over data.files, which is not set; set train.steps.")
    if epochs and len(rows) > 1:
        sources = zip(config.data.shares, rows, strict=True)
        passes = ", ".join(f"{epochs * sum(rows) * share / count:.2f}" for share, count in sources)
        hosts.say(f"note: by their weights, train.epochs={epochs:g} goes through the sources {passes} times.")
    return with_steps(config, sum(rows), (dataset.start.step, dataset.start.row))
