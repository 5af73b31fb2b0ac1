"""Writes LoRA's weights as a folder that PEFT loads on top of the base model."""

import re
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxcp._errors import InputError
from jaxcp.hf.export import write_shard
from jaxcp.hf.repository import ADAPTER_CONFIG
from jaxcp.hf.weights import HEAD, TensorMap, named_arrays
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights
from jaxcp.models.families import TEXT_TOWERS
from jaxcp.models.lora import ADAPTERS, LoraConfig, select
from jaxcp.storage.files import write_json

OWN_BASE = "base"  # the folder inside an adapter's that holds its base model, if it has its own
_PREFIX = "base_model.model."
_INSIDE = "model.language_model."  # where most multimodal models keep the layers of their text tower
# For these multimodal types, AutoModelForCausalLM gives the text tower alone, whose modules have the plain names. So
# their adapters hold each weight under both names.
_LOADED_BOTH_WAYS = "llama4", "qwen3_5", "qwen3_5_moe"

Value = TypeVar("Value")


class BaseModel(NamedTuple):
    """The model that PEFT puts an adapter on."""

    name: str | None = None  # a hub id or a folder
    revision: str | None = None
    model_type: str | None = None  # that of its config, which may be a multimodal type


def _renamed(named: dict[str, Value], base: BaseModel, keeps_plain: bool) -> dict[str, Value]:
    """Gives the values the names that their modules have in the base model, if that is a multimodal one."""
    if base.model_type not in TEXT_TOWERS:
        return named
    pattern, replacement = ("^", "language_model.") if base.model_type == "llama4" else (r"^model\.", _INSIDE)
    inside = {re.sub(pattern, replacement, name): value for name, value in named.items()}
    return inside | named if keeps_plain else inside


def check_adapter(architecture: Architecture, trained: Weights) -> None:
    """Refuses weights that PEFT could not load. It needs only their shapes."""
    names = TensorMap(architecture)
    if any(".experts." in name for name in names.tensors(select(trained, _is_adapter))):
        raise InputError(
            "lora.targets includes routed experts, which transformers fuses into arrays that are no linear layers; "
            "export without --adapter, to get merged weights."
        )
    if loose := [name for name in names.tensors(select(trained, _is_whole)) if not name.endswith((".weight", ".bias"))]:
        raise InputError(
            f"lora.also_train includes {loose[0]}, which is no module of its own, so PEFT cannot load it; "
            "export without --adapter, to get merged weights."
        )


def _is_adapter(path: tuple[Any, ...]) -> bool:
    return path[-1] in ADAPTERS


def _is_whole(path: tuple[Any, ...]) -> bool:
    return path[-1] not in ADAPTERS and path[0] != "mtp"


def write_adapter(
    folder: Path,
    architecture: Architecture,
    config: LoraConfig,
    trained: Weights,
    dtype: str,
    base: BaseModel | None = None,
) -> None:
    check_adapter(architecture, trained)
    base = base or BaseModel()
    whole = _whole_modules(architecture, select(trained, _is_whole))
    # PEFT finds a module by the end of its name, and the norms of Llama 4's vision tower end in the plain names.
    is_ambiguous = base.model_type == "llama4" and any(".layers." in name for name in whole)
    keeps_plain = base.model_type in _LOADED_BOTH_WAYS and not is_ambiguous
    whole = _renamed(whole, base, keeps_plain)
    adapters = _renamed(_adapters(architecture, select(trained, _is_adapter)), base, keeps_plain)
    tensors = whole | {
        f"{module}.lora_{letter}.weight": x
        for module, pair in adapters.items()
        for letter, x in zip("AB", pair, strict=True)
    }
    write_shard(folder / "adapter_model.safetensors", ((_PREFIX + name, x) for name, x in tensors.items()), dtype)
    ranks = {module: len(a) for module, (a, _) in adapters.items() if len(a) != config.rank}
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "task_type": "CAUSAL_LM",
        "r": config.rank,
        "lora_alpha": config.scale * config.rank,
        "rank_pattern": ranks,
        "alpha_pattern": {module: config.scale * rank for module, rank in ranks.items()},
        "target_modules": list(adapters),
        "exclude_modules": r"vision_model\..*" if base.model_type == "llama4" else None,
        "modules_to_save": list(dict.fromkeys(name.rpartition(".")[0] for name in whole)) or None,
        "fan_in_fan_out": not architecture.tensor_names.is_transposed,
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, settings)


def _adapters(architecture: Architecture, weights: Weights) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Maps each module's name to its `A` of `[rank, inputs]` and its `B` of `[outputs, rank]`.

    Where transformers fuses several linear layers, as GPT-2 does with q, k and v, their adapters form one whose rank is
    their sum.
    """
    leaves, tensors = jax.tree.leaves(weights), TensorMap(architecture).tensors(weights)

    def joined(module: str) -> tuple[np.ndarray, np.ndarray]:
        a, b = ([leaves[part.leaf][part.at].T for part in tensors[f"{module}.{key}"]] for key in ADAPTERS)
        diagonal = [[x if i == j else np.zeros_like(x) for j in range(len(b))] for i, x in enumerate(b)]
        return np.concatenate(a), np.block(diagonal)

    return {module: joined(module) for module in dict.fromkeys(name.rpartition(".")[0] for name in tensors)}


def _whole_modules(architecture: Architecture, weights: Weights) -> dict[str, np.ndarray]:
    """PEFT replaces a tied embedding and its head separately, so it needs both."""
    tensors, embedding = dict(named_arrays(architecture, weights)), TensorMap(architecture).embedding
    return {HEAD: tensors[embedding]} | tensors if embedding in tensors else tensors
