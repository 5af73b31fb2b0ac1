"""Tests what a call of `generate` promises: its stops, its samples, its progress and its few programs."""

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxcp
from jaxcp._errors import RunError
from jaxcp.generation import PromptError
from tests.cases import cpu_mesh
from tests.generation.helpers import assert_uncached, greedy_in_transformers, oracle_of, prompts_of, uncached_logits
from tests.hf.helpers import tiny_model, tiny_tokenizer

PROMPTS = prompts_of(5, 19)
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def oracle():
    return oracle_of("mistral", num_hidden_layers=1, eos_token_id=None)


@pytest.fixture(scope="module")
def model(oracle):
    """It has no mesh."""
    return jaxcp.hf.from_torch(oracle)


def test_each_answer_ends_with_its_first_stop_token(oracle, model):
    first, second = (greedy_in_transformers(oracle, prompt, 60) for prompt in PROMPTS)
    late = next(token for place, token in enumerate(second) if place > 33 and token not in second[:place])
    stops = [first[0], late]
    expected = [greedy_in_transformers(oracle, prompt, 60, eos_token_id=stops) for prompt in PROMPTS]
    answers = model.generate(PROMPTS, 60, temperature=0, stop_tokens=stops)
    assert [(answer.tokens, answer.is_truncated) for answer in answers] == [(tokens, False) for tokens in expected]
    assert len(expected[0]) == 1 < len(expected[1])
    assert_uncached(oracle, PROMPTS, answers)

    at_the_limit = model.generate(PROMPTS, 1, temperature=0, stop_tokens=stops)
    assert [(x.tokens, x.is_truncated) for x in at_the_limit] == [(first[:1], False), (second[:1], True)]


def test_the_tokenizers_and_the_generation_configs_tokens_all_stop_but_not_in_a_prompt(oracle, tmp_path):
    oracle.save_pretrained(tmp_path)
    transformers.GenerationConfig(eos_token_id=[2, 3]).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model = jaxcp.hf.load(tmp_path)
    prompts = [[7, 1, 2, 3, 8], [9, 2]]
    whole = model.generate(prompts, 60, key=KEY, samples=32, stop_tokens=[])
    stopped = model.generate(prompts, 60, key=KEY, samples=32)
    for answer, unstopped in zip(stopped, whole, strict=True):
        end = next((place + 1 for place, token in enumerate(unstopped.tokens) if token in (1, 2, 3)), None)
        assert len(unstopped.tokens) == 60
        assert (answer.tokens, answer.is_truncated) == (unstopped.tokens[:end], end is None)
    assert {answer.tokens[-1] for answer in stopped if not answer.is_truncated} == {1, 2, 3}
    assert_uncached(oracle, prompts, whole, temperature=1, seed=0)


