"""Represents files in a bucket or on the hub. Each is pinned to the version that it had when it was listed."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, Self

from jaxcp._errors import InputError
from jaxcp.storage.files import check_bucket, location, reaching


@dataclass(frozen=True)
class _Remote:
    url: str

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def is_dir(self) -> bool:
        return isinstance(self, RemoteFolder)

    def resolve(self) -> Self:
        return self


@dataclass(frozen=True)
class RemoteFile(_Remote):
    """A remote file with the methods of `Path` that jaxcp's readers use. Only `open` needs the network."""

    size: int
    version: str  # changes whenever the content does
    opener: Callable[[], AbstractContextManager[BinaryIO]] = field(compare=False)

    def open(self, mode: str = "rb") -> AbstractContextManager[BinaryIO]:
        """Opens this version of the file. If the file has changed, it raises by the end of the `with` block."""
        return self.opener()

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self.size)


@dataclass(frozen=True)
class RemoteFolder(_Remote):
    lister: Callable[[], list["RemoteFile | RemoteFolder"]] = field(compare=False)

    @cached_property
    def children(self) -> dict[str, "RemoteFile | RemoteFolder"]:
        """The folder's entries, sorted by name.

        A bucket may mark a folder with an empty object of the same name. The folder then takes that object's place.
        """
        listed = sorted(self.lister(), key=lambda child: (child.name, isinstance(child, RemoteFolder)))
        return {child.name: child for child in listed}

    def iterdir(self) -> Iterator["RemoteFile | RemoteFolder"]:
        return iter(self.children.values())


File = Path | RemoteFile


def bucket_folder(url: str) -> RemoteFolder:
    """A folder that does not exist is treated as empty."""
    return RemoteFolder(url.rstrip("/"), partial(_listed, url.rstrip("/")))


def bucket_file(url: str) -> RemoteFile | None:
    path: Any = location(url)
    with reaching(path), contextlib.suppress(FileNotFoundError):
        if not url.endswith("/") and (details := path.fs.info(url))["type"] == "file":
            return _object(url, details)
    return None


def _listed(url: str) -> list[RemoteFile | RemoteFolder]:
    path: Any = location(url)
    with reaching(path):
        try:
            entries = path.fs.ls(url, detail=True)
        except FileNotFoundError:
            check_bucket(path)
            return []
    scheme = url.partition("://")[0]
    by_url = [(f"{scheme}://{entry['name'].rstrip('/')}", entry) for entry in entries]
    return [
        _object(child, entry) if entry["type"] == "file" else bucket_folder(child)
        for child, entry in by_url
        if child != url  # a console marks a new folder with an empty object inside it
    ]


def _object(url: str, details: dict[str, Any]) -> RemoteFile:
    return RemoteFile(url, details["size"], _version(details), partial(_open_object, url, details))


def _version(details: dict[str, Any]) -> str:
    """Google Cloud Storage gives each write a new generation, and S3 gives each content its own ETag."""
    return str(details.get("generation") or details["ETag"])


@contextlib.contextmanager
def _open_object(url: str, listed: dict[str, Any]) -> Iterator[BinaryIO]:
    if listed.get("contentEncoding") == "gzip":  # the listed size is then not that of the bytes that arrive
        raise InputError(
            f"{url!r} is stored with Content-Encoding: gzip, so it cannot be read in parts; upload it again without "
            "that, as it is or as a .gz file."
        )
    path: Any = location(url)
    with reaching(path):
        with path.fs.open(url, "rb") as file:
            yield file
        if _version(path.fs.info(url)) != _version(listed):
            raise InputError(f"{url!r} changed while it was read; run again once it is complete.")
