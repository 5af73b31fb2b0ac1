"""Compares a GPU's kernels with plain ones before a run trains with them.

A wrong kernel still gives a plausible loss curve, and a compiler bug may affect only one kind of card.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxcp._errors import RunError
from jaxcp.attn.agreement import PackedRow, against_xla, packed_ids
from jaxcp.attn.kernels.contract import Kernel, Scoring
from jaxcp.attn.masks import Mask
from jaxcp.attn.strategies.base import Job
from jaxcp.attn.strategies.ulysses import heads_per_device
from jaxcp.distributed.hosts import Hosts
from jaxcp.kernels.accuracy import most_apart
from jaxcp.ops.grouped_matmul import against_dense_products
from jaxcp.parallel.kernels import EXPERTS, KernelChoice, Kernels
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.sharding import TENSOR

_LENGTH = 1024  # of the row on which attention is tried
_PROMPT = 256  # the row's first tokens, which all branches of a tree see
_BRANCH = 200


def checked_kernels(layout: Layout, hosts: Hosts) -> Kernels:
    """Returns the kernels to run with. Each process checks one of its devices, and all decide alike."""
    if layout.mesh.devices.flat[0].platform == "cpu":
        return layout.kernels
    return Kernels(tuple(_checked(choice, layout, hosts) for choice in layout.kernels.choices))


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
        if choice.part != EXPERTS and layout.execution.implementation != "auto":
            raise RunError(f"{finding}, so nothing was trained. Set train.implementation=auto, or run `jaxcp doctor`.")
        choice = choice._replace(kernel=choice.operation.make(next(next_names), card, choice.call))
        hosts.say(f"note: {finding}, so the run tries {choice.describe()}. `jaxcp doctor` checks every kernel.")
    return choice


def _fault(choice: KernelChoice, layout: Layout) -> str | None:
    with jax.default_device(jax.local_devices()[0]):
        # The reference runs outside the `try`. If an earlier kernel has broken the device, that error is then not
        # blamed on this kernel.
        error_of = against_dense_products(choice.call) if choice.part == EXPERTS else _on_a_row(choice, layout)
        try:
            error = error_of(choice.kernel)
        except Exception as failure:  # compilers fail with errors of many types
            first_line = (str(failure).splitlines() or [repr(failure)])[0]
            return f"fails ({first_line[:200]})"
    return f"differs from plain JAX by {error:.1e}" if error > most_apart(choice.call.dtype) else None


def _on_a_row(choice: KernelChoice, layout: Layout) -> Callable[[Kernel], float]:
    """Compares attention on a packed row, with the options, the mask and the GQA group of this kind of layer."""
    config = layout.architecture.attention_config(choice.part)
    window = config.window[0] if config.window else None
    # In a tree, a window goes along each token's path, so the ranges stand for it.
    mask = Mask(None if layout.has_trees else window, 0)
    scoring = Scoring(mask, config.scale or config.dim**-0.5, config.soft_cap, fp8=bool(layout.execution.quantize))

    devices = math.prod(layout.mesh.shape[axis] for axis in layout.axis)
    ulysses_size = layout.plan(choice.part, Job(layout.axis, choice.kernel, scoring)).choice.group_size(devices)
    heads, kv_heads = config.heads_at_once(layout.mesh.shape[TENSOR], layout.execution.head_tile)
    counts = heads_per_device(heads, kv_heads, ulysses_size)
    row = PackedRow.random(choice.call, packed_ids(_LENGTH), heads=2 * counts.heads // counts.kv_heads, kv_heads=2)

    # The indices jump after the prompt, so that a window of any length ends inside the row's first document.
    slots = row.keys.labels.token_index
    indices = jnp.where(slots < _PROMPT, slots, slots + max(0, (window or 0) - _PROMPT - _BRANCH // 2))
    queries = keys = row.keys.labels._replace(token_index=indices)
    if layout.has_trees:
        keys = keys._replace(stop=jnp.where(slots < _PROMPT, indices.max() + 1, indices + _BRANCH - slots % _BRANCH))
    if window is not None and choice.part == "chunked_attention":
        queries = queries._replace(start=indices - indices % (window + 1))
    elif window is not None and layout.has_trees:
        queries = queries._replace(start=indices - window)
    return against_xla(scoring, row.with_labels(queries, keys))
