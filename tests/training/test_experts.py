"""Expert parallelism and the newer kinds of layer in the train step, against one device and against transformers."""

import json
from functools import cache, partial

import jax
import numpy as np
import pytest
import torch
import yaml

import jaxcp
from jaxcp._errors import InputError, RunError
from jaxcp.eval.verify import verify
from jaxcp.hf.weights import named_arrays
from jaxcp.models.layers.moe import MoeConfig
from jaxcp.models.parsing import read_architecture
from jaxcp.ops import expert_parallel
from jaxcp.parallel.batch import Row
from jaxcp.train.config import load_config
from tests.cluster.test_plan import plan
from tests.hf.helpers import tiny_model
from tests.instruments.experts import routed
from tests.post_training.helpers import saved_model, train, write
from tests.training.helpers import column, make_stepper
from tests.training.test_dynamic import LENGTH
from tests.training.test_families import BATCH, assert_close
from tests.training.test_step import PLAIN_SGD

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@cache
def stepper(variant, *overrides):
    """Returns the variant's weights, and a function from weights to what a step takes off them, with its outcome."""
    model = jaxcp.hf.from_torch(tiny_model(variant))
    sizes = f"data={{seq_len: {LENGTH}, batch_size: 8}}", "parallel={context: 1, strategy: auto}"
    stepper, _ = make_stepper(PLAIN_SGD, *sizes, *overrides, architecture=model.architecture)

    def step(weights):
        state, _ = stepper.start(jax.device_put(weights, jax.tree.map(lambda x: x.sharding, stepper.sharded.shapes)))
        state, outcome = jax.device_get(stepper.step(state, stepper.layout.distribute(BATCH)))
        return jax.tree.map(np.subtract, weights, state.weights), outcome

    return jax.device_get(model.weights()), step


def assert_same_step(found, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), found[1].metrics, expected[1].metrics)
    jax.tree.map_with_path(lambda path, *both: assert_close(*both, str(path)), found[0], expected[0])


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["parallel={context: 4, expert: 2}"], marks=slow),
        # Four experts cannot be stored whole on eight devices, or on six.
        pytest.param(["parallel={fsdp: 2, context: 4, expert: 4}"], marks=exhaustive),
        pytest.param(["parallel={context: 6, expert: 2}", "train.microbatches=2"], marks=exhaustive),
        pytest.param(["parallel={fsdp: 2, context: 2, tensor: 2, expert: 4}", "train.remat=none"], marks=exhaustive),
        pytest.param(
            ["parallel={data: 2, context: 2, expert: 2, dynamic: true, tokens_per_device: 16}"], marks=exhaustive
        ),
        pytest.param(["parallel={context: 2, expert: 2}", "train.implementation=pallas"], marks=exhaustive),
    ],
    ids=" ".join,
)
def test_expert_parallelism_makes_one_devices_step_even_if_all_choose_alike(overrides):
    (weights, step), (_, alone) = stepper("gpt_oss", *overrides), stepper("gpt_oss")
    assert_same_step(step(weights), alone(weights))

    def favouring_two(path, x):
        return x + np.float32([0, 0, 12, 12]) if [step.key for step in path[-2:]] == ["gate", "bias"] else x

    lopsided = jax.tree.map_with_path(favouring_two, weights)
    assert_same_step(found := step(lopsided), alone(lopsided))
    assert not any(counts[..., :2].any() for counts in found[1].metrics.counts)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("gemma4", "parallel={pipeline: 2, tensor: 2, context: 2}"), marks=slow),
        pytest.param(("llama4", "parallel={fsdp: 2, context: 4, expert: 4, dynamic: true}"), marks=slow),
        pytest.param(("olmo3", "parallel={tensor: 2, context: 2}"), marks=exhaustive),
        pytest.param(("phi3", "parallel={context: 2, dynamic: true}"), marks=exhaustive),
        pytest.param(("smollm3", "parallel={context: 3, order: striped}"), marks=exhaustive),
        pytest.param(("llama4", "parallel={context: 4, order: zigzag}"), marks=exhaustive),
        pytest.param(("gemma4", "parallel={context: 4}", "train={remat: offload, mlp_tile: 7}"), marks=exhaustive),
        pytest.param(("gemma4_moe", "parallel={tensor: 2, context: 2, expert: 2}"), marks=exhaustive),
        pytest.param(("qwen3_moe", "parallel={pipeline: 2, context: 2, expert: 2}"), marks=exhaustive),
        pytest.param(("ministral3", "parallel={tensor: 2, context: 2, strategy: ring}"), marks=exhaustive),
    ],
    ids=" ".join,
)
def test_a_packed_step_on_a_mesh_is_transformers_on_each_document(case):
    (weights, step), oracle, total = stepper(*case), tiny_model(case[0]), 0
    for index in range(len(BATCH.tokens)):
        lengths = Row.of(BATCH, index).documents.tolist()
        row = (torch.tensor(x[index, : sum(lengths)]).long().split(lengths) for x in (BATCH.tokens, BATCH.targets))
        for tokens, targets in zip(*row, strict=True) if lengths else ():
            oracle(tokens[None, :1], use_cache=False)  # a dynamic RoPE forgets the last document's length
            logits = oracle(tokens[None], use_cache=False).logits[0]
            total += torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
    (loss := total / (BATCH.targets >= 0).sum()).backward()

    update, outcome = step(weights)
    assert outcome.loss == pytest.approx(loss.item(), rel=1e-5)
    by_name = dict(named_arrays(jaxcp.hf.from_torch(oracle).architecture, update, in_memory=True))
    for name, weight in oracle.named_parameters():
        assert_close(by_name[name], weight.grad.numpy(), name, 1e-4)


