"""The grouped products and expert parallelism, compiled for cards that are not there."""

import re

import jax
import pytest

from jaxcp.models.parsing import read_architecture
from jaxcp.ops.grouped_matmul import GroupedCall, Groups, choose_grouped_kernel
from jaxcp.tools.plan import compile_step
from tests.grids import grid
from tests.instruments.absent import CARDS, absent_mesh
from tests.instruments.experts import RUNS, compile_run
from tests.instruments.usage import kernel_usage
from tests.training.helpers import make_trainer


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
    trainer, _ = make_trainer(*overrides, architecture=architecture, devices=list(absent_mesh("h100", 4).devices))
    program = compile_step(trainer, 2, 1024).as_text()
    assert len(re.findall(r"custom-call\(.*jaxcp_grouped", program)) == 11
    assert "[8,128,192]" in program and "[32,128,192]" not in program


@pytest.mark.parametrize(("name", "experts"), grid(zip(RUNS, [16, 4], strict=True)))
def test_256k_tokens_fit_eight_h100s(name, experts):
    compiled = compile_run(name)
    assert (compiled.gib <= 72, compiled.most_experts, 1 < compiled.flops <= 1.3) == (True, experts, True), compiled
