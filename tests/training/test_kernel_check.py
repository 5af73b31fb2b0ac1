"""The choice and the check of a GPU's kernels before a run. The H100s are absent, and stand-ins run on the CPU."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from types import SimpleNamespace

import jax
import pytest
from typer.testing import CliRunner

from jaxcp._errors import InputError, RunError
from jaxcp.attn.kernels.pallas.launch import PallasKernel
from jaxcp.attn.kernels.registry import ATTENTION
from jaxcp.attn.kernels.xla import XlaKernel
from jaxcp.cli import app
from jaxcp.distributed.hosts import Hosts
from jaxcp.kernels.operation import Operation, Replicas
from jaxcp.models.execution import Execution
from jaxcp.models.families.gemma import Gemma2
from jaxcp.models.families.gemma4 import Gemma4
from jaxcp.models.families.llama import Llama
from jaxcp.models.families.llama4 import Llama4
from jaxcp.models.families.mistral import Mistral, Mixtral
from jaxcp.models.parsing import read_architecture
from jaxcp.ops import grouped_matmul
from jaxcp.ops.delta_rule import xla
from jaxcp.ops.delta_rule.registry import DELTA_RULE
from jaxcp.parallel.hardware import CARDS
from jaxcp.parallel.kernels import DELTANET, Kernels, choose_kernels
from jaxcp.tools import plan
from jaxcp.train import kernel_check, start
from jaxcp.train.config import load_config
from jaxcp.train.kernel_check import checked_kernels
from tests.attention.adding_kernel import AddingKernel
from tests.instruments.absent import absent_mesh
from tests.training.helpers import SIZES, make_stepper, read_metrics

H100 = CARDS["h100"].device
TREES = "data.share_prefixes=true"
TWO_KINDS = {"head_dim": 16, "sliding_window": 4096, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = Gemma4(**SIZES, **TWO_KINDS, global_head_dim=32, hidden_size_per_layer_input=0)
LLAMA4 = Llama4(**SIZES, head_dim=8, attention_chunk_size=8192, no_rope_layers=[1, 0], moe_layers=[])


def test_each_kind_of_layer_gets_the_best_kernel_that_serves_it():
    gemma = read_architecture("models/gemma4_26b_a4b.yaml")
    kernels = choose_kernels(gemma, H100, "bfloat16", Execution())
    assert [choice.name for choice in kernels.choices] == ["mosaic", "mosaic", "pallas"]
    narrower = gemma.changed(head_dim=128)
    mixed = choose_kernels(narrower, H100, "bfloat16", Execution())
    assert mixed.describe() == "mosaic_fused for sliding_attention; mosaic for full_attention; pallas for the experts"
    assert {kernels} == {choose_kernels(gemma, H100, "bfloat16", Execution())}
    assert choose_kernels(gemma, H100, "bfloat16", Execution(implementation="xla")).grouped is None
    with pytest.raises(InputError, match="implementation=mosaic_fused takes head dims up to 128, not 512"):
        choose_kernels(narrower, H100, "bfloat16", Execution(implementation="mosaic_fused"))


def test_only_chunked_layers_need_ranges_and_replicas_need_a_deterministic_kernel():
    kernels = choose_kernels(LLAMA4, H100, "bfloat16", Execution(), replicas=Replicas(("model",)))
    found = {choice.part: (choice.name, bool(choice.call.options)) for choice in kernels.choices}
    assert found == {"chunked_attention": ("mosaic", True), "full_attention": ("mosaic", False)}


@dataclass(frozen=True)
class Faulty:
    fault: str | None = None
    name: str = ""
    interpret: bool = False

    def forward(self, queries, keys, scoring, running=None):
        if self.fault == "crashes":
            raise ValueError("ptxas exited\nwith a long story")
        if self.fault == "crosses documents":
            queries, keys = (
                x._replace(labels=x.labels._replace(segment=0 * x.labels.token_index)) for x in (queries, keys)
            )
        if self.fault == "ignores ranges":
            keys = keys._replace(labels=keys.labels._replace(stop=None))
        if self.fault == "ignores chunks":
            queries = queries._replace(labels=queries.labels._replace(start=None))
        if self.fault == "ignores the window":
            scoring = replace(scoring, mask=replace(scoring.mask, left=None))
        if self.fault == "loses a few keys":
            is_lost = (keys.labels.token_index >= 680) & (keys.labels.token_index < 700)
            keys = keys._replace(v=jax.numpy.where(is_lost[..., None, None], 0, keys.v))
        return XlaKernel().forward(queries, keys, scoring, running)

    def backward(self, queries, keys, bwd, scoring, running=None):
        if self.fault == "forgets the running dq" and running is not None:
            running = 0 * running
        return XlaKernel().backward(queries, keys, bwd, scoring, running)


class ForgetsTheSums(AddingKernel):
    """It is right in a call that stands alone, and wrong only where a ring asks it to add."""

    name = "mosaic_fused"

    def accumulate(self, queries, keys, bwd, scoring, dq, sums):
        return super().accumulate(queries, keys, bwd, scoring, dq, sums)[0], sums


@dataclass(frozen=True, eq=False)
class Recording(XlaKernel):
    """It notes everything about a call that a GPU kernel compiles other code for."""

    name = "mosaic_fused"
    calls: set = field(default_factory=set)
    __eq__, __hash__ = object.__eq__, object.__hash__

    def forward(self, queries, keys, scoring, running=None):
        group = queries.q.shape[2] // keys.k.shape[2]
        labels = jax.tree.structure((queries.labels, keys.labels))
        self.calls.add((scoring, group, labels, queries.q.dtype, keys.k.shape[-1], keys.v.shape[-1]))
        return XlaKernel().forward(queries, keys, scoring, running)

    def backward(self, *arguments):
        return XlaKernel().backward(*arguments)


@pytest.fixture
def kernels(monkeypatch):
    """Attention's stand-ins, by name. Any other is sound, and the grouped products are interpreted."""
    if not any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        pytest.skip("an absent GPU needs JAX's CUDA plugin, which exists only for Linux")
    stand_ins = {}

    def make(operation, name, device, call, real=Operation.make):
        if name == "xla":
            return real(operation, name, device, call)
        if operation is not ATTENTION:
            return replace(real(operation, name, device, call), interpret=True)
        kernel = stand_ins.get(name, Faulty())
        return replace(kernel, name=name) if isinstance(kernel, Faulty) else kernel

    monkeypatch.setattr(Operation, "make", make)
    return stand_ins


