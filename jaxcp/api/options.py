"""The keyword arguments that the public functions share. `attention` documents them."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Options:
    mesh: Any = None
    axis: Any = "sequence"
    strategy: str = "auto"
    ulysses_size: int | None = None
    is_causal: bool = False
    scale: float | None = None
    local_window_size: Any = None
    segment_ids: Any = None
    bias: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    logits_soft_cap: float | None = None
    dropout_rate: float = 0.0
    dropout_key: Any = None
    quantize: str | None = None
    return_lse: bool = False
    implementation: str = "auto"
    latent: Any = None  # not public: the `Latent` that k and v come from, which may travel in their place


def options_for(function: str, given: dict[str, Any], *, without: tuple[str, ...] = ()) -> Options:
    known = [field.name for field in fields(Options) if field.name not in (*without, "latent")]
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{function} has no argument {unknown[0]!r}; it takes {', '.join(known)}.")
    return Options(**given)
