"""The watchdog ends a run whose devices have stalled, and no other."""

import json
import math
import threading
from types import SimpleNamespace

import jax
import pytest

from jaxcp.distributed.hosts import Hosts
from jaxcp.train import watchdog
from jaxcp.train.watchdog import Patience, Watchdog
from tests.training.helpers import batches_of, column, make_stepper, read_metrics
from tests.training.test_hosts import SMALL, ends, processes, with_text


def test_patience_allows_for_the_heaviest_batch_however_light_the_steps_so_far():
    patience = Patience(1800, most_flops=1e18, peak_tflops=None)
    assert patience.seconds == math.inf
    patience.learn(seconds=10, flops=0)
    assert patience.seconds == math.inf
    patience.learn(seconds=10, flops=1e15)
    assert patience.seconds == 10 * 10_000
    patience.learn(seconds=20_000, flops=1e15)
    assert patience.seconds == 10 * 20_000


def test_patience_before_the_first_step_and_with_short_steps():
    patience = Patience(1800, most_flops=1e16, peak_tflops=1000)
    assert patience.seconds == 10 * 1000
    patience.learn(seconds=20, flops=1e16)
    assert patience.seconds == 1800


def test_no_batch_has_more_flops_than_the_bound():
    stepper, mesh = make_stepper("parallel.context=1", "data={seq_len: 512, batch_size: 2}")
    with jax.set_mesh(mesh):
        batch = stepper.layout.distribute(batches_of([bytes(512)] * 2, 512, 2).read(1))
        flops = stepper.counts.flops(batch.positions.array, batch.segment_ids.array >= 0)
    assert flops < stepper.counts.most_flops(2, 512) < 1.5 * flops


@pytest.mark.parametrize(
    ("waits", "is_ended"),
    [
        pytest.param("w" * 7, True, id="one long wait"),
        pytest.param("w" * 6, False, id="one that is just short enough"),
        pytest.param("wwww|wwww|wwww", False, id="several short ones"),
        pytest.param("ww" + "." * 50 + "ww", False, id="a long time outside any wait"),
    ],
)
def test_only_the_ticks_within_one_wait_count(monkeypatch, waits, is_ended):
    """Each `w` is a tick within a wait, `.` is one outside, and `|` starts the next wait. No real time passes."""
    events = []
    dog = Watchdog(Patience(5, 0, 1), Hosts(), finish_save=lambda: events.append("saved"))

    def ticks():
        for part in waits.replace(".", "|.|").split("|"):
            with dog.waiting() if "w" in part else threading.Lock():
                yield from [False] * len(part)
        yield True

    script = ticks()
    dog._has_ended = SimpleNamespace(wait=lambda _: next(script))
    monkeypatch.setattr(watchdog.os, "_exit", events.append)
    dog._watch()
    assert events == (["saved", 75] if is_ended else [])


STALLING = """
import math, sys, threading, time, jax
from jaxcp.cli import app
from jaxcp.train import watchdog
from jaxcp.train.loop import Loop

watchdog._TICK_SECONDS = 0.05
is_second, usual_step, usual_patience = sys.argv[-1].endswith("1}"), Loop._step, watchdog.Patience.seconds

def step(loop, program, state, ready, number):
    # In step 3 the first process has no patience at all, while the second is busy with something else.
    watchdog.Patience.seconds = usual_patience if number == 5 else 0 if number == 3 and not is_second else math.inf
    if number == 3 and is_second:
        while not loop.hosts._client.key_value_dir_get("jaxcp/overdue/"):
            time.sleep(0.05)
        time.sleep(0.5)
    if number == 5:
        loop.watchdog.patience = watchdog.Patience(loop.config.watch.stall_seconds, 0, 1)
    never_joins = lambda *_: threading.Event().wait()
    return usual_step(loop, never_joins if number == 5 and is_second else program, state, ready, number)

Loop._step = step
app()
"""


@pytest.mark.slow
def test_a_slow_process_is_waited_for_and_a_stalled_collective_ends_both_with_75(tmp_path):
    """It also checks, in the same two processes, the best checkpoint and a compile cache that they do not share."""
    run = "-c", STALLING, "train", "--config", "configs/llama_cp4.yaml", *SMALL, "parallel.context=2"
    commands = [(*run, "watch.stall_seconds=1", f"train.compile_cache=cache{index}") for index in (0, 1)]
    with processes(with_text(tmp_path), *commands) as started:
        results = ends(started)
    for _, errors, code in results:
        assert (code, "a collective or a card has stalled" in errors) == (75, True), errors
    metrics = read_metrics(tmp_path / "run")
    assert column(metrics, "step") == [1, 2, 3, 4]
    saved = json.loads((tmp_path / "run/checkpoints/3/_CHECKPOINT_METADATA").read_text())["custom_metadata"]
    assert saved["standing"]["held_out_loss"] == metrics[2]["held_out_loss"]
    assert "the processes do not share a compile cache" in results[0][0]
    assert not [*tmp_path.glob("cache?/*")]
