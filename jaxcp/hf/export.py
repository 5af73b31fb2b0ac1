"""Writes a model as a folder that transformers and vLLM load.

`new_export` writes the folder whole or not at all, and never in the place of files that are not an export's.
"""

import contextlib
import glob
import json
import math
import shutil
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import filelock
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from huggingface_hub import split_state_dict_into_shards_factory

from jaxcp._errors import InputError, RunError, UnreachableError
from jaxcp.hf.config import HfConfig, config_of
from jaxcp.hf.repository import ADAPTER_CONFIG, GENERATION_CONFIG, MODEL_CARD, TOKENIZER_FILES
from jaxcp.hf.stops import stop_tokens_of
from jaxcp.hf.tensors import SAFETENSORS, Tensor
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.hf.weights import named_tensors, stored_type
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights
from jaxcp.storage.files import (
    Location,
    files_under,
    folders_in,
    is_local,
    location,
    reaching,
    whole_or_nothing,
    write_json,
)
from jaxcp.storage.signed import is_signed_file

SHARD_BYTES = 10**9  # an export holds one shard in memory
_MARK = {"exported_by": "jaxcp"}
_MAX_HEADER_BYTES = 10**8
_INDEX = f"{SAFETENSORS}.index.json"
_BESIDE_WEIGHTS = ("config.json", GENERATION_CONFIG, _INDEX, ADAPTER_CONFIG, *TOKENIZER_FILES)
_TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"
BASE_FOLDER = "base"  # the folder inside an adapter's that holds its base model, if PEFT can find that nowhere else


class Description(NamedTuple):
    """Everything about a model except its weights and its tokenizer."""

    architecture: Architecture
    config: HfConfig  # the source's `config.json`, including the keys that jaxcp does not use
    generation: HfConfig

    def as_exported(self) -> "Description":
        """Replaces `mtp_depth`, which only a run's config has, with the family's own key for its MTP modules."""
        config = {key: value for key, value in self.config.items() if key not in ("mtp_depth", "num_mtp_layers")}
        if count_key := self.architecture.tensor_names.mtp_count_key:
            config[count_key] = sum(bool(self.architecture.mtp_prefix(n)) for n in range(self.architecture.mtp_depth))
        return self._replace(architecture=self.architecture.as_exported(), config=config)

    def write(
        self, folder: Path, tokenizer: Tokenizer | None, dtype: str = "float32", stop_tokens: Iterable[int] = ()
    ) -> None:
        architecture = self.architecture
        if tokenizer and architecture.eos_token_id is None:
            architecture = architecture.model_copy(update={"eos_token_id": tokenizer.end_of_text})
        config = config_of(architecture, self.config, dtype)
        generation = self._replace(architecture=architecture).generation_config(tokenizer)
        write_json(folder / "config.json", config)
        write_json(folder / GENERATION_CONFIG, with_stops(generation, stop_tokens, config))
        if tokenizer:
            tokenizer.save(folder, architecture.max_position_embeddings)

    def generation_config(self, tokenizer: Tokenizer | None) -> HfConfig:
        """Returns the source's generation config, with all stop tokens and the model's present length."""
        config = config_of(self.architecture, self.config, "float32")
        ids = {key: config[key] for key in _TOKEN_IDS if config.get(key) is not None}
        stated = stop_tokens_of(self.config, {}, self.architecture.vocab_size)
        end_of_text = tokenizer.end_of_text if tokenizer else None
        generation = with_stops(self.generation or ids, [*stated, end_of_text], config)
        if "max_length" in generation and generation["max_length"] == self.config.get("max_position_embeddings"):
            generation["max_length"] = self.architecture.max_position_embeddings
        return generation


def with_stops(generation: HfConfig, stops: Iterable[int | None], config: HfConfig) -> HfConfig:
    """Returns a generation config under which `generate` also stops at the tokens in `stops`.

    A base model's file lists only its own end token, but a model tuned on chats ends its turns with another.
    """
    given = generation.get("eos_token_id", config.get("eos_token_id"))
    known = given if isinstance(given, list) else [] if given is None else [given]
    new = sorted({stop for stop in stops if stop is not None and stop not in known})
    return generation | ({"eos_token_id": [*known, *new]} if new else {})


def write_weights(folder: Path, architecture: Architecture, weights: Weights, dtype: str) -> None:
    write_tensors(folder, named_tensors(architecture, weights), dtype)


def write_tensors(folder: Path, tensors: dict[str, Tensor], dtype: str) -> None:
    """Writes safetensors shards, and holds one shard in memory at a time."""
    sizes = {name: math.prod(x.shape) * jnp.dtype(stored_type(name, dtype)).itemsize for name, x in tensors.items()}
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    for file, names in split.filename_to_tensors.items():
        write_shard(folder / file, ((name, tensors[name].read()) for name in names), dtype)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / _INDEX, index)


