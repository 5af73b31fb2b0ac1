"""Runs with a user's optimizer, against a plain optax loop over the gradients of PyTorch's model."""

import copy
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from optax import contrib
from typer.testing import CliRunner

from jaxcp._errors import InputError, RunError
from jaxcp.cli import app
from jaxcp.runs.export import export
from jaxcp.runs.folder import checkpoints_of
from jaxcp.train import Trainer, run
from tests.grids import grid
from tests.post_training.helpers import (
    assert_same_weights,
    saved_model,
    settings,
    torch_log_probs,
    train,
    weights_of,
    write,
)
from tests.training.helpers import column, read_metrics
from tests.training.test_hosts import ends, processes

CONFIG = "configs/llama_cp4.yaml"
NO_SECTION = "optimizer=null"
ALLOW = "checkpoint.allow_changes=true"
TEXTS = np.random.default_rng(0).integers(4, 256, (2, 40)).tolist()


def matrices(weights):
    return jax.tree.map(lambda x: x.ndim > 1, weights)


OPTIMIZERS = {
    "lamb": lambda: optax.chain(
        optax.clip_by_global_norm(0.5), optax.lamb(0.03, eps=1e-3, weight_decay=1, mask=matrices)
    ),
    "adafactor": lambda: optax.adafactor(0.01, min_dim_size_to_factor=16, eps=1e-6),
    "muon": lambda: contrib.muon(0.01, eps=1e-3),
    "polyak": lambda: optax.polyak_sgd(1.0, scaling=0.1),
    "schedule-free": lambda: contrib.schedule_free_sgd(0.1, b1=0.5),
}
LAYOUTS = {
    "one device": [],
    "fsdp and context": ["parallel={fsdp: 2, context: 2}"],
    "pipeline and tensor": ["parallel={pipeline: 2, tensor: 2}"],
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optax")
    write(folder / "data.jsonl", [{"input_ids": ids} for ids in TEXTS])
    return folder, saved_model(folder, num_hidden_layers=2)


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(base[0], tmp_path / "copy")


def plain_loop(model, optimizer, steps=3):
    """Returns the losses and the trained model. In JAX a linear layer's kernel is the transpose of PyTorch's."""
    model = copy.deepcopy(model)
    parameters = dict(model.named_parameters())

    def oriented(name, x):
        return x.T if "_proj.weight" in name else x

    def load(weights):
        for name, x in parameters.items():
            x.data = torch.tensor(np.array(oriented(name, weights[name])))

    weights = {name: oriented(name, x.detach().numpy().copy()) for name, x in parameters.items()}
    state = jax.jit(optimizer.init)(weights)
    update = jax.jit(optimizer.update)
    losses = []
    for _ in range(steps):
        model.zero_grad()
        loss = -torch.cat([torch_log_probs(model, ids) for ids in TEXTS]).mean()
        loss.backward()
        losses.append(loss.item())
        gradients = {name: oriented(name, x.grad.numpy()) for name, x in parameters.items()}
        updates, state = update(gradients, state, weights, value=losses[-1])
        weights = optax.apply_updates(weights, updates)
        load(weights)
    if isinstance(state, contrib.ScheduleFreeState):
        load(contrib.schedule_free_eval_params(state, weights))
    return losses, model


@pytest.mark.parametrize(
    ("name", "layout"),
    grid(OPTIMIZERS, LAYOUTS, quick=[("schedule-free", "one device")], in_ci=[("lamb", "pipeline and tensor")]),
)
def test_a_run_and_its_export_equal_a_plain_loop(base, folder, name, layout):
    losses, expected = plain_loop(base[1], OPTIMIZERS[name]())
    ids = TEXTS[0][5:]
    held_out = f"data.held_out={write(folder / 'held.jsonl', [{'input_ids': ids}])}"
    metrics = train(folder, NO_SECTION, held_out, *LAYOUTS[layout], optimizer=OPTIMIZERS[name]())
    np.testing.assert_allclose(column(metrics, "loss"), losses, rtol=1e-5)
    assert metrics[-1]["held_out_loss"] == pytest.approx(-torch_log_probs(expected, ids).mean().item(), rel=1e-5)
    assert "learning_rate" not in metrics[-1]
    export(str(folder / "run"), str(folder / "export"), dtype="float32")
    assert_same_weights(weights_of(folder / "export"), expected.state_dict(), base[1].state_dict())


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["lora={rank: 2}", "train.offload_optimizer=true"], marks=pytest.mark.slow),
        pytest.param(["parallel={context: 2, expert: 2}", "train.expert_balancing=0.01"], marks=pytest.mark.exhaustive),
    ],
    ids=" ".join,
)
def test_optaxs_adamw_equals_the_built_in_one(folder, overrides):
    if "expert" in overrides[0]:
        saved_model(folder, "deepseek_v3")
    section = "optimizer={name: adamw, learning_rate: 0.01, weight_decay: 0.5, clip_norm: 1, epsilon: 1e-4}"
    expected = train(folder, *overrides, section, name="built_in")
    adamw = optax.inject_hyperparams(optax.adamw, static_args="mask")(
        0.01, b2=0.95, eps=1e-4, weight_decay=0.5, mask=matrices
    )
    found = train(folder, *overrides, NO_SECTION, optimizer=optax.chain(optax.clip_by_global_norm(1), adamw))
    for name in "loss", "grad_norm", "learning_rate":
        np.testing.assert_allclose(column(found, name), column(expected, name), rtol=1e-5)
    assert_same_weights(*(weights_of(folder / name) for name in ("run", "built_in", "base")), tolerance=1e-5)
    with pytest.raises(InputError, match=r"optimizer\.name='custom.*\(was 'adamw'\)"):
        train(folder, *overrides, NO_SECTION, ALLOW, name="built_in", optimizer=adamw)


