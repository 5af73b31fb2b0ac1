"""Runs each token through the experts that it chose, in a mixture of experts (MoE) that drops no token.

    out[t] = sum over j of expert[topk_ids[t, j]](x[t], topk_weights[t, j])

The choices are sorted by expert and cut into tiles that each belong to one expert. On a GPU, `grouped_matmul` then
multiplies all tiles in one launch. Elsewhere a loop, whose length is data, gathers a tile's tokens, runs the expert and
adds the results to the output. `expert_parallel` sends the tokens to experts that other devices hold.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import ceil_div, power_of_two_from, take_rows
from jaxcp._shapes import Float, Int
from jaxcp.ops.expert_parallel import ExpertGroup, in_rounds
from jaxcp.ops.grouped_matmul import GroupedKernel, Groups, in_groups

# (weights, [rows, width], top-k weights as [rows, 1], groups) -> [rows, width], weighted already. With `Groups` the
# weights are those of all experts, and without they are one expert's.
Expert = Callable[[Any, Array, Array, Groups | None], Array]

_SMALLEST_TILE, _LARGEST_TILE = 8, 1024


def routed_experts(
    expert: Expert,
    weights: Any,
    x: Float[Array, "*tokens width"],
    topk_weights: Float[Array, "*tokens choices"],
    topk_ids: Int[Array, "*tokens choices"],
    kernel: GroupedKernel | None = None,
    group: ExpertGroup | None = None,
) -> Float[Array, "*tokens width"]:
    """Sums the outputs of each token's experts. A token's ids differ, or are negative for none.

    Each of `weights` has the experts along its first axis: all of them, or this device's share of those of `group`.
    """
    if kernel and kernel.is_only_for_cuda:
        run = partial(routed_experts, expert, weights, x, topk_weights, topk_ids, group=group)
        return lax.platform_dependent(cuda=partial(run, replace(kernel, is_only_for_cuda=False)), default=run)
    tokens = (each.reshape(-1, each.shape[-1]) for each in (x, topk_weights, topk_ids))
    if kernel is None and group is None:
        return _in_a_loop(expert, weights, *tokens).reshape(x.shape)
    return in_rounds(partial(_run_rows, expert, kernel), group or ExpertGroup(), weights, *tokens).reshape(x.shape)


def _run_rows(
    expert: Expert, kernel: GroupedKernel | None, weights: Any, x: Array, topk_weights: Array, ids: Array
) -> Array:
    """Runs rows that have one choice each."""
    if kernel is None:
        return _in_a_loop(expert, weights, x, topk_weights[:, None], ids[:, None])
    groups, choices, rows = in_groups(kernel, ids, len(jax.tree.leaves(weights)[0]))
    x, topk_weights = (_permuted(each, choices, rows) for each in (x, topk_weights[:, None]))
    return _permuted(expert(weights, x, topk_weights, groups), rows, choices)


@jax.custom_vjp
def _permuted(x: Array, sources: Array, destinations: Array) -> Array:
    """Gathers rows. The two arrays of indices undo each other, so the gradient is a gather too."""
    return take_rows(x, sources)


_permuted.defvjp(
    lambda x, sources, back: (take_rows(x, sources), back), lambda back, dy: (take_rows(dy, back), None, None)
)


def count_choices(topk_ids: Array, experts: int, copies: Array | int = 1) -> Int[Array, " experts"]:
    return jnp.zeros_like(topk_ids, shape=experts).at[topk_ids].add(copies, mode="drop", wrap_negative_indices=False)


class _ExpertTile(NamedTuple):
    """A fixed number of the tokens that chose one expert.

    The tile is filled up with indices past the end, which read zeros and write nowhere.
    """

    expert: Array
    choices: Array  # among all tokens' choices, laid end to end
    tokens: Array

    def run(self, expert: Expert, own: Any, x: Array, topk_weights: Array) -> Array:
        return expert(own, x, topk_weights[:, None], None)

    def inputs(self, weights: Any, x: Array, topk_weights: Array) -> tuple[Any, Array, Array]:
        own = jax.tree.map(lambda each: lax.dynamic_index_in_dim(each, self.expert, keepdims=False), weights)
        return own, take_rows(x, self.tokens), take_rows(topk_weights.ravel(), self.choices)


def _add(total: Array, indices: Array, parts: Array) -> Array:
    return total.at[indices].add(parts.astype(total.dtype), mode="drop", unique_indices=True)


def _fold_tiles(topk_ids: Array, weights: Any, visit: Callable[[_ExpertTile, Any], Any], start: Any) -> Any:
    experts, per_token = len(jax.tree.leaves(weights)[0]), topk_ids.shape[1]
    # About half of an expert's mean load: larger tiles are emptier, and smaller ones read the weights more often.
    size = min(max(power_of_two_from(ceil_div(topk_ids.size, 2 * experts)), _SMALLEST_TILE), _LARGEST_TILE)
    in_order = jnp.argsort(jnp.where(topk_ids < 0, experts, topk_ids).ravel())
    counts = count_choices(topk_ids, experts)
    tiles = -(-counts // size)
    ends, tile_ends, within = counts.cumsum(), tiles.cumsum(), jnp.arange(size)

    def step(number: Array, state: Any) -> Any:
        expert = jnp.sum(tile_ends <= number)
        ranks = (ends - counts)[expert] + (number - (tile_ends - tiles)[expert]) * size + within
        choices = jnp.where(ranks < ends[expert], in_order.take(ranks, mode="clip"), topk_ids.size + within * per_token)
        return visit(_ExpertTile(expert, choices, choices // per_token), state)

    return lax.fori_loop(0, tile_ends[-1], step, start)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_a_loop(expert: Expert, weights: Any, x: Array, topk_weights: Array, topk_ids: Array) -> Array:
    def visit(tile: _ExpertTile, total: Array) -> Array:
        return _add(total, tile.tokens, tile.run(expert, *tile.inputs(weights, x, topk_weights)))

    return _fold_tiles(topk_ids, weights, visit, jnp.zeros_like(x, jnp.float32)).astype(x.dtype)


def _gradients(expert: Expert, inputs: tuple[Any, ...], dout: Array) -> tuple[Any, ...]:
    """Runs each tile again, so that the forward pass saves nothing per choice. The sums are float32."""
    weights, x, topk_weights, topk_ids = inputs

    def visit(tile: _ExpertTile, sums: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        pull_back = jax.vjp(partial(tile.run, expert), *tile.inputs(weights, x, topk_weights))[1]
        dexpert, dx, dtopk_weights = pull_back(take_rows(dout, tile.tokens))

        def add_own(total: Array, part: Array) -> Array:
            return lax.dynamic_update_index_in_dim(total, total[tile.expert] + part, tile.expert, 0)

        dweights = jax.tree.map(add_own, sums[0], dexpert)
        return dweights, _add(sums[1], tile.tokens, dx), _add(sums[2], tile.choices, dtopk_weights)

    zeros = jax.tree.map(lambda each: jnp.zeros_like(each, jnp.float32), (weights, x, topk_weights.ravel()))
    sums = _fold_tiles(topk_ids, weights, visit, zeros)
    return *jax.tree.map(lambda total, like: total.reshape(like.shape).astype(like.dtype), sums, inputs[:3]), None


_in_a_loop.defvjp(lambda expert, *inputs: (_in_a_loop(expert, *inputs), inputs), _gradients)
