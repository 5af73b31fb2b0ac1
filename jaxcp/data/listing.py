"""From paths, folders and globs to the files that they mean."""

import glob
import os
import sysconfig
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from jaxcp._errors import InputError
from jaxcp._files import read_json, read_text, user_path

# What file systems, hubs and export jobs leave beside the data.
_NOT_DATA = (".*", "README*", "LICENSE*", "_SUCCESS", "_*metadata", "__MACOSX", "Thumbs.db", "desktop.ini")
# Installations differ in whether they include these.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class Listing(NamedTuple):
    key: str  # where the user gave the entries
    description: str
    paths: list[Path]
    entries: dict[str, list[int]]  # each entry's places in `paths`
    notes: list[str]


def list_files(entries: Sequence[str] | None, key: str) -> Listing:
    """With no entries, the source of Python's standard library."""
    if entries is None:
        paths = _standard_library()
        return Listing(key, f"{len(paths):,} source files of Python's standard library", paths, {}, [])
    if not entries:
        raise InputError(f"{key}=[] names no file; list some, or leave it out.")
    passed_over: list[Path] = []
    found = {entry: _files_of(entry, key, passed_over) for entry in entries}
    places: dict[str, int] = {}
    paths = []
    for path in (path for each in found.values() for path in each):
        if places.setdefault(os.path.abspath(path), len(paths)) == len(paths):  # noqa: PTH100  (it drops `..`)
            paths.append(path)

    passed_over = sorted(set(passed_over) - set(paths))  # a glob may have named some
    notes = [f"{len(passed_over):,} passed over as no data, such as {str(path)!r}" for path in passed_over[:1]]
    if repeats := sum(len(found[entry]) for entry in entries) - len(paths):
        notes.append(f"{repeats:,} named again, and read once; data.sources can give files more weight")
    by_entry = {entry: [places[os.path.abspath(path)] for path in each] for entry, each in found.items()}  # noqa: PTH100
    description = repr(str(paths[0])) + f" and {len(paths) - 1:,} more" * (len(paths) > 1)
    return Listing(key, description, paths, by_entry, notes)


def _files_of(entry: str, key: str, passed_over: list[Path]) -> list[Path]:
    pattern = str(user_path(entry)) if entry else ""
    # A file's own name comes first, since names may hold a glob's brackets.
    matches = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
    if not matches:
        remedy = "download it first" if "://" in entry else f"check the path, which starts from {Path.cwd()}"
        raise InputError(f"{key}: {entry!r} matches no file; {remedy}.")
    try:
        files = [file for match in sorted(map(Path, matches)) for file in _within(match, key, passed_over, ())]
    except OSError as error:
        raise InputError(f"{key}: {error.filename!r} cannot be read: {error.strerror}; check it.") from None
    if not files:
        raise InputError(f"{key}: {entry!r} is a folder with no data in it; give one that holds some.")
    return list(dict.fromkeys(files))


def _within(path: Path, key: str, passed_over: list[Path], above: tuple[Path, ...]) -> Iterator[Path]:
    if not path.is_dir():
        if path.exists() and not path.is_file():
            raise InputError(f"{key}: {str(path)!r} is a pipe or a device, but is read twice; save it as a file.")
        yield path
    elif (path / "dataset_dict.json").is_file():
        splits = ", ".join(repr(str(split)) for split in sorted(path.glob("*/")))
        raise InputError(f"{key}: {str(path)!r} holds a data set's splits; choose among {splits}.")
    elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        yield from _saved_shards(path)
    elif path.resolve() not in above:  # a link may lead back up
        for child in sorted(path.iterdir()):
            if any(fnmatchcase(child.name.lower(), pattern.lower()) for pattern in _NOT_DATA):
                passed_over.append(child)
            else:
                yield from _within(child, key, passed_over, (*above, path.resolve()))


def _saved_shards(folder: Path) -> list[Path]:
    """Of a folder that `datasets` saved. Its other Arrow files are caches of `map`."""
    try:
        return [folder / shard["filename"] for shard in read_json(folder / "state.json")["_data_files"]]
    except (KeyError, TypeError):
        raise InputError(f"{str(folder / 'state.json')!r} lists no _data_files; call save_to_disk again.") from None


def _standard_library() -> list[Path]:
    root, paths = Path(sysconfig.get_path("stdlib")), []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _NOT_LIBRARY]
        paths += [Path(folder, name) for name in names if name.endswith(".py")]
    if not (paths := sorted(filter(_holds_text, paths))):
        raise InputError(f"data.files is not set and {str(root)!r} holds no Python source; set data.files=[FILE].")
    return paths


def _holds_text(path: Path) -> bool:
    try:
        return bool(read_text(path).strip())
    except InputError:  # Python's source may declare another encoding
        return False
