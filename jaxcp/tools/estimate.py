"""Estimates a static layout's memory, traffic and step time by arithmetic. Each row counts as one document.

The model's sizes come from `parallel.counts`, and the strategy is the one that the trainer would choose.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxcp.attn.strategies.choice import LATENT_RING, Choice
from jaxcp.models.execution import OFFLOADING, Execution, Remat
from jaxcp.models.mixers.contract import Load
from jaxcp.ops.expert_parallel import SPARE_ROOM, capacity
from jaxcp.parallel.costs import OVERHEAD, CostModel, Costs
from jaxcp.parallel.counts import ModelCounts, Weight, with_latent
from jaxcp.parallel.hardware import Hardware
from jaxcp.parallel.kernels import choose_kernels
from jaxcp.parallel.sharding import DATA, FSDP, PIPELINE, SEQUENCE, TENSOR, weight_spec
from jaxcp.parallel.static import Workload
from jaxcp.train.config import Config, TrainConfig
from jaxcp.train.layouts import extra_forward_passes

_HOST_LINK = 25e9  # bytes a second, for offloading


class Memory(NamedTuple):
    """The bytes on each device."""

    state: float  # weights and optimizer
    temporary: float

    @property
    def gib(self) -> float:
        return sum(self) / 2**30


class MemoryPolicy(NamedTuple):
    """The settings under `train` that trade time for memory."""

    microbatches: int
    remat: Remat
    mlp_tile: int | None
    head_tile: int | None = None
    offload_optimizer: bool = False
    prefetch_weights: bool = True

    @classmethod
    def of(cls, train: TrainConfig) -> "MemoryPolicy":
        return cls(*(getattr(train, name) for name in cls._fields))._replace(microbatches=train.microbatches or 1)


class Share(NamedTuple):
    """A device's part of the weights, in numbers of values."""

    all: float
    trained: float


