"""Turns a run's config into its `ShardedModel`, with a layout and a loss, and refuses settings that do not fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from jax.sharding import Mesh

from jaxcp._arrays import ceil_div, divisors_of
from jaxcp._errors import InputError
from jaxcp.attn.placement import neighbours_along
from jaxcp.attn.strategies.choice import LATENT_RING
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder
from jaxcp.models.parsing import is_file_of_sizes
from jaxcp.models.visibility import CAUSAL, TREES, MaskKind
from jaxcp.objectives import Objective
from jaxcp.parallel.config import check_batch_fits, check_execution_fits, check_model_fits, check_pool_fits
from jaxcp.parallel.costs import Costs
from jaxcp.parallel.counts import ModelCounts, with_latent, with_reshards, with_teacher
from jaxcp.parallel.dynamic.layout import DynamicLayout
from jaxcp.parallel.dynamic.scheduler import MAX_TOKENS, Scheduler
from jaxcp.parallel.hardware import Hardware, hardware_of
from jaxcp.parallel.kernels import choose_kernels
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.sharded_model import LossWeights, ShardedModel
from jaxcp.parallel.sharding import DATA, FSDP, PIPELINE, POOL, SEQUENCE, TENSOR
from jaxcp.parallel.static import StaticLayout, Workload, static_layout
from jaxcp.parallel.teacher import Teacher
from jaxcp.train.config import Config, with_dtype_for, with_overrides
from jaxcp.train.remat import limit_of_kind, with_first_remat
from jaxcp.train.rows import has_trees, purpose_of
from jaxcp.train.teacher import about_the_teacher, as_student, as_teacher

_MTP_WEIGHT = 0.1


def sharded_model_of(
    config: Config,
    architecture: Architecture,
    mesh: Mesh,
    machines: Sequence[str] | None = None,
    objective: Objective | None = None,
    teacher: Architecture | None = None,
) -> ShardedModel:
    """`machines` names the machine of each process. By default each process is taken to have its own.

    `objective` is the user's, if any. `train.dtype=auto` and `train.remat=auto` are resolved for the mesh's kind of
    device. The layout itself is that of `remat=layer`, so the batches do not depend on the policy that `auto` takes.
    """
    assert (teacher is not None) == config.objective.is_distill
    config = with_dtype_for(config, mesh.devices.flat[0])
    train = config.train
    if train.microbatches and (budget := config.parallel.tokens_per_device):
        raise InputError(
            f"train.microbatches={train.microbatches} has no effect beside parallel.tokens_per_device={budget}, from "
            "which the number of microbatches follows; set one of them to null."
        )
    if train.mtp_weight is not None and not architecture.mtp_depth:
        raise InputError(f"train.mtp_weight={train.mtp_weight} has no effect without model.mtp_depth; set that too.")
    mtp_weight = _MTP_WEIGHT if train.mtp_weight is None else train.mtp_weight
    loss_weights = LossWeights(mtp_weight, balancing_of(config, architecture).strength)
    model = Decoder.blank(architecture, train.dtype, lora=config.lora)
    objective = purpose_of(config, architecture, objective, teacher).objective
    mask_kind = TREES if has_trees(config, architecture, teacher) else CAUSAL
    make_layout = _dynamic_layout if config.parallel.dynamic else _static_layout
    layout = make_layout(as_student(config, architecture, teacher), model, mesh, machines, mask_kind)
    sharded = ShardedModel(model, layout, loss_weights, objective=objective)
    if teacher:
        sharded = _with_teacher(sharded, config, Decoder.blank(teacher, train.dtype), machines)
    return with_first_remat(config, sharded, limit_of_kind(mesh.devices.flat[0].device_kind))


def _with_teacher(
    sharded: ShardedModel, config: Config, teacher: Decoder, machines: Sequence[str] | None
) -> ShardedModel:
    """Adds a teacher with a layout of its own, and changes the student's so that one batch serves both models."""
    layout = sharded.layout
    common = layout.mesh, machines, layout.mask_kind
    student_config = as_student(config, layout.architecture, teacher.architecture)
    teacher_config = as_teacher(config, teacher.architecture, layout.tensor)
    make_layout = _dynamic_layout if config.parallel.dynamic else _static_layout
    with about_the_teacher():
        teacher_layout = make_layout(teacher_config, teacher, *common)
    if config.parallel.dynamic:  # the one schedule weighs the work of both
        layout = _dynamic_layout(student_config, sharded.model, *common, teacher)
    elif cast(StaticLayout, layout).order != cast(StaticLayout, teacher_layout).order:
        zigzag = ["parallel.order=zigzag"]  # it suits every kind of layer
        layout = _static_layout(with_overrides(student_config, zigzag), sharded.model, *common)
        teacher_layout = _static_layout(with_overrides(teacher_config, zigzag), teacher, *common)
    layout = replace(layout, has_lengths=layout.seq_len > teacher.architecture.fixed_rope_length)
    return replace(sharded, layout=layout, teacher=Teacher(teacher, teacher_layout, config.objective))


