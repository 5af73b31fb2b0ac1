"""Compiles a run's step. Under `train.remat=auto` it takes the next policy whenever the step does not fit.

A step overwrites the state that it is given, so a lack of memory is best found before the step runs:

1. The compile itself may run out of memory. Only a job of one process can go on after that.
2. The compiler's count of what the step allocates is compared with what the devices have free. That is done again
   before every step, since a callback may keep arrays of its own.
3. The step's temporary arrays lie in one block. So such a block is allocated once on trial, which finds memory that is
   fragmented, or that another program has taken.

If a step runs out of memory all the same, the state is lost, and the run goes on from its newest checkpoint. All
processes take each of these decisions together.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import NamedSharding, P
from jax.sharding import Mesh
from jax.stages import Compiled

from jaxcp._arrays import ceil_div
from jaxcp._errors import RunError
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.execution import KEEPING_PRODUCTS, Remat
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.mesh import lack_of_memory
from jaxcp.parallel.sharded_model import Frozen
from jaxcp.train.config import Config
from jaxcp.train.job import Job
from jaxcp.train.remat import automatic_policies, memory_stats
from jaxcp.train.step import State, Stepper

_COMPILED_SHARE = 0.95  # of the limit; a policy that keeps more than `layer` must leave the rest free
_MIB = 2**20


class StateLostError(Exception):
    """A step ran out of memory in all processes. The `StepProgram` has taken the next policy, and needs a new state."""


class StepProgram:
    """The compiled step, on devices that have `limit` bytes each if that is known."""

    def __init__(self, config: Config, stepper: Stepper, hosts: Hosts, limit: float | None) -> None:
        self._config = config
        self.stepper = stepper
        self._hosts = hosts
        self._limit = limit
        self.compiled: Compiled | None = None
        self._temporary = 0  # the bytes of the compiled step's temporary arrays
        self._results = 0  # and of those results that overwrite no argument

    @property
    def is_watched(self) -> bool:
        """Whether a lack of room can be foreseen and remedied. It is the same in all processes."""
        return self._limit is not None and self._next is not None

    def fitted(self, state: State, batch: Batch, frozen: Frozen) -> Compiled:
        """Returns a program for which all processes have room, or else that of the last policy."""
        while True:
            with self._hosts.together():  # all wait for the compile, or the first collective could time out
                fault = self._fault(state, batch, frozen)
            if faults := list(filter(None, self._hosts.exchange(fault))):
                self._take_next(faults[0])
                continue
            assert self.compiled
            return self.compiled

    def lack_of_room(self) -> str | None:
        """Says in words if the compiled step does not fit beside the arrays that this process holds now."""
        assert self._limit
        needed = max(memory_stats(self.stepper.layout.mesh, "bytes_in_use")) + self._temporary + self._results
        share = _COMPILED_SHARE if self._remat in KEEPING_PRODUCTS else 1
        if needed <= share * self._limit:
            return None
        return f"it needs {needed / 2**30:.1f} GiB of a device, and may take {share * self._limit / 2**30:.1f}"

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """Turns a lack of memory in a step into `StateLostError`, if there is a next policy."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not (self._next and (fault := lack_of_memory(error))):
                raise
            # A process that had room waits for this one in a collective, from which nothing can call it back.
            if not self._hosts.all_arrive(self._config.distributed.heartbeat_seconds):
                raise RunError(
                    f"under the remat policy {self._remat}, this process ran out of memory ({fault}) while others did "
                    f"not. The checkpoints stand; set train.remat={self._next}, and start all processes again."
                ) from error
            self._take_next(fault)
            raise StateLostError from None

    @property
    def _remat(self) -> Remat:
        return self.stepper.layout.execution.remat

    @property
    def _next(self) -> Remat | None:
        if self._config.train.remat != "auto":
            return None
        return dict(pairwise(automatic_policies(self.stepper.layout.execution))).get(self._remat)

    def _take_next(self, fault: str) -> None:
        assert self._next
        self._hosts.say(f"note: the step does not fit with remat {self._remat} ({fault}), so auto takes {self._next}.")
        self.stepper = Stepper(self._config, self.stepper.sharded.under(self._next), self.stepper.optimizer)
        self.compiled = None

    def _fault(self, state: State, batch: Batch, frozen: Frozen) -> str | None:
        try:
            if self.compiled is None:
                self._compile(state, batch, frozen)
            if not self.is_watched:
                return None
            if fault := self.lack_of_room():
                return fault
            _allocate_on_trial(self.stepper.layout.mesh, self._temporary)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # Processes share XLA's autotuning, so the others may be waiting for this one inside their compiles.
            is_awaited = self.compiled is None and self._hosts.count > 1
            if is_awaited or not (self._next and lack_of_memory(error)):
                raise
            return lack_of_memory(error)
        return None

    def _compile(self, state: State, batch: Batch, frozen: Frozen) -> None:
        self.compiled = self.stepper.step.lower(state, batch, frozen).compile()
        analysis: Any = self.compiled.memory_analysis()  # JAX gives None where a back end has no such count
        self._temporary = analysis.temp_size_in_bytes if analysis else 0
        self._results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes if analysis else 0


class StepPrograms:
    """A run's programs, one for each kind of batch that its steps have needed. Each has a remat policy of its own."""

    def __init__(self, job: Job, hosts: Hosts) -> None:
        self._job = job
        self._hosts = hosts
        self._usual = StepProgram(job.config, job.stepper, hosts, job.memory_limit)
        self._programs = {(1, False): self._usual}

    def of(self, capacity: int, has_trees: bool = False) -> StepProgram:
        """Returns the program for `capacity` times `data.batch_size` rows. All processes must call it together."""
        usual = self._usual.stepper.sharded
        adds_trees = has_trees and not usual.layout.mask_kind.is_tree
        if (capacity, adds_trees) not in self._programs:
            sharded = self._job.with_trees().under(usual.layout.execution.remat) if adds_trees else usual
            sharded = replace(sharded, layout=replace(sharded.layout, capacity=capacity))
            stepper = Stepper(self._job.config, sharded, self._job.stepper.optimizer)
            program = StepProgram(self._job.config, stepper, self._hosts, self._job.memory_limit)
            self._programs[capacity, adds_trees] = program
        return self._programs[capacity, adds_trees]


def _allocate_on_trial(mesh: Mesh, size: int) -> None:
    """Allocates and frees a block on each of this process's devices. No other process takes part."""
    local = Mesh(mesh.local_devices, ("local",))
    zeros = partial(jnp.zeros, (ceil_div(size, _MIB), _MIB), jnp.uint8)
    with jax.set_mesh(local):
        jax.jit(zeros, out_shardings=NamedSharding(local, P()))().block_until_ready().delete()
