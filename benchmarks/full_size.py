"""Compiles the full-size configs' train steps for H100s that are not there, and reports memory per device.

JAX_PLATFORMS=cpu python -m benchmarks.full_size
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.cards import absent_devices, compile_for
from jaxcp.data.rows import Batch
from jaxcp.models.families import read_architecture
from jaxcp.models.stretch import rescaled
from jaxcp.train.config import load_config
from jaxcp.train.step import Trainer

# The released models are gated, so their sizes come from these files.
SIZES = {"configs/llama3_8b_128k.yaml": "models/llama3_8b.yaml", "configs/gemma3_4b_256k.yaml": "models/gemma3_4b.yaml"}


def compile_step(trainer: Trainer, mesh: Mesh, rows: int, length: int) -> jax.stages.Compiled:
    def abstract(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=trainer.layout.batch_sharding)

    batch = jax.tree.map(abstract, trainer.layout.reorder(Batch(*np.zeros((4, rows, length), np.int32))))
    return compile_for(mesh, trainer.step, trainer.abstract_state, batch)


def main() -> None:
    for name, sizes in SIZES.items():
        config = load_config(name)
        shape = config.parallel.data, config.parallel.context
        mesh = Mesh(np.reshape(absent_devices("h100", shape[0] * shape[1]), shape), ("data", "sequence"))
        trainer = Trainer(config, rescaled(read_architecture(sizes), config.model), mesh)
        memory = compile_step(trainer, mesh, config.data.batch_size, config.data.seq_len).memory_analysis()
        state, temporary = memory.argument_size_in_bytes / 2**30, memory.temp_size_in_bytes / 2**30
        print(f"{name}: {trainer.layout.describe_strategy()}")
        print(f"  {state:.1f} GiB of state + {temporary:.1f} GiB temporary = {state + temporary:.1f} GiB per device")


if __name__ == "__main__":
    main()
