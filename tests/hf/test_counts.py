"""The cost model, beside a count of the matrix products in a traced step."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh

from jaxcp import Costs
from jaxcp._errors import InputError
from jaxcp.models.context import Context
from jaxcp.models.decoder import Decoder
from jaxcp.models.execution import Execution
from jaxcp.models.families.llama import Llama
from jaxcp.models.layers.basic import COLUMN, ROW
from jaxcp.models.lora import LoraConfig, overlaid
from jaxcp.models.mixers.contract import Mixer, MixerConfig
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel.config import check_model_fits
from jaxcp.parallel.costs import CostModel
from jaxcp.parallel.counts import ModelCounts
from jaxcp.parallel.hardware import CARDS
from jaxcp.parallel.sharding import AXES
from jaxcp.tools.estimate import Estimate
from jaxcp.train.config import load_config
from jaxcp.train.rows import obstacle_to_sharing
from tests.training.helpers import SIZES

LENGTH = 6
H100 = CARDS["h100"]


@dataclass(frozen=True, kw_only=True)
class ByDefinition(Context):
    """Takes each product that the model's definition has, and no other."""

    def attention(self, config, q, k, v, **_):
        k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
        size = config.window[0] + 1 if config.window else LENGTH
        rows = []
        for query in range(LENGTH):
            first = query - query % size if config.kind == "chunked_attention" else max(0, query + 1 - size)
            scores = jnp.einsum("bhd,bkhd->bhk", q[:, query], k[:, first : query + 1])
            rows.append(jnp.einsum("bhk,bkhd->bhd", scores, v[:, first : query + 1]))
        return jnp.stack(rows, axis=1)

    def recurrence(self, block, x):
        def step(state, token):
            q, k, v = token
            state += k[..., None] @ (v[..., None, :] - k[..., None, :] @ state)
            return state, (q[..., None, :] @ state)[..., 0, :]

        def delta_rule(q, k, v, log_decay, beta, **_):
            q, k = (x[0].repeat(v.shape[2] // x.shape[2], axis=1) for x in (q, k))
            v = (v * (log_decay * beta)[..., None])[0]
            return jax.lax.scan(step, jnp.zeros((*k.shape[1:], v.shape[-1])), (q, k, v))[1][None]

        return block(x, delta_rule)

    def experts(self, expert, weights, x, topk_weights, topk_ids):
        first = jax.tree.map(lambda stacked: stacked[0], weights)
        return sum(expert(first, x[0], factors[:, None], None) for factors in topk_weights[0].T)[None]


def flops_in(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        total += equation.params.get("length", 1) * sum(map(flops_in, jaxprs_in_params(equation.params)))
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            inner = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * inner * equation.outvars[0].aval.size
    return total


def forward(model, weights, execution, length=LENGTH, context_type=ByDefinition):
    positions = jnp.arange(length)[None]
    context = context_type(
        cos_sin=model.architecture.cos_sin(positions),
        segment_ids=0 * positions,
        is_token=positions >= 0,
        positions=positions,
        execution=execution,
    )
    later = [positions] * model.architecture.mtp_depth
    return model.with_weights(weights).forward(context, positions, positions, later)


def traced_flops(model, execution=Execution(remat="none")):
    def loss(trained, weights):
        output = forward(model, overlaid(weights, trained), execution)
        return sum(output.head.logits(x).sum() for x in output.hidden)

    jaxpr = jax.make_jaxpr(jax.value_and_grad(loss))(model.trained(model.weights()), model.weights()).jaxpr
    return flops_in(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


@pytest.mark.parametrize(
    ("name", "changes", "lora"),
    [
        ("llama3_8b", {}, None),
        ("llama3_2_1b", {}, LoraConfig(rank=64)),
        ("llama3_2_1b", {}, LoraConfig(targets="v_proj", also_train="embeddings")),
        ("gemma4_e2b", {"sliding_window": 2}, None),
        ("deepseek_tiny", {"mtp_depth": 1}, None),
        ("llama4_scout", {"attention_chunk_size": 4}, None),
        ("qwen3_next_tiny", {}, None),
    ],
)
def test_flops_are_those_of_the_traced_products(name, changes, lora):
    model = Decoder.blank(read_architecture(f"models/{name}.yaml").changed(**changes), lora=lora)
    positions = jnp.arange(LENGTH + 2)
    assert ModelCounts(model).flops(positions, positions < LENGTH) == pytest.approx(traced_flops(model), rel=1e-6)


@pytest.mark.parametrize("name", ["llama3_2_1b", "gemma2_9b"])
@pytest.mark.parametrize(("remat", "mlp_tile"), [("products", None), ("layer", None), ("none", 3), ("products", 3)])
def test_repeated_flops_are_those_of_the_traced_products(name, remat, mlp_tile):
    model = Decoder.blank(read_architecture(f"models/{name}.yaml"))
    plain = Execution(remat="none")
    execution = Execution(remat=remat, mlp_tile=mlp_tile)
    before, after = (6 * LENGTH * ModelCounts(model).costs(each, H100, 1, 8).weights for each in (plain, execution))
    needed = traced_flops(model, plain)
    # The stand-in for attention is repeated too, which on so few tokens is next to nothing.
    assert after - before == pytest.approx(traced_flops(model, execution) - needed, abs=1e-3 * needed)


@pytest.mark.parametrize(
    ("name", "lora", "tiles"),
    [
        ("llama3_2_1b", None, {}),
        ("llama3_2_1b", LoraConfig(), {}),
        ("llama3_2_1b", None, {"mlp_tile": 256, "head_tile": 8}),
        ("gemma2_9b", None, {}),
    ],
)
def test_the_bytes_that_products_keeps_are_those_of_the_traced_residuals(name, lora, tiles):
    model = Decoder.blank(read_architecture(f"models/{name}.yaml"), "bfloat16", lora=lora)
    execution = Execution(remat="products", **tiles)

    def residuals(trained, weights):
        def hidden(trained):
            return forward(model, overlaid(weights, trained), execution, 1024, Context).hidden

        inputs = set(map(id, jax.tree.leaves((trained, weights))))
        return [x for x in jax.tree.leaves(jax.vjp(hidden, trained)[1]) if id(x) not in inputs]

    kept = jax.eval_shape(residuals, model.trained(model.weights()), model.weights())
    estimated = ModelCounts(model).kept_bytes(execution, AbstractMesh((1,) * len(AXES), AXES), 1024, 1)
    assert estimated == pytest.approx(sum(x.size * x.dtype.itemsize for x in kept), rel=0.05)


def test_the_time_of_a_long_document_is_that_of_its_flops_at_each_layers_own_sizes():
    counts = ModelCounts(Decoder.blank(read_architecture("models/gemma4_31b.yaml"), "bfloat16", lora=LoraConfig()))
    card = H100._replace(peak_tflops=1, linear_share=1, attention_share=1, memory_bandwidth=math.inf)
    costs = counts.costs(Execution(remat="none"), card, tensor=1, devices_per_host=8)
    cost_model = CostModel(Costs(**vars(costs) | {"tile": 0}))
    positions = jnp.arange(16_384)
    seconds = cost_model.linear(len(positions)) + cost_model.attention(len(positions))
    assert seconds == pytest.approx(counts.flops(positions, positions >= 0).item() / 1e12, rel=1e-4)
    # K and V in bfloat16: 50 layers have 16 heads of 256, and 10 have 4 of 512.
    assert cost_model.hop(1, is_inside=True) * 450e9 == pytest.approx(2 * 2 * (50 * 16 * 256 + 10 * 4 * 512))


def estimate_for(architecture, *overrides, card=H100):
    config = load_config("configs/llama3_8b_128k.yaml", ["train.dtype=bfloat16", *overrides])
    counts = ModelCounts(Decoder.blank(architecture, "bfloat16"))
    return Estimate(config, counts, card, 8, AbstractMesh((1,) * len(AXES), AXES))


def test_the_pass_that_counts_the_routers_loads_takes_time():
    plain = read_architecture("models/mixtral_8x7b.yaml")
    card = H100._replace(memory_bandwidth=math.inf)  # on which the update takes no time
    once = estimate_for(plain, "train.remat=none", card=card).seconds()
    twice = estimate_for(plain.changed(output_router_logits=True), "train.remat=none", card=card).seconds()
    assert twice / once == pytest.approx(4 / 3)


@dataclass(frozen=True)
class RunningSumConfig(MixerConfig):
    is_recurrent: ClassVar = True
    split_by_tensor: ClassVar = {"sums": 3}
    state_shapes: ClassVar = {}
    token_flops: ClassVar = 1000

    def kept_bytes(self, execution, itemsize):
        return 2**10

    def working_bytes(self, load):
        return 2**30 * load.tokens


class RunningSum(Mixer):
    def __init__(self, init, width):
        self.in_proj = init.linear(COLUMN, width, 3)
        self.out_proj = init.linear(ROW, 3, width)


class WithRunningSums(Llama):
    def mixer_of(self, spec):
        return RunningSumConfig()

    def make_mixer(self, init, spec):
        return RunningSum(init, self.hidden_size)


def test_the_layouts_and_the_estimates_know_a_new_mixer_by_its_description():
    architecture = WithRunningSums(**SIZES)
    with pytest.raises(InputError, match="does not divide the model's sums=3"):
        check_model_fits(architecture, pipeline=1, fsdp=1, tensor=2)
    assert obstacle_to_sharing(architecture, 64) == "recurrent layers"

    estimate = estimate_for(architecture, "data.seq_len=1024", "optimizer.name=sgd", "train.remat=offload")
    weights = 2 * (2 * 32 * 3 + 3 * 32 * 48) + 256 * 32
    assert estimate.counts.flops(jnp.arange(5), jnp.ones(5, bool)) == 5 * 3 * (2 * weights + 2 * 1000)
    assert estimate.memory().gib == pytest.approx(1024, rel=0.001)
    assert estimate.on_host() - estimate.memory().state == 2 * 1024 * (32 * 2 + 2**10)
    assert estimate.seconds() > 0
