"""The fingerprint of an objective changes with what the objective computes, and with nothing else."""

import runpy
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp.objectives import Objective
from jaxcp.objectives.fingerprint import fingerprint

PROGRAM = """
import jax, jax.numpy as jnp
from jaxcp.objectives import Objective
from jaxcp.objectives.fingerprint import fingerprint

LIMIT = 0.2

def clipped(ratio):
    return ratio.clip(1 - LIMIT, 1 + LIMIT)

def loss(log_probs, targets):
    ratio = jnp.exp(log_probs - targets.columns["old"])
    weights = jax.pure_callback(lambda x: 2 * x, log_probs, targets.columns["weight"])
    return -targets.sum_by_sample(weights * clipped(ratio)).mean(where=targets.is_sample)

found = fingerprint(Objective(loss, columns=["old", "weight"]), 16, 16)
"""


def of(function):
    return fingerprint(Objective(function, columns=["a", "b"], uses_reference=True), 16, 16)


def scaled(log_probs, targets, scale=1.0):
    return -scale * log_probs.sum()


@dataclass
class Scaled:
    scale: float
    calls: int = 0

    def __call__(self, log_probs, targets):
        self.calls += 1
        return scaled(log_probs, targets, self.scale), {"calls": self.calls}


def with_gradient(scale):
    function = jax.custom_vjp(lambda x: x.sum())
    function.defvjp(lambda x: (x.sum(), x), lambda x, cotangent: (jnp.full_like(x, scale * cotangent),))
    return lambda x, _: function(x)


def in_a_callback(function):
    return lambda x, targets: x @ jax.pure_callback(function, x, targets.columns["a"])


@dataclass(repr=False, frozen=True)
class OnTheHost:
    scale: float

    def __call__(self, x):
        return self.scale * x


WITH_A_VALUE = {
    "a partial": lambda value: partial(scaled, scale=value),
    "a default": lambda value: lambda x, _, scale=value: scale * x.sum(),
    "a closure": lambda value: lambda x, _: value * x.sum(),
    "a field": Scaled,
    "one entry of an array": lambda value: lambda x, _: x @ np.float32([0] * 15 + [value]),
    "an exponent": lambda value: lambda x, _: (x ** int(value)).sum(),
    "a random key": lambda value: partial(
        lambda x, _, key: x @ jax.random.normal(key, x.shape), key=jax.random.key(int(value))
    ),
    "a jitted helper": lambda value: lambda x, _: jax.jit(lambda y: value * y)(x).sum(),
    "a loop": lambda value: lambda x, _: jax.lax.scan(lambda total, y: (value * total + y, None), 0.0, x)[0],
    "a branch": lambda value: lambda x, _: jax.lax.cond(x[0] > 9, lambda: value * x.sum(), x.sum),
    "a custom gradient": with_gradient,
    "a callback": lambda value: in_a_callback(lambda x: value * x),
    "a callback's field": lambda value: in_a_callback(OnTheHost(value)),
}


@pytest.mark.parametrize("place", WITH_A_VALUE)
def test_another_value_is_noticed_wherever_it_is_kept(place):
    make = WITH_A_VALUE[place]
    assert of(make(2.0)) == of(make(2.0)) != of(make(3.0))


def test_another_function_is_noticed():
    functions = [
        lambda x, t: (x * t.columns["a"]).sum(),
        lambda x, t: (x * t.columns["b"]).sum(),
        lambda x, t: (x * t.columns["a"]).mean(),
        lambda x, t: (x * t.reference_log_probs).sum(),
        lambda x, t: (x - t.reference_log_probs).sum(),
        lambda x, t: (t.reference_log_probs - x).sum(),
        lambda x, t: (x * x).sum(),
        lambda x, t: (x * jax.lax.stop_gradient(x)).sum(),
    ]
    assert len(set(map(of, functions))) == len(functions)


def test_counters_metrics_prints_and_unused_settings_may_change():
    settings = SimpleNamespace(scale=2.0, output_dir="first")

    def talkative(log_probs, targets):
        jax.debug.print("{}", log_probs.max())
        return scaled(log_probs, targets, settings.scale), {"least": log_probs.min()}

    counting = Scaled(2.0)
    found = {of(counting), of(counting), of(talkative)}
    settings.output_dir = "second"
    assert counting.calls == 2
    assert found == {of(talkative)} == {of(partial(scaled, scale=2.0))}


def test_another_process_file_comment_or_name_changes_nothing_but_a_helpers_constant_does(tmp_path):
    def found_by(name, text):
        (tmp_path / name).write_text(text)
        return runpy.run_path(str(tmp_path / name))["found"]

    first = found_by("first.py", PROGRAM)
    assert found_by("limit.py", PROGRAM.replace("0.2", "0.3")) != first
    assert found_by("helper.py", PROGRAM.replace("1 + LIMIT", "None")) != first
    moved = "# A comment.\n" + PROGRAM.replace("ratio", "quotient") + "print(found)"
    assert subprocess.check_output([sys.executable, "-c", moved], text=True).strip() == first
