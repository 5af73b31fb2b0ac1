"""A loaded model takes embeddings in place of its tokens' own, as transformers' models do."""

import copy
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import NamedSharding, P
from jax.sharding import AxisType

import jaxcp
from jaxcp import TokenOrder, masks
from jaxcp.parallel import sharding
from jaxcp.train import Trainer
from tests.cases import in_ranges
from tests.grids import grid
from tests.hf.helpers import VARIANTS, random_tokens, tiny_model
from tests.hf.test_runtime import IDS, TOKENS, assert_same, mesh_with, oracle

WIDTH = 32
GIVEN, COTANGENTS = np.random.default_rng(1).standard_normal((2, *TOKENS.shape, WIDTH), np.float32)
IS_TOKEN = (IDS >= 0)[..., None]


@pytest.fixture(autouse=True)
def split_even_tiny_matrices(monkeypatch):
    monkeypatch.setattr(sharding, "SMALLEST_SPLIT_MATRIX", 1)


def in_transformers(module, tokens, inputs_embeds, **options):
    """Gemma 4 takes what it reads from the ids as one more argument."""
    if getattr(module.config, "hidden_size_per_layer_input", 0):
        options["per_layer_inputs"] = module.base_model.get_per_layer_inputs(tokens)
    return module(inputs_embeds=inputs_embeds, use_cache=False, **options)


def states_and_gradient_in_transformers(variant):
    """Runs each document by itself. Padding gets zeros."""
    given = torch.tensor(GIVEN, requires_grad=True)
    states = torch.zeros(GIVEN.shape)
    for row, ids in enumerate(IDS):
        for document in set(ids) - {-1}:
            at = np.s_[row : row + 1, ids == document]
            output = in_transformers(oracle(variant).base_model, torch.tensor(TOKENS[at]).long(), given[at])
            states[at] = output.last_hidden_state
    (gradient,) = torch.autograd.grad(states, given, torch.tensor(COTANGENTS))
    return states.detach().numpy(), gradient.numpy()


def assert_is_transformers(variant, hidden_states, tolerance=1e-4):
    """`hidden_states` is a function of the embeddings, which hold NaN on padding."""

    @jax.jit
    def states_and_gradient(given):
        states, pull_back = jax.vjp(lambda x: jnp.where(IS_TOKEN, hidden_states(x), 0).astype("float32"), given)
        return states, *pull_back(COTANGENTS)

    found = states_and_gradient(np.where(IS_TOKEN, GIVEN, np.nan))
    for x, expected in zip(found, states_and_gradient_in_transformers(variant), strict=True):
        np.testing.assert_allclose(x, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("variant", grid(VARIANTS, in_ci=["gpt2", "gemma4"]))
def test_logits_and_gradients_are_transformers(variant):
    """The embeddings are the model's own plus noise, so that the table's gradient comes through `embed`."""
    original = copy.deepcopy(oracle(variant))
    model = jaxcp.hf.from_torch(original, mesh=mesh_with(sequence=2))
    tokens, noise = TOKENS[:1].copy(), 0.2 * GIVEN[:1]
    tokens[0, 20:22] = 0, 3  # the ids of padding, whose embeddings a lookup does not train
    targets = np.roll(tokens, 1)

    def loss(model, noise):
        own = model.embed(tokens)
        logits = model(tokens, inputs_embeds=own + noise)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).mean(), (own, logits)

    (gradients, by_token), (own, logits) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(model, noise)

    ids, torch_noise = torch.tensor(tokens).long(), torch.tensor(noise, requires_grad=True)
    expected_own = original.get_input_embeddings()(ids)
    expected = in_transformers(original, ids, expected_own + torch_noise).logits
    torch.nn.functional.cross_entropy(expected[0], torch.tensor(targets[0]).long()).backward()
    np.testing.assert_allclose(own, expected_own.detach(), rtol=1e-6)
    np.testing.assert_allclose(logits, expected.detach(), rtol=0, atol=1e-4)
    sizes = torch_noise.grad.abs().amax(-1, keepdim=True).numpy()
    np.testing.assert_allclose(by_token / sizes, torch_noise.grad.numpy() / sizes, rtol=0, atol=1e-4)
    by_name = jaxcp.hf.to_torch(gradients, as_state_dict=True)
    for name, weight in original.named_parameters():
        largest = weight.grad.abs().max().item()
        np.testing.assert_allclose(by_name[name], weight.grad, rtol=0, atol=1e-4 * largest + 1e-7, err_msg=name)


@pytest.mark.parametrize(
    ("variant", "dtype", "method"),
    grid(
        [("gemma4", "float32"), ("gemma2", "bfloat16"), ("gpt2", "float32")],
        ["__call__", "hidden_states", "log_probs"],
        in_ci=[("gemma2", "bfloat16", "log_probs")],
    ),
)
def test_the_models_own_embeddings_give_exactly_the_results_of_the_ids(variant, dtype, method):
    model = jaxcp.hf.from_torch(oracle(variant), mesh=mesh_with(tensor=2, sequence=2), dtype=dtype)
    own = model.embed(TOKENS)
    assert own.dtype == dtype
    call = getattr(model, method)
    np.testing.assert_array_equal(call(TOKENS, IDS, inputs_embeds=own), call(TOKENS, IDS))


