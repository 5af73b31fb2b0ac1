"""Low-rank adaptation (LoRA: Hu et al. 2021, arXiv 2106.09685).

    y = x @ kernel + (alpha / rank) * (x @ lora_a) @ lora_b

The kernel is frozen. `lora_b` starts at zero, so a run starts as the model that it adapts. A model's weights fall into
two trees with the same keys as the whole: those that are *trained*, and the frozen *base*.

A run may also *continue* an adapter that PEFT wrote. Its rank and its scale may differ from layer to layer, while
stacked layers have one shape. So a stack takes the highest rank, and a frozen vector gives each rank of each layer its
scale. That is zero for the ranks that only pad, which therefore have no effect and get no gradient. Where transformers
fuses linear layers, such as Phi-3's q, k and v, PEFT has one `lora_a` for all, and the first *lends* it to the others.
"""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from pydantic import BeforeValidator, Field, PositiveFloat

from jaxcp._errors import InputError
from jaxcp._schema import Section
from jaxcp.models.architecture import TensorNames
from jaxcp.models.layers.basic import Linear

Path = tuple[Any, ...]  # the keys that lead to a weight
AnyModule = TypeVar("AnyModule", bound=nnx.Module)
ADAPTERS = "lora_a", "lora_b"
SCALES = "lora_scales"
_LAST_KEYS = {"embeddings": ("embedding",), "norms": ("scale", "shift")}
_as_list = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class LoraConfig(Section):
    rank: int = Field(16, ge=1, le=4096)
    alpha: PositiveFloat | None = None
    targets: Annotated[Annotated[tuple[str, ...], Field(min_length=1)] | None, _as_list] = None
    also_train: Annotated[tuple[Literal["embeddings", "norms"], ...], _as_list] = ()

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def as_settings(self) -> dict[str, Any]:
        """Returns what a checkpoint stores. Equal settings give the same result, however they were written."""
        return {
            "rank": self.rank,
            "alpha": self.alpha or self.rank,
            "targets": sorted(set(self.targets or ())),
            "also_train": sorted(set(self.also_train)),
        }

    def trains(self, path: Path) -> bool:
        """MTP modules are trained whole, since they may start from fresh weights."""
        last_keys = (key for kind in self.also_train for key in _LAST_KEYS[kind])
        return path[0] == "mtp" or path[-1] in (*ADAPTERS, *last_keys)


class AdaptedLayer(NamedTuple):
    """A linear layer of the weight tree that has a continued adapter."""

    path: str  # its keys, joined by dots
    rank: int
    lender: str | None  # the name of the layer beside it whose `lora_a` it uses, if it has none of its own


class ContinuedLora(LoraConfig):
    """An adapter that PEFT wrote. `rank` and `alpha` are those of most of its layers. No user writes the other keys."""

    rank: int = Field(ge=1)
    layers: tuple[AdaptedLayer, ...]
    whole: tuple[str, ...]  # the paths of the weights that it trains in full

    def as_settings(self) -> dict[str, Any]:
        return super().as_settings() | self.model_dump(mode="json", include={"layers", "whole"})

    def trains(self, path: Path) -> bool:
        return super().trains(path) or dotted(path) in self.whole

    def under(self, given: LoraConfig, layers: nnx.Module, names: TensorNames) -> "ContinuedLora":
        """Takes `also_train` from a config's section, and refuses its other keys if they contradict the adapter."""
        stated = {
            "rank": "rank" in given.model_fields_set and given.rank != self.rank,
            "alpha": given.alpha and not math.isclose(given.alpha, self.scale * self.rank, rel_tol=1e-5),
            "targets": given.targets and set(_targeted(layers, names, given)) != {x.path for x in self.layers},
        }
        if key := next((key for key, differs in stated.items() if differs), None):
            found = "adapts other layers" if key == "targets" else f"has {key} {getattr(self, key):g}"
            raise InputError(
                f"lora.{key}={given.as_settings()[key]}, but the run goes on training the adapter in model.source, "
                f"which {found}; remove lora.{key}. For new adapters on the merged model, `jaxcp export` it first."
            )
        return self.model_copy(update={"also_train": given.also_train})


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def add_adapters(layers: nnx.Module, names: TensorNames, config: LoraConfig, key: Array) -> None:
    """Gives adapters to the linear layers of a `LayerStack` that the config names."""
    continued = {layer.path: layer for layer in config.layers} if isinstance(config, ContinuedLora) else {}
    targeted = () if continued else _targeted(layers, names, config)
    for index, (path, _, linear) in enumerate(list(_named_linears(layers, names))):
        if layer := continued.get(path):
            linear.add_continued_adapter(jax.random.fold_in(key, index), layer.rank, layer.lender)
        elif path in targeted:
            linear.add_adapter(jax.random.fold_in(key, index), config.rank, config.scale)


