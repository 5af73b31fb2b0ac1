"""The contract of a mixer, the part of a layer through which tokens see each other.

A mixer is one file with two classes. Its `Mixer` holds the weights, and returns an output and a state. Its
`MixerConfig` is a frozen description, which `Architecture.mixer_of` gives for each layer. The layouts, `jaxcp plan` and
the logged MFU read only that description, so they know a new mixer as soon as a family uses it.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from flax import nnx
from jax import Array

from jaxcp.models.context import Context, Hidden
from jaxcp.models.execution import Execution

MixerState = dict[str, Array]  # what later tokens need to know of these ones, under the names of `state_shapes`


class StateShape(NamedTuple):
    """An array of `[batch, seq, *shape]` in the order of the input's tokens, or else of `[batch, *shape]`.

    An array with no entry for each token holds the state at the end of the row's last document.
    """

    shape: tuple[int, ...]
    is_per_token: bool
    limit: int | None = None  # how many of the last tokens a later one can read, and so how many a cache must keep
    is_float32: bool = False  # if not, it has the type of the activations


class Load(NamedTuple):
    """What one device does in a microbatch, as far as that decides a mixer's working memory."""

    tokens: float  # that its tensor group holds
    itemsize: int  # of the activations
    execution: Execution
    tensor: int  # the devices in the tensor group
    is_split: bool  # whether several devices share each row
    has_ring: bool  # whether attention goes round a ring of them
    has_fused_kernel: bool  # whether the kernel is `mosaic_fused`
    has_adapters: bool


class MixerConfig(ABC):
    """States one layer's needs, state and costs. A subclass is a frozen dataclass.

    A mixer that calls `Context.attention` subclasses `AttentionConfig`, whose fields state what it needs of the
    strategy and the kernel. Its traffic follows from them. The cost model counts the products with weights by itself.
    """

    # A recurrent mixer reads its tokens in order. It needs unbroken chunks of the row, and in any other token order its
    # input and output travel to and from such chunks. It takes only the causal mask, and cannot share prefixes.
    is_recurrent: ClassVar[bool] = False

    @property
    @abstractmethod
    def split_by_tensor(self) -> dict[str, int]:
        """The sizes that tensor parallelism must divide, by their keys in the model's config."""

    @property
    @abstractmethod
    def state_shapes(self) -> dict[str, StateShape]:
        """The arrays of the state, with all heads. Under tensor parallelism a device returns only its share."""

    @property
    def token_flops(self) -> int:
        """The forward pass's FLOPs for each token, in products that involve neither a weight nor another token."""
        return 0

    @abstractmethod
    def kept_bytes(self, execution: Execution, itemsize: int) -> int:
        """Returns the bytes for each token that the forward pass keeps for the backward pass, without the input."""

    @abstractmethod
    def working_bytes(self, load: Load) -> float:
        """Returns the bytes of a device's temporary arrays at the peak of this mixer's backward pass."""


class Mixer(nnx.Module):
    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, MixerState]:
        """Returns the output, and what `context.keep_state` makes of the state. Without that, the state is empty."""
        raise NotImplementedError
