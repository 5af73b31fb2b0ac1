"""Says what each device holds during generation.

Each axis of the mesh has one of three jobs. The *row* axes split a batch's prompts. The *tensor* axes split the heads
and the features, as in training. The *sequence* axes split each prompt's cache, and in decoding also the large weights.
Along those, every device runs all tokens, so a step sends only a few activations for each of them.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, cast

import jax
from jax import P
from jax.sharding import Mesh

from jaxcp._arrays import ceil_div, power_of_two_from
from jaxcp.attn.placement import Names, device_of
from jaxcp.kernels.cards import Device
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder
from jaxcp.models.lora import LoraConfig
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.mixers.deltanet import DeltaNetConfig
from jaxcp.models.visibility import LayerKind
from jaxcp.ops.decode.contract import DecodeCall, DecodeKernel
from jaxcp.ops.decode.registry import choose_decode_kernel
from jaxcp.parallel.parallelism import NO_MESH, Parallelism
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.parallel.sharding import MeshAxes, size_of

_LEAST_TOKENS = 64  # that a batch has room for, in a prompt and in an answer
_COARSE_UP_TO = 8192  # tokens of a prompt on each device
PREFILL_MLP_TILE = 16384


@lru_cache(maxsize=16)
def _blank_model(architecture: Architecture, dtype: str, lora: LoraConfig | None) -> Decoder:
    """Layouts on any meshes share it, so its shapes must not carry the mesh that is in context."""
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return Decoder.blank(architecture, dtype, lora=lora)


class Shape(NamedTuple):
    """The sizes for which a batch is compiled."""

    rows: int  # prompts
    length: int  # the tokens that each prompt has room for
    samples: int  # of each prompt
    new_tokens: int  # the tokens that each answer has room for


@dataclass(frozen=True)
class GenerationLayout:
    """It is hashable, so that the programs take it as a static argument."""

    architecture: Architecture
    dtype: str
    lora: LoraConfig | None
    parallelism: Parallelism  # with a mesh whose axes are all `Auto`; `jaxcp plan` gives an abstract one
    implementation: str = "auto"  # of the decode kernels

    @property
    def mesh(self) -> Mesh:
        assert self.parallelism.mesh
        return self.parallelism.mesh

    @property
    def device(self) -> Device:
        return cast(Device, device_of(self.mesh))

    @cached_property
    def axes(self) -> MeshAxes:
        return self.parallelism.axes_of(self.mesh, self.architecture)

    @property
    def row_axes(self) -> Names:
        return tuple(name for name in self.mesh.axis_names if name in self.axes.batch and self.mesh.shape[name] > 1)

    @property
    def row_devices(self) -> int:
        return size_of(self.mesh, self.axes.batch)

    @property
    def devices(self) -> int:
        """How many share each prompt."""
        return size_of(self.mesh, self.axes.sequence)

    @property
    def tensor(self) -> int:
        return size_of(self.mesh, self.axes.tensor)

    @property
    def row_spec(self) -> P:
        return P(self.axes.batch)

    @property
    def local_spec(self) -> P:
        """The spec of an array that only its own device ever reads. The whole array has no meaning."""
        return P(self.mesh.axis_names)

    def widened(self) -> "GenerationLayout":
        """Returns the layout in which the last row axis splits the sequence too."""
        names = {self.row_axes[-1], *self.axes.sequence}
        axis = tuple(name for name in self.mesh.axis_names if name in names)
        return replace(self, parallelism=replace(self.parallelism, axis=axis))

    @property
    def model(self) -> Decoder:
        return _blank_model(self.architecture, self.dtype, lora=self.lora)

    def prefill_model(self, shape: Shape) -> ShardedModel:
        """With no backward pass, the MLPs' tiles cost nothing, so a long prefill always has them."""
        execution = self.parallelism.execution.under("layer")
        if not execution.mlp_tile and self.local_tokens(shape) > PREFILL_MLP_TILE:
            execution = execution.model_copy(update={"mlp_tile": PREFILL_MLP_TILE})
        parallelism = replace(self.parallelism, execution=execution)
        return ShardedModel(self.model, parallelism.layout(self.mesh, self.architecture, self.dtype, shape.length))

    def shape(self, rows: int, length: int, samples: int, new_tokens: int) -> Shape:
        """Rounds the sizes up to one of a few. A long prompt gets at most an eighth more, and others up to twice."""
        chunks = 2 * self.devices  # of zigzag order
        chunk = ceil_div(max(length, _LEAST_TOKENS), chunks)
        step = power_of_two_from(chunk) // (1 if 2 * chunk <= _COARSE_UP_TO else 16)
        return Shape(
            rows=self.row_devices * ceil_div(rows, self.row_devices),
            length=chunks * step * ceil_div(chunk, step),
            samples=samples,
            new_tokens=power_of_two_from(max(new_tokens, _LEAST_TOKENS)),
        )

    def local_tokens(self, shape: Shape) -> int:
        """Returns the tokens that one device prefills."""
        return shape.rows // self.row_devices * shape.length // self.devices

    def prompt_slots(self, config: AttentionConfig, shape: Shape) -> int:
        """Returns one device's slots for each prompt in a layer. A local layer keeps only what an answer can see."""
        return self._slots(config, min(shape.length, config.window[0]) if config.window else shape.length)

    def answer_slots(self, config: AttentionConfig, shape: Shape) -> int:
        return self._slots(config, min(shape.new_tokens, config.window[0] + 1) if config.window else shape.new_tokens)

    def _slots(self, config: AttentionConfig, tokens: int) -> int:
        multiple = self.kernels[config.kind].slot_multiple
        return multiple * ceil_div(max(tokens, 1), multiple * self.devices)

    def value_axes(self, config: DeltaNetConfig) -> Names:
        """Returns the axes that split the columns of a recurrent state."""
        return () if config.value_dim % self.devices else self.axes.sequence

    @cached_property
    def calls(self) -> dict[LayerKind, DecodeCall]:
        """MLA decodes in its absorbed form, in which all heads read the latent as their key and as their value."""

        def call(config: AttentionConfig) -> DecodeCall:
            scale = config.dim**-0.5 if config.scale is None else config.scale
            plain = DecodeCall(self.dtype, config.dim, config.value_dim, scale, config.soft_cap)
            if config.latent_width is None:
                return plain
            rank = config.state_shapes["latent"].shape[-1]
            return plain._replace(dim=config.latent_width, value_dim=rank, values_are_in_keys=True)

        return {kind: call(self.architecture.attention_config(kind)) for kind in self.architecture.attention_kinds}

    @cached_property
    def kernels(self) -> dict[LayerKind, DecodeKernel]:
        return {kind: choose_decode_kernel(self.implementation, self.device, call) for kind, call in self.calls.items()}
