"""What a decode kernel is given, and what it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jax import Array

from jaxcp._shapes import Float, Int
from jaxcp.attn.kernels.contract import AttentionOutput
from jaxcp.kernels.operation import Replicas


class DecodeCall(NamedTuple):
    """What a kind of layer asks of its decode kernel."""

    dtype: str
    dim: int
    value_dim: int
    scale: float
    soft_cap: float | None = None
    values_are_in_keys: bool = False  # as with MLA's latent, whose values are the first `value_dim` dims of each key
    replicas: Replicas = Replicas()

    @property
    def problem(self) -> str:
        return f"decode {self.dtype} {self.dim} {self.value_dim}"


class CachedKeys(NamedTuple):
    """The keys that each row's queries see: those with an index from `start` up to, and not including, `stop`.

    The slots are a circular buffer, in which the key with index i lies in slot `i % slots`. So `stop` may exceed the
    number of slots, but `stop - start` does not. `start` is never negative. A row with `start >= stop` sees nothing.
    The slots outside the range hold finite values.

    The arrays hold several layers, because taking one out would copy it.
    """

    k: Float[Array, "layers rows kv_heads slots dim"]
    v: Float[Array, "layers rows kv_heads slots value_dim"] | None  # None if the values are in the keys
    layer: Int[Array, ""] | int
    start: Int[Array, " rows"]
    stop: Int[Array, " rows"]


@dataclass(frozen=True)
class DecodeKernel(ABC):
    name: ClassVar[str]
    slot_multiple: ClassVar[int]  # a cache's number of slots is a multiple of this

    interpret: bool = False

    @abstractmethod
    def attend(
        self, q: Float[Array, "rows kv_heads queries dim"], keys: CachedKeys, call: DecodeCall
    ) -> AttentionOutput:
        """Attends to the keys in any number of disjoint parts, which the caller merges.

        It returns `out` as `[parts, rows, kv_heads, queries, value_dim]` and `lse` without the last axis, in float32. A
        part that has no key has `lse = -inf`, and its `out` is never read. The cost follows the ranges, not the slots.
        """
