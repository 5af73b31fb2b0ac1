"""`jaxcp verify` checks that a config's layout gives the same losses and gradients as one device.

It first shrinks the model and the rows until one device can hold them, and keeps everything that the layout depends on.
Then it compares each token's loss and each weight's gradient with a reference that uses no parallel code.

In float32, a model with experts routes each token to its top k. Now and then rounding breaks a near tie another way
than in the reference, which shows in the experts' counts, and the check then takes other random weights. In narrower
types that would happen every time, so there each token goes to all experts.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxcp._errors import RunError
from jaxcp.distributed.hosts import Hosts
from jaxcp.eval.reference import Problem, Solution, random_problem, solved
from jaxcp.eval.shrink import shrunk, with_all_experts_active
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.execution import Execution
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.kernels import choose_kernels
from jaxcp.parallel.mesh import describe, explaining_lack_of_memory
from jaxcp.parallel.sharded_model import ShardedModel
from jaxcp.train.config import Config
from jaxcp.train.inputs import source_of
from jaxcp.train.layouts import purpose_of, sharded_model_of
from jaxcp.train.start import join_with_one_config, mesh_with_one_tuning, with_one_dtype
from jaxcp.train.stop import Signals

# These are relative to a tensor's largest value. bfloat16's rounding can hide a fault, so float32 is checked too.
TOLERANCES = {"float32": 2e-4, "bfloat16": 0.15, "fp8": 0.4}
_ATTEMPTS, _ROUTING = 4, "the experts' counts"


def verify(config: Config) -> None:
    hosts = join_with_one_config(config, Signals())
    mesh = mesh_with_one_tuning(config, hosts)
    config = with_one_dtype(config, mesh, hosts)
    with hosts.together():
        full_size = source_of(config).architecture
        full = sharded_model_of(config, full_size, mesh, hosts.machines)
    small, architecture = shrunk(config, full_size, full.layout)
    is_smaller = architecture.hidden_size < full_size.hidden_size
    sharded = replace(sharded_model_of(small, architecture, mesh, hosts.machines), split_all=is_smaller)

    hosts.say(f"mesh:     {describe(mesh)}\nkernel:   {sharded.layout.kernels.describe()}")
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
    def reference(architecture: Architecture, attempt: int) -> tuple[Problem, Solution]:
        blank = Decoder.blank(architecture, lora=config.lora)
        seeded = small.model_copy(update={"seed": small.seed + attempt})
        problem = random_problem(seeded, blank, purpose_of(small, architecture))
        return problem, solved(problem, blank, sharded.loss_weights, sharded.objective)

    failures = []
    with hosts.explaining_a_loss(), explaining_lack_of_memory("lower data.seq_len or data.batch_size"):
        for layout in sharded.layout.variants(full.layout):
            hosts.say(f"strategy: {layout.describe_strategy()}")
            for dtype, execution in _precisions(small):
                quantize = execution.quantize
                kernels = choose_kernels(
                    architecture, mesh.devices.flat[0], dtype, execution, layout.mask_kind.has_ranges
                )
                routed = architecture if dtype == "float32" and not quantize else with_all_experts_active(architecture)
                model = Decoder.blank(routed, dtype, lora=config.lora)
                typed = replace(sharded, model=model, layout=replace(layout, kernels=kernels, execution=execution))
                failures += _compare(typed, partial(reference, routed), hosts)
    if failures:
        raise RunError(
            f"this layout does not match one device: {len(failures)} differ, among them {', '.join(failures[:3])}. Do "
            "not train on it; try train.implementation=xla or another parallel.strategy to find the cause."
        )
    hosts.say("this layout matches one device")


def _precisions(config: Config) -> list[tuple[str, Execution]]:
    """Lists each check's type and options: first float32 in a kernel that takes it, and then the config's own."""
    execution = config.execution
    implementation = execution.implementation if execution.implementation in ("xla", "pallas") else "auto"
    exact = execution.model_copy(
        update={"gradient_dtype": "float32", "implementation": implementation, "quantize": None}
    )
    return list(dict.fromkeys([("float32", exact), (config.train.dtype, execution)]))


def _compare(sharded: ShardedModel, reference: Callable[[int], tuple[Problem, Solution]], hosts: Hosts) -> list[str]:
    """Prints how close the layout is to the reference, and returns the names of the results that differ."""
    loosest = sharded.layout.execution.gradient_dtype if sharded.model.dtype == "float32" else sharded.model.dtype.name
    loosest = sharded.layout.execution.quantize or loosest

    @jax.jit
    def run(weights: Weights, batch: Batch, base: Weights | None) -> tuple[jax.Array, Weights, list[jax.Array]]:
        metrics, gradients = sharded.metrics_and_gradients(weights, batch, base)
        return sharded.scores(weights, batch, base).losses, gradients, metrics.counts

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
    weights, base = jax.tree.map(on_mesh, (problem.weights, problem.base), (sharded.shapes, sharded.base_shapes))
    with jax.default_matmul_precision("highest" if sharded.model.dtype == "float32" else "default"):
        losses, gradients, counts = run(weights, sharded.layout.distribute(batch), base)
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
        yield name, error(found, wanted, usual if is_zero else max(np.abs(wanted).max(), 1e-2 * usual))