def on_h100s(*overrides, architecture=None):
    devices = list(absent_mesh("h100", 4).devices)
    return make_stepper("train.dtype=bfloat16", *overrides, architecture=architecture, devices=devices)[0]


def checked(*overrides, architecture=None, hosts=None):
    return checked_kernels(on_h100s(*overrides, architecture=architecture).layout, hosts or Hosts()).describe()


@pytest.mark.parametrize("overrides", [[], pytest.param(["train.quantize=fp8"], marks=pytest.mark.exhaustive)], ids=str)
def test_a_sound_kernel_stays(kernels, overrides, capsys):
    """Gemma 4's scale of 1 would make the logits of random inputs so sharp that rounding looks like a fault."""
    kernels["pallas"] = PallasKernel((9, 0), interpret=True)
    gemma = GEMMA4.changed(layer_types=["full_attention"] * 2, global_head_dim=128)
    assert checked("train.implementation=pallas", *overrides, architecture=gemma) == "pallas, interpreted"
    assert "note:" not in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["crosses documents", "loses a few keys", "forgets the running dq", "crashes"])
def test_a_wrong_default_falls_back_with_a_notice_and_a_wrong_named_kernel_stops_the_run(kernels, fault, capsys):
    kernels["mosaic_fused"] = Faulty(fault)
    finding = "fails (ptxas exited)" if fault == "crashes" else "differs from"
    assert checked() == "mosaic"
    assert f"note: the mosaic_fused kernel for full_attention {finding}" in capsys.readouterr().out
    kernels["mosaic"] = kernels["pallas"] = Faulty(fault)
    assert checked() == "xla"
    with pytest.raises(RunError, match=r"the mosaic kernel .* so nothing was trained"):
        checked("train.implementation=mosaic")


def test_the_kernels_say_whether_one_was_replaced(kernels):
    layout = on_h100s().layout
    assert not checked_kernels(layout, Hosts()).has_replacement
    kernels["mosaic_fused"] = Faulty("crashes")
    assert checked_kernels(on_h100s().layout, Hosts()).has_replacement


def test_the_check_covers_the_sums_of_a_ring(kernels):
    kernels["mosaic_fused"] = ForgetsTheSums()
    assert checked() == "mosaic"


