"""Decides everything about a call that must be known when compiling: the mesh axes, the kernel and the strategy."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import jax

from jaxcp._arrays import ceil_div, divisors_of, one_of
from jaxcp._errors import InputError
from jaxcp.attn.checks import Options, checked_scoring
from jaxcp.attn.kernels.backend import ALIBI, DENSE_BIAS, DROPOUT, FP8, KEY_BIAS, RANGES, Needs
from jaxcp.attn.kernels.contract import Scoring
from jaxcp.attn.kernels.registry import choose_kernel
from jaxcp.attn.masks import Mask
from jaxcp.attn.orders import CHUNKS_PER_DEVICE
from jaxcp.attn.placement import Placement, find_device, find_mesh, find_replicas, neighbours_along, place
from jaxcp.attn.strategies.base import Job
from jaxcp.attn.strategies.choice import Choice, Problem, StrategyName, choose
from jaxcp.attn.strategies.halo import Reach

_USUAL_BLOCK_Q = 128


class RowInfo(NamedTuple):
    """What is known about a row's tokens when compiling."""

    order: str | None = None  # the kind of `TokenOrder`, or None for natural order
    lengths: tuple[int, int] | None = None  # the numbers of ordered queries and keys, without padding slots
    longest_document: int | None = None
    drifts: bool = False  # whether the offset between queries and keys may differ between rows or documents


@dataclass(frozen=True)
class Plan:
    """The static half of a call. `run.run` takes it together with the arrays."""

    placement: Placement
    job: Job
    choice: Choice
    lengths: tuple[int, int]  # of whole rows of queries and of keys
    halo: Reach | None = None
    reorders: bool = False  # whether the call reorders the tokens for balance, and restores their order after
    sends_latent: bool = False  # whether MLA's latent travels in place of K and V; only a model asks for that
    is_natural: bool = False  # whether the tokens arrive in natural order

    @property
    def has_few_queries(self) -> bool:
        """Whether a row's queries fill less than one of a GPU kernel's tiles, as in decoding."""
        return self.lengths[0] < min(_USUAL_BLOCK_Q, self.lengths[1])


def make_plan(q: Any, k: Any, v: Any, options: Options, rows: RowInfo) -> Plan:
    """Makes the plan from the shapes, types and shardings of q, k and v. It reads none of their values."""
    scoring = checked_scoring(options, q.shape[-1])
    mesh = find_mesh(options.mesh, q, k, v)
    placement = place(mesh, options.axis, q)
    implementation = "auto" if options.implementation is None else options.implementation  # None is jax.nn's default
    needs = _needs(q, v, options, scoring, placement)._replace(replicas=find_replicas(mesh, placement, q, k, v))
    kernel = choose_kernel(implementation, find_device(mesh, q), needs)
    if kernel.interpret and isinstance(q, jax.core.Tracer) and jax.typeof(q).manual_axis_type.varying:
        raise NotImplementedError(
            "implementation='pallas' runs in Pallas's interpreter on a CPU, which fails under check_vma; pass "
            "check_vma=False to your shard_map, or use implementation='xla'."
        )

    devices, head_shards = placement.devices, placement.size(placement.heads)
    slots = placement.whole_length(q.shape[1]), placement.whole_length(k.shape[1])
    lengths, (queries, keys) = rows.lengths or slots, (ceil_div(count, devices) for count in slots)
    if options.has_lengths and lengths[0] != lengths[1]:
        rows = rows._replace(drifts=True)
    problem = Problem(
        devices=devices,
        devices_per_host=neighbours_along(placement.axis, placement.mesh),
        queries=queries,
        keys=keys,
        heads=q.shape[2] // head_shards,
        kv_heads=math.lcm(k.shape[2], head_shards) // head_shards,
        width=q.shape[3] + v.shape[3],
        itemsize=q.dtype.itemsize,
        halo=halo_reach(scoring.mask, rows, devices, queries, keys, shift=lengths[1] - lengths[0]),
        is_unbalanced=rows.order is None and (scoring.mask.right == 0 or options.has_ranges),
    )
    _check_strategy(options, problem, rows)
    choice = choose(options.strategy, options.ulysses_size and int(options.ulysses_size), problem)
    job = Job(placement.axis, kernel, scoring)
    return Plan(placement, job, choice, lengths, problem.halo, problem.reorders(choice), is_natural=rows.order is None)


