"""`jaxcp plan` lists every way to lay a config out on some cards, and ranks those that fit by their estimated time.

With `--compile`, it confirms their memory by compiling the train step for cards that need not be there. If the run
samples its answers, a layout fits only if its sampling does too.
"""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from itertools import product
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jaxcp._arrays import divisors_of
from jaxcp._errors import InputError
from jaxcp._terminal import say, table
from jaxcp.models.architecture import Architecture
from jaxcp.models.execution import KEEPING_PRODUCTS, Remat
from jaxcp.models.mixers.attention import REPEATING_ATTENTION
from jaxcp.parallel.batch import Batch, TreeLabels
from jaxcp.parallel.config import SIZES, ParallelConfig, check_batch_fits, check_model_fits, expert_sizes, head_tiles
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.hardware import Hardware
from jaxcp.parallel.kernels import choose_kernels
from jaxcp.parallel.mesh import mesh_of
from jaxcp.parallel.sharding import AXES, DATA, FSDP, PIPELINE, SEQUENCE, TENSOR
from jaxcp.tools.absent import absent_devices, compile_for
from jaxcp.tools.cluster import MOST_DEVICES, Cluster, Listing, factorings, longest_that, more_devices_that
from jaxcp.tools.estimate import Estimate, demand_of, samples_in_a_row
from jaxcp.tools.generation_estimate import table_of
from jaxcp.train.config import Config
from jaxcp.train.inputs import source_of, with_adapter_of, with_dtype_of_run
from jaxcp.train.layouts import counts_of, sharded_model_of
from jaxcp.train.memory import Memory
from jaxcp.train.record import note_on_python
from jaxcp.train.remat import is_estimated_to_fit, usable_gib
from jaxcp.train.rows import with_rows_for_groups
from jaxcp.train.step import Stepper
from jaxcp.train.teacher import teacher_of

_MLP_TILE = 4096
_WORTHWHILE = 0.97  # a policy with more ways to save memory must cut the time to this share
_LEAST_TOKENS = 16  # the fewest tokens of one row that a device may get


class MemoryPolicy(NamedTuple):
    """The settings under `train` that trade time for memory."""

    microbatches: int
    remat: Remat
    mlp_tile: int | None
    head_tile: int | None = None
    offload_optimizer: bool = False
    prefetch_weights: bool = True


def ranked(config: Config, counts: ModelCounts, cluster: Cluster) -> list[Estimate]:
    """Finds the fastest memory policy and `expert` size that fit for each mesh, and sorts the meshes by time."""
    return sorted(_fitting(config, counts, cluster), key=Estimate.seconds_with_sampling)


def _fitting(given: Config, counts: ModelCounts, cluster: Cluster, samples: bool = True) -> Iterator[Estimate]:
    """Yields the fastest candidate of each mesh that has any. All other `parallel` keys have their defaults.

    It tries further ways to save memory only while no candidate fits, or while the best one runs attention twice.
    Without `samples`, it leaves out the sampling of a run that makes its own answers.
    """
    limit = usable_gib(cluster.card) * 2**30

    def fits(estimate: Estimate) -> bool:
        fits_host = estimate.on_host() <= cluster.host_gib_per_device * 2**30
        fits_step = fits_host and is_estimated_to_fit(estimate.footprint, limit)
        return fits_step and not (samples and given.objective.samples_answers and estimate.sampling is None)

    def estimated(config: Config, mesh: AbstractMesh, expert: int, policy: MemoryPolicy) -> Estimate:
        parallel = ParallelConfig(**dict(zip(SIZES, mesh.axis_sizes, strict=True)), expert=expert)
        changes = {"parallel": parallel, "train": config.train.model_copy(update=policy._asdict())}
        return Estimate(config.model_copy(update=changes), counts, cluster.card, cluster.devices_per_host, mesh)

    for mesh, config in _meshes(given, counts, cluster.devices):
        sizes = _expert_sizes(counts, mesh.shape[FSDP] * mesh.shape[SEQUENCE])
        best = None
        for policies in _policies(config, counts, mesh):
            candidates = (estimated(config, mesh, size, policy) for size in sizes for policy in policies)
            found = min(filter(fits, candidates), key=_handicapped_seconds, default=None)
            if found and (not best or found.seconds() < _WORTHWHILE * best.seconds()):
                best = found
            if best and best.config.train.remat not in REPEATING_ATTENTION:
                break
        if best:
            yield best


