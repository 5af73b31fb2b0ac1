from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcp import ring_attention
from jaxcp.models.architecture import Architecture, read_architecture
from jaxcp.models.layers import Context
from jaxcp.models.llama import Llama, LlamaLayer
from jaxcp.models.loss import MAX_CHUNK, token_losses
from jaxcp.models.stack import LayerStack, find_pattern
from tests.cases import cpu_mesh
from tests.training.helpers import SIZES


@pytest.mark.parametrize(
    ("kinds", "pattern"),
    [("a", (0, 1, 1)), ("aaaa", (0, 1, 4)), ("abababa", (0, 2, 3)), ("xxaaaaa", (2, 1, 5)), ("xaabaabaaba", (1, 3, 3))],
)
def test_the_pattern_leaves_the_fewest_layers_to_compile(kinds, pattern):
    assert find_pattern(kinds) == pattern


def test_prefix_pattern_and_remainder_run_as_a_plain_list_of_layers_would():
    kinds = [{"s": "sliding_attention", "f": "full_attention"}[letter] for letter in "ffsfsfss"]
    architecture = Architecture(**SIZES | {"num_hidden_layers": 8, "layer_types": kinds, "sliding_window": 3})
    make_layer, key = partial(LlamaLayer, architecture, "float32"), jax.random.key(0)
    stack = LayerStack(kinds, make_layer, key)
    assert [len(stack.prefix), len(stack.pattern), len(stack.remainder)] == [1, 2, 1]

    context = Context(jnp.arange(8)[None], partial(jax.nn.dot_product_attention, is_causal=True))
    x = expected = jax.random.normal(key, (1, 8, 32))
    for depth, kind in enumerate(kinds):
        expected = make_layer(kind, jax.random.fold_in(key, depth))(expected, context)
    np.testing.assert_allclose(stack(x, context), expected, atol=1e-4)


def test_a_sliding_window_counts_the_token_itself():
    zeros, window = jnp.zeros((1, 12, 1, 1)), Architecture(**SIZES, sliding_window=4).window("sliding_attention")
    indices = jnp.arange(12.0).reshape(zeros.shape)
    out = ring_attention(zeros, zeros, indices, mesh=cpu_mesh(2), is_causal=True, local_window_size=window)
    assert np.ravel(out)[10] == pytest.approx(8.5)


def test_the_program_does_not_grow_with_depth():
    def program_lines(depth):
        architecture = Architecture(**SIZES | {"num_hidden_layers": depth})
        model = jax.eval_shape(lambda: Llama(architecture, "float32", jax.random.key(0)))
        context = Context(jnp.arange(8)[None], partial(ring_attention, implementation="xla"))
        return jax.jit(lambda m: m.hidden(jnp.zeros((1, 8), int), context)).lower(model).as_text().count("\n")

    assert program_lines(40) == program_lines(4)


def test_llama_3_8b_has_its_published_size():
    model = jax.eval_shape(lambda: Llama(read_architecture("models/llama3_8b.yaml"), "bfloat16", jax.random.key(0)))
    assert sum(x.size for x in jax.tree.leaves(model)) == 8_030_261_248
    assert {x.dtype.name for x in jax.tree.leaves(model)} == {"float32"}


def test_the_chunked_loss_is_plain_cross_entropy():
    rng = np.random.default_rng(0)
    shape = 2, 2 * (MAX_CHUNK + 1)  # three uneven chunks on each of two devices
    hidden, head, weights = (rng.standard_normal(size, np.float32) for size in [(*shape, 8), (11, 8), shape])
    targets = rng.integers(-1, 11, shape)

    def plain(hidden, head):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ head.T, targets.clip(0)) * (targets >= 0)

    def with_gradients(losses):
        values, pull_back = jax.vjp(losses, hidden, head)
        return values, *pull_back(weights)

    with jax.set_mesh(cpu_mesh(2)):
        actual = jax.jit(lambda: with_gradients(partial(token_losses, targets=jnp.asarray(targets))))()
    for got, wanted in zip(actual, with_gradients(plain), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


def test_the_logits_never_exist_whole():
    tokens, vocab = 64 * MAX_CHUNK, 4096
    shapes = map(jax.ShapeDtypeStruct, [(1, tokens, 8), (vocab, 8), (1, tokens)], ["float32", "float32", "int32"])
    compiled = jax.jit(jax.grad(lambda *x: token_losses(*x).sum(), (0, 1))).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * tokens * vocab / 10
