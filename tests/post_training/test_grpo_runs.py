"""Whole runs of GRPO: layouts, resumes, failures, several processes, and the shipped config."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import jaxcp
from jaxcp._errors import InputError, RunError
from jaxcp.eval.verify import verify
from jaxcp.generation import terms
from jaxcp.runs.folder import checkpoints_of
from jaxcp.train.config import load_config
from tests.grids import grid
from tests.post_training.grpo_helpers import prepare, read_lines, results, taken_calls, train
from tests.post_training.helpers import write
from tests.training.helpers import column, read_metrics, users_environment
from tests.training.test_hosts import ends, processes

pytestmark = pytest.mark.slow
ROUNDS = ("objective={num_iterations: 2, temperature: 0.5, top_k: 40, beta: 0.1}",)
TRAIN = "-m", "jaxcp.train", "--config", "run.yaml", *ROUNDS


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The metrics of two rounds of two steps on one device, the reward function's calls, and the samples' log."""
    folder = tmp_path_factory.mktemp("unbroken")
    prepare(folder)
    return train(folder, *ROUNDS), taken_calls(folder), texts_of(folder / "run")


def texts_of(run):
    return [(line["step"], line["completion"], line["reward"]) for line in read_lines(run / "samples.jsonl")]


def assert_close(found, expected):
    for name in ("step", "loss", "grad_norm", "reward", "kl", "clipped", "tokens"):
        np.testing.assert_allclose(column(found, name), column(expected, name), rtol=1e-4, atol=1e-6, err_msg=name)


def test_each_prompt_is_computed_once_and_the_sampler_follows_the_updates(unbroken):
    metrics, calls, texts = unbroken
    for line, call in zip(metrics[::2], calls, strict=True):
        prompts = sum(len(ids) - 1 for ids in call["prompt_ids"][::4])
        assert line["processed_tokens"] == prompts + sum(len(ids) + 1 for ids in call["completion_ids"])
        assert (line["ratio"], line["clipped"]) == (1, 0)
    assert metrics[1]["ratio"] != 1 and metrics[2]["kl"] > 1e-3
    assert max(column(metrics, "sampler_gap_max")) < 1e-4
    assert [step for step, _, _ in texts] == [1] * 4 + [3] * 4


LAYOUTS = {
    "split groups": ["data.seq_len=20", "parallel={context: 2, fsdp: 2}"],
    "context": ["parallel.context=3"],
    "tensor": ["parallel={tensor: 2, data: 2}"],
    "pipeline": ["parallel.pipeline=2"],
    "microbatches": ["train.microbatches=2"],
    "apart": ["data.share_prefixes=false"],
    "dynamic": ["parallel={context: 2, dynamic: true}"],
}


@pytest.mark.parametrize("layout", grid(LAYOUTS, in_ci=["split groups"]))
def test_a_layout_changes_neither_the_samples_nor_the_updates(unbroken, tmp_path, layout):
    prepare(tmp_path)
    assert_close(train(tmp_path, *ROUNDS, *LAYOUTS[layout]), unbroken[0])
    assert taken_calls(tmp_path) == unbroken[1]


def test_a_failed_reward_saves_the_last_step_and_a_resume_is_exact_even_within_a_round(unbroken, tmp_path):
    prepare(tmp_path)
    (tmp_path / "fault").write_text("2")
    (first,) = train(tmp_path, *ROUNDS, "train.stop_after=1")
    (checkpoint,) = checkpoints_of(str(tmp_path / "run"))
    assert sum(map(len, checkpoint.metadata()["carry"]["drawn"])) == 16 * first["tokens"]  # bytes
    with pytest.raises(
        RunError, match=r"rewards.py:logged raised KeyError .*prompts.jsonl', line \d.* Step 2 is saved"
    ):
        train(tmp_path, *ROUNDS)
    (tmp_path / "fault").unlink()
    assert results(train(tmp_path, *ROUNDS)) == results(unbroken[0])
    assert (taken_calls(tmp_path), texts_of(tmp_path / "run")) == unbroken[1:]

    with pytest.raises(InputError, match=r"holds another run: objective\.rewards=\[.*logged', '.*logged'\]"):
        train(tmp_path, *ROUNDS, f"objective.rewards=[{tmp_path}/rewards.py:logged, {tmp_path}/rewards.py:logged]")
    write(tmp_path / "prompts.jsonl", [{"prompt_ids": [60, 70]}])
    with pytest.raises(InputError, match=r"holds another run: data\.files='1 prompts.*Changed: .*prompts\.jsonl"):
        train(tmp_path, *ROUNDS)


def test_two_processes_reward_each_sample_once_and_both_stop_when_that_fails(unbroken, tmp_path):
    prepare(tmp_path)
    (tmp_path / "fault").write_text("2")
    command = *TRAIN, "parallel.context=2"
    with processes(tmp_path, command, command) as started:
        for _, error, code in ends(started):
            assert code == 1 and "rewards.py:logged raised KeyError" in error and "Step 2 is saved" in error, error
    assert taken_calls(tmp_path) == unbroken[1][:1]
    assert_close(read_metrics(tmp_path / "run"), unbroken[0][:2])


