"""XLA says nothing if a product misses cuBLASLt's FP8 call, so these tests look for that call in the program."""

import jax
import jax.numpy as jnp
import pytest

from jaxcp.models.families.llama import Llama
from jaxcp.ops.linear_fp8 import project_in_fp8
from jaxcp.tools.absent import compile_for
from jaxcp.tools.plan import compile_step
from tests.grids import grid
from tests.instruments.absent import absent_mesh
from tests.instruments.launches import launches
from tests.training.helpers import SIZES, make_stepper

FP8_CALL = 'custom_call_target="__cublas$lt$matmul$f8"'
TOKENS = 512


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("devices", "dtype", "tokens", "inputs", "outputs"),
    grid(
        [1, 2],
        ["bfloat16", "float32", "float16"],
        [(512, 256, 384), (61, 40, 23), (1, 256, 384)],
        quick=[(2, "bfloat16", 512, 256, 384), (1, "float32", 61, 40, 23)],
        in_ci=[(2, "float16", 61, 40, 23)],
    ),
)
def test_all_three_products_are_fp8_calls(devices, dtype, tokens, inputs, outputs):
    """A program for several devices takes other passes through XLA."""
    mesh = absent_mesh("h100", devices)
    rows = jax.P("sequence")

    @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    def both_passes(x, kernel, dy):
        y, pull_back = jax.vjp(project_in_fp8, x, kernel)
        return y, pull_back(dy)

    shapes = (2 * devices, tokens, inputs), (devices * inputs, outputs), (2 * devices, tokens, outputs)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=jax.NamedSharding(mesh, rows)) for shape in shapes]
    assert compile_for(mesh, both_passes, *arrays).as_text().count(FP8_CALL) == 3


@pytest.mark.parametrize(
    ("overrides", "devices", "passes"),
    [
        pytest.param("train.remat=products", 1, 3, marks=[pytest.mark.slow, pytest.mark.every_jax]),
        pytest.param("train.remat=products lora.rank=8", 1, 2, marks=pytest.mark.slow),
        pytest.param("train.remat=none parallel.fsdp=2", 2, 3, marks=pytest.mark.exhaustive),
        pytest.param("train.remat=products parallel.tensor=2", 2, 3, marks=pytest.mark.exhaustive),
    ],
)
def test_every_linear_layer_of_a_train_step_takes_them(overrides, devices, passes):
    """XLA may merge two products that share an operand, so the test counts FLOPs. The layers have biases."""
    width, size, layers = 256, 384, 2
    biases = {"attention_bias": True, "mlp_bias": True}
    architecture = Llama(**SIZES | biases | {"hidden_size": width, "intermediate_size": size})
    settings = f"data.seq_len={TOKENS}", "parallel.context=1", "train={dtype: bfloat16, quantize_linear: fp8}"
    cards = list(absent_mesh("h100", devices).devices)
    stepper, _ = make_stepper(*settings, *overrides.split(), architecture=architecture, devices=cards)
    program = compile_step(stepper, 2, TOKENS).as_text()
    products = [each for each in launches(program) if each.flops and each.operands[0].dtype.startswith("f8")]
    assert len(products) == program.count(FP8_CALL)

    qkv = 2 * width * width
    weights = passes * layers * (qkv + width * width + 3 * width * size)
    if "lora" in overrides:  # nothing needs the gradient of the first layer's input
        weights -= qkv
    assert sum(each.runs * each.flops for each in products) == 2 * (2 * TOKENS) * weights // devices
