"""Says which settings a checkpoint stores, and compares them with those of a resume.

They are the settings that decide the run's results. A resume that changes them is refused, unless
`checkpoint.allow_changes` is set. Some settings, such as the model's sizes, can never change.
"""

import os
from collections.abc import Collection
from typing import Any

from jaxcp._errors import InputError
from jaxcp.data.batches import Start
from jaxcp.data.cache import RULES
from jaxcp.data.dataset import HELD_OUT, Dataset
from jaxcp.models.architecture import Architecture
from jaxcp.objectives import Objective
from jaxcp.objectives.fingerprint import fingerprint
from jaxcp.parallel.batch import sample_slots
from jaxcp.runs.folder import DIGESTS
from jaxcp.runs.source import is_file_of_sizes
from jaxcp.storage.files import Location, is_url, location, read_json
from jaxcp.train.balancing import balancing_settings, why_balancing_differs, with_stated_balancing
from jaxcp.train.config import Config

_FROZEN_DTYPE = "the frozen weights' train.dtype"
_OF_THE_BASE = "lora", "objective.uses_reference", _FROZEN_DTYPE
# If any of these changed, the checkpoint's arrays would mean something else.
_FIXED = ("model.", "architecture.", "data.tokenizer", "optimizer.name", *_OF_THE_BASE)
_OF_TRAIN = "steps", "dtype", "gradient_dtype", "quantize", "mtp_weight", "expert_balancing"
_MATHEMATICS = ("seed", "data.", "objective.", "optimizer.", *(f"train.{key}" for key in _OF_TRAIN))
# The other keys under `data` are covered by the tokens' fingerprint, or do not affect the batches.
_SHAPE_BATCHES = {"seq_len", "batch_size", "packing", "long_documents", "document_mask"}
_KEEP_THE_ORDER = {"data.batch_size", "data.document_mask"}  # a change to any other gives other rows
_BEFORE_THE_KEY = {
    "architecture.mtp_depth": 0,
    "data.held_out.records": None,
    "data.held_out.share": None,
    "data.share_prefixes": False,
    "data.whole_samples": False,
    "lora": None,
    "model.revision": None,
    "objective.name": "next_token",
    "objective.temperature": 1.0,
    "objective.uses_reference": False,
    "optimizer.momentum": 0.95,
    "optimizer.warmup_ratio": None,
}
# Why a run that began under earlier rules for reading records may differ in a key, though its config is the same.
_UNDER_EARLIER_RULES = {
    "data.files": "Or the run began with an earlier jaxcp, which gave some of these records other tokens or targets.",
    "data.held_out.records": (
        "The run began with an earlier jaxcp, which could train on held-out records; a record's side now follows from "
        "a hash of its prompt."
    ),
    "data.whole_samples": "The run began with an earlier jaxcp, which gave an objective the parts of some samples.",
}
_OTHER_OBJECTIVE = "another objective (its code, a value that it uses, or the version of JAX has changed)"
_FILES_NAMED = 3


def settings_of(
    config: Config, architecture: Architecture, dataset: Dataset, own: Objective | None = None
) -> dict[str, Any]:
    """Returns what a checkpoint stores of the settings. Data files may move, so it holds digests and not paths."""
    sections = config.model_dump(mode="json", include={"model", "objective", "parallel", "train", "optimizer"})
    del sections["train"]["stop_after"], sections["train"]["compile_cache"]  # neither changes the result
    del sections["model"]["mtp_depth"]  # the architecture has it
    sections["architecture"] = architecture.as_json()
    del sections["architecture"]["max_position_embeddings"]  # it follows data.seq_len, and changes no result
    sections["model"] |= _model_settings(config)
    uses_reference = bool(dataset.purpose.objective and dataset.purpose.objective.uses_reference)
    sections["objective"]["uses_reference"] = uses_reference
    if own:
        sections["objective"] |= _objective_settings(own, config)
    flat = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    flat |= balancing_settings(config, architecture)
    flat["lora"] = config.lora and config.lora.description
    flat[_FROZEN_DTYPE] = config.train.dtype if config.lora or uses_reference else None
    held_out = dataset.parts.get(HELD_OUT)
    flat["held_out"] = held_out and held_out.cache.fingerprint
    flat["data_start"] = list(dataset.start)
    return flat | _data_settings(config, dataset) | {"rules": RULES}


