"""Brings the settings of any earlier checkpoint into the present form. Nothing else knows how they were stored.

Formats 1 and 2 hold some settings as prose. The texts in this file are what they hold, so never reword one.
"""

import re
from typing import Any

from jaxcp.models.lora import LoraConfig
from jaxcp.runs.settings import Settings

# What a run did before it stored each of these keys. A new key that decides a run's results needs an entry here.
_BEFORE_THE_KEY: Settings = {
    "architecture.mtp_depth": 0,
    "base.dtype": None,
    "data.held_out.records": None,
    "data.held_out.share": None,
    "data.share_prefixes": False,
    "data.whole_samples": False,
    "data_start": {"step": 0, "row": 0},
    "lora": None,
    "model.revision": None,
    "model.step": None,
    "objective.name": "next_token",
    "objective.temperature": 1.0,
    "objective.uses_reference": False,
    "optimizer.momentum": 0.95,
    "optimizer.warmup_ratio": None,
    "rules": 1,
    "train.quantize_linear": None,
}
_CUSTOM_OBJECTIVE = "your own "  # the function's name follows


def migrated_settings(metadata: dict[str, Any]) -> Settings:
    """Returns the settings in a checkpoint's metadata, as the present format would hold them."""
    settings = metadata["settings"]
    if metadata["format"] < 3:
        settings = _from_prose(settings, metadata.get("config", {}))
    return _BEFORE_THE_KEY | settings


def _from_prose(stored: Settings, config: dict[str, Any]) -> Settings:
    settings = dict(stored)
    for key, value in stored.items():
        match key, value:
            case "the frozen weights' train.dtype", _:
                settings["base.dtype"] = settings.pop(key)
            case ("model.source", "fresh weights") | ("data.tokenizer", "bytes"):
                settings[key] = None
            case "data.tokenizer", str():
                settings[key] = value.removeprefix("tokenizer.json with digest ")
            case "data.files", _:  # the very first checkpoints hold paths, which say nothing of the content
                settings[key] = list(map(_counts, value.split("; "))) if isinstance(value, str) else []
            case "held_out" | "data.held_out.records", str():
                settings[key] = _counts(value)
            case "data.weights", _:
                settings[key] = list(map(float, value))
            case "data_start", [step, row]:
                settings[key] = {"step": step, "row": row}
            case "lora", str():  # the prose rounds alpha, and the config does not
                settings[key] = LoraConfig(**config["lora"]).as_settings()
            case "objective.name", str() if value.startswith(_CUSTOM_OBJECTIVE):
                settings[key] = "custom"
                settings["objective.function"] = value.removeprefix(_CUSTOM_OBJECTIVE)
    return settings if "train.expert_balancing_is_pooled" in settings else settings | _balancing(settings)


def _counts(text: str) -> dict[str, int | str]:
    """Reads a text such as `3 documents, 101 tokens, digest 0de0cc90`, or `131 bytes with digest 7cdac115`."""
    counts = {name: int(number) for number, name in re.findall(r"(\d+) (\w+)", text)}
    return counts | {"digest": text.split()[-1]}


def _balancing(settings: Settings) -> Settings:
    """A run that stores no kind of balancing had its family's strength by default, even on pretrained weights."""
    strength = settings.get("train.expert_balancing")
    if strength is None:
        bias_step = 0.001 if "architecture.n_routed_experts" in settings else 0.0
        strength = settings.get("architecture.router_aux_loss_coef", bias_step)
    return {"train.expert_balancing": strength, "train.expert_balancing_is_pooled": False}


def objective_as_hashed(settings: Settings) -> Settings:
    """Returns the objective's settings in the form of formats 1 and 2, whose digest names a run's held-out set."""
    objective = {key: value for key, value in settings.items() if key.startswith("objective.")}
    if function := objective.pop("objective.function", None):
        objective["objective.name"] = _CUSTOM_OBJECTIVE + function
    return objective
