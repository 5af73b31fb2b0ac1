"""The run's folder, which one trainer uses at a time."""

import contextlib
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxcp._errors import InputError, RunError
from jaxcp._files import user_path
from jaxcp._terminal import say
from jaxcp.hf.repository import is_description
from jaxcp.parallel.hosts import Hosts
from jaxcp.train.checkpoint import checkpoints_in, clear_leftovers

CHECKPOINTS, METRICS = "checkpoints", "metrics.jsonl"
DIGESTS = "data_digests.json"  # of each file, so that a refused resume can say which one changed
MODEL = "model"  # a Hugging Face folder with no weights, so that the run needs nothing of its source
_LOCK = ".lock"


@contextlib.contextmanager
def claim(output_dir: str, hosts: Hosts) -> Iterator[Path]:
    """Makes the folder and locks it. The lock ends with the first process, however that ends."""
    folder = user_path(output_dir)
    with contextlib.ExitStack() as stack:
        with hosts.together(), _writing_in(output_dir):
            if hosts.is_first:
                stack.enter_context(_locked(folder, output_dir))
        _check_all_share(folder, output_dir, hosts)
        yield folder


@contextlib.contextmanager
def _locked(folder: Path, output_dir: str) -> Iterator[None]:
    # A run with no checkpoint makes this folder anew, so it must be an earlier try's.
    is_ours = (folder / _LOCK).exists() and all(map(is_description, (folder / MODEL).rglob("*.*")))
    if os.path.lexists(folder / MODEL) and not is_ours and not checkpoints_in(folder / CHECKPOINTS):
        raise InputError(f"output_dir={output_dir!r} holds {MODEL!r}, a name that a run needs; choose another folder.")
    (folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
    (folder / METRICS).open("a").close()
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"output_dir={output_dir!r} is in use by another trainer; stop that one, or choose another folder."
            ) from None
        except OSError:
            say(f"note: {folder} is on a file system with no locks, so take care to run one trainer in it.")
        clear_leftovers(folder / CHECKPOINTS)
        yield


def _check_all_share(folder: Path, output_dir: str, hosts: Hosts) -> None:
    """Each process writes its own shards of a checkpoint, so all must write in a folder that the first has made."""
    with contextlib.ExitStack() as stack:
        with hosts.together(), _writing_in(output_dir):
            made = tempfile.TemporaryDirectory(prefix=".probe-", dir=folder / CHECKPOINTS) if hosts.is_first else None
            name = Path(stack.enter_context(made)).name if made else None
        probe = folder / CHECKPOINTS / hosts.exchange(name)[0]
        with hosts.together(), _writing_in(output_dir, " that all processes share"):
            (probe / str(hosts.index)).write_text("a disk with no room takes an empty file")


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
