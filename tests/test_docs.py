import re
import runpy
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxcp
from jaxcp.models.lora import ADAPTERS
from tests.attention.test_deltanet import by_token, random_inputs
from tests.cases import cpu_mesh, in_ranges
from tests.hf.helpers import logits_of, random_tokens, tiny_model, tiny_tokenizer
from tests.training.helpers import column, read_metrics

ROOT = Path(__file__).parents[1]


def examples(page, heading=None):
    """Returns the Python examples of a page, or only those of the section with this heading."""
    text = (ROOT / page).read_text("utf-8")
    if heading:
        text = text.partition(f"# {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def test_the_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/write_reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == page, "run python docs/write_reference.py"


def test_the_reference_lists_the_loaded_models_methods():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    for call in ("`model(tokens, ", "`model.hidden_states(tokens, ", "`model.log_probs(tokens, "):
        assert call in reference


def test_the_manual_stays_short_enough_to_be_read():
    words = {page.name: len(page.read_text("utf-8").split()) for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
    assert sum(words.values()) < 31_000, words


def test_every_link_between_pages_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("train/*.md"), *ROOT.glob("benchmarks/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in (re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings), (page, anchor)


def test_the_porting_pages_example_takes_the_sequence_first():
    x = np.random.default_rng(0).standard_normal((5, 2, 1, 4), np.float32)
    exec(*examples("docs/porting.md"), names := dict.fromkeys("qkv", x) | {"jaxcp": jaxcp})
    np.testing.assert_allclose(
        names["out"][:, 1], jax.nn.dot_product_attention(*[x[:, 1]] * 3, is_causal=True), atol=1e-5
    )


def test_the_readmes_example_runs_on_all_devices_and_is_attention(monkeypatch):
    devices = jax.devices()[:4]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    (example,) = examples("README.md")
    names = {}
    exec(example, names)

    out = names["out"]
    np.testing.assert_allclose(out, jax.nn.dot_product_attention(*map(names.get, "qkv"), is_causal=True), atol=1e-5)
    assert out.sharding.shard_shape(out.shape) == (1, 1000 // len(devices), 4, 16)


def test_the_tutorials_model_has_the_loss_and_gradients_of_dense_attention(monkeypatch):
    devices = jax.devices()[:4]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    exec(*examples("docs/tutorial.md"), names := {})
    tokens, ids = names["tokens"], names["ids"]

    def dense(*qkv, is_causal, segment_ids):
        return jax.nn.dot_product_attention(*qkv, mask=(ids[:, :, None] == ids[:, None])[:, None], is_causal=True)

    monkeypatch.setattr(jaxcp, "ring_attention", dense)
    expected = nnx.jit(nnx.value_and_grad(names["loss_of"]))(names["Model"](nnx.Rngs(0)), tokens, ids)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), (names["loss"], names["gradients"]), expected)


def test_the_attention_pages_examples_agree_with_each_other():
    rng = np.random.default_rng(0)
    table, tokens = rng.standard_normal((10, 2, 8), np.float32), rng.integers(0, 10, (1, 50))
    given = {"jaxcp": jaxcp, "nnx": nnx, "mesh": cpu_mesh(4), "tokens": tokens, "embed": table.__getitem__}
    given |= dict.fromkeys("qkv", table[tokens]) | {"segment_ids": np.zeros_like(tokens), "cu_seqlens": [0, 50]}
    plain, merged, ordered, varlen, flax = results = [dict(given) for _ in range(5)]
    for example, names in zip(examples("docs/attention.md"), results, strict=True):
        exec(example, names)
    np.testing.assert_allclose(merged["out"], plain["out"][:, -1:], atol=1e-5)
    np.testing.assert_allclose(ordered["out"], plain["out"], atol=1e-5)
    np.testing.assert_allclose(varlen["out"], plain["out"][0], atol=1e-5)
    assert flax["layer"](np.ones((1, 50, 32), np.float32)).shape == (1, 50, 32)


@pytest.mark.slow
def test_each_example_of_the_masks_page_is_dense_attention_under_its_mask(monkeypatch):
    devices = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    first, *plain, with_rope = (each for each in examples("docs/masks.md") if "inputs_embeds" not in each)
    exec(first, names := {})
    q, k, v = map(names.get, "qkv")
    for example in plain:
        exec(example, names)
        mask = dict(names["mask"])
        is_causal = mask.pop("is_causal", False)
        expected = jax.nn.dot_product_attention(q, k, v, mask=in_ranges(256, 256, **mask)[:, None], is_causal=is_causal)
        np.testing.assert_allclose(names["out"], expected, atol=1e-5, err_msg=example)

    exec(with_rope, names)
    path = np.r_[:112, 208:256]  # the prompt and its third answer
    rotated = (names["rope"](x[:, path], np.arange(160)[None]) for x in (q, k))
    alone = jax.nn.dot_product_attention(*rotated, v[:, path], is_causal=True)
    np.testing.assert_allclose(names["out"][:, path], alone, atol=1e-5)


@pytest.mark.slow
def test_the_video_example_trains_the_encoder_and_the_model(tmp_path, monkeypatch):
    devices = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    exec(examples("docs/masks.md")[0], names := {"source": tmp_path})
    exec(*examples("docs/masks.md", "Video, with your own encoder"), names)
    assert names["losses"][-1] < 0.8 * names["losses"][0]
    before = jax.tree.leaves((names["model"], names["encoder"]))
    assert not any(map(np.array_equal, jax.tree.leaves(names["weights"]), before))


def test_the_deltanet_example_is_the_recurrence():
    inputs, ids = random_inputs(1, 10, [0.1], taps=0), np.repeat([[0, 1]], [3, 7], axis=1)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in inputs[:2])
    names = {"jaxcp": jaxcp, "mesh": cpu_mesh(2), "segment_ids": ids}
    exec(
        *examples("docs/models.md", "Gated DeltaNet"),
        names := names | dict(zip(["q", "k", "v", "log_decay", "beta"], inputs, strict=False)),
    )
    np.testing.assert_allclose(
        names["out"][0], by_token(*(x[0] for x in (q, k, *inputs[2:5])), None, ids[0]), atol=1e-5
    )


def test_the_loaded_models_example_goes_there_and_back(tmp_path):
    (original := tiny_model()).save_pretrained(tmp_path)
    names = {"jaxcp": jaxcp, "source": tmp_path, "mesh": cpu_mesh(2), "tokens": random_tokens(1, 20)}
    example, _ = examples("docs/models.md", "The loaded model")
    exec(example, names)
    np.testing.assert_allclose(names["logits"], logits_of(original, names["tokens"]), atol=1e-4)
    np.testing.assert_array_equal(names["back"](names["tokens"]), names["logits"])


def test_the_example_with_adapters_has_the_loss_of_transformers_and_trains_only_them(tmp_path, monkeypatch):
    (original := tiny_model()).save_pretrained(tmp_path)
    tokens = random_tokens(1, 20)
    monkeypatch.setattr(jax, "make_mesh", partial(jax.make_mesh, devices=jax.devices()[:4]))
    _, example = examples("docs/models.md", "The loaded model")
    exec(example, names := {"jax": jax, "jaxcp": jaxcp, "source": tmp_path, "tokens": tokens})

    log_probs = jax.nn.log_softmax(logits_of(original, tokens)[0])[np.arange(19), tokens[0, 1:]]
    np.testing.assert_allclose(names["value"], -log_probs.sum() / 20, rtol=1e-5)
    gradients = jax.tree.leaves_with_path(names["gradients"])
    assert {path[-1].key for path, _ in gradients} == set(ADAPTERS)
    assert any(np.any(gradient) for _, gradient in gradients)


def test_the_example_of_dynamic_groups_gives_one_devices_loss_and_gradients():
    lengths, rng = [40, 3, 20, 9, 11], np.random.default_rng(0)
    weights, (tokens, targets) = rng.standard_normal((50, 2, 4), np.float32), rng.integers(-1, 10, (2, sum(lengths)))
    given = {"jax": jax, "jaxcp": jaxcp, "lengths": lengths, "weights": weights, "tokens": tokens, "targets": targets}
    given["mesh"] = jax.sharding.Mesh(cpu_mesh(4).devices.reshape(2, 2), ("data", "sequence"))
    given["project"] = lambda weights, tokens, positions: [weights[tokens] + weights[10 + positions]] * 3
    given["token_losses"] = lambda weights, out, targets: jax.numpy.square(out - weights[targets]).sum((2, 3))
    exec(*examples("docs/scaling.md"), given)

    def plain(weights):
        ids, positions = np.repeat(range(5), lengths), np.concatenate([np.arange(length) for length in lengths])
        qkv = given["project"](weights, tokens[None], positions[None])
        out = jax.nn.dot_product_attention(*qkv, mask=(ids[:, None] == ids)[None, None], is_causal=True)
        return given["token_losses"](weights, out, targets[None]).mean(where=targets >= 0)

    assert len(given["schedule"]) > 1
    for found, expected in zip(
        (given["loss"], given["gradients"]), jax.jit(jax.value_and_grad(plain))(weights), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_the_training_pages_callback_stops_the_run(tmp_path):
    names = {"jaxcp": jaxcp, "overrides": [f"output_dir={tmp_path}", "data.seq_len=64", "parallel.context=1"]}
    exec(examples("docs/training.md")[0], names)
    *earlier, last = column(read_metrics(tmp_path), "loss")
    assert (names["outcome"], names["last_step"]) == ("stopped", len(earlier) + 1)
    assert min(earlier) >= 5.5 > last


@pytest.mark.slow
def test_the_training_pages_trainer_learns_its_record(tmp_path):
    names = {"jaxcp": jaxcp, "overrides": [f"output_dir={tmp_path}", "data.seq_len=64", "parallel.context=1"]}
    exec(examples("docs/training.md")[1], names)
    first, _, last = column(read_metrics(tmp_path), "loss")
    assert names["metrics"]["loss"] == last < first
    assert len(names["answers"]) == 1


def test_the_generation_pages_example_samples_from_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    (original := tiny_model()).save_pretrained(tmp_path)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    exec(*examples("docs/generation.md"), names := {"source": tmp_path})
    prompt = names["prompt"]
    assert len(names["answers"]) == 4
    tokens, log_probs, _ = names["answers"][0]
    logits = logits_of(original, np.array([prompt + tokens]))[0, len(prompt) - 1 : -1]
    np.testing.assert_allclose(log_probs, jax.nn.log_softmax(logits / 0.8)[np.arange(len(tokens)), tokens], atol=1e-4)


def test_the_reward_function_of_the_manual_reads_texts_and_messages():
    exec(*examples("docs/post-training.md", "GRPO"), names := {})
    completions = ["It is 42.", "No.", [{"role": "assistant", "content": "It is 42."}]]
    assert names["correct"](completions, ["42"] * 3, prompts=[]) == [1, 0, 1]
