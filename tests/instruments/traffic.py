"""Counts the bytes that each strategy sends, in the lowered program.

The compiled program will not do: on a CPU the compiler widens bfloat16 collectives.
"""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxcp import TokenOrder, attention
from jaxcp.attn.strategies.ulysses import heads_per_device

LAYOUTS: dict[str, dict[str, Any]] = {
    "ring": {"strategy": "ring"},
    "all_gather": {"strategy": "all_gather"},
    "ulysses": {"strategy": "ulysses"},
    "hierarchical": {"strategy": "hierarchical", "ulysses_size": 4},
    "halo": {"strategy": "halo", "local_window_size": (512, 0)},
}


@dataclass(frozen=True)
class Shape:
    devices: int = 8
    length: int = 32_768
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dtype: str = "bfloat16"
    backward: bool = True

    def queries_and_outputs_bytes(self, strategy: str, ulysses_size: int = 1, **_: Any) -> float:
        """That a device sends in the forward pass."""
        size = self.devices if strategy == "ulysses" else ulysses_size
        values = self.length / self.devices * heads_per_device(self.heads, self.kv_heads, size).heads * 2 * self.dim
        return (size - 1) * values * jax.numpy.dtype(self.dtype).itemsize

    def lowered(self, order: str | None, mesh: Mesh | None = None, **options: Any) -> jax.stages.Lowered:
        """Causal attention and its gradients. `order=None` is the natural one."""
        on = mesh or AbstractMesh((self.devices,), ("sequence",))
        sharding = jax.NamedSharding(on, jax.P(None, "sequence"))
        q, k = (
            jax.ShapeDtypeStruct((1, self.length, heads, self.dim), self.dtype, sharding=sharding)
            for heads in (self.heads, self.kv_heads)
        )

        def attend(*qkv: jax.Array) -> jax.Array:
            if order is None:
                return attention(*qkv, mesh=on, is_causal=True, implementation="xla", **options)
            tokens = getattr(TokenOrder, order)(self.length, self.devices).reorder(np.zeros((1, self.length)))
            return attention(
                *map(tokens.with_array, qkv), mesh=on, is_causal=True, implementation="xla", **options
            ).array

        def both(*qkv: jax.Array) -> Any:
            out, pull_back = jax.vjp(attend, *qkv)
            return out, pull_back(out)

        return jax.jit(both if self.backward else attend).trace(q, k, k).lower(lowering_platforms=("cpu",))


def bytes_sent(shape: Shape, order: str | None = "zigzag", **options: Any) -> np.ndarray:
    return bytes_in(shape.lowered(order, **options), shape.devices)


def bytes_in(program: jax.stages.Lowered, devices: int, trips: float | None = None) -> np.ndarray:
    """`[sender, receiver]`. A gather or a scatter counts as sent straight to each peer.

    With `trips`, every loop counts that many times.
    """
    module = program.compiler_ir()
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations}
    sent = np.zeros((devices, devices))

    def visit(op: Any, times: float) -> None:
        name = op.operation.name.removeprefix("stablehlo.")
        if name == "func.call":
            visit(functions[op.attributes["callee"].value], times)
        elif name in ("collective_permute", "all_to_all", "all_gather", "reduce_scatter", "all_reduce"):
            size = times * sum(math.prod(x.type.shape) * x.type.element_type.width / 8 for x in op.operands)
            _record(sent, name, op, size)
        else:
            times *= (trips or _trips(op)) if name == "while" else 1
            for inner in (inner for region in op.regions for block in region for inner in block):
                visit(inner, times)

    visit(functions["main"], 1)
    np.fill_diagonal(sent, 0)
    return sent


def _trips(loop: Any) -> float:
    """A scan's count is the one constant in its condition. Any other loop spoils the sum if it communicates."""
    constants = [op for op in loop.regions[0].blocks[0] if op.operation.name == "stablehlo.constant"]
    return int(re.findall(r"dense<(\d+)>", str(constants[0].attributes["value"]))[0]) if constants else math.nan


def _record(sent: np.ndarray, name: str, op: Any, size: float) -> None:
    if name == "collective_permute":
        for sender, receiver in np.array(op.attributes["source_target_pairs"]).reshape(-1, 2):
            sent[sender, receiver] += size
        return
    groups = np.array(op.attributes["replica_groups"])
    for group in groups if groups.ndim else [np.arange(len(sent))]:  # newer JAX names the mesh's one axis instead
        sent[np.ix_(group, group)] += size * {"all_gather": 1, "all_reduce": 2 / len(group)}.get(name, 1 / len(group))


def formula(shape: Shape, strategy: str, ulysses_size: int = 1, local_window_size: tuple[int, int] = (0, 0)) -> float:
    """The table in docs/attention.md, in zigzag order."""
    n, e, width = shape.devices, jax.numpy.dtype(shape.dtype).itemsize, 2 * shape.dim
    tokens = shape.length / n
    if strategy == "halo":
        return 2 * 2 * e * sum(local_window_size) * shape.kv_heads * width
    if strategy == "split_kv":
        return (n - 1) * (1.5 * e + 4) * tokens * shape.heads * width
    if strategy == "all_gather":
        return (n - 1) * (2 * e + 4) * tokens * shape.kv_heads * width
    size = n if strategy == "ulysses" else ulysses_size
    heads, kv_heads = heads_per_device(shape.heads, shape.kv_heads, size)
    all_to_all = (size - 1) * 2 * e * tokens * (heads + kv_heads) * width
    ring = ((n / size - 1) * (2 * e + 4) + e) * tokens * size * kv_heads * width
    return all_to_all + ring * (size < n)


def leaving_groups(sent: np.ndarray, size: int) -> float:
    """The most that one device sends outside its group of `size`."""
    group = np.arange(len(sent)) // size
    return (sent * (group[:, None] != group)).sum(1).max()


def split_kv_bytes(keys: int, queries: int = 1, strategy: str = "split_kv") -> float:
    """What the busiest of 8 devices sends in both passes, with 32 heads and 8 KV heads of 128 in bfloat16."""
    q, k = (jax.ShapeDtypeStruct((1, *shape, 128), "bfloat16") for shape in [(queries, 32), (keys, 8)])
    attend = partial(attention, mesh=AbstractMesh((8,), ("sequence",)), strategy=strategy, implementation="xla")

    def both(*qkv: jax.Array) -> Any:
        out, pull_back = jax.vjp(attend, *qkv)
        return out, pull_back(out)

    return bytes_in(jax.jit(both).trace(q, k, k).lower(lowering_platforms=("cpu",)), 8).sum(1).max()
