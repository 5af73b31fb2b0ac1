"""Counts the work in a compiled train step on one card, and estimates from it how long an H100 takes.

The estimate adds up the operations as if they ran one after another. A matrix product takes its FLOPs at the rate of
large products, attention and the experts' kernels take their FLOPs at their own rates, and everything else takes its
bytes at the rate of the card's memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

from jaxcp._errors import InputError
from jaxcp.models.architecture import Architecture
from jaxcp.models.execution import Execution, Remat
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.dynamic.layout import DynamicLayout
from jaxcp.parallel.hardware import CARDS
from jaxcp.tools.plan import compile_step, memory_of, stepper_for
from jaxcp.train.config import Config, load_config
from jaxcp.train.inputs import source_of
from jaxcp.train.step import Stepper
from tests.instruments.launches import Launch, launches


class Case(NamedTuple):
    """An AdamW step on one row of 16,384 tokens, on one card and in bfloat16. All other settings are the defaults."""

    sizes: str  # the name of a file in models/
    layers: int | None = None  # how many of the model's first layers it keeps
    changes: tuple[tuple[str, int], ...] = ()  # to the keys of that file
    overrides: tuple[str, ...] = ()

    def with_overrides(self, overrides: Sequence[str]) -> "Case":
        return self._replace(overrides=(*self.overrides, *overrides))

    @property
    def config(self) -> Config:
        run = ["data={seq_len: 16384, batch_size: 1}", "parallel.context=1", "train.dtype=bfloat16"]
        return load_config("configs/llama_cp4.yaml", [f"model.source=models/{self.sizes}.yaml", *run, *self.overrides])

    @property
    def architecture(self) -> Architecture:
        whole = source_of(self.config).architecture
        keys = whole.keys_for_layers(whole.layers[: self.layers]) if self.layers else {}
        return whole.changed(**keys, **dict(self.changes))


# An eighth of the layers and of the vocabulary leaves the head the share of the work that it has in the whole model.
_LLAMA_8B = Case("llama3_8b", layers=4, changes=(("vocab_size", 16_384),))
CASES = {
    "dense": Case("llama3_2_1b"),
    "experts": Case("qwen3_30b_a3b", layers=4),
    "deltanet": Case("qwen3_5_9b", layers=4),
    "gemma4": Case("gemma4_e2b", layers=5),
    "8b": _LLAMA_8B,
    "8b_fp8": _LLAMA_8B.with_overrides(["train.quantize_linear=fp8"]),
}
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 16,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 16,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def tiny(case: Case) -> Case:
    """Returns a case of the same kind that a CPU can run."""
    architecture = case.architecture
    changes = tuple((key, size) for key, size in _TINY.items() if getattr(architecture, key, None))
    return case._replace(layers=case.layers or 2, changes=changes).with_overrides(["data.seq_len=64"])


class AttentionRates(NamedTuple):
    """In FLOP/s, for two products of each visible pair in the forward pass and five in the backward pass."""

    forward: float
    backward: float


# These rates were measured on an H100, as benchmarks/README.md describes.
BYTES_PER_SECOND = 3e12
BFLOAT16_RATE = 750e12
GROUPED_RATE = 506e12
ATTENTION_RATES = {
    ("mosaic_fused", 128): AttentionRates(690e12, 700e12),
    ("mosaic", 128): AttentionRates(690e12, 530e12),
    ("pallas", 512): AttentionRates(97e12, 97e12),
    # At head dim 64 only the forward rate was measured. The backward rates are assumed.
    ("mosaic_fused", 64): AttentionRates(400e12, 580e12),
    ("mosaic", 64): AttentionRates(400e12, 440e12),
    # These are estimates: 85% of what the traffic through shared memory and the L2 cache allows.
    ("mosaic", 512): AttentionRates(370e12, 250e12),
}
# These are assumed. So is that the other kernels, such as DeltaNet's, take only as long as their bytes do.
OTHER_ATTENTION_RATES = AttentionRates(400e12, 300e12)
FP8_RATE = 1300e12
FLOAT32_RATE = BFLOAT16_RATE / 2
LEAST_SECONDS = 2e-6  # of any launch

_ATTENTION_KERNELS = "forward", "all_gradients", "query_gradient", "key_gradients"


class Seconds(NamedTuple):
    products: float
    kernels: float
    other: float


class StepCounts(NamedTuple):
    operations: list[Launch]
    remat: Remat
    product_flops: int  # of XLA's products and the experts' kernels
    fp8_flops: int  # the part of those whose factors are FP8
    needed_flops: float  # of both passes with nothing repeated, without attention's scores
    attention_runs: float  # of the forward kernel, for each layer with attention
    memory_gib: float  # by the compiler's count
    seconds: Seconds

    @property
    def flops_over_needed(self) -> float:
        return self.product_flops / self.needed_flops

    @property
    def launches(self) -> int:
        return sum(each.runs for each in self.operations)

    @property
    def other_bytes(self) -> int:
        """The bytes that are read and written outside products and kernels."""
        return sum(each.runs * each.bytes for each in self.operations if each.kind == "other")

    @property
    def kernel_bytes(self) -> int:
        """The bytes of the kernels' operands and results."""
        return sum(each.runs * each.bytes for each in self.operations if each.kind == "kernel")


