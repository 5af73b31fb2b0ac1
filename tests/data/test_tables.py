"""CSV, TSV, Parquet and Arrow files give the records that the same rows give as JSON Lines."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcp._errors import InputError
from jaxcp.data import csv_records as csv_module
from jaxcp.data.csv_records import csv_records
from jaxcp.data.records import opened, read_records
from jaxcp.hf.tokenizer import Bytes
from tests.data.helpers import dataset, documents, texts, write_lines

TEXTS = ["007", "1e3", "NULL", "2024-01-02", 'Ça va?\n\n"Oui", dit-il; 日本語\t😀', "  spaces  ", "[1, 2]", "=A1"]
ROWS = [["id", "text"], *([str(index), text] for index, text in enumerate(TEXTS))]
# This template prints every message and tool whole, so any difference in a record is one in its tokens.
VERBATIM = Bytes(
    chat_templates={
        "default": "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content or '' }}{{ m.tool_calls | tojson if m.tool_calls }}.{% endgeneration %}"
        "{% else %}{{ m.content }}.{% endif %}{% endfor %}"
    }
)


def as_csv(rows=ROWS, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


def records_in(path, columns=("messages", "tools")):
    with opened(path) as file:
        return [record for _, record in read_records(path, file, columns)]


SAVED = {
    "plain.csv": as_csv(lineterminator="\n").encode(),
    "Excel.CSV": as_csv().encode("utf-8-sig"),
    "Excel in German.csv": as_csv(delimiter=";").encode("utf-8-sig"),
    "stated.csv": ("sep=;\r\n" + as_csv([["a, b, c", "text"], *ROWS[1:]], delimiter=";")).encode(),
    "tabs.tsv": as_csv(delimiter="\t").encode("utf-8-sig"),
    "tabs.csv": as_csv(delimiter="\t").encode(),
    "old Mac.csv": as_csv().replace("\r\n", "\n").replace("\n", "\r").encode(),
    "all quoted.csv": as_csv(quoting=csv.QUOTE_ALL).rstrip().encode(),
    "margins.csv": as_csv([[""] * 5, *(["", *row, "", ""] for row in ROWS), [""] * 5, [], [""] * 2]).encode(),
    "typed header.csv": as_csv([["id ", " text"], *ROWS[1:]]).encode(),
    "one column.csv": as_csv([row[1:] for row in ROWS]).encode(),
    "title.csv": as_csv([["Ferry log; 2024", ""], ["", ""], *ROWS]).encode("utf-8-sig"),
    "typed titles.csv": ('# 5" disks\n"Two\nlines"\n' + as_csv(delimiter=";")).encode(),
    "title that names a column.csv": ("Text\n" + as_csv()).encode(),
    "title over one column.csv": as_csv([["Ferry log"], *(row[1:] for row in ROWS)]).encode(),
    "packed.csv.gz": gzip.compress(as_csv().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_cells_stay_text_however_a_spreadsheet_saved_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize("name", [name for name in SAVED if name != "all quoted.csv"])  # it has no last line break
def test_joined_files_give_the_records_of_both(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name] * 2)
    assert [record["text"] for record in records_in(tmp_path / name, ["text"])] == TEXTS * 2


PAIRS = [{"prompt": "Hi", "completion": "Ho, ho"}, {"prompt": "completion", "completion": "A noun"}]


@pytest.mark.parametrize(
    "content",
    [
        'prompt,completion\nHi,"Ho, ho"\n\ufeff"Prompt"," COMPLETION",\ncompletion,A noun\n',
        'Exported on,2024-01-02\nprompt,completion\nHi,"Ho, ho"\ncompletion,A noun\n',
        "Questions, answers, and more\n\nprompt\tcompletion\nHi\tHo, ho\ncompletion\tA noun\n",
        'prompt, completion\nHi, "Ho, ho"\ncompletion, A noun\n',
    ],
)
def test_only_the_rows_of_data_are_records(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert records_in(tmp_path / "a.csv", ["prompt", "completion"]) == PAIRS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("kind,text\ntext,one\n5,text\n", ["one", "text"]),
        ("text\nText, and more\nplain\n", ["Text, and more", "plain"]),
        ('id,text\n1,"Dear Bob\nThanks, Al"\n', ["Dear Bob\nThanks, Al"]),
        ('id,text\n7,"Sales\n2020,5\n2021,6"\n', ["Sales\n2020,5\n2021,6"]),
        ('id\ttext\n1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
        ('"id"\t"text"\n"1"\t"Hello\n2\tmiddle"\n', ["Hello\n2\tmiddle"]),
        ('id\ttext\n1\tsay "hi\n2\tsize 5"\n', ['say "hi', 'size 5"']),
    ],
)
def test_data_that_resembles_a_header_or_several_rows_is_kept(tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content)
    assert [record["text"] for record in records_in(tmp_path / "a.csv", ["text"])] == expected


def test_a_single_column_keeps_the_commas_that_a_spreadsheet_leaves_unquoted(tmp_path):
    (tmp_path / "a.csv").write_text(as_csv([["text"], ["Ja, gut"], ["a; b"]], delimiter=";"))
    assert texts(tmp_path / "a.csv") == ["Ja, gut", "a; b"]


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.text('ab"\n,;\t é', max_size=6)] * 2), max_size=6),
    st.sampled_from(",;\t"),
)
def test_streamed_csv_is_what_pythons_reader_gives_and_on_the_same_lines(rows, delimiter):
    text = as_csv(rows, delimiter=delimiter, lineterminator="\n")
    header = f'"x"{delimiter}"y"\n'  # its quotes show that those of the rows can be trusted
    reader, expected, line = csv.reader(io.StringIO(text), delimiter=delimiter), [], 2
    for x, y in reader:
        if (x + y).strip():
            expected.append((line, {"x": x or None, "y": y or None}))
        line = reader.line_num + 2
    records = csv_records(io.StringIO(header + text), "f", "xy", ",")
    assert [(place.line, record) for place, record in records] == expected


def test_a_row_keeps_its_line_wherever_a_block_ends(monkeypatch):
    text = 'id,text\n1,"two\nlines"\n\n2,last\n3,caf\udce9\n'
    for size in range(1, 22):
        monkeypatch.setattr("jaxcp.storage.text.BLOCK", size)
        records = csv_records(io.StringIO(text[:-7]), "f", ["text"], ",")
        assert [(place.line, record["text"]) for place, record in records] == [(2, "two\nlines"), (5, "last")]
        with pytest.raises(InputError, match="line 6: byte 0xe9"):
            list(csv_records(io.StringIO(text), "f", ["text"], ","))


def test_a_cell_may_hold_a_book(tmp_path):
    book = 'A line, with a "quote".\n' * 150_000
    (tmp_path / "a.csv").write_text(as_csv([["text"], ["first"], [book], ["last"]]))
    assert [record["text"] for record in records_in(tmp_path / "a.csv", ["text"])] == ["first", book, "last"]


USER, ANSWER = {"role": "user", "content": 'Say "hi",\nplease'}, {"role": "assistant", "content": "hi"}


@pytest.mark.parametrize(
    ("records", "column"),
    [
        ([{"messages": [USER, ANSWER]}], None),
        ([{"prompt": [USER], "completion": [ANSWER]}], None),
        ([{"prompt": "Two primes?", "completion": "[2, 3]"}], None),
        ([{"prompt": "A dialogue?", "completion": json.dumps([USER])}], None),
        ([{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"input_ids": [8, 9], "labels": None}], None),
        ([{"ids": [7, 300], "text": "other"}], "ids"),
        ([{"body": "Some text"}, {"body": "[7, 300]"}], "body"),
    ],
)
def test_a_cell_may_hold_a_json_list(tmp_path, records, column):
    rows = [[json.dumps(x) if isinstance(x, list) else x for x in record.values()] for record in records]
    (tmp_path / "a.csv").write_text(as_csv([list(records[0]), *rows]))
    ours, expected = (
        documents(dataset(path, VERBATIM, column=column))
        for path in (tmp_path / "a.csv", write_lines(tmp_path / "a.jsonl", *records))
    )
    assert ours == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n", "a.csv' is empty"),
        ("\n,,\n", "a.csv' is empty"),
        ('id,text\n1,"two\nlines"\n\n2,a, b\n', "line 5: 3 cells, but the header has 2"),
        ("id,text\n1,fine\n2\n", "line 3: 1 cells, but the header has 2"),
        ('id,text\n1,fine\n2,"open\n3,lost\n', "line 3: a cell starts with a quote, but does not end with one"),
        ('id\ttext\n1\t"Hello," she said\n', "line 2: a cell starts with a quote"),
        ('id\ttext\n1\t"open\n2\tlost\n3\t5" of rain\n', "line 2: a cell starts with a quote"),
        ("text,text\na,b\n", "repeats a name among its columns"),
        ('id\ttext\n1\t"Hello\n2\tmiddle\n3\tsize 5"\n', "line 2: a quote opens a cell that runs to line 4"),
        ('text\tby\n"Hello\tAl\n\nsize 5"\tBo\n', "line 2: a quote opens a cell that runs to line 4"),
        ('id,text\n8,fine\n9,"Hello\n10,size 5"\n', "line 3: a quote opens a cell that runs to line 4"),
        ("My data,\nid,body\n1,ab\n", "no column of .* but it has 'id', 'body'"),
        ("word,kind\nsonnet,text\node,poem\n", "line 2 may be the header, but so may a row above it"),
        ("id,text\n1,ab\ntext,id\ncd,2\n", "line 3: a second header, with other columns"),
        ("prompt,completion\nHi,Ho\nInstruction,Output\nHa,He\n", "line 3: a second header, with other columns"),
        ("Sheet 1,\ntext,id\nab,1\nSheet 2,\ntext,id\ncd,2\n", "line 5: a second header, with .* another title"),
        (as_csv([["prompt", "completion"], [str([USER])[:-3], [ANSWER]]]), "line 2: prompt=.* must be a list"),
        ('input_ids\n"[1, 2]"\n"[3, 4"\n', "line 3: input_ids='.3, 4' must be a list"),
    ],
)
def test_a_csv_file_that_cannot_be_used_is_named(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        dataset(tmp_path / "a.csv")


def test_the_limit_is_for_each_cell_and_an_open_quote_is_refused_there(monkeypatch):
    monkeypatch.setattr(csv_module, "MAX_CHARACTERS", 1000)
    monkeypatch.setattr("jaxcp.storage.text.BLOCK", 100)
    cells = ["line\n" * 190] * 5
    text = as_csv([["text"], *([cell] for cell in cells)], lineterminator="\n")
    stream = io.StringIO('id,text\n1,fine\n2,"' + 'a""b\n' * 1000)
    limit = csv.field_size_limit(0)
    try:
        assert [record["text"] for _, record in csv_records(io.StringIO(text), "f", ["text"], ",")] == cells
        with pytest.raises(InputError, match=r"line 3: a cell starts with a quote, but .* within 1,000 characters"):
            list(csv_records(stream, "f", ["text"], ","))
    finally:
        csv.field_size_limit(limit)
    assert stream.tell() < 1500


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def calling(tools, **arguments):
    call = {"type": "function", "function": {"name": tools[0]["function"]["name"], "arguments": arguments}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": '{"ok": 1}'}]
    return {"messages": [USER, *turns, ANSWER], "tools": tools}


WEATHER = tool("weather", city={"type": "string"}, unit={"type": "string", "default": None})
PARTS = {"role": "user", "content": [{"type": "text", "text": "Count"}]}
CONVERSATIONS = {
    "several tools": [
        calling([WEATHER, tool("now")], city="Zürich", unit=None),
        calling([tool("open", port={"type": "integer"})], port=80),
    ],
    "one tool, with a default of null": [calling([WEATHER], city="Oslo")],
    "texts that are JSON beside parts": [
        {"messages": [PARTS, ANSWER | {"content": text}]} for text in ("42", "[1, 2]", '{"a": 1}', "null", "words")
    ],
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_arrows_json_type_gives_the_records_of_the_json_lines(tmp_path, name):
    import datasets

    lines = write_lines(tmp_path / "a.jsonl", *CONVERSATIONS[name])
    rows = datasets.Dataset.from_json(str(lines), cache_dir=tmp_path / "cache")
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    assert "arrow.json" in str(pyarrow.parquet.read_schema(tmp_path / "a.parquet"))
    for path in (tmp_path / "a.parquet", *(tmp_path / "saved").glob("*.arrow")):
        assert json.dumps(records_in(path)) == json.dumps(CONVERSATIONS[name])  # the keys' order reaches the tokens
    expected = documents(dataset(lines, VERBATIM))
    assert documents(dataset(tmp_path / "a.parquet", VERBATIM)) == expected
    assert documents(dataset(tmp_path / "saved", VERBATIM)) == expected


def test_parquets_own_json_and_map_types_are_read(tmp_path):
    """Databases and Spark write such files, and store no Arrow schema in them."""
    messages = pa.array([json.dumps([USER, ANSWER]), None, "{oops"], pa.json_())
    tools = pa.array([[[("name", "now")]]] * 3, pa.list_(pa.map_(pa.string(), pa.string())))
    table, path = pa.table({"messages": messages, "tools": tools}), tmp_path / "a.parquet"
    pyarrow.parquet.write_table(table[:2], path, store_schema=False)
    assert records_in(path) == [{"messages": turns, "tools": [{"name": "now"}]} for turns in ([USER, ANSWER], None)]
    pyarrow.parquet.write_table(table, path)
    with pytest.raises(InputError, match="row 3: a value of Arrow's JSON type is not valid JSON"):
        records_in(path)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.feather"])
def test_a_column_is_read_whatever_its_letter_case(tmp_path, name):
    row = {"ID": "1", "Prompt": [USER], "COMPLETION": [ANSWER], "Text": "[1, 2]"}
    if name == "a.csv":
        cells = [json.dumps(value) if isinstance(value, list) else value for value in row.values()]
        (tmp_path / name).write_text(as_csv([list(row), cells]))
    else:
        row |= {" Image ": {"bytes": b"\x89PNG\xff", "path": None}, "images": [b"\xff\xd8"]}
        write = pyarrow.parquet.write_table if name == "a.parquet" else pyarrow.feather.write_feather
        write(pa.Table.from_pylist([row]), tmp_path / name)
    assert records_in(tmp_path / name, ["prompt", "completion", "text", "image", "images"]) == [row | {"ID": None}]