SPOILING = """
from pathlib import Path

def spoilt(completion_ids, trainer_state, **_):
    rewards = [sum(ids) % 5 / 4 for ids in completion_ids]
    if trainer_state.global_step == 0:
        size = float(Path(__file__).with_name("size").read_text())
        rewards[:8] = [size * (index % 2) for index in range(8)]
    return rewards
"""


def test_after_a_skipped_step_the_round_goes_on_as_if_that_step_had_taught_nothing(tmp_path):
    """The first step's rewards either overflow its gradient, or are all 0."""
    prepare(tmp_path)
    (tmp_path / "spoiling.py").write_text(SPOILING)
    keys = f"objective={{rewards: '{tmp_path}/spoiling.py:spoilt', scale_rewards: none, steps_per_generation: 2}}"
    (tmp_path / "size").write_text("1e30")
    found = train(tmp_path, keys, "train.skip_bad_steps=1")
    (tmp_path / "size").write_text("0")
    expected = train(tmp_path, keys, name="idle")
    assert [line.get("skipped") for line in found] == [True, None, None, None]
    assert expected[0]["grad_norm"] == 0 < min(column(expected[1:], "grad_norm"))
    assert results(found[1:]) == results(expected[1:])


SIGNALLED = """
import os, signal, sys, time, jax, jaxcp
from jaxcp.generation.engine import _Call
from jaxcp.objectives.rewards import Rewards

def signal_in_second_round(owner, name, process, number, seconds=0):
    usual = getattr(owner, name)
    calls = []
    def signalling(*arguments):
        calls.append(name)
        if len(calls) == 2 and jax.process_index() == process:
            os.kill(os.getpid(), number)
            time.sleep(seconds)
        return usual(*arguments)
    setattr(owner, name, signalling)

signal.signal(signal.SIGINT, signal.default_int_handler)
moment, *overrides = sys.argv[1:]
if moment == "sampling":
    signal_in_second_round(_Call, "run", 1, signal.SIGTERM)
    print(*jaxcp.train.run("run.yaml", overrides))
elif moment == "rewards":
    signal_in_second_round(Rewards, "__call__", 0, signal.SIGTERM, seconds=60)
    print(*jaxcp.train.run("run.yaml", overrides))
else:
    signal_in_second_round(Rewards, "__call__", 0, signal.SIGINT)
    with jaxcp.train.Trainer("run.yaml", overrides) as trainer:
        for _ in range(4):
            trainer.step()
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("moment", ["sampling", "rewards"])
def test_a_signal_to_one_process_ends_a_round_at_once_and_saves_the_last_step(unbroken, tmp_path, moment):
    prepare(tmp_path)
    command = "-c", SIGNALLED, moment, *ROUNDS, "parallel.context=2"
    with processes(tmp_path, command, command) as started:
        for output, error, _ in ends(started):
            assert output.endswith("preempted 2\n"), output + error
    assert_close(train(tmp_path, *ROUNDS), unbroken[0])
    assert taken_calls(tmp_path) == unbroken[1]


@pytest.mark.exhaustive
def test_ctrl_c_during_the_rewards_lets_the_trainers_of_all_processes_finish_the_step_and_save(tmp_path):
    prepare(tmp_path)
    command = "-c", SIGNALLED, "trainer", *ROUNDS, "parallel.context=2"
    with processes(tmp_path, command, command) as started:
        (_, first, _), (_, second, _) = ends(started)
    assert "KeyboardInterrupt" in first and "all have saved step 3" in second, first + second


@pytest.mark.exhaustive
def test_a_prompt_that_does_not_fit_the_memory_is_refused_by_its_record(tmp_path, monkeypatch):
    prepare(tmp_path)
    with pytest.raises(InputError, match=r"prompts.jsonl', line \d has \d+ tokens, and does not fit.* Step 1 is saved"):
        train(tmp_path, callbacks=[lambda _: monkeypatch.setattr(terms, "_free_bytes", lambda _: 10)])


KILLED = """
import os, sys, jaxcp
def kill(step):
    if step.metrics["step"] == 4:
        os.kill(os.getpid(), 9)
