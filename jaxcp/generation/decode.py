"""The loop that draws tokens. It runs on the devices, for up to `ROUND` tokens at a time or until all samples stop."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jaxcp._xla_flags import xla_flags
from jaxcp.generation.cache import PromptCache, Reach, empty_answers, layer_caches
from jaxcp.generation.context import DecodeContext
from jaxcp.generation.layout import GenerationLayout, Shape
from jaxcp.generation.sampling import Sampler
from jaxcp.generation.weights import decoding_model
from jaxcp.models.decoder import Weights
from jaxcp.models.mixers.contract import MixerState

ROUND = 32  # between two rounds, the host can show progress and take a signal
NO_TOKEN = -1
# On a GPU, this pass turns the product of a lone token into a multiplication and a sum, and often writes out the terms.
_DISABLED_PASSES = "dot-strength-reduction", xla_flags().get("xla_disable_hlo_passes")
_COMPILER_OPTIONS: dict[str, str | int] = {"xla_disable_hlo_passes": ",".join(filter(None, _DISABLED_PASSES))}
if jax.__version_info__ < (0, 11):
    # JAX 0.10 would merge DeltaNet's projections into one product, and copy their weights for it in every step.
    _COMPILER_OPTIONS["xla_gpu_dot_merger_threshold_mb"] = 0


class Samples(NamedTuple):
    """Says which sample of the call each one of a batch is. The arrays are `[rows, samples]`."""

    prompts: Array  # the index of its prompt
    numbers: Array  # its number among that prompt's samples
    drawn: Array  # how many of its tokens earlier batches have drawn
    limits: Array  # how many this batch may draw, which is 0 in a spare row


class Rules(NamedTuple):
    """What decides each token, beside the logits."""

    sampler: Sampler
    key: Array  # the data of a threefry key
    is_stop_token: Array  # [vocab]


class Drawn(NamedTuple):
    """The arrays are `[rows, samples, tokens]`, with `NO_TOKEN` after a sample's end."""

    tokens: Array
    log_probs: Array


class LoopState(NamedTuple):
    length: Array  # [1]: how many tokens each live sample has drawn in this batch
    tokens: Array  # [rows, samples]: the newest, which have yet to run through the model
    is_live: Array  # [rows, samples]: whether a sample goes on after that token
    answers: list[MixerState]


@partial(jax.jit, static_argnums=(0, 1))
def begin(
    layout: GenerationLayout, shape: Shape, prompts: PromptCache, logits: Array, samples: Samples, rules: Rules
) -> tuple[LoopState, Drawn]:
    """Makes the answers' cache, and draws each sample's first token from its prompt's logits."""

    def on_device(prompts: PromptCache, logits: Array, samples: Samples, rules: Rules) -> tuple[LoopState, Drawn]:
        answers = empty_answers(layout, shape, prompts)
        state = LoopState(jnp.zeros(1, jnp.int32), jnp.zeros_like(samples.limits), samples.limits > 0, answers)
        state, drawn = _draw(layout, state, jnp.repeat(logits, shape.samples, axis=0), samples, rules)
        return state, _of_all_rows(layout, drawn)

    in_specs = layout.local_spec, layout.row_spec, layout.row_spec, P()
    run = jax.shard_map(
        on_device, mesh=layout.mesh, in_specs=in_specs, out_specs=(layout.local_spec, P()), check_vma=False
    )
    return run(prompts, logits, samples, rules)