def _data_settings(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Returns everything that decides the batches."""
    data = dataset.config
    is_by_turn = data.share_prefixes == "auto" and dataset.purpose.sharing is not None
    # Only these samples could be cut, if they were packed as the documents of a plain run are.
    could_be_cut = any(
        part.cache.corpus.has_turns or (data.packing == "concatenate" and not part.has_prompt.all())
        for part in dataset.training
    )
    section = data.model_dump(include=_SHAPE_BATCHES) | {
        "files": "; ".join(part.cache.fingerprint for part in dataset.training),
        "weights": [f"{share:.9g}" for share in data.shares],
        "tokenizer": dataset.tokenizer.fingerprint,
        "held_out.share": data.held_out and data.held_out.share,
        "held_out.records": dataset.split and dataset.split.fingerprint,
        "share_prefixes": "turns" if is_by_turn else data.share_prefixes is True,
        "whole_samples": dataset.purpose.objective is not None and could_be_cut,
    }
    return {"seed": config.seed} | {f"data.{key}": value for key, value in section.items()}


def _objective_settings(own: Objective, config: Config) -> dict[str, Any]:
    """The fingerprint is taken at the config's sizes, which no layout changes."""
    rows, length = config.data.batch_size, config.data.seq_len
    return {
        "name": f"your own {getattr(own.function, '__name__', type(own.function).__name__)}",
        "temperature": own.temperature,
        "fingerprint": fingerprint(own, entries=rows * length, samples=rows * sample_slots(length)),
    }


def _model_settings(config: Config) -> dict[str, Any]:
    source, rope = config.model.source, config.model.rope_scaling
    theta = {"rope_theta": rope.rope_theta} if rope and rope.rope_theta else {}
    normal = source.rstrip("/") if is_url(source) else os.path.normpath(source)
    return {
        "source": "fresh weights" if is_file_of_sizes(source) else normal,
        "revision": config.model.revision,
        "rope_scaling": rope and rope.as_json() | theta,
    }


def refuse_another_model(saved: dict[str, Any], config: Config) -> None:
    _refuse_fixed(_changes(saved, {f"model.{key}": value for key, value in _model_settings(config).items()}), config)


def accepted_changes(saved: dict[str, Any], config: Config, present: dict[str, Any], dataset: Dataset) -> list[str]:
    saved = with_stated_balancing(_with_present_defaults(saved, dataset), present)
    changes = _changes(saved, present)
    _refuse_fixed(changes, config)
    refused = [text for key, text in changes.items() if key.startswith(_MATHEMATICS)]
    # Such a schedule does not depend on the run's length.
    if config.optimizer.decay == "constant" and config.optimizer.warmup_ratio is None:
        refused = [text for text in refused if not text.startswith("train.steps")]
    if refused and not config.checkpoint.allow_changes:
        reasons = _why_batches_differ(saved, changes, config, dataset) + why_balancing_differs(saved, present, config)
        raise InputError(
            f"output_dir={config.output_dir!r} holds another run: {', '.join(refused)}. {reasons}Undo the change, set "
            "output_dir to a new folder, or set checkpoint.allow_changes=true to go on from its checkpoint with it."
        )
    return [text for key, text in changes.items() if key not in ("rules", "data_start")]


def _with_present_defaults(saved: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Under the first rules for reading records the default was `split`, and on plain texts `auto` does the same."""
    has_old_default = saved.get("rules", 1) == 1 and saved["data.long_documents"] == "split"
    only_texts = not any(part.has_prompt.any() for part in dataset.training)
    if has_old_default and only_texts and dataset.config.long_documents == "auto":
        return saved | {"data.long_documents": "auto"}
    return saved


def _changes(saved: dict[str, Any], present: dict[str, Any]) -> dict[str, str]:
    """Lists the settings that differ. A key that the checkpoint lacks counts only if `_BEFORE_THE_KEY` has it."""
    saved = _BEFORE_THE_KEY | saved
    changes = {
        key: f"{key}={value!r} (was {saved[key]!r})" for key, value in present.items() if saved.get(key, value) != value
    }
    # Fingerprints that were taken at different sizes always differ, and the change of size is listed already.
    if changes.pop("objective.fingerprint", None) and not {"data.batch_size", "data.seq_len"} & changes.keys():
        changes["objective.fingerprint"] = _OTHER_OBJECTIVE
    return changes


def _refuse_fixed(changes: dict[str, str], config: Config) -> None:
    if refused := [text for key, text in changes.items() if key.startswith(_FIXED)]:
        raise InputError(
            f"output_dir={config.output_dir!r} holds another run: {', '.join(refused)}. Undo the change, or set "
            "output_dir to a new folder; with model.source set to this one, it starts from these weights."
        )


def _why_batches_differ(saved: dict[str, Any], changes: Collection[str], config: Config, dataset: Dataset) -> str:
    if "data.files" in changes and (named := _changed_files(location(config.output_dir), dataset.file_digests())):
        return named
    reasons = []
    if "data.files" in changes:
        reasons.append("No file's content is new, so their order, the column, the tokenizer or its template differs.")
    if saved.get("rules", 1) != RULES:
        reasons += (reason for key, reason in _UNDER_EARLIER_RULES.items() if key in changes)
    return "".join(f"{reason} " for reason in reasons)


def _changed_files(folder: Location, now: dict[str, str]) -> str:
    try:
        before = read_json(folder / DIGESTS)
    except InputError:
        return ""
    old, new = set(before.values()), set(now.values())
    groups = {
        "Changed": [path for path, digest in now.items() if before.get(path, digest) != digest],
        "New": [path for path, digest in now.items() if path not in before and digest not in old],
        "Gone": [path for path, digest in before.items() if path not in now and digest not in new],
    }

    def sentence(label: str, paths: list[str]) -> str:
        more = f" and {len(paths) - _FILES_NAMED:,} more" if len(paths) > _FILES_NAMED else ""
        return f"{label}: {', '.join(map(repr, paths[:_FILES_NAMED]))}{more}. "

    return "".join(sentence(label, paths) for label, paths in groups.items() if paths)


def data_changes(saved: dict[str, Any], config: Config, dataset: Dataset) -> Collection[str]:
    """Returns the keys of the settings that decide the batches, and that differ from the `saved` ones."""
    return _changes(_with_present_defaults(saved, dataset), _data_settings(config, dataset)).keys()


def data_start(step: int, saved: dict[str, Any], changes: Collection[str], config: Config) -> Start:
    """Returns where the data of a resumed run starts. Other rows begin an epoch of their own, so none is skipped."""
    start = Start(*saved.get("data_start", ()))
    if not changes:
        return start
    if not config.checkpoint.allow_changes:  # the trainer refuses this, and the other commands describe a new run
        return Start()
    if _KEEP_THE_ORDER.issuperset(changes):
        return Start(step, start.position(step + 1, saved["data.batch_size"]))
    return Start(step, 0)
