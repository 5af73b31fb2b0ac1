"""One device's part of the cache. Everything here runs inside `shard_map`.

A prompt's keys are stored once for all of its samples, on the devices that computed them. Each sample has a second
cache for its answer, whose tokens go to the devices in turn, so that the parts grow evenly (Helix, arXiv 2507.07120).
In both, a device's keys are in the order of their positions, so a query sees a range of them.

A local layer keeps only the end of the prompt, and its answers' slots are a circular buffer.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxcp._arrays import pad_to_multiple
from jaxcp.generation.layout import GenerationLayout, Shape
from jaxcp.models.layers.stack import find_pattern
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.mixers.contract import MixerConfig, MixerState
from jaxcp.models.mixers.deltanet import DeltaNetConfig
from jaxcp.models.visibility import LayerKind, oldest_seen
from jaxcp.ops.decode.contract import CachedKeys
from jaxcp.ops.delta_rule.step import local_columns

_NOWHERE = 2**31 - 1  # the position of a slot that no token fills


class PromptCache(NamedTuple):
    """What prefill leaves, and decoding only reads."""

    # For each of `LayerStack.members`, with a first axis for its repeats. An attention layer has "k" and "v" as
    # `CachedKeys` takes them, and with MLA only "k".
    states: list[MixerState]
    positions: dict[LayerKind, Array]  # [rows, slots]: the position in the prompt of each slot's token
    lengths: Array  # [rows]


def as_keys(state: MixerState) -> MixerState:
    """Turns an attention layer's state into `[rows, kv_heads, tokens, dim]`. MLA's two parts become one key."""
    if "latent" in state:
        state = {"k": jnp.concatenate([state["latent"], state["k_rope"]], axis=-1)}
    return {name: x.swapaxes(1, 2) for name, x in state.items()}


def _in_row_major(state: MixerState) -> MixerState:
    """XLA may give the keys another order in memory inside the loop over the layers, and copy them all after it."""
    return {name: with_layout_constraint(x, Layout(tuple(range(x.ndim)))) for name, x in state.items()}


@dataclass(frozen=True)
class PromptWriter:
    """Turns the states of a prefill into the prompts' cache."""

    layout: GenerationLayout
    shape: Shape
    places: Array  # [tokens]: the positions of this device's tokens, which rise
    lengths: Array  # [rows]

    def positions(self, config: AttentionConfig) -> Array:
        slots = self.layout.prompt_slots(config, self.shape)
        if slots < len(self.places):
            first = lax.axis_index(self.layout.axes.sequence) * slots
            return lax.dynamic_slice_in_dim(self._last_positions(slots), first, slots, axis=1)
        padded = pad_to_multiple(self.places, slots, axis=0, value=_NOWHERE)
        return jnp.broadcast_to(padded, (len(self.lengths), slots))

    def keep_state(self, config: MixerConfig, state: MixerState) -> MixerState:
        if isinstance(config, DeltaNetConfig):
            return state | {"recurrent": local_columns(state["recurrent"], self.layout.value_axes(config))}
        assert isinstance(config, AttentionConfig)
        slots = self.layout.prompt_slots(config, self.shape)
        store = self._last_tokens if slots < len(self.places) else pad_to_multiple
        return _in_row_major(as_keys({name: store(x, slots) for name, x in state.items()}))

    def _last_positions(self, slots: int) -> Array:
        """Returns as many of each prompt's last positions as all devices have slots. Some may be negative."""
        return self.lengths[:, None] + jnp.arange(-slots * self.layout.devices, 0, dtype=jnp.int32)

    def _last_tokens(self, x: Array, slots: int) -> Array:
        """Shares out the end of each prompt. For each token, all devices but one add zeros."""
        wanted = self._last_positions(slots)
        found = jnp.minimum(jnp.searchsorted(self.places, wanted), len(self.places) - 1)
        is_local = self.places[found] == wanted
        local = jnp.where(is_local[..., None, None], jnp.take_along_axis(x, found[..., None, None], axis=1), 0)
        return lax.psum_scatter(local, self.layout.axes.sequence, scatter_dimension=1, tiled=True)


