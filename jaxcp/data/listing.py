"""Expands paths, folders and globs into a list of files, on a disk, in a bucket or on the hub.

If the names of an entry's files say that they are a data set's splits, only one split is kept.
"""

import glob
import itertools
import json
import os
import re
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from jaxcp._errors import InputError
from jaxcp.data.records import RECORD_SUFFIXES, content_suffix, opened
from jaxcp.hf.hub import dataset_folder, split_dataset_url
from jaxcp.storage.files import is_local, is_url, read_text, shipped_samples, user_path
from jaxcp.storage.remote import File, RemoteFile, RemoteFolder, bucket_file, bucket_folder

FileOrFolder = File | RemoteFolder

# File systems, hubs and export jobs leave these files beside the data.
_NOT_DATA = (
    *(".*", "README*", "LICENSE*", "dataset_info.json", "dataset_infos.json"),
    *("_SUCCESS", "_*metadata", "__MACOSX", "Thumbs.db", "desktop.ini"),
)
# The files under these keys are scored. Those under any other key are trained on.
_SCORED = {"data.held_out.files", "--text", "--records"}
# Installations differ in whether they include these.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "holdout", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SEPARATORS = re.compile(r"[-._ 0-9/]+")
_SHARD = re.compile(r"(?P<data>/data)?/(?P<split>\w+)-\d{5}-of-\d{5}[^/]*$")
# Plain texts with other suffixes are mostly source code, in which `train.py` and `test/` are no splits.
_CORPUS_SUFFIXES = {"", ".txt", ".text", ".raw", ".tokens"}


class Listing(NamedTuple):
    key: str  # the config key or option under which the user gave the entries
    description: str
    paths: Sequence[File]
    entries: dict[str, list[int]]  # for each path or glob that the user gave, its files' indices in `paths`
    notes: list[str]


def list_files(entries: Sequence[str] | None, key: str) -> Listing:
    """If `entries` is None, it lists the source files of Python's standard library."""
    if entries is None:
        library = _standard_library()
        return Listing(key, f"{len(library):,} source files of Python's standard library", library, {}, [])
    if not entries:
        raise InputError(f"{key}=[] names no file; list some, or leave it out.")
    passed_over: list[FileOrFolder] = []
    datasets = cache(dataset_folder)  # all entries in one data set then come from the same commit
    splits = {entry: _splits_of(_files_of(entry, key, passed_over, datasets)) for entry in entries}
    found = {entry: _choose_split(splits[entry], for_training=key not in _SCORED) for entry in entries}
    unique: dict[str, File] = {}
    for path in itertools.chain.from_iterable(found.values()):
        unique.setdefault(_identity(path), path)
    paths = list(unique.values())
    indices = {identity: index for index, identity in enumerate(unique)}

    passed_over = sorted(set(passed_over) - set(paths), key=_parts)  # a glob may have named some
    notes = [f"{len(passed_over):,} passed over as no data, such as {str(path)!r}" for path in passed_over[:1]]
    left_out = [path for entry in found for path in _left_out(splits[entry], found[entry], unique, entry, key)]
    if left_out := list(dict.fromkeys(left_out)):
        notes.append(f"{len(left_out):,} of other splits left out, such as {str(left_out[0])!r}")
    if repeats := sum(len(found[entry]) for entry in entries) - len(paths):
        notes.append(f"{repeats:,} named again, and read once; data.sources can give files more weight")
    by_entry = {entry: [indices[_identity(path)] for path in each] for entry, each in found.items()}
    description = repr(str(paths[0])) + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
    return Listing(key, description, paths, by_entry, notes)


def _choose_split(splits: dict[File, str], for_training: bool) -> list[File]:
    """Keeps the training split. For scoring it keeps the validation split, or else the test split.

    The names are those that Hugging Face `datasets` knows. A word such as `train`, `dev` or `test` names a split if it
    stands in a file's or a folder's name between `-`, `.`, `_`, spaces or digits. In `NAME-00000-of-00002.parquet`, any
    `NAME` may be a split. Files whose names do not tell them apart are all kept, so `data/test-*` means what it says.
    """
    present = set(splits.values())
    scored = "validation" if "validation" in present else "test"
    wanted = "train" if for_training else scored
    return [file for file, split in splits.items() if split in (wanted, "") or len(present) == 1]


