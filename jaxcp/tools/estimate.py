"""Estimates a static layout's memory, traffic and step time by arithmetic. Each row counts as one document.

The model's sizes come from `parallel.counts`, and the strategy is the one that the trainer would choose.
"""

import math
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxcp.attn.strategies.choice import LATENT_RING, Choice
from jaxcp.models.execution import OFFLOADING, Execution
from jaxcp.models.mixers.contract import Load
from jaxcp.ops.moe import SPARE_ROOM, capacity
from jaxcp.parallel.costs import OVERHEAD, CostModel, Costs
from jaxcp.parallel.counts import ModelCounts, Weight, with_latent
from jaxcp.parallel.hardware import Hardware
from jaxcp.parallel.kernels import choose_kernels
from jaxcp.parallel.sharding import DATA, FSDP, PIPELINE, SEQUENCE, TENSOR, weight_spec
from jaxcp.parallel.static import Workload
from jaxcp.train.config import Config
from jaxcp.train.layouts import extra_forward_passes

_HOST_LINK = 25e9  # bytes a second, for offloading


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


@lru_cache(maxsize=1024)
def _is_fused(counts: ModelCounts, card: Hardware, dtype: str, execution: Execution) -> bool:
    kernels = choose_kernels(counts.architecture, card.device, dtype, execution)
    return any(choice.name == "mosaic_fused" for choice in kernels.choices)


class Traffic(NamedTuple):
    """The bytes that a device sends in a step, outside attention."""

    tensor: float  # an all-gather and a reduce-scatter around each of a layer's two blocks, in each pass
    routed: float  # two all-to-alls of each choice in a forward pass and three in the backward, under even routing
    weights: float  # an all-gather of the weights for each forward pass, and a reduce-scatter of the gradients
    replicas: float  # an all-reduce of the gradients


