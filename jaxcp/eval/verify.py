"""`jaxcp verify` checks that a config's layout gives the same losses and gradients as one device.

It first shrinks the model and the rows until one device can hold them, and keeps everything that the layout depends on.
Then it compares each token's loss and each weight's gradient with a reference that uses no parallel code.

In float32, a model with experts routes each token to its top k. Now and then rounding breaks a near tie another way
than in the reference, which shows in the experts' counts, and the check then takes other random weights. In narrower
types that would happen every time, so there each token goes to all experts.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxcp._errors import RunError
from jaxcp.distributed.hosts import Hosts
from jaxcp.eval.reference import Problem, Solution, random_problem, solved
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.execution import Execution
from jaxcp.models.layers.stack import find_pattern
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.kernels import choose_kernels
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.mesh import describe, explaining_lack_of_memory
from jaxcp.parallel.sharded_model import Frozen, ShardedModel
from jaxcp.parallel.sharding import FSDP, PIPELINE, SEQUENCE, TENSOR
from jaxcp.train.config import Config, with_overrides
from jaxcp.train.inputs import source_of
from jaxcp.train.layouts import purpose_of, sharded_model_of, with_rows_for_groups
from jaxcp.train.remat import limit_of_devices, with_first_remat
from jaxcp.train.start import join_with_one_config, mesh_with_one_tuning, with_one_dtype
from jaxcp.train.stop import Signals

# These are relative to a tensor's largest value. bfloat16's rounding can hide a fault, so float32 is checked too.
TOLERANCES = {"float32": 2e-4, "bfloat16": 0.15, "fp8": 0.4, "fp8 linear layers": 0.6}
# At a gain of 1, random weights magnify the rounding of FP8 linear layers until it is as large as some gradients.
_GAIN_IN_FP8 = 0.25
_ATTEMPTS, _ROUTING = 4, "the experts' counts"
MOST_WEIGHTS = 5 * 10**6
MOST_TOKENS_PER_DEVICE = 512  # a few of any kernel's tiles
MOST_VOCABULARY = 1024
EXPERTS = 4
# A recurrence's first output in a document is nearly zero where q . k is, and its norm would magnify any rounding.
_RECURRENT_EPSILON = 1e-2
# Gemma 4's embedding for a layer passes a gate and then a norm. If it is narrow, some token has all its gates nearly
# closed, and the norm magnifies that token's rounding too.
_LEAST_PER_LAYER_SIZE = 256
_INNER_SIZES = (
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "q_lora_rank",
    "kv_lora_rank",
)


def verify(config: Config) -> None:
    hosts = join_with_one_config(config, Signals())
    mesh = mesh_with_one_tuning(config, hosts)
    config = with_one_dtype(config, mesh, hosts)
    with hosts.together():
        full_size = source_of(config).architecture
        config = with_rows_for_groups(config, full_size, mesh.shape)
        full = sharded_model_of(config, full_size, mesh, hosts.machines)
    # The small model would fit under any policy, so it is given the one that the full-size run starts with.
    full = with_first_remat(config, full, limit_of_devices(mesh, hosts))
    config = with_overrides(config, [f"train.remat={full.layout.execution.remat}"])
    small, architecture = shrunk(config, full_size, full.layout)
    is_smaller = architecture.hidden_size < full_size.hidden_size
    sharded = replace(sharded_model_of(small, architecture, mesh, hosts.machines), split_all=is_smaller)

    hosts.say(f"mesh:     {describe(mesh)}\nkernel:   {sharded.layout.kernels.describe()}")
    hosts.say(f"remat:    {sharded.layout.execution.remat}")
    before, after = (c.flat() | a.as_json() for c, a in [(config, full_size), (small, architecture)])
    shown = (
        key
        for key in after
        if before.get(key)
        and not key.startswith(("layer_types", "mlp_only_layers", "moe_layers", "no_rope_layers", "parallel"))
    )
    if changes := [f"{key}={after[key]}" for key in shown if after[key] != before[key]]:
        hosts.say(f"shrunk:   {', '.join(changes)}")

    @cache
    def reference(architecture: Architecture, gain: float, attempt: int) -> tuple[Problem, Solution]:
        blank = Decoder.blank(architecture, lora=config.lora)
        seeded = small.model_copy(update={"seed": small.seed + attempt})
        problem = random_problem(seeded, blank, purpose_of(small, architecture), gain)
        return problem, solved(problem, blank, sharded.loss_weights, sharded.objective)

    failures = []
    with hosts.explaining_a_loss(), explaining_lack_of_memory("lower data.seq_len or data.batch_size"):
        for layout in sharded.layout.variants(full.layout):
            hosts.say(f"strategy: {layout.describe_strategy()}")
            for dtype, execution in _precisions(small):
                quantize = execution.quantize or execution.quantize_linear
                kernels = choose_kernels(
                    architecture, mesh.devices.flat[0], dtype, execution, layout.mask_kind.has_ranges
                )
                routed = architecture if dtype == "float32" and not quantize else _with_all_experts_active(architecture)
                model = Decoder.blank(routed, dtype, lora=config.lora)
                typed = replace(sharded, model=model, layout=replace(layout, kernels=kernels, execution=execution))
                gain = _GAIN_IN_FP8 if execution.quantize_linear else 1
                failures += _compare(typed, partial(reference, routed, gain), hosts)
    if failures:
        raise RunError(
            f"this layout does not match one device: {len(failures)} differ, among them {', '.join(failures[:3])}. Do "
            "not train on it; try train.implementation=xla or another parallel.strategy to find the cause."
        )
    hosts.say("this layout matches one device")


def _precisions(config: Config) -> list[tuple[str, Execution]]:
    """Lists each check's type and options: first float32 in a kernel that takes it, and then the config's own.

    FP8 linear layers are checked last and on milder weights, so all else is checked without them too.
    """
    execution = config.execution
    implementation = execution.implementation if execution.implementation in ("xla", "pallas") else "auto"
    wide = execution.model_copy(update={"quantize_linear": None})
    exact = wide.model_copy(update={"gradient_dtype": "float32", "implementation": implementation, "quantize": None})
    return list(dict.fromkeys([("float32", exact), (config.train.dtype, wide), (config.train.dtype, execution)]))


def _compare(sharded: ShardedModel, reference: Callable[[int], tuple[Problem, Solution]], hosts: Hosts) -> list[str]:
    """Prints how close the layout is to the reference, and returns the names of the results that differ."""
    loosest = sharded.layout.execution.gradient_dtype if sharded.model.dtype == "float32" else sharded.model.dtype.name
    loosest = sharded.layout.execution.quantize or loosest
    loosest = "fp8 linear layers" if sharded.layout.execution.quantize_linear else loosest

    @jax.jit
    def run(weights: Weights, batch: Batch, frozen: Frozen) -> tuple[jax.Array, Weights, list[jax.Array]]:
        metrics, gradients = sharded.metrics_and_gradients(weights, batch, frozen)
        return sharded.scores(weights, batch, frozen).losses, gradients, metrics.counts

    for problem, expected in map(reference, range(_ATTEMPTS)):
        hosts.exchange(None)  # all wait here, since a collective could time out on a process that is far behind
        by_host = hosts.exchange(dict(_errors(sharded, run, problem, expected)))
        errors = {name: max(each[name] for each in by_host) for name in by_host[0]}
        if _ROUTING not in errors:
            break
    worst = max(errors.keys() - {"losses", _ROUTING}, key=errors.__getitem__)
    hosts.say(
        f"{loosest}: {problem.batch.tokens.size:,} tokens' losses within {errors['losses']:.1e}, and {len(errors) - 1} "
        f"gradients within {errors[worst]:.1e} ({worst}); the tolerance is {TOLERANCES[loosest]:g}"
    )
    return [f"{name} in {loosest}" for name, error in errors.items() if error > TOLERANCES[loosest]]


def _errors(
    sharded: ShardedModel, run: Callable[..., Any], problem: Problem, expected: Solution
) -> Iterator[tuple[str, float]]:
    """Yields the name and the relative error of each result, on this process's shards."""

    def on_mesh(x: np.ndarray, like: Any) -> jax.Array:
        return jax.make_array_from_callback(x.shape, like.sharding, x.astype(like.dtype).__getitem__)

    def error(found: jax.Array, wanted: np.ndarray, scale: float) -> float:
        gap = np.max([np.abs(shard.data - wanted[shard.index]).max() for shard in found.addressable_shards])
        return float(np.nan_to_num(gap / scale, nan=1e30, posinf=1e30))

    batch = problem.batch
    weights = jax.tree.map(on_mesh, problem.weights, sharded.shapes)
    frozen = jax.tree.map(on_mesh, Frozen(problem.base), sharded.frozen_shapes)
    with jax.default_matmul_precision("highest" if sharded.model.dtype == "float32" else "default"):
        losses, gradients, counts = run(weights, sharded.layout.distribute(batch), frozen)
    jax.block_until_ready((losses, gradients))  # for the reason that `to_host` gives
    if not all(map(np.array_equal, counts, expected.counts)):
        yield _ROUTING, 1.0
    in_order = sharded.layout.reorder(batch._replace(tokens=expected.losses)).tokens.array
    yield "losses", error(losses, in_order, expected.losses.max())
    wanted_gradients = jax.tree.leaves(expected.gradients)
    # A gradient that is zero but for rounding has no scale of its own.
    usual = np.median([np.abs(x).max() for x in wanted_gradients])
    for (path, found), wanted in zip(jax.tree.leaves_with_path(gradients), wanted_gradients, strict=True):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        # Without RoPE, the keys' bias moves all of a query's logits alike.
        is_zero = name.endswith("k_proj.bias") and not sharded.model.architecture.rotary_dim
        largest = np.abs(wanted).max()
        gap = error(found, wanted, usual if is_zero else max(largest, 1e-2 * usual))
        if sharded.layout.execution.quantize_linear and not is_zero and largest > 1e-2 * usual:
            gap = max(gap, _error_of_scale(found, wanted))
        yield name, gap


