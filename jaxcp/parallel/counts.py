"""Counts a model's FLOPs and bytes, from its weights and from what its mixers state.

This is the only place that does. The logged MFU, the watchdog and the check of the host's memory read the counts.
`jaxcp plan`, `jaxcp schedule` and the scheduler of dynamic groups read them as `Costs`, which adds a card's rates.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from jaxcp._arrays import ceil_div
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder
from jaxcp.models.execution import KEEPING_PRODUCTS, Execution
from jaxcp.models.layers.basic import ParamSpec
from jaxcp.models.layers.stack import find_pattern
from jaxcp.models.mixers.attention import REPEATING_ATTENTION, AttentionConfig
from jaxcp.models.mixers.mla import MlaConfig
from jaxcp.ops.expert_parallel import capacity, even_rounds
from jaxcp.ops.grouped_matmul import GroupedKernel
from jaxcp.ops.moe import local_rounds
from jaxcp.parallel.costs import Costs
from jaxcp.parallel.hardware import CPU, Hardware
from jaxcp.parallel.sharding import FSDP, PIPELINE, SEQUENCE, TENSOR

# The time of a product in FP8, with its roundings, over that in bfloat16, by the counts of a compiled step.
_FP8_TIME = 0.65


class Weight(NamedTuple):
    part: str  # the attribute of the `Decoder` that holds it
    spec: ParamSpec
    shape: tuple[int, ...]
    is_trained: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_routed(self) -> bool:
        return "experts" in self.spec.axes


class ExpertRounds(NamedTuple):
    """The rounds in which a device runs one layer's experts, if the routing is even."""

    number: int
    rows: int  # of one round, with those that fill up its tiles


