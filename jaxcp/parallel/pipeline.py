"""Pipeline parallelism: each stage holds some of the layers, and microbatches flow through them in turn.

What lies before and after those layers, such as the embedding and the loss, each stage does for its share of the rows.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import Tree
from jaxcp.models.sharding import PIPELINE


def in_parts(rows: Tree, count: int) -> Tree:
    return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), rows)


def stages_share(rows: Tree) -> Tree:
    return jax.tree.map(lambda x: x[lax.axis_index(PIPELINE)], in_parts(rows, lax.axis_size(PIPELINE)))


def through_stages(run_stage: Callable[[Array, Tree], Array], x: Array, labels: Tree, microbatches: int) -> Array:
    """`x` and the result are this stage's share of the rows, and `labels` are of all. The backward pass is the same
    schedule reversed, so a stage idles for `stages - 1` ticks in each."""
    stage, stages = lax.axis_index(PIPELINE), lax.axis_size(PIPELINE)
    inputs, labels = in_parts((lax.all_gather(x, PIPELINE, tiled=True), labels), microbatches)

    def tick(arrived: Array, time: Array) -> tuple[Array, Array]:
        # An idle stage works on a microbatch that nothing reads.
        fresh, own_labels = jax.tree.map(lambda x: x[jnp.clip(time - stage, 0, microbatches - 1)], (inputs, labels))
        y = run_stage(jnp.where(stage == 0, fresh, arrived), own_labels)
        return lax.ppermute(y, PIPELINE, [(each, each + 1) for each in range(stages - 1)]), y

    _, results = lax.scan(tick, jnp.zeros_like(inputs[0]), jnp.arange(microbatches + stages - 1))
    finished = jnp.where(stage == stages - 1, results[stages - 1 :], 0)
    return lax.psum_scatter(finished.reshape(-1, *x.shape[1:]), PIPELINE, tiled=True)
