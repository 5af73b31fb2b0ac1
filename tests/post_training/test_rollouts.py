"""One step on rollouts that transformers sampled at a temperature, and the objectives with which that run resumes."""

from functools import partial

import jax.numpy as jnp
import pytest
import torch

from jaxcp._errors import InputError
from jaxcp.objectives import Objective
from jaxcp.runs.migrations import migrated_settings
from jaxcp.train import start
from tests.hf.helpers import random_tokens
from tests.post_training.helpers import saved_model, train, write

pytestmark = pytest.mark.slow
ONE_STEP = "train.steps=1", "parallel.tensor=2", "data.seq_len=16"


def surrogate(log_probs, targets, scale):
    def furthest_from_1(log_probs):
        return jnp.abs(jnp.exp(log_probs - targets.columns["old"]) - 1).max()

    loss = -scale * jnp.exp(log_probs - targets.columns["old"]).mean(where=targets.is_target)
    return loss, {"policy": furthest_from_1(log_probs), "reference": furthest_from_1(targets.reference_log_probs)}


def objective(scale=1.0, temperature=0.7):
    return Objective(partial(surrogate, scale=scale), columns=["old"], uses_reference=True, temperature=temperature)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gemma 2 caps its logits, and tensor parallelism splits its vocabulary."""
    folder = tmp_path_factory.mktemp("rollouts")
    sampler = saved_model(folder, "gemma2")
    torch.manual_seed(0)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 0, "max_new_tokens": 8, "eos_token_id": None}
    prompts = torch.tensor(random_tokens(2, 4))
    rollouts = sampler.generate(prompts, **options, output_scores=True, return_dict_in_generate=True)
    scores = sampler.compute_transition_scores(rollouts.sequences, rollouts.scores, normalize_logits=True)
    both = zip(rollouts.sequences.tolist(), scores.tolist(), strict=True)
    records = [{"input_ids": ids, "completion_mask": [0] * 4 + [1] * 8, "old": old} for ids, old in both]
    write(folder / "data.jsonl", records)
    return folder, train(folder, *ONE_STEP, objective=objective())


def test_before_any_update_the_ratio_is_1_for_the_policy_and_the_reference(run):
    _, (metrics,) = run
    assert metrics["loss"] == pytest.approx(-1, abs=1e-4)
    assert max(metrics["policy"], metrics["reference"]) < 1e-4


def test_only_the_same_objective_resumes_without_allow_changes(run):
    folder, metrics = run
    assert train(folder, *ONE_STEP, "parallel={tensor: 1, context: 2}", objective=objective()) == metrics
    with pytest.raises(InputError, match=r"holds another run: another objective \(its code.*allow_changes=true"):
        train(folder, *ONE_STEP, objective=objective(scale=100.0))
    with pytest.raises(InputError, match=r"holds another run: objective.temperature=1.0 \(was 0.7\)"):
        train(folder, *ONE_STEP, objective=objective(temperature=1.0))
    assert train(folder, *ONE_STEP, "checkpoint.allow_changes=true", objective=objective(scale=100.0)) == metrics


def test_a_run_that_stored_only_the_functions_name_resumes_at_a_temperature_of_1(run, monkeypatch):
    folder, metrics = run
    accept = start.accepted_changes

    def with_only_the_name(saved, **arguments):
        saved = dict(saved)
        del saved["objective.fingerprint"], saved["objective.temperature"]
        return accept(migrated_settings({"format": 3, "settings": saved}), **arguments)

    monkeypatch.setattr(start, "accepted_changes", with_only_the_name)
    assert train(folder, *ONE_STEP, objective=objective(temperature=1.0)) == metrics
    with pytest.raises(InputError, match=r"objective.temperature=0.7 \(was 1.0\)"):
        train(folder, *ONE_STEP, objective=objective())
