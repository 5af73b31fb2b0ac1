"""What a run in a bucket needs in place of a file lock, of appending to its logs, and of renaming a folder."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorstore

from jaxcp._errors import InputError, RunError, UnreachableError
from jaxcp._terminal import say
from jaxcp.runs.checkpoint import saves_in, short_reason
from jaxcp.storage.files import bucket_failure, files_under, reaching, remove_folder

if TYPE_CHECKING:
    from upath import UPath

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 60.0
UPLOAD_SECONDS = 60.0
_SAVED_FILES = ("_CHECKPOINT_METADATA", "orbax.checkpoint", "state")  # what Orbax writes before it commits a step


class Lease:
    """Keeps a second trainer out of a run's folder. A bucket has no lock that ends with a process.

    The lease is an object that names its holder, who rewrites it every few seconds. Each write is conditional on the
    object's generation, so if two trainers race, only one succeeds. A lease that stays unchanged for long enough
    belongs to a killed trainer, and is taken over. Ages are measured on the bucket's clock, so the machines' clocks may
    differ.
    """

    def __init__(self, path: "UPath") -> None:
        self._path = path
        self._holder = uuid.uuid4().hex
        self._renewed = 0.0
        self._is_lost = False
        self._renewing = threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Takes the lease, renews it, and releases it. If the bucket is out of reach then, it is left to expire."""
        self.take()
        try:
            with _repeating(self._renew, RENEW_SECONDS, at_end=self.release):  # `check` reports a fault that lasts
                yield
        finally:
            self._is_lost = True

    def take(self) -> None:
        """Waits until an earlier holder either renews its lease, which is an error, or lets it expire."""
        with reaching(self._path.parent):
            found = self._look()
            if _holder_of(found) and (seconds := EXPIRY_SECONDS - self._age(found)) > 0:
                say(f"{self._path.parent} was in use a moment ago; waiting up to {seconds:.0f} s to see if it still is")
                deadline = time.monotonic() + seconds
                while (now := self._look())["generation"] == found["generation"] and time.monotonic() < deadline:
                    time.sleep(RENEW_SECONDS / 5)
                found = found if _holder_of(now) else now
            is_taken = self._write(found, self._holder)
        if not is_taken:
            raise InputError(
                f"output_dir={str(self._path.parent)!r} is in use by another trainer; stop that one, or choose another "
                "folder."
            )

    def check(self) -> None:
        """Raises unless this trainer will hold the lease for a good while yet. It usually sends no request."""
        if time.monotonic() - self._renewed > EXPIRY_SECONDS / 2:
            self._renew()
        if self._is_lost:
            raise RunError(
                f"another trainer has taken over {self._path.parent}, or its {self._path.name} was deleted; this one "
                "saves nothing more."
            )

    def release(self) -> None:
        with self._renewing, contextlib.suppress(Exception):
            self._is_lost = True
            found = self._look()
            if _holder_of(found) == self._holder:
                self._write(found, holder="")

    def _renew(self) -> None:
        with self._renewing, reaching(self._path.parent):
            if not self._is_lost:
                found = self._look()
                self._is_lost = _holder_of(found) != self._holder or not self._write(found, self._holder)

    def _look(self) -> dict[str, Any]:
        try:
            return self._path.fs.info(self._path.path)
        except FileNotFoundError:
            return {"generation": 0}  # as a condition, this means that the object must not exist

    def _write(self, found: dict[str, Any], holder: str) -> bool:
        """Writes `holder` into the lease if that is still as `found`, and says whether it was."""
        from gcsfs.retry import GenerationMismatchError

        started = time.monotonic()
        condition = int(found["generation"])
        try:
            self._path.fs.pipe_file(self._path.path, b"", metadata={"holder": holder}, if_generation_match=condition)
        except (FileExistsError, GenerationMismatchError):
            # The client repeats a write whose answer was lost, and then conflicts with its own first try.
            if _holder_of(self._look()) != holder:
                return False
        self._renewed = started
        return True

    def _age(self, found: dict[str, Any]) -> float:
        clock = self._path.with_name(f"{self._path.name}-{self._holder}")
        clock.fs.pipe_file(clock.path, b"")
        now = clock.fs.info(clock.path)["mtime"]
        clock.fs.rm_file(clock.path)
        return (now - found["mtime"]).total_seconds()


def _holder_of(found: dict[str, Any]) -> str:
    return found.get("metadata", {}).get("holder", "")


