"""`train.remat=auto`: the policy that it starts with on a card, and the way down on devices said to be small."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

import jaxcp
from jaxcp._errors import RunError
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel.hardware import CARDS
from jaxcp.runs.saver import Saver
from jaxcp.tools.plan import stepper_for
from jaxcp.train import program, remat
from jaxcp.train.config import load_config
from jaxcp.train.loop import Loop
from jaxcp.train.program import StepProgram
from jaxcp.train.step import compiler_options
from tests.instruments.absent import absent_mesh
from tests.training.helpers import SIZES, column, read_metrics
from tests.training.test_hosts import SMALL, ends, processes, with_text

CONFIG = "configs/llama_cp4.yaml"
RUN = (
    "model.source=sizes.yaml",
    "data={files: book.txt, seq_len: 64, batch_size: 4}",
    "parallel.context=1",
    "train.steps=4",
    "optimizer={name: sgd, learning_rate: 0.1, warmup_steps: 0}",
    "checkpoint.every=2",
    "watch.tensorboard=false",
)
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1GiB."


def on_h100s(model, length, *overrides):
    config = load_config(CONFIG, [f"data={{seq_len: {length}, batch_size: 1}}", "parallel.context=1", *overrides])
    return stepper_for(config, read_architecture(f"models/{model}.yaml"), CARDS["h100"]).layout.execution.remat


def test_longer_rows_repeat_more_and_a_named_policy_stays():
    chosen = [on_h100s("llama3_2_1b", length) for length in (16_384, 32_768, 65_536, 2**22)]
    assert chosen == ["none", "products", "layer", "layer"]
    assert on_h100s("llama3_2_1b", 16_384, "train.remat=full") == "full"


@pytest.mark.parametrize(
    ("roomy", "tight"),
    [
        ("train.microbatches=4", "train.microbatches=1"),
        ("parallel.tokens_per_device=16384", "parallel.tokens_per_device=65536"),
        ("parallel={dynamic: true, tokens_per_device: 16384}", "parallel={dynamic: true, tokens_per_device: 65536}"),
        # A stage keeps the activations of all its microbatches.
        ("train.microbatches=4", "parallel.pipeline=2"),
    ],
)
def test_the_choice_follows_the_tokens_that_a_device_holds_at_once(roomy, tight):
    chosen = [on_h100s("llama3_2_1b", 16_384, "data.batch_size=4", each) for each in (roomy, tight)]
    assert chosen == ["none", "layer"]


def test_with_tiles_products_comes_first_since_none_would_repeat_them():
    chosen = [on_h100s("llama3_2_1b", length, "train.mlp_tile=4096") for length in (16_384, 49_152)]
    assert chosen == ["products", "none"]


def test_the_choice_follows_jaxs_part_of_the_card(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.35")
    assert on_h100s("llama3_2_1b", 16_384) == "layer"


def test_xla_repeats_no_work_of_its_own_where_the_products_are_kept():
    options = {name: compiler_options(absent_mesh("h100", 1), name) for name in ("none", "products", "layer", "full")}
    assert [name for name in options if "xla_disable_hlo_passes" in options[name]] == ["none", "products"]


class Devices:
    """Makes the CPU report a limit, and the arrays that a run has made. `auto` then always starts with `none`."""

    def __init__(self, monkeypatch, limit):
        self.limit = limit
        self.compiled = []  # the policy of each compile
        self.needs = {}  # the bytes of each policy's arguments and temporary arrays
        self._before = jax.live_arrays()
        compile_step = StepProgram._compile

        def recording(step, *arguments):
            compile_step(step, *arguments)
            analysis = step.compiled.memory_analysis()
            self.compiled.append(step._remat)
            self.needs[step._remat] = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes

        monkeypatch.setattr(StepProgram, "_compile", recording)
        monkeypatch.setattr(remat, "_ESTIMATED_SHARE", math.inf)
        for module in (remat, program):
            monkeypatch.setattr(module, "memory_stats", self._stats)

    def in_use(self):
        earlier = set(map(id, self._before))
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays() if id(x) not in earlier}.values())

    def _stats(self, mesh, name):
        return [self.limit if name == "bytes_limit" else self.in_use()]


def with_inputs(folder):
    sizes = SIZES | {"model_type": "llama", "intermediate_size": 256, "num_hidden_layers": 8}
    (folder / "sizes.yaml").write_text(yaml.safe_dump(sizes))
    return with_text(folder)


def losses_of(folder, *overrides, callbacks=()):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(with_inputs(folder))
        jaxcp.train.run(CONFIG, ["output_dir=run", *RUN, *overrides], callbacks)
    return column(read_metrics(folder / "run"), "loss")


def taken(capsys):
    return re.findall(r"so auto takes (\w+)", capsys.readouterr().out)


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """A run on a device for which every policy is too large. The last one is tried all the same."""
    with pytest.MonkeyPatch.context() as patch:
        devices = Devices(patch, limit=1)
        return devices, losses_of(tmp_path_factory.mktemp("cramped"))


def test_each_policy_is_compiled_once_and_none_offloads(cramped):
    devices, losses = cramped
    assert devices.compiled == ["none", "products", "layer", "full"]
    assert devices.needs["none"] > devices.needs["products"] > 1.2 * devices.needs["layer"]
    assert losses[-1] < losses[0]


def test_a_step_must_leave_a_margin_and_makes_room_for_a_callbacks_arrays(cramped, tmp_path, monkeypatch, capsys):
    needs = cramped[0].needs
    devices = Devices(monkeypatch, limit=1.02 * needs["none"])
    kept = []
    policies = []

    def keep_an_array(step):
        policies.append(devices.compiled[-1])
        if step.metrics["step"] == 2:  # `layer` then fits, though with no margin
            kept.append(jnp.zeros(int(0.98 * devices.limit - needs["layer"]), jnp.uint8))

    losses = losses_of(tmp_path, callbacks=[keep_an_array])
    assert policies == ["products", "products", "layer", "layer"]
    assert (devices.compiled, taken(capsys)) == (["none", "products", "layer"], ["products", "layer"])
    np.testing.assert_allclose(losses, cramped[1], rtol=1e-5)


def running_out(monkeypatch, steps):
    """Makes these steps fail, one after another. The first step overwrites its state before that."""
    usual_step = Loop._step

    def step(loop, compiled, state, ready, number):
        def failing(*arguments):
            if steps.pop(0) == 1:
                compiled(*arguments)
            raise jax.errors.JaxRuntimeError(OUT_OF_MEMORY)

        return usual_step(loop, failing if steps[:1] == [number] else compiled, state, ready, number)

    monkeypatch.setattr(Loop, "_step", step)


def test_after_a_step_has_run_out_the_run_goes_on_from_its_start_or_its_checkpoint(
    cramped, tmp_path, monkeypatch, capsys
):
    devices = Devices(monkeypatch, limit=2**40)
    running_out(monkeypatch, [1, 4])
    start_saving = Saver.save

    def save_and_wait(saver, *arguments):
        """A save holds a copy of the state for as long as it is being written."""
        start_saving(saver, *arguments)
        saver.wait()

    monkeypatch.setattr(Saver, "save", save_and_wait)
    seen = []
    losses = losses_of(tmp_path, callbacks=[lambda step: seen.append((step.metrics["step"], devices.in_use()))])
    steps, in_use = zip(*seen, strict=True)
    assert (steps, taken(capsys)) == ((1, 2, 3, 3, 4), ["products", "layer"])
    assert max(in_use) < 1.1 * min(in_use)  # no earlier state is left on the device
    np.testing.assert_allclose(losses, cramped[1], rtol=1e-5)


@pytest.mark.exhaustive
def test_a_frozen_base_and_dynamic_groups_come_through_a_step_that_has_run_out(tmp_path_factory, monkeypatch, capsys):
    settings = "lora={rank: 2}", "parallel={context: 2, dynamic: true, tokens_per_device: 64}"
    expected = losses_of(tmp_path_factory.mktemp("named"), *settings, "train.remat=layer")
    monkeypatch.setattr(remat, "memory_stats", lambda *_: [2**40])
    monkeypatch.setattr(program, "memory_stats", lambda *_: [0])
    running_out(monkeypatch, [1, 4])
    losses = losses_of(tmp_path_factory.mktemp("auto"), *settings)
    assert taken(capsys) == ["products", "layer"]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_a_compile_that_runs_out_leads_on_until_no_policy_is_left(tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise jax.errors.JaxRuntimeError(OUT_OF_MEMORY)

    Devices(monkeypatch, limit=2**40)
    monkeypatch.setattr(StepProgram, "_compile", fail)
    with pytest.raises(RunError, match=r"Out of memory .* set train\.remat=offload,"):
        losses_of(tmp_path)
    assert taken(capsys) == ["products", "layer", "full"]
    with pytest.raises(RunError, match=r"Out of memory .* set train\.remat=auto,"):
        losses_of(tmp_path, "train.remat=none")
    assert taken(capsys) == []


def test_a_block_that_cannot_be_allocated_is_found_before_the_step(tmp_path, monkeypatch, capsys):
    """The devices report room for a petabyte, which no machine gives."""

    def compile_step(step, *_):
        if step._remat != "none":
            raise RunError("enough")
        step._temporary = 2**50

    Devices(monkeypatch, limit=2**60)
    monkeypatch.setattr(StepProgram, "_compile", compile_step)
    with pytest.raises(RunError, match="enough"):
        losses_of(tmp_path)
    assert re.search(r"does not fit with remat none \(Out of memory.*takes products", capsys.readouterr().out)


RUNNING_OUT = """
import sys, jax
from jaxcp.cli import app
from jaxcp.train import program, remat
from jaxcp.runs.saver import Saver
from jaxcp.train.loop import Loop

