"""The run's folder, on a disk or in a bucket, which one trainer uses at a time."""

import contextlib
import errno
import shutil
import tempfile
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import filelock

from jaxcp._errors import InputError, RunError
from jaxcp._terminal import say
from jaxcp.distributed.hosts import Hosts
from jaxcp.hf.repository import CHECKPOINTS, LOCK, is_description
from jaxcp.runs.bucket import Lease, Mirror, check_can_save, clear_leftovers
from jaxcp.runs.checkpoint import Checkpoint, checkpoints_in
from jaxcp.storage.files import Location, check_bucket, files_under, location, reaching

if TYPE_CHECKING:
    from upath import UPath

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"  # a few of the answers that a run has sampled
WANDB_ID = "wandb_id"
DIGESTS = "data_digests.json"  # a digest of each data file, so that a refused resume can name the changed one
MODEL = "model"  # a Hugging Face folder with no weights, so that the run needs nothing of its source

Interruptible = Callable[[], contextlib.AbstractContextManager[None]]


class RunFolder(NamedTuple):
    stored: Location  # output_dir
    logs: Path  # where metrics, dashboards and profiles are written: output_dir, or for a bucket a local mirror of it
    check_claim: Callable[[], None] = lambda: None  # raises if another trainer has taken the folder over
    store_logs: Callable[[], None] = lambda: None  # brings the bucket up to date with the mirror

    @property
    def checkpoints(self) -> Location:
        return self.stored / CHECKPOINTS


def checkpoints_of(output_dir: str) -> list[Checkpoint]:
    """Lists a run's checkpoints, with the newest first. It needs no claim."""
    return checkpoints_in(location(output_dir) / CHECKPOINTS)


@contextlib.contextmanager
def claim(output_dir: str, hosts: Hosts, interruptible: Interruptible = contextlib.nullcontext) -> Iterator[RunFolder]:
    """Makes the folder, locks it, and checks that all processes can save in it.

    `interruptible` is entered while process 0 waits for the lease that a killed trainer left in a bucket.
    """
    folder = location(output_dir)
    with hosts.together(), _writing_in(output_dir), reaching(folder):
        check_bucket(folder)
        if hosts.is_first:
            _refuse_a_users_model(folder, output_dir)
    with contextlib.ExitStack() as stack:
        if isinstance(folder, Path):
            run = _claim_on_disk(folder, output_dir, hosts, stack)
        else:
            run = _claim_in_bucket(folder, hosts, interruptible, stack)
        with hosts.together(), _writing_in(output_dir):
            if hosts.is_first:
                (run.logs / METRICS).open("a").close()
        yield run


def _claim_in_bucket(
    folder: "UPath", hosts: Hosts, interruptible: Interruptible, stack: contextlib.ExitStack
) -> RunFolder:
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxcp-", ignore_cleanup_errors=True))
    logs = Path(scratch, folder.name or folder.drive)
    logs.mkdir()
    lease = Lease(folder / LOCK)
    check_claim = lease.check if hosts.is_first else lambda: None
    mirror = Mirror(logs, folder, check_claim)
    with hosts.together(), reaching(folder):
        if hosts.is_first:
            with interruptible():
                stack.enter_context(lease.held())
            clear_leftovers(folder / CHECKPOINTS)
            mirror.download([METRICS, SAMPLES, WANDB_ID])
    with hosts.together(), reaching(folder):  # each machine has credentials of its own
        check_can_save(folder / f".probe-{hosts.index}")
    stack.enter_context(mirror.uploading())
    return RunFolder(folder, logs, check_claim, mirror.upload)


def _claim_on_disk(folder: Path, output_dir: str, hosts: Hosts, stack: contextlib.ExitStack) -> RunFolder:
    """Takes a file lock, which the system releases when the process ends for any reason."""
    if not fnmatchcase(path := str(folder.absolute()), path):
        raise InputError(
            f"output_dir={output_dir!r} cannot hold checkpoints, since Orbax takes the square brackets in {path!r} for "
            "a pattern, and then saves arrays that it cannot read; choose a path without them."
        )
    with hosts.together(), _writing_in(output_dir):
        if hosts.is_first:
            (folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
            (folder / LOCK).open("a").close()
            try:
                # Keeping the file also rules out filelock's fallback to a marker file, which a kill would leave behind.
                stack.enter_context(filelock.FileLock(folder / LOCK, blocking=False, preserve_lock_file=True))
            except filelock.Timeout:
                raise InputError(
                    f"output_dir={output_dir!r} is in use by another trainer; stop that one, or choose another folder."
                ) from None
            except OSError:
                say(f"note: {folder} is on a file system with no locks, so take care to run one trainer in it.")
    _try_a_commit(folder / CHECKPOINTS, output_dir, hosts)
    return RunFolder(folder, folder)


def _try_a_commit(checkpoints: Path, output_dir: str, hosts: Hosts) -> None:
    """Does what a save will do: process 0 makes a folder, each process writes in it, and process 0 renames it."""
    with contextlib.ExitStack() as stack:
        name = None
        with hosts.together(), _writing_in(output_dir):
            if hosts.is_first:  # with this suffix, Orbax deletes the folder if a kill leaves it behind
                name = Path(tempfile.mkdtemp(".orbax-checkpoint-tmp", ".probe-", checkpoints)).name
                stack.callback(shutil.rmtree, checkpoints / name, ignore_errors=True)
                (checkpoints / name / "new").mkdir()
        probe = checkpoints / hosts.exchange(name)[0] / "new"
        with hosts.together(), _writing_in(output_dir, " that all processes share"):
            (probe / str(hosts.index)).write_text("a disk with no room takes an empty file")
        with hosts.together():
            try:
                if hosts.is_first:
                    probe.rename(probe.with_name("renamed"))
            except OSError as error:
                raise InputError(
                    f"output_dir={output_dir!r} cannot hold checkpoints, since a folder in it cannot be renamed "
                    f"({error.strerror}). If it is a mounted bucket, give the bucket's gs:// URL; else choose a disk."
                ) from None


def _refuse_a_users_model(folder: Location, output_dir: str) -> None:
    """A run with no checkpoint overwrites its `model` folder, so this refuses one that no earlier run has written."""
    model = folder / MODEL
    if not (model.exists() or model.is_symlink()):
        return
    is_ours = (folder / LOCK).exists() and all(is_description(Path(name)) for name in files_under(model))
    if not is_ours and not checkpoints_of(output_dir):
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
