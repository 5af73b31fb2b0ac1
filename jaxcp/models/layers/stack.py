"""Decoder layers, and a stack of them whose compile time does not grow with its depth.

A model's layers may differ, as when every sixth has full attention. The stack finds a pattern that repeats, stacks the
weights of the repeats, and scans over them. Checkpoints store the weights in that form, so `find_pattern` must keep
giving the answers that it gives now.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcp.models.context import Context, Hidden
from jaxcp.models.layers.basic import REPLICATED, Init, Mlp, Norm
from jaxcp.models.layers.moe import Moe, RouterStats
from jaxcp.models.mixers.contract import Mixer, MixerState


class Byproducts(NamedTuple):
    """What a layer returns beside its output."""

    state: MixerState
    router_stats: RouterStats | None


class LayerNorms(NamedTuple):
    """The names of a layer's norms, as in transformers. None stands where the layer has no norm."""

    before_mixer: str | None
    after_mixer: str | None
    before_mlp: str | None
    after_mlp: str | None


PRE_NORM = LayerNorms("input_layernorm", None, "post_attention_layernorm", None)
POST_NORM = LayerNorms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
SANDWICH_NORM = POST_NORM._replace(before_mixer="input_layernorm", before_mlp="pre_feedforward_layernorm")


class DecoderLayer(nnx.Module):
    """`x += norm(mixer(norm(x)))`, and then `x += norm(mlp(norm(x)))`, with those of the norms that it has."""

    def __init__(self, mixer: Mixer, mlp: Mlp | Moe, norms: LayerNorms, make_norm: Callable[[], Norm]) -> None:
        self.self_attn = mixer
        self.mlp = mlp
        self.norms = norms
        for name in filter(None, norms):
            setattr(self, name, make_norm())

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Byproducts]:
        x, state = self.add_mixer(x, context)
        if self.has_experts:  # they work in rounds of their own
            x, stats = self.add_mlp(x, context)
            return x, Byproducts(state, stats)
        x = context.stream_in_tiles(lambda x, context: self.add_mlp(x, context)[0], x)
        return x, Byproducts(state, None)

    def add_mixer(self, x: Hidden, context: Context) -> tuple[Hidden, MixerState]:
        out, state = self.self_attn(context.all_gather(self.normed(x, self.norms.before_mixer)), context)
        return x + self.normed(context.reduce_scatter(out), self.norms.after_mixer), state

    def add_mlp(self, x: Hidden, context: Context) -> tuple[Hidden, RouterStats | None]:
        out, stats = self.mlp(context.all_gather(self.normed(x, self.norms.before_mlp)), context)
        return x + self.normed(context.reduce_scatter(out), self.norms.after_mlp), stats

    def normed(self, x: Hidden, norm_name: str | None) -> Hidden:
        return getattr(self, norm_name)(x) if norm_name else x

    @property
    def has_experts(self) -> bool:
        return isinstance(self.mlp, Moe)


class MtpModule(nnx.Module):
    """One module of multi-token prediction (MTP), as in DeepSeek-V3 (arXiv 2412.19437).

    At position t, module k joins the embedding of token t + k with the hidden state of module k - 1, or of the model
    itself for k = 1. It runs one more layer, and the model's head then predicts token t + k + 1 from the result.
    """

    def __init__(self, init: Init, width: int, layer: DecoderLayer, make_norm: Callable[[], Norm]) -> None:
        self.enorm, self.hnorm, self.norm = make_norm(), make_norm(), make_norm()
        self.eh_proj = init.linear(REPLICATED, 2 * width, width)
        self.layer = layer

    def __call__(self, inputs: tuple[Hidden, Hidden], context: Context) -> tuple[Hidden, Byproducts]:
        embedded, hidden = inputs
        joined = jnp.concatenate([self.enorm(embedded), self.hnorm(hidden)], -1)
        x, byproducts = self.layer(self.eh_proj(joined), context)
        return self.norm(x), byproducts


class Pattern(NamedTuple):
    """After a prefix of `start` layers, a run of `period` layers comes `repeats` times. The rest is the remainder."""

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    def depths(self, part: str, index: int) -> int | range:
        """The depth of the layer at `index` in that part of a `LayerStack`, or the depths of those stacked there."""
        if part == "pattern":
            return range(self.start + index, self.stop, self.period)
        return index if part == "prefix" else self.stop + index

    def place(self, depth: int) -> tuple[int, int]:
        """Returns the index in `LayerStack.members` of the layer at this depth, and the number of its repeat."""
        if depth < self.start:
            return depth, 0
        if depth >= self.stop:
            return self.start + self.period + depth - self.stop, 0
        repeat, index = divmod(depth - self.start, self.period)
        return self.start + index, repeat


def find_pattern(kinds: Sequence[Any]) -> Pattern:
    """Finds the pattern that leaves the fewest layers to compile."""

    def longest(start: int, period: int) -> Pattern:
        stop = start + period
        while kinds[stop : stop + period] == kinds[start : start + period]:
            stop += period
        return Pattern(start, period, (stop - start) // period)

    depth = len(kinds)
    patterns = (longest(start, period) for start in range(depth) for period in range(1, depth - start + 1))
    return max(patterns, key=lambda pattern: pattern.period * (pattern.repeats - 1))


class LayerStack(nnx.Module):
    """`pattern[i]` holds the i-th layer of every repeat, with their weights stacked along a first axis."""

    def __init__(self, kinds: Sequence[Any], make_layer: Callable[[Any, Array], DecoderLayer], key: Array) -> None:
        def make(kind: Any, depth: int | Array) -> DecoderLayer:
            return make_layer(kind, jax.random.fold_in(key, depth))

        found = find_pattern(kinds)
        self.prefix = nnx.List(make(kinds[depth], depth) for depth in range(found.start))
        self.pattern = nnx.List(
            jax.vmap(partial(make, kinds[first]))(jnp.arange(first, found.stop, found.period))
            for first in range(found.start, found.start + found.period)
        )
        self.remainder = nnx.List(make(kinds[depth], depth) for depth in range(found.stop, len(kinds)))

    def __call__(self, x: Array, context: Context) -> tuple[Array, list[Byproducts]]:
        """It also returns the byproducts of each of the `members`, stacked as their weights are."""
        x, first = context.run_layers(x, list(self.prefix))
        x, repeated = context.scan_layers(x, list(self.pattern))
        x, last = context.run_layers(x, list(self.remainder))
        return x, first + repeated + last

    def unroll(self) -> None:
        """Takes the repeats apart, and leaves every layer in `prefix` with weights of its own."""
        repeats = len(jax.tree.leaves(self.pattern)[0])
        repeated = [jax.tree.map(itemgetter(repeat), layer) for repeat in range(repeats) for layer in self.pattern]
        self.prefix = nnx.List([*self.prefix, *repeated, *self.remainder])
        self.pattern = nnx.List()
        self.remainder = nnx.List()

    @property
    def members(self) -> list[DecoderLayer]:
        return [*self.prefix, *self.pattern, *self.remainder]