@pytest.mark.parametrize(
    ("fault", "architecture", "overrides", "expected"),
    [
        ("ignores the window", GEMMA4, [], "mosaic for sliding_attention; mosaic_fused for full_attention"),
        ("ignores chunks", LLAMA4, [], "mosaic for chunked_attention; mosaic_fused for full_attention"),
        ("ignores chunks", Mistral(**SIZES, sliding_window=4096), [TREES], "mosaic"),
        ("ignores ranges", Llama(**SIZES), [TREES], "mosaic"),
        ("ignores ranges", Llama(**SIZES), [], "mosaic_fused"),
    ],
    ids=["a long window", "long chunks", "a window in a tree", "a tree", "no tree"],
)
def test_a_fault_in_one_mask_moves_only_the_layers_that_have_it(kernels, fault, architecture, overrides, expected):
    kernels["mosaic_fused"] = Faulty(fault)
    assert checked(*overrides, architecture=architecture) == expected


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        (Gemma2(**SIZES, **TWO_KINDS), ["parallel.strategy=ulysses"]),
        (GEMMA4, [TREES, "train.quantize=fp8"]),
        (LLAMA4, ["train.head_tile=1"]),
    ],
    ids=["gemma2", "gemma4", "llama4"],
)
def test_the_check_makes_the_calls_that_the_step_makes(kernels, monkeypatch, architecture, overrides):
    kernels["mosaic_fused"] = kernels["mosaic"] = recording = Recording()
    stepper = on_h100s(*overrides, architecture=architecture)
    checked_kernels(stepper.layout, Hosts())
    in_the_check = set(recording.calls)
    recording.calls.clear()
    monkeypatch.setattr(plan, "compile_for", lambda _, step, *shapes: step.trace(*shapes))
    plan.compile_step(stepper, 2, 1024)
    assert (len(in_the_check), in_the_check) == (2, recording.calls)


def test_a_fault_on_another_host_moves_this_one_too(kernels):
    answers, said = iter(["fails (there)", None]), []
    hosts = SimpleNamespace(exchange=lambda local: [local, next(answers)], machines=["one", "two"], say=said.append)
    assert checked(hosts=hosts) == "mosaic"
    assert "of two, so the run tries mosaic" in said[1]


def test_attention_and_the_grouped_products_fall_back_each_by_itself(kernels, monkeypatch):
    kernels.update(dict.fromkeys(["mosaic_fused", "mosaic", "pallas"], Faulty("crashes")))
    assert checked(architecture=Mixtral(**SIZES)) == "xla for full_attention; pallas, interpreted for the experts"
    kernels.clear()
    monkeypatch.setattr(grouped_matmul, "_dot", lambda *inputs, dot=grouped_matmul._dot: 0.9 * dot(*inputs))
    found = checked("train.implementation=mosaic", architecture=Mixtral(**SIZES))
    assert found == "mosaic for full_attention; a plain loop for the experts"


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "mosaic"), (0.9, "xla")])
def test_the_delta_rule_falls_back_by_itself(kernels, monkeypatch, factor, verdict):
    """The stand-in for its kernel is the plain form, with an inverse that may be wrong."""

    class StandIn(xla.XlaKernel):
        name = "mosaic"

        def inverse(self, tokens):
            return factor * super().inverse(tokens)

    def make(operation, name, *others, usual=Operation.make):
        return StandIn() if (operation, name) == (DELTA_RULE, "mosaic") else usual(operation, name, *others)

    monkeypatch.setattr(Operation, "make", make)
    architecture = read_architecture("models/qwen3_next_tiny.yaml")
    architecture = architecture.changed(linear_key_head_dim=64, linear_value_head_dim=64)
    layout = on_h100s("train.implementation=mosaic", architecture=architecture).layout
    choice = next(choice for choice in layout.kernels.choices if choice.part == DELTANET)
    assert checked_kernels(replace(layout, kernels=Kernels((choice,))), Hosts()).delta_rule.name == verdict


def test_hosts_that_would_take_different_kernels_are_refused(monkeypatch):
    hosts = Hosts()
    hosts.machines = ["one", "two"]
    hosts.exchange = lambda local: [local, local | {"determinism in XLA_FLAGS": False}]
    monkeypatch.setattr(start, "join", lambda *_: hosts)
    config = load_config("configs/llama_cp4.yaml", [])
    start.join_with_one_config(config, None)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops")
    with pytest.raises(InputError, match=r"on two differs from process 0 in determinism in XLA_FLAGS=False"):
        start.join_with_one_config(config, None)


@pytest.mark.slow
def test_the_trainer_runs_with_the_kernel_that_it_fell_back_to(kernels, monkeypatch, tmp_path):
    kernels["mosaic_fused"] = kernels["mosaic"] = Faulty("crosses documents")
    kernels["pallas"] = PallasKernel((9, 0), interpret=True)
    monkeypatch.setattr(kernel_check, "checked_kernels", lambda _, hosts: checked_kernels(on_h100s().layout, hosts))
    run = ["train", "--config", "configs/llama_cp4.yaml", f"output_dir={tmp_path}", "parallel.context=1"]
    run += ["data={seq_len: 32, files: [LICENSE]}", "train.dtype=bfloat16", "train.stop_after=1"]
    result = CliRunner().invoke(app, run)
    assert result.exit_code == 0, result.output
    assert "kernel:   pallas, interpreted" in result.output
    assert len(read_metrics(tmp_path)) == 1
