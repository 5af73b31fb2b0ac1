"""Files as people save them give the same documents as clean ones, or a message with the file, line and cause."""

import bz2
import gzip
import io
import json
import lzma
import random
import tracemalloc

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcp._errors import InputError
from jaxcp.data import json_records as json_module
from jaxcp.data import table_records
from jaxcp.data.json_records import json_records
from jaxcp.data.records import read_document
from jaxcp.storage import text as text_module
from tests.data.helpers import as_lines, dataset, documents, texts, write_lines

TEXTS = ["Ça va?\n日本語 😀\n", 'a "quote", \\ and\u2028a separator', "last"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = as_lines(RECORDS, ensure_ascii=False)


def table_as(write, records=RECORDS):
    write(pa.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


PARQUET = table_as(pyarrow.parquet.write_table)
SAVED = {
    "clean.jsonl": LINES.encode(),
    "escaped.ndjson": as_lines(RECORDS).encode(),
    "Notepad [1].JSONL": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "loose.jsonl": ("\n \n" + LINES.replace("\n", " \n\n").rstrip()).encode(),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") + b"\n" for line in LINES.split("\n")),
    "joined by copy.jsonl": LINES.replace("\n", "\r\n").encode() + b"\x1a",
    "joined arrays.json": "".join(map(json.dumps, ([], RECORDS[:2], RECORDS[2:]))).encode(),
    "an array and lines.json": (json.dumps(RECORDS[:1], indent=2) + as_lines(RECORDS[1:])).encode(),
    "strings.jsonl": as_lines(TEXTS).encode(),
    "joined with no line break.jsonl": "".join(map(json.dumps, RECORDS)).encode(),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "array.jsonl": json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "from jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode("utf-8-sig")),
    "members.json.gz": gzip.compress(LINES.encode()[:30]) + gzip.compress(LINES.encode()[30:]),
    "frames.jsonl.zst": zstd(LINES.encode()[:30]) + zstd(LINES.encode()[30:]),
    "streams.jsonl.bz2": bz2.compress(LINES.encode()[:30]) + bz2.compress(LINES.encode()[30:]),
    "streams.jsonl.xz": lzma.compress(LINES.encode()[:30]) + lzma.compress(LINES.encode()[30:]),
    "unpacked.jsonl.gz": LINES.encode(),
    "table.parquet": PARQUET,
    "pandas.parquet.gzip": PARQUET,
    "binary.parquet": table_as(pyarrow.parquet.write_table, [{"text": text.encode()} for text in TEXTS]),
    "table.feather": table_as(pyarrow.feather.write_feather),
}


@pytest.mark.parametrize("name", SAVED)
def test_records_read_the_same_however_they_were_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    data = dataset(tmp_path / name)
    assert [bytes(ids).decode() for ids, _ in documents(data)] == TEXTS
    assert data.training[0].notes() in ([], ["columns not read: id"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding, line_end):
    monkeypatch.setattr(text_module, "BLOCK", 5)
    content = (TEXTS[0] * 3).replace("\n", line_end).encode(encoding)
    (tmp_path / "my book [1].txt").write_bytes(content)
    (tmp_path / "packed.txt.gz").write_bytes(gzip.compress(content))
    assert texts([tmp_path / "my book [1].txt", tmp_path / "packed.txt.gz"]) == [TEXTS[0] * 3] * 2


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_utf_16_is_refused_with_the_command_that_converts_it(tmp_path, name, encoding):
    (tmp_path / name).write_text(json.dumps(RECORDS) if name == "a.json" else LINES, encoding)
    with pytest.raises(InputError, match=r"line 1: byte .* is not UTF-8 text; .* `iconv -f UTF-16 -t UTF-8`"):
        dataset(tmp_path / name)


def test_joined_texts_lose_their_byte_order_marks(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"".join(text.encode("utf-8-sig") for text in ("one\r\n", "", "two\ufeff.\n")))
    assert read_document(tmp_path / "a.txt") == "one\ntwo\ufeff.\n"


CODECS = {"gz": gzip.compress, "zst": zstd, "bz2": bz2.compress, "xz": lzma.compress}


@pytest.mark.parametrize("codec", CODECS)
def test_every_stream_of_a_compressed_file_is_read_or_the_file_is_refused(tmp_path, codec):
    long = random.Random(0).randbytes(2**17).hex()  # it fills several blocks even when it is compressed
    first, empty, second = (CODECS[codec](text.encode()) for text in (long, "", "second"))
    path = tmp_path / f"a.txt.{codec}"
    sound = [first + empty + second]
    padded = [first + bytes(4) + second, first + second + bytes(4), first + bytes(2**18) + second + bytes(512)]
    damaged = [first + b"plain", first + b"?" + second[1:], first + second[:1], first + second[:-5]]
    for content in sound + (padded if codec != "zst" else []):
        path.write_bytes(content)
        assert read_document(path) == long + "second"
    for content in damaged + (padded if codec == "zst" else []):  # zstd's own program refuses padding too
        path.write_bytes(content)
        with pytest.raises(InputError, match="is truncated, damaged"):
            read_document(path)


def write_stream(table, file):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write(table)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", pyarrow.parquet.write_table),
        ("a.feather", pyarrow.feather.write_feather),
        ("a.arrow", write_stream),
    ],
)
def test_joined_tables_are_refused_and_not_read_as_the_first_alone(tmp_path, name, write):
    (tmp_path / name).write_bytes(table_as(write, [{"text": "one"}]) + table_as(write, [{"text": "two"}]))
    with pytest.raises(InputError, match="is several files joined into one"):
        dataset(tmp_path / name)


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def parsed(text):
    return json_records(io.StringIO(text), "f")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.fixed_dictionaries({"x": VALUES}), max_size=4), st.integers(1, 30), st.sampled_from([None, 1]))
