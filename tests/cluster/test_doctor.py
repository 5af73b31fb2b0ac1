"""`jaxcp doctor`, `jaxcp bench`, and what `auto` makes of a tuning file."""

import json
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from jaxcp.attn.kernels.backend import ALIBI, Needs, Setting, Settings, settings_from
from jaxcp.attn.kernels.registry import choose_kernel
from jaxcp.attn.kernels.xla import XlaKernel
from jaxcp.cli import app
from jaxcp.kernels import tuning
from jaxcp.tools import bench, doctor, trial
from jaxcp.tools.timing import MASKS, BenchmarkMask

H100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3", compute_capability="9.0")
NEEDS, PROBLEM = Needs("bfloat16", 128, 128), "bfloat16 128/128"
TILES = Settings(*[Setting(128, 64, 8, 2)] * 3)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    tuning.read_tuning.cache_clear()
    yield
    tuning.read_tuning.cache_clear()


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def pallas_won():
    timed = {"mosaic": 2.0, "pallas": 1.0, "mosaic_fused": 1.5}
    tuning.record(H100.device_kind, PROBLEM, {name: tuning.Timed(TILES, time) for name, time in timed.items()})
    return tuning.path_for(H100.device_kind)


def test_auto_leaves_its_default_only_for_a_kernel_that_passed_and_won():
    assert choose_kernel("auto", H100, NEEDS).name == "mosaic_fused"
    pallas_won()
    assert ((won := choose_kernel("auto", H100, NEEDS)).name, won.settings) == ("pallas", TILES)
    assert choose_kernel("mosaic_fused", H100, NEEDS).settings == TILES
    kernels = [choose_kernel("auto", H100, NEEDS._replace(**change)) for change in ({"dim": 64}, {"dtype": "float16"})]
    kernels.append(choose_kernel("auto", SimpleNamespace(**vars(H100) | {"device_kind": "NVIDIA H200"}), NEEDS))
    kernels.append(choose_kernel("mosaic", H100, NEEDS._replace(options=(ALIBI,))))
    assert [(kernel.name, kernel.settings) for kernel in kernels] == [("mosaic_fused", None)] * 3 + [("mosaic", None)]


def test_determinism_overrules_a_tuning_that_the_fused_kernel_won(monkeypatch):
    timed = {"mosaic_fused": tuning.Timed(TILES, 1.0), "pallas": tuning.Timed(TILES, 2.0)}
    tuning.record(H100.device_kind, PROBLEM, timed)
    assert choose_kernel("auto", H100, NEEDS).name == "mosaic_fused"
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert choose_kernel("auto", H100, NEEDS).name == "pallas"


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        (lambda text: text.replace(f'"jax": "{jax.__version__}"', '"jax": "0.9.0"'), "was made with jax 0.9.0"),
        (lambda text: text.replace("128,", "256,"), "is damaged"),
        (lambda text: text[:100], "line"),
        (lambda text: '{"entries": 3}', "is damaged"),
        (lambda text: "", "line 1"),
    ],
    ids=["stale", "edited", "cut short", "other keys", "empty"],
)
def test_a_stale_or_damaged_file_is_ignored_with_a_notice_and_can_be_written_anew(change, notice):
    path = pallas_won()
    path.write_text(change(path.read_text()))
    with pytest.warns(UserWarning, match=f"{notice}.*so it is ignored"):
        assert choose_kernel("auto", H100, NEEDS).name == "mosaic_fused"
    pallas_won()
    assert choose_kernel("auto", H100, NEEDS).name == "pallas"


def test_several_processes_take_a_tuning_only_once_they_agree_on_it(monkeypatch):
    pallas_won()
    monkeypatch.setattr(tuning, "coordination_client", lambda: (None, 0, 2))
    monkeypatch.setattr(tuning, "_agreed", {})
    assert choose_kernel("auto", H100, NEEDS).name == "mosaic_fused"
    for other, name in [(lambda own: own, "pallas"), (lambda own: "{}", "mosaic_fused")]:
        tuning.agree(H100.device_kind, lambda own, other=other: [own, other(own)])
        assert choose_kernel("auto", H100, NEEDS).name == name


def test_tuning_keeps_the_fastest_tiles_that_passed(monkeypatch):
    """The trials are made up: larger steps and stores by TMA are faster, a larger forward step is wrong, and
    `xla` and `mosaic_fused` hang."""

    def made_up(task, _, name=None, settings=None, **others):
        if task == "survey":
            return {"device": ["gpu", H100.device_kind, "9.0"], "count": 1, "runtime": "", "memory": 0}
        if task in ("grouped", "delta_rule", "decode"):
            return {"error": 0.0}
        if name in ("xla", "mosaic_fused"):
            raise trial.TrialError("no answer in 300 s")
        settings = settings or TILES
        if settings.forward.block_other > 64:
            return {"error": 1.0}
        return {
            "error": 0.0,
            "settings": settings,
            "seconds": len(name[name == "mosaic" :]) / sum(x.block_other + 8 * x.stores_by_tma for x in settings),
        }

    monkeypatch.setattr(doctor, "in_a_subprocess", made_up)
    monkeypatch.setattr("jaxcp.attn.kernels.triton.obstacle_to_jax_triton", lambda: "is left out")
    result = run("doctor", "--tune")
    assert (result.exit_code, "mosaic_fused FAILED: no answer" in result.output) == (1, True)
    assert "experts:  pallas; passed" in result.output
    assert "deltanet: mosaic; passed" in result.output
    assert "decoding: mosaic; passed" in result.output
    assert "auto takes mosaic\n" in result.output
    kernel = choose_kernel("auto", H100, NEEDS)
    assert (kernel.name, [setting.block_other for setting in kernel.settings]) == ("mosaic", [64, 128, 128])
    assert all(setting.stores_by_tma for setting in kernel.settings)
    assert list(tuning.read_tuning(H100.device_kind)[PROBLEM]) == ["mosaic", "pallas"]


