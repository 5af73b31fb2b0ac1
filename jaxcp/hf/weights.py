"""Moves weights between a model's tree, where layers are stacked, and transformers' named tensors."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P, lax

from jaxcp._errors import InputError
from jaxcp.hf.tensors import Tensor
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights
from jaxcp.models.stack import find_pattern

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TEXT_TOWER = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")
# Gemma 3's image tower, and the frequencies that old checkpoints store though the config implies them.
_SKIPPED = re.compile(r"model\.(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")


class _Leaf(NamedTuple):
    """One array of the tree, as transformers has it."""

    names: list[str]  # one for each layer, if it is stacked
    is_stacked: bool
    is_transposed: bool

    def tensor_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[self.is_stacked :][:: -1 if self.is_transposed else 1]


def _leaves(architecture: Architecture, weights: Weights) -> Iterator[tuple[_Leaf, Any]]:
    pattern = find_pattern(architecture.kinds)
    for path, array in jax.tree.leaves_with_path(weights):
        *modules, last = (step.key for step in path)
        own = "bias" if last == "bias" else "weight"
        if modules[0] != "layers":
            yield _Leaf([_HEAD if modules == ["lm_head"] else f"model.{modules[0]}.{own}"], False, False), array
            continue
        depths = pattern.depths(*modules[1:3])
        names = [".".join(("model.layers", str(depth), *modules[3:], own)) for depth in np.atleast_1d(depths)]
        yield _Leaf(names, isinstance(depths, range), last == "kernel"), array


def named_arrays(architecture: Architecture, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """Views, on the host. A tied head is left out."""
    for leaf, array in _leaves(architecture, weights):
        for name, tensor in zip(leaf.names, np.asarray(array) if leaf.is_stacked else [np.asarray(array)], strict=True):
            yield name, tensor.T if leaf.is_transposed else tensor


def read_weights(architecture: Architecture, tensors: dict[str, Tensor], shapes: Weights, origin: str) -> Weights:
    """Fills `shapes` on their shardings, with one tensor on the host at a time."""
    leaves = list(_leaves(architecture, shapes))
    tensors = _under_plain_names(tensors, architecture.tie_word_embeddings, origin)
    _check(tensors, {name: leaf.tensor_shape(x.shape) for leaf, x in leaves for name in leaf.names}, origin)
    return jax.tree.unflatten(jax.tree.structure(shapes), [_read_leaf(leaf, x, tensors) for leaf, x in leaves])


def _under_plain_names(stored: dict[str, Tensor], is_tied: bool, origin: str) -> dict[str, Tensor]:
    tensors = {}
    for stored_name, tensor in stored.items():
        bare = _TEXT_TOWER.sub("", stored_name)
        name = bare if bare.startswith("lm_head.") else f"model.{bare}"
        if name in tensors:
            raise InputError(f"{origin} holds {name} twice, once as {stored_name}; keep one.")
        if not _SKIPPED.fullmatch(name):
            tensors[name] = tensor
    if is_tied and _HEAD in tensors:
        head = tensors.pop(_HEAD)
        embedding = tensors.setdefault(_EMBEDDING, head)
        if (
            head is not embedding
            and embedding.is_float
            and not (head.is_float and np.array_equal(head.read(), embedding.read()))
        ):
            raise InputError(
                f"{origin}: tie_word_embeddings is true, but {_HEAD} differs from {_EMBEDDING}; set it to false."
            )
    return tensors


def _check(tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]], origin: str) -> None:
    both = {name: tensors[name] for name in shapes if name in tensors}
    problems = {
        "missing": [name for name in shapes if name not in tensors],
        "not part of this architecture": [name for name in tensors if name not in shapes],
        "of the wrong shape": [
            f"{name} is {list(x.shape)}, not {list(shapes[name])}"
            for name, x in both.items()
            if x.shape != shapes[name]
        ],
        "not plain floats": [f"{name} is {x.kind}" for name, x in both.items() if not x.is_float],
    }
    if found := [f"\n  {problem}: {_first_few(names)}" for problem, names in problems.items() if names]:
        raise InputError(
            f"{origin}: some tensors do not fit the config; use the config and the unquantised weights of one model."
            + "".join(found)
        )


def _first_few(names: Sequence[str], count: int = 4) -> str:
    return "; ".join(names[:count]) + f"; and {len(names) - count} more" * (len(names) > count)


def _read_leaf(leaf: _Leaf, shape: jax.ShapeDtypeStruct, tensors: dict[str, Tensor]) -> Array:
    sharding = shape.sharding

    def on_devices(name: str) -> Array:
        tensor = tensors[name].read()
        tensor = tensor.T if leaf.is_transposed else tensor
        if sharding is None:
            return jnp.asarray(tensor.astype(np.float32, order="C"))
        own = NamedSharding(sharding.mesh, P(*sharding.spec[leaf.is_stacked :]))
        return jax.make_array_from_callback(
            tensor.shape, own, lambda shard: tensor[shard].astype(np.float32, order="C")
        )

    if not leaf.is_stacked:
        return on_devices(leaf.names[0])
    stack = jax.jit(lambda: jnp.zeros(shape.shape, shape.dtype), out_shardings=sharding)()
    for layer, name in enumerate(leaf.names):
        # Waiting keeps tensors from piling up on the host ahead of the devices.
        stack = _setter(sharding)(stack, on_devices(name), layer).block_until_ready()
    return stack


@cache
def _setter(sharding: NamedSharding | None) -> Any:
    def set_layer(stack: Array, tensor: Array, layer: Array) -> Array:
        return lax.dynamic_update_index_in_dim(stack, tensor, layer, axis=0)

    return jax.jit(set_layer, out_shardings=sharding, donate_argnums=0)
