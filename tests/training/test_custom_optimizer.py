"""A user's optimizer apart from a run: all of optax, the tree that it gets, and where its state lies."""

import inspect
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict
from optax import contrib

from jaxcp._errors import InputError
from jaxcp.models.decoder import Decoder
from jaxcp.models.families.llama import Llama
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel.mesh import mesh_of
from jaxcp.runs.checksums import checksum
from jaxcp.train.config import load_config
from jaxcp.train.custom_optimizer import CustomOptimizer, refuse_optimizer_keys
from jaxcp.train.host_memory import on_host
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.memory import Footprint
from jaxcp.train.remat import with_first_remat
from jaxcp.train.step import Stepper
from tests.grids import grid
from tests.training.helpers import SIZES

CONFIG = "configs/llama_cp4.yaml"
GRPO = "objective={name: grpo, rewards: math:fabs, max_new_tokens: 8}"
EVERY_SPLIT = "parallel={pipeline: 2, fsdp: 2, tensor: 2}", "data.batch_size=4"
RATE = 0.01
SGD = optax.sgd(RATE)


def by_rank(weights):
    return jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "vector", weights)


def needs_at_most_a_rate(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.default is each.empty} <= {"learning_rate"}


def made_with_a_rate(function):
    parameters = inspect.signature(function).parameters
    given = {"learning_rate": RATE, "key": 0}
    return function(**{name: value for name, value in given.items() if name in parameters})


ALIASES = {
    name: partial(made_with_a_rate, function)
    for module, home in ((optax, "optax._src.alias"), (contrib, "optax.contrib"))
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__.startswith(home) and needs_at_most_a_rate(function) and not name.startswith("scale_by")
}
OPTIMIZERS = ALIASES | {
    "factored": lambda: optax.adafactor(RATE, min_dim_size_to_factor=16, momentum=0.9, dtype_momentum=jnp.bfloat16),
    "plain lbfgs": lambda: optax.lbfgs(RATE, memory_size=3, linesearch=None),
    "low rank": lambda: contrib.galore(RATE, rank=4),
    "partition": lambda: optax.partition({"matrix": contrib.schedule_free_sgd(RATE), "vector": SGD}, by_rank),
    "labels": lambda: optax.multi_transform(
        {"a": optax.lars(RATE), "b": optax.set_to_zero()},
        {"embed_tokens": "b", "layers": {0: "b", 1: "a"}, "lm_head": "a", "norm": "a"},
    ),
    "MultiSteps": lambda: optax.MultiSteps(contrib.momo(RATE), 2),
    "inject": lambda: optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(RATE, 0, 5)),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adam(RATE), 2),
    "plateau": lambda: optax.chain(SGD, contrib.reduce_on_plateau(patience=1)),
    "mechanize": lambda: contrib.mechanize(optax.adam(RATE)),
    "complex": lambda: contrib.split_real_and_imaginary(optax.adam(RATE)),
    "flatten": lambda: optax.flatten(optax.adam(RATE)),
    "ema": lambda: optax.chain(optax.zero_nans(), optax.adaptive_grad_clip(0.1), optax.ema(0.9), SGD),
    "backtracking": lambda: optax.chain(SGD, optax.scale_by_backtracking_linesearch(3)),
    "lookahead": lambda: optax.lookahead(SGD, 2, 0.5),
    "sam": lambda: contrib.sam(SGD, SGD),
    "dpsgd": lambda: contrib.dpsgd(RATE, 1.0, 1.0, key=0),
    "wrong labels": lambda: optax.masked(SGD, {"attention": True}),
    "wrong shapes": lambda: optax.stateless_with_tree_map(lambda gradient, _: gradient[None]),
    "growing state": lambda: optax.GradientTransformation(lambda _: None, lambda gradients, *_: (gradients, gradients)),
}
REFUSALS = {
    "lbfgs": "linesearch=None",
    "backtracking": "has a line search",
    "sophia": "estimates the Hessian",
    "hutchinson_estimator_diag_hessian": "estimates the Hessian",
    "lookahead": "pass its fast optimizer",
    "sam": "is SAM",
    "dpsgd": "each sample's gradient",
    "wrong labels": r"fails on this model .* one is weights\['layers'\]\[0\]\[",
    "wrong shapes": "a shape of a weight",
    "growing state": "a shape of its state",
}


@cache
def layout(*overrides, sizes=None):
    config = load_config(CONFIG, ["optimizer=null", "parallel.context=1", *overrides])
    architecture = read_architecture(f"models/{sizes}.yaml") if sizes else Llama(**SIZES)
    return config, sharded_model_of(config, architecture, mesh_of(config.parallel, jax.devices("cpu")))


