"""Flash attention for NVIDIA GPUs from Ampere on, through Pallas's Triton lowering."""

from jaxcp.kernels.pallas.launch import PallasKernel
from jaxcp.kernels.pallas.settings import MAX_HEAD_DIM, MIN_CAPABILITY, SMALLEST_CARD

__all__ = ["MAX_HEAD_DIM", "MIN_CAPABILITY", "SMALLEST_CARD", "PallasKernel"]
