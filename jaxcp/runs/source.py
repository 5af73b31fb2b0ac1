"""Where a model comes from: a YAML file of sizes, a Hugging Face model, a PEFT adapter, or a run."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxcp._errors import InputError, RunError
from jaxcp.data.dataset import Dataset
from jaxcp.hf.export import Description, with_stops
from jaxcp.hf.repository import GENERATION_CONFIG, Repository, is_run, refuse_revision
from jaxcp.hf.stops import stop_tokens_of
from jaxcp.hf.stored import open_stored
from jaxcp.hf.tokenizer import Bytes, Tokenizer, open_tokenizer, tokenizer_in
from jaxcp.models.architecture import Architecture
from jaxcp.models.context_extension import StepChoice
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.lora import ContinuedLora, LoraConfig, like, merged, overlaid
from jaxcp.models.parsing import is_file_of_sizes, read_architecture
from jaxcp.parallel.sharding import placed
from jaxcp.runs.checkpoint import Checkpoint
from jaxcp.runs.config import fault_of_run_url
from jaxcp.runs.folder import CHECKPOINTS, DIGESTS, MODEL, checkpoints_of
from jaxcp.runs.saver import best_step, standings_in
from jaxcp.storage.files import Location, location, read_json, replace_json, whole_or_nothing


@dataclass(frozen=True)
class Source:
    name: str
    description: Description
    files: Repository | None = None  # where its tokenizer is, if it has one
    read_weights: Callable[[Weights], Weights] | None = None  # it takes their shapes; None means fresh weights
    lora: LoraConfig | None = None  # the adapters that `read_weights` gives too, if any
    step: int | None = None  # of the checkpoint, if the source is a run

    @property
    def architecture(self) -> Architecture:
        return self.description.architecture

    def with_architecture(self, architecture: Architecture) -> "Source":
        return replace(self, description=self.description._replace(architecture=architecture))

    def tokenizer(self, choice: str | None = None, chat_template: str | None = None) -> Tokenizer:
        """Returns the chosen tokenizer, or else the model's, or else one that reads bytes."""
        if choice is not None:
            tokenizer = open_tokenizer(choice)
        elif self.files is None:
            tokenizer = Bytes()
        else:
            tokenizer = tokenizer_in(self.files) or Bytes(f"bytes, since {self.name} has no tokenizer")
        if chat_template is not None:
            tokenizer.use_chat_template(chat_template)
        return tokenizer

    def stop_tokens(self, tokenizer: Tokenizer, trained: Iterable[int] = ()) -> tuple[int, ...]:
        """Returns the tokens that end an answer. `trained` are those that a run's data adds: `Dataset.stop_tokens`."""
        others = [tokenizer.end_of_text, *trained]
        description = self.description
        return stop_tokens_of(description.config, description.generation, self.architecture.vocab_size, others)

    def weights(self, shapes: Weights) -> Weights:
        if self.read_weights is None:
            raise InputError(f"{self.name!r} gives sizes but no weights; give a run, a hub id or a model's folder.")
        return self.read_weights(shapes)

    def weights_by_way_of_the_host(self, shapes: Weights) -> Weights:
        """Unlike `weights`, it takes shapes with any sharding or none."""
        return jax.tree.map(_placed_like, self.weights(on_host(shapes)), shapes)


def open_source(name: str, step: StepChoice = None, revision: str | None = None, keeps_adapter: bool = False) -> Source:
    """A PEFT adapter is merged into its base, except with `keeps_adapter`. A run's adapters always are."""
    if step is not None or is_run(name):
        refuse_revision(name, revision)
        return open_run(name, step)
    if is_file_of_sizes(name):
        refuse_revision(name, revision)
        return Source(name, Description(read_architecture(name), {}, {}))
    stored = open_stored(name, revision)
    return Source(
        name, stored.description(), stored.files, stored.read_weights, stored.lora() if keeps_adapter else None
    )


def open_run(name: str, step: StepChoice = None, merge_adapters: bool = True) -> Source:
    """Opens a run, by default at its newest checkpoint. It only reads, so the run may still be training."""
    checkpoint = checkpoint_of_run(name, step)
    source = model_of_run(name)
    lora = None if merge_adapters else lora_of(checkpoint)
    if lora_of(checkpoint):
        read = partial(_adapted_weights, checkpoint, source.architecture, merge_adapters)
    else:
        read = partial(_plain_weights, checkpoint, source.architecture)
    return replace(source, name=f"{name} at step {checkpoint.step}", read_weights=read, lora=lora, step=checkpoint.step)


def checkpoint_of_run(name: str, step: StepChoice) -> Checkpoint:
    if not is_run(name):
        or_else = f", or remove step={step}" if step else ""
        raise InputError(
            f"{name!r} is not a run, which has a folder named {CHECKPOINTS}; give a run's output_dir{or_else}."
        )
    if fault := fault_of_run_url(name):
        raise InputError(f"{name!r} {fault}")
    if not (saved := {each.step: each for each in checkpoints_of(name)}):
        raise InputError(f"{name!r} has no checkpoint yet; train until checkpoint.every, or set train.stop_after.")
    if step == "best" and (step := best_step(standings_in(location(name) / CHECKPOINTS))) is None:
        raise InputError(f"no checkpoint of {name!r} has a held-out loss, so none is the best; give a step's number.")
    if (checkpoint := saved.get(step or max(saved))) is None:
        raise InputError(f"{name!r} has no checkpoint of step {step}; use one of {sorted(saved)}.")
    checkpoint.metadata()  # refuses a newer format
    return checkpoint