class Mirror:
    """A local folder whose files are copied to a bucket. Logs grow by appending, which a bucket's objects cannot do."""

    def __init__(self, local: Path, stored: "UPath", check_claim: Callable[[], None]) -> None:
        """`check_claim` raises if the folder in the bucket is no longer this trainer's."""
        self._local = local
        self._stored = stored
        self._check_claim = check_claim
        self._stamps: dict[Path, tuple[int, int]] = {}  # of each file as the bucket has it
        self._uploading = threading.Lock()

    def download(self, names: Sequence[str]) -> None:
        """Downloads those of the named files that exist."""
        for name in names:
            with reaching(self._stored), contextlib.suppress(FileNotFoundError):
                content = self._stored.fs.cat_file((self._stored / name).path)
                (self._local / name).write_bytes(content)
                self._stamps[self._local / name] = _stamp(self._local / name)

    def uploading(self) -> contextlib.AbstractContextManager[None]:
        """Uploads changes in the background, and at the end. The next save reports a fault that lasts."""
        return _repeating(self.upload, UPLOAD_SECONDS, at_end=self.upload)

    def upload(self) -> None:
        """Uploads the whole of each file that has changed."""
        with self._uploading:
            self._check_claim()
            for path in sorted(Path(top, name) for top, _, names in os.walk(self._local) for name in names):
                try:
                    if path.is_symlink() or not path.is_file() or (stamp := _stamp(path)) == self._stamps.get(path):
                        continue
                    content = path.read_bytes()  # at once, since the file may be growing
                except FileNotFoundError:  # it was a library's temporary file
                    continue
                target = self._stored / path.relative_to(self._local).as_posix()
                with reaching(self._stored):
                    target.fs.pipe_file(target.path, content)
                self._stamps[path] = stamp


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _repeating(action: Callable[[], None], seconds: float, at_end: Callable[[], None]) -> Iterator[None]:
    """Repeats `action` in the background, and ignores its errors. It skips `at_end` if the bucket is out of reach."""
    has_ended = threading.Event()

    def repeat() -> None:
        while not has_ended.wait(seconds):
            with contextlib.suppress(Exception):
                action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, UnreachableError):
            with contextlib.suppress(Exception):  # the first failure is the one to report
                at_end()
        raise
    finally:
        has_ended.set()
    at_end()


def clear_leftovers(checkpoints: "UPath") -> None:
    """Deletes what a kill or a lost connection left of a save, and refuses to delete anything else."""
    leftovers = [save.path for save in saves_in(checkpoints) if not save.is_committed()]
    for path in leftovers:
        if foreign := [name for name in files_under(path) if name.partition("/")[0] not in _SAVED_FILES]:
            raise InputError(
                f"{path} holds {foreign[0]}, which is no part of a checkpoint of jaxcp's; move it away, or choose "
                "another output_dir."
            )
    for path in leftovers:
        remove_folder(path)


def check_can_save(probe: "UPath") -> None:
    """Writes and deletes the object `probe` with gcsfs and with TensorStore, which are the two clients of a save.

    TensorStore knows fewer kinds of credentials, and finds the CA certificates by itself.
    """
    # A zonal bucket needs another driver, and Orbax has no public function that chooses it.
    from orbax.checkpoint._src.path.gcs_utils import get_kvstore_for_gcs

    spec = get_kvstore_for_gcs(str(probe.parent)) | {"context": {"gcs_request_retries": {"max_retries": 5}}}
    probe.fs.pipe_file(probe.path, b"")
    try:
        (tensorstore.KvStore.open(spec).result() / probe.name).write("", b"probe").result()
    except ValueError as error:
        if isinstance(failure := bucket_failure(error, probe), UnreachableError):
            raise failure from error
        remedy = (
            "set TENSORSTORE_CA_BUNDLE to a file of CA certificates, such as the one that `python -m certifi` names"
            if "CURL error" in str(error)
            else "it reads no federated or impersonated credentials, so use the machine's service account, a service "
            "account's key in GOOGLE_APPLICATION_CREDENTIALS, or a plain `gcloud auth application-default login`"
        )
        raise InputError(
            f"TensorStore, which writes the checkpoints, cannot write in {probe.parent} ({short_reason(error)}); "
            f"{remedy}."
        ) from error
    finally:
        probe.fs.rm_file(probe.path)
