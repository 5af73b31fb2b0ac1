"""Writes an export's model card, which says what the exported step was trained from, and how.

A card gets published. So of a path it gives only the last part, and it never gives a bucket's or a home folder's name.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from jaxcp._version import VERSION
from jaxcp.data.config import STANDARD_LIBRARY
from jaxcp.hf.adapters.writing import BaseModel
from jaxcp.hf.export import BASE_FOLDER
from jaxcp.hf.repository import MODEL_CARD
from jaxcp.runs.checkpoint import Checkpoint
from jaxcp.runs.folder import METRICS
from jaxcp.runs.history import Choice, History, Origin, Stage, history_of
from jaxcp.runs.settings import Settings
from jaxcp.storage.files import Location, is_url, reaching
from jaxcp.storage.signed import SIGNATURE, signed

_NAMES_SHOWN = 8
_TAGS = {"dpo": "dpo", "grpo": "grpo", "distill": "distillation"}
_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon", "sgd": "SGD"}
_DECAYS = {
    "cosine": "a cosine decay",
    "linear": "a linear decay",
    "wsd": "a final linear decay",
    "constant": "no decay of that rate",
}
_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)", re.ASCII)


class _Progress(NamedTuple):
    """What `metrics.jsonl` says of the steps up to the exported one."""

    tokens: int | None  # those with a loss, or None if some steps are missing from the file
    skipped: int
    scored: dict[str, Any] | None  # the last line with a held-out loss


def write_card(folder: Path, run: Location, checkpoint: Checkpoint, dtype: str, base: BaseModel | None = None) -> None:
    """An adapter has a `base`. Call it once the other files are in the folder."""
    history = history_of(run, checkpoint)
    settings = checkpoint.metadata()["settings"]
    progress = _progress(run, checkpoint)
    paragraphs = [
        "# A LoRA adapter trained with jaxcp" if base else "# A model trained with jaxcp",
        " ".join(_summary(history, settings, checkpoint.step, progress)),
        "## Training",
        *_stages(history, checkpoint.step),
        *_earlier_runs(history.origin),
        "## Files",
        " ".join(_files(folder, settings, dtype, base)),
    ]
    _write(folder, _front_matter(history, settings, base), paragraphs)


def write_card_of_merge(folder: Path, adapter: Origin, dtype: str) -> None:
    """Describes an export that merged a PEFT adapter into its base, with no training."""
    text = f"This model was made from {_origin(adapter)}. jaxcp {VERSION} merged the two, and wrote them in {dtype}."
    _write(folder, _keys_of_model(adapter.hub_id) | {"tags": ["jaxcp", "lora"]}, ["# A merged PEFT adapter", text])


def _write(folder: Path, keys: dict[str, Any], paragraphs: Sequence[str]) -> None:
    front_matter = yaml.safe_dump({key: value for key, value in keys.items() if value}, sort_keys=False)
    text = "\n\n".join([f"---\n{front_matter}---", *paragraphs, f"<!-- {SIGNATURE} -->\n"])
    (folder / MODEL_CARD).write_text(signed(text), "utf-8")


def _keys_of_model(hub_id: str | None, is_adapter: bool = False) -> dict[str, Any]:
    return {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": hub_id,
        "base_model_relation": hub_id and ("adapter" if is_adapter else "finetune"),
    }


def _front_matter(history: History, settings: Settings, base: BaseModel | None) -> dict[str, Any]:
    """The hub puts an adapter on its `base_model`, so there a mere ancestor does not count."""
    hub_id = history.origin.hub_id
    if base:
        hub_id = base.name if base.revision else None
    objectives = [stage.settings["objective.name"] for stage in history.stages]
    tags = ["jaxcp", *(_TAGS[name] for name in objectives if name in _TAGS), *(["lora"] if settings["lora"] else [])]
    datasets = [found[1] for stage in history.stages for entry in stage.files if (found := _DATASET.match(entry))]
    lists = {"datasets": list(dict.fromkeys(datasets)), "tags": list(dict.fromkeys(tags))}
    return _keys_of_model(hub_id, is_adapter=base is not None) | lists


def _progress(run: Location, checkpoint: Checkpoint) -> _Progress:
    steps = set()
    tokens = 0
    skipped = 0
    scored = None
    for line in _metrics(run):
        if line["step"] > checkpoint.step or line["step"] in steps:
            continue
        steps.add(line["step"])
        if line.get("skipped"):
            skipped += 1
        else:
            tokens += line["tokens"]
        if line.get("held_out_loss") is not None:
            scored = line
    loss = checkpoint.metadata().get("standing", {}).get("held_out_loss")
    if loss is not None and (scored is None or scored["step"] != checkpoint.step):
        scored = {"step": checkpoint.step, "held_out_loss": loss}
    return _Progress(tokens if len(steps) == checkpoint.step else None, skipped, scored)


def _metrics(run: Location) -> Iterator[dict[str, Any]]:
    """Passes over a line that is cut short, or that someone else wrote."""
    with reaching(run), contextlib.suppress(FileNotFoundError), (run / METRICS).open("rb") as file:
        for text in file:
            with contextlib.suppress(ValueError):
                match json.loads(text):
                    case {"step": int(), "tokens": int() | float()} as line:
                        yield line


def _summary(history: History, settings: Settings, step: int, progress: _Progress) -> Iterator[str]:
    kind = _code(settings["architecture.model_type"])
    yield f"This is step {step:,} of a run that trained a {kind} model. It began from {_origin(history.origin)}."
    if progress.tokens is not None:
        yield f"By then this run had trained on {round(progress.tokens):,} tokens, counting only those with a loss."
    if progress.skipped:
        yield f"It skipped {progress.skipped:,} of the steps, since they were not finite."
    if scored := progress.scored:
        name = "reward" if scored.get("held_out_reward") is not None else "loss"
        score = f"{scored[f'held_out_{name}']:.4f}"
        if scored["step"] == step:
            yield f"The held-out {name} at this step is {score}."
        else:
            yield f"This step was not scored. The held-out {name} at step {scored['step']:,} was {score}."
    yield from _rope(settings)


def _rope(settings: Settings) -> Iterator[str]:
    if scaling := settings.get("architecture.rope_scaling"):
        factor = f" with a factor of {scaling['factor']:g}" if scaling.get("factor") else ""
        length = scaling.get("original_max_position_embeddings")
        original = f", from an original length of {length:,} tokens" if length else ""
        yield f"It trained with the RoPE scaling {_code(scaling['rope_type'])}{factor}{original}."
    if theta := (settings.get("model.rope_scaling") or {}).get("rope_theta"):
        yield f"It set RoPE's theta to {theta:,.10g}."


def _origin(origin: Origin) -> str:
    exact = origin.exact
    if origin.kind == "fresh":
        return "fresh weights"
    if origin.kind == "run":
        step = f"step {exact.step:,} of " if isinstance(exact.step, int) else ""
        return f"{step}an earlier run{_named(exact)}"
    if origin.kind == "unknown":
        return f"a model{_named(exact)}"
    source = _stored("PEFT adapter" if origin.base else "model", exact, origin.kind == "hub")
    if origin.base:
        return f"{source}, which adapts {_stored('model', origin.base, bool(origin.base.revision))}"
    return source


def _stored(what: str, exact: Choice, is_on_hub: bool) -> str:
    if not is_on_hub:
        return f"the {what} in a folder{_named(exact)}"
    revision = f" at revision {_code(exact.revision)}" if exact.revision else ""
    return f"the Hugging Face hub's {what} {_code(exact.source)}{revision}"


def _named(exact: Choice) -> str:
    name = _public_name(exact.source)
    return f" named {_code(name)}" if name else ""


def _earlier_runs(origin: Origin) -> Iterator[str]:
    """Follows a chain of runs back to its start."""
    while origin.run:
        assert isinstance(origin.exact.step, int)
        yield f"## Before that: {_origin(origin)}"
        beginning = f"That run began from {_origin(origin.run.origin)}."
        yield " ".join([beginning, *_rope(origin.run.stages[-1].settings)])
        yield from _stages(origin.run, origin.exact.step)
        origin = origin.run.origin


def _stages(history: History, last_step: int) -> Iterator[str]:
    """Yields a paragraph for each stretch of steps that differs in what a card tells."""
    if (first := history.stages[0].first_step) > 1:
        yield f"{_steps(1, first - 1)} had other data or batches, of which the run keeps no record."
    groups = [(text, next(stages).first_step) for text, stages in groupby(history.stages, _stage)]
    ends = [start - 1 for _, start in groups[1:]] + [last_step]
    for (text, start), end in zip(groups, ends, strict=True):
        yield f"**{_steps(start, end)}.** {text}"


def _steps(first: int, last: int) -> str:
    return f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"


def _stage(stage: Stage) -> str:
    settings = stage.settings
    version = "The trainer was an earlier jaxcp, which recorded only the settings of the last of these steps."
    if stage.version:
        version = f"The trainer was jaxcp {stage.version}, with activations in {settings['train.dtype']}."
    return " ".join([*_objective(stage), *_data(stage), *_optimizer(settings), *_lora(settings), version])


def _objective(stage: Stage) -> Iterator[str]:
    keys = {key.removeprefix("objective."): x for key, x in stage.settings.items() if key.startswith("objective.")}
    match keys["name"]:
        case "next_token":
            yield "The objective was the cross-entropy of the next token."
        case "custom":
            yield f"The objective was a Python function named {_code(keys['function'])}."
        case "dpo":
            yield f"The objective was DPO, with a beta of {keys['beta']:g}."
        case "grpo":
            rewards = _listed([_code(entry.rpartition(":")[2]) for entry in keys["rewards"]])
            yield f"The objective was GRPO, with the loss {_code(keys['loss_type'])} and a beta of {keys['beta']:g}."
            yield f"The rewards came from {rewards}."
        case "distill":
            assert stage.teacher
            divergences = {0: "the forward KL", 1: "the reverse KL"}
            divergence = divergences.get(keys["beta"], f"a mixture of the two KLs with a beta of {keys['beta']:g}")
            yield f"The objective was distillation, by {divergence} at a temperature of {keys['temperature']:g}."
            if weight := keys.get("next_token_weight"):
                yield f"The cross-entropy of the next token had a weight of {weight:g}."
            yield f"The teacher was {_origin(stage.teacher)}."
            if stage.teacher.run and (ancestor := stage.teacher.hub_id):
                yield f"That descends from {_code(ancestor)}."
    if "data.seq_len" not in stage.settings:  # the run samples its own rows
        answers = f"{_count(keys['samples'], 'answer')} of up to {_count(keys['max_new_tokens'], 'token')}"
        yield f"The model trained on its own samples, with {answers} to each prompt."
        if not stage.has_records:
            yield f"A step had {_count(keys['prompts_per_step'], 'prompt')}."


def _data(stage: Stage) -> Iterator[str]:
    settings = stage.settings
    counts = settings["data.files"]
    if counts is None:
        yield "A program supplied the records."
    else:
        names = _listed(list(dict.fromkeys(map(_file, stage.files or [STANDARD_LIBRARY]))))
        totals = {unit: sum(each[unit] for each in counts) for unit in (counts or [{}])[0] if unit != "digest"}
        size = _listed([_count(total, unit.removesuffix("s")) for unit, total in totals.items()])
        data = f"{names}, with {size}" if totals else names
        if stage.has_records:
            yield f"A program supplied the records of some or all steps. The data of any others was {data}."
        else:
            yield f"The data was {data}."
    if share := settings["data.held_out.share"]:
        yield f"About {share * 100:g}% of it was held out."
    if length := settings.get("data.seq_len"):
        if stage.has_records:
            yield f"A row had {length:,} tokens."
        else:
            yield f"A step had {_count(settings['data.batch_size'], 'row')} of {length:,} tokens."


def _file(entry: str) -> str:
    if entry == STANDARD_LIBRARY:
        return "the source of Python's standard library"
    if found := _DATASET.match(entry):
        return f"the hub's data set {_code(found[1])}"
    name = _public_name(entry)
    return _code(name) if name else "the files in a folder"


def _optimizer(settings: Settings) -> Iterator[str]:
    keys = {key.removeprefix("optimizer."): x for key, x in settings.items() if key.startswith("optimizer.")}
    if keys["name"] not in _OPTIMIZERS:
        yield "The optimizer was an optax transformation that a program supplied."
        return
    parts = [f"a peak learning rate of {keys['learning_rate']:g}"]
    if keys["warmup_steps"]:
        parts.append(f"a warm-up of {_count(keys['warmup_steps'], 'step')}")
    if keys["warmup_ratio"]:
        parts.append(f"a warm-up over {keys['warmup_ratio'] * 100:g}% of {_count(settings['train.steps'], 'step')}")
    end = "" if keys["decay"] == "constant" else f" that ends at step {settings['train.steps']:,}"
    parts.append(_DECAYS[keys["decay"]] + end)
    if keys["weight_decay"]:
        parts.append(f"a weight decay of {keys['weight_decay']:g}")
    yield f"The optimizer was {_OPTIMIZERS[keys['name']]}, with {_listed(parts)}."


def _lora(settings: Settings) -> Iterator[str]:
    if lora := settings["lora"]:
        also = f" and the {_listed(lora['also_train'])}" if lora["also_train"] else ""
        trained = "went on training its source's LoRA adapters, most" if "layers" in lora else "trained LoRA adapters"
        yield f"It {trained} of rank {lora['rank']} and alpha {lora['alpha']:g}{also}."


def _files(folder: Path, settings: Settings, dtype: str, base: BaseModel | None) -> Iterator[str]:
    yield f"jaxcp {VERSION} exported the weights in {dtype}."
    if base is None:
        if settings["lora"]:
            yield "The adapters are merged into them."
    elif (folder / BASE_FOLDER).exists():
        yield f"PEFT loads them on the model in the folder `{BASE_FOLDER}` beside this card."
    else:
        yield "PEFT loads them on the model that `adapter_config.json` names."


def _public_name(path: str) -> str | None:
    """Returns the last part of a path or a URL, unless that names a bucket or a user."""
    parts = PurePosixPath(path).parts[2 if is_url(path) else 0 :]
    if not parts or parts[-1] in ("/", ".", "..", Path.home().name) or parts[-1].startswith("~"):
        return None
    return None if parts[-2:-1] in [("home",), ("Users",)] else parts[-1]


def _code(text: str) -> str:
    """Makes a Markdown code span on one line, which shows any text as it is."""
    line = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    longest = max(map(len, re.findall("`+", line)), default=0)
    fence = "`" * (longest + 1)
    return f"{fence} {line} {fence}" if longest else f"`{line}`"


def _count(number: int, unit: str) -> str:
    return f"{number:,} {unit}" + ("" if number == 1 else "s")


def _listed(names: Sequence[str]) -> str:
    if len(names) > _NAMES_SHOWN:
        names = [*names[:_NAMES_SHOWN], f"{len(names) - _NAMES_SHOWN:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
