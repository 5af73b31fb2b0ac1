"""The checks that a run can make. Each compares with one device in float32, and within `jaxcp verify`'s tolerances.

As in `verify`, a run in a narrower type is first made in float32, since rounding could hide a fault.
"""

import tempfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.together.cover import Run
from benchmarks.together.features import config_file, config_of, overrides_of
from jaxcp import hf, masks
from jaxcp.data.memory import RowsInOrder
from jaxcp.eval.precision import Precision, precisions_of, relative_error
from jaxcp.eval.reference import Problem, random_weights, solved
from jaxcp.eval.verify import steadying_keys, verify
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.lora import like, overlaid
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.mesh import mesh_of
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.runtime.inputs import checked_inputs
from jaxcp.runtime.model import LanguageModel
from jaxcp.train import Trainer
from jaxcp.train.config import Config
from jaxcp.train.inputs import source_of
from jaxcp.train.layouts import sharded_model_of
from jaxcp.train.teacher import teacher_of

Errors = Iterable[tuple[str, float]]  # the name of each result, and its relative error
ROWS = 3  # no mesh divides them
VOCABULARY = 256
# A prompt with its answer is longer than any window, and ends before OLMo's RoPE changes.
LONGEST_PROMPT = 18
TEMPERATURE = 0.7
TOP_K = 3
RATE = 100  # the update must be large beside the rounding of the weights that it is added to
# Adafactor's moments have other shapes than the weights, and are sums over all their shards. It gives the same for a
# stack of layers as for each. A small epsilon would magnify the rounding of gradients that are nearly zero.
FACTORED = optax.chain(optax.scale_by_factored_rms(min_dim_size_to_factor=8, epsilon=1e-3), optax.scale(-RATE))


class Check(NamedTuple):
    accept: Callable[[Run, Path], None]  # it raises a ValueError for a run that cannot be made, and compiles nothing
    compare: Callable[[Run, Path], None]


def accept_step(run: Run, folder: Path) -> None:
    config = config_of(run, folder)
    teacher = teacher_of(config)
    mesh = mesh_of(config.parallel, jax.devices())
    sharded = sharded_model_of(config, source_of(config).architecture, mesh, teacher=teacher and teacher.architecture)
    if config.data.share_prefixes and not sharded.layout.mask_kind.is_tree:  # such a run must not count for sharing
        raise ValueError("data.share_prefixes=true is accepted, but this model or its teacher keeps its samples apart.")


def accept_call(run: Run, folder: Path) -> None:
    config = config_of(run, folder)
    architecture = source_of(config).architecture
    tokens, mask = _rows(run, config.data.seq_len)
    mask_kind = checked_inputs(architecture, tokens, positions=None, **mask).mask_kind
    mesh = mesh_of(config.parallel, jax.devices())
    Parallelism(mesh, execution=config.execution).layout(mesh, architecture, "float32", tokens.shape[1], mask_kind)


def loaded_errors(run: Run, folder: Path, precision: Precision) -> Errors:
    """Compares the log-probabilities, and the gradients of the trained weights and of any `inputs_embeds`."""
    sharded, plain = _loaded(run, folder, precision)
    tokens, mask = _rows(run, config_of(run, folder).data.seq_len)
    rng = np.random.default_rng(0)
    slopes = rng.standard_normal(tokens.shape, np.float32)
    given = {}
    if run["Inputs"] == "inputs_embeds":
        usual = np.asarray(plain.embed(tokens))
        given["inputs_embeds"] = usual + usual.std() * rng.standard_normal(usual.shape, np.float32)

    @jax.jit
    def results(model: LanguageModel) -> tuple[Weights, jax.Array]:
        def loss(inputs: Weights) -> tuple[jax.Array, jax.Array]:
            call = model.with_weights(inputs["weights"]).log_probs
            found = call(tokens, temperature=TEMPERATURE, **mask, **inputs["given"])
            return jnp.sum(slopes * found), found

        return jax.grad(loss, has_aux=True)({"weights": model.trained_weights(), "given": given})

    wanted_gradients, wanted = jax.device_get(results(plain))
    gradients, found = jax.block_until_ready(results(sharded))
    yield "log_probs", relative_error(found, wanted, -wanted.min())
    yield from precision.gradient_errors(gradients, wanted_gradients, plain.architecture)