def test_streamed_json_is_what_a_whole_parse_gives(records, size, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_module, "BLOCK", size)
        for text in (json.dumps(records, indent=indent), as_lines(records)):
            assert json.dumps([record for _, record in parsed(text)]) == json.dumps(records)


def test_a_record_of_an_array_has_the_line_on_which_it_starts():
    text = '\n[{"a": 1}, {\n"a": [\n2]},\n\n"three",\n{"a":\n4}\n]'
    assert [place for place, _ in parsed(text)] == [(2, 1), (2, 2), (6, 3), (7, 4)]


def test_an_array_on_one_line_is_read_one_record_at_a_time(monkeypatch):
    monkeypatch.setattr(json_module, "BLOCK", 2**12)
    monkeypatch.setattr(json_module, "MAX_CHARACTERS", 2**16)
    records = parsed(json.dumps([{"text": "a" * 2**14}] * 2**8))
    tracemalloc.start()
    try:
        assert sum(len(record["text"]) for _, record in records) == 2**22
        assert tracemalloc.get_traced_memory()[1] < 2**18
    finally:
        tracemalloc.stop()


def test_what_datasets_saves(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "set/train").map(lambda row: {"text": "left in a cache file"})
    assert texts(tmp_path / "set/train") == TEXTS
    assert texts(tmp_path / "set/t*/") == TEXTS
    assert texts([tmp_path / "set/train", tmp_path / "set/test"]) == TEXTS * 2
    rows.to_json(tmp_path / "rows.json")
    rows.to_parquet(tmp_path / "rows.parquet")
    assert texts(tmp_path / "rows.*") == TEXTS * 2
    with pytest.raises(InputError, match=r"holds a data set's splits; choose among '.*set/test', '.*set/train'"):
        dataset(tmp_path / "set")


def test_folders_and_globs_take_each_file_once_and_account_for_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / "my books/part").mkdir(parents=True)
    (folder / "up").symlink_to(folder)
    names = {"b.txt": "two", "a.txt": "one", "c.txt": "", "part/d.md": "three", "README.md": "no", ".DS_Store": "\0"}
    for name, text in names.items():
        (folder.parent / name).write_text(text)
    assert texts("~/my books/*.txt") == ["one", "two"]
    assert texts(["~/my books/b.txt", "~/my books"]) == ["two", "one", "three"]
    passed_over, again, empty = dataset(["~/my books", "~/my books/part/../a.txt"]).training[0].notes()
    assert "2 passed over as no data" in passed_over
    assert "1 named again, and read once" in again
    assert empty == f"records: 1 empty, and left out; the first is '{folder.parent}/c.txt'"


def test_records_that_are_left_out_or_mended_are_counted(tmp_path):
    records = {"text": "kept"}, {"text": ""}, {"text": None}, {}, {"text": " \n"}, {"text": "x"}, {"text": "cut \ud83d"}
    path = write_lines(tmp_path / "a.jsonl", *records)
    assert texts(path) == ["kept", "cut \ufffd"]
    notes = sorted(note.replace(str(path), "a") for note in dataset(path).training[0].notes())
    assert [(note[:21], note[-11:]) for note in notes] == [
        ("records: 1 left out f", "'a', line 6"),
        ("records: 1 with half ", "'a', line 7"),
        ("records: 4 empty, and", "'a', line 2"),
    ]


