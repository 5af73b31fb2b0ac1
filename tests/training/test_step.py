"""One training step: the layout never changes it."""

import re
from functools import cache, partial

import jax
import jax.extend
import numpy as np
import optax
import pytest

from jaxcp._errors import InputError
from jaxcp.attn.orders import zigzag_order
from jaxcp.models.families.llama import Llama
from jaxcp.models.families.qwen import Qwen2
from jaxcp.models.layers.basic import ParamSpec
from jaxcp.parallel import sharding
from jaxcp.runtime.model import LanguageModel
from jaxcp.train.config import OptimizerConfig
from jaxcp.train.optimizer import learning_rate_schedule, make_optimizer
from tests.cases import relative_rms
from tests.training.helpers import SIZES, batches_of, make_stepper

LENGTH = 61
# Adam would hide a gradient that is off by a factor, and so would clipping.
PLAIN_SGD = "optimizer={name: sgd, learning_rate: 1, warmup_steps: 0, clip_norm: null, weight_decay: 0}"
rng = np.random.default_rng(0)
BATCHES = batches_of([rng.bytes(size) for size in rng.integers(2, 70, 20)], LENGTH, 8)


@cache
def stepper_on(data, context, *overrides):
    sizes = f"data={{seq_len: {LENGTH}, batch_size: 8}}", f"parallel={{data: {data}, context: {context}}}"
    return make_stepper(PLAIN_SGD, *sizes, *overrides)


def one_step(layout, batch, edit_weights=lambda weights: weights):
    stepper, mesh = stepper_on(*layout)
    with jax.set_mesh(mesh):
        state = stepper.start()[0]
        state = state._replace(weights=edit_weights(state.weights))
        before = jax.tree.map(np.array, state)
        return before, *jax.device_get(stepper.step(state, stepper.layout.distribute(batch)))


@jax.jit
def plain_step(batch):
    """Whole logits in natural order on one device, with none of the trainer's code."""

    def mean_loss(model):
        logits = model(batch.tokens, batch.segment_ids)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets.clip(0))
        return losses.mean(where=batch.targets >= 0), losses * (batch.targets >= 0)

    return jax.value_and_grad(mean_loss, has_aux=True)(LanguageModel(Llama(**SIZES), "float32", jax.random.key(0)))


def assert_is_plain_step(layout, batch, tolerance=1e-5):
    before, after, outcome = one_step(layout, batch)
    (loss, _), gradients = plain_step(batch)
    assert outcome.tokens == (batch.targets >= 0).sum()
    assert outcome.loss == pytest.approx(float(loss), rel=tolerance)
    assert outcome.grad_norm == pytest.approx(float(optax.tree.norm(gradients)), rel=tolerance)
    for old, new, gradient in zip(*map(jax.tree.leaves, (before.weights, after.weights, gradients)), strict=True):
        assert new.dtype == np.float32
        np.testing.assert_allclose(old - new, gradient, rtol=0, atol=tolerance * max(0.1, np.abs(gradient).max()))
        # In bfloat16 that bound is above most entries, so zeros would pass for them.
        assert relative_rms(old - new, gradient) < max(tolerance, 1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        (2, 4),
        pytest.param((1, 3), marks=pytest.mark.slow),
        *(pytest.param(layout, marks=pytest.mark.exhaustive) for layout in [(1, 1), (8, 1), (1, 8)]),
    ],
)
def test_every_layout_makes_the_same_update(layout):
    assert_is_plain_step(layout, BATCHES.read(1))


@pytest.mark.parametrize(
    "parallel",
    [
        "{strategy: hierarchical, ulysses_size: 2, order: dealt}",
        pytest.param("{strategy: ulysses}", marks=pytest.mark.exhaustive),
        pytest.param("{strategy: all_gather, order: striped}", marks=pytest.mark.slow),
        pytest.param("{strategy: auto, order: contiguous}", marks=pytest.mark.exhaustive),
    ],
)
def test_every_strategy_and_order_makes_the_same_update(parallel):
    assert_is_plain_step((2, 4, f"parallel={parallel}"), BATCHES.read(1))


