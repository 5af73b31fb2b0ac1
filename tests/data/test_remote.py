"""`data.files` in a bucket or on the hub gives the documents that the same files give on a disk."""

import gzip
import io
import json
import shutil

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from jaxcp._errors import InputError, UnreachableError
from jaxcp.data.config import DataConfig
from jaxcp.data.dataset import Dataset, list_sources
from jaxcp.data.listing import list_files
from jaxcp.hf.tokenizer import Bytes
from tests.buckets import DROP, give_up_at_once
from tests.data.helpers import dataset, texts
from tests.stand_in_hub import go_offline

SET = "hf://datasets/org/set"


def table(write, text):
    write(pa.table({"text": [text]}), buffer := io.BytesIO())
    return buffer.getvalue()


FILES = {
    "README.md": b"no data",
    "web/.hidden.txt": b"hidden",
    "web/a.jsonl.gz": gzip.compress(b'{"text": "one"}\n{"text": "two"}\n'),
    "web/a/deep.txt": b"deep",
    "web/b [1].txt": b"brackets",
    "web/c #2?.csv": b"text\ncells\n",
    "web-2/d.parquet": table(pyarrow.parquet.write_table, "rows"),
    "web.txt": b"beside",
    "saved/data-0.arrow": table(pyarrow.feather.write_feather, "shard"),
    "saved/cache-0.arrow": table(pyarrow.feather.write_feather, "left by map"),
    "saved/dataset_info.json": b"{}",
    "saved/state.json": json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}).encode(),
}
ENTRIES = "", "web", "web/", "web*", "web*/", "web/*", "web/**", "**/*.txt", "*/?.parquet", "web/b [1].txt", "saved"


class Store:
    """A bucket or a data set on the hub."""

    def __init__(self, kind, server):
        self.on_hub, self.server, self.files = kind == "hub", server, {}
        self.url = SET if self.on_hub else server / "top"

    def write(self, files):
        self.files |= files
        if self.on_hub:
            self.server.commit("org/set", self.files, "dataset")
        else:
            for name, content in files.items():
                self.server.write(f"top/{name}", content)