jaxcp.train.run("run.yaml", sys.argv[1:], [kill])
"""


@pytest.mark.exhaustive
def test_a_killed_run_resumes_to_the_same_rewards(unbroken, tmp_path):
    prepare(tmp_path)
    killed = subprocess.run([sys.executable, "-c", KILLED, *ROUNDS, "checkpoint.every=1"], cwd=tmp_path, timeout=600)
    assert killed.returncode == -signal.SIGKILL
    assert results(train(tmp_path, *ROUNDS)) == results(unbroken[0])
    assert texts_of(tmp_path / "run") == unbroken[2]


@pytest.mark.exhaustive
def test_a_run_in_a_bucket_keeps_its_samples_across_a_resume(unbroken, tmp_path, gcs):
    prepare(tmp_path)
    train(tmp_path, *ROUNDS, "train.stop_after=1")
    jaxcp.train.run(tmp_path / "run.yaml", [*ROUNDS, f"output_dir={gcs.upload(tmp_path / 'run', 'run')}"])
    assert texts_of(gcs.download("run", tmp_path / "copy")) == unbroken[2]


@pytest.mark.exhaustive
def test_a_round_of_several_steps_gives_each_its_own_prompts_and_a_change_begins_a_new_round(tmp_path):
    prepare(tmp_path)
    both = "objective={steps_per_generation: 2, num_iterations: 2}", "train.steps=6"
    both += (f"objective.rewards=[{tmp_path}/rewards.py:logged, {tmp_path}/rewards.py:idle]",)
    train(tmp_path, *both, "train.stop_after=1")
    metrics = train(tmp_path, *both, "train.stop_after=5")
    assert metrics[1]["rewards"] == {"logged": metrics[1]["reward"], "idle": None}
    first, second = taken_calls(tmp_path)
    tokens = [sum(map(len, first["completion_ids"][start : start + 8])) for start in (0, 8)]
    assert column(metrics, "tokens")[:4] == tokens * 2
    assert [line["ratio"] == 1 for line in metrics] == [True, False, False, False, True]
    metrics = train(tmp_path, *both, "objective.samples=2", "checkpoint.allow_changes=true")
    (third,) = taken_calls(tmp_path)
    assert metrics[5]["ratio"] == 1 and len(third["completion_ids"]) == 8
    assert third["prompt_ids"][::2] not in (first["prompt_ids"][::4], second["prompt_ids"][::4])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("variant", "first", "second"),
    [
        ("llama3", ["lora.rank=4"], ["lora.rank=4", "parallel={context: 2, tensor: 2}"]),
        ("qwen3_next", [], ["parallel.context=2", "data.seq_len=20"]),
        ("qwen3_moe", [], ["parallel={fsdp: 2, expert: 2}"]),
        ("gemma3", [], ["parallel.context=2"]),
    ],
)
def test_other_models_sample_what_they_train_on_any_layout(tmp_path, variant, first, second):
    prepare(tmp_path, variant)
    metrics = train(tmp_path, *ROUNDS, *first)
    assert metrics[2]["kl"] > 1e-6 and max(column(metrics, "sampler_gap_max")) < 1e-4
    assert_close(train(tmp_path, *ROUNDS, *second, name="other"), metrics)


SLOW = """
import json, time
def seen(prompts, completions, answer, **_):
    time.sleep(float(answer[0] or 0))
    with open("seen.jsonl", "a") as file:
        file.write(json.dumps([prompts[0], completions[0], answer]) + "\\n")
    return [len(each[0]["content"]) for each in completions]
"""


@pytest.mark.exhaustive
def test_a_trainer_takes_conversations_from_memory_and_waits_for_a_slow_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(tmp_path)
    (tmp_path / "slow.py").write_text(SLOW)
    asked = [{"role": "user", "content": "1 and 1 \x1b[2J"}]
    write(tmp_path / "held.jsonl", [{"prompt": asked, "answer": 0}])
    overrides = "data={files: null, held_out: {files: held.jsonl, every: 1}}", "objective.rewards=slow.py:seen"
    with jaxcp.train.Trainer("run.yaml", [*overrides, "watch={stall_seconds: 1, tensorboard: true}"]) as trainer:
        first = trainer.step([{"prompt": asked, "answer": 0}, {"prompt": asked}])
        with pytest.raises(InputError, match=r"records\[1\]: the prompt is empty"):
            trainer.step([{"prompt": asked}, {"prompt": ""}])
        second = trainer.step([{"prompt": asked, "answer": 4}])
    prompt, (message,), answers = read_lines(tmp_path / "seen.jsonl")[0]
    assert (prompt, message["role"], answers) == (asked, "assistant", [0] * 4 + [None] * 4)
    assert first["initial_held_out_reward"] > 0 and second["held_out_loss"] == -second["held_out_reward"]
    assert second["reward_seconds"] >= 4
    log = (tmp_path / "run/samples.jsonl").read_text()
    assert "\x1b" not in log and "\x1b[2J" in json.loads(log.splitlines()[0])["prompt"]


@pytest.mark.exhaustive
def test_verify_takes_a_config_of_grpo(tmp_path, capsys):
    prepare(tmp_path)
    verify(load_config(str(tmp_path / "run.yaml"), [*ROUNDS, "parallel={context: 2, fsdp: 2}"]))
    assert "this layout matches one device" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_smollm2_learns_the_shipped_task(tmp_path):
    """A name that is picked from the prompt by chance earns 1/3."""
    command = [sys.executable, "-m", "jaxcp", "train", "--config", "configs/smollm2_grpo.yaml"]
    subprocess.run(command, cwd=tmp_path, env=users_environment(), check=True, timeout=1800)
    rewards = column(read_metrics(tmp_path / "runs/smollm2_grpo"), "reward")
    assert np.mean(rewards[:3]) < 0.3 and np.mean(rewards[-15:]) > 0.42