def _targeted(layers: nnx.Module, names: TensorNames, config: LoraConfig) -> list[str]:
    """Returns the paths of the linear layers that `config.targets` names."""
    linears = list(_named_linears(layers, names))
    if not config.targets:
        return [each.path for each in linears if not _is_routed(each.name)]
    for target in config.targets:
        if not any(_matches(each.name, target) for each in linears):
            known = dict.fromkeys(_short(each.name) for each in linears)
            raise InputError(f"lora.targets has {target!r}, which is no linear layer here; use {', '.join(known)}.")
    return [each.path for each in linears if any(_matches(each.name, target) for target in config.targets)]


def with_lent_adapters(model: AnyModule, config: LoraConfig | None) -> AnyModule:
    """Returns a model in which each layer has its lender's `lora_a`, so that all their gradients add up there."""
    if not (isinstance(config, ContinuedLora) and any(layer.lender for layer in config.layers)):
        return model
    model = nnx.clone(model)
    linears = {path: x for path, x in nnx.iter_modules(model) if isinstance(x, Linear)}
    for path, linear in linears.items():
        if linear.lora_lender:
            linear.lora_a = nnx.clone(linears[*path[:-1], linear.lora_lender].lora_a)
    return model


class _NamedLinear(NamedTuple):
    path: str
    name: str  # within a layer of transformers, such as `mlp.up_proj`
    module: Linear


def _named_linears(layers: nnx.Module, names: TensorNames) -> Iterator[_NamedLinear]:
    for path, module in ((path, x) for path, x in nnx.iter_modules(layers) if isinstance(x, Linear)):
        inner = list(map(str, path[2:]))
        inner[-1] = next((fused.whole for fused in names.fused if inner[-1] in fused.parts), inner[-1])
        name = ".".join(["model.layers.0", *inner])
        for pattern, replacement in names.renamed:
            name = re.sub(pattern, replacement, name)
        yield _NamedLinear(dotted(("layers", *path)), name.partition(".0.")[2], module)


def _is_routed(name: str) -> bool:
    return ".experts." in f".{name}"


def _short(name: str) -> str:
    return ".".join(name.split(".")[-2 if _is_routed(name) else -1 :])


def _matches(name: str, target: str) -> bool:
    """A target is the end of a name. It reaches the routed experts of an MoE only if it names them."""
    return f".{name}".endswith(f".{target}") and len(target) >= len(_short(name))


def select(tree: Any, is_wanted: Any) -> Any:
    """Returns the part of a tree of weights whose paths `is_wanted` accepts."""
    return unflatten_dict({path: x for path, x in flatten_dict(tree).items() if is_wanted(path)})


def is_of_adapter(path: Path) -> bool:
    return path[-1] in (*ADAPTERS, SCALES)


def without_adapters(tree: Any) -> Any:
    return select(tree, lambda path: not is_of_adapter(path))


def like(tree: Any, part: Any) -> Any:
    """Returns the part of `tree` that has the same keys as `part`."""
    return select(tree, flatten_dict(part).__contains__)


def overlaid(base: Any, trained: Any) -> Any:
    """Joins two trees of weights. Where both have a weight, that of `trained` counts."""
    return unflatten_dict(flatten_dict(base or {}) | flatten_dict(trained))


class LowRank(NamedTuple):
    """The update `(a * scales) @ b` of a kernel. All three have the kernel's stacked axes in front."""

    a: Any
    b: Any
    scales: Any

    def at(self, stacked_axes: tuple[int, ...]) -> "LowRank":
        return LowRank(self.a[stacked_axes], self.b[stacked_axes], self.scales[stacked_axes])


def low_rank_of(flat: dict[Path, Any], path: Path, config: LoraConfig | None) -> LowRank | None:
    """Returns the adapter of the weight at this path among the flattened weights, if it has one."""
    *parent, name, last = path
    if not (config and last == "kernel" and (*parent, name, "lora_b") in flat):
        return None
    b = flat[*parent, name, "lora_b"]
    if not isinstance(config, ContinuedLora):
        return LowRank(flat[*parent, name, "lora_a"], b, np.full(b.shape[:-1], config.scale))
    lender = next(layer.lender for layer in config.layers if layer.path == dotted(path[:-1]))
    return LowRank(flat[*parent, lender or name, "lora_a"], b, flat[*parent, name, SCALES])


class Merged:
    """A weight of the plain model that computes the same as the adapted one. Indexing it merges only that part."""

    def __init__(self, weight: Any, adapter: LowRank | None) -> None:
        self.shape = weight.shape
        self._weight = weight
        self._adapter = adapter

    def __getitem__(self, stacked_axes: tuple[int, ...]) -> Any:
        weight = self._weight[stacked_axes].astype("float32")
        if self._adapter is None:
            return weight
        a, b, scales = self._adapter.at(stacked_axes)
        return weight + (a * scales[..., None, :].astype("float32")) @ b


def lazily_merged(weights: Any, config: LoraConfig | None) -> dict[Path, Merged]:
    flat = flatten_dict(weights)
    return {path: Merged(x, low_rank_of(flat, path, config)) for path, x in flat.items() if not is_of_adapter(path)}


def merged(weights: Any, config: LoraConfig | None) -> Iterator[tuple[Path, Any]]:
    """Yields the whole weights of the plain model, one at a time and in float32."""
    return ((path, x[()]) for path, x in lazily_merged(weights, config).items())
