"""A static layout's memory, traffic and step time, by arithmetic. Each row is taken to be one document."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh

from jaxcp._arrays import ceil_div
from jaxcp.kernels.delta import CHUNK
from jaxcp.layout.costs import Costs
from jaxcp.layout.scheduler import OVERHEAD
from jaxcp.models.decoder import Decoder
from jaxcp.models.remat import Remat
from jaxcp.models.sharding import DATA, FSDP, PIPELINE, SEQUENCE, TENSOR, names_in, weight_spec
from jaxcp.models.stack import find_pattern
from jaxcp.parallel.hardware import Hardware
from jaxcp.plan.compiled import Memory
from jaxcp.plan.timeline import Static
from jaxcp.strategies.choice import LATENT_RING, Problem, choose
from jaxcp.train.config import Config
from jaxcp.train.layouts import costs_of, ring_costs, sendable_latent

_HOST_LINK = 25e9  # bytes a second, for offloading


class Thrift(NamedTuple):
    """The settings under `train` that trade time for memory."""

    microbatches: int
    remat: Remat
    mlp_tile: int | None


class Working(NamedTuple):
    """Bytes that come and go, of which several copies are alive at the peak."""

    gradients: float  # a device's shards
    accumulated: float  # the same, where microbatches add up
    embedding: float
    layer: float
    hidden: float
    mlp: float
    ring: float
    unrolled: float  # of the other layers in one turn of the scan
    experts: float  # gathered, of all layers in one turn
    states: float  # of a recurrence, at each of its chunks


# How many: a fit to the compiler's count, on the layouts that `benchmarks.plan_memory` names.
COPIES = Working(
    gradients=1.4,
    accumulated=1.2,
    embedding=1.4,
    layer=1.3,
    hidden=2.3,
    mlp=5.2,
    ring=1,
    unrolled=7.9,
    experts=1.85,
    states=16,
)


class Model:
    """What is needed of a model's shapes, read once for all layouts."""

    def __init__(self, decoder: Decoder) -> None:
        self.architecture, self.itemsize = decoder.architecture, decoder.dtype.itemsize
        self.matrix_weights, self.period = decoder.matrix_weights, find_pattern(self.architecture.blocks).period
        self.layers = len(self.architecture.trained_blocks)
        self.units = self.architecture.intermediate_size  # of the widest MLP that takes all tokens at once
        if (experts := self.architecture.experts) and all(each.has_experts for each in self.architecture.blocks):
            self.units = experts.shared_units
        self.shapes = [(names_in(path), x.shape) for path, x in jax.tree.leaves_with_path(decoder.weights())]


