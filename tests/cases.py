"""Generated attention problems, and their comparison with dense attention."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcp.kernels.contract import Keys, Queries, Scoring
from jaxcp.kernels.reference import dense_attention
from jaxcp.mask import Labels, Mask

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


@dataclass(frozen=True)
class Case:
    seed: int = 0
    batch: int = 2
    length: int = 48
    key_length: int | None = None
    heads: int = 4
    key_heads: int = 2
    dim: int = 16
    value_dim: int | None = None
    dtype: str = "float32"
    is_causal: bool = True
    window: tuple | None = None
    packed: bool = False
    scale: float | None = None
    soft_cap: float | None = None

    @classmethod
    def generated(cls, seed, max_length):
        rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        def reach():
            return pick(None, 0, *rng.integers(1, max_length // 2, 4).tolist())

        key_heads = pick(1, 2, 3)
        return cls(
            seed=seed,
            batch=pick(1, 2),
            length=int(rng.integers(1, max_length)),
            key_length=pick(None, None, None, int(rng.integers(1, max_length))),
            heads=key_heads * pick(1, 2, 3),
            key_heads=key_heads,
            dim=pick(8, 16, 40),
            value_dim=pick(None, None, 24),
            dtype=("float32", "bfloat16", "float32", "float16", "float32")[seed % 5],
            is_causal=pick(True, True, False),
            window=pick(None, (reach(), reach())),
            packed=pick(True, True, False),
            scale=pick(None, None, 0.3, -0.2),
            soft_cap=pick(None, None, 2.0),
        )

    @property
    def keys(self):
        return self.key_length or self.length

    def arrays(self):
        """q, k and v, and the cotangents of the output and of the log-sum-exp."""
        rng = np.random.default_rng(self.seed)
        of_queries, of_keys = (self.batch, self.length, self.heads), (self.batch, self.keys, self.key_heads)
        value_dim = self.value_dim or self.dim
        shapes = (*of_queries, self.dim), (*of_keys, self.dim), (*of_keys, value_dim), (*of_queries, value_dim)
        q, k, v, dout = (rng.normal(size=shape).astype(jnp.dtype(self.dtype)) for shape in shapes)
        return (q, k, v), (dout, rng.normal(size=of_queries).astype(np.float32))

    def segments(self):
        if not self.packed:
            return None
        rng = np.random.default_rng(self.seed)
        query_ids = random_segments(rng, self.batch, self.length)
        return query_ids, random_segments(rng, self.batch, self.keys) if self.key_length else query_ids

    def labels(self):
        ids = self.segments() or [np.zeros((self.batch, length), np.int32) for length in (self.length, self.keys)]
        places = np.arange(self.keys - self.length, self.keys), np.arange(self.keys)
        return [
            Labels(jnp.asarray(segment), jnp.asarray(np.broadcast_to(place, segment.shape), jnp.int32))
            for segment, place in zip(ids, places, strict=True)
        ]

    def scoring(self):
        left, right = self.window or (None, None)
        return Scoring(Mask(left, 0 if self.is_causal else right), self.scale or self.dim**-0.5, self.soft_cap)

    def options(self):
        """The same problem, as arguments of the public functions."""
        return {
            "is_causal": self.is_causal,
            "local_window_size": self.window,
            "segment_ids": self.segments(),
            "scale": self.scale,
            "logits_soft_cap": self.soft_cap,
            "return_lse": True,
        }

    def dense(self, q, k, v):
        query_labels, key_labels = self.labels()
        return tuple(dense_attention(Queries(q, query_labels), Keys(k, v, key_labels), self.scoring()))

    def expected(self):
        inputs, cotangents = jax.tree.map(np.float32, self.arrays())
        return outputs_and_gradients(self.dense, inputs, cotangents)

    def check(self, attend):
        """Holds `attend(q, k, v) -> (out, lse)` to dense attention, token by token."""
        actual = outputs_and_gradients(attend, *self.arrays())
        assert [x.dtype.name for x in actual] == [self.dtype, "float32", *[self.dtype] * 3]
        assert_close(actual, self.expected(), TOLERANCE[self.dtype])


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
