import re
from collections import Counter
from pathlib import Path

import jax
import pytest

from jaxcp.models.execution import Execution
from jaxcp.models.families.gemma4 import Gemma4
from jaxcp.models.families.llama import Llama
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.parallel.sharding import placed
from jaxcp.runtime.model import LanguageModel
from jaxcp.tools.absent import compile_for
from jaxcp.tools.plan import compile_step
from tests.grids import grid
from tests.instruments.absent import absent_mesh
from tests.instruments.long_rows import CASES, MILLION, temporary_gib
from tests.instruments.overlap import exchanges, kernel_calls, weight_transfers
from tests.instruments.step_memory import compile_run, whole_rows_gathered
from tests.training.helpers import SIZES, make_stepper

WIDE = Llama(**SIZES | {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 4096})
TINY = read_architecture("models/llama_tiny.yaml")


@pytest.mark.parametrize(
    ("architecture", "length", "dtype"),
    [
        pytest.param(TINY, 1024, "auto", id="the main job", marks=pytest.mark.every_jax),
        pytest.param(TINY, 1024, "float32", id="the main job in float32", marks=pytest.mark.exhaustive),
        pytest.param(WIDE, 131_072, "bfloat16", id="128K tokens", marks=pytest.mark.exhaustive),
    ],
)
def test_the_train_step_compiles_for_four_h100s(architecture, length, dtype):
    overrides = f"data.seq_len={length}", f"train.dtype={dtype}"
    stepper, _ = make_stepper(*overrides, architecture=architecture, devices=list(absent_mesh("h100", 4).devices))
    program = compile_step(stepper, 2, length).as_text()

    # These layers fit with no remat, so they are unrolled. The ring of four has no loop left, or one turn of it.
    calls = Counter(re.search(r"jaxcp_([a-z_]+)", line)[1] for line in kernel_calls(program))
    backward = ["query_gradient", "key_gradients"] if dtype == "float32" else ["all_gradients"]
    assert calls == dict.fromkeys(["forward", *backward], 4 * architecture.num_hidden_layers)
    assert ("mosaic_gpu" in program) == (dtype != "float32")
    assert not whole_rows_gathered(program, length)
    kv_hops = [exchange for exchange in exchanges(program) if exchange.name == "keys"]
    assert {exchange.is_backward for exchange in kv_hops} == {False, True}
    assert all(exchange.spans_kernel for exchange in kv_hops)


@pytest.mark.exhaustive
def test_gemma_4s_window_layers_and_its_global_layers_take_mosaic():
    kinds = ["sliding_attention", "full_attention"]
    gemma = Gemma4(**SIZES, layer_types=kinds, hidden_size_per_layer_input=0)
    overrides = "parallel.context=1", "train.dtype=bfloat16"
    stepper, _ = make_stepper(*overrides, architecture=gemma, devices=list(absent_mesh("h100").devices))
    calls = kernel_calls(compile_step(stepper, 2, 1024).as_text())
    # A call's first result in bfloat16 has the head dim of its layer as its last axis.
    found = {(int(re.search(r"bf16\[[\d,]*,(\d+)\]", line)[1]), "mosaic_gpu" in line) for line in calls}
    assert found == {(256, True), (512, True)}


@pytest.mark.slow
@pytest.mark.every_jax
def test_dynamic_groups_swap_beside_the_kernel():
    overrides = "data.seq_len=131072", "train.dtype=bfloat16", "parallel.dynamic=true"
    stepper, _ = make_stepper(*overrides, architecture=WIDE, devices=list(absent_mesh("h100", 4).devices))
    found = exchanges(compile_step(stepper, 2, 131_072).as_text())
    hidden = {(exchange.name, exchange.is_backward, exchange.spans_kernel) for exchange in found}
    assert hidden == {("keys", False, True), ("block", True, True), ("sums", True, True), ("home", True, False)}


@pytest.mark.slow
@pytest.mark.every_jax
def test_a_loaded_models_gradient_compiles_with_the_trainers_kernels():
    mesh = jax.sharding.Mesh(absent_mesh("h100", 4).devices.reshape(2, 2), ("x", "y"))
    parallelism = Parallelism(mesh, ("y",), execution=Execution(strategy="ring"))
    blank = LanguageModel.blank(TINY, "bfloat16", parallelism=parallelism)
    model = blank.with_weights(placed(blank, mesh, axes=parallelism.axes_of(mesh, TINY)))
    tokens = jax.ShapeDtypeStruct((2, 4096), "int32", sharding=jax.NamedSharding(mesh, jax.P("x", "y")))
    program = compile_for(mesh, jax.grad(lambda model, x: model.log_probs(x).sum()), model, tokens).as_text()
    calls = Counter(re.search(r"jaxcp_([a-z_]+)", line)[1] for line in kernel_calls(program))
    assert calls == {"forward": 2, "all_gradients": 2}


