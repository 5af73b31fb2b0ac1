"""Callbacks, dashboards and the profiler, with the trainer driven from Python."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX.event_file_writer import EventsWriter

import jaxcp
from jaxcp.models.families.gemma import Gemma2
from jaxcp.train.config import load_config
from jaxcp.train.watch import dashboards
from tests.training.helpers import SIZES, batches_of, column, make_stepper, read_metrics, run_trainer

TEXT = "the one row"
SMALL = "output_dir=run", "data={files: book.txt, seq_len: 16, batch_size: 1}", "train.steps=6", "parallel.context=2"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT)


@pytest.mark.slow
def test_callbacks_signals_and_dashboards():
    tokens, next_losses, handler = np.array([[*TEXT.encode()]]), [], signal.getsignal(signal.SIGTERM)

    def look(step):
        logits = step.model(tokens)[:, :-1]
        next_losses.append(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean().item())
        if step.metrics["step"] == 4:
            step.stop()

    def preempt(step):
        if step.metrics["step"] == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    watched = *SMALL, "watch={profile: [2, 3], peak_tflops: 0.5}", "checkpoint.every=2"
    steps = []
    assert jaxcp.train.run("configs/llama_cp4.yaml", watched, [look, steps.append]) == ("stopped", 4)
    with pytest.raises(RuntimeError, match="anew"):  # it must not give a later step's weights
        steps[0].model.log_probs(tokens)
    assert next_losses[:-1] == pytest.approx(column(read_metrics(Path("run")), "loss")[1:], abs=1e-5)
    assert any(Path("run/tensorboard/process 0/plugins/profile").rglob("*.xplane.pb"))

    shutil.rmtree("run/checkpoints/4")
    assert jaxcp.train.run("configs/llama_cp4.yaml", watched, [preempt]) == ("preempted", 3)
    assert signal.getsignal(signal.SIGTERM) is handler
    metrics = read_metrics(Path("run"))
    assert all(line["mfu"] == pytest.approx(line["tflops"] / (2 * 0.5)) for line in metrics)
    assert all(line["peak_memory_bytes"] > 10**8 for line in metrics)
    shown = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.step for event in shown] == column(metrics, "step") == [1, 2, 3]
    assert [event.value for event in shown] == pytest.approx(column(metrics, "loss"))


def test_a_dashboard_on_a_full_disk_is_given_up(monkeypatch, tmp_path):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(EventsWriter, "flush", fail)
    with (
        pytest.warns(UserWarning, match="TensorBoard failed"),
        dashboards(load_config("configs/llama_cp4.yaml"), tmp_path, 0) as write,
    ):
        for step in range(1, 50):
            write({"step": step, "loss": 1.0})


def test_flops_count_real_documents_and_windows():
    stepper, _ = make_stepper(
        "data={seq_len: 12, batch_size: 1}", architecture=Gemma2(**SIZES, head_dim=8, sliding_window=3)
    )
    batch = stepper.layout.distribute(batches_of([range(6), range(4)], 12, 1).read(1))
    weights = 2 * (32 * 32 * 2 + 32 * 16 * 2 + 32 * 48 * 3) + 256 * 32
    pairs = (21 + 10) + (15 + 9)  # in the full layer, and in the one that sees 3 tokens
    assert (
        stepper.counts.flops(batch.positions.array, batch.segment_ids.array >= 0)
        == 6 * weights * 10 + 12 * 4 * 8 * pairs
    )


@pytest.mark.slow
def test_weights_and_biases_offline_and_a_compile_cache(tmp_path):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    env = os.environ | offline | dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    result = run_trainer(tmp_path, *SMALL, "watch.wandb=stretch", "train.compile_cache=compiled", env=env)
    assert result.returncode == 0, result.stderr
    (log,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in log.read_bytes() for loss in column(read_metrics(tmp_path / "run"), "loss"))
    assert any(tmp_path.glob("compiled/jit__step*"))


@pytest.mark.parametrize(
    ("arguments", "message"), [(["seed=1"], "must be a list of texts"), ([[], print], "list of functions")]
)
def test_arguments_of_the_wrong_kind_are_named(arguments, message):
    with pytest.raises(TypeError, match=message):
        jaxcp.train.run("configs/llama_cp4.yaml", *arguments)
