"""Registers and spills of the Pallas programs on each card. It compiles and runs nothing, so it needs no GPU.

JAX_PLATFORMS=cpu python -m benchmarks.gpu_compile
"""

from typing import Any

import jax
from jax.sharding import Mesh

from benchmarks.cards import Usage, absent_mesh, kernel_usage
from jaxcp import ring_attention

PROGRAMS = ("forward", "query_gradient", "key_gradients")


def training_call(mesh: Mesh, dim: int, value_dim: int, dtype: str, *, every_option: bool) -> tuple[Any, ...]:
    """Causal attention with its gradients, and the shapes of its arguments. No kernel is named."""
    key_heads = 2 if every_option else 8
    options = {"local_window_size": (1000, 0), "logits_soft_cap": 30.0} if every_option else {}

    def shape(*rest: int, dtype: str = dtype) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(mesh, jax.P(None, "sequence"))
        return jax.ShapeDtypeStruct((2, 8192 * mesh.size, *rest), dtype, sharding=sharding)

    def call(q: jax.Array, k: jax.Array, v: jax.Array, target: jax.Array, ids: jax.Array) -> Any:
        out, pull_back = jax.vjp(
            lambda *qkv: ring_attention(*qkv, mesh=mesh, is_causal=True, segment_ids=ids, **options), q, k, v
        )
        return out, pull_back(out - target)  # as in training, the backward pass waits for the output

    keys = shape(key_heads, dim), shape(key_heads, value_dim)
    return call, shape(8, dim), *keys, shape(8, value_dim), shape(dtype="int32")


def usage_on(card: str, dim: int, value_dim: int, dtype: str, *, every_option: bool) -> list[Usage]:
    mesh = absent_mesh(card)
    usage = kernel_usage(mesh, *training_call(mesh, dim, value_dim, dtype, every_option=every_option))
    return [usage[program] for program in PROGRAMS]


def main() -> None:
    print(f"JAX {jax.__version__}, bfloat16, with GQA, a window and a soft cap: registers (spilled bytes)")
    print("| Card | Dims | " + " | ".join(PROGRAMS) + " |")
    for card in ("a100", "l4", "h100"):
        for dim, value_dim in [(64, 64), (128, 128), (192, 128), (256, 256)]:
            usage = usage_on(card, dim, value_dim, "bfloat16", every_option=True)
            cells = (f"{each.registers} ({each.spilled_bytes})" for each in usage)
            print(f"| {card.upper()} | {dim}/{value_dim} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
