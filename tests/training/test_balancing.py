"""By default a pretrained MoE is trained as transformers trains it, and only fresh weights are balanced."""

import copy

import numpy as np
import pytest
import torch

from jaxcp._errors import InputError
from jaxcp.models.families import FAMILIES
from jaxcp.models.parsing import read_architecture
from jaxcp.runs.migrations import migrated_settings
from jaxcp.runs.settings import changes_between
from jaxcp.train import inputs
from jaxcp.train.config import load_config
from jaxcp.train.layouts import Balancing, balancing_of
from tests.grids import grid
from tests.hf.helpers import VARIANTS, random_tokens
from tests.post_training.helpers import assert_same_weights, saved_model, sgd, train, weights_of, write
from tests.training.helpers import column

WITH_A_LOSS = ["gpt_oss", "mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe"]
WITHOUT = ["llama4", "gemma4_moe", "deepseek_v3", "glm4_moe"]
TOKENS = random_tokens(2, 24)


def three_steps(folder, variant, *overrides, **keys):
    """Trains in jaxcp and in transformers, compares all weights, and returns both lists of losses."""
    model = saved_model(folder, variant, router_aux_loss_coef=0.9, **keys)
    start = copy.deepcopy(model.state_dict())
    write(folder / "data.jsonl", [{"input_ids": ids} for ids in TOKENS.tolist()])
    metrics = train(folder, "data.seq_len=24", *overrides)
    tokens = torch.tensor(TOKENS)
    losses = sgd(model, lambda: model(tokens, labels=tokens, use_cache=False).loss)
    found = weights_of(folder / "run")
    assert found.keys() == start.keys()
    assert_same_weights(found, model.state_dict(), start)
    for name in found:
        if name.endswith("e_score_correction_bias"):
            assert torch.equal(found[name], start[name])
        elif name.endswith((".gate.weight", ".router.weight", ".router.proj.weight")):
            assert (found[name] - start[name]).abs().max() > 2e-4  # a router that stood still would fail
    return column(metrics, "loss"), losses


def test_every_family_with_experts_is_compared():
    has_experts = {name for name, family in FAMILIES.items() if any("experts" in key for key in family.model_fields)}
    assert {VARIANTS[variant][0] for variant in WITH_A_LOSS + WITHOUT} == has_experts


@pytest.mark.parametrize("variant", grid(WITH_A_LOSS + WITHOUT, in_ci=["gpt_oss", "glm4_moe"]))
def test_three_default_steps_are_those_of_transformers(tmp_path, variant):
    np.testing.assert_allclose(*three_steps(tmp_path, variant), atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "layout"),
    grid(
        [*WITH_A_LOSS, "llama4"],
        ["train.microbatches=2", "parallel={context: 2, expert: 2, dynamic: true}"],
        in_ci=[("mixtral", "train.microbatches=2")],
    ),
)
def test_a_config_that_asks_for_the_router_loss_gets_that_of_transformers(tmp_path, variant, layout):
    ours, theirs = three_steps(tmp_path, variant, layout, output_router_logits=True)
    # The logged loss is that of the next token alone.
    assert (theirs[0] - ours[0] > 0.9) == (variant in WITH_A_LOSS)


@pytest.mark.parametrize("optimizer", grid(["adamw", "muon"]))
def test_no_optimizer_moves_a_pretrained_routers_bias(tmp_path, optimizer):
    start = saved_model(tmp_path, "deepseek_v3_lite").state_dict()
    write(tmp_path / "data.jsonl", [{"input_ids": ids} for ids in TOKENS.tolist()])
    train(tmp_path, f"optimizer={{name: {optimizer}, weight_decay: 0.5}}", "train.steps=10")
    found, router = weights_of(tmp_path / "run"), "model.layers.1.mlp.gate"
    assert torch.equal(found[f"{router}.e_score_correction_bias"], start[f"{router}.e_score_correction_bias"])
    assert not torch.equal(found[f"{router}.weight"], start[f"{router}.weight"])


@pytest.mark.parametrize(
    ("model", "overrides", "expected"),
    [
        ("gpt_oss_20b", [], Balancing(0.9)),
        ("deepseek_v3", [], Balancing(0.001)),
        ("gpt_oss_20b", ["train.expert_balancing=0"], Balancing(0)),
        ("gpt_oss_20b", ["lora={}"], Balancing(0)),
        ("gpt_oss_20b", ["model.source=org/model"], Balancing(0)),
        ("deepseek_v3", ["model.source=runs/first"], Balancing(0)),
        ("deepseek_v3", ["model.source=org/model", "train.expert_balancing=0.01"], Balancing(0.01)),
    ],
)
def test_only_fresh_weights_are_balanced_without_being_asked(model, overrides, expected):
    config = load_config("configs/llama_cp4.yaml", overrides)
    assert balancing_of(config, read_architecture(f"models/{model}.yaml")) == expected


@pytest.mark.parametrize(
    ("model", "given", "overrides", "is_same"),
    [
        ("gpt_oss_20b", None, [], True),
        ("deepseek_v3", None, [], True),
        ("gpt_oss_20b", None, ["model.source=org/model"], False),
        ("deepseek_v3", None, ["model.source=org/model"], False),
        ("gpt_oss_20b", None, ["model.source=org/model", "train.expert_balancing=0.9"], True),
        ("gpt_oss_20b", 0.0, ["model.source=org/model"], True),
        ("gpt_oss_20b", None, ["model.source=org/model", "lora={}"], True),
        ("llama3_8b", None, ["model.source=org/model"], True),
    ],
)
def test_an_earlier_runs_balancing_is_compared_by_what_it_did(model, given, overrides, is_same):
    config, architecture = load_config("configs/llama_cp4.yaml", overrides), read_architecture(f"models/{model}.yaml")
    saved = {f"architecture.{key}": value for key, value in architecture.as_json().items()}
    saved = migrated_settings({"format": 1, "settings": saved | {"train.expert_balancing": given}})
    assert bool(changes_between(saved, inputs.balancing_settings(config, architecture))) != is_same


@pytest.mark.exhaustive
def test_an_earlier_run_whose_router_loss_would_differ_stops_with_the_reason(tmp_path, monkeypatch, capsys):
    saved_model(tmp_path, "mixtral", num_hidden_layers=1, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    write(tmp_path / "data.jsonl", [{"input_ids": ids} for ids in TOKENS.tolist()])
    as_migrated = {"train.expert_balancing": 0.001, "train.expert_balancing_is_pooled": False}
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "balancing_settings", lambda *_: as_migrated)
        train(tmp_path, "train.stop_after=1")
    assert "note: vLLM does not scale a dynamic RoPE" in capsys.readouterr().out.partition("step 1/")[0]
    with pytest.raises(InputError, match=r"balancing=0.0 \(was 0.001\).* only as transformers balances them"):
        train(tmp_path)
    train(tmp_path, "train.stop_after=2", "checkpoint.allow_changes=true")
    assert column(train(tmp_path), "step") == [1, 2, 3]