def random_like(shapes, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jax.device_put(rng.standard_normal(x.shape, np.float32), x.sharding), shapes)


def by_layer(model: Decoder, weights):
    """Takes the layers apart as generation does, and leaves out the buffers."""
    model = model.with_weights(jax.device_get(weights))
    model.layers.unroll()
    tree = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    return tree | {"layers": tree["layers"]["prefix"]}


def assert_like_a_plain_loop(transformation, config, sharded, steps=3):
    """It returns the first weights and the last."""
    optimizer = CustomOptimizer(transformation, config, sharded)
    shardings = jax.tree.map(lambda x: x.sharding, (sharded.shapes, optimizer.abstract_state))
    update = jax.jit(optimizer.update, out_shardings=shardings)
    weights = first = random_like(sharded.shapes, 0)
    state = jax.jit(optimizer.init, out_shardings=shardings[1])(weights)
    expected = by_layer(sharded.model, weights)
    plain_state = jax.jit(transformation.init)(expected)

    @jax.jit
    def plain_update(state, weights, gradients, loss):
        extra = {} if type(transformation) is optax.GradientTransformation else {"value": loss}
        updates, state = transformation.update(gradients, state, weights, **extra)
        return optax.apply_updates(weights, updates), state

    for step in range(1, steps + 1):
        gradients = random_like(sharded.shapes, step)
        loss = np.float32(100 * step)
        before = state
        weights, state = update(state, weights, gradients, loss)
        assert all(np.isfinite(x).all() for x in jax.jit(optimizer.must_be_finite)(before, state))
        expected, plain_state = plain_update(plain_state, expected, by_layer(sharded.model, gradients), loss)
    if isinstance(plain_state, contrib.ScheduleFreeState):
        expected = contrib.schedule_free_eval_params(plain_state, expected)
        found = weights
    else:
        found = jax.jit(optimizer.differentiated)(state, weights)
    moved = max(jax.tree.leaves(jax.tree.map(lambda a, b: np.ptp(a - b), expected, by_layer(sharded.model, first))))
    assert moved > 0
    same = partial(np.testing.assert_allclose, rtol=5e-7, atol=min(moved / 20, 1e-6) + moved * 1e-3)
    jax.tree.map(same, by_layer(sharded.model, found), expected)
    assert checksum(state) == checksum(jax.device_get(state))
    return first, weights


@pytest.mark.parametrize("name", grid(sorted(OPTIMIZERS.keys() - REFUSALS.keys())))
def test_each_optimizer_does_what_it_does_in_a_plain_loop(name):
    assert_like_a_plain_loop(OPTIMIZERS[name](), *layout())


@pytest.mark.parametrize("name", REFUSALS)
def test_what_a_step_cannot_serve_is_refused(name):
    with pytest.raises(InputError, match=REFUSALS[name]):
        CustomOptimizer(OPTIMIZERS[name](), *layout())


@pytest.mark.parametrize("name", grid(["factored", "sm3", "plain lbfgs", "muon", "noisy_sgd", "partition"]))
def test_no_split_changes_the_result(name):
    assert_like_a_plain_loop(OPTIMIZERS[name](), *layout(*EVERY_SPLIT))


@pytest.mark.parametrize("sizes", grid(["deepseek_tiny", "qwen3_next_tiny", "gemma_tiny"], in_ci=["deepseek_tiny"]))
def test_layers_of_several_kinds_keep_their_depths_and_no_decay_reaches_a_router(sizes):
    def decay_by_depth(gradients, weights):
        def update(path, x):
            return -0.1 * (1 + path[1].key if path[0].key == "layers" else 1) * x

        return jax.tree.map_with_path(update, weights)

    config, sharded = layout("parallel.context=2", sizes=sizes)
    first, last = map(flatten_dict, assert_like_a_plain_loop(optax.stateless(decay_by_depth), config, sharded, 1))
    unchanged = {path[-1] for path in first if np.array_equal(first[path], last[path])}
    assert unchanged == {"deepseek_tiny": {"e_score_correction_bias"}, "qwen3_next_tiny": {"load"}}.get(sizes, set())


def test_the_state_is_split_as_far_as_its_weights_are():
    def shards(name, shape):
        state = CustomOptimizer(OPTIMIZERS[name](), *layout(*EVERY_SPLIT)).abstract_state
        return {x.sharding.shard_shape(x.shape) for x in state.arrays if x.shape == shape}

    assert shards("adam", (32, 48)) == {(8, 24)}
    assert shards("plain lbfgs", (3, 32, 48)) == {(3, 8, 24)}
    assert shards("sm3", (48,)) == shards("factored", (48,)) == {(24,), (12,)}
    assert shards("factored", (256,)) == {(128,)}


