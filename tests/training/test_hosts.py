"""Several real processes on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.grids import grid
from tests.training.helpers import column, read_metrics, run_trainer

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SMALL = (
    "output_dir=run",
    "data={files: book.txt, seq_len: 40, held_out: {files: held.txt, every: 3}}",
    "train.steps=6",
    "optimizer={name: sgd, learning_rate: 0.1, warmup_steps: 0}",
    "watch.tensorboard=false",
)
TRAIN = "-m", "jaxcp.train", "--config", "configs/llama_cp4.yaml", *SMALL


def with_text(folder):
    (folder / "book.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(200)))
    (folder / "held.txt").write_text("One short document.")
    return folder


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def processes(folder, *commands, address=None):
    """Each command is Python's arguments, or those and a folder of its own."""
    address = address or free_address()
    with ExitStack() as stack:
        started = []
        for index, command in enumerate(commands):
            place = f"distributed={{coordinator: '{address}', processes: {len(commands)}, process: {index}}}"
            options = {"cwd": folder[index] if isinstance(folder, list) else folder, "text": True}
            process = subprocess.Popen(
                [sys.executable, *command, place], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
            )
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield started


def ends(started):
    return [(*process.communicate(timeout=600), process.returncode) for process in started]


def launched(folder, count, *arguments):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [ROOT / "train/local.sh", str(count), *arguments[:1], *TRAIN[2:], *arguments[1:]]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wait_for_steps(folder, started):
    metrics = folder / "run/metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") > 1):
        assert all(process.poll() is None for process in started), ends(started)
        time.sleep(0.05)


def assert_same_run(folder, other):
    ours, theirs = read_metrics(folder / "run"), read_metrics(other / "run")
    assert column(ours, "step") == [1, 2, 3, 4, 5, 6]
    for line, expected in zip(ours, theirs, strict=True):
        for name in expected.keys() & {"loss", "grad_norm", "tokens", "held_out_loss", "held_out_tokens"}:
            np.testing.assert_allclose(line[name], expected[name], rtol=1e-5, err_msg=name)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = with_text(tmp_path_factory.mktemp("alone"))
    assert run_trainer(folder, *SMALL).returncode == 0
    assert read_metrics(folder / "run")[-1]["held_out_tokens"] == len("One short document.") - 1
    return folder


@pytest.mark.parametrize(
    ("count", "layout"), grid([(1, "context: 4"), (4, "fsdp: 2, context: auto")], in_ci=[(1, "context: 4")])
)
def test_a_ring_across_two_processes_matches_one_and_resumes_on_another_number(alone, tmp_path, count, layout):
    output = launched(with_text(tmp_path), 2, "train", "train.stop_after=3")
    assert "sequence=4; no accelerator, so made 4 CPU devices in 2 processes" in output
    assert output.count("stopped at step 3") == 1
    layout = f"parallel={{{layout}}}"
    output = launched(tmp_path, count, "train", layout) if count > 1 else run_trainer(tmp_path, *SMALL, layout).stdout
    assert "resuming from step 3" in output
    assert_same_run(tmp_path, alone)


