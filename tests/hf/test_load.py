import json
import os
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxcp
from jaxcp.hf.config import architecture_of
from jaxcp.hf.repository import open_repository
from jaxcp.hf.tokenizer import open_tokenizer, tokenizer_in
from jaxcp.models.families import FAMILIES
from tests.cases import cpu_mesh
from tests.hf.helpers import (
    TEXT,
    edit_json,
    logits_of,
    random_tokens,
    randomised,
    run_python,
    tiny_config,
    tiny_model,
    tiny_tokenizer,
)

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def original(tmp_path):
    (model := tiny_model("llama3")).save_pretrained(tmp_path)
    return model


def assert_same_weights(model, original):
    expected = {name: x.float() for name, x in original.state_dict().items()}
    torch.testing.assert_close(jaxcp.hf.to_torch(model, as_state_dict=True), expected, rtol=0, atol=0)


def edit_tensors(folder, edit):
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    safetensors.torch.save_file(edit(tensors), folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_in_a_narrow_type(tmp_path, dtype):
    (original := tiny_model("qwen2").to(dtype)).save_pretrained(tmp_path, max_shard_size="10KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_same_weights(jaxcp.hf.load(str(tmp_path)), original)
    shards[1].unlink()
    with pytest.raises(ValueError, match=f"lacks {shards[1].name}, which its index lists"):
        jaxcp.hf.load(tmp_path)


def test_loading_needs_no_torch_and_importing_jaxcp_no_flax(tmp_path, original):
    code = (
        "import sys, jaxcp; assert 'flax' not in sys.modules; sys.modules.update(torch=None, transformers=None);"
        "print(jaxcp.hf.load(sys.argv[1])([[1, 2, 3]])[0, 2, 5])"
    )
    result = run_python(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(logits_of(original, [[1, 2, 3]])[0, 2, 5], abs=1e-4)


def test_weights_go_to_their_shards_a_tensor_at_a_time(tmp_path):
    original = tiny_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=24)
    original.save_pretrained(tmp_path)
    jaxcp.hf.load(tmp_path, cpu_mesh(4))  # compiles
    tracemalloc.start()  # sees NumPy's and Python's memory, and not the devices'
    model = jaxcp.hf.load(tmp_path, cpu_mesh(4))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    total = sum(x.nbytes for x in jax.tree.leaves(model))
    assert total / 200 < peak < total / 10
    assert sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(model)) < 0.3 * total
    assert_same_weights(model, original)


def test_the_text_tower_of_a_multimodal_gemma_3(tmp_path):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "image_size"], 8)
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=tiny_config("gemma3"), vision_config=vision, mm_tokens_per_image=4)
    original, tokens = randomised(transformers.Gemma3ForConditionalGeneration(config)), random_tokens(1, 20)
    original.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"skipped: model.vision_tower.\* \(\d+\), model.multi_modal_projector"):
        models = jaxcp.hf.load(tmp_path), jaxcp.hf.from_torch(original)  # their tensors are named differently
    for model in models:
        np.testing.assert_allclose(model(tokens), logits_of(original, tokens), atol=1e-4)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_key_that_is_left_out_has_transformers_default(model_type):
    whole = transformers.AutoConfig.for_model(model_type).to_dict() | {"bos_token_id": None, "eos_token_id": None}
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = () if model_type in ("gemma3_text", "gpt2") else sizes
    if model_type == "glm4_moe":  # its default heads do not divide its default width
        whole, sizes = whole | {"head_dim": 128}, (*sizes, "head_dim")
    least = {key: whole[key] for key in ("model_type", *sizes) if key in whole}
    ours, theirs = (architecture_of(keys, "").as_json() | {"sliding_window": None} for keys in (least, whole))
    assert ours == theirs
    assert architecture_of(least, "").window_size == architecture_of(whole, "").window_size


