"""TRL's own trainer is given the samples that a run drew, and must make the same updates."""

import copy
import runpy

import datasets
import numpy as np
import pytest
import transformers
import trl

import jaxcp
from tests.grids import grid
from tests.hf.helpers import tiny_tokenizer
from tests.post_training.grpo_helpers import RATE, prepare, taken_calls, train
from tests.training.helpers import column

CLIPPED = {"num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.1, "temperature": 0.7, "beta": 0.3}
OPTIONS = {
    "defaults": {},
    "clipped": CLIPPED,
    "masked": CLIPPED | {"mask_truncated_completions": True, "scale_rewards": "batch", "use_bias_correction_kl": False},
    "unscaled": {"scale_rewards": "none", "reward_weights": [2.5]},
}


def trl_run(folder, calls, options):
    """Returns the logs of two steps, and the gradient of each."""
    rounds = iter(calls)
    scored = runpy.run_path(str(folder / "rewards.py"))["scored"]
    gradients = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append({name: x.grad.clone() for name, x in model.named_parameters()})

    arguments = trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=6,
        max_steps=2,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        **options,
    )
    trainer = trl.GRPOTrainer(
        str(folder / "base"),
        lambda completion_ids, **_: list(map(scored, completion_ids)),
        arguments,
        datasets.Dataset.from_dict({"prompt": ["not read"] * 4}),
        processing_class=tiny_tokenizer(),
        rollout_func=lambda *_: next(rounds) | {"logprobs": None},
        callbacks=[Recorder()],
    )
    trainer.train()
    return trainer.state.log_history[:2], gradients


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("loss_type", "case"),
    grid(["dapo", "grpo", "dr_grpo"], OPTIONS, in_ci=[("dapo", "clipped"), ("grpo", "masked"), ("dr_grpo", "clipped")]),
)
def test_two_steps_have_the_loss_and_the_gradient_of_trl(tmp_path, loss_type, case):
    before = prepare(tmp_path).state_dict()
    options = OPTIONS[case] | {"loss_type": loss_type}
    overrides = [f"objective.{key}={value}" for key, value in options.items()]
    weights = []

    def keep(step):
        weights.append(copy.deepcopy(jaxcp.hf.to_torch(step.model, as_state_dict=True)))

    metrics = train(tmp_path, "train.steps=2", *overrides, callbacks=[keep])
    logs, gradients = trl_run(tmp_path, taken_calls(tmp_path), options)

    names = {"loss": "loss", "clipped": "clip_ratio/region_mean"}
    for ours, theirs in (names | ({"kl": "kl"} if "beta" in options else {})).items():
        np.testing.assert_allclose(column(metrics, ours), column(logs, theirs), atol=1e-5, rtol=0, err_msg=ours)
    for name in ("reward", "reward_std"):
        assert metrics[0][name] == pytest.approx(logs[0][name], abs=1e-6)
    assert (metrics[0]["ratio"], metrics[0]["clipped"]) == (1, 0)
    assert max(column(metrics, "sampler_gap_max")) < 1e-4
    assert 0 < metrics[0]["truncated"] < 1
    if "num_iterations" in options:
        assert 0.1 < metrics[1]["clipped"] < 0.9 and metrics[1]["kl"] > 1e-3

    for after, expected in zip(weights, gradients, strict=True):
        assert max(x.abs().max() for x in expected.values()) > 1e-2
        for name, gradient in expected.items():
            found = (before[name] - after[name]) / RATE
            scale = max(gradient.abs().max().item(), 1)  # float32's rounding grows with the entries
            np.testing.assert_allclose(found, gradient, atol=1e-5 * scale, rtol=0, err_msg=name)
        before = after
