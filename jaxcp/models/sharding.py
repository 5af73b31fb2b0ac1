"""The one table from logical axes to mesh axes, and where activations and weights lie."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, NamedSharding, P
from jax.lax import with_sharding_constraint
from jax.sharding import AbstractMesh, Mesh

from jaxcp._arrays import Tree

MESH_AXES = {"batch": "data", "seq": "sequence", "matrix": "sequence"}
# Gathering a smaller matrix would cost more time than its memory is worth.
SMALLEST_SPLIT_MATRIX = 2**16


def spec(*logical_axes: str) -> P:
    """Axes that the mesh in context lacks are left whole."""
    present = jax.sharding.get_abstract_mesh().auto_axes
    return P(*(MESH_AXES[name] if MESH_AXES[name] in present else None for name in logical_axes))


def by_token(x: Array) -> Array:
    """Keeps a `[batch, seq, ...]` activation on the devices that own its tokens."""
    tokens = spec("batch", "seq")
    return with_sharding_constraint(x, tokens) if any(tokens) else x


def placed(shapes: Tree, mesh: Mesh) -> Tree:
    """Gives shardings to the shapes of weights, or of any tree that holds copies of theirs."""

    def place(path: tuple[Any, ...], x: Any) -> jax.ShapeDtypeStruct:
        is_matrix = getattr(path[-1], "key", None) in ("kernel", "embedding")
        sharding = NamedSharding(mesh, _matrix_spec(x.shape, mesh) if is_matrix else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, shapes)


def gathered(layer: Tree) -> Tree:
    """One layer with its matrices whole, for as long as it runs. Their gradients go back to the shards."""
    mesh = jax.sharding.get_abstract_mesh()

    def gather(x: Array) -> Array:
        split = _matrix_spec(x.shape, mesh)
        return with_sharding_constraint(with_sharding_constraint(x, split), P()) if any(split) else x

    return jax.tree.map(gather, layer) if any(spec("matrix")) else layer


def _matrix_spec(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> P:
    """Split by rows or else by columns, if the devices divide either. A first of three axes counts layers."""
    axis = MESH_AXES["matrix"]
    devices = mesh.shape.get(axis, 1)
    if devices > 1 and len(shape) > 1 and math.prod(shape[-2:]) >= SMALLEST_SPLIT_MATRIX:
        for dim in (len(shape) - 2, len(shape) - 1):
            if shape[dim] % devices == 0:
                return P(*[None] * dim, axis)
    return P()


def on_mesh(mesh: Mesh | None, function: Callable[..., Array], tokens: Any, *rest: Any) -> Array:
    """Calls `function` with all axes Auto. Along Explicit ones, its result is split as `tokens` is."""
    abstract = jax.sharding.get_abstract_mesh() if mesh is None else mesh.abstract_mesh
    if abstract.explicit_axes:
        like_tokens = NamedSharding(abstract, jax.typeof(tokens).sharding.spec)
        function = jax.sharding.auto_axes(function, axes=abstract.explicit_axes, out_sharding=like_tokens)
    with jax.sharding.use_abstract_mesh(abstract):
        return function(tokens, *rest)
