"""Runs a batch's prompts through the ordinary sharded forward pass, and keeps what later tokens need of them."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp.attn.masks import PADDING
from jaxcp.generation.cache import PromptCache, PromptWriter
from jaxcp.generation.layout import GenerationLayout, Shape
from jaxcp.models.decoder import Weights
from jaxcp.models.layers.stack import find_pattern
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.sharded_model import Frozen


def padded_batch(prompts: Sequence[np.ndarray], shape: Shape) -> Batch:
    """Gives each prompt a row, with padding after it."""
    tokens = np.zeros((shape.rows, shape.length), np.int32)
    segment_ids = np.full_like(tokens, PADDING)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt)] = prompt
        segment_ids[row, : len(prompt)] = 0
    positions = np.where(segment_ids < 0, 0, np.arange(shape.length, dtype=np.int32))
    return Batch(tokens, tokens, positions, segment_ids)


@partial(jax.jit, static_argnums=(0, 1))
def prefill(layout: GenerationLayout, shape: Shape, weights: Weights, batch: Batch) -> tuple[PromptCache, Array]:
    """Returns the prompts' cache, and the logits after each prompt's last token as `[rows, vocab]`."""
    sharded = layout.prefill_model(shape)
    architecture = layout.architecture
    sequence = layout.axes.sequence
    pattern = find_pattern(architecture.layers)

    def on_device(weights: Weights, batch: Batch, _: Frozen) -> tuple[PromptCache, Array]:
        places = batch.tokens.order.places[0]
        lengths = lax.psum(jnp.sum(batch.segment_ids.array >= 0, axis=1, dtype=jnp.int32), sequence)
        writer = PromptWriter(layout, shape, places, lengths)
        output = sharded.forward(layout.model, weights, batch, writer.keep_state)[0]
        states = [
            state if 0 <= member - pattern.start < pattern.period else jax.tree.map(lambda x: x[None], state)
            for member, state in enumerate(output.states)
        ]
        positions = {kind: writer.positions(architecture.attention_config(kind)) for kind in layout.calls}

        is_last = places == lengths[:, None] - 1
        local = output.hidden[0][jnp.arange(len(lengths)), is_last.argmax(axis=1)]
        last = lax.psum(jnp.where(is_last.any(axis=1, keepdims=True), local, 0), sequence)
        return PromptCache(states, positions, lengths), output.head.whole_logits(last)

    return sharded.on_each_device(on_device, (layout.local_spec, layout.row_spec), weights, batch, Frozen())