def test_a_gather_of_whole_rows_would_be_seen():
    mesh = absent_mesh("h100", 4)
    rows = jax.ShapeDtypeStruct((1, 4096, 8), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P(None, "sequence")))
    program = compile_for(
        mesh, jax.jit(lambda x: 2 * x, out_shardings=jax.NamedSharding(mesh, jax.P())), rows
    ).as_text()
    assert whole_rows_gathered(program, 4096)


@pytest.mark.parametrize("strategy", grid(["ring", "auto"], in_ci=["ring"]))
def test_at_128k_tokens_the_weights_and_the_keys_travel_beside_the_computation(strategy):
    program = compile_run("llama3_8b_128k", "llama3_8b", f"parallel.strategy={strategy}").program
    expected = [("all-gather", False, True), ("all-gather", True, True), ("reduce-scatter", True, True)]
    assert sorted(weight_transfers(program)) == expected
    kv_hops = {(each.is_backward, each.spans_kernel) for each in exchanges(program) if each.name == "keys"}
    assert kv_hops == ({(False, True), (True, True)} if strategy == "ring" else set())


@pytest.mark.slow
def test_unrolled_layers_stack_no_activations_and_their_weights_travel_beside_the_computation():
    overrides = "data.seq_len=16384", "train.dtype=bfloat16", "train.remat=products", "parallel.context=2"
    three_layers = WIDE.changed(num_hidden_layers=3)
    stepper, _ = make_stepper(*overrides, architecture=three_layers, devices=list(absent_mesh("h100", 2).devices))
    program = compile_step(stepper, 2, 16_384).as_text()
    assert "bf16[2,8192,4096]" in program
    assert "bf16[3,2,8192," not in program
    # Only the first gather of each pass and the last reduce-scatter have no layer to run beside.
    hidden = Counter(each[:2] for each in weight_transfers(program, only_in_loops=False) if each.spans_compute)
    assert min(hidden["all-gather", False], hidden["all-gather", True], hidden["reduce-scatter", True]) >= 2


@pytest.mark.exhaustive
def test_without_the_prefetch_some_weights_are_waited_for():
    program = compile_run("llama3_8b_128k", "llama3_8b", "train.prefetch_weights=false").program
    assert not all(transfer.spans_compute for transfer in weight_transfers(program))


# For each config, the most GiB on a card, and the GiB on the host. By default JAX takes 75% of a card, or 55.8 GiB.
LIMITS = {"128k": (55.8, 0), "1m": (55.8, 0), "6m": (72, 192), "lora_512k": (72, 128)}
# The README gives these figures, in whole GiB. They are those of JAX 0.10, which its commands install on Python 3.11.
PUBLISHED_GIB = {"6m": 70.9, "lora_512k": 54.3}


@pytest.mark.parametrize("name", PUBLISHED_GIB)
def test_the_readme_gives_the_figures_that_are_guarded(name):
    length = name.removeprefix("lora_").upper()
    assert re.search(rf"{length} tokens, in {PUBLISHED_GIB[name]:.0f} GiB", Path("README.md").read_text("utf-8"))


@pytest.mark.parametrize("name", grid(LIMITS, in_ci=PUBLISHED_GIB))
def test_llama_3_8b_fits_cards_of_80_gb_as_plan_says(name, capfd):
    """The model has all its layers. They are one scan, so they compile as one."""
    most_gib, host_gib = LIMITS[name]
    compiled = compile_run(f"llama3_8b_{name}", "llama3_8b")
    gib = compiled.state_gib + compiled.temporary_gib
    assert gib <= most_gib
    if name in PUBLISHED_GIB and jax.__version_info__ < (0, 11):
        assert round(gib, 1) <= PUBLISHED_GIB[name]
    assert compiled.estimated_gib == pytest.approx(gib, rel=0.15)
    assert compiled.host_gib == pytest.approx(host_gib, rel=0.01)
    assert not compiled.whole_rows_gathered
    assert "rematerialization" not in capfd.readouterr().err.lower()


@pytest.mark.parametrize("case", grid(CASES))
def test_ten_times_the_length_takes_at_most_eleven_times_the_memory(case):
    assert 8 < temporary_gib(case, 10 * MILLION) / temporary_gib(case, MILLION) <= 11
