"""An adapter that PEFT wrote gives PEFT's logits, or is refused with the cause."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxcp
from jaxcp._errors import InputError
from jaxcp.eval.compare import compare
from jaxcp.runs.export import export
from jaxcp.runs.source import open_source
from tests.grids import grid
from tests.hf.helpers import (
    VARIANTS,
    edit_json,
    from_folder,
    logits_of,
    randomised,
    tiny_config,
    tiny_model,
    tiny_tokenizer,
)
from tests.hf.peft_helpers import (
    FROM_PEFT,
    TOKENS,
    assert_same_logits,
    in_peft,
    linear_layers,
    merged_logits,
    open_base,
    save_adapter,
    save_base,
)
from tests.hf.test_adapters import MULTIMODAL
from tests.hf.test_quantization import in_fp8
from tests.post_training.helpers import weights_of

pytestmark = FROM_PEFT
Q = "base_model.model.model.layers.0.self_attn.q_proj"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
WITH_EXPERTS = "qwen3_moe", "deepseek_v3", "qwen3_5_moe", "gpt_oss", "gemma4_moe", "llama4", "mixtral", "glm4_moe"


def edit_tensors(adapter, change):
    path = adapter / "adapter_model.safetensors"
    save_file({name: x.clone() for name, x in change(load_file(path)).items()}, path)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    model = save_adapter(save_base(folder), folder / "adapter", target_modules=["q_proj", "down_proj"])
    return folder, logits_of(model, TOKENS)


@pytest.fixture
def adapter(written, tmp_path):
    return shutil.copytree(written[0] / "adapter", tmp_path / "adapter")


@pytest.mark.parametrize("variant", grid(VARIANTS, quick=["phi3"], in_ci=["gpt2", "qwen3_5"]))
def test_every_family_gives_pefts_logits(tmp_path, variant):
    keys = {"target_modules": "all-linear", "rank_pattern": {"(o|c)_proj": 2}}
    if variant == "llama4":  # PEFT takes its router for a plain linear layer, and then fails to run it
        keys["exclude_modules"] = ["router"]
    model = save_adapter(save_base(tmp_path, variant), tmp_path / "adapter", **keys)
    assert_same_logits(jaxcp.hf.load(tmp_path / "adapter")(TOKENS), model)


BOTH = ["embed_tokens", "lm_head"]
OPTIONS = {
    "rslora": {"use_rslora": True, "rank_pattern": {"v_proj": 5}},
    "patterns": {
        "rank_pattern": {r"1\.mlp\.up_proj": 1, "proj": 7, "up_proj": 2, "^model.layers.0.self_attn.q_proj": 4},
        "alpha_pattern": {"(k|v)_proj": 11, "layers.0.*": 2.5},
    },
    "some layers": {"target_modules": ["q_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
    "a regex": {"target_modules": r".*1\.mlp\..*_proj", "exclude_modules": ["up_proj"]},
    "dora": {"use_dora": True, "target_modules": ["q_proj", "down_proj", *BOTH]},
    "biases": {"bias": "all"},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "both saved": {"modules_to_save": [*BOTH, "norm", "input_layernorm"]},
    "both saved and tied": {"modules_to_save": BOTH, "ensure_weight_tying": True},
    "saved mlp": {"modules_to_save": ["mlp"], "target_modules": ["q_proj"]},
    "adapted embedding": {"target_modules": ["embed_tokens"]},
    "adapted head": {"target_modules": ["lm_head"]},
    "both adapted and tied": {"target_modules": BOTH, "ensure_weight_tying": True},
    "orthogonal": {"init_lora_weights": "orthogonal", "r": 4},
    "mica": {"init_lora_weights": "mica"},
}


@pytest.mark.parametrize(
    ("variant", "option"),
    grid(
        ["llama3", "llama2", "gemma"],
        OPTIONS,
        quick=[("llama3", name) for name in ("patterns", "dora", "saved embedding", "both adapted and tied")],
        in_ci=[("llama2", "biases"), ("llama3", "rslora"), ("llama3", "some layers")],
    ),
)
def test_pefts_options_give_its_logits(tmp_path, variant, option):
    save_adapter(save_base(tmp_path, variant), tmp_path / "adapter", **OPTIONS[option])
    expected = logits_of(in_peft(tmp_path / "adapter"), TOKENS)
    np.testing.assert_allclose(merged_logits(tmp_path / "adapter"), expected, atol=1e-4, rtol=0)
    assert np.abs(logits_of(open_base(tmp_path), TOKENS) - expected).max() > 0.01


@pytest.mark.parametrize(
    ("variant", "targets"), grid(["gpt2"], ["c_attn", "wte", "wpe"]) + grid(["phi3"], ["qkv_proj"])
)
def test_dora_on_fused_layers_and_other_tables(tmp_path, variant, targets):
    model = save_adapter(save_base(tmp_path, variant), tmp_path / "adapter", use_dora=True, target_modules=[targets])
    assert_same_logits(merged_logits(tmp_path / "adapter"), model)


@pytest.mark.parametrize(
    ("keys", "growth"),
    [({}, 8), ({"use_rslora": True}, 16), ({"alpha_pattern": {"q_proj": 3}}, 3), ({"lora_alpha": 0.5}, 0.5)],
)
def test_the_scale_of_factors_that_are_all_ones(written, adapter, keys, growth):
    edit_tensors(adapter, lambda _: {f"{Q}.lora_A.weight": torch.ones(4, 32), f"{Q}.lora_B.weight": torch.ones(48, 4)})
    edit_json(adapter / "adapter_config.json", **{"r": 4, "lora_alpha": 8} | keys)
    name = "model.layers.0.self_attn.q_proj.weight"
    np.testing.assert_allclose(weights_of(adapter)[name] - weights_of(written[0] / "base")[name], growth, atol=1e-5)


def test_a_saved_head_unties_the_model_and_leaves_the_embedding(tmp_path):
    model = save_adapter(save_base(tmp_path), tmp_path / "adapter", modules_to_save=["lm_head"])
    assert "merged into its base" in export(str(tmp_path / "adapter"), str(tmp_path / "merged"))
    merged = from_folder(tmp_path / "merged")
    assert not merged.config.tie_word_embeddings
    assert not (tmp_path / "merged/tokenizer.json").exists()  # neither the adapter nor its base has one
    assert torch.equal(merged.get_input_embeddings().weight, open_base(tmp_path).get_input_embeddings().weight)
    assert_same_logits(logits_of(merged, TOKENS), model)
    with pytest.raises(InputError, match="is an adapter already"):
        export(str(tmp_path / "adapter"), str(tmp_path / "again"), adapter=True)


@pytest.mark.parametrize(
    ("variant", "saved"), grid(["llama3", "llama2"], ["", "lm_head", "embed_tokens lm_head"], quick=[("llama3", "")])
)
def test_resized_embeddings_are_read(tmp_path, variant, saved):
    base = save_base(tmp_path, variant)
    base.resize_token_embeddings(303)
    model = save_adapter(base, tmp_path / "adapter", modules_to_save=saved.split() or None)
    assert_same_logits(merged_logits(tmp_path / "adapter"), model)


@pytest.mark.parametrize(
    ("variant", "arrays"), grid(WITH_EXPERTS, ["both", "gate_up_proj", "down_proj"], in_ci=[("gpt_oss", "both")])
)
def test_adapters_of_the_experts_arrays(tmp_path, variant, arrays):
    keys = {"target_parameters": EXPERTS if arrays == "both" else [f"experts.{arrays}"], "target_modules": []}
    model = save_adapter(save_base(tmp_path, variant), tmp_path / "adapter", rank_pattern={"down_proj": 2}, **keys)
    assert_same_logits(merged_logits(tmp_path / "adapter"), model)
    export(str(tmp_path / "adapter"), str(tmp_path / "merged"))
    assert_same_logits(logits_of(from_folder(tmp_path / "merged"), TOKENS), model)


@pytest.mark.parametrize(
    ("variant", "module", "array", "rows"),
    grid(
        [
            ("qwen3_moe_window", "mlp.experts.2.up_proj", "gate_up_proj", 16),
            ("mixtral", "block_sparse_moe.experts.2.w3", "gate_up_proj", 48),
        ]
    ),
)
def test_an_adapter_for_each_expert_as_with_transformers_4(adapter, tmp_path, variant, module, array, rows):
    save_base(tmp_path, variant)
    a, b = torch.randn(3, 32), torch.randn(rows, 3)
    start = f"base_model.model.model.layers.1.{module}"
    edit_tensors(adapter, lambda _: {f"{start}.lora_A.weight": a, f"{start}.lora_B.weight": b})
    keys = {"base_model_name_or_path": str(tmp_path / "base"), "target_modules": [module.rpartition(".")[2]]}
    edit_json(adapter / "adapter_config.json", **keys)
    expected = weights_of(tmp_path / "base")
    expected[f"model.layers.1.mlp.experts.{array}"][2, rows:] += 5 / 3 * b @ a
    for name, x in weights_of(adapter).items():
        np.testing.assert_allclose(x, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.filterwarnings("ignore:.*these tensors are skipped")
@pytest.mark.parametrize("variant", grid(MULTIMODAL, in_ci=["gemma3"]))
def test_an_adapter_of_a_multimodal_model_gives_its_text_tower(tmp_path, variant):
    model_type, vision = MULTIMODAL[variant]
    text = tiny_config(variant)
    keys = {"text_config": text.to_dict(), "vision_config": vision, "tie_word_embeddings": text.tie_word_embeddings}
    auto = transformers.AutoModelForImageTextToText
    randomised(auto.from_config(transformers.AutoConfig.for_model(model_type, **keys))).save_pretrained(
        tmp_path / "base"
    )
    base = auto.from_pretrained(tmp_path / "base", attn_implementation="eager", dtype=torch.float32)
    model = save_adapter(base, tmp_path / "adapter", target_modules=linear_layers(base), modules_to_save=["lm_head"])
    assert_same_logits(merged_logits(tmp_path / "adapter"), model)


def test_a_merge_never_replaces_the_adapter_or_its_base(written, adapter, tmp_path):
    jaxcp.hf.save(jaxcp.hf.load(written[0] / "base"), tmp_path / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="../base")
    for folder in (adapter, tmp_path / "base"):
        with pytest.raises(InputError, match=r"holds the adapter .* or its base"):
            export(str(adapter), str(folder), overwrite=True)
    export(str(adapter), str(tmp_path / "base2"))
    np.testing.assert_allclose(merged_logits(adapter), written[1], atol=1e-4, rtol=0)


def test_an_adapter_beside_another_trainers_checkpoints_is_no_run(written, adapter):
    (adapter / "checkpoints").mkdir()
    np.testing.assert_allclose(merged_logits(adapter), written[1], atol=1e-4, rtol=0)


def test_the_stop_tokens_of_a_base_outlast_its_folder(written, adapter, tmp_path):
    base = shutil.copytree(written[0] / "base", tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    model = jaxcp.hf.load(adapter)
    shutil.rmtree(base)
    assert tiny_tokenizer().eos_token_id in model.stop_tokens
    assert tiny_tokenizer().eos_token_id not in jaxcp.hf.load(written[0] / "base").stop_tokens


def test_an_adapter_on_an_adapter(written, tmp_path):
    inner = in_peft(written[0] / "adapter").merge_and_unload()
    model = save_adapter(inner, tmp_path / "outer")
    edit_json(tmp_path / "outer/adapter_config.json", base_model_name_or_path=str(written[0] / "adapter"))
    assert_same_logits(merged_logits(tmp_path / "outer"), model)


@pytest.mark.slow
def test_an_adapter_on_a_quantised_base(tmp_path):
    save_base(tmp_path)
    plain = in_fp8(tmp_path / "base")
    base = tiny_model()
    base.load_state_dict(plain, strict=False)
    model = save_adapter(base, tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="../base")
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(weights_of(tmp_path / "adapter"), dict(expected), rtol=0, atol=1e-5)

    edit_json(tmp_path / "base/config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(InputError, match=r"'bitsandbytes'.* unquantised .* change base_model_name_or_path"):
        jaxcp.hf.load(tmp_path / "adapter")


def test_an_update_is_added_before_the_weights_are_rounded(written, adapter):
    """Each weight of the base lies halfway between two bfloat16 numbers, and the update moves it a little up."""
    base = open_base(written[0])
    base.model.layers[0].self_attn.q_proj.weight.data.fill_(1 + 2**-8)
    base.save_pretrained(adapter.parent / "base")
    factors = {f"{Q}.lora_A.weight": torch.ones(3, 32), f"{Q}.lora_B.weight": torch.full((48, 3), 2.0**-14)}
    edit_tensors(adapter, lambda _: factors)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="../base")
    export(str(adapter), str(adapter.parent / "merged"), dtype="bfloat16")
    assert (weights_of(adapter.parent / "merged")["model.layers.0.self_attn.q_proj.weight"] == 1 + 2**-7).all()


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("where", ["from here", "from the adapter", "inside", "beside a config"])
def test_a_base_on_the_disk_is_found(written, adapter, monkeypatch, where):
    name = {"from here": "base", "inside": "/gone/adapter/base"}.get(where, "../model")
    shutil.copytree(written[0] / "base", adapter / "base" if where == "inside" else adapter.parent / "model")
    if where == "beside a config":
        shutil.copy(written[0] / "base/config.json", adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=name, revision="main")
    monkeypatch.chdir(written[0] if where == "from here" else adapter.parent)
    np.testing.assert_allclose(merged_logits(adapter), written[1], atol=1e-4)


@pytest.mark.slow
def test_adapters_and_bases_on_the_hub_and_in_a_bucket(written, adapter, hub, gcs):
    folder, logits = written
    hub.commit("org/base", files_of(folder / "base"), branch="first")
    hub.commit("org/base", {"config.json": b"{}"})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/base", revision="first")
    hub.commit("org/adapter", files_of(adapter))
    gcs.upload(adapter, "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone/adapter/base", revision=None)
    whole = files_of(adapter) | files_of(folder / "base", "base/")
    hub.commit("org/whole", whole)
    for name, content in whole.items():
        gcs.write(f"whole/{name}", content)
    for source in ("org/adapter", "org/whole", f"{gcs}/adapter", f"{gcs}/whole"):
        np.testing.assert_allclose(merged_logits(source), logits, atol=1e-4)

    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/gone")
    with pytest.raises(InputError, match=r"base of the adapter .* the hub has no such model.* base_model_name_or_path"):
        jaxcp.hf.load(adapter)


def test_the_adapters_tokenizer_template_and_generation_config_win(written, adapter):
    base = shutil.copytree(written[0] / "base", adapter.parent / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    edit_json(base / "generation_config.json", eos_token_id=7)
    (tokenizer := tiny_tokenizer()).save_pretrained(base)

    def found():
        return open_source(str(adapter)).tokenizer().chat_templates["default"], jaxcp.hf.load(adapter).stop_tokens

    assert found() == (tokenizer.chat_template, (1, 2, 7))
    (adapter / "chat_template.jinja").write_text("mine")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert found() == ("mine", (1, 2, 9))
    tokenizer.eos_token = "<pad>"
    tokenizer.chat_template = "newer"
    tokenizer.save_pretrained(adapter)
    assert found() == ("newer", (0, 2, 9))
    jaxcp.hf.save(jaxcp.hf.load(adapter), adapter.parent / "saved", source=adapter)
    assert (adapter.parent / "saved/chat_template.jinja").read_text() == "newer"


@pytest.mark.slow
def test_compare_applies_the_adapter_with_peft(written, capsys):
    adapter = str(written[0] / "adapter")
    compare(adapter, adapter, ["one and one"], None, 1e-4, 1)
    assert "logits agree" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3', but only 'LORA' is read"),
        ({"task_type": "SEQ_CLS"}, "task_type='SEQ_CLS', but jaxcp's models predict the next token"),
        *(({"init_lora_weights": x}, f"'{x}' changes the base") for x in ("pissa_niter_4", "olora", "corda", "loftq")),
        ({"layer_replication": [[0, 2], [1, 2]]}, r"layer_replication=\[\[0, 2\], \[1, 2\]\] is not implemented"),
        ({"lora_bias": True}, "lora_bias=True is not implemented"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens=.* is not implemented"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices=.* is not implemented"),
        ({"use_a_later_variant": True}, "use_a_later_variant=True is not implemented"),
        ({"use_rslora": "false"}, "use_rslora='false' should be a valid boolean"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"r": 4}, r"lora_A is \[3, 48\], but the base model needs \[4, 48\] at rank 4"),
        ({"rank_pattern": {"*_proj": 3}}, r"'\*_proj' must be a regular expression"),
        ({"target_modules": ["q_proj"]}, "down_proj has an adapter, but target_modules leaves it out"),
        ({"exclude_modules": ".*q_proj"}, "q_proj has an adapter, but exclude_modules leaves it out"),
        ({"layers_to_transform": 0}, r"layers\.1\.mlp\.down_proj has an adapter, but layers_to_transform"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save names lm_head, but .* lacks lm_head.weight"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone/model"}, "base of the adapter .* cannot be opened: '/gone/model' is not"),
        ({"base_model_name_or_path": "../adapter"}, "is its own base"),
    ],
)
def test_settings_that_are_not_read_are_refused_by_name(adapter, keys, message):
    edit_json(adapter / "adapter_config.json", **keys)
    with pytest.raises(InputError, match=message):
        jaxcp.hf.load(adapter)


def test_each_of_pefts_keys_is_read_or_known_to_have_no_effect_when_it_is_off(written):
    keys = json.loads((written[0] / "adapter/adapter_config.json").read_text())
    assert keys.keys() == peft.LoraConfig().to_dict().keys()
    np.testing.assert_allclose(merged_logits(written[0] / "adapter"), written[1], atol=1e-4)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}


def adding(name, *shape):
    return lambda tensors: tensors | {f"base_model.model.{name}": torch.ones(shape)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (renamed("layers.1", "layers.2"), r"layers\.2\.mlp\.down_proj\.lora_A matches no layer of its base"),
        (renamed("q_proj", "qkv_proj"), r"qkv_proj\.lora_A matches no layer"),
        (renamed("lora_B.weight", "lora_B.bias"), r"lora_B\.bias matches no layer"),
        (adding("score.weight", 2, 32), r"score\.weight matches no layer"),
        (adding("model.norm.weight", 31), r"norm\.weight is \[31\], but the base model needs \[32\]"),
        (lambda x: {name: x[name] for name in x if name != f"{Q}.lora_B.weight"}, r"q_proj\.lora_B is missing"),
        (lambda x: x | {f"{Q}.lora_B.weight": torch.ones(32, 3)}, r"is \[32, 3\], but the base model needs \[48, 3\]"),
        (lambda x: {name: x[name].to(torch.int8) for name in x}, "is I8, but must be plain floats"),
        (lambda _: {}, "has no tensor for the language model"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(adapter, change, message):
    edit_tensors(adapter, change)
    with pytest.raises(InputError, match=message):
        jaxcp.hf.load(adapter)


def test_a_model_in_peft_is_refused_with_a_remedy(adapter):
    with pytest.raises(ValueError, match=r"holds a PEFT adapter; .* merge_and_unload"):
        jaxcp.hf.from_torch(in_peft(adapter))


def test_pickled_missing_and_truncated_weights_are_refused(adapter):
    path = adapter / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="is truncated or unreadable"):
        jaxcp.hf.load(adapter)
    path.rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match=r"has only adapter_model\.bin, a pickle"):
        jaxcp.hf.load(adapter)
    (adapter / "adapter_model.bin").unlink()
    with pytest.raises(InputError, match=r"has no adapter_model\.safetensors"):
        jaxcp.hf.load(adapter)
