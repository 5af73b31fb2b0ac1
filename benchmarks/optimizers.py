"""Compiles a step of Llama 3 8B for H100s that are not there, with the built-in AdamW and with that of optax.

JAX_PLATFORMS=cpu python -m benchmarks.optimizers
"""

import time

import optax

from jaxcp.parallel.hardware import CARDS
from jaxcp.tools.plan import compile_step, memory_of, stepper_for
from jaxcp.train.custom_optimizer import CustomOptimizer
from jaxcp.train.memory import Footprint
from jaxcp.train.remat import footprint_of
from jaxcp.train.step import Stepper
from tests.instruments.step_counts import Case

# The rows are short, so that the update decides the peak.
CASE = Case("llama3_8b").with_overrides(
    ["data={seq_len: 1024, batch_size: 8}", "parallel.fsdp=8", "train.implementation=xla", "train.remat=layer"]
)


def report(name: str, stepper: Stepper, footprint: Footprint) -> None:
    started = time.process_time()
    compiled = compile_step(stepper, CASE.config.data.batch_size, CASE.config.data.seq_len)
    seconds = time.process_time() - started
    state, temporary = (size / 2**30 for size in memory_of(compiled))
    estimate = footprint.on_device().temporary / 2**30
    print(f"{name}: {state:.2f} GiB of state, and {temporary:.2f} temporary, which is estimated at {estimate:.2f}")
    print(f"  {seconds:.0f} CPU seconds to trace and compile", flush=True)


def main() -> None:
    config = CASE.config
    built_in = stepper_for(config, CASE.architecture, CARDS["h100"])
    sharded = built_in.sharded
    report("built-in AdamW", built_in, footprint_of(config, sharded, None))
    transformation = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    custom = CustomOptimizer(transformation, config, sharded)
    report("optax.adamw", Stepper(config, sharded, custom), footprint_of(config, sharded, custom))


if __name__ == "__main__":
    main()