def test_half_of_a_surrogate_pair_in_an_array_takes_no_other_character_with_it(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "cut \ud83dé, \ud83d and \ude00", "id": 2**64}]))
    assert texts(tmp_path / "a.json") == ["cut \ufffdé, \ufffd and \ufffd"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_column_can_be_chosen(tmp_path, name):
    records = [{"text": "summary", "body": "all of it", "ids": [7, 300]}]
    content = as_lines(records).encode() if "json" in name else table_as(pyarrow.parquet.write_table, records)
    (tmp_path / name).write_bytes(content)
    assert texts(tmp_path / name, column="body") == ["all of it"]
    assert dataset(tmp_path / name, column="body").training[0].notes() == ["columns not read: ids, text"]
    assert documents(dataset(tmp_path / name, column="ids")) == [([7, 300], [False, True])]
    with pytest.raises(InputError, match=r"(line|row) 1: no column 'bdoy', but it has 'text', 'body', 'ids'"):
        dataset(tmp_path / name, column="bdoy")


def test_ready_ids_keep_their_masks(tmp_path):
    path = write_lines(
        tmp_path / "ids.jsonl",
        {"input_ids": [0, 0, 5, 6, 0], "attention_mask": [0, 0, 1, 1, 1]},
        {"input_ids": [5, 6, 0, 8], "labels": [-100, -100, 0, -100]},
        {"input_ids": [5, 6, 7], "completion_mask": [False, False, True], "labels": None},
    )
    assert documents(dataset(path)) == [
        ([5, 6, 0], [False, True, True]),
        ([5, 6, 0, 8], [False, False, True, False]),
        ([5, 6, 7], [False, False, True]),
    ]


GOOD = b'{"text": "fine"}\n'
BAD = [
    ("gone.txt", None, "gone.txt' matches no file"),
    (".", None, "is a folder with no data"),
    ("empty.txt", b"", "empty.txt' is empty"),
    ("empty.parquet", b"", "empty.parquet' is empty"),
    ("empty.json", b"[ ]", "empty.json' is empty"),
    ("blank.jsonl", b"\xef\xbb\xbf\r\n", "blank.jsonl' is empty"),
    ("short.txt", b"a", "short.txt' has no targets"),
    ("old.txt", "one\ncaf\xe9".encode("cp1252"), "old.txt', line 2: byte 0xe9 is not UTF-8 text; .*WINDOWS-1252"),
    ("late.jsonl", GOOD * 70_000 + b"\xe9\n", "late.jsonl', line 70001: byte 0xe9"),
    ("binary.txt", b"ELF\n\0\0", "binary.txt', line 2: byte 0x00 is not UTF-8 text"),
    ("a.jsonl", GOOD + b'\n{"text": "open\n' + GOOD, "a.jsonl', line 3: Invalid control character"),
    ("a.jsonl", GOOD + b"{'text': 'Python'}", "line 2: Expecting property name enclosed in double quotes"),
    ("a.jsonl", GOOD + GOOD[:-1] + b", " + GOOD, r"line 2 \(record 3\): Expecting value at ', {"),
    ("a.jsonl", b"// notes\n" + GOOD, "line 1: Expecting value at '// notes.* JSON has no comments"),
    ("a.json", b"[\n" + GOOD + b",\n]", "line 4: Expecting value at ']'; .* no comma before a closing bracket"),
    ("a.json", b'[\n{"text": "caf\xe9"}]', "line 2: byte 0xe9"),
    ("a.json", b'[{"text": "a",\n"text": "b"}]', "line 1: key 'text' is repeated"),
    ("a.jsonl", GOOD + GOOD[:-2] + b"\n" + GOOD, "line 2: Expecting ',' delimiter"),
    ("a.jsonl", GOOD + b'["Hi", "Ho"]', r"line 2: \['Hi', 'Ho'\] is no record"),
    ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1: key 'text' is repeated"),
    ("a.jsonl", b'{"text":' + b"[" * 100_000, "line 1: nested too deeply"),
    ("a.json", b"[\n" + GOOD + b',\n{"text": oops}\n]', "a.json', line 4: Expecting value at 'oops"),
    ("a.json", b'[{"text": "ab"}, {"text": 3}]', r"line 1 \(record 2\): text=3 must be a text"),
    ("a.json", b"[\n" + GOOD + GOOD + b"]", "line 3: a comma or a closing bracket is missing"),
    ("a.json", b"[" + GOOD, "line 2: a comma or a closing bracket is missing"),
    ("a.json", b"[" + GOOD + b"]]", "line 2: Expecting value at ']'"),
    ("a.jsonl", b'["Hi", "Ho"]\n["Ha", "He"]', r"line 1 \(record 2\): a list that more JSON follows"),
    ("a.json", b'{"data": [{"text": "ab"}]}', "no column of text, messages, .* but it has 'data'"),
    ("a.jsonl", b"[1, 2]\n[3, 4]", 'line 1: 1 is no record; write {"text"'),
    ("a.jsonl", b'{"prompt": "a", "completion": [1, 2]}', "give `prompt_ids` with `completion_ids`"),
    ("a.jsonl", b'{"prompt": "a", "completion_ids": [1, 2]}', "give `prompt_ids` in place of `prompt`"),
    ("a.jsonl", GOOD + b'{"content": "ab"}', "line 2: no column of .* it has 'content'. Set `column`"),
    ("a.jsonl", b'{"text": ["a", "b"]}', r"text=\['a', 'b'\] must be a text"),
    ("a.jsonl", b'{"text": "ab", "input_ids": [1, 2]}', "both input_ids and text"),
    ("a.jsonl", GOOD + b'{"input_ids": [1, 50000]}', "line 2 has token 50000 in bytes, but .* vocab_size=50000"),
    ("a.jsonl", b'{"input_ids": [50001, 1]}', "line 1 has token 50001"),
    ("a.jsonl", b'{"input_ids": [1, -100]}', "line 1: input_ids holds -100, which is outside"),
    ("a.jsonl", b'{"input_ids": [1, 99999999999999999999]}', "outside any vocabulary"),
    ("a.jsonl", b'{"input_ids": [1, 2.5]}', "holds 2.5, but must be a flat list of whole numbers"),
    ("a.jsonl", b'{"input_ids": [1, 2], "labels": [2, -100]}', r"labels\[0\] is neither its token nor -100"),
    ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "labels has 1 entries for 2 tokens"),
    ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1, -100]}', "has no targets"),
    ("a.jsonl", b'{"instruction": "Hi", "output": "Ho"}', "no chat template in bytes; set data.chat_template"),
    ("a.jsonl.gz", gzip.compress(GOOD * 1000)[:-20], "a.jsonl.gz' is truncated"),
    ("a.jsonl.zst", zstd(GOOD * 1000)[:-4], "a.jsonl.zst' is truncated"),
    ("a.jsonl.bz2", bz2.compress(GOOD * 1000)[:-4], "a.jsonl.bz2' is truncated"),
    ("a.jsonl.xz", lzma.compress(GOOD * 1000)[:-4], "a.jsonl.xz' is truncated"),
    ("a.jsonl.xz", lzma.compress(GOOD * 1000)[:40] + b"x" * 99, "a.jsonl.xz' is truncated, damaged"),
    ("a.parquet", PARQUET[:-20], "a.parquet' is truncated"),
    ("a.arrow", GOOD, "a.arrow' is truncated, damaged or not what its name says"),
    ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ("a.xlsx", b"PK", "is a .xlsx file, which is not read; save its rows"),
    ("a.tar.xz", lzma.compress(b"ab"), "is a .tar file"),
    ("a.tar.gz", gzip.compress(b"ab"), "is a .tar file"),
    ("shard-00001", GOOD, "looks like JSON"),
    ("part.gz", gzip.compress(b'\n[{"content": "ab"}]'), "looks like JSON"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), BAD, ids=[f"{index}-{bad[0]}" for index, bad in enumerate(BAD)]
)
def test_a_file_that_cannot_be_used_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        dataset(tmp_path / name)


