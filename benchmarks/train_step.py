"""A float32 AdamW step of SmolLM2-135M on one CPU device, beside transformers. Neither side rematerialises.

JAX_PLATFORMS=cpu python -m benchmarks.train_step
"""

import argparse
from collections.abc import Callable

import jax
import numpy as np
import torch
import transformers

from jaxcp.data.batches import Rows
from jaxcp.data.config import DataConfig
from jaxcp.data.corpus import Corpus
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.mesh import make_mesh
from jaxcp.runs.source import open_source
from jaxcp.tools.timing import race
from jaxcp.train.config import load_config
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.step import Stepper

MODEL, RATE = "HuggingFaceTB/SmolLM2-135M", 1e-5
_TURNS = "after a step of the other side", "after a step of its own"


def in_jaxcp(batch: Batch, losses: list[float]) -> Callable[[], None]:
    optimizer = f"optimizer={{learning_rate: {RATE}, warmup_steps: 0, decay: constant}}"
    config = load_config(
        "configs/smollm2_16k.yaml",
        [f"data.seq_len={batch.tokens.size}", "train={remat: none, dtype: float32}", optimizer],
    )
    source, mesh = open_source(MODEL), make_mesh(config.parallel)
    stepper = Stepper(config, sharded_model_of(config, source.architecture, mesh))
    with jax.set_mesh(mesh):
        state, _ = stepper.start(source.weights(stepper.abstract_state.weights))

    def step() -> None:
        nonlocal state
        with jax.set_mesh(mesh):
            state, outcome = jax.block_until_ready(stepper.step(state, stepper.layout.distribute(batch)))
        losses.append(outcome.loss.item())

    return step


def in_transformers(batch: Batch, losses: list[float]) -> Callable[[], None]:
    """With PyTorch's fused attention and fused AdamW, and the same clipping."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype="float32", attn_implementation="sdpa"
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0, fused=True)
    tokens = torch.tensor(batch.tokens).long()

    def step() -> None:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return step


def random_batch(length: int, vocabulary: int = 49_152) -> Batch:
    corpus = Corpus.of([np.random.default_rng(0).integers(0, vocabulary, length)])
    return Batch.stack([Rows(corpus, DataConfig(seq_len=length))[0]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    batch, ours, theirs = random_batch(arguments.tokens), [], []
    steps = {"jaxcp": in_jaxcp(batch, ours), "transformers": in_transformers(batch, theirs)}
    # A step that follows the other side's must first win back its memory, so each side takes two in a turn.
    turns = {f"{name}, {turn}": step for name, step in steps.items() for turn in _TURNS}
    seconds = race(turns, arguments.rounds)
    # A time means nothing if the two do not train alike.
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{arguments.tokens} tokens; last losses {ours[-1]:.4f} and {theirs[-1]:.4f}")
    for turn in _TURNS:
        own, other = (seconds[f"{name}, {turn}"] for name in steps)
        print(f"{turn}: jaxcp {own:.1f} s, transformers {other:.1f} s, so {other / own:.2f} x its speed")


if __name__ == "__main__":
    main()