def _static_layout(
    config: Config, model: Decoder, mesh: Mesh, machines: Sequence[str] | None, mask_kind: MaskKind
) -> Layout:
    train = config.train
    data = config.data
    sizes = mesh.shape
    architecture = model.architecture
    check_model_fits(architecture, sizes[PIPELINE], sizes[FSDP], sizes[TENSOR])
    neighbours = neighbours_along((SEQUENCE,), mesh, machines)
    workload = Workload(architecture, data.seq_len, train.dtype, config.execution, mesh, neighbours, mask_kind)
    layout = static_layout(workload, config.parallel.order)
    microbatches = train.microbatches or sizes[PIPELINE]
    check_batch_fits(data.batch_size, sizes[DATA], sizes[FSDP], sizes[PIPELINE], microbatches)
    if budget := config.parallel.tokens_per_device:
        microbatches = _microbatches_within(budget, config, sizes)
    return replace(layout, microbatches=microbatches)


def _dynamic_layout(
    config: Config,
    model: Decoder,
    mesh: Mesh,
    machines: Sequence[str] | None,
    mask_kind: MaskKind,
    teacher: Decoder | None = None,
) -> Layout:
    architecture = model.architecture
    hardware = hardware_of(mesh.devices.flat[0].device_kind)
    neighbours = neighbours_along(POOL, mesh, machines)
    costs = training_costs(config, ModelCounts(model, teacher), hardware, mesh.shape[TENSOR], neighbours)
    device = mesh.devices.flat[0]
    return DynamicLayout(
        mesh=mesh,
        architecture=architecture,
        seq_len=config.data.seq_len,
        schedulers=schedulers_of(config, architecture, mesh.shape, costs),
        kernels=choose_kernels(architecture, device, config.train.dtype, config.execution, mask_kind.has_ranges),
        execution=config.execution,
        mask_kind=mask_kind,
        may_send_latent=_may_send_latent(config, architecture),
    )


def _may_send_latent(config: Config, architecture: Architecture) -> bool:
    """FP8 rounds the expanded K and V, so with it those are sent in place of MLA's latent."""
    return architecture.has_latent and not config.train.quantize and config.parallel.strategy != "ring"


