"""Finds the mesh, and how batch, sequence and heads lie on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, NamedSharding, P
from jax.sharding import AbstractMesh, Mesh

Names = tuple[str, ...]

_USUAL_HEAD_AXES = ("tensor", "model", "heads", "tp")


@dataclass(frozen=True)
class Placement:
    """The mesh axes under each axis of a `[batch, seq, heads, ...]` array."""

    mesh: Mesh | AbstractMesh | None = None  # None: no axis is left to map over
    axis: Names = ()  # the devices that share a sequence
    batch: Names = ()
    seq: Names = ()  # `axis`, or nothing inside the caller's own `shard_map`, where shards are local already
    heads: Names = ()

    def size(self, names: Names) -> int:
        return math.prod(self.mesh.shape[name] for name in names) if self.mesh else 1

    def spec(self, x: Array) -> P:
        return P(*(names or None for names in (self.batch, self.seq, self.heads)[: x.ndim]))

    def map(self, function: Callable[..., Any], *arguments: Any, check_vma: bool) -> Any:
        """Runs `function` on each device's shards. Every result has a batch, a sequence and a head axis."""
        if self.mesh is None:
            return function(*arguments)
        if self.mesh.manual_axes:
            # JAX gives the residuals of a nested `shard_map` shardings that do not lower, so keep none.
            function = jax.checkpoint(function)
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=jax.tree.map(self.spec, arguments),
            out_specs=P(self.batch or None, self.seq or None, self.heads or None),
            axis_names=set(self.mesh.axis_names) - set(self.mesh.manual_axes),
            check_vma=check_vma,
        )(*jax.tree.map(self.reshard, arguments))

    def reshard(self, x: Array) -> Array:
        """The compiler moves arrays along Auto axes by itself, but along Explicit ones only when told."""
        if self.mesh is None or not (explicit := self.mesh.explicit_axes):
            return x
        spec = P(*(tuple(name for name in _names(entry) if name in explicit) or None for entry in self.spec(x)))
        return jax.sharding.reshard(x, NamedSharding(self.mesh, spec))


def _names(entry: Any) -> Names:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _sharding_of(x: Array) -> Any:
    return jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)


def find_mesh(mesh: Any, q: Array) -> Mesh | AbstractMesh | None:
    """The mesh given, else the one in context, else q's own."""
    if mesh is not None and not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh={mesh!r} is not a mesh; make one with jax.make_mesh((devices,), ('sequence',)).")
    in_context = jax.sharding.get_abstract_mesh()
    if in_context.manual_axes:  # only the context knows which axes the caller's `shard_map` has taken
        if mesh is not None and mesh.shape != in_context.shape:
            raise ValueError(
                f"mesh={dict(mesh.shape)} differs from the enclosing shard_map's {dict(in_context.shape)}; "
                "leave mesh out."
            )
        return in_context
    candidates = mesh, in_context, getattr(_sharding_of(q), "mesh", None)
    return next((found for found in candidates if found is not None and not found.empty), None)


def find_device(mesh: Mesh | AbstractMesh | None, q: Array) -> Any | None:
    """One of the devices that will compute, as far as that is known before lowering."""
    if mesh is not None:
        return mesh.devices.flat[0] if isinstance(mesh, Mesh) else mesh.abstract_device
    return None if isinstance(q, jax.core.Tracer) or not isinstance(q, Array) else next(iter(q.devices()))


def place(mesh: Mesh | AbstractMesh | None, axis: Any, q: Array) -> Placement:
    names = _names(axis)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise TypeError(f"axis={axis!r} must name a mesh axis, or be a tuple of different names; try 'sequence'.")
    if mesh is None:
        return Placement()
    if missing := [name for name in names if name not in mesh.axis_names]:
        if mesh.size == 1:
            return Placement()
        raise ValueError(
            f"axis={missing[0]!r} is not an axis of the mesh {dict(mesh.shape)}; pass the one that the sequence "
            "is split over as axis=, or rename it."
        )
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    seq = tuple(name for name in names if name in free)
    if seq and seq != names:
        raise ValueError(
            f"axis={axis!r} is only partly under the enclosing shard_map, which leaves out {seq}; "
            "map over all of these axes or over none."
        )
    if not free:
        return Placement(axis=names)
    batch, heads = _other_axes(mesh, [name for name in free if name not in names], q)
    return Placement(mesh, names, batch, seq, heads)


def _other_axes(mesh: Mesh | AbstractMesh, names: list[str], q: Array) -> tuple[Names, Names]:
    """The axes that split the batch, and those that split the heads."""
    spec = [*getattr(_sharding_of(q), "spec", ()), None, None, None]
    split = {dim: [name for name in _names(spec[dim]) if name in names] for dim in (0, 2)}
    # A traced array does not show how it lies on Auto axes. A wrong guess costs a move and changes no result.
    unknown = [name for name in names if name in mesh.auto_axes and isinstance(q, jax.core.Tracer)]
    for name in unknown:
        for dim in (2, 0) if name in _USUAL_HEAD_AXES else (0, 2):
            if q.shape[dim] % math.prod(mesh.shape[other] for other in (*split[dim], name)) == 0:
                split[dim].append(name)
                break
    return tuple(split[0]), tuple(split[2])
