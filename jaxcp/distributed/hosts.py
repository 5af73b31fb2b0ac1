"""Joins the processes of a job, and lets them exchange values and failures."""

import contextlib
import itertools
import json
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh

from jaxcp._compat import coordination_client, keep_cpu_collectives_on
from jaxcp._errors import FAILED, PREEMPTED, InputError, Interrupted, RunError, UnreachableError
from jaxcp._terminal import say
from jaxcp.distributed.launch import DistributedConfig, Launch, find_launch

# A subclass comes before its base, so that every process exits with the same code.
_KINDS: dict[str, type[BaseException]] = {
    kind.__name__: kind for kind in (InputError, UnreachableError, RunError, Interrupted)
}
# A host may tokenise for hours while the others wait. A dead one is found by its heartbeat.
_WEEK_MS = 7 * 24 * 3600 * 1000
_GRACE_SECONDS = 10
_exchanges = itertools.count()


class Hosts:
    """The processes of a job. Every process must call the same methods in the same order."""

    def __init__(self) -> None:
        self._client, self.index, self.count = coordination_client()
        self.is_first = self.index == 0
        self._last_key: str | None = None
        self.machines: list[str] = self.exchange(socket.gethostname())

    def exchange(self, value: Any, seconds: float | None = None) -> list[Any]:
        """Returns every process's value, which must be JSON. It goes through the coordinator, and needs no device.

        If the others do not call it within `seconds`, it fails, and the job cannot go on.
        """
        if self.count == 1:
            return [value]
        name = f"jaxcp/{next(_exchanges)}/"
        self._client.key_value_set(f"{name}{self.index}", json.dumps(value))
        _in_a_thread(self._client.wait_at_barrier, name, round(1000 * seconds) if seconds else _WEEK_MS).result()
        if self._last_key:  # all have read it by now, and the coordinator would keep it for good
            self._client.key_value_delete(self._last_key)
        self._last_key = f"{name}{self.index}"
        found = dict(self._client.key_value_dir_get(name))
        return [json.loads(found[f"{name}{index}"]) for index in range(self.count)]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all processes at the end of the block. If the block fails in one, it fails in all."""
        try:
            yield
        except (InputError, RunError, Interrupted) as error:
            self.exchange([next(name for name, kind in _KINDS.items() if isinstance(error, kind)), str(error)])
            raise
        for index, failure in enumerate(self.exchange(None)):
            if failure:
                raise _KINDS[failure[0]](f"process {index} on {self.machines[index]}: {failure[1]}")

    def all_arrive(self, seconds: float) -> bool:
        """Says whether all processes make this call within that time. If they do not, the job cannot go on."""
        if self.count == 1:
            return True
        name = f"jaxcp/arrival/{next(_exchanges)}"
        return _in_a_thread(self._client.wait_at_barrier, name, round(1000 * seconds)).exception() is None

    def check_same(self, own: dict[str, Any]) -> None:
        first, *others = self.exchange(own)
        for index, other in enumerate(others, 1):
            if keys := [key for key in first | other if first.get(key) != other.get(key)]:
                differences = ", ".join(f"{key}={other.get(key)!r} (not {first.get(key)!r})" for key in keys)
                raise InputError(
                    f"process {index} on {self.machines[index]} differs from process 0 in {differences}; give all the "
                    "same config and files."
                )

    def any(self, own: bool, mesh: Mesh) -> bool:
        """Says whether `own` is true in any process. It uses the devices' links, and is fast enough for every step."""
        if self.count == 1:
            return own
        one_each = NamedSharding(mesh, P(mesh.axis_names))
        return bool(_any(jax.make_array_from_callback((mesh.size,), one_each, lambda _: np.array([own], np.int32))))

    def set_flag(self, name: str, is_set: bool) -> None:
        """Sets or clears a flag of this process. Any thread may use the flags at any time, and they wait for no one."""
        if self.count > 1 and is_set:
            self._client.key_value_set(f"jaxcp/{name}/{self.index}", "set", allow_overwrite=True)
        elif self.count > 1:
            self._client.key_value_delete(f"jaxcp/{name}/{self.index}")

    def all_have_flag(self, name: str) -> bool:
        """Call it only while this process has the flag set."""
        return self.count == 1 or len(self._client.key_value_dir_get(f"jaxcp/{name}/")) == self.count

    def say(self, text: str) -> None:
        if self.is_first:
            say(text)

    @contextlib.contextmanager
    def explaining_a_loss(self) -> Iterator[None]:
        """Turns the error that follows the loss of another process into a plain message."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if self.count == 1 or not re.search("gloo|nccl|coordination|unavailable", str(error), re.IGNORECASE):
                raise
            raise RunError(
                f"another process is lost ({str(error).splitlines()[0][:300]}). The checkpoints stand; start all "
                "processes again to resume."
            ) from error


_any = jax.jit(jax.numpy.max)


def _in_a_thread(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Calls a function that waits in C++, so that the main thread can still handle signals.

    It uses a daemon thread, because an executor's thread would hold up the exit.
    """
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def join(config: DistributedConfig, is_signalled: Callable[[], bool]) -> Hosts:
    if jax.distributed.is_initialized():
        if config != DistributedConfig() and config != _joined_by.get("config"):
            raise InputError("distributed.* has no effect, since jax.distributed is initialised already; remove it.")
    elif launch := find_launch(config, os.environ):
        _initialise(launch, config, is_signalled)
        _joined_by["config"] = config
    return Hosts()


