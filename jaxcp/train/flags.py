"""XLA's options for the train step. They apply to that program alone, so a user's other code is not touched."""

import os
import re
from pathlib import Path

from jax.sharding import Mesh

# Without it, on cards before Hopper, no gather of weights runs beside a product.
_FOR_OVERLAP = {"xla_gpu_enable_latency_hiding_scheduler": True}


def compiler_options(mesh: Mesh) -> dict[str, bool]:
    """Those that the user's `XLA_FLAGS` leaves open."""
    if mesh.size == 1 or mesh.devices.flat[0].platform not in ("gpu", "cuda"):
        return {}
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("--"):  # XLA then takes it for the name of a file of flags
        flags = Path(flags).read_text(errors="replace")
    return {name: value for name, value in _FOR_OVERLAP.items() if not re.search(rf"--{name}\b", flags)}