@pytest.fixture(params=["gcs", "s3", "hub"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Store(request.param, request.getfixturevalue(request.param))


def test_folders_and_globs_mean_what_they_mean_on_a_disk(store, tmp_path):
    store.write(FILES)
    for name, content in FILES.items():
        (path := tmp_path / "local" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def names(top, entry):
        return [str(path).removeprefix(top) for path in list_files([f"{top}/{entry}"], "").paths]

    for entry in ENTRIES:
        assert names(store.url, entry) == names(str(tmp_path / "local"), entry), entry
    assert texts(store.url) == ["shard", "deep", "one", "two", "brackets", "cells", "rows", "beside"]
    assert dataset(store.url).training[0].origin(3) == f"'{store.url}/web/a.jsonl.gz', line 2"
    assert texts([tmp_path / "local/web.txt", f"{store.url}/web/a", f"{store.url}/web/a/*"]) == ["beside", "deep"]
    for entry in ("we", "web/*.pq", "gone/*", "web.txt/"):
        with pytest.raises(InputError, match="matches no file; check the URL"):
            dataset(f"{store.url}/{entry}")


def test_only_one_split_of_a_data_set_is_read(store):
    splits = "train", "validation", "test"
    store.write({f"data/{split}-00000-of-00001.parquet": table(pyarrow.parquet.write_table, split) for split in splits})
    store.write({"README.md": b"a card", "dataset_infos.json": b"{}"})
    for entry in (store.url, f"{store.url}/data/*.parquet"):
        assert texts(entry) == ["train"]
        held_out = list_files([entry], "data.held_out.files")
        assert [path.name for path in held_out.paths] == ["validation-00000-of-00001.parquet"]


def test_a_start_reads_nothing_until_a_file_changes(store, tmp_path):
    store.write({"a.txt": b"one", "b.txt": b"two"})
    assert texts(store.url) == ["one", "two"]
    store.write({"README.md": b"a change that is not to the data"})
    if store.on_hub:
        shutil.rmtree(tmp_path / "hub")
        store.server.fault = lambda path: 403 if ".txt" in path else None
    else:
        store.server.fault = lambda method, path: 403 if ".txt" in path else None
    assert texts(store.url) == ["one", "two"]
    store.server.fault = None
    for text in ("won", "one"):  # both have the same size, and are written within a second
        store.write({"a.txt": text.encode()})
        assert texts(store.url) == [text, "two"]


def test_a_file_that_changes_after_the_listing_leaves_no_wrong_tokens(store):
    store.write({"a.txt": b"one"})
    config = DataConfig(files=store.url)
    sources = list_sources(config)
    store.write({"a.txt": b"won"})
    if store.on_hub:  # it still serves the commit that was listed
        Dataset(config, sources, Bytes(), 256)
    else:
        with pytest.raises(InputError, match=r"a\.txt' changed while it was read"):
            Dataset(config, sources, Bytes(), 256)
    assert texts(store.url) == ["won"]
    store.write({"a.txt": b"one"})
    assert texts(store.url) == ["one"]


@pytest.mark.parametrize("store", ["gcs", "s3"], indirect=True)
def test_a_bucket_that_is_missing_forbidden_or_unreachable_is_named(store, monkeypatch):
    give_up_at_once(monkeypatch)
    store.write({"a.parquet": FILES["web-2/d.parquet"], "bad.parquet": b"no table"})
    with pytest.raises(InputError, match=r"top/bad\.parquet' is truncated"):
        dataset(store.url)
    with pytest.raises(InputError, match=r"the bucket of .* does not exist"):
        dataset(f"{store.server.scheme}://no-such-bucket/*.txt")
    for where in ("", "a.parquet"):  # the first fails in listing, and the second in reading
        for fault, kind, message in [(403, InputError, "is refused"), (DROP, UnreachableError, "cannot be reached")]:
            store.server.fault = lambda method, path, fault=fault, where=where: fault if where in path else None
            with pytest.raises(kind, match=message):
                dataset(f"{store.url}/a.*")


def test_the_markers_of_folders_are_no_files(s3):
    s3.write("top/a.txt", "one")
    s3.write("top/sub/b.txt", "two")
    for marker in ("top/", "top/sub/", "top/sub"):
        s3.fs.call_s3("put_object", Bucket=s3.name, Key=marker, Body=b"")
    assert list(map(str, list_files([s3 / "top"], "").paths)) == [s3 / "top/a.txt", s3 / "top/sub/b.txt"]


def test_an_object_that_the_store_would_unpack_is_refused(gcs):
    with gcs.fs.open(gcs / "a.txt", "wb", fixed_key_metadata={"content_encoding": "gzip"}) as file:
        file.write(gzip.compress(b"text"))
    with pytest.raises(InputError, match="is stored with Content-Encoding: gzip"):
        dataset(gcs / "a.txt")


def test_a_data_set_takes_a_revision_and_only_its_named_files_are_fetched(hub, tmp_path):
    first = hub.commit("org/set", {"train/a.txt": "old", "test/a.txt": "unused"}, "dataset")
    hub.commit("org/set", {"train/a.txt": "new"}, "dataset")
    hub.commit("org/set", {"train/a.txt": "converted"}, "dataset", "refs/convert/parquet")
    read = [texts(f"{SET}{at}/train", cache_dir=str(tmp_path)) for at in (f"@{first}", "", "@refs/convert/parquet")]
    assert read == [["old"], ["new"], ["converted"]]
    assert hub.downloads == ["train/a.txt"] * 3


def test_offline_a_data_set_is_read_whole_or_refused(hub, tmp_path, monkeypatch):
    hub.commit("org/set", {"a.txt": "one", "b.txt": "two"}, "dataset")
    texts(f"{SET}/a.txt")
    hub.fault = lambda path: 503
    with pytest.warns(UserWarning, match="is read from the cache"), pytest.raises(UnreachableError, match=r"lacks b\."):
        dataset(SET)
    go_offline(monkeypatch)
    assert texts(f"{SET}/a*", cache_dir=str(tmp_path / "another")) == ["one"]
    with pytest.raises(InputError, match=r"lacks b\.txt of 'hf://datasets/org/set', which HF_HUB_OFFLINE"):
        dataset(SET)


@pytest.mark.parametrize(
    ("url", "kind", "message"),
    [
        ("hf://datasets/org/absent/a.txt", InputError, "the hub has no data set 'hf://datasets/org/absent'"),
        ("hf://datasets/org/gated", InputError, "is gated"),
        ("hf://datasets/org/gated@v9", InputError, "has no revision 'v9'"),
        ("hf://org/set/a.txt", InputError, "write hf://datasets/OWNER/NAME"),
        ("hf://datasets/set", InputError, "write hf://datasets/OWNER/NAME"),
        ("ftp://127.0.0.1/a.txt", InputError, "is no gs://, s3:// or hf://datasets/ URL; download it first"),
        ("hf://datasets/org/down", UnreachableError, r"cannot be fetched from the hub \(HTTP 503"),
    ],
)
def test_a_data_set_that_cannot_be_had_is_named(hub, url, kind, message):
    hub.commit("org/gated", {"a.txt": "one"}, "dataset")
    hub.gated.add("org/gated")
    hub.fault = lambda path: 503 if "org/down" in path else None
    with pytest.raises(kind, match=message):
        dataset(url)
