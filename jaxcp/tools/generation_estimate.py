"""Estimates the memory and the time of a call of `generate` by arithmetic, for cards that need not be there.

The layout and the batches are those that `generate` itself would choose.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxcp._arrays import ceil_div
from jaxcp._terminal import table
from jaxcp.generation.batches import Row, fitted_layout, in_batches
from jaxcp.generation.layout import GenerationLayout, Shape
from jaxcp.generation.memory import GenerationMemory, weights_read
from jaxcp.generation.request import PromptError
from jaxcp.parallel.costs import CostModel
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.hardware import Hardware
from jaxcp.tools.absent import absent_devices
from jaxcp.tools.cluster import Cluster
from jaxcp.tools.generation_programs import GenerationPrograms

# These times are assumed. The numbers of operations are fitted to `benchmarks.generation_counts`.
LAUNCH_SECONDS = 2e-6
COLLECTIVE_SECONDS = 10e-6
_COLLECTIVE_SECONDS_BETWEEN_HOSTS = 30e-6
_PASSES_OVER_LOGITS = 5
_LAUNCHES_IN_A_LAYER = 25
_MORE_LAUNCHES_FOR_EXPERTS = 20
_SEQUENCE_COLLECTIVES_IN_A_LAYER = 6
_TENSOR_COLLECTIVES_IN_A_LAYER = 2


class Demand(NamedTuple):
    """A call whose prompts all have the same length, and whose answers all reach their limit."""

    prompts: int
    prompt_tokens: int
    samples: int
    max_new_tokens: int

    def __str__(self) -> str:
        prompts = "1 prompt" if self.prompts == 1 else f"{self.prompts:,} prompts"
        samples = "1 answer" if self.samples == 1 else f"{self.samples:,} answers"
        return f"{prompts} of {self.prompt_tokens:,} tokens with {samples} of {self.max_new_tokens:,} to each"


def on_cards(mesh: AbstractMesh, card: Hardware) -> AbstractMesh:
    """Names the mesh's kind of card, from which the kernels are chosen."""
    device = jax.sharding.AbstractDevice(device_kind=card.kind, num_cores=None, platform="gpu")
    return AbstractMesh(mesh.axis_sizes, mesh.axis_names, abstract_device=device)


