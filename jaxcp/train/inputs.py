"""Opens the model and the data that a config names, and checks them against those of a run that is being resumed.

Each checkpoint stores the settings that decide the run's results. A resume that changes them is refused, unless
`checkpoint.allow_changes` is set. Some settings, such as the model's sizes, can never change.
"""

import contextlib
import os
from collections.abc import Collection
from typing import Any

from jaxcp._errors import InputError
from jaxcp._files import Location, is_url, location, read_json
from jaxcp._terminal import say
from jaxcp.data.batches import Start
from jaxcp.data.cache import RULES
from jaxcp.data.config import STANDARD_LIBRARY
from jaxcp.data.dataset import HELD_OUT, Dataset, Sources
from jaxcp.hf.repository import is_run
from jaxcp.models.architecture import Architecture
from jaxcp.models.context_extension import lengthened, rescaled
from jaxcp.objectives import Objective
from jaxcp.objectives.fingerprint import fingerprint
from jaxcp.parallel.batch import sample_slots
from jaxcp.train.checkpoint import Checkpoint, DamagedError, checkpoints_in
from jaxcp.train.config import Config, with_dtype, with_dtype_for, with_overrides
from jaxcp.train.folder import CHECKPOINTS, DIGESTS
from jaxcp.train.layouts import purpose_of
from jaxcp.train.source import Source, checkpoint_of_run, is_file_of_sizes, model_of_run, open_source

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
    "data.whole_samples": "The run began with an earlier jaxcp, which cut an objective's samples at the end of a row.",
}
_OTHER_OBJECTIVE = "another objective (its code, a value that it uses, or the version of JAX has changed)"
_FILES_NAMED = 3


def source_of(config: Config) -> Source:
    """A resumed run reads its own folder, so it works even if the hub is down or its source has been deleted."""
    if not is_file_of_sizes(config.model.source) and _continues_its_own_model(config):
        source = model_of_run(config.output_dir)
        architecture = source.architecture
    else:
        source = open_source(config.model.source, revision=config.model.revision)
        architecture = rescaled(source.architecture, config.model)
        _note_differences(source, architecture, config.data.seq_len)
    if config.model.mtp_depth is not None:
        architecture = architecture.changed(mtp_depth=config.model.mtp_depth)
    return source.with_architecture(lengthened(architecture, config.data.seq_len))


def _note_differences(source: Source, architecture: Architecture, length: int) -> None:
    known = architecture.max_position_embeddings
    is_dynamic = architecture.scaling and architecture.scaling.rope_type == "dynamic"
    if source.read_weights and architecture.rotary_dim and length > known and not is_dynamic:
        say(f"note: data.seq_len={length} is past the model's {known} tokens; model.rope_scaling extends its context.")
    if rates := [f"{key}={rate}" for key, rate in source.description.config.items() if key.endswith("_pdrop") and rate]:
        say(f"note: jaxcp trains with no dropout, so the model's {', '.join(rates)} are not applied.")


def _continues_its_own_model(config: Config) -> bool:
    if saved := _saved_settings(config):
        refuse_another_model(saved, config)
    return saved is not None


def _saved_settings(config: Config) -> dict[str, Any] | None:
    """Returns the settings of the run in `output_dir`: None without a checkpoint, and `{}` if all are damaged."""
    if checkpoint := _newest_readable(config):
        return checkpoint.metadata()["settings"]
    return {} if checkpoints_in(location(config.output_dir) / CHECKPOINTS) else None


def _newest_readable(config: Config) -> Checkpoint | None:
    for checkpoint in checkpoints_in(location(config.output_dir) / CHECKPOINTS):
        with contextlib.suppress(DamagedError):
            checkpoint.metadata()
            return checkpoint
    return None


def with_dtype_of_run(config: Config, device: Any) -> Config:
    """Turns `train.dtype=auto` into the type of the run in `output_dir`, or for a new run into the device's type."""
    new = with_dtype_for(config, device)
    saved = _saved_settings(config) if config.train.dtype == "auto" else None
    if not saved or saved["train.dtype"] == new.train.dtype:
        return new
    say(
        f"note: the type is {saved['train.dtype']}, as in the run in {config.output_dir}. "
        f"A run in a new output_dir would take {new.train.dtype}."
    )
    return with_dtype(config, saved["train.dtype"])


