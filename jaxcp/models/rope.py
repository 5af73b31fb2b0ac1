"""Rotary position embeddings (RoPE; Su et al., arXiv 2104.09864) and their scalings, as transformers computes them.

RoPE rotates pair i of a query or a key by the angle `position * theta ** (-2i / dim)`. A scaling lowers some of those
frequencies, so that the model can take longer sequences. YaRN (Peng et al., arXiv 2309.00071) is one.

Two scalings depend on how long a document is. `longrope` (Ding et al., arXiv 2402.13753) has one set of factors for
documents within the original length and another for longer ones. `dynamic` raises theta with the length.
"""

import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxcp._schema import Section
from jaxcp._shapes import Float, Int

_FAR, _STRIDE = 65_536, 4096
_SHORT_TAU = 6.28125  # it has 8 bits, so float32 holds its multiples exactly
_LENGTH = "original_max_position_embeddings"
_KEYS = {  # of each type: those that it needs, and those that it may have
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "longrope": (("short_factor", "long_factor"), ("factor", _LENGTH, "attention_factor")),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (_LENGTH,)),
    "yarn": (
        (),
        ("factor", _LENGTH, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


class RopeScaling(Section):
    rope_type: Literal["default", "linear", "dynamic", "llama3", "longrope", "yarn"]
    factor: float | None = Field(None, ge=1)
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool | None = None
    short_factor: tuple[PositiveFloat, ...] | None = None
    long_factor: tuple[PositiveFloat, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_the_older_name(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "type" not in values:
            return values
        values = dict(values)
        if values.setdefault("rope_type", older := values.pop("type")) != older:
            raise ValueError(f"rope_scaling has type={older!r} but rope_type={values['rope_type']!r}; keep one.")
        return values

    @model_validator(mode="after")
    def _check_keys_suit_the_type(self) -> "RopeScaling":
        (needed, allowed), given = _KEYS[self.rope_type], self.as_json()
        if missing := [key for key in needed if key not in given]:
            raise ValueError(f"rope_scaling of type {self.rope_type} needs {' and '.join(missing)}; set it.")
        if idle := [key for key in given if key not in ("rope_type", *needed, *allowed)]:
            raise ValueError(f"rope_scaling.{idle[0]}={given[idle[0]]} has no effect on {self.rope_type}; remove it.")
        if (self.high_freq_factor or 1) < (self.low_freq_factor or 0):
            raise ValueError(
                f"rope_scaling.high_freq_factor={self.high_freq_factor} is below low_freq_factor; raise it."
            )
        if (self.beta_fast or 32) < (self.beta_slow or 1):
            raise ValueError(f"rope_scaling.beta_fast={self.beta_fast or 32} must not be below beta_slow; raise it.")
        return self

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def with_betas(self) -> "RopeScaling":
        """Spells out the defaults of YaRN's two bounds."""
        betas = {"beta_fast": self.beta_fast or 32.0, "beta_slow": self.beta_slow or 1.0}
        return self.model_copy(update=betas) if self.rope_type == "yarn" else self

    def completed(self, original_length: int, length: int) -> "RopeScaling":
        """Fills in `factor` and the original length, so that the result no longer depends on the maximum length."""
        if self.rope_type not in ("llama3", "longrope", "yarn"):
            return self
        original = self.original_max_position_embeddings or original_length
        return self.model_copy(update={_LENGTH: original, "factor": self.factor or length / original})


def _angles(positions: Array, frequencies: Any) -> Array:
    """Returns `positions * frequencies`, less some whole turns, within 0.005 rad up to position 16M.

    transformers takes that product in float32, which is off by 0.5 rad at position 10M. Near positions keep its
    rounding. A far one is split into `high * 4096 + low`, and the whole turns are taken out of `4096 * frequency`
    before that is multiplied by `high`. They are taken out in two steps, of which the first is exact (Cody and Waite).
    """
    high, low = (part.astype(jnp.float32) for part in jnp.divmod(positions.astype(jnp.int32), _STRIDE))
    turns = (_STRIDE * frequencies / math.tau).round()
    per_stride = (_STRIDE * frequencies - turns * _SHORT_TAU) - turns * (math.tau - _SHORT_TAU)
    far = low * frequencies + high * per_stride
    return jnp.where(positions.astype(jnp.int32) < _FAR, positions.astype(jnp.float32) * frequencies, far)


class CosSin(NamedTuple):
    """Each token's cosines and sines, `[batch, seq, 1, pairs]`."""

    cos: Array
    sin: Array

    def apply(
        self, x: Float[Array, "batch seq heads dim"], is_interleaved: bool = False
    ) -> Float[Array, "batch seq heads dim"]:
        """Rotates each pair `(x[i], x[i + pairs])`, in float32. Any dims after those stay as they are.

        Interleaved pairs are `(x[2 i], x[2 i + 1])`, and come back in the other order. That changes no product of q and
        k, since both get the same shuffle.
        """
        pairs = self.cos.shape[-1]
        if is_interleaved:
            x = jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)
        first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        turned = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return jnp.concatenate([*turned, rest], axis=-1).astype(x.dtype)


class Rope(NamedTuple):
    dim: int
    theta: float
    scaling: Any = None  # a completed `RopeScaling`, which has every key that its type needs
    length: int = 0  # the model's maximum, from which a `dynamic` scaling starts
    turning_pairs: int | None = None  # if it is given, the slower pairs do not turn at all

    @property
    def fixed_length(self) -> float:
        """All documents up to this length get the same frequencies."""
        if self.scaling and self.scaling.rope_type == "longrope":
            return float(self.scaling.original_max_position_embeddings)
        return float(self.length) if self.scaling and self.scaling.rope_type == "dynamic" else math.inf

    def longest_alike(self, length: int) -> float:
        """Returns the length of the longest document that gets the same frequencies as one of this length."""
        if length <= self.fixed_length:
            return self.fixed_length
        return float(length) if self.scaling.rope_type == "dynamic" else math.inf

    def cos_sin(self, positions: Int[Array, "batch seq"], lengths: Int[Array, "batch seq"] | None = None) -> CosSin:
        """`lengths` are those of the tokens' documents. They may be left out if none exceeds `fixed_length`."""
        frequencies: Any = self.frequencies()
        if lengths is not None and self.fixed_length < math.inf:
            lengths = lengths[..., None, None]
            frequencies = jnp.where(lengths > self.fixed_length, self._long_frequencies(lengths), frequencies)
        angles = _angles(positions[..., None, None], frequencies)
        return CosSin(jnp.cos(angles) * self.amplitude(), jnp.sin(angles) * self.amplitude())

    def frequencies(self) -> np.ndarray:
        """Radians per token of each pair: `theta ** (-2 i / dim)`, blended with that frequency divided by `factor`."""
        if self.scaling and self.scaling.rope_type == "longrope":
            return 1 / (np.float32(self.scaling.short_factor) * self._periods())
        plain = 1 / self._periods()
        if self.turning_pairs is not None:
            plain[self.turning_pairs :] = 0
        if self.scaling is None or self.scaling.rope_type == "dynamic":
            return plain
        slowed = np.clip(self._share_slowed(plain), 0, 1, dtype=np.float32)
        return slowed * (plain / self.scaling.factor) + (1 - slowed) * plain

    def _periods(self) -> np.ndarray:
        # Rounded where transformers rounds, since a frequency's last bit shows after thousands of tokens.
        return (self.theta ** self._exponents().astype(np.float64)).astype(np.float32)

    def _exponents(self) -> np.ndarray:
        return np.arange(0, self.dim, 2, dtype=np.float32) / self.dim

    def _long_frequencies(self, lengths: Array) -> Any:
        if self.scaling.rope_type == "longrope":
            return 1 / (np.float32(self.scaling.long_factor) * self._periods())
        growth = self.scaling.factor * jnp.maximum(lengths / self.length, 1) - (self.scaling.factor - 1)
        return 1 / (self.theta * growth ** (self.dim / max(self.dim - 2, 1))) ** self._exponents()

    def _share_slowed(self, plain: np.ndarray) -> np.ndarray:
        """Pairs that turn often within the original length stay as they are, and those that barely turn are slowed."""
        scaling, length = self.scaling, self.scaling.original_max_position_embeddings
        if scaling.rope_type == "linear":
            return np.ones_like(plain)
        if scaling.rope_type == "llama3":
            full_turns = length * plain / math.tau
            if scaling.high_freq_factor == scaling.low_freq_factor:  # as in Llama 4, which blends no pair
                return (full_turns < scaling.low_freq_factor).astype(np.float32)
            return (scaling.high_freq_factor - full_turns) / (scaling.high_freq_factor - scaling.low_freq_factor)

        def pair_that_makes(full_turns: float) -> float:
            return self.dim / 2 * math.log(length / (full_turns * math.tau), self.theta)

        first, last = pair_that_makes(scaling.beta_fast or 32.0), pair_that_makes(scaling.beta_slow or 1.0)
        if scaling.truncate is not False:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dim - 1)
        return (np.arange(len(plain), dtype=np.float32) - first) / (last - first or 0.001)

    def amplitude(self) -> float:
        """YaRN and LongRoPE lengthen queries and keys, so that attention stays as sharp over more tokens."""
        scaling = self.scaling
        if scaling and scaling.rope_type == "longrope":
            growth = math.log(max(scaling.factor, 1), max(scaling.original_max_position_embeddings, 2))
            return scaling.attention_factor or math.sqrt(1 + growth)
        if scaling is None or scaling.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(scaling.factor, 1))
        over, under = (scaling.mscale, scaling.mscale_all_dim) if scaling.mscale and scaling.mscale_all_dim else (1, 0)
        return scaling.attention_factor or (1 + over * growth) / (1 + under * growth)
