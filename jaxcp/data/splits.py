"""Chooses among the files of a folder or a glob when their names say that they are a data set's splits.

The names are those that Hugging Face `datasets` knows. A word such as `train`, `dev` or `test` names a split if it
stands in a file's or a folder's name between `-`, `.`, `_`, spaces or digits. In `NAME-00000-of-00002.parquet`, any
`NAME` may be a split.
"""

import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from jaxcp.data.records import RECORD_SUFFIXES, content_suffix
from jaxcp.storage.remote import File

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "holdout", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SEPARATORS = re.compile(r"[-._ 0-9/]+")
_SHARD = re.compile(r"(?P<data>/data)?/(?P<split>\w+)-\d{5}-of-\d{5}[^/]*$")
# Plain texts with other suffixes are mostly source code, in which `train.py` and `test/` are no splits.
_CORPUS_SUFFIXES = {"", ".txt", ".text", ".raw", ".tokens"}


class Choice(NamedTuple):
    kept: list[File]
    left_out: list[File]  # the files of other splits
    is_clear: bool  # whether the names leave no doubt that `kept` is the split that was asked for


def choose_split(files: Sequence[File], for_training: bool) -> Choice:
    """Keeps the training split. For scoring it keeps the validation split, or else the test split.

    Files whose names do not tell them apart are all kept, so `data/test-*` means what it says.
    """
    splits = _splits_of(files)
    present = set(splits)
    if len(present) == 1:
        return Choice(list(files), [], is_clear=True)
    wanted = "train" if for_training else "validation" if "validation" in present else "test"
    kept = [file for file, split in zip(files, splits, strict=True) if split in (wanted, "")]
    left_out = [file for file, split in zip(files, splits, strict=True) if split not in (wanted, "")]
    is_each_named = present <= set(_WORDS.values())
    return Choice(kept, left_out, is_clear=not left_out or (is_each_named and wanted in present))


def _splits_of(files: Sequence[File]) -> list[str]:
    """Returns each file's split, or "" if its path names none. The folders above all of the files do not count."""
    paths = [str(file).lower() for file in files]
    top = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071  (it is cut back to a whole folder)
    below = [path.removeprefix(top) for path in paths]
    splits = list(map(_split_named_in, below))

    for index, name in _other_split_names(paths).items():
        splits[index] = f"{splits[index]} {name}"
    if "" not in splits:
        return splits
    has_train = "train" in splits
    return [split if split and _is_meant(path, has_train) else "" for split, path in zip(splits, below, strict=True)]


def _other_split_names(paths: list[str]) -> dict[int, str]:
    """Finds the shards of splits such as `train_sft` or `unsupervised`, and returns that name by the path's index.

    The names of shards are splits if one of them has a usual word, or if a folder called `data` has several.
    """
    shards = {index: shard for index, path in enumerate(paths) if (shard := _SHARD.search(f"/{path}"))}
    names_in_data = {shard["split"] for shard in shards.values() if shard["data"]}
    if len(names_in_data) < 2 and not any(_split_named_in(shard["split"]) for shard in shards.values()):
        return {}
    return {index: shard["split"] for index, shard in shards.items() if shard["split"] not in _WORDS}


def _split_named_in(path: str) -> str:
    """A path that names several splits, such as `train/test_cases.json`, is in none of the three usual ones."""
    return " and ".join(sorted({_WORDS[word] for word in _SEPARATORS.split(path) if word in _WORDS}))


def _is_meant(path: str, has_train: bool) -> bool:
    """Among files that name no split, a plain text such as `The test of time.txt` may have the word by chance."""
    suffix = content_suffix(path)
    if suffix in RECORD_SUFFIXES:
        return True
    is_word_alone = any(part.partition(".")[0].strip("-_ 0123456789") in _WORDS for part in PurePosixPath(path).parts)
    return suffix in _CORPUS_SUFFIXES and (has_train or is_word_alone)
