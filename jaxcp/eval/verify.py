"""`jaxcp verify` checks that a config's layout gives the same losses and gradients as one device.

It first shrinks the model and the rows until one device can hold them, and keeps everything that the layout depends on.
Then it compares each token's loss and each weight's gradient with a reference that uses no parallel code.
A teacher is shrunk in the same way, and gets random weights too.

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
from jaxcp.eval.precision import Precision, precisions_of, relative_error
from jaxcp.eval.reference import Problem, Solution, random_problem, solved
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.layers.stack import find_pattern
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.kernels import choose_kernels
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.mesh import describe, explaining_lack_of_memory
from jaxcp.parallel.sharded_model import Frozen, ShardedModel
from jaxcp.parallel.sharding import FSDP, PIPELINE, SEQUENCE, TENSOR
from jaxcp.train.config import Config, with_overrides
from jaxcp.train.inputs import source_of
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.record import note_on_python
from jaxcp.train.remat import limit_of_devices, with_first_remat
from jaxcp.train.rows import purpose_of, with_rows_for_groups
from jaxcp.train.start import join_with_one_config, mesh_with_one_tuning, with_one_dtype
from jaxcp.train.stop import Signals
from jaxcp.train.teacher import teacher_of

_ATTEMPTS, _ROUTING = 4, "the experts' counts"
MOST_WEIGHTS = 5 * 10**6
MOST_TOKENS_PER_DEVICE = 512  # a few of any kernel's tiles
MOST_VOCABULARY = 1024
_PADDING = 256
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
    if note := note_on_python(config):
        hosts.say(note)
    with hosts.together():
        full_size = source_of(config).architecture
        teacher = teacher_of(config)
        teachers_size = teacher.architecture if teacher else None
        config = with_rows_for_groups(config, full_size, mesh.shape)
        full = sharded_model_of(config, full_size, mesh, hosts.machines, teacher=teachers_size)
    # The small model would fit under any policy, so it is given the one that the full-size run starts with.
    full = with_first_remat(config, full, limit_of_devices(mesh, hosts))
    config = with_overrides(config, [f"train.remat={full.layout.execution.remat}"])
    small, architecture = shrunk(config, full_size, full.layout, teachers_size)
    small_teacher = shrunk(config, teachers_size, full.layout, full_size)[1] if teachers_size else None
    is_smaller = architecture.hidden_size < full_size.hidden_size
    sharded = sharded_model_of(small, architecture, mesh, hosts.machines, teacher=small_teacher)
    sharded = replace(sharded, split_all=is_smaller)

    hosts.say(f"mesh:     {describe(mesh)}\nkernel:   {sharded.layout.kernels.describe()}")
    hosts.say(f"remat:    {sharded.layout.execution.remat}")
    if changes := _changes(config.flat() | full_size.as_json(), small.flat() | architecture.as_json()):
        hosts.say(f"shrunk:   {changes}")
    if teachers_size and small_teacher and (changes := _changes(teachers_size.as_json(), small_teacher.as_json())):
        hosts.say(f"teacher:  shrunk to {changes}")

    @cache
    def reference(
        architecture: Architecture, teachers: Architecture | None, gain: float, attempt: int
    ) -> tuple[Problem, Solution]:
        blank = Decoder.blank(architecture, lora=config.lora)
        teacher = replace(sharded.teacher, model=Decoder.blank(teachers)) if sharded.teacher and teachers else None
        seeded = small.model_copy(update={"seed": small.seed + attempt})
        purpose = purpose_of(small, architecture, teacher=teachers)
        problem = random_problem(seeded, blank, purpose, gain, teacher.model if teacher else None)
        return problem, solved(problem, blank, sharded.loss_weights, sharded.objective, teacher)

    failures = []
    with hosts.explaining_a_loss(), explaining_lack_of_memory("lower data.seq_len or data.batch_size"):
        for variant in _variants(sharded, full):
            hosts.say(f"strategy: {variant.layout.describe_strategy()}")
            for precision in precisions_of(small):
                typed = _in_precision(variant, precision)
                models = typed.model.architecture, typed.teacher.model.architecture if typed.teacher else None
                failures += _compare(typed, precision, partial(reference, *models, precision.gain), hosts)
    if failures:
        raise RunError(
            f"this layout does not match one device: {len(failures)} differ, among them {', '.join(failures[:3])}. Do "
            "not train on it; try train.implementation=xla or another parallel.strategy to find the cause."
        )
    hosts.say("this layout matches one device")


def _changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    too_long = "layer_types", "mlp_only_layers", "moe_layers", "no_rope_layers", "parallel"
    shown = (key for key in after if before.get(key) and not key.startswith(too_long))
    return ", ".join(f"{key}={after[key]}" for key in shown if after[key] != before[key])


def _variants(small: ShardedModel, full: ShardedModel) -> list[ShardedModel]:
    """Gives the small models each strategy that the full-size ones may take."""
    if small.teacher and full.teacher:  # in dynamic groups it follows the student's variant
        layout = small.teacher.layout.variants(full.teacher.layout)[0]
        small = replace(small, teacher=replace(small.teacher, layout=layout))
    return [replace(small, layout=layout) for layout in small.layout.variants(full.layout)]


def _in_precision(sharded: ShardedModel, precision: Precision) -> ShardedModel:
    def typed(model: Decoder, layout: Layout) -> dict[str, Any]:
        execution = precision.applied_to(layout.execution)
        device = layout.mesh.devices.flat[0]
        kernels = choose_kernels(model.architecture, device, precision.dtype, execution, layout.mask_kind.has_ranges)
        return {
            "model": Decoder.blank(precision.routed(model.architecture), precision.dtype, lora=model.lora),
            "layout": replace(layout, kernels=kernels, execution=execution),
        }

    teacher = sharded.teacher and replace(sharded.teacher, **typed(sharded.teacher.model, sharded.teacher.layout))
    return replace(sharded, teacher=teacher, **typed(sharded.model, sharded.layout))


def _compare(
    sharded: ShardedModel, precision: Precision, reference: Callable[[int], tuple[Problem, Solution]], hosts: Hosts
) -> list[str]:
    """Prints how close the layout is to the reference, and returns the names of the results that differ."""

    @jax.jit
    def run(weights: Weights, batch: Batch, frozen: Frozen) -> tuple[jax.Array, Weights, list[jax.Array]]:
        metrics, gradients = sharded.metrics_and_gradients(weights, batch, frozen)
        return sharded.scores(weights, batch, frozen).losses, gradients, metrics.counts

    for problem, expected in map(reference, range(_ATTEMPTS)):
        hosts.exchange(None)  # all wait here, since a collective could time out on a process that is far behind
        by_host = hosts.exchange(dict(_errors(sharded, precision, run, problem, expected)))
        errors = {name: max(each[name] for each in by_host) for name in by_host[0]}
        if _ROUTING not in errors:
            break
    worst = max(errors.keys() - {"losses", _ROUTING}, key=errors.__getitem__)
    hosts.say(
        f"{precision.name}: {problem.batch.tokens.size:,} tokens' losses within {errors['losses']:.1e}, and "
        f"{len(errors) - 1} gradients within {errors[worst]:.1e} ({worst}); the tolerance is {precision.tolerance:g}"
    )
    return [f"{name} in {precision.name}" for name, error in errors.items() if error > precision.tolerance]


def _errors(
    sharded: ShardedModel, precision: Precision, run: Callable[..., Any], problem: Problem, expected: Solution
) -> Iterator[tuple[str, float]]:
    """Yields the name and the relative error of each result, on this process's shards."""

    def on_mesh(x: np.ndarray, like: Any) -> jax.Array:
        return jax.make_array_from_callback(x.shape, like.sharding, x.astype(like.dtype).__getitem__)

    batch = problem.batch
    weights = jax.tree.map(on_mesh, problem.weights, sharded.shapes)
    frozen = jax.tree.map(on_mesh, Frozen(problem.base, problem.teacher), sharded.frozen_shapes)
    with jax.default_matmul_precision("highest" if sharded.model.dtype == "float32" else "default"):
        losses, gradients, counts = run(weights, sharded.layout.distribute(batch), frozen)
    jax.block_until_ready((losses, gradients))  # for the reason that `to_host` gives
    if not all(map(np.array_equal, counts, expected.counts)):
        yield _ROUTING, 1.0
    in_order = sharded.layout.reorder(batch._replace(tokens=expected.losses)).tokens.array
    yield "losses", relative_error(losses, in_order, expected.losses.max())
    yield from precision.gradient_errors(gradients, expected.gradients, sharded.model.architecture)


