"""Gated DeltaNet, experts and the latent ring, forward and backward. Run it on an idle machine.

JAX_PLATFORMS=cpu python -m benchmarks.layers
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcp import gated_deltanet
from jaxcp.models.context import Context
from jaxcp.models.layers.basic import Init
from jaxcp.models.layers.moe import Moe, SoftmaxRouter
from jaxcp.models.parsing import read_architecture
from jaxcp.tools.timing import attention_flops, race
from tests.instruments.layer_traffic import (
    DEEPSEEK,
    QWEN,
    both_passes,
    delta_shapes,
    deltanet_bytes,
    ring_bytes,
)

ROUNDS = 1  # after one that compiles; transformers takes a minute for each


def delta_inputs(length: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    *qkv, decay, beta = (rng.standard_normal(shape, np.float32) for shape in delta_shapes(length))
    return [*qkv, -np.abs(decay) / 10, 1 / (1 + np.exp(-beta))]


def deltanet_against_pytorch(length: int = 8192) -> None:
    import torch
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    inputs = delta_inputs(length)
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]

    def theirs() -> Any:
        out = torch_chunk_gated_delta_rule(*tensors, use_qk_l2norm_in_kernel=True)[0]
        return torch.autograd.grad(out, tensors, out.detach())

    ours, other = race({0: partial(both_passes(gated_deltanet), *map(jnp.asarray, inputs)), 1: theirs}, ROUNDS).values()
    print(f"DeltaNet at {length} tokens: {other / ours:.1f} x transformers' speed ({other:.1f} s / {ours:.1f} s)")


def deltanet_at_ten_times(length: int = 2048) -> None:
    calls = {n: partial(both_passes(gated_deltanet), *map(jnp.asarray, delta_inputs(n))) for n in (length, 10 * length)}
    short, long = race(calls, ROUNDS).values()
    print(f"DeltaNet, {10 * length} tokens / {length}: {long / short:.1f} ({long:.1f} s / {short:.2f} s)")


def latent_ring(length: int, devices: int) -> None:
    model = read_architecture(DEEPSEEK)
    latent, expanded = (ring_bytes(strategy, length, devices) / 2**20 for strategy in ("latent_ring", "ring"))
    expansion = 2 * model.kv_lora_rank * model.attention_config("full_attention").expanded_width * length
    # Each device expands every block in both passes and takes two gradients, where the plain ring does three in all.
    extra = (4 * devices - 3) * expansion
    attention = attention_flops(length**2 // 2, model.num_attention_heads, (model.dim + model.v_head_dim) // 2)
    print(
        f"{length} tokens on {devices} devices: the latent ring sends {latent:,.0f} MiB, 1/{expanded / latent:.1f} of "
        f"{expanded:,.0f}, for {extra / 1e12:,.0f} TFLOP more in all, {extra / attention:.1%} of attention's"
    )


def experts(length: int = 8192, width: int = 1024, units: int = 512, active: int = 4) -> None:
    def mixture(count: int, length: int) -> Callable[[], Any]:
        keys = {"hidden_size": width, "moe_intermediate_size": units, "num_experts_per_tok": active}
        model = read_architecture(QWEN).changed(num_experts=count, **keys)
        init = Init(jax.random.key(0), model.initializer_range)
        block = Moe(init, width, SoftmaxRouter(init, width, model.moe._replace(shared_intermediate_size=0)), "silu")
        context = Context(cos_sin={}, segment_ids=None, is_token=jnp.ones((1, length), bool), positions=None)
        x = jax.random.normal(jax.random.key(1), (1, length, width))
        return partial(both_passes(lambda block, x: block(x, context)[0]), block, x)

    contestants = {size: mixture(*size) for size in [(8, length), (64, length), (64, 10 * length)]}
    few, many, long = race(contestants, ROUNDS).values()
    print(f"64 experts / 8, with {active} active at {length} tokens: {many / few:.2f} ({many:.2f} s / {few:.2f} s)")
    print(f"64 experts, {10 * length} tokens / {length}: {long / many:.1f} ({long:.1f} s)")


if __name__ == "__main__":
    deltanet_against_pytorch()
    deltanet_at_ten_times()
    print("DeltaNet sends", *(f"{deltanet_bytes(n) / 2**20:.2f} MiB at {n} tokens;" for n in (8192, 81_920)))
    experts()
    latent_ring(131_072, 8)
    latent_ring(131_072, 64)
