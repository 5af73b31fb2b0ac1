"""Counts what generation holds on one device, beside the model's own weights."""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jaxcp.generation.layout import PREFILL_MLP_TILE, GenerationLayout, Shape
from jaxcp.generation.weights import placed_for_decoding
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.mixers.contract import Load, MixerConfig
from jaxcp.models.mixers.deltanet import DeltaNetConfig
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.sharding import DATA, PIPELINE, size_of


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
        prompt = answer = recurrent = 0
        for config, layers in layout.architecture.mixers.items():
            size = layers * _state_bytes(layout, config)
            if isinstance(config, AttentionConfig):
                prompt += size * layout.prompt_slots(config, shape)
                answer += size * layout.answer_slots(config, shape)
            else:
                recurrent += size
        samples = rows * shape.samples
        logits = 4 * samples * layout.architecture.vocab_size
        # XLA may transpose the recurrent states for the loop, and then holds them twice.
        working = max(_prefill_bytes(layout, shape), 4 * logits + samples * recurrent)
        return cls(_weight_bytes(layout).whole, rows * (prompt + recurrent), samples * (answer + recurrent), working)


def weights_read(layout: GenerationLayout, tokens: int) -> float:
    """Returns the bytes of weights that a device reads in a step of decoding with so many tokens."""
    weights = _weight_bytes(layout)
    moe = layout.architecture.moe
    unchosen = weights.experts * (1 - moe.share_chosen(tokens)) if moe else 0
    return weights.whole - weights.tables - unchosen


class _WeightBytes(NamedTuple):
    whole: int
    experts: int
    tables: int  # those that are only looked up
    gathered_layer: int  # the largest that prefill computes with


@lru_cache(maxsize=1024)
def _weight_bytes(layout: GenerationLayout) -> _WeightBytes:
    model = placed_for_decoding(layout, layout.model)
    specs = flatten_dict(model.param_specs())
    shapes = flatten_dict(model.weights())
    sizes = {path: math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for path, x in shapes.items()}
    layers: Counter[tuple[str, ...]] = Counter()
    for path, x in shapes.items():
        axes = specs[path].axes
        holders = layout.tensor * (layout.parallelism.execution.expert if "experts" in axes else 1)
        if path[0] == "layers":
            layers[path[:3]] += math.prod(x.shape[axes.count("layers") :]) * x.dtype.itemsize // holders
    head = "embed_tokens" if layout.architecture.tie_word_embeddings else "lm_head"
    return _WeightBytes(
        whole=sum(sizes.values()),
        experts=sum(size for path, size in sizes.items() if "experts" in specs[path].axes),
        tables=sum(size for path, size in sizes.items() if path[-1] == "embedding" and path[0] != head),
        gathered_layer=max(layers.values()),
    )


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
    """The factors are how many copies are alive. They are fitted to the compiler's counts for H100s."""
    architecture = layout.architecture
    counts = _counts(layout)
    weights = _weight_bytes(layout)
    tokens = layout.local_tokens(shape)
    copies = 2 if size_of(layout.mesh, layout.axes.storage) > 1 else 1  # the next weights are gathered meanwhile
    table = counts.itemsize * architecture.vocab_size * architecture.hidden_size / layout.tensor
    stream = 1.3 * counts.period * tokens * architecture.hidden_size * counts.itemsize
    in_mixer = max(_mixer_bytes(layout, config, tokens) for config in counts.mixers)
    in_layers = stream + max(in_mixer, _mlp_bytes(layout, tokens)) + table * architecture.tie_word_embeddings
    # A run's stored weights are copied if an axis that did not split them in this way now does.
    is_moved = size_of(layout.mesh, tuple({DATA, PIPELINE} & {*layout.axes.storage})) > 1
    moved = is_moved * weights.whole * 4 / counts.itemsize / size_of(layout.mesh, layout.axes.fsdp)
    return round(moved + copies * weights.gathered_layer + max(in_layers, copies * table))


def _mixer_bytes(layout: GenerationLayout, config: MixerConfig, tokens: int) -> float:
    itemsize = _counts(layout).itemsize
    is_split = layout.devices > 1
    if not isinstance(config, AttentionConfig):
        unread = dict.fromkeys(["has_ring", "has_fused_kernel", "has_adapters"], False)
        load = Load(tokens, itemsize, layout.parallelism.execution, layout.tensor, is_split, **unread)
        return 0.62 * config.working_bytes(load)  # which is that of the backward pass
    output = config.heads * config.value_dim
    per_token = itemsize * (config.projected_width + output) + (4 * output if is_split else 0)  # a ring sums in float32
    return 1.2 * tokens * per_token / layout.tensor


def _mlp_bytes(layout: GenerationLayout, tokens: int) -> float:
    counts = _counts(layout)
    execution = layout.parallelism.execution
    values = 3 * min(tokens, execution.mlp_tile or PREFILL_MLP_TILE) * counts.mlp_size / layout.tensor
    if counts.moe:
        row = layout.architecture.hidden_size + 2 * counts.moe.intermediate_size / layout.tensor
        values += row * counts.expert_rounds(execution, layout.tensor, tokens).rows
    return values * counts.itemsize


@lru_cache(maxsize=1024)
def _counts(layout: GenerationLayout) -> ModelCounts:
    return ModelCounts(layout.model)