def test_even_routing_sends_little_more_than_the_routed_tokens():
    traffic, rows = routed(MoeConfig(16, 4, 8, 0, True), tokens=2048, devices=4, widest=64, tile=16)
    assert 1 < traffic <= 1.3 and 1 <= rows < 1.05


@pytest.mark.parametrize(
    ("model", "sizes", "message"),
    [
        ("llama", "context: 4, expert: 2", "parallel.expert=2 has no effect, since this model has no experts"),
        ("qwen3_next", "context: 4, expert: 8", "the model's 8 experts and .* = 4; use 1, 2 or 4"),
        ("qwen3_next", "context: 6, expert: 3", "use 1 or 2"),
    ],
)
def test_a_size_that_does_not_fit_names_those_that_do(model, sizes, message):
    with pytest.raises(InputError, match=message):
        make_stepper(f"parallel={{{sizes}}}", architecture=read_architecture(f"models/{model}_tiny.yaml"))


def test_plan_shares_out_the_experts():
    config = "configs/gpt_oss_20b_256k.yaml", "model.source=models/gpt_oss_20b.yaml", "parallel.expert=1"
    best = json.loads(plan(16, "--json", config=config).stdout)["layouts"][0]
    assert best["parallel"]["expert"] > 1 and f"parallel.expert={best['parallel']['expert']}" in best["overrides"]


@slow
def test_a_checkpoint_opens_with_any_expert_size(tmp_path):
    saved_model(tmp_path, "mixtral", num_hidden_layers=1)
    write(tmp_path / "data.jsonl", [{"input_ids": list(range(n, n + 50))} for n in (5, 90)])
    train(tmp_path, "parallel={context: 4, expert: 4}", "train.stop_after=1")
    resumed, alone = train(tmp_path), train(tmp_path, name="alone")
    np.testing.assert_allclose(column(resumed, "loss"), column(alone, "loss"), rtol=1e-5)


@slow
def test_verify_checks_top_k_routing_under_lora_and_sees_a_dropped_token(tmp_path, monkeypatch, request, capsys):
    sizes = jaxcp.hf.from_torch(tiny_model("mixtral", num_hidden_layers=1)).architecture.as_json()
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(sizes))
    overrides = "data.seq_len=45", "parallel={context: 2, expert: 2}", "lora={rank: 2, targets: [experts.up_proj]}"
    verify(config := load_config("configs/llama_cp4.yaml", [f"model.source={tmp_path}/model.yaml", *overrides]))
    assert "this layout matches one device" in capsys.readouterr().out

    request.addfinalizer(jax.clear_caches)
    monkeypatch.setattr(expert_parallel.lax, "pmax", lambda rounds, axes: 3)
    with pytest.raises(RunError, match="does not match one device"):
        verify(config)


@pytest.mark.parametrize(
    ("variant", "parallel", "remat"),
    [
        pytest.param("gpt_oss", "context: 2, tensor: 2, expert: 2", "products", marks=exhaustive),
        pytest.param("llama4", "context: 1, tensor: 2", "none", marks=exhaustive),
        pytest.param("gemma4_moe", "context: 2, expert: 2", "layer", marks=exhaustive),
    ],
)
def test_grouped_products_that_are_kept_match_one_device_under_lora(variant, parallel, remat, tmp_path, capsys):
    (tmp_path / "model.yaml").write_text(
        yaml.safe_dump(jaxcp.hf.from_torch(tiny_model(variant)).architecture.as_json())
    )
    lora = "lora={rank: 2, targets: [experts.up_proj, experts.down_proj]}"
    overrides = "data.seq_len=48", f"parallel={{{parallel}}}", f"train={{implementation: pallas, remat: {remat}}}", lora
    verify(load_config("configs/llama_cp4.yaml", [f"model.source={tmp_path}/model.yaml", *overrides]))
    assert "this layout matches one device" in capsys.readouterr().out
