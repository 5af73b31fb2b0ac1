"""The settings that earlier commits stored as prose, and how differences are put into words."""

import json
import shutil
from pathlib import Path

import pytest

from jaxcp._errors import InputError
from jaxcp.runs.checkpoint import Checkpoint
from jaxcp.runs.migrations import migrated_settings, objective_as_hashed
from jaxcp.runs.settings import changes_between, changes_of_results, refuse_fixed

# The metadata of runs that the named commits made. Never write it again.
STORED = json.loads((Path(__file__).parent / "stored_settings.json").read_text())
EXPECTED = {
    "68ad916/mixture": {
        "model.source": None,
        "data.tokenizer": None,
        "data.files": [
            {"documents": 1, "tokens": 545, "digest": "17a77dc01de308cf"},
            {"documents": 20, "tokens": 596, "digest": "7b87b02ab81b3f37"},
        ],
        "data.weights": [0.333333333, 0.666666667],
        "held_out": {"documents": 1, "tokens": 71, "digest": "0e2dd608c4c97980"},
        "data_start": {"step": 0, "row": 0},
        "rules": 1,
    },
    "68ad916/bpe": {"data.tokenizer": "3b0ec74da7fd441b"},
    "68ad916/moe": {"train.expert_balancing": 0.001, "train.expert_balancing_is_pooled": False},
    "7e9f2e5/lora": {
        "model.source": "base",
        "lora": {"rank": 2, "alpha": 3.1415926, "targets": ["q_proj", "v_proj"], "also_train": ["norms"]},
        "base.dtype": "float32",
        "rules": 2,
    },
    "b6a3449/own_share": {
        "objective.name": "custom",
        "objective.function": "squared",
        "data.held_out.records": {"documents": 5, "digest": "55bf3ab4801a87db"},
        "data_start": {"step": 0, "row": 0},
    },
}


@pytest.mark.parametrize("run", STORED)
def test_stored_prose_becomes_data(run):
    settings = migrated_settings(STORED[run])
    assert {key: settings[key] for key in EXPECTED[run]} == EXPECTED[run]
    assert [item for item in settings.items() if " " in json.dumps(item, separators=",:")] == []
    assert migrated_settings({"format": 3, "settings": settings}) == settings


def test_a_folder_may_be_named_as_the_prose_was():
    assert migrated_settings({"format": 3, "settings": {"model.source": "fresh weights"}})["model.source"]


def test_a_migrated_objective_names_the_same_held_out_set():
    run = STORED["b6a3449/own_share"]
    stored = {key: value for key, value in run["settings"].items() if key.startswith("objective.")}
    assert objective_as_hashed(migrated_settings(run)) == stored


def test_differences_are_put_into_words():
    saved = migrated_settings(STORED["7e9f2e5/lora"])
    files = [{"documents": 2, "tokens": 9, "digest": "ab"}]
    present = saved | {"data.files": files, "parallel.context": 2, "base.dtype": "bfloat16", "rules": 3}
    changes = changes_between(saved, present)
    assert changes.keys() == {"data.files", "parallel.context", "base.dtype"}
    assert list(changes_of_results(changes, present).values()) == [
        "data.files='2 documents, 9 tokens, digest ab' (was '20 documents, 515 tokens, digest 6e85c68813103d76')"
    ]
    with pytest.raises(InputError, match=r"run: the frozen weights' train\.dtype='bfloat16' \(was 'float32'\)\. Undo"):
        refuse_fixed(changes, "run")


def test_a_newer_format_is_refused(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1/run/checkpoints/2", tmp_path / "2")
    file = folder / "_CHECKPOINT_METADATA"
    file.write_text(file.read_text().replace('"format": 1', '"format": 5'))
    with pytest.raises(InputError, match="has checkpoint format 5, but this jaxcp reads 1 to 4; upgrade"):
        Checkpoint(folder).metadata()
