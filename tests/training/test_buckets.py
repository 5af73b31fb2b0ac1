"""Whole runs, their exports and their evaluation, with emulated buckets on loopback."""

import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from orbax.checkpoint import v1 as orbax
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxcp
from jaxcp._errors import InputError, UnreachableError
from jaxcp.hf import export as writing
from jaxcp.runs.export import export
from tests.buckets import DROP, give_up_at_once
from tests.training.helpers import column, read_metrics
from tests.training.test_hosts import ends, processes

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "here"))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_copied_to_a_bucket_resumes_there_with_all_its_logs(gcs):
    url = gcs.upload(Path("run"), "my run")
    watched = [f"output_dir={url}", "watch={tensorboard: true, profile: [3, 4]}", "checkpoint.keep=1"]
    assert jaxcp.train.run("run.yaml", watched) == ("finished", 4)
    copy = gcs.download("my run", Path("copy"))
    losses = column(read_metrics(copy), "loss")
    assert losses[:2] == column(read_metrics(Path("run")), "loss")
    assert losses[2:] == pytest.approx([5.19518, 5.04324], abs=1e-5)  # of an unbroken run on a disk
    assert [event.step for event in EventAccumulator(str(copy / "tensorboard")).Reload().Scalars("loss")] == [3, 4]
    assert any(copy.glob("tensorboard/process 0/plugins/profile/*/*.xplane.pb"))
    assert [path.name for path in (copy / "checkpoints").iterdir()] == ["4"]
    assert not Path("gs:").exists()

    Path("book.txt").write_text("Another book, which is long enough for a row or two.")
    with pytest.raises(InputError, match=r"holds another run: .*data\.files=.*Changed: 'book\.txt'"):
        jaxcp.train.run("run.yaml", watched)


@pytest.mark.parametrize("kind", ["gcs", "s3"])
def test_an_export_from_a_bucket_to_a_bucket_is_the_local_one(gcs, kind, request, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 1000)
    run, bucket = gcs.upload(Path("run"), "run"), request.getfixturevalue(kind)
    export("run", "local")
    assert export(run, bucket / "out/") == f"{run} at step 2"
    local, stored = Path("local"), bucket.download("out", Path("downloaded"))
    assert contents(stored).keys() == contents(local).keys()
    for path in local.iterdir():  # safetensors writes its metadata in no fixed order
        read = safetensors.numpy.load_file if path.suffix == ".safetensors" else Path.read_bytes
        np.testing.assert_equal(read(stored / path.name), read(path))
    assert len([*stored.glob("*.safetensors")]) > 1

    with pytest.raises(InputError, match="is not empty"):
        export("run", bucket / "out")
    bucket.write("out/notes.md", "mine")
    with pytest.raises(InputError, match=r"holds notes\.md, which is no part of an export"):
        export("run", bucket / "out", overwrite=True)
    with pytest.raises(InputError, match="is a file"):
        export("run", bucket / "out/notes.md", overwrite=True)
    bucket.fs.rm_file(bucket / "out/notes.md")
    monkeypatch.setattr(writing, "SHARD_BYTES", 10**9)
    export("run", bucket / "out", overwrite=True)
    assert [key for key in bucket.keys("out") if key.startswith("model")] == ["model.safetensors"]


