"""Fetches models and data sets from the Hugging Face hub, and falls back on its cache when the hub is unreachable."""

import contextlib
import errno
import glob
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

import huggingface_hub
from huggingface_hub import RepoFile, constants, errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, filter_repo_objects

from jaxcp._errors import InputError, UnreachableError
from jaxcp.storage.remote import RemoteFile, RemoteFolder

# Where the cache has no list of a model's files, these are taken to exist unless it knows that they do not.
_USUAL_FILES = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


class _HubUnreachableError(UnreachableError, ValueError):
    """`jaxcp.hf.load` promises a ValueError for files that cannot be fetched."""


@dataclass(frozen=True)
class _Request:
    repo_id: str
    repo_type: str
    revision: str | None

    def download(self, patterns: Sequence[str], revision: str | None, local_files_only: bool = False) -> Path:
        folder = huggingface_hub.snapshot_download(
            self.repo_id,
            repo_type=self.repo_type,
            revision=revision,
            allow_patterns=list(patterns),
            local_files_only=local_files_only,
        )
        return Path(folder)

    def __str__(self) -> str:
        return self.repo_id if self.repo_type == "model" else f"hf://datasets/{self.repo_id}"

    def refusal(self, error: BaseException, wanted: str) -> InputError | UnreachableError:
        """Returns the error to raise: an `InputError` for a mistake, or an `UnreachableError` for a passing fault.

        `wanted` names what the cache lacks.
        """
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        name = repr(str(self))
        is_model = self.repo_type == "model"
        no_folder = f"{name} is not a folder in {Path.cwd()}"
        if isinstance(error, errors.HFValidationError):
            return InputError(f"{no_folder}, nor a hub id such as HuggingFaceTB/SmolLM2-135M; check the path.")
        if isinstance(error, errors.GatedRepoError):
            return InputError(
                f"{name} is gated; accept its licence on its page on the hub, and then run `hf auth login` or set "
                "HF_TOKEN."
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            absent = f"{no_folder}, and the hub has no such model" if is_model else f"the hub has no data set {name}"
            return InputError(f"{absent}; check the name, and for a private one set HF_TOKEN.")
        if isinstance(error, errors.RevisionNotFoundError):
            return InputError(f"{name} has no revision {self.revision!r}; give one of its branches, tags or commits.")
        lack = f"{name} is not a folder, and " if is_model else ""
        lack += f"the hub's cache in {constants.HF_HUB_CACHE} lacks {wanted} of {name}"
        lack += f" at revision {self.revision!r}" if self.revision else ""
        if isinstance(error, errors.OfflineModeIsEnabled):
            return InputError(f"{lack}, which HF_HUB_OFFLINE keeps from being fetched; run once without that.")
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status and status < 500 and status not in (408, 429):
            refusal = f"the hub refuses {name} ({_reason(error)}); check the name and HF_TOKEN."
            return InputError(f"{no_folder}, and {refusal}" if is_model else refusal)
        if not status and isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return InputError(
                f"{name} cannot be saved in {constants.HF_HUB_CACHE} ({error.strerror}); make room, or set HF_HOME."
            )
        return _HubUnreachableError(
            f"{lack}, which cannot be fetched from the hub ({_reason(error)}); check the network and run again, or "
            "give a downloaded folder."
        )


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code}: {error.server_message or error.response.reason_phrase}"[:200]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit, so that files fetched later match the first ones even after a new upload."""

    request: _Request
    folder: Path  # the folder in the hub's cache, whose name is the commit
    fault: Exception | None = None  # why only the cache can be used

    @cached_property
    def listing(self) -> list[RepoFile] | None:
        """All files of the commit, or None if the list is not cached. Only `snapshot_download` caches it."""
        try:
            return huggingface_hub.get_cached_repo_tree(
                self.request.repo_id, repo_type=self.request.repo_type, revision=self.folder.name
            )
        except errors.CachedRepoTreeNotFoundError:
            return None

    def absent(self, patterns: Sequence[str]) -> list[str]:
        """Returns the matching files that the repository has and the cache does not."""
        look_up = partial(huggingface_hub.try_to_load_from_cache, self.request.repo_id, revision=self.folder.name)
        if self.listing is None:
            names = [name for name in _USUAL_FILES if look_up(name) is None]
        else:
            names = [file.path for file in self.listing]
        matches = filter_repo_objects(names, allow_patterns=list(patterns))
        return [name for name in matches if not (self.folder / name).is_file()]

    def fetch(self, patterns: Sequence[str]) -> None:
        if absent := self.absent(patterns):
            with self._fetching(absent[0]):
                self.request.download(list(map(glob.escape, absent)), self.folder.name)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        if not (self.folder / name).is_file():
            with self._fetching(name):
                huggingface_hub.hf_hub_download(
                    self.request.repo_id, name, repo_type=self.request.repo_type, revision=self.folder.name
                )
        with (self.folder / name).open("rb") as file:
            yield file

    @contextlib.contextmanager
    def _fetching(self, wanted: str) -> Iterator[None]:
        if self.fault:
            raise self.request.refusal(self.fault, wanted)
        try:
            yield
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            raise self.request.refusal(error, wanted) from None


