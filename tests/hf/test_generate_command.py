"""Tests `jaxcp generate`, and the generated answers of `jaxcp eval`."""

import io
import json
import os
import pty
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from jaxcp import _progress, generation
from jaxcp.cli import app
from jaxcp.eval.generated import SPARE_TOKENS, is_right
from jaxcp.eval.subject import Subject
from jaxcp.eval.tasks import HEADINGS, make_trial, passkeys
from jaxcp.generation import Answer
from jaxcp.runtime.model import LanguageModel
from jaxcp.tools.generate.answers import StandardOutput
from tests.data.helpers import write_lines
from tests.data.templates import STYLES, bot, untagged, user
from tests.hf.helpers import from_folder, succeed, tiny_model, tiny_tokenizer

NEW = 6
SHORT = "--max-new-tokens", str(NEW)
RECORDS = [{"id": n, "prompt": f"{n} and {n}?", "answer": str(2 * n)} for n in range(1, 5)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Makes a model with a chat template in `chat`, and with none in `base`. Its tokenizer lacks the last 20 ids."""
    folder = tmp_path_factory.mktemp("generate")
    model = tiny_model("llama2", num_hidden_layers=1, vocab_size=320, max_position_embeddings=64)
    tokenizer = tiny_tokenizer()
    for name, template in (
        ("chat", untagged(STYLES["brackets"]) + "{{ 'A:' if add_generation_prompt }}"),
        ("base", None),
    ):
        tokenizer.chat_template = template
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    write_lines(folder / "asked.jsonl", *RECORDS)
    return folder


def generate(*arguments, code=0, stdin=None):
    result = CliRunner().invoke(app, ["generate", *arguments], input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def ids_of(name, content):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if isinstance(content, str):
        return tokenizer(content).input_ids
    return tokenizer.apply_chat_template(content, add_generation_prompt=True, return_dict=False)


def greedy(name, ids, count=NEW):
    """Returns the new ids that transformers gives, with no stop."""
    new = from_folder(name).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, eos_token_id=None)
    return new[0, len(ids) :].tolist()


def text_of(ids, name="base", **options):
    return transformers.AutoTokenizer.from_pretrained(name).decode(ids, **options)


@pytest.fixture
def calls(monkeypatch):
    """Replaces the model by one that answers with the bytes of `calls.text`, and lists its arguments."""

    class Calls(list):
        text = "Yes."
        most = 100

    def answer(model, parallelism, request, progress):
        if len(calls) == calls.most:
            raise KeyboardInterrupt
        prompts = [prompt.tolist() for prompt in request.prompts]
        calls.append({"prompts": prompts, "stop_tokens": request.stop_tokens} | vars(request.sampler))
        ids = [*ids_of("base", calls.text)[1:], 319, 1]  # an id that the tokenizer lacks, and the stop token
        return [Answer(ids, [-1.0] * len(ids), False)] * (len(prompts) * request.samples)

    calls = Calls()
    monkeypatch.setattr(generation, "generate", answer)
    return calls


def test_records_get_the_answers_of_transformers_and_keep_their_fields(here):
    turns = [user("1?"), bot("2"), user("3?")]
    records = [{"messages": turns, "note": "ü\x9b\ud83d"}, {"prompt": "4?"}, {"prompt_ids": [2, 40, 50]}]
    expected = [greedy("chat", ids) for ids in (ids_of("chat", turns), ids_of("chat", [user("4?")]), [2, 40, 50])]
    stop = expected[1][3]
    options = "--records", "-", "--log-probs", "--stop-tokens", str(stop), "--context", "2", *SHORT
    result = generate("chat", *options, stdin="".join(json.dumps(record) + "\n" for record in records))
    lines = parsed(result.stdout)
    for line, record, ids in zip(lines, records, expected, strict=True):
        length = ids.index(stop) if stop in ids else NEW
        assert len(line.pop("generated_log_probs")) == len(ids[: length + 1])
        assert line.pop("generated_with")["stop_tokens"] == [stop]
        answer = {"generated_text": text_of(ids[:length]), "is_truncated": length == NEW}
        assert line == record | answer | {"generated_ids": ids[: length + 1]}
    truncated = sum(line["is_truncated"] for line in lines)
    assert 0 < truncated < 3 and f"{truncated} of 3 answers were cut off at --max-new-tokens={NEW}" in result.stderr


def test_a_resumed_job_draws_what_an_unbroken_one_does(here):
    options = "base", "--records", "asked.jsonl", "--samples", "2", "--save-every", "1", *SHORT
    whole = generate(*options).stdout_bytes
    lines = parsed(whole.decode())
    assert [(line["id"], line["sample_index"]) for line in lines] == [(n, s) for n in range(1, 5) for s in (0, 1)]
    assert len({line["generated_text"] for line in lines}) == 8
    other_seed = parsed(generate(*options, "--seed", "1").stdout)
    assert [line["generated_text"] for line in other_seed] != [line["generated_text"] for line in lines]
    assert generate(*options, "--save-every", "3").stdout_bytes == whole

    kept = b"".join(whole.splitlines(keepends=True)[:3])
    for cut in (len(kept), len(kept) + 9, len(whole) - 3, len(whole)):
        Path("out.jsonl").write_bytes(whole[:cut])
        assert generate(*options, "--output", "out.jsonl", "--resume").stdout == ""
        assert Path("out.jsonl").read_bytes() == whole


def test_finished_answers_outlast_a_stop_and_no_file_is_replaced_in_silence(here, calls):
    options = "chat", "--records", "asked.jsonl", "--save-every", "3", "--output", "new/out.jsonl"
    calls.most = 1
    assert CliRunner().invoke(app, ["generate", *options]).exit_code
    before = Path("new/out.jsonl").read_text()
    assert [line["id"] for line in parsed(before)] == [1, 2, 3]

    assert "exists" in generate(*options, code=2).stderr
    assert CliRunner().invoke(app, ["generate", *options, "--overwrite"]).exit_code
    for change in (("--samples", "2"), ("--temperature", "0.5"), ("--system", "S"), ("--log-probs",)):
        assert "line 1: not the answer" in generate(*options, "--resume", *change, code=2).stderr
    assert Path("new/out.jsonl").read_text() == before

    calls.most = 100
    generate(*options, "--resume")
    assert [len(call["prompts"]) for call in calls] == [3, 1]
    after = Path("new/out.jsonl").read_text()
    generate(*options, "--overwrite")
    assert Path("new/out.jsonl").read_text() == after and len(parsed(after)) == 4


def test_a_job_does_not_resume_after_other_prompts_of_the_same_length(here, calls):
    options = "chat", "--prompt", "Why?", "--output", "out.jsonl"
    generate(*options, "--system", "S")
    assert "line 1: not the answer" in generate(*options, "--resume", "--system", "T", code=2).stderr


def test_a_question_follows_the_texts_and_a_pipe_gets_the_exact_answer(here, calls):
    Path("book.txt").write_text("1 and 1 make 2.\n" * 20)
    calls.text = "a\x1b[2J\r\tü\n"
    result = generate("chat", "--text", "book.txt", "--text", "-", "--prompt", "Why?", "--system", "S", stdin="More.")
    asked = [{"role": "system", "content": "S"}, user(Path("book.txt").read_text() + "\nMore.\n\nWhy?")]
    (call,) = calls
    assert call["prompts"] == [ids_of("chat", asked)] and call["temperature"] is None
    assert result.stdout_bytes == calls.text.encode()
    assert re.search(r"note: --text with --prompt has \d+ tokens, which .* is past the model's 64", result.stderr)


def test_a_text_is_continued_by_a_base_model_or_on_request(here, calls):
    generate("base", "--prompt", "1 and", "--top-k", "3", "--top-p", "0.5", "--stop-tokens", "none")
    result = generate("chat", "--prompt", "1 and", "--prompt", "2", "--no-chat-template", "--temperature", "0.5")
    assert calls[0]["prompts"] == calls[1]["prompts"][:1] == [ids_of("base", "1 and")]
    assert [calls[0][name] for name in ("temperature", "top_k", "top_p", "stop_tokens")] == [1, 3, 0.5, ()]
    assert calls[1]["temperature"] == 0.5
    assert [line["prompt"] for line in parsed(result.stdout)] == ["1 and", "2"]


def test_no_control_code_reaches_a_terminal(monkeypatch):
    text = "a\x1b]0;x\x07\x9b\r\u202e\t👩\u200d🔬"
    screen, line = pty.openpty()
    with io.TextIOWrapper(io.FileIO(line, "w"), encoding="utf-8") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        StandardOutput(as_json=False).write([{"generated_text": text}])
        shown = b""
        while not shown.endswith(b"\n"):
            shown += os.read(screen, 1000)
    os.close(screen)
    assert shown.decode() == "a\\u001b]0;x\\u0007\\u009b\\u000d\\u202e\t👩\u200d🔬\r\n"


def test_progress_goes_on_while_the_work_reports_nothing(monkeypatch):
    has_printed = threading.Event()
    lines = []

    class Log(io.StringIO):
        def write(self, text):
            lines.append(text)
            if "answering: compiling" in text:
                has_printed.set()

    monkeypatch.setattr(_progress, "SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(sys, "stderr", Log())
    with _progress.ticking("answering") as show:
        show("compiling")
        assert has_printed.wait(60), lines


@pytest.mark.parametrize(
    ("arguments", "record", "message"),
    [
        ("chat", None, "nothing to answer"),
        ("chat --prompt a --records asked.jsonl", None, "remove --prompt"),
        ("chat --prompt a --temperature 0 --top-k 2", None, "--top-k=2 has no effect without a --temperature"),
        ("chat --prompt a --temperature nan", None, "must be a number from 0 on"),
        ("chat --prompt a --resume", None, "--resume has no effect without --output"),
        ("chat --prompt a --system b --no-chat-template", None, "--system=b has no effect"),
        ("base --prompt a --system b", None, "--system needs a chat template"),
        ("chat --prompt a --stop-tokens 320", None, "ids end at 319"),
        ("chat --prompt a --chat-template-kwargs {}[", None, "--chat-template-kwargs, line 1"),
        ('chat --prompt a --chat-template-kwargs {"x":1}', None, "--chat-template-kwargs.x is not a variable"),
        ("chat --prompt a --distributed 3", None, "--distributed"),
        ("base --prompt <s>a", None, "--prompt: .* set --parse-special-tokens=true"),
        ("chat --text asked.jsonl", None, "pass it as --records"),
        ("chat --text -", None, "is empty"),
        ("chat --records -", None, "has no records"),
        ("chat --records asked.jsonl --output asked.jsonl --overwrite", None, "also read as input"),
        ("chat --records bad.jsonl", {"prompt_ids": [320]}, "'bad.jsonl', line 2: the prompt holds 320"),
        ("chat --records bad.jsonl", {"text": "a"}, "line 2: .* in --prompt-column"),
        ("chat --records bad.jsonl", {"prompt": "a", "context": "b"}, "line 2: .*--ignore-columns=context"),
        ("chat --records bad.jsonl", {"prompt": "a", "is_truncated": 1}, "line 2: the answer would replace"),
        ("base --records bad.jsonl", {"messages": [user()]}, "line 2: .* set --chat-template to"),
        ("chat --records bad.jsonl --no-chat-template", {"messages": [user()]}, "line 2: messages need the chat"),
    ],
)
def test_bad_input_is_refused_before_any_weights_are_read(here, monkeypatch, arguments, record, message):
    monkeypatch.delattr(Subject, "running")
    write_lines(Path("bad.jsonl"), RECORDS[0], record)
    result = generate(*arguments.split(), code=2)
    assert re.search(f"error: .*{message}", result.stderr) and not result.stdout


@pytest.mark.slow
def test_of_two_processes_under_a_launcher_only_the_first_writes(here):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "jaxcp", "generate", "base", "--prompt", "1 and", "--stop-tokens", "none", *SHORT]
    launcher = os.environ | {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen(command, env=launcher | {"JOB_COMPLETION_INDEX": n}, **pipes) for n in "01"]
    try:
        (first, first_log), (second, second_log) = (process.communicate(timeout=600) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], (first_log, second_log)
    assert (first.decode(), second) == (text_of(greedy("base", ids_of("base", "1 and"))), b"")
    assert b"sequence=2" in first_log and b"cut off" in first_log and b"cut off" not in second_log


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_a_step_of_a_run_answers_as_its_export_does_in_transformers(here, lora):
    data = "data={files: asked.jsonl, seq_len: 32, batch_size: 1}", "parallel.context=1", "checkpoint.every=1"
    fast = "optimizer.learning_rate=0.1", "optimizer.warmup_steps=0", "train.steps=2", f"lora={lora}"
    succeed("train", "--config", "configs/llama_cp4.yaml", "model.source=base", "output_dir=run", *data, *fast)
    succeed("export", "run", "out", "--step", "1")
    result = generate("{source: run, step: 1}", "--prompt", "1 and", "--stop-tokens", "none", "--log-probs", *SHORT)
    ids = ids_of("base", "1 and")
    assert json.loads(result.stdout)["generated_ids"] == greedy("out", ids) != greedy("base", ids)


@pytest.mark.parametrize(
    ("answer", "expected", "verdict"),
    [
        (" of course **12345**. And 99999?", " 12345", True),
        (" 12,345.", " 12345", True),
        (" 123456", " 12345", False),
        (" 99999 or 12345", " 12345", False),
        (" B: 22222 (22222), A:11111,33333", " 11111, 22222", True),
        (" 11111", " 11111, 22222", False),
        ("", " 12345", False),
    ],
)
def test_only_the_first_numbers_of_an_answer_count(answer, expected, verdict):
    assert is_right(answer, expected) == verdict


def test_eval_scores_the_greedy_answers_of_transformers(here):
    options = "--passkey 300 --depths 0,1 --trials 1 --generate"
    assert CliRunner().invoke(app, ["eval", "base", *options.split()], catch_exceptions=False).exit_code == 0
    grid = json.loads(Path("eval.json").read_text())["models"][0]["passkey"]
    for depth, (answer,) in zip((0, 1), grid["answers"][0], strict=True):
        trial = make_trial(Subject("base", 1), "passkey", 300, depth, passkeys(1)[0], SPARE_TOKENS)
        prompt = trial.tokens[: trial.answer[0]].tolist()
        ids = [*greedy("base", prompt, 300 - len(prompt)), 1]
        stop = min(ids.index(token) for token in {1, 2} & {*ids})
        assert answer == text_of(ids[:stop], skip_special_tokens=True) != ""
    assert grid["accuracy"] == [[0, 0]]


def test_eval_passes_a_model_that_reads_the_asked_keys_from_the_later_half(here, monkeypatch):
    def answer(model, prompts, max_new_tokens, **options):
        answers = []
        for prompt in prompts:
            assert len(prompt) + max_new_tokens <= 2000
            text = text_of(prompt)
            names = re.findall("[A-Z]{5}", text.rpartition("What")[2]) or ["key"]
            keys = [key for name in names for key in re.findall(rf"{name} is (\d+)", text[len(text) // 2 :])]
            ids = ids_of("base", " surely " + " and ".join(keys))[1:]
            answers.append(Answer(ids, [0.0], True))
        return answers

    monkeypatch.setattr(LanguageModel, "generate", answer)
    tasks = "passkey", "keys", "distractors"
    options = f"--passkey 2000 --depths 0,0.9 --trials 2 --generate --tasks {','.join(tasks)}"
    output = CliRunner().invoke(app, ["eval", "base", *options.split()], catch_exceptions=False).output
    (result,) = json.loads(Path("eval.json").read_text())["models"]
    for task in tasks:
        np.testing.assert_array_equal(result[task]["accuracy"], [[0, 1]])
        assert f"{HEADINGS[task]} in generated answers" in output
