import json

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxcp
from jaxcp.hf.config import architecture_of
from jaxcp.models.decoder import Decoder
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel import sharding
from jaxcp.storage.files import users_or_shipped
from tests.cases import cpu_mesh
from tests.grids import grid
from tests.hf.helpers import VARIANTS, from_folder, logits_of, random_tokens, tiny_model

QUICK = [("llama3", 4), ("qwen2", 1), ("gemma2", 1), ("deepseek_v3_lite", 1), ("gpt2", 4)]
ON_FOUR_DEVICES = "gemma3", "qwen3_moe", "deepseek_v3", "qwen3_next", "gpt_oss", "llama4", "phi3"
IN_CI = [(variant, 4 if variant in ON_FOUR_DEVICES else 1) for variant in VARIANTS if variant not in dict(QUICK)]


@pytest.fixture(autouse=True)
def split_even_tiny_matrices(monkeypatch):
    monkeypatch.setattr(sharding, "SMALLEST_SPLIT_MATRIX", 1)


@pytest.mark.parametrize(
    ("variant", "devices"),
    grid(VARIANTS, [1, 4], quick=QUICK, in_ci=IN_CI),
)
def test_logits_and_gradients_past_the_window_and_the_original_length(tmp_path, variant, devices):
    oracle = tiny_model(variant)
    oracle.save_pretrained(tmp_path)
    model = jaxcp.hf.load(tmp_path, cpu_mesh(devices))
    tokens, ids = random_tokens(1, 53), np.repeat([[0, 1]], [9, 44], axis=1)
    tokens[0, 20:22] = 0, 3  # the ids of padding, whose embeddings a lookup does not train
    targets = np.roll(tokens, 1)

    def loss_and_logits(model):
        logits = model(tokens, ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(), logits

    gradients, logits = jax.jit(jax.grad(loss_and_logits, has_aux=True))(model)
    expected = torch.cat(
        [oracle(document, use_cache=False).logits[0] for document in torch.tensor(tokens).split([9, 44], dim=1)]
    )
    torch.nn.functional.cross_entropy(expected, torch.tensor(targets[0])).backward()

    np.testing.assert_allclose(logits[0], expected.detach(), rtol=0, atol=1e-4)
    by_name = jaxcp.hf.to_torch(gradients, as_state_dict=True)
    for name, weight in oracle.named_parameters():
        largest = weight.grad.abs().max().item()
        np.testing.assert_allclose(by_name[name], weight.grad, rtol=0, atol=1e-4 * min(1, largest) + 1e-7, err_msg=name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_untouched_round_trip_is_bit_exact(variant):
    original = tiny_model(variant)
    back = jaxcp.hf.to_torch(jaxcp.hf.from_torch(original))
    assert type(back) is type(original)
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert dict(back.named_parameters()).keys() == dict(original.named_parameters()).keys()  # tied as before
    back.set_attn_implementation("eager")
    np.testing.assert_array_equal(logits_of(back, random_tokens(1, 40)), logits_of(original, random_tokens(1, 40)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_transformers_reads_the_same_model_from_a_saved_folder(tmp_path, variant):
    original = tiny_model(variant)
    jaxcp.hf.save(model := jaxcp.hf.from_torch(original), tmp_path)
    back, tokens = from_folder(tmp_path), random_tokens(1, 40)
    np.testing.assert_array_equal(logits_of(back, tokens), logits_of(original, tokens))
    expected = model.architecture.as_json()
    if variant == "gpt_oss":  # its export spells out two defaults for vLLM
        expected["rope_scaling"] |= {"beta_fast": 32, "beta_slow": 1}
    assert architecture_of(json.loads((tmp_path / "config.json").read_text()), "").as_json() == expected


@pytest.mark.slow
def test_chunks_and_their_temperature_go_along_the_paths_of_a_tree():
    oracle, tokens = tiny_model("llama4"), random_tokens(1, 30)
    mask = jaxcp.masks.tree(np.int32([[-1, *range(19), 9, *range(20, 29)]]))
    logits = jaxcp.hf.from_torch(oracle)(tokens, query_range=mask["query_range"])
    for path in (np.r_[:20], np.r_[:10, 20:30]):
        np.testing.assert_allclose(logits[:, path], logits_of(oracle, tokens[:, path]), atol=1e-4)


@pytest.mark.parametrize("in_context", [False, True])
def test_a_model_trains_on_explicit_axes(in_context):
    oracle, tokens, mesh = tiny_model("mistral"), random_tokens(2, 16), jax.make_mesh((2, 2), ("data", "sequence"))
    with jax.set_mesh(mesh if in_context else None):
        model = jaxcp.hf.from_torch(oracle, mesh=None if in_context else mesh)
        by_token = jax.NamedSharding(mesh, jax.P("data", "sequence"))
        logits = model(jax.device_put(tokens, by_token))
        np.testing.assert_allclose(logits, logits_of(oracle, tokens), atol=1e-4)
        assert logits.sharding.is_equivalent_to(by_token, 3)

        @nnx.jit
        def step(model, optimizer, tokens):
            def loss(model):
                return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()

            value, gradients = nnx.value_and_grad(loss)(model)
            optimizer.update(model, gradients)
            return value

        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        first, second = (step(model, optimizer, tokens) for _ in range(2))
    assert float(first) == pytest.approx(oracle(ids := torch.tensor(tokens), labels=ids).loss.item(), abs=1e-4)
    assert float(second) < float(first)


def test_given_positions_and_bfloat16():
    oracle, tokens, positions = tiny_model("gemma3"), random_tokens(1, 20), 3 * np.arange(20)[None]
    # With a mask, transformers does not take a jump in the positions for the start of a document.
    given = {"position_ids": torch.tensor(positions), "attention_mask": torch.ones(1, 20)}
    expected = oracle(torch.tensor(tokens), **given).logits.detach().numpy()
    logits = jaxcp.hf.from_torch(oracle, dtype="bfloat16")(tokens.tolist(), positions=positions)
    assert logits.dtype == np.float32
    assert 1e-3 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), r"tokens is int64\[2\], but must be integers of shape \[batch, seq\]"),
        (([[1.0]],), "tokens is float64"),
        (([[1, 300]],), "tokens holds 300, but ids run from 0 to 299"),
        (([[1, 2]], [[0]]), r"segment_ids is int64\[1, 1\], but must be integers of shape \[1, 2\]"),
    ],
)
def test_bad_tokens_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxcp.hf.from_torch(tiny_model())(*arguments)


