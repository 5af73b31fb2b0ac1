"""Keeps a run's `config.yaml` and its history current, and lets a resume spell a source in either of their ways.

`config.yaml` names each source exactly: by an absolute path, the hub's commit or a step's number. The run's settings
keep the first spelling, so both that file and the user's own config resume the run.
"""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxcp._errors import InputError
from jaxcp._terminal import say
from jaxcp._version import VERSION
from jaxcp.models.context_extension import ModelConfig
from jaxcp.runs.checkpoint import Checkpoint
from jaxcp.runs.config import HISTORY
from jaxcp.runs.folder import checkpoints_of
from jaxcp.runs.history import Choice, History, Origin, Stage, history_of, origin_of, stored_history, training_files
from jaxcp.runs.source import writing_in
from jaxcp.storage.files import Location, location, replace_json, whole_or_nothing
from jaxcp.storage.signed import is_signed_file
from jaxcp.train.config import Config, FromPython, with_dtype
from jaxcp.train.config_file import as_yaml, exact_values

if TYPE_CHECKING:
    from jaxcp.train.job import Job

CONFIG = "config.yaml"
_HOW_TO_PASS: dict[FromPython, str] = {
    "objective": "pass it as objective= to jaxcp.train.run or Trainer",
    "optimizer": "pass it as optimizer= to jaxcp.train.run or Trainer",
    "records": "pass them to the step of a jaxcp.train.Trainer",
}


def check_from_python(config: Config, objective: object, optimizer: object, takes_records: bool) -> None:
    """Refuses to train without a part of the run that no config can hold."""
    supplied = {"objective": objective is not None, "optimizer": optimizer is not None, "records": takes_records}
    if missing := [part for part in config.from_python if not supplied[part]]:
        others = ", ".join(part for part in config.from_python if part != missing[0])
        raise InputError(
            f"from_python=[{', '.join(config.from_python)}] says that a Python program gave this run its {missing[0]}; "
            f"{_HOW_TO_PASS[missing[0]]}. To train another run without that, set from_python=[{others}]."
        )


def note_on_python(config: Config) -> str | None:
    """Returns what `plan` and `verify` say of a config whose objective or optimizer they cannot see."""
    if not (parts := " and ".join(part for part in config.from_python if part != "records")):
        return None
    return f"note: a Python program gave this run its {parts}, so this command takes the config's {parts} instead."


def _history_to_resume(config: Config) -> History | None:
    return stored_history(location(config.output_dir)) if checkpoints_of(config.output_dir) else None


def as_first_written(config: Config) -> Config:
    """Gives a resume the first spelling of the run's source and rewards, where its config has the exact one.

    Call it only after the rewards are loaded. A resume reads no source, unless that is a file of sizes.
    """
    if not (history := _history_to_resume(config)):
        return config
    origin = history.origin
    exact = {} if origin.kind == "fresh" else dict(origin.exact)
    model = {key: getattr(origin.given, key) for key, value in exact.items() if getattr(config.model, key) == value}
    rewards = tuple(history.rewards.get(entry, entry) for entry in config.objective.rewards)
    objective = config.objective.model_copy(update={"rewards": rewards})
    return config.model_copy(update={"model": config.model.model_copy(update=model), "objective": objective})


def teacher_to_read(config: Config, teacher: ModelConfig) -> ModelConfig:
    """A resume keeps to the step or the commit that it has had, even if `best` or a branch has moved on since."""
    history = _history_to_resume(config)
    if history and (known := _last_teacher(history)) and known.given == Choice.of(teacher):
        return teacher.model_copy(update={"revision": known.exact.revision, "step": known.exact.step})
    return teacher


def _last_teacher(history: History) -> Origin | None:
    return history.stages[-1].teacher if history.stages else None


