"""The `parallel` section of a run's config, and whether its sizes suit the devices, the model and the batch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveInt, model_validator

from jaxcp._arrays import divisors_of, one_of, power_of_two_from
from jaxcp._errors import InputError
from jaxcp.attn.orders import OrderKind
from jaxcp.attn.plan import check_ulysses_size
from jaxcp.attn.strategies.choice import LATENT_RING
from jaxcp.models.architecture import Architecture
from jaxcp.models.execution import Execution, ParallelOptions
from jaxcp.models.layers.stack import find_pattern

SIZES = "data", "pipeline", "fsdp", "tensor", "context"  # in the order of the mesh's axes


def _auto_as_none(value: Any) -> Any:
    return None if value in ("auto", "-1", -1) else value


Size = Annotated[PositiveInt | None, BeforeValidator(_auto_as_none)]


class ParallelConfig(ParallelOptions):
    data: Size = 1
    pipeline: Size = 1
    fsdp: Size = 1
    tensor: Size = 1
    context: Size = 1
    order: Literal["auto", OrderKind] = "auto"
    dynamic: bool = False
    tokens_per_device: PositiveInt | None = None
    min_group: PositiveInt = 1

    @model_validator(mode="after")
    def _check_one_is_inferred(self) -> Self:
        if len(open_sizes := [f"parallel.{name}" for name in SIZES if getattr(self, name) is None]) > 1:
            raise ValueError(f"{' and '.join(open_sizes)} are auto, but only one size can be inferred; set the others.")
        return self

    @model_validator(mode="after")
    def _refuse_what_has_no_effect(self) -> Self:
        if not self.dynamic and self.min_group > 1:
            raise ValueError(
                f"parallel.min_group={self.min_group} has no effect without parallel.dynamic=true; set that, or 1."
            )
        for key, allowed in [
            ("strategy", ("auto", "ring", "latent_ring", "hierarchical")),
            ("order", ("auto", "zigzag")),
        ]:
            if self.dynamic and (value := getattr(self, key)) not in allowed:
                raise ValueError(f"parallel.{key}={value} cannot serve dynamic groups; use {' or '.join(allowed)}.")
        return self

    @property
    def given(self) -> dict[str, int]:
        return {name: size for name in SIZES if (size := getattr(self, name)) is not None}

    def shape(self, devices: int) -> tuple[int, ...]:
        """The size that is auto takes as many of the devices as it can."""
        return tuple(self.given.get(name, max(1, devices // math.prod(self.given.values()))) for name in SIZES)


def nearest_divisors(number: int, size: int) -> str:
    divisors = divisors_of(number)
    below = [each for each in divisors if each < size]
    above = [each for each in divisors if each > size]
    return " or ".join(map(str, below[-1:] + above[:1]))


def check_model_fits(architecture: Architecture, pipeline: int, fsdp: int, tensor: int) -> None:
    def check(name: str, size: int, **wholes: int) -> None:
        for key, whole in wholes.items():
            if whole % size:
                fitting = nearest_divisors(math.gcd(*wholes.values()), size)
                raise InputError(f"parallel.{name}={size} does not divide the model's {key}={whole}; use {fitting}.")

    check("fsdp", fsdp, hidden_size=architecture.hidden_size)
    check("tensor", tensor, **_split_by_tensor(architecture))
    _, period, repeats = find_pattern(architecture.layers)
    if repeats % pipeline:
        layers = f"{repeats} layers" if period == 1 else f"{repeats} repeats of its pattern of {period} layers"
        raise InputError(
            f"parallel.pipeline={pipeline} does not divide the model's {layers}; "
            f"use {nearest_divisors(repeats, pipeline)}."
        )


@lru_cache(maxsize=64)
def head_tiles(architecture: Architecture, tensor: int) -> list[int]:
    """Lists the values of `train.head_tile` that fit: a tile holds whole groups of GQA, or an even part of one."""
    configs = [architecture.attention_config(kind) for kind in architecture.attention_kinds]
    groups = [config.heads // config.kv_heads for config in configs]
    sizes = divisors_of(configs[0].heads // tensor) if configs else []
    return [size for size in sizes if all(size % group == 0 or group % size == 0 for group in groups)]


def _check_head_tile(architecture: Architecture, tensor: int, head_tile: int | None) -> None:
    if head_tile is None or head_tile in (sizes := head_tiles(architecture, tensor)):
        return
    if not sizes:
        raise InputError(f"train.head_tile={head_tile} has no effect, since this model has no attention; remove it.")
    raise InputError(
        f"train.head_tile={head_tile} must divide a device's {sizes[-1]} query heads, and either divide the heads that "
        f"share a KV head or be a multiple of them; use {one_of(sizes)}."
    )


def expert_sizes(architecture: Architecture, devices: int) -> list[int]:
    """Lists the values of `parallel.expert` that fit, where `devices` is `fsdp` times `context`."""
    moe = architecture.moe if architecture.expert_layers else None
    return divisors_of(math.gcd(moe.num_experts, devices)) if moe else [1]


def _check_experts_fit(architecture: Architecture, expert: int, devices: int) -> None:
    if expert in (sizes := expert_sizes(architecture, devices)):
        return
    if not (architecture.expert_layers and architecture.moe):
        raise InputError(f"parallel.expert={expert} has no effect, since this model has no experts; use 1.")
    raise InputError(
        f"parallel.expert={expert} must divide both the model's {architecture.moe.num_experts} experts and "
        f"parallel.fsdp x parallel.context = {devices}; use {one_of(sizes)}."
    )


def check_execution_fits(architecture: Architecture, execution: Execution, tensor: int, storage: int) -> None:
    """`storage` is the number of devices that each weight is split over, which is `fsdp` times `context`."""
    _check_head_tile(architecture, tensor, execution.head_tile)
    _check_experts_fit(architecture, execution.expert, storage)
    if execution.strategy == LATENT_RING and not architecture.has_latent:
        raise InputError(
            f"parallel.strategy={LATENT_RING} needs latent attention (MLA), which this model lacks; use ring."
        )
    if execution.strategy == LATENT_RING and execution.quantize:
        raise InputError(f"parallel.strategy={LATENT_RING} sends no heads for train.quantize to round; use auto.")


def _split_by_tensor(architecture: Architecture) -> dict[str, int]:
    """Returns for each key the greatest size that divides it in all layers. A vocabulary may stay whole."""
    sizes: dict[str, int] = {}
    for mixer in architecture.mixers:
        sizes |= {key: math.gcd(size, sizes.get(key, 0)) for key, size in mixer.split_by_tensor.items()}
    sizes["intermediate_size"] = math.gcd(*map(architecture.mlp_size, architecture.layers))
    if architecture.expert_layers and (moe := architecture.moe):
        sizes["moe_intermediate_size"] = moe.intermediate_size
        sizes["shared_expert_intermediate_size"] = moe.shared_intermediate_size
    return sizes


def check_pool_fits(parallel: ParallelConfig, sizes: Sequence[int], pipeline: int) -> None:
    """`sizes` are of data, fsdp and context."""
    if pipeline > 1:
        raise InputError(
            f"parallel.pipeline={pipeline} needs a fixed number of microbatches, and parallel.dynamic=true varies it; "
            "give those devices to parallel.fsdp, or set parallel.dynamic=false."
        )
    if (devices := math.prod(sizes)) != (above := power_of_two_from(devices)):
        raise InputError(
            f"parallel.data x .fsdp x .context = {' x '.join(map(str, sizes))} makes a pool of {devices} devices, but "
            f"parallel.dynamic=true needs a power of two; use {above // 2} or {above}, or set it to false."
        )
    check_ulysses_size(parallel.strategy, parallel.ulysses_size, devices, section="parallel.")
    if devices % parallel.min_group:
        raise InputError(
            f"parallel.min_group={parallel.min_group} does not divide the pool's {devices} devices; "
            f"use {nearest_divisors(devices, parallel.min_group)}."
        )


def check_batch_fits(rows: int, data: int, fsdp: int, pipeline: int, microbatches: int) -> None:
    if microbatches % pipeline:
        fitting = {max(1, microbatches // pipeline) * pipeline, microbatches + -microbatches % pipeline}
        raise InputError(
            f"parallel.pipeline={pipeline} does not divide train.microbatches={microbatches}; "
            f"use {' or '.join(map(str, sorted(fitting)))} of those."
        )
    factors = {"parallel.data": data, "parallel.fsdp": fsdp, "train.microbatches": microbatches}
    if rows % (parts := math.prod(factors.values())):
        named = " x ".join(f"{key}={size}" for key, size in factors.items() if size > 1)
        fitting = {max(1, rows // parts) * parts, rows + -rows % parts}
        raise InputError(
            f"{named} does not divide data.batch_size={rows}; use data.batch_size="
            f"{' or '.join(map(str, sorted(fitting)))}, or sizes whose product is {nearest_divisors(rows, parts)}."
        )
