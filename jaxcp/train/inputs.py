"""Opens the model and the data that a config names, and decides how a resumed run goes on if they have changed.

A checkpoint stores the *settings* from `settings_of`. They state what the run does, and not how its config spells that.
"""

import contextlib
import os
from dataclasses import replace

from jaxcp._arrays import ceil_div
from jaxcp._errors import InputError
from jaxcp._terminal import say
from jaxcp.data.batches import Start
from jaxcp.data.cache import RULES
from jaxcp.data.config import STANDARD_LIBRARY
from jaxcp.data.dataset import HELD_OUT, Dataset, Sources
from jaxcp.data.prompt_set import PromptSet
from jaxcp.hf.repository import is_run
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.kernels.cards import Device
from jaxcp.models.architecture import Architecture
from jaxcp.models.context_extension import lengthened, rescaled
from jaxcp.models.decoder import Decoder
from jaxcp.models.lora import ContinuedLora
from jaxcp.models.parsing import is_file_of_sizes
from jaxcp.objectives import Objective
from jaxcp.objectives.fingerprint import fingerprint
from jaxcp.parallel.batch import sample_slots
from jaxcp.runs.checkpoint import Checkpoint, DamagedError
from jaxcp.runs.folder import DIGESTS, checkpoints_of
from jaxcp.runs.settings import Changes, Settings, changed_files, changes_between, changes_of_results, refuse_fixed
from jaxcp.runs.source import Source, checkpoint_of_run, lora_of, model_of_run, open_source
from jaxcp.storage.files import is_url, location
from jaxcp.train.config import Config, with_dtype, with_dtype_for, with_overrides
from jaxcp.train.custom_optimizer import CustomOptimizer
from jaxcp.train.layouts import balancing_of
from jaxcp.train.record import as_first_written
from jaxcp.train.rows import purpose_of
from jaxcp.train.teacher import LoadedTeacher, shared_tokenizer

_SECTIONS = "model.", "parallel.", "train."
_LEFT_OUT = {
    "train.stop_after",  # it changes no result
    "train.compile_cache",  # it changes no result
    "train.remat",  # it changes no result, and `auto` may choose anew at each start
    "train.expert_balancing",  # it is stored as resolved, and only if the run trains routers
    "model.mtp_depth",  # the architecture has it
    "architecture.max_position_embeddings",  # it follows data.seq_len, and changes no result
}
# The other keys under `data` are covered by the tokens' fingerprint, or do not affect the batches.
_SHAPE_BATCHES = "seq_len", "batch_size", "packing", "long_documents", "document_mask"
_KEEP_THE_ORDER = {"data.batch_size", "data.document_mask"}  # a change to any other gives other rows
_DEPEND_ON_RULES = {"data.files", "data.held_out.records", "data.long_documents", "data.whole_samples"}


def source_of(config: Config) -> Source:
    """A resumed run reads its own folder, so it works even if the hub is down or its source has been deleted."""
    if not is_file_of_sizes(config.model.source) and checkpoints_of(config.output_dir):
        lora = None
        if checkpoint := _newest_readable(config):
            present = _model_settings(as_first_written(config))
            refuse_fixed(changes_between(checkpoint.metadata()["settings"], present), config.output_dir)
            lora = lora_of(checkpoint)
        source = replace(model_of_run(config.output_dir), lora=lora)
        architecture = source.architecture
    else:
        model = config.model
        source = open_source(model.source, model.step, model.revision, keeps_adapter=config.lora is not None)
        architecture = rescaled(source.architecture, config.model)
        _note_differences(source, architecture, config.data.seq_len)
    if config.model.mtp_depth is not None:
        architecture = architecture.changed(mtp_depth=config.model.mtp_depth)
    return source.with_architecture(lengthened(architecture, config.data.seq_len))


def with_adapter_of(config: Config, source: Source) -> Config:
    """If the source is an adapter that PEFT wrote, the `lora` section comes to describe it."""
    if not (config.lora and isinstance(source.lora, ContinuedLora)):
        return config
    layers = Decoder.blank(source.architecture).layers
    return config.model_copy(update={"lora": source.lora.under(config.lora, layers, source.architecture.tensor_names)})


