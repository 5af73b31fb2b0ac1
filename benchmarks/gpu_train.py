"""An AdamW step of a model with random weights on one GPU, beside the estimates from its counts and from `jaxcp plan`.

The cases are those of `benchmarks.step_counts`. The dense one also runs in transformers, if that is installed. Both
sides keep float32 weights and compute in bfloat16. transformers rematerialises each layer, and jaxcp follows
`train.remat`. They run one after the other, since the card would not hold both.

XLA_PYTHON_CLIENT_PREALLOCATE=false python -m benchmarks.gpu_train [--case CASE] [--profile FILE] [KEY=VALUE ...]
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from benchmarks.card.profile import describe, kernel_times, totals, traced
from jaxcp._xla_flags import memory_fraction
from jaxcp.data.batches import Rows
from jaxcp.data.corpus import Corpus
from jaxcp.hf import from_torch
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.hardware import hardware_of, machine_memory
from jaxcp.parallel.mesh import make_mesh
from jaxcp.tools.cluster import Cluster
from jaxcp.tools.estimate import Estimate
from jaxcp.tools.plan import longest_row, memory_of, ranked
from jaxcp.train.config import Config, load_config, with_dtype_for, with_overrides
from jaxcp.train.host_memory import set_xlas_limit
from jaxcp.train.inputs import source_of
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.step import State, Stepper
from tests.instruments.step_counts import CASES, Case, StepCounts, count_step

Result = dict[str, Any]
STEPS = 6
RATE = 1e-5
_OPTIMIZER = f"optimizer={{learning_rate: {RATE}, warmup_steps: 0, decay: constant, weight_decay: 0}}"


class CompiledStep(NamedTuple):
    """All that a measurement needs. It holds next to none of the card's memory."""

    config: Config  # with the policy that `train.remat=auto` chose
    stepper: Stepper
    batch: Batch  # on the host
    start: jax.stages.Compiled  # makes the first state, and the frozen base
    step: jax.stages.Compiled
    counts: StepCounts


def compiled_here(case: Case) -> CompiledStep:
    case = case._replace(overrides=(_OPTIMIZER, *case.overrides))
    architecture = case.architecture
    mesh = make_mesh(case.config.parallel)
    config = with_dtype_for(case.config, mesh.devices.flat[0])
    data = config.data
    documents = np.random.default_rng(0).integers(0, architecture.vocab_size, (data.batch_size, data.seq_len))
    batch = Batch.stack([Rows(Corpus.of([tokens]), data)[0] for tokens in documents])
    with jax.set_mesh(mesh):
        stepper = Stepper(config, sharded_model_of(config, architecture, mesh))
        shapes = stepper.abstract_state, stepper.sharded.frozen_shapes
        start = jax.jit(stepper.start, out_shardings=jax.tree.map(lambda x: x.sharding, shapes)).lower().compile()
        step = stepper.step.lower(shapes[0], stepper.layout.distribute(batch), shapes[1]).compile()
    counts = count_step(stepper, step, data.batch_size, data.seq_len)
    return CompiledStep(with_overrides(config, [f"train.remat={counts.remat}"]), stepper, batch, start, step, counts)


def compiled_apart(case: Case) -> CompiledStep:
    with cache_filled_by(partial(compiled_here, case)):
        return compiled_here(case)


@contextmanager
def cache_filled_by(work: Callable[[], object]) -> Iterator[None]:
    """XLA's autotuner keeps its memory until its process ends. So another process does the work, and fills a cache."""
    with tempfile.TemporaryDirectory() as cache:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(_fill, cache, work).result()
        _use(cache)
        yield
        _use(None)


def _fill(cache: str, work: Callable[[], object]) -> None:
    """Several such processes may share the card, so this one gives back each buffer as soon as it is done with it."""
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    _use(cache)
    work()


