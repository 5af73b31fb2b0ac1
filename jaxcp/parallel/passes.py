"""The forward and backward passes over a whole mesh, as each device sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jaxcp.data.rows import Batch
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.layers import Context
from jaxcp.models.loss import Head, Scores, token_scores, total_loss
from jaxcp.models.remat import Remat, RunLayer, in_tiles, rematerialised
from jaxcp.models.sharding import AXES, PIPELINE, POOL, TENSOR, placed
from jaxcp.parallel import tensor
from jaxcp.parallel.dynamic import DynamicLayout
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.pipeline import in_parts, stages_share, through_stages
from jaxcp.parallel.weights import as_shards, summed_over_copies, whole


@dataclass(frozen=True)
class Passes:
    """Its methods take weights placed as `shapes` are, and a batch that `layout` distributed."""

    model: Decoder  # blank
    layout: Layout | DynamicLayout
    microbatches: int = 1
    remat: Remat = "none"
    mlp_tile: int | None = None
    gradient_dtype: str = "float32"
    split_all: bool = False

    @cached_property
    def shapes(self) -> Weights:
        return placed(self.model.weights(), self.layout.mesh, self.split_all)

    @cached_property
    def _specs(self) -> Weights:
        return jax.tree.map(lambda x: x.sharding.spec, self.shapes)

    def scores(self, weights: Weights, batch: Batch) -> Scores:
        """Of each token, in the batch's order."""

        def own_scores(weights: Weights, batch: Batch) -> Scores:
            def score(part: Batch) -> Scores:
                return token_scores(*self._to_head(weights, part))

            scores = _stacked(score, *self._in_turn(batch))
            return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), scores)

        return self._on_each_device(own_scores, self.layout.token_spec)(weights, batch)

    def loss_and_gradients(self, weights: Weights, batch: Batch) -> tuple[Array, Weights]:
        def own_part(weights: Weights, batch: Batch) -> tuple[Array, Weights]:
            # One sum over one count: a mean of the devices' or the microbatches' means would depend on the layout.
            # The devices of a tensor group hold the same tokens, so each takes a share of their loss.
            count = jnp.maximum(lax.psum(jnp.sum(batch.targets.array >= 0), POOL), 1)
            scale = 1 / count / lax.axis_size(TENSOR)

            def of_part(part: Batch) -> tuple[Array, Weights]:
                loss, gradients = jax.value_and_grad(lambda w: scale * total_loss(*self._to_head(w, part)))(weights)
                return loss, jax.tree.map(lambda x: x.astype(self.gradient_dtype), gradients)

            loss, gradients = _sum_over(of_part, *self._in_turn(batch))
            gradients = summed_over_copies(gradients, self._specs)
            return lax.psum(loss, AXES), jax.tree.map(lambda x: x.astype(jnp.float32), gradients)

        return self._on_each_device(own_part, (P(), self._specs))(weights, batch)

    def _on_each_device(self, function: Callable[[Weights, Batch], Any], out_specs: Any) -> Callable[..., Any]:
        # Unchecked, JAX sums no gradient by itself, so that can wait until the last microbatch is done.
        in_specs = self._specs, self.layout.batch_sharding.spec
        return jax.shard_map(function, mesh=self.layout.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _in_turn(self, batch: Batch) -> tuple[Batch, Any]:
        """The parts, and how many of them hold tokens. A pipeline takes all microbatches at once."""
        if isinstance(self.layout, DynamicLayout):
            return in_parts(batch, len(batch.tokens.array)), self.layout.microbatches_in(batch)
        count = 1 if lax.axis_size(PIPELINE) > 1 else self.microbatches
        return in_parts(batch, count), count

    def _to_head(self, weights: Weights, batch: Batch) -> tuple[Array, Head, Array]:
        """The last hidden state of this stage's share of the rows, this device's part of the head, and the targets."""
        model = self.model.with_weights(as_shards(weights, self._specs, self.model.dtype.name, self.gradient_dtype))
        own, stack = stages_share(batch), model.layers
        tokens, run = own.tokens.array, self._layer_runner(own)

        table = whole(model.embed_tokens).embedding[...]
        x = tensor.own_tokens_of_sum(model.as_input(tensor.own_rows(table, tokens), tokens))
        x = stack.before(run, x)
        if lax.axis_size(PIPELINE) > 1:
            x = through_stages(lambda x, part: stack.repeat(self._layer_runner(part), x), x, batch, self.microbatches)
        else:
            x = stack.repeat(run, x)
        x = tensor.all_tokens(whole(model.norm)(stack.after(run, x)), tokens.shape[1])

        matrix = table if model.lm_head is None else whole(model.lm_head).embedding[...]
        head = Head(matrix, model.architecture.traits.logit_cap, TENSOR if lax.axis_size(TENSOR) > 1 else None)
        return x, head, own.targets.array

    def _layer_runner(self, batch: Batch) -> RunLayer:
        around = partial(tensor.around_block, batch.tokens.array.shape[1])

        def around_mlp(mlp: Callable[[Array], Array], x: Array) -> Array:
            return around(partial(in_tiles, mlp, self.mlp_tile) if self.mlp_tile else mlp, x)

        attend = partial(self.layout.attend, batch.segment_ids)
        context = Context(self.model.turns(batch.positions.array), attend, around, around_mlp)
        return rematerialised(lambda layer, x: whole(layer)(x, context), self.remat)


def _sum_over(function: Callable[[Batch], Any], parts: Batch, count: Any) -> Any:
    if len(parts.tokens.array) == 1:
        return function(_part(parts, 0))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, _part(parts, 0)))
    return lax.fori_loop(0, count, lambda i, total: jax.tree.map(jnp.add, total, function(_part(parts, i))), zeros)


def _stacked(function: Callable[[Batch], Any], parts: Batch, count: Any) -> Any:
    """Zeros from `count` on."""

    def add(index: Array, stack: Any) -> Any:
        return jax.tree.map(lambda x, part: x.at[index].set(part), stack, function(_part(parts, index)))

    shapes = jax.eval_shape(function, _part(parts, 0))
    return lax.fori_loop(
        0, count, add, jax.tree.map(lambda x: jnp.zeros((len(parts.tokens.array), *x.shape), x.dtype), shapes)
    )


def _part(parts: Batch, index: Any) -> Batch:
    return jax.tree.map(lambda x: x[index], parts)