_joined_by: dict[str, DistributedConfig] = {}


def _initialise(launch: Launch, config: DistributedConfig, is_signalled: Callable[[], bool]) -> None:
    host, _, port = str(launch.coordinator).rpartition(":")
    if is_loopback := bool(re.fullmatch(r"localhost|127(\.\d+){3}", host)):
        keep_cpu_collectives_on(host)
    if launch.process == 0:
        try:  # XLA would crash on it
            socket.create_server((host if is_loopback else "", int(port))).close()
        except OSError as error:
            raise InputError(
                f"port {port} cannot be used ({error.strerror}); give distributed.coordinator another."
            ) from None

    # JAX's service takes SIGTERM for itself, and knows nothing of Ctrl-C or of a callback's wish to stop.
    jax.config.update("jax_enable_preemption_service", False)
    initialise = partial(
        jax.distributed.initialize,
        *(launch.coordinator, launch.processes, launch.process, launch.gpus),
        cluster_detection_method="deactivate",
        initialization_timeout=config.join_seconds + 30,  # its own ends in an abort, with a page of logs
        heartbeat_timeout_seconds=config.heartbeat_seconds,
        coordinator_bind_address=launch.coordinator if is_loopback else None,
    )
    joining, deadline = _in_a_thread(initialise), time.monotonic() + config.join_seconds
    while not wait([joining], timeout=0.5).done:
        if is_signalled():  # the others may be about to join, and can then be told
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if time.monotonic() > deadline:
            _give_up(launch, config, is_signalled())
    if failure := joining.exception():
        raise RunError(f"the processes cannot be joined: {failure}") from failure


def _give_up(launch: Launch, config: DistributedConfig, is_signalled: bool) -> NoReturn:
    """Ends the process at once. One that has only half joined cannot exit in an orderly way."""
    absent = "some processes did not join" if launch.process == 0 else "the coordinator or a process was not reached"
    message = (
        f"error: in distributed.join_seconds={config.join_seconds}, {absent} at {launch.coordinator}. Check that all "
        f"{launch.processes} processes run, and that this is an open port of process 0's machine."
    )
    print("stopped by a signal before all processes joined." if is_signalled else message, file=sys.stderr, flush=True)
    os._exit(PREEMPTED if is_signalled else FAILED)