def test_a_trial_sees_a_wrong_kernel_and_does_not_time_it(monkeypatch):
    class Wrong(XlaKernel):
        def backward(self, queries, keys, bwd, *rest):
            return super().backward(queries, keys, bwd._replace(delta=0 * bwd.delta), *rest)

    monkeypatch.setattr(trial, "make_kernel", lambda *_: Wrong())
    found = trial.kernel("xla", ["float32", 8, 8], None, is_timed=True)
    assert (found["error"] > 0.05, "seconds" in found) == (True, False)


def test_a_process_that_hangs_or_fails_is_reported():
    with pytest.raises(trial.TrialError, match=r"no answer in 0\.05 s"):
        trial.in_a_subprocess("ring", 0.05)
    with pytest.raises(trial.TrialError, match="exit code 1: TypeError"):
        trial.in_a_subprocess("kernel", 300)


@pytest.mark.slow
def test_the_doctor_checks_and_tunes_this_machine(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    result = run("doctor", "--tune", "--dims", "16/8", "--dtype", "float32")
    assert result.exit_code == 0, result.output
    for line in (
        "2 x cpu",
        "sequence=2; passed",
        "xla          passed",
        "pallas       passed",
        "mosaic       not tried",
        "auto takes xla",
    ):
        assert line in result.output
    tile = settings_from(tuning.read_tuning("cpu")["float32 16/8"]["xla"]).key_gradients.block_own
    assert choose_kernel("auto", jax.devices()[0], Needs("float32", 16, 8)) == XlaKernel(tile)


def test_a_cuda_plugin_that_gives_no_device_is_reported(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(doctor._Checkup, "examine", lambda *_: None)
    result = run("doctor")
    assert (result.exit_code, "cuda:     FAILED" in result.output) == (1, True), result.output


@pytest.mark.parametrize("mask", MASKS)
def test_only_visible_pairs_count(mask):
    pattern = BenchmarkMask.named(mask, 100)
    assert pattern.visible_pairs(100) == (pattern.dense(100).sum() if pattern.is_causal else 100**2)


SMALL = "bench", "--quick", "--lengths", "65", "--heads", "2", "--dim", "8"


@pytest.mark.slow
def test_the_bench_writes_its_table_its_json_and_its_plot(tmp_path):
    result = run(*SMALL, "--masks", "window", "--devices", "2")
    assert result.exit_code == 0, result.output
    results = {each["name"]: each for each in json.loads((tmp_path / "bench.json").read_text())["results"]}
    assert list(results) == ["xla", "PyTorch", "one device", "ring", "all_gather", "ulysses", "halo"]
    ring, pairs = results["ring"], np.minimum(np.arange(65) + 1, 9).sum()
    assert ring["tflops"] * ring["seconds"] == pytest.approx(14 * 2 * 8 * pairs / 1e12)
    assert ring["scaling_efficiency"] == pytest.approx(results["one device"]["seconds"] / ring["seconds"] / 2)
    assert ("strategy halo" in result.output, ring["temporary_bytes"] > 0) == (True, True)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_the_bench_gives_no_time_to_what_is_wrong(monkeypatch):
    monkeypatch.setattr(bench.timing, "peer_call", lambda name, pattern, inputs: lambda: (inputs[3], *inputs[:3]))
    result = run(*SMALL, "--masks", "causal", "--devices", "1")
    assert (result.exit_code, "kernel PyTorch: its error is" in result.output) == (1, True)


@pytest.mark.slow
def test_the_bench_needs_only_jax_and_numpy():
    absent = "flax", "matplotlib", "optax", "pydantic", "rich", "torch", "typer", "yaml"
    code = (
        f"import sys; sys.modules |= dict.fromkeys({absent}); from jaxcp.tools.bench import BenchSettings, bench;"
        "bench(BenchSettings([32], ['packed'], 2, 1, 8, devices=1, quick=True), 'bare', False)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "kernel jax.nn  " in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--kernels", "mosaic"], "'mosaic', which needs an NVIDIA GPU"),
        (["bench", "--masks", "casual"], "'casual', which is not a mask"),
        (["bench", "--heads", "6", "--key-heads", "4"], "use one of [1, 2, 3, 6]"),
        (["bench", "--devices", "99"], "is more than the 16 here"),
        (["doctor", "--dims", "64/64/64"], "try 64,192/128"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, message in result.output) == (2, True), result.output
