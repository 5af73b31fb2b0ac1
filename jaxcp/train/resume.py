"""Decides whether the run in a folder may go on under the present settings."""

import os
from typing import Any

from jaxcp._errors import InputError
from jaxcp.data.documents import Corpus
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.models.architecture import Architecture
from jaxcp.train.config import Config
from jaxcp.train.source import is_file_of_sizes

# With any of these changed, the checkpoint belongs to another run.
_FIXED = ("seed", "model.", "architecture.", "data.", "optimizer.name")


def settings_of(config: Config, architecture: Architecture, corpus: Corpus, tokenizer: Tokenizer) -> dict[str, Any]:
    """Flat JSON. Files may move or change, so their content stands in for their paths."""
    sections = config.model_dump(mode="json", exclude={"output_dir", "seed"})
    sections["architecture"] = architecture.as_json()
    sections["model"] |= _model_settings(config)
    sections["data"] |= {"files": corpus.fingerprint(), "tokenizer": tokenizer.fingerprint}
    flat = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    return {"seed": config.seed} | flat


def _model_settings(config: Config) -> dict[str, Any]:
    source, rope = config.model.source, config.model.rope_scaling
    theta = {"rope_theta": rope.rope_theta} if rope and rope.rope_theta else {}
    return {
        "source": "fresh weights" if is_file_of_sizes(source) else os.path.normpath(source),
        "rope_scaling": rope and rope.as_json() | theta,
    }


def accepted_changes(saved: dict[str, Any], present: dict[str, Any], output_dir: str) -> list[str]:
    changes = [
        f"{key}={value!r} (was {saved[key]!r})" for key, value in present.items() if saved.get(key, value) != value
    ]
    if refused := [change for change in changes if change.startswith(_FIXED)]:
        raise InputError(
            f"output_dir={output_dir!r} holds another run: {', '.join(refused)}. A run keeps its seed, model, data "
            "and optimizer; set output_dir to a new folder, or undo the change to resume."
        )
    return changes