class Estimate:
    """Estimates a config on a mesh. All bytes and seconds are for one device and one step."""

    def __init__(
        self, config: Config, counts: ModelCounts, card: Hardware, devices_per_host: int, mesh: AbstractMesh
    ) -> None:
        self.config = config
        self.counts = counts
        self.card = card
        self.devices_per_host = devices_per_host
        self.mesh = mesh
        self._execution = config.execution
        self._microbatches = config.train.microbatches or mesh.shape[PIPELINE]
        self._extra_passes = extra_forward_passes(config, counts.architecture)
        self._neighbours = math.gcd(mesh.shape[SEQUENCE], devices_per_host)
        tensor_groups = math.prod(mesh.shape[axis] for axis in (DATA, FSDP, SEQUENCE))
        # A tensor group holds this many tokens in a microbatch.
        self._tokens = config.data.batch_size * config.data.seq_len / tensor_groups / self._microbatches
        self._shares = _weight_shares(counts, mesh, self._execution.expert)
        self._moments = 4 * self._shares.trained * {"adamw": 2, "muon": 1, "sgd": 0}[config.optimizer.name]
        self._gradient_size = 2 if config.train.gradient_dtype == "bfloat16" else 4
        self._kept = counts.kept_bytes(self._execution, mesh, self._tokens, self._microbatches)

    def memory(self) -> Memory:
        """The factors are how many copies are alive. They are fitted to the counts of `benchmarks.plan_memory`."""
        counts = self.counts
        architecture = counts.architecture
        sizes = self.mesh.shape
        has_reference = self.config.objective.name == "dpo"  # it holds a copy of the trained weights too
        frozen = self._shares.stored - (0 if has_reference else self._shares.trained)
        is_offloaded = self.config.train.offload_optimizer
        state = 4 * self._shares.trained + counts.itemsize * frozen + (0 if is_offloaded else self._moments)

        gradients = 1.1 * 4 * self._shares.trained
        temporary = gradients + 0.3 * 4 * architecture.vocab_size * architecture.hidden_size / sizes[TENSOR]
        if self._microbatches > 1:  # the sum of their gradients
            temporary += 1.4 * 4 * self._shares.trained
        layer = counts.layer_weights(sizes[TENSOR], self._execution.expert)
        temporary += 0.8 * 4 * layer
        if counts.moe:  # the gathered experts of all layers in one iteration of the scan
            temporary += 0.3 * 4 * layer * counts.period
        if self._execution.prefetch_weights and sizes[FSDP] * sizes[SEQUENCE] > 1:
            temporary += 1.9 * layer * counts.itemsize  # the next layer's weights, and the last one's gradients
            temporary += 1.9 * layer * self._gradient_size * self._shares.trained / self._shares.stored
        hidden = self._tokens * architecture.hidden_size * counts.itemsize
        temporary += 1.8 * hidden * (self._microbatches if sizes[PIPELINE] > 1 else 1)
        temporary += 12.3 * hidden * (counts.period - 1)  # the other layers in one iteration of the scan
        temporary += max(self._in_mlp, self._in_mixer)  # a layer's blocks run one after another
        temporary += 0 if self._execution.remat in OFFLOADING else self._kept
        in_update = gradients + 2 * self._moments if is_offloaded else 0
        return Memory(state, max(temporary, in_update))

    def on_host(self) -> float:
        """Returns the bytes that a device offloads. If there are any, a save's copy of the state lies beside them."""
        activations = self._kept if self._execution.remat in OFFLOADING else 0
        offloaded = activations + self.config.train.offload_optimizer * self._moments
        return offloaded and offloaded + 4 * self._shares.trained + self._moments

    def traffic(self) -> float:
        # If computing takes no time and a byte takes a second, then the time in the layers is their traffic.
        costs = replace(self._costs, linear_rate=1e300, attention_rate=1e300, overlaps=False)
        return sum(self._traffic(), self._in_layers(replace(costs, bandwidth_inside=1, bandwidth_between=1)))

    def seconds(self) -> float:
        """Prefetched weights travel beside the computation. Other transfers outside attention are waited for."""
        stages = self.mesh.shape[PIPELINE]
        sent = self._traffic()
        work = self._in_layers(self._costs) + sent.tensor / self._bandwidth(TENSOR)
        is_near = self._execution.expert * self.mesh.shape[TENSOR] <= self.devices_per_host
        work += sent.routed / (self.card.link if is_near else self.card.network) / 1e9
        if self._execution.remat in OFFLOADING:
            work += 2 * self._kept * (self._microbatches if stages == 1 else 1) / _HOST_LINK
        gathers = sent.weights / self._bandwidth(FSDP if self.mesh.shape[FSDP] > 1 else SEQUENCE)
        # Each microbatch also reads the weights and adds up their gradients, as `Scheduler` counts it.
        work *= 1 + OVERHEAD / self._tokens
        bubble = (self._microbatches + stages - 1) / self._microbatches
        in_layers = max(work, gathers) if self._execution.prefetch_weights else work + gathers
        in_update = 2 * self._moments / _HOST_LINK if self.config.train.offload_optimizer else 0
        return bubble * in_layers + in_update + sent.replicas / self._bandwidth(DATA)

    @property
    def _in_mixer(self) -> float:
        load = Load(
            tokens=self._tokens,
            itemsize=self.counts.itemsize,
            execution=self._execution,
            tensor=self.mesh.shape[TENSOR],
            is_split=self.mesh.shape[SEQUENCE] > 1,
            has_ring=self._choice.needs_balance(self.mesh.shape[SEQUENCE]),
            has_fused_kernel=_is_fused(self.counts, self.card, self.config.train.dtype, self._execution),
            has_adapters=self.config.lora is not None,
        )
        return max(mixer.working_bytes(load) for mixer in self.counts.mixers)

    @property
    def _in_mlp(self) -> float:
        tokens = self._tokens
        width = self.counts.architecture.hidden_size
        values = 6.6 * min(tokens, self._execution.mlp_tile or tokens) * self.counts.mlp_size / self.mesh.shape[TENSOR]
        if moe := self.counts.moe:
            choices = math.ceil(tokens * moe.top_k)
            widest = max(width, moe.intermediate_size // self.mesh.shape[TENSOR])
            values += 3.2 * choices * width  # a row for each choice of an expert
            group = self._execution.expert
            values += 1.7 * group * capacity(choices, group, widest) * widest  # one round of the experts
        return values * self.counts.itemsize

    @cached_property
    def _choice(self) -> Choice:
        """The strategy that the trainer's `auto` takes for the layers with full attention."""
        execution = self._execution.model_copy(update={"strategy": "auto", "ulysses_size": None})
        length = self.config.data.seq_len
        dtype = self.config.train.dtype
        workload = Workload(self.counts.architecture, length, dtype, execution, self.mesh, self._neighbours)
        return workload.choice("full_attention")

    @property
    def _costs(self) -> Costs:
        tensor = self.mesh.shape[TENSOR]
        return self.counts.costs(self._execution, self.card, tensor, self._neighbours, self._extra_passes)

    def _in_layers(self, costs: Costs) -> float:
        sizes = self.mesh.shape
        data = self.config.data
        if self._choice.strategy == LATENT_RING:
            costs = with_latent(costs, self.counts.architecture)
        cost_model = CostModel(costs, self._choice.group_size(sizes[SEQUENCE]))
        per_row = cost_model.ring([data.seq_len], data.seq_len, sizes[SEQUENCE])
        return per_row * data.batch_size / sizes[DATA] / sizes[FSDP] / sizes[PIPELINE]

    def _traffic(self) -> Traffic:
        counts = self.counts
        sizes = self.mesh.shape
        passes = 1 + (self._execution.remat != "none") + self._extra_passes  # the forward ones, with remat's repeat
        stream = self._microbatches * self._tokens * counts.architecture.hidden_size * counts.itemsize
        tensor_exchanges = 4 * (passes + 1) * counts.layers / sizes[PIPELINE]
        routed_exchanges = (5 + 2 * self._extra_passes) * counts.expert_layers / sizes[PIPELINE]
        top_k = counts.moe.top_k if counts.moe else 0
        gathered = passes * counts.itemsize * self._shares.received
        return Traffic(
            tensor=tensor_exchanges * stream * (1 - 1 / sizes[TENSOR]),
            routed=routed_exchanges * SPARE_ROOM * top_k * (1 - 1 / self._execution.expert) * stream,
            weights=self._microbatches * (gathered + self._gradient_size * self._shares.received_trained),
            replicas=2 * (1 - 1 / sizes[DATA]) * self._shares.trained * self._gradient_size,
        )

    def _bandwidth(self, axis: str) -> float:
        """A collective that leaves a host uses the network cards of all its devices on that host."""
        sizes = self.mesh.shape
        span = math.prod(self.mesh.axis_sizes[self.mesh.axis_names.index(axis) :])
        if span <= self.devices_per_host:
            return self.card.link * 1e9
        inner = span // sizes[axis] if axis in (DATA, TENSOR) else sizes[TENSOR]
        return min(self.card.link, self.card.network * max(1, self.devices_per_host // inner)) * 1e9
