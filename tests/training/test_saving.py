"""What a save checks and keeps, on a disk and in an emulated bucket."""

import errno
import fcntl
import os
import re
import shutil
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from orbax.checkpoint import v1 as orbax

from jaxcp._errors import InputError, RunError, UnreachableError
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Decoder
from jaxcp.runs import bucket as in_bucket
from jaxcp.runs.checkpoint import checkpoints_in, restore
from jaxcp.runs.checksums import checksum
from jaxcp.runs.config import CheckpointConfig
from jaxcp.runs.folder import claim
from jaxcp.runs.saver import Saver, save_base
from jaxcp.runs.source import on_host, open_source
from jaxcp.storage.files import (
    files_under,
    location,
    make_folder,
    read_json,
    remove_folder,
    replace_json,
    whole_or_nothing,
)
from jaxcp.train.step import State
from tests.buckets import DROP, give_up_at_once


def state_at(step):
    first, second = np.random.default_rng(step).standard_normal((2, 8, 4), np.float32)
    return jax.device_put(State({"first": first, "second": second}, {"count": np.int32(step)}))


def saver_in(folder, *hooks, **config):
    return Saver(folder, CheckpointConfig(**config), {"settings": {}}, *hooks)


def save(saver, *steps, **options):
    for step in steps:
        saver.save(step, state_at(step), **options)
    saver.wait()


def steps_in(folder):
    return [checkpoint.step for checkpoint in checkpoints_in(folder)]


def restored_step(folder):
    checkpoint, state, _ = restore(folder, state_at(0), lambda _: [], Hosts())
    jax.tree.map(np.testing.assert_array_equal, state, state_at(checkpoint.step))
    return checkpoint.step


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return tmp_path if request.param == "disk" else location(request.getfixturevalue("gcs") / "my run")


def test_the_newest_checkpoints_are_kept_across_starts(folder):
    save(saver_in(folder), 9, 10, 11)
    assert steps_in(folder) == [11, 10]
    saver = saver_in(folder, keep=1)
    save(saver, 11, 12, keep_all=True)
    assert steps_in(folder) == [12, 11, 10]
    save(saver, 13)
    assert [path.name for path in folder.iterdir()] == ["13"]
    assert restored_step(folder) == 13


@pytest.mark.parametrize(
    "moved",
    [
        lambda weights: weights | {"first": weights["first"][np.array([1, 0, *range(2, 8)])]},
        lambda weights: weights | {"second": weights["second"][:, ::-1]},
        lambda weights: {"first": weights["second"], "second": weights["first"]},
    ],
    ids=["rows", "columns", "arrays"],
)
def test_a_checkpoint_whose_values_changed_places_is_set_aside(folder, moved, capsys, monkeypatch):
    give_up_at_once(monkeypatch)  # the emulator fails gcsfs's first way to move a folder
    save(saver_in(folder), 1, 2)
    state, metadata = state_at(2), checkpoints_in(folder)[0].metadata()
    parts = state._replace(weights=moved(state.weights))._asdict()
    assert "checksums" not in metadata  # the plain sum, which could not tell
    remove_folder(folder / "2")
    orbax.save(str(folder / "2"), parts, custom_metadata=metadata)
    assert restored_step(folder) == 1
    assert "the checksum of its weights is wrong" in capsys.readouterr().out


def test_the_plain_checksum_of_an_old_run_is_verified(folder):
    old = Path(__file__).parent / "format_1/run"
    with whole_or_nothing(folder / "run") as new:
        shutil.copytree(old, new)
    shapes = on_host(Decoder.blank(open_source(str(old)).architecture).weights())
    open_source(str(folder / "run")).weights(shapes)
    metadata = read_json(path := folder / "run/checkpoints/2/_CHECKPOINT_METADATA")
    metadata["custom_metadata"]["checksums"]["weights"] += 1
    replace_json(path, metadata)
    with pytest.raises(InputError, match="the checksum of its weights is wrong"):
        open_source(str(folder / "run")).weights(shapes)


