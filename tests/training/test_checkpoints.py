"""Checkpoints on any mesh, damaged ones, and the run of format 1 that every later version must open."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcp
from jaxcp._errors import InputError
from jaxcp.distributed.hosts import Hosts
from jaxcp.runs.checkpoint import Checkpoint, checkpoints_in, restore
from jaxcp.runs.config import CheckpointConfig
from jaxcp.runs.export import export
from jaxcp.runs.saver import Saver
from tests.training.helpers import column, make_stepper, read_metrics

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Steps 1 and 2, of random numbers, from a mesh of 8."""
    stepper, _ = make_stepper("parallel={fsdp: 2, context: 4}")
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("saved")
    state = jax.tree.map(lambda x: (100 * rng.standard_normal(x.shape)).astype(x.dtype), stepper.abstract_state)
    saver = Saver(folder, CheckpointConfig(), metadata={"settings": {}})
    for step in (1, 2):
        saver.save(step, jax.device_put(state, jax.tree.map(lambda x: x.sharding, stepper.abstract_state)))
    saver.wait()
    return folder, state


def restored(folder, parallel="{context: 1}"):
    return restore(folder, make_stepper(f"parallel={parallel}")[0].abstract_state, lambda _: [], Hosts())


@pytest.mark.parametrize("parallel", ["{context: 8}", "{context: 1}", "{pipeline: 2, tensor: 2, context: 2}"])
def test_a_checkpoint_opens_on_any_mesh(saved, parallel):
    jax.tree.map(np.testing.assert_array_equal, restored(saved[0], parallel).state, saved[1])


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_byte(folder):
    content = bytearray((path := largest_file(folder)).read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        lambda folder: largest_file(folder).write_bytes(b"cut"),
        lambda folder: (folder / "_CHECKPOINT_METADATA").write_text("{"),
        lambda folder: shutil.rmtree(folder / "state"),
    ],
    ids=["a flipped bit", "a truncated file", "its metadata", "its arrays"],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(saved, tmp_path, capsys, damage):
    folder = shutil.copytree(saved[0], tmp_path / "checkpoints")
    damage(folder / "2")
    checkpoint, state, _ = restored(folder)
    jax.tree.map(np.testing.assert_array_equal, state, saved[1])
    (aside,) = folder.glob("2.damaged-*")
    assert checkpoint.step == 1
    assert f"so it is now {aside}, and step 1 is used" in capsys.readouterr().out

    damage(folder / "1")
    with pytest.raises(InputError, match=r"checkpoints/1 cannot be read .* no earlier one can"):
        restored(folder)
    assert checkpoints_in(folder) == [Checkpoint(folder / "1")]


def test_a_run_of_format_1_exports_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    export("run", "exported")
    logits = jaxcp.hf.load("exported")(np.array([[*b"1 and 1"]]))
    np.testing.assert_allclose(logits[0, -1, [32, 49]], [0.765826, 2.587132], atol=1e-5)  # from transformers
    assert Checkpoint(Path("run/checkpoints/2")).metadata()["config"]["optimizer"]["learning_rate"] == 0.05
    assert jaxcp.train.run("run.yaml") == ("finished", 4)
    assert column(read_metrics(Path("run")), "loss")[2:] == pytest.approx(
        [5.19518, 5.04324], abs=1e-5
    )  # of an unbroken run
