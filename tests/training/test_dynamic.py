"""The train step with dynamic groups."""

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from jaxcp._errors import InputError
from jaxcp.cli import app
from jaxcp.parallel.batch import Batch
from tests.grids import grid
from tests.training.helpers import SIZES, batches_of, make_stepper
from tests.training.test_step import (
    BATCHES,
    LENGTH,
    assert_is_plain_step,
    count_exchanges,
    plain_step,
    stepper_on,
    with_uneven_targets,
)

EIGHT = 2, 2, "parallel={fsdp: 2, dynamic: true, tokens_per_device: 12}"
WITH_TENSOR = 1, 4, "parallel={tensor: 2, dynamic: true, tokens_per_device: 16}"
rng = np.random.default_rng(0)
LONG_TAILED = batches_of([rng.bytes(2 + int(size)) for size in rng.lognormal(1.5, 1.5, 400)], LENGTH, 8)


def figures_of(layout, step):
    return stepper_on(*layout)[0].layout.fetch(lambda index: LONG_TAILED.row(step, index), 8).metrics


@pytest.mark.parametrize(
    "layout",
    [
        EIGHT,
        pytest.param(WITH_TENSOR, marks=pytest.mark.exhaustive),
        pytest.param(
            (4, 1, "parallel={dynamic: true, strategy: hierarchical, ulysses_size: 2}", "train.microbatches=7"),
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            (1, 2, "parallel={dynamic: true, tokens_per_device: 40}", "train.implementation=pallas"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_mixed_groups_make_one_devices_update(layout):
    assert len(figures_of(layout, 1)["group_sizes"]) > (2 if layout in (EIGHT, WITH_TENSOR) else 1)
    assert_is_plain_step(layout, LONG_TAILED.read(1))
    assert_is_plain_step(layout, with_uneven_targets(LONG_TAILED.read(2)))


def batch_of(*rows):
    ids = np.full((8, LENGTH), -1, np.int32)
    positions = np.zeros_like(ids)
    for row, lengths in enumerate(rows):
        ids[row, : sum(lengths)] = np.repeat(np.arange(len(lengths)), lengths)
        positions[row, : sum(lengths)] = np.concatenate([np.arange(length) for length in lengths])
    tokens, targets = np.random.default_rng(1).integers(0, 256, (2, 8, LENGTH), np.int32)
    return Batch(tokens, np.where(ids < 0, -1, targets), positions, ids)


@pytest.mark.parametrize(
    "rows",
    [[[48], [12, 6, 6, 24]], [[2]], [[12] * 5] * 8, [[2] * 30] * 8, [[49]] * 8],
    ids=["groups of 4, 2 and 1", "one tiny", "equal", "two tokens each", "the most microbatches"],
)
def test_unusual_steps_make_one_devices_update(rows):
    assert_is_plain_step(EIGHT, batch_of(*rows))


@pytest.mark.slow
def test_every_token_has_the_loss_that_it_has_on_one_device():
    (stepper, _), batch = stepper_on(*EIGHT), BATCHES.read(2)
    losses = jax.jit(stepper.sharded.scores)(stepper.start()[0].weights, stepper.layout.distribute(batch)).losses
    expected = stepper.layout.reorder(batch._replace(tokens=np.asarray(plain_step(batch)[0][1]))).tokens.array
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    assert np.count_nonzero(losses) == (batch.targets >= 0).sum()


@pytest.mark.parametrize("steps", grid([15, 100], in_ci=[15]))
def test_many_steps_compile_one_program(steps):
    (stepper, mesh), counts = stepper_on(*EIGHT), set()
    with jax.set_mesh(mesh):
        state, _ = stepper.step(stepper.start()[0], stepper.layout.distribute(LONG_TAILED.read(1)))
        with jax.no_tracing():
            for step in range(2, steps + 1):
                batch, figures = stepper.layout.fetch(lambda index, step=step: LONG_TAILED.row(step, index), 8)
                state, outcome = stepper.step(state, batch)
                assert jax.device_get(outcome).tokens == (LONG_TAILED.read(step).targets >= 0).sum()
                counts.add(figures["microbatches"])
    assert len(counts) > 1


@pytest.mark.parametrize(("budget", "microbatches"), [(256, 6), (767, 3), (768, 2), (10**6, 1)])
def test_a_static_layout_keeps_to_the_budget_too(budget, microbatches):
    assert (
        make_stepper("data.batch_size=6", f"parallel.tokens_per_device={budget}")[0].layout.microbatches == microbatches
    )


def test_remat_does_not_run_the_xor_ring_again():
    stepper, _ = stepper_on(*EIGHT)
    traced = stepper.step.trace(stepper.abstract_state, stepper.layout.distribute(BATCHES.read(1)))
    # Every branch counts. The backward pass has a first and a last step, and four kinds of step with two swaps.
    forward, backward, home = 3, 2 + 4 * 2, 3
    assert count_exchanges(traced.jaxpr.jaxpr) == SIZES["num_hidden_layers"] * (forward + backward + home)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel.tokens_per_device=255"], "tokens_per_device=255 .* data.seq_len=1024; use at least 256"),
        (["train.microbatches=3"], "train.microbatches=3 .* use at most 2"),
        (["train.microbatches=2", "parallel.tokens_per_device=512"], "train.microbatches=2 has no effect"),
        (["parallel={dynamic: false, tokens_per_device: 255}"], "below a device's 256 tokens of one row"),
        (["parallel.pipeline=2"], "parallel.pipeline=2 needs a fixed number"),
        (["parallel.data=3"], "3 x 1 x 4 makes a pool of 12 devices.* use 8 or 16"),
        (["parallel.min_group=3"], "min_group=3 does not divide the pool's 4 devices; use 2 or 4"),
        (["parallel.strategy=halo"], "cannot serve dynamic groups"),
        (["parallel.order=dealt"], "cannot serve dynamic groups"),
        (["parallel.ulysses_size=2"], "has no effect with parallel.strategy='ring'"),
        (["parallel={dynamic: false, min_group: 2}"], "has no effect without parallel.dynamic=true"),
    ],
)
def test_what_cannot_be_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        make_stepper("parallel.dynamic=true", *overrides)


def test_the_schedule_command_predicts_a_gain_where_replicas_would_wait(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lengths = np.random.default_rng(0).lognormal(7, 1.5, 600).clip(2, 65_536).astype(int)
    (tmp_path / "texts.jsonl").write_text("".join(f'{{"text": "{"a" * length}"}}\n' for length in lengths))
    data = (
        "data={files: texts.jsonl, seq_len: 65536, batch_size: 8}",
        "parallel={data: auto, context: 2, dynamic: false, strategy: ulysses}",
    )

    def run(*more):
        arguments = ["schedule", "--config", "configs/llama_dynamic_cp.yaml", "--steps", "3", *data, *more]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    assert "pass --devices N" in run().output
    lines = run("--devices", "16", "--devices-per-host", "2").output.splitlines()
    over_ideal = {
        line.split()[0]: float(line.split()[-1]) for line in lines[::-1] if line.startswith(("static", "dyn"))
    }
    assert 1 < over_ideal["dynamic,"] < over_ideal["static,"]
    assert (tmp_path / "schedule.png").read_bytes().startswith(b"\x89PNG")
    assert "'schedule.png' exists" in run("--devices", "16").output
