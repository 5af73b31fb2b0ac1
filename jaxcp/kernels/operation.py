"""An operation, such as attention, lists its kernels and chooses among them.

To add a kernel, write a module that defines `BACKENDS`, a dict from its name to its `Backend`, and name that module in
the `Operation`. Every operation has a kernel named `xla`, which is plain JAX and serves every call on every device.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from jaxcp._xla_flags import asks_for_determinism
from jaxcp.kernels.cards import Device, nvidia_capability
from jaxcp.kernels.tuning import Rows, tuning_for

KernelT = TypeVar("KernelT")


class Replicas(NamedTuple):
    """The devices that repeat a call on the same inputs. Unless their gradients are equal, their weights drift."""

    axes: tuple[str, ...] = ()  # the mesh axes along which they are known to lie
    may_be_hidden: bool = False  # whether there may be others that the call cannot see


class Call(Protocol):
    """What a call asks of its kernel. Each operation adds its own sizes and options."""

    @property
    def replicas(self) -> Replicas: ...
    @property
    def problem(self) -> str:
        """The call's key in the tuning file. No two operations share a key."""


class Backend(NamedTuple):
    """What a kernel tells its operation.

    Attributes:
        obstacle: Says why the kernel cannot serve a call on a device, or returns None if it can.
        make: Makes the kernel from a compute capability (None without an NVIDIA GPU) and tuned settings, if any.
        variations: Yields the changes of one program's setting that `jaxcp doctor --tune` tries. Its second argument
            says whether the card has TMA.
        tuned_programs: The programs whose settings are tuned, if not all of them are.
        is_deterministic: Whether it gives the same bits in every run.
        spills: Says whether a call's options overflow the kernel's registers, so that `"auto"` passes it over.
    """

    obstacle: Callable[[Device, Any], str | None]
    make: Callable[..., Any]
    variations: Callable[[Any, bool], Iterable[dict[str, Any]]] = lambda *_: ()
    tuned_programs: tuple[str, ...] = ()
    is_deterministic: bool = True
    spills: Callable[[Any], bool] = lambda _: False


@dataclass(frozen=True, eq=False)
class Operation(Generic[KernelT]):
    """The kernels of one operation.

    Attributes:
        modules: Maps each kernel's name to the module that defines it, which is imported only when it is needed.
        preferred: Lists the kernels that `"auto"` tries on an accelerator before `xla`, with the best first.
        settings_from: Turns the tuning file's rows into the settings for a call, or into None for the shipped ones.
    """

    modules: Mapping[str, str]
    preferred: Callable[[Device], list[str]]
    settings_from: Callable[[Rows, Any], object] = lambda rows, _: rows

    def backend(self, name: str) -> Backend:
        return import_module(self.modules[name]).BACKENDS[name]

    def obstacle(self, name: str, device: Device, call: Call) -> str | None:
        """Says why the kernel cannot serve the call on this device, in words that follow its name."""
        why = self.backend(name).obstacle(device, call)
        if not why and call.replicas.axes and not self.backend(name).is_deterministic:
            return (
                f"rounds differently on each device, so the devices of the mesh axis {call.replicas.axes[0]!r}, which "
                "splits none of the inputs, would get different gradients"
            )
        return why

    def usable(self, device: Device, call: Call) -> list[str]:
        """Lists the kernels that `"auto"` may take, with the best first. Those that passed a tuning come first."""
        tuned = tuning_for(device.device_kind).get(call.problem, {})
        untuned = [] if device.platform == "cpu" else self.preferred(device)
        names = [name for name in dict.fromkeys([*tuned, *untuned, "xla"]) if not self.obstacle(name, device, call)]
        if call.replicas.may_be_hidden or asks_for_determinism():
            names = [name for name in names if self.backend(name).is_deterministic]
        return [name for name in names if not self.backend(name).spills(call)]

    def make(self, name: str, device: Device, call: Call) -> KernelT:
        """Makes a kernel that has no `obstacle`, with its tuned settings if it has any."""
        rows = tuning_for(device.device_kind).get(call.problem, {}).get(name)
        return self.backend(name).make(nvidia_capability(device), rows and self.settings_from(rows, call))
