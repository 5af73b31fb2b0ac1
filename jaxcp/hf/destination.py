"""Writes an export's folder whole or not at all, and never in the place of files that are not an export's."""

import contextlib
import glob
import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import filelock

from jaxcp._errors import InputError, RunError, UnreachableError
from jaxcp.hf.adapter import OWN_BASE
from jaxcp.hf.export import was_exported
from jaxcp.hf.repository import ADAPTER_CONFIG, GENERATION_CONFIG, TOKENIZER_FILES
from jaxcp.storage.files import Location, files_under, folders_in, is_local, location, reaching, whole_or_nothing

_BESIDE_WEIGHTS = (
    "config.json",
    GENERATION_CONFIG,
    "model.safetensors.index.json",
    ADAPTER_CONFIG,
    *TOKENIZER_FILES,
)


@contextlib.contextmanager
def new_export(
    destination: str, overwrite: bool, option: str = "--overwrite", last: str = "config.json"
) -> Iterator[Path]:
    """Yields an empty folder to fill. `option` is how a user asks to overwrite, and `last` is uploaded last."""
    folder = location(destination)
    is_written = False
    try:
        _check_destination(folder, overwrite, option)
        with whole_or_nothing(folder, last=last) as partial, _in_place_of_dead_exports(partial.parent, folder.name):
            partial.mkdir()
            yield partial
            _check_destination(folder, overwrite, option)
            is_written = True
    except UnreachableError as error:
        if not is_written:
            raise
        raise UnreachableError(f"{error} A part of the export may be there, so add {option}.") from error
    except OSError as error:
        if is_local(folder):
            outcome = ", so it is as it was. Make room or get access."
        else:
            outcome = ". An export to a bucket is written under TMPDIR first; make room there, or set it."
        raise RunError(f"writing {destination!r} failed ({error}){outcome}") from None


@contextlib.contextmanager
def _in_place_of_dead_exports(scratch: Path, name: str) -> Iterator[None]:
    """Deletes the scratch folders that killed exports of this name left beside `scratch`, and marks that one as in use.

    An export holds a lock in its scratch folder, which the system releases however the process ends.
    """
    lock_name = f"{name[:48]}.export-lock"
    for lock in scratch.parent.glob(f".partial-*/{glob.escape(lock_name)}"):
        # A folder with `old` may hold the only copy of the export that was being replaced.
        with contextlib.suppress(OSError):
            with _lock(lock):
                is_waste = not lock.with_name("old").exists()
            if is_waste:
                shutil.rmtree(lock.parent)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the file system has no locks
            stack.enter_context(_lock(scratch / lock_name))
        yield


def _lock(path: Path) -> filelock.BaseFileLock:
    """Taking it raises an OSError if another process holds it."""
    return filelock.FileLock(path, blocking=False, preserve_lock_file=True)


def _check_destination(folder: Location, overwrite: bool, option: str) -> None:
    with reaching(folder):
        if folder.is_file():
            raise InputError(f"{str(folder)!r} is a file, but the export is a folder; choose another path.")
        if folder.resolve() == Path.cwd() or folder.is_mount():
            raise InputError(f"{str(folder)!r} is the working directory or a mount point; name a new folder inside it.")
        if not (folders_in(folder) or files_under(folder)):
            return
        if not overwrite:
            raise InputError(
                f"{str(folder)!r} is not empty; choose a new folder, or pass {option} to replace an export."
            )
        files = files_under(folder)
        ours = _exported_files(folder, files, "")
        if ADAPTER_CONFIG in ours:
            ours |= _exported_files(folder, files, f"{OWN_BASE}/")
    if foreign := [name for name in files if name not in ours]:
        raise InputError(
            f"{str(folder)!r} holds {foreign[0]}, which is no part of an export and would be lost; move it away, or "
            "choose a new folder."
        )


def _exported_files(folder: Location, files: list[str], prefix: str) -> set[str]:
    """Returns the weights under `prefix` that jaxcp wrote, and if there are any, the files that go with them."""
    weights = {name for name in files if _matches(name, f"{prefix}*.safetensors") and was_exported(folder / name)}
    beside = [prefix + pattern for pattern in _BESIDE_WEIGHTS]
    return weights and weights | {name for name in files if _matches(name, *beside)}


def _matches(name: str, *patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
