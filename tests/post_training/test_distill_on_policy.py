"""Distillation on the student's own samples, against `generate` and a plain loop in PyTorch."""

import copy
import json
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp._errors import InputError
from jaxcp.data.dataset import list_sources
from jaxcp.generation.engine import _Call
from jaxcp.runs.export import export
from jaxcp.runs.folder import checkpoints_of
from jaxcp.train import Trainer
from jaxcp.train.config import load_config
from jaxcp.train.inputs import dataset_of, source_of
from tests.grids import grid
from tests.hf.helpers import tiny_model, tiny_tokenizer
from tests.post_training.distill_helpers import saved_teacher, torch_distillation
from tests.post_training.grpo_helpers import REWARDS, STOPS, read_lines, results, train
from tests.post_training.helpers import RATE, assert_same_weights, sgd, weights_of, write
from tests.training.helpers import column, read_metrics
from tests.training.test_hosts import ends, processes

NEW_TOKENS = 6
PROMPTS = [np.random.default_rng(length).integers(50, 256, length).tolist() for length in (11, 3, 7, 9)]
# This prompt is longer than a row that the others would need.
HELD_OUT = [list(range(60, 104)), [70, 80]]
RECORDS = [{"prompt_ids": ids} for ids in PROMPTS]
ON_POLICY = "objective={name: distill, teacher: big, on_policy: true}"


