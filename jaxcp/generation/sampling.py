"""Draws the next token from the logits: first the temperature, then top-k, then top-p, as in transformers.

A draw is the token whose logit plus Gumbel noise is the largest. Rounding in the logits changes it only if the two
largest sums nearly tie. In a search of the cumulative probabilities, the errors of all earlier tokens would add up.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp._arrays import pad_to_multiple, power_of_two_from, usual_promotion
from jaxcp._shapes import Float, Int
from jaxcp.attn.kernels.pairs import scramble


class Draw(NamedTuple):
    tokens: Int[Array, " n"]
    log_probs: Float[Array, " n"]  # at the temperature (at 1 if greedy), before top-k and top-p


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """None turns a step off, and a `temperature` of None is greedy. `temperature` and `top_p` are data under `jit`."""

    temperature: float | None = 1.0
    top_k: int | None = field(default=None, metadata={"static": True})
    top_p: float | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature is None

    @usual_promotion()
    def draw(self, logits: Float[Array, "n vocab"], keys: Array) -> Draw:
        """Draws one token for each row, with that row's threefry key. The logits are float32."""
        if self.temperature is None:
            log_probs = jax.nn.log_softmax(logits)
            tokens = _best(logits)
        else:
            # With the largest logit at 0, no temperature makes one overflow.
            log_probs = jax.nn.log_softmax((logits - logits.max(axis=1, keepdims=True)) / self.temperature)
            tokens = self._sample(logits, log_probs, keys)
        return Draw(tokens, _at(log_probs, tokens))

    def _sample(self, logits: Array, log_probs: Array, keys: Array) -> Array:
        vocab = logits.shape[1]
        if self.top_k is not None and self.top_k < vocab:  # all that tie with the k-th token stay
            log_probs = jnp.where(logits < _kth_largest(logits, self.top_k), -jnp.inf, log_probs)
        scores = log_probs + gumbel_noise(keys, vocab)
        if self.top_p is None:
            return _best(scores)
        return _best_in_nucleus(scores, logits, jax.nn.softmax(log_probs), self.top_p)


def gumbel_noise(keys: Array, vocab: int) -> Float[Array, "n vocab"]:
    """Hashes each key with each token's id. The noise depends on nothing else, not even on JAX's PRNG flags."""
    words = jax.random.key_data(keys)
    ids = jnp.arange(vocab, dtype=jnp.uint32)
    return gumbel_from(scramble(scramble(words[:, :1] + ids) ^ words[:, 1:]))


def gumbel_from(bits: Array) -> Array:
    """Turns uniform uint32 into standard Gumbel noise, which is always finite.

    A rare token wins only by the noise's upper tail. That tail comes from uniform numbers near 0, where float32 keeps
    all 32 bits. Near 1 it keeps 24, and tokens rarer than 1e-8 would almost never be drawn.
    """
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, np.float32(1 - 2.0**-24))
    return -jnp.log(-jnp.log1p(-uniform))


def _kth_largest(logits: Float[Array, "n vocab"], k: int) -> Float[Array, "n 1"]:
    """The k largest logits lie in the k blocks with the largest maxima, so no whole row is sorted."""
    rows, vocab = logits.shape
    size = power_of_two_from(math.isqrt(vocab // k))
    blocks = pad_to_multiple(logits, size, value=-math.inf).reshape(rows, -1, size)
    _, best_blocks = lax.top_k(blocks.max(axis=2), k)
    candidates = jnp.take_along_axis(blocks, best_blocks[..., None], axis=1)
    largest, _ = lax.top_k(candidates.reshape(rows, -1), k)
    return largest.min(axis=1, keepdims=True)


def _best_in_nucleus(scores: Array, logits: Array, probs: Array, top_p: float) -> Int[Array, " n"]:
    """Returns the token with the best score among those that top-p keeps, with no sort.

    Top-p keeps the first token in rank, and each other one if those ahead of it have less than `top_p` in all. If the
    best token fails that test, so do all behind it, and the best of those ahead is tried next. A row needs about
    1 + ln(1 / top_p) tries.
    """
    ids = jnp.arange(logits.shape[1], dtype=jnp.int32)

    def is_ahead_of(tokens: Array) -> Array:
        """Of equal logits the higher id ranks first, as in transformers."""
        logit = _at(logits, tokens)[:, None]
        return (logits > logit) | ((logits == logit) & (ids > tokens[:, None]))

    def is_dropped(tokens: Array) -> Array:
        ahead = jnp.where(is_ahead_of(tokens), probs, 0).sum(axis=1)
        return (ahead >= top_p) & (ahead > 0)

    def try_again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, dropped = state
        tokens = jnp.where(dropped, _best(jnp.where(is_ahead_of(tokens), scores, -jnp.inf)), tokens)
        return tokens, is_dropped(tokens)

    first = _best(scores)
    tokens, _ = lax.while_loop(lambda state: state[1].any(), try_again, (first, is_dropped(first)))
    return tokens


def _best(scores: Float[Array, "n vocab"]) -> Int[Array, " n"]:
    return lax.argmax(scores, 1, jnp.int32)


def _at(values: Float[Array, "n vocab"], tokens: Int[Array, " n"]) -> Float[Array, " n"]:
    return jnp.take_along_axis(values, tokens[:, None], axis=1)[:, 0]
