"""Writes a run as a Hugging Face folder, or its LoRA adapters as PEFT's.

An adapter's folder names the model that it was trained on. That model is the run's `model.source`, or the base of
that source if the run continued an adapter. If PEFT cannot load it, or it no longer equals the run's frozen base, the
frozen base is written into the folder too.
"""

import warnings
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from jaxcp._errors import InputError, UnreachableError
from jaxcp.hf.adapters.writing import BaseModel, check_adapter, write_adapter
from jaxcp.hf.export import BASE_FOLDER, new_export, write_tensors, write_weights
from jaxcp.hf.repository import ADAPTER_CONFIG, GENERATION_CONFIG, is_run, open_repository
from jaxcp.hf.stored import StoredModel, open_stored
from jaxcp.hf.tensors import Tensor
from jaxcp.hf.tokenizer import tokenizer_in
from jaxcp.hf.weights import HEAD, TensorMap, checked_tensors, holds_weights, named_tensors
from jaxcp.models.architecture import Architecture
from jaxcp.models.context_extension import StepChoice
from jaxcp.models.decoder import Weights
from jaxcp.models.lora import is_of_adapter, lazily_merged, overlaid, select
from jaxcp.models.parsing import is_file_of_sizes
from jaxcp.runs.card import write_card, write_card_of_merge
from jaxcp.runs.checkpoint import Checkpoint
from jaxcp.runs.folder import MODEL
from jaxcp.runs.history import Choice, Origin, history_of, origin_of
from jaxcp.runs.source import Source, checkpoint_of_run, lora_of, on_host, open_run, read_stored, stored_shapes
from jaxcp.runs.streaming import on_disk
from jaxcp.storage.files import Location, is_url, location, read_json, write_json

# A run may change these keys of its source's config, and no logit depends on them.
_WITHOUT_EFFECT = "max_position_embeddings", "mtp_depth", "bos_token_id", "eos_token_id", "output_router_logits"


class _NotTheBaseError(InputError):
    """PEFT would not get the run's frozen base from its `model.source`."""


def export(
    run: str,
    destination: str,
    step: StepChoice = None,
    dtype: str = "float32",
    overwrite: bool = False,
    adapter: bool = False,
) -> str:
    """Returns a description of what was exported."""
    if step is None and not is_run(run) and _is_adapter(run):
        return _export_merged_adapter(open_stored(run), destination, dtype, overwrite, adapter)
    checkpoint = checkpoint_of_run(run, step)
    source = open_run(run, checkpoint.step)
    if str(location(run).resolve() / MODEL) == str(location(destination).resolve()):
        raise InputError(f"{destination!r} is a part of the run; export to another folder.")
    with new_export(destination, overwrite, last=ADAPTER_CONFIG if adapter else "config.json") as folder:
        if adapter:
            origin = history_of(location(run), checkpoint).origin
            target = location(destination).resolve()
            description, base = _export_adapter(folder, target, source, origin, checkpoint, dtype)
            write_card(folder, location(run), checkpoint, dtype, base)
            return description
        source.description.as_exported().write(folder, source.tokenizer(), dtype)
        with on_disk(stored_shapes(checkpoint, source.architecture), folder, dtype) as arrays:
            weights = lazily_merged(read_stored(checkpoint, *arrays), lora_of(checkpoint))
            write_weights(folder, source.architecture, unflatten_dict(weights), dtype)
        write_card(folder, location(run), checkpoint, dtype)
        _warn_of_a_replaced_tokenizer(folder, source.architecture.model_type)
    return source.name


def _is_adapter(name: str) -> bool:
    try:
        return bool(open_repository(name).fetch([ADAPTER_CONFIG]))
    except (InputError, UnreachableError) as error:
        raise type(error)(f"{name!r} is not a run, and no adapter can be opened there: {error}") from None


def _export_merged_adapter(stored: StoredModel, destination: str, dtype: str, overwrite: bool, adapter: bool) -> str:
    """Writes the model that a PEFT adapter makes of its base."""
    name = stored.files.name
    if adapter:
        raise InputError(f"{name!r} is an adapter already; export it without --adapter, to merge it into its base.")
    if _is_stored_in(stored, location(destination).resolve()):
        raise InputError(f"{destination!r} holds the adapter {name!r} or its base; export to another folder.")
    source = Source(name, stored.description(), stored.files, stored.read_weights)
    with new_export(destination, overwrite) as folder:
        source.description.as_exported().write(folder, tokenizer_in(stored.files), dtype)
        write_tensors(folder, checked_tensors(stored.architecture, stored.tensors(), name), dtype)
        write_card_of_merge(folder, origin_of(Choice(source=name), source), dtype)
    return f"{name}, merged into its base,"


def _is_stored_in(stored: StoredModel, folder: Location) -> bool:
    """Whether replacing the folder would delete the model's files, or those of its base."""
    files = stored.files
    path = location(files.name) if is_url(files.name) else files.folder.resolve()
    return f"{path}/".startswith(f"{folder}/") or bool(stored.base and _is_stored_in(stored.base, folder))