def prepare(folder, student="llama3", teacher="gemma2", vocab_size=300, **teachers_changes):
    model = tiny_model(student, vocab_size=vocab_size)
    model.generation_config.eos_token_id = STOPS
    model.save_pretrained(folder / "base")
    write(folder / "prompts.jsonl", RECORDS)
    write(folder / "held.jsonl", [{"prompt_ids": ids} for ids in HELD_OUT])
    objective = {"name": "distill", "teacher": f"{folder}/teacher", "on_policy": True}
    config = {
        "output_dir": f"{folder}/run",
        "model": {"source": f"{folder}/base"},
        "objective": objective | {"prompts_per_step": 2, "max_new_tokens": NEW_TOKENS},
        "data": {"files": f"{folder}/prompts.jsonl", "seq_len": 64, "cache_dir": f"{folder}/cache"},
        "parallel": {"context": 1},
        "train": {"steps": 3},
        "optimizer": {"name": "sgd", "learning_rate": RATE, "decay": "constant", "clip_norm": None},
        "watch": {"tensorboard": False},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    return model, saved_teacher(folder, teacher, **teachers_changes)


def generated(model, prompts, step, **options):
    """Returns as records the answers that `generate` gives with the key of this step."""
    answers = model.generate(prompts, NEW_TOKENS, key=jax.random.fold_in(jax.random.key(0), step), **options)
    asked = [ids for ids in prompts for _ in range(options.get("samples", 1))]
    return [{"prompt_ids": ids, "completion_ids": each.tokens} for ids, each in zip(asked, answers, strict=True)]


def steps_on_generated(folder, *overrides, **options):
    """Returns the metrics of three steps on all prompts, and the records that `generate` gave before each."""
    metrics = []
    steps = []
    with Trainer(folder / "run.yaml", [f"objective={json.dumps(options)}", *overrides]) as trainer:
        for step in (1, 2, 3):
            steps.append(generated(trainer.model, PROMPTS, step, **options))
            metrics.append(trainer.step(RECORDS))
    return metrics, steps


def assert_trained_as_in_pytorch(folder, student, teacher, metrics, steps, temperature=1.0):
    trained = copy.deepcopy(student)
    remaining = iter(steps)
    expected = sgd(trained, lambda: torch_distillation(trained, teacher, next(remaining), 1, temperature))
    np.testing.assert_allclose(column(metrics, "loss"), expected, rtol=0, atol=1e-4)
    assert_same_weights(weights_of(folder / "run"), trained.state_dict(), student.state_dict())


def tokens_apart(records):
    return sum(len(each["prompt_ids"]) + len(each["completion_ids"]) for each in records)


@pytest.mark.parametrize(("samples", "devices"), grid([1, 3], [1, 3], in_ci=[(1, 1), (3, 3)]))
def test_three_steps_of_sgd_are_pytorchs_on_the_tokens_that_generate_gives(tmp_path, samples, devices):
    student, teacher = prepare(tmp_path)
    options = {"samples": samples} | ({"temperature": 0.7, "top_k": 90, "top_p": 0.95} if samples > 1 else {})
    temperature = options.get("temperature", 1.0)
    held_out = f"data.held_out={{files: {tmp_path}/held.jsonl, every: 3}}"
    metrics, steps = steps_on_generated(tmp_path, f"parallel.context={devices}", held_out, **options)
    assert_trained_as_in_pytorch(tmp_path, student, teacher, metrics, steps, temperature)

    for line, records in zip(metrics, steps, strict=True):
        lengths = [len(each["completion_ids"]) for each in records]
        assert (line["tokens"], line["completion_length"]) == (sum(lengths), np.mean(lengths))
        assert line["processed_tokens"] == tokens_apart(records) - (samples - 1) * sum(len(x) - 1 for x in PROMPTS)
    assert len({len(each["completion_ids"]) for records in steps for each in records}) > 2

    records = generated(jaxcp.hf.load(tmp_path / "base"), HELD_OUT, 0, **options)
    expected = torch_distillation(student, teacher, records, 1, temperature).item()
    assert metrics[0]["initial_held_out_loss"] == pytest.approx(expected, abs=1e-4)
    (checkpoint,) = checkpoints_of(str(tmp_path / "run"))
    assert checkpoint.metadata()["standing"]["held_out_loss"] == metrics[2]["held_out_loss"]


# Each has the student, the teacher, its changes, the overrides, and whether a prompt is shared.
PAIRS = {
    "recurrent teacher": ("llama3", "qwen3_5", {}, ["parallel.context=2"], False),
    "recurrent student": ("qwen3_5", "qwen3", {}, ["parallel.context=2"], False),
    "teacher's RoPE by length": ("llama3", "phi3", {"hidden_size": 32}, ["parallel.context=2"], False),
    "learned positions": ("llama3", "gpt2", {}, ["parallel.tensor=2"], True),
    "teacher's experts": ("llama3", "qwen3_moe", {}, ["parallel={context: 2, expert: 2}"], True),
}


@pytest.mark.parametrize("case", grid(PAIRS))
def test_samples_share_their_prompt_only_if_both_models_can(tmp_path, case):
    student, teacher, changes, overrides, is_shared = PAIRS[case]
    models = prepare(tmp_path, student, teacher, **changes)
    metrics, steps = steps_on_generated(tmp_path, *overrides, samples=2)
    assert_trained_as_in_pytorch(tmp_path, *models, metrics, steps)
    assert (metrics[0]["processed_tokens"] < tokens_apart(steps[0])) == is_shared


@pytest.mark.exhaustive
def test_a_teacher_reads_an_id_that_it_lacks_as_an_embedding_of_zeros(tmp_path):
    student, teacher = prepare(tmp_path, teacher="qwen3", vocab_size=400)
    for name in ("base", "teacher"):
        tiny_tokenizer().save_pretrained(tmp_path / name)
    metrics, steps = steps_on_generated(tmp_path, "parallel.tensor=2", samples=2)
    size = teacher.config.vocab_size
    assert any(max(each["completion_ids"][:-1], default=0) >= size for each in steps[0])
    embeddings = teacher.get_input_embeddings()
    table = embeddings.weight
    embeddings.forward = lambda ids: table[ids.clamp(max=size - 1)] * (ids < size)[..., None]
    assert_trained_as_in_pytorch(tmp_path, student, teacher, metrics, steps)


@pytest.mark.exhaustive
@pytest.mark.parametrize("override", ["lora={rank: 2, alpha: 16}", "model.mtp_depth=2"])
def test_with_adapters_or_mtp_the_loss_is_that_of_the_live_models_samples(tmp_path, override):
    _, teacher = prepare(tmp_path)
    with Trainer(tmp_path / "run.yaml", [override, "objective.samples=3", "parallel.context=2"]) as trainer:
        trainer.step()
        trainer.save()
        records = generated(trainer.model, PROMPTS[:1] * 2, 2, samples=3)
        student = jaxcp.hf.to_torch(jaxcp.hf.load(tmp_path / "run"))
        line = trainer.step(RECORDS[:1] * 2)
    assert line["loss"] == pytest.approx(torch_distillation(student, teacher, records, 1).item(), abs=1e-4)
    assert line["rows"] == 1 and ("mtp_loss" in line) == ("mtp" in override)


def texts_of(run):
    return [(line["step"], line["record"][-6:], line["completion"]) for line in read_lines(run / "samples.jsonl")]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    prepare(folder)
    return train(folder), texts_of(folder / "run")


def assert_as_unbroken(run, unbroken):
    metrics, texts = unbroken
    for name in ("loss", "grad_norm", "tokens"):
        np.testing.assert_allclose(column(read_metrics(run), name), column(metrics, name), rtol=1e-4, err_msg=name)
    assert texts_of(run) == texts


LAYOUTS = {
    "many rows": ["data.seq_len=17", "parallel.context=2"],
    "fsdp and tensor": ["parallel={fsdp: 2, tensor: 2}"],
    "microbatches": ["train.microbatches=2"],
    "trees": ["data.share_prefixes=true"],
    "dynamic": ["parallel={context: 2, dynamic: true}"],
}


@pytest.mark.parametrize("layout", grid(LAYOUTS))
def test_a_layout_changes_neither_the_samples_nor_the_losses(unbroken, tmp_path, layout):
    prepare(tmp_path)
    train(tmp_path, *LAYOUTS[layout])
    assert_as_unbroken(tmp_path / "run", unbroken)


@pytest.mark.exhaustive
def test_two_processes_train_as_one_does(unbroken, tmp_path):
    prepare(tmp_path)
    command = "-m", "jaxcp.train", "--config", "run.yaml", "parallel.context=2", "data.held_out=held.jsonl"
    with processes(tmp_path, command, command) as started:
        for _, error, code in ends(started):
            assert code == 0, error
    assert_as_unbroken(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_a_signal_during_the_sampling_saves_the_last_step_and_a_resume_is_exact(unbroken, tmp_path, monkeypatch):
    prepare(tmp_path)
    usual = _Call.run

    def signalled(call):
        os.kill(os.getpid(), signal.SIGTERM)
        return usual(call)

    with monkeypatch.context() as patch:
        result = jaxcp.train.run(tmp_path / "run.yaml", [], [lambda _: patch.setattr(_Call, "run", signalled)])
    assert result == ("preempted", 1)
    assert results(train(tmp_path)) == results(unbroken[0])
    assert texts_of(tmp_path / "run") == unbroken[1]
    assert [step for step, _, _ in unbroken[1]] == [1, 1, 2, 2, 3, 3]


@pytest.mark.exhaustive
def test_the_runs_config_trains_it_again_and_its_card_names_the_samples(unbroken, tmp_path):
    prepare(tmp_path)
    train(tmp_path, "train.stop_after=1")
    jaxcp.train.run(tmp_path / "run/config.yaml", [f"output_dir={tmp_path}/again"])
    assert results(read_metrics(tmp_path / "again")) == results(unbroken[0])
    export(f"{tmp_path}/again", f"{tmp_path}/out")
    card = " ".join((tmp_path / "out/README.md").read_text().split())
    facts = "the reverse KL", "its own samples, with 1 answer of up to 6 tokens to each prompt", "A step had 2 prompts"
    assert [fact for fact in facts if fact not in card] == []


KILLED = """
import os, jaxcp
def kill(step):
    if step.metrics["step"] == 3:
        os.kill(os.getpid(), 9)
jaxcp.train.run("run.yaml", ["checkpoint.every=1"], [kill])
"""


@pytest.mark.exhaustive
def test_a_killed_run_resumes_to_the_same_losses(unbroken, tmp_path):
    prepare(tmp_path)
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, timeout=600).returncode == -signal.SIGKILL
    assert checkpoints_of(str(tmp_path / "run"))
    assert results(train(tmp_path)) == results(unbroken[0])
    assert texts_of(tmp_path / "run") == unbroken[1]


@pytest.mark.exhaustive
def test_a_resume_changes_the_objective_only_on_request(tmp_path):
    prepare(tmp_path)
    (tmp_path / "rewards.py").write_text(REWARDS)
    write(tmp_path / "prompts.jsonl", [record | {"completion_ids": [60, 61]} for record in RECORDS])
    given = "objective={on_policy: false, prompts_per_step: 8, max_new_tokens: 512}"
    grpo = f"objective={{name: grpo, teacher: null, on_policy: false, rewards: '{tmp_path}/rewards.py:logged'}}"
    stages = [
        ([given], ""),
        ([], r"objective\.on_policy=True \(was False\)"),
        (["objective.beta=0.5"], r"objective\.beta=0\.5"),
        ([grpo, "objective.num_iterations=2"], r"objective\.name='grpo' \(was 'distill'\)"),
        ([], r"objective\.name='distill' \(was 'grpo'\)"),
        ([given], r"objective\.on_policy=False \(was True\)"),
    ]
    for steps, (overrides, change) in enumerate(stages, 1):
        if change:
            with pytest.raises(InputError, match=f"holds another run: .*{change}.*allow_changes"):
                train(tmp_path, *overrides, f"train.steps={steps}")
        metrics = train(tmp_path, *overrides, f"train.steps={steps}", "checkpoint.allow_changes=true")
    assert ["truncated" in line for line in metrics] == [False, True, True, True, True, False]
    assert ["reward" in line for line in metrics] == [False, False, False, True, False, False]
    assert len({record for step, record, _ in texts_of(tmp_path / "run") if step in (2, 3)}) == len(PROMPTS)


def config_of(*overrides):
    return load_config("configs/llama_cp4.yaml", [ON_POLICY, *overrides])


def prompts_of(folder, records, *overrides):
    (folder / "run.yaml").write_text("{model: {source: models/llama_tiny.yaml}, train: {steps: 1}}")
    tiny_tokenizer().save_pretrained(folder / "tokenizer")
    data = f"data={{files: {write(folder / 'a.jsonl', records)}, tokenizer: {folder}/tokenizer}}"
    config = load_config(str(folder / "run.yaml"), [ON_POLICY, data, f"output_dir={folder}/run", *overrides])
    source = source_of(config)
    source = source.with_architecture(source.architecture.changed(vocab_size=400))
    return dataset_of(config, source, list_sources(config.data)).prompts[0]


def test_a_record_that_holds_an_answer_gives_the_prompt_before_it(tmp_path):
    question = {"role": "user", "content": "1 and 1"}
    answer = {"role": "assistant", "content": "2"}
    answered = [
        {"messages": [question, answer]},
        {"messages": [question, answer, question, answer], "prompt": "1 and 1"},
        {"conversations": [{"from": "human", "value": "1 and 1"}, {"from": "gpt", "value": "2"}]},
        {"prompt": "1 and 1", "completion": "2"},
        {"prompt": [question], "completion": [answer]},
    ]
    open_ones = [{"messages": [question, answer, question] if index == 1 else [question]} for index in range(5)]
    assert prompts_of(tmp_path, answered).fingerprint == prompts_of(tmp_path, open_ones).fingerprint


def test_a_column_that_may_belong_to_the_prompt_is_not_passed_over(tmp_path):
    records = [{"prompt": "Which one?", "options": "this or that"}]
    with pytest.raises(InputError, match=r"line 1: the column 'options' may be a part of the prompt"):
        prompts_of(tmp_path, records)
    assert len(prompts_of(tmp_path, records, "data.ignore_columns=[options]")) == 1


def test_the_defaults_follow_on_policy(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("{output_dir: run, model: {source: models/llama_tiny.yaml}, train: {steps: 1}}")
    for spelling in ("true", "yes"):
        config = load_config(str(path), [ON_POLICY, f"objective.on_policy={spelling}"])
        assert (config.objective.beta, config.objective.samples, config.objective.prompts_per_step) == (1, 1, 64)
        assert (config.optimizer.learning_rate, config.data.share_prefixes) == (1e-5, "auto")
    config = load_config(str(path), [ON_POLICY, "objective.samples=2", "lora={}"])
    assert (config.optimizer.learning_rate, config.data.share_prefixes) == (1e-4, True)
    config = load_config(str(path), [ON_POLICY, "objective.on_policy=false"])
    assert (config.objective.beta, config.optimizer.learning_rate) == (0, 3e-4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.next_token_weight=0.5", "next_token_weight=0.5 has no effect without objective.on_policy=false"),
        ("objective.num_iterations=2", "num_iterations=2 has no effect without objective.name=grpo"),
        ("objective.rewards=r.py:f", "has no effect without objective.name=grpo"),
        ("objective={on_policy: false, top_k: 5}", "top_k=5 has no effect without objective.on_policy=true"),
        ("objective={name: grpo, teacher: null}", "on_policy=true has no effect without objective.name=distill"),
        ("objective.on_policy=half", "objective.on_policy='half'"),
        ("data.document_mask=false", "objective.on_policy=true needs each sample to see only itself"),
        ("data.long_documents=truncate", "would cut prompts, which objective.on_policy=true never does"),
        ("data.packing=concatenate", "has no effect with objective.on_policy=true"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        config_of(override)
