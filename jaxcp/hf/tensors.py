"""Opens the named tensors in safetensors or `.bin` files, and reads them one at a time."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from jaxcp._errors import InputError
from jaxcp.hf.repository import Repository
from jaxcp.storage.files import read_json

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
_FLOATS = {"F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16"}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    kind: str  # its type, as its library names it
    read: Callable[[], np.ndarray]

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS


def open_tensors(repository: Repository) -> dict[str, Tensor]:
    for name, open_file in [(SAFETENSORS, open_safetensors), (PICKLE, _open_pickle)]:
        if files := _weight_files(repository, name):
            tensors: dict[str, Tensor] = {}
            for path in files:
                in_file = open_file(path)
                if repeated := sorted(in_file.keys() & tensors.keys()):
                    raise InputError(f"{str(path)!r} repeats {repeated[0]} of another file; fetch the model again.")
                tensors |= in_file
            return tensors
    raise InputError(
        f"{repository.name!r} has no {SAFETENSORS}, {PICKLE} or index of their shards; give a folder with weights, or "
        "for fresh ones a YAML file such as models/llama_tiny.yaml."
    )


def has_weights(repository: Repository) -> bool:
    return any(repository.fetch([name]) for file in (SAFETENSORS, PICKLE) for name in (f"{file}.index.json", file))


def _weight_files(repository: Repository, name: str) -> list[Path]:
    index = repository.folder / f"{name}.index.json"
    # As in transformers, a single file takes precedence over an index.
    if (repository.folder / name).is_file() or not repository.fetch([index.name]):
        return repository.fetch([name])
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(x, str) and Path(x).name == x for x in weight_map.values()
    ):
        raise InputError(f"{str(index)!r} must have a weight_map from tensors to the files beside it; fetch it again.")
    shards = sorted(set(weight_map.values()))
    files = repository.fetch(shards)
    if missing := sorted(set(shards) - {path.name for path in files}):
        raise InputError(f"{repository.name!r} lacks {', '.join(missing)}, which its index lists; fetch it again.")
    return files


def open_safetensors(path: Path) -> dict[str, Tensor]:
    def read(name: str) -> np.ndarray:
        # The file is opened again for each tensor, so that the pages of earlier tensors are unmapped.
        with _reading(path), safetensors.safe_open(path, "numpy") as file:
            return _read_fp8(path, name) if file.get_slice(name).get_dtype() == "F8_E4M3" else file.get_tensor(name)

    with _reading(path), safetensors.safe_open(path, "numpy") as file:
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
        return {name: Tensor(tuple(x.get_shape()), x.get_dtype(), partial(read, name)) for name, x in views.items()}


def _read_fp8(path: Path, name: str) -> np.ndarray:
    """safetensors gives NumPy no 8-bit floats. It has checked the header, which says where the bytes lie."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, stop = entry["data_offsets"]
        values = np.fromfile(file, np.uint8, stop - start, offset=start).view(ml_dtypes.float8_e4m3fn)
    return values.reshape(entry["shape"])


def _open_pickle(path: Path) -> dict[str, Tensor]:
    torch = import_torch(f"reading {str(path)!r}")
    with _reading(path):
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return tensors_of(content, repr(str(path)))


def tensors_of(state_dict: Any, origin: str) -> dict[str, Tensor]:
    torch = import_torch("a state dict")
    if not isinstance(state_dict, Mapping) or not all(isinstance(x, torch.Tensor) for x in state_dict.values()):
        raise InputError(f"{origin} must map names to torch tensors, as a model's state_dict() does; give that.")

    def read(tensor: Any) -> np.ndarray:
        tensor = tensor.detach().to("cpu", copy=True)  # JAX may share memory with what it is given
        is_bfloat16 = tensor.dtype == torch.bfloat16
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat16 else tensor.numpy()

    return {
        name: Tensor(tuple(x.shape), "meta" if x.is_meta else str(x.dtype), partial(read, x))
        for name, x in state_dict.items()
    }


def import_torch(purpose: str) -> ModuleType:
    try:
        import torch
        import transformers  # noqa: F401
    except ImportError:
        raise InputError(
            f"{purpose} needs torch and transformers; run `pip install '.[torch]'` in jaxcp's clone."
        ) from None
    return torch


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle can raise anything
        if _starts_with(path, b"version https://git-lfs"):
            raise InputError(f"{str(path)!r} is a Git LFS pointer and not the weights; run `git lfs pull`.") from None
        if "Weights only load failed" in str(error):
            raise InputError(
                f"{str(path)!r} is damaged or holds more than tensors, and is read with weights_only so that no code "
                "runs; use the model's safetensors."
            ) from None
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{str(path)!r} is truncated or unreadable ({reason}); fetch it again.") from None


def _starts_with(path: Path, prefix: bytes) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(prefix)) == prefix
    return False
