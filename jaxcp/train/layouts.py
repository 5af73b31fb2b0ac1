"""The layout and the passes that a run's config means."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh

from jaxcp._arrays import ceil_div, divisors_of
from jaxcp._errors import InputError
from jaxcp.data.batches import Batches
from jaxcp.layout.costs import Costs
from jaxcp.layout.scheduler import MAX_TOKENS, Scheduler
from jaxcp.models.architecture import Architecture, LatentSizes
from jaxcp.models.decoder import Decoder
from jaxcp.models.sharding import DATA, FSDP, PIPELINE, POOL, SEQUENCE, TENSOR
from jaxcp.parallel.config import check_batch_fits, check_model_fits, check_pool_fits
from jaxcp.parallel.dynamic import DynamicLayout
from jaxcp.parallel.hardware import CPU, Hardware, hardware_of
from jaxcp.parallel.layout import KernelOptions, choose_layout, kernel_for
from jaxcp.parallel.mesh import neighbours_along
from jaxcp.parallel.passes import Objective, Passes
from jaxcp.strategies.choice import LATENT_RING
from jaxcp.train.config import Config, TrainConfig

_SAMPLE_STEPS = range(2, 17)
_SAMPLE_DOCUMENTS = 2000
_MTP_WEIGHT = 0.1


def passes_of(config: Config, architecture: Architecture, mesh: Mesh, machines: Sequence[str] | None = None) -> Passes:
    train, data, sizes = config.train, config.data, mesh.shape
    model, budget = Decoder.blank(architecture, train.dtype), config.parallel.tokens_per_device
    if budget and train.microbatches:
        raise InputError(
            f"train.microbatches={train.microbatches} has no effect beside parallel.tokens_per_device={budget}, from "
            "which the number of microbatches follows; set one of them to null."
        )
    options = KernelOptions(train.implementation, train.quantize)
    settings = train.remat, train.mlp_tile, train.gradient_dtype, _objective(train, architecture)
    sends_latent = _may_send_latent(config, architecture)
    if not config.parallel.dynamic:
        static = choose_layout(architecture, mesh, config.parallel, data.seq_len, train.dtype, options, machines)
        microbatches = train.microbatches or sizes[PIPELINE]
        check_batch_fits(data.batch_size, sizes[DATA], sizes[FSDP], sizes[PIPELINE], microbatches)
        microbatches = _microbatches_within(budget, config, sizes) if budget else microbatches
        return Passes(model, static, microbatches, *settings)

    hardware, neighbours = hardware_of(mesh.devices.flat[0].device_kind), neighbours_along(POOL, mesh, machines)
    costs = costs_of(train, architecture, model.matrix_weights, sizes, hardware, neighbours)
    schedulers = schedulers_of(config, architecture, sizes, costs)
    kernel = kernel_for(architecture, mesh, train.dtype, options)
    layout = DynamicLayout(mesh, options, kernel, schedulers, data.seq_len, architecture.mtp_depth, sends_latent)
    return Passes(model, layout, 1, *settings)


def _objective(train: TrainConfig, architecture: Architecture) -> Objective:
    experts = architecture.experts if architecture.expert_layers else None
    if train.mtp_weight is not None and not architecture.mtp_depth:
        raise InputError(f"train.mtp_weight={train.mtp_weight} has no effect without model.mtp_depth; set that too.")
    if train.expert_balancing is not None and not experts:
        raise InputError(f"train.expert_balancing={train.expert_balancing} has no effect without experts; remove it.")
    given = {"mtp": train.mtp_weight, "balancing": train.expert_balancing}
    usual = Objective(_MTP_WEIGHT, experts.balancing if experts else 0.0)
    return usual._replace(**{name: value for name, value in given.items() if value is not None})


def _may_send_latent(config: Config, architecture: Architecture) -> bool:
    strategy = config.parallel.strategy
    if strategy == LATENT_RING and not architecture.latent:
        raise InputError(f"parallel.strategy={strategy} needs latent attention, which this model lacks; use ring.")
    if strategy == LATENT_RING and config.train.quantize:
        raise InputError(f"parallel.strategy={strategy} sends no heads for train.quantize to round; use auto.")
    return sendable_latent(config.train, architecture) is not None and strategy != "ring"


def sendable_latent(train: TrainConfig, architecture: Architecture) -> LatentSizes | None:
    """FP8 rounds the heads, so there those travel."""
    return None if train.quantize else architecture.latent


def _microbatches_within(budget: int, config: Config, sizes: Mapping[str, int]) -> int:
    """Of a static layout."""
    rows, row = config.data.batch_size // sizes[DATA] // sizes[FSDP], ceil_div(config.data.seq_len, sizes[SEQUENCE])
    if row > budget:
        raise InputError(
            f"parallel.tokens_per_device={budget} is below a device's {row} tokens of one row; use at least that, "
            "raise parallel.context, or set parallel.dynamic=true."
        )
    return min(count for count in divisors_of(rows) if count % sizes[PIPELINE] == 0 and rows // count * row <= budget)


def fitted_to(batches: Batches, passes: Passes) -> Passes:
    """A dynamic layout takes its shape from the data."""
    if not isinstance(passes.layout, DynamicLayout):
        return passes
    return replace(passes, layout=passes.layout.fitted(sample_of(batches)))


def sample_of(batches: Batches) -> list[np.ndarray]:
    """The documents' lengths in the run's first steps, so that a resume finds the same."""
    steps: list[np.ndarray] = []
    while len(steps) < _SAMPLE_STEPS[0] or (
        len(steps) < _SAMPLE_STEPS[-1] and sum(map(len, steps)) < _SAMPLE_DOCUMENTS
    ):
        steps.append(np.concatenate(batches.documents(len(steps) + 1)))
    return steps


def costs_of(
    train: TrainConfig,
    architecture: Architecture,
    weights: int,
    sizes: Mapping[str, int],
    hardware: Hardware,
    neighbours: int,
) -> Costs:
    """`weights` are `Decoder.matrix_weights`, and `neighbours` the consecutive devices that share a host."""
    tensor, is_cpu = sizes[TENSOR], hardware is CPU
    peak = hardware.peak_tflops * 1e12 / (1 if is_cpu or train.dtype == "bfloat16" else 2)  # TF32 has half the rate
    kinds = (blocks.kind for blocks in architecture.trained_blocks if blocks.kind != "linear_attention")
    windows = tuple((window := architecture.window(kind)) and window[0] + 1 for kind in kinds)
    return Costs(
        weights=weights / tensor,
        heads=ceil_div(architecture.num_attention_heads, tensor),
        key_heads=ceil_div(architecture.key_heads, tensor),
        dim=(architecture.dim + architecture.value_dim) // 2,
        windows=windows or (1,),
        itemsize=2 if train.dtype == "bfloat16" else 4,
        # Rematerialising runs a third of the products again.
        linear_rate=peak * hardware.linear_share * (1 if train.remat == "none" else 3 / 4),
        attention_rate=peak * hardware.attention_share * (3 / 4 if train.remat == "full" else 1),
        bandwidth_inside=hardware.link * 1e9,
        bandwidth_between=hardware.network * 1e9,
        devices_per_host=neighbours,
        tile=512 if is_cpu or train.implementation == "xla" else 128,
        overlaps=not is_cpu,
    )


def schedulers_of(
    config: Config, architecture: Architecture, sizes: Mapping[str, int], costs: Costs
) -> tuple[Scheduler, ...]:
    """One for each size of all-to-all that the config leaves open."""
    parallel, devices = config.parallel, math.prod(sizes[axis] for axis in POOL)
    check_model_fits(architecture, sizes[PIPELINE], sizes[FSDP], sizes[TENSOR])
    check_pool_fits(parallel, [sizes[axis] for axis in POOL], sizes[PIPELINE])
    budget = _budget(config, devices)
    whole = divisors_of(math.gcd(costs.key_heads, costs.devices_per_host, devices))
    is_ring = parallel.strategy in ("ring", LATENT_RING)
    ulysses_sizes = [parallel.ulysses_size] if parallel.ulysses_size else [1] if is_ring else whole
    costs = _with_detours(costs, architecture, devices)
    of_ring = ring_costs(costs, architecture, _may_send_latent(config, architecture))
    return tuple(
        Scheduler(
            devices, budget, min_group=parallel.min_group, ulysses_size=size, costs=costs if size > 1 else of_ring
        )
        for size in ulysses_sizes
    )


def ring_costs(costs: Costs, architecture: Architecture, sends_latent: bool) -> Costs:
    """A latent counts as so many key heads, and expanding it in each call as so many keys that are scored in vain."""
    if not (latent := architecture.latent) or not sends_latent:
        return costs
    expansion = latent.rank * (architecture.dim - latent.rotary_dim + architecture.value_dim)
    in_vain = 4 * expansion // (6 * costs.dim)  # the products of both passes, over those of a pair
    return replace(costs, key_heads=ceil_div(latent.width, 2 * costs.dim), tile=costs.tile + in_vain)


def _with_detours(costs: Costs, architecture: Architecture, devices: int) -> Costs:
    """A recurrent layer's detour takes each token as long as this many more weights would."""
    layers = architecture.recurrent_layers
    bandwidth = costs.bandwidth_inside if devices <= costs.devices_per_host else costs.bandwidth_between
    all_to_alls = 2 * 2 * 3  # there and back, in both passes and under remat
    seconds = layers * all_to_alls * architecture.hidden_size * costs.itemsize * (1 - 1 / devices) / bandwidth
    return replace(costs, weights=costs.weights + seconds * costs.linear_rate / 6)


def _budget(config: Config, devices: int) -> int:
    """By default what a device holds in a static layout."""
    data, given, microbatches = config.data, config.parallel.tokens_per_device, config.train.microbatches
    if (tokens := data.batch_size * data.seq_len) > MAX_TOKENS - devices:
        raise InputError(
            f"data.batch_size={data.batch_size} makes steps of {tokens:,} tokens, but parallel.dynamic=true takes at "
            f"most {MAX_TOKENS - devices:,}; lower it."
        )
    budget, least = given or ceil_div(tokens, devices * (microbatches or 1)), ceil_div(data.seq_len, devices)
    if budget < least:
        cause = f"parallel.tokens_per_device={given}" if given else f"train.microbatches={microbatches}"
        raise InputError(
            f"{cause} gives the pool's {devices} devices room for {budget * devices} tokens, but a document may have "
            f"data.seq_len={data.seq_len}; use {f'at least {least}' if given else f'at most {data.batch_size}'}."
        )
    return min(budget, tokens, MAX_TOKENS // devices)  # no device needs more than the whole step
