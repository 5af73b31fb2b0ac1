"""Decides whether the run in a folder may go on under the present settings."""

import os
from pathlib import Path
from typing import Any

from jaxcp._errors import InputError
from jaxcp._files import read_json
from jaxcp.data.dataset import HELD_OUT, Dataset
from jaxcp.models.architecture import Architecture
from jaxcp.train.config import Config
from jaxcp.train.folder import DIGESTS
from jaxcp.train.source import is_file_of_sizes

# With any of these changed, the checkpoint belongs to another run.
_FIXED = ("seed", "model.", "architecture.", "data.", "optimizer.name")
# The other keys under `data` act through the tokens, or leave the batches as they are.
_SHAPE_BATCHES = {"seq_len", "batch_size", "packing", "long_documents", "document_mask"}
_FILES_NAMED = 3


def settings_of(config: Config, architecture: Architecture, dataset: Dataset) -> dict[str, Any]:
    """Flat JSON. Files may move or change, so their content stands in for their paths."""
    sections = config.model_dump(mode="json", exclude={"output_dir", "seed"})
    sections["architecture"] = architecture.as_json()
    sections["model"] |= _model_settings(config)
    sections["data"] = config.data.model_dump(include=_SHAPE_BATCHES) | {
        "files": "; ".join(part.fingerprint for part in dataset.training),
        "weights": [f"{share:.9g}" for share in config.data.shares],
        "tokenizer": dataset.tokenizer.fingerprint,
    }
    flat = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    held_out = dataset.parts.get(HELD_OUT)
    return {"seed": config.seed, "held_out": held_out and held_out.fingerprint} | flat


def _model_settings(config: Config) -> dict[str, Any]:
    source, rope = config.model.source, config.model.rope_scaling
    theta = {"rope_theta": rope.rope_theta} if rope and rope.rope_theta else {}
    return {
        "source": "fresh weights" if is_file_of_sizes(source) else os.path.normpath(source),
        "rope_scaling": rope and rope.as_json() | theta,
    }


def accepted_changes(saved: dict[str, Any], present: dict[str, Any], folder: Path, dataset: Dataset) -> list[str]:
    changes = [
        f"{key}={value!r} (was {saved[key]!r})" for key, value in present.items() if saved.get(key, value) != value
    ]
    if refused := [change for change in changes if change.startswith(_FIXED)]:
        files = _changed_files(folder, dataset.file_digests()) if saved["data.files"] != present["data.files"] else ""
        raise InputError(
            f"output_dir={str(folder)!r} holds another run: {', '.join(refused)}. {files}A run keeps its seed, model, "
            "data and optimizer; set output_dir to a new folder, or undo the change to resume."
        )
    return changes


def _changed_files(folder: Path, now: dict[str, str]) -> str:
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
        more = f" and {len(paths) - _FILES_NAMED:,} more" * (len(paths) > _FILES_NAMED)
        return f"{label}: {', '.join(map(repr, paths[:_FILES_NAMED]))}{more}. "

    named = "".join(sentence(label, paths) for label, paths in groups.items() if paths)
    return named or "No file's content is new, so their order, the column, the tokenizer or its template differs. "