def _splits_of(files: Sequence[File]) -> dict[File, str]:
    """Returns each file's split, or "" if its path names none. The folders above all of the files do not count."""
    paths = [str(file).lower() for file in files]
    top = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071  (it is cut back to a whole folder)
    below = [path.removeprefix(top) for path in paths]
    splits = list(map(_split_named_in, below))

    for index, name in _other_split_names(paths).items():
        splits[index] = f"{splits[index]} {name}"
    if "" in splits:
        has_train = "train" in splits
        splits = [name if name and _is_meant(path, has_train) else "" for name, path in zip(splits, below, strict=True)]
    return dict(zip(files, splits, strict=True))


def _other_split_names(paths: list[str]) -> dict[int, str]:
    """Finds the shards of splits such as `train_sft` or `unsupervised`, and returns that name by the path's index.

    The names of shards are splits if one of them has a usual word, or if a folder called `data` has several.
    """
    shards = {index: shard for index, path in enumerate(paths) if (shard := _SHARD.search(f"/{path}"))}
    names_in_data = {shard["split"] for shard in shards.values() if shard["data"]}
    if len(names_in_data) < 2 and not any(_split_named_in(shard["split"]) for shard in shards.values()):
        return {}
    return {index: shard["split"] for index, shard in shards.items() if shard["split"] not in _SPLIT_WORDS}


def _split_named_in(path: str) -> str:
    """A path that names several splits, such as `train/test_cases.json`, is in none of the three usual ones."""
    return " and ".join(sorted({_SPLIT_WORDS[word] for word in _SEPARATORS.split(path) if word in _SPLIT_WORDS}))


def _is_meant(path: str, has_train: bool) -> bool:
    """Among files that name no split, a plain text such as `The test of time.txt` may have the word by chance."""
    suffix = content_suffix(path)
    if suffix in RECORD_SUFFIXES:
        return True
    stems = (part.partition(".")[0].strip("-_ 0123456789") for part in PurePosixPath(path).parts)
    is_word_alone = any(stem in _SPLIT_WORDS for stem in stems)
    return suffix in _CORPUS_SUFFIXES and (has_train or is_word_alone)


def _left_out(splits: dict[File, str], kept: list[File], taken: Collection[str], entry: str, key: str) -> list[File]:
    """Returns the entry's files of other splits that no other entry takes. It refuses to lose any that are in doubt."""
    left_out = [path for path in splits if _identity(path) not in taken]
    if not kept or (left_out and not set(splits.values()) <= set(_SPLIT_WORDS.values())):
        first = (left_out or list(splits))[0]
        other = (kept or [path for path in splits if path != first])[-1]
        raise InputError(
            f"{key}: {entry!r} has files whose names suggest different splits, such as {str(first)!r} and "
            f"{str(other)!r}; list only the files, folders or globs to read, with each split as an entry of its own."
        )
    return left_out


def _identity(path: File) -> str:
    return os.path.abspath(path) if is_local(path) else str(path)  # noqa: PTH100  (it drops `..`)


def _files_of(
    entry: str, key: str, passed_over: list[FileOrFolder], datasets: Callable[[str], RemoteFolder]
) -> list[File]:
    matches: Sequence[FileOrFolder] = _remote_matches(entry, key, datasets) if is_url(entry) else _local_matches(entry)
    if entry.endswith("/"):
        matches = [match for match in matches if match.is_dir()]
    if not matches:
        remedy = "check the URL" if is_url(entry) else f"check the path, which starts from {Path.cwd()}"
        raise InputError(f"{key}: {entry!r} matches no file; {remedy}.")
    try:
        files = [file for match in sorted(matches, key=_parts) for file in _within(match, key, passed_over, ())]
    except OSError as error:
        raise InputError(f"{key}: {error.filename!r} cannot be read: {error.strerror}; check it.") from None
    if not files:
        raise InputError(f"{key}: {entry!r} is a folder with no data in it; give one that holds some.")
    return list(dict.fromkeys(files))


