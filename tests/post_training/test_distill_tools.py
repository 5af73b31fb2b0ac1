"""The teacher in `jaxcp verify`, `plan` and `schedule`, in the counts of a step, and the memory that it takes."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import pytest
import yaml
from typer.testing import CliRunner

from jaxcp.cli import app
from jaxcp.models.parsing import read_architecture
from jaxcp.objectives import distill
from jaxcp.parallel.costs import CostModel
from jaxcp.parallel.hardware import CARDS
from jaxcp.tools.plan import stepper_for
from jaxcp.train.config import load_config
from jaxcp.train.layouts import counts_of, training_costs
from jaxcp.train.memory import Footprint
from tests.instruments.step_memory import (
    distillation_over_logits,
    distilling_step_over_logits,
    estimate_of,
    estimated_and_compiled,
)
from tests.training.helpers import SIZES

CONFIG = "configs/llama3_1b_distill_128k.yaml"
BY_SIZES = "model.source=models/llama3_2_1b.yaml", "objective.teacher=models/llama3_1_8b.yaml", "train.dtype=bfloat16"
STUDENT = read_architecture("models/llama3_2_1b.yaml")
TEACHER = read_architecture("models/llama3_1_8b.yaml")
TEACHERS_WEIGHTS = 8_030_261_248
TEACHERS_PRODUCTS = 7_504_658_432  # the weights that a token is multiplied by


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def plan(*more, devices=8):
    result = command(
        "plan", "--config", CONFIG, *BY_SIZES, *more, "--gpu=h100", f"--devices={devices}", "--json", "--top=99"
    )
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def verify(folder, student, teacher, *overrides):
    for name, keys in {"student": student, "teacher": teacher}.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(SIZES | {"num_hidden_layers": 1} | keys))
    objective = f"objective={{name: distill, teacher: {folder}/teacher.yaml, temperature: 2}}"
    given = f"model.source={folder}/student.yaml", objective, "data={seq_len: 45, batch_size: 4}", "parallel.context=2"
    return command("verify", "--config", "configs/llama_cp4.yaml", *given, *overrides)


def test_verify_shrinks_a_large_teacher_and_keeps_its_vocabulary_the_larger(tmp_path):
    teacher = {"model_type": "mistral", "sliding_window": 7, "hidden_size": 512, "vocab_size": 20_032}
    overrides = "objective={beta: 0.3, next_token_weight: 0.5}", "parallel.tensor=2", "data.share_prefixes=true"
    result = verify(tmp_path, {"vocab_size": 20_000}, teacher, *overrides)
    assert result.exit_code == 0, result.output
    assert re.findall(r"vocab_size=(\d+)", result.output) == ["1024", "1280"]


@pytest.mark.slow
def test_verify_catches_a_divergence_in_the_wrong_direction(tmp_path, monkeypatch):
    usual = distill.divergence_terms
    monkeypatch.setattr(distill, "divergence_terms", lambda student, teacher, beta: usual(student, teacher, 1 - beta))
    result = verify(tmp_path, {}, {})
    assert (result.exit_code, "among them losses" in result.output) == (1, True), result.output


@pytest.mark.parametrize("beta", [0, 1, 0.5])
def test_the_loss_takes_under_a_tenth_of_one_models_logits(beta):
    assert 0.01 < distillation_over_logits(beta) < 0.1


@pytest.mark.parametrize(
    ("length", "most"),
    [pytest.param(131_072, 0.1, marks=pytest.mark.slow), pytest.param(1_310_720, 0.03, marks=pytest.mark.exhaustive)],
)
def test_a_whole_step_takes_under_a_tenth_of_one_models_logits(length, most):
    assert most / 10 < distilling_step_over_logits(0.5, length) < most


def test_the_flops_of_a_step_have_one_forward_pass_of_the_teacher():
    config = load_config(CONFIG, BY_SIZES)
    both = stepper_for(config, STUDENT, CARDS["h100"], teacher=TEACHER).counts
    alone = counts_of(config, STUDENT)
    length = 4096
    positions = jnp.arange(length)
    expected = 2 * TEACHERS_PRODUCTS * length + 32 * 4 * 4096 * length * (length + 1) / 2
    added = both.flops(positions, positions >= 0) - alone.flops(positions, positions >= 0)
    assert added.item() == pytest.approx(expected, rel=1e-5)
    assert both.most_flops(1, length) - alone.most_flops(1, length) == pytest.approx(expected, rel=1e-3)


def test_the_costs_of_dynamic_groups_take_as_long_as_both_models_flops():
    config = load_config(CONFIG, [*BY_SIZES, "train.remat=none"])
    counts = counts_of(config, STUDENT, TEACHER)
    card = CARDS["h100"]._replace(peak_tflops=1, linear_share=1, attention_share=1, memory_bandwidth=math.inf)
    cost_model = CostModel(replace(training_costs(config, counts, card, 1, 8), tile=0))
    positions = jnp.arange(65_536)
    seconds = cost_model.linear(len(positions)) + cost_model.attention(len(positions))
    assert seconds == pytest.approx(counts.flops(positions, positions >= 0).item() / 1e12, rel=0.01)

    dynamic = load_config(CONFIG, [*BY_SIZES, "parallel.dynamic=true"])
    scheduler = stepper_for(dynamic, STUDENT, CARDS["h100"], teacher=TEACHER).layout.scheduler
    assert len(scheduler.costs.windows) == 16 + 32


def test_the_estimate_adds_the_teachers_weights_time_and_traffic():
    layout = "llama3_2_1b", 131_072, 1, "context: 8", "remat: layer"
    alone = estimate_of(*layout)
    both = estimate_of(*layout, teacher="llama3_1_8b")
    assert both.memory().state - alone.memory().state == pytest.approx(2 * TEACHERS_WEIGHTS / 8, rel=1e-3)
    # One gather of the weights, and Ulysses' exchanges of q, k, v and the output.
    in_attention = 32 * 16_384 * (2 * 32 + 2 * 8) * 128 * 2
    assert both.traffic() - alone.traffic() == pytest.approx(7 / 8 * (2 * TEACHERS_WEIGHTS + in_attention), rel=0.01)
    at_the_rates = 16_384 * (2 * TEACHERS_PRODUCTS / 750e12 + 2 * 32 * 4096 * 131_072 / 445e12)
    assert 1 < (both.seconds() - alone.seconds()) / at_the_rates < 1.2
    assert both.on_host() == alone.on_host()


def test_auto_remat_leaves_room_for_the_teacher():
    config = load_config(CONFIG, [*BY_SIZES, "data.seq_len=229376"])
    assert stepper_for(config, STUDENT, CARDS["h100"], teacher=TEACHER).layout.execution.remat == "none"
    stepper = stepper_for(config, STUDENT, CARDS["h100"], teacher=read_architecture("models/llama3_70b.yaml"))
    assert stepper.layout.execution.remat == "products"
    estimate = estimate_of("llama3_2_1b", 229_376, 1, "context: 8", "", teacher="llama3_70b")
    assert Footprint.of(config, stepper.sharded).on_device() == estimate.memory()


def test_plan_reads_only_the_teachers_config_and_skips_layouts_that_it_cannot_take(tmp_path):
    sizes = yaml.safe_load(Path("models/qwen3_30b_a3b.yaml").read_text())
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"num_hidden_layers": 47}))
    given = f"objective.teacher={tmp_path}", "data={seq_len: 4096, batch_size: 2}"
    layouts = plan(*given)["layouts"]
    assert {each["parallel"]["pipeline"] for each in layouts} == {1}
    assert {each["parallel"]["tensor"] for each in layouts} == {1, 2, 4}  # the student could take 8
    assert max(each["parallel"]["expert"] for each in layouts) > 1  # only the teacher has experts
    teacher = read_architecture("models/qwen3_30b_a3b.yaml").changed(num_hidden_layers=47)
    for each in layouts[:3]:
        stepper_for(
            load_config(CONFIG, [*BY_SIZES, *given, *each["overrides"]]), STUDENT, CARDS["h100"], teacher=teacher
        )


@pytest.mark.exhaustive
def test_the_longest_row_is_shorter_beside_a_larger_teacher():
    small, large = (
        plan("--longest", f"objective.teacher=models/llama3_{size}.yaml", devices=4) for size in ("1_8b", "70b")
    )
    assert large["longest_row"] < small["longest_row"] / 2


def test_on_policy_plan_counts_both_the_sampling_and_the_teacher():
    given = "data.seq_len=32768", "objective={on_policy: true, prompts_per_step: 8}"
    small, large = (plan(*given, f"objective.teacher=models/llama3_{size}.yaml")["layouts"] for size in ("1_8b", "70b"))
    first, second = (next(each for each in found if each["parallel"]["context"] == 8) for found in (small, large))
    added = second["sampling"]["estimated_memory_bytes"] - first["sampling"]["estimated_memory_bytes"]
    assert added == pytest.approx(2 * (70_553_706_496 - TEACHERS_WEIGHTS) / 8, rel=0.01)
    assert second["estimated_seconds"] > 3 * first["estimated_seconds"]


def test_schedule_counts_the_teacher(tmp_path):
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": "ab" * n}) + "\n" for n in range(100, 4000, 100)))
    data = f"data={{files: {tmp_path}/text.jsonl, seq_len: 8192, batch_size: 8}}"

    def seconds(teacher):
        given = *BY_SIZES, data, f"objective.teacher=models/{teacher}.yaml"
        result = command("schedule", "--config", CONFIG, *given, "--steps=1", f"--output={tmp_path / teacher}")
        assert result.exit_code == 0, result.output
        return float(re.findall(r"^dynamic.* (\S+) +\S+$", result.output, re.MULTILINE)[0])

    assert seconds("llama3_70b") > 3 * seconds("llama3_1_8b")


@pytest.mark.exhaustive
def test_the_estimated_memory_is_the_compilers():
    estimated, compiled = estimated_and_compiled(
        "llama3_2_1b", 131_072, 1, "context: 8", "remat: layer", "null", "llama3_1_8b"
    )
    assert estimated.state == pytest.approx(compiled.state, rel=0.001)
    assert estimated.gib == pytest.approx(compiled.gib, rel=0.15)