def test_experts_are_split_in_the_state_and_muon_must_be_told_of_them():
    config, sharded = layout("parallel={context: 2, expert: 2}", sizes="deepseek_tiny")
    with pytest.raises(InputError, match=r"\['experts'\].* to Adam.* muon_weight_dimension_numbers"):
        CustomOptimizer(contrib.muon(RATE), config, sharded)
    axes = partial(jax.tree.map, lambda x: contrib.MuonDimensionNumbers(-2, -1) if x.ndim > 1 else None)
    optimizer = CustomOptimizer(contrib.muon(RATE, muon_weight_dimension_numbers=axes), config, sharded)
    assert {
        x.shape[0] / x.sharding.shard_shape(x.shape)[0] for x in optimizer.abstract_state.arrays if x.ndim == 3
    } == {2}


def test_a_pipelines_stages_gather_no_layers():
    config, sharded = layout(*EVERY_SPLIT)
    optimizer = CustomOptimizer(optax.lion(RATE), config, sharded)
    arguments = optimizer.abstract_state, sharded.shapes, sharded.shapes, 1.0
    shardings = jax.tree.map(lambda x: x.sharding, (sharded.shapes, optimizer.abstract_state))
    program = jax.jit(optimizer.update, out_shardings=shardings).lower(*arguments).compile().as_text()
    assert set(re.findall(r" (all-[a-z-]+|collective-permute)\(", program)) == {"all-to-all"}


def test_the_settings_follow_the_optimizer_and_not_the_layout():
    def settings(transformation, *overrides):
        return CustomOptimizer(transformation, *layout(*overrides)).as_settings().items()

    def differences(first, second):
        return {key for key, _ in settings(first) - settings(second)}

    assert settings(optax.lamb(RATE)) == settings(optax.lamb(RATE), *EVERY_SPLIT)
    assert differences(SGD, optax.sgd(2 * RATE)) == {"optimizer.fingerprint"}
    assert differences(optax.add_noise(1, 1, key=0), optax.add_noise(1, 1, key=1)) == {"optimizer.fingerprint"}
    assert "optimizer.state" in differences(optax.trace(0.9), optax.trace(0.9, accumulator_dtype=jnp.bfloat16))


def test_the_estimates_of_memory_count_the_real_state():
    config, sharded = layout()
    weights = sum(4 * x.size for x in jax.tree.leaves(sharded.shapes))
    history = CustomOptimizer(optax.lbfgs(RATE, memory_size=5000, linesearch=None), config, sharded)
    assert history.bytes_per_device == pytest.approx(10_002 * weights, rel=1e-4)
    limit = 2 * sum(Footprint.of(config, sharded).under("none").on_device())
    assert (
        with_first_remat(config, sharded, limit, CustomOptimizer(SGD, config, sharded)).layout.execution.remat == "none"
    )
    assert with_first_remat(config, sharded, limit, history).layout.execution.remat == "layer"
    config, sharded = layout("train.offload_optimizer=true")
    stepper = Stepper(config, sharded, CustomOptimizer(optax.lion(RATE, mu_dtype=jnp.bfloat16), config, sharded))
    assert on_host(stepper, 2) == weights / 2


def test_what_has_no_effect_or_would_be_wrong_is_refused():
    with pytest.raises(
        InputError, match=r"^optimizer.learning_rate=0.006, optimizer.warmup_steps=20, .*optimizer=null"
    ):
        refuse_optimizer_keys(load_config(CONFIG))
    refuse_optimizer_keys(load_config(CONFIG, [GRPO, "optimizer=null", "lora={}"]))
    with pytest.raises(InputError, match=r"optimizer\.learning_rate=0\.0003 would have no effect"):
        refuse_optimizer_keys(load_config(CONFIG, [GRPO, "optimizer=null", "optimizer.learning_rate=3e-4"]))
    config, sharded = layout("train.offload_optimizer=true")
    with pytest.raises(InputError, match="no moments"):
        CustomOptimizer(SGD, config, sharded)
    with pytest.raises(InputError, match="cannot serve a schedule-free"):
        CustomOptimizer(contrib.schedule_free_sgd(), config, sharded)
    with pytest.raises(InputError, match=r"objective\.name=grpo needs the same"):
        CustomOptimizer(contrib.schedule_free_sgd(), load_config(CONFIG, [GRPO]), sharded)
