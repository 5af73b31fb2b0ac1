"""A model's forward pass on one device of the mesh, from its shards of the weights to the head."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcp.data.rows import Batch
from jaxcp.models.context import Context
from jaxcp.models.decoder import Decoder
from jaxcp.models.loss import Head
from jaxcp.models.remat import Remat, RunLayer, in_tiles, rematerialised
from jaxcp.models.routers import Tally
from jaxcp.models.sharding import PIPELINE, TENSOR
from jaxcp.parallel import tensor
from jaxcp.parallel.dynamic import DynamicLayout
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.pipeline import stages_share, through_stages
from jaxcp.parallel.sequence import in_sequence
from jaxcp.parallel.weights import whole


class Prediction(NamedTuple):
    """Of this stage's share of the rows."""

    hidden: Array
    head: Head  # this device's part
    targets: Array


@dataclass(frozen=True)
class Forward:
    model: Decoder  # of `Shard`s
    layout: Layout | DynamicLayout
    microbatches: int
    remat: Remat
    mlp_tile: int | None

    def __call__(self, batch: Batch) -> tuple[list[Prediction], list[Tally]]:
        """The next token's prediction, and then one for each depth that the batch looks ahead."""
        model, own, architecture = self.model, stages_share(batch), self.model.architecture
        table, context = whole(model.embed_tokens).embedding[...], self._context(own)

        def embedded(tokens: Array) -> Array:
            rows = tensor.own_rows(table, architecture.vocab_size, tokens)
            return tensor.own_tokens_of_sum(model.as_input(rows, tokens))

        x = embedded(own.tokens.array)
        if model.embed_positions:
            x += whole(model.embed_positions)(tensor.own_tokens(own.positions.array)).astype(x.dtype)
        x, tallies = self._through_layers(x, batch, self._runner(context))

        matrix = table if model.lm_head is None else whole(model.lm_head).embedding[...]
        head = Head(matrix, architecture.traits.logit_cap, TENSOR if len(matrix) < architecture.vocab_size else None)
        x = whole(model.norm)(x)
        predictions = [Prediction(context.enter(x), head, own.targets.array)]
        for predictor, (tokens, targets) in zip(model.mtp, own.ahead, strict=False):
            run = self._runner(context._replace(is_token=tokens.array >= 0))
            x, tally = run(predictor, (embedded(jnp.maximum(tokens.array, 0)), x))
            predictions.append(Prediction(context.enter(x), head, targets.array))
            tallies += [] if tally is None else [tally]
        return predictions, tallies

    def _through_layers(self, x: Array, batch: Batch, run: RunLayer) -> tuple[Array, list[Tally]]:
        def run_stage(x: Array, part: Batch) -> tuple[Array, Any]:
            return stack.repeat(self._runner(self._context(part)), x)

        stack = self.model.layers
        if lax.axis_size(PIPELINE) == 1:
            return stack(run, x)
        x, first = stack.before(run, x)
        x, repeated = through_stages(run_stage, x, batch, self.microbatches)
        x, last = stack.after(run, x)
        return x, first + repeated + last

    def _context(self, batch: Batch) -> Context:
        ids, has_recurrence = batch.segment_ids, self.model.architecture.recurrent_layers > 0
        context = Context(
            turns=self.model.turns(batch.positions.array),
            attend=partial(self.layout.attend, ids),
            in_sequence=in_sequence(self.layout.axis, ids) if has_recurrence else None,
            is_token=ids.array >= 0,
            enter=partial(tensor.all_tokens, ids.array.shape[1]),
            leave=tensor.own_tokens_of_sum,
        )
        return context._replace(in_tiles=partial(in_tiles, self.mlp_tile)) if self.mlp_tile else context

    def _runner(self, context: Context) -> RunLayer:
        return rematerialised(lambda layer, x: whole(layer)(x, context), self.remat)
