"""With a key, the samples are the same on any mesh, with any options, and in any number of processes."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxcp
from jaxcp.generation import Answer
from tests.generation.helpers import assert_uncached, oracle_of, prompts_of
from tests.grids import grid
from tests.hf.helpers import VARIANTS
from tests.hf.test_runtime import mesh_with
from tests.training.test_hosts import free_address

PROMPTS = prompts_of(19, 1, 7)  # no mesh here divides them evenly
NEW_TOKENS = 12


def sample(model, prompts=PROMPTS):
    answers = model.generate(prompts, NEW_TOKENS, temperature=0.7, key=jax.random.key(5), stop_tokens=[], samples=3)
    assert [len(answer.tokens) for answer in answers] == [NEW_TOKENS] * 3 * len(prompts)
    return answers


def check(oracle, answers, prompts=PROMPTS):
    assert_uncached(oracle, prompts, answers, temperature=0.7, seed=5)


@pytest.mark.parametrize("variant", grid(VARIANTS, in_ci=["llama2"]))
def test_every_family_with_its_rows_heads_and_sequence_split(variant):
    oracle = oracle_of(variant)
    tensor = 1 if variant == "gemma" else 2  # it has one KV head
    model = jaxcp.hf.from_torch(oracle, mesh=mesh_with(z=2, fsdp=2, y=tensor), axis="z", tensor_axis="y")
    check(oracle, sample(model))


OPTIONS = {
    "data": ("mistral", {"data": 4, "sequence": 1}, {}),
    "tensor": ("gpt2", {"tensor": 4, "sequence": 1}, {}),
    "experts": ("mixtral", {"fsdp": 2, "sequence": 2}, {"expert": 4, "strategy": "all_gather", "remat": "full"}),
    "tiles": ("olmo3", {"model": 2, "sequence": 2}, {"head_tile": 1, "mlp_tile": 5, "strategy": "ulysses"}),
    "offload": ("llama3", {"sequence": 3}, {"remat": "offload", "strategy": "ring"}),
    "two axes": ("mistral", {"b": 2, "a": 2}, {"axis": ("a", "b"), "strategy": "hierarchical", "ulysses_size": 2}),
    "latent": ("deepseek_v3", {"sequence": 2, "pipeline": 2}, {"strategy": "latent_ring", "expert": 2}),
    "odd tensor axis": ("llama2", {"tensor": 3, "sequence": 1}, {"prefetch_weights": False}),
    "pallas": ("llama3", {"sequence": 2}, {"implementation": "pallas"}),
    "narrow gradients": ("llama3", {"sequence": 2}, {"gradient_dtype": "bfloat16"}),
}


@pytest.mark.parametrize("name", grid(OPTIONS))
def test_no_option_changes_the_samples(name):
    variant, sizes, options = OPTIONS[name]
    oracle = oracle_of(variant)
    check(oracle, sample(jaxcp.hf.from_torch(oracle, mesh=mesh_with(**sizes), **options)))


@pytest.mark.parametrize(("axes", "place"), grid(["Auto", "Explicit"], ["argument", "context", "later context"]))
def test_the_mesh_may_be_explicit_and_may_come_from_the_context(axes, place):
    oracle = oracle_of("mistral")
    mesh = mesh_with(AxisType[axes], data=2, sequence=2)
    with jax.set_mesh(mesh) if place == "context" else contextlib.nullcontext():
        model = jaxcp.hf.from_torch(oracle, mesh=mesh if place == "argument" else None)
    with contextlib.nullcontext() if place == "argument" else jax.set_mesh(mesh):
        answers = sample(model)
    check(oracle, answers)


@pytest.mark.slow
def test_the_first_calls_explicit_mesh_stays_out_of_what_later_calls_share():
    oracle = oracle_of("llama3", num_hidden_layers=1, intermediate_size=24)  # no other test has these sizes
    model = jaxcp.hf.from_torch(oracle)
    with jax.set_mesh(mesh_with(AxisType.Explicit, sequence=2)):
        check(oracle, sample(model, PROMPTS[:1]), PROMPTS[:1])
    check(oracle, sample(model, PROMPTS[:1]), PROMPTS[:1])


def test_neither_a_call_nor_its_progress_depends_on_a_mesh_in_context():
    """No other test has these sizes, so their shapes are first made under the explicit mesh."""
    oracle = oracle_of("mistral", num_hidden_layers=1, vocab_size=301)
    model = jaxcp.hf.from_torch(oracle, mesh=mesh_with(sequence=2))
    elsewhere = jax.device_put(1, jax.devices()[-1])
    with jax.set_mesh(mesh_with(AxisType.Explicit, x=3)):
        answers = model.generate(PROMPTS, 4, temperature=0, progress=lambda done, _: elsewhere + done)
    assert_uncached(oracle, PROMPTS, answers)


@pytest.mark.parametrize("variant", grid(["qwen2", "gpt2", "deepseek_v3", "qwen3_next", "gpt_oss"], in_ci=["qwen2"]))
def test_adapters_count_as_if_they_were_merged(variant):
    mesh = mesh_with(AxisType.Explicit, sequence=2, tensor=2)
    model = jaxcp.hf.from_torch(oracle_of(variant), mesh=mesh, lora={"rank": 2})
    rng = np.random.default_rng(0)
    adapters = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(np.float32), model.trained_weights())
    model = model.with_weights(adapters)
    answers = sample(model)
    merged = jaxcp.hf.to_torch(model)
    merged.set_attn_implementation("eager")
    check(merged, answers)
    with pytest.raises(AssertionError):
        check(oracle_of(variant), answers)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["mistral", "qwen3_5"])
def test_a_long_prompt_takes_over_the_idle_row_axes(variant, monkeypatch):
    monkeypatch.setattr("jaxcp.generation.batches._WORTH_SPLITTING", 8)
    oracle = oracle_of(variant)
    prompts = prompts_of(100)
    check(oracle, sample(jaxcp.hf.from_torch(oracle, mesh=mesh_with(sequence=2, data=2)), prompts), prompts)


HOST = """
import json, sys, jax
from jaxcp._compat import keep_cpu_collectives_on

