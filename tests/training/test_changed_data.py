"""A run that goes on with other data skips none of it, and a trained model is never tuned on the default data."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxcp.train
from jaxcp._errors import InputError
from jaxcp.data.dataset import list_sources
from jaxcp.data.inspection import show
from jaxcp.runs.export import export
from jaxcp.train.config import load_config
from jaxcp.train.inputs import dataset_of, source_of
from tests.data.helpers import write_lines
from tests.data.templates import STYLES, bot, untagged, user
from tests.training.helpers import column, read_metrics

RUN = """
output_dir: run
model: {source: model.yaml}
data: {files: a.jsonl, seq_len: 16}
train: {epochs: 1}
optimizer: {name: sgd, decay: constant}
watch: {tensorboard: false}
"""
MODEL = {"model_type": "llama", "vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(RUN)
    Path("model.yaml").write_text(json.dumps(MODEL | {"num_attention_heads": 2}))


def records(*targets):
    """Each fills most of a row, and is known by its number of targets."""
    return write_lines(Path("a.jsonl"), *("x" * (count + 1) for count in targets))


def open_data(*overrides):
    config = load_config("run.yaml", overrides)
    return dataset_of(config, source_of(config), list_sources(config.data))


def test_changed_data_starts_its_own_epoch():
    records(9, 10)
    assert jaxcp.train.run("run.yaml") == ("finished", 2)
    records(11, 12, 13)
    assert jaxcp.train.run("run.yaml", ["checkpoint.allow_changes=true", "train.stop_after=3"]) == ("stopped", 3)
    with pytest.raises(InputError, match="took up this data after step 2"):
        list(show(open_data(), 0, 2))
    # With another batch size, the epoch goes on where it was.
    resized = open_data("checkpoint.allow_changes=true", "data.batch_size=2").batches(0).read(4)
    assert jaxcp.train.run("run.yaml") == ("finished", 5)
    tokens = column(read_metrics(Path("run")), "tokens")
    assert sorted(tokens[2:]) == [11, 12, 13]
    assert (resized.targets >= 0).sum(1).tolist() == tokens[3:]

    export("run", "trained")
    tuning = ["output_dir=tuned", "model.source=trained"]
    for overrides in (tuning, ["output_dir=tuned", "model.source=run"]):
        with pytest.raises(InputError, match=r"data\.files is missing, but model\.source='\w+' is a trained model"):
            jaxcp.train.run("run.yaml", [*overrides, "data.files=null"])
    assert not Path("tuned").exists()
    assert "Python's standard library" in open_data(*tuning, "data.files=python-stdlib").describe()[1]


@pytest.mark.slow
def test_turns_share_their_prefix_by_default_and_train_as_they_would_apart(capsys):
    Path("chat.jinja").write_text(untagged(STYLES["reasoning"]))
    write_lines(Path("a.jsonl"), {"messages": [user(), bot("One.", reasoning_content="a"), user(), bot("Two.")]})
    settings = "data={chat_template: chat.jinja, seq_len: 256}", "train.steps=2", "parallel.context=2"
    jaxcp.train.run("run.yaml", settings)
    assert "saved by sharing prefixes" in capsys.readouterr().out
    jaxcp.train.run("run.yaml", [*settings, "output_dir=apart", "data.share_prefixes=false"])
    shared, apart = read_metrics(Path("run")), read_metrics(Path("apart"))
    for name in ("loss", "grad_norm", "tokens"):
        np.testing.assert_allclose(column(shared, name), column(apart, name), rtol=1e-5)
    assert shared[0]["processed_tokens"] < apart[0]["processed_tokens"]
