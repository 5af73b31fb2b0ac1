"""Distillation beside the trainer's other features, and from teachers that are runs or adapters."""

import copy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
import yaml

import jaxcp
from jaxcp._errors import InputError
from jaxcp.runs.folder import checkpoints_of
from jaxcp.train import Trainer, program, remat
from tests.data.templates import bot, user
from tests.grids import grid
from tests.hf.helpers import TEXT, tiny_tokenizer
from tests.hf.peft_helpers import FROM_PEFT, open_base, save_adapter
from tests.post_training.distill_helpers import saved_teacher, torch_distillation
from tests.post_training.helpers import RATE, assert_same_weights, saved_model, settings, sgd, train, weights_of, write
from tests.post_training.test_distill import HELD_OUT, assert_trains_as_pytorch, distilling, texts
from tests.post_training.test_sharing import TEMPLATE
from tests.training.helpers import column, read_metrics
from tests.training.test_auto_remat import running_out
from tests.training.test_hosts import ends, processes

CONFIG = "configs/llama_cp4.yaml"


@pytest.fixture
def models(tmp_path):
    write(tmp_path / "data.jsonl", texts())
    return saved_model(tmp_path), saved_teacher(tmp_path, "qwen3")


def trainer_of(folder, *overrides, **options):
    return Trainer(CONFIG, settings(folder, distilling(folder), "data.files=null", *overrides), **options)


def as_a_run(folder, *overrides):
    """Replaces the teacher by a run of one step on it, and returns that run's model."""
    (folder / "teacher").rename(folder / "source")
    train(folder, f"model.source={folder}/source", "train.steps=1", *overrides, name="teacher")
    return jaxcp.hf.to_torch(jaxcp.hf.load(folder / "teacher"))


@pytest.mark.parametrize("kind", grid(["model.mtp_depth=1", "lora={rank: 2, alpha: 64}"]))
def test_a_teacher_that_is_a_run(models, tmp_path, kind):
    teacher = as_a_run(tmp_path, kind)
    assert_trains_as_pytorch(tmp_path, models[0], teacher, "parallel={context: 2, order: dealt}")


@FROM_PEFT
@pytest.mark.exhaustive
def test_a_teacher_that_is_an_adapter(models, tmp_path):
    (tmp_path / "teacher").rename(tmp_path / "source")
    teacher = save_adapter(open_base(tmp_path, "source"), tmp_path / "teacher")
    assert_trains_as_pytorch(tmp_path, models[0], teacher)


@pytest.mark.exhaustive
def test_narrow_types_stay_near_float32(models, tmp_path):
    exact = "model.mtp_depth=1", "parallel={context: 2, tensor: 2}", "objective.beta=0.5"
    narrow = "train={dtype: bfloat16, gradient_dtype: bfloat16, quantize: fp8, quantize_linear: fp8}"
    expected = train(tmp_path, distilling(tmp_path), *exact, name="exact")
    found = train(tmp_path, distilling(tmp_path), *exact, narrow)
    assert expected[0]["loss"] == pytest.approx(torch_distillation(*models, texts(), 0.5).item(), abs=1e-4)
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(found, name), column(expected, name), rtol=0.1)


@pytest.mark.exhaustive
def test_the_router_loss_that_a_students_config_asks_for_is_added(tmp_path):
    student = saved_model(tmp_path, "mixtral", router_aux_loss_coef=0.9, output_router_logits=True)
    teacher = saved_teacher(tmp_path, "qwen3_moe")
    tokens = np.random.default_rng(0).integers(4, 256, (2, 24))
    records = [{"input_ids": ids} for ids in tokens.tolist()]
    write(tmp_path / "data.jsonl", records)
    train(tmp_path, distilling(tmp_path), "data.seq_len=24", "parallel.context=2")

    trained = copy.deepcopy(student)
    sgd(trained, lambda: torch_distillation(trained, teacher, records) + 0.9 * trained(torch.tensor(tokens)).aux_loss)
    assert_same_weights(weights_of(tmp_path / "run"), trained.state_dict(), student.state_dict())


@pytest.mark.exhaustive
def test_an_optax_optimizer_on_many_records_while_remat_falls_back(models, tmp_path, monkeypatch):
    student, teacher = models
    monkeypatch.setattr(remat, "memory_stats", lambda *_: [2**40])
    monkeypatch.setattr(program, "memory_stats", lambda *_: [0])
    running_out(monkeypatch, [1])
    records = 3 * texts()
    losses = []
    for steps in (2, 1):  # the second trainer resumes, from a state that holds no arrays
        with trainer_of(tmp_path, "optimizer=null", "parallel.fsdp=2", optimizer=optax.sgd(RATE)) as trainer:
            losses += [trainer.step(records)["loss"] for _ in range(steps)]
    trained = copy.deepcopy(student)
    expected = sgd(trained, lambda: torch_distillation(trained, teacher, records))
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
    found = jaxcp.hf.to_torch(trainer.model, as_state_dict=True)
    assert_same_weights(found, trained.state_dict(), student.state_dict())