PUBLISHED_SIZES = {
    "llama2_7b": 6_738_415_616,
    "llama2_13b": 13_015_864_320,
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
    "llama3_1_8b": 8_030_261_248,
    "llama3_2_1b": 1_235_814_400,
    "llama3_2_3b": 3_212_749_824,
    "mistral_7b": 7_241_732_096,
    "qwen2_0_5b": 494_032_768,
    "qwen2_7b": 7_615_616_512,
    "qwen3_0_6b": 596_049_920,
    "qwen3_8b": 8_190_735_360,
    "qwen3_30b_a3b": 30_532_122_624 + 48 * 128,  # and the routers' loads
    "gemma_2b": 2_506_172_416,
    "gemma_7b": 8_537_680_896,
    "gemma2_2b": 2_614_341_888,
    "gemma2_9b": 9_241_705_984,
    "gemma2_27b": 27_227_128_320,
    "gemma3_1b": 999_885_952,
    "gemma3_4b": 3_880_263_168,
    "gemma3_12b": 11_766_034_176,
    "gemma3_27b": 27_009_346_304,
    "deepseek_v3": 671_026_404_352 + 58 * 256,  # and the routers' biases
    "qwen3_next_80b": 79_674_391_296 + 48 * 512,  # and their loads
    "qwen3_5_9b": 8_953_803_264,
    "qwen3_5_35b_a3b": 34_660_610_688 + 40 * 256,  # here and below, a second term is the routers' loads
    "gpt_oss_20b": 20_914_757_184 + 24 * 32,
    "gpt_oss_120b": 116_829_156_672 + 36 * 128,
    "gemma4_e2b": 4_647_449_891 - 18_880_512,  # the files also hold K and V weights for the layers that share them
    "gemma4_26b_a4b": 25_233_141_790 + 30 * 128,
    "gemma4_31b": 30_697_345_340,
    "llama4_scout": 107_769_861_120 + 48 * 16,
    "llama4_maverick": 400_711_848_960 + 24 * 128,
    "mixtral_8x7b": 46_702_792_704 + 32 * 8,
    "glm4_5_air": 106_852_251_264,
    "olmo3_7b": 7_298_011_136,
    "smollm3_3b": 3_075_098_624,
    "phi4": 14_659_507_200,
    "ministral3_3b": 3_429_006_336,
    "gpt2": 124_439_808,
}


def test_the_shipped_models_have_their_published_sizes():
    folder = users_or_shipped("models/llama_tiny.yaml", "models", "").parent
    sizes = {
        path.stem: sum(x.size for x in jax.tree.leaves(Decoder.blank(read_architecture(str(path)))))
        for path in folder.glob("*.yaml")
        if not path.stem.endswith(("_tiny", "_small"))
    }
    assert sizes == PUBLISHED_SIZES