@dataclass(frozen=True)
class Estimate:
    """Bytes and seconds are of one device and one step."""

    config: Config
    model: Model
    card: Hardware
    devices_per_host: int
    mesh: AbstractMesh

    def memory(self, thrift: Thrift) -> Memory:
        state = 4 * self._own_weights * (3 if self.config.optimizer.name == "adamw" else 1)
        working = math.fsum(copies * size for copies, size in zip(COPIES, self.working(thrift), strict=True))
        return Memory(state, self.saved(thrift) * (thrift.remat != "offload") + working)

    def saved(self, thrift: Thrift) -> float:
        """What the forward pass keeps for the backward pass."""
        architecture, stages = self.model.architecture, self.mesh.shape[PIPELINE]
        hidden, heads = architecture.hidden_size, architecture.num_attention_heads * architecture.value_dim
        widths = {"full": hidden, "layer": hidden + heads, "offload": hidden + heads}
        everything = 4 * hidden + 3 * heads + 3 * self.model.units * (not thrift.mlp_tile)
        in_flight = thrift.microbatches + stages - 1 if stages > 1 else 1
        per_layer = self._tokens(thrift) * widths.get(thrift.remat, everything) * self.model.itemsize
        if thrift.remat == "none":  # the gathered weights too, and each block's input from all the tensor devices
            per_layer += self._layer_weights * self.model.itemsize * self.mesh.shape[TENSOR]
            per_layer += 2 * hidden * self._tokens(thrift) * self.model.itemsize * (self.mesh.shape[TENSOR] - 1)
        return in_flight * self.model.layers / stages * per_layer / self.mesh.shape[TENSOR]

    def working(self, thrift: Thrift) -> Working:
        architecture, sizes, tokens = self.model.architecture, self.mesh.shape, self._tokens(thrift)
        heads = architecture.num_attention_heads * architecture.dim / sizes[TENSOR]
        in_mlp = min(tokens, thrift.mlp_tile or tokens) * self.model.units / sizes[TENSOR]
        delta = architecture.delta
        at_once = thrift.microbatches if sizes[PIPELINE] > 1 else 1
        return Working(
            gradients=4 * self._own_weights,
            accumulated=4 * self._own_weights * (thrift.microbatches > 1),
            embedding=4 * architecture.vocab_size * architecture.hidden_size / sizes[TENSOR],
            layer=4 * self._layer_weights,
            hidden=tokens * at_once * architecture.hidden_size * self.model.itemsize,
            mlp=in_mlp * self.model.itemsize,
            ring=4 * tokens * heads * (self._strategy[0] < sizes[SEQUENCE]),
            unrolled=(self.model.period - 1) * tokens * architecture.hidden_size * self.model.itemsize,
            experts=4 * self._layer_weights * self.model.period * bool(architecture.expert_layers),
            states=4 * tokens / CHUNK * delta.heads * delta.dim * delta.value_dim / sizes[TENSOR] if delta else 0,
        )

    def traffic(self, thrift: Thrift) -> float:
        free = {"linear_rate": 1e300, "attention_rate": 1e300, "overlaps": False}
        a_byte_a_second = replace(self._costs(thrift), bandwidth_inside=1, bandwidth_between=1, **free)  # type: ignore[arg-type]
        of_attention = self._in_layers(thrift, a_byte_a_second)
        return of_attention + self._tensor_bytes(thrift) + self._weight_bytes(thrift) + self._replica_bytes

    def seconds(self, thrift: Thrift) -> float:
        """Weights are gathered beside the work, and all else that is not attention's waits."""
        stages, architecture = self.mesh.shape[PIPELINE], self.model.architecture
        work = self._in_layers(thrift, self._costs(thrift)) + self._tensor_bytes(thrift) / self._bandwidth(TENSOR)
        if thrift.mlp_tile:
            again = 2 * 3 * architecture.hidden_size * self.model.units * self.model.layers
            work += again * self._step_tokens / self.mesh.size / self._costs(thrift._replace(remat="none")).linear_rate
        if thrift.remat == "offload":
            work += 2 * self.saved(thrift) * (thrift.microbatches if stages == 1 else 1) / _HOST_LINK
        gathers = self._weight_bytes(thrift) / self._bandwidth(FSDP if self.mesh.shape[FSDP] > 1 else SEQUENCE)
        # Each microbatch also reads the weights and adds up their gradients, as `Scheduler` counts it.
        work *= 1 + OVERHEAD / self._tokens(thrift)
        bubble = (thrift.microbatches + stages - 1) / thrift.microbatches
        return bubble * max(work, gathers) + self._replica_bytes / self._bandwidth(DATA)

    @cached_property
    def _own_weights(self) -> float:
        def parts(names: list, shape: tuple[int, ...]) -> int:
            axes = jax.tree.leaves(tuple(weight_spec(names, shape, self.mesh)))
            return math.prod(self.mesh.shape[axis] for axis in axes)

        return sum(math.prod(shape) / parts(names, shape) for names, shape in self.model.shapes)

    @cached_property
    def _layer_weights(self) -> float:
        """That a device computes with."""
        in_layers = sum(math.prod(shape) for names, shape in self.model.shapes if "layers" in names)
        return in_layers / self.model.architecture.num_hidden_layers / self.mesh.shape[TENSOR]

    @cached_property
    def _strategy(self) -> tuple[int, bool]:
        """The all-to-all's size and whether a latent travels, as `auto` chooses for the layers that see everything."""
        architecture, devices, tensor = self.model.architecture, self.mesh.shape[SEQUENCE], self.mesh.shape[TENSOR]
        tokens, latent = ceil_div(self.config.data.seq_len, devices), sendable_latent(self.config.train, architecture)
        problem = Problem(
            devices=devices,
            devices_per_host=math.gcd(devices, self.devices_per_host),
            queries=tokens,
            keys=tokens,
            heads=ceil_div(architecture.num_attention_heads, tensor),
            key_heads=ceil_div(architecture.key_heads, tensor),
            width=architecture.dim + architecture.value_dim,
            itemsize=self.model.itemsize,
            halo="has no window",
            needs_zigzag=False,
            latent_width=latent.width if latent else None,
        )
        choice = choose("auto", None, problem, within_host=True)
        return problem.group_size(choice), choice.strategy == LATENT_RING

    @property
    def _step_tokens(self) -> int:
        return self.config.data.batch_size * self.config.data.seq_len

    def _tokens(self, thrift: Thrift) -> float:
        """Of a tensor group, in a microbatch."""
        return (
            self._step_tokens
            / math.prod(self.mesh.shape[axis] for axis in (DATA, FSDP, SEQUENCE))
            / thrift.microbatches
        )

    def _costs(self, thrift: Thrift) -> Costs:
        train = self.config.train.model_copy(update={"remat": thrift.remat})
        neighbours = math.gcd(self.mesh.shape[SEQUENCE], self.devices_per_host)
        return costs_of(
            train, self.model.architecture, self.model.matrix_weights, self.mesh.shape, self.card, neighbours
        )

    def _in_layers(self, thrift: Thrift, costs: Costs) -> float:
        sizes, data = self.mesh.shape, self.config.data
        rows = data.batch_size // sizes[DATA] // sizes[FSDP] // thrift.microbatches
        ulysses_size, sends_latent = self._strategy
        costs = ring_costs(costs, self.model.architecture, sends_latent)
        layout = Static(data.seq_len, 1, sizes[SEQUENCE], ulysses_size, 1, False, costs)
        return layout.seconds([np.array([data.seq_len])]) * rows * thrift.microbatches / sizes[PIPELINE]

    def _tensor_bytes(self, thrift: Thrift) -> float:
        """A gather and a scatter around each of a layer's two blocks, in each pass and again under remat."""
        architecture, size = self.model.architecture, self.mesh.shape[TENSOR]
        exchanges = 4 * (2 if thrift.remat == "none" else 3) * self.model.layers / self.mesh.shape[PIPELINE]
        each = self._tokens(thrift) * architecture.hidden_size * self.model.itemsize * (size - 1) / size
        return thrift.microbatches * exchanges * each

    def _weight_bytes(self, thrift: Thrift) -> float:
        """Gathered in each pass, unless all is kept, and their gradients scattered."""
        others = self.mesh.shape[FSDP] * self.mesh.shape[SEQUENCE] - 1
        per_weight = self.model.itemsize * (1 if thrift.remat == "none" else 2) + self._gradient_size
        return thrift.microbatches * others * self._own_weights * per_weight

    @property
    def _replica_bytes(self) -> float:
        return 2 * (1 - 1 / self.mesh.shape[DATA]) * self._own_weights * self._gradient_size

    @property
    def _gradient_size(self) -> int:
        return 2 if self.config.train.gradient_dtype == "bfloat16" else 4

    def _bandwidth(self, axis: str) -> float:
        """A collective that leaves a host does so over the network cards of all its devices there."""
        sizes, names = self.mesh.shape, self.mesh.axis_names
        span = math.prod(sizes[name] for name in names[names.index(axis) :])
        if span <= self.devices_per_host:
            return self.card.link * 1e9
        inner = span // sizes[axis] if axis in (DATA, TENSOR) else sizes[TENSOR]
        return min(self.card.link, self.card.network * max(1, self.devices_per_host // inner)) * 1e9
