import re

import pytest

from benchmarks.cards import absent_devices
from benchmarks.full_size import compile_step
from benchmarks.schedule import exchanges
from jaxcp.models.families import read_architecture
from jaxcp.models.llama import Llama
from tests.training.helpers import SIZES, make_trainer

WIDE = Llama(**SIZES | {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 4096})


@pytest.mark.parametrize(
    ("architecture", "length", "dtype"),
    [
        (read_architecture("models/llama_tiny.yaml"), 1024, "float32"),
        pytest.param(WIDE, 131_072, "bfloat16", marks=pytest.mark.slow),
    ],
    ids=["the main job", "128K tokens"],
)
def test_the_train_step_compiles_for_four_h100s(architecture, length, dtype):
    overrides = f"data.seq_len={length}", f"train.dtype={dtype}"
    trainer, mesh = make_trainer(*overrides, architecture=architecture, devices=absent_devices("h100", 4))
    program = compile_step(trainer, mesh, 2, length).as_text()

    assert all(f"jaxcp_{name}" in program for name in ("forward", "query_gradient", "key_gradients"))
    gathered = re.findall(r"= (.*) all-gather", program)  # weights may be, but no row of tokens
    assert not any(re.search(rf"\b{length}\b", shapes) for shapes in gathered)
    of_keys = [exchange for exchange in exchanges(program) if exchange.name == "keys"]
    assert {exchange.is_backward for exchange in of_keys} == {False, True}
    assert all(exchange.spans_kernel for exchange in of_keys)
