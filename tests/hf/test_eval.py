"""Tests `jaxcp eval` and `jaxcp compare`."""

import json
import re
import shutil

import matplotlib.image
import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from jaxcp.cli import app
from jaxcp.eval.subject import Subject
from jaxcp.eval.tasks import make_trial, passkeys, score_grid
from jaxcp.ops.head import Scores
from tests.hf.helpers import TEXT, edit_json, from_folder, logits_of, succeed


@pytest.fixture
def here(extended, tmp_path, monkeypatch):
    shutil.copytree(extended[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def jaxcp(*arguments, code=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def subject_of(source, **options):
    return Subject(source, context=3, **options)


def losses_in_transformers(model, tokens):
    logits, targets = torch.tensor(logits_of(model, tokens))[:, :-1], torch.tensor(np.asarray(tokens)[:, 1:]).long()
    return torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").numpy()


@pytest.mark.slow
def test_loss_by_position_of_several_models_is_transformers(here):
    untrained = "{source: base, rope_scaling: {rope_type: yarn, factor: 2}, name: '$\\x$ [red]'}"
    sizes = "--windows", "2", "--bucket", "25", "--context", "3"
    output = succeed("eval", untrained, "run", "--text", "book.txt", *sizes, "--output", "out/curves")
    jaxcp("export", "run", "trained")
    models = from_folder("base", config=transformers.AutoConfig.from_pretrained("trained")), from_folder("trained")
    bos, *ids = transformers.AutoTokenizer.from_pretrained("base")(TEXT).input_ids
    assert f"2 x 64 tokens from the start of its {len(ids):,}" in output

    results = json.loads((here / "out/curves.json").read_text())["models"]
    assert [result["name"] for result in results] == ["$\\x$ [red]", "run at step 4"]
    for result, model in zip(results, models, strict=True):
        curve, losses = (
            result["loss_by_position"],
            losses_in_transformers(model, [[bos, *ids[:63]], [bos, *ids[63:126]]]),
        )
        assert (curve["starts"], curve["ends"]) == ([0, 25, 50], [25, 50, 63])
        np.testing.assert_allclose(curve["losses"], [part.mean() for part in np.split(losses, [25, 50], 1)], atol=1e-4)
    assert matplotlib.image.imread(here / "out/curves.png").std() > 0.01


def test_the_passkeys_loss_is_transformers(here):
    jaxcp("eval", "base", "--passkey", "300", "--depths", "0.2,1", "--trials", "1", "--context", "2")
    grid, model = json.loads((here / "eval.json").read_text())["models"][0]["passkey"], from_folder("base")
    trials = [make_trial(subject_of("base"), "passkey", 300, depth, *passkeys(1)) for depth in (0.2, 1)]
    expected = [losses_in_transformers(model, [tokens])[0, -len(answer) :].mean() for tokens, answer in trials]
    np.testing.assert_allclose(grid["answer_loss"], [expected], atol=1e-4)
    assert grid["accuracy"] == [[0, 0]]
    assert matplotlib.image.imread(here / "eval.png").std() > 0.01


@pytest.mark.parametrize("depth", [0, 0.5, 1])
def test_a_trial_has_its_length_and_its_depth(here, depth):
    subject = subject_of("base")
    tokens, answer = make_trial(subject, "passkey", 5000, depth, 12345)
    text = subject.tokenizer.decode(tokens)
    assert (len(tokens), subject.tokenizer.decode(tokens[answer])) == (5000, " 12345")
    assert (text[:4], text.count("12345")) == ("<s>A", 3)
    assert text.index(". The pass key is 12345. ") / len(text) == pytest.approx(depth, abs=0.03)


def test_a_model_with_a_short_memory_finds_only_the_keys_within_it(here):
    subject = subject_of("{source: base, tokenizer: bytes}")

    def copy_what_followed(tokens, length):
        """Predicts what came after the same 12 bytes when they were last seen, within 500."""
        text = bytes(tokens.tolist())
        seen = [text.rfind(text[max(0, end - 12) : end], max(0, end - 500), end - 1) for end in range(1, len(text))]
        hits = np.array([at >= 0 and text[at + 12] == text[end] for end, at in enumerate(seen, 1)])
        return Scores(1.0 - hits, hits, {})

    grid = score_grid(subject, copy_what_followed, "passkey", [400, 2000], [0, 0.5, 1], 2)
    assert grid["accuracy"] == [[1, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("base", "there is nothing to measure"),
        ("base --text book.txt --tokens 9999", r"has [\d,]+ tokens in the tokenizer of base, fewer than .*9999"),
        ("base --text gone.txt", "--text: 'gone.txt' matches no file"),
        ("base --passkey 1000,20", r"--passkey=20 is too short: the task alone takes \d+ tokens"),
        ("base --passkey 4k", "--passkey='4k' must be numbers"),
        ("base --passkey 500 --depths 50", "--depths='50' must be numbers from 0 to 1"),
        ("base --passkey 500 --tokens 9", "--tokens=9 has no effect without --text"),
        ("base --passkey 500 --context 999", "--context=999 needs as many devices"),
        ("base models/llama_tiny.yaml --passkey 500", "llama_tiny.yaml' has no weights"),
        ("{source:\trun,stpe:\t2} --passkey 500", "use spaces in place of tabs"),
        ("base --passkey 500 --output base/config", r"base/config\.json' exists; .* --overwrite"),
    ],
)
def test_bad_input_is_refused_before_any_work(here, arguments, message):
    assert re.match(f"error: .*({message})", jaxcp("eval", *arguments.split(" "), code=2))
    assert not [*here.glob("eval.*")]


def test_compare_passes_an_export_and_fails_another_step_or_rope(here):
    jaxcp("export", "run", "trained")
    texts = "--prompt", "1 and 1\x1b[2J", "--text", "book.txt", "--samples", "2", "--tokens", "60", "--context", "2"
    output = jaxcp("compare", "run", "trained", *texts)
    rows = [[float(cell) for cell in line.split()[:7]] for line in output.splitlines()[2:5]]
    ids = transformers.AutoTokenizer.from_pretrained("trained")("1 and 1\x1b[2J").input_ids
    loss = losses_in_transformers(from_folder("trained"), [ids]).mean()
    assert [row[0] for row in rows] == [len(ids), 60, 60]
    assert all(0 < row[2] < row[1] < 1e-3 for row in rows)
    assert rows[0][3:] == pytest.approx([loss, loss, np.exp(loss), np.exp(loss)], rel=1e-3)
    assert rows[1][3] != rows[2][3]
    assert "\x1b" not in output

    assert "past --tolerance=0.001" in jaxcp("compare", "{source: run, step: 2}", "trained", *texts, code=1)
    edit_json(here / "trained/config.json", rope_scaling=None)
    assert "logits differ by up to" in jaxcp("compare", "run", "trained", *texts, code=1)
    edit_json(here / "trained/config.json", tie_word_embeddings=False)
    assert "no fitting tensor for lm_head.weight" in jaxcp("compare", "run", "trained", *texts, code=2)
