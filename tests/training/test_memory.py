"""The options that trade time for memory never change the step, and a host that is too small is refused."""

import os
from functools import partial

import jax
import numpy as np
import pytest

from jaxcp._errors import InputError
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel.layout import Layout
from jaxcp.runs.checksums import checksum
from jaxcp.train import host_memory
from jaxcp.train.config import TrainConfig
from tests.post_training.helpers import random_pairs, saved_model, train, write
from tests.training import test_step
from tests.training.helpers import column, make_stepper
from tests.training.test_experts import assert_same_step, stepper
from tests.training.test_step import BATCHES, assert_is_plain_step, with_uneven_targets

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
ALL = "train={head_tile: 1, mlp_tile: 7, remat: offload_inputs}"


@pytest.mark.parametrize(
    "overrides",
    [
        ("parallel={fsdp: 2, context: 2, strategy: ulysses}", ALL, "train.head_tile=2"),
        pytest.param(
            ("parallel={fsdp: 2, tensor: 2, context: 2}", ALL, "train.prefetch_weights=false"), marks=exhaustive
        ),
        *(
            pytest.param(("parallel={fsdp: 2, context: 2}", f"train={{{option}}}"), marks=exhaustive)
            for option in [
                *("head_tile: 1", "head_tile: 2", "head_tile: 4", "head_tile: 1, remat: none", "mlp_tile: 7"),
                *("remat: offload", "remat: offload_inputs", "prefetch_weights: false", "prefetch_weights: true"),
            ]
        ),
        pytest.param(("parallel={pipeline: 2, fsdp: 2, context: 2}", ALL), marks=exhaustive),
        pytest.param(("parallel={fsdp: 2, context: 2, dynamic: true, tokens_per_device: 16}", ALL), marks=exhaustive),
    ],
    ids=" ".join,
)
def test_each_option_gives_the_plain_models_loss_and_gradients(overrides):
    assert_is_plain_step((1, 1, *overrides), with_uneven_targets(BATCHES.read(1)))


@pytest.mark.parametrize(
    "overrides",
    [
        ("parallel={fsdp: 2, context: 2}", "train.remat=products"),
        pytest.param(("parallel={data: 2, context: 1}", "train.remat=none"), marks=slow),
        pytest.param(("parallel={pipeline: 2, fsdp: 2, tensor: 2}", "train.remat=none"), marks=exhaustive),
        pytest.param(("parallel={context: 2}", "train={remat: products, head_tile: 1, mlp_tile: 7}"), marks=exhaustive),
    ],
    ids=" ".join,
)
def test_layers_that_are_unrolled_as_on_a_gpu_give_the_plain_models_loss_and_gradients(overrides, monkeypatch):
    monkeypatch.setattr(Layout, "unrolls_layers", True)
    monkeypatch.setattr(test_step, "stepper_on", test_step.stepper_on.__wrapped__)  # no other test may share these
    assert_is_plain_step((1, 1, *overrides), with_uneven_targets(BATCHES.read(1)))


@pytest.mark.parametrize(
    ("variant", "mesh"),
    [
        pytest.param("gpt_oss", "fsdp: 2, context: 2, expert: 2", marks=exhaustive),
        pytest.param("deepseek_v3", "fsdp: 2, context: 2, strategy: latent_ring", marks=exhaustive),
        pytest.param("olmo3", "fsdp: 2, tensor: 2", marks=exhaustive),
        pytest.param("llama4", "fsdp: 2, context: 2", marks=exhaustive),
        pytest.param("qwen3_moe", "fsdp: 2, tensor: 2", marks=exhaustive),
        pytest.param("gpt2", "tensor: 2, context: 2", marks=exhaustive),
    ],
)
def test_all_options_together_give_each_kind_of_layer_one_devices_step(variant, mesh):
    (weights, step), (_, alone) = stepper(variant, f"parallel={{{mesh}}}", ALL), stepper(variant)
    assert_same_step(step(weights), alone(weights))


@exhaustive
def test_all_options_together_change_gemma_4s_step_only_by_rounding():
    """Its attention has no scale, so with norms near 1 the weights' last bit already moves a gradient by over 1e-5."""
    (weights, step), (_, alone) = stepper("gemma4", "parallel={fsdp: 2, context: 2}", ALL), stepper("gemma4")

    def gap(found, expected):
        gaps = jax.tree.map(lambda x, y: np.abs(x - y).max() / max(0.1, np.abs(y).max()), found[0], expected[0])
        return max(jax.tree.leaves(gaps))

    last_bit = gap(alone(jax.tree.map(lambda x: np.nextafter(x, np.float32(np.inf)), weights)), alone(weights))
    assert gap(step(weights), alone(weights)) < 2 * last_bit < 1e-4

    def with_the_usual_scale(path, x):
        return x / np.float32(np.sqrt(x.shape[-1])) if path[-2].key == "q_norm" else x

    scaled = jax.tree.map_with_path(with_the_usual_scale, weights)
    assert_same_step(step(scaled), alone(scaled))


