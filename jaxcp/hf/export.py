"""Writes a model as a folder that transformers and vLLM load."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxcp._errors import InputError
from jaxcp._files import read_json, write_json
from jaxcp.hf.config import Config, architecture_of, config_of, read_config
from jaxcp.hf.names import stored_type
from jaxcp.hf.repository import Repository
from jaxcp.hf.tensors import SAFETENSORS
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.hf.weights import named_arrays
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights

SHARD_BYTES = 5 * 10**9
_MARK = {"exported_by": "jaxcp"}


class Description(NamedTuple):
    """All of a model but its weights and tokenizer."""

    architecture: Architecture
    config: Config  # as it came, with the keys that jaxcp has no use for
    generation: Config

    @classmethod
    def read(cls, repository: Repository) -> "Description":
        config, generation = read_config(repository), repository.folder / "generation_config.json"
        return cls(
            architecture_of(config, repository.name), config, read_json(generation) if generation.is_file() else {}
        )

    def as_exported(self) -> "Description":
        """Only a run's own config has jaxcp's key for the depths of prediction."""
        config = {key: value for key, value in self.config.items() if key not in ("mtp_depth", "num_mtp_layers")}
        if self.architecture.model_type == "deepseek_v3":
            config["num_nextn_predict_layers"] = self.architecture.mtp_depth
        return self._replace(architecture=self.architecture.changed(mtp_depth=0), config=config)

    def write(self, folder: Path, tokenizer: Tokenizer, dtype: str = "float32") -> None:
        architecture = self.architecture
        if architecture.eos_token_id is None:
            architecture = architecture.model_copy(update={"eos_token_id": tokenizer.end_of_text})
        config, length = config_of(architecture, self.config, dtype), architecture.max_position_embeddings
        ids = {
            key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if config.get(key) is not None
        }
        generation = dict(self.generation or ids)
        if "max_length" in generation and generation["max_length"] == self.config.get("max_position_embeddings"):
            generation["max_length"] = length
        write_json(folder / "config.json", config)
        write_json(folder / "generation_config.json", generation)
        tokenizer.save(folder, length)


def write_weights(folder: Path, architecture: Architecture, weights: Weights, dtype: str) -> None:
    shards: dict[Path, list[str]] = {}
    total_size = 0
    for shard in _shards(_converted(named_arrays(architecture, weights), dtype)):
        path = folder / f"{len(shards)}.safetensors"  # the final name needs the count of shards
        safetensors.numpy.save_file(shard, path, metadata={"format": "pt"} | _MARK)
        path.chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        shards[path] = list(shard)
        total_size += sum(array.nbytes for array in shard.values())

    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(shards.items(), 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SAFETENSORS
        path.rename(folder / name)
        weight_map |= dict.fromkeys(names, name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        write_json(folder / f"{SAFETENSORS}.index.json", index)


def was_exported(path: Path) -> bool:
    """Whether `write_weights` wrote this file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).items() >= _MARK.items()
    except safetensors.SafetensorError:
        return False


def _converted(arrays: Iterable[tuple[str, np.ndarray]], dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, array in arrays:
        if (largest := max(array.max(), -array.min())) > float(jnp.finfo(dtype).max):
            raise InputError(f"{name} reaches {largest:.3g}, which {dtype} cannot hold; export in a wider type.")
        yield (
            name,
            array.astype(jnp.dtype(stored_type(name, dtype)), order="C"),
        )  # safetensors writes the bytes as they lie


def _shards(arrays: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, array in arrays:
        if shard and array.nbytes + sum(x.nbytes for x in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = array
    yield shard