def _use(cache: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", cache)
    compilation_cache.reset_cache()  # JAX reads that setting only once


def timed(step: Callable[[], float]) -> tuple[float, list[float]]:
    """The median seconds after the first step, and all losses."""
    times, losses = [time.perf_counter()], []
    for _ in range(STEPS):
        losses.append(step())
        times.append(time.perf_counter())
    return statistics.median(np.diff(times)[1:]), losses


def in_transformers(architecture: Architecture, batch: Batch, device: str) -> tuple[Weights, Result]:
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


def in_jaxcp(compiled: CompiledStep, weights: Weights | None) -> Callable[[], float]:
    """Returns a function that makes the next step, and gives its loss."""
    _reserve(sum(memory_of(compiled.step)))
    state, frozen = compiled.start()
    if weights is not None:
        given = jax.tree.map(_in_place_of, state.weights, weights)
        state = State(given, state.optimizer)
    batch = compiled.stepper.layout.distribute(compiled.batch)

    def step() -> float:
        nonlocal state
        state, outcome = jax.block_until_ready(compiled.step(state, batch, frozen))
        return outcome.loss.item()

    return step


def _reserve(size: int) -> None:
    """Makes JAX take `size` bytes of the card in one piece, which it then keeps.

    Without preallocation it takes them in many, of which perhaps none would hold a step's temporary arrays.
    """
    zeros = jax.jit(lambda: jnp.zeros((size // 2**20, 2**18)), compiler_options={"xla_gpu_autotune_level": 0})
    zeros().block_until_ready().delete()


def _in_place_of(fresh: jax.Array, given: np.ndarray) -> jax.Array:
    fresh.delete()
    return jax.device_put(given, fresh.sharding)


def measure(compiled: CompiledStep, profile: Path | None, beside_transformers: bool) -> Iterator[Result]:
    config = compiled.config
    stepper = compiled.stepper
    mesh = stepper.layout.mesh
    device = mesh.devices.flat[0]
    weights = theirs = None
    if beside_transformers and find_spec("torch") and find_spec("transformers"):
        import torch

        if device.platform == "cpu" or torch.cuda.is_available():
            torch_device = "cpu" if device.platform == "cpu" else "cuda"
            weights, theirs = in_transformers(stepper.model.architecture, compiled.batch, torch_device)
            gc.collect()
            torch.cuda.empty_cache()
            yield theirs

    step = in_jaxcp(compiled, weights)
    seconds, losses = timed(step)
    result = {"name": f"jaxcp with remat={config.train.remat}", "losses": losses}
    # A time means nothing if the two do not train alike.
    if not np.isfinite(losses).all() or (theirs and not np.allclose(losses, theirs["losses"], rtol=1e-3, atol=0)):
        yield result | {"failure": "its losses are not finite, or differ from those of transformers"}
        return
    estimate = Estimate(config, stepper.counts, hardware_of(device.device_kind), 1, mesh.abstract_mesh)
    counts = compiled.counts
    yield result | {
        "kernels": stepper.layout.kernels.describe(),
        "seconds": seconds,
        "peak_gib": stats["peak_bytes_in_use"] / 2**30 if (stats := device.memory_stats()) else None,
        "estimated_seconds": float(estimate.seconds()),
        "estimated_gib": float(estimate.memory().gib),
        "counted_seconds": sum(counts.seconds),  # for an H100
        "counted_launches": counts.launches,
        "counted_other_gb": counts.other_bytes / 1e9,
        "flops_over_needed": counts.flops_over_needed,
        **({"peer": "transformers", "speed_over_peer": theirs["seconds"] / seconds} if theirs else {}),
    }
    if profile:
        yield profiled(step, counts, device.platform, profile)


def profiled(step: Callable[[], float], counts: StepCounts, platform: str, file: Path) -> Result:
    """Writes the time of each kernel to `file`, and returns the sums for each kind beside their estimates."""
    times = kernel_times(traced(step), counts.operations, platform)
    if not times:
        return {"name": "profile", "failure": "the trace holds no kernel; check that CUPTI is installed and allowed"}
    file.write_text("\n".join(describe(times)) + "\n")
    sums = {
        total.kind: {"seconds": total.seconds, "launches": total.launches, "counted_seconds": counted}
        for total, counted in zip(totals(times), counts.seconds, strict=True)
    }
    return {"name": "profile", "file": file.name, **sums}


def at_the_longest_row(*overrides: str) -> Result:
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
        stepper = Stepper(config, sharded_model_of(config, architecture, mesh))
        batch = stepper.layout.distribute(Batch.stack([Rows(Corpus.of(documents), config.data)[0]]))
        state, frozen = stepper.start()
        step = stepper.step.lower(state, batch, frozen).compile()
        started = time.perf_counter()
        _, outcome = jax.block_until_ready(step(state, batch, frozen))
    seconds, stats = time.perf_counter() - started, device.memory_stats()
    result = {"name": f"a LoRA step on {outcome.processed_tokens:,} tokens", "loss": outcome.loss.item()}
    if not outcome.is_finite:
        return result | {"failure": "its results are not finite"}
    return result | {"seconds": seconds, "peak_gib": stats and stats["peak_bytes_in_use"] / 2**30}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Changes to the config.")
    parser.add_argument("--case", choices=CASES, default="dense")
    parser.add_argument("--profile", metavar="FILE", type=Path, help="Where to write the time of each kernel.")
    arguments = parser.parse_args()
    step = compiled_apart(CASES[arguments.case].with_overrides(arguments.overrides))
    for result in measure(step, arguments.profile, beside_transformers=arguments.case == "dense"):
        print(result, flush=True)
        if "failure" in result:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
