"""Writes a model as a folder that transformers and vLLM load."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from huggingface_hub import split_state_dict_into_shards_factory

from jaxcp._errors import InputError
from jaxcp.hf.config import HfConfig, architecture_of, config_of, read_config
from jaxcp.hf.repository import GENERATION_CONFIG, Repository
from jaxcp.hf.tensors import SAFETENSORS
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.hf.weights import named_tensors, stored_type
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights
from jaxcp.storage.files import Location, read_json, write_json

SHARD_BYTES = 10**9  # an export holds one shard in memory
_MARK = {"exported_by": "jaxcp"}
_MAX_HEADER_BYTES = 10**8
_TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"


class Description(NamedTuple):
    """Everything about a model except its weights and its tokenizer."""

    architecture: Architecture
    config: HfConfig  # the source's `config.json`, including the keys that jaxcp does not use
    generation: HfConfig

    @classmethod
    def read(cls, repository: Repository) -> "Description":
        config = read_config(repository)
        generation = repository.fetch([GENERATION_CONFIG])  # without it, an export would lose the model's stop tokens
        return cls(architecture_of(config, repository.name), config, read_json(generation[0]) if generation else {})

    def as_exported(self) -> "Description":
        """Replaces `mtp_depth`, which only a run's config has, with the family's own key for its MTP modules."""
        config = {key: value for key, value in self.config.items() if key not in ("mtp_depth", "num_mtp_layers")}
        if count_key := self.architecture.tensor_names.mtp_count_key:
            config[count_key] = sum(bool(self.architecture.mtp_prefix(n)) for n in range(self.architecture.mtp_depth))
        return self._replace(architecture=self.architecture.as_exported(), config=config)

    def write(self, folder: Path, tokenizer: Tokenizer | None, dtype: str = "float32") -> None:
        architecture = self.architecture
        if tokenizer and architecture.eos_token_id is None:
            architecture = architecture.model_copy(update={"eos_token_id": tokenizer.end_of_text})
        write_json(folder / "config.json", config_of(architecture, self.config, dtype))
        write_json(folder / GENERATION_CONFIG, self._replace(architecture=architecture).generation_config(tokenizer))
        if tokenizer:
            tokenizer.save(folder, architecture.max_position_embeddings)

    def generation_config(self, tokenizer: Tokenizer | None) -> HfConfig:
        """Returns the source's generation config, with the tokenizer's end token and the model's present length."""
        config = config_of(self.architecture, self.config, "float32")
        ids = {key: config[key] for key in _TOKEN_IDS if config.get(key) is not None}
        generation = with_stops(self.generation or ids, [tokenizer.end_of_text] if tokenizer else [], config)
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
    """Writes safetensors shards, and holds one shard in memory at a time."""
    tensors = named_tensors(architecture, weights)
    sizes = {name: math.prod(x.shape) * jnp.dtype(stored_type(name, dtype)).itemsize for name, x in tensors.items()}
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    for file, names in split.filename_to_tensors.items():
        write_shard(folder / file, ((name, tensors[name].read()) for name in names), dtype)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{SAFETENSORS}.index.json", index)


def write_shard(path: Path, arrays: Iterable[tuple[str, np.ndarray]], dtype: str) -> None:
    converted = {name: _converted(name, array, dtype) for name, array in arrays}
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(converted, path, {"format": "pt"} | _MARK)
    except safetensors.SafetensorError as error:  # it has no other type for a full disk
        raise OSError(error) from error
    path.chmod(mode)  # safetensors makes a file that only its owner can read


def was_exported(path: Location) -> bool:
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
