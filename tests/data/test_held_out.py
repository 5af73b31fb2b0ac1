"""No record that is held out is trained on, and a record's side depends on nothing but its prompt or its content."""

import random
import string

import numpy as np
import pytest

import jaxcp.train
from jaxcp._errors import InputError
from jaxcp.data.batches import Purpose
from jaxcp.data.corpus import ids_of
from jaxcp.data.documents import Completion, TokenIds
from jaxcp.data.held_out import split_key
from jaxcp.hf.tokenizer import Bytes
from jaxcp.objectives.dpo import dpo
from tests.data.helpers import dataset, write_lines
from tests.data.templates import STYLES, bot, untagged, user
from tests.training.helpers import read_metrics

CHATTING = Bytes(chat_templates={"default": untagged(STYLES["headers"])})


def sides(data):
    """Returns the texts of the documents that are trained on, and of those that are held out."""

    def texts(part):
        corpus = part.rows.corpus
        stored = np.split(ids_of(corpus.tokens), corpus.documents["end"][:-1])
        return [bytes(stored[index].tolist()).decode() for index in np.unique(part.rows.pieces.document)]

    return [[text for part in parts for text in texts(part)] for parts in (data.training, data.held_out)]


def numbered(count):
    return [f"record {number:04}" for number in range(count)]


def test_the_copies_of_a_record_are_on_one_side_in_every_source(tmp_path):
    files = write_lines(tmp_path / "a.jsonl", *numbered(50) * 3), write_lines(tmp_path / "b.jsonl", *numbered(50)[::-1])
    trained, held = sides(
        dataset(sources=[{"files": str(file), "weight": 1} for file in files], held_out={"share": 0.1})
    )
    assert held
    assert not set(held) & set(trained)
    assert sorted(trained + held) == sorted(numbered(50) * 4)


def test_the_split_does_not_move(tmp_path):
    before, after = (
        sides(dataset(write_lines(tmp_path / "a.jsonl", *records), held_out={"share": 0.05}))[1]
        for records in (numbered(1000), numbered(1001)[::-1])
    )
    assert 30 < len(before) < 70
    assert set(after) - {"record 1000"} == set(before)


def test_the_keys_are_those_that_runs_were_split_by():
    # These are the first 8 bytes of SHA-256, little-endian, of "abc" and of the int32 values 1 and 2.
    assert split_key(" abc\n") == split_key(Completion("abc", "any")) == 0xEACF018FBF1678BA
    assert split_key(TokenIds(np.array([1, 2, 3]), np.array([False, False, True]))) == 0x4ACAE75D825CFB34


@pytest.mark.parametrize(
    ("record", "purpose"),
    [
        (lambda prompt, answer: {"prompt": prompt, "completion": answer}, Purpose()),
        (lambda prompt, answer: {"messages": [user("Hi"), bot("Hello."), user(prompt), bot(answer)]}, Purpose()),
        (
            lambda prompt, answer: {
                "prompt": f"<|open|>user\n{prompt}<|end|>\n<|open|>assistant\n",
                "completion": answer,
            },
            Purpose(),
        ),
        (lambda prompt, answer: {"messages": [bot("Hello."), user(prompt), bot(answer)]}, Purpose()),
        (
            lambda prompt, answer: {"prompt_ids": list(prompt.encode()), "completion_ids": list(answer.encode())},
            Purpose(),
        ),
        (lambda prompt, answer: {"prompt": prompt, "chosen": answer, "rejected": "no"}, Purpose(dpo(0.1))),
        (
            lambda prompt, answer: {
                "chosen": f"{prompt}\nA: {answer}!\nyes",
                "rejected": f"{prompt}\nA: {answer}!\nno",
            },
            Purpose(dpo(0.1)),
        ),
    ],
)
def test_all_answers_to_a_prompt_are_on_one_side(tmp_path, record, purpose):
    path = write_lines(tmp_path / "a.jsonl", *(record(prompt, answer) for answer in "xyz" for prompt in numbered(30)))
    data = dataset(path, CHATTING, held_out={"share": 0.3}, purpose=purpose)
    trained, held = ({text.partition("record ")[2][:4] for text in side} for side in sides(data))
    assert (len(trained | held), trained & held) == (30, set())
    assert 3 < len(held) < 16


def test_overlap_with_a_given_file_is_left_out_and_counted(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", *({"messages": [user(prompt), bot()]} for prompt in numbered(6)))
    (other := tmp_path / "held.csv").write_text("Question,Answer\nrecord 0002,No.\nrecord 0004,No.\nanother,No.\n")
    data = dataset(path, CHATTING, held_out=str(other))
    trained, held = sides(data)
    assert ([text.partition("record ")[2][:4] for text in trained], len(held)) == (["0000", "0001", "0003", "0005"], 3)
    assert "records: 2 of data.files left out of training" in data.describe()[-1]
    assert data.describe()[-1].endswith("a.jsonl', line 3")
    with pytest.raises(
        InputError, match=r"every record of data\.files has the prompt or the content of a held-out one"
    ):
        dataset(path, CHATTING, held_out=str(path))


@pytest.mark.parametrize(("share", "held"), [(1e-6, 1), (1 - 1e-6, 4)])
def test_neither_side_is_empty(tmp_path, share, held):
    assert len(sides(dataset(write_lines(tmp_path / "a.jsonl", *numbered(5)), held_out={"share": share}))[1]) == held
    with pytest.raises(InputError, match="has only one"):
        dataset(write_lines(tmp_path / "a.jsonl", "same", "same"), held_out={"share": share})


@pytest.mark.slow
def test_a_model_that_learns_its_records_by_heart_stays_at_chance_on_the_held_out_ones(tmp_path):
    rng = random.Random(0)
    records = ["".join(rng.choices(string.ascii_lowercase[:16], k=32)) for _ in range(40)]
    data = f"data={{files: {write_lines(tmp_path / 'a.jsonl', *records * 4)}, seq_len: 32, batch_size: 32}}"
    settings = "data.held_out.share=0.25", "parallel.context=1", "train.steps=150", "optimizer.learning_rate=1e-2"
    jaxcp.train.run(
        "configs/llama_cp4.yaml", [f"output_dir={tmp_path / 'run'}", "watch.tensorboard=false", data, *settings]
    )
    last = read_metrics(tmp_path / "run")[-1]
    print(last["loss"], last["held_out_loss"])
    assert last["loss"] < 0.3
    assert last["held_out_loss"] > np.log(16)
