"""Context parallelism for JAX. The names listed here, in `jaxcp.hf` and in `jaxcp.train` are public.

Each is imported when it is first used, so that the command line's help does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcp.api.attention import attention, choose_strategy, ring_attention
    from jaxcp.api.deltanet import gated_deltanet
    from jaxcp.api.dynamic import dynamic_attention
    from jaxcp.api.flax import flax_attention_fn
    from jaxcp.api.ordered import Ordered, TokenOrder
    from jaxcp.api.varlen import varlen_attention
    from jaxcp.layout.costs import Costs
    from jaxcp.layout.schedule import Microbatch, Schedule
    from jaxcp.layout.scheduler import Scheduler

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
    "ring_attention",
    "varlen_attention",
]
_HOMES = {
    "api.attention": ("attention", "choose_strategy", "ring_attention"),
    "api.deltanet": ("gated_deltanet",),
    "api.dynamic": ("dynamic_attention",),
    "api.flax": ("flax_attention_fn",),
    "api.ordered": ("Ordered", "TokenOrder"),
    "api.varlen": ("varlen_attention",),
    "layout.costs": ("Costs",),
    "layout.schedule": ("Microbatch", "Schedule"),
    "layout.scheduler": ("Scheduler",),
}


def __getattr__(name: str) -> Any:
    if name in ("hf", "train"):
        return importlib.import_module(f"jaxcp.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxcp.{module}"), name)
    raise AttributeError(f"module 'jaxcp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "hf", "train"]