def test_a_text_that_starts_as_bzip2_does_is_a_text(tmp_path):
    (tmp_path / "a.txt").write_text("BZh9 is how such a file starts")
    assert texts(tmp_path / "a.txt") == ["BZh9 is how such a file starts"]


def test_a_column_is_not_ignored_for_a_text_file(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(InputError, match="column='body' does not apply"):
        dataset(tmp_path / "a.txt", column="body")


@pytest.mark.parametrize("start", ['{"text": "', '[{"text": "'])
def test_a_record_past_the_limit_is_refused_before_its_end(monkeypatch, start):
    monkeypatch.setattr(json_module, "BLOCK", 100)
    for module in (json_module, text_module):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 1000)
    stream = io.StringIO("\n" + start + "a" * 5000)
    with pytest.raises(InputError, match="line 2: over 1,000 characters, the limit for a record"):
        list(json_records(stream, "f"))
    assert stream.tell() < 1200


def test_texts_and_table_rows_have_a_limit_too(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="'f' has over 10 characters"):
        text_module.whole_text(io.StringIO("a" * 11), "f", limit=10)
    for name in ("MAX_CHARACTERS", "BLOCK"):
        monkeypatch.setattr(table_records, name, 1000)
    (tmp_path / "a.feather").write_bytes(table_as(pyarrow.feather.write_feather, [*RECORDS, {"text": "a" * 2000}]))
    with pytest.raises(InputError, match="row 4: over 1,000 bytes"):
        dataset(tmp_path / "a.feather")
