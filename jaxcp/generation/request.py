"""Checks the arguments of `generate`, and holds them as plain values on the host."""

import hashlib
import math
import reprlib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp._compat import is_being_traced
from jaxcp._errors import InputError
from jaxcp.generation.sampling import Sampler
from jaxcp.models.architecture import Architecture

_MAX_POSITIONS = 2**31 - 1


class PromptError(InputError):
    """A prompt that cannot be answered. `fault` holds the words that follow "prompts[index] " in the message."""

    def __init__(self, index: int, fault: str) -> None:
        super().__init__(index, fault)
        self.index = index
        self.fault = fault

    def __str__(self) -> str:
        return f"prompts[{self.index}] {self.fault}"


@dataclass(frozen=True, eq=False)
class Request:
    prompts: list[np.ndarray]  # int32
    max_new_tokens: int
    sampler: Sampler
    key: np.ndarray | None  # the two uint32 of a threefry key
    stop_tokens: tuple[int, ...]  # in rising order
    samples: int
    first_index: int = 0  # for the keys: the first prompt's index in a job that takes several calls

    def digest(self) -> bytes:
        """Returns 32 bytes, which are equal in two processes only if they made the same call."""
        key = None if self.key is None else self.key.tolist()
        lengths = [len(prompt) for prompt in self.prompts]
        options = (lengths, self.max_new_tokens, self.sampler, key, self.stop_tokens, self.samples, self.first_index)
        digest = hashlib.sha256(repr(options).encode())
        for prompt in self.prompts:
            digest.update(prompt.tobytes())
        return digest.digest()


def checked_request(
    architecture: Architecture,
    prompts: Any,
    max_new_tokens: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    key: Any = None,
    stop_tokens: Any = (),
    samples: Any = 1,
) -> Request:
    if is_being_traced():
        raise InputError(
            "generate is called under jit, grad, vmap or shard_map, but its answers' lengths are known only after it "
            "has run; call it outside, since it compiles its own programs."
        )
    max_new_tokens = _checked_count("max_new_tokens", max_new_tokens, "pass the most tokens that an answer may have")
    return Request(
        prompts=_checked_prompts(architecture, prompts, max_new_tokens),
        max_new_tokens=max_new_tokens,
        sampler=checked_sampler(temperature, top_k, top_p),
        key=None if key is None else _threefry_data(key),
        stop_tokens=_checked_stop_tokens(stop_tokens, architecture.vocab_size),
        samples=_checked_count("samples", samples, "pass how many answers each prompt should get"),
    )


def checked_sampler(temperature: Any, top_k: Any = None, top_p: Any = None) -> Sampler:
    """As in transformers, a `top_k` of 0 and a `top_p` of 1 keep all tokens, and a `top_p` of 0 keeps one."""
    temperature = _plain(temperature)
    top_k = _plain(top_k)
    top_p = _plain(top_p)
    if not (_is_number(temperature) and 0 <= temperature < math.inf):
        raise InputError(
            f"temperature={reprlib.repr(temperature)} must be a finite number from 0 on; pass 0 for greedy answers, "
            "or 1 for the model's own distribution."
        )
    if top_k is not None and not (_is_whole(top_k) and top_k >= 0):
        raise InputError(f"top_k={reprlib.repr(top_k)} must be a whole number from 0 on; pass None to keep all tokens.")
    if top_p is not None and not (_is_number(top_p) and 0 <= top_p <= 1):
        raise InputError(f"top_p={reprlib.repr(top_p)} must be a number from 0 to 1; pass None to keep all tokens.")
    if temperature == 0:  # no filter drops the best token
        return Sampler(temperature=None)
    return Sampler(
        temperature=float(min(max(temperature, 1e-30), 1e30)),  # beyond these no draw changes, and float32 soon ends
        top_k=top_k or None,
        top_p=None if top_p in (None, 1) else float(top_p),
    )


def _checked_prompts(architecture: Architecture, prompts: Any, max_new_tokens: int) -> list[np.ndarray]:
    if isinstance(prompts, Array):
        prompts = _on_host("prompts", prompts)
    if isinstance(prompts, str | bytes):
        raise InputError("prompts is a text, but must be a list of lists of token ids; pass [tokenizer.encode(text)].")
    if not _is_list(prompts):
        remedy = (
            'pass its "input_ids", without padding' if isinstance(prompts, Mapping) else "pass [ids] for one prompt"
        )
        raise InputError(f"prompts is {reprlib.repr(prompts)}, but must be a list of lists of token ids; {remedy}.")
    return [checked_prompt(architecture, index, prompt, max_new_tokens) for index, prompt in enumerate(prompts)]


