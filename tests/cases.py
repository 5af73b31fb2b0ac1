"""Generated attention problems, and their comparison with dense attention."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcp.attn.agreement import dense_attention
from jaxcp.attn.kernels.contract import Keys, Queries, Scoring
from jaxcp.attn.kernels.pairs import dropout_seeds
from jaxcp.attn.masks import Labels, Mask

TOLERANCE = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}
NAMES = ("out", "lse", "dq", "dk", "dv")


def cpu_mesh(devices):
    return Mesh(np.array(jax.devices("cpu")[:devices]), ("sequence",))


def random_segments(rng, batch, length):
    """Packed documents with padding at the end. One row in three has ids that recur, and holes."""
    rows = []
    for _ in range(batch):
        ids = np.searchsorted(np.sort(rng.integers(0, length + 1, rng.integers(0, 5))), np.arange(length), "right")
        if rng.random() < 1 / 3:
            ids = rng.integers(-1, 3, 6)[ids]
        rows.append(np.where(np.arange(length) < length - rng.integers(0, length // 4 + 1), ids, -1))
    return np.array(rows, np.int32)


def in_ranges(queries, keys, key_range=(None, None), query_range=(None, None), segment_ids=None):
    """The dense `[batch, queries, keys]` mask that these arguments of `attention` stand for."""
    visible, i, j = np.ones((1, queries, keys), bool), np.arange(queries)[:, None], np.arange(keys)
    for (start, stop), own, other in [(key_range, np.s_[:, :, None], j), (query_range, np.s_[:, None, :], i)]:
        visible = visible if start is None else visible & (np.asarray(start)[own] <= other)
        visible = visible if stop is None else visible & (other < np.asarray(stop)[own])
    if segment_ids is not None:
        visible = visible & (segment_ids[:, :, None] == segment_ids[:, None]) & (segment_ids[:, None] >= 0)
    return visible


@dataclass(frozen=True)
class Case:
    seed: int = 0
    batch: int = 2
    length: int = 48
    key_length: int | None = None
    heads: int = 4
    kv_heads: int = 2
    dim: int = 16
    value_dim: int | None = None
    dtype: str = "float32"
    is_causal: bool = True
    window: tuple | None = None
    packed: bool = False
    scale: float | None = None
    soft_cap: float | None = None
    bias: str | None = None  # the axes along which it varies, of b(atch), h(eads), q(ueries) and k(eys)
    alibi: bool = False
    sinks: bool = False
    dropout: float = 0.0
    ranges: str = ""  # which ends are given: k and K are the start and stop of key_range, and q and Q of query_range

    @classmethod
    def generated(cls, seed, max_length):
        rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        def reach():
            return pick(None, 0, *rng.integers(1, max_length // 2, 4).tolist())

        kv_heads = pick(1, 2, 3)
        return cls(
            seed=seed,
            batch=pick(1, 2),
            length=int(rng.integers(1, max_length)),
            key_length=pick(None, None, None, int(rng.integers(1, max_length))),
            heads=kv_heads * pick(1, 2, 3),
            kv_heads=kv_heads,
            dim=pick(8, 16, 40),
            value_dim=pick(None, None, 24),
            dtype=("float32", "bfloat16", "float32", "float16", "float32")[seed % 5],
            is_causal=pick(True, True, False),
            window=pick(None, (reach(), reach())),
            packed=pick(True, True, False),
            scale=pick(None, None, 0.3, -0.2),
            soft_cap=pick(None, None, 2.0),
            bias=pick(None, None, None, "bhqk", "hqk", "qk", "bk", "hk", "bq"),
            alibi=pick(False, False, True),
            sinks=pick(False, False, True),
            dropout=pick(0.0, 0.0, 0.3),
        )

    @property
    def keys(self):
        return self.key_length or self.length

    def arrays(self):
        """q, k, v and any other differentiable inputs, and the cotangents of the output and of the log-sum-exp."""
        rng = np.random.default_rng(self.seed)
        of_queries, of_keys = (self.batch, self.length, self.heads), (self.batch, self.keys, self.kv_heads)
        value_dim = self.value_dim or self.dim
        shapes = (*of_queries, self.dim), (*of_keys, self.dim), (*of_keys, value_dim), (*of_queries, value_dim)
        q, k, v, dout = (rng.normal(size=shape).astype(jnp.dtype(self.dtype)) for shape in shapes)
        return (q, k, v, *self.extras().values()), (dout, rng.normal(size=of_queries).astype(np.float32))

    def extras(self):
        rng, extras = np.random.default_rng([self.seed, 1]), {}
        if self.bias:
            sizes = zip("bhqk", (self.batch, self.heads, self.length, self.keys), strict=True)
            bias = rng.normal(size=[size if axis in self.bias else 1 for axis, size in sizes])
            extras["bias"] = np.where(rng.random(bias.shape) < 0.1, -np.inf, bias)
        if self.alibi:
            extras["alibi_slopes"] = rng.random(self.heads) / 8
        if self.sinks:
            extras["sinks"] = rng.normal(size=self.heads)
        return {name: np.float32(x) for name, x in extras.items()}

    def bound(self, function, **options):
        """`function` with this case's options, as a function of the differentiable inputs."""

        def attend(q, k, v, *extras):
            return function(q, k, v, **self.options() | options, **dict(zip(self.extras(), extras, strict=True)))

        return attend

    def segments(self):
        if not self.packed:
            return None
        rng = np.random.default_rng(self.seed)
        query_ids = random_segments(rng, self.batch, self.length)
        return query_ids, random_segments(rng, self.batch, self.keys) if self.key_length else query_ids

    def range_options(self):
        """Ends that hold for a run of tokens, so that tiles of every kind occur. Some are reversed or out of bounds."""
        rng = np.random.default_rng([self.seed, 2])

        def end(letter, tokens, others):
            low, high = (0.4, 1.3) if letter.isupper() else (-0.3, 0.55)
            values = rng.uniform(low * others, high * others + 1, (self.batch, 6)).astype(np.int32)
            by_run = values[:, np.sort(rng.integers(0, 6, tokens))]
            return by_run + rng.integers(0, 2, by_run.shape, np.int32) if letter in self.ranges else None

        sides = {"key_range": ("kK", self.length, self.keys), "query_range": ("qQ", self.keys, self.length)}
        ranges = {name: tuple(end(letter, *sizes) for letter in letters) for name, (letters, *sizes) in sides.items()}
        return ranges if self.ranges else {}

    def labels(self):
        ids = self.segments() or [np.zeros((self.batch, length), np.int32) for length in (self.length, self.keys)]
        places = np.arange(self.keys - self.length, self.keys), np.arange(self.keys)
        return [
            Labels(jnp.asarray(segment), jnp.asarray(np.broadcast_to(place, segment.shape), jnp.int32))
            for segment, place in zip(ids, places, strict=True)
        ]

    def scoring(self):
        left, right = self.window or (None, None)
        mask = Mask(left, 0 if self.is_causal else right)
        return Scoring(mask, self.scale or self.dim**-0.5, self.soft_cap, self.dropout)

    def options(self):
        """The same problem, as arguments of the public functions."""
        return {
            "is_causal": self.is_causal,
            "local_window_size": self.window,
            "segment_ids": self.segments(),
            "scale": self.scale,
            "logits_soft_cap": self.soft_cap,
            "dropout_rate": self.dropout,
            "dropout_key": jax.random.key(self.seed),
            "return_lse": True,
            **self.range_options(),
        }

    def dense(self, q, k, v, *extras, labels=None):
        query_labels, key_labels = labels or self.labels()
        given = dict(zip(self.extras(), extras, strict=True))
        bias = given["bias"].swapaxes(1, 2) if self.bias else None
        if self.ranges:
            hidden = np.where(in_ranges(self.length, self.keys, **self.range_options()), 0, -np.inf)
            bias = np.float32(hidden[:, :, None]) + (0 if bias is None else bias)
        slopes = given["alibi_slopes"][:, None] if self.alibi else None
        queries = Queries(q, query_labels, bias, slopes, self.seeds(query_labels))
        out, lse = dense_attention(queries, Keys(k, v, key_labels), self.scoring())
        out /= 1 - self.dropout
        if not self.sinks:
            return out, lse
        total = jnp.exp(jnp.where(lse > -jnp.inf, lse, 0))
        with_sink = total + jnp.exp(given["sinks"])
        return out * (total / with_sink)[..., None], jnp.where(lse > -jnp.inf, jnp.log(with_sink), -jnp.inf)

    def seeds(self, labels):
        if not self.dropout:
            return None
        return dropout_seeds(
            jax.random.key(self.seed), jnp.arange(self.batch), jnp.arange(self.heads), labels.token_index
        )

    def expected(self, labels=None):
        inputs, cotangents = jax.tree.map(np.float32, self.arrays())
        return outputs_and_gradients(partial(self.dense, labels=labels), inputs, cotangents)

    def check(self, attend, labels=None):
        """Holds `attend(*inputs) -> (out, lse)` to dense attention, token by token."""
        actual = outputs_and_gradients(attend, *self.arrays())
        assert [x.dtype.name for x in actual[:5]] == [self.dtype, "float32", *[self.dtype] * 3]
        expected = self.expected(labels)
        assert_close(actual[:5], expected[:5], TOLERANCE[self.dtype])
        # These are sums over up to all pairs, whose terms largely cancel.
        assert_close(actual[5:], expected[5:], 4 * TOLERANCE[self.dtype], list(self.extras()))


def outputs_and_gradients(attend, inputs, cotangents):
    @jax.jit
    def both(inputs, cotangents):
        outputs, pull_back = jax.vjp(attend, *inputs)
        return (*outputs, *pull_back(cotangents))

    return both(inputs, cotangents)


def assert_close(actual, expected, tolerance, names=NAMES):
    """The tolerance is relative to each array's largest value, or to 1 if that is smaller."""
    for name, got, wanted in zip(names, actual, expected, strict=True):
        got, wanted = np.asarray(got, np.float32), np.asarray(wanted, np.float32)
        size = np.abs(wanted).max(where=np.isfinite(wanted), initial=1)
        assert got.shape == wanted.shape, name
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * size, equal_nan=False, err_msg=name)


def relative_rms(found, expected):
    return np.linalg.norm(np.asarray(found, np.float32) - expected) / np.linalg.norm(expected)
