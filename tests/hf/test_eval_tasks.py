"""Tests the harder retrieval tasks and the LongPPL of `jaxcp eval`."""

import copy
import json
import re
from collections import Counter

import matplotlib.image
import numpy as np
import pytest
import tokenizers
import torch
import transformers

from jaxcp.eval.subject import Subject
from jaxcp.eval.tasks import make_trial
from tests.hf.helpers import TEXT, from_folder, logits_of, tiny_model, tiny_tokenizer
from tests.hf.test_eval import jaxcp, losses_in_transformers, subject_of

TASKS = "keys", "distractors", "chains"
BOS, WINDOW, SHORT = 2, 45, 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Makes a sharp `evaluator`, a duller `other`, and a book that the evaluator wrote, so that it has key tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("tasks"), tiny_tokenizer()
    # Dynamic RoPE depends on a row's length, so it shows whether padding is counted as text.
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 4}
    model = tiny_model("llama2", rope_scaling={"rope_type": "dynamic", "factor": 8.0}, **sizes)
    for name, scale in ("other", 2), ("evaluator", 4):
        with torch.no_grad():
            model.lm_head.weight *= scale
            model.model.layers[0].self_attn.q_proj.weight *= 2
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    letters = np.array(tokenizer.convert_tokens_to_ids(list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")))  # none of them merge
    with torch.no_grad():
        model.lm_head.weight[np.setdiff1d(np.arange(300), letters)] = 0
    model.save_pretrained(folder / "evaluator")
    rows = np.array([[BOS, letter] for letter in letters[:4]])
    while (count := rows.shape[1]) < WINDOW:
        logits = logits_of(model, np.pad(rows, [(0, 0), (0, WINDOW - count)]))[:, count - 1, letters]
        rows = np.column_stack([rows, letters[np.argsort(-logits)[:, int(count % 3 == 0)]]])
    (folder / "book.txt").write_text(tokenizer.decode(rows[:, 1:].ravel()))

    # This tokenizer puts a space before every text, as Llama 2's does.
    spaced = tokenizers.SentencePieceBPETokenizer()
    alphabet = [chr(code) for code in range(33, 127)]
    spaced.train_from_iterator([TEXT, "The pass key is for the"], 200, 1, initial_alphabet=alphabet)
    core = tokenizers.Tokenizer.from_str(spaced.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder / "spaced")
    return folder


def solve(task, text):
    """Reads a row as a person would. Returns the answers, and where the facts that they need are in the text."""
    story, questions = re.split(r" Now give| What is| Which of", text)
    if task == "chains":
        sources = {match[1]: (match[2], match.start()) for match in re.finditer(r"(\w+) holds the number (\d+)", story)}
        for match in re.finditer(r"Copy (\w+) into (\w+)\.", story):
            assert match[1] in sources and match[2] not in sources
            sources[match[2]] = match[1], match.start()
        value, places = re.search(r"copied into (\w+)", questions)[1], []
        while not value.isdigit():
            value, place = sources[value]
            places.append(place)
        assert (len(sources), len(places)) == (16, 4)
        return [value], places
    asked = re.findall(r"key for (\w+) is", questions)
    found = [list(re.finditer(rf"key for {name} is (\d+)\.", story)) for name in asked]
    assert [len(matches) for matches in found] == [1] * len(set(asked))
    return [match[1] for (match,) in found], [match.start() for (match,) in found]


@pytest.mark.parametrize("tokenizer", ["bytes", "other", "spaced"])
@pytest.mark.parametrize("task", TASKS)
def test_a_row_has_its_length_its_depth_and_the_answer_that_a_reader_finds(here, task, tokenizer):
    subject = subject_of(f"{{source: other, tokenizer: {tokenizer}}}")
    for seed, (length, depth) in enumerate([(20_000, 0), (20_001, 0.4), (20_002, 1)]):
        tokens, answer = make_trial(subject, task, length, depth, seed)
        text = subject.tokenizer.decode(tokens)
        numbers, places = solve(task, text)
        assert len(tokens) == length
        assert subject.tokenizer.decode(tokens[answer]).split() == numbers
        assert all(text.count(number) == 2 for number in numbers)
        assert min(places) / len(text) == pytest.approx(depth, abs=0.04)
        assert text.startswith("<s>") == (tokenizer == "other") and "  " not in text
        if task == "distractors":
            assert len(set(re.findall(r" The pass key for \w{5} is \d{5}\.", text))) * 33 > 0.98 * len(text)
        elif depth < 1:
            assert np.diff(sorted(places)).min() / len(text) > (1 - depth) / 7


@pytest.mark.parametrize("task", TASKS)
def test_a_seed_gives_the_same_problem_at_any_length_and_with_any_tokenizer(here, task):
    def answers(tokenizer, length, seed):
        subject = subject_of(f"{{source: other, tokenizer: {tokenizer}}}")
        return solve(task, subject.tokenizer.decode(make_trial(subject, task, length, 0.5, seed).tokens))[0]

    assert answers("bytes", 1000, 1) == answers("other", 3000, 1) != answers("other", 3000, 2)


def test_position_does_not_give_an_answer_away(here):
    subject, ranks = subject_of("{source: other, tokenizer: bytes}"), {"keys": Counter(), "chains": Counter()}
    for task, counts in ranks.items():
        for seed in range(200):
            text = subject.tokenizer.decode(make_trial(subject, task, 900, 0, seed).tokens)
            counts[re.findall(r"\d{5}", text).index(solve(task, text)[0][-1])] += 1
    assert [len(counts) for counts in ranks.values()] == [6, 4]
    assert all(max(counts.values()) < 70 for counts in ranks.values())


def test_the_tasks_losses_are_transformers(here):
    grid = "--passkey", "800", "--depths", "0.2,1", "--trials", "1", "--no-special-tokens", "--context", "2"
    output = jaxcp("eval", "other", "--tasks", ",".join(TASKS), *grid)
    (result,) = json.loads((here / "eval.json").read_text())["models"]
    subject = subject_of("other", special_tokens=False)
    model, seed = from_folder("other"), np.random.default_rng(0).integers(10**4, 10**5)
    for task in TASKS:
        trials = [make_trial(subject, task, 800, depth, seed) for depth in (0.2, 1)]
        expected = [losses_in_transformers(model, [tokens])[0, answer - 1].mean() for tokens, answer in trials]
        np.testing.assert_allclose(result[task]["answer_loss"], [expected], atol=1e-3)
        assert result[task]["accuracy"] == [[0, 0]] and BOS not in trials[0].tokens
    assert "passkey" not in result and "chains followed at depths 20% 100%" in output
    assert matplotlib.image.imread(here / "eval.png").std() > 0.01


@pytest.mark.parametrize(("opening", "context"), [([BOS], 2), ([], 1)])
def test_longppl_is_that_of_transformers_token_by_token(here, opening, context):
    length = WINDOW - 1 + len(opening)
    options = f"--text book.txt --tokens {length} --windows 4 --longppl evaluator --short {SHORT} --context {context}"
    output = jaxcp("eval", "other", "evaluator", *options.split(), *([] if opening else ["--no-special-tokens"]))
    ids = transformers.AutoTokenizer.from_pretrained("other")((here / "book.txt").read_text()).input_ids[1:]
    rows = np.array([[*opening, *own] for own in np.reshape(ids, (4, -1))])

    # transformers keeps the RoPE of the longest row that it has seen, so each pass gets a fresh copy.
    evaluator = from_folder("evaluator")
    long = losses_in_transformers(copy.deepcopy(evaluator), rows)
    gains = np.zeros_like(long)
    for token in range(SHORT, length):
        start = (token - SHORT) // 2 * 2
        seen = rows[:, start : start + SHORT + 2].copy()
        seen[:, : len(opening)] = opening
        short = losses_in_transformers(copy.deepcopy(evaluator), seen)[:, token - start - 1]
        gains[:, token - 1] = (short - long[:, token - 1]) * (start > 0)
    is_key = (gains > 2) & (long < 2)
    assert 10 < is_key.sum() < min((gains > 2).sum(), (long[:, SHORT + 1 :] < 2).sum())  # both conditions matter

    for result in json.loads((here / "eval.json").read_text())["models"]:
        loss = losses_in_transformers(from_folder(result["name"]), rows)[is_key].mean()
        expected = {"loss": loss, "perplexity": np.exp(loss), "key_tokens": is_key.sum()}
        assert result["longppl"].pop("evaluator") == "evaluator"
        assert result["longppl"] == pytest.approx(expected, rel=1e-3)
    assert output.count(f"on {is_key.sum()} key tokens") == 2
    assert matplotlib.image.imread(here / "eval.png").std() > 0.01


def test_a_scorer_gives_a_shorter_row_its_own_losses(here):
    subject, tokens = subject_of("evaluator"), np.arange(40, 51)
    with subject.running() as model:
        losses = subject.scorer(model)(tokens, 20).losses
    np.testing.assert_allclose(losses, losses_in_transformers(from_folder("evaluator"), [tokens])[0], atol=1e-3)


@pytest.mark.parametrize(("weight", "code", "message"), [(0, 0, "LongPPL: none"), (np.nan, 1, "is not finite")])
def test_an_evaluator_that_finds_nothing_is_told_from_a_broken_one(here, weight, code, message):
    model = from_folder("other")
    torch.nn.init.constant_(model.lm_head.weight, weight)
    model.save_pretrained("evaluator")
    options = f"--text book.txt --tokens {WINDOW} --longppl evaluator --short {SHORT}"
    assert message in jaxcp("eval", "other", *options.split(), code=code)
    if not code:
        (result,) = json.loads((here / "eval.json").read_text())["models"]
        assert result["longppl"] == {"loss": None, "perplexity": None, "key_tokens": 0, "evaluator": "evaluator"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tasks keys", "--tasks=keys has no effect without --passkey"),
        ("--passkey 900 --tasks needle", "--tasks='needle' must be any of passkey, keys, distractors, chains"),
        ("--passkey 900 --tasks keys,keys", "each at most once"),
        ("--passkey 900,300 --tasks passkey,chains", r"--passkey=300 is too short: the task 'chains' alone takes \d+"),
        ("--passkey 900 --longppl other", "--longppl=other has no effect without --text"),
        ("--text book.txt --short 8", "--short=8 has no effect without --longppl"),
        ("--text book.txt --tokens 10 --longppl other --short 8", "--tokens=10 must be more than the 10 tokens"),
        ("--text book.txt --tokens 10 --longppl other --short 1", "--short=1 leaves no text"),
        ("--text book.txt --tokens 40 --longppl models/llama_tiny.yaml", "has no weights"),
        ("{source:\tother,tokenizer:\tbytes} --text book.txt --tokens 40 --longppl other --short 8", "differently"),
    ],
)
def test_bad_input_is_refused_before_any_weights_are_loaded(here, monkeypatch, arguments, message):
    monkeypatch.delattr(Subject, "running")
    words = [word.replace("\t", " ") for word in arguments.split(" ")]
    assert re.search(f"error: .*{message}", jaxcp("eval", "other", *words, code=2))
    assert not [*here.glob("eval.*")]
