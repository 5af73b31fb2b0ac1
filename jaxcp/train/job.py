"""All that a run has worked out before it claims its folder, and the lines in which it says so."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxcp.data.dataset import Dataset
from jaxcp.hf.vllm import difference_in_vllm
from jaxcp.models.decoder import Weights
from jaxcp.parallel.mesh import describe
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.runs.settings import Settings
from jaxcp.runs.source import Source
from jaxcp.train.config import Config
from jaxcp.train.custom_optimizer import CustomOptimizer
from jaxcp.train.feed import Feed
from jaxcp.train.remat import describe_remat
from jaxcp.train.step import Stepper
from jaxcp.train.teacher import LoadedTeacher


class Job(NamedTuple):
    config: Config  # with `train.dtype=auto` and `train.epochs` resolved
    given: Config  # as the user gave it
    source: Source
    dataset: Dataset
    feed: Feed | None  # it supplies the steps in place of the dataset
    stepper: Stepper
    settings: Settings
    memory_limit: float | None  # the bytes that JAX has on each device, if they report it
    with_trees: Callable[[], ShardedModel]  # for records from memory that are the first to have conversations in turns
    teacher: LoadedTeacher | None = None

    @property
    def teacher_weights(self) -> Weights | None:
        return self.teacher.weights if self.teacher else None

    @property
    def last_step(self) -> int:
        """The step after which this start of the run ends."""
        return self.config.train.stop_after or self.config.train.last_step

    @property
    def custom_optimizer(self) -> CustomOptimizer | None:
        optimizer = self.stepper.optimizer
        return optimizer if isinstance(optimizer, CustomOptimizer) else None

    def describe(self) -> list[str]:
        source = self.source
        stepper = self.stepper
        architecture = source.architecture
        layout = stepper.layout
        lora = stepper.model.lora
        count = sum(x.size for x in jax.tree.leaves(stepper.source_shapes))
        trained = sum(x.size for x in jax.tree.leaves(stepper.sharded.shapes))
        weights = f"{count:,} weights of {source.name}" if source.files else f"{count:,} fresh weights"
        rope = f", RoPE {architecture.scaling.as_json()}" if architecture.scaling else ""
        layers = f"{architecture.num_hidden_layers} layers"
        if architecture.mtp_depth:
            layers += f" and {architecture.mtp_depth} for multi-token prediction"
        return [
            f"mesh:     {describe(layout.mesh)}",
            f"strategy: {layout.describe_strategy()}",
            f"kernel:   {layout.kernels.describe()}" + (", with FP8" if layout.execution.quantize else ""),
            f"remat:    {describe_remat(self.config, stepper.sharded, self.memory_limit, self.custom_optimizer)}",
            f"model:    {architecture.model_type}, {weights}, {layers}, {stepper.model.dtype}{rope}",
            *(["linear:   the linear layers multiply in FP8"] if layout.execution.quantize_linear else []),
            *([f"LoRA:     rank {lora.rank}, with {trained:,} weights to train"] if lora else []),
            *self._describe_teacher(),
            *([f"update:   {self.custom_optimizer.describe()}"] if self.custom_optimizer else []),
            *self.dataset.describe(),
            *(self.feed.describe() if self.feed else []),
            *([f"note: {difference}"] if (difference := difference_in_vllm(architecture)) else []),
        ]

    def _describe_teacher(self) -> list[str]:
        if not (self.teacher and (sharded := self.stepper.sharded.sharded_teacher)):
            return []
        count = sum(x.size for x in jax.tree.leaves(self.teacher.weights))
        layout = sharded.layout
        return [
            f"teacher:  {layout.architecture.model_type}, {count:,} weights of {self.teacher.source.name}",
            f"          strategy {layout.describe_strategy()}; kernel {layout.kernels.describe()}",
        ]
