"""The one table from logical axes to mesh axes, and where activations and weights lie."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, NamedSharding, P
from jax.lax import with_sharding_constraint
from jax.sharding import AbstractMesh, Mesh

from jaxcp._arrays import Tree

# From the slowest links to the fastest.
AXES = DATA, PIPELINE, FSDP, TENSOR, SEQUENCE = "data", "pipeline", "fsdp", "tensor", "sequence"
POOL = DATA, FSDP, SEQUENCE  # the devices that hold different tokens
MESH_AXES = {
    "batch": (DATA, FSDP),
    "seq": (SEQUENCE,),
    "layers": (PIPELINE,),
    "features": (TENSOR,),  # heads, the MLP's units and the vocabulary
    "stored": (FSDP, SEQUENCE),  # a matrix rests split over these, and is gathered for each use
}
# These take features in, and these have none. The other projections give them out.
FROM_FEATURES = ("o_proj", "out_proj", "down_proj")
_WITHOUT_FEATURES = ("q_a_proj", "kv_a_proj_with_mqa", "gate", "shared_expert_gate", "eh_proj", "embed_positions")
# The dimension that holds the features, in weights that are no matrices.
_FEATURES_OF = {"bias": -1, "A_log": -1, "dt_bias": -1, "taps": -3}
MATRICES = ("kernel", "embedding")
# Without fsdp, gathering a smaller matrix would cost more time than its memory is worth.
SMALLEST_SPLIT_MATRIX = 2**16


def spec(*logical_axes: str) -> P:
    """Axes that the mesh in context lacks are left whole."""
    present = jax.sharding.get_abstract_mesh().auto_axes
    return P(*(tuple(axis for axis in MESH_AXES[name] if axis in present) or None for name in logical_axes))


def by_token(x: Array) -> Array:
    """Keeps a `[batch, seq, ...]` activation on the devices that own its tokens."""
    tokens = spec("batch", "seq")
    return with_sharding_constraint(x, tokens) if any(tokens) else x


def names_in(path: tuple[Any, ...]) -> list[Any]:
    """Of a leaf of a module, of its weights, or of a tree that holds copies of those."""
    return [name for step in path if (name := getattr(step, "key", getattr(step, "name", None))) != "value"]


def weight_spec(names: list[Any], shape: tuple[int, ...], mesh: Mesh | AbstractMesh, split_all: bool = False) -> P:
    """An axis of the mesh that divides no dimension open to it is left out."""
    splits: list[list[str]] = [[] for _ in shape]

    def split(logical_axis: str, *dims: int) -> None:
        for axis in (axis for axis in MESH_AXES[logical_axis] if mesh.shape.get(axis, 1) > 1):
            for dim in dims:
                if shape[dim] % math.prod(mesh.shape[other] for other in (*splits[dim], axis)) == 0:
                    splits[dim].append(axis)
                    break

    if "pattern" in names:
        split("layers", 0)
    *_, module, name = None, *names
    has_features = module not in _WITHOUT_FEATURES
    if name in _FEATURES_OF and has_features and module not in FROM_FEATURES:
        split("features", _FEATURES_OF[name])
    if name in MATRICES:
        features, width = (-2, -1) if name == "embedding" or module in FROM_FEATURES else (-1, -2)
        split("features", *[features] * has_features)
        if split_all or mesh.shape.get(FSDP, 1) > 1 or math.prod(shape["pattern" in names :]) >= SMALLEST_SPLIT_MATRIX:
            split("stored", width, features)
    return P(*(tuple(axes) or None for axes in splits))


def placed(shapes: Tree, mesh: Mesh, split_all: bool = False) -> Tree:
    """Gives shardings to the shapes of weights, or of any tree that holds copies of theirs."""

    def place(path: tuple[Any, ...], x: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, weight_spec(names_in(path), x.shape, mesh, split_all))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, shapes)


def gathered(layer: Tree) -> Tree:
    """One layer with its weights whole, for as long as it runs. Their gradients go back to the shards."""
    mesh = jax.sharding.get_abstract_mesh()

    def gather(path: tuple[Any, ...], x: Array) -> Array:
        split = weight_spec(names_in(path), x.shape, mesh)
        return with_sharding_constraint(with_sharding_constraint(x, split), P()) if any(split) else x

    return jax.tree.map_with_path(gather, layer) if mesh.auto_axes and not mesh.manual_axes else layer


def on_mesh(mesh: Mesh | None, function: Callable[..., Array], tokens: Any, *rest: Any) -> Array:
    """Calls `function` with all axes Auto. Along Explicit ones, its result is split as `tokens` is."""
    abstract = jax.sharding.get_abstract_mesh() if mesh is None else mesh.abstract_mesh
    if abstract.explicit_axes:
        like_tokens = NamedSharding(abstract, jax.typeof(tokens).sharding.spec)
        function = jax.sharding.auto_axes(function, axes=abstract.explicit_axes, out_sharding=like_tokens)
    with jax.sharding.use_abstract_mesh(abstract):
        return function(tokens, *rest)
