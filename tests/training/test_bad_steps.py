"""A model that overflows on one byte, and twelve records of which one holds that byte."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import jaxcp
from jaxcp.cli import app
from jaxcp.train.step import Score
from jaxcp.train.watch import progress
from tests.training.helpers import column, read_metrics
from tests.training.test_hosts import ends, processes

CONFIG = "configs/llama_cp4.yaml"
RUN = (
    "output_dir=run",
    "model.source=model",
    "data={files: records.jsonl, seq_len: 16, batch_size: 2}",
    "train.steps=12",  # two passes over the records
    "parallel.context=1",
    "checkpoint={every: 2, keep: 1}",
    "watch.tensorboard=false",
)
SKIPPING = *RUN, "train.skip_bad_steps=2"
RECORDS = [f"record {n:02} is {'#' if n == 7 else 'o'}k." for n in range(12)]


def write_inputs(folder):
    (folder / "records.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in RECORDS))
    (folder / "model").mkdir()
    sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    family = {"model_type": "gemma", "tie_word_embeddings": False}
    (folder / "model/config.json").write_text(json.dumps(sizes | heads | family))
    matrices = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
    of_layer = dict.fromkeys(matrices, (16, 16)) | dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (16,))
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in of_layer.items()}
    shapes |= {"model.embed_tokens": (256, 16), "lm_head": (256, 16), "model.norm": (16,)}
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tensors["model.embed_tokens.weight"][ord("#")] = 3e38  # finite, until Gemma multiplies it by 4
    save_file(tensors, folder / "model/model.safetensors")
    return folder


def history(folder):
    names = "step", "skipped", "loss", "grad_norm", "learning_rate"
    return [[line.get(name) for name in names] for line in read_metrics(Path(folder, "run"))]


def saved_steps(folder):
    return sorted(int(path.name) for path in Path(folder, "run/checkpoints").iterdir())


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(write_inputs(tmp_path))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Its folder, the steps whose batches `data show` prints with the bad byte, and what a callback saw."""
    folder, seen = write_inputs(tmp_path_factory.mktemp("unbroken")), []

    def look(step):
        seen.append((step.metrics, np.array(step.model.weights()["lm_head"]["embedding"])))

    def shown(step):
        return CliRunner().invoke(app, ["data", "show", "--config", CONFIG, "--step", str(step), *RUN]).stdout

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert jaxcp.train.run(CONFIG, SKIPPING, [look]) == ("finished", 12)
        return folder, [step for step in range(1, 13) if "#k" in shown(step)], seen


def test_a_skipped_step_is_in_the_metrics_and_changes_nothing(unbroken):
    folder, bad, seen = unbroken
    metrics = read_metrics(folder / "run")
    assert len(bad) == 2
    assert [line["step"] for line in metrics if line.get("skipped")] == bad
    assert [line["step"] for line in metrics if line["grad_norm"] is None] == bad
    assert [line["step"] for line, _ in seen if math.isnan(line["grad_norm"])] == bad
    assert [step for step in range(2, 13) if np.array_equal(seen[step - 1][1], seen[step - 2][1])] == bad
    rates = [line["learning_rate"] for line in metrics if "skipped" not in line]
    assert rates == pytest.approx([6e-3 * update / 20 for update in range(1, 11)], rel=1e-4)


@pytest.mark.slow
def test_a_bad_step_saves_the_one_before_and_a_resume_counts_the_skips_exactly(unbroken):
    folder, (first, second), _ = unbroken
    assert (first - 1) % 2 or (second - 1) % 2, "the schedule would have saved both steps anyway"
    for allowed, step in enumerate([first, second]):
        remedy = rf"Step {step - 1} is saved. `jaxcp data show --step {step}`.* train.skip_bad_steps={allowed + 1} or"
        with pytest.raises(RuntimeError, match=rf"step {step} is not finite.*{remedy}"):
            jaxcp.train.run(CONFIG, [*RUN, f"train.skip_bad_steps={allowed}"])
        assert saved_steps(".") == sorted({(step - 1) // 2 * 2, step - 1} - {0})  # in spite of checkpoint.keep=1
        assert history(".") == history(folder)[: step - 1]

    with pytest.raises(RuntimeError, match=r"has skipped 1 already, and train.skip_bad_steps=1"):
        jaxcp.train.run(CONFIG, [*RUN, "train.skip_bad_steps=1"])
    assert jaxcp.train.run(CONFIG, [*SKIPPING, f"train.stop_after={second}"]) == ("stopped", second)
    assert jaxcp.train.run(CONFIG, SKIPPING) == ("finished", 12)
    assert history(".") == history(folder)


def assert_same_up_to_rounding(folder, other):
    assert column(history(folder), 1) == column(history(other), 1)
    ours, theirs = ([line[2:] for line in history(each) if not line[1]] for each in (folder, other))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.parametrize(
    "parallel",
    [
        pytest.param("{dynamic: true, context: 2, tokens_per_device: 8}", marks=pytest.mark.slow),
        pytest.param("{pipeline: 2, tensor: 2, context: 2}", marks=pytest.mark.exhaustive),
        pytest.param("{fsdp: 2, context: 3}", marks=pytest.mark.exhaustive),
    ],
)
def test_every_layout_skips_the_same_steps(unbroken, parallel):
    assert jaxcp.train.run(CONFIG, [*SKIPPING, f"parallel={parallel}"]) == ("finished", 12)
    assert_same_up_to_rounding(".", unbroken[0])


@pytest.mark.slow
def test_two_processes_of_which_one_reads_the_bad_record_skip_and_stop_together(unbroken, tmp_path):
    folder, (first, second), _ = unbroken
    command = "-m", "jaxcp", "train", "--config", CONFIG, *RUN, "parallel.data=2", "train.skip_bad_steps=1"
    with processes(tmp_path, command, command) as started:
        results = ends(started)
    for _, errors, code in results:
        assert (code, f"Step {second - 1} is saved" in errors, "Traceback" in errors) == (1, True, False), errors
    assert re.findall(r"note: step (\d+) is not finite", results[0][0] + results[1][0]) == [str(first)]

    assert jaxcp.train.run(CONFIG, SKIPPING) == ("finished", 12)
    assert_same_up_to_rounding(".", folder)


@pytest.mark.slow
def test_a_held_out_loss_that_is_not_finite_loses_no_step(monkeypatch):
    shutil.copy("records.jsonl", "held.jsonl")
    Path("records.jsonl").write_text(json.dumps({"text": "a record with no bad byte"}))
    score = Score({"loss": np.float32("nan")}, np.int32(1), np.int32(1))
    monkeypatch.setattr("jaxcp.train.step.Stepper._score", lambda *_: score)
    with pytest.raises(RuntimeError, match=r"held-out loss after step 3 is nan. Step 3 is saved"):
        jaxcp.train.run(CONFIG, [*RUN, "data.held_out={files: held.jsonl, every: 3}"])
    assert (saved_steps("."), read_metrics(Path("run"))[-1]["held_out_loss"]) == ([2, 3], None)


def test_the_rate_that_is_shown_counts_every_token_and_the_old_field_counts_targets(unbroken, capsys):
    line = read_metrics(unbroken[0] / "run")[0]
    assert (line["processed_tokens"], line["tokens"]) == (2 * len(RECORDS[0]), 2 * (len(RECORDS[0]) - 1))
    assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"])
    with progress(0, 1) as show:
        show(line | {"tokens_per_second": 1})
    assert f" {line['processed_tokens'] / line['seconds']:,.0f} tokens/s" in capsys.readouterr().out
