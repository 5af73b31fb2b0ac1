"""A run as a Hugging Face folder."""

from fnmatch import fnmatch
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError

from jaxcp._errors import InputError, RunError
from jaxcp._files import user_path, whole_or_nothing
from jaxcp.hf.export import write_weights
from jaxcp.hf.repository import TOKENIZER_FILES
from jaxcp.models.decoder import Decoder
from jaxcp.train.folder import MODEL
from jaxcp.train.source import open_run

_EXPORTED = ("config.json", "generation_config.json", "model*.safetensors", "model*.index.json", *TOKENIZER_FILES)


def export(run: str, destination: str, step: int | None = None, dtype: str = "float32", overwrite: bool = False) -> str:
    """Returns what was exported."""
    source, folder = open_run(run, step), user_path(destination)
    try:
        _check_destination(folder, overwrite)
        if user_path(run).resolve() / MODEL == folder.resolve():
            raise InputError(f"{destination!r} is a part of the run; export to another folder.")
        with whole_or_nothing(folder) as partial:
            source.description.write(partial, source.tokenizer(), dtype)
            # NumPy arrays as the shapes make Orbax read to the host, whatever mesh the run had.
            shapes = Decoder.blank(source.architecture).weights()
            weights = source.weights(jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes))
            write_weights(partial, source.architecture, weights, dtype)
            _check_destination(folder, overwrite)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"writing {destination!r} failed ({error}), so it is as it was. Make room or get access."
        ) from None
    return source.name


def _check_destination(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{str(folder)!r} is a file, but the export is a folder; choose another path.")
    if folder.resolve() == Path.cwd() or folder.is_mount():
        raise InputError(f"{str(folder)!r} is the working directory or a mount point; name a new folder inside it.")
    if not folder.exists() or not any(folder.iterdir()):
        return
    if not overwrite:
        raise InputError(
            f"{str(folder)!r} is not empty; choose a new folder, or pass --overwrite to replace an export."
        )
    for name in (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()):
        if not any(fnmatch(name, pattern) for pattern in _EXPORTED):
            raise InputError(
                f"{str(folder)!r} holds {name}, which is no part of an export and would be lost; move it away, or "
                "choose a new folder."
            )