@pytest.mark.parametrize(
    ("overrides", "description"),
    [
        (["parallel.strategy=auto"], "ulysses, in contiguous order"),
        (["parallel.strategy=hierarchical", "parallel.ulysses_size=2"], "hierarchical in groups of 2, in zigzag order"),
        (["data.seq_len=32768"], "ring, in dealt order"),
    ],
)
def test_the_order_follows_the_strategy_and_the_length(overrides, description):
    assert make_stepper(*overrides)[0].layout.describe_strategy() == description


@pytest.mark.slow
def test_auto_gives_windowed_layers_the_halo_and_one_order_serves_all():
    mixed = Qwen2(
        **SIZES, layer_types=["sliding_attention", "full_attention"], use_sliding_window=True, sliding_window=3
    )

    def update(*overrides):
        stepper, mesh = make_stepper(PLAIN_SGD, f"data.seq_len={LENGTH}", *overrides, architecture=mixed)
        with jax.set_mesh(mesh):
            state, _ = stepper.step(stepper.start()[0], stepper.layout.distribute(BATCHES.read(1)))
        return stepper.layout.describe_strategy(), jax.device_get(state.weights)

    description, weights = update("parallel={context: 3, strategy: auto}")
    assert description == "halo for sliding_attention and ring for full_attention, in zigzag order"
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), weights, update("parallel.context=1")[1])


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        ("{strategy: hierarchical, ulysses_size: 3}", "parallel.ulysses_size=3 does not divide .*; use 1, 2 or 4"),
        ("{ulysses_size: 2}", "parallel.ulysses_size=2 has no effect with parallel.strategy='ring'"),
        ("{strategy: halo}", "parallel.strategy='halo' needs a window, but some layers have none"),
        ("{strategy: halo, order: dealt}", "not in dealt order; set parallel.order=zigzag"),
    ],
)
def test_a_strategy_that_cannot_be_is_refused_in_the_configs_terms(parallel, message):
    with pytest.raises(InputError, match=message):
        make_stepper(f"parallel={parallel}")


def with_uneven_targets(batch):
    """From none of a row's to all."""
    return batch._replace(targets=np.where(np.arange(LENGTH) < 9 * np.arange(8)[:, None], batch.targets, -1))


@pytest.mark.parametrize(
    "overrides",
    [
        ("parallel={fsdp: 2, tensor: 2, context: 2}", "train={microbatches: 2, mlp_tile: 7, remat: offload}"),
        *(
            pytest.param(overrides, marks=pytest.mark.slow)
            for overrides in [
                ("parallel={pipeline: 2, tensor: 2, context: 2}", "train.microbatches=4"),
                ("parallel={fsdp: 2, context: 4}", "train.remat=full"),
            ]
        ),
        *(
            pytest.param(overrides, marks=pytest.mark.exhaustive)
            for overrides in [
                ("parallel={data: 2, pipeline: 2, fsdp: 2, tensor: 2}",),
                ("parallel={tensor: 2, context: 4}", "train.remat=none"),
                ("parallel={pipeline: 2, context: 4}",),
                ("parallel={tensor: 2, context: 2}", "train.implementation=pallas"),
            ]
        ),
    ],
    ids=" ".join,
)
def test_every_axis_and_way_to_save_memory_makes_the_same_update(overrides):
    assert_is_plain_step((1, 1, *overrides), with_uneven_targets(BATCHES.read(1)))


def test_the_state_is_split_over_all_devices_but_replicas():
    stepper, _ = stepper_on(1, 2, "parallel={pipeline: 2, fsdp: 2, tensor: 2}")
    for path, x in jax.tree.leaves_with_path(stepper.abstract_state):
        parts = {"kernel": 16, "embedding": 8}.get(getattr(path[-1], "key", None))
        assert parts is None or np.prod(x.sharding.shard_shape(x.shape)) * parts == x.size


