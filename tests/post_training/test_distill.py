"""Distillation on given records, against a plain loop in PyTorch."""

import copy
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers
import yaml

from jaxcp._errors import InputError
from jaxcp.objectives.config import ObjectiveConfig
from jaxcp.objectives.distill import Distillation
from jaxcp.ops.head import CHUNK, Head, HeadLabels, token_scores, total_of_targets
from jaxcp.runs.export import export
from jaxcp.train import Trainer
from jaxcp.train.config import load_config
from tests.grids import grid
from tests.hf.helpers import TEXT, VARIANTS, tiny_tokenizer
from tests.post_training.distill_helpers import saved_teacher, torch_distillation, torch_divergence
from tests.post_training.helpers import assert_same_weights, saved_model, settings, sgd, train, weights_of, write
from tests.training.helpers import column

LOSSES = {
    "forward": {},
    "reverse": {"beta": 1},
    "mixed": {"beta": 0.3},
    "tempered": {"beta": 0.7, "temperature": 1.5, "next_token_weight": 0.25},
}
TREES = "data.share_prefixes=true"
HELD_OUT = [{"input_ids": list(range(5, 50))}, {"input_ids": list(range(90, 60, -1))}]
WIDER_STUDENT = {"vocab_size": 320}
# Each has the student, its changes, the teacher, its changes, and the overrides.
PAIRS = {
    "trees_with_two_windows": ("mistral", {"sliding_window": 9}, "gemma2", {}, [TREES, "parallel.context=2"]),
    "trees_with_chunks": ("qwen2", {}, "llama4", {}, [TREES, "parallel.context=3"]),
    "trees_and_a_recurrent_teacher": ("llama3", {}, "qwen3_5", {}, [TREES, "parallel.context=2"]),
    "wider_student": ("llama3", WIDER_STUDENT, "qwen3", {}, ["parallel={tensor: 2, context: 2}"]),
    "far_wider_student": ("llama3", {"vocab_size": 640}, "qwen3", {}, ["parallel.tensor=2"]),
    "wider_teacher": ("llama3", {}, "qwen3", {"vocab_size": 320}, ["parallel={tensor: 2, fsdp: 2}"]),
    "only_the_teacher_is_split": ("gpt2", {}, "qwen3", {}, ["parallel.tensor=2"]),
    "only_the_student_is_split": ("qwen3", {}, "gpt2", {}, ["parallel.tensor=2"]),
    "rope_by_length": ("llama3", {}, "phi3", {}, ["parallel.context=2"]),
    "pipeline": ("llama3", {}, "qwen3", {"num_hidden_layers": 4}, ["parallel={pipeline: 2, context: 2}"]),
    "microbatches": ("llama3", {}, "gemma3", {}, ["train.microbatches=2", "parallel.context=2"]),
    "teachers_experts": ("llama3", {}, "qwen3_moe", {}, ["parallel={context: 2, expert: 2}"]),
    "students_experts": ("mixtral", {}, "qwen3", {}, ["parallel={context: 2, expert: 2}"]),
    "students_latent": ("deepseek_v3_lite", {}, "qwen3", {}, ["parallel={context: 2, strategy: latent_ring}"]),
    "students_halo": ("mistral", {}, "qwen3", {}, ["parallel={context: 2, strategy: halo}"]),
    "tiles": ("llama3", {}, "qwen3", {"num_attention_heads": 6}, ["train={head_tile: 2, mlp_tile: 7}"]),
    "dynamic": ("llama3", {}, "gemma2", {"num_key_value_heads": 1}, ["parallel={context: 4, dynamic: true}"]),
}


def texts():
    """Two of them start alike, and all fit two rows of 64 tokens."""
    rng = np.random.default_rng(0)
    start = rng.integers(4, 256, 20).tolist()
    return [
        {"input_ids": start + rng.integers(4, 256, 11).tolist()},
        {"input_ids": start + rng.integers(4, 256, 7).tolist()},
        {"input_ids": rng.integers(4, 256, 40).tolist()},
        {"input_ids": rng.integers(4, 256, 9).tolist()},
    ]


def distilling(folder, **keys):
    return "objective=" + json.dumps({"name": "distill", "teacher": f"{folder}/teacher"} | keys)


def assert_trains_as_pytorch(folder, student, teacher, *overrides, name="run", **keys):
    trained = copy.deepcopy(student)
    expected = sgd(trained, lambda: torch_distillation(trained, teacher, texts(), **keys))
    metrics = train(folder, distilling(folder, **keys), *overrides, name=name)
    np.testing.assert_allclose(column(metrics, "loss"), expected, rtol=0, atol=1e-4)
    found = weights_of(folder / name)
    if max((trained.state_dict()[key] - student.state_dict()[key]).abs().max() for key in found) > 2e-3:
        assert_same_weights(found, trained.state_dict(), student.state_dict())
    else:  # a mixture's gradients are small
        assert_same_weights(found, trained.state_dict(), student.state_dict(), 1e-5)
    return metrics


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    write(folder / "data.jsonl", texts())
    write(folder / "held_out.jsonl", HELD_OUT)
    return folder, saved_model(folder), saved_teacher(folder)


