"""An AdamW step of a model with random weights on one GPU, beside transformers and beside `jaxcp plan`'s estimate.

Both sides keep float32 weights, compute in bfloat16 and rematerialise each layer. They run one after the other, since
the card would not hold both. Where transformers is not installed, jaxcp runs alone.

XLA_PYTHON_CLIENT_PREALLOCATE=false python -m benchmarks.gpu_train [KEY=VALUE ...]
"""

import gc
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

from jaxcp._xla_flags import memory_fraction
from jaxcp.data.batches import Rows
from jaxcp.data.corpus import Corpus
from jaxcp.hf import from_torch
from jaxcp.models.decoder import Decoder
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.hardware import hardware_of
from jaxcp.parallel.mesh import make_mesh
from jaxcp.tools.estimate import Estimate
from jaxcp.tools.plan import Cluster, longest_row, ranked
from jaxcp.train.config import load_config, with_dtype_for, with_overrides
from jaxcp.train.host_memory import machine_memory, set_xlas_limit
from jaxcp.train.inputs import source_of
from jaxcp.train.layouts import sharded_model_of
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


def in_transformers(architecture: Any, batch: Batch, device: str) -> tuple[Any, dict[str, Any]]:
    """The initial weights in jaxcp's form, and the result."""
    import torch
    import transformers

    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**architecture.as_json()), dtype="float32", attn_implementation="sdpa"
        )
    with jax.default_device(jax.devices("cpu")[0]):
        tensors = {name: x.to("cpu", copy=True) for name, x in model.state_dict().items()}
        weights = jax.device_get(from_torch(tensors, model.config).weights())
    model.train().gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0, fused=True)
    tokens = torch.tensor(batch.tokens).long().to(device)

    def step() -> float:
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    seconds, losses = timed(step)
    peak = torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else None
    name = f"transformers {transformers.__version__} on PyTorch {torch.__version__}"
    return weights, {"name": name, "seconds": seconds, "peak_gib": peak, "losses": losses}


def in_jaxcp(trainer: Trainer, weights: Any, batch: Batch) -> Callable[[], float]:
    if weights is not None:
        weights = jax.tree.map(
            lambda x, like: jax.device_put(x, like.sharding), weights, trainer.abstract_state.weights
        )
    state, _ = trainer.start(weights)
    distributed = trainer.layout.distribute(batch)

    def step() -> float:
        nonlocal state
        state, outcome = jax.block_until_ready(trainer.step(state, distributed))
        return outcome.loss.item()

    return step


def measure(*overrides: str) -> Iterator[dict[str, Any]]:
    config = load_config("configs/llama_cp4.yaml", [*RUN, *overrides])
    architecture, mesh = source_of(config).architecture, make_mesh(config.parallel)
    device, weights, theirs = mesh.devices.flat[0], None, None
    config = with_dtype_for(config, device)
    tokens = np.random.default_rng(0).integers(0, architecture.vocab_size, config.data.seq_len)
    batch = Batch.stack([Rows(Corpus.of([tokens]), config.data)[0]])
    if find_spec("torch") and find_spec("transformers"):
        import torch

        if device.platform == "cpu" or torch.cuda.is_available():
            weights, theirs = in_transformers(architecture, batch, "cpu" if device.platform == "cpu" else "cuda")
            gc.collect()
            torch.cuda.empty_cache()
            yield theirs

    with jax.set_mesh(mesh):
        trainer = Trainer(config, sharded_model_of(config, architecture, mesh))
        seconds, losses = timed(in_jaxcp(trainer, weights, batch))
    estimate = Estimate(config, trainer.counts, hardware_of(device.device_kind), 1, mesh.abstract_mesh)
    result = {"name": f"jaxcp with implementation={config.train.implementation}", "losses": losses}
    # A time means nothing if the two do not train alike.
    if not np.isfinite(losses).all() or (theirs and not np.allclose(losses, theirs["losses"], rtol=1e-3, atol=0)):
        yield result | {"failure": "its losses are not finite, or differ from those of transformers"}
        return
    yield result | {
        "seconds": seconds,
        "peak_gib": stats["peak_bytes_in_use"] / 2**30 if (stats := device.memory_stats()) else None,
        "estimated_seconds": float(estimate.seconds()),
        "estimated_gib": float(estimate.memory().gib),
        **({"peer": "transformers", "speed_over_peer": theirs["seconds"] / seconds} if theirs else {}),
    }


def at_the_longest_row(*overrides: str) -> dict[str, Any]:
    """Makes one LoRA step of Llama 3 8B with random weights, on the longest row that `jaxcp plan` finds for this card.

    The row holds 64 documents. That takes the memory of one long document, and a small part of its time.
    """
    config = load_config("configs/llama3_8b_lora_512k.yaml", ["model.source=models/llama3_8b.yaml", *overrides])
    if memory_fraction() is None:
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.92"
    set_xlas_limit(config.train)
    architecture, mesh = source_of(config).architecture, make_mesh(config.parallel)
    device = mesh.devices.flat[0]
    config = with_dtype_for(config, device)
    if device.platform != "cpu":
        model = ModelCounts(Decoder.blank(architecture, config.train.dtype, lora=config.lora))
        cluster = Cluster(hardware_of(device.device_kind), 1, host_gib=machine_memory() / 2**30)
        config = with_overrides(config, [f"data.seq_len={longest_row(config, model, cluster)}"])
        config = ranked(config, model, cluster)[0].config
    documents = list(np.random.default_rng(0).integers(0, architecture.vocab_size, (64, config.data.seq_len // 64)))
    with jax.set_mesh(mesh):
        trainer = Trainer(config, sharded_model_of(config, architecture, mesh))
        batch = trainer.layout.distribute(Batch.stack([Rows(Corpus.of(documents), config.data)[0]]))
        state, base = trainer.start()
        step = trainer.step.lower(state, batch, base).compile()
        started = time.perf_counter()
        _, outcome = jax.block_until_ready(step(state, batch, base))
    seconds, stats = time.perf_counter() - started, device.memory_stats()
    result = {"name": f"a LoRA step on {outcome.processed_tokens:,} tokens", "loss": outcome.loss.item()}
    if not outcome.is_finite:
        return result | {"failure": "its results are not finite"}
    return result | {"seconds": seconds, "peak_gib": stats and stats["peak_bytes_in_use"] / 2**30}


if __name__ == "__main__":
    for result in measure(*sys.argv[1:]):
        print(result, flush=True)
        if "failure" in result:
            sys.exit(1)
