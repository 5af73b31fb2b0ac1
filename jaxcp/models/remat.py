"""What a layer keeps for the backward pass, and where."""

from collections.abc import Callable
from typing import Any, Literal

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxcp._arrays import ceil_div, pad_to_multiple
from jaxcp.strategies.softmax import SAVED_NAMES

Remat = Literal["none", "layer", "full", "offload"]
RunLayer = Callable[[Any, Any], tuple[Array, Any]]  # (layer, input) -> (output, tally)

_INPUT = "layer_input"


def rematerialised(run: RunLayer, remat: Remat) -> RunLayer:
    """Keeping attention's output saves the backward pass from going round the forward ring again."""
    policies = jax.checkpoint_policies
    match remat:
        case "none":
            return run
        case "layer":
            return jax.checkpoint(run, policy=policies.save_only_these_names(*SAVED_NAMES))
        case "full":
            return jax.checkpoint(run)
        case "offload":
            to_host = policies.save_and_offload_only_these_names(
                names_which_can_be_saved=(),
                names_which_can_be_offloaded=(_INPUT, *SAVED_NAMES),
                offload_src="device",
                offload_dst="pinned_host",
            )
            return jax.checkpoint(lambda layer, x: run(layer, checkpoint_name(x, _INPUT)), policy=to_host)


def in_tiles(tokens_per_tile: int, block: Callable[[Array], Array], x: Array) -> Array:
    """Runs a block that treats each token alone a tile at a time, in both passes."""
    tokens = x.reshape(-1, x.shape[-1])
    count = ceil_div(len(tokens), tokens_per_tile)
    tiles = pad_to_multiple(tokens, count, axis=0).reshape(count, 1, -1, x.shape[-1])
    return lax.map(jax.checkpoint(block), tiles).reshape(-1, x.shape[-1])[: len(tokens)].reshape(x.shape)
