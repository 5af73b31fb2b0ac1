"""Finds, reads and writes users' files."""

import contextlib
import json
import os
import reprlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxcp._errors import InputError
from jaxcp._text import MAX_CHARACTERS, text_blocks, whole_text

_PACKAGE = Path(__file__).parent
# A wheel holds `configs/` and `models/` inside the package, and a checkout holds them beside it.
_SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111  (pathlib's raises on a name like `~notes.txt`)


def cache_home() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxcp"


def own_or_shipped(text: str, folder: str, key: str) -> Path:
    """The user's file, or else the one that jaxcp ships under that path. `key` is where the user gave it."""
    path = user_path(text)
    shipped = {f"{folder}/{file.name}": file for file in sorted((_SHIPPED / folder).glob("*.yaml"))}
    if os.path.exists(path):  # noqa: PTH110  (pathlib's raises on a name that is too long)
        return path
    if path.as_posix() in shipped:
        return shipped[path.as_posix()]
    raise InputError(f"{key}={text!r} does not exist; give a YAML file of yours, or one of {', '.join(shipped)}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{str(path)!r}, line {error.lineno}: {error.msg}; correct the JSON there.") from None
    except RecursionError:
        raise InputError(f"{str(path)!r} is nested too deeply to be settings; give another file.") from None
    if not isinstance(content, dict):
        raise InputError(f"{str(path)!r} holds {reprlib.repr(content)}, but must hold a JSON object; correct it.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


def output_files(output: str, suffixes: Sequence[str], overwrite: bool) -> list[Path]:
    """Of a command's `--output`, which may end in one of the suffixes."""
    stem = str(user_path(output))
    stem = next((stem.removesuffix(suffix) for suffix in suffixes if stem.endswith(suffix)), stem)
    if not output or output.endswith("/") or Path(stem).name in ("", ".."):
        raise InputError(
            f"--output={output!r} must be a name, which gets the ending {' and '.join(suffixes)}; try out."
        )
    files = [Path(stem + suffix) for suffix in suffixes]
    if taken := [path for path in files if (os.path.isdir if overwrite else os.path.exists)(path)]:
        raise InputError(f"{str(taken[0])!r} exists; choose another --output, or pass --overwrite to replace a file.")
    return files


def make_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be written ({error.strerror}); choose another --output.") from None


@contextlib.contextmanager
def whole_or_nothing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder beside `folder`, which takes its place if all goes well."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        try:
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)


def read_text(path: Path, limit: int = MAX_CHARACTERS) -> str:
    try:
        with path.open("rb") as file:
            return whole_text(text_blocks(file, str(path)), str(path), limit)
    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be read: {error.strerror}; give a readable file.") from None
