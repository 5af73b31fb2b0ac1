"""A model's or a tokenizer's files, in a folder or on the hub."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars

from jaxcp._errors import InputError
from jaxcp._files import user_path

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_SMALL_FILES = ("config.json", "generation_config.json", "*.index.json", *TOKENIZER_FILES)


@dataclass(frozen=True)
class Repository:
    name: str  # as the user gave it
    folder: Path  # holds all small files, and the weights once they are fetched
    is_on_hub: bool = False

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """Those of the files that exist."""
        if self.is_on_hub and not all((self.folder / name).is_file() for name in names):
            # A snapshot's folder is named for its commit, so the weights match the config even after a new upload.
            _download(self.name, names, revision=self.folder.name)
        return [self.folder / name for name in names if (self.folder / name).is_file()]


def is_description(path: Path) -> bool:
    """Whether it is one of a model's files other than the weights."""
    return any(map(path.match, _SMALL_FILES))


def open_repository(source: str | os.PathLike[str]) -> Repository:
    name = os.fspath(source)
    path = user_path(name)
    if name and os.path.isdir(path):  # noqa: PTH112  (pathlib's raises on a name that is too long)
        return Repository(name, path)
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{name!r} must be a Hugging Face folder or a hub id; for a file, give the folder it is in.")
    if not isinstance(source, str):
        raise InputError(f"the folder {name!r} does not exist; check the path, which starts from {Path.cwd()}.")
    with contextlib.nullcontext() if huggingface_hub.utils.are_progress_bars_disabled() else disable_progress_bars():
        return Repository(name, _download(name, _SMALL_FILES), is_on_hub=True)


def _download(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    no_folder = f"{name!r} is not a folder in {Path.cwd()}"
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), revision=revision))
    except errors.HFValidationError:
        raise InputError(f"{no_folder}, nor a hub id such as HuggingFaceTB/SmolLM2-135M; check the path.") from None
    except errors.GatedRepoError:
        raise InputError(
            f"{name!r} is gated; accept its licence on its page on the hub, and then run `hf auth login` or set "
            "HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{no_folder}, and the hub has no such model; check the name, and for a private one set HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = error.__cause__ or error
        raise InputError(
            f"{no_folder}, and cannot be fetched from the hub ({type(cause).__name__}: "
            f"{' '.join(str(cause).split())[:200]}); check the name and the network, or give a downloaded folder."
        ) from None
