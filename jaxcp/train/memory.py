"""Estimates the memory of a step by arithmetic, for `train.remat=auto` and for `jaxcp plan`.

The model's sizes come from `parallel.counts`, and each mixer states what it needs while it runs.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import jax
from jax.sharding import AbstractMesh

from jaxcp.models.execution import KEEPING_PRODUCTS, OFFLOADING, Execution, Remat
from jaxcp.models.mixers.contract import Load
from jaxcp.ops.head import CHUNK
from jaxcp.parallel.counts import ModelCounts, Weight
from jaxcp.parallel.kernels import Kernels
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.parallel.sharding import FSDP, PIPELINE, SEQUENCE, TENSOR, size_of, weight_spec
from jaxcp.train.config import Config


class Memory(NamedTuple):
    """The bytes on each device."""

    state: float  # weights and optimizer
    temporary: float

    @property
    def gib(self) -> float:
        return sum(self) / 2**30


class Shares(NamedTuple):
    """How many weights a device stores, and how many it receives to compute with. Some of each are trained."""

    stored: float
    trained: float
    received: float
    received_trained: float


@lru_cache(maxsize=1024)
def _weight_shares(counts: ModelCounts, mesh: AbstractMesh, expert: int) -> Shares:
    def share(weight: Weight) -> Shares:
        axes = jax.tree.leaves(tuple(weight_spec(weight.spec, weight.shape, mesh, expert=expert)))
        stored = weight.size / math.prod(mesh.shape[axis] for axis in axes)
        holders = mesh.shape[FSDP] * mesh.shape[SEQUENCE] // (expert if weight.is_routed else 1)
        received = (holders - 1) * stored
        return Shares(stored, stored * weight.is_trained, received, received * weight.is_trained)

    return Shares._make(map(sum, zip(*map(share, counts.weights), strict=True)))


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What one device holds during a step. All sizes are in bytes."""

    config: Config  # it gives the optimizer and LoRA
    counts: ModelCounts
    mesh: AbstractMesh
    execution: Execution
    kernels: Kernels
    tokens: float  # that a tensor group holds in a microbatch
    microbatches: int
    is_split: bool  # whether several devices share a document
    has_ring: bool
    has_reference: bool  # whether a frozen copy of the trained weights is kept too
    custom_state: float | None = None  # the bytes of the user's optimizer, if one replaces the config's
    teacher: "Footprint | None" = None

    @classmethod
    def of(cls, config: Config, sharded: ShardedModel) -> Self:
        return cls._of(config, sharded, ModelCounts(sharded.model, sharded.teacher.model if sharded.teacher else None))

    @classmethod
    def _of(cls, config: Config, sharded: ShardedModel, counts: ModelCounts) -> Self:
        layout = sharded.layout
        teacher = sharded.sharded_teacher
        return cls(
            config=config,
            counts=counts,
            mesh=layout.mesh.abstract_mesh,
            execution=layout.execution,
            kernels=layout.kernels,
            tokens=layout.tokens_at_once(config.data.batch_size),
            microbatches=layout.most_microbatches(config.data.batch_size),
            is_split=size_of(layout.mesh, layout.axis) > 1,
            has_ring=layout.has_ring,
            has_reference=sharded.uses_reference,
            teacher=cls._of(config, teacher, counts.teacher) if teacher and counts.teacher else None,
        )

    def under(self, remat: Remat) -> Self:
        return replace(self, execution=self.execution.under(remat))

    @cached_property
    def shares(self) -> Shares:
        return _weight_shares(self.counts, self.mesh, self.execution.expert)

    @property
    def moments(self) -> float:
        if self.custom_state is not None:
            return self.custom_state
        return 4 * self.shares.trained * {"adamw": 2, "muon": 1, "sgd": 0}[self.config.optimizer.name]

    @property
    def gradient_size(self) -> int:
        return 2 if self.execution.gradient_dtype == "bfloat16" else 4

    @cached_property
    def kept(self) -> float:
        return self.counts.kept_bytes(self.execution, self.mesh, self.tokens, self.microbatches)

    def on_device(self) -> Memory:
        """The factors are how many copies are alive. They are fitted to the counts of `benchmarks.plan_memory`."""
        counts = self.counts
        architecture = counts.architecture
        sizes = self.mesh.shape
        shares = self.shares
        frozen = shares.stored - (0 if self.has_reference else shares.trained)
        is_offloaded = self.config.train.offload_optimizer
        state = 4 * shares.trained + counts.itemsize * frozen + (0 if is_offloaded else self.moments)

        gradients = 1.1 * 4 * shares.trained
        temporary = 0.3 * 4 * architecture.vocab_size * architecture.hidden_size / sizes[TENSOR]
        summed = 1.4 * 4 * shares.trained if self.microbatches > 1 else 0  # the microbatches' gradients
        temporary += summed
        layer = counts.layer_weights(sizes[TENSOR], self.execution.expert)
        temporary += 0.8 * 4 * layer
        if counts.moe:  # the gathered experts of all layers in one iteration of the scan
            temporary += 0.3 * 4 * layer * counts.period
        if self.execution.prefetch_weights and sizes[FSDP] * sizes[SEQUENCE] > 1:
            temporary += 1.9 * layer * counts.itemsize  # the next layer's weights, and the last one's gradients
            temporary += 1.9 * layer * self.gradient_size * shares.trained / shares.stored
        hidden = self.tokens * architecture.hidden_size * counts.itemsize
        temporary += 1.8 * hidden * (self.microbatches if sizes[PIPELINE] > 1 else 1)
        is_unrolled = self.execution.remat in KEEPING_PRODUCTS
        if not is_unrolled:  # the other layers in one iteration of the scan
            temporary += 12.3 * hidden * (counts.period - 1)
        # A layer's blocks and the head run one after another. Under a scan, the head has the room of the gradients.
        temporary += max(self._in_mlp, self._in_mixer, self._in_head if is_unrolled else 0)
        kept = 0 if self.execution.remat in OFFLOADING else self.kept
        if is_unrolled and sizes[PIPELINE] == 1:  # a layer's gradients take the place of what the later layers kept
            temporary += max(gradients, 0.3 * gradients + kept)
        else:
            temporary += gradients + kept
        in_update = gradients + 2 * self.moments if is_offloaded else 0
        if self.custom_state is not None:  # the new state lies beside the old until it is known to be finite
            in_update = max(in_update, gradients + self.moments) + 4 * shares.trained
        if teacher := self.teacher:
            state += teacher.counts.itemsize * teacher.shares.stored
            in_loss = kept + 3 * hidden + self._in_distillation(teacher)
            temporary = max(temporary, summed + in_loss, summed + teacher._in_forward_pass)
        return Memory(state, max(temporary, in_update))

    def on_host(self) -> float:
        """Returns the bytes that a device offloads. If there are any, a save's copy of the state lies beside them."""
        activations = self.kept if self.execution.remat in OFFLOADING else 0
        offloaded = activations + self.config.train.offload_optimizer * self.moments
        return offloaded and offloaded + 4 * self.shares.trained + self.moments

    def _in_distillation(self, teacher: "Footprint") -> float:
        """Both gathered heads, the student's gradient, the teacher's hidden states, and a chunk of both logits."""
        architecture = self.counts.architecture
        itemsize = self.counts.itemsize
        teachers_width = teacher.counts.architecture.hidden_size
        per_entry = 3 * 4 * min(self.tokens, CHUNK) + itemsize * teachers_width
        per_entry += (itemsize + 4 * self.counts.is_head_trained) * architecture.hidden_size
        return per_entry * architecture.vocab_size / self.mesh.shape[TENSOR] + self.tokens * teachers_width * itemsize

    @property
    def _in_forward_pass(self) -> float:
        """A teacher runs before the student. It holds its gathered tables, two layers, and one block's arrays."""
        counts = self.counts
        architecture = counts.architecture
        tensor = self.mesh.shape[TENSOR]
        values = (
            2 * self.tokens * architecture.hidden_size * (self.microbatches if self.mesh.shape[PIPELINE] > 1 else 1)
        )
        if self.mesh.shape[FSDP] * self.mesh.shape[SEQUENCE] > 1:
            values += architecture.vocab_size * architecture.hidden_size / tensor
            values += (1 + self.execution.prefetch_weights) * counts.layer_weights(tensor, self.execution.expert)
        return values * counts.itemsize + 0.45 * max(self._in_mlp, self._in_mixer)

    @property
    def _in_head(self) -> float:
        """A chunk's logits and their gradients, and the gradient of the head's table."""
        architecture = self.counts.architecture
        per_entry = (4 + self.counts.itemsize) * min(self.tokens, CHUNK) + 4 * architecture.hidden_size
        return per_entry * architecture.vocab_size / self.mesh.shape[TENSOR]

    @property
    def _in_mixer(self) -> float:
        load = Load(
            tokens=self.tokens,
            itemsize=self.counts.itemsize,
            execution=self.execution,
            tensor=self.mesh.shape[TENSOR],
            is_split=self.is_split,
            has_ring=self.has_ring,
            has_fused_kernel=any(choice.name == "mosaic_fused" for choice in self.kernels.choices),
            has_adapters=self.config.lora is not None,
        )
        return max(mixer.working_bytes(load) for mixer in self.counts.mixers)

    @property
    def _in_mlp(self) -> float:
        tokens = self.tokens
        values = 6.6 * min(tokens, self.execution.mlp_tile or tokens) * self.counts.mlp_size / self.mesh.shape[TENSOR]
        return (values + self._values_in_experts) * self.counts.itemsize

    @property
    def _values_in_experts(self) -> float:
        moe = self.counts.moe
        if moe is None:
            return 0
        width = self.counts.architecture.hidden_size
        size = moe.intermediate_size // self.mesh.shape[TENSOR]
        rounds = self.counts.expert_rounds(self.execution, self.mesh.shape[TENSOR], self.tokens)
        if self.execution.expert == 1:  # in the activation's backward pass, or in the products that follow it
            values: float = rounds.rows * max(2 * width + 6 * size, 4 * width + 3 * size)
        else:
            values = 3.2 * self.tokens * moe.top_k * width  # a row for each choice of an expert
            values += 1.7 * rounds.rows * max(width, size)
        if self.execution.remat == "layer" and self.counts.architecture.layer_norms.after_mlp:
            values += 2 * (rounds.number - 1) * rounds.rows * size  # the repeated run keeps the other rounds' products
        return values