def lora_of(checkpoint: Checkpoint) -> LoraConfig | None:
    metadata = checkpoint.metadata()
    keys = metadata.get("config", {}).get("lora")
    if not keys:
        return None
    settings = metadata["settings"]["lora"]
    if "layers" in settings:  # only the settings describe a continued adapter
        return ContinuedLora(**keys, layers=settings["layers"], whole=settings["whole"])
    return LoraConfig(**keys)


def on_host(shapes: Any) -> Any:
    """NumPy arrays as the shapes make Orbax read to the host, whatever mesh the run had."""
    return jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)


def _plain_weights(checkpoint: Checkpoint, saved: Architecture, shapes: Weights) -> Weights:
    """Reads the MTP modules that both the run and `shapes` have. Surplus ones are read only for the checksum."""
    model = Decoder.blank(saved)
    stored = model.weights()
    if surplus := [depth + 1 for depth in stored.get("mtp", {}) if depth not in shapes.get("mtp", {})]:
        warnings.warn(f"{checkpoint.path}: the MTP modules {surplus} are skipped.", stacklevel=2)
        first = jax.tree.leaves(shapes)[0]
        stored = on_host(stored) if isinstance(first, np.ndarray) else placed(model, first.sharding.mesh)
    shapes = like(shapes, stored)
    wide = jax.tree.map(lambda x: x if x.dtype == np.float32 else x.update(dtype=np.float32), shapes)
    weights = like(checkpoint.weights(overlaid(stored, wide)), shapes)
    return jax.tree.map(lambda x, shape: x.astype(shape.dtype, copy=False), weights, shapes)


def _adapted_weights(checkpoint: Checkpoint, saved: Architecture, merges: bool, shapes: Weights) -> Weights:
    """Reads a LoRA run to the host. Its adapters are merged there, one array at a time."""
    stored = read_stored(checkpoint, *on_host(stored_shapes(checkpoint, saved)))
    arrays = merged(stored, lora_of(checkpoint)) if merges else flatten_dict(stored).items()
    wanted = flatten_dict(shapes)
    return unflatten_dict({path: _placed_like(x, wanted[path]) for path, x in arrays if path in wanted})


def stored_shapes(checkpoint: Checkpoint, saved: Architecture) -> tuple[Weights, Weights | None]:
    """Returns the shapes of the weights that a run trained, and under LoRA those of its frozen base."""
    if (lora := lora_of(checkpoint)) is None:
        return Decoder.blank(saved).weights(), None
    metadata = checkpoint.metadata()
    model = Decoder.blank(saved, metadata["config"]["train"]["dtype"], lora=lora)
    return model.trained(model.weights()), model.base(model.weights(), metadata["settings"]["objective.uses_reference"])


def read_stored(checkpoint: Checkpoint, trained: Weights, base: Weights | None) -> Weights:
    """Reads the two trees of `stored_shapes` into one, in which any adapters are not merged yet."""
    trained = checkpoint.weights(trained)
    return overlaid(checkpoint.base(base), trained) if base else trained


def model_of_run(name: str) -> Source:
    """Opens a run's config and tokenizer, without its weights."""
    stored = open_stored(location(name) / MODEL)
    return Source(name, stored.description(), stored.files)


def record_inputs(folder: Location, source: Source, dataset: Dataset, is_new: bool) -> None:
    """Writes what `model_of_run` reads, and the digests of the data files."""
    model = folder / MODEL
    with writing_in(folder):
        if is_new:
            with whole_or_nothing(model, last="config.json") as new:
                new.mkdir()
                source.description.write(new, dataset.tokenizer)
        # On a resume the rows may be longer, and the answers may end with other tokens.
        config = read_json(model / "config.json")
        length = source.architecture.max_position_embeddings
        if config.get("max_position_embeddings", length) < length:
            replace_json(model / "config.json", config | {"max_position_embeddings": length})
        record_stop_tokens(folder, dataset.stop_tokens)
        replace_json(folder / DIGESTS, dataset.file_digests())


def record_stop_tokens(folder: Location, stop_tokens: list[int]) -> None:
    """Makes the run's model stop at these tokens too."""
    if not stop_tokens:
        return
    model = folder / MODEL
    with writing_in(folder):
        generation = with_stops(read_json(model / GENERATION_CONFIG), stop_tokens, read_json(model / "config.json"))
        replace_json(model / GENERATION_CONFIG, generation)


@contextlib.contextmanager
def writing_in(folder: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"writing in {folder} failed ({error}). Make room or restore access, and run again.") from error


def _placed_like(x: np.ndarray, shape: Any) -> Any:
    x = x.astype(shape.dtype, copy=False)
    if isinstance(shape, np.ndarray):
        return x
    return jax.make_array_from_callback(x.shape, shape.sharding, x.__getitem__) if shape.sharding else jnp.asarray(x)
