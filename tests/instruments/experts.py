"""Counts what expert parallelism sends, computes and holds."""

import re
from collections import Counter
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.sharding import Mesh

from jaxcp.models.context_extension import rescaled
from jaxcp.models.layers.moe import MoeConfig
from jaxcp.models.parsing import read_architecture
from jaxcp.ops.expert_parallel import ExpertGroup, in_rounds
from jaxcp.ops.grouped_matmul import GroupedKernel, _block_size, _blocks, in_groups
from jaxcp.parallel.hardware import CARDS
from jaxcp.tools.plan import compile_step, memory_of, stepper_for
from jaxcp.train.config import load_config

RUNS = {"qwen3_30b_a3b_256k": "qwen3_30b_a3b", "gpt_oss_20b_256k": "gpt_oss_20b"}
_WIDTH = 64  # of the rows that are really sent; a wider row only makes the ids and weights beside it count for less


class Routed(NamedTuple):
    traffic: float  # the bytes that the forward pass sends, over those of the choices whose expert is elsewhere
    rows: float  # the rows of all live tiles, over the choices


def routed(moe: MoeConfig, tokens: int, devices: int, widest: int, tile: int = 128) -> Routed:
    """Runs the rounds on CPU devices that have `tokens` each, with uniformly random choices, and counts them."""
    ids = np.random.default_rng(0).random((devices * tokens, moe.num_experts), np.float32).argsort()[:, : moe.top_k]
    own, counts, all_to_all = moe.num_experts // devices, [], lax.all_to_all

    def count(name: str, number: Array | int) -> None:
        jax.debug.callback(lambda number: counts.append((name, int(number))), number)

    def counted_all_to_all(x: Array, *arguments: object, **options: object) -> Array:
        count("bytes", x.nbytes * (devices - 1) // devices)
        return all_to_all(x, *arguments, **options)

    def run_rows(weights: Array, x: Array, topk_weights: Array, ids: Array) -> Array:
        count("rows", tile * jnp.sum(in_groups(GroupedKernel(tile), ids.ravel(), own)[0].tile_experts < own))
        return x

    def on_device(ids: Array) -> Array:
        inputs = jnp.zeros((own, widest)), jnp.zeros((tokens, _WIDTH), jnp.bfloat16), jnp.ones(ids.shape)
        return in_rounds(run_rows, ExpertGroup(devices, own, ("x",), devices), False, *inputs, ids)

    mesh = Mesh(jax.devices("cpu")[:devices], "x")
    with mock.patch.object(lax, "all_to_all", counted_all_to_all):
        jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False))(ids)
        jax.effects_barrier()
    sent, rows = (sum(number for name, number in counts if name == wanted) for wanted in ("bytes", "rows"))
    elsewhere = np.sum(ids // own != np.arange(len(ids))[:, None] // tokens)
    return Routed(sent / (2 * elsewhere * _WIDTH * 2), rows / ids.size)


class Compiled(NamedTuple):
    gib: float
    launches: Counter[str]  # of each grouped program, for one layer and round
    most_experts: int  # in any array that has the shape of an expert's matrix
    flops: float  # of the grouped products, over those of the nine products that each choice needs
    traffic: float


def covered(size: int, wanted: int) -> int:
    """How many rows or columns the blocks compute, with their overlap."""
    return _blocks(size, wanted) * _block_size(size, wanted)


def compile_run(name: str, *overrides: str) -> Compiled:
    config = load_config(f"configs/{name}.yaml", overrides)
    architecture = rescaled(read_architecture(f"models/{RUNS[name]}.yaml"), config.model)
    stepper, moe, devices = stepper_for(config, architecture, CARDS["h100"]), architecture.moe, config.parallel.context
    compiled, kernel = compile_step(stepper, 1, config.data.seq_len), stepper.layout.kernels.grouped
    program, width, size = compiled.as_text(), architecture.hidden_size, moe.intermediate_size
    layers, launches, products = len(stepper.model.layers.members), Counter(), 0.0
    for *_, inner, columns, program_name in re.findall(
        r"\[(\d+,)?(\d+),(\d+)\].* custom-call\(.*jaxcp_grouped_(\w+)", program
    ):
        launches[program_name] += 1
        overlap = covered(int(inner), kernel.tile) / int(inner) if program_name == "weight_gradient" else 1
        products += overlap * covered(int(columns), kernel.block_n) / int(columns) / layers
    stacks = re.findall(rf"[\[,](\d+),(?:{width},{size}|{size},{width})\]", program)
    traffic, rows = routed(moe, config.data.seq_len // devices, devices, max(width, size))
    per_layer = Counter({name: count // layers for name, count in launches.items()})
    return Compiled(memory_of(compiled).gib, per_layer, max(map(int, stacks)), rows * products / 9, traffic)
