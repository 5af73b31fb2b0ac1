"""Quantised checkpoints and the released folders of multimodal models, against transformers' own readers."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import jaxcp
from tests.hf.helpers import edit_json, tiny_config, tiny_model
from tests.hf.test_load import edit_tensors

FP8 = {"quant_method": "fp8", "weight_block_size": [10, 12]}  # the blocks divide no matrix
UP = "model.layers.1.mlp.experts.7.up_proj.weight"


def stored_again(folder):
    jaxcp.hf.save(jaxcp.hf.load(folder), folder / "again", source=folder)
    assert "quantization_config" not in json.loads((folder / "again/config.json").read_text())
    return safetensors.torch.load_file(folder / "again/model.safetensors")


def in_fp8(folder, per_tensor=False):
    """Rewrites the folder's projections in FP8, and returns all its tensors as plain floats."""
    plain = safetensors.torch.load_file(folder / "model.safetensors")
    stored, generator = dict(plain), torch.Generator().manual_seed(0)
    for name in (name for name in plain if name.endswith("proj.weight")):
        rows, columns = (torch.arange(size) // block for size, block in zip(plain[name].shape, (10, 12), strict=True))
        scales = torch.rand(() if per_tensor else (rows[-1] + 1, columns[-1] + 1), generator=generator).bfloat16()
        stored |= {name: (40 * plain[name]).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        stored |= {name.replace(".weight", ".activation_scale"): torch.ones(())} if per_tensor else {}
        plain[name] = stored[name].float() * (scales if per_tensor else scales[rows][:, columns]).float()
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=FP8 | ({"weight_block_size": None} if per_tensor else {}))
    return plain


@pytest.mark.parametrize(("variant", "per_tensor"), [("deepseek_v3", False), ("ministral3", True)])
def test_fp8_is_read_with_its_scales(tmp_path, variant, per_tensor):
    tiny_model(variant).save_pretrained(tmp_path)
    expected = in_fp8(tmp_path, per_tensor)
    torch.testing.assert_close(stored_again(tmp_path), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (None, f"its scales {UP}_scale_inv are missing"),
        (torch.ones(3, 3), r"F32\[3, 3\], which does not fit weight_block"),
    ],
)
def test_scales_that_do_not_fit_are_named(tmp_path, scales, message):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    in_fp8(tmp_path)
    edit_tensors(tmp_path, lambda x: {k: v for k, v in (x | {f"{UP}_scale_inv": scales}).items() if v is not None})
    with pytest.raises(ValueError, match=message):
        jaxcp.hf.load(tmp_path)


def compressed(**weights):
    scheme = {"type": "float", "num_bits": 8} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


def describe(folder, settings):
    """Settings with a `quantization` are those of Model Optimizer, which has a file of its own."""
    if "quantization" in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    else:
        edit_json(folder / "config.json", quantization_config=settings)


@pytest.mark.parametrize(
    ("settings", "block"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, (99, 99)),
        ({"quant_method": "fbgemm_fp8"}, (1, 99)),
        (compressed(strategy="channel"), (1, 99)),
        (compressed(strategy="block", block_structure=[10, 12]), (10, 12)),
        ({"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}, (99, 99)),
    ],
)
def test_fp8_is_read_with_a_weight_scale(tmp_path, settings, block):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    plain = safetensors.torch.load_file(tmp_path / "model.safetensors")
    stored = plain | {"model.layers.0.self_attn.k_scale": torch.ones(())}
    for name in (name for name in plain if name.endswith("proj.weight")):
        rows, columns = (torch.arange(size) // step for size, step in zip(plain[name].shape, block, strict=True))
        scales = torch.rand(rows[-1] + 1, columns[-1] + 1)
        stored[name] = (40 * plain[name]).to(torch.float8_e4m3fn)
        stored[f"{name}_scale"] = scales.squeeze() if scales.numel() == 1 else scales
        stored[name.replace(".weight", ".input_scale")] = torch.ones(())
        plain[name] = stored[name].float() * scales[rows][:, columns]
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    describe(tmp_path, settings)
    torch.testing.assert_close(stored_again(tmp_path), plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (compressed(type="int", num_bits=4), "compressed-tensors in 4-bit ints"),
        (compressed(num_bits=4), "compressed-tensors in 4-bit floats"),
        (compressed() | {"format": "mxfp8-quantized"}, "compressed-tensors in format='mxfp8-quantized'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quantization": {"quant_algo": "NVFP4"}}, "Model Optimizer's quant_algo='NVFP4'"),
    ],
)
def test_other_quantisations_are_refused_for_their_true_cause(tmp_path, settings, cause):
    tiny_config("llama3").save_pretrained(tmp_path)
    describe(tmp_path, settings)
    with pytest.raises(ValueError, match=f"{cause}.*, which is not implemented; use the model's unquantised weights"):
        jaxcp.hf.load(tmp_path)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    tiny_model("gpt_oss", intermediate_size=64).save_pretrained(tmp_path)
    expected, rng = safetensors.torch.load_file(tmp_path / "model.safetensors"), np.random.default_rng(0)
    stored = dict(expected)
    for name in (name for name in expected if name.endswith("_proj")):
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.tensor(rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8))
        scales = torch.tensor(rng.integers(115, 130, blocks.shape[:3], np.uint8))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).float()
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    torch.testing.assert_close(stored_again(tmp_path), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("variant", "model_type", "prefix", "towers"),
    [
        ("gemma4", "gemma4", "model.language_model.", ["model.audio_tower", "model.embed_vision"]),
        ("qwen3_5_moe", "qwen3_5_moe", "model.language_model.", ["model.visual"]),
        ("llama4", "llama4", "language_model.model.", ["vision_model", "multi_modal_projector"]),
        ("ministral3", "mistral3", "language_model.model.", ["vision_tower"]),
    ],
)
def test_a_text_tower_is_read_and_the_other_towers_are_listed(tmp_path, variant, model_type, prefix, towers):
    original = tiny_model(variant)
    tensors = {
        name.replace("model.", prefix, name.startswith("model.")): x.clone()
        for name, x in original.state_dict().items()
    }
    tensors |= {f"{tower}.proj.weight": torch.ones(2) for tower in towers}
    if variant == "gemma4":  # the releases store weights that a layer with shared K and V does not use
        tensors[f"{prefix}layers.5.self_attn.k_proj.weight"] = torch.ones(2)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    text = json.loads(original.config.to_json_string())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text}))
    with pytest.warns(UserWarning, match="these tensors are skipped") as caught:
        model = jaxcp.hf.load(tmp_path)
    assert all(f"{tower}.* (1)" in str(caught[0].message) for tower in towers)
    torch.testing.assert_close(jaxcp.hf.to_torch(model, as_state_dict=True), original.state_dict(), rtol=0, atol=0)
