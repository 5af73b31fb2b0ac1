"""Records that another trainer has packed are read as the documents that they hold."""

import pytest

from jaxcp._errors import InputError
from tests.data.helpers import dataset, documents, write_lines

IDS = [11, 12, 13, 21, 22, 23, 24]


@pytest.mark.parametrize(
    "columns",
    [
        {"attention_mask": [1, 1, 1, 2, 2, 2, 2]},
        {"position_ids": [0, 1, 2, 0, 1, 2, 3]},
        {"segment_ids": [0, 0, 0, 1, 1, 1, 1]},
        {"document_ids": [17, 17, 17, 0, 0, 0, 0]},
        {"seq_lengths": [3, 4]},
        {"cu_seqlens": [0, 3, 7]},
        {"seq_start_id": [0, 3]},
        {"input_ids": [*IDS, 0, 0], "attention_mask": [1] * 7 + [0] * 2, "position_ids": [0, 1, 2, 0, 1, 2, 3, 0, 0]},
        {"input_ids": [0, *IDS], "attention_mask": [0] + [1] * 7, "seq_lens": [3, 4]},
    ],
    ids=" and ".join,
)
def test_a_packed_record_is_two_documents_with_five_targets(tmp_path, columns):
    data = dataset(write_lines(tmp_path / "a.jsonl", {"input_ids": IDS} | columns))
    assert documents(data) == [(IDS[:3], [False, True, True]), (IDS[3:], [False, True, True, True])]
    assert (data.training[0].rows.targets, data.training[0].notes()) == (5, [])


def test_labels_hold_within_each_document(tmp_path):
    record = {"input_ids": IDS, "labels": [11, -100, 13, 21, -100, -100, 24], "seq_lengths": [3, 4]}
    data = dataset(write_lines(tmp_path / "a.jsonl", record))
    assert [is_target for _, is_target in documents(data)] == [[False, False, True], [False, False, False, True]]


@pytest.mark.parametrize("column", [{"segment_ids": [0, 0, 0, 1, 1, 1, 1]}, {"lengths": [3, 4]}])
def test_a_column_that_marks_a_prompt_and_its_answer_does_not_part_them(tmp_path, column):
    data = dataset(write_lines(tmp_path / "a.jsonl", {"input_ids": IDS, "labels": [-100] * 3 + IDS[3:]} | column))
    assert documents(data) == [(IDS, [False] * 3 + [True] * 4)]
    assert data.training[0].notes() == [f"columns not read: {next(iter(column))}"]


def test_positions_that_jump_ahead_are_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: position_ids jumps ahead"):
        dataset(write_lines(tmp_path / "a.jsonl", {"input_ids": IDS, "position_ids": [0, 1, 2, 50, 51, 52, 53]}))


def test_lengths_that_do_not_fit_are_refused_and_a_column_of_another_meaning_is_named(tmp_path):
    with pytest.raises(InputError, match=r"line 1: seq_lengths=\[3, 3\] does not divide the record's 7 tokens"):
        dataset(write_lines(tmp_path / "a.jsonl", {"input_ids": IDS, "seq_lengths": [3, 3]}))
    data = dataset(write_lines(tmp_path / "a.jsonl", {"input_ids": IDS, "sequence_id": "chr1"}))
    assert (len(documents(data)), data.training[0].notes()) == (1, ["columns not read: sequence_id"])
