"""Compares a GPU's kernels with plain ones before a run trains with them.

A wrong kernel still gives a plausible loss curve, and a compiler bug may affect only one kind of card.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxcp._errors import RunError
from jaxcp.attn.agreement import PackedRow, against_xla, packed_ids
from jaxcp.attn.kernels.backend import Needs
from jaxcp.attn.kernels.contract import Kernel
from jaxcp.attn.kernels.registry import ATTENTION
from jaxcp.attn.masks import Labels
from jaxcp.attn.strategies.ulysses import heads_per_device
from jaxcp.distributed.hosts import Hosts
from jaxcp.kernels.accuracy import fault_of, most_apart
from jaxcp.models.visibility import LayerKind, Range, Visibility
from jaxcp.ops.delta_rule.registry import DELTA_TOLERANCE, against_plain_form
from jaxcp.ops.grouped_matmul import against_dense_products
from jaxcp.parallel.kernels import DELTANET, EXPERTS, KernelChoice, Kernels
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.sharded_context import LayerAttention
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.parallel.sharding import size_of

_LENGTH = 1024  # of the row on which attention is tried
_PROMPT = 256  # the row's first tokens, which all branches of a tree see
_BRANCH = 200


def with_checked_kernels(sharded: ShardedModel, hosts: Hosts) -> ShardedModel:
    """Checks the kernels of the model, and those of its teacher."""

    def checked(layout: Layout) -> Layout:
        return replace(layout, kernels=checked_kernels(layout, hosts))

    sharded = replace(sharded, layout=checked(sharded.layout))
    if teacher := sharded.teacher:
        return replace(sharded, teacher=replace(teacher, layout=checked(teacher.layout)))
    return sharded


def checked_kernels(layout: Layout, hosts: Hosts) -> Kernels:
    """Returns the kernels to run with. Each process checks one of its devices, and all decide alike."""
    if layout.mesh.devices.flat[0].platform == "cpu":
        return layout.kernels
    choices = tuple(_checked(choice, layout, hosts) for choice in layout.kernels.choices)
    return Kernels(choices, has_replacement=choices != layout.kernels.choices)


def _checked(choice: KernelChoice, layout: Layout, hosts: Hosts) -> KernelChoice:
    """If a kernel fails, the next one is tried. One that the user has named never falls back, so the run stops."""
    card = layout.mesh.devices.flat[0]
    next_names = iter(choice.operation.usable(card, choice.call)[1:])
    while choice.name != "xla":
        subject = f"the {choice.name} kernel for {choice.part}"
        hosts.say(f"checking {subject}; if this hangs or crashes, set train.implementation=xla.")
        faults = hosts.exchange(_fault(choice, layout))
        if not any(faults):
            break
        process = next(process for process, fault in enumerate(faults) if fault)
        finding = f"{subject} {faults[process]} on the {card.device_kind} of {hosts.machines[process]}"
        if choice.operation is ATTENTION and layout.execution.implementation != "auto":
            raise RunError(f"{finding}, so nothing was trained. Set train.implementation=auto, or run `jaxcp doctor`.")
        choice = choice._replace(kernel=choice.operation.make(next(next_names), card, choice.call))
        hosts.say(f"note: {finding}, so the run tries {choice.describe()}. `jaxcp doctor` checks every kernel.")
    return choice


def _fault(choice: KernelChoice, layout: Layout) -> str | None:
    tolerance = DELTA_TOLERANCE if choice.part == DELTANET else most_apart(choice.call.dtype)
    with jax.default_device(jax.local_devices()[0]):
        return fault_of(choice.kernel, _comparison(choice, layout), tolerance)


def _comparison(choice: KernelChoice, layout: Layout) -> Callable[[Any], float]:
    """Computes the plain results, and returns a function that measures a kernel's error."""
    if choice.part == EXPERTS:
        return against_dense_products(choice.call)
    if choice.part == DELTANET:
        return against_plain_form(choice.call)
    return _on_a_row(choice.part, choice.call, layout)


def _on_a_row(kind: LayerKind, needs: Needs, layout: Layout) -> Callable[[Kernel], float]:
    """Compares attention on a packed row, with the options, the mask and the GQA group of this kind of layer."""
    config = layout.architecture.attention_config(kind)
    window = config.window[0] if config.window else 0
    ids = packed_ids(_LENGTH)
    slots = jnp.arange(_LENGTH, dtype=jnp.int32)[None]
    # The indices jump after the prompt, so that a window of any length ends inside the row's first document.
    indices = jnp.where(slots < _PROMPT, slots, slots + max(0, window - _PROMPT - _BRANCH // 2))
    branch_ends = jnp.where(slots < _PROMPT, indices.max() + 1, indices + _BRANCH - slots % _BRANCH)
    query_range = Range(stop=branch_ends if layout.mask_kind.is_tree else None)
    visibility = Visibility(indices, indices, Range(), query_range, indices - window, layout.mask_kind)
    layer = LayerAttention.without_schedules(layout, kind, jnp.asarray(ids, jnp.int32)[None], visibility)

    heads, kv_heads = config.heads_at_once(layout.tensor, layout.execution.head_tile)
    counts = heads_per_device(heads, kv_heads, layer.plan.choice.group_size(size_of(layout.mesh, layout.axis)))
    row = PackedRow.random(needs, ids, heads=2 * counts.heads // counts.kv_heads, kv_heads=2)
    labels = (Labels(side.ids, side.indices, side.start, side.stop) for side in (layer.queries, layer.keys))
    return against_xla(layer.plan.job.scoring, row.with_labels(*labels))
