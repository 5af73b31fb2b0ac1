import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcp import ring_attention
from jaxcp.models.context import Context
from jaxcp.models.families.gemma import Gemma2
from jaxcp.models.families.llama import Llama
from jaxcp.models.families.mistral import Mistral
from jaxcp.models.layers.basic import Init
from jaxcp.models.layers.stack import LayerStack, find_pattern
from jaxcp.ops.head import CHUNK, Head, HeadLabels, cross_entropy, token_scores, total_scores
from jaxcp.runtime.model import LanguageModel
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
    architecture = Gemma2(**SIZES | {"num_hidden_layers": 8, "layer_types": kinds, "sliding_window": 3, "head_dim": 8})
    key = jax.random.key(0)

    def new_layer(spec, key):
        return architecture.make_layer(Init(key, architecture.initializer_range), spec)

    stack = LayerStack(architecture.layers, new_layer, key)
    assert [len(stack.prefix), len(stack.pattern), len(stack.remainder)] == [1, 2, 1]

    class Dense(Context):
        def attention(self, config, *qkv, sinks):
            return jax.nn.dot_product_attention(
                *qkv, is_causal=True, scale=config.scale, local_window_size=config.window
            )

    context = Dense(cos_sin=architecture.cos_sin(jnp.arange(8)[None]), segment_ids=None, is_token=None, positions=None)
    x = expected = jax.random.normal(key, (1, 8, 32))
    for depth, blocks in enumerate(architecture.layers):
        expected, _ = new_layer(blocks, jax.random.fold_in(key, depth))(expected, context)
    np.testing.assert_allclose(stack(x, context)[0], expected, atol=1e-4)


def test_a_sliding_window_counts_the_token_itself():
    zeros, window = jnp.zeros((1, 12, 1, 1)), Mistral(**SIZES, sliding_window=4).window("sliding_attention")
    indices = jnp.arange(12.0).reshape(zeros.shape)
    out = ring_attention(zeros, zeros, indices, mesh=cpu_mesh(2), is_causal=True, local_window_size=window)
    assert np.ravel(out)[10] == pytest.approx(8.5)


def test_the_program_does_not_grow_with_depth():
    def program_lines(depth):
        model, zeros = LanguageModel.blank(Llama(**SIZES | {"num_hidden_layers": depth})), jnp.zeros((1, 8), int)
        return jax.jit(lambda model: model(zeros)).lower(model).as_text().count("\n")

    assert program_lines(40) == program_lines(4)


def total_loss(hidden, head, targets):
    return total_scores(cross_entropy, hidden, head, HeadLabels(targets)).losses


def each_score(hidden, head, targets):
    return token_scores(cross_entropy, hidden, head, HeadLabels(targets))


@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_chunked_loss_is_plain_cross_entropy(cap):
    rng = np.random.default_rng(0)
    shape = 2, CHUNK + 1  # three uneven chunks
    hidden, matrix = (jnp.asarray(rng.standard_normal(size, np.float32)) for size in [(*shape, 8), (12, 8)])
    targets = jnp.asarray(rng.integers(-1, 12, shape))

    def plain(hidden, matrix):
        logits = cap * jnp.tanh(hidden @ matrix.T / cap) if cap else hidden @ matrix.T
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0)) * (targets >= 0)
        return losses.sum() / 3, (losses, logits.argmax(-1) == targets)

    def own_part(hidden, matrix, targets):
        head = Head(matrix, cap, ("sequence",))
        loss, (of_hidden, of_head) = jax.value_and_grad(lambda *x: total_loss(*x, targets) / 3 / 2, (0, 1))(
            hidden, head
        )
        scores = each_score(hidden, head, targets)
        return (2 * loss, scores), (jax.lax.psum(of_hidden, "sequence"), of_head.matrix)

    expected = jax.value_and_grad(plain, (0, 1), has_aux=True)(hidden, matrix)
    whole, by_vocabulary = jax.P(), jax.P("sequence")
    specs = {"in_specs": (whole, by_vocabulary, whole), "out_specs": (whole, (whole, by_vocabulary))}
    actual = jax.jit(jax.shard_map(own_part, mesh=cpu_mesh(2), check_vma=False, **specs))(hidden, matrix, targets)
    assert total_loss(hidden, Head(matrix, cap), targets).item() / 3 == pytest.approx(expected[0][0].item(), rel=1e-5)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


def test_the_logits_never_exist_whole():
    tokens, vocab = 64 * CHUNK, 4096
    hidden, matrix, targets = map(jax.ShapeDtypeStruct, [(1, tokens, 8), (vocab, 8), (1, tokens)], "ffi")
    for function in (jax.grad(total_loss, (0, 1)), each_score):
        compiled = jax.jit(function).lower(hidden, Head(matrix), targets).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 4 * tokens * vocab / 10