def _expert_sizes(counts: ModelCounts, devices: int) -> list[int]:
    """`parallel.expert` must suit each model that has experts."""
    of_each = [expert_sizes(each, devices) for each in counts.architectures if each.expert_layers] or [[1]]
    return sorted(set.intersection(*map(set, of_each)))


def _handicapped_seconds(estimate: Estimate) -> float:
    """Tiles run less well than whole products, so those that only make room to keep more must be worthwhile."""
    train = estimate.config.train
    return estimate.seconds() / (_WORTHWHILE if train.mlp_tile and train.remat in KEEPING_PRODUCTS else 1)


def longest_row(config: Config, counts: ModelCounts, cluster: Cluster) -> int | None:
    most = min(math.inf if each.rotary_dim else each.max_position_embeddings for each in counts.architectures)
    return longest_that(lambda length: any(_fitting(_with_length(config, length), counts, cluster)), most)


def _with_length(config: Config, length: int) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update={"seq_len": length})})


def _with_prompts_of(config: Config, counts: ModelCounts, tokens: int) -> Config:
    """Gives a config that samples the rows that hold a prompt of so many tokens, and its answers."""
    objective = config.objective
    if not objective.samples_answers:
        raise InputError(
            f"--prompt-tokens={tokens} has no effect without --generate, objective.name=grpo or "
            "objective.on_policy=true; set data.seq_len."
        )
    shared = _with_length(config, objective.tokens_of_group(tokens))
    is_shared = samples_in_a_row(shared, counts) > 1
    return shared if is_shared else _with_length(config, tokens + objective.max_new_tokens)


def _meshes(given: Config, counts: ModelCounts, devices: int) -> Iterator[tuple[AbstractMesh, Config]]:
    """Yields each mesh with the config for it, since in a run that samples the number of rows may follow from it."""
    for sizes in factorings(devices, len(SIZES)):
        data, pipeline, fsdp, tensor, context = sizes
        if context > 1 and given.data.seq_len < _LEAST_TOKENS * context:
            continue
        mesh = AbstractMesh(sizes, AXES)
        with suppress(InputError):
            config = with_rows_for_groups(given, counts.architecture, mesh.shape)
            check_batch_fits(config.data.batch_size, data, fsdp, pipeline, pipeline)
            for architecture in counts.architectures:
                check_model_fits(architecture, pipeline, fsdp, tensor)
            yield mesh, config


def _policies(config: Config, counts: ModelCounts, mesh: AbstractMesh) -> Iterator[list[MemoryPolicy]]:
    """Yields the usual policies, and then those with one more way to save memory each time."""
    rows = config.data.batch_size // mesh.shape[DATA] // mesh.shape[FSDP]
    parts = [count for count in divisors_of(rows) if count % mesh.shape[PIPELINE] == 0]
    mlp_tile = config.train.mlp_tile or _MLP_TILE
    tiles = head_tiles(counts.architecture, mesh.shape[TENSOR])[:-1]
    yield [MemoryPolicy(*each) for each in product(parts, get_args(Remat), (None, mlp_tile))]
    frugal = [MemoryPolicy(*each) for each in product(parts[-1:], get_args(Remat), [mlp_tile], [None, *tiles[::-1]])]
    yield frugal
    yield [policy._replace(offload_optimizer=True) for policy in frugal]
    yield [
        policy._replace(offload_optimizer=offloads, prefetch_weights=False)
        for policy in frugal
        for offloads in (False, True)
    ]


