"""The run's folder, which one trainer uses at a time."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from jaxcp._errors import InputError
from jaxcp._files import user_path

CHECKPOINTS, METRICS = "checkpoints", "metrics.jsonl"
DIGESTS = "data_digests.json"  # of each file, so that a refused resume can say which one changed
MODEL = "model"  # a Hugging Face folder with no weights, so that the run needs nothing of its source


@contextlib.contextmanager
def claim(output_dir: str) -> Iterator[Path]:
    """Makes the folder and locks it. The lock ends with the process, however that ends."""
    folder = user_path(output_dir)
    if os.path.lexists(folder / MODEL) and not (folder / CHECKPOINTS).is_dir():
        raise InputError(f"output_dir={output_dir!r} holds {MODEL!r}, a name that a run needs; choose another folder.")
    with contextlib.ExitStack() as stack:
        try:
            (folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
            (folder / METRICS).open("a").close()
            lock = stack.enter_context((folder / ".lock").open("a"))
        except OSError as error:
            raise InputError(
                f"output_dir={output_dir!r} must be a writable folder, but: {error}; choose another."
            ) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"output_dir={output_dir!r} is in use by another trainer; stop that one, or choose another folder."
            ) from None
        except OSError:
            print(f"note: {folder} is on a file system with no locks, so take care to run one trainer in it.")
        yield folder
