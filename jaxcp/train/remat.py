"""Chooses the policy that `train.remat=auto` starts with. `program.py` confirms it against the compiled step."""

from dataclasses import replace

from jax.sharding import Mesh

from jaxcp._xla_flags import memory_fraction
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.execution import KEEPING_PRODUCTS, Execution, Remat
from jaxcp.parallel.hardware import Hardware, card_of
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.train.config import Config
from jaxcp.train.custom_optimizer import CustomOptimizer
from jaxcp.train.memory import Footprint

_DEFAULT_FRACTION = 0.75  # of a card's memory
_ESTIMATED_SHARE = 0.9  # of the limit; a policy that keeps more than `layer` must leave the rest free


def usable_gib(card: Hardware) -> float:
    """Returns the part of a card's memory that JAX takes."""
    return min(memory_fraction() or _DEFAULT_FRACTION, 1) * card.memory_gib


def limit_of_kind(device_kind: str) -> float | None:
    """Returns the bytes that JAX takes of such a device, if it is a known card."""
    card = card_of(device_kind)
    return usable_gib(card) * 2**30 if card else None


def memory_stats(mesh: Mesh, name: str) -> list[int]:
    """Returns one figure of each of this process's devices. A CPU has none."""
    return [stats[name] for device in mesh.local_devices if name in (stats := device.memory_stats() or {})]


def limit_of_devices(mesh: Mesh, hosts: Hosts) -> float | None:
    """Returns the least memory that JAX has on any process's device, if all of them report it."""
    local = min(memory_stats(mesh, "bytes_limit"), default=0)
    # A fraction above 1 asks for unified memory, and the part of that which lies on the host is slow.
    return min(hosts.exchange(local / max(memory_fraction() or 1, 1))) or None


def automatic_policies(execution: Execution) -> tuple[Remat, ...]:
    """Lists the policies that `auto` may take, from the one that repeats the least work.

    Offloading is not among them, because the host's memory has to be planned for it.
    """
    if execution.under("none").repeats_tiles:
        return "products", "none", "layer", "full"
    return "none", "products", "layer", "full"


def is_estimated_to_fit(footprint: Footprint, limit: float) -> bool:
    share = _ESTIMATED_SHARE if footprint.execution.remat in KEEPING_PRODUCTS else 1
    return sum(footprint.on_device()) <= share * limit


def first_remat(footprint: Footprint, limit: float | None) -> Remat:
    """Returns the policy that repeats the least work and is estimated to fit `limit` bytes, or else `layer`.

    A CPU has no limit, since it shares the host's memory, and the system kills a process that takes too much of that.
    The estimate is too rough to give up `layer`, so only the compiled step can lead to `full`.
    """
    if limit is None:
        return "layer"
    policies = automatic_policies(footprint.execution)
    return next(remat for remat in policies if remat == "layer" or is_estimated_to_fit(footprint.under(remat), limit))


def footprint_of(config: Config, sharded: ShardedModel, optimizer: CustomOptimizer | None) -> Footprint:
    return replace(Footprint.of(config, sharded), custom_state=optimizer.bytes_per_device if optimizer else None)


def with_first_remat(
    config: Config, sharded: ShardedModel, limit: float | None, optimizer: CustomOptimizer | None = None
) -> ShardedModel:
    """Resolves `train.remat=auto` for devices of `limit` bytes. A named policy stays."""
    if config.train.remat != "auto":
        return sharded
    return sharded.under(first_remat(footprint_of(config, sharded, optimizer), limit))


def describe_remat(
    config: Config, sharded: ShardedModel, limit: float | None, optimizer: CustomOptimizer | None = None
) -> str:
    remat = sharded.layout.execution.remat
    if config.train.remat != "auto":
        return remat
    if limit is None:
        return f"{remat}, which auto takes on devices that report no limit to their memory"
    footprint = footprint_of(config, sharded, optimizer)
    policies = automatic_policies(footprint.execution)
    rejected = policies[: policies.index(remat)]
    text = f"{remat}, chosen by auto; it is estimated at {footprint.on_device().gib:.1f} of {limit / 2**30:.1f} GiB"
    others = " and ".join(f"{each} ({footprint.under(each).on_device().gib:.1f})" for each in rejected)
    return f"{text}, and {others} would not leave {1 - _ESTIMATED_SHARE:.0%} free" if others else text
