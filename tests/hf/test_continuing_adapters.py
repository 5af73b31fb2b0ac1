"""A LoRA run goes on training an adapter that PEFT wrote, as PEFT would, and writes it for the same base."""

import copy
import json
import shutil

import jax
import numpy as np
import pytest
import torch

import jaxcp
from jaxcp._errors import InputError
from jaxcp.runs.export import export
from tests.grids import grid
from tests.hf.helpers import VARIANTS, edit_json, from_folder, logits_of, random_tokens, tiny_tokenizer
from tests.hf.peft_helpers import FROM_PEFT, TOKENS, assert_same_logits, in_peft, merged_logits, save_adapter, save_base
from tests.hf.test_reading_adapters import BOTH, EXPERTS, WITH_EXPERTS
from tests.post_training.helpers import random_pairs, settings, sgd, torch_dpo, torch_log_probs, train, write

pytestmark = FROM_PEFT
ROWS = random_tokens(2, 16).tolist()
# The layers of a stack differ in their ranks and scales, and one of them has no adapter at all.
UNEVEN = {
    "use_rslora": True,
    "rank_pattern": {r"1\.(self_attn|attn)\..*": 5},
    "alpha_pattern": {r"0\.(mlp|feed_forward)\..*": 2},
    "exclude_modules": r".*\.0\.(self_attn\.o_proj|attn\.c_proj)",
}


def go_on(folder, *overrides, **options):
    if not (folder / "data.jsonl").exists():
        write(folder / "data.jsonl", [{"input_ids": ids} for ids in ROWS])
    keys = f"model.source={folder}/adapter", "lora={}", "train.steps=2", "data.seq_len=16"
    return [step["loss"] for step in train(folder, *keys, *overrides, **options)]


def steps_in_peft(model):
    return sgd(model, lambda: -torch.cat([torch_log_probs(model, ids) for ids in ROWS]).mean(), steps=2)