def _microbatches_within(budget: int, config: Config, sizes: Mapping[str, int]) -> int:
    """Returns the fewest microbatches with which a device of a static layout holds at most `budget` tokens."""
    rows = config.data.batch_size // sizes[DATA] // sizes[FSDP]
    row = ceil_div(config.data.seq_len, sizes[SEQUENCE])
    if row > budget:
        raise InputError(
            f"parallel.tokens_per_device={budget} is below a device's {row} tokens of one row; use at least that, "
            "raise parallel.context, or set parallel.dynamic=true."
        )
    return min(count for count in divisors_of(rows) if count % sizes[PIPELINE] == 0 and rows // count * row <= budget)


def extra_forward_passes(config: Config, architecture: Architecture) -> int:
    """Counts the forward pass of a reference model, and the one that counts the loads for a pooled balancing."""
    return config.objective.uses_reference + balancing_of(config, architecture).is_pooled


def counts_of(config: Config, architecture: Architecture, teacher: Architecture | None = None) -> ModelCounts:
    dtype = config.train.dtype
    student = Decoder.blank(architecture, dtype, lora=config.lora)
    return ModelCounts(student, Decoder.blank(teacher, dtype) if teacher else None)


def training_costs(
    config: Config, counts: ModelCounts, hardware: Hardware, tensor: int, devices_per_host: int
) -> Costs:
    """Returns the costs of a whole step, with any teacher's forward pass."""
    extra_passes = extra_forward_passes(config, counts.architecture)
    costs = counts.costs(config.execution, hardware, tensor, devices_per_host, extra_passes)
    if counts.teacher is None:
        return costs
    return with_teacher(costs, counts.teacher.costs(config.execution, hardware, tensor, devices_per_host))


def schedulers_of(
    config: Config, architecture: Architecture, sizes: Mapping[str, int], costs: Costs
) -> tuple[Scheduler, ...]:
    """Returns a scheduler for each size of all-to-all that the config allows."""
    parallel = config.parallel
    devices = math.prod(sizes[axis] for axis in POOL)
    check_model_fits(architecture, sizes[PIPELINE], sizes[FSDP], sizes[TENSOR])
    check_execution_fits(architecture, config.execution, sizes[TENSOR], sizes[FSDP] * sizes[SEQUENCE])
    check_pool_fits(parallel, [sizes[axis] for axis in POOL], sizes[PIPELINE])
    budget = _budget(config, devices)
    whole = divisors_of(math.gcd(*(layer.key_heads for layer in costs._layers), costs.devices_per_host, devices))
    is_ring = parallel.strategy in ("ring", LATENT_RING)
    ulysses_sizes = [parallel.ulysses_size] if parallel.ulysses_size else [1] if is_ring else whole
    costs = with_reshards(costs, architecture, devices)
    ring_costs = with_latent(costs, architecture) if _may_send_latent(config, architecture) else costs
    make = partial(Scheduler, devices, budget, min_group=parallel.min_group)
    return tuple(make(ulysses_size=size, costs=costs if size > 1 else ring_costs) for size in ulysses_sizes)


def _budget(config: Config, devices: int) -> int:
    """Returns the most tokens that a device may hold in a microbatch. The default is a static layout's count."""
    data = config.data
    given = config.parallel.tokens_per_device
    microbatches = config.train.microbatches
    if (tokens := data.batch_size * data.seq_len) > MAX_TOKENS - devices:
        raise InputError(
            f"data.batch_size={data.batch_size} makes steps of {tokens:,} tokens, but parallel.dynamic=true takes at "
            f"most {MAX_TOKENS - devices:,}; lower it."
        )
    budget = given or ceil_div(tokens, devices * (microbatches or 1))
    if budget < (least := ceil_div(data.seq_len, devices)):
        cause = f"parallel.tokens_per_device={given}" if given else f"train.microbatches={microbatches}"
        raise InputError(
            f"{cause} gives the pool's {devices} devices room for {budget * devices} tokens, but a document may have "
            f"data.seq_len={data.seq_len}; use {f'at least {least}' if given else f'at most {data.batch_size}'}."
        )
    return min(budget, tokens, MAX_TOKENS // devices)  # no device needs more than the whole step


class Balancing(NamedTuple):
    strength: float = 0.0  # the weight of the load-balancing loss, or the step of the routers' bias
    # transformers' loss takes the present step's loads, pooled over the layers. That of jaxcp takes each layer's loads
    # in the step before, and so needs no pass to count them.
    is_pooled: bool = False


def balancing_of(config: Config, architecture: Architecture) -> Balancing:
    """Fresh weights need balancing, or a few experts would take all tokens.

    Pretrained routers are balanced already, and their configs often keep the strength of pretraining, which
    transformers applies only if `output_router_logits` is set.
    """
    given = config.train.expert_balancing
    moe = architecture.moe if architecture.expert_layers else None
    if given is not None and config.lora:
        raise InputError("train.expert_balancing has no effect under LoRA, which freezes the routers; remove it.")
    if given is not None and not moe:
        raise InputError(f"train.expert_balancing={given} has no effect without experts; remove it.")
    if config.lora or not moe:
        return Balancing()
    if given is not None:
        return Balancing(given)
    if moe.asks_for_loss and moe.balancing:
        return Balancing(moe.balancing, is_pooled=True)
    return Balancing(moe.balancing) if is_file_of_sizes(config.model.source) else Balancing()
