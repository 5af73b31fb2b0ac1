"""The one suite that every kernel passes."""

from dataclasses import replace

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcp import attention
from jaxcp.api import plan
from jaxcp.kernels.contract import Attended, Keys, Queries
from jaxcp.kernels.pallas import PallasKernel
from jaxcp.kernels.pallas.settings import Setting, Settings
from jaxcp.kernels.select import choose_kernel
from jaxcp.kernels.xla import XlaKernel
from jaxcp.strategies.softmax import upstream_of
from tests.cases import Case, assert_close

# Small tiles of different sizes, so that short rows have tiles of every kind.
SMALL_TILES = Settings(Setting(32, 16, 4, 2), Setting(16, 32, 4, 2), Setting(32, 16, 4, 2))


@pytest.fixture(params=["xla", "pallas interpreted", pytest.param("pallas on a gpu", marks=pytest.mark.gpu)])
def kernel(request):
    with jax.default_matmul_precision("highest"):  # a GPU would round float32 to TF32
        if request.param == "xla":
            yield XlaKernel(max_tile=32, scores_per_step=2048)
        elif request.param == "pallas interpreted":
            yield PallasKernel((9, 0), interpret=True, settings=SMALL_TILES)
        else:
            yield choose_kernel("pallas", jax.devices()[0], 256)


def run(kernel, case, inputs, cotangents, labels):
    @jax.jit
    def both(queries, keys, cotangents):
        result = kernel.forward(queries, keys, case.scoring())
        gradients = kernel.backward(queries, keys, upstream_of(result, Attended(*cotangents)), case.scoring())
        return *result, gradients.queries.q, gradients.keys.k, gradients.keys.v

    q, k, v = inputs
    return both(Queries(q, labels[0]), Keys(k, v, labels[1]), cotangents)


def check(kernel, case, monkeypatch):
    """On one device `attention` only turns the options into the kernel's inputs."""
    monkeypatch.setattr(plan, "choose_kernel", lambda *_: kernel)
    case.check(case.bound(attention))


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 24))])
def test_generated_cases(kernel, seed, monkeypatch):
    check(kernel, Case.generated(seed, max_length=200), monkeypatch)


@pytest.mark.parametrize("bias", ["bhqk", "bhk"])
def test_every_option_at_once(kernel, bias, monkeypatch):
    options = {"packed": True, "window": (40, 25), "soft_cap": 3.0, "alibi": True, "sinks": True, "dropout": 0.2}
    check(kernel, Case(length=90, key_length=100, is_causal=False, bias=bias, **options), monkeypatch)


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(80, 80), (192, 128), *(pytest.param(dim, dim, marks=pytest.mark.slow) for dim in (32, 64, 96, 112, 128, 256))],
)
def test_head_dims_with_the_tiles_that_ship(kernel, dim, value_dim, monkeypatch):
    shipped = XlaKernel() if kernel.name == "xla" else replace(kernel, settings=None)
    check(
        shipped,
        Case(batch=1, length=300, heads=2, key_heads=1, dim=dim, value_dim=value_dim, dtype="float16"),
        monkeypatch,
    )


def test_the_order_of_tokens_does_not_matter(kernel):
    case = Case(length=70, packed=True, window=(20, 0))
    order = np.random.default_rng(0).permutation(case.length)
    inputs, cotangents, labels, expected = jax.tree.map(
        lambda x: np.asarray(x)[:, order], (*case.arrays(), case.labels(), case.expected())
    )
    assert_close(run(kernel, case, inputs, cotangents, labels), expected, 1e-5)


@pytest.mark.parametrize("cause", ["causality", "documents", "window"])
def test_empty_tiles_are_never_read(kernel, cause):
    """A masked tile would still spread its NaN, since zero times NaN is NaN."""
    case = Case(batch=1, length=512, is_causal=cause == "causality", window=(9, 9) if cause == "window" else None)
    labels = case.labels()
    if cause == "documents":
        labels = [each._replace(segment=each.place // 256) for each in labels]
    (q, k, v), (dout, dlse) = case.arrays()
    clean = run(kernel, case, (q, k, v), (dout, dlse), labels)

    early, late = np.s_[:, :128], np.s_[:, 384:]
    late_values, early_dout = v.copy(), dout.copy()
    late_values[late] = early_dout[early] = np.nan
    out, _, dq, _, _ = run(kernel, case, (q, k, late_values), (dout, dlse), labels)
    *_, dk, dv = run(kernel, case, (q, k, v), (early_dout, dlse), labels)
    expected = clean[0][early], clean[2][early], clean[3][late], clean[4][late]
    assert_close((out[early], dq[early], dk[late], dv[late]), expected, 0, ("out", "dq", "dk", "dv"))
    assert jnp.isnan(out[late]).any()


def test_key_heads_are_not_repeated(kernel):
    case = Case(batch=1, length=16, key_length=4096, heads=32, key_heads=1)
    traced = jax.make_jaxpr(lambda *arguments: run(kernel, case, *arguments))(*case.arrays(), case.labels())

    def sizes(jaxpr):
        yield from (output.aval.size for equation in jaxpr.eqns for output in equation.outvars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from sizes(inner)

    one_head = case.key_length * case.dim
    assert one_head <= max(sizes(traced.jaxpr)) < 2 * one_head


@pytest.mark.gpu
def test_the_backward_pass_repeats_bit_for_bit_on_a_gpu():
    case, kernel = Case(length=4096, dim=64, dtype="bfloat16"), choose_kernel("pallas", jax.devices()[0], 64)
    first, second = (run(kernel, case, *case.arrays(), case.labels()) for _ in range(2))
    assert_close(first, second, 0)