def record_start(job: "Job", folder: Location, checkpoint: Checkpoint | None) -> None:
    """Process 0 calls it for a new run, or once a resume from the `checkpoint` has been accepted."""
    if checkpoint:
        history = history_of(folder, checkpoint)
    else:
        history = History(origin=origin_of(Choice.of(job.given.model), job.source))
    _record(job, folder, history, checkpoint.step + 1 if checkpoint else 1, job.settings["data.files"] is None)


def record_step_on_records(job: "Job", folder: Location, step: int) -> None:
    """Process 0 calls it before the first step of a start that takes a program's records."""
    if history := stored_history(folder):
        _record(job, folder, history, step, has_records=True)


def _record(job: "Job", folder: Location, history: History, first_step: int, has_records: bool) -> None:
    origin = history.origin.located()
    if origin.kind == "fresh":  # each start reads the file of sizes, which may have moved
        origin = origin_of(Choice.of(job.given.model), job.source)
    teacher = _teacher(job, history)
    # What follows from the data or the layout stays as it was given, such as `train.epochs`: a copy may change those.
    config = with_dtype(job.given, job.config.train.dtype).model_copy(update={"lora": job.config.lora})
    values = exact_values(config, origin.exact, teacher.exact if teacher else None)
    stage = Stage(
        first_step=first_step,
        version=VERSION,
        settings=job.settings,
        files=training_files(values["data"]),
        has_records=has_records,
        teacher=teacher,
    )
    rewards = dict(zip(values["objective"].get("rewards", ()), job.config.objective.rewards, strict=True))
    history = History(origin=origin, stages=history.followed_by(stage).stages, rewards=rewards)
    values["from_python"] = _from_python(history)
    if job.custom_optimizer:
        values["optimizer"] = None
    with writing_in(folder):
        replace_json(folder / HISTORY, history.model_dump())
        with whole_or_nothing(_config_file(folder)) as new:
            new.write_text(as_yaml(values, list(_comments(history))), "utf-8")


def _teacher(job: "Job", history: History) -> Origin | None:
    """A teacher that `config.yaml` names keeps its first spelling, by which the user's own config still finds it."""
    if not (job.teacher and job.given.objective.teacher):
        return None
    given = Choice.of(job.given.objective.teacher)
    origin = origin_of(given, job.teacher.source)
    known = _last_teacher(history)
    return origin.model_copy(update={"given": known.given}) if known and known.exact == given else origin


def _from_python(history: History) -> list[FromPython]:
    settings = history.stages[-1].settings
    is_used: dict[FromPython, bool] = {
        "objective": settings["objective.name"] == "custom",
        "optimizer": settings["optimizer.name"] == "custom",
        "records": any(stage.has_records for stage in history.stages),
    }
    return [part for part in is_used if is_used[part]]


def _comments(history: History) -> Iterator[str]:
    last = history.stages[-1]
    yield (
        f"jaxcp {last.version} wrote this whole config of the run. `jaxcp train --config THIS_FILE` resumes the run, "
        "and with output_dir=NEW it trains it again. Each start rewrites this file, unless you have edited it."
    )
    if history.origin.exact.revision or history.origin.exact.step:
        yield "model.revision and model.step belong to model.source, so set them to null if you name another."
    for part in _from_python(history):
        yield f"A Python program gave this run its {part}, which no file can hold; {_HOW_TO_PASS[part]}."
    changes = [later.first_step for each, later in itertools.pairwise(history.stages) if not later.trains_as(each)]
    if (step := max([history.stages[0].first_step, *changes])) > 1:
        yield f"These settings hold from step {step} on. Earlier steps had others, so a new run will differ."


def _config_file(folder: Location) -> Location:
    """Returns the first of the names that no file of the user's has."""
    names = itertools.chain([CONFIG, "config.resolved.yaml"], map("config.resolved.{}.yaml".format, itertools.count(2)))
    paths = (folder / name for name in names)
    path = next(path for path in paths if is_signed_file(path) or not (path.exists() or path.is_symlink()))
    if path.name != CONFIG and not path.exists():
        say(f"note: {folder / CONFIG} is yours and stays as it is, so the run's whole config is in {path.name}.")
    return path
