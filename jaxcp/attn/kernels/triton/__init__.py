"""Flash attention for NVIDIA GPUs from Ampere on, written in Triton and called through jax-triton."""

from importlib import metadata

import jax

from jaxcp.attn.kernels.backend import (
    ALIBI,
    DENSE_BIAS,
    DROPOUT,
    FP8,
    KEY_BIAS,
    Needs,
    Settings,
    Tunable,
    triton_variations,
)
from jaxcp.kernels.cards import HAS_TRITON_LOWERING, Device, needs_ampere
from jaxcp.kernels.operation import Backend


def _obstacle(device: Device, needs: Needs) -> str | None:
    refused = DENSE_BIAS, KEY_BIAS, ALIBI, DROPOUT, FP8
    return needs_ampere(device) or needs.beyond(*refused) or obstacle_to_jax_triton()


def obstacle_to_jax_triton() -> str | None:
    """Checks the installed versions. Each release of jax-triton works with only some releases of JAX and Triton."""
    if not HAS_TRITON_LOWERING:
        return f"needs jax-triton, which works up to JAX 0.12.1, but not on this {jax.__version__}"
    series = "{}.{}".format(*jax.__version_info__)
    wanted = {"jax-triton": "0.3.1", "triton": "3.6"} if series == "0.10" else {"jax-triton": "0.4.1", "triton": "3.7"}
    for package, version in wanted.items():
        found = next((each.version for each in metadata.distributions(name=package)), "none")
        if not f"{found}.".startswith(f"{version}."):
            remedy = "run `pip install '.[triton]'` in jaxcp's clone"
            return f"needs {package} {version} with JAX {series}, not {found} ({remedy})"
    return None


def _make(capability: tuple[int, int], settings: Settings | None) -> Tunable:
    from jaxcp.attn.kernels.triton.launch import TritonKernel

    return TritonKernel(capability, settings)


BACKENDS = {"triton": Backend(_obstacle, _make, triton_variations)}
