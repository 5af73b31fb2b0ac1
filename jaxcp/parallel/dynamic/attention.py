"""Attention over a scheduler's microbatch, in which each document has a group of devices of its own size."""

from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from jaxcp._arrays import usual_promotion
from jaxcp._shapes import Float
from jaxcp.attn.api import operands, ranges_of, tokens_of
from jaxcp.attn.checks import check_qkv, explaining_other_devices, options_for
from jaxcp.attn.plan import RowInfo, make_plan
from jaxcp.attn.run import run
from jaxcp.attn.strategies.choice import Choice
from jaxcp.parallel.dynamic.scheduler import Microbatch

_DECIDED_BY_THE_MICROBATCH = "strategy", "ulysses_size", "segment_ids"
_FOR_ROWS = "bias", "mask", "query_seq_lengths", "key_value_seq_lengths"  # they need rows of a fixed length
# A plan holds the lengths of the rows. The true ones would differ from step to step, and cause a compile in each.
ANY_LENGTHS = (np.iinfo(np.int32).max,) * 2


@explaining_other_devices()
@usual_promotion()
def dynamic_attention(
    q: Float[Array, "1 slots heads dim"],
    k: Float[Array, "1 slots kv_heads dim"],
    v: Float[Array, "1 slots kv_heads value_dim"],
    microbatch: Microbatch,
    **options: Any,
) -> Any:
    """Computes `attention` within each document of a microbatch. q, k, v and the result are in the order of its slots.

    It takes `attention`'s keyword arguments, except `strategy`, `ulysses_size`, `segment_ids`, `bias`, `mask` and the
    two `*_seq_lengths`. `axis` names the whole pool, such as `("data", "sequence")`. Inside a `shard_map`, split the
    microbatch in the same way as q.

    Ranges count among the step's documents laid end to end. Put each end into the slots with `microbatch.take`.
    """
    shared = options_for("dynamic_attention", options, without=_DECIDED_BY_THE_MICROBATCH + _FOR_ROWS)
    if not isinstance(microbatch, Microbatch):
        raise TypeError(f"microbatch is a {type(microbatch).__name__}, but must be an item of Scheduler.plan(lengths).")
    check_qkv(q, k, v)
    for name, x in (("q", q), ("k", k)):
        if x.shape[:2] != microbatch.places.shape:
            raise ValueError(
                f"{name} has shape {x.shape}, but must start with the microbatch's {microbatch.places.shape}; put the "
                "tokens in its slots with microbatch.take."
            )
    plan = make_plan(q, k, v, shared, RowInfo("dynamic", ANY_LENGTHS))
    plan = replace(plan, choice=Choice("dynamic", microbatch._ulysses_size))
    if plan.placement.devices != microbatch._devices:
        raise ValueError(
            f"the microbatch is for {microbatch._devices} devices, but axis={shared.axis!r} has "
            f"{plan.placement.devices}; name all axes of the pool, or give the Scheduler that many."
        )
    ranged = (tokens_of(q, None, ends) for ends in ranges_of(shared))
    tokens = (side._replace(ids=microbatch._ids, indices=microbatch.places) for side in ranged)
    out, lse = run(plan, operands(plan, shared, q, k, v, *tokens))
    return (out, lse) if shared.return_lse else out