@pytest.mark.parametrize(
    ("loss", "devices"), grid(LOSSES, [1, 3], quick=[("forward", 1), ("tempered", 3)], in_ci=[("reverse", 3)])
)
def test_three_steps_of_sgd_are_pytorchs(pair, loss, devices):
    folder, student, teacher = pair
    held_out = f"data.held_out={{files: {folder}/held_out.jsonl, every: 3}}"
    overrides = f"parallel.context={devices}", held_out
    first = assert_trains_as_pytorch(*pair, *overrides, name=f"{loss}{devices}", **LOSSES[loss])[0]

    weights = {"loss": {}, "divergence": {"next_token_weight": 0}, "next_token_loss": {"next_token_weight": 1}}
    for prefix, records in [("", texts()), ("initial_held_out_", HELD_OUT)]:
        for name, weight in weights.items():
            expected = torch_distillation(student, teacher, records, **LOSSES[loss] | weight)
            assert first[prefix + name] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("case", grid(PAIRS, in_ci=["trees_with_two_windows", "wider_student"]))
def test_a_teacher_of_any_kind_in_any_layout(case, tmp_path):
    student, changes, teacher, teachers_changes, overrides = PAIRS[case]
    write(tmp_path / "data.jsonl", texts())
    models = saved_model(tmp_path, student, **changes), saved_teacher(tmp_path, teacher, **teachers_changes)
    metrics = assert_trains_as_pytorch(tmp_path, *models, *overrides, beta=0.5, next_token_weight=0.1)
    is_shared = metrics[0]["processed_tokens"] < sum(len(each["input_ids"]) for each in texts())
    assert is_shared == case.startswith("trees_with")


@pytest.mark.parametrize("variant", grid([name for name in VARIANTS if name != "smollm3"]))
def test_a_teacher_of_each_family_gives_pytorchs_loss(variant, tmp_path):
    student = saved_model(tmp_path)
    teacher = saved_teacher(tmp_path, variant)
    write(tmp_path / "data.jsonl", texts())
    (line,) = train(tmp_path, distilling(tmp_path), "parallel.context=2", "train.steps=1")
    assert line["loss"] == pytest.approx(torch_distillation(student, teacher, texts()).item(), abs=1e-4)


@pytest.mark.slow
def test_a_lora_student_on_answers_from_memory(pair, tmp_path):
    folder, student, teacher = pair
    prompt = list(range(10, 30))
    records = [{"prompt_ids": prompt, "completion_ids": list(range(first, first + 30))} for first in (40, 80, 120, 160)]
    overrides = f"output_dir={tmp_path}/run", "data.files=null", "train.steps=4", "parallel.context=2", TREES
    lora = "lora={rank: 2, alpha: 16}"
    with Trainer("configs/llama_cp4.yaml", settings(folder, distilling(folder), lora, *overrides)) as trainer:
        trainer.step(records)
        trainer.save()
        export(f"{tmp_path}/run", f"{tmp_path}/adapter", adapter=True)
        found = [trainer.step(records)["loss"] for _ in range(3)]

    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(student), tmp_path / "adapter", is_trainable=True)
    expected = sgd(adapted, lambda: torch_distillation(adapted, teacher, records))
    assert expected[0] - expected[-1] > 1e-2
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def divergence_of(student_logits, teacher_logits, soft_cap=None, shared=None, **keys):
    """Both heads are identities, so the hidden states are the raw logits."""
    identity = jnp.eye(len(student_logits))
    config = ObjectiveConfig(name="distill", teacher="any", **keys)
    labels = HeadLabels(jnp.zeros((1, 1), int), extras=jnp.float32([[teacher_logits]]))
    loss = Distillation(Head(identity, soft_cap), config, shared)
    return token_scores(loss, jnp.float32([[student_logits]]), Head(identity), labels).losses.item()


def test_known_divergences():
    for beta, expected in [(0, 0.3681), (0.5, 0.1017), (1, 0.5108)]:
        assert divergence_of([0, 0], np.log([0.9, 0.1]), beta=beta) == pytest.approx(expected, abs=1e-4)
        assert divergence_of([0, 0, -30, -30], [0, 0, 0, 5], shared=2, beta=beta) == pytest.approx(0, abs=1e-7)
        # This student draws padding half of the time.
        assert divergence_of([0, 0, 0, 0], [0, 0, 0, 5], shared=2, beta=beta) == pytest.approx(np.log(2), abs=1e-6)
    assert divergence_of([0, 0], [4, 0], soft_cap=2.0) == pytest.approx(0.3126, abs=1e-4)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_several_chunks_of_peaked_logits_give_pytorchs_gradients(beta):
    rng = np.random.default_rng(0)
    shape = 1, CHUNK + 3
    sizes = (*shape, 8), (12, 8), (*shape, 5), (12, 5)
    hidden, matrix, teachers_hidden, teachers_matrix = (3 * rng.standard_normal(size, np.float32) for size in sizes)
    labels = HeadLabels(rng.integers(-1, 3, shape), rng.integers(1, 4, shape), teachers_hidden)
    loss = Distillation(Head(teachers_matrix), ObjectiveConfig(name="distill", teacher="any", beta=beta))

    def total(hidden, matrix):
        return total_of_targets(loss, hidden, Head(matrix), jax.tree.map(jnp.asarray, labels)).losses

    found = jax.jit(jax.value_and_grad(total, (0, 1)))(hidden, matrix)
    x, w = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (hidden, matrix))
    losses = torch_divergence(x @ w.T, torch.tensor(teachers_hidden @ teachers_matrix.T).double(), beta)
    (expected := (losses * torch.tensor(labels.weights * (labels.targets >= 0))).sum()).backward()
    for got, wanted in zip(jax.tree.leaves(found), (expected.detach(), x.grad, w.grad), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4 * wanted.abs().max().item())


