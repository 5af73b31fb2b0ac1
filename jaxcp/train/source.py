"""Where a model comes from: a YAML file of sizes, a Hugging Face model, or a run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jaxcp._errors import InputError
from jaxcp._files import user_path
from jaxcp.hf.export import Description
from jaxcp.hf.repository import Repository, open_repository
from jaxcp.hf.tensors import open_tensors
from jaxcp.hf.tokenizer import Bytes, Tokenizer, open_tokenizer, own_tokenizer
from jaxcp.hf.weights import read_weights
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights
from jaxcp.models.families import read_architecture
from jaxcp.train.checkpoint import checkpoints_in
from jaxcp.train.folder import CHECKPOINTS, MODEL


@dataclass(frozen=True)
class Source:
    name: str
    description: Description
    files: Repository | None = None  # where its tokenizer is, if it has one
    read_weights: Callable[[Any], Weights] | None = None  # fills shapes; with none, weights start fresh

    @property
    def architecture(self) -> Architecture:
        return self.description.architecture

    def with_architecture(self, architecture: Architecture) -> "Source":
        return replace(self, description=self.description._replace(architecture=architecture))

    def tokenizer(self, choice: str | None = None, chat_template: str | None = None) -> Tokenizer:
        """The one chosen, else the model's own, else bytes."""
        if choice is not None:
            tokenizer = open_tokenizer(choice)
        elif self.files is None:
            tokenizer = Bytes()
        else:
            tokenizer = own_tokenizer(self.files) or Bytes(f"bytes, since {self.name} has no tokenizer")
        if chat_template is not None:
            tokenizer.use_chat_template(chat_template)
        return tokenizer

    def weights(self, shapes: Weights) -> Weights:
        if self.read_weights is None:
            raise InputError(f"{self.name!r} gives sizes but no weights; give a run, a hub id or a model's folder.")
        return self.read_weights(shapes)


def is_file_of_sizes(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def is_run(name: str) -> bool:
    try:
        return (user_path(name) / CHECKPOINTS).is_dir() and not (user_path(name) / "config.json").exists()
    except OSError:
        return False


def open_source(name: str, step: int | None = None) -> Source:
    if step is not None or is_run(name):
        return open_run(name, step)
    if is_file_of_sizes(name):
        return Source(name, Description(read_architecture(name), {}, {}))
    repository = open_repository(name)
    description = Description.read(repository)

    def read(shapes: Weights) -> Weights:
        return read_weights(description.architecture, open_tensors(repository), shapes, name)

    return Source(name, description, repository, read)


def open_run(name: str, step: int | None = None) -> Source:
    """By default at its newest checkpoint. It only reads, so the run may still be training."""
    if not is_run(name):
        raise InputError(f"{name!r} is not a run, which has a folder named {CHECKPOINTS}; give a run's output_dir.")
    if not (saved := {each.step: each for each in checkpoints_in(user_path(name) / CHECKPOINTS)}):
        raise InputError(f"{name!r} has no checkpoint yet; train until checkpoint.every, or set train.stop_after.")
    if (checkpoint := saved.get(step or max(saved))) is None:
        raise InputError(f"{name!r} has no checkpoint of step {step}; use one of {sorted(saved)}.")
    checkpoint.metadata()  # refuses a newer format
    return replace(model_of_run(name), name=f"{name} at step {checkpoint.step}", read_weights=checkpoint.weights)


def model_of_run(name: str) -> Source:
    """All but the weights."""
    files = Repository(str(user_path(name) / MODEL), user_path(name) / MODEL)
    return Source(name, Description.read(files), files)