def _warn_of_a_replaced_tokenizer(folder: Path, model_type: str) -> None:
    kind = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class"))
    if model_type == "qwen2" and not kind.startswith("Qwen2"):
        warnings.warn(
            "transformers 5's AutoTokenizer takes any qwen2 model's tokenizer for Qwen's own, and this one is not; "
            "load it with PreTrainedTokenizerFast.from_pretrained.",
            stacklevel=2,
        )


def _export_adapter(
    folder: Path, destination: Location, run: Source, origin: Origin, checkpoint: Checkpoint, dtype: str
) -> tuple[str, BaseModel]:
    """Fills `folder`, which will become `destination`. It returns a description of what that holds, and its base."""
    if (lora := lora_of(checkpoint)) is None:
        raise InputError(f"{run.name} trained all weights, so it has no adapters; export it without --adapter.")
    trained_shapes, base_shapes = stored_shapes(checkpoint, run.architecture)
    check_adapter(run.architecture, trained_shapes)
    trained = checkpoint.weights(on_host(trained_shapes))
    description = f"the adapters of {run.name}"

    with on_disk(base_shapes, folder, dtype) as empty:
        weights = overlaid(checkpoint.base(empty), trained)
        plain = select(weights, lambda path: path[0] != "mtp" and not is_of_adapter(path))
        try:
            base = _checked_source(origin.base or origin.located().exact, destination, run, plain, trained)
        except (InputError, UnreachableError) as error:
            _write_base(folder / BASE_FOLDER, run, plain, dtype)
            base = BaseModel(str(destination / BASE_FOLDER))
            description += f", and their base in the folder {BASE_FOLDER} (since {str(error).partition(';')[0]}),"
        write_adapter(folder, run.architecture, lora, weights, dtype, base)

    tokenizer = run.tokenizer()
    tokenizer.save(folder, run.architecture.max_position_embeddings)
    write_json(folder / GENERATION_CONFIG, run.description.generation_config(tokenizer))
    return description, base


def _checked_source(model: Choice, destination: Location, run: Source, plain: Weights, trained: Weights) -> BaseModel:
    """Returns how PEFT finds the model that the run began from, or raises the reason that it cannot serve.

    `plain` are the run's weights without the adapters. PEFT replaces those of them that are in `trained`.
    """
    name = model.source
    if is_file_of_sizes(name):
        raise _NotTheBaseError("the run began with fresh weights")
    if is_url(name) or is_run(name):
        raise _NotTheBaseError(f"PEFT cannot load {name!r}, which is a run or a URL")
    stored = open_stored(name, model.revision)
    files = stored.files
    if stored.adapter:
        raise _NotTheBaseError(f"PEFT cannot put an adapter on {name!r}, which is an adapter itself")
    if _is_stored_in(stored, destination):
        raise _NotTheBaseError(f"this export replaces {name!r}")

    architecture = _as_peft_changes_it(stored.architecture, run, trained)
    found = _mathematics(architecture)
    wanted = _mathematics(run.architecture)
    if changed := [key for key in wanted if found.get(key) != wanted[key]]:
        raise _NotTheBaseError(f"{name!r} has another {changed[0]} than the run")
    if not holds_weights(
        architecture, _with_tables(stored, architecture, trained), plain, name, except_for=flatten_dict(trained)
    ):
        raise _NotTheBaseError(f"{name!r} no longer has the weights that the run began with")
    return BaseModel(name if files.commit else str(files.folder.absolute()), files.commit, stored.config["model_type"])


def _as_peft_changes_it(base: Architecture, run: Source, trained: Weights) -> Architecture:
    """PEFT unties a head from an embedding that it replaces, and grows both to the size of the adapter's tokenizer."""
    wanted = run.architecture
    tables = {"embed_tokens"} if wanted.tie_word_embeddings else {"embed_tokens", "lm_head"}
    is_grown = tables <= trained.keys() and base.vocab_size < wanted.vocab_size == run.tokenizer().size
    return base.changed(
        tie_word_embeddings=base.tie_word_embeddings and wanted.tie_word_embeddings,
        vocab_size=wanted.vocab_size if is_grown else base.vocab_size,
    )


def _with_tables(base: StoredModel, architecture: Architecture, trained: Weights) -> dict[str, Tensor]:
    """Returns the base's tensors, with the embedding and the head that `_as_peft_changes_it` describes."""
    tensors = base.tensors()
    embedding = tensors.get(TensorMap(architecture).embedding)
    if embedding and base.architecture.tie_word_embeddings and not architecture.tie_word_embeddings:
        tensors[HEAD] = embedding
    return tensors | named_tensors(architecture, select(trained, lambda path: path[0] in ("embed_tokens", "lm_head")))


def _mathematics(architecture: Architecture) -> dict[str, Any]:
    keys = {key: value for key, value in architecture.as_json().items() if key not in _WITHOUT_EFFECT}
    return keys | {"original length": architecture.fixed_rope_length}


def _write_base(folder: Path, run: Source, plain: Weights, dtype: str) -> None:
    folder.mkdir()
    description = run.description._replace(architecture=run.architecture.changed(mtp_depth=0))
    description.as_exported().write(folder, run.tokenizer(), dtype)
    write_weights(folder, description.architecture, unflatten_dict(lazily_merged(plain, None)), dtype)