class Bounds(NamedTuple):
    """The most that the tests let a step take."""

    flops_over_needed: float  # to three decimals
    launches: int
    other_gb: int
    kernel_gb: int

    @classmethod
    def above(cls, counts: StepCounts) -> "Bounds":
        """Leaves 4% of room, but none in the FLOPs, since a product that every layer repeats may add only 0.4%."""
        return cls(
            flops_over_needed=round(counts.flops_over_needed, 3),
            launches=math.ceil(1.04 * counts.launches),
            other_gb=math.ceil(1.04 * counts.other_bytes / 1e9),
            kernel_gb=math.ceil(1.04 * counts.kernel_bytes / 1e9),
        )


def count_on_an_absent_h100(case: Case) -> StepCounts:
    data = case.config.data
    stepper = stepper_for(case.config, case.architecture, CARDS["h100"])
    compiled = compile_step(stepper, data.batch_size, data.seq_len)
    return count_step(stepper, compiled, data.batch_size, data.seq_len)


def count_step(stepper: Stepper, compiled: Compiled, rows: int, length: int) -> StepCounts:
    """Counts a step in which each row is one document."""
    layout = stepper.layout
    if layout.mesh.size > 1 or isinstance(layout, DynamicLayout):
        raise InputError("steps are counted only for one card and a static layout; remove the keys under `parallel`.")
    model = stepper.counts
    tokens = rows * length // layout.microbatches
    operations = launches(compiled.as_text())
    products = [each for each in operations if each.kind == "product"]
    grouped_flops = sum(each.runs * _grouped_flops(each, model, tokens) for each in operations)

    forward_runs = sum(each.runs for each in operations if each.kernel_name == "forward")
    attention_runs = forward_runs / layout.microbatches / max(sum(model.attention.values()), 1)
    in_kernels = grouped_flops / GROUPED_RATE + rows * _attention_seconds(stepper, length, attention_runs)
    in_kernels += sum(seconds_of(each) for each in operations if each.kind == "kernel" and not _has_a_rate(each))

    all_flops = float(model.flops(jnp.arange(length), jnp.ones(length, bool)))
    in_scores = 3 * sum(count * _score_flops(mixer, length) for mixer, count in model.attention.items())
    return StepCounts(
        operations=operations,
        remat=layout.execution.remat,
        product_flops=grouped_flops + sum(each.runs * each.flops for each in products),
        fp8_flops=sum(each.runs * each.flops for each in products if _is_fp8(each)),
        needed_flops=rows * (all_flops - in_scores),
        attention_runs=attention_runs,
        memory_gib=memory_of(compiled).gib,
        seconds=Seconds(
            products=sum(map(seconds_of, products)),
            kernels=in_kernels,
            other=sum(seconds_of(each) for each in operations if each.kind == "other"),
        ),
    )


def seconds_of(launch: Launch) -> float:
    """Estimates all runs of an operation. Its FLOPs or its bytes decide, whichever take longer."""
    in_flops = launch.flops and launch.flops / _product_rate(launch)
    return launch.runs * max(in_flops, launch.bytes / BYTES_PER_SECOND, LEAST_SECONDS)


def _is_fp8(product: Launch) -> bool:
    return product.operands[0].dtype.startswith("f8")


def _product_rate(product: Launch) -> float:
    if _is_fp8(product):
        return FP8_RATE
    return FLOAT32_RATE if product.operands[0].dtype == "f32" else BFLOAT16_RATE


def _has_a_rate(kernel: Launch) -> bool:
    return kernel.kernel_name in _ATTENTION_KERNELS or kernel.kernel_name.startswith("grouped")


def _grouped_flops(launch: Launch, model: ModelCounts, tokens: int) -> int:
    """Returns the FLOPs of one run of an experts' kernel in a microbatch of `tokens`, without the tiles' empty rows.

    Each choice meets one matrix of every stack of matrices that the kernel gives a gradient for, or else reads.
    """
    if not launch.kernel_name.startswith("grouped"):
        return 0
    gradients = [shape for shape in launch.results if len(shape.dims) == 3]
    stacks = gradients or [shape for shape in launch.operands if len(shape.dims) == 3]
    rounds = model.expert_rounds(Execution(), 1, tokens).number
    choices = tokens * model.moe.top_k // rounds
    return 2 * choices * sum(shape.size for shape in stacks) // model.moe.num_experts


def _score_flops(mixer: AttentionConfig, length: int) -> float:
    """Returns the FLOPs of attention's forward pass over one document."""
    pairs = np.asarray(mixer.keys_seen(jnp.arange(1, length + 1)), float).sum()
    return mixer.pair_flops * float(pairs)


def _attention_seconds(stepper: Stepper, length: int, forward_runs: float) -> float:
    seconds = 0.0
    for mixer, count in stepper.counts.attention.items():
        kernel = stepper.layout.kernels.attention(mixer.kind).name
        if kernel == "xla":  # its work is among the products and the other operations
            continue
        rates = ATTENTION_RATES.get((kernel, mixer.dim), OTHER_ATTENTION_RATES)
        seconds += count * _score_flops(mixer, length) * (forward_runs / rates.forward + 2.5 / rates.backward)
    return seconds
