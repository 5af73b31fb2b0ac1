"""Keeps an adapter apart from its base model, as the adapters of a `Decoder`, so that training can go on."""

import warnings
from collections import Counter

import jax
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxcp._errors import InputError
from jaxcp.hf.adapters.reading import Adapter, Place
from jaxcp.hf.weights import filled
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.layers.basic import Linear
from jaxcp.models.lora import SCALES, AdaptedLayer, ContinuedLora, Path, dotted


def continued_lora(adapter: Adapter) -> ContinuedLora:
    """Describes the adapter, or refuses it if jaxcp could not train it as PEFT does."""
    model = Decoder.blank(adapter.architecture)
    _check_trainable(adapter, model)
    layers: dict[Path, AdaptedLayer] = {}
    for place, update in adapter.updates.items():
        path = place.path[:-1]
        rank = max(update.pair.rank, layers[path].rank if path in layers else 0)
        first_of_fused = update.pair.parts[0].path[-2]
        layers[path] = AdaptedLayer(dotted(path), rank, lender=first_of_fused if update.part > 0 else None)
    pairs = dict.fromkeys(update.pair for update in adapter.updates.values())
    (rank, scale), _ = Counter((pair.rank, pair.scale) for pair in pairs).most_common(1)[0]
    if dropout := adapter.settings.lora_dropout:
        warnings.warn(f"{adapter.name}: jaxcp has no dropout, so lora_dropout={dropout} is not applied.", stacklevel=2)
    return ContinuedLora(
        rank=rank,
        alpha=rank * scale,
        layers=tuple(sorted(layers.values())),
        whole=_trained_whole(adapter, model),
    )


def _check_trainable(adapter: Adapter, model: Decoder) -> None:
    if adapter.settings.use_dora:
        raise _not_trainable(adapter, "it has use_dora=true")
    if biases := [name for name in adapter.originals if name.endswith("bias")]:
        raise _not_trainable(adapter, f"it trains biases such as {biases[0]}")
    if not adapter.updates:
        raise _not_trainable(adapter, "it adapts no linear layer of the language model")
    linears = {path for path, module in nnx.iter_modules(model) if isinstance(module, Linear)}
    for place, update in adapter.updates.items():
        if place.path[:-1] not in linears:
            raise _not_trainable(adapter, f"it adapts {update.pair.name}, and jaxcp adapts only a layer's projections")


def _trained_whole(adapter: Adapter, model: Decoder) -> tuple[str, ...]:
    """Returns the weights that `modules_to_save` names. An array is trained for all layers that it stacks, or none."""
    parts = {name: adapter.parts[name] for name in adapter.copies}
    saved: Counter[Path] = Counter()
    for part in (part for each in parts.values() for part in each):
        saved[part.path] += int(np.prod(part.shape))
    weights = flatten_dict(model.weights())
    for name, (first, *_) in parts.items():
        if saved[first.path] != weights[first.path].size:
            raise _not_trainable(adapter, f"modules_to_save has {name}, but not the same module of every layer")
    return tuple(sorted(map(dotted, saved)))


def _not_trainable(adapter: Adapter, reason: str) -> InputError:
    return InputError(
        f"the adapter {adapter.name!r} can be read only merged into its base, since {reason}; train the merged model "
        "in full, or write it with `jaxcp export` and give that new adapters."
    )


def read_adapters(adapter: Adapter, shapes: Weights) -> Weights:
    """Fills the arrays of the adapters in `shapes`, one at a time. What a layer's adapter does not fill stays zero."""
    places: dict[Path, list[Place]] = {}
    for place in adapter.updates:
        places.setdefault(place.path[:-1], []).append(place)

    def read(path: Path, shape: jax.ShapeDtypeStruct) -> jax.Array:
        array = np.zeros(shape.shape, np.float32)
        for place in places[path[:-1]]:
            pair = adapter.updates[place].pair
            if path[-1] == SCALES:
                array[place.at][: pair.rank] = pair.scale
            elif path[-1] == "lora_a":
                array[place.at][:, : pair.rank] = adapter.factors(place).a
            else:
                array[place.at][: pair.rank] = adapter.factors(place).b
        return filled(None, shape, (), array)

    return unflatten_dict({path: read(path, shape) for path, shape in flatten_dict(shapes).items()})