def _error_of_scale(found: jax.Array, wanted: np.ndarray) -> float:
    """Returns by how many doublings `found` is off along `wanted`.

    FP8's tolerance would pass a gradient that a wrong scale has halved. Rounding errors cancel in this sum.
    """
    along = sum(np.vdot(shard.data, wanted[shard.index]) for shard in found.addressable_shards)
    whole = sum(np.square(wanted[shard.index]).sum() for shard in found.addressable_shards)
    return abs(math.log2(max(along / whole, 1e-9))) if whole else 0.0


def shrunk(config: Config, architecture: Architecture, layout: Layout) -> tuple[Config, Architecture]:
    """Shrinks the config. The heads, the pattern of layers, the token order and the strategy stay as they are."""
    small = layout.scaled_down(config.data.batch_size, MOST_TOKENS_PER_DEVICE)
    length, full_length = small["data"]["seq_len"], config.data.seq_len
    small["train"]["mlp_tile"] = config.train.mlp_tile and max(1, config.train.mlp_tile * length // full_length)

    changes = _smaller_sizes(architecture, layout.mesh) if _weights(architecture) > MOST_WEIGHTS else {}
    if architecture.window_size and length < full_length:
        changes[architecture.window_key] = max(1, architecture.window_size * length // full_length)
    if length <= architecture.fixed_rope_length < full_length:  # the smaller rows must be past that length too
        changes |= _with_original_length(
            architecture, max(2, int(architecture.fixed_rope_length) * length // full_length)
        )
    if architecture.recurrent_layers:
        changes["rms_norm_eps"] = max(architecture.rms_norm_eps, _RECURRENT_EPSILON)
    if size := getattr(architecture, "hidden_size_per_layer_input", None):
        changes["hidden_size_per_layer_input"] = size * math.ceil(_LEAST_PER_LAYER_SIZE / size)
    if architecture.expert_layers and (moe := architecture.moe):
        count = math.lcm(EXPERTS, math.gcd(moe.num_experts, layout.mesh.shape[FSDP] * layout.mesh.shape[SEQUENCE]))
        changes |= architecture.keys_for_experts(count, min(moe.top_k, EXPERTS // 2))
    sections = {name: getattr(config, name).model_copy(update=keys) for name, keys in small.items()}
    return config.model_copy(update=sections), architecture.changed(**changes)


def _with_all_experts_active(architecture: Architecture) -> Architecture:
    """Sends each token to all experts. In a narrow type, rounding would change which are its top k."""
    if not (architecture.expert_layers and (moe := architecture.moe)):
        return architecture
    return architecture.changed(**architecture.keys_for_experts(moe.num_experts, moe.num_experts))


def _with_original_length(architecture: Architecture, length: int) -> dict[str, object]:
    name, scaling = "original_max_position_embeddings", architecture.scaling
    if scaling is None or scaling.rope_type == "dynamic":
        return {"max_position_embeddings": length}
    return {"rope_scaling": scaling.as_json() | {name: length}} | (
        {name: length} if hasattr(architecture, name) else {}
    )


def _weights(architecture: Architecture) -> int:
    return sum(x.size for x in jax.tree.leaves(Decoder.blank(architecture)))


def _smaller_sizes(architecture: Architecture, mesh: Mesh | AbstractMesh) -> dict[str, object]:
    def lowered(size: int, least: int, *factors: int) -> int:
        """Lowers a size to about `least`, and keeps it divisible by those of the factors that divide it now."""
        step = math.gcd(size, math.lcm(*factors))
        return min(size, least + -least % step)

    blocks, pattern, keys = architecture.layers, find_pattern(architecture.layers), architecture.as_json()
    for repeats in range(min(pattern.repeats, 2 * mesh.shape[PIPELINE]), pattern.repeats + 1, mesh.shape[PIPELINE]):
        fewer = blocks[: pattern.start + pattern.period * repeats] + blocks[pattern.stop :]
        if find_pattern(fewer) == pattern._replace(repeats=repeats):  # with too few, another pattern would be found
            blocks = fewer
            break
    stored = mesh.shape[FSDP] * mesh.shape[SEQUENCE]
    vocabulary = lowered(architecture.vocab_size, MOST_VOCABULARY, stored * mesh.shape[TENSOR])
    if architecture.vocab_size % mesh.shape[TENSOR]:  # it stays whole
        vocabulary += vocabulary % mesh.shape[TENSOR] == 0
    pad = architecture.pad_token_id
    sizes = {
        "hidden_size": lowered(architecture.hidden_size, 64, stored, architecture.num_attention_heads),
        **{key: lowered(keys[key], 128, stored * mesh.shape[TENSOR]) for key in _INNER_SIZES if keys.get(key)},
        "vocab_size": vocabulary,
        "pad_token_id": pad and pad % vocabulary,
        "vocab_size_per_layer_input": vocabulary,
    }
    return {key: size for key, size in sizes.items() if key in keys} | architecture.keys_for_layers(blocks)