@dataclass(frozen=True)
class GenerationEstimate:
    layout: GenerationLayout
    shape: Shape  # of each batch
    demand: Demand
    cluster: Cluster

    @property
    def memory(self) -> GenerationMemory:
        return GenerationMemory.of(self.layout, self.shape)

    @property
    def batches(self) -> int:
        return ceil_div(self.demand.prompts, self.shape.rows)

    @property
    def prefill_seconds(self) -> float:
        """Of one batch. It is the time that one more forward pass would add to a train step."""
        layout = self.layout
        cluster = self.cluster
        counts = ModelCounts(layout.model)
        execution = layout.parallelism.execution.under("none")

        def row_seconds(extra_passes: int) -> float:
            costs = counts.costs(execution, cluster.card, layout.tensor, cluster.devices_per_host, extra_passes)
            return CostModel(costs).ring([self.demand.prompt_tokens], self.shape.length, layout.devices)

        return self._local_rows * (row_seconds(1) - row_seconds(0))

    @property
    def step_seconds(self) -> float:
        """A step reads the weights, the prompts' cache and on average half of the answers', and waits for the rest."""
        layout = self.layout
        architecture = layout.architecture
        memory = self.memory
        card = self.cluster.card
        tokens = self._local_rows * self.shape.samples
        flops = 2 * tokens * weights_read(layout, 1) / layout.model.dtype.itemsize
        in_products = max(weights_read(layout, tokens) / card.memory_rate, flops / (card.peak_tflops * 1e12))
        logits = _PASSES_OVER_LOGITS * 4 * tokens * architecture.vocab_size
        in_others = (memory.prompts + memory.answers / 2 + logits) / card.memory_rate
        layers = architecture.num_hidden_layers
        launches = layers * _LAUNCHES_IN_A_LAYER + architecture.expert_layers * _MORE_LAUNCHES_FOR_EXPERTS
        collectives = layers * _SEQUENCE_COLLECTIVES_IN_A_LAYER if layout.devices > 1 else 0
        collectives += layers * _TENSOR_COLLECTIVES_IN_A_LAYER if layout.tensor > 1 else 0
        is_near = layout.devices * layout.tensor <= self.cluster.devices_per_host
        latency = COLLECTIVE_SECONDS if is_near else _COLLECTIVE_SECONDS_BETWEEN_HOSTS
        return in_products + in_others + launches * LAUNCH_SECONDS + collectives * latency

    @property
    def seconds(self) -> float:
        """Prefill gives each answer's first token."""
        return self.batches * (self.prefill_seconds + (self.demand.max_new_tokens - 1) * self.step_seconds)

    def described(self, held_bytes: float, confirms: bool) -> dict[str, Any]:
        """`held_bytes` are those that a device holds before the call, such as the stored weights."""
        memory = self.memory
        described = {
            **self.demand._asdict(),
            "prompts_in_a_batch": min(self.shape.rows, self.demand.prompts),
            "devices_of_a_prompt": self.layout.devices,
            "held_bytes": round(held_bytes),
            "decoding_weight_bytes": memory.weights,
            "prompt_cache_bytes": memory.prompts,
            "answer_cache_bytes": memory.answers,
            "estimated_working_bytes": memory.working,
            "estimated_memory_bytes": round(held_bytes) + sum(memory),
            "estimated_prefill_seconds": self.batches * self.prefill_seconds,
            "estimated_seconds_per_token": self.step_seconds,
            "estimated_seconds": self.seconds,
        }
        if confirms:
            described["compiled_memory_bytes"] = round(held_bytes) + max(self._programs().moments())
        return described

    def _programs(self) -> GenerationPrograms:
        abstract = self.layout.mesh
        devices = np.reshape(absent_devices(self.cluster.card, abstract.size), abstract.axis_sizes)
        parallelism = replace(self.layout.parallelism, mesh=Mesh(devices, abstract.axis_names))
        return GenerationPrograms(replace(self.layout, parallelism=parallelism), self.shape)

    @property
    def _local_rows(self) -> int:
        return self.shape.rows // self.layout.row_devices


def table_of(layouts: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Takes what `described` returns, with the sizes of the mesh under "mesh" if those are to be shown too."""
    rows = [{"": str(rank)} | _cells(each) for rank, each in enumerate(layouts, 1)]
    return table([list(rows[0]), *(list(row.values()) for row in rows)])


def _cells(described: dict[str, Any]) -> dict[str, str]:
    sizes = {
        "cache GiB": described["prompt_cache_bytes"] + described["answer_cache_bytes"],
        "GiB": described["estimated_memory_bytes"],
        "compiled GiB": described.get("compiled_memory_bytes"),
    }
    return {
        **{axis: str(size) for axis, size in described.get("mesh", {}).items()},
        "prompts at once": str(described["prompts_in_a_batch"]),
        "estimated s": f"{described['estimated_seconds']:,.2f}",
        "of them in prefill": f"{described['estimated_prefill_seconds']:,.2f}",
        "ms/token": f"{1e3 * described['estimated_seconds_per_token']:.1f}",
        **{title: f"{size / 2**30:.1f}" for title, size in sizes.items() if size is not None},
    }


@lru_cache(maxsize=1024)
def estimate_generation(
    layout: GenerationLayout, demand: Demand, free_bytes: float, cluster: Cluster
) -> GenerationEstimate | None:
    """Returns None if not even one prompt at a time is estimated to fit `free_bytes` on each device."""
    tokens = np.broadcast_to(np.int32(0), demand.prompt_tokens)
    rows = [Row(tokens, 0, range(demand.samples), 0, demand.max_new_tokens)] * demand.prompts
    try:
        layout = fitted_layout(layout, rows, free_bytes)
    except PromptError:
        return None
    shape = next(in_batches(layout, rows, free_bytes)).shape
    estimate = GenerationEstimate(layout, shape, demand, cluster)
    return estimate if sum(estimate.memory) <= free_bytes else None