def _note_differences(source: Source, architecture: Architecture, length: int) -> None:
    known = architecture.max_position_embeddings
    if source.read_weights and architecture.is_past_its_context(length):
        say(f"note: data.seq_len={length} is past the model's {known} tokens; model.rope_scaling extends its context.")
    if rates := [f"{key}={rate}" for key, rate in source.description.config.items() if key.endswith("_pdrop") and rate]:
        say(f"note: jaxcp trains with no dropout, so the model's {', '.join(rates)} are not applied.")


def _newest_readable(config: Config) -> Checkpoint | None:
    for checkpoint in checkpoints_of(config.output_dir):
        with contextlib.suppress(DamagedError):
            checkpoint.metadata()
            return checkpoint
    return None


def with_dtype_of_run(config: Config, device: Device) -> Config:
    """Turns `train.dtype=auto` into the type of the run in `output_dir`, or for a new run into the device's type."""
    new = with_dtype_for(config, device)
    if config.train.dtype != "auto" or not (checkpoint := _newest_readable(config)):
        return new
    if (dtype := checkpoint.metadata()["settings"]["train.dtype"]) != new.train.dtype:
        say(
            f"note: the type is {dtype}, as in the run in {config.output_dir}. "
            f"A run in a new output_dir would take {new.train.dtype}."
        )
    return with_dtype(config, dtype)


def dataset_of(
    config: Config, source: Source, files: Sources, objective: Objective | None = None, teacher: Source | None = None
) -> Dataset:
    if config.objective.samples_answers:
        return _prompt_set_of(config, source, files, objective, teacher)
    checkpoint = _newest_readable(config)
    if checkpoint is None and _lacks_data(config, files):
        raise _lack_of_data(config)
    tokenizer = _tokenizer_of(config, source, teacher)
    may_share = config.data.share_prefixes == "auto" and config.data.document_mask
    sharing = with_sharing(config) if may_share else config
    purpose = purpose_of(sharing, source.architecture, objective, teacher.architecture if teacher else None)
    dataset = Dataset(config.data, files, tokenizer, _vocab_size_of(source, teacher), purpose)
    if checkpoint is not None:
        saved = checkpoint.metadata()["settings"]
        changes = _changes(saved, _data_settings(config, dataset), dataset)
        if "data.files" in changes and _lacks_data(config, files):
            raise _lack_of_data(config)
        dataset.start = _data_start(checkpoint.step, saved, changes, config)
    return dataset


def _tokenizer_of(config: Config, source: Source, teacher: Source | None) -> Tokenizer:
    if teacher:
        return shared_tokenizer(config.data, source, teacher)
    return source.tokenizer(config.data.tokenizer, config.data.chat_template)


def _vocab_size_of(source: Source, teacher: Source | None) -> int:
    """A record may hold only the ids that both models have."""
    return min(each.architecture.vocab_size for each in (source, teacher) if each)


def _prompt_set_of(
    config: Config, source: Source, files: Sources, objective: Objective | None, teacher: Source | None
) -> PromptSet:
    """If a resume changes the objective or the prompts, a new round begins. Other prompts also begin a new epoch."""
    if config.data.files is None and "data.files" in files:
        reason = config.objective.reason_to_sample
        raise InputError(f"data.files is missing, but {reason} needs prompts; name the files that hold them.")
    purpose = purpose_of(config, source.architecture, objective, teacher.architecture if teacher else None)
    tokenizer = _tokenizer_of(config, source, teacher)
    prompts = PromptSet(config.data, files, tokenizer, _vocab_size_of(source, teacher), purpose, config.objective)
    if checkpoint := _newest_readable(config):
        saved = checkpoint.metadata()["settings"]
        start = Start(**saved["data_start"])
        has_sampled = "objective.prompts_per_step" in saved
        is_other_data = not has_sampled or changes_between(saved, _data_settings(config, prompts))
        if not (is_other_data or changes_between(saved, config.objective.as_settings())):
            prompts.start = start
        elif config.checkpoint.allow_changes and is_other_data:
            prompts.start = Start(checkpoint.step)
        elif config.checkpoint.allow_changes:
            steps = saved.get("objective.steps_per_generation", 1)  # only GRPO has rounds of several steps
            iterations = saved.get("objective.num_iterations", 1)
            rounds = ceil_div(start.steps_before(checkpoint.step + 1), steps * iterations)
            prompts.start = Start(checkpoint.step, start.row + rounds * steps * saved["objective.prompts_per_step"])
    return prompts


