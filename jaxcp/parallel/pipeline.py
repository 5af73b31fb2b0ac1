"""Pipeline parallelism with GPipe's schedule (Huang et al. 2019, arXiv 1811.06965), inside `shard_map`.

Each stage holds some repeats of the layer pattern, and the microbatches pass through the stages in turn. The rest of
the model, such as the embedding and the loss, runs on every stage, for that stage's share of the rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import Tree
from jaxcp.attn.placement import Names


def in_parts(rows: Tree, count: int) -> Tree:
    return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), rows)


def rows_of_stage(rows: Tree, axis: Names) -> Tree:
    return jax.tree.map(lambda x: x[lax.axis_index(axis)], in_parts(rows, lax.axis_size(axis)))


def through_stages(
    run_stage: Callable[[Array, Tree], tuple[Array, Any]], x: Array, labels: Tree, microbatches: int, axis: Names
) -> tuple[Array, Any]:
    """Runs all microbatches through all stages. `x` and the result hold this stage's rows, and `labels` hold all rows.

    JAX derives the backward pass as the same schedule in reverse, so a stage idles for `stages - 1` ticks in each pass.
    The router statistics that it returns have a row for every stage's layers, with zeros for those of other stages.
    """
    stage = lax.axis_index(axis)
    stages = lax.axis_size(axis)
    inputs, labels = in_parts((lax.all_gather(x, axis, tiled=True), labels), microbatches)

    def tick(arrived: Array, time: Array) -> tuple[Array, Any]:
        # An idle stage works on a microbatch that nothing reads.
        fresh, tick_labels = jax.tree.map(lambda x: x[jnp.clip(time - stage, 0, microbatches - 1)], (inputs, labels))
        y, stats = run_stage(jnp.where(stage == 0, fresh, arrived), tick_labels)
        return lax.ppermute(y, axis, [(each, each + 1) for each in range(stages - 1)]), (y, stats)

    def among_all_layers(by_tick: Array) -> Array:
        local = lax.dynamic_slice_in_dim(by_tick, stage, microbatches).sum(0)
        return lax.collapse(jnp.zeros((stages, *local.shape), local.dtype).at[stage].set(local), 0, 2)

    _, (results, stats) = lax.scan(tick, jnp.zeros_like(inputs[0]), jnp.arange(microbatches + stages - 1))
    finished = jnp.where(stage == stages - 1, results[stages - 1 :], 0)
    x = lax.psum_scatter(finished.reshape(-1, *x.shape[1:]), axis, tiled=True)
    return x, jax.tree.map(among_all_layers, stats)