@dataclass(frozen=True)
class Estimate:
    """All bytes and seconds are for one device and one step."""

    config: Config
    counts: ModelCounts
    card: Hardware
    devices_per_host: int
    mesh: AbstractMesh
    expert: int = 1
    _choices: dict[int | None, Choice] = field(default_factory=dict, init=False)  # by the size of a tile of heads

    def memory(self, policy: MemoryPolicy) -> Memory:
        """The factors are how many copies are alive. They are fitted to the counts of `benchmarks.plan_memory`."""
        counts = self.counts
        architecture = counts.architecture
        sizes = self.mesh.shape
        frozen = self._stored.all if self._has_reference else self._stored.all - self._stored.trained
        state = 4 * self._stored.trained + counts.itemsize * frozen + (0 if policy.offload_optimizer else self._moments)

        gradients = 1.1 * 4 * self._stored.trained
        temporary = gradients + 0.3 * 4 * architecture.vocab_size * architecture.hidden_size / sizes[TENSOR]
        if policy.microbatches > 1:  # the sum of their gradients
            temporary += 1.4 * 4 * self._stored.trained
        layer = counts.layer_weights(sizes[TENSOR], self.expert)
        temporary += 0.8 * 4 * layer
        if counts.moe:  # the gathered experts of all layers in one iteration of the scan
            temporary += 0.3 * 4 * layer * counts.period
        if policy.prefetch_weights and sizes[FSDP] * sizes[SEQUENCE] > 1:  # the next layer, and the last's gradients
            temporary += 1.9 * layer * (counts.itemsize + self._gradient_size * self._stored.trained / self._stored.all)
        hidden = self._tokens(policy) * architecture.hidden_size * counts.itemsize
        temporary += 1.8 * hidden * (policy.microbatches if sizes[PIPELINE] > 1 else 1)
        temporary += 12.3 * hidden * (counts.period - 1)  # the other layers in one iteration of the scan
        temporary += max(self._in_mlp(policy), self._in_mixer(policy))  # a layer's blocks run one after another
        temporary += 0 if policy.remat in OFFLOADING else self._kept(policy)
        in_update = gradients + 2 * self._moments if policy.offload_optimizer else 0
        return Memory(state, max(temporary, in_update))

    def on_host(self, policy: MemoryPolicy) -> float:
        """Returns the bytes that a device offloads. If there are any, a save's copy of the state lies beside them."""
        activations = self._kept(policy) if policy.remat in OFFLOADING else 0
        offloaded = activations + policy.offload_optimizer * self._moments
        return offloaded and offloaded + 4 * self._stored.trained + self._moments

    def traffic(self, policy: MemoryPolicy) -> float:
        # If computing takes no time and a byte takes a second, then the time in the layers is their traffic.
        costs = replace(self._costs(policy), linear_rate=1e300, attention_rate=1e300, overlaps=False)
        attention_bytes = self._in_layers(policy, replace(costs, bandwidth_inside=1, bandwidth_between=1))
        activation_bytes = attention_bytes + self._tensor_bytes(policy) + self._routed_bytes(policy)
        return activation_bytes + self._weight_bytes(policy) + self._replica_bytes

    def seconds(self, policy: MemoryPolicy) -> float:
        """Prefetched weights travel beside the computation. Other transfers outside attention are waited for."""
        stages = self.mesh.shape[PIPELINE]
        work = self._in_layers(policy, self._costs(policy)) + self._tensor_bytes(policy) / self._bandwidth(TENSOR)
        is_near = self.expert * self.mesh.shape[TENSOR] <= self.devices_per_host
        work += self._routed_bytes(policy) / (self.card.link if is_near else self.card.network) / 1e9
        if policy.remat in OFFLOADING:
            work += 2 * self._kept(policy) * (policy.microbatches if stages == 1 else 1) / _HOST_LINK
        gathers = self._weight_bytes(policy) / self._bandwidth(FSDP if self.mesh.shape[FSDP] > 1 else SEQUENCE)
        # Each microbatch also reads the weights and adds up their gradients, as `Scheduler` counts it.
        work *= 1 + OVERHEAD / self._tokens(policy)
        bubble = (policy.microbatches + stages - 1) / policy.microbatches
        in_layers = max(work, gathers) if policy.prefetch_weights else work + gathers
        in_update = 2 * self._moments / _HOST_LINK if policy.offload_optimizer else 0
        return bubble * in_layers + in_update + self._replica_bytes / self._bandwidth(DATA)

    def _kept(self, policy: MemoryPolicy) -> float:
        return self.counts.kept_bytes(self._execution(policy), self.mesh, self._tokens(policy), policy.microbatches)

    def _in_mixer(self, policy: MemoryPolicy) -> float:
        load = Load(
            tokens=self._tokens(policy),
            itemsize=self.counts.itemsize,
            execution=self._execution(policy),
            tensor=self.mesh.shape[TENSOR],
            is_split=self.mesh.shape[SEQUENCE] > 1,
            has_ring=self._choice(policy).needs_balance(self.mesh.shape[SEQUENCE]),
            has_fused_kernel=self._is_fused,
            has_adapters=self.config.lora is not None,
        )
        return max(mixer.working_bytes(load) for mixer in self.counts.mixers)

    def _in_mlp(self, policy: MemoryPolicy) -> float:
        tokens = self._tokens(policy)
        width = self.counts.architecture.hidden_size
        values = 6.6 * min(tokens, policy.mlp_tile or tokens) * self.counts.mlp_size / self.mesh.shape[TENSOR]
        if moe := self.counts.moe:
            choices = math.ceil(tokens * moe.top_k)
            widest = max(width, moe.intermediate_size // self.mesh.shape[TENSOR])
            values += 3.2 * choices * width  # a row for each choice of an expert
            values += 1.7 * self.expert * capacity(choices, self.expert, widest) * widest  # one round of the experts
        return values * self.counts.itemsize

    @cached_property
    def _is_fused(self) -> bool:
        config = self.config
        kernels = choose_kernels(self.counts.architecture, self.card.device, config.train.dtype, config.execution)
        return any(choice.name == "mosaic_fused" for choice in kernels.choices)

    @property
    def _moments(self) -> float:
        return 4 * self._stored.trained * {"adamw": 2, "muon": 1, "sgd": 0}[self.config.optimizer.name]

    @property
    def _has_reference(self) -> bool:
        return self.config.objective.name == "dpo"

    @cached_property
    def _extra_passes(self) -> int:
        return extra_forward_passes(self.config, self.counts.architecture)

    @cached_property
    def _stored(self) -> Share:
        return self._share(self._shard_size)

    @cached_property
    def _received(self) -> Share:
        """What a device receives to compute with. It needs only the experts of its own part of the group."""
        devices = self.mesh.shape[FSDP] * self.mesh.shape[SEQUENCE]
        return self._share(lambda x: (devices // (self.expert if x.is_routed else 1) - 1) * self._shard_size(x))

    def _share(self, size: Callable[[Weight], float]) -> Share:
        sizes = [(size(weight), weight.is_trained) for weight in self.counts.weights]
        return Share(sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained))

    def _shard_size(self, weight: Weight) -> float:
        axes = jax.tree.leaves(tuple(weight_spec(weight.spec, weight.shape, self.mesh, expert=self.expert)))
        return weight.size / math.prod(self.mesh.shape[axis] for axis in axes)

    def _choice(self, policy: MemoryPolicy) -> Choice:
        """Returns the strategy that the trainer's `auto` takes for the layers with full attention."""
        if policy.head_tile not in self._choices:
            workload = Workload(
                architecture=self.counts.architecture,
                length=self.config.data.seq_len,
                dtype=self.config.train.dtype,
                devices=self.mesh.shape[SEQUENCE],
                devices_per_host=self._neighbours,
                tensor=self.mesh.shape[TENSOR],
                execution=Execution(quantize=self.config.train.quantize, head_tile=policy.head_tile),
            )
            self._choices[policy.head_tile] = workload.choice("full_attention")
        return self._choices[policy.head_tile]

    @property
    def _neighbours(self) -> int:
        return math.gcd(self.mesh.shape[SEQUENCE], self.devices_per_host)

    def _execution(self, policy: MemoryPolicy) -> Execution:
        options = {name: value for name, value in policy._asdict().items() if name in Execution.model_fields}
        return self.config.execution.model_copy(update=options | {"expert": self.expert})

    def _tokens(self, policy: MemoryPolicy) -> float:
        """Returns the tokens that one tensor-parallel group holds in a microbatch."""
        devices = math.prod(self.mesh.shape[axis] for axis in (DATA, FSDP, SEQUENCE))
        return self.config.data.batch_size * self.config.data.seq_len / devices / policy.microbatches

    def _costs(self, policy: MemoryPolicy) -> Costs:
        tensor = self.mesh.shape[TENSOR]
        return self.counts.costs(self._execution(policy), self.card, tensor, self._neighbours, self._extra_passes)

    def _in_layers(self, policy: MemoryPolicy, costs: Costs) -> float:
        sizes = self.mesh.shape
        data = self.config.data
        choice = self._choice(policy)
        if choice.strategy == LATENT_RING:
            costs = with_latent(costs, self.counts.architecture)
        cost_model = CostModel(costs, choice.group_size(sizes[SEQUENCE]))
        per_row = cost_model.ring([data.seq_len], data.seq_len, sizes[SEQUENCE])
        return per_row * data.batch_size / sizes[DATA] / sizes[FSDP] / sizes[PIPELINE]

    def _passes(self, policy: MemoryPolicy) -> int:
        """Counts the forward passes, with the one that remat repeats."""
        return 1 + (policy.remat != "none") + self._extra_passes

    def _stream_bytes(self, policy: MemoryPolicy) -> float:
        """Returns the size of the residual stream in all microbatches of a tensor group."""
        return policy.microbatches * self._tokens(policy) * self.counts.architecture.hidden_size * self.counts.itemsize

    def _tensor_bytes(self, policy: MemoryPolicy) -> float:
        """Counts an all-gather and a reduce-scatter around each of a layer's two blocks, in each pass."""
        exchanges = 4 * (self._passes(policy) + 1) * self.counts.layers / self.mesh.shape[PIPELINE]
        return exchanges * self._stream_bytes(policy) * (1 - 1 / self.mesh.shape[TENSOR])

    def _weight_bytes(self, policy: MemoryPolicy) -> float:
        """Counts an all-gather of the weights for each forward pass, and a reduce-scatter of the gradients."""
        gathered = self._passes(policy) * self.counts.itemsize * self._received.all
        return policy.microbatches * (gathered + self._gradient_size * self._received.trained)

    def _routed_bytes(self, policy: MemoryPolicy) -> float:
        """Counts two all-to-alls of each choice in a forward pass and three in the backward, under even routing."""
        if self.expert == 1 or not self.counts.moe:
            return 0
        exchanges = (5 + 2 * self._extra_passes) * self.counts.architecture.expert_layers / self.mesh.shape[PIPELINE]
        return exchanges * SPARE_ROOM * self.counts.moe.top_k * (1 - 1 / self.expert) * self._stream_bytes(policy)

    @property
    def _replica_bytes(self) -> float:
        return 2 * (1 - 1 / self.mesh.shape[DATA]) * self._stored.trained * self._gradient_size

    @property
    def _gradient_size(self) -> int:
        return 2 if self.config.train.gradient_dtype == "bfloat16" else 4

    def _bandwidth(self, axis: str) -> float:
        """A collective that leaves a host uses the network cards of all its devices on that host."""
        sizes = self.mesh.shape
        span = math.prod(self.mesh.axis_sizes[self.mesh.axis_names.index(axis) :])
        if span <= self.devices_per_host:
            return self.card.link * 1e9
        inner = span // sizes[axis] if axis in (DATA, TENSOR) else sizes[TENSOR]
        return min(self.card.link, self.card.network * max(1, self.devices_per_host // inner)) * 1e9