def dataset_of(config: Config, source: Source, files: Sources, own: Objective | None = None) -> Dataset:
    checkpoint = _newest_readable(config)
    if checkpoint is None and _lacks_data(config):
        raise _lack_of_data(config)
    tokenizer = source.tokenizer(config.data.tokenizer, config.data.chat_template)
    may_share = config.data.share_prefixes == "auto" and config.data.document_mask
    purpose = purpose_of(
        with_overrides(config, ["data.share_prefixes=true"]) if may_share else config, source.architecture, own
    )
    dataset = Dataset(config.data, files, tokenizer, source.architecture.vocab_size, purpose)
    if checkpoint is not None:
        saved = _with_present_defaults(checkpoint.metadata()["settings"], dataset)
        changes = _changes(saved, _data_settings(config, dataset))
        if "data.files" in changes and _lacks_data(config):
            raise _lack_of_data(config)
        dataset.start = _start_after(checkpoint.step, saved, changes, config)
    return dataset


def _lacks_data(config: Config) -> bool:
    """The default data is only for fresh weights, and for a run that was itself trained on it."""
    name = config.model.source
    if config.data.files is not None or config.data.sources or is_file_of_sizes(name):
        return False
    if not is_run(name):
        return True
    data = checkpoint_of_run(name, None).metadata().get("config", {}).get("data", {})
    return bool(data.get("files") or data.get("sources"))


def _lack_of_data(config: Config) -> InputError:
    return InputError(
        f"data.files is missing, but model.source={config.model.source!r} is a trained model; name the files to train "
        f"it on. To try it on the source of Python's standard library, set data.files={STANDARD_LIBRARY}."
    )


def _start_after(step: int, saved: dict[str, Any], changes: Collection[str], config: Config) -> Start:
    """Returns where the data of a resumed run starts. Other rows begin an epoch of their own, so none is skipped."""
    start = Start(*saved.get("data_start", ()))
    if not changes:
        return start
    if not config.checkpoint.allow_changes:  # the trainer refuses this, and the other commands describe a new run
        return Start()
    if _KEEP_THE_ORDER.issuperset(changes):
        return Start(step, start.position(step + 1, saved["data.batch_size"]))
    return Start(step, 0)


def with_sharing_of(config: Config, dataset: Dataset) -> Config:
    """Turns `data.share_prefixes=auto` into whether the data's rows hold trees, which the layout must know."""
    if config.data.share_prefixes != "auto" or not dataset.purpose.sharing:
        return config
    return with_overrides(config, ["data.share_prefixes=true"])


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
    may_have_cut = bool(dataset.purpose.objective) and data.packing == "concatenate"
    section = data.model_dump(include=_SHAPE_BATCHES) | {
        "files": "; ".join(part.cache.fingerprint for part in dataset.training),
        "weights": [f"{share:.9g}" for share in data.shares],
        "tokenizer": dataset.tokenizer.fingerprint,
        "held_out.share": data.held_out and data.held_out.share,
        "held_out.records": dataset.split and dataset.split.fingerprint,
        "share_prefixes": "turns" if is_by_turn else data.share_prefixes is True,
        "whole_samples": may_have_cut and not all(part.has_prompt.all() for part in dataset.training),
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
    changes = _changes(_with_present_defaults(saved, dataset), present)
    _refuse_fixed(changes, config)
    refused = [text for key, text in changes.items() if key.startswith(_MATHEMATICS)]
    # Such a schedule does not depend on the run's length.
    if config.optimizer.decay == "constant" and config.optimizer.warmup_ratio is None:
        refused = [text for text in refused if not text.startswith("train.steps")]
    if refused and not config.checkpoint.allow_changes:
        files = _why_batches_differ(saved, changes, config, dataset)
        raise InputError(
            f"output_dir={config.output_dir!r} holds another run: {', '.join(refused)}. {files}Undo the change, set "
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