def _parts(path: FileOrFolder) -> list[str]:
    """Returns a sort key under which files keep their order when their folder moves to a bucket."""
    return str(path).split("/")


def _local_matches(entry: str) -> list[Path]:
    pattern = str(user_path(entry)) if entry else ""
    # The entry is tried as a literal name first, since a file's name may contain a glob's brackets.
    matches = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
    return list(map(Path, matches)) or shipped_samples(entry)


def _remote_matches(url: str, key: str, datasets: Callable[[str], RemoteFolder]) -> list[RemoteFile | RemoteFolder]:
    if url.startswith("hf://"):
        top, path = split_dataset_url(url)
        return list(_matching(datasets(top), [part for part in path.split("/") if part]))
    if not url.startswith(("gs://", "s3://")):
        raise InputError(f"{key}: {url!r} is no gs://, s3:// or hf://datasets/ URL; download it first.")
    if file := bucket_file(url):
        return [file]
    # Only the folder above the first wildcard is listed, since credentials may cover no more than that.
    parts = url.rstrip("/").split("/")
    fixed = next((index for index in range(3, len(parts)) if glob.escape(parts[index]) != parts[index]), len(parts))
    folder = bucket_folder("/".join(parts[:fixed]))
    return list(_matching(folder, parts[fixed:])) if folder.children else []


def _matching(path: RemoteFile | RemoteFolder, parts: list[str]) -> Iterator[RemoteFile | RemoteFolder]:
    """Follows the rules of a local glob: `**` spans any number of folders, and no wildcard matches a leading dot."""
    if not parts or (parts == ["**"] and isinstance(path, RemoteFile)):
        yield path
    elif isinstance(path, RemoteFolder):
        part, *rest = parts
        if part in path.children:
            yield from _matching(path.children[part], rest)
            return
        if part == "**":
            yield from _matching(path, rest)
        for name, child in path.children.items():
            if fnmatchcase(name, part) and (part.startswith(".") or not name.startswith(".")):
                yield from _matching(child, parts if part == "**" else rest)


def _within(path: Any, key: str, passed_over: list[FileOrFolder], above: tuple[FileOrFolder, ...]) -> Iterator[File]:
    if not path.is_dir():
        if is_local(path) and path.exists() and not path.is_file():
            raise InputError(f"{key}: {str(path)!r} is a pipe or a device, but is read twice; save it as a file.")
        yield path
        return
    children = {child.name: child for child in sorted(path.iterdir(), key=lambda child: child.name)}
    if "dataset_dict.json" in children:
        splits = ", ".join(repr(str(child)) for child in children.values() if child.is_dir())
        raise InputError(f"{key}: {str(path)!r} holds a data set's splits; choose among {splits}.")
    if "state.json" in children and "dataset_info.json" in children:
        yield from _saved_shards(children)
    elif (real := path.resolve()) not in above:  # a link may lead back up
        for name, child in children.items():
            if any(fnmatchcase(name.lower(), pattern.lower()) for pattern in _NOT_DATA):
                passed_over.append(child)
            else:
                yield from _within(child, key, passed_over, (*above, real))


def _saved_shards(children: dict[str, File]) -> list[File]:
    """Returns the data files of a folder that `datasets` saved. The folder's other Arrow files are caches of `map`."""
    with opened(state := children["state.json"]) as file:
        content = file.read()
    try:
        names = [str(shard["filename"]) for shard in json.loads(content)["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{str(state)!r} lists no _data_files; call save_to_disk again.") from None
    if missing := [name for name in names if name not in children]:
        raise InputError(f"{str(state)!r} lists {missing[0]}, which is not beside it; copy the folder again.")
    return [children[name] for name in names]


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = []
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