def empty_answers(layout: GenerationLayout, shape: Shape, prompts: PromptCache) -> list[MixerState]:
    """Returns each layer's cache for the samples. A recurrent layer's is a copy of its state after the prompt."""

    def empty(config: MixerConfig, x: Array, repeat: int) -> Array:
        if not isinstance(config, AttentionConfig):
            return jnp.repeat(x[repeat], shape.samples, axis=0)
        _, rows, heads, _, dim = x.shape
        return jnp.zeros((1, rows * shape.samples, heads, layout.answer_slots(config, shape), dim), x.dtype)

    return [
        {name: empty(layer.config, x, layer.repeat) for name, x in layer.prompt.items()}
        for layer in layer_caches(layout, prompts, [{}] * layout.architecture.num_hidden_layers)
    ]


@dataclass
class LayerCache:
    """One layer's view of the caches. A step replaces `answers` while it is traced."""

    config: MixerConfig
    prompt: MixerState  # of all repeats of the layer
    repeat: int
    answers: MixerState


def layer_caches(layout: GenerationLayout, prompts: PromptCache, answers: list[MixerState]) -> list[LayerCache]:
    architecture = layout.architecture
    pattern = find_pattern(architecture.layers)
    places = map(pattern.place, range(architecture.num_hidden_layers))
    return [
        LayerCache(architecture.mixer_of(spec), prompts.states[member], repeat, state)
        for spec, (member, repeat), state in zip(architecture.layers, places, answers, strict=True)
    ]


class Reach(NamedTuple):
    """Which of this device's keys the newest token of each sample sees, in one kind of layer."""

    prompt_start: Array  # [rows]
    prompt_stop: Array
    answer_start: Array  # [rows * samples]
    answer_stop: Array

    @classmethod
    def of(
        cls, layout: GenerationLayout, kind: LayerKind, prompts: PromptCache, index: Array, is_live: Array
    ) -> "Reach":
        """`index` is that of the token in its answer. `is_live` is `[rows, samples]`, and other samples see nothing."""
        lengths = prompts.lengths[:, None]
        oldest = oldest_seen(lengths + index, kind, layout.architecture.window(kind))
        positions = prompts.positions[kind]
        device = lax.axis_index(layout.axes.sequence)

        def local_before(token: Array) -> Array:
            """Counts this device's tokens of an answer before that one."""
            count = (token - device + layout.devices - 1) // layout.devices
            return jnp.where(is_live, count, 0).ravel()

        return cls(
            prompt_start=jnp.sum(positions < oldest, axis=1, dtype=jnp.int32),
            prompt_stop=jnp.sum(positions < lengths, axis=1, dtype=jnp.int32) * is_live.any(axis=1),
            answer_start=local_before(jnp.maximum(oldest - lengths, 0)),
            answer_stop=local_before(index + 1),
        )

    def prompt_keys(self, cache: LayerCache) -> CachedKeys:
        return CachedKeys(cache.prompt["k"], cache.prompt.get("v"), cache.repeat, self.prompt_start, self.prompt_stop)

    def answer_keys(self, cache: LayerCache) -> CachedKeys:
        return CachedKeys(cache.answers["k"], cache.answers.get("v"), 0, self.answer_start, self.answer_stop)


def appended(layout: GenerationLayout, answers: MixerState, state: MixerState, index: Array) -> MixerState:
    """Writes each sample's token with this index into the answers' cache, if it is this device's turn."""
    if "latent" in state and jax.__version_info__ < (0, 11):
        # On a GPU, JAX 0.10 would fuse the latent's norm with the rotation of `k_rope`, and fail to compile that.
        state = lax.optimization_barrier(state)
    turn, device = jnp.divmod(index, layout.devices)
    slots = answers["k"].shape[3]
    slot = jnp.where(device == lax.axis_index(layout.axes.sequence), turn % slots, slots)
    return {name: answers[name].at[0, :, :, slot].set(x[:, :, 0], mode="drop") for name, x in as_keys(state).items()}
