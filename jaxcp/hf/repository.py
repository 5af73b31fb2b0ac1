"""Finds a model's or a tokenizer's files in a folder, in a bucket or on the hub."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import filelock

from jaxcp._errors import InputError
from jaxcp.hf.hub import open_snapshot
from jaxcp.storage.files import (
    Location,
    cache_home,
    check_bucket,
    clear_partials,
    is_url,
    location,
    reaching,
    user_path,
    whole_or_nothing,
)
from jaxcp.storage.remote import RemoteFile, RemoteFolder, bucket_folder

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
CHECKPOINTS, LOCK = "checkpoints", ".lock"  # a run's folder is recognised by these
GENERATION_CONFIG = "generation_config.json"
MODEL_CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"  # PEFT writes these two
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"  # NVIDIA's Model Optimizer describes its quantisation there
_SMALL_FILES = ("config.json", GENERATION_CONFIG, ADAPTER_CONFIG, MODELOPT_CONFIG, "*.index.json", *TOKENIZER_FILES)
# If the repository has one of these files, it must be fetched, or texts and conversations would get other tokens.
TOKENIZER_ESSENTIALS = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "*.jinja")
_WEIGHT_FILES = ("*.safetensors", "*.bin")


@dataclass(frozen=True)
class Repository:
    name: str  # as the user gave it
    folder: Path  # a local folder that holds the small files, and the weights once they are fetched
    download: Callable[[Sequence[str]], None] | None = None  # brings the files that match into the folder
    commit: str | None = None  # of a model on the hub
    base: "Repository | None" = None  # an adapter takes the tokenizer and the generation config that it lacks from here

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """Downloads the named files, and returns the paths of those that exist. A failed download raises an error."""
        if self.download:
            self.download(names)
        return [self.folder / name for name in names if (self.folder / name).is_file()]


def is_description(path: Path) -> bool:
    """Returns whether the path names one of a model's files other than its weights."""
    return any(map(path.match, _SMALL_FILES))


def refuse_revision(name: str, revision: str | None) -> None:
    """Raises an error if a revision is given. Call it for a source that is not on the hub."""
    if revision is not None:
        raise InputError(
            f"revision={revision!r} chooses among the versions of a model on the hub, but {name!r} is read as a path; "
            "remove the revision, or give a hub id that is no folder here."
        )


def open_repository(source: str | os.PathLike[str] | Location, revision: str | None = None) -> Repository:
    """Only a string can be a hub id."""
    name = os.fspath(source) if isinstance(source, os.PathLike) else str(source)
    if is_url(name):
        refuse_revision(name, revision)
        return _in_bucket(name)
    path = user_path(name)
    if name and os.path.isdir(path):  # noqa: PTH112  (pathlib's raises on a name that is too long)
        refuse_revision(name, revision)
        return Repository(name, path)
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{name!r} must be a Hugging Face folder or a hub id; for a file, give the folder it is in.")
    if not isinstance(source, str):
        raise InputError(f"the folder {name!r} does not exist; check the path, which starts from {Path.cwd()}.")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InputError(f"revision={revision!r} must be the name of a branch, a tag or a commit; or leave it out.")
    snapshot = open_snapshot(name, revision, _SMALL_FILES)
    return Repository(name, snapshot.folder, snapshot.fetch, commit=snapshot.folder.name)


def open_subfolder(repository: Repository, name: str) -> Repository | None:
    """Opens the model in a folder inside the repository, if there is one."""
    inner = f"{repository.name.rstrip('/')}/{name}"
    if is_url(inner):
        return _in_bucket(inner) if name in bucket_folder(repository.name).children else None

    def download(patterns: Sequence[str]) -> None:
        repository.fetch([f"{name}/{pattern}" for pattern in patterns])

    download(_SMALL_FILES)
    folder = repository.folder / name
    return Repository(inner, folder, download) if (folder / "config.json").is_file() else None


def _in_bucket(url: str) -> Repository:
    """The local copy is named for the objects' versions, so it is made again only if one of them changed."""
    top = bucket_folder(url)
    entries = dict(top.children)
    if isinstance(templates := entries.get("additional_chat_templates"), RemoteFolder):
        entries |= {f"{templates.name}/{name}": entry for name, entry in templates.children.items()}
    files = {
        name: entry
        for name, entry in entries.items()
        if isinstance(entry, RemoteFile) and _matches(name, (*_SMALL_FILES, *_WEIGHT_FILES))
    }
    if not files:
        remedy = "it is a run, so `jaxcp export` it first" if "checkpoints" in entries else "check the URL"
        raise InputError(f"{url!r} is no folder with a model's or a tokenizer's files; {remedy}.")
    versions = hashlib.sha256(repr([(file.url, file.version) for file in files.values()]).encode()).hexdigest()
    folder = cache_home() / "models" / f"{top.name[:48]}-{versions[:32]}"
    _copy(files, folder, _SMALL_FILES)
    return Repository(url, folder, partial(_copy, files, folder))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _copy(files: dict[str, RemoteFile], folder: Path, patterns: Sequence[str]) -> None:
    """Downloads the matching files. On each host, one process downloads a file while the others wait."""
    try:
        for name, file in files.items():
            if not _matches(name, patterns) or (folder / name).is_file():
                continue
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{folder}.lock"):
                if not (folder / name).is_file():
                    clear_partials(folder / name)
                    with whole_or_nothing(folder / name) as new, new.open("wb") as copy, file.open() as original:
                        shutil.copyfileobj(original, copy, 2**24)
    except OSError as error:
        raise InputError(
            f"{file.url!r} cannot be copied to {str(folder)!r} ({error.strerror}); make room, or set XDG_CACHE_HOME."
        ) from None


def is_run(name: str) -> bool:
    """Whether this is the folder of a training run, which holds checkpoints in place of a model's files."""
    configs = "config.json", ADAPTER_CONFIG
    if name.startswith(("gs://", "s3://")):
        with reaching(folder := location(name)):
            check_bucket(folder)
            # A bucket has no empty folders, so a run has only its lock until its first save.
            has_run = (folder / CHECKPOINTS).exists() or (folder / LOCK).exists()
            return has_run and not any((folder / config).exists() for config in configs)
    if is_url(name):
        return False
    path = user_path(name)
    try:
        return (path / CHECKPOINTS).is_dir() and not any((path / config).exists() for config in configs)
    except OSError:
        return False
