"""Tests paths that may be URLs, a bucket's failures, and atomic writes."""

import sys
from pathlib import Path

import fsspec
import pytest

from jaxcp._errors import InputError, UnreachableError
from jaxcp.storage.files import check_bucket, clear_partials, location, read_text, whole_or_nothing
from tests.buckets import DROP, give_up_at_once


@pytest.fixture(params=["gcs", "s3"])
def bucket(request):
    return request.getfixturevalue(request.param)


def test_a_url_reads_like_a_file_and_sees_what_others_write(bucket):
    bucket.write("a b/é.txt", "\ufeffone")
    folder = location(bucket / "a b/")
    assert read_text(folder / "é.txt") == "one"
    assert [str(path) for path in folder.iterdir()] == [bucket / "a b/é.txt"]
    bucket.write("a b/empty", "")
    assert sorted(path.name for path in folder.iterdir()) == ["empty", "é.txt"]


def test_a_missing_bucket_is_told_from_a_missing_file(bucket):
    check_bucket(location(bucket / "nothing/yet"))
    with pytest.raises(InputError, match=r"^'.*/none' does not exist"):
        read_text(location(bucket / "none"))
    for read in (read_text, check_bucket):
        with pytest.raises(InputError, match=r"^the bucket of '.*://absent/a' does not exist"):
            read(location(f"{bucket.scheme}://absent/a"))


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [(403, InputError, "is refused"), (503, UnreachableError, "be reached"), (DROP, UnreachableError, "be reached")],
)
def test_a_refusal_is_told_from_a_passing_fault(bucket, fault, kind, words, monkeypatch):
    give_up_at_once(monkeypatch)
    path = location(bucket.write("a", "text"))
    bucket.fault = lambda *_: fault
    for read in (read_text, check_bucket):
        with pytest.raises(kind, match=words):
            read(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [("https://a/b", "cannot be used here"), ("gs://", "names no bucket"), ("gs:///a", "names no bucket")],
)
def test_other_urls_are_refused(text, words):
    with pytest.raises(InputError, match=words):
        location(text)


def test_a_missing_client_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules[fsspec.get_filesystem_class.__module__]._registry, "s3", raising=False)
    with pytest.raises(InputError, match=r"pip install '\.\[s3\]'"):
        location("s3://bucket/a")


def _write_folder(target, **files):
    with whole_or_nothing(target, last="config") as new:
        new.mkdir()
        for name, text in files.items():
            (new / name).write_text(text)


def test_a_file_or_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    for text in ("old", "new"):
        _write_folder(tmp_path / "folder", **{text: text})
        with whole_or_nothing(tmp_path / "file") as new:
            new.write_text(text)
    for name in ("file", "folder"):
        with pytest.raises(KeyError), whole_or_nothing(tmp_path / name) as new:
            new.write_text("half")
            raise KeyError
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")} == {"file", "folder", "folder/new"}
    assert (tmp_path / "file").read_text() == "new"


def test_only_the_leftovers_of_one_target_are_cleared(tmp_path):
    writers = [whole_or_nothing(tmp_path / name) for name in ("a[1]", "b")]
    own, other = (writer.__enter__() for writer in writers)
    clear_partials(tmp_path / "a[1]")
    assert not own.parent.exists() and other.parent.exists()


def test_a_half_uploaded_folder_lacks_its_last_file(bucket):
    target = location(bucket / "folder")
    _write_folder(target, config="old", stale="old", weights="old")
    assert not isinstance(target, Path) and bucket.keys("folder") == ["config", "stale", "weights"]
    bucket.fault = lambda method, _: 403 if method in ("POST", "PUT") else None
    with pytest.raises(InputError, match="is refused"):
        _write_folder(target, config="new", weights="new")
    assert "config" not in bucket.keys("folder")
    bucket.fault = None
    _write_folder(target, config="new", weights="new")
    assert {name: bucket.read(f"folder/{name}") for name in bucket.keys("folder")} == {
        "config": b"new",
        "weights": b"new",
    }