def _lacks_data(config: Config, files: Sources) -> bool:
    """The default data is only for fresh weights, and for a run that was itself trained on it."""
    name = config.model.source
    if config.data.files is not None or "data.files" not in files or is_file_of_sizes(name):
        return False
    if not is_run(name):
        return True
    metadata = checkpoint_of_run(name, None).metadata()
    data = metadata.get("config", {}).get("data", {})
    return bool(data.get("files") or data.get("sources")) or metadata["settings"]["data.files"] is None


def _lack_of_data(config: Config) -> InputError:
    return InputError(
        f"data.files is missing, but model.source={config.model.source!r} is a trained model; name the files to train "
        f"it on. To try it on the source of Python's standard library, set data.files={STANDARD_LIBRARY}."
    )


def with_sharing(config: Config) -> Config:
    return with_overrides(config, ["data.share_prefixes=true"])


def settings_of(
    config: Config,
    architecture: Architecture,
    dataset: Dataset,
    objective: Objective | None,
    optimizer: CustomOptimizer | None,
    teacher: LoadedTeacher | None,
) -> Settings:
    """Returns what a checkpoint stores of the settings. All processes must call it together.

    Data files and a teacher may move, so the settings hold their digests and not their paths.
    """
    sections = _SECTIONS if optimizer else (*_SECTIONS, "optimizer.")
    given = {key: value for key, value in config.flat().items() if key.startswith(sections)}
    given |= {f"architecture.{key}": value for key, value in architecture.as_json().items()}
    settings = {key: value for key, value in given.items() if key not in _LEFT_OUT}
    settings |= config.objective.as_settings()
    settings |= _model_settings(config)
    settings |= balancing_settings(config, architecture)
    settings |= _data_settings(config, dataset)
    if objective:
        settings |= _objective_settings(objective, config)
    if optimizer:
        settings |= optimizer.as_settings()
    if teacher:
        settings |= teacher.settings()
    uses_reference = bool(dataset.purpose.objective and dataset.purpose.objective.uses_reference)
    held_out = dataset.parts.get(HELD_OUT)
    return settings | {
        "objective.uses_reference": uses_reference,
        "lora": config.lora and config.lora.as_settings(),
        "base.dtype": config.train.dtype if config.lora or uses_reference else None,
        "held_out": held_out and held_out.cache.fingerprint,
        "data_start": dataset.start._asdict(),
        "rules": RULES,
    }


def _model_settings(config: Config) -> Settings:
    source = config.model.source
    normal = source.rstrip("/") if is_url(source) else os.path.normpath(source)
    rope = config.model.rope_scaling
    theta = {"rope_theta": rope.rope_theta} if rope and rope.rope_theta else {}
    return {
        "model.source": None if is_file_of_sizes(source) else normal,
        "model.revision": config.model.revision,
        "model.step": config.model.step,
        "model.rope_scaling": rope and rope.as_json() | theta,
    }


def balancing_settings(config: Config, architecture: Architecture) -> Settings:
    if config.lora or not architecture.expert_layers:
        return {}
    balancing = balancing_of(config, architecture)
    return {"train.expert_balancing": balancing.strength, "train.expert_balancing_is_pooled": balancing.is_pooled}