is_second, usual_step = sys.argv[-1].endswith("1}"), Loop._step

def memory_stats(mesh, name):
    # The second process has less memory, and the first time that it looks, all of that is in use.
    global is_full
    if name == "bytes_limit":
        return [2**30 if is_second else 2**31]
    was_full, is_full = is_full, False
    return [2**30 * was_full]

def step(loop, compiled, state, ready, number):
    def failing(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1GiB.")
    fails = number == 1 if loop.programs.of(1)._remat == "products" else number == 3 and is_second
    return usual_step(loop, failing if fails else compiled, state, ready, number)

is_full, remat.memory_stats, program.memory_stats, Loop._step = is_second, memory_stats, memory_stats, step
app()
"""


@pytest.mark.slow
def test_two_processes_take_each_policy_together_and_one_that_runs_out_alone_ends_the_job(tmp_path):
    settings = "parallel.context=2", "distributed.heartbeat_seconds=20", "data.held_out=null"
    command = "-c", RUNNING_OUT, "train", "--config", CONFIG, *SMALL, *settings
    with processes(with_text(tmp_path), command, command) as started:
        (output, _, first_code), (_, errors, second_code) = ends(started)
    assert re.search(r"remat:    none, chosen by auto; .* of 1\.0 GiB", output)
    assert re.findall(r"so auto takes (\w+)", output) == ["products", "layer"]
    assert column(read_metrics(tmp_path / "run"), "step") == [1, 2]
    assert "set train.remat=full, and start all processes again" in errors
    assert (first_code != 0, second_code != 0) == (True, True)
