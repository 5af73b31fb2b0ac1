"""An exported adapter, loaded by PEFT on the model that its folder names, is the model that was trained."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import jaxcp
from jaxcp._errors import InputError
from jaxcp.runs.export import export
from tests.grids import grid
from tests.hf.helpers import VARIANTS, edit_json, logits_of, random_tokens, randomised, tiny_config, tiny_tokenizer
from tests.hf.peft_helpers import merged_logits
from tests.hf.test_load import edit_tensors
from tests.post_training.helpers import saved_model, train, write

TOKENS = random_tokens(1, 20)
LORA = "lora={rank: 2, alpha: 16, also_train: [norms, embeddings]}"
pytestmark = pytest.mark.filterwarnings("ignore:.*these tensors are skipped", "error:Found missing adapter keys")


def train_lora(folder, *overrides, **options):
    write(folder / "data.jsonl", [{"input_ids": ids} for ids in random_tokens(2, 16).tolist()])
    train(folder, LORA, "train.steps=2", "data.seq_len=16", *overrides, **options)


def export_adapter(folder, name="adapter", **options):
    """Exports the run, checks the logits of the model that PEFT makes from the folder alone, and returns the report."""
    report = export(str(folder / "run"), str(folder / name), adapter=True, **options)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder / name, attn_implementation="eager")
    assert_is_the_run(model, folder)
    return report


def assert_is_the_run(model, folder):
    trained = logits_of(jaxcp.hf.to_torch(jaxcp.hf.load(folder / "run")), TOKENS)
    np.testing.assert_allclose(logits_of(model, TOKENS), trained, atol=2e-4)
    with model.disable_adapter():
        assert np.abs(logits_of(model, TOKENS) - trained).max() > 0.01


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A base model that ends its texts with </s>, and a LoRA run on chats whose turns end with <pad>."""
    folder = tmp_path_factory.mktemp("tuned")
    saved_model(folder, num_hidden_layers=1, eos_token_id=1)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<pad>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    tokenizer.save_pretrained(folder / "base")
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "2"}] for text in "13"]
    write(folder / "data.jsonl", [{"messages": chat} for chat in chats])
    train(folder, LORA, "train.steps=20", "data.seq_len=16")
    shutil.copytree(folder / "base", folder / "original")
    return folder


@pytest.fixture
def folder(tuned):
    yield tuned
    for name in ("base", "adapter"):
        shutil.rmtree(tuned / name, ignore_errors=True)
    shutil.copytree(tuned / "original", tuned / "base")


@pytest.mark.slow
def test_an_adapter_names_its_unchanged_source_and_carries_the_stop_tokens(folder):
    assert "their base" not in export_adapter(folder)
    assert not (folder / "adapter/base").exists()
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    prompt = transformers.AutoTokenizer.from_pretrained(folder / "adapter").apply_chat_template(
        [{"role": "user", "content": "1"}], add_generation_prompt=True, return_tensors="pt"
    )
    generation = transformers.GenerationConfig.from_pretrained(folder / "adapter")
    stopped = model.generate(**prompt, generation_config=generation, max_new_tokens=6)[0, prompt.input_ids.shape[1] :]
    assert (generation.eos_token_id, len(stopped), stopped[-1]) == ([1, 0], 2, 0)


