"""Writes a run as a Hugging Face folder, or its LoRA adapters as PEFT's."""

import warnings
from pathlib import Path

from flax.traverse_util import unflatten_dict

from jaxcp._errors import InputError
from jaxcp.hf.destination import new_export
from jaxcp.hf.export import write_weights
from jaxcp.hf.repository import ADAPTER_CONFIG
from jaxcp.models.lora import lazily_merged
from jaxcp.runs.adapter_export import export_adapter
from jaxcp.runs.folder import MODEL
from jaxcp.runs.source import StepOrBest, checkpoint_of_run, lora_of, open_run, read_stored, stored_shapes
from jaxcp.runs.streaming import on_disk
from jaxcp.storage.files import location, read_json


def export(
    run: str,
    destination: str,
    step: StepOrBest | None = None,
    dtype: str = "float32",
    overwrite: bool = False,
    adapter: bool = False,
) -> str:
    """Returns a description of what was exported."""
    checkpoint = checkpoint_of_run(run, step)
    source = open_run(run, checkpoint.step)
    if str(location(run).resolve() / MODEL) == str(location(destination).resolve()):
        raise InputError(f"{destination!r} is a part of the run; export to another folder.")
    with new_export(destination, overwrite, last=ADAPTER_CONFIG if adapter else "config.json") as folder:
        if adapter:
            return export_adapter(folder, location(destination).resolve(), source, checkpoint, dtype)
        source.description.as_exported().write(folder, source.tokenizer(), dtype)
        with on_disk(stored_shapes(checkpoint, source.architecture), folder, dtype) as arrays:
            weights = lazily_merged(read_stored(checkpoint, *arrays), lora_of(checkpoint))
            write_weights(folder, source.architecture, unflatten_dict(weights), dtype)
        _warn_of_a_replaced_tokenizer(folder, source.architecture.model_type)
    return source.name


def _warn_of_a_replaced_tokenizer(folder: Path, model_type: str) -> None:
    kind = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class"))
    if model_type == "qwen2" and not kind.startswith("Qwen2"):
        warnings.warn(
            "transformers 5's AutoTokenizer takes any qwen2 model's tokenizer for Qwen's own, and this one is not; "
            "load it with PreTrainedTokenizerFast.from_pretrained.",
            stacklevel=2,
        )