def with_odd_state(rate):
    """Its state has a PRNG key, a bool, bfloat16, int8, an infinity, an empty array, None, and the very weights."""

    def init(weights):
        return {"first": weights, "again": weights, "empty": jnp.zeros((0, 3)), "none": None, "small": jnp.int8([1, 2])}

    return optax.apply_if_finite(
        optax.chain(
            optax.GradientTransformation(init, lambda gradients, state, _: (gradients, state)),
            optax.add_noise(1e-6, 0.5, key=0),
            optax.trace(0.5, accumulator_dtype=jnp.bfloat16),
            optax.inject_hyperparams(optax.sgd)(rate),
            contrib.reduce_on_plateau(accumulation_size=100),
        ),
        max_consecutive_errors=1,
    )


@pytest.mark.slow
def test_a_resume_is_exact_and_notices_another_optimizer(folder):
    def resume(*overrides, rate=0.05):
        return train(folder, NO_SECTION, *overrides, optimizer=with_odd_state(rate))

    unbroken = train(folder, NO_SECTION, name="unbroken", optimizer=with_odd_state(0.05))
    resume("train.steps=1")
    with Trainer(
        CONFIG, settings(folder, NO_SECTION, *LAYOUTS["pipeline and tensor"]), optimizer=with_odd_state(0.05)
    ) as other:
        assert other.steps_done == 1  # it has compared the checksums on that mesh
    assert column(resume(), "loss") == column(unbroken, "loss")
    checksums = (checkpoints_of(str(folder / name))[0].metadata()["ordered_checksums"] for name in ("run", "unbroken"))
    assert next(checksums) == next(checksums)

    result = CliRunner().invoke(app, ["train", "--config", CONFIG, *settings(folder, ALLOW)])
    assert "lacks the optimizer that was passed as optimizer=" in f"{result.output} {result.exception}"
    with pytest.raises(InputError, match="pass it as optimizer="):
        run(folder / "run/config.yaml")
    assert run(folder / "run/config.yaml", optimizer=with_odd_state(0.05)) == ("finished", 3)
    with pytest.raises(InputError, match=r"another run: an optimizer whose state has other arrays\. Undo"):
        train(folder, NO_SECTION, ALLOW, optimizer=optax.adam(0.05))
    with pytest.raises(InputError, match=r"another run: another optimizer \(its code.*allow_changes"):
        resume("train.steps=4", rate=0.25)
    assert resume("train.steps=4", ALLOW, rate=0.25)[-1]["learning_rate"] == 0.25


@pytest.mark.parametrize("fault", grid(["update", "state"], in_ci=["state"]))
def test_a_step_that_is_not_finite_changes_nothing_and_counts_across_a_resume(folder, fault):
    """The optimizer overflows from its second update on."""

    def update(gradients, sums, weights):
        factor = jnp.where(sums[0] > 0, jnp.inf, 1)
        updates = jax.tree.map(lambda x: -0.1 * x * (factor if fault == "update" else 1), gradients)
        return updates, sums + (factor if fault == "state" else 1)

    optimizer = optax.GradientTransformation(lambda _: jnp.zeros(2), update)
    overrides = NO_SECTION, "train.skip_bad_steps=1", "checkpoint.every=1"
    metrics = train(folder, *overrides, "train.steps=2", optimizer=optimizer)
    assert [line.get("skipped") for line in metrics] == [None, True]
    second, first = (each.metadata()["ordered_checksums"] for each in checkpoints_of(str(folder / "run")))
    assert first == second
    with pytest.raises(RunError, match="has skipped 1 already"):
        train(folder, *overrides, optimizer=optimizer)


def test_bad_arguments_are_refused(folder):
    with pytest.raises(TypeError, match=r"must be an optax\.GradientTransformation"):
        train(folder, optimizer=optax.adam)
    with pytest.raises(InputError, match=r"optimizer\.name=sgd, .* optimizer=null"):
        Trainer(CONFIG, settings(folder), optimizer=optax.adam(0.1))


TWO_PROCESSES = f"""
import sys, optax, jaxcp.train

def run(rate):
    optimizer = optax.chain(optax.add_noise(0, 0, key=0), optax.inject_hyperparams(optax.lars)(rate))
    jaxcp.train.run({CONFIG!r}, sys.argv[2:], optimizer=optimizer)

try:
    run(float(sys.argv[1]))
except ValueError as error:
    print(error)
sys.argv.insert(2, "train.stop_after=2")
run(1.0)
sys.argv[2] = "checkpoint.allow_changes=true"
run(2.0)
"""


@pytest.mark.exhaustive
def test_two_processes_need_the_same_optimizer(base, folder):
    overrides = settings(folder, NO_SECTION, "parallel.fsdp=2")
    with processes(folder, *(("-c", TWO_PROCESSES, rate, *overrides) for rate in "12")) as started:
        (output, errors, _), _ = ends(started)
    assert "differs from process 0 in optimizer.fingerprint" in output, errors
    metrics = read_metrics(folder / "run")
    assert column(metrics, "learning_rate") == [1, 1, 2]
    np.testing.assert_allclose(column(metrics, "loss"), plain_loop(base[1], optax.lars(1.0))[0], rtol=1e-5)