folder, address, host, prompts = sys.argv[1], sys.argv[2], int(sys.argv[3]), json.loads(sys.argv[4])
jax.config.update("jax_num_cpu_devices", 2)
keep_cpu_collectives_on("127.0.0.1")
jax.distributed.initialize(address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address)

import jaxcp

mesh = jax.make_mesh((2, 2), sys.argv[5].split())
model = jaxcp.hf.load(folder, mesh)
options = {"temperature": 0.7, "stop_tokens": [], "samples": 3}
with jax.set_mesh(mesh):
    key = jax.jit(lambda: jax.random.key(5), out_shardings=jax.P())()
assert not key.is_fully_addressable
try:
    model.generate([] if host else prompts, 12, key=key, **options)
except ValueError as error:
    refusal = str(error)
print(json.dumps([refusal, model.generate(prompts, 12, key=key, **options), model.generate(prompts, 12, **options)]))
"""


@pytest.mark.parametrize("axes", grid(["sequence data", "data sequence"], in_ci=["sequence data"]))
def test_two_processes_both_get_all_answers_and_must_make_the_same_call(tmp_path, axes):
    """The first axis spans the processes."""
    oracle = oracle_of("llama3", num_hidden_layers=1)
    oracle.save_pretrained(tmp_path)
    command = sys.executable, "-c", HOST, tmp_path, free_address()
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([*command, host, json.dumps(PROMPTS), axes], **options) for host in "01"]
    try:
        first, second = (json.loads(host.communicate(timeout=500)[0].splitlines()[-1]) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert first == second
    refusal, with_key, without_key = first
    assert "process 1 called generate with other arguments than process 0" in refusal
    check(oracle, [Answer(*answer) for answer in with_key])
    assert len(with_key) == len(without_key) == 9 and with_key != without_key
