"""Meshes of cards that are not there, for which XLA compiles all the same."""

import numpy as np
from jax.sharding import Mesh

from jaxcp.parallel import hardware
from jaxcp.tools.absent import absent_devices

# The cards that `jaxcp plan` knows, and one of sm_120 whose rates nothing reads.
CARDS = hardware.CARDS | {
    "rtx-pro-6000": hardware.Hardware("NVIDIA RTX PRO 6000 Blackwell", 0, 0, 0, 95, (12, 0), 188, 102_400)
}


def absent_mesh(card: str, count: int = 1) -> Mesh:
    return Mesh(np.array(absent_devices(CARDS[card], count)), ("sequence",))
