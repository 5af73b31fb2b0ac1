"""Finds, reads and writes users' files, on a disk or in a bucket."""

import contextlib
import glob
import json
import os
import re
import reprlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, Union

from jaxcp._errors import InputError, UnreachableError
from jaxcp.storage.text import MAX_CHARACTERS, as_text, whole_text

if TYPE_CHECKING:  # the attention library imports this module, and needs only JAX and NumPy
    from fsspec import AbstractFileSystem
    from upath import UPath

# A UPath has pathlib's methods, but `open` and `os` refuse it, so a URL is never taken for a local path.
Location: TypeAlias = Union[Path, "UPath"]

_EXTRAS = {"gs": "gcs", "s3": "s3"}
_CREDENTIALS = {
    "gs": "run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS",
    "s3": "run `aws configure` or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
}
_PASSING_OAUTH_ERRORS = r"server.error|internal.(error|failure)|unavailable|bad gateway"
_PACKAGE = Path(__file__).parents[1]
# A wheel holds `configs/` and `models/` inside the package, and a checkout holds them beside it.
_SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def user_path(text: str) -> Path:
    if is_url(text):
        raise InputError(f"{text!r} is a URL, but only a local path can be used here; give one.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (pathlib's raises on a name like `~notes.txt`)


def absolute(text: str, start: Path | None = None) -> str:
    """Returns a path that names the same from any working directory. It follows no link, and leaves a URL as it is."""
    if is_url(text):
        return text
    folder = start or Path.cwd()
    parts = user_path(text).parts
    while parts[:1] == ("..",):
        folder = folder.parent
        parts = parts[1:]
    path = str(folder.joinpath(*parts))
    return f"{path.rstrip('/')}/" if text.endswith("/") else path


def absolute_if_present(text: str) -> str:
    """Leaves any other name as it is, such as a hub id or a file that jaxcp ships."""
    return absolute(text) if not is_url(text) and os.path.lexists(user_path(text)) else text


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]+://", text))


def is_local(path: object) -> TypeGuard[Path]:
    return isinstance(path, Path)


def location(text: str) -> Location:
    """Parses a local path, or a `gs://` or `s3://` URL. It sends nothing to the bucket."""
    if not is_url(text):
        return user_path(text)
    import fsspec
    from upath import UPath

    scheme, _, rest = text.partition("://")
    if scheme not in _EXTRAS:
        raise InputError(f"{text!r} is a kind of URL that cannot be used here; give a path, or a gs:// or s3:// URL.")
    if not re.fullmatch(r"\w[\w.-]*", rest.partition("/")[0], re.ASCII):
        raise InputError(f"{text!r} names no bucket; write {scheme}://BUCKET/PATH.")
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError:
        raise InputError(
            f"{text!r} needs a client for {scheme}://; run `pip install '.[{_EXTRAS[scheme]}]'` in jaxcp's clone."
        ) from None
    # Other processes write in the bucket too, so no listing may be remembered. Orbax's client reads this as well.
    fsspec.config.conf.setdefault(scheme, {})["use_listings_cache"] = False
    return UPath(text.rstrip("/"))


@contextlib.contextmanager
def reaching(path: Location) -> Iterator[None]:
    """Turns a bucket's failure into an error with one plain message.

    Other errors pass through, as do all errors of a local path. `is_file`, `is_dir` and `glob` treat some failures as a
    missing file, so call `check_bucket` before trusting a negative answer from them.
    """
    try:
        yield
    except Exception as error:
        if failure := bucket_failure(error, path):
            raise failure from error
        if isinstance(error, FileNotFoundError) and not isinstance(path, Path):
            check_bucket(path)
            raise InputError(f"{str(path)!r} does not exist; check the URL.") from error
        raise


def check_bucket(path: Location) -> None:
    """Raises unless the bucket exists, answers and lets `path` be listed. `path` itself need not exist."""
    if isinstance(path, Path):
        return
    # Credentials that cover only a part of the bucket cannot list its top, so that is tried second.
    for each in (path.path, path.drive):
        try:
            path.fs.ls(each)
            return
        except FileNotFoundError:
            continue
        except Exception as error:
            if not (failure := bucket_failure(error, path)):
                raise
            if each == path.path or isinstance(failure, UnreachableError):
                raise failure from error
            return
    raise InputError(f"the bucket of {str(path)!r} does not exist; check its name, or create it.")


