"""DPO, a user's own objective and LoRA, as whole runs beside plain PyTorch and PEFT."""

import copy
import shutil
import signal
import subprocess
import time

import jax
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxcp
from jaxcp._errors import InputError
from jaxcp.hf.adapters.writing import check_adapter
from jaxcp.models.lora import select
from jaxcp.objectives import Objective
from jaxcp.runs.checkpoint import checkpoints_in
from jaxcp.runs.export import export
from tests.grids import grid
from tests.hf.helpers import VARIANTS, from_folder, logits_of, random_tokens, tiny_model
from tests.instruments.step_memory import compile_run
from tests.post_training.helpers import (
    assert_same_weights,
    random_pairs,
    saved_model,
    settings,
    sgd,
    torch_dpo,
    torch_log_probs,
    train,
    weights_of,
    write,
)
from tests.test_docs import examples
from tests.training.helpers import column, make_stepper, read_metrics, train_command

DPO, SHARED = "objective={name: dpo, beta: 0.5}", "data.share_prefixes=true"
LAYOUTS = {
    "one device": (),
    "shared, on a ring": (SHARED, "parallel={context: 2, strategy: ring}"),
    "shared, in microbatches": (SHARED, "parallel={context: 2, tensor: 2}", "train.microbatches=2"),
    "dynamic": ("parallel={context: 2, dynamic: true, tokens_per_device: 32}",),
    "a pipeline": (SHARED, "parallel.pipeline=2"),
}


@pytest.mark.parametrize("layout", grid(LAYOUTS, quick=["shared, on a ring"], in_ci=["dynamic"]))
def test_dpo_matches_a_plain_pytorch_loop(layout, tmp_path):
    policy, pairs = saved_model(tmp_path), random_pairs()
    others = random_pairs(((14, 4, 7), (8, 6, 3)))
    reference, held_out = copy.deepcopy(policy), write(tmp_path / "held.jsonl", others)
    write(tmp_path / "data.jsonl", pairs)
    metrics = train(tmp_path, DPO, f"data.held_out={held_out}", *LAYOUTS[layout])
    margins = []

    def loss():
        value, own = torch_dpo(policy, reference, pairs, beta=0.5)
        margins.append(own.detach())
        return value

    np.testing.assert_allclose(column(metrics, "loss"), sgd(policy, loss), atol=1e-4)
    np.testing.assert_allclose(column(metrics, "reward_margin"), [x.mean() for x in margins], atol=1e-3)
    assert metrics[-1]["reward_accuracy"] == (margins[-1] > 0).float().mean()
    assert_same_weights(weights_of(tmp_path / "run"), policy.state_dict(), reference.state_dict())
    final, last_margins = torch_dpo(policy, reference, others, beta=0.5)
    assert metrics[0]["initial_held_out_loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert metrics[-1]["held_out_loss"] == pytest.approx(final.item(), abs=1e-4)
    assert metrics[-1]["held_out_reward_margin"] == pytest.approx(last_margins.mean().item(), abs=1e-3)


@pytest.mark.parametrize("layout", grid(LAYOUTS, in_ci=["shared, in microbatches"]))
def test_the_manuals_grpo_matches_a_plain_pytorch_loop(layout, tmp_path):
    policy, rng = saved_model(tmp_path), np.random.default_rng(0)
    start, prompt, records = copy.deepcopy(policy.state_dict()), rng.integers(4, 256, 18).tolist(), []
    for length, advantage in [(5, 1.0), (9, -0.5), (3, -0.5), (6, 2)]:
        ids = prompt + rng.integers(4, 256, length).tolist()
        old = torch_log_probs(policy, ids, 0.7)[17:].detach() + torch.tensor(rng.normal(0, 0.2, length))
        mask = [0] * 18 + [1] * length
        records.append(
            {"input_ids": ids, "completion_mask": mask, "advantage": advantage, "old_log_probs": old.tolist()}
        )
    write(tmp_path / "data.jsonl", records)
    (example,) = examples("docs/post-training.md", "Your own objective")
    exec(example, {"config": "configs/llama_cp4.yaml", "overrides": settings(tmp_path, *LAYOUTS[layout])})

    def loss():
        def one(record):
            log_probs = torch_log_probs(policy, record["input_ids"], 0.7)[17:]
            ratio = (log_probs - torch.tensor(record["old_log_probs"])).exp()
            return -torch.minimum(ratio * record["advantage"], ratio.clamp(0.8, 1.2) * record["advantage"]).mean()

        return torch.stack(list(map(one, records))).mean()

    metrics = read_metrics(tmp_path / "run")
    np.testing.assert_allclose(column(metrics, "loss"), sgd(policy, loss), atol=1e-4)
    assert 0 < metrics[0]["clipped"] < 1
    assert_same_weights(weights_of(tmp_path / "run"), policy.state_dict(), start)


def documents(folder):
    ids = [random_tokens(60).tolist()[:40], random_tokens(60).tolist()[25:]]
    write(folder / "data.jsonl", [{"input_ids": each} for each in ids])
    return ids


@pytest.mark.parametrize(
    ("variant", "is_dpo"),
    grid(
        ["llama2", "deepseek_v3", "qwen3_next"], [False, True], quick=[("llama2", False)], in_ci=[("deepseek_v3", True)]
    ),
)
def test_lora_matches_peft(variant, is_dpo, tmp_path):
    """PEFT starts from our first step's adapters, so that both have the same random numbers."""
    base, pairs, ids = saved_model(tmp_path, variant), random_pairs(), documents(tmp_path)
    reference = copy.deepcopy(base)
    if is_dpo:
        write(tmp_path / "data.jsonl", pairs)
    targets = (
        ""
        if variant == "llama2"
        else ", targets: [o_proj, kv_b_proj]"
        if is_dpo and "deep" in variant
        else ", targets: o_proj"
    )
    overrides = f"lora={{rank: 4, alpha: 8, also_train: norms{targets}}}", "parallel.context=2", "train.steps=4"
    metrics = train(tmp_path, *overrides, "checkpoint={every: 1, keep: 4}", *([DPO, SHARED] if is_dpo else []))
    export(str(tmp_path / "run"), str(tmp_path / "first"), step=1, adapter=True)
    export(str(tmp_path / "run"), str(tmp_path / "last"), adapter=True)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "first", is_trainable=True).eval()

    def loss():
        if is_dpo:
            return torch_dpo(model, reference, pairs, beta=0.5)[0]
        return -torch.cat([torch_log_probs(model, each) for each in ids]).mean()

    np.testing.assert_allclose(column(metrics, "loss")[1:], sgd(model, loss), atol=1e-4)
    first, last = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("first", "last"))
    assert_same_weights(last, peft.get_peft_model_state_dict(model), first)


