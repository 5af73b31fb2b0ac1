"""The time, the balance and the memory of the masks in `jaxcp.masks`, and the traffic of `split_kv`.

JAX_PLATFORMS=cpu python -m benchmarks.masks
"""

from functools import partial

import jax

from jaxcp import attention, masks
from jaxcp.attn.agreement import random_inputs
from jaxcp.kernels.accuracy import largest_error
from jaxcp.tools.timing import forward_and_backward, in_pytorch, race
from tests.instruments.attention_memory import masked_temporary_bytes
from tests.instruments.balance import busiest_over_mean
from tests.instruments.masks import dense, examples
from tests.instruments.traffic import split_kv_bytes


def print_times(length: int = 8192, parts: tuple[int, ...] = (512, 2048)) -> None:
    inputs, causal_pairs = random_inputs(length, 8, 8, 64, 64, "float32"), length * (length + 1) / 2
    calls, pairs = {"causal": forward_and_backward(partial(attention, is_causal=True), inputs)}, {}
    for part in parts:
        for name, mask in examples(length, part).items():
            calls[name, part], pairs[name, part] = forward_and_backward(attention, inputs, **mask), dense(mask).sum()
    # PyTorch computes every pair of a dense mask, so one mask gives its time for all.
    calls["PyTorch"] = in_pytorch(inputs, dense(examples(length, parts[0])["tree"]))
    assert largest_error(calls["tree", parts[0]](), calls["PyTorch"]()) < 1e-4
    seconds = race(calls, rounds=3)
    print(f"causal: {seconds['causal']:.2f} s; PyTorch with a dense mask: {seconds['PyTorch']:.2f} s")
    print("| Mask | Part | Pairs over causal's | Time per pair over causal's | Speed over PyTorch |")
    for (name, part), count in pairs.items():
        time, share = seconds[name, part], count / causal_pairs
        cells = share, time / seconds["causal"] / share, seconds["PyTorch"] / time
        print(f"| {name} | {part} | {' | '.join(f'{cell:.2f}' for cell in cells)} |")


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    print_times()
    print("65,536 tokens on 8 devices: the busiest device, the ring's steps, and all live tiles")
    for name, mask in examples(65_536).items():
        ratios = busiest_over_mean(mask, 65_536, 8)
        print(name, *(f"| {order}: {', '.join(f'{x:.3f}' for x in each)}" for order, each in ratios.items()))
    block_causal, causal = masked_temporary_bytes(masks.block_causal(512, length=32_768)), masked_temporary_bytes({})
    print(f"memory at 32,768 tokens on 4 devices, block-causal over causal: {block_causal / causal:.3f}")
    for strategy in ("split_kv", "ulysses"):
        print(
            strategy,
            "sends",
            *(f"{split_kv_bytes(keys, 1, strategy):,.0f} B at {keys} keys;" for keys in (8192, 81_920)),
        )


if __name__ == "__main__":
    main()