def checked_prompt(architecture: Architecture, index: int, prompt: Any, max_new_tokens: int) -> np.ndarray:
    """Returns the ids as int32, or raises a `PromptError` with this index."""
    prompt = _plain(_on_host(f"prompts[{index}]", prompt) if isinstance(prompt, Array) else prompt)
    if isinstance(prompt, str | bytes):
        raise PromptError(index, "is a text, but must be a list of token ids; encode it with the model's tokenizer.")
    if not _is_list(prompt):
        remedy = "for one prompt, pass [ids]" if _is_whole(prompt) else "pass only the ids"
        raise PromptError(index, f"is {reprlib.repr(prompt)}, but must be a list of token ids; {remedy}.")
    ids = list(prompt)
    if not ids:
        raise PromptError(
            index, "is empty, but a new token needs one before it; give it at least one, such as the model's BOS token."
        )
    if fault := _fault_in_ids(ids, architecture.vocab_size):
        raise PromptError(index, f"{fault}; encode the prompt with the model's own tokenizer.")
    positions = _MAX_POSITIONS if architecture.rotary_dim else architecture.max_position_embeddings
    room = positions - len(ids) + 1  # the last new token is never fed to the model
    if max_new_tokens > room:
        remedy = f"shorten it, or ask for at most {room} new tokens" if room > 0 else "shorten it"
        raise PromptError(
            index,
            f"has {len(ids)} tokens, and with max_new_tokens={max_new_tokens} needs {len(ids) + max_new_tokens - 1} "
            f"positions, but this {architecture.model_type} has {positions}; {remedy}.",
        )
    return np.array(ids, np.int32)


def _checked_stop_tokens(stop_tokens: Any, vocab_size: int) -> tuple[int, ...]:
    remedy = "pass a list of ids, [] for none, or None for the model's own"
    stop_tokens = _plain(stop_tokens)
    if not (_is_list(stop_tokens) or isinstance(stop_tokens, Set)):
        raise InputError(f"stop_tokens={reprlib.repr(stop_tokens)} is not a list of token ids; {remedy}.")
    ids = list(stop_tokens)
    if fault := _fault_in_ids(ids, vocab_size):
        raise InputError(f"stop_tokens {fault}; {remedy}.")
    return tuple(sorted(set(map(int, ids))))


def _fault_in_ids(ids: list[Any], vocab_size: int) -> str | None:
    """Describes the first entry that is no token id. NumPy would turn True into 1, and a huge int into a float."""
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return None
    for place, value in enumerate(map(_plain, ids)):
        if not (_is_whole(value) and 0 <= value < vocab_size):
            return f"holds {reprlib.repr(value)} at index {place}, but ids are integers from 0 to {vocab_size - 1}"
    return None


def _threefry_data(key: Any) -> np.ndarray:
    """A key of another size than threefry's, such as an `rbg` key, is hashed down to that size."""
    is_typed = isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(key) if is_typed else key
    is_raw = isinstance(data, Array | np.ndarray) and data.dtype == np.uint32 and data.shape in ((2,), (4,))
    if not (key.ndim == 0 if is_typed else is_raw):
        found = f"an array of {key.dtype}{list(key.shape)}" if hasattr(key, "dtype") else reprlib.repr(key)
        raise InputError(
            f"key is {found}, but must be one random key; pass jax.random.key(seed), or None for a fresh one."
        )
    words = np.array(_on_host("key", data))
    if words.shape == (2,):
        return words
    return np.frombuffer(hashlib.sha256(words.tobytes()).digest()[:8], np.uint32)


def _checked_count(name: str, value: Any, remedy: str) -> int:
    value = _plain(value)
    if not (_is_whole(value) and value >= 1):
        raise InputError(f"{name}={reprlib.repr(value)} must be a whole number from 1 on; {remedy}.")
    return int(value)


def _on_host(name: str, x: Array | np.ndarray) -> np.ndarray:
    if isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise InputError(
            f"{name} is split over several processes, but each of them needs all of it; gather it first, with "
            "jax.experimental.multihost_utils.process_allgather."
        )
    return np.asarray(x)


def _plain(x: Any) -> Any:
    """Turns an array or a scalar of NumPy, JAX or PyTorch into Python's lists and numbers."""
    return x.tolist() if hasattr(x, "tolist") else x


def _is_list(x: Any) -> bool:
    return isinstance(x, Iterable) and not isinstance(x, str | bytes | Mapping | Set) and getattr(x, "ndim", 1) > 0


def _is_whole(x: Any) -> bool:
    return isinstance(x, int) and not isinstance(x, bool)


def _is_number(x: Any) -> bool:
    return isinstance(x, Real) and not isinstance(x, bool)