LAYOUTS = {
    "no mesh": ("llama3", {}, {}),
    "zigzag": ("llama3", {"sequence": 3}, {"strategy": "ring", "remat": "offload"}),
    "contiguous": ("llama3", {"data": 2, "sequence": 2}, {"strategy": "ulysses", "lora": {"rank": 2}}),
    "all axes": ("gemma4", {"fsdp": 2, "tensor": 2, "sequence": 2}, {"strategy": "ring", "mlp_tile": 3}),
    "explicit": ("gpt2", {"axis_type": AxisType.Explicit, "tensor": 2, "sequence": 2}, {}),
    "two axes": ("mistral", {"b": 2, "a": 2}, {"axis": ("a", "b"), "strategy": "ring"}),
    "recurrent": ("qwen3_next", {"sequence": 2}, {"expert": 2, "strategy": "ring"}),
}


@pytest.mark.parametrize("name", grid(LAYOUTS, in_ci=["all axes"]))
def test_on_any_mesh_with_packed_rows_and_nan_on_padding(name):
    variant, sizes, options = LAYOUTS[name]
    model = jaxcp.hf.from_torch(oracle(variant), mesh=mesh_with(**sizes) if sizes else None, **options)
    assert_is_transformers(variant, lambda x: model.hidden_states(TOKENS, IDS, inputs_embeds=x))


def order_of(kind, devices):
    if kind == "dealt":
        return TokenOrder.dealt(IDS, devices, is_causal=True)
    return getattr(TokenOrder, kind)(TOKENS.shape[1], devices)


@pytest.mark.parametrize("kind", grid(["contiguous", "zigzag", "striped", "dealt"], in_ci=["dealt"]))
def test_in_any_token_order(kind):
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(data=2, sequence=2))
    order = order_of(kind, 2)
    tokens = order.reorder(TOKENS)
    table = oracle("llama3").get_input_embeddings().weight.detach().numpy()
    np.testing.assert_array_equal(model.embed(tokens).restore(), table[TOKENS])
    assert_is_transformers(
        "llama3", lambda x: model.hidden_states(tokens, IDS, inputs_embeds=order.reorder(x, fill=np.nan)).restore()
    )


@pytest.mark.parametrize("mode", grid(["shard_map", "vmap", "vmap over a mesh axis"]))
def test_inside_the_users_own_transformations(mode):
    mesh = mesh_with(data=3, sequence=2)
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh, strategy="ring")

    def states(model, tokens, ids, x):
        return model.hidden_states(tokens, ids, inputs_embeds=x + (own := model.embed(tokens)) - own)

    if mode == "shard_map":
        specs = {"in_specs": (P(), *[P("data")] * 3), "out_specs": P("data")}
        mapped = jax.shard_map(states, mesh=mesh, axis_names={"data"}, check_vma=False, **specs)
    else:
        name = None if mode == "vmap" else "data"
        one_row = lambda model, *x: states(model, *(y[None] for y in x))[0]  # noqa: E731
        mapped = jax.vmap(one_row, (None, 0, 0, 0), spmd_axis_name=name)
    assert_is_transformers("llama3", lambda x: mapped(model, TOKENS, IDS, x))


@pytest.mark.exhaustive
def test_in_bfloat16():
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(sequence=2), dtype="bfloat16")
    assert_is_transformers("llama3", lambda x: model.hidden_states(TOKENS, IDS, inputs_embeds=x), tolerance=0.05)


@pytest.mark.exhaustive
def test_nan_on_padding_spoils_no_weights_gradient():
    model = jaxcp.hf.from_torch(oracle("mixtral"), mesh=mesh_with(tensor=2, sequence=2))

    def from_embeddings(model):
        return model.log_probs(TOKENS, IDS, inputs_embeds=jnp.where(IS_TOKEN, model.embed(TOKENS), jnp.nan)).mean()

    expected = jax.jit(jax.grad(lambda model: model.log_probs(TOKENS, IDS).mean()))(model)
    assert_same(jax.jit(jax.grad(from_embeddings))(model).weights(), jax.device_get(expected.weights()))


@pytest.mark.slow
def test_with_bidirectional_spans():
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(sequence=2))
    mask = masks.bidirectional_spans(np.repeat([[-1, 0, -1, 1]], [3, 12, 4, 8], axis=1))
    is_seen = in_ranges(27, 27, **mask)[:, None]
    assert is_seen[0, 0, 3, 14]
    bias = torch.tensor(np.where(is_seen, 0, -np.inf)).float()
    expected = in_transformers(oracle("llama3"), None, torch.tensor(GIVEN[:1]), attention_mask=bias).logits
    np.testing.assert_allclose(model(TOKENS[:1], inputs_embeds=GIVEN[:1], **mask), expected.detach(), atol=1e-4)