def report(given: Config, cluster: Cluster, listing: Listing, prompt_tokens: int | None = None) -> None:
    gpu, top, confirms, as_json, wants_longest = listing
    with redirect_stdout(sys.stderr):  # a note must not spoil the JSON
        if note := note_on_python(given):
            say(note)
        given = with_dtype_of_run(given, cluster.card.device)
        source = source_of(given)
        given = with_adapter_of(given, source)
        teacher = teacher_of(given)
        counts = counts_of(given, source.architecture, teacher.architecture if teacher else None)
    config = _with_prompts_of(given, counts, prompt_tokens) if prompt_tokens else given
    kernel = choose_kernels(counts.architecture, cluster.card.device, config.train.dtype, config.execution).describe()
    limit = usable_gib(cluster.card)
    found = [] if wants_longest else ranked(config, counts, cluster)
    longest = None if found else longest_row(config, counts, cluster)
    if wants_longest and longest:
        found = ranked(_with_length(config, longest), counts, cluster)
    layouts = [_described(estimate, given, confirms) for estimate in found[:top]]

    def fits_on(devices: int) -> bool:
        return any(_fitting(config, counts, cluster._replace(devices=devices)))

    needed = cluster.devices if found else more_devices_that(fits_on, cluster)
    on_host = cluster.host_gib_per_device
    room = f"{cluster.devices} x {gpu}, with {limit:.0f} GiB each for JAX and {on_host:,.0f} on the host"
    if as_json:
        whole = {"gpu": gpu, "devices": cluster.devices, "usable_gib": limit, "devices_needed": needed}
        whole |= {"dtype": config.train.dtype, "kernel": kernel}
        say(json.dumps(whole | {"longest_row": longest, "layouts": layouts}, indent=2))
    if not found:
        remedy = f"{needed} devices would" if needed else f"nor would {MOST_DEVICES:,} devices"
        shorter = f"these take rows of up to data.seq_len={longest}" if longest else "no shorter row fits these either"
        if config.objective.samples_answers and any(_fitting(config, counts, cluster, samples=False)):
            room += f", since its train step does, but not its sampling of {demand_of(config, counts)}"
        raise InputError(f"no layout fits {room}; {remedy}, and {shorter}.")
    if as_json:
        return

    if wants_longest:
        say(f"By the estimate, {found[0].config.data.batch_size} x {longest:,} tokens is the longest batch that fits.")
    say(f"{len(found)} {'layout fits' if len(found) == 1 else 'layouts fit'} {room}.")
    in_fp8 = " with FP8 linear layers" if config.train.quantize_linear else ""
    say(f"The type is {config.train.dtype}{in_fp8}, and the kernel is {kernel}.")
    if teacher:
        say(f"All figures include the teacher, {teacher.name}.")
    say("Times are estimates, not measured, for rows of one document.")
    memory = ["GiB", "compiled GiB"] if confirms else ["GiB"]
    heading = ["", *layouts[0]["parallel"], "remat", "estimated s/step", *memory, "host GiB", "GB sent"]
    say("\n".join(table([heading, *([str(rank), *_cells(each, limit)] for rank, each in enumerate(layouts, 1))])))
    if config.objective.samples_answers:
        demand = demand_of(found[0].config, counts)
        say(f"Each round first samples {demand}. That fits too, and counts in the rank:")
        say("\n".join(table_of([each["sampling"] for each in layouts])))
    for rank, each in enumerate(layouts, 1):
        say(f"{rank}: {' '.join(each['overrides']) or 'the config as it is'}")
    if config.parallel.dynamic:
        say("These are static layouts. `jaxcp schedule` estimates what dynamic groups gain over them on your data.")


