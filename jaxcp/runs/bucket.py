"""What a run in a bucket needs in place of a file lock, and in place of appending to its logs."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxcp._errors import InputError, RunError
from jaxcp._terminal import say
from jaxcp.storage.files import reaching

if TYPE_CHECKING:
    from upath import UPath

RENEW_SECONDS, EXPIRY_SECONDS, UPLOAD_SECONDS = 5.0, 60.0, 60.0


class Lease:
    """Keeps a second trainer out of a run's folder. A bucket has no lock that ends with a process.

    The lease is an object that names its holder, who rewrites it every few seconds. Each write is conditional on the
    object's generation, so if two trainers race, only one succeeds. A lease that stays unchanged for long enough
    belongs to a killed trainer, and is taken over. Ages are measured on the bucket's clock, so the machines' clocks may
    differ.
    """

    def __init__(self, path: "UPath") -> None:
        self._path, self._holder = path, uuid.uuid4().hex
        self._renewed, self._is_lost = 0.0, False
        self._has_ended, self._renewing = threading.Event(), threading.Lock()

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
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def check(self) -> None:
        """Raises unless this trainer will hold the lease for a good while yet. It usually sends no request."""
        if self._is_stale():
            with self._renewing:
                if self._is_stale():
                    self._renew()
        if self._is_lost:
            raise RunError(
                f"another trainer has taken over {self._path.parent}, or its {self._path.name} was deleted; this one "
                "saves nothing more."
            )

    def end(self, tells_bucket: bool) -> None:
        """If the bucket is not told, or does not answer, the next trainer waits for the lease to expire."""
        self._has_ended.set()
        if tells_bucket:
            with self._renewing, contextlib.suppress(Exception):
                if _holder_of(found := self._look()) == self._holder:
                    self._write(found, holder="")
        self._is_lost = True

    def _is_stale(self) -> bool:
        return not self._is_lost and time.monotonic() - self._renewed > EXPIRY_SECONDS / 2

    def _keep_renewing(self) -> None:
        while not self._has_ended.wait(RENEW_SECONDS):
            with self._renewing, contextlib.suppress(Exception):  # `check` reports a fault that lasts
                self._renew()

    def _renew(self) -> None:
        if self._is_lost or self._has_ended.is_set():
            self._is_lost = True
            return
        with reaching(self._path.parent):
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

        started, condition = time.monotonic(), int(found["generation"])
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
        self._local, self._stored, self._check_claim = local, stored, check_claim
        self._stamps: dict[Path, tuple[int, int]] = {}  # of each file as the bucket has it
        self._has_ended, self._uploading = threading.Event(), threading.Lock()

    def start(self, names: Sequence[str]) -> None:
        """Downloads those of the named files that exist, and then uploads changes in the background."""
        for name in names:
            with reaching(self._stored), contextlib.suppress(FileNotFoundError):
                content = self._stored.fs.cat_file((self._stored / name).path)
                (self._local / name).write_bytes(content)
                self._stamps[self._local / name] = _stamp(self._local / name)
        threading.Thread(target=self._keep_uploading, daemon=True).start()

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

    def end(self) -> None:
        self._has_ended.set()

    def _keep_uploading(self) -> None:
        while not self._has_ended.wait(UPLOAD_SECONDS):
            with contextlib.suppress(Exception):  # the next save reports a fault that lasts
                self.upload()


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
