from itertools import combinations, product

import jax
import pytest

from benchmarks.together.checks import CHECKS
from benchmarks.together.cover import Space, cover
from benchmarks.together.features import GRPO, write_files
from jaxcp.attn.kernels import xla as xla_kernel

FEATURES = {"model": ["plain", "windows", "experts"], "strategy": ["ring", "halo"]} | {x: ["0", "1"] for x in "abcd"}


def refusal(_, run):
    if run["strategy"] == "halo" and run["model"] != "windows":
        return "halo needs windows"
    return "a rules out b" if run["a"] == run["b"] == "1" else None


def pairs_in(runs):
    return {frozenset(pair) for run in runs for pair in combinations(run.items(), 2)}


def test_the_cover_holds_the_pairs_of_all_accepted_runs():
    every_run = [dict(zip(FEATURES, values, strict=True)) for values in product(*FEATURES.values())]
    found = cover([Space("check", FEATURES, enablers=["model"])], refusal)
    runs = [run for _, run in found.runs]
    assert pairs_in(runs) == found.met == pairs_in(run for run in every_run if not refusal("check", run))
    assert not any(refusal("check", run) for run in runs)
    assert sorted(found.refused.values()) == ["a rules out b", "halo needs windows", "halo needs windows"]
    assert len(runs) < 15


def test_a_value_that_is_always_refused_is_an_error():
    with pytest.raises(AssertionError, match="is refused"):
        cover([Space("check", FEATURES | {"model": ["plain"]})], refusal)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("check", "values"),
    [
        ("loaded", {"Mask": "spans", "Inputs": "inputs_embeds"}),
        ("generate", {"Samples": "2"}),
        ("trainer", {"objective": GRPO, "Optimizer": "optax", "Capacity": "1"}),
    ],
)
def test_each_check_catches_a_fault_in_the_ring(tmp_path, monkeypatch, request, check, values):
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    monkeypatch.setattr(xla_kernel, "merge", lambda own, other: own)
    write_files(tmp_path)
    run = {"Family": "llama", "Adapter": "none", "parallel": "{context: 2, strategy: ring}", "train.dtype": "float32"}
    with pytest.raises(AssertionError, match="these differ"):
        CHECKS[check].compare(run | values, tmp_path)
