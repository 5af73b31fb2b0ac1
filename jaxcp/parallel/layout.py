"""The protocol that static and dynamic layouts share.

A layout decides which device holds which token of a batch, and which strategy each layer's attention takes. It
reorders a batch once, on the host, and all layers then work in that order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P, lax
from jax.sharding import Mesh

from jaxcp.attn.placement import Names, device_of
from jaxcp.attn.plan import Plan
from jaxcp.attn.strategies.base import Job
from jaxcp.models.architecture import Architecture
from jaxcp.models.execution import KEEPING_PRODUCTS, Execution
from jaxcp.models.visibility import CAUSAL, LayerKind, MaskKind
from jaxcp.ops.expert_parallel import ExpertGroup
from jaxcp.parallel.batch import Batch, Row
from jaxcp.parallel.kernels import Kernels
from jaxcp.parallel.sharding import TRAINER_AXES, MeshAxes, size_of

DocumentLengths = Callable[[int], list[np.ndarray]]  # from a step, counted from 1, to the lengths in each of its rows
Overrides = dict[str, dict[str, Any]]  # new values for a config, by section and key


class Fetched(NamedTuple):
    batch: Batch  # on its devices
    metrics: dict[str, Any]  # what the layout adds to the step's metrics


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    mesh: Mesh  # a loaded model gives an abstract one, and calls no method that runs on the host
    axes: MeshAxes = TRAINER_AXES
    architecture: Architecture
    seq_len: int
    kernels: Kernels
    execution: Execution
    mask_kind: MaskKind = CAUSAL
    microbatches: int = 1  # into how many a device's rows are cut, where that number is fixed
    capacity: int = 1  # a batch has this many times the usual rows, and as many times the microbatches
    is_in_train_step: bool = False  # whether the weights' gradients are being taken
    has_lengths: bool = False  # whether a batch has `lengths` even if this model needs none, as its teacher may

    @property
    @abstractmethod
    def axis(self) -> Names:
        """The mesh axes whose devices may share a document."""

    @property
    @abstractmethod
    def batch_spec(self) -> P: ...

    @property
    @abstractmethod
    def has_ring(self) -> bool:
        """Whether some layer's keys go round a ring."""

    @property
    def score_spec(self) -> P:
        """How the tokens' losses are split."""
        return self.batch_spec

    @property
    def tensor(self) -> int:
        """The number of devices in a tensor group."""
        return size_of(self.mesh, self.axes.tensor)

    @property
    def unrolls_layers(self) -> bool:
        """Whether each layer is compiled by itself, and not as one turn of a loop.

        A loop copies all that a layer keeps for the backward pass into a stack, and out of it again. On a GPU, those
        copies are worth a longer compile to avoid if the layers keep their products' results.
        """
        device = device_of(self.mesh)
        return self.execution.remat in KEEPING_PRODUCTS and device is not None and device.platform != "cpu"

    # These methods run on the host.

    @abstractmethod
    def fetch(self, row: Callable[[int], Row], batch_size: int) -> Fetched:
        """Puts a batch on the devices.

        Each host reads only what its own devices need: their rows, or in a dynamic layout their tokens.
        """

    @abstractmethod
    def reorder(self, batch: Batch) -> Batch:
        """Returns the whole batch, still on the host, in the order that `fetch` gives it."""

    @abstractmethod
    def describe_strategy(self) -> str: ...

    @abstractmethod
    def tokens_at_once(self, batch_size: int) -> float:
        """Returns the tokens that one tensor group holds in a microbatch."""

    def most_microbatches(self, batch_size: int) -> int:
        return self.microbatches

    @abstractmethod
    def scaled_down(self, batch_size: int, tokens_per_device: int) -> Overrides:
        """Gives the settings of a smaller layout that makes the same kinds of exchange, for `jaxcp verify`."""

    @abstractmethod
    def variants(self, full_size: Self) -> list[Self]:
        """Returns this scaled-down layout with each choice of strategies that the full-size one may run with."""

    def fitted(self, documents: DocumentLengths) -> Self:
        """Returns a layout whose shapes suit the run's documents, if its shapes depend on them."""
        return self

    def following(self, student: Self) -> Self:
        """Returns a teacher's layout for the batches that the student's arranges."""
        return replace(self, is_in_train_step=student.is_in_train_step)

    def distribute(self, batch: Batch) -> Batch:
        return self.fetch(partial(Row.of, batch), len(batch.tokens)).batch

    @property
    def batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.batch_spec)

    @property
    def expert_group(self) -> ExpertGroup | None:
        """The groups of `parallel.expert`. They lie on the devices that store the weights."""
        size = self.execution.expert
        if size == 1 or not self.architecture.moe:
            return None
        experts = self.architecture.moe.num_experts
        devices = size_of(self.mesh, self.axes.storage)
        return ExpertGroup(size, experts // (size if experts % devices else devices), self.axes.storage, devices)

    def _on_devices(self, local: Batch, shape: tuple[int, int]) -> Batch:
        """Makes arrays of `shape` from the rows or the slots that this host's devices hold."""
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(self.batch_sharding, x, shape), local)

    def _for_model(self, row: Row) -> Row:
        """Adds the labels that depend on a token's neighbours, while each token still lies next to them."""
        row = row.looking_ahead(self.architecture.mtp_depth)
        return row.with_lengths() if self.has_lengths or self.seq_len > self.architecture.fixed_rope_length else row

    # These methods run inside `shard_map`, on one device's shards.

    @abstractmethod
    def split(self, batch: Batch) -> tuple[Batch, Any]:
        """Returns the parts that run one after another, along a new first axis, and how many of them hold tokens."""

    @abstractmethod
    def plan(self, kind: LayerKind, job: Job) -> Plan:
        """Returns the plan for this kind of layer, with the strategy that was chosen when the layout was built."""

    def _count_used(self, parts: Batch) -> Array:
        """Counts the parts up to the last that holds a token on any device."""
        is_used = (parts.segment_ids.array >= 0).any((1, 2))
        return lax.pmax(jnp.max(jnp.arange(len(is_used)) + 1, where=is_used, initial=0), self.axes.pool)
