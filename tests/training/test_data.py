import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxcp._errors import InputError
from jaxcp.data.batches import PackedRows, shuffled_batches
from jaxcp.data.documents import read_corpus
from tests.training.helpers import make_trainer

TEXT = "Ça va?\n日本語\n"


@pytest.mark.parametrize(
    ("documents", "targets"),
    [([b"\1\2\3\4\5\6\7\10"], [2, 3, 4, 5, 6, 7, 8, -1]), ([b"\1\2\3", b"\4\5\6\7\10"], [2, 3, -1, 5, 6, 7, 8, -1])],
)
def test_targets_are_shifted_before_the_tokens_are_dealt_out(documents, targets):
    layout = make_trainer("data.seq_len=8", "parallel.context=2")[0].layout
    batch = layout.reorder(shuffled_batches(PackedRows(documents, 8), 1, seed=0)[0])
    assert batch.tokens.array.tolist() == [[1, 2, 7, 8, 3, 4, 5, 6]]
    assert batch.targets.array[0].tolist() == [targets[token - 1] for token in batch.tokens.array[0]]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(min_size=1, max_size=20), min_size=1, max_size=8), st.integers(2, 12))
def test_rows_hold_the_documents_and_nothing_else(documents, length):
    assume(len(documents[0]) > 1)
    stream = [(number, byte) for number, document in enumerate(documents) for byte in document]
    rows = PackedRows(documents, length)
    assert len(stream) - len(rows) * length <= 1  # a lone last token has no target
    for index in range(len(rows)):
        row, part = rows[index], stream[index * length : (index + 1) * length]
        numbers, padding = [number for number, _ in part], [-1] * (length - len(part))
        following = [byte if a == b else -1 for a, (b, byte) in zip(numbers, [*part[1:], (None, 0)], strict=True)]
        assert row.tokens[: len(part)].tolist() == [byte for _, byte in part]
        assert row.targets.tolist() == following + padding
        assert row.segment_ids.tolist() == [number - numbers[0] for number in numbers] + padding
        assert row.positions[: len(part)].tolist() == [i - numbers.index(number) for i, number in enumerate(numbers)]


def test_batches_depend_on_the_seed_and_the_step_and_cover_each_epoch():
    rows = PackedRows([bytes(range(240))], 4)

    def starts(seed, steps):
        batches = shuffled_batches(rows, 6, seed)
        return np.concatenate([batches[step].tokens[:, 0] for step in steps]).tolist()

    first, second = starts(0, range(10)), starts(0, range(10, 20))
    assert sorted(first) == sorted(second) == list(range(0, 240, 4))
    assert second != first != starts(1, range(10))
    assert starts(0, [7]) == first[42:48]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    path = tmp_path / "my book [1].txt"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_corpus([str(path)]).documents == [TEXT.encode()]


def test_a_glob_takes_files_in_order_and_counts_empty_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "part.txt").mkdir()
    for name, text in {"b.txt": "two", "a.txt": "one", "c.txt": "", "part.txt/d.txt": "three"}.items():
        (tmp_path / name).write_text(text)
    assert read_corpus(["~/**/*.txt"]) == ([b"one", b"two", b"three"], "3 of your files (1 more are empty)")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.txt", None, "gone.txt' matches no file"),
        (".", None, "is a folder"),
        ("empty.txt", b"", "empty.txt' is empty"),
        ("blank.txt", b"\xef\xbb\xbf\r\n", "blank.txt' is empty"),
        ("old.txt", "one\ncaf\xe9".encode("cp1252"), "old.txt', line 2: byte 0xe9 is not valid utf-8; save"),
        ("binary.txt", b"ELF\n\0\0", "binary.txt', line 2: a zero byte"),
        ("rows.jsonl", b'{"text": "a"}', "is a .jsonl file, but only plain text is read"),
        ("short.txt", b"a", "nothing to predict"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        PackedRows(read_corpus([str(tmp_path / name)]).documents, 8)
