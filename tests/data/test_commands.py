"""Runs the data commands, and the trainer on mixed sources, as users run them."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from jaxcp.cli import app
from tests.data.helpers import write_lines
from tests.hf.helpers import TEXT, from_folder, logits_of, run_command, succeed
from tests.training.helpers import column, read_metrics

CONFIG = """
output_dir: run
model: {source: models/llama_tiny.yaml}
data:
  sources:
    - {files: book.txt, weight: 1}
    - {files: "chat *.jsonl", weight: 3}
  held_out: {files: held.jsonl, column: body, every: 4}
  chat_template: chat.jinja
  seq_len: 48
  batch_size: 4
parallel: {context: 2}
train: {steps: 6}
optimizer: {learning_rate: 1e-2}
"""
HELD = [f"{n} is held out, {'and ' * (n % 5)}so on" for n in range(9)]


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def fill(folder):
    (folder / "run.yaml").write_text(CONFIG)
    (folder / "book.txt").write_text(TEXT[:200])
    (folder / "chat.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    write_lines(folder / "chat 1.jsonl", *(chat(f"{n}+{n}?", f"{2 * n}") for n in range(9)), {"messages": []})
    write_lines(folder / "held.jsonl", *({"body": text} for text in HELD))
    return folder


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path))

    def run(command, *arguments, code=0):
        result = CliRunner().invoke(app, ["data", command, "--config", "run.yaml", *arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


def test_prepare_and_stats_account_for_every_source(data):
    output = data("prepare")
    assert "25.0% from 'book.txt' (records: 1 as text files), 200 tokens, packed as 5 x 48" in output
    assert "documents: 1 longer than a row, and split" in output
    assert "records: 1 empty, and left out; the first is 'chat 1.jsonl', line 10" in output
    assert output.count("is ready in") == 3
    assert not Path("run").exists()
    output = data("stats", "data.long_documents=truncate")
    assert "truncated, which loses 152 tokens" in output
    assert "76.00% of the tokens are cut" in output
    assert "the mix" in output
    assert "leaves no targets in rows of data.seq_len=48" in data("stats", "data.long_documents=drop", code=2)


def test_show_marks_boundaries_and_targets_and_text_stays_text(data, tmp_path):
    records = chat("[bold]\x1b[2J\n-- ⟦", "é"), {"text": "日本"}, {"input_ids": [65, 66], "labels": [-100, 66]}
    write_lines(tmp_path / "few.jsonl", *records)
    output = data("show", "--step", "7", "data={sources: null, files: few.jsonl, batch_size: 1, seq_len: 50}")
    notes, _, batch = output.partition("\n\n")
    assert "(records: 1 as messages, 1 as text, 1 as input_ids)" in notes
    assert "records: 1 empty, and left out; the first is 'chat 1.jsonl', line 10" in data("show", "--step", "1")
    assert batch.split("\n") == [
        "step 7; targets are in ⟦ ⟧",
        "",
        "== row 1 of 1",
        "-- 'few.jsonl', line 1: tokens 1 to 38 of 38",
        "| user: [bold]\\x1b[2J",
        "| -- \\u27e6",
        "| assistant: ⟦é",
        "| ⟧",
        "-- 'few.jsonl', line 2: tokens 1 to 6 of 6",
        "| 日⟦本⟧",
        "-- 'few.jsonl', line 3: tokens 1 to 2 of 2",
        "| A⟦B⟧",
        "-- padding: 4",
        "",
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.files=book.txt", "data.files has no effect beside data.sources"),
        ("data.sources=[{files: book.txt}]", "data.sources.0.weight is missing"),
        ("data.sources=[{files: book.txt, weight: 0}]", "data.sources.0.weight='0' should be greater"),
        ("data.sources=[{files: book.txt, wieght: 1}]", "did you mean data.sources.weight?"),
        ("data.sources.1.files=gone.txt", "data.sources.1.files: 'gone.txt' matches no file"),
        ("data.sources.2.weight=1", "sources has no entry 2"),
        ("data.held_out=gone.txt", "data.held_out.files: 'gone.txt' matches no file"),
        ("data.chat_template=gone.jinja", "'gone.jinja' cannot be read"),
    ],
)
def test_a_bad_setting_is_named(data, override, message):
    assert message in data("prepare", override, code=2)


def train(folder, *overrides):
    return succeed("train", "--config", "run.yaml", *overrides, cwd=folder)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = fill(tmp_path_factory.mktemp("trained"))
    assert "step 4/6  held-out loss" in train(folder)
    return folder


@pytest.mark.slow
def test_the_held_out_loss_is_transformers_on_each_document_alone(trained):
    metrics = read_metrics(trained / "run")
    assert [line["step"] for line in metrics if "held_out_loss" in line] == [4, 6]
    assert all(0 <= line["data_wait_seconds"] < line["seconds"] for line in metrics)
    succeed("export", "run", "out", cwd=trained)
    model, rows = from_folder(trained / "out"), [list(text.encode()) for text in HELD]
    logits = np.concatenate([logits_of(model, [row])[0, :-1] for row in rows])
    targets = torch.tensor([token for row in rows for token in row[1:]])
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits), targets).item()
    assert (metrics[-1]["held_out_tokens"], metrics[-1]["held_out_loss"]) == (
        len(targets),
        pytest.approx(expected, 1e-5),
    )
    assert (trained / "out/chat_template.jinja").read_text() == (trained / "chat.jinja").read_text()


@pytest.mark.slow
def test_resuming_again_and_again_across_epochs_repeats_the_unbroken_run(trained, tmp_path):
    for stop in (1, 3, 6):
        train(fill(tmp_path), f"train.stop_after={stop}", f"data.cache_dir=cache {stop}")
    broken, whole = read_metrics(tmp_path / "run"), read_metrics(trained / "run")
    for name in ("loss", "grad_norm", "tokens"):
        assert column(broken, name) == column(whole, name)
    assert [line.get("held_out_loss") for line in broken] == [line.get("held_out_loss") for line in whole]


@pytest.mark.slow
def test_a_resume_goes_by_the_tokens_and_names_what_changed(trained, tmp_path):
    def refusal(*overrides):
        result = run_command("train", "--config", "run.yaml", *overrides, cwd=folder)
        assert result.returncode == 2
        return result.stderr

    folder = shutil.copytree(trained, tmp_path / "copy")
    (folder / "chat 1.jsonl").rename(folder / "chat moved.jsonl")
    (folder / "book.txt").write_bytes(TEXT[:200].replace("\n", "\r\n").encode("utf-8-sig"))
    assert "is at step 6 already" in train(folder, "data.held_out=null")

    (folder / "book.txt").write_text(TEXT[:199])
    write_lines(folder / "chat 2.jsonl", chat("a", "b"))
    message = refusal()
    assert "data.files='1 documents, 199 tokens" in message
    assert "(was '1 documents, 200 tokens" in message
    assert "Changed: 'book.txt'. New: 'chat 2.jsonl'. Undo" in message

    (folder / "chat 2.jsonl").unlink()
    (folder / "book.txt").write_text(TEXT[:200])
    tokenizer = shutil.copytree(folder / "run/model", folder / "other") / "tokenizer.json"
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    assert "data.tokenizer='tokenizer.json with digest" in refusal("data.tokenizer=other")


HOST = """
import json, sys, jax
port, host = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address)

from tests.training.helpers import batches_of, make_stepper

batches, asked = batches_of([range(200)], 8, 4), []
layout = make_stepper("data={seq_len: 8, batch_size: 4}", "parallel={data: 2, context: 2}")[0].layout
batch = layout.fetch(lambda row: (asked.append(row), batches.row(9, row))[1], 4).batch
whole = layout.reorder(batches.read(9))
pairs = zip(jax.tree.leaves(batch), jax.tree.leaves(whole), strict=True)
print(json.dumps([asked, all((s.data == x[s.index]).all() for ours, x in pairs for s in ours.addressable_shards)]))
"""


@pytest.mark.slow
def test_each_of_two_hosts_reads_only_its_own_rows_of_the_same_batch():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, port, host], **options) for host in "01"]
    try:
        results = [json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert results == [[[0, 1], True], [[2, 3], True]]
