"""Permutes over one mesh axis or several."""

from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax import lax

from jaxcp._arrays import Tree

Axis = tuple[Hashable, ...]


def permute(tree: Tree, axis: Axis, routes: Sequence[tuple[int, int]]) -> Tree:
    """`lax.ppermute`, with the devices numbered as `axis_index` and the other collectives number them.

    `ppermute` itself goes by the mesh's order of the axes, whatever order they are named in.
    """
    in_mesh_order = tuple(sorted(axis, key=jax.sharding.get_abstract_mesh().axis_names.index))
    numbers = np.arange(lax.axis_size(axis)).reshape([lax.axis_size(name) for name in in_mesh_order])
    number = numbers.transpose([in_mesh_order.index(name) for name in axis]).ravel().tolist()
    return lax.ppermute(tree, in_mesh_order, [(number[source], number[target]) for source, target in routes])
