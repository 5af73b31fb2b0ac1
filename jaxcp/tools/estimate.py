"""Estimates a static layout's memory, traffic and step time by arithmetic. Each row counts as one document.

The time inside the layers comes from `parallel.costs`, and the strategy is the one that the trainer would choose.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
from flax.traverse_util import flatten_dict
from jax.sharding import AbstractMesh

from jaxcp.attn.strategies.choice import LATENT_RING, Choice
from jaxcp.models.decoder import Decoder
from jaxcp.models.execution import OFFLOADING, Execution, Remat
from jaxcp.models.layers.basic import ParamSpec
from jaxcp.models.layers.stack import find_pattern
from jaxcp.ops.delta_rule import CHUNK
from jaxcp.ops.expert_parallel import SPARE_ROOM, capacity
from jaxcp.parallel.costs import OVERHEAD, CostModel, Costs, with_latent
from jaxcp.parallel.hardware import Hardware
from jaxcp.parallel.kernels import choose_kernels
from jaxcp.parallel.layout import heads_at_once
from jaxcp.parallel.sharding import DATA, FSDP, PIPELINE, SEQUENCE, TENSOR, weight_spec
from jaxcp.parallel.static import Workload
from jaxcp.train.config import Config, TrainConfig
from jaxcp.train.host_memory import kept_width, layers_kept
from jaxcp.train.layouts import training_costs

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


class WorkingMemory(NamedTuple):
    """The sizes in bytes of the temporary arrays. Several copies of each are alive at the peak."""

    gradients: float  # a device's shards
    accumulated: float  # the sum of the gradients, if there are several microbatches
    embedding: float
    layer: float
    prefetched: float  # the next layer's gathered weights, and the last one's whole gradients
    hidden: float
    mlp: float
    heads: float  # q for the heads that run at once
    exchanged: float  # the same, if several devices split a row
    tiled: float  # attention's output and the sums, which all tiles of heads share
    adapted: float  # the same, if LoRA adds its own outputs to them
    ring: float
    fused_sums: float  # the float32 dq, dk and dv of `mosaic_fused`; a ring has them with any kernel
    unrolled: float  # the activations of the other layers in one iteration of the scan
    experts: float  # the gathered experts of all layers in one iteration
    routed: float  # a row for each choice of an expert
    round: float  # the widest activation of one round of the experts
    states: float  # DeltaNet's states at each of its chunks


# How many copies of each are alive. `benchmarks.plan_memory` fits these to the compiler's own count.
COPIES = WorkingMemory(
    gradients=1.1,
    accumulated=1.4,
    embedding=0.3,
    layer=0.8,
    prefetched=1.9,
    hidden=1.8,
    mlp=6.6,
    heads=6.4,
    exchanged=1.4,
    tiled=4.3,
    adapted=3.1,
    ring=0.2,
    fused_sums=0.5,
    unrolled=12.3,
    experts=0.3,
    routed=3.2,
    round=1.7,
    states=4.9,
)


class Model:
    """The sizes of a model that the estimates need. They are read once for all layouts."""

    def __init__(self, decoder: Decoder) -> None:
        self.architecture, self.itemsize = decoder.architecture, decoder.dtype.itemsize
        self.active_weights, self.period = decoder.active_weights, find_pattern(self.architecture.layers).period
        self.layers = len(self.architecture.trained_layers)
        self.moe = self.architecture.moe if self.architecture.expert_layers else None
        # This is the size of the widest MLP that sees all tokens.
        dense = max(map(self.architecture.mlp_size, self.architecture.layers))
        self.intermediate_size = dense or (self.moe.shared_intermediate_size if self.moe else 0)
        weights = decoder.weights()
        shapes = jax.tree.map(lambda spec, x: (spec, x.shape), decoder.param_specs(), weights)
        self.shapes, self.trained = (list(flatten_dict(tree).values()) for tree in (shapes, decoder.trained(shapes)))
        self.weights_in_layers = sum(x.size for x in jax.tree.leaves(weights["layers"]))
        in_layers = flatten_dict(shapes["layers"]).values()
        self.weights_in_experts = sum(math.prod(shape) for spec, shape in in_layers if "experts" in spec.axes)


@dataclass(frozen=True)
class Estimate:
    """All bytes and seconds are for one device and one step."""

    config: Config
    model: Model
    card: Hardware
    devices_per_host: int
    mesh: AbstractMesh
    expert: int = 1
    _choices: dict[int | None, Choice] = field(default_factory=dict, init=False)  # by the size of a tile of heads

    def memory(self, policy: MemoryPolicy) -> Memory:
        frozen = self._own_weights - (0 if self._has_reference else self._own_trained)
        moments = 0 if policy.offload_optimizer else self._moments
        state = 4 * self._own_trained + self.model.itemsize * frozen + moments
        alive = WorkingMemory(*(count * size for count, size in zip(COPIES, self.working(policy), strict=True)))
        # A layer's blocks run one after another, so only the largest of their peaks counts.
        attention = alive.heads + alive.exchanged + alive.tiled + alive.adapted + alive.ring + alive.fused_sums
        blocks = alive.mlp + alive.routed + alive.round, attention, alive.states
        saved = 0 if policy.remat in OFFLOADING else self.saved(policy)
        temporary = math.fsum(alive) - sum(blocks) + max(blocks) + saved
        in_update = alive.gradients + 2 * self._moments if policy.offload_optimizer else 0
        return Memory(state, max(temporary, in_update))

    def on_host(self, policy: MemoryPolicy) -> float:
        """Returns the bytes that a device offloads. If there are any, a save's copy of the state lies beside them."""
        activations = self.saved(policy) if policy.remat in OFFLOADING else 0
        offloaded = activations + policy.offload_optimizer * self._moments
        return offloaded and offloaded + 4 * self._own_trained + self._moments

    def saved(self, policy: MemoryPolicy) -> float:
        """Returns the bytes that the forward pass keeps for the backward pass."""
        architecture = self.model.architecture
        configs = [architecture.attention_config(kind) for kind in architecture.kinds]
        hidden, heads = architecture.hidden_size, sum(each.heads * each.value_dim for each in configs) / len(configs)
        width = kept_width(architecture, policy.remat)
        if policy.remat == "none":
            width = 4 * hidden + (1 if policy.head_tile else 3) * heads
            width += 0 if policy.mlp_tile else 3 * self.model.intermediate_size
        per_layer = self._tokens(policy) * width * self.model.itemsize
        if policy.remat == "none":  # the gathered weights too, and each block's input from all the tensor devices
            per_layer += self._layer_weights * self.model.itemsize * self.mesh.shape[TENSOR]
            per_layer += 2 * hidden * self._tokens(policy) * self.model.itemsize * (self.mesh.shape[TENSOR] - 1)
        return layers_kept(architecture, self.mesh, policy.microbatches) * per_layer / self.mesh.shape[TENSOR]

    def working(self, policy: MemoryPolicy) -> WorkingMemory:
        architecture, sizes, tokens = self.model.architecture, self.mesh.shape, self._tokens(policy)
        attention = architecture.attention_config("full_attention")
        all_heads, _ = heads_at_once(attention, sizes[TENSOR], None)
        heads, kv_heads = heads_at_once(attention, sizes[TENSOR], policy.head_tile)
        has_ring = self._choice(policy).needs_balance(sizes[SEQUENCE])
        is_prefetched = policy.prefetch_weights and sizes[FSDP] * sizes[SEQUENCE] > 1
        gradient_size = self._gradient_size * self._own_trained / self._own_weights
        in_mlp = min(tokens, policy.mlp_tile or tokens) * self.model.intermediate_size / sizes[TENSOR]
        delta = architecture.deltanet
        at_once = policy.microbatches if sizes[PIPELINE] > 1 else 1
        choices, in_round = 0, 0
        if moe := self.model.moe:
            choices = math.ceil(tokens * moe.top_k)
            widest = max(architecture.hidden_size, moe.intermediate_size // sizes[TENSOR])
            in_round = self.expert * capacity(choices, self.expert, widest) * widest
        in_heads = tokens * heads * attention.dim * self.model.itemsize
        tiled = tokens * all_heads * attention.value_dim * self.model.itemsize * (heads < all_heads)
        return WorkingMemory(
            gradients=4 * self._own_trained,
            accumulated=4 * self._own_trained * (policy.microbatches > 1),
            embedding=4 * architecture.vocab_size * architecture.hidden_size / sizes[TENSOR],
            layer=4 * self._layer_weights,
            prefetched=(self.model.itemsize + gradient_size) * self._layer_weights * is_prefetched,
            hidden=tokens * at_once * architecture.hidden_size * self.model.itemsize,
            mlp=in_mlp * self.model.itemsize,
            heads=in_heads,
            exchanged=in_heads * (sizes[SEQUENCE] > 1),
            tiled=tiled,
            adapted=tiled * bool(self.config.lora),
            ring=4 * tokens * heads * attention.dim * has_ring,
            fused_sums=4 * tokens * (heads + 2 * kv_heads) * attention.dim * (self._is_fused and not has_ring),
            unrolled=(self.model.period - 1) * tokens * architecture.hidden_size * self.model.itemsize,
            experts=4 * self._layer_weights * self.model.period * bool(architecture.expert_layers),
            routed=choices * architecture.hidden_size * self.model.itemsize,
            round=in_round * self.model.itemsize,
            states=4 * tokens / CHUNK * delta.heads * delta.dim * delta.value_dim / sizes[TENSOR] if delta else 0,
        )

    def traffic(self, policy: MemoryPolicy) -> float:
        free = {"linear_rate": 1e300, "attention_rate": 1e300, "overlaps": False}
        a_byte_a_second = replace(self._costs(policy), bandwidth_inside=1, bandwidth_between=1, **free)  # type: ignore[arg-type]
        attention_bytes = self._in_layers(policy, a_byte_a_second)
        activation_bytes = attention_bytes + self._tensor_bytes(policy) + self._routed_bytes(policy)
        return activation_bytes + self._weight_bytes(policy) + self._replica_bytes

    def seconds(self, policy: MemoryPolicy) -> float:
        """Prefetched weights travel beside the computation. Other transfers outside attention are waited for."""
        stages, architecture = self.mesh.shape[PIPELINE], self.model.architecture
        work = self._in_layers(policy, self._costs(policy)) + self._tensor_bytes(policy) / self._bandwidth(TENSOR)
        is_near = self.expert * self.mesh.shape[TENSOR] <= self.devices_per_host
        work += self._routed_bytes(policy) / (self.card.link if is_near else self.card.network) / 1e9
        again = 3 * self.model.intermediate_size if policy.mlp_tile else 0  # the outputs of the repeated products
        if policy.head_tile:
            again += (architecture.num_attention_heads + 2 * architecture.kv_heads) * architecture.dim
        flops = 2 * again * architecture.hidden_size * self.model.layers * self._step_tokens / self.mesh.size
        work += flops / self._costs(policy._replace(remat="none")).linear_rate
        if policy.remat in OFFLOADING:
            work += 2 * self.saved(policy) * (policy.microbatches if stages == 1 else 1) / _HOST_LINK
        gathers = self._weight_bytes(policy) / self._bandwidth(FSDP if self.mesh.shape[FSDP] > 1 else SEQUENCE)
        # Each microbatch also reads the weights and adds up their gradients, as `Scheduler` counts it.
        work *= 1 + OVERHEAD / self._tokens(policy)
        bubble = (policy.microbatches + stages - 1) / policy.microbatches
        in_layers = max(work, gathers) if policy.prefetch_weights else work + gathers
        in_update = 2 * self._moments / _HOST_LINK if policy.offload_optimizer else 0
        return bubble * in_layers + in_update + self._replica_bytes / self._bandwidth(DATA)

    @cached_property
    def _is_fused(self) -> bool:
        config = self.config
        kernels = choose_kernels(self.model.architecture, self.card.device, config.train.dtype, config.execution)
        return any(choice.name == "mosaic_fused" for choice in kernels.choices)

    @property
    def _moments(self) -> float:
        return 4 * self._own_trained * {"adamw": 2, "muon": 1, "sgd": 0}[self.config.optimizer.name]

    @cached_property
    def _own_weights(self) -> float:
        return self._on_one_device(self.model.shapes)

    @cached_property
    def _own_trained(self) -> float:
        return self._on_one_device(self.model.trained)

    @property
    def _has_reference(self) -> bool:
        return self.config.objective.name == "dpo"

    def _on_one_device(self, shapes: list[tuple[ParamSpec, tuple[int, ...]]]) -> float:
        def parts(spec: ParamSpec, shape: tuple[int, ...]) -> int:
            axes = jax.tree.leaves(tuple(weight_spec(spec, shape, self.mesh, expert=self.expert)))
            return math.prod(self.mesh.shape[axis] for axis in axes)

        return sum(math.prod(shape) / parts(spec, shape) for spec, shape in shapes)

    @cached_property
    def _layer_weights(self) -> float:
        """How many gathered weights one device holds while a layer runs."""
        elsewhere = self.model.weights_in_experts * (1 - 1 / self.expert)
        in_layer = (self.model.weights_in_layers - elsewhere) / self.model.architecture.num_hidden_layers
        return in_layer / self.mesh.shape[TENSOR]

    def _choice(self, policy: MemoryPolicy) -> Choice:
        """Returns the strategy that the trainer's `auto` takes for the layers with full attention."""
        if policy.head_tile not in self._choices:
            train, devices = self.config.train, self.mesh.shape[SEQUENCE]
            hosts = devices, math.gcd(devices, self.devices_per_host), self.mesh.shape[TENSOR]
            execution = Execution(quantize=train.quantize, head_tile=policy.head_tile)
            workload = Workload(self.model.architecture, self.config.data.seq_len, train.dtype, *hosts, execution)
            self._choices[policy.head_tile] = workload.choice("full_attention")
        return self._choices[policy.head_tile]

    @property
    def _step_tokens(self) -> int:
        return self.config.data.batch_size * self.config.data.seq_len

    def _tokens(self, policy: MemoryPolicy) -> float:
        """Returns the tokens that one tensor-parallel group holds in a microbatch."""
        devices = math.prod(self.mesh.shape[axis] for axis in (DATA, FSDP, SEQUENCE))
        return self._step_tokens / devices / policy.microbatches

    def _costs(self, policy: MemoryPolicy) -> Costs:
        train, sizes = self.config.train.model_copy(update={"remat": policy.remat}), self.mesh.shape
        neighbours = math.gcd(sizes[SEQUENCE], self.devices_per_host)
        return training_costs(train, self.model, self.card, sizes[TENSOR], neighbours)

    def _in_layers(self, policy: MemoryPolicy, costs: Costs) -> float:
        sizes, data = self.mesh.shape, self.config.data
        rows = data.batch_size // sizes[DATA] // sizes[FSDP] // policy.microbatches
        if self._choice(policy).strategy == LATENT_RING:
            costs = with_latent(costs, self.model.architecture)
        cost_model = CostModel(costs, self._choice(policy).group_size(sizes[SEQUENCE]))
        per_row = cost_model.ring([data.seq_len], data.seq_len, sizes[SEQUENCE])
        return per_row * rows * policy.microbatches / sizes[PIPELINE]

    def _tensor_bytes(self, policy: MemoryPolicy) -> float:
        """Counts an all-gather and a reduce-scatter around each of a layer's two blocks, in each pass and in remat."""
        architecture, size = self.model.architecture, self.mesh.shape[TENSOR]
        exchanges = 4 * (2 if policy.remat == "none" else 3) * self.model.layers / self.mesh.shape[PIPELINE]
        each = self._tokens(policy) * architecture.hidden_size * self.model.itemsize * (size - 1) / size
        return policy.microbatches * exchanges * each

    def _weight_bytes(self, policy: MemoryPolicy) -> float:
        """Counts an all-gather of the weights in each pass (in only one without remat), and a reduce-scatter."""
        gathers = self.model.itemsize * ((1 if policy.remat == "none" else 2) + self._has_reference)
        return policy.microbatches * (gathers * self._gathered[0] + self._gradient_size * self._gathered[1])

    @cached_property
    def _gathered(self) -> list[float]:
        """How many of all the weights, and of the trained ones, a device receives to compute with them."""
        devices = self.mesh.shape[FSDP] * self.mesh.shape[SEQUENCE]

        def received(shapes: list[tuple[ParamSpec, tuple[int, ...]]]) -> float:
            experts = self._on_one_device([each for each in shapes if "experts" in each[0].axes])
            return (devices - 1) * self._on_one_device(shapes) - (devices - devices // self.expert) * experts

        return [received(self.model.shapes), received(self.model.trained)]

    def _routed_bytes(self, policy: MemoryPolicy) -> float:
        """Counts two all-to-alls of each choice in the forward pass and three in the backward, under even routing."""
        architecture, top_k = self.model.architecture, self.model.moe.top_k if self.model.moe else 0
        exchanges = (5 + 2 * self._has_reference) * architecture.expert_layers / self.mesh.shape[PIPELINE]
        rows = SPARE_ROOM * self._tokens(policy) * top_k * (1 - 1 / self.expert)
        return policy.microbatches * exchanges * rows * architecture.hidden_size * self.model.itemsize

    @property
    def _replica_bytes(self) -> float:
        return 2 * (1 - 1 / self.mesh.shape[DATA]) * self._own_trained * self._gradient_size

    @property
    def _gradient_size(self) -> int:
        return 2 if self.config.train.gradient_dtype == "bfloat16" else 4

    def _bandwidth(self, axis: str) -> float:
        """A collective that leaves a host uses the network cards of all its devices on that host."""
        sizes, names = self.mesh.shape, self.mesh.axis_names
        span = math.prod(sizes[name] for name in names[names.index(axis) :])
        if span <= self.devices_per_host:
            return self.card.link * 1e9
        inner = span // sizes[axis] if axis in (DATA, TENSOR) else sizes[TENSOR]
        return min(self.card.link, self.card.network * max(1, self.devices_per_host // inner)) * 1e9