@pytest.mark.slow
@pytest.mark.parametrize("layout", [pytest.param((2, 2), marks=pytest.mark.exhaustive), (1, 6)])
def test_matrices_split_over_the_devices_get_the_same_update(monkeypatch, layout):
    monkeypatch.setattr(sharding, "SMALLEST_SPLIT_MATRIX", 1)
    layout = *layout, "seed=0"  # not the cached trainer, whose matrices are whole
    assert_is_plain_step(layout, BATCHES.read(1))
    mlp = stepper_on(*layout)[0].abstract_state.weights["layers"]["pattern"][0]["mlp"]
    for kernel in jax.tree.leaves(mlp):
        assert np.prod(kernel.sharding.shard_shape(kernel.shape)) * layout[1] == kernel.size


@pytest.mark.slow
def test_bfloat16_activations_train_float32_weights():
    assert_is_plain_step((1, 2, "train.dtype=bfloat16"), BATCHES.read(1), tolerance=5e-2)


@pytest.mark.parametrize("layout", [(2, 4), (1, 2, "parallel={tensor: 2, pipeline: 2}", "train.microbatches=4")])
def test_every_token_has_the_loss_that_it_has_on_one_device(layout):
    stepper, _ = stepper_on(*layout)
    batch = stepper.layout.distribute(BATCHES.read(2))
    losses = jax.jit(stepper.sharded.scores)(stepper.start()[0].weights, batch).losses
    restored = np.asarray(losses)[:, np.argsort(zigzag_order(LENGTH, layout[1]))]
    np.testing.assert_allclose(restored, np.pad(plain_step(BATCHES.read(2))[0][1], [(0, 0), (0, 3)]), atol=1e-4)


def test_devices_with_few_or_no_targets_count_by_their_tokens():
    targets = np.full_like(BATCHES.read(1).targets, -1)
    fullest = np.argsort((BATCHES.read(1).segment_ids >= 0).sum(1))
    targets[fullest[-1], 56:60], targets[fullest[-2], 30] = 5, 9
    assert_is_plain_step((2, 4), BATCHES.read(1)._replace(targets=targets))


def test_a_batch_with_no_targets_changes_nothing():
    before, after, outcome = one_step(
        (2, 4), BATCHES.read(1)._replace(targets=np.full_like(BATCHES.read(1).targets, -1))
    )
    assert (outcome.loss, outcome.tokens, outcome.is_finite) == (0, 0, True)
    jax.tree.map(np.testing.assert_array_equal, before.weights, after.weights)


def test_a_step_that_is_not_finite_leaves_the_state_alone():
    def overflowing(weights):
        return weights | {"lm_head": {"embedding": weights["lm_head"]["embedding"] * 1e38}}

    before, after, outcome = one_step((2, 4), BATCHES.read(1), overflowing)
    assert not outcome.is_finite
    jax.tree.map(np.testing.assert_array_equal, before, after)


@pytest.mark.parametrize("overrides", [(), ("parallel={strategy: hierarchical, ulysses_size: 2, order: dealt}",)])
def test_new_document_boundaries_cause_no_compile(overrides):
    stepper, mesh = stepper_on(2, 4, *overrides)
    with jax.set_mesh(mesh):
        state, _ = stepper.step(stepper.start()[0], stepper.layout.distribute(BATCHES.read(1)))
        with jax.no_tracing():
            for step in range(1, 20):
                state, outcome = stepper.step(state, stepper.layout.distribute(BATCHES.read(step + 1)))
                assert jax.device_get(outcome).tokens == (BATCHES.read(step + 1).targets >= 0).sum()


def count_exchanges(jaxpr):
    own = sum(equation.primitive.name == "ppermute" for equation in jaxpr.eqns)
    return own + sum(
        equation.params.get("length", 1) * count_exchanges(inner)
        for equation in jaxpr.eqns
        for inner in jax.extend.core.jaxprs_in_params(equation.params)
    )


