"""The memory of a model's step by the compiler's count, beside the estimate of `jaxcp plan`."""

import re
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxcp.models.context_extension import rescaled
from jaxcp.models.decoder import Decoder
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.hardware import CARDS
from jaxcp.parallel.sharding import AXES
from jaxcp.runtime.model import LanguageModel
from jaxcp.tools.estimate import Estimate
from jaxcp.tools.plan import compile_step, memory_of, stepper_for
from jaxcp.train.config import load_config, with_dtype_for
from jaxcp.train.memory import Memory


class Compiled(NamedTuple):
    strategy: str
    state_gib: float
    temporary_gib: float
    host_gib: float
    estimated_gib: float  # by `jaxcp plan`
    program: str
    whole_rows_gathered: list[str]  # the shapes of all-gathers that have an axis as long as a row


def whole_rows_gathered(program: str, length: int) -> list[str]:
    """Of floats. Ulysses gathers the tokens' labels, which are two integers each."""
    results = re.findall(r"= (.*) all-gather(?:-start)?\(", program)
    shapes = (shape for result in results for shape in re.findall(r"\bb?f\d+\[[\d,]+\]", result))
    return [shape for shape in shapes if str(length) in re.split(r"[][,]", shape)]


def compile_run(name: str, sizes: str, *overrides: str) -> Compiled:
    config = with_dtype_for(load_config(f"configs/{name}.yaml", overrides), CARDS["h100"].device)
    stepper = stepper_for(config, rescaled(read_architecture(f"models/{sizes}.yaml"), config.model), CARDS["h100"])
    compiled = compile_step(stepper, config.data.batch_size, config.data.seq_len)
    estimate = Estimate(config, stepper.counts, CARDS["h100"], 8, stepper.layout.mesh.abstract_mesh)
    estimated, program = estimate.memory().gib, compiled.as_text()
    gib = (size / 2**30 for size in (*memory_of(compiled), compiled.memory_analysis().host_temp_size_in_bytes))
    gathered = whole_rows_gathered(program, config.data.seq_len)
    return Compiled(stepper.layout.describe_strategy(), *gib, estimated, program, gathered)


def estimate_of(sizes: str, length: int, rows: int, parallel: str, train: str, lora: str = "null") -> Estimate:
    overrides = f"data={{seq_len: {length}, batch_size: {rows}}}", f"parallel={{{parallel}}}", f"train={{{train}}}"
    config = load_config("configs/llama3_8b_128k.yaml", ["parallel.context=1", *overrides, f"lora={lora}"])
    config = with_dtype_for(config, CARDS["h100"].device)
    model = ModelCounts(Decoder.blank(read_architecture(f"models/{sizes}.yaml"), config.train.dtype, lora=config.lora))
    return Estimate(config, model, CARDS["h100"], 8, AbstractMesh(config.parallel.shape(1), AXES))


def estimated_and_compiled(*layout: Any) -> tuple[Memory, Memory]:
    estimate = estimate_of(*layout)
    config, stepper = estimate.config, stepper_for(estimate.config, estimate.counts.architecture, estimate.card)
    compiled = compile_step(stepper, config.data.batch_size, config.data.seq_len)
    return estimate.memory(), memory_of(compiled)


def memory_over_logits(length: int = 131_072, vocabulary: int = 32_000) -> float:
    """The temporary memory of the gradient of `log_probs` for the tiny Llama, over the size of its logits."""
    model = LanguageModel.blank(read_architecture("models/llama_tiny.yaml").changed(vocab_size=vocabulary))
    gradient = jax.jit(jax.grad(lambda model, tokens: model.log_probs(tokens).sum()))
    analysis: Any = gradient.lower(model, jax.ShapeDtypeStruct((1, length), "int32")).compile().memory_analysis()
    return analysis.temp_size_in_bytes / (4 * length * vocabulary)
