"""The oracles of generation: transformers' own `generate`, and its forward pass with no cache."""

import jax
import numpy as np
import torch

from jaxcp.generation.sampling import gumbel_noise
from tests.hf.helpers import logits_of, tiny_model

PAD = 3


def oracle_of(variant, **changes):
    # A recurrence and Gemma 4's narrow embeddings give small values, whose norms magnify rounding at a small epsilon.
    is_sensitive = variant.startswith(("qwen3_5", "qwen3_next", "gemma4"))
    oracle = tiny_model(variant, **({"rms_norm_eps": 0.25} if is_sensitive else {}) | changes)
    # With a tied head, the likeliest next token would be the last one. So the final norm's scales get random signs.
    scale = oracle.get_parameter("transformer.ln_f.weight" if variant == "gpt2" else "model.norm.weight")
    with torch.no_grad():
        scale += torch.randn(scale.shape, generator=torch.Generator().manual_seed(1)) - 1
    return oracle


def prompts_of(*lengths):
    """Each prompt of five tokens or more holds 0 and `PAD`, which must not be taken for padding."""
    prompts = [np.random.default_rng(length).integers(4, 256, length).tolist() for length in lengths]
    return [[ids[0], 0, PAD, *ids[3:]] if len(ids) >= 5 else ids for ids in prompts]


def greedy_in_transformers(oracle, prompt, count, **options):
    ids = torch.tensor([prompt])
    found = oracle.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return found[0, len(prompt) :].tolist()


def uncached_logits(oracle, prompt, tokens):
    """Returns the logits before each of `tokens`. Where RoPE depends on the length, each takes a pass of its own."""
    text = prompt + tokens[:-1]
    rope = getattr(oracle.config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("dynamic", "longrope"):
        return logits_of(oracle, [text])[0, len(prompt) - 1 :]
    logits_of(oracle, [[0]])  # `dynamic` keeps the frequencies of its longest text, until it gets a short one
    return np.stack([logits_of(oracle, [text[:stop]])[0, -1] for stop in range(len(prompt), len(text) + 1)])


def assert_uncached(oracle, prompts, answers, temperature=0, seed=None):
    """Compares each token and its log-probability with those that the uncached logits of its one text give.

    A sampled token must be the one that `jax.random.key(seed)` picks for its prompt's index, its sample and its place.
    So answers that pass depend on nothing else, such as the layout or the other prompts.
    """
    samples = len(answers) // len(prompts)
    for index, answer in enumerate(answers):
        logits = uncached_logits(oracle, prompts[index // samples], answer.tokens)
        log_probs = torch.log_softmax(torch.tensor(logits) / (temperature or 1), dim=1).numpy()
        noise = np.asarray(_noise(seed, *divmod(index, samples), *logits.shape)) if temperature else 0
        assert answer.tokens == (log_probs + noise).argmax(axis=1).tolist(), f"answer {index}"
        expected = log_probs[np.arange(len(logits)), answer.tokens]
        np.testing.assert_allclose(answer.log_probs, expected, rtol=0, atol=1e-4, err_msg=f"answer {index}")


@jax.jit(static_argnums=(3, 4))
def _noise(seed, prompt, sample, count, vocab):
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), prompt), sample)
    return gumbel_noise(jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(count)), vocab)