@pytest.mark.parametrize("variant", grid(VARIANTS, in_ci=["gpt2"]))
def test_the_adapter_in_peft_the_merged_export_and_the_callbacks_model_agree(variant, tmp_path):
    base, tokens, last = saved_model(tmp_path, variant), random_tokens(1, 20), []
    documents(tmp_path)
    before = logits_of(base, tokens)
    also_train = "[embeddings]" if variant == "gemma4_moe" else "[norms, embeddings]"  # The next test says why.
    lora = f"lora={{rank: 2, alpha: 16, also_train: {also_train}}}"
    train(tmp_path, lora, "train.steps=2", callbacks=[lambda step: last.append(np.asarray(step.model(tokens)))])
    export(str(tmp_path / "run"), str(tmp_path / "merged"))
    export(str(tmp_path / "run"), str(tmp_path / "adapter"), adapter=True)
    assert np.abs(last[-1] - before).max() > 0.01
    for model in (from_folder(tmp_path / "merged"), peft.PeftModel.from_pretrained(base, tmp_path / "adapter")):
        np.testing.assert_allclose(logits_of(model, tokens), last[-1], atol=2e-4)


@pytest.mark.exhaustive
def test_a_trained_norm_that_is_no_module_in_transformers_is_exported_only_merged(tmp_path):
    saved_model(tmp_path, "gemma4_moe")
    documents(tmp_path)
    tokens, last = random_tokens(1, 20), []
    lora = "lora={rank: 2, alpha: 16, also_train: [norms]}"
    train(tmp_path, lora, "train.steps=2", callbacks=[lambda step: last.append(np.asarray(step.model(tokens)))])
    with pytest.raises(InputError, match=r"router\.scale, which is no module of its own"):
        export(str(tmp_path / "run"), str(tmp_path / "adapter"), adapter=True)
    assert not (tmp_path / "adapter").exists()
    export(str(tmp_path / "run"), str(tmp_path / "merged"))
    np.testing.assert_allclose(logits_of(from_folder(tmp_path / "merged"), tokens), last[-1], atol=2e-4)