@pytest.mark.exhaustive
def test_turns_from_memory_share_their_prefix_in_both_models(tmp_path):
    saved_model(tmp_path)
    saved_teacher(tmp_path, "gemma2")
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    records = [{"messages": [user(), bot("One.", reasoning_content="a"), user(), bot("Two.")]}]
    shared = f"data.chat_template={tmp_path}/chat.jinja", "data={seq_len: 256, batch_size: 1}", "parallel.context=2"
    found = {}
    for choice in ("auto", "false"):
        with trainer_of(tmp_path, *shared, f"data.share_prefixes={choice}", f"output_dir={tmp_path}/{choice}") as each:
            found[choice] = [each.step(records), each.step(records)]
    assert found["auto"][0]["processed_tokens"] < found["false"][0]["processed_tokens"]
    np.testing.assert_allclose(column(found["auto"], "loss"), column(found["false"], "loss"), rtol=1e-4)


@pytest.mark.exhaustive
def test_a_fresh_student_learns_chats_and_then_its_own_samples_with_an_optax_optimizer(models, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<pad>{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}assistant: {% endif %}"
    tokenizer.save_pretrained(tmp_path / "teacher")
    sizes = yaml.safe_load(Path("models/llama_tiny.yaml").read_text())
    (tmp_path / "sizes.yaml").write_text(yaml.safe_dump(sizes | {"vocab_size": 320}))
    write(tmp_path / "data.jsonl", [{"messages": [user(), bot("One.")]}])
    common = distilling(tmp_path), "optimizer=null", "data.batch_size=1", "train.steps=1"
    train(tmp_path, *common, f"model.source={tmp_path}/sizes.yaml", name="first", optimizer=optax.adam(1e-3))
    assert set(jaxcp.hf.load(tmp_path / "first").stop_tokens) == {0, tokenizer.eos_token_id}

    on_policy = "objective={on_policy: true, prompts_per_step: 1, max_new_tokens: 4}", f"model.source={tmp_path}/first"
    train(tmp_path, *common, *on_policy, optimizer=optax.adam(1e-3))
    result = jaxcp.train.run(tmp_path / "run/config.yaml", ["train.steps=2"], optimizer=optax.adam(1e-3))
    assert result.step == 2
    metrics = read_metrics(tmp_path / "run")
    assert column(metrics, "tokens") == column(metrics, "completion_length")


def test_a_closed_trainer_holds_no_teacher(models, tmp_path):
    def teachers_arrays():
        return [x for x in jax.live_arrays() if x.shape == (300, 48)]

    before = len(teachers_arrays())
    with trainer_of(tmp_path) as trainer:
        assert len(teachers_arrays()) > before
    assert len(teachers_arrays()) <= before
    assert not any(x.is_deleted() for x in jax.tree.leaves(trainer.model.weights()))


def test_a_record_from_memory_may_hold_only_ids_that_the_teacher_has(tmp_path):
    saved_model(tmp_path, vocab_size=320)
    saved_teacher(tmp_path, "qwen3")
    with trainer_of(tmp_path) as trainer, pytest.raises(InputError, match=r"token 310, but .* vocab_size=300"):
        trainer.step([{"input_ids": [5, 310, 7]}])


def test_a_student_with_no_tokenizer_takes_its_teachers(models, tmp_path):
    (tokenizer := tiny_tokenizer()).save_pretrained(tmp_path / "teacher")
    with trainer_of(tmp_path) as trainer:
        assert trainer.step([{"text": TEXT[:100]}])["tokens"] == len(tokenizer(TEXT[:100]).input_ids)
    with trainer_of(tmp_path) as trainer:
        assert trainer.steps_done == 1


@pytest.mark.exhaustive
def test_losses_under_a_teachers_new_rope_are_not_ranked_with_the_old(models, tmp_path):
    held_out = f"data.held_out={{files: {write(tmp_path / 'held.jsonl', HELD_OUT)}, every: 1}}"
    rope = "objective.teacher={rope_scaling: {rope_type: linear, factor: 2}, replace_rope_scaling: true}"
    train(tmp_path, distilling(tmp_path), held_out, "train.stop_after=1")
    train(tmp_path, distilling(tmp_path), held_out, "train.stop_after=2", rope, "checkpoint.allow_changes=true")
    sets = [each.metadata()["standing"]["held_out_set"] for each in checkpoints_of(str(tmp_path / "run"))]
    assert len(set(sets)) == 2


WITH_A_SMALL_HOST = """
import sys, jax, jaxcp, pytest
from jaxcp._errors import InputError
from jaxcp.train import start

def refuse(*_):
    if jax.process_index() == 1:
        raise InputError("too little memory")

with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="too little memory"):
    patch.setattr(start, "check_host_memory", refuse)
    jaxcp.train.run("configs/llama_cp4.yaml", sys.argv[1:])
jaxcp.train.run("configs/llama_cp4.yaml", sys.argv[1:])
"""


@pytest.mark.exhaustive
def test_two_processes_read_a_run_as_their_teacher_only_if_both_can_start(models, tmp_path):
    teacher = as_a_run(tmp_path)
    command = "-c", WITH_A_SMALL_HOST, *settings(tmp_path, distilling(tmp_path), "parallel.context=2", "train.steps=1")
    with processes(tmp_path, command, command) as started:
        for _, error, code in ends(started):
            assert code == 0, error
    (line,) = read_metrics(tmp_path / "run")
    assert line["loss"] == pytest.approx(torch_distillation(models[0], teacher, texts()).item(), abs=1e-4)
