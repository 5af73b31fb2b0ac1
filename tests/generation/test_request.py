"""Tests what `generate` takes and what it refuses."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxcp._errors import InputError
from jaxcp.generation.request import PromptError, checked_request
from jaxcp.hf.config import architecture_of
from tests.hf.helpers import tiny_config

LLAMA = architecture_of(tiny_config("llama3").to_dict(), "llama")
GPT2 = architecture_of(tiny_config("gpt2").to_dict(), "gpt2")
IDS = [[1, 2, 299], [0, 5, 6]]


def request(prompts=IDS, max_new_tokens=4, **options):
    return checked_request(LLAMA, prompts, max_new_tokens, **options)


@pytest.mark.parametrize("form", [list, tuple, np.uint16, np.array, jnp.array, torch.tensor])
def test_prompts_may_be_lists_or_arrays(form):
    for prompts in (form(IDS), [form(ids) for ids in IDS], [list(form(ids)) for ids in IDS]):
        found = request(prompts).prompts
        assert [(x.tolist(), x.dtype) for x in found] == [(ids, np.int32) for ids in IDS]
    assert request([]).prompts == []


@pytest.mark.parametrize(
    ("prompt", "fault"),
    [
        ([], "is empty"),
        (np.zeros(0, int), "is empty"),
        ([1, 300], "holds 300 at index 1, but ids are integers from 0 to 299"),
        ([-1], "holds -1 at index 0"),
        ([1, 2**32 + 1], "holds 4294967297 at index 1"),
        ([1, 10**30], "holds 1000000000000000000000000000000 at index 1"),
        (np.array([2**63], np.uint64), "holds 9223372036854775808 at index 0"),
        ([1, 2.0], "holds 2.0 at index 1"),
        (torch.ones(2), "holds 1.0 at index 0"),
        ([1, True], "holds True at index 1"),
        ([None], "holds None at index 0"),
        ([[1, 2]], "holds [1, 2] at index 0"),
        ([{"role": "user"}], "holds {'role': 'user'} at index 0"),
        ("Hello", "is a text"),
        (b"Hello", "is a text"),
        (7, "is 7, but must be a list of token ids; for one prompt, pass [ids]"),
        ({"input_ids": [1]}, "is {'input_ids': [1]}, but must be a list of token ids"),
    ],
)
def test_a_bad_prompt_is_named_by_its_index(prompt, fault):
    with pytest.raises(PromptError) as caught:
        request([[1], prompt])
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.index == 1 and error.fault.startswith(fault) and str(error) == f"prompts[1] {error.fault}"


def test_an_answer_may_end_one_past_the_last_learned_position():
    checked_request(GPT2, [[1] * 60], 5)
    checked_request(GPT2, [[1] * 64], 1)
    with pytest.raises(PromptError, match=r"prompts\[1\] has 60 .* needs 65 .* has 64; .* at most 5 new tokens"):
        checked_request(GPT2, [[1], [1] * 60], 6)
    with pytest.raises(PromptError, match=r"has 64; shorten it\.$"):
        checked_request(GPT2, [[1] * 65], 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "Hello"}, "prompts is a text"),
        ({"prompts": {"input_ids": IDS}}, 'pass its "input_ids"'),
        ({"prompts": None}, "prompts is None"),
        ({"prompts": jnp.array([1, 2])}, r"prompts\[0\] is 1, .* for one prompt, pass \[ids\]"),
        *(({"max_new_tokens": x}, f"max_new_tokens={x} must be a whole number") for x in (0, 2.0, True, None)),
        ({"max_new_tokens": 2**31}, "needs 2147483650 positions"),
        *(({"samples": x}, f"samples={x} must be a whole number") for x in (0, 1.5)),
        *(({"temperature": x}, f"temperature={x!r} must be") for x in (-1, np.nan, np.inf, None, True, "1")),
        *(({"top_k": x}, f"top_k={x} must be") for x in (-1, 0.5, True)),
        *(({"top_p": x}, f"top_p={x} must be") for x in (-0.1, 90, np.nan)),
        ({"key": 0}, r"key is 0, but must be one random key; pass jax.random.key\(seed\)"),
        ({"key": jax.random.split(jax.random.key(0))}, r"key is an array of key<fry>\[2\]"),
        ({"key": np.zeros(2, int)}, r"key is an array of int64\[2\]"),
        ({"stop_tokens": 2}, "stop_tokens=2 is not a list"),
        ({"stop_tokens": ["</s>"]}, "stop_tokens holds '</s>' at index 0"),
        ({"stop_tokens": [1, 300]}, "stop_tokens holds 300 at index 1"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        request(**arguments)


def test_a_call_under_jit_is_refused_even_with_no_traced_argument():
    with pytest.raises(InputError, match="generate is called under jit"):
        jax.jit(request)()


def test_a_key_may_have_any_form():
    expected = np.asarray(jax.random.PRNGKey(7))
    for key in (jax.random.key(7), jax.random.PRNGKey(7), expected):
        np.testing.assert_array_equal(request(key=key).key, expected)
    keys = [jax.random.key(seed, impl="rbg") for seed in range(3)]
    found = [request(key=key).key for key in keys]
    assert len({key.tobytes() for key in found}) == 3 and {(key.shape, key.dtype.name) for key in found} == {
        ((2,), "uint32")
    }
    np.testing.assert_array_equal(request(key=jax.random.key_data(keys[0])).key, found[0])


def test_only_equal_calls_have_equal_digests():
    assert request(np.array(IDS), stop_tokens=[2, 1]).digest() == request(stop_tokens={1, 2}, temperature=1).digest()
    changes = [
        {},
        {"prompts": [[1, 2], [299, 0, 5, 6]]},
        {"prompts": [[1, 2, 299], [0, 5, 7]]},
        {"max_new_tokens": 5},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.5},
        {"key": jax.random.key(0)},
        {"key": jax.random.key(1)},
        {"stop_tokens": [1]},
        {"samples": 2},
    ]
    assert len({request(**change).digest() for change in changes}) == len(changes)
