"""Compiles the full-size configs' train steps for H100s that are not there, and reports memory per device.

JAX_PLATFORMS=cpu python -m benchmarks.full_size
"""

import math
import re
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.cards import absent_devices, compile_for
from jaxcp.data.rows import Batch
from jaxcp.models.families import read_architecture
from jaxcp.models.stretch import rescaled
from jaxcp.parallel.mesh import mesh_of
from jaxcp.train.config import load_config
from jaxcp.train.layouts import passes_of
from jaxcp.train.step import Trainer

# The released models are gated, so their sizes come from the files in models/.
RUNS = [
    ("llama3_8b_128k", "llama3_8b"),
    ("llama3_8b_128k", "llama3_8b", "parallel={tensor: 2, context: 4}"),
    ("llama3_8b_1m", "llama3_8b"),
    ("llama3_8b_1m", "llama3_8b", "train.remat=full"),
    ("llama3_8b_1m", "llama3_8b", "train.remat=offload"),
    ("gemma3_4b_256k", "gemma3_4b"),
]


class Compiled(NamedTuple):
    strategy: str
    state_gib: float
    temporary_gib: float
    whole_rows_gathered: list[str]  # the shapes of all-gathers that have an axis as long as a row


def compile_step(trainer: Trainer, rows: int, length: int) -> jax.stages.Compiled:
    def abstract(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=trainer.layout.batch_sharding)

    batch = jax.tree.map(abstract, trainer.layout.reorder(Batch(*np.zeros((4, rows, length), np.int32))))
    return compile_for(trainer.layout.mesh, trainer.step, trainer.abstract_state, batch)


def whole_rows_gathered(program: str, length: int) -> list[str]:
    """Of floats. Ulysses gathers the tokens' labels, which are two integers each."""
    results = re.findall(r"= (.*) all-gather(?:-start)?\(", program)
    shapes = (shape for result in results for shape in re.findall(r"\bb?f\d+\[[\d,]+\]", result))
    return [shape for shape in shapes if str(length) in re.split(r"[][,]", shape)]


def compile_run(name: str, sizes: str, *overrides: str) -> Compiled:
    config = load_config(f"configs/{name}.yaml", overrides)
    devices = absent_devices("h100", math.prod(config.parallel.given.values()))
    architecture = rescaled(read_architecture(f"models/{sizes}.yaml"), config.model)
    trainer = Trainer(config, passes_of(config, architecture, mesh_of(config.parallel, devices)))
    compiled = compile_step(trainer, config.data.batch_size, config.data.seq_len)
    memory, gathered = compiled.memory_analysis(), whole_rows_gathered(compiled.as_text(), config.data.seq_len)
    gib = memory.argument_size_in_bytes / 2**30, memory.temp_size_in_bytes / 2**30
    return Compiled(trainer.layout.describe_strategy(), *gib, gathered)


if __name__ == "__main__":
    for run in RUNS:
        strategy, state, temporary, gathered = compile_run(*run)
        print(f"{run[0]} {' '.join(run[2:])}: {strategy}; gathers of whole rows: {gathered}")
        print(f"  {state:.1f} GiB of state + {temporary:.1f} GiB temporary = {state + temporary:.1f} GiB", flush=True)
