"""Writes a model's adapters, and the other weights that LoRA trained, as a folder that PEFT loads."""

import re
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flax.traverse_util import flatten_dict

from jaxcp._errors import InputError
from jaxcp.hf.adapters.reading import EXPERT_ARRAYS, PREFIX, are_experts_reversed
from jaxcp.hf.export import write_shard
from jaxcp.hf.repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jaxcp.hf.weights import HEAD, TensorMap, TensorPart, named_arrays
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights
from jaxcp.models.families import TEXT_TOWERS
from jaxcp.models.lora import LoraConfig, LowRank, is_of_adapter, low_rank_of, select
from jaxcp.storage.files import write_json

Value = TypeVar("Value")

_INSIDE = "model.language_model."  # where most multimodal models keep the layers of their text tower
# For these multimodal types, AutoModelForCausalLM gives the text tower alone, whose modules have the plain names. So
# their adapters hold each weight under both names.
_LOADED_BOTH_WAYS = "llama4", "qwen3_5", "qwen3_5_moe"


class BaseModel(NamedTuple):
    """The model that PEFT puts an adapter on."""

    name: str | None = None  # a hub id or a folder
    revision: str | None = None
    model_type: str | None = None  # that of its config, which may be a multimodal type


class _Pair(NamedTuple):
    a: np.ndarray  # [experts * rank, inputs]
    b: np.ndarray  # [outputs, rank * experts]
    rank: int
    scale: float


def check_adapter(architecture: Architecture, trained: Weights) -> None:
    """Refuses weights that PEFT could not load. It needs only their shapes."""
    names = TensorMap(architecture, joins_experts=lambda _: True).tensors(select(trained, _is_whole))
    if loose := [name for name in names if not name.endswith((".weight", ".bias"))]:
        raise InputError(
            f"what the run trained in full includes {loose[0]}, which is no module of its own, so PEFT cannot load "
            "it; export without --adapter, to get merged weights."
        )


def _is_whole(path: tuple[Any, ...]) -> bool:
    return not is_of_adapter(path) and path[0] != "mtp"


def write_adapter(
    folder: Path, architecture: Architecture, config: LoraConfig, weights: Weights, dtype: str, base: BaseModel
) -> None:
    """Those of `weights` that were trained must have passed `check_adapter`. It reads no frozen kernel."""
    trained = select(weights, lambda path: config.trains(path) and _is_whole(path))
    whole = dict(named_arrays(architecture, trained, in_memory=True))
    embedding = TensorMap(architecture).embedding
    if architecture.tie_word_embeddings and embedding in whole:  # PEFT replaces it and a tied head separately
        whole[HEAD] = whole[embedding]
    # PEFT finds a module by the end of its name, and the norms of Llama 4's vision tower end in the plain names.
    is_ambiguous = base.model_type == "llama4" and any(".layers." in name for name in whole)
    keeps_plain = base.model_type in _LOADED_BOTH_WAYS and not is_ambiguous
    whole = _renamed(whole, base, keeps_plain)
    pairs = _renamed(_pairs(architecture, config, weights), base, keeps_plain)
    tensors = dict(whole)
    for target, pair in pairs.items():
        module = _wrapper_of(target, pairs)
        tensors |= {f"{module}.lora_A.weight": pair.a, f"{module}.lora_B.weight": pair.b}
    write_shard(folder / ADAPTER_WEIGHTS, ((PREFIX + name, x) for name, x in tensors.items()), dtype)

    unusual = {target: x for target, x in pairs.items() if x.rank != config.rank or not _is_close(x.scale, config)}
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "task_type": "CAUSAL_LM",
        "r": config.rank,
        "lora_alpha": config.scale * config.rank,
        "rank_pattern": {target: pair.rank for target, pair in unusual.items()},
        "alpha_pattern": {target: pair.scale * pair.rank for target, pair in unusual.items()},
        "target_modules": [target for target in pairs if ".experts." not in target],
        "exclude_modules": r"vision_model\..*" if base.model_type == "llama4" else None,
        "modules_to_save": list(dict.fromkeys(name.rpartition(".")[0] for name in whole)) or None,
        "fan_in_fan_out": not architecture.tensor_names.is_transposed,
        "inference_mode": True,
    }
    if arrays := [target for target in pairs if ".experts." in target]:
        settings["target_parameters"] = arrays
    write_json(folder / ADAPTER_CONFIG, settings)


