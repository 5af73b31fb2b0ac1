"""Shows the trained weights to a user's optimizer as those of a model whose layers are not stacked.

An optimizer may take a norm of each array, or choose its rule by an array's rank. So in its tree each layer has arrays
of its own, as in `tree["layers"][3]["mlp"]["up_proj"]["kernel"]`. A layer's experts stay in one array, as they are in
transformers. Buffers, such as the routers' balancing state, are not in the tree, so no weight decay can reach them.

Pipeline stages store different layers of a stack, which one layer's array cannot express. So the stages first exchange
slices, after which each holds a part of every layer.

Barriers keep XLA from fusing the slicing and the stacking into the update. The layers' kernels are then the same, and
are compiled once.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import NamedSharding, P, lax

from jaxcp.models.decoder import Weights
from jaxcp.models.layers.stack import find_pattern
from jaxcp.models.lora import Path, like
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.parallel.sharding import size_of

_Splits = list[tuple[str, ...]]  # for each axis of an array, the mesh axes that split it


class _Stack(NamedTuple):
    paths: list[Path]  # of its layers, in the optimizer's tree
    stored: NamedSharding
    sliced: NamedSharding  # it leaves the axis of the layers whole


class Layerwise:
    def __init__(self, sharded: ShardedModel) -> None:
        self._mesh = sharded.layout.mesh
        self._single: dict[Path, Path] = {}  # these two are by the path under which a weight is stored
        self._stacks: dict[Path, _Stack] = {}
        self.shapes: dict[Path, jax.ShapeDtypeStruct] = {}  # by the path in the optimizer's tree
        pattern = find_pattern(sharded.model.architecture.layers)
        parameters = nnx.to_pure_dict(nnx.state(sharded.model, nnx.Param))
        for path, x in flatten_dict(like(sharded.shapes, parameters)).items():
            if path[:2] == ("layers", "pattern"):
                layer = self._layer_of(x)
                depths = cast(range, pattern.depths("pattern", path[2]))
                paths = [("layers", depth, *path[3:]) for depth in depths]
                self._stacks[path] = _Stack(paths, x.sharding, self._sharding([(), *_splits_of(layer)]))
                self.shapes |= dict.fromkeys(paths, layer)
            else:
                self._single[path] = ("layers", pattern.depths(*path[1:3]), *path[3:]) if path[0] == "layers" else path
                self.shapes[self._single[path]] = x

    def split(self, stored: Weights) -> Weights:
        """Turns the weights or their gradients into the optimizer's tree."""
        arrays = flatten_dict(stored)
        tree = {shown: arrays[path] for path, shown in self._single.items()}
        for path, stack in self._stacks.items():
            layers = jnp.unstack(lax.with_sharding_constraint(arrays[path], stack.sliced))
            tree |= zip(stack.paths, layers, strict=True)
        return unflatten_dict(lax.optimization_barrier(tree))

    def joined(self, tree: Weights, stored: Weights) -> Weights:
        """Returns the `stored` weights with the values of the optimizer's `tree`. The buffers keep theirs."""
        arrays = flatten_dict(lax.optimization_barrier(tree))
        joined = {path: arrays[shown] for path, shown in self._single.items()}
        for path, stack in self._stacks.items():
            stacked = lax.with_sharding_constraint(jnp.stack([arrays[each] for each in stack.paths]), stack.sliced)
            joined[path] = lax.with_sharding_constraint(stacked, stack.stored)
        return unflatten_dict(flatten_dict(stored) | joined)

    def weight_of(self, keys: jax.tree_util.KeyPath) -> Path | None:
        """Finds the weight whose path lies within that of a leaf of the optimizer's state."""
        path = tuple(key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
        parts = (path[start:stop] for start in range(len(path)) for stop in range(len(path), start, -1))
        return next((part for part in parts if part in self.shapes), None)

    def sharding_of(self, keys: jax.tree_util.KeyPath, shape: tuple[int, ...]) -> NamedSharding:
        """Splits each axis of a leaf of the state as the axis of that size in its weight is split.

        That serves a moment, a moment's row or column factor, and a history of moments. A leaf whose path names no
        weight follows any weight of its shape.
        """
        alike = (x for x in self.shapes.values() if x.shape == shape)
        weight = self.shapes[path] if (path := self.weight_of(keys)) else next(alike, None)
        splits: _Splits = [()] * len(shape)
        if weight is None:
            return self._sharding(splits)
        unused = dict(enumerate(_splits_of(weight)))
        for axis, size in reversed(list(enumerate(shape))):
            if matches := [each for each in unused if weight.shape[each] == size]:
                splits[axis] = unused.pop(matches[-1])
        return self._sharding(splits)

    def _layer_of(self, stack: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """The pipeline's stages split one of the layer's axes, and if they can, one that is whole so far."""
        stages, *splits = _splits_of(stack)
        shape = stack.shape[1:]
        divisible = [axis for axis, size in enumerate(shape) if size % size_of(self._mesh, splits[axis] + stages) == 0]
        if divisible:
            splits[min(divisible, key=lambda axis: len(splits[axis]))] += stages
        return jax.ShapeDtypeStruct(shape, stack.dtype, sharding=self._sharding(splits))

    def _sharding(self, splits: _Splits) -> NamedSharding:
        return NamedSharding(self._mesh, P(*(names or None for names in splits)))


def _splits_of(x: jax.ShapeDtypeStruct) -> _Splits:
    return [tuple(jax.tree.leaves(names)) for names in x.sharding.spec]