@pytest.mark.exhaustive
def test_with_a_trainers_model(tmp_path):
    oracle("llama3").save_pretrained(tmp_path / "model")
    config = {
        "model": {"source": str(tmp_path / "model")},
        "output_dir": str(tmp_path / "run"),
        "data": {"seq_len": 32, "batch_size": 2},
        "train": {"dtype": "float32", "steps": 2},
        "parallel": {"pipeline": 2, "context": 2},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    with Trainer(tmp_path / "run.yaml") as trainer:
        model = trainer.model
        assert_is_transformers("llama3", lambda x: model.hidden_states(TOKENS, IDS, inputs_embeds=x))


@pytest.mark.parametrize(
    ("kind", "length"),
    grid([("plain", 4096), ("plain", 4091), ("striped", 4091), ("explicit", 4092)], in_ci=[("plain", 4091)]),
)
def test_no_device_holds_the_embeddings_of_a_whole_row(kind, length):
    """In the compiled program, shapes are those of one device. No other array has the model's width."""
    width = 20
    mesh = mesh_with(AxisType.Explicit if kind == "explicit" else AxisType.Auto, data=2, sequence=4)
    model = jaxcp.hf.from_torch(tiny_model(hidden_size=width, num_hidden_layers=1), mesh=mesh, strategy="ring")
    tokens = random_tokens(3, length)
    is_ordered = kind == "striped"
    if is_ordered:
        tokens = TokenOrder.striped(length, 4).reorder(tokens)
    if kind == "explicit":
        tokens = jax.device_put(tokens, NamedSharding(mesh, P(None, "sequence")))

    def loss(model, tokens):
        own = model.embed(tokens)
        given = own.with_array(jnp.sin(own.array)) if is_ordered else jnp.sin(own)
        scores = model.log_probs(tokens, inputs_embeds=given)
        return (scores.array if is_ordered else scores).sum()

    program = jax.jit(jax.grad(loss)).lower(model, tokens).compile().as_text()
    shapes = [list(map(int, sizes.split(","))) for sizes in re.findall(r"f32\[([\d,]+)\]", program)]
    longest = max(max(shape) for shape in shapes if len(shape) > 2 and width in shape)
    assert length / 4 <= longest < length / 2


def test_embed_splits_its_result_and_gives_nan_for_a_traced_id_outside_the_vocabulary():
    mesh = mesh_with(sequence=2)
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh)
    found = jax.jit(model.embed)(np.array([[5, 300, 6, -1]]))
    assert found.sharding.is_equivalent_to(NamedSharding(mesh, P(None, "sequence")), 3)
    np.testing.assert_array_equal(np.isnan(found).mean(-1), [[0, 1, 0, 1]])
    with pytest.raises(ValueError, match="tokens holds 300"):
        model.embed([[5, 300]])


ZIGZAG, STRIPED, DEALT = (order_of(kind, 2) for kind in ("zigzag", "striped", "dealt"))
OTHER_DEALT = TokenOrder.dealt(IDS[::-1], 2, is_causal=True)


@pytest.mark.parametrize(
    ("tokens", "inputs_embeds", "message"),
    [
        (TOKENS, GIVEN[..., :8], r"inputs_embeds is float32\[3, 27, 8\], but must be floats of shape \[3, 27, 32\]"),
        (TOKENS, GIVEN[:1], r"is float32\[1, 27, 32\], but must be"),
        (TOKENS, GIVEN.astype(np.int32), r"is int32\[3, 27, 32\], but must be floats"),
        (TOKENS, torch.tensor(GIVEN), "inputs_embeds is a Tensor, but must be an array of JAX or NumPy"),
        (None, GIVEN, "tokens is None, but the model needs ids even with inputs_embeds"),
        (ZIGZAG.reorder(TOKENS), GIVEN, "tokens is Ordered and inputs_embeds is a plain array"),
        (TOKENS, ZIGZAG.reorder(GIVEN), "inputs_embeds is Ordered and tokens is a plain array"),
        (ZIGZAG.reorder(TOKENS), STRIPED.reorder(GIVEN), r"tokens \(zigzag.* inputs_embeds \(striped.* in one order"),
        (DEALT.reorder(TOKENS), OTHER_DEALT.reorder(GIVEN), "must be in one order"),
    ],
)
def test_embeddings_that_do_not_fit_the_tokens_are_refused(tokens, inputs_embeds, message):
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(sequence=2))
    with pytest.raises((ValueError, TypeError), match=message):
        model.log_probs(tokens, inputs_embeds=inputs_embeds)


@pytest.mark.exhaustive
def test_traced_orders_that_differ_give_nan():
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(sequence=2))
    states = jax.jit(lambda tokens, x: model.hidden_states(tokens, inputs_embeds=x).array)
    assert np.isfinite(states(DEALT.reorder(TOKENS), DEALT.reorder(GIVEN))).all()
    assert np.isnan(states(DEALT.reorder(TOKENS), OTHER_DEALT.reorder(GIVEN))).all()
