"""Context parallelism for JAX.

The public names are those listed here, and in `jaxcp.masks`, `jaxcp.objectives`, `jaxcp.hf` and `jaxcp.train`.
Each is imported when it is first used, so that the command line's help does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcp.attn.api import attention, choose_strategy, ring_attention
    from jaxcp.attn.flax import flax_attention_fn
    from jaxcp.attn.merge import merge_attention
    from jaxcp.attn.orders import Ordered, TokenOrder
    from jaxcp.attn.varlen import varlen_attention
    from jaxcp.ops.deltanet import gated_deltanet
    from jaxcp.ops.log_probs import token_log_probs
    from jaxcp.parallel.costs import Costs
    from jaxcp.parallel.dynamic.attention import dynamic_attention
    from jaxcp.parallel.dynamic.scheduler import Microbatch, Schedule, Scheduler

__all__ = [
    "Costs",
    "Microbatch",
    "Ordered",
    "Schedule",
    "Scheduler",
    "TokenOrder",
    "attention",
    "choose_strategy",
    "dynamic_attention",
    "flax_attention_fn",
    "gated_deltanet",
    "merge_attention",
    "ring_attention",
    "token_log_probs",
    "varlen_attention",
]
_HOMES = {
    "attn.api": ("attention", "choose_strategy", "ring_attention"),
    "attn.flax": ("flax_attention_fn",),
    "attn.merge": ("merge_attention",),
    "attn.orders": ("Ordered", "TokenOrder"),
    "attn.varlen": ("varlen_attention",),
    "ops.deltanet": ("gated_deltanet",),
    "ops.log_probs": ("token_log_probs",),
    "parallel.costs": ("Costs",),
    "parallel.dynamic.attention": ("dynamic_attention",),
    "parallel.dynamic.scheduler": ("Microbatch", "Schedule", "Scheduler"),
}


def __getattr__(name: str) -> Any:
    if name in ("hf", "masks", "objectives", "train"):
        return importlib.import_module(f"jaxcp.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxcp.{module}"), name)
    raise AttributeError(f"module 'jaxcp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "hf", "masks", "objectives", "train"]
