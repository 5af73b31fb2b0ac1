"""Context parallelism for JAX. The names listed here, in `jaxcp.hf` and in `jaxcp.train` are public."""

import importlib
from types import ModuleType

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


def __getattr__(name: str) -> ModuleType:
    """These need Flax, so they are imported when first used."""
    if name in ("hf", "train"):
        return importlib.import_module(f"jaxcp.{name}")
    raise AttributeError(f"module 'jaxcp' has no attribute {name!r}")