def test_progress_rises_to_its_total_and_the_loop_ends_when_all_samples_have_stopped(model):
    calls = []
    model.generate(PROMPTS, 60, temperature=0, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and len(calls) > 2 and calls[-1] == (120, 120)
    calls.clear()
    model.generate(PROMPTS, 60, temperature=0, stop_tokens=range(300), progress=lambda *call: calls.append(call))
    assert calls == [(120, 120)]


def test_without_a_key_each_call_draws_anew(model):
    first, second = (model.generate(PROMPTS, 8, samples=32) for _ in range(2))
    assert len({tuple(answer.tokens) for answer in first + second}) == 128


@pytest.mark.slow
def test_a_sample_depends_on_neither_the_other_prompts_nor_the_batches(oracle, model):
    """The long prompts get a batch of their own, and two of them fill their rows."""
    for prompts in (prompts_of(5, 256, 64, 200), prompts_of(5, 129, 1, 256)):
        answers = model.generate(prompts, 6, temperature=1.3, key=KEY, samples=2)
        assert len(answers) == 8
        assert_uncached(oracle, prompts, answers, temperature=1.3, seed=0)


@pytest.mark.slow
def test_log_probs_are_a_trainers_at_that_temperature_and_ignore_the_filters(oracle, model):
    prompt = PROMPTS[1]
    (answer,) = model.generate([prompt], 30, temperature=0.5, top_k=2, top_p=0.99, key=KEY)
    scored = model.log_probs([prompt + answer.tokens], temperature=0.5)[0, len(prompt) :]
    np.testing.assert_allclose(answer.log_probs, scored, rtol=0, atol=1e-4)
    ranked = np.argsort(-uncached_logits(oracle, prompt, answer.tokens), axis=1)
    assert {row.tolist().index(token) for row, token in zip(ranked, answer.tokens, strict=True)} == {0, 1}


@pytest.mark.slow
def test_many_lengths_and_temperatures_share_a_few_programs(model):
    compiled = []

    def count(event, seconds, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    model.generate([[1]], 2, key=KEY)
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for length in range(1, 129, 3):
            stop_tokens = range(length % 4)
            model.generate([[5] * length], 2 + length % 50, temperature=1 / length, key=KEY, stop_tokens=stop_tokens)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert 0 < len(compiled) <= 3  # prefill, the first token and the loop, for the one new size


def test_no_prompts_get_no_answers_and_bad_ones_are_named(model):
    assert model.generate([], 5) == []
    with pytest.raises(PromptError, match=r"prompts\[1\] is empty"):
        model.generate([[1], []], 5)
    with pytest.raises(ValueError, match="generate is called under jit"):
        jax.jit(lambda model: model.generate([[1]], 5))(model)
    without_window = jaxcp.hf.from_torch(tiny_model("llama3"))
    with pytest.raises(PromptError, match=r"prompts\[1\] has 3 tokens, and does not fit"):
        without_window.generate([[1], [1, 2, 3]], 2**30, samples=64)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_answer(model, temperature):
    broken = model.with_weights({"norm": {"scale": model.norm.scale[...] * np.inf}})
    with pytest.raises(RunError, match="logits that are not finite in float32"):
        broken.generate(PROMPTS, 5, temperature=temperature, samples=32 if temperature else 1)


def test_an_answer_that_would_not_fit_after_a_change_of_rope_is_refused_at_once():
    model = jaxcp.hf.from_torch(tiny_model("llama3", rope_scaling={"rope_type": "dynamic", "factor": 2.0}))
    with pytest.raises(PromptError, match=r"prompts\[0\] has 1 tokens, and does not fit"):
        model.generate([[1]], 2**30, samples=64, stop_tokens=range(300))


def probe(sink):
    """Returns a gpt-oss with a window of 8, whose queries are 0 and whose value for token j is j.

    After token j it says j + 1, with the logit 3. Token 31 has a tenth of attention's output as its logit, and the
    other logits are far lower. So an answer's log-probabilities tell the outputs. The norms' large epsilon makes them
    linear.
    """
    sizes = {"vocab_size": 32, "hidden_size": 36, "num_hidden_layers": 1, "sliding_window": 8}
    oracle = tiny_model("gpt_oss", rms_norm_eps=1e12, **sizes)
    weights = oracle.state_dict()
    for name, weight in weights.items():
        weight.fill_(1e6 if "norm" in name else 0)
    weights["model.embed_tokens.weight"][:, :32] = torch.eye(32)
    weights["model.layers.0.self_attn.sinks"].fill_(sink)
    weights["model.layers.0.self_attn.v_proj.weight"][0, :32] = torch.arange(32)
    weights["model.layers.0.self_attn.o_proj.weight"][32, 0] = 1
    weights["lm_head.weight"][:31, :32] = -40 + 43 * torch.eye(32).roll(1, 0)[:31]
    weights["lm_head.weight"][31, 32] = 0.1
    return jaxcp.hf.from_torch(oracle, mesh=cpu_mesh(4))


@pytest.mark.slow
@pytest.mark.parametrize(("sink", "stated"), [(-100, {2: 1, 7: 3.5, 8: 4.5, 20: 16.5}), (0, {2: 0.75})])
def test_a_window_fills_empty_shards_weigh_nothing_and_a_sink_counts_once(sink, stated):
    lengths = 1, 6, 7, 8, 9, 20
    answers = probe(sink).generate([range(length) for length in lengths], 10, temperature=0, stop_tokens=[])
    seen = [np.arange(max(index - 7, 0), index + 1) for index in range(30)]
    expected = np.array([keys.sum() / (len(keys) + np.exp(sink)) for keys in seen])
    assert {index: expected[index] for index in stated} == stated
    for length, answer in zip(lengths, answers, strict=True):
        assert answer.tokens == list(range(length, length + 10))
        outputs = 10 * (3 + np.log(np.expm1(-np.array(answer.log_probs))))
        np.testing.assert_allclose(outputs, expected[length - 1 : length + 9], rtol=0, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["mistral", "gemma2", "qwen3_5", "gpt2"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_type_is_as_close_to_float32_as_its_own_uncached_pass(variant, dtype):
    oracle = oracle_of(variant)
    model = jaxcp.hf.from_torch(oracle, mesh=cpu_mesh(2), dtype=dtype)
    prompt = PROMPTS[1]
    (answer,) = model.generate([prompt], 40, key=KEY, stop_tokens=[])
    exact = torch.log_softmax(torch.tensor(uncached_logits(oracle, prompt, answer.tokens)), 1).numpy()
    exact = exact[np.arange(40), answer.tokens]
    uncached = model.log_probs([prompt + answer.tokens])[0, len(prompt) :]
    assert np.abs(answer.log_probs - exact).mean() < 2 * np.abs(uncached - exact).mean() < 0.1