def scale_one_tensor(base):
    name = "model.layers.0.mlp.down_proj.weight"
    edit_tensors(base, lambda tensors: tensors | {name: 1.01 * tensors[name]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (scale_one_tensor, "no longer has the weights that the run began with"),
        (lambda base: edit_json(base / "config.json", rms_norm_eps=0.5), "has another rms_norm_eps than the run"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_the_frozen_base_is_written_if_the_source_has_changed(folder, change, reason):
    change(folder / "base")
    assert reason in export_adapter(folder)


@pytest.mark.slow
def test_overwriting_keeps_an_adapters_base_and_spares_other_files(folder):
    jaxcp.hf.save(jaxcp.hf.load(folder / "original"), folder / "saved", source=folder / "original")
    shutil.rmtree(folder / "base")
    (folder / "saved").rename(folder / "base")
    assert "this export replaces" in export_adapter(folder, "base", overwrite=True)
    export(str(folder / "run"), str(folder / "base"), adapter=True, overwrite=True)
    (folder / "base/base/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"holds base/notes\.txt, which is no part of an export"):
        export(str(folder / "run"), str(folder / "base"), adapter=True, overwrite=True)


@pytest.mark.slow
def test_an_adapter_beside_weights_is_refused(folder):
    export(str(folder / "run"), str(folder / "adapter"), adapter=True)
    shutil.copytree(folder / "adapter", folder / "base", dirs_exist_ok=True)
    with pytest.raises(InputError, match="holds an adapter beside its model, which transformers applies"):
        jaxcp.hf.load(folder / "base")
    with pytest.raises(InputError, match="holds an adapter beside its model"):
        train(folder, name="other")
    assert not (folder / "other").exists()


@pytest.mark.exhaustive
def test_an_adapter_on_the_hubs_model_names_the_commit_that_was_checked(tmp_path, hub):
    saved_model(tmp_path, num_hidden_layers=1)
    hub.commit("org/tiny", {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()})
    train_lora(tmp_path, "model.source=org/tiny")
    export(str(tmp_path / "run"), str(tmp_path / "adapter"), adapter=True)
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], len(settings["revision"])) == ("org/tiny", 40)


@pytest.mark.parametrize(
    ("override", "reason"),
    grid(
        [
            ("model.rope_scaling={rope_type: linear, factor: 4}", "has another rope_scaling than the run"),
            ("model.source=models/llama_tiny.yaml", "the run began with fresh weights"),
            ("model.source={folder}/first", "which is a run or a URL"),
        ]
    ),
)
def test_the_frozen_base_is_written_if_peft_could_not_load_it(tmp_path, override, reason):
    saved_model(tmp_path, "llama2")
    if "first" in override:
        train_lora(tmp_path, name="first")
    train_lora(tmp_path, override.replace("{folder}", str(tmp_path)))
    assert reason in export_adapter(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("override", ["train.dtype=bfloat16", "model.mtp_depth=1", "data.seq_len=64"])
def test_what_a_run_does_to_its_source_is_no_change_of_it(tmp_path, override):
    saved_model(tmp_path)
    train_lora(tmp_path, override)
    assert "their base" not in export(str(tmp_path / "run"), str(tmp_path / "adapter"), adapter=True)
    scale_one_tensor(tmp_path / "base")
    assert "their base" in export(str(tmp_path / "run"), str(tmp_path / "again"), adapter=True)


@pytest.mark.parametrize("variant", grid(VARIANTS))
def test_no_familys_unchanged_source_is_written_again(tmp_path, variant):
    saved_model(tmp_path, variant)
    train_lora(tmp_path, "lora.also_train=[]")
    assert "their base" not in export_adapter(tmp_path)


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
OF_QWEN = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32}
OF_LLAMA = dict.fromkeys(["image_size", "vision_output_dim", "projector_input_dim", "projector_output_dim"], 8)
MULTIMODAL = {
    "qwen3_5": ("qwen3_5", OF_QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", OF_QWEN),
    "gemma3": ("gemma3", SMALL | {"image_size": 64}),
    "gemma4": ("gemma4", SMALL | {"num_key_value_heads": 1, "head_dim": 8}),
    "llama4": ("llama4", SMALL | OF_LLAMA),
    "ministral3": ("mistral3", SMALL | {"image_size": 8}),
}


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "ignore:The following .* keys did not match")
@pytest.mark.parametrize(
    ("variant", "also_train"),
    grid(MULTIMODAL, ["[norms, embeddings]", "embeddings"], in_ci=[("qwen3_5", "embeddings")]),
)
def test_an_adapter_loads_on_the_multimodal_model_that_it_names(tmp_path, variant, also_train):
    model_type, vision = MULTIMODAL[variant]
    text = tiny_config(variant)
    keys = {"text_config": text.to_dict(), "vision_config": vision, "tie_word_embeddings": text.tie_word_embeddings}
    whole = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(model_type, **keys))
    randomised(whole).save_pretrained(tmp_path / "base")
    train_lora(tmp_path, f"lora.also_train={also_train}")
    assert "their base" not in export(str(tmp_path / "run"), str(tmp_path / "adapter"), adapter=True)
    np.testing.assert_allclose(merged_logits(tmp_path / "adapter"), merged_logits(tmp_path / "run"), atol=1e-4)

    classes = [transformers.AutoModelForImageTextToText]
    if model_type != "mistral3" and not (model_type == "llama4" and "norms" in also_train):
        classes.append(transformers.AutoModelForCausalLM)
    for auto in classes:
        base = auto.from_pretrained(tmp_path / "base", attn_implementation="eager", dtype=torch.float32)
        model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert_is_the_run(model, tmp_path)
        assert not any("lora" in name and "vis" in name for name, _ in model.named_parameters())
