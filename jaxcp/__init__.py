"""Context parallelism for JAX. The names listed here are the public ones; every module is private."""

from jaxcp.api.attention import ring_attention

__all__ = ["ring_attention"]
