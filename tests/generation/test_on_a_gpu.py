"""`generate` with a GPU's kernels, against the same model's forward pass with no cache."""

import jax
import numpy as np
import pytest

# The head dims are those that the kernels tile. Large weights give each token a sharp view of the earlier ones.
_SHARED = {"num_hidden_layers": 2, "vocab_size": 512, "hidden_size": 256, "initializer_range": 0.06}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 512}
MODELS = {
    "mistral_7b": _HEADS | {"head_dim": 64, "sliding_window": 64},
    "qwen3_30b_a3b": _HEADS | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
    "deepseek_v3": _HEADS | {"num_key_value_heads": 4, "mtp_depth": 0},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_log_probs_equal_the_uncached_ones(name):
    pytest.importorskip("flax")
    pytest.importorskip("pydantic")
    from jaxcp.models.parsing import read_architecture
    from jaxcp.runtime.model import LanguageModel

    architecture = read_architecture(f"models/{name}.yaml").changed(**_SHARED, **MODELS[name])
    model = jax.jit(lambda key: LanguageModel(architecture, "bfloat16", key))(jax.random.key(0))
    prompts = [np.random.default_rng(length).integers(0, 512, length).tolist() for length in (5, 200)]
    answers = model.generate(prompts, 80, key=jax.random.key(1), samples=2)

    texts = np.zeros((len(answers), 384), np.int32)
    for index, answer in enumerate(answers):
        text = prompts[index // 2] + answer.tokens
        texts[index, : len(text)] = text
    uncached = np.asarray(model.log_probs(texts))
    for index, answer in enumerate(answers):
        start = len(prompts[index // 2])
        # Those of other tokens differ by about 1.
        np.testing.assert_allclose(answer.log_probs, uncached[index, start : start + 80], rtol=0, atol=0.25)