def shrunk(
    config: Config, architecture: Architecture, layout: Layout, partner: Architecture | None = None
) -> tuple[Config, Architecture]:
    """Shrinks the config. The heads, the pattern of layers, the token order and the strategy stay as they are.

    A student and its teacher are each other's `partner`. They shrink together, and the larger vocabulary stays larger.
    """
    small = layout.scaled_down(config.data.batch_size, MOST_TOKENS_PER_DEVICE)
    length, full_length = small["data"]["seq_len"], config.data.seq_len
    small["train"]["mlp_tile"] = config.train.mlp_tile and max(1, config.train.mlp_tile * length // full_length)

    changes = {}
    if any(_weights(each) > MOST_WEIGHTS for each in (architecture, partner) if each):
        is_padded = partner and architecture.vocab_size > partner.vocab_size
        changes = _smaller_sizes(architecture, layout.mesh, MOST_VOCABULARY + (_PADDING if is_padded else 0))
    if architecture.window_size and length < full_length:
        changes[architecture.window_key] = max(1, architecture.window_size * length // full_length)
    if length <= architecture.fixed_rope_length < full_length:  # the smaller rows must be past that length too
        changes |= _with_original_length(
            architecture, max(2, int(architecture.fixed_rope_length) * length // full_length)
        )
    changes |= steadying_keys(architecture)
    if architecture.expert_layers and (moe := architecture.moe):
        count = math.lcm(EXPERTS, math.gcd(moe.num_experts, layout.mesh.shape[FSDP] * layout.mesh.shape[SEQUENCE]))
        changes |= architecture.keys_for_experts(count, min(moe.top_k, EXPERTS // 2))
    sections = {name: getattr(config, name).model_copy(update=keys) for name, keys in small.items()}
    return config.model_copy(update=sections), architecture.changed(**changes)


def steadying_keys(architecture: Architecture) -> dict[str, object]:
    """Returns the changes without which a small random model would magnify rounding."""
    changes: dict[str, object] = {}
    if architecture.recurrent_layers:
        changes["rms_norm_eps"] = max(architecture.rms_norm_eps, _RECURRENT_EPSILON)
    if size := getattr(architecture, "hidden_size_per_layer_input", None):
        changes["hidden_size_per_layer_input"] = size * math.ceil(_LEAST_PER_LAYER_SIZE / size)
    return changes


def _with_original_length(architecture: Architecture, length: int) -> dict[str, object]:
    name, scaling = "original_max_position_embeddings", architecture.scaling
    if scaling is None or scaling.rope_type == "dynamic":
        return {"max_position_embeddings": length}
    return {"rope_scaling": scaling.as_json() | {name: length}} | (
        {name: length} if hasattr(architecture, name) else {}
    )


def _weights(architecture: Architecture) -> int:
    return sum(x.size for x in jax.tree.leaves(Decoder.blank(architecture)))


def _smaller_sizes(architecture: Architecture, mesh: Mesh | AbstractMesh, most_vocabulary: int) -> dict[str, object]:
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
    vocabulary = lowered(architecture.vocab_size, most_vocabulary, stored * mesh.shape[TENSOR])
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
