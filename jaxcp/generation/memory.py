"""Counts what generation holds on one device, beside the model's own weights."""

import math
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcp.generation.layout import PREFILL_MLP_TILE, GenerationLayout, Shape
from jaxcp.generation.weights import decoding_model
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.mixers.contract import MixerConfig
from jaxcp.models.mixers.deltanet import DeltaNetConfig
from jaxcp.parallel.sharding import size_of


class GenerationMemory(NamedTuple):
    """Bytes on one device. The first three are exact, and the last is an estimate."""

    weights: int  # the copy that decoding reads
    prompts: int  # their cache
    answers: int
    working: int  # the temporary arrays of prefill or of sampling, whichever are larger

    @property
    def least(self) -> int:
        return self.weights + self.prompts + self.answers

    @classmethod
    def of(cls, layout: GenerationLayout, shape: Shape) -> "GenerationMemory":
        rows = shape.rows // layout.row_devices
        prompt = answer = 0
        for config, layers in layout.architecture.mixers.items():
            size = layers * _state_bytes(layout, config)
            is_attention = isinstance(config, AttentionConfig)
            prompt += size * (layout.prompt_slots(config, shape) if is_attention else 1)
            answer += size * (layout.answer_slots(config, shape) if is_attention else 1)
        logits = 4 * rows * shape.samples * layout.architecture.vocab_size
        working = max(_prefill_bytes(layout, shape), 4 * logits)
        return cls(_weight_bytes(layout), rows * prompt, rows * shape.samples * answer, working)


@lru_cache(maxsize=16)
def _weight_bytes(layout: GenerationLayout) -> int:
    shapes = jax.tree.leaves(decoding_model(layout).weights())
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in shapes)


def _state_bytes(layout: GenerationLayout, config: MixerConfig) -> int:
    """Returns a device's bytes for one slot, or for one recurrent state. All heads share MLA's latent."""
    tensor = 1 if isinstance(config, AttentionConfig) and config.latent_width else layout.tensor
    columns = size_of(layout.mesh, layout.value_axes(config)) if isinstance(config, DeltaNetConfig) else 1
    itemsize = jnp.dtype(layout.dtype).itemsize
    return (
        sum(
            math.prod(state.shape) * (4 if state.is_float32 else itemsize) // (columns if name == "recurrent" else 1)
            for name, state in config.state_shapes.items()
        )
        // tensor
    )


def _prefill_bytes(layout: GenerationLayout, shape: Shape) -> int:
    architecture = layout.architecture
    itemsize = jnp.dtype(layout.dtype).itemsize
    tokens = layout.local_tokens(shape)
    heads = max(architecture.hidden_size, architecture.num_attention_heads * architecture.dim) // layout.tensor
    mlp = min(tokens, PREFILL_MLP_TILE) * 3 * architecture.intermediate_size // layout.tensor
    return itemsize * (tokens * (3 * architecture.hidden_size + 6 * heads) + mlp)
