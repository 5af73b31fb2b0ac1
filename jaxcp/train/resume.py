"""Decides whether the run in a folder may go on under the present settings."""

from typing import Any

from jaxcp._errors import InputError
from jaxcp.data.documents import Corpus
from jaxcp.models.architecture import Architecture
from jaxcp.train.config import Config

# With any of these changed, the checkpoint belongs to another run.
_FIXED = ("seed", "model.", "data.", "optimizer.name")


def settings_of(config: Config, architecture: Architecture, corpus: Corpus) -> dict[str, Any]:
    """Flat JSON. Files may move or change, so their content stands in for `model.source` and `data.files`."""
    sections = config.model_dump(mode="json", exclude={"output_dir", "seed"})
    sections["model"] = architecture.model_dump(mode="json")
    sections["data"]["files"] = corpus.fingerprint()
    flat = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    return {"seed": config.seed} | flat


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
