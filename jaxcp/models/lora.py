"""Low-rank adaptation (LoRA: Hu et al. 2021, arXiv 2106.09685).

    y = x @ kernel + (alpha / rank) * (x @ lora_a) @ lora_b

The kernel is frozen. `lora_b` starts at zero, so a run starts as the model that it adapts. A model's weights fall into
two trees with the same keys as the whole: those that are *trained*, and the frozen *base*.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import jax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from pydantic import BeforeValidator, Field, PositiveFloat

from jaxcp._errors import InputError
from jaxcp._schema import Section
from jaxcp.models.architecture import TensorNames
from jaxcp.models.layers.basic import Linear

Path = tuple[Any, ...]  # the keys that lead to a weight
ADAPTERS = "lora_a", "lora_b"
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


def add_adapters(layers: nnx.Module, names: TensorNames, config: LoraConfig, key: Array) -> None:
    """Gives adapters to the linear layers of a `LayerStack` that `config.targets` names."""
    linears = list(_named_linears(layers, names))
    for target in config.targets or ():
        if not any(_matches(name, target) for name, _ in linears):
            known = dict.fromkeys(_short(name) for name, _ in linears)
            raise InputError(f"lora.targets has {target!r}, which is no linear layer here; use {', '.join(known)}.")
    for index, (name, linear) in enumerate(linears):
        if any(_matches(name, target) for target in config.targets) if config.targets else not _is_routed(name):
            linear.add_adapter(jax.random.fold_in(key, index), config.rank, config.scale)


def _named_linears(layers: nnx.Module, names: TensorNames) -> Iterator[tuple[str, Linear]]:
    """Yields each linear layer under the name that it has within a layer of transformers, such as `mlp.up_proj`."""
    for path, module in ((path, x) for path, x in nnx.iter_modules(layers) if isinstance(x, Linear)):
        inner = list(map(str, path[2:]))
        inner[-1] = next((fused.whole for fused in names.fused if inner[-1] in fused.parts), inner[-1])
        name = ".".join(["model.layers.0", *inner])
        for pattern, replacement in names.renamed:
            name = re.sub(pattern, replacement, name)
        yield name.partition(".0.")[2], module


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


def without_adapters(tree: Any) -> Any:
    return select(tree, lambda path: path[-1] not in ADAPTERS)


def like(tree: Any, part: Any) -> Any:
    """Returns the part of `tree` that has the same keys as `part`."""
    return select(tree, flatten_dict(part).__contains__)


def overlaid(base: Any, trained: Any) -> Any:
    """Joins two trees of weights. Where both have a weight, that of `trained` counts."""
    return unflatten_dict(flatten_dict(base or {}) | flatten_dict(trained))


class Merged:
    """A weight of the plain model that computes the same as the adapted one. Indexing it merges only that part."""

    def __init__(self, weight: Any, adapter: tuple[Any, Any, float] | None) -> None:
        self.shape, self._weight, self._adapter = weight.shape, weight, adapter

    def __getitem__(self, stacked_axes: tuple[int, ...]) -> Any:
        weight = self._weight[stacked_axes].astype("float32")
        if self._adapter is None:
            return weight
        a, b, scale = self._adapter
        return weight + scale * (a[stacked_axes] @ b[stacked_axes])


def lazily_merged(weights: Any, config: LoraConfig | None) -> dict[Path, Merged]:
    flat = flatten_dict(weights)

    def adapter_of(path: Path) -> Any:
        if config and path[-1] == "kernel" and (*path[:-1], "lora_a") in flat:
            return *(flat[*path[:-1], key] for key in ADAPTERS), config.scale
        return None

    return {path: Merged(x, adapter_of(path)) for path, x in flat.items() if path[-1] not in ADAPTERS}


def merged(weights: Any, config: LoraConfig | None) -> Iterator[tuple[Path, Any]]:
    """Yields the whole weights of the plain model, one at a time and in float32."""
    return ((path, x[()]) for path, x in lazily_merged(weights, config).items())
