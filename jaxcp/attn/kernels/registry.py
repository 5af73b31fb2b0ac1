"""Lists attention's kernels, and picks one for the devices that will run it, which need not be JAX's default ones."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal, get_args

import jax
from jax import Array, lax

from jaxcp._arrays import Tree
from jaxcp.attn.kernels.backend import MAX_HEAD_DIM, Needs, Settings, Tunable, settings_from
from jaxcp.attn.kernels.contract import AttentionOutput, BackwardInputs, Gradients, Kernel, Keys, Queries, Scoring
from jaxcp.attn.schedule import Tiling
from jaxcp.kernels.cards import GPU_PLATFORMS, HAS_TRITON_LOWERING, HOPPER, SMALLEST_CARD, Device, nvidia_capability
from jaxcp.kernels.operation import Operation

# Each kernel is in the module that is named by the first word of its name.
Implementation = Literal["auto", "xla", "pallas", "mosaic", "mosaic_fused", "triton"]
KERNELS = get_args(Implementation)[1:]


def _preferred(device: Device) -> list[str]:
    """`mosaic` has been timed only on Hopper, so on other cards it comes after `pallas`."""
    return ["mosaic_fused", "mosaic", "pallas"] if nvidia_capability(device) == HOPPER else ["pallas", "mosaic"]


ATTENTION: Operation[Kernel] = Operation(
    modules={name: f"{__package__}.{name.partition('_')[0]}" for name in KERNELS},
    preferred=_preferred,
    # An option such as a bias takes shared memory and registers that the tuned tiles may not leave.
    settings_from=lambda rows, needs: None if needs.options else settings_from(rows),
)


def choose_kernel(implementation: str, device: Device | None, needs: Needs) -> Kernel:
    """Returns the kernel for a call, or refuses a named kernel that cannot serve it.

    `device` is None if the platform will be known only when JAX lowers the program. The result then holds one kernel
    for CUDA and one for other platforms.
    """
    target = device or jax.devices()[0]
    usable = ATTENTION.usable(target, needs)
    name = usable[0] if implementation == "auto" else implementation
    if why := obstacle(name, target, needs):
        raise NotImplementedError(f"implementation={name!r} {why}; use implementation={usable[0]!r}.")
    if implementation == "auto" and target.platform in GPU_PLATFORMS and usable == ["xla"]:
        broadest = _meant_by("pallas", target)
        _warn_of_xla(broadest, obstacle(broadest, target, needs))

    kernel = ATTENTION.make(_meant_by(name, target), target, needs)
    if device is not None or implementation not in ("auto", "pallas") or obstacle("pallas", target, needs):
        return kernel
    if target.platform != "cpu":
        return _PerPlatform(kernel, ATTENTION.backend("xla" if implementation == "auto" else "pallas").make(None, None))
    fits_any_card = max(needs.dim, needs.value_dim) <= MAX_HEAD_DIM or needs.dtype != "float32"
    if HAS_TRITON_LOWERING and fits_any_card:
        return _PerPlatform(ATTENTION.backend("pallas").make(SMALLEST_CARD, None), kernel)
    return kernel


@cache
def _warn_of_xla(name: str, why: str) -> None:
    """Warns once for each reason."""
    warnings.warn(
        f"attention takes the slow xla kernel on this GPU, since {name} {why}. "
        "To accept that without this warning, name implementation='xla'.",
        stacklevel=3,
    )


def _meant_by(name: str, device: Device) -> str:
    """Resolves a name. On a JAX without the Triton lowering of Pallas, `pallas` on a GPU means `mosaic`."""
    if name not in KERNELS:
        raise ValueError(f"implementation={name!r} is not a kernel; use auto, {', '.join(KERNELS)}.")
    return "mosaic" if name == "pallas" and device.platform != "cpu" and not HAS_TRITON_LOWERING else name


def make_kernel(name: str, device: Device, settings: Settings | None = None) -> Tunable:
    """Makes a kernel that has no `obstacle` on this device. It does not read the tuning file."""
    return ATTENTION.backend(_meant_by(name, device)).make(nvidia_capability(device), settings)


def obstacle(name: str, device: Device, needs: Needs) -> str | None:
    """Says why the kernel cannot serve the call on this device, in words that follow its name. None means it can."""
    meant = _meant_by(name, device)
    why = ATTENTION.obstacle(meant, device, needs)
    return why if meant == name else why and f"is {meant} on JAX {jax.__version__}, which {why}"


@dataclass(frozen=True)
class _PerPlatform:
    """A kernel that becomes one of two others when JAX lowers the program for a platform."""

    cuda: Kernel
    default: Kernel

    @property
    def name(self) -> str:
        return f"{self.cuda.name} or {self.default.name}"

    @property
    def interpret(self) -> bool:
        return self.default.interpret

    def tilings(self, queries: Queries, keys: Keys, scoring: Scoring) -> list[Tiling]:
        return [tiling for kernel in (self.cuda, self.default) for tiling in kernel.tilings(queries, keys, scoring)]

    def forward(
        self, queries: Queries, keys: Keys, scoring: Scoring, running: AttentionOutput | None = None
    ) -> AttentionOutput:
        return self._branch(lambda kernel: kernel.forward(queries, keys, scoring, running))

    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        return self._branch(lambda kernel: kernel.backward(queries, keys, bwd, scoring, running))

    def _branch(self, call: Callable[[Kernel], Tree]) -> Tree:
        return lax.platform_dependent(cuda=partial(call, self.cuda), default=partial(call, self.default))
