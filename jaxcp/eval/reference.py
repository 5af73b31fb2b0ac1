"""Makes the random problem of `jaxcp verify`, and solves it with none of the code that a layout uses.

There is no mesh and no collective. The tokens stay in natural order, every document has its own copy of a shared
prefix, LoRA's adapters are merged into their kernels, the logits exist whole, and the cross-entropy and the KL
divergence are optax's.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import unflatten_dict

from jaxcp._arrays import to_host
from jaxcp.data.batches import Batches, Purpose, Rows
from jaxcp.data.corpus import Corpus
from jaxcp.models.architecture import Architecture
from jaxcp.models.context import Context
from jaxcp.models.decoder import Decoder, Output, Weights
from jaxcp.models.families.gemma4 import Gemma4
from jaxcp.models.layers.basic import ParamSpec
from jaxcp.models.lora import ADAPTERS, like, merged, overlaid
from jaxcp.objectives import Objective, Targets, evaluate
from jaxcp.objectives.config import ObjectiveConfig
from jaxcp.parallel.batch import Batch, Row, sample_slots
from jaxcp.parallel.sharded_model import LossWeights
from jaxcp.parallel.teacher import Teacher
from jaxcp.train.config import Config

_DRIFT = 0.98  # a weight that is both trained and part of a reference has this factor there


class Problem(NamedTuple):
    weights: Weights  # those that are trained
    base: Weights | None
    batch: Batch
    teacher: Weights | None = None


class Solution(NamedTuple):
    losses: np.ndarray  # of each token of the batch
    gradients: Weights
    counts: list[np.ndarray]  # how many tokens chose each expert


def random_problem(
    config: Config, blank: Decoder, purpose: Purpose, gain: float = 1, teacher: Decoder | None = None
) -> Problem:
    weights = random_weights(blank, config.seed, gain)
    uses_reference = bool(purpose.objective and purpose.objective.uses_reference)
    frozen = blank.base(blank.weights(), uses_reference)
    base = frozen and jax.tree.map(lambda x: x * np.float32(_DRIFT), like(weights, frozen))
    vocab_size = min(each.architecture.vocab_size for each in (blank, teacher) if each)
    teachers_weights = None if teacher is None else random_weights(teacher, config.seed + 1, gain)
    return Problem(blank.trained(weights), base, _random_batch(config, vocab_size, purpose), teachers_weights)


def random_weights(blank: Decoder, seed: int, gain: float = 1) -> Weights:
    """Makes weights that expose faults: no norm is the identity, no bias is zero, and attention is far from uniform.

    Each linear layer multiplies the size of its input by about `gain`.
    """
    rng, norm_offset = np.random.default_rng(seed), blank.norm.offset

    def fill(path: tuple[Any, ...], x: Any, spec: ParamSpec) -> np.ndarray:
        noise, names = rng.standard_normal(x.shape, np.float32), [str(step.key) for step in path]
        if names[-1] in ADAPTERS:  # their product is a fraction of the kernel's size
            return noise / np.float32(2 * np.sqrt(x.shape[-2] * (blank.lora.scale if blank.lora else 1)))
        if spec.is_matrix:
            return noise / np.float32(np.sqrt(x.shape[-2 if names[-1] == "kernel" else -1]))
        # A recurrence's own norm has no offset in any family.
        is_centred = norm_offset and names[-3:-1] != ["self_attn", "norm"]
        means = {"scale": not is_centred, "A_log": -3, "layer_scalar": 1, "per_expert_scale": 1}
        return (noise / 5 + means.get(names[-1], 0)) * np.float32(_damping(blank.architecture, names[-2], x.shape[-1]))

    weights = jax.tree.map_with_path(fill, blank.weights(), blank.param_specs())
    return jax.tree.map_with_path(lambda path, x: x * gain if path[-1].key in ("kernel", "lora_b") else x, weights)


def _damping(architecture: Architecture, norm: str, size: int) -> float:
    """Returns a factor for a norm's weights. With weights near 1, Gemma 4 would magnify rounding past any tolerance.

    Its attention has no scale of its own, so it would be one-hot. And each of its many blocks ends in a norm, so each
    would add as much to the hidden state as the embedding does.
    """
    if not isinstance(architecture, Gemma4):
        return 1
    if norm == "q_norm":
        return size**-0.5
    return (2 * architecture.num_hidden_layers) ** -0.5 if norm.startswith("post_") else 1


def _random_batch(config: Config, vocab_size: int, purpose: Purpose) -> Batch:
    """Makes a batch of documents of all lengths, whose prompts are not targets, packed as the config says."""
    rng, data = np.random.default_rng(config.seed), config.data
    documents, copies = [], 2 if purpose.on_pairs else 3 if purpose.sharing else 1
    for length in np.ceil(data.seq_len ** rng.uniform(0.3, 1, 8 * data.batch_size)).astype(int):
        if copies > 1:
            length = max(2, min(length + data.seq_len // 3, data.seq_len * 2 // 3) if purpose.sharing else length // 2)
        ids = rng.integers(0, vocab_size, [length])
        prompt = max(1, length * 2 // 3) if purpose.objective else rng.integers(length // 2 + 1)
        for _ in range(copies):
            documents.append(np.where(np.arange(length) < prompt, ~ids, ids))
            if copies > 1:  # the next document branches off this one
                fork = max(prompt, rng.integers(length * 3 // 4, length))
                ids[fork:] = rng.integers(0, vocab_size, length - fork)
    corpus = Corpus.of(documents)
    if purpose.objective and (columns := purpose.objective.columns):
        corpus = corpus._replace(columns=rng.uniform(0.1, 1, (len(corpus.tokens), len(columns))).astype(np.float32))
    return Batches([Rows(corpus, data, purpose=purpose)], [1], data.batch_size, config.seed).read(1)


def solved(
    problem: Problem,
    blank: Decoder,
    loss_weights: LossWeights,
    objective: Objective | None,
    teacher: Teacher | None = None,
) -> Solution:
    """Reads the teacher's architecture and its loss, and nothing of its layout."""
    architecture = blank.architecture
    depth = architecture.mtp_depth
    batch, origins = _unshared(problem.batch)
    batch = Batch.stack(
        Row.of(batch, index).looking_ahead(depth).with_lengths().whole() for index in range(len(batch.tokens))
    )
    slots = len(problem.batch.tokens) * sample_slots(problem.batch.tokens.shape[1])

    def token_losses(
        weights: Weights, batch: Batch, temperature: float = 1, teachers_logits: Any = None
    ) -> tuple[Any, Any, Any]:
        plain = unflatten_dict(dict(merged(weights, blank.lora)))
        states, head, router_stats, _ = _forward(architecture, plain, batch)
        targets = jnp.stack([batch.targets, *(each.targets for each in batch.ahead)])
        logits = head.logits(jnp.stack(states)) / temperature
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0))
        if teacher:
            weight = teacher.config.next_token_weight
            divergence = _divergence(logits[0], teachers_logits, teacher.config)
            losses = losses.at[0].set(weight * losses[0] + (1 - weight) * divergence)
        return losses * (targets >= 0), targets >= 0, router_stats

    def loss(weights: Weights, base: Weights | None, teachers: Weights | None, batch: Batch) -> tuple[Any, Any]:
        teachers_logits = None
        if teacher and teachers:
            output = _forward(teacher.model.architecture, teachers, batch)
            teachers_logits = output.head.logits(output.hidden[0])
        losses, is_target, router_stats = token_losses(overlaid(base, weights), batch, teachers_logits=teachers_logits)
        means = losses.sum((1, 2)) / is_target.sum((1, 2)).clip(1)
        total = means[0] + loss_weights.mtp * means[1:].sum() / max(depth, 1)
        if objective:
            temperature = objective.temperature
            tempered = losses if temperature == 1 else token_losses(overlaid(base, weights), batch, temperature)[0]
            reference = -token_losses(base or {}, batch, temperature)[0].ravel() if objective.uses_reference else None
            columns = jax.tree.map(jnp.ravel, batch.columns)
            targets = Targets(is_target.ravel(), columns, reference, batch.samples.ravel(), slots)
            total = evaluate(objective, -tempered.ravel(), targets)[0]
        penalty = sum(stats.balancing_loss.sum() for stats in router_stats) / (batch.segment_ids >= 0).sum()
        total += loss_weights.balancing * penalty / max(architecture.expert_layers, 1)
        return total, (losses[0], [stats.counts for stats in router_stats])

    with jax.default_matmul_precision("highest"):
        gradients, (found, counts) = to_host(
            jax.jit(jax.grad(loss, has_aux=True))(problem.weights, problem.base, problem.teacher, batch)
        )
    losses = np.zeros(problem.batch.tokens.shape, np.float32)
    losses.put(origins, found)
    return Solution(losses, gradients, counts)


