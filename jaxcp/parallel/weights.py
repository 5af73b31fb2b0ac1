"""A device's shards of the weights: gathered for use, and their gradients sent back.

Each device differentiates its own share of the loss. So a gradient is whole once it is summed over all devices that
hold the same part of the weight.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jaxcp._arrays import Tree
from jaxcp.models.sharding import AXES, FROM_FEATURES, MESH_AXES, TENSOR, names_in

Splits = tuple[tuple[int, tuple[str, ...]], ...]  # dimensions, counted from the end, and the axes over each


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shard:
    """It stands in a model in place of the weight, and knows how to become that."""

    array: Any
    splits: Splits = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})  # in which it travels
    gradient_dtype: str = field(metadata={"static": True})
    share: float = field(metadata={"static": True})

    def whole(self) -> Array:
        x = _gather(self.array, self.splits, self.dtype, self.gradient_dtype) if self.splits else self.array
        return x if self.share == 1 else x * self.share


def as_shards(weights: Tree, specs: Tree, dtype: str, gradient_dtype: str) -> Tree:
    def shard(path: tuple[Any, ...], array: Array, spec: P) -> Shard:
        *_, module, name = names_in(path)
        stored = [tuple(axis for axis in _axes(entry) if axis in MESH_AXES["stored"]) for entry in spec]
        splits = tuple((dim - len(spec), axes) for dim, axes in enumerate(stored) if axes)
        # Every device adds such a bias to its part of a sum over features.
        share = 1 / lax.axis_size(TENSOR) if name == "bias" and module in FROM_FEATURES else 1
        # Embeddings and routers are used in float32, and must be the same whether they were split or not.
        is_narrowed = name == "kernel" and module != "gate"
        return Shard(array, splits, dtype if is_narrowed else "float32", gradient_dtype, share)

    return jax.tree.map_with_path(shard, weights, specs)


def whole(layer: Tree) -> Tree:
    """All of the layer that this device computes with: its own features, of its own stage."""
    return jax.tree.map(Shard.whole, layer, is_leaf=lambda x: isinstance(x, Shard))


def summed_over_copies(gradients: Tree, specs: Tree) -> Tree:
    def total(gradient: Array, spec: P) -> Array:
        split = {axis for entry in spec for axis in _axes(entry)}
        return lax.psum(gradient, tuple(axis for axis in AXES if axis not in split and lax.axis_size(axis) > 1))

    return jax.tree.map(total, gradients, specs)


def _axes(entry: Any) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gather(x: Array, splits: Splits, dtype: str, gradient_dtype: str) -> Array:
    """float32 again at the end, so that the gradients of several uses add up in it."""
    x = x.astype(dtype)
    for dim, axes in splits:
        x = lax.all_gather(x, axes, axis=x.ndim + dim, tiled=True)
    return x.astype(jnp.float32)


def _scatter(splits: Splits, dtype: str, gradient_dtype: str, _: None, gradient: Array) -> tuple[Array]:
    gradient = gradient.astype(gradient_dtype)
    for dim, axes in splits:
        gradient = lax.psum_scatter(gradient, axes, scatter_dimension=gradient.ndim + dim, tiled=True)
    return (gradient.astype(jnp.float32),)


_gather.defvjp(lambda x, *static: (_gather(x, *static), None), _scatter)