def generation_errors(run: Run, folder: Path, precision: Precision) -> Errors:
    """An uncached pass must give the answers' log-probabilities, and have each token among its `TOP_K` likeliest."""
    sharded, plain = _loaded(run, folder, precision)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCABULARY, size=length).tolist() for length in (1, 7, LONGEST_PROMPT)]
    samples = int(run["Samples"])
    count = 5
    options = {"temperature": TEMPERATURE, "top_k": TOP_K, "key": jax.random.key(0), "stop_tokens": []}
    answers = sharded.generate(prompts, count, samples=samples, **options)
    repeated = [prompt for prompt in prompts for _ in range(samples)]
    rows = np.zeros((len(repeated), LONGEST_PROMPT + count), np.int32)
    for row, prompt, answer in zip(rows, repeated, answers, strict=True):
        row[: len(prompt) + count] = [*prompt, *answer.tokens]
    log_probs = np.asarray(jax.nn.log_softmax(plain(rows) / TEMPERATURE))
    for index, (prompt, answer) in enumerate(zip(repeated, answers, strict=True)):
        candidates = log_probs[index, len(prompt) - 1 :][:count]
        wanted = candidates[np.arange(count), answer.tokens]
        scale = -candidates.mean()
        yield f"log_probs of answer {index}", relative_error(jnp.array(answer.log_probs), wanted, scale)
        yield f"tokens of answer {index}", np.max(np.sort(candidates)[:, -TOP_K] - wanted) / scale


def trainer_errors(run: Run, folder: Path, precision: Precision) -> Errors:
    """Compares a step's change of the weights with the optimizer's update for the plain `Context`'s gradients."""
    config = config_of(run, folder)
    source = _stored(run, folder, precision)
    execution = precision.execution
    overrides = [
        *overrides_of(run, folder),
        f"output_dir={tempfile.mkdtemp(dir=folder)}",
        f"model.source={source}",
        f"train.dtype={precision.dtype}",
        f"train.quantize={execution.quantize or 'null'}",
        f"train.quantize_linear={execution.quantize_linear or 'null'}",
    ]
    teacher_weights = None
    if teacher := teacher_of(config):
        stored_teacher = _with_weights(precision.routed(teacher.architecture), precision.gain, folder, seed=1)
        overrides.append(f"objective.teacher={stored_teacher}")
        teacher_weights = jax.device_get(hf.load(stored_teacher).weights())
    if is_built_in := run["Optimizer"] == "sgd":
        overrides.append(f"optimizer={{name: sgd, learning_rate: {RATE}, decay: constant, clip_norm: null}}")
    optimizer = optax.sgd(RATE) if is_built_in else FACTORED
    records = _records(config, 4 if run["Capacity"] == "1" else 24)

    with Trainer(config_file(folder), overrides, optimizer=None if is_built_in else optimizer) as trainer:
        stored = hf.load(source, merge_adapters=run["Adapter"] != "continued").weights()
        start = jax.device_get(overlaid(trainer.model.weights(), stored))  # only new adapters are the trainer's own
        sharded = trainer._job.stepper.sharded
        with trainer._working():
            packed = trainer._packed(records)  # the step samples the same answers again
        assert packed
        assert (packed.records.capacity > 1) == (run["Capacity"] != "1")
        metrics = trainer.step(records)
        after = like(jax.device_get(trainer.model.weights()), sharded.shapes)

    rows = RowsInOrder(packed.records.rows, len(packed.records.rows))
    batch = Batch.stack(rows.row(1, index).whole() for index in range(rows.size))
    before = like(start, sharded.shapes)
    problem = Problem(before, sharded.model.at_start(start), batch, teacher_weights)
    solution = solved(problem, sharded.model, sharded.loss_weights, sharded.objective, sharded.teacher)

    @jax.jit
    def updated(weights: Weights, gradients: Weights) -> Weights:
        weights = optax.apply_updates(weights, optimizer.update(gradients, optimizer.init(weights), weights)[0])
        return weights if sharded.model.lora else sharded.model.rebalanced(weights, solution.counts, rate=0.0)

    change = jax.device_put(jax.tree.map(np.subtract, after, before))
    wanted = jax.tree.map(np.subtract, jax.device_get(updated(before, solution.gradients)), before)
    yield from precision.gradient_errors(change, wanted, sharded.model.architecture)
    if "sampler_gap_max" in metrics:
        yield "the sampler's log_probs", metrics["sampler_gap_max"] / np.log(VOCABULARY)