def assert_trains_as_peft(folder, model, *overrides, drift=1e-4):
    """`drift` bounds the difference in logits between the two trained models."""
    before = logits_of(model, TOKENS)
    np.testing.assert_allclose(go_on(folder, *overrides), steps_in_peft(model), atol=1e-4)
    trained = merged_logits(folder / "run")
    np.testing.assert_allclose(trained, logits_of(model, TOKENS), atol=drift, rtol=0)
    assert np.abs(trained - before).max() > 0.01

    shutil.rmtree(folder / "adapter")
    assert "their base" not in export(str(folder / "run"), str(folder / "again"), adapter=True)
    written = json.loads((folder / "again/adapter_config.json").read_text())
    assert written["base_model_name_or_path"] == str(folder / "base")
    assert_same_logits(trained, in_peft(folder / "again"))
    np.testing.assert_allclose(merged_logits(folder / "again"), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", grid(VARIANTS, in_ci=["phi3"]))
def test_every_family_takes_pefts_steps_and_survives_a_round_trip(tmp_path, variant):
    """After these steps on the random Gemma 4, PEFT's own logits differ by 3e-4 between float32 and float64."""
    model = save_adapter(save_base(tmp_path, variant), tmp_path / "adapter", **UNEVEN)
    assert_trains_as_peft(tmp_path, model, drift=6e-4 if variant == "gemma4" else 1e-4)


@pytest.mark.parametrize(
    ("variant", "layout"),
    grid(
        [
            ("phi3", "parallel={context: 2, tensor: 2, fsdp: 2}; train.remat=full"),
            ("phi3", "parallel={context: 3, pipeline: 2}; train={microbatches: 2, mlp_tile: 4}; data.seq_len=18"),
            ("deepseek_v3", "parallel={context: 2, tensor: 2}"),
        ]
    ),
)
def test_the_layout_changes_nothing(tmp_path, variant, layout):
    model = save_adapter(save_base(tmp_path, variant), tmp_path / "adapter", **UNEVEN)
    assert_trains_as_peft(tmp_path, model, *layout.split("; "))


@pytest.mark.parametrize(
    ("variant", "layout"),
    grid(WITH_EXPERTS, ["context: 1"])
    + grid([("gpt_oss", "context: 2, tensor: 2, expert: 2"), ("mixtral", "context: 2, expert: 2")]),
)
def test_adapters_of_experts_are_trained_and_written(tmp_path, variant, layout):
    keys = {"target_parameters": EXPERTS, "target_modules": [], "rank_pattern": {r"1\..*down_proj": 2}}
    model = save_adapter(save_base(tmp_path, variant), tmp_path / "adapter", **keys)
    assert_trains_as_peft(tmp_path, model, f"parallel={{{layout}}}")


@pytest.mark.parametrize(
    ("variant", "targets"),
    grid([("gpt_oss", "experts.up_proj"), ("qwen3_moe", "experts.gate_proj, experts.up_proj, o_proj")])
    + grid([("llama4", "experts.gate_proj, experts.up_proj, experts.down_proj")]),
)
def test_new_adapters_of_experts_are_written(tmp_path, variant, targets):
    save_base(tmp_path, variant)
    go_on(tmp_path, f"model.source={tmp_path}/base", f"lora={{rank: 2, alpha: 32, targets: [{targets}]}}")
    export(str(tmp_path / "run"), str(tmp_path / "adapter"), adapter=True)
    assert_same_logits(merged_logits(tmp_path / "run"), in_peft(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("saved", "keys"),
    [
        pytest.param(["lm_head", "input_layernorm"], {}, marks=pytest.mark.slow),
        pytest.param(["embed_tokens"], {}, marks=pytest.mark.exhaustive),
        pytest.param(BOTH, {"ensure_weight_tying": True}, marks=pytest.mark.exhaustive),
        pytest.param(["mlp"], {"target_modules": ["q_proj"]}, marks=pytest.mark.exhaustive),
    ],
)
def test_the_saved_modules_are_trained_too(tmp_path, saved, keys):
    model = save_adapter(save_base(tmp_path), tmp_path / "adapter", modules_to_save=list(saved), **keys)
    assert_trains_as_peft(tmp_path, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("saved", [BOTH, None])
def test_a_resized_model_keeps_its_base_if_peft_can_resize_that(tmp_path, saved):
    tokenizer = tiny_tokenizer()
    base = save_base(tmp_path, vocab_size=len(tokenizer))
    tokenizer.add_tokens(["<new>", "<newer>"])
    base.resize_token_embeddings(len(tokenizer))
    model = save_adapter(base, tmp_path / "adapter", modules_to_save=saved)
    tokenizer.save_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(go_on(tmp_path), steps_in_peft(model), atol=1e-4)
    assert ("their base" in export(str(tmp_path / "run"), str(tmp_path / "again"), adapter=True)) == (not saved)
    assert_same_logits(logits_of(in_peft(tmp_path / "again"), TOKENS), model)


@pytest.mark.slow
def test_the_reference_is_the_adapted_model_and_a_resume_needs_no_source(tmp_path):
    model = save_adapter(save_base(tmp_path, "phi3", rope_scaling=None), tmp_path / "adapter", **UNEVEN)
    write(tmp_path / "data.jsonl", pairs := random_pairs())
    dpo = "objective={name: dpo, beta: 0.5}", "data.seq_len=64"
    go_on(tmp_path, *dpo, "train.stop_after=1")
    for name in ("adapter", "base"):
        (tmp_path / name).rename(tmp_path / f"moved {name}")
    with pytest.raises(InputError, match=r"lora\.rank=16, but the run goes on training"):
        go_on(tmp_path, *dpo, "lora.rank=16")
    losses = go_on(tmp_path, *dpo)
    reference = copy.deepcopy(model)
    np.testing.assert_allclose(losses, sgd(model, lambda: torch_dpo(model, reference, pairs, 0.5)[0], 2), atol=1e-4)
    assert losses[0] == pytest.approx(np.log(2), abs=1e-5)
    assert "their base" in export(str(tmp_path / "run"), str(tmp_path / "again"), adapter=True)
    assert_same_logits(merged_logits((tmp_path / "again").rename(tmp_path / "moved")), model)
    export(str(tmp_path / "run"), str(tmp_path / "merged"))
    assert_same_logits(logits_of(from_folder(tmp_path / "merged"), TOKENS), model)


@pytest.mark.exhaustive
def test_without_a_lora_section_the_merged_model_is_trained_in_full(tmp_path):
    model = save_adapter(save_base(tmp_path), tmp_path / "adapter").merge_and_unload().requires_grad_()
    np.testing.assert_allclose(go_on(tmp_path, "lora=null"), steps_in_peft(model), atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_ranks_that_pad_a_stack_stay_empty(tmp_path, optimizer):
    save_adapter(save_base(tmp_path), tmp_path / "adapter", **UNEVEN)
    go_on(tmp_path, f"optimizer={{name: {optimizer}, weight_decay: 0.1}}", "train.dtype=bfloat16")
    layers = jaxcp.hf.load(tmp_path / "run", merge_adapters=False).trained_weights()["layers"]["pattern"][0]
    b = layers["self_attn"]["q_proj"]["lora_b"]
    assert np.asarray(b).any(axis=-1).sum(axis=-1).tolist() == [3, 5]
    assert not layers["self_attn"]["o_proj"]["lora_a"][0].any()


@pytest.mark.parametrize("devices", grid([1, 2], in_ci=[1]))
def test_a_loaded_model_keeps_the_adapter_apart_and_generates(tmp_path, devices):
    model = save_adapter(save_base(tmp_path, "phi3", rope_scaling=None), tmp_path / "adapter", **UNEVEN)
    mesh = jax.make_mesh((2,), ("sequence",), devices=jax.devices()[:2]) if devices > 1 else None
    ours = jaxcp.hf.load(tmp_path / "adapter", mesh, merge_adapters=False)
    count = sum(np.count_nonzero(x) for x in jax.tree.leaves(ours.trained_weights()))
    assert count == sum(x.numel() for x in model.parameters() if x.requires_grad)
    assert_same_logits(logits_of(jaxcp.hf.to_torch(ours), TOKENS), model)
    prompt = TOKENS[0, :6].tolist()
    (answer,) = ours.generate([prompt], 3, temperature=0, stop_tokens=[])
    with torch.no_grad():
        np.testing.assert_allclose(answer.log_probs, torch_log_probs(model, [*prompt, *answer.tokens])[5:], atol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("continued")
    save_adapter(save_base(folder), folder / "adapter", target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    return folder


@pytest.mark.filterwarnings("ignore:.*lora_dropout")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.rank=16", "lora.rank=16, but .* has rank 3; remove lora.rank"),
        ("lora.alpha=3", "lora.alpha=3.0, but .* has alpha 5; remove lora.alpha"),
        ("lora.targets=[q_proj]", r"lora.targets=\['q_proj'\], but .* adapts other layers"),
    ],
)
def test_keys_that_contradict_the_adapter_are_refused(folder, override, message):
    with pytest.raises(InputError, match=message):
        go_on(folder, override)
    assert not (folder / "run").exists()


@pytest.mark.slow
def test_keys_that_agree_with_the_adapter_are_taken(folder):
    lora = "lora={rank: 3, alpha: 5, targets: [v_proj, q_proj], also_train: norms}"
    keys = settings(folder, f"model.source={folder}/adapter", lora, "data.files=null", name="other")
    with pytest.warns(UserWarning, match=r"lora_dropout=0\.1 is not applied"):
        trainer = jaxcp.train.Trainer("configs/llama_cp4.yaml", keys)
    with trainer:
        trained = trainer.model.trained_weights()
        assert trained["norm"]["scale"].shape == (32,)
        assert trained["layers"]["pattern"][0]["self_attn"]["v_proj"]["lora_b"].shape == (2, 3, 24)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"use_dora": True}, "it has use_dora=true"),
        ({"bias": "lora_only"}, "it trains biases such as"),
        ({"target_modules": ["q_proj", "lm_head"]}, "it adapts lm_head"),
        ({"modules_to_save": ["layers.1.input_layernorm"]}, "not the same module of every layer"),
    ],
)
def test_what_cannot_be_trained_as_peft_does_is_refused(tmp_path, keys, reason):
    save_adapter(save_base(tmp_path, "llama2"), tmp_path / "adapter", **keys)
    with pytest.raises(InputError, match=f"can be read only merged into its base, since .*{reason}.* `jaxcp export`"):
        go_on(tmp_path)


@pytest.mark.exhaustive
def test_an_adapter_on_an_adapter_is_written_with_its_base(tmp_path):
    inner = save_adapter(save_base(tmp_path), tmp_path / "inner").merge_and_unload()
    model = save_adapter(inner, tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="../inner")
    np.testing.assert_allclose(go_on(tmp_path), steps_in_peft(model), atol=1e-4)
    assert "which is an adapter itself" in export(str(tmp_path / "run"), str(tmp_path / "again"), adapter=True)
    assert_same_logits(logits_of(in_peft(tmp_path / "again"), TOKENS), model)