@exhaustive
def test_a_run_of_dpo_with_lora_resumes_with_the_options_on_or_off(tmp_path):
    saved_model(tmp_path)
    write(tmp_path / "data.jsonl", random_pairs())
    run = "objective.name=dpo", "lora={rank: 2, alpha: 8}", "optimizer={name: adamw, epsilon: 0.01}", "train.steps=4"
    train(tmp_path, *run, "train.stop_after=1")
    for stop in (2, 3):
        train(tmp_path, *run, ALL, "train.offload_optimizer=true", "parallel.fsdp=2", f"train.stop_after={stop}")
    resumed, alone = train(tmp_path, *run), train(tmp_path, *run, name="alone")
    assert alone[-1]["loss"] < 0.9 * alone[0]["loss"]
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(resumed, name), column(alone, name), rtol=1e-5)


@slow
def test_an_offloaded_optimizer_stays_on_the_host_and_has_the_same_state_and_checksums():
    def after_a_step(*overrides):
        stepper, _ = make_stepper("parallel.context=1", "data={seq_len: 61, batch_size: 8}", *overrides)
        return stepper, stepper.step(stepper.start()[0], stepper.layout.distribute(BATCHES.read(1)))[0]

    (stepper, state), (_, plain) = after_a_step("train.offload_optimizer=true"), after_a_step()
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state.optimizer) if x.ndim} == {"pinned_host"}
    assert host_memory.on_host(stepper, 8) == 2 * sum(x.nbytes for x in jax.tree.leaves(state.weights))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-12), state, plain)
    assert [*map(checksum, state)] == [*map(checksum, jax.device_get(state))]


def test_an_optimizer_with_nothing_to_offload_is_refused():
    with pytest.raises(InputError, match="offload_optimizer=true has no effect, since sgd keeps no moments"):
        make_stepper("train.offload_optimizer=true", "optimizer.name=sgd")


@pytest.mark.parametrize(
    ("remat", "gib", "limit"),
    [("offload_inputs", 2048, "230"), ("offload", 256, "28"), ("layer", 2048, "230"), ("layer", 256, None)],
)
def test_each_card_gets_an_equal_share_of_the_host(monkeypatch, remat, gib, limit):
    monkeypatch.setattr(host_memory, "machine_memory", lambda: gib * 2**30)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"})
    host_memory.set_xlas_limit(TrainConfig(steps=1, remat=remat))
    assert os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB") == limit


@pytest.mark.parametrize(("remat", "gib"), [("offload_inputs", 192), ("offload", 384), ("full", 0)])
def test_the_hosts_memory_is_counted_for_all_its_devices(monkeypatch, remat, gib):
    sizes = "data={seq_len: 6291456, batch_size: 1}", "parallel={context: 8, strategy: auto}", "train.dtype=bfloat16"
    stepper, _ = make_stepper(*sizes, f"train.remat={remat}", architecture=read_architecture("models/llama3_8b.yaml"))
    assert host_memory.on_host(stepper, 1) == gib * 2**30

    # A save copies the weights and two moments, in float32.
    assert host_memory.during_a_save(stepper, 8) == pytest.approx(12 * 8_030_261_248)

    def check(machine_gib):
        monkeypatch.setattr(host_memory, "machine_memory", lambda: int(machine_gib * 2**30))
        host_memory.check_host_memory(stepper, 1, ["here"])

    check(gib / 192 * 1.8 * 1024)
    if gib:
        with pytest.raises(InputError, match=f"keep {8 * gib + 89.7:,.1f} GiB on the host during a save"):
            check(9 * gib)
        monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(gib + 3))
        with pytest.raises(InputError, match=f"LIMIT_GB={gib + 3} is below the {gib + 11.2} GiB that each device"):
            check(4096)


def test_a_save_takes_one_replica_of_the_weights_and_all_replicas_of_offloaded_moments():
    stepper, _ = make_stepper("parallel={data: 4, context: 1}", "data.batch_size=4", "train.offload_optimizer=true")
    weights = sum(4 * x.size for x in jax.tree.leaves(stepper.abstract_state.weights))
    assert host_memory.during_a_save(stepper, 4) == pytest.approx((1 + 4 * 2) * weights, abs=16)


def test_a_run_that_the_host_cannot_hold_is_refused_before_it_writes_anything(tmp_path, monkeypatch):
    saved_model(tmp_path)
    write(tmp_path / "data.jsonl", [{"input_ids": list(range(5, 55))}])
    monkeypatch.setattr(host_memory, "machine_memory", lambda: 1000)
    with pytest.raises(InputError, match=r"with train.remat=offload, .* set train.remat=offload_inputs, set train"):
        train(tmp_path, "train.remat=offload")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("tile", "tensor", "sizes"), [(3, 1, "1, 2 or 4"), (4, 2, "1 or 2")])
def test_a_tile_of_heads_that_does_not_fit_names_those_that_do(tile, tensor, sizes):
    with pytest.raises(InputError, match=f"train.head_tile={tile} must divide .*; use {sizes}"):
        make_stepper(f"train.head_tile={tile}", f"parallel.tensor={tensor}")
