"""Runs each token through the experts that it chose, in a mixture of experts (MoE) that drops no token.

    out[t] = sum over j of expert[topk_ids[t, j]](x[t], topk_weights[t, j])

The choices are sorted by expert and cut into tiles that each belong to one expert. On a GPU, `grouped_matmul` then
multiplies all tiles in one launch. Elsewhere a loop, whose length is data, gathers a tile's tokens, runs the expert and
adds the results to the output.

Under expert parallelism each device keeps some of a layer's experts, and the tokens travel to them. Shapes are static,
so one all-to-all has room for a fixed number of choices between each pair of devices. GShard (Lepikhin et al., arXiv
2006.16668) drops those that do not fit. Here the all-to-all is repeated instead, in as many *rounds* as the fullest
pair of devices needs:

    round r:  send each device the r-th batch of its experts' choices  ->  run the experts  ->  send the results back

Under even routing that is four rounds, which carry an eighth more than the choices themselves. The backward pass makes
the same rounds and runs the experts again, so the forward pass saves nothing for each choice.

A device that holds all experts makes rounds too, with no exchange. They bound the memory of the grouped products.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import added, ceil_div, power_of_two_from, rounded_like, take_rows
from jaxcp._shapes import Float, Int
from jaxcp.ops.grouped_matmul import GroupedKernel, Groups, in_groups

# (weights, [rows, width], top-k weights as [rows, 1], groups) -> [rows, width], weighted already. With `Groups` the
# weights are those of all experts, and without they are one expert's.
Expert = Callable[[Any, Array, Array, Groups | None], Array]
# Runs a device's own experts on rows that have one choice each: (weights, x, top-k weights, ids) -> outputs.
RunRows = Callable[[Any, Array, Array, Array], Array]

_SMALLEST_TILE, _LARGEST_TILE = 8, 1024
_EVEN_ROUNDS, SPARE_ROOM = 4, 1.125
MOST_VALUES = 2**27  # in any one activation of a round


@dataclass(frozen=True)
class ExpertGroup:
    """Each `size` consecutive devices of the mesh axes `axis` share out a layer's experts.

    The experts are dealt to a group's devices in turn, `block` at a time. The devices with the same rank in different
    groups are *copies*: they run the same experts.
    """

    size: int = 1
    block: int = 1
    axis: tuple[str, ...] = ()
    devices: int = 1  # of those axes

    @property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(range(first, first + self.size)) for first in range(0, self.devices, self.size))

    @property
    def copies(self) -> tuple[tuple[int, ...], ...]:
        return tuple(zip(*self.groups, strict=True))

    def locate(self, ids: Array) -> tuple[Array, Array]:
        """Returns the rank of each expert's owner, and the expert's index among those that it owns."""
        turn, owner = jnp.divmod(ids // self.block, self.size)
        return owner, turn * self.block + ids % self.block

    def all_to_all(self, rows: Array) -> Array:
        """Sends each device of the group its part of the rows. Doing it twice brings them back."""
        if self.size == 1:
            return rows
        return lax.all_to_all(rows, self.axis, 0, 0, axis_index_groups=self.groups, tiled=True)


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


def capacity(choices: int, size: int, widest: int) -> int:
    """How many choices one round takes from a device to each of the `size` devices of its group."""
    most = max(MOST_VALUES // widest // size, 1)
    if size == 1:
        return ceil_div(choices, ceil_div(choices, most))
    room = ceil_div(int(choices * SPARE_ROOM), size)
    return ceil_div(room, max(_EVEN_ROUNDS, ceil_div(room, most)))


def _fold_rounds(group: ExpertGroup, weights: Any, topk_ids: Array, visit: Callable[..., Any], start: Any) -> Any:
    """Calls `visit(choices, ids, state)` for each round.

    `choices` index all tokens' choices laid end to end, and are past the end in empty slots. `ids` are the experts of
    the rows that arrive, counted among this device's own, and are negative in empty slots.
    """
    ids, own = topk_ids.ravel(), len(jax.tree.leaves(weights)[0])
    room = capacity(len(ids), group.size, max(max(x.shape[1:]) for x in jax.tree.leaves(weights)))
    owners, ids = group.locate(ids)
    # Sorted by expert too, a round has long runs of few experts, and so few tiles that are partly empty.
    keys = jnp.where(topk_ids.ravel() < 0, group.size * own, owners * own + ids)
    order = jnp.argsort(keys)
    bounds = jnp.searchsorted(keys[order], own * jnp.arange(group.size + 1), method="scan_unrolled")
    rounds = -(-jnp.diff(bounds).max() // room)
    if group.size > 1:
        rounds = lax.pmax(rounds, jax.sharding.get_abstract_mesh().manual_axes)

    def one_round(number: Array, state: Any) -> Any:
        ranks = bounds[:-1, None] + number * room + jnp.arange(room)
        choices = jnp.where(ranks < bounds[1:, None], order.take(ranks, mode="clip"), len(ids)).ravel()
        return visit(choices, group.all_to_all(take_rows(ids, choices, -1)), state)

    return lax.fori_loop(0, rounds, one_round, start)


def _sent(group: ExpertGroup, x: Array, indices: Array) -> Array:
    return group.all_to_all(take_rows(x, indices))


def _returned(group: ExpertGroup, by_choice: Array, choices: Array, rows: Array) -> Array:
    return by_choice.at[choices].set(group.all_to_all(rows), mode="drop", unique_indices=True)


def _by_token(by_choice: Array, x: Array) -> Array:
    """Sums a token's rows in the order of its choices. Adding them as they arrive would take atomics on a GPU."""
    return by_choice.reshape(len(x), -1, x.shape[1]).sum(1, jnp.float32).astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def in_rounds(
    run_rows: RunRows,
    group: ExpertGroup,
    weights: Any,
    x: Float[Array, "tokens width"],
    topk_weights: Float[Array, "tokens choices"],
    topk_ids: Int[Array, "tokens choices"],
) -> Float[Array, "tokens width"]:
    """Sums the outputs of each token's experts. `weights` hold only this device's experts, along their first axis."""

    def visit(choices: Array, ids: Array, outputs: Array) -> Array:
        rows = _sent(group, x, choices // topk_ids.shape[1]), _sent(group, topk_weights.ravel(), choices)
        return _returned(group, outputs, choices, run_rows(weights, *rows, ids))

    outputs = jnp.zeros_like(x, shape=(topk_ids.size, x.shape[1]))
    return _by_token(_fold_rounds(group, weights, topk_ids, visit, outputs), x)


def _gradients_in_rounds(
    run_rows: RunRows, group: ExpertGroup, inputs: tuple[Any, ...], dout: Array
) -> tuple[Any, ...]:
    weights, x, topk_weights, topk_ids = inputs

    def visit(choices: Array, ids: Array, sums: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        tokens = choices // topk_ids.shape[1]
        rows = _sent(group, x, tokens), _sent(group, topk_weights.ravel(), choices)
        pull_back = jax.vjp(lambda weights, x, topk_weights: run_rows(weights, x, topk_weights, ids), weights, *rows)[1]
        dweights, dx, dtopk_weights = pull_back(_sent(group, dout, tokens))
        back = partial(_returned, group, choices=choices)
        return added(sums[0], dweights), back(sums[1], rows=dx), back(sums[2], rows=dtopk_weights)

    zeros = jax.tree.map(lambda each: jnp.zeros_like(each, jnp.float32), weights)
    by_choice = jnp.zeros_like(x, shape=(topk_ids.size, x.shape[1])), jnp.zeros_like(topk_weights.ravel())
    dweights, dx, dtopk_weights = _fold_rounds(group, weights, topk_ids, visit, (zeros, *by_choice))
    return rounded_like(dweights, weights), _by_token(dx, x), dtopk_weights.reshape(topk_ids.shape), None


in_rounds.defvjp(lambda run_rows, group, *inputs: (in_rounds(run_rows, group, *inputs), inputs), _gradients_in_rounds)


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