def test_the_checksums_are_the_same_on_the_host_and_on_any_mesh_and_never_change():
    array = np.arange(2 * 8 * 9002, dtype=np.float32).reshape(2, 8, 9002)  # a matrix is two chunks on the host

    def mixed(word):
        word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
        word = (word ^ word >> 13) * 0xC2B2AE35 % 2**32
        return word ^ word >> 16

    words = array.view(np.uint32).ravel().tolist()
    total = sum(mixed((word + index * 0x9E3779B1) % 2**32) for index, word in enumerate(words)) % 2**32
    mesh = jax.make_mesh((2, 4), ("a", "b"))
    sharded = [jax.device_put(array, NamedSharding(mesh, spec)) for spec in (P("a", "b"), P(None, "b", "a"))]
    for each in (array, np.asfortranarray(array), *sharded):
        assert checksum({"x": each}) == zlib.crc32(total.to_bytes(4, "little"))
        assert checksum({"x": each}, is_ordered=False) == sum(words) % 2**32


def test_what_a_killed_save_left_is_deleted_and_nothing_else(folder):
    with claim(str(folder), Hosts()) as run:
        save_base(run, state_at(0).weights, CheckpointConfig(), Hosts())
        save(saver_in(run.checkpoints), 1)
    unfinished = "7.orbax-checkpoint-tmp" if isinstance(folder, Path) else "7"
    for name in (unfinished, "3.damaged-1"):
        make_folder(run.checkpoints / name / "state")
        (run.checkpoints / name / "state/part").write_bytes(b"half")
    with claim(str(folder), Hosts()):
        save(saver_in(run.checkpoints), 2)
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["1", "2", "3.damaged-1", "base"]
    assert steps_in(run.checkpoints / "base") == [1]


