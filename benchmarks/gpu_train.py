"""An AdamW step of a model with random weights on one GPU, beside transformers and beside `jaxcp plan`'s estimate.

Both sides keep float32 weights, compute in bfloat16 and rematerialise each layer. They run one after the other, since
the card would not hold both.

XLA_PYTHON_CLIENT_PREALLOCATE=false python -m benchmarks.gpu_train [KEY=VALUE ...]
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import transformers

from benchmarks.train_step import random_batch
from jaxcp.data.rows import Batch
from jaxcp.hf import from_torch
from jaxcp.kernels.select import nvidia_capability
from jaxcp.parallel.hardware import hardware_of
from jaxcp.parallel.mesh import make_mesh
from jaxcp.plan.estimate import Estimate, Model, Thrift
from jaxcp.train.config import load_config
from jaxcp.train.inputs import source_of
from jaxcp.train.layouts import passes_of
from jaxcp.train.step import Trainer

STEPS, RATE = 6, 1e-5
RUN = [
    "model.source=models/llama3_2_1b.yaml",
    "data={seq_len: 16384, batch_size: 1}",
    "parallel.context=1",
    "train.dtype=bfloat16",
    f"optimizer={{learning_rate: {RATE}, warmup_steps: 0, decay: constant, weight_decay: 0}}",
]


def timed(step: Callable[[], float]) -> tuple[float, list[float]]:
    """The median seconds after the first step, and all losses."""
    times, losses = [time.perf_counter()], []
    for _ in range(STEPS):
        losses.append(step())
        times.append(time.perf_counter())
    return statistics.median(np.diff(times)[1:]), losses


def in_transformers(model: Any, batch: Batch) -> Callable[[], float]:
    model.train().gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0, fused=True)
    tokens = torch.tensor(batch.tokens).long().cuda()

    def step() -> float:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def in_jaxcp(trainer: Trainer, weights: Any, batch: Batch) -> Callable[[], float]:
    state = trainer.initial_state(
        jax.tree.map(lambda x, like: jax.device_put(x, like.sharding), weights, trainer.abstract_state.weights)
    )
    distributed = trainer.layout.distribute(batch)

    def step() -> float:
        nonlocal state
        state, outcome = jax.block_until_ready(trainer.step(state, distributed))
        return outcome.loss.item()

    return step


def main(*overrides: str) -> None:
    config = load_config("configs/llama_cp4.yaml", [*RUN, *overrides])
    architecture = source_of(config).architecture
    batch = random_batch(config.data.seq_len, architecture.vocab_size)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**architecture.as_json()), dtype="float32", attn_implementation="sdpa"
        )
    with jax.default_device(jax.devices("cpu")[0]):
        weights = jax.device_get(
            from_torch({k: x.cpu() for k, x in model.state_dict().items()}, model.config).weights()
        )
    theirs, their_losses = timed(in_transformers(model, batch))
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    print(f"transformers: {theirs:.3f} s, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB, losses {their_losses}")
    del model
    torch.cuda.empty_cache()

    mesh = make_mesh(config.parallel)
    device = mesh.devices.flat[0]
    for kernel in ["pallas", *["mosaic"] * (nvidia_capability(device) == (9, 0))]:
        config = load_config("configs/llama_cp4.yaml", [*RUN, *overrides, f"train.implementation={kernel}"])
        with jax.set_mesh(mesh):
            trainer = Trainer(config, passes_of(config, architecture, mesh))
            ours, losses = timed(in_jaxcp(trainer, weights, batch))
        print(f"{kernel}: {ours:.3f} s, {device.memory_stats()['peak_bytes_in_use'] / 2**30:.1f} GiB, losses {losses}")
        np.testing.assert_allclose(losses, their_losses, rtol=1e-3)  # a time means nothing if they do not train alike
        print(f"  {config.data.seq_len / ours:,.0f} tokens a second, {theirs / ours:.2f} x the speed of transformers")

    estimate = Estimate(config, Model(trainer.model), hardware_of(device.device_kind), 1, mesh.abstract_mesh)
    thrift = Thrift(1, config.train.remat, config.train.mlp_tile)
    print(f"plan's estimate: {estimate.seconds(thrift):.3f} s, {estimate.memory(thrift).gib:.1f} GiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
