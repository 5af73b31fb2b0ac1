"""Causal attention in FP8 beside bfloat16 on one GPU, forward and backward, where nothing travels.

python -m benchmarks.gpu_fp8
"""

from functools import partial

from jaxcp import attention
from jaxcp.measure.timing import forward_and_backward, race, random_inputs

if __name__ == "__main__":
    inputs = random_inputs(16_384, 32, 8, 128, 128, "bfloat16")
    attend = partial(attention, is_causal=True, implementation="pallas")
    calls = {each: forward_and_backward(partial(attend, quantize=each), inputs) for each in (None, "fp8")}
    plain, narrow = race(calls, rounds=9).values()
    print(f"bfloat16 {1e3 * plain:.1f} ms, FP8 {1e3 * narrow:.1f} ms, so {plain / narrow:.2f} x its speed")
