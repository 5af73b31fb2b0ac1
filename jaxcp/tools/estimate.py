"""Estimates a static layout's memory, traffic and step time by arithmetic. Each row counts as one document.

The model's sizes come from `parallel.counts` and the memory from `train.memory`. The strategy and `train.remat=auto`
are those that the trainer would choose. If the run samples its answers, each row holds a prompt and as many of
them as `samples_in_a_row` says, and all answers reach their limit.
"""

import math
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from jax.sharding import AbstractMesh

from jaxcp._arrays import ceil_div
from jaxcp.attn.strategies.choice import LATENT_RING, Choice
from jaxcp.generation.layout import GenerationLayout
from jaxcp.models.execution import OFFLOADING, Execution, Remat
from jaxcp.ops.expert_parallel import SPARE_ROOM
from jaxcp.parallel.costs import OVERHEAD, CostModel, Costs
from jaxcp.parallel.counts import ModelCounts, with_latent
from jaxcp.parallel.hardware import Hardware
from jaxcp.parallel.kernels import Kernels, choose_kernels
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.parallel.sharding import DATA, FSDP, PIPELINE, SEQUENCE, TENSOR
from jaxcp.parallel.static import Workload
from jaxcp.tools.cluster import Cluster
from jaxcp.tools.generation_estimate import Demand, GenerationEstimate, estimate_generation, on_cards
from jaxcp.train.config import Config
from jaxcp.train.layouts import extra_forward_passes
from jaxcp.train.memory import Footprint, Memory
from jaxcp.train.remat import first_remat, limit_of_kind, usable_gib
from jaxcp.train.rows import has_trees
from jaxcp.train.teacher import as_student, as_teacher

_HOST_LINK = 25e9  # bytes a second, for offloading


@lru_cache(maxsize=1024)
def _kernels(counts: ModelCounts, card: Hardware, dtype: str, execution: Execution) -> Kernels:
    return choose_kernels(counts.architecture, card.device, dtype, execution)


def samples_in_a_row(config: Config, counts: ModelCounts) -> int:
    """A row holds a prompt's whole group if that can share its prompt and fits, and else one sample."""
    objective = config.objective
    fits = objective.tokens_of_group(1) <= config.data.seq_len
    return objective.samples if fits and has_trees(config, counts.architecture, counts.teachers_architecture) else 1


def demand_of(config: Config, counts: ModelCounts) -> Demand:
    """Returns the sampling of one round, with prompts that fill the rows."""
    objective = config.objective
    is_shared = samples_in_a_row(config, counts) > 1
    answers = objective.tokens_of_group(0) if is_shared else objective.max_new_tokens
    prompt_tokens = max(config.data.seq_len - answers, 1)
    return Demand(objective.prompts_per_round, prompt_tokens, objective.samples, objective.max_new_tokens)


class Traffic(NamedTuple):
    """The bytes that a device sends in a step, outside attention."""

    tensor: float  # an all-gather and a reduce-scatter around each of a layer's two blocks, in each pass
    routed: float  # two all-to-alls of each choice in a forward pass and three in the backward, under even routing
    weights: float  # an all-gather of the weights for each forward pass, and a reduce-scatter of the gradients
    replicas: float  # an all-reduce of the gradients