@pytest.mark.exhaustive
def test_dynamic_groups_across_two_processes_take_over_a_static_run_resume_exactly_and_hand_it_back(alone, tmp_path):
    dynamic = "parallel={dynamic: true, tokens_per_device: 14}", "checkpoint.every=1", "train.stop_after=5"
    assert run_trainer(with_text(tmp_path), *SMALL, "train.stop_after=2").returncode == 0
    launched(tmp_path, 2, "train", *dynamic)
    unbroken = read_metrics(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/5")
    assert "resuming from step 4" in launched(tmp_path, 2, "train", *dynamic)
    assert column(read_metrics(tmp_path / "run"), "grad_norm") == column(unbroken, "grad_norm")

    assert run_trainer(tmp_path, *SMALL).returncode == 0
    assert_same_run(tmp_path, alone)
    metrics = read_metrics(tmp_path / "run")
    assert ["group_sizes" in line for line in metrics] == [False, False, True, True, True, False]
    assert metrics[2]["imbalance"] >= 1 > metrics[2]["padding"] >= 0


SIGNALLED = """
import json, os, signal, sys, jax, jaxcp
from jaxcp.runs.saver import Saver
from jaxcp.data.prefetch import Prefetch
from jaxcp.train.loop import Loop

is_second, results = sys.argv[-1].endswith("1}"), []
moments = [(Prefetch, "peek", signal.SIGTERM), (Loop, "_score", signal.SIGINT), (Saver, "save", signal.SIGTERM)]
for owner, method, number in moments:
    usual = getattr(owner, method)
    def signalled(*arguments):
        setattr(owner, method, usual)
        if is_second:
            os.kill(os.getpid(), number)
        return usual(*arguments)
    setattr(owner, method, signalled)
    results.append(jaxcp.train.run("configs/llama_cp4.yaml", sys.argv[1:]))
results.append(jaxcp.train.run("configs/llama_cp4.yaml", sys.argv[1:]))
print(json.dumps(results))
"""


def test_a_signal_to_one_process_during_the_compile_an_evaluation_or_a_save_stops_both(alone, tmp_path):
    # With two replicas and one held-out document, the second process has nothing to score.
    command = "-c", SIGNALLED, *SMALL, "checkpoint.every=4", "parallel={data: 2, context: 1}"
    with processes(with_text(tmp_path), command, command) as started:
        for output, errors, code in ends(started):
            assert code == 0, errors
            results = json.loads(output.splitlines()[-1])
            assert results == [["preempted", 1], ["preempted", 3], ["preempted", 5], ["finished", 6]]
    assert_same_run(tmp_path, alone)


def test_sigterm_gives_its_own_exit_code_and_a_death_ends_the_other_process(tmp_path):
    endless = *TRAIN, "train.steps=100000", "parallel.context=2", "distributed.heartbeat_seconds=20"
    with processes(with_text(tmp_path), endless, endless) as started:
        wait_for_steps(tmp_path, started)
        started[1].send_signal(signal.SIGTERM)
        (output, _, first), (_, _, second) = ends(started)
    step = read_metrics(tmp_path / "run")[-1]["step"]
    assert (first, second, f"preempted at step {step};" in output) == (75, 75, True)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == [str(step)]

    (tmp_path / "run/metrics.jsonl").unlink()
    with processes(tmp_path, endless, endless) as started:
        wait_for_steps(tmp_path, started)
        started[1].kill()
        _, errors, code = ends(started)[0]
    assert (code, "error: another process is lost" in errors, "Traceback" in errors) == (1, True, False), errors


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param("config", "differs from process 0 in seed=1 (not 0)", marks=pytest.mark.exhaustive),
        pytest.param("file", "'book.txt' matches no file", marks=pytest.mark.exhaustive),
        ("text", "differs from process 0 in data.files=[{'documents': 1, 'tokens': 9,"),
        ("folder", "must be a writable folder that all processes share"),
    ],
)
def test_processes_that_differ_are_all_told(tmp_path, fault, message):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
        with_text(folder)
    if fault == "file":
        (folders[1] / "book.txt").unlink()
    if fault == "text":
        (folders[1] / "book.txt").write_text("different")
    with processes(folders, TRAIN, (*TRAIN, f"seed={int(fault == 'config')}")) as started:
        for _, errors, code in ends(started):
            assert (code, message in errors, "Traceback" in errors) == (2, True, False), errors


def test_an_unreachable_coordinator_times_out(tmp_path):
    place = f"distributed={{coordinator: '{free_address()}', processes: 2, process: 1, join_seconds: 2}}"
    result = run_trainer(with_text(tmp_path), *SMALL, place)
    assert (result.returncode, "the coordinator or a process was not reached at 127.0.0.1" in result.stderr) == (
        1,
        True,
    )


def test_a_signal_ends_the_wait_for_the_others(tmp_path):
    host, port = (address := free_address()).split(":")
    place = f"distributed={{coordinator: '{address}', processes: 2, process: 0}}"
    with subprocess.Popen([sys.executable, *TRAIN, place], cwd=tmp_path) as process:
        while process.poll() is None and not is_listening(host, int(port)):
            time.sleep(0.2)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 75


def is_listening(*address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


@pytest.mark.exhaustive
def test_verify_across_processes(tmp_path):
    assert "this layout matches one device" in launched(tmp_path, 2, "verify", "parallel={tensor: 2, context: 2}")


@pytest.mark.exhaustive
def test_dpo_with_lora_across_two_processes_matches_one_and_resumes_on_two(tmp_path):
    pairs = [{"prompt": f"What is {n} and {n}?", "chosen": f" {2 * n}", "rejected": f" {n}"} for n in range(1, 13)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    data = "data={files: pairs.jsonl, held_out: {files: null, share: 0.25}, share_prefixes: true}"
    run = data, "objective.name=dpo", "lora.rank=4", "parallel.context=2"
    launched(tmp_path, 2, "train", *run, "train.stop_after=3")
    assert "resuming from step 3" in launched(tmp_path, 2, "train", *run)
    assert run_trainer(tmp_path, *SMALL, *run, "parallel.context=1", "output_dir=one/run").returncode == 0
    assert_same_run(tmp_path, tmp_path / "one")