class ModelCounts:
    """FLOPs are those of matrix products. The backward pass of a product has one more for each factor's gradient.

    A teacher has counts of its own, and makes only a forward pass. `flops` and `most_flops` include it.
    """

    def __init__(self, model: Decoder, teacher: Decoder | None = None, *, is_teacher: bool = False) -> None:
        self.teacher = None if teacher is None else ModelCounts(teacher, is_teacher=True)
        self.teachers_architecture = None if teacher is None else teacher.architecture
        self.backward_passes = 0 if is_teacher else 1
        self.architecture = architecture = model.architecture
        self.architectures = [each.architecture for each in (model, teacher) if each is not None]
        self.itemsize = model.dtype.itemsize
        self._has_adapters = model.lora is not None
        self.mixers = architecture.mixers
        self.attention = {mixer: count for mixer, count in self.mixers.items() if isinstance(mixer, AttentionConfig)}
        self.expert_layers = architecture.expert_layers
        self.moe = architecture.moe if self.expert_layers else None
        self.layers = self.mixers.total()
        self.period = find_pattern(architecture.layers).period  # the layers in one iteration of the scan
        # These are the sizes of the MLPs that see all tokens.
        shared = self.moe.shared_intermediate_size if self.moe else 0
        mlp_sizes = [architecture.mlp_size(layer) or shared for layer in architecture.layers]
        self.mlp_size = max(mlp_sizes)
        self.mean_mlp_size = sum(mlp_sizes) / len(mlp_sizes)
        routed = self.moe.top_k * self.moe.intermediate_size if self.moe else 0
        self._mean_routed_size = routed * self.expert_layers / self.layers  # of the experts that one token takes

        specs = flatten_dict(model.param_specs())
        self.weights = [
            Weight(path[0], specs[path], x.shape, not is_teacher and (model.lora is None or model.lora.trains(path)))
            for path, x in flatten_dict(model.weights()).items()
        ]
        self._head = "embed_tokens" if architecture.tie_word_embeddings else "lm_head"
        self.is_head_trained = any(weight.is_trained for weight in self.weights if weight.part == self._head)
        self._stack_size = sum(weight.size for weight in self.weights if weight.part == "layers")
        self._experts_size = sum(weight.size for weight in self.weights if weight.part == "layers" and weight.is_routed)

        # These FLOPs are for one token, and leave out attention's scores.
        in_mixers = sum(count * mixer.token_flops for mixer, count in self.mixers.items())
        in_head = 2 * (1 + architecture.mtp_depth) * architecture.vocab_size * architecture.hidden_size
        self._forward = in_mixers + sum(map(self._flops_with, self.weights))
        self._forward_in_layers = self._forward - in_head
        frozen = sum(self._flops_with(weight) for weight in self.weights if not weight.is_trained)
        self._backward = self.backward_passes * (2 * self._forward - frozen)

    def flops(self, positions: Array, is_token: Array, extra_passes: int = 0) -> Array:
        """Counts both passes and `extra_passes` forward ones, for real tokens and the keys they see, without remat."""
        prefixes = jnp.where(is_token, positions + 1, 0)
        in_attention = sum(
            float(count * mixer.pair_flops) * mixer.keys_seen(prefixes).astype(jnp.float32).sum()
            for mixer, count in self.attention.items()
        )
        per_token = float((1 + extra_passes) * self._forward + self._backward)
        total = per_token * jnp.sum(prefixes > 0) + (1 + extra_passes + 2 * self.backward_passes) * in_attention
        return total + (self.teacher.flops(positions, is_token) if self.teacher else 0)

    def most_flops(self, rows: int, length: int) -> float:
        """Bounds `flops`: each row is one document, no layer has a window, and there is a reference model."""
        per_pair = sum(count * mixer.pair_flops for mixer, count in self.attention.items())
        total = (1 + 3 * self.backward_passes) * rows * length * (self._forward + per_pair * length / 2)
        return total + (self.teacher.most_flops(rows, length) if self.teacher else 0)

    def layer_weights(self, tensor: int, expert: int) -> float:
        """Returns how many gathered weights one device holds while a layer runs."""
        elsewhere = self._experts_size * (1 - 1 / expert)
        return (self._stack_size - elsewhere) / self.architecture.num_hidden_layers / tensor

    def kept_bytes(self, execution: Execution, mesh: Mesh | AbstractMesh, tokens: float, microbatches: int) -> float:
        """Returns what a device keeps for the backward pass, if its tensor group holds `tokens` in a microbatch."""
        tensor = mesh.shape[TENSOR]
        values = tokens * self.architecture.hidden_size / tensor  # a layer's input
        if execution.remat == "none":
            # Each of the two blocks keeps its input, that input normalised and gathered, and its output for any norm.
            values *= 2 + 2 * tensor + (2 if self.architecture.layer_norms.after_mlp else 0)
            values += 0 if execution.mlp_tile else 3 * tokens * self.mean_mlp_size / tensor
            if not self._has_adapters or mesh.shape[FSDP] * mesh.shape[SEQUENCE] > 1:  # rounded or gathered weights
                values += self.layer_weights(tensor, execution.expert)
        if execution.remat == "products":
            # The mixer's output is kept before a tensor group sums it. So is the MLP's, if a norm follows it.
            values *= 1 + tensor * (2 if self.architecture.layer_norms.after_mlp else 1)
            values += 2 * tokens * self.mean_mlp_size / tensor
        in_mixers = sum(count * mixer.kept_bytes(execution, self.itemsize) for mixer, count in self.mixers.items())
        total = self.layers * values * self.itemsize + tokens * in_mixers / tensor
        total += self.expert_layers * self._kept_by_experts(execution, tensor, tokens)
        stages = mesh.shape[PIPELINE]
        ticks = microbatches + stages - 1 if stages > 1 else 1  # a pipeline's stage keeps the arrays of every tick
        return total * ticks / stages

    def costs(
        self, execution: Execution, hardware: Hardware, tensor: int, devices_per_host: int, extra_passes: int = 0
    ) -> Costs:
        """Returns the costs of training on this card, for one device of a tensor group, with repeated work.

        They leave out the teacher, which has its own strategy.
        """
        is_cpu = hardware is CPU
        peak = hardware.peak_tflops * 1e12 / (1 if is_cpu or self.itemsize == 2 else 2)  # TF32 has half the rate
        token_flops: float = (1 + extra_passes) * self._forward + self._backward
        token_flops += self.backward_passes * self._repeated_flops(execution)
        # The passes over memory between the products count as a lower rate of the products.
        token_seconds = token_flops / (peak * hardware.linear_share)
        token_seconds += self._moved_bytes(execution, extra_passes) / hardware.memory_rate
        if execution.quantize_linear and not is_cpu:
            saved_flops = (1 - _FP8_TIME * 2 / self.itemsize) * self._fp8_flops(execution, extra_passes)
            token_seconds -= saved_flops / (peak * hardware.linear_share)
        in_backward = 2 + (execution.remat in REPEATING_ATTENTION)  # that pass counts twice
        attention_passes = 1 + extra_passes + self.backward_passes * in_backward
        layers = [mixer for mixer, count in self.attention.items() for _ in range(count)]
        return Costs(
            weights=token_flops / 6 / tensor,
            # A model with no attention gets one layer that costs next to nothing.
            heads=tuple(ceil_div(mixer.heads, tensor) for mixer in layers) or 1,
            key_heads=tuple(ceil_div(mixer.kv_heads, tensor) for mixer in layers) or 1,
            dim=tuple((mixer.dim + mixer.value_dim) // 2 for mixer in layers) or 1,
            windows=tuple(mixer.mean_reach for mixer in layers) or (1,),
            itemsize=self.itemsize,
            linear_rate=token_flops / token_seconds,
            attention_rate=peak * hardware.attention_share * 3 / attention_passes,
            bandwidth_inside=hardware.link * 1e9,
            bandwidth_between=hardware.network * 1e9,
            devices_per_host=devices_per_host,
            tile=512 if is_cpu or execution.implementation == "xla" else 128,
            overlaps=not is_cpu,
        )

    def expert_rounds(self, execution: Execution, tensor: int, tokens: float) -> ExpertRounds:
        assert self.moe
        choices = math.ceil(tokens * self.moe.top_k)
        widest = max(self.architecture.hidden_size, self.moe.intermediate_size // tensor)
        group = execution.expert
        number = even_rounds(choices, group, widest) if group > 1 else local_rounds(choices, widest)
        slots = group * capacity(choices, group, widest) if group > 1 else ceil_div(choices, number)
        kernel = GroupedKernel()
        return ExpertRounds(number, rows=kernel.tile * kernel.most_tiles(slots, self.moe.num_experts // group))

    def _kept_by_experts(self, execution: Execution, tensor: int, tokens: float) -> float:
        """Returns the bytes that one layer's router and routed experts keep."""
        if self.moe is None or execution.remat not in (*KEEPING_PRODUCTS, "layer"):
            return 0
        kept = 3 * 4 * tokens * self.moe.top_k  # each choice's expert, and its place before and after the sort
        if execution.remat in KEEPING_PRODUCTS:
            kept += 4 * tokens * self.moe.num_experts  # the router's logits
            if self.architecture.layer_norms.after_mlp:
                kept += tokens * self.architecture.hidden_size * self.itemsize
            if execution.implementation != "xla":  # the plain loop keeps no products
                rounds = self.expert_rounds(execution, tensor, tokens)
                kept += 2 * rounds.number * rounds.rows * self.moe.intermediate_size / tensor * self.itemsize
        return kept

    def _flops_with(self, weight: Weight) -> int:
        """Returns the forward FLOPs of one token with this weight. A table that is only looked up has none."""
        if weight.part == self._head:
            return 2 * (1 + self.architecture.mtp_depth) * weight.size
        if weight.part not in ("layers", "mtp") or not weight.spec.is_matrix or "vocab" in weight.spec.axes:
            return 0
        if self.moe and weight.is_routed:
            return 2 * weight.size // self.moe.num_experts * self.moe.top_k
        return 2 * weight.size

    def _moved_bytes(self, execution: Execution, extra_passes: int) -> float:
        """Returns the bytes that are read and written for one token, outside products and kernels.

        The factors are how often an array of each size is moved. They are fitted to `benchmarks.step_counts`.
        """
        architecture = self.architecture
        stream_passes = 40 if execution.remat in KEEPING_PRODUCTS else 64
        values = self.layers * (
            stream_passes * architecture.hidden_size + 9 * (self.mean_mlp_size + self._mean_routed_size)
        )
        if self.moe:  # each choice's row is gathered before the experts and after them, in both passes
            values += self.expert_layers * 8 * self.moe.top_k * architecture.hidden_size
        in_head = 4 * 4 * (1 + architecture.mtp_depth) * architecture.vocab_size  # the logits are float32
        return (values * self.itemsize + in_head) * (1 + extra_passes + 2 * self.backward_passes) / 3

    def _fp8_flops(self, execution: Execution, extra_passes: int) -> int:
        """Returns the FLOPs for one token that `quantize_linear` covers. It counts the few small exceptions too."""
        in_backward = 1 + (execution.remat not in KEEPING_PRODUCTS)  # all but the kernel's gradient
        passes = 1 + extra_passes + self.backward_passes * in_backward
        kernels = (each for each in self.weights if each.part in ("layers", "mtp") and not each.spec.needs_float32)
        return sum((passes + each.is_trained) * self._flops_with(each) for each in kernels if not each.is_routed)

    def _repeated_flops(self, execution: Execution) -> float:
        """Returns the FLOPs for one token that the backward pass computes again to save memory."""
        width = self.architecture.hidden_size
        # No gradient needs the result of an MLP's last product, unless a norm follows it.
        unneeded = 0 if self.architecture.layer_norms.after_mlp else 2 * self.layers * width
        flops: float = 0
        if execution.remat not in KEEPING_PRODUCTS:
            flops += self._forward_in_layers - unneeded * (self.mean_mlp_size + self._mean_routed_size)
        if self.moe and execution.remat in KEEPING_PRODUCTS and execution.implementation == "xla":
            gate_and_up = 2 * 2 * width * self.moe.intermediate_size
            flops += self.expert_layers * self.moe.top_k * gate_and_up
        if execution.mlp_tile and execution.repeats_tiles:
            flops += (self.layers * 3 * 2 * width - unneeded) * self.mean_mlp_size
        if execution.head_tile and execution.repeats_tiles:
            flops += sum(count * mixer.projection_flops for mixer, count in self.attention.items())
        return flops


def with_latent(costs: Costs, architecture: Architecture) -> Costs:
    """Returns the costs of a ring that sends the latent which attention expands its K and V from.

    The latent counts as a few KV heads. Expanding it in each call of the kernel counts as scoring more hidden keys.
    """
    config = architecture.attention_config("full_attention")
    assert isinstance(config, MlaConfig)
    key_heads = ceil_div(config.latent_width, config.dim + config.value_dim)
    expansion_flops = 2 * config.rank * config.expanded_width
    extra_keys = 4 * expansion_flops // (3 * config.pair_flops)  # both passes expand, and one pair takes three
    layers = architecture.mixers.total()
    of_teacher = costs._by_layer(costs.key_heads)[layers:]
    return replace(costs, key_heads=(key_heads,) * layers + of_teacher, tile=costs.tile + extra_keys)


def with_teacher(costs: Costs, teacher: Costs) -> Costs:
    """Adds a teacher's forward pass, as further weights and further, narrower layers that would take as long.

    Such a layer also sends about as much in both passes as the teacher's does in one.
    """

    def joined(name: str) -> tuple[int, ...]:
        return costs._by_layer(getattr(costs, name)) + teacher._by_layer(getattr(teacher, name))

    share = costs.attention_rate / teacher.attention_rate
    return replace(
        costs,
        weights=costs.weights + teacher.weights * costs.linear_rate / teacher.linear_rate,
        heads=joined("heads"),
        key_heads=joined("key_heads"),
        dim=costs._by_layer(costs.dim) + tuple(math.ceil(share * dim) for dim in teacher._by_layer(teacher.dim)),
        windows=joined("windows"),
    )


def with_reshards(costs: Costs, architecture: Architecture, devices: int) -> Costs:
    """Counts the all-to-alls around recurrent layers, as extra `weights` whose products would take as long."""
    bandwidth = costs.bandwidth_inside if devices <= costs.devices_per_host else costs.bandwidth_between
    all_to_alls = 2 * 2 * 3  # two each way, in the forward pass, its repeat under remat, and the backward pass
    sent = architecture.recurrent_layers * all_to_alls * architecture.hidden_size * costs.itemsize * (1 - 1 / devices)
    return replace(costs, weights=costs.weights + sent / bandwidth * costs.linear_rate / 6)
