"""Times the masks of `jaxcp.masks` on one card, beside PyTorch's FlexAttention with the same ranges."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.card.attention import Problem, Result
from benchmarks.card.runner import wait_for_the_card
from jaxcp import attention
from jaxcp.kernels.accuracy import largest_error, most_apart
from jaxcp.tools.timing import attention_flops, forward_and_backward, race
from tests.instruments.masks import dense, examples, labels_of

NAMES = "block_causal", "tree", "prefix_lm", "block_diffusion"


def beside_flex_attention() -> Iterator[Result]:
    import torch

    problem = Problem(16_384, 128)
    chosen = {name: mask for name, mask in examples(problem.length).items() if name in NAMES}
    ours = {name: forward_and_backward(attention, problem.inputs, **mask) for name, mask in chosen.items()}
    wait_for_the_card()
    for name, mask in chosen.items():
        calls = {"ours": ours[name], "peer": _flex_attention(problem, mask)}
        expected = [x.detach().transpose(1, 2).to("cpu", torch.float32).numpy() for x in calls["peer"]()]
        error = largest_error(jax.tree.leaves(calls["ours"]())[: len(expected)], expected)
        result = {"name": problem.default.name, "mask": name, **problem.sizes, "error": error}
        if error > most_apart("bfloat16"):
            yield result | {"failure": f"it differs from FlexAttention by {error:.1e}"}
            continue
        seconds, peer_seconds = race(calls, rounds=9).values()
        tflops = attention_flops(int(dense(mask).sum()), problem.heads, problem.dim) / seconds / 1e12
        beside = {"peer": "FlexAttention", "speed_over_peer": peer_seconds / seconds}
        yield result | {"seconds": seconds, "tflops": tflops} | beside


def _flex_attention(problem: Problem, mask: dict[str, Any]) -> Callable[[], list[Any]]:
    """Its block mask is made beforehand and is not timed. On a CPU it has no backward pass, so a rehearsal has none."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    device, length = "cpu" if problem.is_rehearsal else "cuda", problem.length
    *qkv, dout = (torch.tensor(np.asarray(x, np.float32), device=device).bfloat16() for x in problem.inputs)
    qkv = [x.transpose(1, 2).contiguous().requires_grad_(not problem.is_rehearsal) for x in qkv]
    dout = dout.transpose(1, 2).contiguous()
    queries, keys = (side.map(lambda label: torch.tensor(label[0], device=device)) for side in labels_of(mask))

    def mask_mod(_row: Any, _head: Any, i: Any, j: Any) -> Any:
        visible = i >= 0
        for own, index, other in ((queries, i, j), (keys, j, i)):
            visible = visible if own.start is None else visible & (own.start[index] <= other)
            visible = visible if own.stop is None else visible & (other < own.stop[index])
        return visible

    block_mask = create_block_mask(mask_mod, None, None, length, length, device=device)
    attend = flex_attention if problem.is_rehearsal else torch.compile(flex_attention, dynamic=False)

    def both() -> list[Any]:
        results = [out := attend(*qkv, block_mask=block_mask, enable_gqa=True)]
        if not problem.is_rehearsal:
            results += torch.autograd.grad(out, qkv, dout)
            torch.cuda.synchronize()
        return results

    return both
