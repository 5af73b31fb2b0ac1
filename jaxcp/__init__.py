"""Context parallelism for JAX. The names listed here are the public ones; every module is private."""

from jaxcp.api.attention import attention, choose_strategy, ring_attention
from jaxcp.api.flax import flax_attention_fn
from jaxcp.api.ordered import Ordered, TokenOrder
from jaxcp.api.varlen import varlen_attention

__all__ = [
    "Ordered",
    "TokenOrder",
    "attention",
    "choose_strategy",
    "flax_attention_fn",
    "ring_attention",
    "varlen_attention",
]