def write_shard(path: Path, arrays: Iterable[tuple[str, np.ndarray]], dtype: str) -> None:
    converted = {name: _converted(name, array, dtype) for name, array in arrays}
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(converted, path, {"format": "pt"} | _MARK)
    except safetensors.SafetensorError as error:  # it has no other type for a full disk
        raise OSError(error) from error
    path.chmod(mode)  # safetensors makes a file that only its owner can read
    with path.open("r+b") as file:  # it also orders the metadata at random, but equal weights must give equal files
        start = file.read(64)
        file.seek(0)
        file.write(start.replace(b'"exported_by":"jaxcp","format":"pt"', b'"format":"pt","exported_by":"jaxcp"'))


def _was_exported(path: Location) -> bool:
    """Returns whether this module wrote this file. A safetensors file starts with the length of its JSON header."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    try:
        return json.loads(header)["__metadata__"].items() >= _MARK.items()
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def _converted(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    """The result is in row-major order, since safetensors writes an array's memory as it lies."""
    if (largest := max(array.max(), -array.min())) > float(jnp.finfo(dtype).max):
        raise InputError(f"{name} reaches {largest:.3g}, which {dtype} cannot hold; export in a wider type.")
    return array.astype(jnp.dtype(stored_type(name, dtype)), order="C")


@contextlib.contextmanager
def new_export(
    destination: str, overwrite: bool, option: str = "--overwrite", last: str = "config.json"
) -> Iterator[Path]:
    """Yields an empty folder to fill. `option` is how a user asks to overwrite, and `last` is uploaded last."""
    folder = location(destination)
    is_written = False
    try:
        _check_destination(folder, overwrite, option)
        with whole_or_nothing(folder, last=last) as partial, _in_place_of_dead_exports(partial.parent, folder.name):
            partial.mkdir()
            yield partial
            _check_destination(folder, overwrite, option)
            is_written = True
    except UnreachableError as error:
        if not is_written:
            raise
        raise UnreachableError(f"{error} A part of the export may be there, so add {option}.") from error
    except OSError as error:
        if is_local(folder):
            outcome = ", so it is as it was. Make room or get access."
        else:
            outcome = ". An export to a bucket is written under TMPDIR first; make room there, or set it."
        raise RunError(f"writing {destination!r} failed ({error}){outcome}") from None


@contextlib.contextmanager
def _in_place_of_dead_exports(scratch: Path, name: str) -> Iterator[None]:
    """Deletes the scratch folders that killed exports of this name left beside `scratch`, and marks that one as in use.

    An export holds a lock in its scratch folder, which the system releases however the process ends.
    """
    lock_name = f"{name[:48]}.export-lock"
    for lock in scratch.parent.glob(f".partial-*/{glob.escape(lock_name)}"):
        # A folder with `old` may hold the only copy of the export that was being replaced.
        with contextlib.suppress(OSError):  # a living export holds that lock
            with filelock.FileLock(lock, blocking=False, preserve_lock_file=True):
                is_waste = not lock.with_name("old").exists()
            if is_waste:
                shutil.rmtree(lock.parent)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the file system has no locks
            stack.enter_context(filelock.FileLock(scratch / lock_name, blocking=False, preserve_lock_file=True))
        yield


def _check_destination(folder: Location, overwrite: bool, option: str) -> None:
    with reaching(folder):
        if folder.is_file():
            raise InputError(f"{str(folder)!r} is a file, but the export is a folder; choose another path.")
        if folder.resolve() == Path.cwd() or folder.is_mount():
            raise InputError(f"{str(folder)!r} is the working directory or a mount point; name a new folder inside it.")
        if not (folders_in(folder) or files_under(folder)):
            return
        if not overwrite:
            raise InputError(
                f"{str(folder)!r} is not empty; choose a new folder, or pass {option} to replace an export."
            )
        files = files_under(folder)
        ours = _exported_files(folder, files, "")
        if ADAPTER_CONFIG in ours:
            ours |= _exported_files(folder, files, f"{BASE_FOLDER}/")
        if ours and MODEL_CARD in files and is_signed_file(folder / MODEL_CARD):  # an edited card is the user's
            ours.add(MODEL_CARD)
    if foreign := [name for name in files if name not in ours]:
        raise InputError(
            f"{str(folder)!r} holds {foreign[0]}, which is no part of an export and would be lost; move it away, or "
            "choose a new folder."
        )


def _exported_files(folder: Location, files: list[str], prefix: str) -> set[str]:
    """Returns the weights under `prefix` that jaxcp wrote, and if there are any, the files that go with them."""
    weights = {name for name in files if _matches(name, f"{prefix}*.safetensors") and _was_exported(folder / name)}
    beside = [prefix + pattern for pattern in _BESIDE_WEIGHTS]
    return weights and weights | {name for name in files if _matches(name, *beside)}


def _matches(name: str, *patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
