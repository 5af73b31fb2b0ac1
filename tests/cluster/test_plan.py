"""`jaxcp plan`, and the trainer's options for XLA."""

import json
import re

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options
from typer.testing import CliRunner

from jaxcp.cli import app
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel.hardware import CARDS
from jaxcp.tools.plan import stepper_for
from jaxcp.train.config import load_config
from jaxcp.train.remat import usable_gib
from jaxcp.train.step import compiler_options
from tests.cases import cpu_mesh
from tests.instruments.absent import absent_mesh
from tests.instruments.step_memory import estimated_and_compiled

LLAMA = "configs/llama3_8b_128k.yaml", "model.source=models/llama3_8b.yaml"


def plan(devices, *more, config=LLAMA):
    arguments = ["plan", "--config", *config, "--gpu", "h100", "--devices", str(devices), *more]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_layouts_are_ranked_fit_and_can_be_pasted():
    given = "data.batch_size=4", "parallel={context: auto, strategy: hierarchical, ulysses_size: 8}"
    found = json.loads(plan(16, *given, "--json", "--top", "99").stdout)
    seconds = [layout["estimated_seconds"] for layout in found["layouts"]]
    assert (seconds == sorted(seconds), len(seconds) > 5) == (True, True)
    # The step's FLOPs, at the rates that the estimate takes.
    tokens = 4 * 131_072
    assert 1 < seconds[0] / (tokens * (6 * 7.5e9 / 750e12 + 6 * 32 * 4096 * 131_072 / 445e12) / 16) < 1.2
    for layout in found["layouts"]:
        assert layout["estimated_memory_bytes"] < found["usable_gib"] * 2**30
        config = load_config(LLAMA[0], [*given, *layout["overrides"]])
        assert config.parallel.given == layout["parallel"]
        stepper = stepper_for(config, read_architecture("models/llama3_8b.yaml"), CARDS["h100"])
        assert stepper.layout.microbatches == layout["train"]["microbatches"]
        assert stepper.layout.execution.remat == layout["train"]["remat"]


def test_the_table_says_that_its_times_are_estimates():
    output = plan(8).output
    assert "Times are estimates, not measured" in output
    assert "1: the config as it is" in output


def test_if_nothing_fits_it_says_how_many_devices_would():
    result = plan(1)
    (needed,) = re.findall(r"no layout fits 1 x h100.*; (\d+) devices would", result.output)
    assert (result.exit_code, plan(needed).exit_code, plan(int(needed) // 2).exit_code) == (2, 0, 2)


def test_if_nothing_fits_it_says_which_row_would():
    (longest,) = re.findall(r"these take rows of up to data.seq_len=(\d+)", plan(8, "data.seq_len=33554432").output)
    codes = [plan(8, f"data.seq_len={length}").exit_code for length in (longest, int(longest) * 17 // 16)]
    assert codes == [0, 2]


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [("", "", 0.75), ("0.9", "", 0.9), ("", "0.8", 0.8), ("0.9", "0.9", "are both set"), ("90%", "", "be a fraction")],
)
def test_jaxs_part_of_a_card_is_read_under_both_names(monkeypatch, new, old, expected):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", new)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", old)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            usable_gib(CARDS["h100"])
        with pytest.raises(ValueError, match=r"specified together|could not convert"):
            generate_pjrt_gpu_plugin_options()
    else:
        assert usable_gib(CARDS["h100"]) == 79 * expected
        assert generate_pjrt_gpu_plugin_options().get("memory_fraction", 0.75) == expected


def test_the_longest_row_depends_on_the_hosts_memory(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.92")
    roomy, tight = (json.loads(plan(8, "--longest", "--json", "--host-memory", x).stdout) for x in ("2048", "1024"))
    # The layers' inputs take 256 GiB for each million tokens and a save 90 GiB. They may fill 90% of the host.
    assert (roomy["longest_row"] >= 6 * 2**20, tight["longest_row"]) == (True, 3.125 * 2**20)
    best = roomy["layouts"][0]
    train = load_config(LLAMA[0], best["overrides"]).train
    assert (train.remat, bool(train.head_tile and train.mlp_tile)) == ("offload_inputs", True)
    assert f"data.seq_len={roomy['longest_row']}" in best["overrides"] and best["estimated_host_bytes"] <= 231 * 2**30


def test_a_further_way_to_save_memory_is_taken_if_attention_then_runs_only_once(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    given = "data.seq_len=2097152", "--host-memory", "2048", "--json"
    assert json.loads(plan(4, *given).stdout)["layouts"][0]["train"]["remat"] == "offload"


def test_an_unknown_card_and_a_kernel_that_it_lacks_are_refused():
    assert "mosaic_fused needs a Hopper GPU" in plan(8, "--gpu", "a100", "train.implementation=mosaic_fused").output
    assert "--gpu='v100' is not a known card; use one of a100" in plan(8, "--gpu", "v100").output


@pytest.mark.slow
def test_compiling_confirms_the_memory():
    given = "data.seq_len=32768", "model.source=models/llama3_2_1b.yaml", "model.rope_scaling=null"
    (layout,) = json.loads(plan(1, *given, "--json", "--compile", "--top", "1").stdout)["layouts"]
    assert layout["estimated_memory_bytes"] == pytest.approx(layout["compiled_memory_bytes"], rel=0.15)


@pytest.mark.exhaustive
def test_the_memory_of_a_layout_that_was_not_fitted_to():
    estimated, compiled = estimated_and_compiled("llama2_13b", 16_384, 32, "fsdp: 16", "microbatches: 2")
    assert estimated.state == pytest.approx(compiled.state, rel=0.001)
    assert estimated.gib == pytest.approx(compiled.gib, rel=0.15)


def test_the_trainers_options_for_xla_give_way_to_the_users(monkeypatch, tmp_path):
    mesh, name = absent_mesh("a100", 2), "xla_gpu_enable_latency_hiding_scheduler"
    assert (compiler_options(mesh), compiler_options(cpu_mesh(2))) == ({name: True}, {})
    (file := tmp_path / "flags").write_text(own := f"--xla_dump_to=here --{name}=false")
    for flags in (own, str(file)):
        monkeypatch.setenv("XLA_FLAGS", flags)
        assert compiler_options(mesh) == {}
