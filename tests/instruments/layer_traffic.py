"""Counts the bytes that Gated DeltaNet and latent attention send, at the sizes of released models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from jaxcp import TokenOrder, attention, gated_deltanet
from jaxcp.attn.api import plan_call, tokens_of
from jaxcp.attn.checks import Options
from jaxcp.attn.kernels.wrappers import Latent
from jaxcp.attn.run import Operands, run
from jaxcp.models.parsing import read_architecture
from tests.instruments.traffic import bytes_in

QWEN, DEEPSEEK = "models/qwen3_next_80b.yaml", "models/deepseek_v3.yaml"


def both_passes(function: Callable[..., jax.Array]) -> Any:
    def passes(*inputs: Any) -> Any:
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(out)

    return jax.jit(passes)


def delta_shapes(length: int) -> list[tuple[int, ...]]:
    model = read_architecture(QWEN)
    mixer = model.mixer_of(model.layers[0])
    keys = (1, length, mixer.key_heads, mixer.dim)
    gates = (1, length, mixer.heads)
    return [keys, keys, (*gates, mixer.value_dim), gates, gates]


def most_sent(function: Callable[..., jax.Array], shapes: Any, devices: int) -> float:
    """`function` takes the mesh, a way to mark arrays as in zigzag order, and bfloat16 arrays of these shapes."""
    mesh, length = AbstractMesh((devices,), ("sequence",)), shapes[0][1]
    tokens = TokenOrder.zigzag(length, devices).reorder(np.zeros((1, length)))

    def abstract(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        spec = jax.P(None, "sequence") if shape[:2] == (1, length) else jax.P()
        return jax.ShapeDtypeStruct(shape, "bfloat16", sharding=jax.NamedSharding(mesh, spec))

    traced = both_passes(partial(function, mesh, tokens.with_array)).trace(*map(abstract, shapes))
    return bytes_in(traced.lower(lowering_platforms=("cpu",)), devices).sum(1).max()


def deltanet_bytes(length: int, devices: int = 8) -> float:
    shapes = delta_shapes(length)
    taps = [jnp.ones((4, *shape[2:])) for shape in shapes[:3]]

    def recur(mesh: AbstractMesh, ordered: Any, *inputs: jax.Array) -> jax.Array:
        return gated_deltanet(*map(ordered, inputs), mesh=mesh, convolution=taps).array

    return most_sent(recur, shapes, devices)


def latent_ring(q: jax.Array, latent: Latent, ordered: Any = lambda x: x, **keywords: Any) -> jax.Array:
    """Runs the ring that only a model can ask for. `ordered` marks an array as in the order of the tokens."""
    options = Options(strategy="ring", **keywords)
    plan = plan_call(*map(ordered, (q, *latent.heads(q.shape[-1]))), options)
    tokens = tokens_of(ordered(q), options.segment_ids)
    return run(plan, Operands(q, latent.values, latent.shared, tokens, tokens, expansion=latent.expansion)).out


def ring_bytes(strategy: str, length: int, devices: int) -> float:
    """At DeepSeek-V3's sizes. The sum of the expansion's gradient is left out, as any weight's is."""
    model = read_architecture(DEEPSEEK).attention_config("full_attention")
    heads, rank, rotary_dim = model.heads, model.rank, model.rotary_dim

    def attend(mesh: AbstractMesh, ordered: Any, q: jax.Array, values: jax.Array, shared: jax.Array) -> jax.Array:
        latent = Latent(values, shared, jnp.ones((rank, heads, model.dim - rotary_dim + model.value_dim), q.dtype))
        options = {"mesh": mesh, "is_causal": True, "implementation": "xla"}
        if strategy == "latent_ring":
            return latent_ring(q, latent, ordered, **options)
        return attention(*map(ordered, (q, *latent.heads(model.dim))), strategy=strategy, **options).array

    return most_sent(attend, [(1, length, *each) for each in [(heads, model.dim), (1, rank), (1, rotary_dim)]], devices)