def test_a_resume_follows_a_teacher_that_has_moved_and_notices_another(pair, tmp_path):
    folder = pair[0]
    shutil.copytree(folder / "teacher", tmp_path / "teacher")
    whole = train(folder, distilling(folder), name="whole")
    train(folder, distilling(folder), "train.stop_after=1", name="parts")
    parts = train(folder, distilling(tmp_path), "train.stop_after=2", name="parts")
    assert column(parts, "loss") == column(whole, "loss")[:2]

    with pytest.raises(InputError, match=r"objective\.teacher\.rope_scaling=.*allow_changes"):
        train(folder, distilling(tmp_path), "objective.teacher.rope_scaling={rope_type: linear, factor: 2}",
              "objective.teacher.replace_rope_scaling=true", name="parts")  # fmt: skip
    other = copy.deepcopy(pair[2])
    with torch.no_grad():
        other.model.norm.weight[0] += 1
    other.save_pretrained(tmp_path / "teacher")
    with pytest.raises(InputError, match=r"another objective\.teacher \(its weights differ\).*allow_changes"):
        train(folder, distilling(tmp_path), name="parts")
    changed = train(folder, distilling(tmp_path), "checkpoint.allow_changes=true", name="parts")
    assert abs(changed[2]["loss"] - whole[2]["loss"]) > 1e-4


def test_a_teacher_with_other_tokens_is_refused(pair, tmp_path):
    for name in ("base", "teacher"):
        shutil.copytree(pair[0] / name, tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
    write(tmp_path / "data.jsonl", [{"text": TEXT[:100]}])
    path = tmp_path / "teacher/tokenizer.json"
    content = json.loads(path.read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"id {ids['b']} is 'b' for the teacher, and 'a' for the student"):
        train(tmp_path, distilling(tmp_path))

    shutil.rmtree(tmp_path / "teacher")
    saved_teacher(tmp_path, vocab_size=256)
    with pytest.raises(InputError, match="vocab_size=256, so it lacks the student's token '"):
        train(tmp_path, distilling(tmp_path))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_fresh_student_takes_its_teachers_tokenizer(pair, tmp_path):
    shutil.copytree(pair[0] / "teacher", tmp_path / "teacher")
    (tokenizer := tiny_tokenizer()).save_pretrained(tmp_path / "teacher")
    write(tmp_path / "data.jsonl", [{"text": TEXT[:100]}])
    sizes = yaml.safe_load(Path("models/llama_tiny.yaml").read_text())
    (tmp_path / "sizes.yaml").write_text(yaml.safe_dump(sizes | WIDER_STUDENT))
    metrics = train(tmp_path, distilling(tmp_path), f"model.source={tmp_path}/sizes.yaml", "data.batch_size=1")
    assert metrics[0]["tokens"] == len(tokenizer(TEXT[:100]).input_ids)  # with the end of the text, and not its start
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model").get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.name=distill", "objective.teacher is missing"),
        ("objective.teacher=big", "objective.teacher=big has no effect without objective.name=distill"),
        ("objective={name: distill, teacher: big, beta: 2}", "must be at most 1"),
        ("objective={name: distill, teacher: big, epsilon: 0.5}", "no effect without objective.name=grpo"),
        ("objective={name: dpo, next_token_weight: 0.5}", "no effect without objective.name=distill"),
        ("objective={name: distill, teacher_model_name_or_path: big}", "write objective.teacher"),
    ],
)
def test_a_bad_objective_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_config("configs/llama_cp4.yaml", [override])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.teacher=models/llama_tiny.yaml", "for objective.teacher, .* gives sizes but no weights"),
        ("objective.teacher=./nowhere", "for objective.teacher, .*nowhere"),
        ("parallel.pipeline=2", "for objective.teacher, parallel.pipeline=2 does not divide"),
    ],
)
def test_a_teacher_that_cannot_serve_is_named(pair, override, message):
    with pytest.raises(InputError, match=message):
        train(pair[0], distilling(pair[0]), override, name="refused")
