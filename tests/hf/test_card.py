"""The model card of an export, read by the hub's own parser and by a Markdown parser."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import jaxcp
from jaxcp._errors import InputError
from jaxcp._version import VERSION
from jaxcp.runs.card import _public_name, _stage
from jaxcp.runs.export import export
from jaxcp.runs.history import Stage
from jaxcp.runs.migrations import migrated_settings
from tests.training.helpers import column, read_metrics
from tests.training.test_buckets import FORMAT_1
from tests.training.test_settings import STORED

HOSTILE = "a``b\n---\n# <b>[x](y) é.txt"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "private"))


def card_of(run, **options):
    export(run, "out", overwrite=True, **options)
    card = ModelCard.load("out/README.md")
    assert "private" not in card.content
    assert "license" not in card.data.to_dict()
    return card


def test_a_run_of_format_1_gets_a_card_which_is_replaced_only_if_it_is_not_edited():
    card = card_of("run")
    assert card.data.to_dict() == {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["jaxcp"]}
    facts = "step 2 of", "fresh weights", "on 50 tokens", "`book.txt`", "2 rows of 16", "rate of 0.05", VERSION
    assert [fact for fact in facts if fact not in card.text] == []
    Path("run/metrics.jsonl").unlink()
    assert "had trained on" not in card_of("run").text

    Path("out/README.md").write_text(edited := "My own words.\n" + card.content)
    with pytest.raises(InputError, match=r"holds README\.md"):
        export("run", "out", overwrite=True)
    assert Path("out/README.md").read_text() == edited


@pytest.mark.parametrize("run", STORED)
def test_the_settings_of_earlier_formats_are_put_into_words(run):
    stage = Stage(first_step=1, version=None, settings=migrated_settings(STORED[run]), files=["a"], has_records=False)
    assert "The data was `a`, with " in _stage(stage)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/home/ada/data/*.txt", "*.txt"),
        ("gs://bucket/data/", "data"),
        *((path, None) for path in ["gs://bucket", "s3://bucket/", "/home/ada/", "/Users/ada", "~ada", "/", "."]),
    ],
)
def test_only_the_last_part_of_a_path_is_published(path, name):
    assert _public_name(path) == name


@pytest.mark.slow
def test_a_card_is_true_of_its_step_through_a_chain_of_runs(hub):
    export("run", "base")
    hub.commit("org/tiny", {path.name: path.read_bytes() for path in Path("base").iterdir()})
    Path("held.txt").write_text("This text is held out.")
    first = ["output_dir=first", "model.source=org/tiny", "lora.rank=2", "data.held_out={files: held.txt, every: 2}"]
    first += ["checkpoint={every: 1, keep: 4}"]
    jaxcp.train.run("run.yaml", [*first, "train.stop_after=2"])
    commit = yaml.safe_load(Path("first/config.yaml").read_text())["model"]["revision"]
    hub.commit("org/tiny", {"config.json": b"{}"})
    Path(HOSTILE).write_text("Another book, which is long enough for a row or two.")
    changes = f"data.files={json.dumps(HOSTILE)}", "optimizer.learning_rate=0.01", "checkpoint.allow_changes=true"
    jaxcp.train.run("first/config.yaml", changes)
    metrics = read_metrics(Path("first"))

    card = card_of("first", step=2)
    assert (card.data.base_model, card.data.base_model_relation, len(commit)) == ("org/tiny", "finetune", 40)
    tokens = sum(column(metrics[:2], "tokens"))
    facts = commit, f"on {tokens} tokens", f"at this step is {metrics[1]['held_out_loss']:.4f}", "rank 2", "merged"
    assert [fact for fact in facts if fact not in card.text] == []
    assert "0.01" not in card.text

    card = card_of("first", step=3, adapter=True)
    assert (card.data.library_name, card.data.base_model_relation) == ("peft", "adapter")
    assert json.loads(Path("out/adapter_config.json").read_text())["revision"] == commit
    before, after = card.text.split("**Step 3.**")
    assert ("`book.txt`" in before, "rate of 0.05" in before, "rate of 0.01" in after) == (True, True, True)
    assert "This step was not scored. The held-out loss at step 2" in before
    inline = [child for token in MarkdownIt().parse(card.text) for child in token.children or ()]
    assert HOSTILE.replace("\n", "\\n") in [each.content for each in inline if each.type == "code_inline"]
    assert not {"link_open", "html_inline"} & {each.type for each in inline}

    shutil.copytree("out", "adapter")
    card = card_of("adapter")
    assert (card.data.base_model, card.data.library_name) == ("org/tiny", "transformers")
    adapter = "the PEFT adapter in a folder named `adapter`, which adapts the Hugging Face hub's model `org/tiny`"
    assert adapter in card.text
    jaxcp.train.run("run.yaml", ["output_dir=continued", "model.source=adapter", "lora={}", "train.stop_after=1"])
    jaxcp.train.Trainer("continued/config.yaml").close()
    assert adapter in card_of("continued", adapter=True).text

    rope = "model={source: first, step: 2, rope_scaling: {rope_type: yarn, factor: 4}}"
    jaxcp.train.run("run.yaml", ["output_dir=second", rope, "lora.rank=2", "train.steps=1"])
    shutil.rmtree("first")
    card = card_of("second")
    assert card.data.base_model == "org/tiny"
    facts = (
        "step 2 of an earlier run named `first`",
        "`yarn` with a factor of 4",
        "That run began from the Hugging Face hub's model `org/tiny`",
    )
    assert [fact for fact in facts if fact not in card.text] == []
    assert "0.01" not in card.text
    assert card_of("second", adapter=True).data.base_model is None