def _forward(architecture: Architecture, weights: Weights, batch: Batch) -> Output:
    ids = batch.segment_ids
    cos_sin = architecture.cos_sin(batch.positions, batch.lengths)
    context = Context(cos_sin=cos_sin, segment_ids=ids, is_token=ids >= 0, positions=batch.positions)
    model = Decoder.blank(architecture).with_weights(weights)
    return model.forward(context, batch.tokens, batch.positions, [each.tokens for each in batch.ahead])


def _divergence(student_logits: jax.Array, teacher_logits: jax.Array, config: ObjectiveConfig) -> jax.Array:
    """Returns each token's loss of distillation, over the ids that both models have, plus the padding's loss."""
    size = min(student_logits.shape[-1], teacher_logits.shape[-1])
    shared = jax.nn.log_softmax(student_logits / config.temperature)[..., :size]
    padding_loss = -jax.nn.logsumexp(shared, axis=-1)
    student = jax.nn.log_softmax(shared)
    teacher = jax.nn.log_softmax(teacher_logits[..., :size] / config.temperature)
    beta = config.beta

    def kl(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return optax.losses.kl_divergence_with_log_targets(log_q, log_p)

    if beta in (0, 1):
        return padding_loss + (kl(student, teacher) if beta else kl(teacher, student))
    mixture = jnp.log(beta * jnp.exp(teacher) + (1 - beta) * jnp.exp(student))
    return padding_loss + beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def _unshared(batch: Batch) -> tuple[Batch, np.ndarray]:
    """Lays each document of a batch of trees out whole, in one long row. It also returns where each token came from.

    It goes by the positions alone, which fall back at each branch.
    """
    indices = np.arange(batch.tokens.size).reshape(batch.tokens.shape)
    if batch.tree is None:
        return batch, indices
    real = indices[batch.segment_ids >= 0]
    paths = [real[:0]]
    for branch in np.split(real, 1 + np.flatnonzero(np.diff(batch.positions.flat[real]) != 1)):
        paths.append(np.append(paths[-1][: batch.positions.flat[branch[0]]], branch))
    origins = np.concatenate(paths)[None]
    whole = jax.tree.map(lambda x: x.ravel()[origins], batch._replace(tree=None))
    return whole._replace(segment_ids=np.cumsum(whole.positions == 0, axis=1, dtype=np.int32)), origins
