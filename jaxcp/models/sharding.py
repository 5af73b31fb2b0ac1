"""The one table from logical axes to mesh axes."""

import jax
from jax import Array, P

MESH_AXES = {"batch": "data", "seq": "sequence"}


def spec(*logical_axes: str) -> P:
    """Axes that the mesh in context lacks are left whole."""
    present = jax.sharding.get_abstract_mesh().auto_axes
    return P(*(MESH_AXES[name] if MESH_AXES[name] in present else None for name in logical_axes))


def by_token(x: Array) -> Array:
    """Keeps a `[batch, seq, ...]` activation on the devices that own its tokens."""
    tokens = spec("batch", "seq")
    return jax.lax.with_sharding_constraint(x, tokens) if any(tokens) else x