@pytest.mark.parametrize(("remat", "forward_rings"), [("layer", 1), ("offload", 1), ("full", 2)])
def test_only_full_remat_runs_the_ring_again(remat, forward_rings):
    stepper, _ = stepper_on(1, 4, f"train.remat={remat}")
    traced = stepper.step.trace(stepper.abstract_state, stepper.layout.distribute(BATCHES.read(1)))
    forward, backward = 3, 5  # on 4 devices: 3 hops of keys each way, and 2 more for their gradients
    assert count_exchanges(traced.jaxpr.jaxpr) / SIZES["num_hidden_layers"] == forward_rings * forward + backward


def test_activations_stay_split_along_the_sequence():
    stepper, mesh = make_stepper("data={seq_len: 1000, batch_size: 1}")
    batch = batches_of([bytes(2000)], 1000, 1).read(1)
    with jax.set_mesh(mesh):
        program = stepper.step.lower(stepper.abstract_state, stepper.layout.distribute(batch)).compile().as_text()
    sizes = {size for shape in re.findall(r"\b[a-z]\w*\[([\d,]+)\]", program) for size in shape.split(",")}
    assert "250" in sizes
    assert "1000" not in sizes
    assert " all-to-all(" not in program
    assert set(re.findall(r"= \(?(\w+)\[.* all-gather\(", program)) == {"s32"}  # the labels, for the schedules


@pytest.mark.parametrize(
    ("settings", "steps", "rates"),
    [
        ({"warmup_steps": 2, "decay": "linear", "final_ratio": 0}, 6, [0.5, 1, 0.75, 0.5, 0.25, 0]),
        ({"decay": "cosine", "final_ratio": 0.2}, 4, [1, 0.8, 0.4, 0.2]),
        ({"warmup_steps": 4, "decay": "constant"}, 6, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_steps": 10}, 2, [0.1, 0.2]),
        ({}, 1, [1]),
    ],
)
def test_the_learning_rate(settings, steps, rates):
    schedule = learning_rate_schedule(OptimizerConfig(learning_rate=1, **settings), steps)
    assert [float(schedule(step + 1)) for step in range(steps)] == pytest.approx(rates, abs=1e-6)


def test_the_optimizer_is_clipped_adamw_that_spares_norms():
    config = OptimizerConfig(learning_rate=0.1, decay="constant", weight_decay=0.5, clip_norm=2, beta1=0.8, epsilon=0.1)
    adamw = optax.adamw(0.1, 0.8, 0.95, 0.1, weight_decay=0.5, mask={"kernel": True, "scale": False})
    weights = {"kernel": np.float32([1, 2]), "scale": np.float32([3])}
    gradients = {"kernel": np.float32([0, 6]), "scale": np.float32([8])}
    ours = make_optimizer(config, 10, {"kernel": ParamSpec(("embed", None)), "scale": ParamSpec((None,))})
    actual, _ = ours.update(gradients, ours.init(weights), weights)
    expected, _ = adamw.update(jax.tree.map(lambda g: g / 5, gradients), adamw.init(weights), weights)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), actual, expected)


def test_weight_decay_reaches_the_matrices_alone():
    layout = 1, 1, "optimizer.weight_decay=0.5"
    before, after, _ = one_step(layout, BATCHES.read(1)._replace(targets=np.full_like(BATCHES.read(1).targets, -1)))
    for (path, old), new in zip(jax.tree.leaves_with_path(before.weights), jax.tree.leaves(after.weights), strict=True):
        np.testing.assert_allclose(new, old * (0.5 if path[-1].key in ("kernel", "embedding") else 1), rtol=1e-6)


def test_in_bfloat16_no_product_is_in_float32():
    """A float32 result has a float32 gradient, which would take both backward products to a third of a GPU's rate."""
    stepper, mesh = make_stepper(
        "parallel.context=1", "train={dtype: bfloat16, implementation: pallas}", "data.seq_len=61"
    )

    def types(jaxpr):
        products = (equation for equation in jaxpr.eqns if equation.primitive.name == "dot_general")
        yield from (operand.aval.dtype.name for equation in products for operand in equation.invars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from types(inner)

    with jax.set_mesh(mesh):
        traced = stepper.step.trace(stepper.abstract_state, stepper.layout.distribute(BATCHES.read(1)))
    assert set(types(traced.jaxpr.jaxpr)) == {"bfloat16"}
