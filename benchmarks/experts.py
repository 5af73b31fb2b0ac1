"""What expert parallelism sends, computes and holds. The full-size models are compiled for H100s that are not there.

JAX_PLATFORMS=cpu python -m benchmarks.experts
"""

import jax

from tests.instruments.experts import RUNS, compile_run

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for run in RUNS:
        gib, launches, experts, flops, traffic = compile_run(run)
        print(f"{run}: {gib:.1f} GiB a card, which holds at most {experts} of a layer's experts")
        print(f"  launches {dict(launches)}; FLOPs {flops:.3f} of the active; traffic {traffic:.3f} of the routed")
