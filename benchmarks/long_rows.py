"""How attention's memory grows from 1M to 10M tokens, and what each way to save memory costs in time.

The part `growth` compiles for 8 H100s that are not there. The part `time` needs an idle machine.

JAX_PLATFORMS=cpu python -m benchmarks.long_rows [growth] [time]
"""

import sys

import jax
import numpy as np

from benchmarks.post_training import stepper
from jaxcp.tools.timing import race
from tests.instruments.long_rows import CASES, MILLION, temporary_gib
from tests.instruments.step_memory import estimate_of

OPTIONS = [
    "remat: none",
    "remat: full",
    "remat: offload",
    "remat: offload_inputs",
    "mlp_tile: 512",
    "head_tile: 2",
    "offload_optimizer: true",
    "prefetch_weights: false",
]


def print_growth() -> None:
    for case in CASES:
        short, long = (temporary_gib(case, length) for length in (MILLION, 10 * MILLION))
        print(f"{case}: {short:.2f} GiB at 1M tokens and {long:.1f} at 10M, so {long / short:.2f} x", flush=True)


def print_time(length: int = 4096) -> None:
    """Times a step of the small Llama on 2 devices, and estimates one of Llama 3 8B at 128K tokens on 8 H100s."""
    records = [{"input_ids": np.random.default_rng(0).integers(0, 256, length - 1).tolist()}]
    run = "model.source=models/llama_small.yaml", f"data={{seq_len: {length}, batch_size: 1}}", "parallel.context=2"
    losses: dict[str, list[float]] = {option: [] for option in ["", *OPTIONS]}
    seconds = race({each: stepper(records, losses[each], *run, f"train={{{each}}}") for each in losses}, rounds=7)

    def estimated(option: str) -> float:
        estimate = estimate_of("llama3_8b", 131_072, 1, "context: 8", option.replace("head_tile: 2", "head_tile: 8"))
        return estimate.seconds()

    print(f"a step with no option takes {seconds['']:.2f} s")
    for option in OPTIONS:
        np.testing.assert_allclose(losses[option], losses[""], rtol=1e-5)
        measured, on_h100s = seconds[option] / seconds[""], estimated(option) / estimated("")
        print(f"{option}: {measured:.2f} x the time, and by the estimate {on_h100s:.2f} x on H100s")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    for name in sys.argv[1:] or ("growth", "time"):
        {"growth": print_growth, "time": print_time}[name]()