def open_snapshot(repo_id: str, revision: str | None, patterns: Sequence[str], repo_type: str = "model") -> Snapshot:
    """Fetches the matching files. If the hub does not give them, the snapshot is what the cache holds."""
    request = _Request(repo_id, repo_type, revision)
    try:
        # `snapshot_download` makes the same request, but would wait for ever if the hub connected and never answered.
        api = huggingface_hub.HfApi()
        ask = api.dataset_info if repo_type == "dataset" else api.model_info
        ask(repo_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT, expand=["sha"])
        with contextlib.nullcontext() if are_progress_bars_disabled() else disable_progress_bars():
            return Snapshot(request, request.download(patterns, revision))
    except (errors.HFValidationError, errors.RevisionNotFoundError) as error:
        raise request.refusal(error, "the files") from None
    except Exception as error:
        fault = error
    try:
        folder = request.download([], revision, local_files_only=True)
    except errors.LocalEntryNotFoundError:
        raise request.refusal(fault, "the files") from None
    if not isinstance(fault, errors.OfflineModeIsEnabled):
        warnings.warn(
            f"the hub does not give {str(request)!r} ({_reason(fault)}), so its commit {folder.name[:7]} is read from "
            "the cache.",
            stacklevel=2,
        )
    return Snapshot(request, folder, fault)


def split_dataset_url(url: str) -> tuple[str, str]:
    """Returns the URL of the data set with its revision, and the path inside it."""
    try:
        uri = huggingface_hub.parse_hf_uri(url)
    except errors.HfUriError:
        uri = None
    if uri is None or uri.type != "dataset":
        raise InputError(f"{url!r} names no data set on the hub; write hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    return type(uri)(uri.type, uri.id, uri.revision).to_uri(), uri.path_in_repo


def dataset_folder(url: str) -> RemoteFolder:
    """Returns a data set's top folder. Each file is downloaded when first opened, and its version is its Git hash."""
    uri = huggingface_hub.parse_hf_uri(url)
    # The list of files comes with any download, and the hub puts this small file in every repository.
    snapshot = open_snapshot(uri.id, uri.revision, [".gitattributes"], "dataset")
    if snapshot.listing is None:  # the cached files may be only a part of the data set
        fault = snapshot.fault or OSError(errno.EIO, "its list of files was not written")
        raise snapshot.request.refusal(fault, "the list of files")

    def children(prefix: str, files: list[RepoFile]) -> list[RemoteFile | RemoteFolder]:
        found: list[RemoteFile | RemoteFolder] = []
        below: dict[str, list[RepoFile]] = {}
        for file in files:
            name, slash, _ = file.path.removeprefix(prefix).partition("/")
            if slash:
                below.setdefault(prefix + name, []).append(file)
            else:
                opener = partial(snapshot.open, file.path)
                found.append(RemoteFile(f"{url}/{file.path}", file.size, file.blob_id, opener))
        return found + [RemoteFolder(f"{url}/{path}", partial(children, f"{path}/", x)) for path, x in below.items()]

    return RemoteFolder(url, partial(children, "", snapshot.listing))
