"""`train.dtype=auto`. Where a run is said to be on an H100, only the choice of its type sees that card."""

import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import jaxcp.train
from jaxcp.cli import app
from jaxcp.parallel.hardware import CARDS, CPU, DeviceStandIn
from jaxcp.runs.checkpoint import checkpoints_in
from jaxcp.train import inputs, start
from jaxcp.train.config import load_config, with_dtype_for
from tests.cases import cpu_mesh
from tests.instruments.absent import absent_mesh
from tests.training.helpers import column, make_stepper, read_metrics

FLOAT32_RUN = Path(__file__).parent / "format_1"  # its run.yaml names no type, and its run stands at step 2 of 4
H100 = CARDS["h100"].device


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FLOAT32_RUN, tmp_path / "here"))


@contextlib.contextmanager
def on_an_h100():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "with_dtype_of_run", lambda config, _: inputs.with_dtype_of_run(config, H100))
        yield


def newest_metadata(run):
    return checkpoints_in(Path(run, "checkpoints"))[0].metadata()


def stored_dtypes(run):
    metadata = newest_metadata(run)
    return {metadata["settings"]["train.dtype"], metadata["config"]["train"]["dtype"]}


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        (CPU.device, "float32"),
        (DeviceStandIn("gpu", "Tesla V100-SXM2-32GB", "7.0"), "float32"),
        (DeviceStandIn("gpu", "Tesla T4", "7.5"), "float32"),
        (CARDS["a100"].device, "bfloat16"),
        (H100, "bfloat16"),
        (DeviceStandIn("gpu", "AMD Instinct MI300X", "gfx942"), "bfloat16"),
        (DeviceStandIn("tpu", "TPU v5", None), "bfloat16"),
    ],
)
def test_auto_follows_the_device_and_a_named_type_stays(device, dtype):
    for given, expected in {"auto": dtype, "float32": "float32", "bfloat16": "bfloat16"}.items():
        config = load_config("run.yaml", [f"train.dtype={given}"])
        assert with_dtype_for(config, device).train.dtype == expected


def test_a_trainer_takes_the_type_of_its_mesh():
    on_cpus, _ = make_stepper()
    on_h100s, _ = make_stepper(devices=list(absent_mesh("h100", 4).devices))
    assert (on_cpus.model.dtype, on_h100s.model.dtype) == ("float32", "bfloat16")


def test_a_run_begun_in_bfloat16_resumes_in_it_on_a_cpu(capsys):
    with on_an_h100():
        jaxcp.train.run("run.yaml", ["output_dir=new", "checkpoint.every=2"])
    unbroken = read_metrics(Path("new"))
    checksums = newest_metadata("new")["ordered_checksums"]
    shutil.rmtree("new/checkpoints/4")
    capsys.readouterr()

    jaxcp.train.run("run.yaml", ["output_dir=new"])
    output = capsys.readouterr().out
    assert "layers, bfloat16\n" in output and "resuming from step 2\n" in output
    assert column(read_metrics(Path("new")), "loss") == column(unbroken, "loss")
    assert newest_metadata("new")["ordered_checksums"] == checksums
    assert stored_dtypes("new") == {"bfloat16"}


def test_a_run_begun_in_float32_resumes_in_it_on_an_h100_and_refuses_another_type(capsys):
    with on_an_h100():
        with pytest.raises(ValueError, match=r"holds another run: train.dtype='bfloat16' \(was 'float32'\)"):
            jaxcp.train.run("run.yaml", ["train.dtype=bfloat16"])
        capsys.readouterr()
        assert jaxcp.train.run("run.yaml") == ("finished", 4)
    output = capsys.readouterr().out
    assert "layers, float32\n" in output and "resuming from step 2\n" in output
    assert "note: the type is float32, as in the run in run. A run in a new output_dir would take bfloat16." in output
    assert stored_dtypes("run") == {"float32"}


def test_a_process_takes_the_type_that_process_0_finds():
    hosts = SimpleNamespace(together=contextlib.nullcontext, exchange=lambda local: ["bfloat16", local])
    config = load_config("run.yaml", ["output_dir=new"])
    assert start.with_one_dtype(config, cpu_mesh(1), hosts).train.dtype == "bfloat16"


def test_a_plan_is_for_the_type_that_the_run_would_take_on_that_card():
    def planned(*overrides):
        arguments = ["plan", "--config", "run.yaml", "--gpu", "h100", "--devices", "1", "--json", *overrides]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    new, resumed = planned("output_dir=new"), planned()
    assert (new["dtype"], resumed["dtype"]) == ("bfloat16", "float32")
    assert (new["kernel"], resumed["kernel"]) == ("mosaic_fused", "pallas")
    assert new["layouts"] == planned("train.dtype=bfloat16")["layouts"] != resumed["layouts"]
