"""What a kernel is given and what it returns.

Everything that differs between tokens is an array of `[batch, seq]` or `[batch, seq, heads, width]` in `Queries` or
`Keys`. So when a strategy moves the tokens, it moves the data of every option too, without knowing what they mean.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jax import Array

from jaxcp.attn.masks import Mask
from jaxcp.attn.message import Message
from jaxcp.attn.schedule import Schedule, Tiling, schedule


@dataclass(frozen=True)
class Scoring:
    """The static options. A visible pair's logit is `soft_cap(scale * q.k) + bias - slope * distance`.

    Dropout sets weights to zero after the softmax, and the caller then scales the output up. Because the kernel does
    not scale, a query with a single key returns that key's value unrounded, and its logit's gradient is exactly zero.
    """

    mask: Mask
    scale: float
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    fp8: bool = False  # whether q, k, v and dout were rounded to FP8 already; k and v may then arrive in 8 bits


class Queries(NamedTuple):
    q: Array  # [batch, queries, heads, dim]
    labels: Any  # `Labels`
    bias: Any = None  # [batch, queries, heads, keys], float32; strategies hold it as `WithDenseBias` describes
    slopes: Any = None  # [batch, queries, heads, 1], float32
    seeds: Any = None  # [batch, queries, heads, 1], uint32, where there is dropout
    scales: Any = None  # [batch, queries, heads, 1], float32; a kernel sets it when it holds q in 8 bits
    expansion: Any = None  # MLA's up-projection, if the keys are a latent; see `WithLatentKeys`
    schedules: Any = None  # those that were built ahead for these queries and keys; see `schedule_for`


class Keys(NamedTuple):
    """In grouped-query attention (GQA), query head h reads KV head `h // (heads // kv_heads)`."""

    k: Array  # [batch, keys, kv_heads, dim]
    v: Array  # [batch, keys, kv_heads, value_dim]
    labels: Any
    bias: Any = None  # [batch, keys, heads, 1], float32: a bias that is the same for all queries


class AttentionOutput(NamedTuple):
    """Attention over some keys. A query that sees none of them has zeros and `lse = -inf`."""

    out: Array  # [batch, queries, heads, value_dim]
    lse: Array  # [batch, queries, heads]: the log of the softmax's denominator


class BackwardInputs(NamedTuple):
    """What the backward pass must know about attention over all keys. Every value is finite."""

    dout: Array  # [batch, queries, heads, value_dim], in the type of q
    lse: Array  # [batch, queries, heads]; 0 where a query sees nothing
    delta: Array  # [batch, queries, heads]: out . dout - dlse
    scales: Any = None  # like `Queries.scales`, but for dout


class Gradients(NamedTuple):
    """The gradients have the shapes of the inputs. Labels and seeds have none, and are `None`."""

    queries: Queries
    keys: Keys

    @classmethod
    def like(cls, queries: Queries, keys: Keys) -> "Gradients":
        """Returns those of the inputs that have a gradient, which gives the gradients' shapes and types."""
        return cls(queries._replace(labels=None, seeds=None, scales=None, schedules=None), keys._replace(labels=None))

    def with_matrices(self, change: Callable[[Any], Any]) -> "Gradients":
        """Applies `change` to dq, dk and dv, and leaves the gradients of the options as they are."""
        queries, keys = self
        return Gradients(queries._replace(q=change(queries.q)), keys._replace(k=change(keys.k), v=change(keys.v)))


class Kernel(Protocol):
    """A kernel takes finite inputs of any length. It is hashable, so that it can be a static argument.

    A call with no `running` result stands alone, and returns the output, dq, dk and dv in the type of q. A call that
    continues from a running result returns them in float32, and a GPU kernel then updates that result in place. All
    other results are always float32.
    """

    @property
    def name(self) -> str: ...

    @property
    def interpret(self) -> bool:
        """Whether Pallas's interpreter runs it, which fails under `shard_map`'s `check_vma`."""
        ...

    def tilings(self, queries: Queries, keys: Keys, scoring: Scoring) -> Sequence[Tiling]:
        """Returns the tilings whose schedules the two passes will ask for."""
        ...

    def forward(
        self, queries: Queries, keys: Keys, scoring: Scoring, running: AttentionOutput | None = None
    ) -> AttentionOutput:
        """Computes attention over these keys together with the other keys that `running` has covered."""
        ...

    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        """Returns the gradients of these keys, and their contribution to dq, which is added to `running`.

        With `p = exp(logit - lse)`, a logit's gradient is `p * (is_kept * dout . v - delta)`.
        """
        ...


@runtime_checkable
class Accumulating(Protocol):
    """A kernel whose backward pass adds all its gradients to sums in memory, so that a ring need not add them."""

    def zero_dq(self, queries: Queries, keys: Keys, scoring: Scoring) -> Array:
        """Returns the zeros from which dq is summed. Their order is the kernel's choice."""
        ...

    def accumulate(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, dq: Array, sums: Message
    ) -> tuple[Array, Message]:
        """Adds to dq, and to the float32 gradients of these keys, with which the message begins."""
        ...

    def sorted_dq(self, dq: Array, queries: Queries, scoring: Scoring) -> Array:
        """Turns the finished sum into float32 of q's shape."""
        ...


@dataclass(frozen=True)
class Wrapper:
    """A kernel that prepares the inputs of another."""

    kernel: Kernel

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def interpret(self) -> bool:
        return self.kernel.interpret

    def tilings(self, queries: Queries, keys: Keys, scoring: Scoring) -> Sequence[Tiling]:
        return self.kernel.tilings(queries, keys, scoring)


def schedule_for(tiling: Tiling, queries: Queries, keys: Keys, scoring: Scoring) -> Schedule:
    """Takes the schedule from those that the layers share, or else builds it."""
    return (queries.schedules or {}).get(tiling) or schedule(scoring.mask, queries.labels, keys.labels, tiling)