def _is_close(scale: float, config: LoraConfig) -> bool:
    return np.float32(scale) == np.float32(config.scale)


def _renamed(named: dict[str, Value], base: BaseModel, keeps_plain: bool) -> dict[str, Value]:
    """Gives the values the names that their modules have in the base model, if that is a multimodal one."""
    if base.model_type not in TEXT_TOWERS:
        return named
    pattern, replacement = ("^", "language_model.") if base.model_type == "llama4" else (r"^model\.", _INSIDE)
    inside = {re.sub(pattern, replacement, name): value for name, value in named.items()}
    return inside | named if keeps_plain else inside


def _wrapper_of(target: str, pairs: dict[str, _Pair]) -> str:
    """Returns the name of the module in which PEFT keeps the pair of this module, or of this array of experts."""
    if ".experts." not in target:
        return target
    experts, _, array = target.rpartition(".")
    inner, outer = EXPERT_ARRAYS
    return f"{experts}.base_layer" if array == inner and f"{experts}.{outer}" in pairs else experts


def _pairs(architecture: Architecture, config: LoraConfig, weights: Weights) -> dict[str, _Pair]:
    """Returns the pair of each adapted module of transformers, and of each adapted array of a layer's experts."""
    flat = flatten_dict(weights)
    kernels = select(weights, lambda path: path[-1] == "kernel" and path[0] == "layers")
    pairs = {}
    for name, parts in TensorMap(architecture, joins_experts=lambda _: True).tensors(kernels).items():
        adapters = [low_rank_of(flat, part.path, config) for part in parts]
        if any(adapters):
            widths = [flat[part.path].shape[-1] for part in parts]
            joined = _joined(parts, widths, adapters)
            if joined.scales.any():  # a layer of a stack may have no adapter
                is_reversed = joined.a.ndim == 3 and are_experts_reversed(architecture)
                pairs[name.removesuffix(".weight")] = _as_pair(joined, is_reversed)
    return pairs


def _joined(parts: list[TensorPart], widths: list[int], adapters: list[LowRank | None]) -> LowRank:
    """Returns one adapter for the linear layers that transformers fuses, as GPT-2 does with q, k and v.

    Unless they share `a`, its rank is the sum of theirs, and each fills a block of `b`.
    """
    given = {number: adapter.at(parts[number].at) for number, adapter in enumerate(adapters) if adapter}
    is_shared = len({id(adapter.a) for adapter in adapters if adapter}) == 1
    owners = list(given.values())[: 1 if is_shared else None]
    a = np.concatenate([owner.a for owner in owners], axis=-1)
    blocks = [np.zeros((*a.shape[:-2], a.shape[-1], width), np.float32) for width in widths]
    start = 0
    for number, adapter in given.items():
        rank = adapter.a.shape[-1]
        blocks[number][..., start : start + rank, :] = adapter.b
        start += 0 if is_shared else rank
    is_interleaved = parts[0].is_interleaved
    b = np.stack(blocks, -1).reshape(*blocks[0].shape[:-1], -1) if is_interleaved else np.concatenate(blocks, -1)
    return LowRank(a, b, np.concatenate([owner.scales for owner in owners], axis=-1))


def _as_pair(adapter: LowRank, is_reversed: bool) -> _Pair:
    """Leaves out the ranks that only pad a stack. A pair has one scale, so `b` takes up what its experts differ by."""
    scale = float(adapter.scales.max())
    is_used = adapter.scales.reshape(-1, adapter.scales.shape[-1]).any(axis=0)
    a = adapter.a[..., is_used]
    b = (adapter.b * (adapter.scales / scale).astype(np.float32)[..., None])[..., is_used, :]
    if is_reversed:
        a, b = b.mT, a.mT
    return _Pair(a.mT.reshape(-1, a.shape[-2]), b.T.reshape(b.shape[-1], -1), int(is_used.sum()), scale)
