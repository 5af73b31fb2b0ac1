"""Compares the sampler with arithmetic, and with the filters of transformers."""

import jax
import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from jaxcp.generation.request import checked_sampler
from jaxcp.generation.sampling import Sampler, gumbel_from, gumbel_noise

draw = jax.jit(Sampler.draw)
PROBS = np.array([0.4, 0.3, 0.2, 0.1], np.float32)


def keys_for(count):
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), np.arange(count))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, None, None, PROBS),
        (0.5, None, 0.8, [0.64, 0.36, 0, 0]),
        (1, 3, 0.75, [4 / 7, 3 / 7, 0, 0]),
        (0.5, 2, None, [0.64, 0.36, 0, 0]),
        (1, 0, 1, PROBS),
        (1, 9, None, PROBS),
        (1, None, 0, [1, 0, 0, 0]),
        (0, 2, 0.5, [1, 0, 0, 0]),
        (1e-300, None, None, [1, 0, 0, 0]),
        (1e300, 2, None, [0.5, 0.5, 0, 0]),
    ],
)
def test_the_temperature_comes_first_then_top_k_then_top_p(temperature, top_k, top_p, expected):
    count = 40_000
    logits = np.tile(np.log(PROBS) + 50, (count, 1))
    tokens, log_probs = draw(checked_sampler(temperature, top_k, top_p), logits, keys_for(count))
    shares = np.bincount(tokens, minlength=4) / count
    np.testing.assert_allclose(shares, expected, atol=0.01)
    np.testing.assert_array_equal(shares > 0, np.array(expected) > 0)
    unfiltered = torch.log_softmax(torch.tensor(logits[0]).double() / (temperature or 1), 0).numpy()
    np.testing.assert_allclose(log_probs, unfiltered[np.asarray(tokens)], atol=2e-5)
    assert (tokens.dtype, log_probs.dtype) == (np.int32, np.float32)


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (7, 1), (600, 1), (0, 0), (0, 0.05), (0, 0.9), (40, 0.6)])
def test_each_draw_is_the_best_of_the_tokens_that_transformers_keeps(top_k, top_p, has_ties, monkeypatch):
    rows, vocab = 200, 1003
    logits = np.random.default_rng(0).normal(size=(rows, vocab)).astype(np.float32)
    logits = np.round(logits) if has_ties else logits
    logits[:, ::5] = -np.inf
    sort = torch.sort
    monkeypatch.setattr(torch, "sort", lambda x, **options: sort(x, stable=True, **options))
    kept = transformers.TemperatureLogitsWarper(0.7)(None, torch.tensor(logits))
    kept = transformers.TopKLogitsWarper(top_k or vocab)(None, kept)
    kept = transformers.TopPLogitsWarper(top_p)(None, kept)
    keys = keys_for(rows)
    tokens, _ = draw(checked_sampler(0.7, top_k, top_p), logits, keys)
    np.testing.assert_array_equal(tokens, np.argmax(kept.numpy() + gumbel_noise(keys, vocab), axis=1))


def test_draws_follow_a_wide_distribution():
    logits = np.random.default_rng(0).normal(size=300).astype(np.float32)
    tokens, _ = draw(Sampler(), np.tile(logits, (50_000, 1)), keys_for(50_000))
    probs = torch.softmax(torch.tensor(logits).double(), 0).numpy()
    assert stats.chisquare(np.bincount(tokens, minlength=300), 50_000 * probs).pvalue > 1e-3


def test_the_noise_is_finite_and_reaches_tokens_as_rare_as_one_in_a_billion():
    bits = np.array([0, 1, 2**31, 2**32 - 200, 2**32 - 1], np.uint32)
    noise = np.asarray(gumbel_from(bits))
    np.testing.assert_allclose(noise[:3], stats.gumbel_r.isf((bits[:3] + 0.5) / 2**32), rtol=1e-5)
    assert noise[0] > np.log(1e9) and np.isfinite(noise).all()


def test_a_draw_depends_on_neither_the_other_rows_nor_jaxs_flags():
    logits = np.random.default_rng(0).normal(size=(32, 100)).astype(np.float32)
    sampler = Sampler(1.0, 50, 0.5)
    keys = keys_for(32)
    tokens, _ = draw(sampler, logits, keys)
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable), jax.enable_x64():
        fewer, _ = draw(sampler, logits[5:18], keys_for(32)[5:18])
    np.testing.assert_array_equal(fewer, tokens[5:18])


def test_a_new_temperature_or_top_p_needs_no_new_program():
    assert jax.tree.structure(checked_sampler(1, 5, 0.5)) == jax.tree.structure(checked_sampler(0.3, 5, 0.9))
    assert set(map(type, jax.tree.leaves(checked_sampler(np.int64(1), 5, np.float32(0.5))))) == {float}
