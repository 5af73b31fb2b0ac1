"""A stack of layers whose compile time does not grow with its depth."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxcp.models.remat import RunLayer


class Pattern(NamedTuple):
    """After `start` layers, `period` kinds come `repeats` times. The rest is the remainder."""

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    def depths(self, part: str, index: int) -> int | range:
        """Of the layer, or the stacked layers, at `index` in that part of a `LayerStack`."""
        if part == "pattern":
            return range(self.start + index, self.stop, self.period)
        return index if part == "prefix" else self.stop + index


def find_pattern(kinds: Sequence[Any]) -> Pattern:
    """The pattern that leaves the fewest layers to compile."""

    def longest(start: int, period: int) -> Pattern:
        stop = start + period
        while kinds[stop : stop + period] == kinds[start : start + period]:
            stop += period
        return Pattern(start, period, (stop - start) // period)

    depth = len(kinds)
    patterns = (longest(start, period) for start in range(depth) for period in range(1, depth - start + 1))
    return max(patterns, key=lambda pattern: pattern.period * (pattern.repeats - 1))


class LayerStack(nnx.Module):
    """`pattern[i]` holds the i-th layer of every repeat, with its weights stacked along a first axis."""

    def __init__(self, kinds: Sequence[Any], make_layer: Callable[[Any, Array], nnx.Module], key: Array) -> None:
        def make(kind: Any, depth: Any) -> nnx.Module:
            return make_layer(kind, jax.random.fold_in(key, depth))

        found = find_pattern(kinds)
        self.prefix = nnx.List(make(kinds[depth], depth) for depth in range(found.start))
        self.pattern = nnx.List(
            jax.vmap(partial(make, kinds[first]))(jnp.arange(first, found.stop, found.period))
            for first in range(found.start, found.start + found.period)
        )
        self.remainder = nnx.List(make(kinds[depth], depth) for depth in range(found.stop, len(kinds)))

    def __call__(self, run: RunLayer, x: Array) -> tuple[Array, list[Any]]:
        """Each of these methods also returns the tallies of its `members` that have one, stacked as they are."""
        tallies = []
        for part in (self.before, self.repeat, self.after):
            x, own = part(run, x)
            tallies += own
        return x, tallies

    @property
    def members(self) -> list[Any]:
        return [*self.prefix, *self.pattern, *self.remainder]

    def before(self, run: RunLayer, x: Array) -> tuple[Array, list[Any]]:
        return _in_turn(run, x, self.prefix)

    def repeat(self, run: RunLayer, x: Array) -> tuple[Array, list[Any]]:
        return lax.scan(partial(_in_turn, run), x, list(self.pattern))

    def after(self, run: RunLayer, x: Array) -> tuple[Array, list[Any]]:
        return _in_turn(run, x, self.remainder)


def _in_turn(run: RunLayer, x: Array, layers: Any) -> tuple[Array, list[Any]]:
    tallies = []
    for layer in layers:
        x, tally = run(layer, x)
        tallies += [] if tally is None else [tally]
    return x, tallies