def _data_settings(config: Config, dataset: Dataset) -> Settings:
    """Returns everything that decides the batches."""
    data = dataset.config
    of_records = {
        "seed": config.seed,
        "data.weights": [float(f"{share:.9g}") for share in data.shares],
        "data.tokenizer": dataset.tokenizer.digest,
        "data.held_out.share": data.held_out and data.held_out.share,
        "data.held_out.records": dataset.split and dataset.split.fingerprint,
    }
    if isinstance(dataset, PromptSet):  # the rows' sizes change no result
        return of_records | {"data.files": [prompts.fingerprint for prompts in dataset.prompts] or None}
    is_by_turn = data.share_prefixes == "auto" and dataset.purpose.sharing is not None
    # Only these samples could be cut, if they were packed as the documents of a plain run are.
    could_be_cut = any(
        part.cache.corpus.has_turns or (data.packing == "concatenate" and not part.has_prompt.all())
        for part in dataset.training
    )
    return of_records | {
        **{f"data.{key}": getattr(data, key) for key in _SHAPE_BATCHES},
        "data.files": [part.cache.fingerprint for part in dataset.training] or None,
        "data.share_prefixes": "turns" if is_by_turn else data.share_prefixes is True,
        "data.whole_samples": dataset.purpose.objective is not None and could_be_cut,
    }


def _objective_settings(objective: Objective, config: Config) -> Settings:
    """The fingerprint is taken at the config's sizes, which no layout changes."""
    rows = config.data.batch_size
    length = config.data.seq_len
    return {
        "objective.name": "custom",
        "objective.function": getattr(objective.function, "__name__", type(objective.function).__name__),
        "objective.temperature": objective.temperature,
        "objective.fingerprint": fingerprint(objective, entries=rows * length, samples=rows * sample_slots(length)),
    }


def accepted_changes(saved: Settings, config: Config, present: Settings, dataset: Dataset) -> list[str]:
    """Lists the changes that a resume follows, and refuses it if there are others."""
    changes = _changes(saved, present, dataset)
    refuse_fixed(changes, config.output_dir)
    refused = changes_of_results(changes, present)
    if refused and not config.checkpoint.allow_changes:
        reasons = "".join(f"{reason} " for reason in _reasons(saved, refused, config, dataset))
        raise InputError(
            f"output_dir={config.output_dir!r} holds another run: {', '.join(refused.values())}. {reasons}Undo the "
            "change, set output_dir to a new folder, or set checkpoint.allow_changes=true to go on from its "
            "checkpoint with it."
        )
    return list(changes.values())


def _changes(saved: Settings, present: Settings, dataset: Dataset) -> Changes:
    changes = changes_between(saved, present)
    # On plain texts `auto` gives the batches of `split`.
    only_texts = not any(part.has_prompt.any() for part in dataset.training)
    if only_texts and saved.get("data.long_documents") == "split" and present.get("data.long_documents") == "auto":
        del changes["data.long_documents"]
    return changes


def _reasons(saved: Settings, changes: Changes, config: Config, dataset: Dataset) -> list[str]:
    """Explains, in sentences, the changes that a look at the config may not."""
    reasons = []
    digests = location(config.output_dir) / DIGESTS
    if "data.files" in changes and (named := changed_files(digests, dataset.file_digests())):
        reasons += named
    elif saved["rules"] != RULES and _DEPEND_ON_RULES & changes.keys():
        reasons.append("The run began with an earlier jaxcp, which made other batches of some records.")
    elif "data.files" in changes:
        reasons.append("No file's content is new, so their order, the column, the tokenizer or its template differs.")
    if config.train.expert_balancing is None and any(key.startswith("train.expert_balancing") for key in changes):
        reasons.append(
            "By default, the experts of a pretrained model are balanced only as transformers balances them; "
            f"train.expert_balancing={saved['train.expert_balancing']} goes on as before."
        )
    return reasons


def _data_start(step: int, saved: Settings, changes: Changes, config: Config) -> Start:
    """Returns where the data of a resumed run starts. Other rows begin an epoch of their own, so none is skipped."""
    start = Start(**saved["data_start"])
    if not changes:
        return start
    if not config.checkpoint.allow_changes:  # the trainer refuses this, and the other commands describe a new run
        return Start()
    if _KEEP_THE_ORDER.issuperset(changes):
        return Start(step, start.position(step + 1, saved["data.batch_size"]))
    return Start(step, 0)
