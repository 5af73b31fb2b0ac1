"""Moves weights between a model's tree and the named tensors of transformers.

The two differ in three ways, and a family's `TensorNames` gives the details:

- The tree stacks repeating layers, and a layer's experts, in one array. Most files have a tensor for each.
- The tree's kernels are `[inputs, outputs]`. Most families store them transposed.
- Some families fuse several weights into one tensor, such as those of q, k and v.

`TensorMap.tensors` lists which parts of the tree's arrays make up each tensor. `read_weights` and `named_arrays` use
that one table, in opposite directions.
"""

import re
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P, lax

from jaxcp._errors import InputError
from jaxcp.hf.config import read_config, text_config
from jaxcp.hf.quantization import dequantised
from jaxcp.hf.repository import Repository
from jaxcp.hf.tensors import Tensor, open_tensors
from jaxcp.models.architecture import MAX_MTP_DEPTH, Architecture
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.layers.stack import find_pattern
from jaxcp.models.lora import Path, select

HEAD = "lm_head.weight"
_SUFFIXES = dict.fromkeys(("kernel", "embedding", "scale", "taps"), "weight") | {"shift": "bias"}
_NOT_STORED = "load"  # the experts' loads in the last step, which a router keeps

_WRAPPERS = re.compile(r"^(model\.|transformer\.)?(language_model\.)?(model\.)?")
# Old checkpoints store RoPE's frequencies and causal masks, though the config implies them.
_IMPLIED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)")
OTHER_TOWERS = tuple(
    f"model.{name}."
    for name in (
        "vision_tower",
        "vision_model",
        "visual",
        "multi_modal_projector",
        "embed_vision",
        "audio_tower",
        "embed_audio",
    )
)


class TensorPart(NamedTuple):
    """A slice of one of the tree's arrays. It is a whole tensor, or one part of a fused tensor."""

    leaf: int  # the array's index among the tree's leaves
    path: Path  # the keys that lead to the array
    at: tuple[int, ...]  # the slice's index along the array's stacked axes: the layer, and then the expert
    shape: tuple[int, ...]  # the slice's shape in the tensor
    is_transposed: bool
    order: int = 0  # the slice's position among the parts of a fused tensor
    axis: int = 0  # the axis along which those parts are concatenated
    is_interleaved: bool = False  # whether they alternate along it instead


def stored_type(name: str, dtype: str) -> str:
    """A router's bias stays in float32, because a narrower type would round its small updates away."""
    return "float32" if name.endswith("e_score_correction_bias") else dtype


class TensorMap:
    """Names the tensors of an architecture's weights.

    `joins_experts` says, from the name of a layer's experts, whether one tensor holds a matrix of them all. By default
    that is as in the family's files.
    """

    def __init__(self, architecture: Architecture, joins_experts: Callable[[str], bool] | None = None) -> None:
        self._family = family = architecture.tensor_names
        self._joins_experts = joins_experts or (lambda name: family.files_join_experts and not name.startswith("mtp."))
        self.mtp_prefix = architecture.mtp_prefix
        self._pattern = find_pattern(architecture.layers)
        self.embedding = self._renamed("model.embed_tokens.weight")
        self.prefix = self.embedding.partition(".")[0]

    def copies(self, mtp_depth: int) -> dict[str, str]:
        """Maps the name of each copy of the embedding or the head that the MTP modules store to its original's name."""
        originals = zip(self._family.mtp_copies or (), (self.embedding, HEAD), strict=False)
        return {
            f"{self.mtp_prefix(index)}{name}": original for name, original in originals for index in range(mtp_depth)
        }

    def tensors(self, weights: Weights) -> dict[str, list[TensorPart]]:
        found: dict[str, list[TensorPart]] = {}
        for leaf, (path, array) in enumerate(jax.tree.leaves_with_path(weights)):
            *modules, last = keys = tuple(step.key for step in path)
            for index, module in () if last == _NOT_STORED else self._modules(modules, array.shape):
                name, part = self._part(module, last, TensorPart(leaf, keys, index, array.shape[len(index) :], False))
                found.setdefault(self._renamed(name), []).append(part)
        return {name: sorted(parts, key=lambda part: part.order) for name, parts in found.items()}

    def _modules(self, path: list[Any], shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], str]]:
        """Yields an index and a name for each of the modules whose weights are stacked at this path."""
        for index, module in self._in_layers(path):
            start, _, end = module.rpartition(".")
            if "experts" in path and not self._joins_experts(self._renamed(start)):
                yield from (((*index, expert), f"{start}.{expert}.{end}") for expert in range(shape[-3]))
            else:
                yield index, module

    def _in_layers(self, path: list[Any]) -> Iterator[tuple[tuple[int, ...], str]]:
        match path:
            case ["layers", section, number, *rest]:
                depths = self._pattern.depths(section, number)
                for layer, depth in enumerate(np.atleast_1d(depths)):
                    yield (layer,) if isinstance(depths, range) else (), ".".join(["model.layers", str(depth), *rest])
            case ["mtp", number, attribute, *rest]:
                part = dict(self._family.mtp_parts).get(attribute, attribute)
                yield (), f"{self.mtp_prefix(number)}{'.'.join(filter(None, [part, *rest]))}"
            case _:
                yield (), path[0] if path == ["lm_head"] else f"model.{path[0]}"

    def _part(self, module: str, key: str, part: TensorPart) -> tuple[str, TensorPart]:
        """Returns the name of the tensor that holds this weight of the module, and how the weight lies in it."""
        family = self._family
        start, _, end = module.rpartition(".")
        suffix = f".{_SUFFIXES.get(key, key)}"
        fusions = family.fused
        is_transposed = family.is_transposed
        if start.endswith(".experts"):
            suffix = "" if key == "kernel" else f"_{key}"
            fusions = (family.joined_experts,)
            is_transposed = family.joined_experts.axis == -2
        if key == "kernel" and is_transposed:
            part = part._replace(shape=(*part.shape[:-2], *part.shape[:-3:-1]), is_transposed=True)
        for parts, whole, axis, is_interleaved in fusions:
            if end in parts:
                part = part._replace(order=parts.index(end), axis=axis, is_interleaved=is_interleaved)
                return f"{start}.{whole}{suffix}", part
        for parts, whole, axis, _ in family.across_layers:
            if end in parts:
                return whole + suffix, part._replace(order=int(module.split(".")[2]), axis=axis)
        return module + suffix, part

    def _renamed(self, name: str) -> str:
        for pattern, replacement in self._family.renamed:
            name = re.sub(pattern, replacement, name)
        return name


