import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import nnx

from jaxcp.models.architecture import Architecture
from jaxcp.models.llama import Llama
from tests.cases import cpu_mesh
from tests.training.helpers import SIZES


def as_state_dict(model):
    """The weights under transformers' names, for a model whose layers are all of one kind."""
    weights = {}
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        value = np.array(variable[...])
        if path[0] == "layers":
            for depth, layer in enumerate(value):
                weights[".".join(("model.layers", str(depth), *path[3:-1], "weight"))] = layer.T
        else:
            weights[f"{'' if path[0] == 'lm_head' else 'model.'}{path[0]}.weight"] = value
    return weights


@pytest.mark.parametrize(
    ("family", "devices", "sizes"),
    [
        ("Llama", 4, {"head_dim": 12, "rope_theta": 500.0, "rms_norm_eps": 1e-2}),
        ("Mistral", 1, {"tie_word_embeddings": True, "sliding_window": 4}),
    ],
)
def test_logits_and_gradients_of_packed_documents(family, devices, sizes):
    rng = np.random.default_rng(0)
    model = jax.jit(lambda: Llama(Architecture(**SIZES | sizes), "float32", jax.random.key(0)))()
    model = jax.tree.map(lambda x: np.float32(np.array(x) + rng.normal(0, 0.1, x.shape)), model)  # norms are not 1
    documents = [rng.integers(0, 256, length) for length in (9, 21)]
    tokens, ids = np.concatenate(documents)[None], np.repeat([[0, 1]], [9, 21], axis=1)
    targets = np.roll(tokens, 1)

    def loss_and_logits(model):
        logits = model(jax.numpy.asarray(tokens), jax.numpy.asarray(ids))
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(), logits

    with jax.set_mesh(cpu_mesh(devices)):
        gradients, logits = jax.jit(jax.grad(loss_and_logits, has_aux=True))(model)

    config = getattr(transformers, f"{family}Config")(**SIZES | sizes, attn_implementation="eager")
    oracle = getattr(transformers, f"{family}ForCausalLM")(config)
    weights = as_state_dict(model)
    assert weights.keys() == dict(oracle.named_parameters()).keys()
    oracle.load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, strict=False)
    expected = torch.cat([oracle(torch.tensor(document)[None]).logits[0] for document in documents])
    torch.nn.functional.cross_entropy(expected, torch.tensor(targets[0])).backward()

    np.testing.assert_allclose(logits[0], expected.detach(), atol=1e-4)
    for name, gradient in as_state_dict(gradients).items():
        np.testing.assert_allclose(gradient, oracle.get_parameter(name).grad, atol=1e-5, err_msg=name)