def _described(estimate: Estimate, given: Config, confirms: bool) -> dict[str, Any]:
    config = estimate.config
    counts = estimate.counts
    has_experts = any(each.expert_layers for each in counts.architectures)
    described = {
        "parallel": config.parallel.given | ({"expert": config.parallel.expert} if has_experts else {}),
        "train": {name: getattr(config.train, name) for name in MemoryPolicy._fields},
        "estimated_seconds": estimate.seconds(),
        "estimated_memory_bytes": round(sum(estimate.memory())),
        "estimated_host_bytes": round(estimate.on_host()),
        "estimated_traffic_bytes": round(estimate.traffic()),
        "overrides": _overrides(given, estimate),
    }
    if config.objective.samples_answers and estimate.sampling:
        described["sampling"] = estimate.sampling.described(estimate.memory().state, confirms)
    if confirms:
        stepper = stepper_for(
            config, counts.architecture, estimate.card, estimate.devices_per_host, counts.teachers_architecture
        )
        compiled = compile_step(stepper, config.data.batch_size, config.data.seq_len)
        described["compiled_memory_bytes"] = sum(memory_of(compiled))
    return described


def _overrides(given: Config, estimate: Estimate) -> list[str]:
    """Returns the overrides that turn the given config into the estimated one."""
    wanted = estimate.config
    present = given.flat() | {"train.microbatches": given.train.microbatches or wanted.parallel.pipeline}
    if given.train.remat == "auto":
        present["train.remat"] = estimate.automatic_remat()
    changed = {key: value for key, value in wanted.flat().items() if value != present[key]}
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changed.items()]


def _cells(layout: dict[str, Any], limit: float) -> list[str]:
    gib = [layout[key] / 2**30 for key in ("estimated_memory_bytes", "compiled_memory_bytes") if key in layout]
    memory = (f"{each:.1f}, too much" if each > limit else f"{each:.1f}" for each in gib)
    on_host = layout["estimated_host_bytes"] / 2**30
    seconds = layout["estimated_seconds"]
    sent = layout["estimated_traffic_bytes"] / 1e9
    settings = [*map(str, layout["parallel"].values()), layout["train"]["remat"]]
    return [*settings, f"{seconds:.3g}", *memory, f"{on_host:,.1f}", f"{sent:,.1f}"]


def stepper_for(
    config: Config,
    architecture: Architecture,
    card: Hardware,
    devices_per_host: int = 8,
    teacher: Architecture | None = None,
) -> Stepper:
    devices = absent_devices(card, math.prod(config.parallel.given.values()))
    machines = {device.process_index: str(device.id // devices_per_host) for device in devices}
    mesh = mesh_of(config.parallel, devices)
    in_order = [machines[index] for index in sorted(machines)]
    return Stepper(config, sharded_model_of(config, architecture, mesh, in_order, teacher=teacher))


def compile_step(stepper: Stepper, rows: int, length: int) -> jax.stages.Compiled:
    def abstract(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=stepper.layout.batch_sharding)

    zeros = np.zeros((rows, length), np.int32)
    batch = Batch(zeros, zeros, zeros, zeros)
    if objective := stepper.sharded.objective:
        batch = batch._replace(samples=zeros, columns=dict.fromkeys(objective.columns, zeros.astype(np.float32)))
    if stepper.layout.mask_kind.is_tree:
        positions = zeros + np.arange(length, dtype=np.int32)
        spans = (each.model.architecture.local_span for each in (stepper.sharded, stepper.sharded.teacher) if each)
        tree = TreeLabels(length - positions, zeros + 1, {span: zeros for span in spans if span})
        batch = batch._replace(positions=positions, tree=tree)
    batch = jax.tree.map(abstract, stepper.layout.reorder(batch))
    return compile_for(stepper.layout.mesh, stepper.step, stepper.abstract_state, batch, stepper.sharded.frozen_shapes)


def memory_of(compiled: jax.stages.Compiled) -> Memory:
    analysis: Any = compiled.memory_analysis()
    return Memory(analysis.argument_size_in_bytes, analysis.temp_size_in_bytes)