def parts_in_any_file(architecture: Architecture) -> dict[str, list[TensorPart]]:
    """Returns the parts of every tensor that a file may have, whether or not it joins a layer's experts."""
    weights = Decoder.blank(architecture).weights()
    joined = TensorMap(architecture, joins_experts=lambda _: True).tensors(weights)
    experts = select(weights, lambda path: "experts" in path and path[-1] == "kernel")
    return joined | TensorMap(architecture, joins_experts=lambda _: False).tensors(experts)


def named_arrays(
    architecture: Architecture, weights: Weights, in_memory: bool = False
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor's name and its array on the host, as a view where possible. A tied head is left out."""
    return ((name, tensor.read()) for name, tensor in named_tensors(architecture, weights, in_memory).items())


def named_tensors(architecture: Architecture, weights: Weights, in_memory: bool = False) -> dict[str, Tensor]:
    """Returns the tensors of the family's files, or those of a transformers model `in_memory`. It reads none of them.

    A weight may be anything that has a shape, and gives an array when it is indexed along its first axes.
    """
    names = TensorMap(architecture, (lambda _: True) if in_memory else None)
    mtp = weights.get("mtp", {})
    if unnamed := [number + 1 for number in mtp if names.mtp_prefix(number) is None]:
        warnings.warn(
            f"{architecture.model_type} has no place for the MTP modules {unnamed}, so they are skipped; the "
            "run keeps them.",
            stacklevel=2,
        )
    weights = weights | {"mtp": {number: x for number, x in mtp.items() if names.mtp_prefix(number)}}
    arrays = jax.tree.leaves(weights)
    tensors = names.tensors(weights)
    for copy, original in names.copies(len(mtp)).items():
        tensors[copy] = tensors.get(original, tensors[names.embedding])

    def read(parts: list[TensorPart]) -> np.ndarray:
        first, *others = slices = [_transposed(np.asarray(arrays[part.leaf][part.at]), part) for part in parts]
        if parts[0].is_interleaved:
            return np.stack(slices, axis=-1).reshape(shape_of(parts))
        return np.concatenate(slices, parts[0].axis) if others else first

    spellings = () if in_memory else architecture.tensor_names.only_in_files
    return {
        _respelled(name, spellings): Tensor(shape_of(parts), "F32", partial(read, parts))
        for name, parts in tensors.items()
    }


def _respelled(name: str, spellings: Sequence[Sequence[str]]) -> str:
    for old, new in spellings:
        name = name.replace(old, new)
    return name


def stored_tensors(repository: Repository) -> dict[str, Tensor]:
    """Opens the tensors in a model's files. Those that are quantised give plain floats."""
    return dequantised(open_tensors(repository), text_config(read_config(repository)), repository.name)


def read_weights(architecture: Architecture, stored: dict[str, Tensor], shapes: Weights, origin: str) -> Weights:
    """Reads the tensors into a tree with the shapes and shardings of `shapes`.

    The host holds one tensor at a time. MTP modules that the files lack are left out of the result.
    """
    matched = _Matched(architecture, stored, shapes, origin)
    matched.warn_of_skipped()
    leaves, structure = jax.tree.flatten(matched.shapes)
    arrays: dict[int, Array] = {}
    for part, array in matched.parts():
        arrays[part.leaf] = filled(arrays.get(part.leaf), leaves[part.leaf], part.at, array)
    return jax.tree.unflatten(structure, [arrays[n] if n in arrays else _zeros(x) for n, x in enumerate(leaves)])


def checked_tensors(architecture: Architecture, stored: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
    """Returns the tensors that the model reads, under the names that they have in the family's files."""
    matched = _Matched(architecture, stored, Decoder.blank(architecture).weights(), origin)
    matched.warn_of_skipped()
    return {_respelled(name, architecture.tensor_names.only_in_files): x for name, x in matched.tensors.items()}


def holds_weights(
    architecture: Architecture, stored: dict[str, Tensor], weights: Weights, origin: str, except_for: Container[Any]
) -> bool:
    """Returns whether the tensors equal `weights` once they are rounded to the weights' types.

    The weights at the paths in `except_for` may differ. The host holds one tensor at a time.
    """
    matched = _Matched(architecture, stored, weights, origin)
    leaves = jax.tree.leaves(matched.shapes)
    for part, array in matched.parts():
        weight = leaves[part.leaf]
        if part.path not in except_for and not np.array_equal(array.astype(weight.dtype), weight[part.at]):
            return False
    return True


class _Matched:
    """Finds the tensor of each weight, and refuses tensors that do not fit."""

    def __init__(self, architecture: Architecture, stored: dict[str, Tensor], shapes: Weights, origin: str) -> None:
        names = TensorMap(architecture, joins_experts=lambda experts: f"{experts}.down_proj" in self.tensors)
        tensors = under_plain_names(stored, architecture, origin)
        self.shapes, self.tensors, self._skipped = _match_mtp_modules(shapes, tensors, names)
        self._origin = origin
        self._wanted = names.tensors(self.shapes)
        _check(self.tensors, {name: shape_of(parts) for name, parts in self._wanted.items()}, origin)

    def warn_of_skipped(self) -> None:
        if self._skipped:
            warnings.warn(f"{self._origin}: these tensors are skipped: {self._skipped}.", stacklevel=3)

    def parts(self) -> Iterator[tuple[TensorPart, np.ndarray]]:
        """Reads each part's array when it is reached."""
        for name, parts in self._wanted.items():
            yield from zip(parts, views_of(self.tensors[name].read(), parts), strict=True)


def views_of(tensor: np.ndarray, parts: list[TensorPart]) -> list[np.ndarray]:
    """Returns a view of each of the tensor's parts, as it lies in the tree."""
    return [_transposed(array, part) for array, part in zip(_split(tensor, parts), parts, strict=True)]


def _split(tensor: np.ndarray, parts: list[TensorPart]) -> list[np.ndarray]:
    if parts[0].is_interleaved:
        return [tensor[..., part.order :: len(parts)] for part in parts]
    return np.split(tensor, np.cumsum([part.shape[part.axis] for part in parts])[:-1], parts[0].axis)


def _transposed(array: np.ndarray, part: TensorPart) -> np.ndarray:
    return array.mT if part.is_transposed else array


def shape_of(parts: list[TensorPart]) -> tuple[int, ...]:
    shape = list(parts[0].shape)
    shape[parts[0].axis] = sum(part.shape[part.axis] for part in parts)
    return tuple(shape)


def plain_name(stored_name: str, architecture: Architecture, prefix: str) -> str:
    """Returns the name that `TensorMap` gives a tensor of any file. `prefix` is that of the map."""
    spellings = [pair[::-1] for pair in architecture.tensor_names.only_in_files]
    bare = _respelled(_WRAPPERS.sub("", stored_name), spellings)
    return bare if bare.startswith(("lm_head.", "mtp.")) else f"{prefix}.{bare}"


def under_plain_names(stored: dict[str, Tensor], architecture: Architecture, origin: str) -> dict[str, Tensor]:
    """Gives the tensors the names of `TensorMap`, and leaves out a tied head and those that no library reads."""
    names = TensorMap(architecture)
    tensors = {}
    for stored_name, tensor in stored.items():
        name = plain_name(stored_name, architecture, names.prefix)
        if name in tensors:
            raise InputError(f"{origin} holds {name} twice, once as {stored_name}; keep one.")
        if not _IMPLIED.fullmatch(name) and not name.startswith(architecture.unused_tensors):
            tensors[name] = tensor
    return _without_tied_head(tensors, architecture, names.embedding, origin)


def _without_tied_head(
    tensors: dict[str, Tensor], architecture: Architecture, embedding_name: str, origin: str
) -> dict[str, Tensor]:
    if not architecture.tie_word_embeddings or HEAD not in tensors:
        return tensors
    head = tensors.pop(HEAD)
    embedding = tensors.setdefault(embedding_name, head)
    if head is embedding or not embedding.is_float:
        return tensors
    if not (head.is_float and np.array_equal(head.read(), embedding.read())):
        raise InputError(
            f"{origin}: tie_word_embeddings is true, but {HEAD} differs from {embedding_name}; set it to false."
        )
    return tensors


def _match_mtp_modules(
    shapes: Weights, tensors: dict[str, Tensor], names: TensorMap
) -> tuple[Weights, dict[str, Tensor], str]:
    """Returns `shapes` and `tensors` with only the MTP modules that both have.

    It also drops the tensors of towers for images and sound, and returns a list of all that it drops.
    """
    starts = {number: start for number in range(MAX_MTP_DEPTH) if (start := names.mtp_prefix(number))}
    # A layer past the config's last counts as an MTP module only if it has such a module's input projection.
    marks = [name for name in tensors if re.search(r"\.(eh_proj|fc)\.weight$", name)]
    stored = {number: start for number, start in starts.items() if any(name.startswith(start) for name in marks)}
    kept = {number: x for number, x in shapes.get("mtp", {}).items() if number in stored}

    unwanted = (*OTHER_TOWERS, *(start for number, start in stored.items() if number not in kept))
    counts = {start: sum(name.startswith(start) for name in tensors) for start in unwanted}
    copies = [name for name in names.copies(len(starts)) if name in tensors and not name.startswith(unwanted)]
    skipped = [f"{start}* ({count})" for start, count in counts.items() if count] + [f"{x} (a copy)" for x in copies]
    remedy = "; model.mtp_depth trains the MTP modules" if len(stored) > len(kept) else ""
    tensors = {name: x for name, x in tensors.items() if not name.startswith(unwanted) and name not in copies}
    shapes = {key: x for key, x in (shapes | {"mtp": kept}).items() if key != "mtp" or kept}
    return shapes, tensors, ", ".join(skipped) + remedy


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
        cause = "do not fit the config; use the config and the weights of one model"
        if any(x.kind.startswith(("F8", "I8", "U8")) for x in both.values()):
            cause = "are quantised in a way that the config does not name, or that is not implemented; use the "
            cause += "model's unquantised weights"
        raise InputError(f"{origin}: some tensors {cause}." + "".join(found))


def _first_few(names: Sequence[str], count: int = 4) -> str:
    return "; ".join(names[:count]) + (f"; and {len(names) - count} more" if len(names) > count else "")


def _zeros(shape: jax.ShapeDtypeStruct) -> Array:
    return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=shape.sharding)(shape.shape, shape.dtype)


def filled(stack: Array | None, shape: jax.ShapeDtypeStruct, index: tuple[int, ...], tensor: np.ndarray) -> Array:
    """Writes the tensor into `stack` at `index`, and returns the result. A missing stack starts as zeros of `shape`."""
    if (sharding := shape.sharding) is None:
        part = jnp.asarray(tensor.astype(shape.dtype, order="C"))
    else:
        split = NamedSharding(sharding.mesh, P(*sharding.spec[len(index) :]))
        part = jax.make_array_from_callback(tensor.shape, split, lambda at: tensor[at].astype(shape.dtype, order="C"))
    if not index:
        return part
    # Waiting keeps tensors from piling up on the host ahead of the devices.
    return _setter(sharding)(_zeros(shape) if stack is None else stack, part, index).block_until_ready()


@cache
def _setter(sharding: NamedSharding | None) -> Callable[..., Array]:
    def set_part(stack: Array, part: Array, index: tuple[Array, ...]) -> Array:
        return lax.dynamic_update_slice(stack, part[(None,) * len(index)], (*index, *[0] * part.ndim))

    return jax.jit(set_part, out_shardings=sharding, donate_argnums=0)