def in_each_precision(errors_of: Callable[[Run, Path, Precision], Errors], run: Run, folder: Path) -> None:
    for precision in precisions_of(config_of(run, folder)):
        errors = dict(errors_of(run, folder, precision))
        print(f"{precision.name}: {len(errors)} results within {max(errors.values()):.1e}")
        if wrong := {name: error for name, error in errors.items() if not error <= precision.tolerance}:
            raise AssertionError(f"in {precision.name}, these differ by more than {precision.tolerance}: {wrong}")


CHECKS = {
    "verify": Check(accept_step, lambda run, folder: verify(config_of(run, folder))),
    "loaded": Check(accept_call, partial(in_each_precision, loaded_errors)),
    "generate": Check(accept_call, partial(in_each_precision, generation_errors)),
    "trainer": Check(accept_step, partial(in_each_precision, trainer_errors)),
}


def _rows(run: Run, length: int) -> tuple[np.ndarray, dict[str, Any]]:
    """Returns tokens, and the keywords of their mask. Each row has two documents, and then padding."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, length))
    return tokens, _mask(run.get("Mask", "documents"), length)


@cache
def _mask(kind: str, length: int) -> dict[str, Any]:
    index = np.arange(length)
    starts = 11 + 7 * np.arange(ROWS)[:, None]  # of the second document
    ids = np.where(index < length - 3, index >= starts, -1)
    if kind == "spans":
        return masks.bidirectional_spans(np.where((index % 16 > 9) & (ids >= 0), index // 16, -1), ids)
    if kind == "tree":  # the second document forks after 13 tokens
        parents = np.where(index == starts + 25, starts + 12, index - 1)
        return masks.tree(np.where((index == 0) | (index == starts) | (ids < 0), -1, parents), ids)
    return {"segment_ids": ids}


def _records(config: Config, count: int) -> list[dict[str, Any]]:
    """Every two records have the same prompt, so that they can share it."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCABULARY, size=rng.integers(10, LONGEST_PROMPT + 1)) for _ in range(count // 2)]
    if config.objective.samples_answers:
        return [{"prompt_ids": prompt} for prompt in prompts + prompts[1:]]
    names = ["chosen_ids", "rejected_ids"] if config.objective.name == "dpo" else ["completion_ids"]
    return [
        {"prompt_ids": prompt} | {name: rng.integers(VOCABULARY, size=5) for name in names} for prompt in prompts * 2
    ]


def _loaded(run: Run, folder: Path, precision: Precision) -> tuple[LanguageModel, LanguageModel]:
    """Loads the run's model on its mesh with its options, and on one device with none."""
    load = partial(hf.load, _stored(run, folder, precision), merge_adapters=run["Adapter"] != "unmerged")
    mesh = mesh_of(config_of(run, folder).parallel, jax.devices())
    return load(mesh, precision.dtype, **dict(precision.execution)), load()


def _stored(run: Run, folder: Path, precision: Precision) -> Path:
    """Returns a folder that holds the run's model with random weights, or PEFT's adapter for that."""
    base = _with_weights(precision.routed(source_of(config_of(run, folder)).architecture), precision.gain, folder)
    return base if run["Adapter"] in ("none", "new") else _with_adapter(base, precision.gain)


@cache
def _with_weights(architecture: Architecture, gain: float, folder: Path, seed: int = 0) -> Path:
    blank = LanguageModel.blank(architecture.changed(**steadying_keys(architecture)))
    path = Path(tempfile.mkdtemp(dir=folder))
    hf.save(Decoder.with_weights(blank, random_weights(blank, seed, gain)), path)
    return path


@cache
def _with_adapter(base: Path, gain: float) -> Path:
    """Has PEFT write an adapter for the attention's linear layers, with rsLoRA and with two ranks."""
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=gain,
        use_rslora=True,
        target_modules=r".*attn\.(\w+_proj|c_attn)",
        rank_pattern={"(o|c)_proj": 2},
        init_lora_weights=False,
        task_type="CAUSAL_LM",
    )
    path = base.with_suffix(".adapter")
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(path)
    return path
