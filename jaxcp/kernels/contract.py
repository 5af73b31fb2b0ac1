"""What a kernel is given and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from jax import Array

from jaxcp.mask import Labels, Mask


@dataclass(frozen=True)
class Scoring:
    """A visible pair's logit is `x = scale * q.k`, or `soft_cap * tanh(x / soft_cap)` under a cap."""

    mask: Mask
    scale: float
    soft_cap: float | None = None


class Queries(NamedTuple):
    q: Array  # [batch, queries, heads, dim]
    labels: Labels


class Keys(NamedTuple):
    """Query head h reads key head `h // (heads // key_heads)`."""

    k: Array  # [batch, keys, key_heads, dim]
    v: Array  # [batch, keys, key_heads, value_dim]
    labels: Labels


class Attended(NamedTuple):
    """Attention over some keys. A query that sees none of them has zeros and `lse = -inf`."""

    out: Array  # [batch, queries, heads, value_dim]
    lse: Array  # [batch, queries, heads]: the log of the softmax's denominator


class Upstream(NamedTuple):
    """What the backward pass needs to know of attention over all keys. Every value is finite."""

    dout: Array  # [batch, queries, heads, value_dim], in the type of q
    lse: Array  # [batch, queries, heads]; 0 where a query sees nothing
    delta: Array  # [batch, queries, heads]: out . dout - dlse


class Gradients(NamedTuple):
    dq: Array
    dk: Array
    dv: Array


class Kernel(Protocol):
    """Takes any lengths and finite inputs, and returns float32. It is hashable, to be a static argument."""

    @property
    def name(self) -> str: ...

    @property
    def interpret(self) -> bool:
        """Whether Pallas's interpreter runs it, which fails under `shard_map`'s `check_vma`."""
        ...

    def forward(self, queries: Queries, keys: Keys, scoring: Scoring) -> Attended: ...

    def backward(self, queries: Queries, keys: Keys, upstream: Upstream, scoring: Scoring) -> Gradients:
        """These keys' gradients, and their share of the queries'.

        With `p = exp(logit - lse)`, a logit's gradient is `p * (dout . v - delta)`.
        """
        ...