def bucket_failure(error: BaseException, path: Location) -> InputError | UnreachableError | None:
    """Returns the error to report if the bucket of `path` refused or did not answer, and None for any other cause.

    The errors of gcsfs, s3fs and TensorStore share no base class, and those clients may not be installed. So the
    errors are told apart by their classes' names, their status codes and their first words.
    """
    if isinstance(path, Path) or isinstance(error, InputError | UnreachableError):
        return None
    kinds = {kind.__name__ for kind in type(error).__mro__}
    text = " ".join(str(error).split())
    response = getattr(error.__cause__, "response", None)  # s3fs wraps botocore's error in an OSError
    s3_status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    status = str(getattr(error, "code", s3_status))
    reason = text[:200] or type(error).__name__
    if outage := _outage_of_token_service(error):
        return UnreachableError(
            f"the service that issues tokens for {str(path)!r} is failing ({outage[:200]}); run again later."
        )
    if (
        status in ("401", "403")
        or kinds & {"RefreshError", "OAuthError"}
        or kinds & {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "NonRetryableError"}
        or re.match("Forbidden|PERMISSION_DENIED|UNAUTHENTICATED", text)
    ):
        return InputError(
            f"access to {str(path)!r} is refused ({reason}); get access to the bucket, and "
            f"{_CREDENTIALS[path.protocol]}."
        )
    if (
        re.fullmatch(r"408|429|5\d\d", status)
        or kinds & {"ConnectionError", "TimeoutError", "HTTPClientError", "RequestException", "TransportError"}
        or kinds & {"ClientConnectionError", "ClientPayloadError", "IncompleteReadError"}
        or re.match("UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED: All", text)
    ):
        return UnreachableError(f"{str(path)!r} cannot be reached ({reason}); check the network, and run again.")
    if status == "400" or "ParamValidationError" in kinds or re.match("Bad Request|Bucket is requester pays", text):
        return InputError(f"the bucket rejects {str(path)!r} ({reason}); check the URL.")
    return bucket_failure(error.__cause__, path) if error.__cause__ else None


def _outage_of_token_service(error: BaseException) -> str | None:
    """Describes a passing failure to renew Google's credentials. gcsfs reports any such failure as a 401."""
    for each in filter(None, (error, error.__cause__)):
        kind = type(each).__name__
        text = " ".join(str(each).split())
        cause: Any = each.__cause__
        # google-auth gives its TransportError a second argument if a machine's metadata service has refused for good.
        is_unanswered = type(cause).__name__ == "TransportError" and len(cause.args) == 1
        if kind == "RefreshError" and (getattr(each, "retryable", False) or is_unanswered):
            return text
        if kind == "OAuthError" and re.search(_PASSING_OAUTH_ERRORS, text, re.IGNORECASE):
            return text
    return None


def cache_home() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxcp"


def users_or_shipped(text: str, folder: str, key: str) -> Path:
    """Returns the user's file, or else the one that jaxcp ships under that path. `key` names the setting in errors."""
    path = user_path(text)
    shipped = {f"{folder}/{file.name}": file for file in sorted((_SHIPPED / folder).glob("*.yaml"))}
    if os.path.exists(path):  # noqa: PTH110  (pathlib's raises on a name that is too long)
        return path
    if path.as_posix() in shipped:
        return shipped[path.as_posix()]
    raise InputError(f"{key}={text!r} does not exist; give a YAML file of yours, or one of {', '.join(shipped)}.")


def shipped_samples(text: str) -> list[Path]:
    """Returns the sample data that jaxcp ships under this path, if any."""
    return [file for file in (_SHIPPED / "configs/samples").glob("*") if text == f"configs/samples/{file.name}"]


def read_json(path: Location) -> dict[str, Any]:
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


def replace_json(path: Location, content: dict[str, Any]) -> None:
    with whole_or_nothing(path) as new:
        write_json(new, content)


