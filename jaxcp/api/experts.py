"""Experts on a mesh: each device runs its own tokens, so none is sent anywhere."""

from typing import Any

import jax
from jax import Array, lax

from jaxcp._arrays import pad_to_multiple, vary_together
from jaxcp._shapes import Float, Int
from jaxcp.api.placement import find_mesh, place
from jaxcp.kernels.grouped import Expert, mix


def mix_experts(
    expert: Expert,
    weights: Any,
    x: Float[Array, "batch seq width"],
    shares: Float[Array, "batch seq choices"],
    chosen: Int[Array, "batch seq choices"],
) -> Float[Array, "batch seq width"]:
    """`kernels.grouped.mix`, with the tokens split as attention splits them."""

    def on_shards(*shards: Any) -> Array:
        weights, *tokens = vary_together(shards)
        own = jax.tree.map(lambda each: each[0, 0, 0], weights)
        return mix(expert, own, *(lax.collapse(each, 0, 3) for each in tokens)).reshape(tokens[0].shape)

    # A placement knows arrays of [batch, seq, heads, ...], and shares an axis of size 1.
    placement = place(find_mesh(None, x), "sequence", x[:, :, None])
    shards, shared = placement.size(placement.seq), jax.tree.map(lambda each: each[None, None, None], weights)
    tokens = (pad_to_multiple(each, shards, value=-1)[:, :, None] for each in (x, shares, chosen))
    return placement.unpadded(placement.map(on_shards, shared, *tokens, check_vma=True), x.shape[1])[:, :, 0]
