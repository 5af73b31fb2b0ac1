"""Dynamic groups beside every static layout, on two processes that are pinned to a core each.

The layouts take turns on each step's rows of the standard library. A step's time includes planning and reading them,
and is the least of several rounds, since a shared machine's noise only ever adds.

JAX_PLATFORMS=cpu python -m benchmarks.dynamic_cpu [KEY=VALUE ...]
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import jax
import numpy as np

from jaxcp.distributed.hosts import Hosts, join
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel.batch import Row
from jaxcp.parallel.costs import CostModel
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.hardware import CPU
from jaxcp.parallel.mesh import make_mesh
from jaxcp.tools.schedule import Static, dynamic_timeline
from jaxcp.train.config import Config, load_config, with_dtype_for
from jaxcp.train.layouts import sharded_model_of, training_costs
from jaxcp.train.step import Stepper
from tests.instruments.corpus import standard_library

STEPS, ROUNDS = 4, 4
SHARED = (
    "data={seq_len: 8192, batch_size: 4, long_documents: split}",
    "parallel={data: 1, context: 2, dynamic: false, strategy: auto, tokens_per_device: 8192}",
)
LAYOUTS = {
    "data 2": ("parallel={data: 2, context: 1}",),
    "context 2, ring": ("parallel.strategy=ring",),
    "context 2, ulysses": ("parallel.strategy=ulysses",),
    "dynamic": ("parallel.dynamic=true",),
    "dynamic, ring": ("parallel={dynamic: true, strategy: ring}",),
}


class Contestant:
    def __init__(self, config: Config, hosts: Hosts) -> None:
        self.config, self.hosts, data = config, hosts, config.data
        self.batches = standard_library(seq_len=data.seq_len, batch_size=data.batch_size).batches(config.seed)
        mesh = make_mesh(config.parallel, hosts.machines)
        config = with_dtype_for(config, mesh.devices.flat[0])
        sharded = sharded_model_of(config, read_architecture(config.model.source), mesh, hosts.machines)
        self.stepper = Stepper(config, replace(sharded, layout=sharded.layout.fitted(self.batches.documents)))
        self.costs = training_costs(config, ModelCounts(sharded.model), CPU, tensor=1, devices_per_host=2)
        self.state = self.stepper.start()[0]
        self.seconds(partial(self.batches.row, 1))

    def seconds(self, row: Callable[[int], Row]) -> float:
        self.hosts.exchange(None)
        started = time.perf_counter()
        batch = self.stepper.layout.fetch(row, self.batches.size).batch
        self.state, _ = jax.block_until_ready(self.stepper.step(self.state, batch))
        return max(self.hosts.exchange(time.perf_counter() - started))

    def predicted(self, step: int) -> float:
        rows, parallel = self.batches.documents(step), self.config.parallel
        if parallel.dynamic:
            return dynamic_timeline(self.stepper.layout.scheduler, rows).seconds
        size, microbatches = 1 + (parallel.strategy == "ulysses"), self.stepper.layout.microbatches
        layout = Static(
            self.config.data.seq_len, parallel.data, parallel.context, size, microbatches, False, self.costs
        )
        return layout.timeline(rows).seconds


def shares_of_peak(replicas: Contestant) -> tuple[float, float]:
    """`CPU`'s rates, from a step of padding and a step of whole-row documents."""
    data, cost_model = replicas.config.data, CostModel(replicas.costs)
    whole = next(row for step in range(1, 99) if len((row := replicas.batches.row(step, 0)).documents) == 1)
    linear, both = (
        replicas.seconds(lambda _, row=row: row) / (data.batch_size / 2) for row in (Row.blank(data.seq_len), whole)
    )
    attention = cost_model.call(cost_model.attention(length := int(whole.documents[0])), length, 1)
    return CPU.linear_share * cost_model.linear(data.seq_len) / linear, CPU.attention_share * attention / (
        both - linear
    )


def race(process: int, address: str, overrides: list[str]) -> None:
    place = f"distributed={{coordinator: '{address}', processes: 2, process: {process}}}"
    configs = {
        name: load_config("configs/llama_dynamic_cp.yaml", [*SHARED, place, *own, *overrides])
        for name, own in LAYOUTS.items()
    }
    hosts = join(configs["dynamic"].distributed, lambda: False)
    contestants, steps = {name: Contestant(config, hosts) for name, config in configs.items()}, range(1, STEPS + 1)
    hosts.say(
        "shares of the peak: {:.2f} in linear layers, {:.2f} in attention".format(
            *shares_of_peak(contestants["data 2"])
        )
    )
    times = {name: np.zeros((ROUNDS, STEPS)) for name in contestants}
    for turn, step in product(range(ROUNDS), steps):
        for name, each in list(contestants.items())[:: 1 if (turn + step) % 2 else -1]:
            times[name][turn, step - 1] = each.seconds(partial(each.batches.row, step))
    measured = {name: each.min(0).sum() for name, each in times.items()}

    tokens = sum(np.concatenate(contestants["dynamic"].batches.documents(step)).sum() for step in steps)
    best = min((name for name in measured if not name.startswith("dynamic")), key=measured.__getitem__)
    predicted = {name: sum(map(each.predicted, steps)) for name, each in contestants.items()}
    hosts.say(f"| Layout | Real tokens a second | Speed over {best} | Predicted | Mean time over the least |")
    for name, seconds in measured.items():
        ratios = f"{measured[best] / seconds:.3f} | {predicted[best] / predicted[name]:.3f}"
        ratios += f" | {times[name].mean(0).sum() / seconds:.2f}"
        hosts.say(
            f"| {contestants[name].stepper.layout.describe_strategy()}: {name} | {tokens / seconds:,.0f} | {ratios} |"
        )


def launch(overrides: list[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = sys.executable, "-m", "benchmarks.dynamic_cpu", "--as"
    processes = [
        subprocess.Popen(["taskset", "-c", str(core), *command, str(process), address, *overrides])
        for process, core in enumerate(sorted(os.sched_getaffinity(0))[:2])
    ]
    sys.exit(max(abs(process.wait()) for process in processes))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as"]:
        race(int(sys.argv[2]), sys.argv[3], sys.argv[4:])
    else:
        launch(sys.argv[1:])
