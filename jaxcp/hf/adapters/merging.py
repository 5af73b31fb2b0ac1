"""Applies an adapter to its base model's tensors. Each is changed when it is read, in float32."""

from functools import partial

import numpy as np

from jaxcp.hf.adapters.reading import Adapter, Place
from jaxcp.hf.tensors import Tensor
from jaxcp.hf.weights import HEAD, TensorMap, TensorPart, shape_of, views_of

_ROWS_AT_ONCE = 4096  # so the update of an embedding does not take as much memory again


def with_whole_tensors(adapter: Adapter, base: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors that the adapter's pairs are added to. All have the names of `weights.plain_name`."""
    embedding = TensorMap(adapter.architecture).embedding
    tensors = _overlaid(base, adapter.originals)
    if adapter.base.tie_word_embeddings and (matrix := adapter.originals.get(HEAD) or tensors.get(embedding)):
        tensors |= {embedding: matrix, HEAD: matrix}
    tensors = _overlaid(tensors, adapter.copies)
    return {name: x for name, x in tensors.items() if name != HEAD or not adapter.architecture.tie_word_embeddings}


def _overlaid(tensors: dict[str, Tensor], new: dict[str, Tensor]) -> dict[str, Tensor]:
    """New experts replace all of their layer's, since one side may join them in a tensor and the other not."""
    experts = tuple({f"{name.partition('.experts.')[0]}.experts." for name in new if ".experts." in name})
    return {name: x for name, x in tensors.items() if not name.startswith(experts)} | new


def merged_tensors(adapter: Adapter, base: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tensor that does not fit the model is left as it is, and `read_weights` refuses it."""
    tensors = with_whole_tensors(adapter, base)
    for name, tensor in tensors.items():
        parts = adapter.parts.get(name)
        if parts and tensor.is_float and tensor.shape == shape_of(parts) and _is_updated(adapter, parts):
            tensors[name] = Tensor(tensor.shape, "F32", partial(_merged, adapter, tensor, parts))
    return tensors


def _is_updated(adapter: Adapter, parts: list[TensorPart]) -> bool:
    places = (Place(part.path, part.at + expert) for part in parts for expert in np.ndindex(part.shape[:-2]))
    return any(place in adapter.updates for place in places)


def _merged(adapter: Adapter, tensor: Tensor, parts: list[TensorPart]) -> np.ndarray:
    """`Tensor.read` gives an array that nothing else holds, so it is changed in place."""
    merged = tensor.read().astype(np.float32, copy=False)
    for part, matrices in zip(parts, views_of(merged, parts), strict=True):
        for expert in np.ndindex(part.shape[:-2]):
            if (place := Place(part.path, part.at + expert)) in adapter.updates:
                _update(matrices[expert], adapter, place)
    return merged


def _update(matrix: np.ndarray, adapter: Adapter, place: Place) -> None:
    """DoRA (Liu et al. 2024, arXiv 2402.09353) then gives each output's weights the length that it has learned."""
    pair = adapter.updates[place].pair
    factors = adapter.factors(place)
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        matrix[rows] += (pair.scale * factors.a[rows]) @ factors.b
    if factors.magnitude is not None:
        matrix *= factors.magnitude / np.linalg.norm(matrix, axis=int(pair.is_reversed), keepdims=True)
