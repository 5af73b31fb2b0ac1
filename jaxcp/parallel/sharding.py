"""What each axis of a mesh is for, and the one table that maps the weights' logical axes to them.

`models.layers.basic` says what the logical axes mean.
"""

import math
from typing import NamedTuple

import jax
from jax import NamedSharding, P
from jax.sharding import AbstractMesh, Mesh

from jaxcp.attn.placement import Names
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.layers.basic import ParamSpec

# The axes of the trainer's mesh, in order from the slowest links to the fastest.
AXES = DATA, PIPELINE, FSDP, TENSOR, SEQUENCE = "data", "pipeline", "fsdp", "tensor", "sequence"
POOL = DATA, FSDP, SEQUENCE
# Unless parallel.fsdp asks for it, a smaller matrix stays whole: its gather would cost more than its memory is worth.
SMALLEST_SPLIT_MATRIX = 2**16


class MeshAxes(NamedTuple):
    """The mesh axes that serve each kind of parallelism. A user's mesh may have any number for each, or none."""

    data: Names = (DATA,)
    pipeline: Names = (PIPELINE,)
    fsdp: Names = (FSDP,)
    tensor: Names = (TENSOR,)
    sequence: Names = (SEQUENCE,)

    @property
    def batch(self) -> Names:
        return self.data + self.fsdp

    @property
    def pool(self) -> Names:
        """The axes along which devices are given different tokens."""
        return self.batch + self.sequence

    @property
    def storage(self) -> Names:
        """FSDP stores each matrix split over these axes, and gathers it for each use."""
        return self.fsdp + self.sequence

    def splitting(self, logical_axis: str | None) -> Names:
        """Returns the axes that split a weight's logical axis even while it is in use."""
        return {"layers": self.pipeline, "features": self.tensor, "vocab": self.tensor}.get(logical_axis or "", ())


TRAINER_AXES = MeshAxes()


def size_of(mesh: Mesh | AbstractMesh, names: Names) -> int:
    return math.prod(mesh.shape.get(name, 1) for name in names)


def weight_spec(
    spec: ParamSpec,
    shape: tuple[int, ...],
    mesh: Mesh | AbstractMesh,
    split_all: bool = False,
    axes: MeshAxes = TRAINER_AXES,
    expert: int = 1,
) -> P:
    """Says how one weight is stored.

    If a mesh axis divides none of the dimensions that it may split, the weight is replicated over it. With
    `split_all`, even the smallest matrices are split, which lets `jaxcp verify` test FSDP on a shrunken model.

    Under expert parallelism each device stores whole experts. If they cannot be shared out evenly, it stores a slice of
    each, and `fsdp` exchanges the slices.
    """
    splits: list[list[str]] = [[] for _ in shape]

    def split(mesh_axes: Names, *dims: int) -> None:
        for axis in (axis for axis in mesh_axes if mesh.shape.get(axis, 1) > 1):
            for dim in dims:
                if shape[dim] % size_of(mesh, (*splits[dim], axis)) == 0:
                    splits[dim].append(axis)
                    break

    for dim, name in enumerate(spec.axes):
        split(axes.splitting(name), dim)
    size_per_layer = math.prod(size for size, name in zip(shape, spec.axes, strict=True) if name != "layers")
    if expert > 1 and "experts" in spec.axes:
        dims = (spec.axes.index(name) for name in ("experts", "embed") if name in spec.axes)
        split(axes.storage, *[dim for dim in dims if shape[dim] % size_of(mesh, axes.storage) == 0][:1])
    elif spec.is_matrix and (split_all or size_of(mesh, axes.fsdp) > 1 or size_per_layer >= SMALLEST_SPLIT_MATRIX):
        split(axes.storage, *((-1, -2) if spec.axes[-1] == "embed" else (-2, -1)))
    return P(*(tuple(names) or None for names in splits))


def placed(
    model: Decoder, mesh: Mesh | AbstractMesh, split_all: bool = False, axes: MeshAxes = TRAINER_AXES, expert: int = 1
) -> Weights:
    """Returns the shapes of the model's weights, each with its sharding on the mesh."""

    def place(x: jax.ShapeDtypeStruct, spec: ParamSpec) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, weight_spec(spec, x.shape, mesh, split_all, axes, expert))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(place, model.weights(), model.param_specs())
