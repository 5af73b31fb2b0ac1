"""Compares the answers of every family with those of transformers."""

import jax
import numpy as np
import pytest
import transformers

import jaxcp
from tests.cases import cpu_mesh
from tests.generation.helpers import assert_uncached, greedy_in_transformers, oracle_of, prompts_of
from tests.grids import grid
from tests.hf.helpers import LLAMA3, LONGROPE, VARIANTS, YARN, from_folder

DEVICES = [1, 3, 4]
IN_CI = [
    *((variant, 1) for variant in ("gemma", "gemma3", "qwen3_moe", "qwen3_next", "mixtral", "glm4_moe", "smollm3")),
    *((variant, 1) for variant in ("qwen3", "ministral3", "olmo3", "phi3")),
    *((variant, 3) for variant in ("llama3", "qwen3_5", "llama4", "gemma2")),
    *((variant, 4) for variant in ("qwen2", "deepseek_v3_lite", "gpt_oss", "gemma4", "gpt2")),
]
NEW_TOKENS = 40  # more than a window, a chunk, and a round of the loop


@pytest.mark.parametrize(("variant", "devices"), grid(VARIANTS, DEVICES, quick=[("mistral", 4)], in_ci=IN_CI))
def test_greedy_tokens_are_transformers_and_log_probs_the_uncached_ones(variant, devices):
    """The windows hold 5 tokens, Llama 4's chunks 7, and DeltaNet's 64. GPT-2's longest text fills its 64 positions."""
    oracle = oracle_of(variant)
    model = jaxcp.hf.from_torch(oracle, mesh=cpu_mesh(devices))
    has_fixed_rope = model.architecture.fixed_rope_length == np.inf
    is_long = has_fixed_rope and variant != "gpt2"
    prompts = prompts_of(5, 65, 1, 2) if is_long else prompts_of(5, 25, 1, 19)
    answers = model.generate(prompts, NEW_TOKENS, temperature=0, stop_tokens=[])

    assert [(len(answer.tokens), answer.is_truncated) for answer in answers] == [(NEW_TOKENS, True)] * len(prompts)
    assert np.mean([len(set(answer.tokens)) for answer in answers]) > 5, "such answers would hide a fault"
    assert_uncached(oracle, prompts, answers)
    options = {"eos_token_id": None, "use_cache": has_fixed_rope}  # or it would keep keys with earlier angles
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.tokens == greedy_in_transformers(oracle, prompt, NEW_TOKENS, **options)


SCALINGS = {
    "default": None,
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": LLAMA3,
    "yarn": YARN,
    "longrope": LONGROPE | {"factor": 2.0, "original_max_position_embeddings": 16},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
}


@pytest.mark.parametrize(("scaling", "devices"), grid(SCALINGS, DEVICES, in_ci=[("longrope", 1)]))
def test_samples_that_cross_the_original_length_have_the_uncached_log_probs(scaling, devices):
    """The original length is 16. One text ends there, and the others cross it at their own times or start past it."""
    length = 16 if scaling == "dynamic" else 32
    sizes = {"head_dim": 6, "rope_theta": 20.0, "max_position_embeddings": length}
    oracle = oracle_of("llama3", rope_scaling=SCALINGS[scaling], **sizes)
    model = jaxcp.hf.from_torch(oracle, mesh=cpu_mesh(devices))
    prompts = prompts_of(9, 13, 16, 17)
    answers = model.generate(prompts, 8, temperature=0.8, key=jax.random.key(1), stop_tokens=[], samples=2)
    assert [len(answer.tokens) for answer in answers] == [8] * 8
    assert_uncached(oracle, prompts, answers, temperature=0.8, seed=1)


@pytest.mark.slow
def test_smollm2_instruct_gives_transformers_greedy_answers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    questions = "What is the capital of France?", "Name three fruits, and say in a few words how each of them tastes."
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    model = jaxcp.hf.load(name)
    answers = model.generate(prompts, 12, temperature=0)

    oracle = from_folder(name, dtype="float32")
    assert [answer.tokens for answer in answers] == [greedy_in_transformers(oracle, ids, 12) for ids in prompts]
    assert tokenizer.decode(answers[0].tokens) == "The capital of France is Paris.<|im_end|>"
    assert [answer.is_truncated for answer in answers] == [False, True]
    assert_uncached(oracle, prompts, answers)
