"""Compares the settings that a checkpoint stores with those of a resume, and puts the differences into words.

The settings are JSON values under dotted keys. Both are part of the checkpoint's format, so a change to either needs a
step in `migrations.py`. The words in this file are never stored, and may change freely.
"""

from typing import Any

from jaxcp._errors import InputError
from jaxcp.storage.files import Location, read_json

Settings = dict[str, Any]
Changes = dict[str, str]  # for each key that differs, the difference in words

# If any of these changed, the checkpoint's arrays would mean something else.
_OPTIMIZER_KIND = "optimizer.name", "optimizer.state"
_FIXED = "model.", "architecture.", "data.tokenizer", *_OPTIMIZER_KIND, "lora", "objective.uses_reference", "base."
_TRAIN_KEYS = "steps", "dtype", "gradient_dtype", "quantize", "quantize_linear", "mtp_weight", "expert_balancing"
_MATHEMATICS = "seed", "data.", "objective.", "optimizer.", *(f"train.{key}" for key in _TRAIN_KEYS)
_NOT_COMPARED = "rules", "data_start"
_LABELS = {"base.dtype": "the frozen weights' train.dtype"}
_OTHER_OBJECTIVE = "another objective (its code, a value that it uses, or the version of JAX has changed)"
_OTHER_OPTIMIZER = "another optimizer (its code, a hyperparameter, or the version of optax or JAX has changed)"
_NO_OPTIMIZER = "this start lacks the optimizer that was passed as optimizer= to jaxcp.train.run or Trainer"
_OTHER_STATE = "an optimizer whose state has other arrays"
_FILES_NAMED = 3


def changes_between(saved: Settings, present: Settings) -> Changes:
    """Lists the settings that differ. Only keys that both have are compared."""
    changes = {
        key: f"{_LABELS.get(key, key)}={_in_words(key, value)!r} (was {_in_words(key, saved[key])!r})"
        for key, value in present.items()
        if saved.get(key, value) != value and key not in _NOT_COMPARED
    }
    # Fingerprints that were taken at different sizes always differ, and the change of size is listed already.
    if changes.pop("objective.fingerprint", None) and not {"data.batch_size", "data.seq_len"} & changes.keys():
        changes["objective.fingerprint"] = _OTHER_OBJECTIVE
    # The checksum is taken in `train.dtype`, and a change of that is listed already.
    if changes.pop("objective.teacher", None) and "train.dtype" not in changes:
        changes = {key: text for key, text in changes.items() if not key.startswith("objective.teacher.")}
        changes["objective.teacher"] = "another objective.teacher (its weights differ)"
    if "optimizer.name" in changes and saved["optimizer.name"] == "custom":
        changes["optimizer.name"] = _NO_OPTIMIZER
    if "optimizer.fingerprint" in changes:
        changes["optimizer.fingerprint"] = _OTHER_OPTIMIZER
    # Another model gives the same optimizer another state, and that change is listed already.
    if changes.pop("optimizer.state", None) and not any(key.startswith(_FIXED) for key in changes):
        changes["optimizer.state"] = _OTHER_STATE
    return changes


def _in_words(key: str, value: Any) -> Any:
    match key:
        case "model.source":
            return value or "fresh weights"
        case "optimizer.name" if value == "custom":
            return "custom, passed as optimizer= to jaxcp.train.run or Trainer"
        case "data.tokenizer":
            return f"tokenizer.json with digest {value}" if value else "bytes"
        case "data.files":
            return "records from memory" if value is None else "; ".join(map(_counts_in_words, value))
        case "held_out" | "data.held_out.records":
            return value and _counts_in_words(value)
    return value


def _counts_in_words(counts: dict[str, int | str]) -> str:
    return ", ".join(f"digest {value}" if name == "digest" else f"{value} {name}" for name, value in counts.items())


def refuse_fixed(changes: Changes, output_dir: str) -> None:
    """Refuses the changes that no resume can follow, such as other sizes of the model."""
    if refused := [text for key, text in changes.items() if key.startswith(_FIXED)]:
        raise InputError(
            f"output_dir={output_dir!r} holds another run: {', '.join(refused)}. Undo the change, or set "
            "output_dir to a new folder; with model.source set to this one, it starts from these weights."
        )


def changes_of_results(changes: Changes, present: Settings) -> Changes:
    """Returns the changes that alter the run's results, and so need `checkpoint.allow_changes`."""
    altering = {key: text for key, text in changes.items() if key.startswith(_MATHEMATICS)}
    # Neither a user's optimizer nor such a schedule is given the run's length.
    is_custom = present["optimizer.name"] == "custom"
    if is_custom or (present["optimizer.decay"] == "constant" and present["optimizer.warmup_ratio"] is None):
        altering.pop("train.steps", None)
    return altering


def changed_files(stored: Location, now: dict[str, str]) -> list[str]:
    """Names, in sentences, the data files whose digests differ from those in the file `stored`."""
    try:
        before = read_json(stored)
    except InputError:
        return []
    old_digests = set(before.values())
    new_digests = set(now.values())
    groups = {
        "Changed": [path for path, digest in now.items() if before.get(path, digest) != digest],
        "New": [path for path, digest in now.items() if path not in before and digest not in old_digests],
        "Gone": [path for path, digest in before.items() if path not in now and digest not in new_digests],
    }

    def sentence(label: str, paths: list[str]) -> str:
        more = f" and {len(paths) - _FILES_NAMED:,} more" if len(paths) > _FILES_NAMED else ""
        return f"{label}: {', '.join(map(repr, paths[:_FILES_NAMED]))}{more}."

    return [sentence(label, paths) for label, paths in groups.items() if paths]
