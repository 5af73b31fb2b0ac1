"""The memory of a model's step by the compiler's count, beside the estimate of `jaxcp plan`."""

import re
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh

from jaxcp.models.architecture import Architecture
from jaxcp.models.context_extension import ModelConfig, rescaled
from jaxcp.models.parsing import read_architecture
from jaxcp.objectives.config import ObjectiveConfig
from jaxcp.objectives.distill import Distillation
from jaxcp.ops.head import Head, HeadLabels, total_of_targets
from jaxcp.parallel.hardware import CARDS
from jaxcp.parallel.mesh import mesh_of
from jaxcp.parallel.sharding import AXES
from jaxcp.runtime.model import LanguageModel
from jaxcp.tools.estimate import Estimate
from jaxcp.tools.plan import compile_step, memory_of, stepper_for
from jaxcp.train.config import Config, load_config, with_dtype_for
from jaxcp.train.layouts import counts_of, sharded_model_of
from jaxcp.train.memory import Memory
from jaxcp.train.step import Stepper
from jaxcp.train.teacher import teacher_of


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


def _teacher(config: Config) -> Architecture | None:
    teacher = teacher_of(config)
    return teacher and teacher.architecture


def compile_run(name: str, sizes: str, *overrides: str) -> Compiled:
    config = with_dtype_for(load_config(f"configs/{name}.yaml", overrides), CARDS["h100"].device)
    architecture = rescaled(read_architecture(f"models/{sizes}.yaml"), config.model)
    stepper = stepper_for(config, architecture, CARDS["h100"], teacher=_teacher(config))
    compiled = compile_step(stepper, config.data.batch_size, config.data.seq_len)
    estimate = Estimate(config, stepper.counts, CARDS["h100"], 8, stepper.layout.mesh.abstract_mesh)
    estimated, program = estimate.memory().gib, compiled.as_text()
    gib = (size / 2**30 for size in (*memory_of(compiled), compiled.memory_analysis().host_temp_size_in_bytes))
    gathered = whole_rows_gathered(program, config.data.seq_len)
    return Compiled(stepper.layout.describe_strategy(), *gib, estimated, program, gathered)


def estimate_of(
    sizes: str, length: int, rows: int, parallel: str, train: str, lora: str = "null", teacher: str = ""
) -> Estimate:
    overrides = f"data={{seq_len: {length}, batch_size: {rows}}}", f"parallel={{{parallel}}}", f"train={{{train}}}"
    objective = [f"objective={{name: distill, teacher: models/{teacher}.yaml}}"] if teacher else []
    config = load_config("configs/llama3_8b_128k.yaml", ["parallel.context=1", *overrides, f"lora={lora}", *objective])
    config = with_dtype_for(config, CARDS["h100"].device)
    model = counts_of(config, read_architecture(f"models/{sizes}.yaml"), _teacher(config))
    return Estimate(config, model, CARDS["h100"], 8, AbstractMesh(config.parallel.shape(1), AXES))


def estimated_and_compiled(*layout: Any) -> tuple[Memory, Memory]:
    estimate = estimate_of(*layout)
    config = estimate.config
    stepper = stepper_for(config, estimate.counts.architecture, estimate.card, teacher=_teacher(config))
    compiled = compile_step(stepper, config.data.batch_size, config.data.seq_len)
    return estimate.memory(), memory_of(compiled)


def distillation_over_logits(beta: float, length: int = 131_072) -> float:
    """The temporary memory of the loss with its gradients, over the size of one model's logits in float32.

    The heads are those of Llama 3.2 1B and of its teacher Llama 3.1 8B.
    """
    vocabulary = 128_256
    config = ObjectiveConfig(name="distill", teacher=ModelConfig(source="teacher"), beta=beta, next_token_weight=0.5)

    def loss(hidden: Array, table: Array, teachers_hidden: Array, teachers_table: Array, targets: Array) -> Array:
        labels = HeadLabels(targets, extras=teachers_hidden)
        return total_of_targets(Distillation(Head(teachers_table), config), hidden, Head(table), labels).losses

    student = jax.ShapeDtypeStruct((1, length, 2048), "float32"), jax.ShapeDtypeStruct((vocabulary, 2048), "float32")
    teacher = jax.ShapeDtypeStruct((1, length, 4096), "float32"), jax.ShapeDtypeStruct((vocabulary, 4096), "float32")
    targets = jax.ShapeDtypeStruct((1, length), "int32")
    compiled = jax.jit(jax.value_and_grad(loss, argnums=(0, 1))).lower(*student, *teacher, targets).compile()
    return memory_of(compiled).temporary / (4 * length * vocabulary)


def distilling_step_over_logits(beta: float, length: int = 131_072) -> float:
    """The same for a whole step on one CPU device, in which the tiny Gemma teaches the tiny Llama."""
    vocabulary = 128_256
    objective = f"objective={{name: distill, teacher: models/gemma_tiny.yaml, beta: {beta}}}"
    sizes = f"data={{seq_len: {length}, batch_size: 1}}", "parallel.context=1", "train.dtype=float32"
    config = load_config("configs/llama_cp4.yaml", [objective, *sizes])
    student, teacher = (
        read_architecture(f"models/{name}_tiny.yaml").changed(vocab_size=vocabulary, max_position_embeddings=length)
        for name in ("llama", "gemma")
    )
    sharded = sharded_model_of(config, student, mesh_of(config.parallel, jax.devices()), teacher=teacher)
    return memory_of(compile_step(Stepper(config, sharded), 1, length)).temporary / (4 * length * vocabulary)


def memory_over_logits(length: int = 131_072, vocabulary: int = 32_000) -> float:
    """The temporary memory of the gradient of `log_probs` for the tiny Llama, over the size of its logits."""
    model = LanguageModel.blank(read_architecture("models/llama_tiny.yaml").changed(vocab_size=vocabulary))
    gradient = jax.jit(jax.grad(lambda model, tokens: model.log_probs(tokens).sum()))
    analysis: Any = gradient.lower(model, jax.ShapeDtypeStruct((1, length), "int32")).compile().memory_analysis()
    return analysis.temp_size_in_bytes / (4 * length * vocabulary)