def test_a_folder_that_cannot_rename_folders_is_refused_at_the_start(tmp_path, monkeypatch):
    usual = os.rename

    def as_a_mounted_bucket(old, new):
        if Path(old).is_dir() and any(Path(old).iterdir()):
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
        usual(old, new)

    monkeypatch.setattr(os, "rename", as_a_mounted_bucket)
    with pytest.raises(InputError, match=r"cannot be renamed .* gs:// URL"), claim(str(tmp_path), Hosts()):
        pass
    assert not any((tmp_path / "checkpoints").iterdir())


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_with_no_locks_gets_a_note_and_blocks_no_resume(tmp_path, monkeypatch, capsys, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", fail)
    with claim(str(tmp_path), Hosts()), claim(str(tmp_path), Hosts()):
        assert capsys.readouterr().out.count("a file system with no locks") == 2


def is_array_upload(method, path, step):
    return method == "POST" and re.search(rf"/{step}/state/ocdbt.process_\d/d/", path)


def test_a_save_may_outlast_the_default_of_orbax_and_the_limit_is_a_setting(gcs, monkeypatch):
    usual = orbax.options.AsyncOptions.__init__
    monkeypatch.setattr(orbax.options.AsyncOptions, "__init__", lambda self: usual(self, timeout_secs=1))
    folder, goes_on = location(gcs / "run"), threading.Event()
    gcs.fault = lambda *request: None if not is_array_upload(*request, r"\d") or goes_on.wait(60) else DROP
    threading.Timer(2, goes_on.set).start()
    save(saver_in(folder), 1)

    goes_on.clear()
    with pytest.raises(UnreachableError, match=r"more than checkpoint.timeout_seconds=1\), and step 1 stands. Raise"):
        save(saver_in(folder, keep=1, timeout_seconds=1), 2)
    goes_on.set()
    assert restored_step(folder) == 1


@pytest.mark.parametrize(
    ("lost_at", "fault", "kind"),
    [("state/_METADATA", DROP, UnreachableError), ("commit_success", 503, UnreachableError), ("/d/", 403, RunError)],
)
def test_a_bucket_lost_during_a_save_leaves_the_last_checkpoint_in_use(gcs, monkeypatch, lost_at, fault, kind):
    give_up_at_once(monkeypatch)
    with claim(gcs / "run", Hosts()) as run:
        save(saver := saver_in(folder := run.stored / "checkpoints", keep=1), 1)
        # gcsfs names a small upload in the request's body, so it is the look-up before the upload that fails.
        gcs.fault = lambda _, path: fault if re.search(f"checkpoints/2/.*{lost_at}", path) else None
        with pytest.raises(RunError, match=r"run/checkpoints failed .*, and step 1 stands") as failure:
            save(saver, 2)
        gcs.fault = None
    assert failure.type is kind
    assert restored_step(folder) == 1
    with claim(gcs / "run", Hosts()):
        assert not gcs.keys("run/checkpoints/2")
        save(saver_in(folder, keep=1), 2)
    assert steps_in(folder) == [2]


def test_a_fault_of_the_bucket_is_not_taken_for_damage_but_damage_is(gcs, monkeypatch):
    give_up_at_once(monkeypatch)
    save(saver_in(folder := location(gcs / "run")), 1, 2)
    for name, fault, kind in [("_CHECKPOINT_METADATA", 503, UnreachableError), ("state/.*d/", 403, InputError)]:
        gcs.fault = lambda _, path: fault if re.search(f"run/2/{name}.*alt=media", path) else None  # noqa: B023
        with pytest.raises(kind, match=r"cannot be reached|is refused"):
            restored_step(folder)
    gcs.fault = None
    assert restored_step(folder) == 2

    gcs.write("run/2/state/manifest.ocdbt", "cut")
    before = gcs.keys("run/2")
    assert restored_step(folder) == 1
    (aside,) = {key.partition("/")[0] for key in gcs.keys("run")} - {"1"}
    assert aside.startswith("2.damaged-") and gcs.keys(f"run/{aside}") == before


def test_a_live_lease_refuses_and_a_released_one_needs_no_wait(gcs, monkeypatch, capsys):
    monkeypatch.setattr(in_bucket, "RENEW_SECONDS", 0.05)
    with claim(gcs / "run", Hosts()) as first:
        with pytest.raises(InputError, match="is in use by another trainer"), claim(gcs / "run/", Hosts()):
            pass
        first.check_claim()
    capsys.readouterr()
    with claim(gcs / "run", Hosts()):
        assert not capsys.readouterr().out
    assert gcs.keys("run") == [".lock", "metrics.jsonl"]


def test_of_trainers_that_race_for_a_lease_one_wins(gcs, monkeypatch):
    all_have_looked, usual = threading.Barrier(3), in_bucket.Lease._write
    leases = [in_bucket.Lease(location(gcs / "run/.lock")) for _ in range(3)]
    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as pool:
        patch.setattr(in_bucket.Lease, "_write", lambda *arguments: (all_have_looked.wait(60), usual(*arguments))[1])
        failures = [future.exception() for future in [pool.submit(each.take) for each in leases]]
    for each in leases:
        each.release()
    assert sorted(type(failure).__name__ for failure in failures) == ["InputError", "InputError", "NoneType"]


def test_a_stalled_trainer_whose_lease_was_taken_over_commits_nothing(gcs, monkeypatch):
    monkeypatch.setattr(in_bucket, "RENEW_SECONDS", 3600)
    monkeypatch.setattr(in_bucket, "EXPIRY_SECONDS", 0)
    successor = in_bucket.Lease(location(gcs / "run/.lock"))
    with pytest.raises(RunError, match="another trainer has taken over"), claim(gcs / "run", Hosts()) as run:
        saver = saver_in(run.stored / "checkpoints", run.check_claim, lambda: (successor.take(), run.store_logs()))
        (run.logs / "metrics.jsonl").write_text("the stalled trainer's")
        save(saver, 1)
    successor.check()
    successor.release()
    assert not steps_in(run.stored / "checkpoints") and "metrics.jsonl" not in gcs.keys("run")


def test_logs_reach_the_bucket_between_saves_and_outlive_a_fault(gcs, monkeypatch):
    give_up_at_once(monkeypatch)
    monkeypatch.setattr(in_bucket, "UPLOAD_SECONDS", 0.02)
    gcs.write("run/metrics.jsonl", "old\n")
    with claim(gcs / "run", Hosts()) as run:
        failures = iter([503] * 10)
        gcs.fault = lambda method, _: next(failures, None) if method == "POST" else None
        with (run.logs / "metrics.jsonl").open("a") as file:
            file.write("new\n")
        deadline = time.monotonic() + 60
        while gcs.read("run/metrics.jsonl") != b"old\nnew\n":
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert not run.logs.exists()


def test_a_users_own_model_is_left_alone(folder):
    replace_json(folder / "model/config.json", {})
    with pytest.raises(InputError, match="holds 'model', a name that a run needs"), claim(str(folder), Hosts()):
        pass
    assert files_under(folder) == ["model/config.json"]


def test_another_programs_checkpoint_in_a_bucket_is_left_alone(gcs):
    gcs.write("run/checkpoints/500/pytorch_model.bin", b"precious")
    with (
        pytest.raises(InputError, match=r"holds pytorch_model\.bin, which is no part"),
        claim(str(gcs / "run"), Hosts()),
    ):
        pass
    assert any(key.endswith("500/pytorch_model.bin") for key in gcs.keys("run"))
