"""A folder or a glob that holds a data set's splits gives only the split that its key asks for."""

import pytest

from jaxcp._errors import InputError
from jaxcp.data.listing import list_files
from tests.data.helpers import dataset, texts, write_lines

HELD_OUT = "data.held_out.files"
SHARD = "-00000-of-00001.parquet"


@pytest.fixture
def top(tmp_path):
    """The folders above a data set name splits too, which must not count."""
    return tmp_path / "dev" / "train_test"


def listed(top, names, entries=("",), key="data.files"):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    paths = list_files([f"{top}/{entry}" for entry in entries], key).paths
    return sorted(path.relative_to(top).as_posix() for path in paths)


LAYOUTS = [
    (f"data/train{SHARD}", f"data/validation{SHARD}", f"data/test{SHARD}"),
    ("train.jsonl", "dev.jsonl", "test.jsonl"),
    ("my_training_1.csv", "my_val_1.csv", "my_testing_1.csv"),
    ("set train.tsv", "set valid.tsv", "set eval.tsv"),
    ("2train3.json.gz", "2validation3.json.gz", "2evaluation3.json.gz"),
    ("train/a.txt", "validation/a.txt", "test/a.txt"),
    ("en/part-train-1/x/a.jsonl", "en/dev1/a.jsonl", "en/my.test/a.jsonl"),
    ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"),
]


@pytest.mark.parametrize("names", LAYOUTS, ids=lambda names: names[0])
def test_the_splits_are_those_that_datasets_finds(top, names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    ours = {"test": listed(top, names[::2], key=HELD_OUT), "train": listed(top, names)}
    ours["validation"] = listed(top, names, key=HELD_OUT)
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(top)), str(top))
    assert ours == {split: [file.removeprefix(f"{top}/") for file in files] for split, files in theirs.items()}
    assert listed(top, names, ["**/*.*"]) == listed(top, names, ["*"]) == [names[0]]


@pytest.mark.parametrize(
    "names",
    [
        ("Train.CSV", "Test.CSV"),
        ("train.en", "test.en"),
        ("train/00.jsonl.zst", "val.jsonl.zst"),
        ("train.json", "holdout.json"),
    ],
)
def test_splits_that_datasets_would_miss_are_told_apart_too(top, names):
    assert (listed(top, names), listed(top, names, key=HELD_OUT)) == ([names[0]], [names[1]])


@pytest.mark.parametrize(
    "names",
    [
        ["test-1.jsonl", "test-2.jsonl"],
        ["extra.jsonl", "train.jsonl"],
        ["contest.jsonl", "devices.jsonl", "latest.jsonl", "values.jsonl"],
        ["Emma.txt", "The test of time.txt"],
        ["eval.py", "model.py", "test/test_model.py", "train.py"],
        [f"books{SHARD}", f"web{SHARD}"],
        ["data/extra.jsonl", f"data/part{SHARD}"],
    ],
    ids=lambda names: names[-1],
)
def test_files_that_are_no_mixture_of_splits_are_all_trained_on(top, names):
    assert listed(top, names) == names


@pytest.mark.parametrize(
    ("names", "key"),
    [
        (["all.jsonl", "test.jsonl"], "data.files"),
        (["corpus.txt", "valid.txt"], "data.files"),
        (["dev.jsonl", "test.jsonl"], "data.sources.0.files"),
        (["ptb.test.txt", "ptb.train.txt", "vocabulary.txt"], "data.files"),
        (["test/a.jsonl", "train/test_cases.jsonl"], "data.files"),
        ([f"en/train{SHARD}", f"en/unsupervised{SHARD}"], "data.files"),
        ([f"data/train_gen{SHARD}", f"data/train_sft{SHARD}"], "data.files"),
        ([f"data/bench{SHARD}", f"data/sft{SHARD}"], "data.files"),
        (["extra.jsonl", "train.jsonl"], HELD_OUT),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else value,
)
def test_splits_in_doubt_are_refused_and_can_be_listed_one_by_one(top, names, key):
    with pytest.raises(InputError, match=f"{key}: .* has files whose names suggest different splits, such as"):
        listed(top, names, key=key)
    assert listed(top, names, names, key) == names


def test_a_split_that_is_named_is_read(top):
    names = ["a.jsonl", "b.jsonl", "unit_test_1.jsonl", "unit_test_2.jsonl"]
    assert listed(top, names, ["*test*"]) == names[2:]
    assert listed(top, names, ["", "*test*"]) == names


def test_one_folder_can_be_both_trained_on_and_held_out(tmp_path):
    for split in ("train", "validation", "test"):
        write_lines(tmp_path / f"{split}.jsonl", {"text": f"of {split}"})
    assert texts(tmp_path) == ["of train"]
    data = dataset(tmp_path, held_out=str(tmp_path))
    assert data.held_out[0].listing.paths == [tmp_path / "validation.jsonl"]
    assert data.training[0].notes() == [f"files: 2 of other splits left out, such as '{tmp_path}/test.jsonl'"]