def check_ulysses_size(strategy: str, size: Any, devices: int, section: str = "") -> None:
    """`section` comes before each option's name in a message, as `parallel.` does for a config."""
    if size is not None and strategy != "hierarchical":
        raise InputError(
            f"{section}ulysses_size={size!r} has no effect with {section}strategy={strategy!r}; "
            f"use {section}strategy='hierarchical', or leave it out."
        )
    if size is not None and (isinstance(size, bool | float) or size not in divisors_of(devices)):
        raise InputError(
            f"{section}ulysses_size={size!r} does not divide the {devices} devices that share a sequence; "
            f"use {one_of(divisors_of(devices))}."
        )


def _check_strategy(options: Options, problem: Problem, rows: RowInfo) -> None:
    if (strategy := options.strategy) not in get_args(StrategyName):
        raise ValueError(f"strategy={strategy!r} is unknown; use one of {', '.join(get_args(StrategyName))}.")
    check_ulysses_size(strategy, options.ulysses_size, problem.devices)
    if strategy == "halo" and problem.halo is None:
        fault = "needs a window, but local_window_size sets none; set it"
        if (rows.order or "contiguous") not in CHUNKS_PER_DEVICE:
            fault = f"needs a token's neighbours in unbroken chunks, not in {rows.order} order; reorder them to zigzag"
        raise ValueError(f"strategy='halo' {fault}, or use strategy='auto'.")


def varies_by_query(bias_rows: int, q: Any, placement: Placement) -> bool:
    """Whether a bias with this many rows may differ between queries.

    Inside a user's `shard_map` with one query on each device, even a single row may differ from device to device.
    """
    return bias_rows > 1 or (placement.is_local and q.shape[1] == 1)


def hides_whole_keys(mask_shape: tuple[int, ...], q: Any, placement: Placement) -> bool:
    """Whether a dense mask is the same for all heads and queries. The keys that it hides then count as padding."""
    heads, rows, columns = (1, 1, 1, *mask_shape)[-3:]
    return heads == 1 and columns > 1 and not varies_by_query(rows, q, placement)


def _needs(q: Any, v: Any, options: Options, scoring: Scoring, placement: Placement) -> Needs:
    """Lists what the call asks of its kernel. A bias that is the same for all keys is applied outside the kernel."""
    bias_shape, mask_shape = (getattr(x, "shape", ()) for x in (options.bias, options.mask))
    shapes = bias_shape, () if hides_whole_keys(mask_shape, q, placement) else mask_shape  # that mask joins the bias
    bias_rows, bias_columns = (max((1, 1, *shape)[axis] for shape in shapes) for axis in (-2, -1))
    in_use = {
        DENSE_BIAS: bias_columns > 1 and varies_by_query(bias_rows, q, placement),
        KEY_BIAS: bias_columns > 1 and not varies_by_query(bias_rows, q, placement),
        ALIBI: options.alibi_slopes is not None,
        DROPOUT: scoring.dropout_rate,
        FP8: scoring.fp8,
        RANGES: options.has_ranges,
    }
    names = tuple(name for name, value in in_use.items() if value)
    return Needs(q.dtype.name, q.shape[-1], v.shape[-1], names, scoring.soft_cap is not None)


def halo_reach(mask: Mask, rows: RowInfo, devices: int, queries: int, keys: int, shift: int = 0) -> Reach | None:
    """How many keys a halo must fetch on each side of a chunk, or None if a halo cannot serve.

    A halo needs an order that keeps chunks of the row unbroken, and a window or a bound on the documents' length.
    `queries` and `keys` are one device's tokens, and `shift` is how many more keys than queries a row has.
    """
    chunks = CHUNKS_PER_DEVICE.get(rows.order or "contiguous")
    if chunks is None or (mask.left is None and not mask.right and rows.longest_document is None):
        return None

    query_chunk, key_chunk, last = queries // chunks, keys // chunks, devices * chunks - 1
    everything = last * key_chunk
    if rows.drifts:
        return Reach(everything, everything, chunks)
    # If chunks of queries and of keys differ in length, their offset grows along the row and peaks at one end.
    slide = query_chunk - key_chunk
    extra = max(0, -last * slide) - shift, max(slide, (last + 1) * slide) + shift

    def reach(side: int | None, extra: int) -> int:
        limits = [limit for limit in (side, rows.longest_document) if limit is not None]
        return min(everything, max(0, min(limits) + extra)) if limits else everything

    return Reach(reach(mask.left, extra[0]), reach(mask.right, extra[1]), chunks)