class Estimate:
    """Estimates a config on a mesh. All bytes and seconds are for one device and one step.

    A teacher has an estimate of its own, for its forward pass, and the figures of this one include that.
    """

    def __init__(
        self, config: Config, counts: ModelCounts, card: Hardware, devices_per_host: int, mesh: AbstractMesh
    ) -> None:
        self.config = config
        self.counts = counts
        self.card = card
        self.devices_per_host = devices_per_host
        self.mesh = mesh
        self._microbatches = config.train.microbatches or mesh.shape[PIPELINE]
        self._extra_passes = extra_forward_passes(config, counts.architecture) if counts.backward_passes else 0
        execution = as_student(config, counts.architecture, counts.teachers_architecture).execution
        self._batches = 1  # of `data.batch_size` rows in a step
        if (objective := config.objective).samples_answers:
            rows = objective.prompts_per_step * objective.samples // samples_in_a_row(config, counts)
            self._batches = ceil_div(rows, config.data.batch_size)
        self._teacher: Estimate | None = None
        if counts.teacher:
            teachers = as_teacher(config, counts.teacher.architecture, mesh.shape[TENSOR])
            self._teacher = Estimate(teachers, counts.teacher, card, devices_per_host, mesh)
            self._teacher._batches = self._batches  # the student may keep apart samples that the teacher could share
        self._neighbours = math.gcd(mesh.shape[SEQUENCE], devices_per_host)
        tensor_groups = math.prod(mesh.shape[axis] for axis in (DATA, FSDP, SEQUENCE))
        # A tensor group holds this many tokens in a microbatch.
        self._tokens = config.data.batch_size * config.data.seq_len / tensor_groups / self._microbatches
        self.footprint: Footprint = Footprint(
            config=config,
            counts=counts,
            mesh=mesh,
            execution=execution,
            kernels=_kernels(counts, card, config.train.dtype, execution),
            tokens=self._tokens,
            microbatches=self._microbatches,
            is_split=mesh.shape[SEQUENCE] > 1,
            has_ring=self._choice.needs_balance(mesh.shape[SEQUENCE]),
            has_reference=config.objective.uses_reference,
            teacher=self._teacher.footprint if self._teacher else None,
        )
        if config.train.remat == "auto":
            self.footprint = self.footprint.under(self.automatic_remat())
        self._execution = self.footprint.execution

    def automatic_remat(self) -> Remat:
        """Returns the policy that `train.remat=auto` starts with, under the config's other settings."""
        return first_remat(self.footprint, limit_of_kind(self.card.kind))

    def memory(self) -> Memory:
        return self.footprint.on_device()

    def on_host(self) -> float:
        return self.footprint.on_host()

    @cached_property
    def sampling(self) -> GenerationEstimate | None:
        """A round's sampling, beside the weights and the optimizer's state. It is None if that does not fit."""
        config = self.config
        architecture = self.counts.architecture
        execution = Execution(expert=self._execution.expert)
        parallelism = Parallelism(on_cards(self.mesh, self.card), execution=execution)  # type: ignore[arg-type]
        layout = GenerationLayout(architecture, config.train.dtype, config.lora, parallelism)
        free_bytes = usable_gib(self.card) * 2**30 - self.memory().state
        cluster = Cluster(self.card, self.mesh.size, self.devices_per_host)
        return estimate_generation(layout, demand_of(config, self.counts), free_bytes, cluster)

    def seconds_with_sampling(self) -> float:
        """If the run samples its answers, each step bears its share of a round's sampling."""
        objective = self.config.objective
        sampling = objective.samples_answers and self.sampling
        return self.seconds() + (sampling.seconds / objective.steps_per_round if sampling else 0)

    def traffic(self) -> float:
        # If computing takes no time and a byte takes a second, then the time in the layers is their traffic.
        costs = replace(self._costs, linear_rate=1e300, attention_rate=1e300, overlaps=False)
        in_attention = self._in_layers(replace(costs, bandwidth_inside=1, bandwidth_between=1))
        return sum(self._traffic(), in_attention) + (self._teacher.traffic() if self._teacher else 0)

    def seconds(self) -> float:
        """Prefetched weights travel beside the computation. Other transfers outside attention are waited for."""
        stages = self.mesh.shape[PIPELINE]
        sent = self._traffic()
        work = self._in_layers(self._costs) + sent.tensor / self._bandwidth(TENSOR)
        is_near = self._execution.expert * self.mesh.shape[TENSOR] <= self.devices_per_host
        work += sent.routed / (self.card.link if is_near else self.card.network) / 1e9
        if self._execution.remat in OFFLOADING:
            work += 2 * self._batches * self.footprint.kept * (self._microbatches if stages == 1 else 1) / _HOST_LINK
        gathers = sent.weights / self._bandwidth(FSDP if self.mesh.shape[FSDP] > 1 else SEQUENCE)
        # Each microbatch also reads the weights and adds up their gradients, as `Scheduler` counts it.
        work *= 1 + OVERHEAD / self._tokens
        bubble = (self._microbatches + stages - 1) / self._microbatches
        in_layers = max(work, gathers) if self._execution.prefetch_weights else work + gathers
        # The update reads and writes the weights and the moments, and reads the gradients for their norm too.
        in_update = (4 * 4 * self.footprint.shares.trained + 2 * self.footprint.moments) / self.card.memory_rate
        in_update += 2 * self.footprint.moments / _HOST_LINK if self.config.train.offload_optimizer else 0
        in_teacher = self._teacher.seconds() if self._teacher else 0
        return in_teacher + bubble * in_layers + in_update + sent.replicas / self._bandwidth(DATA)

    @cached_property
    def _choice(self) -> Choice:
        """The strategy that the trainer's `auto` takes for the layers with full attention."""
        execution = self.config.execution.model_copy(update={"strategy": "auto", "ulysses_size": None})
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
        per_row = cost_model.ring([data.seq_len], data.seq_len, sizes[SEQUENCE], bool(self.counts.backward_passes))
        return per_row * self._batches * data.batch_size / sizes[DATA] / sizes[FSDP] / sizes[PIPELINE]

    def _traffic(self) -> Traffic:
        counts = self.counts
        sizes = self.mesh.shape
        shares = self.footprint.shares
        gradient_size = self.footprint.gradient_size
        # These are the forward passes, with remat's repeat. Under `products` that repeat makes the exchanges too.
        backward = counts.backward_passes
        passes = 1 + backward * (self._execution.remat != "none") + self._extra_passes
        microbatches = self._batches * self._microbatches
        stream = microbatches * self._tokens * counts.architecture.hidden_size * counts.itemsize
        tensor_exchanges = 4 * (passes + backward) * counts.layers / sizes[PIPELINE]
        routed_exchanges = (2 + 3 * backward + 2 * self._extra_passes) * counts.expert_layers / sizes[PIPELINE]
        top_k = counts.moe.top_k if counts.moe else 0
        gathered = passes * counts.itemsize * shares.received
        return Traffic(
            tensor=tensor_exchanges * stream * (1 - 1 / sizes[TENSOR]),
            routed=routed_exchanges * SPARE_ROOM * top_k * (1 - 1 / self._execution.expert) * stream,
            weights=microbatches * (gathered + gradient_size * shares.received_trained),
            replicas=2 * (1 - 1 / sizes[DATA]) * shares.trained * gradient_size,
        )

    def _bandwidth(self, axis: str) -> float:
        """A collective that leaves a host uses the network cards of all its devices on that host."""
        sizes = self.mesh.shape
        span = math.prod(self.mesh.axis_sizes[self.mesh.axis_names.index(axis) :])
        if span <= self.devices_per_host:
            return self.card.link * 1e9
        inner = span // sizes[axis] if axis in (DATA, TENSOR) else sizes[TENSOR]
        return min(self.card.link, self.card.network * max(1, self.devices_per_host // inner)) * 1e9