def test_quantised_tensors_that_the_config_does_not_mention_are_named(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    name = "model.layers.1.mlp.experts.7.up_proj.weight"
    edit_tensors(tmp_path, lambda x: x | {name: x[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)})
    with pytest.raises(
        ValueError, match=f"architecture: {name}_scale_inv\n  not plain floats: {name} is F8_E4M3"
    ) as caught:
        jaxcp.hf.load(tmp_path)
    assert "quantised in a way that the config does not name" in str(caught.value)


def test_the_first_gemmas_gelu_is_the_approximation():
    keys = tiny_config("gemma").to_dict() | {"hidden_act": "gelu", "hidden_activation": None}
    assert architecture_of(keys, "").activation == transformers.GemmaConfig(**keys).hidden_act != "gelu"


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()},
        lambda tensors: {name.replace("model.embed_tokens", "lm_head"): x for name, x in tensors.items()},
        lambda tensors: {name.removeprefix("model."): x for name, x in tensors.items()},
        lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)},
    ],
    ids=["a tied head stored too", "stored as the head", "saved without a head", "stored frequencies"],
)
def test_other_ways_to_store_the_same_model(tmp_path, original, edit):
    edit_tensors(tmp_path, edit)
    assert_same_weights(jaxcp.hf.load(tmp_path), original)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: {name: x for name, x in tensors.items() if name != UP}, f"missing: {UP}$"),
        (lambda tensors: tensors | {"model.extra.weight": torch.ones(1)}, "not part of .*: model.extra.weight$"),
        (lambda tensors: tensors | {UP: torch.ones(32, 48)}, rf"wrong shape: {UP} is \[32, 48\], not \[48, 32\]$"),
        (lambda tensors: tensors | {UP: tensors[UP].to(torch.float8_e4m3fn)}, f"not plain floats: {UP} is F8_E4M3"),
        (lambda tensors: tensors | {"lm_head.weight": torch.ones(300, 32)}, "lm_head.weight differs from model.embed"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, original, edit, message):
    edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        jaxcp.hf.load(tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "falcon"}, r"model_type='falcon' is not implemented\. .*Use one of .*llama, "),
        ({"model_type": None}, "model_type=None is not implemented"),
        ({"tie_word_embeddings": False}, "missing: lm_head.weight"),
        ({"hidden_act": "relu2"}, "hidden_act='relu2' should be"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method='awq', which is not implemented"),
        ({"model_type": "gemma3n_text"}, r"'gemma3n_text' is not implemented\. The nearest are gemma3_text, "),
        ({"router_jitter_noise": 0.1}, "router_jitter_noise=0.1 changes"),
        ({"model_type": "phi3", "pad_token_id": 0}, "transformers reads no llama3 scaling for phi3"),
        ({"model_type": "gemma4_text", "per_layer_config": {"0": {"skip": 1}}}, "per_layer_config is implemented only"),
        ({"topk_method": "greedy"}, "topk_method='greedy' changes"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1 changes"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5 changes"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention=True changes"),
        ({"sliding_window": 4}, "sliding_window=4 changes the mathematics and is not implemented for llama"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types=.* changes"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000 should be less than or equal to 1024"),
    ],
)
def test_a_config_that_is_not_implemented_is_named(tmp_path, original, keys, message):
    edit_json(tmp_path / "config.json", **keys)
    with pytest.raises(ValueError, match=message):
        jaxcp.hf.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-10], "model.safetensors' is truncated"),
        ("model.safetensors", lambda content: b"", "model.safetensors' is truncated"),
        ("model.safetensors", lambda content: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", lambda content: content[:100], r"config.json', line \d+: "),
        ("config.json", lambda content: b"[" * 100_000, "is nested too deeply"),
        ("config.json", None, "has no config.json"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, original, name, damage, message):
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if damage:
        (tmp_path / name).write_bytes(damage(content))
    with pytest.raises(ValueError, match=message):
        jaxcp.hf.load(tmp_path)


def test_a_models_own_code_is_not_run(tmp_path, original):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(tmp_path / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.warns(UserWarning, match="auto_map names code of its own, which is not run"):
        assert_same_weights(jaxcp.hf.load(tmp_path), original)
    assert not (tmp_path / "ran").exists()


def test_a_bin_file_is_read_for_its_tensors_alone(tmp_path, original):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model.safetensors").unlink()
    torch.save(original.to(torch.bfloat16).state_dict(), path := tmp_path / "pytorch_model.bin")
    assert_same_weights(jaxcp.hf.load(tmp_path), original)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ValueError, match=r"pytorch_model\.bin' is truncated"):
        jaxcp.hf.load(tmp_path)
    torch.save({"model.norm.weight": MakesAFolder()}, path)
    with pytest.raises(ValueError, match="holds more than tensors"):
        jaxcp.hf.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_state_dict_needs_its_config_and_is_copied(original):
    with pytest.raises(TypeError, match="config=None does not describe the weights"):
        jaxcp.hf.from_torch(original.state_dict())
    model = jaxcp.hf.from_torch(original.state_dict(), original.config)
    for weight in [*original.state_dict().values(), *jaxcp.hf.to_torch(model, as_state_dict=True).values()]:
        weight.zero_()
    assert_same_weights(model, tiny_model("llama3"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "int8"}, "dtype='int8' is not supported"),
        ({"mesh": jax.make_mesh((2,), ("x",))}, "has no axis 'sequence'"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, original, arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxcp.hf.load(tmp_path, **arguments)


def test_the_tokenizer_gives_transformers_ids_and_never_truncates(tmp_path):
    (oracle := tiny_tokenizer()).save_pretrained(tmp_path)
    cut = {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0}
    edit_json(tmp_path / "tokenizer.json", truncation=cut)
    tokenizer, text = open_tokenizer(str(tmp_path)), TEXT + "Ça va? 日本語"
    assert tokenizer.encode([text])[0].tolist() == oracle(text).input_ids
    assert tokenizer.end_of_text == oracle.eos_token_id
    assert tokenizer.end_of_text not in tokenizer.encode(["strike <s>this</s> out"])[0]


def test_a_tokenizer_in_another_form_is_not_taken_for_none(tmp_path):
    assert tokenizer_in(open_repository(tmp_path)) is None
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0}))
    with pytest.raises(ValueError, match=r"has vocab\.json but no tokenizer\.json"):
        tokenizer_in(open_repository(tmp_path))
