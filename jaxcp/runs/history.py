"""What a run began from, and what each stretch of its steps did. The model card and `config.yaml` are made from it.

The run's folder holds it as JSON. It includes the history of any run that this one began from, so it outlasts that run.
No result depends on it, and a run that has none is described from its checkpoint.
"""

import contextlib
import os
from typing import Any, Literal

import huggingface_hub
import pydantic
from huggingface_hub.errors import HFValidationError

from jaxcp._errors import InputError
from jaxcp.hf.repository import CHECKPOINTS, Repository, is_run
from jaxcp.models.context_extension import ModelConfig, StepChoice
from jaxcp.models.parsing import is_file_of_sizes
from jaxcp.runs.checkpoint import Checkpoint
from jaxcp.runs.config import HISTORY
from jaxcp.runs.settings import Settings, changes_between, changes_of_results
from jaxcp.runs.source import Source
from jaxcp.storage.files import Location, absolute_if_present, is_url, location, read_json, user_path


class _Record(pydantic.BaseModel, frozen=True):
    pass


class Choice(_Record, frozen=True):
    """The keys of a `ModelConfig` that choose its weights."""

    source: str
    revision: str | None = None
    step: StepChoice = None

    @classmethod
    def of(cls, model: ModelConfig) -> "Choice":
        return cls(source=model.source, revision=model.revision, step=model.step)


class Origin(_Record, frozen=True):
    """Where a model's weights came from."""

    kind: Literal["fresh", "hub", "folder", "run", "unknown"]
    given: Choice  # as the config first spelled it
    exact: Choice  # with an absolute path, the hub's commit or the step's number, as far as those are known
    run: "History | None" = None  # up to that step
    base: Choice | None = None  # the exact model that the source adapts, if that is a PEFT adapter

    @property
    def hub_id(self) -> str | None:
        """The model on the hub that these weights descend from, if any."""
        if self.run:
            return self.run.origin.hub_id
        if self.base and self.base.revision:
            return self.base.source
        return self.exact.source if self.kind == "hub" else None

    def located(self) -> "Origin":
        """Follows a source that has moved together with the working directory."""
        if self.kind in ("hub", "unknown") or os.path.exists(self.exact.source):  # noqa: PTH110  (it never raises)
            return self
        if (path := absolute_if_present(self.given.source)) == self.given.source:
            return self
        return self.model_copy(update={"exact": self.exact.model_copy(update={"source": path})})


class Stage(_Record, frozen=True):
    """The steps from `first_step` to the next stage."""

    first_step: int
    version: str | None  # of jaxcp; None if it kept no history, so that only the last step's settings are known
    settings: Settings
    files: list[str]  # the paths, globs and URLs of the training data
    has_records: bool  # whether a program supplied the records of any of its steps
    teacher: Origin | None = None

    def trains_as(self, earlier: "Stage") -> bool:
        changes = changes_between(earlier.settings, self.settings)
        return not changes_of_results(changes, self.settings)


class History(_Record, frozen=True):
    origin: Origin
    stages: list[Stage] = []
    rewards: dict[str, str] = {}  # for each reward function, its first spelling under its exact one

    def until(self, step: int) -> "History":
        return self.model_copy(update={"stages": [stage for stage in self.stages if stage.first_step <= step]})

    def followed_by(self, stage: Stage) -> "History":
        """Drops the steps that are about to run again. A stage that changes nothing continues the one before it."""
        stages = self.until(stage.first_step - 1).stages
        last = stages[-1] if stages else None
        if last and stage.trains_as(last) and (stage.version, stage.has_records) == (last.version, last.has_records):
            stage = stage.model_copy(update={"first_step": stages.pop().first_step})
        return self.model_copy(update={"stages": [*stages, stage]})


def stored_history(folder: Location) -> History | None:
    """Returns None if the run has none, or if it is damaged."""
    try:
        return History.model_validate(read_json(folder / HISTORY))
    except (InputError, pydantic.ValidationError):
        return None


def history_of(folder: Location, checkpoint: Checkpoint) -> History:
    """Returns the history of the run in the folder, up to this checkpoint."""
    stored = stored_history(folder)
    if stored and (history := stored.until(checkpoint.step)).stages:
        return history
    metadata = checkpoint.metadata()
    settings = metadata["settings"]
    config = metadata.get("config", {})
    start = settings["data_start"]
    teacher = config.get("objective", {}).get("teacher")
    stage = Stage(
        first_step=start["step"] + 1,
        version=None,
        settings=settings,
        files=training_files(config.get("data", {})),
        has_records=settings["data.files"] is None or bool(start.get("other_steps")),
        teacher=teacher and _inferred_origin(Choice(**teacher)),
    )
    # The settings hold no name for a file of sizes.
    model = config.get("model") or {"source": settings["model.source"] or "sizes.yaml"}
    return History(origin=stored.origin if stored else _inferred_origin(Choice(**model)), stages=[stage])


def training_files(data: dict[str, Any]) -> list[str]:
    """Lists the entries of a config's `data` section that name files to train on."""
    return [entry for reading in data.get("sources") or [data] for entry in reading.get("files") or ()]


def origin_of(given: Choice, source: Source) -> Origin:
    """Describes the source that was just opened for this choice."""
    base = _exact_choice(source.files.base) if source.files and source.files.base else None
    if source.files and source.files.commit:
        return Origin(kind="hub", given=given, exact=_exact_choice(source.files), base=base)
    exact = Choice(source=absolute_if_present(given.source), step=source.step)
    if source.step:
        folder = location(given.source)
        history = history_of(folder, Checkpoint(folder / CHECKPOINTS / str(source.step)))
        return Origin(kind="run", given=given, exact=exact, run=history)
    return Origin(kind="folder" if source.read_weights else "fresh", given=given, exact=exact, base=base)


def _exact_choice(files: Repository) -> Choice:
    is_remote = files.commit or is_url(files.name)
    return Choice(source=files.name if is_remote else str(files.folder.resolve()), revision=files.commit)


def _inferred_origin(given: Choice) -> Origin:
    """Tells the kind of a source from its name, with no network. `runs/first` could be a folder or a hub id."""
    name = given.source
    exact = given.model_copy(update={"source": absolute_if_present(name)})
    if is_file_of_sizes(name):
        return Origin(kind="fresh", given=given, exact=exact)
    if not is_url(name) and user_path(name).is_dir():
        return Origin(kind="run" if is_run(name) else "folder", given=given, exact=exact)
    with contextlib.suppress(HFValidationError):
        if given.revision or isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
            return Origin(kind="hub", given=given, exact=exact)
    return Origin(kind="unknown", given=given, exact=exact)