def test_an_export_that_loses_its_bucket_does_not_look_whole_and_can_be_repeated(gcs, monkeypatch):
    give_up_at_once(monkeypatch)
    uploads = iter([None, None])
    gcs.fault = lambda method, _: next(uploads, DROP) if method == "POST" else None
    with pytest.raises(UnreachableError, match="add --overwrite"):
        export("run", gcs / "out")
    gcs.fault = None
    assert gcs.keys("out") and "config.json" not in gcs.keys("out")
    export("run", gcs / "out", overwrite=True)
    assert "config.json" in gcs.keys("out")
    with pytest.raises(InputError, match="is a part of the run"):
        export(gcs.upload(Path("run"), "run"), gcs / "run/model/", overwrite=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output_dir=gs://absent/run", "the bucket of 'gs://absent/run' does not exist"),
        ("output_dir=s3://bucket/run", "Orbax reads and writes checkpoints only on a disk or at a gs:// URL"),
        ("output_dir=gs://absent/run[1]", "its URL has one of"),
        ("train.compile_cache=gs://absent/compiled", "the bucket of 'gs://absent/compiled' does not exist"),
        ("data.cache_dir=gs://absent/cache", "only a local path can be used here"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(gcs, override, message):
    with pytest.raises(InputError, match=message):
        jaxcp.train.run("run.yaml", [override])
    assert not any(Path().glob("*:"))


@pytest.mark.parametrize(("fault", "kind"), [(403, InputError), (DROP, UnreachableError)])
def test_a_bucket_that_refuses_or_is_out_of_reach_is_not_taken_for_an_empty_one(gcs, monkeypatch, fault, kind):
    give_up_at_once(monkeypatch)
    url = gcs.upload(Path("run"), "run")
    gcs.fault = lambda *_: fault
    for command in (lambda: jaxcp.train.run("run.yaml", [f"output_dir={url}"]), lambda: export(url, "out")):
        with pytest.raises(kind, match=f"'{url}' (is refused|cannot be reached)"):
            command()


def test_orbax_still_cannot_save_on_s3(s3):
    """This is why such a run is refused. If it fails, see whether Orbax now commits there safely."""
    with pytest.raises(ValueError, match="path should be absolute"):
        orbax.save(s3 / "step", {"x": jax.numpy.ones(2)})
    with pytest.raises(InputError, match="cannot hold a run"):
        export(s3.upload(Path("run"), "run"), "out")


def trainer(*arguments, expiry=60):
    """The command line, but with a lease that is renewed often and may expire sooner."""
    lease = f"from jaxcp.runs import bucket; bucket.RENEW_SECONDS, bucket.EXPIRY_SECONDS = 0.5, {expiry}"
    return "-c", f"{lease}; from jaxcp.cli import app; app()", *arguments


def final_state(checkpoint):
    shapes = orbax.metadata(checkpoint).metadata
    return orbax.load(checkpoint, jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes))


RUN = "train", "--config", "run.yaml", "train.steps=6", "checkpoint.every=2", "parallel={fsdp: 2, context: 1}"


@pytest.mark.exhaustive
def test_two_processes_killed_during_a_save_resume_and_end_as_an_unbroken_local_run(gcs):
    unbroken = trainer(*RUN, "output_dir=unbroken")
    with processes(Path.cwd(), unbroken, unbroken) as started:
        assert [code for *_, code in ends(started)] == [0, 0]

    is_saving, are_killed = threading.Event(), threading.Event()

    def hold_the_shards_of_process_1(method, path):
        if method == "POST" and "checkpoints/4/state/ocdbt.process_1/d/" in path:
            is_saving.set()
            are_killed.wait(600)
            return DROP
        return None

    gcs.fault, run = hold_the_shards_of_process_1, (*RUN, f"output_dir={gcs / 'run'}")
    with processes(Path.cwd(), trainer(*run), trainer(*run)) as started:
        while not is_saving.wait(0.1):
            assert all(process.poll() is None for process in started), ends(started)
        second = subprocess.run([sys.executable, *trainer(*run)], capture_output=True, text=True, timeout=600)
        assert all(process.poll() is None for process in started)
    are_killed.set()  # leaving the block sent SIGKILL
    gcs.fault = None
    assert (second.returncode, "is in use by another trainer" in second.stderr) == (2, True), second.stderr
    assert gcs.keys("run/checkpoints/4") and "commit_success.txt" not in gcs.keys("run/checkpoints/4")

    with processes(Path.cwd(), trainer(*run, expiry=10), trainer(*run, expiry=10)) as started:
        (output, errors, first), (_, more_errors, other) = ends(started)
    assert (first, other, "resuming from step 2" in output) == (0, 0, True), errors + more_errors
    expected = final_state(Path("unbroken/checkpoints/6").absolute())
    jax.tree.map(np.testing.assert_array_equal, final_state(gcs / "run/checkpoints/6"), expected)
    copy = gcs.download("run", Path("copy"))
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["4", "6"]
    assert column(read_metrics(copy), "loss") == column(read_metrics(Path("unbroken")), "loss")


@pytest.mark.slow
def test_a_save_that_fails_in_one_process_ends_both_and_deletes_nothing(gcs):
    gcs.fault = lambda method, path: 403 if method == "POST" and "/4/state/ocdbt.process_1/" in path else None
    run = trainer(*RUN, f"output_dir={gcs / 'run'}", "checkpoint.keep=1", "distributed.heartbeat_seconds=10")
    with processes(Path.cwd(), run, run) as started:
        (_, _, first), (_, errors, second) = ends(started)
    assert (first != 0, second, "Traceback" in errors) == (True, 1, False), errors
    assert re.search(r"saving a checkpoint .* failed \(.*PERMISSION_DENIED.*, and step 2 stands", errors)
    committed = {key for key in gcs.keys("run/checkpoints") if "commit" in key}
    assert committed == {"2/commit_success.txt", "2/state/commit_success.txt"}


@pytest.mark.slow
def test_a_run_in_a_bucket_is_evaluated(gcs):
    models = "run", gcs.upload(Path("run"), "run")
    command = [sys.executable, *trainer("eval", *models, "--text", "book.txt", "--tokens", "32", "--output", "scores")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    local, stored = json.loads(Path("scores.json").read_text())["models"]
    assert stored["source"] == f"{models[1]} at step 2"
    assert stored["loss_by_position"] == local["loss_by_position"]


@pytest.mark.slow
def test_a_lora_run_keeps_its_base_in_the_bucket(gcs):
    jaxcp.train.run("run.yaml", ["output_dir=local", "lora.rank=2"])
    in_bucket = [f"output_dir={gcs / 'lora'}", "lora.rank=2", "checkpoint.keep=1"]
    jaxcp.train.run("run.yaml", [*in_bucket, "train.stop_after=2"])
    assert jaxcp.train.run("run.yaml", in_bucket) == ("finished", 4)
    copy = gcs.download("lora", Path("copy"))
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["4", "base"]
    assert column(read_metrics(copy), "loss") == column(read_metrics(Path("local")), "loss")
