import jax
import numpy as np
import pytest

from jaxcp.models.layers.basic import COLUMN, ROW, ParamSpec
from jaxcp.train.config import OptimizerConfig, load_config
from jaxcp.train.optimizer import learning_rate_schedule, make_optimizer
from tests.post_training.helpers import saved_model, train, write
from tests.training.helpers import column


def test_warm_up_stable_decay():
    config = OptimizerConfig(learning_rate=1, warmup_ratio=0.2, decay="wsd", decay_ratio=0.4, final_ratio=0)
    rates = list(map(learning_rate_schedule(config, 10), range(1, 11)))
    np.testing.assert_allclose(rates, [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0], atol=1e-6)


def test_muon_orthogonalises_each_layers_matrices_and_leaves_embeddings_to_adam():
    specs = {
        "up": ParamSpec(("layers", *COLUMN)),
        "down": ParamSpec(("layers", *ROW)),
        "table": ParamSpec(("vocab", "embed")),
    }
    rng, shapes = np.random.default_rng(0), {"up": (2, 8, 25), "down": (2, 25, 8), "table": (25, 8)}
    gradients = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    optimizer = make_optimizer(OptimizerConfig(name="muon", learning_rate=1, decay="constant"), 10, specs)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(gradients), gradients)
    for name in ("up", "down"):
        left, _, right = np.linalg.svd(gradients[name], full_matrices=False)
        np.testing.assert_allclose(updates[name], -left @ right, atol=0.2)  # 0.2 * sqrt(25) is 1
        assert 0.6 < np.linalg.svd(updates[name], compute_uv=False).min() < 1.2
    np.testing.assert_allclose(updates["table"] / abs(updates["table"]).max(), -np.sign(gradients["table"]), atol=1e-2)


def test_an_override_replaces_its_alternative_and_a_file_may_not_have_both(tmp_path):
    config = load_config("configs/llama_cp4.yaml", ["train.epochs=2", "optimizer.warmup_ratio=0.1"])
    assert (config.train.steps, config.optimizer.warmup_steps) == (None, 0)
    for override, message in [
        ("train={steps: 3, epochs: 1}", "are both set"),
        ("optimizer={warmup_steps: 3, warmup_ratio: 0.1}", "both give the warm-up"),
        ("optimizer.decay_ratio=0.5", "has no effect with optimizer.decay=cosine"),
        ("data.held_out={files: a.txt, share: 0.1}", "needs either files of its own, or a share"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_config("configs/llama_cp4.yaml", [override])
    (tmp_path / "bare.yaml").write_text("lora:\n  # rank: 8\n")
    with pytest.raises(ValueError, match="has `lora:` with no keys"):
        load_config(str(tmp_path / "bare.yaml"))


@pytest.mark.slow
def test_epochs_over_what_a_held_out_share_leaves(tmp_path):
    saved_model(tmp_path)
    write(tmp_path / "data.jsonl", [{"input_ids": list(range(n, n + 40))} for n in range(10)])
    run = "train.epochs=1.5", "data.held_out={share: 0.15, every: 1}", "optimizer={learning_rate: 0}"
    train(tmp_path, *run, "train.stop_after=2")
    metrics = train(tmp_path, *run)
    assert column(metrics, "tokens") == [78] * 6
    assert (metrics[0]["initial_held_out_loss"], metrics[0]["initial_held_out_tokens"]) == (
        metrics[0]["held_out_loss"],
        78,
    )
    assert not [line for line in metrics[1:] if "initial_held_out_loss" in line]
