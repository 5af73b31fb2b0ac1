"""The run's folder, on a disk or in a bucket, which one trainer uses at a time."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import filelock

from jaxcp._errors import InputError, RunError, UnreachableError
from jaxcp._terminal import say
from jaxcp.distributed.hosts import Hosts
from jaxcp.hf.repository import CHECKPOINTS, LOCK, is_description
from jaxcp.runs.bucket import Lease, Mirror
from jaxcp.runs.checkpoint import check_arrays_can_be_written, checkpoints_in, clear_leftovers
from jaxcp.storage.files import Location, check_bucket, files_under, location, reaching

if TYPE_CHECKING:
    from upath import UPath

METRICS, WANDB_ID = "metrics.jsonl", "wandb_id"
DIGESTS = "data_digests.json"  # a digest of each data file, so that a refused resume can name the changed one
MODEL = "model"  # a Hugging Face folder with no weights, so that the run needs nothing of its source

Interruptible = Callable[[], contextlib.AbstractContextManager[None]]


class RunFolder(NamedTuple):
    stored: Location  # output_dir
    logs: Path  # where metrics, dashboards and profiles are written: output_dir, or for a bucket a local mirror of it
    check_claim: Callable[[], None] = lambda: None  # raises if another trainer has taken the folder over
    store_logs: Callable[[], None] = lambda: None  # brings the bucket up to date with the mirror


def claim(
    output_dir: str, hosts: Hosts, interruptible: Interruptible = contextlib.nullcontext
) -> contextlib.AbstractContextManager[RunFolder]:
    """Makes the folder, locks it, and checks that all processes can save in it.

    `interruptible` is entered while process 0 waits for the lease that a killed trainer left in a bucket.
    """
    folder = location(output_dir)
    if isinstance(folder, Path):
        return _on_disk(folder, output_dir, hosts)
    return _in_bucket(folder, output_dir, hosts, interruptible)


@contextlib.contextmanager
def _on_disk(folder: Path, output_dir: str, hosts: Hosts) -> Iterator[RunFolder]:
    with contextlib.ExitStack() as stack:
        with hosts.together(), _writing_in(output_dir):
            if hosts.is_first:
                _refuse_a_users_model(folder, output_dir)
                (folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(folder, output_dir))
                clear_leftovers(folder / CHECKPOINTS)
        _try_a_commit(folder, output_dir, hosts)
        with hosts.together(), _writing_in(output_dir):
            if hosts.is_first:
                (folder / METRICS).open("a").close()
        yield RunFolder(folder, folder)


@contextlib.contextmanager
def _locked(folder: Path, output_dir: str) -> Iterator[None]:
    """Holds a file lock, which the system releases when the process ends for any reason."""
    (folder / LOCK).open("a").close()
    # Keeping the file also rules out filelock's fallback to a marker file, which a kill would leave in the way.
    lock = filelock.FileLock(folder / LOCK, blocking=False, preserve_lock_file=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except filelock.Timeout:
            raise InputError(
                f"output_dir={output_dir!r} is in use by another trainer; stop that one, or choose another folder."
            ) from None
        except OSError:
            say(f"note: {folder} is on a file system with no locks, so take care to run one trainer in it.")
        yield


def _try_a_commit(folder: Path, output_dir: str, hosts: Hosts) -> None:
    """Does what a save will do: process 0 makes a folder, each process writes in it, and process 0 renames it."""
    with contextlib.ExitStack() as stack:
        with hosts.together(), _writing_in(output_dir):
            name = Path(tempfile.mkdtemp(prefix=".probe-", dir=folder / CHECKPOINTS)).name if hosts.is_first else None
        probe = folder / CHECKPOINTS / hosts.exchange(name)[0]
        renamed = probe.with_name(f"{probe.name}-renamed")
        for path in (probe, renamed) if hosts.is_first else ():
            stack.callback(shutil.rmtree, path, ignore_errors=True)
        with hosts.together(), _writing_in(output_dir, " that all processes share"):
            (probe / str(hosts.index)).write_text("a disk with no room takes an empty file")
        with hosts.together():
            try:
                if hosts.is_first:
                    probe.rename(renamed)
            except OSError as error:
                raise InputError(
                    f"output_dir={output_dir!r} cannot hold checkpoints, since a folder in it cannot be renamed "
                    f"({error.strerror}). If it is a mounted bucket, give the bucket's gs:// URL; else choose a disk."
                ) from None


@contextlib.contextmanager
def _in_bucket(folder: "UPath", output_dir: str, hosts: Hosts, interruptible: Interruptible) -> Iterator[RunFolder]:
    lease, is_held, is_reachable = Lease(folder / LOCK), False, True
    check_claim = lease.check if hosts.is_first else lambda: None
    with tempfile.TemporaryDirectory(prefix="jaxcp-", ignore_cleanup_errors=True) as scratch:
        logs = Path(scratch, folder.name or folder.drive)
        mirror = Mirror(logs, folder, check_claim)
        try:
            with hosts.together(), reaching(folder):
                check_bucket(folder)
                logs.mkdir()
                if hosts.is_first:
                    _refuse_a_users_model(folder, output_dir)
                    with interruptible():
                        lease.take()
                    is_held = True
                    clear_leftovers(folder / CHECKPOINTS)
                    mirror.start([METRICS, WANDB_ID])
                    (logs / METRICS).open("a").close()
                else:
                    mirror.start([])
            with hosts.together(), reaching(folder):  # each machine has credentials of its own
                probe = folder / f".probe-{hosts.index}"
                probe.fs.pipe_file(probe.path, b"")
                try:
                    check_arrays_can_be_written(probe)
                finally:
                    probe.fs.rm_file(probe.path)
            try:
                yield RunFolder(folder, logs, check_claim, mirror.upload)
            except BaseException as error:
                if not isinstance(error, UnreachableError):
                    with contextlib.suppress(Exception):  # the first failure is the one to report
                        mirror.upload()
                raise
            mirror.upload()
        except UnreachableError:
            is_reachable = False
            raise
        finally:
            mirror.end()
            lease.end(tells_bucket=is_held and is_reachable)


def _refuse_a_users_model(folder: Location, output_dir: str) -> None:
    """A run with no checkpoint overwrites its `model` folder, so this refuses one that no earlier run has written."""
    model = folder / MODEL
    if not (os.path.lexists(model) if isinstance(model, Path) else model.exists()):
        return
    is_ours = (folder / LOCK).exists() and all(is_description(Path(name)) for name in files_under(model))
    if not is_ours and not checkpoints_in(folder / CHECKPOINTS):
        raise InputError(f"output_dir={output_dir!r} holds {MODEL!r}, a name that a run needs; choose another folder.")


@contextlib.contextmanager
def _writing_in(output_dir: str, rule: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RunError(
                f"{output_dir!r} has no room ({error.strerror}); its checkpoints stand. Make some."
            ) from None
        raise InputError(
            f"output_dir={output_dir!r} must be a writable folder{rule}, but: {error}; choose another."
        ) from None