@partial(jax.jit, static_argnums=(0, 1), donate_argnames="state", compiler_options=_COMPILER_OPTIONS)
def decode(
    layout: GenerationLayout,
    shape: Shape,
    weights: Weights,
    prompts: PromptCache,
    state: LoopState,
    samples: Samples,
    rules: Rules,
) -> tuple[LoopState, Drawn]:
    """Draws a round of tokens. `weights` are those of `decoding_weights`."""

    def on_device(
        weights: Weights, prompts: PromptCache, state: LoopState, samples: Samples, rules: Rules
    ) -> tuple[LoopState, Drawn]:
        steps = jnp.minimum(state.length[0], ROUND)  # the first rounds are short, so that progress shows at once

        def goes_on(carry: tuple[Array, LoopState, Drawn]) -> Array:
            step, state, _ = carry
            return (step < steps) & lax.pmax(state.is_live.any(), layout.axes.batch)

        def take_step(carry: tuple[Array, LoopState, Drawn]) -> tuple[Array, LoopState, Drawn]:
            step, state, so_far = carry
            logits, answers = _forward(layout, shape, weights, prompts, state)
            state, drawn = _draw(layout, state._replace(answers=answers), logits, samples, rules)
            write = partial(lax.dynamic_update_slice_in_dim, start_index=step, axis=2)
            return step + 1, state, jax.tree.map(write, so_far, drawn)

        size = (*state.tokens.shape, ROUND)
        nothing = Drawn(jnp.full(size, NO_TOKEN, jnp.int32), jnp.zeros(size, jnp.float32))
        _, state, drawn = lax.while_loop(goes_on, take_step, (jnp.int32(0), state, nothing))
        return state, _of_all_rows(layout, drawn)

    weight_specs = jax.tree.map(lambda x: x.sharding.spec, decoding_model(layout).weights())
    in_specs = weight_specs, layout.local_spec, layout.local_spec, layout.row_spec, P()
    run = jax.shard_map(
        on_device, mesh=layout.mesh, in_specs=in_specs, out_specs=(layout.local_spec, P()), check_vma=False
    )
    return run(weights, prompts, state, samples, rules)


def _forward(
    layout: GenerationLayout, shape: Shape, weights: Weights, prompts: PromptCache, state: LoopState
) -> tuple[Array, list[MixerState]]:
    """Runs the newest tokens. It returns the logits as `[rows * samples, vocab]`, and the answers' cache with them."""
    index = state.length[0] - 1
    lengths = jnp.repeat(prompts.lengths, shape.samples)[:, None]
    positions = lengths + index
    is_live = state.is_live.reshape(-1, 1)
    context = DecodeContext(
        # A batch stops before RoPE's frequencies would change, so the prompt's length stands for the whole text's.
        cos_sin=layout.architecture.cos_sin(positions, lengths),
        segment_ids=jnp.zeros_like(positions),
        is_token=is_live,
        positions=positions,
        layout=layout,
        index=index,
        reach={kind: Reach.of(layout, kind, prompts, index, state.is_live) for kind in layout.calls},
        caches=layer_caches(layout, prompts, state.answers),
        grouped_kernel=layout.prefill_model(shape).layout.kernels.grouped,
    )
    model = decoding_model(layout).with_weights(weights)
    output = model.forward(context, state.tokens.reshape(-1, 1), positions)
    return output.head.whole_logits(output.hidden[0][:, 0]), [cache.answers for cache in context.caches]


def _draw(
    layout: GenerationLayout, state: LoopState, logits: Array, samples: Samples, rules: Rules
) -> tuple[LoopState, Drawn]:
    """A token's key depends only on which sample it belongs to and on its place there, and not on the batch."""
    keys = jnp.broadcast_to(jax.random.wrap_key_data(rules.key, impl="threefry2x32"), len(logits))
    for label in (samples.prompts, samples.numbers, samples.drawn + state.length):
        keys = jax.vmap(jax.random.fold_in)(keys, label.ravel())
    tokens, log_probs = (x.reshape(state.tokens.shape) for x in rules.sampler.draw(logits, keys))
    # The devices that share a sample may round differently, but must go on with the same token.
    tokens = lax.pmax(tokens, layout.axes.tensor + layout.axes.sequence)
    drawn = Drawn(jnp.where(state.is_live, tokens, NO_TOKEN)[..., None], log_probs[..., None])
    length = state.length + 1
    is_live = state.is_live & ~rules.is_stop_token[tokens] & (length < samples.limits)
    return LoopState(length, tokens, is_live, state.answers), drawn


def _of_all_rows(layout: GenerationLayout, drawn: Drawn) -> Drawn:
    return lax.all_gather(drawn, layout.axes.batch, tiled=True)
