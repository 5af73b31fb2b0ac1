"""`log_probs`, `hidden_states`, `token_log_probs`, `load` and `save`, against transformers and dense logits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, Mesh

import jaxcp
from jaxcp import TokenOrder, masks, token_log_probs
from jaxcp.attn.trees import parents_of, subtree_stops
from jaxcp.models.families.gpt2 import Gpt2
from jaxcp.models.families.llama import Llama
from jaxcp.objectives import Objective
from jaxcp.runtime.inputs import checked_inputs
from tests.cases import cpu_mesh, in_ranges
from tests.grids import grid
from tests.hf.helpers import VARIANTS, from_folder, logits_of, random_tokens, tiny_model, tiny_tokenizer
from tests.instruments.step_memory import memory_over_logits
from tests.post_training.helpers import torch_log_probs
from tests.test_docs import examples
from tests.training.helpers import SIZES

IDS = np.repeat([[0, 1, -1], [0, 1, 2]], [13, 9, 5], axis=1)
TOKENS = random_tokens(*IDS.shape)


@pytest.mark.parametrize(
    ("variant", "devices"),
    grid(VARIANTS, [1, 4], quick=[("llama3", 4)], in_ci=[("gemma2", 1), ("gpt2", 4)]),
)
def test_packed_log_probs_and_their_gradients_match_transformers(variant, devices):
    theirs, cotangent = tiny_model(variant), np.random.default_rng(1).standard_normal(IDS.shape, np.float32)
    expected = torch.zeros(IDS.shape)
    for row, document in {(row, each) for row, ids in enumerate(IDS) for each in ids if each >= 0}:
        (own,) = np.nonzero(IDS[row] == document)
        expected[row, own[1:]] = torch_log_probs(theirs, TOKENS[row, own])
    (expected * torch.tensor(cotangent)).sum().backward()

    ours = jaxcp.hf.from_torch(theirs, mesh=cpu_mesh(devices))

    def total(model):
        found = model.log_probs(TOKENS, IDS)
        return (found * cotangent).sum(), found

    gradients, found = jax.jit(jax.grad(total, has_aux=True))(ours)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)
    by_name = jaxcp.hf.to_torch(gradients, as_state_dict=True)
    for name, weight in theirs.named_parameters():
        np.testing.assert_allclose(
            by_name[name], weight.grad, atol=1e-4 * max(1, weight.grad.abs().max()), err_msg=name
        )


@pytest.mark.parametrize(
    ("variant", "order"), grid(["gemma2", "gpt2"], [None, "dealt"], quick=[("gemma2", "dealt")], in_ci=[("gpt2", None)])
)
def test_a_tree_gives_what_its_paths_give(variant, order):
    """Gemma 2 has a window of 5, which must follow each path."""
    theirs, tokens, parents = tiny_model(variant), TOKENS[:1], np.arange(27)[None] - 1
    parents[0, [14, 18, 22]] = 11, 7, -1
    mask, ours = masks.tree(parents), jaxcp.hf.from_torch(theirs, mesh=cpu_mesh(2))
    if order:
        found = ours.log_probs(TokenOrder.dealt(devices=2, **mask).reorder(tokens), **mask).restore()
    else:
        found = ours.log_probs(tokens, **mask)
    for path in (np.r_[:14], np.r_[:12, 14:18], np.r_[:8, 18:22], np.r_[22:27]):
        expected = np.append(0, torch_log_probs(theirs, tokens[0, path]).detach())
        np.testing.assert_allclose(np.asarray(found)[0, path], expected, atol=1e-4)


def test_positions_still_part_documents_beside_ranges():
    mask, positions = masks.sink_window(2, 8, length=8), np.array([[0, 1, 2, 3, 0, 1, 2, 3]])
    inputs = checked_inputs(Llama(**SIZES), TOKENS[:1, :8], None, positions, **mask)
    assert inputs.parents.tolist() == [[0, 0, 1, 2, 4, 4, 5, 6]]


def test_a_trees_parents_follow_from_its_ranges():
    rng, parents, path = np.random.default_rng(0), [], []
    for token in range(300):
        del path[len(path) - rng.choice([0, 0, 0, 0, 1, 3, len(path)], p=[0.24] * 4 + [0.02, 0.01, 0.01]) :]
        parents.append(path[-1] if path else token)
        path.append(token)
    np.testing.assert_array_equal(parents_of(subtree_stops(jnp.array([parents])))[0], parents)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_another_axis_a_scaling_and_ordered_tokens(axis_type, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    theirs = tiny_model("qwen3_moe", rope_scaling=scaling)
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "cp"), (axis_type,) * 2)
    ours = jaxcp.hf.load(tmp_path, mesh, rope_scaling=scaling, axis="cp")
    with torch.no_grad():
        hidden = theirs.model(torch.tensor(TOKENS)).last_hidden_state
        expected = np.stack([np.append(0, torch_log_probs(theirs, row)) for row in TOKENS])
    np.testing.assert_allclose(ours.hidden_states(TOKENS), hidden, atol=1e-4)
    found = ours.log_probs(TokenOrder.striped(27, 2).reorder(TOKENS))
    np.testing.assert_allclose(found.restore(), expected, atol=1e-4)


def logits_under(theirs, tokens, mask, positions=None):
    visible = torch.tensor(in_ranges(tokens.shape[1], tokens.shape[1], **mask))[:, None]
    positions = None if positions is None else torch.tensor(positions)
    with torch.no_grad():
        return theirs(torch.tensor(tokens), torch.where(visible, 0, -1e9), positions).logits


INDEX = np.arange(12)[None]
NO_TREES = {
    "prefix_lm": lambda: masks.prefix_lm(INDEX < 9),
    "spans": lambda: masks.bidirectional_spans(INDEX // 3 % 2 - 1),
    "block_causal": lambda: masks.block_causal(4, length=12),
    "sink_window": lambda: masks.sink_window(1, 1, length=12),
    "a plain range": lambda: {"query_range": (None, np.where(INDEX == 1, 2, 12))},
}


@pytest.mark.parametrize("name", grid(NO_TREES, quick=["prefix_lm"], in_ci=["sink_window", "a plain range"]))
def test_a_mask_gives_its_own_logits_at_the_rows_positions_with_and_without_jit(name):
    theirs, tokens, make = tiny_model(), TOKENS[:1, :12], NO_TREES[name]
    ours = jaxcp.hf.from_torch(theirs)
    expected = logits_under(theirs, tokens, {"key_range": (None, INDEX + 1)} | make())
    assert np.abs(expected.numpy() - logits_of(theirs, tokens)).max() > 0.1
    np.testing.assert_allclose(ours(tokens, **make()), expected, atol=1e-4)
    np.testing.assert_allclose(jax.jit(lambda mask: ours(tokens, **mask))(make()), expected, atol=1e-4)


@pytest.mark.slow
def test_both_copies_of_block_diffusion_have_the_same_positions():
    theirs, tokens, ids = tiny_model(), TOKENS[:1, :12], np.repeat([[0, 1]], [8, 4], axis=1)
    expected = logits_under(theirs, tokens, masks.block_diffusion(2, ids), [[0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 0, 1]])
    ours = jaxcp.hf.from_torch(theirs)
    found = jax.jit(lambda ids: ours(tokens, **masks.block_diffusion(2, ids)))(ids)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_only_a_mask_that_says_so_is_a_tree_or_is_not_causal():
    def read(**mask):
        inputs = checked_inputs(Llama(**SIZES), TOKENS[:1, :4], None, None, **mask)
        return inputs.filled_positions.tolist(), inputs.parents.tolist(), inputs.mask_kind.is_causal

    tree, row = masks.tree(np.array([[-1, 0, 0, 2]])), ([[0, 1, 2, 3]], [[0, 0, 1, 2]])
    assert read(**tree) == ([[0, 1, 1, 2]], [[0, 0, 0, 2]], True)
    assert read(query_range=tuple(tree["query_range"])) == (*row, True)
    assert read(**masks.sink_window(1, 1, length=4)) == (*row, True)
    assert read(**masks.block_causal(2, length=4)) == (*row, False)
    assert read(is_causal=False, **masks.bidirectional_spans(np.array([[0, 0, 1, 1]]))) == (*row, False)


@pytest.mark.parametrize(
    ("arguments", "good", "bad", "message"),
    [
        (lambda x: {"key_range": (None, x)}, [1, 2, 2, 4], [2, 2, 3, 4], "pass is_causal=False to allow that"),
        (lambda x: {"query_range": (x, None)}, [0, 1, 3, 3], [0, 0, 2, 2], "pass is_causal=False to allow that"),
        (masks.tree, [-1, 0, 0, 2], [-1, 0, 0, 1], "lay each tree out depth first"),
        (lambda x: {"tokens": x}, [1, 2, 3, 4], [1, 2, -1, 4], "tokens holds -1"),
        (lambda x: {"positions": x}, [0, 1, 2, 3], [0, 1, -2, 3], "a token is at position -2"),
    ],
)
def test_what_a_model_refuses_fails_its_check_under_jit(arguments, good, bad, message):
    architecture = Gpt2(vocab_size=256, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)

    def is_valid(x):
        plain = {"tokens": TOKENS[:1, :4], "segment_ids": None, "positions": None}
        return checked_inputs(architecture, **plain | arguments(x)).is_valid

    assert [jax.jit(is_valid)(np.array([x])).item() for x in (good, bad)] == [True, False]
    with pytest.raises(ValueError, match=message):
        is_valid(np.array([bad]))


@pytest.mark.slow
def test_a_failed_check_makes_a_models_output_nan():
    ours = jaxcp.hf.from_torch(tiny_model())
    score = jax.jit(lambda parents: ours.log_probs(TOKENS[:1, :4], **masks.tree(parents))[0, 1:])
    assert (score(np.array([[-1, 0, 0, 2]])) < 0).all()
    assert np.isnan(score(np.array([[-1, 0, 0, 1]]))).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("fill", [0, -1])
def test_unsigned_targets_in_a_padded_order(dtype, fill):
    rng, order = np.random.default_rng(0), TokenOrder.zigzag(3, 2)
    hidden, head = rng.standard_normal((1, 3, 4), np.float32), rng.standard_normal((5, 4), np.float32)
    targets = np.array([[4, 0, 2]], dtype)
    expected = np.asarray(jax.nn.log_softmax(hidden @ head.T))[:, range(3), targets[0]]

    def score(targets):
        return token_log_probs(order.reorder(hidden), head, order.reorder(targets, fill), mesh=cpu_mesh(2)).array

    for function in (score, jax.jit(score)):
        np.testing.assert_allclose(function(targets), order.reorder(expected).array, atol=1e-5)
    assert order.reorder(targets, fill).array.tolist() == [[4, fill, 0, 2]]


@pytest.mark.slow
def test_log_probs_at_a_temperature_are_those_of_transformers_sampler():
    """Gemma 2 caps its logits. The tokens and the ids are unsigned, and the order pads them."""
    theirs, prompt = tiny_model("gemma2"), torch.tensor(TOKENS[:1, :4])
    torch.manual_seed(0)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 0, "max_new_tokens": 7, "eos_token_id": None}
    rollout = theirs.generate(prompt, **options, output_scores=True, return_dict_in_generate=True)
    sampled = theirs.compute_transition_scores(rollout.sequences, rollout.scores, normalize_logits=True)
    tokens = TokenOrder.zigzag(11, 2).reorder(rollout.sequences.numpy().astype(np.uint16))
    ours = jaxcp.hf.from_torch(theirs, mesh=cpu_mesh(2))
    found = ours.log_probs(tokens, np.zeros((1, 11), np.uint8), temperature=0.7).restore()
    np.testing.assert_allclose(np.exp(found[:, 4:] - sampled.numpy()), 1, atol=1e-4)


@pytest.mark.parametrize("temperature", [0, -1.0, float("nan"), float("inf"), None, True, "0.7", np.ones(2)])
def test_a_bad_temperature_is_refused(temperature):
    hidden, head, targets = np.ones((1, 3, 4), np.float32), np.ones((5, 4), np.float32), np.array([[0, 4, 1]])
    for call in (partial(token_log_probs, hidden, head, targets), partial(Objective, sum)):
        with pytest.raises(ValueError, match="must be a finite number above 0"):
            call(temperature=temperature)


@pytest.mark.parametrize(
    "axis_type", grid([AxisType.Auto, AxisType.Explicit], quick=[AxisType.Auto], in_ci=[AxisType.Explicit])
)
def test_token_log_probs_against_whole_logits(axis_type):
    rng, mesh = np.random.default_rng(0), Mesh(jax.devices()[:3], ("sequence",), (axis_type,))
    hidden, head, cotangent = (rng.standard_normal(shape, np.float32) for shape in [(2, 500, 8), (50, 8), (2, 500)])
    targets = rng.integers(-20, 50, (2, 500))

    def dense(hidden, head):
        logits = jax.nn.log_softmax(3 * jnp.tanh(hidden @ head.T / 3) / 0.7)
        return jnp.where(targets < 0, 0, jnp.take_along_axis(logits, targets.clip(0)[..., None], -1)[..., 0])

    def ours(hidden, head):
        return token_log_probs(hidden, head, targets, mesh=mesh, logits_soft_cap=3, temperature=0.7)

    def results(function):
        return function(hidden, head), *jax.grad(lambda *x: (function(*x) * cotangent).sum(), (0, 1))(hidden, head)

    expected = results(dense)
    with jax.set_mesh(mesh):
        for found, wanted in zip(results(ours), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.slow
def test_the_gradient_at_128k_tokens_takes_a_fraction_of_the_logits_memory():
    assert memory_over_logits() < 0.3


@pytest.mark.slow
def test_the_manuals_own_loop(tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path / "base")
    names = {"source": tmp_path / "base", "folder": tmp_path / "tuned", "mesh": cpu_mesh(1)}
    exec(*examples("docs/post-training.md", "Your own loop"), names := names | {"tokens": TOKENS, "segment_ids": IDS})
    tuned = from_folder(tmp_path / "tuned")
    assert tuned.config.rope_parameters["factor"] == 2
    assert (
        torch_log_probs(tuned, TOKENS[0, :13]).sum() > names["model"].log_probs(TOKENS, IDS)[0, :13].sum().item() + 0.01
    )


def test_bad_input():
    hidden, head, targets = np.ones((1, 3, 4), np.float32), np.ones((5, 4), np.float32), np.array([[0, 5, 1]])
    assert np.isnan(jax.jit(token_log_probs)(hidden, head, targets)).tolist() == [[False, True, False]]
    for arguments, message in [
        ((hidden, head, targets), "targets holds 5, but head has 5 rows"),
        ((hidden, head.T, targets), r"must be \[vocab, 4\]; for a Flax kernel"),
        ((hidden, head, targets[0]), r"targets is int64\[3\], but must be an array of integers of shape \[1, 3\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            token_log_probs(*arguments)
    assert np.isnan(jax.jit(token_log_probs)(hidden, head, np.uint32([[0, 2**31, 1]]))[0, 1])
    with pytest.raises(ValueError, match="with a negative fill all values must fit int32"):
        TokenOrder.zigzag(3, 2).reorder(np.uint32([[0, 2**31, 1]]), -1)
    with pytest.raises(ValueError, match="is_causal=True would hide the later tokens"):
        jaxcp.hf.from_torch(tiny_model())(TOKENS, is_causal=True, **masks.block_causal(4, IDS))
    with pytest.raises(ValueError, match="such a window cannot span the two copies"):
        jaxcp.hf.from_torch(tiny_model("gemma2"))(TOKENS[:, :12], **masks.block_diffusion(2, length=12))
    with pytest.raises(ValueError, match="qwen3_next has recurrent layers"):
        jaxcp.hf.from_torch(tiny_model("qwen3_next")).log_probs(TOKENS, **masks.chunks(4, IDS))


def test_a_saved_model_loads_in_transformers_with_its_tokenizer(tmp_path):
    (theirs := tiny_model()).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    ours = jaxcp.hf.load(tmp_path / "base", cpu_mesh(2))
    jaxcp.hf.save(ours, tmp_path / "copy")
    with pytest.raises(ValueError, match=r"is not empty.*pass overwrite=True"):
        jaxcp.hf.save(ours, tmp_path / "copy")
    with pytest.raises(ValueError, match="no part of an export"):
        jaxcp.hf.save(ours, tmp_path / "base", overwrite=True)
    jaxcp.hf.save(ours, tmp_path / "copy", source=tmp_path / "base", overwrite=True)
    np.testing.assert_array_equal(logits_of(from_folder(tmp_path / "copy"), TOKENS), logits_of(theirs, TOKENS))
    assert (tmp_path / "copy/tokenizer.json").is_file()
