"""Opens the model and the data that a config names. A resumed run takes some of both from its own folder."""

import contextlib
from typing import Any

from jaxcp._errors import InputError
from jaxcp._terminal import say
from jaxcp.data.config import STANDARD_LIBRARY
from jaxcp.data.dataset import Dataset, Sources
from jaxcp.hf.repository import is_run
from jaxcp.models.architecture import Architecture
from jaxcp.models.context_extension import lengthened, rescaled
from jaxcp.models.parsing import is_file_of_sizes
from jaxcp.objectives import Objective
from jaxcp.runs.checkpoint import Checkpoint, DamagedError
from jaxcp.runs.folder import checkpoints_of
from jaxcp.runs.source import Source, checkpoint_of_run, model_of_run, open_source
from jaxcp.train.config import Config, with_dtype, with_dtype_for, with_overrides
from jaxcp.train.layouts import purpose_of
from jaxcp.train.settings import data_changes, data_start, refuse_another_model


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
    return {} if checkpoints_of(config.output_dir) else None


def _newest_readable(config: Config) -> Checkpoint | None:
    for checkpoint in checkpoints_of(config.output_dir):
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
    purpose = purpose_of(_sharing(config) if may_share else config, source.architecture, own)
    dataset = Dataset(config.data, files, tokenizer, source.architecture.vocab_size, purpose)
    if checkpoint is not None:
        saved = checkpoint.metadata()["settings"]
        changes = data_changes(saved, config, dataset)
        if "data.files" in changes and _lacks_data(config):
            raise _lack_of_data(config)
        dataset.start = data_start(checkpoint.step, saved, changes, config)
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


def with_sharing_of(config: Config, dataset: Dataset) -> Config:
    """Turns `data.share_prefixes=auto` into whether the data's rows hold trees, which the layout must know."""
    return _sharing(config) if config.data.share_prefixes == "auto" and dataset.purpose.sharing else config


def _sharing(config: Config) -> Config:
    return with_overrides(config, ["data.share_prefixes=true"])
