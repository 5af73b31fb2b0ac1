"""Compiles the full-size configs' train steps for H100s that are not there, and reports memory per device.

JAX_PLATFORMS=cpu python -m benchmarks.full_size
"""

from tests.instruments.step_memory import compile_run

# The released models are gated, so their sizes come from the files in models/.
RUNS = [
    ("llama3_8b_128k", "llama3_8b"),
    ("llama3_8b_128k", "llama3_8b", "parallel={tensor: 2, context: 4}"),
    ("llama3_8b_1m", "llama3_8b"),
    ("llama3_8b_1m", "llama3_8b", "train.remat=full"),
    ("llama3_8b_1m", "llama3_8b", "train.remat=offload"),
    ("llama3_8b_6m", "llama3_8b"),
    ("llama3_8b_lora_128k", "llama3_8b"),
    ("llama3_8b_lora_512k", "llama3_8b"),
    ("llama3_1b_distill_128k", "llama3_2_1b", "objective.teacher=models/llama3_1_8b.yaml"),
    ("gemma3_4b_256k", "gemma3_4b"),
]


if __name__ == "__main__":
    for run in RUNS:
        strategy, state, temporary, on_host, estimated, _, gathered = compile_run(*run)
        print(f"{run[0]} {' '.join(run[2:])}: {strategy}; gathers of whole rows: {gathered}")
        print(f"  {state:.1f} GiB of state + {temporary:.1f} GiB temporary = {state + temporary:.1f} GiB")
        print(f"  {on_host:.0f} GiB on the host; plan estimates {estimated / (state + temporary):.2f} x", flush=True)
