"""The memory of `log_probs`, the gain from shared prefixes, and a DPO step beside TRL's.

The part `dpo` needs `pip install trl`, and downloads SmolLM2-135M.

JAX_PLATFORMS=cpu python -m benchmarks.post_training [log_probs] [sharing] [dpo]
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcp.data.dataset import list_sources
from jaxcp.parallel.mesh import make_mesh
from jaxcp.tools.timing import race
from jaxcp.train.config import load_config
from jaxcp.train.inputs import dataset_of, source_of
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.step import Stepper
from jaxcp.train.teacher import read_teacher, teacher_of
from tests.instruments.step_memory import distillation_over_logits, distilling_step_over_logits, memory_over_logits

MODEL = "HuggingFaceTB/SmolLM2-135M"
RATE = 1e-7
TRL_OPTIONS = {"bf16": False, "gradient_checkpointing": False, "use_cpu": True, "report_to": "none"}


def stepper(records: list[dict[str, Any]], losses: list[float], *overrides: str) -> Callable[[], None]:
    """Returns a function that makes one step of the trainer, on all the records at once."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        paths = f"output_dir={folder}/run", f"data={{files: {folder}/data.jsonl, cache_dir: {folder}/cache}}"
        optimizer = f"optimizer={{learning_rate: {RATE}, warmup_steps: 0, decay: constant, weight_decay: 0}}"
        as_the_peer = "parallel.context=1", "train.dtype=float32"
        config = load_config("configs/llama_cp4.yaml", [*paths, optimizer, *as_the_peer, *overrides])
        source, mesh = source_of(config), make_mesh(config.parallel)
        teacher = teacher_of(config)
        dataset = dataset_of(config, source, list_sources(config.data), teacher=teacher)
        rows = dataset.training[0].rows
        assert len(rows) == config.data.batch_size and (rows.kept == rows.lengths).all()
        sharded = sharded_model_of(config, source.architecture, mesh, teacher=teacher.architecture if teacher else None)
        stepper = Stepper(config, sharded)
        batch = stepper.layout.distribute(dataset.batches(0).read(1))
    with jax.set_mesh(mesh):
        state, frozen = stepper.start(source.read_weights and source.read_weights(stepper.source_shapes))
        if teacher:
            frozen = frozen._replace(teacher=read_teacher(teacher, sharded.frozen_shapes.teacher).weights)

    def step() -> None:
        nonlocal state
        with jax.set_mesh(mesh):
            state, outcome = jax.block_until_ready(stepper.step(state, batch, frozen))
        losses.append(outcome.loss.item())

    return step


def print_sharing(prompt: int = 4096, answer: int = 256, answers: int = 8) -> None:
    rng, mask = np.random.default_rng(0), [0] * prompt + [1] * answer
    start = rng.integers(0, 256, prompt).tolist()
    records = [{"input_ids": start + rng.integers(0, 256, answer).tolist(), "loss_mask": mask} for _ in range(answers)]
    losses: tuple[list[float], list[float]] = [], []
    tree = f"data={{seq_len: {prompt + answers * (answer + 1)}, batch_size: 1, share_prefixes: true}}"
    steps = {
        "apart": stepper(records, losses[0], f"data={{seq_len: {prompt + answer}, batch_size: {answers}}}"),
        "shared": stepper(records, losses[1], tree),
    }
    apart, shared = race(steps, rounds=5).values()
    np.testing.assert_allclose(*losses, atol=1e-5)
    print(f"{answers} answers to one prompt: {apart:.2f} s apart, {shared:.2f} s shared, so {apart / shared:.2f} x")


def trl_stepper(trainer: Any, batch: dict[str, Any], losses: list[float]) -> Callable[[], None]:
    """Returns a function that makes one step on the loss of TRL's trainer, with the update that `stepper` makes."""
    import torch

    model = trainer.model
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step() -> None:
        loss = trainer.compute_loss(model.train(), batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return step


def raced(ours: Callable[[], None], theirs: Callable[[], None]) -> str:
    """Times both steps, and describes the result.

    A step that follows the other side's must first win back its memory, so each side takes two in a turn.
    """
    steps = {"jaxcp": ours, "TRL": theirs}
    seconds = race({(side, turn): step for side, step in steps.items() for turn in range(2)}, rounds=2)
    own, other = (seconds[side, 1] for side in steps)
    return f"jaxcp {own:.1f} s, TRL {other:.1f} s, so {other / own:.2f} x its speed"


def in_trl(records: list[dict[str, Any]], losses: list[float], folder: str) -> Callable[[], None]:
    import datasets
    import transformers
    import trl

    config = trl.DPOConfig(folder, per_device_train_batch_size=len(records), max_length=None, **TRL_OPTIONS)
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32") for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    data = datasets.Dataset.from_list(records)
    trainer = trl.DPOTrainer(policy, reference, config, train_dataset=data, processing_class=tokenizer)
    return trl_stepper(trainer, next(iter(trainer.get_train_dataloader())), losses)


def print_dpo(answer: int = 128, pairs: int = 2) -> None:
    """Both sides are in float32, with no remat, and run the reference model in every step."""
    rng, words = np.random.default_rng(0), [" one", " two", " three", " red", " green", " blue"]  # a token each
    lengths = {"prompt": 4 * answer, "chosen": answer - 1, "rejected": answer - 1}  # the end token follows
    records = [{name: "".join(rng.choice(words, n)) for name, n in lengths.items()} for _ in range(pairs)]
    ours: list[float] = []
    theirs: list[float] = []
    common = f"model.source={MODEL}", "objective.name=dpo", "train.remat=none"
    with tempfile.TemporaryDirectory() as folder:
        shared = f"data={{seq_len: {6 * answer + 1}, batch_size: {pairs}, share_prefixes: true}}"
        result = raced(stepper(records, ours, *common, shared), in_trl(records, theirs, folder))
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    print(f"DPO: {result}")
    print(f"the losses fall from {ours[0]:.4f} to {ours[-1]:.4f}, and to {theirs[-1]:.4f} in TRL")


def print_memory_of_distillation() -> None:
    for beta, length in (0, 131_072), (1, 131_072), (0.5, 131_072), (0.5, 1_310_720):
        loss = distillation_over_logits(beta, length)
        step = distilling_step_over_logits(beta, length)
        print(f"beta {beta}, {length:,} tokens: the loss takes {loss:.4f} of the logits' memory, and a step {step:.4f}")


if __name__ == "__main__":
    parts = {
        "log_probs": lambda: print(f"the gradient of log_probs takes {memory_over_logits():.3f} of the logits' memory"),
        "distill_memory": print_memory_of_distillation,
        "sharing": print_sharing,
        "dpo": print_dpo,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
