"""The states that the mixers return, beside transformers' cache after a prefill."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import jaxcp
from jaxcp.models.context import Context
from jaxcp.models.decoder import Decoder
from jaxcp.models.execution import Execution
from jaxcp.models.layers.stack import find_pattern
from jaxcp.parallel.sharded_model import Frozen
from tests.hf.helpers import random_tokens, tiny_model
from tests.training.helpers import batches_of, make_stepper

LENGTH = 13


def states_by_depth(model, tokens, **options):
    def prefill(model):
        positions = jnp.broadcast_to(jnp.arange(LENGTH), tokens.shape)
        cos_sin = model.architecture.cos_sin(positions)
        ids = jnp.zeros_like(positions)
        context = Context(cos_sin=cos_sin, segment_ids=ids, is_token=ids >= 0, positions=positions, **options)
        return model.forward(context, jnp.asarray(tokens), positions).states

    states = jax.device_get(jax.jit(prefill)(model))
    start, period, repeats = find_pattern(model.architecture.layers)
    stacked = states[start : start + period]
    repeated = [{name: x[repeat] for name, x in state.items()} for repeat in range(repeats) for state in stacked]
    return states[:start] + repeated + states[start + period :]


def unchanged(config, state):
    return state


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "head_tile"), [("qwen2", 1), ("deepseek_v3_lite", None), ("qwen3_5", None), ("gemma4", None)]
)
def test_states_have_their_stated_shapes_and_equal_transformers_cache(variant, head_tile):
    oracle = tiny_model(variant)
    tokens = random_tokens(2, LENGTH)
    cache = transformers.DynamicCache(config=oracle.config)
    with torch.no_grad():
        oracle(torch.tensor(tokens), None, None, cache, use_cache=True)
    loaded = jaxcp.hf.from_torch(oracle)
    architecture = loaded.architecture
    model = Decoder.blank(architecture).with_weights(loaded.weights())
    states = states_by_depth(model, tokens, keep_state=unchanged, execution=Execution(head_tile=head_tile))

    stated = [architecture.mixer_of(layer).state_shapes for layer in architecture.layers]
    for state, shapes in zip(states, stated, strict=True):
        expected = {name: (2, *[LENGTH] * each.is_per_token, *each.shape) for name, each in shapes.items()}
        assert {name: x.shape for name, x in state.items()} == expected

    for state, shapes, cached in zip(states, stated, cache.layers, strict=True):
        if not state:  # the layer reads another's K and V
            assert cached.keys is None
        elif "recurrent" in state:
            assert_close(state["recurrent"], cached.recurrent_states[0])
            tails = np.concatenate([state[f"{name}_tail"].reshape(2, 3, -1) for name in "qkv"], axis=-1)
            assert_close(tails, cached.conv_states[0][..., -3:].mT)
        else:
            for (name, shape), expected in zip(shapes.items(), (cached.keys, cached.values), strict=True):
                assert_close(state[name][:, -(shape.limit or LENGTH) :], expected.transpose(1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["zigzag", pytest.param("striped", marks=pytest.mark.exhaustive)])
def test_sharded_layers_return_one_devices_states(order):
    loaded = jaxcp.hf.from_torch(tiny_model("qwen3_5", num_hidden_layers=4))
    model = Decoder.blank(loaded.architecture).with_weights(loaded.weights())
    parallel = f"parallel={{context: 2, tensor: 2, strategy: ring, order: {order}}}"
    stepper, mesh = make_stepper(parallel, "data={seq_len: 20, batch_size: 1}", architecture=model.architecture)
    batch = batches_of([range(LENGTH)], 20, 1).read(1)
    expected = states_by_depth(model, batch.tokens[:, :LENGTH], keep_state=unchanged)

    def last_states(weights, batch, _):
        output, _ = stepper.sharded.forward(stepper.model, weights, batch, keep_state=unchanged)
        return output.states[0]["recurrent"][-1], output.states[0]["v_tail"][-1], output.states[1]["k"][-1]

    specs = jax.P(None, "tensor"), jax.P(None, None, "tensor"), jax.P(None, "sequence", "tensor")
    with jax.set_mesh(mesh):
        weights = jax.device_put(model.weights(), jax.tree.map(lambda x: x.sharding, stepper.sharded.shapes))
        ordered = stepper.layout.distribute(batch)
        recurrent, tail, k = jax.jit(partial(stepper.sharded.on_each_device, last_states, specs))(
            weights, ordered, Frozen()
        )
        k = ordered.tokens.with_array(k).restore()
    assert_close(recurrent, expected[2]["recurrent"])
    assert_close(tail, expected[2]["v_tail"])
    assert_close(np.asarray(k)[:, :LENGTH], expected[3]["k"])
