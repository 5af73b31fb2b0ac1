"""The grouped products and expert parallelism, compiled for cards that are not there."""

import re

import jax
import pytest
from jax import lax

from jaxcp._arrays import with_zeros
from jaxcp.models.parsing import read_architecture
from jaxcp.ops import moe
from jaxcp.ops.grouped_matmul import GroupedCall, GroupedKernel, Groups, choose_grouped_kernel
from jaxcp.tools.absent import compile_for
from jaxcp.tools.plan import compile_step
from tests.grids import grid
from tests.instruments.absent import CARDS, absent_mesh
from tests.instruments.experts import RUNS, compile_run
from tests.instruments.launches import launches
from tests.instruments.usage import kernel_usage
from tests.training.helpers import make_stepper


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("card", "inputs", "outputs", "dtype"),
    grid(
        ["a100", "l4", "h100", "b200"],
        [(2048, 768, "bfloat16"), (2880, 2880, "bfloat16"), (2048, 768, "float32"), (40, 4, "bfloat16")],
        in_ci=[("h100", 2048, 768, "bfloat16"), ("l4", 2880, 2880, "bfloat16")],
    ),
)
def test_the_grouped_products_fit_and_use_no_atomics(card, inputs, outputs, dtype):
    mesh = absent_mesh(card)
    kernel = choose_grouped_kernel("auto", mesh.devices[0], GroupedCall(dtype, inputs, outputs))

    def both_passes(tile_experts, x, matrices):
        out, pull_back = jax.vjp(Groups(kernel, tile_experts).matmul, x, matrices)
        return pull_back(out)

    shapes = [((64,), "int32"), ((8192, inputs), dtype), ((16, inputs, outputs), dtype)]
    everywhere = jax.NamedSharding(mesh, jax.P())
    programs = kernel_usage(
        "pallas", mesh, both_passes, *(jax.ShapeDtypeStruct(*x, sharding=everywhere) for x in shapes)
    )
    assert len(programs) == 3
    for usage in programs:
        assert usage.spilled_bytes == 0 and usage.shared_bytes <= CARDS[card].shared_memory - 1024, usage
        assert "mma." in usage.ptx and not re.search(r"\s(atom|red)\.", usage.ptx)


@pytest.mark.slow
def test_a_layer_of_experts_is_eleven_launches_in_a_train_step():
    architecture = read_architecture("models/gpt_oss_20b.yaml").changed(
        vocab_size=256,
        pad_token_id=None,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=1,
        layer_types=["full_attention"],
    )
    overrides = "data.seq_len=1024", "train.dtype=bfloat16", "parallel={expert: 4, strategy: auto}", "train.remat=layer"
    stepper, _ = make_stepper(*overrides, architecture=architecture, devices=list(absent_mesh("h100", 4).devices))
    program = compile_step(stepper, 2, 1024).as_text()
    assert len(re.findall(r"custom-call\(.*jaxcp_grouped", program)) == 11
    assert "[8,128,192]" in program and "[32,128,192]" not in program


_SMALL = {"vocab_size": 256, "pad_token_id": None, "hidden_size": 384, "num_attention_heads": 4, "head_dim": 64}
_CHANGES = {
    "qwen3_30b_a3b": {"num_experts": 16, "moe_intermediate_size": 192},
    # A norm follows its experts, so the backward pass needs their output.
    "gemma4_26b_a4b": {"num_experts": 16, "moe_intermediate_size": 192, "num_key_value_heads": 4},
}


def launches_of_a_layer(model, remat, devices=1):
    """Compiles the step of one small layer, with 1,024 tokens on each device."""
    whole = read_architecture(f"models/{model}.yaml")
    architecture = whole.changed(**whole.keys_for_layers(whole.layers[:1]) | _SMALL | _CHANGES[model])
    parallel = f"parallel={{context: 1, fsdp: {devices}, expert: {devices}, strategy: auto}}"
    overrides = f"data={{seq_len: 1024, batch_size: {devices}}}", f"train={{dtype: bfloat16, remat: {remat}}}", parallel
    stepper, _ = make_stepper(*overrides, architecture=architecture, devices=list(absent_mesh("h100", devices).devices))
    return launches(compile_step(stepper, devices, 1024).as_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "remat", "rounds"),
    grid(
        _CHANGES,
        ["none", "products", "layer"],
        ["one", "several", "between devices"],
        in_ci=[("gemma4_26b_a4b", "products", "between devices")],
    ),
)
def test_only_layer_repeats_the_experts_products_and_only_once(model, remat, rounds, monkeypatch):
    if rounds == "several":
        monkeypatch.setattr(moe, "MOST_VALUES", 2**20)
    found = launches_of_a_layer(model, remat, devices=2 if rounds == "between devices" else 1)
    # A conditional holds the products of rounds that uneven routing adds, which keep nothing.
    products = [each for each in found if each.kernel_name.startswith("grouped") and "/cond/" not in each.source]
    repeated = 0 if remat != "layer" else 3 if model.startswith("gemma4") else 2
    assert len(products) == 9 + repeated


@pytest.mark.slow
@pytest.mark.every_jax
def test_a_routed_token_is_read_and_written_few_times_outside_the_products():
    found = launches_of_a_layer("qwen3_30b_a3b", "products")
    rows = 128 * GroupedKernel().most_tiles(1024 * 8, 16)
    others = [each for each in found if each.kind == "other"]

    def arrays(width):
        shapes = [shape for each in others for shape in (*each.operands, *each.results)]
        return [shape.dtype for shape in shapes if shape.size == rows * width]

    # The tokens are gathered in both passes, and so is the output's gradient. Three products' results are summed.
    assert arrays(384) == 6 * ["bf16"]
    # The activation reads two arrays and writes one. Its backward pass reads three and writes three.
    assert arrays(192) == 9 * ["bf16"]
    assert sum(each.kernel_name.startswith("grouped") for each in found) == 9
    assert not [each.source for each in found if "rematted" in each.source and re.search("sort|top_k", each.source)]


def test_the_zeros_of_unrolled_layers_are_not_held_at_once():
    def layers(x):
        for _ in range(4):
            x, zeros = with_zeros(x, jax.ShapeDtypeStruct((1024, *x.shape), x.dtype))
            x = lax.fori_loop(0, x[0], lambda turn, rows, x=x: rows.at[turn].set(x + turn), zeros).sum(0)
        return x

    mesh = absent_mesh("h100")
    x = jax.ShapeDtypeStruct((1024,), "int32", sharding=jax.NamedSharding(mesh, jax.P()))
    assert compile_for(mesh, layers, x).memory_analysis().temp_size_in_bytes < 1.5 * 4 * 1024**2


@pytest.mark.parametrize(("name", "experts"), grid(zip(RUNS, [16, 4], strict=True)))
def test_256k_tokens_fit_eight_h100s(name, experts):
    compiled = compile_run(name)
    assert (compiled.gib <= 72, compiled.most_experts, 1 < compiled.flops <= 1.3) == (True, experts, True), compiled