def output_files(output: str, suffixes: Sequence[str], overwrite: bool) -> list[Path]:
    """Returns a path for each suffix, from a command's `--output`, which may itself end in one of the suffixes."""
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
def whole_or_nothing(target: Location, last: str = "") -> Iterator[Path]:
    """Yields a local path at which to make a file or a folder. If all goes well, that takes the place of `target`.

    A bucket replaces a file at once, but not a folder. There the folder's file named `last` is deleted first and
    uploaded last, so a reader that needs this file never sees a mixture of old and new files.
    """
    beside = None
    if isinstance(target, Path):
        target = target.resolve()
        beside = target.parent
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_partial_prefix(target), dir=beside) as scratch:
        new = Path(scratch, "new")
        yield new
        if isinstance(target, Path):
            _replace(target, new, old=Path(scratch, "old"))
        else:
            with reaching(target):
                _upload(target, new, last)


def clear_partials(target: Path) -> None:
    """Deletes what killed calls of `whole_or_nothing` left. The caller holds a lock that keeps other writers out."""
    target = target.resolve()
    for partial in target.parent.glob(f"{glob.escape(_partial_prefix(target))}*"):
        shutil.rmtree(partial, ignore_errors=True)


def _partial_prefix(target: Location) -> str:
    return f".partial-{target.name[:48]}-"


def _replace(target: Path, new: Path, old: Path) -> None:
    for path in filter(Path.is_file, (new, *new.rglob("*"))):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    try:
        if new.is_dir() and target.exists():  # a rename replaces a file, but not a folder that holds something
            target.rename(old)
        new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)


def _upload(target: "UPath", new: Path, last: str) -> None:
    if new.is_file():
        target.fs.put_file(str(new), target.path)
        return
    files = {(target / path.relative_to(new).as_posix()).path: path for path in new.rglob("*") if path.is_file()}
    present = set(files_under(target))
    final = (target / last).path
    if last in present:
        target.fs.rm_file(final)
    for name in sorted(files.keys() - {final}, key=lambda name: -files[name].stat().st_size):
        target.fs.put_file(str(files[name]), name)
    for stale in {(target / name).path for name in present} - files.keys() - {final}:
        target.fs.rm_file(stale)
    if final in files:
        target.fs.put_file(str(files[final]), final)


def make_folder(folder: Location) -> None:
    """A bucket has no empty folders, so there it only checks that the bucket can be used."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
    check_bucket(folder)


def remove_folder(folder: Location) -> None:
    with reaching(folder), contextlib.suppress(FileNotFoundError):
        _filesystem(folder).rm(str(folder), recursive=True)


def rename_folder(folder: Location, name: str) -> Location:
    """In a bucket this is not atomic, but it deletes the old objects only once all are copied."""
    with reaching(folder):
        _filesystem(folder).mv(str(folder), str(folder.with_name(name)), recursive=True)
    return folder.with_name(name)


def _filesystem(path: Location) -> "AbstractFileSystem":
    import fsspec

    return fsspec.filesystem("file") if isinstance(path, Path) else path.fs


def folders_in(folder: Location) -> Sequence[Location]:
    """A folder that does not exist has none."""
    if isinstance(folder, Path):
        return list(folder.glob("*/"))
    with reaching(folder), contextlib.suppress(FileNotFoundError):  # a bucket's `glob` would hide any failure
        entries = folder.fs.ls(folder.path, detail=True)
        found = [Path(entry["name"]) for entry in entries if entry["type"] == "directory"]
        return [folder / path.name for path in found if path != Path(folder.path)]  # a console's marker lists itself
    return []


def files_under(folder: Location) -> list[str]:
    """Returns the paths of the folder's files at any depth, relative to the folder."""
    if isinstance(folder, Path):
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    top = f"{folder.path.rstrip('/')}/"
    with reaching(folder):
        check_bucket(folder)
        names = folder.fs.find(folder.path)
    # A console's "create folder" makes an empty object whose name ends in a slash.
    return sorted(name.removeprefix(top) for name in names if name.startswith(top) and not name.endswith("/"))


def read_text(path: Location, limit: int = MAX_CHARACTERS) -> str:
    try:
        with reaching(path), path.open("rb") as file, as_text(file) as stream:
            return whole_text(stream, str(path), limit)
    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be read: {error.strerror}; give a readable file.") from None