@pytest.mark.slow
def test_a_killed_run_of_dpo_with_lora_and_muon_resumes_exactly_and_notices_another_base(tmp_path):
    saved_model(tmp_path)
    write(tmp_path / "data.jsonl", random_pairs([(12 + n, 3 + n % 4, 5) for n in range(12)]))
    optimizer = "optimizer={name: muon, learning_rate: 0.01}"
    run = DPO, SHARED, optimizer, "lora.rank=4", "train={steps: 60, dtype: bfloat16}", "checkpoint.every=2"
    unbroken = train(tmp_path, *run, name="unbroken")
    with subprocess.Popen(train_command(*settings(tmp_path, *run)), stdout=subprocess.DEVNULL) as process:
        while not checkpoints_in(tmp_path / "run/checkpoints"):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    (tmp_path / "base").rename(tmp_path / "moved")
    assert checkpoints_in(tmp_path / "run/checkpoints")[0].step < 60
    assert column(train(tmp_path, *run), "loss") == column(unbroken, "loss")
    ends = [checkpoints_in(tmp_path / name / "checkpoints")[0] for name in ("run", "unbroken")]
    assert ends[0].metadata()["ordered_checksums"] == ends[1].metadata()["ordered_checksums"]

    for change, message in [
        ("lora.rank=8", "holds another run: lora="),
        ("train.dtype=float32", "frozen weights' train"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(tmp_path, *run, change, "checkpoint.allow_changes=true")
    (tmp_path / "moved").rename(tmp_path / "base")
    tensors = load_file(path := tmp_path / "base/model.safetensors")
    save_file({name: 2 * x for name, x in tensors.items()}, path)
    train(tmp_path, *run, "train.stop_after=1", name="other")
    shutil.rmtree(tmp_path / "run/checkpoints/base")
    with pytest.raises(ValueError, match="the run's frozen weights are lost"):
        train(tmp_path, *run, "train.steps=61")
    shutil.copytree(tmp_path / "other/checkpoints/base", tmp_path / "run/checkpoints/base")
    with pytest.raises(ValueError, match="was trained on other frozen weights"):
        train(tmp_path, *run, "train.steps=61")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["chat", "lora", "dpo"])
def test_the_shipped_configs_lower_their_held_out_loss(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jaxcp.train.run(f"configs/smollm2_{name}.yaml")
    metrics = read_metrics(tmp_path / f"runs/smollm2_{name}")
    assert metrics[-1]["held_out_loss"] < metrics[0]["initial_held_out_loss"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("remat", ["offload", "full"])
def test_lora_on_llama_3_8b_at_128k_fits_one_h100_as_planned(remat):
    found = compile_run("llama3_8b_lora_128k", "llama3_8b", f"train.remat={remat}")
    estimated, compiled = found.estimated_gib, found.state_gib + found.temporary_gib
    assert compiled < 59
    assert estimated == pytest.approx(compiled, rel=0.15)


def test_an_adapter_whose_trained_norms_peft_cannot_load_is_refused():
    model = jaxcp.hf.from_torch(tiny_model("gemma4_moe"))
    norms = select(model.weights(), lambda path: path[-1] == "scale")
    with pytest.raises(InputError, match=r"includes .*router\.scale, which is no module .* without --adapter"):
        check_adapter(model.architecture, norms)


def test_frozen_weights_are_in_the_compute_type_and_have_no_optimizer_state():
    stepper, _ = make_stepper("lora={rank: 2, targets: [q_proj, mlp.down_proj]}", "train.dtype=bfloat16")
    names = {jax.tree_util.keystr(path[-2:]) for path, _ in jax.tree.leaves_with_path(stepper.abstract_state)}
    assert {name for name in names if "count" not in name} == {
        f"['{module}']['lora_{part}']" for module in ("q_proj", "down_proj") for part in "ab"
    }
    assert {x.dtype.name for x in jax.tree.leaves(stepper.sharded.frozen_shapes) if x.size > 64} == {"bfloat16"}


@pytest.mark.parametrize(
    ("overrides", "objective", "message"),
    [
        ([], None, "line 1: a preference record; set objective.name=dpo"),
        ([DPO, "data.files=LICENSE"], None, "it has 'text'.*set objective.name=next_token"),
        ([DPO, "data.seq_len=8"], None, "no pair fits a row of data.seq_len=8"),
        ([DPO, "data.long_documents=truncate"], None, "would compare answers that were cut"),
        ([DPO, "model.mtp_depth=1"], None, "has no loss for the model's MTP modules"),
        ([DPO, "data.document_mask=false"], None, "set data.document_mask=true"),
        ([DPO, "lora.targets=[query]"], None, "has 'query', which is no linear layer here; use down_proj, gate_proj"),
        ([DPO, SHARED, "parallel.strategy=halo"], None, "a token's prompt may lie anywhere"),
        (["data.files=LICENSE", "data.seq_len=20"], Objective(sum), "long_documents=drop leaves no targets"),
        (["objective.beta=0.3"], None, "objective.beta=0.3 has no effect"),
        ([DPO], Objective(sum), "has no effect beside your own objective"),
        ([], Objective(sum, on_pairs=True, columns=["margin"]), "line 1: no column 'margin'"),
        ([], Objective(lambda x, _: x, on_pairs=True), r"the objective's loss is \(128,\), but must be a scalar"),
        ([], sum, "must be a jaxcp.objectives.Objective"),
    ],
)
def test_bad_input(overrides, objective, message, tmp_path):
    saved_model(tmp_path)
    write(tmp_path / "data.jsonl", random_pairs())
    with pytest.raises((TypeError, ValueError), match=message):
        train(tmp_path, *overrides, objective=objective)
