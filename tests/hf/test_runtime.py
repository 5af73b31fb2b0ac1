"""A loaded model runs the trainer's forward pass, with the trainer's options, on a mesh of the user's."""

from functools import cache, partial

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict
from jax.sharding import AxisType, Mesh

import jaxcp
from jaxcp.eval.reference import Problem, solved
from jaxcp.models.decoder import Decoder
from jaxcp.parallel import sharding
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.sharded_model import LossWeights, ShardedModel
from tests.grids import grid
from tests.hf.helpers import VARIANTS, from_folder, logits_of, random_tokens, tiny_model
from tests.hf.test_adapters import train_lora
from tests.post_training.helpers import saved_model
from tests.training.helpers import make_stepper

# Neither the 3 rows nor their 27 tokens can be shared out evenly.
TOKENS = random_tokens(3, 27).astype(np.int32)
IDS = np.int32([np.repeat([0, 1], [20, 7]), np.repeat([0, 1, -1], [3, 19, 5]), np.zeros(27)])


@pytest.fixture(autouse=True)
def split_even_tiny_matrices(monkeypatch):
    monkeypatch.setattr(sharding, "SMALLEST_SPLIT_MATRIX", 1)


def mesh_with(axis_type=AxisType.Auto, **sizes):
    devices = np.reshape(jax.devices()[: np.prod([*sizes.values()])], [*sizes.values()])
    return Mesh(devices, tuple(sizes), (axis_type,) * len(sizes))


def as_batch():
    has_target = (IDS >= 0) & (np.pad(IDS[:, 1:], ((0, 0), (0, 1)), constant_values=-1) == IDS)
    positions = np.int32([[(row[:index] == own).sum() * (own >= 0) for index, own in enumerate(row)] for row in IDS])
    return Batch(TOKENS, np.where(has_target, np.roll(TOKENS, -1, axis=1), -1), positions, IDS)


def mean_loss(model):
    return -model.log_probs(TOKENS, IDS).sum() / (as_batch().targets >= 0).sum()


@cache
def oracle(variant):
    # A recurrence and Gemma 4's narrow embeddings give small values, whose norms magnify rounding at a small epsilon.
    is_sensitive = variant.startswith(("qwen3_5", "qwen3_next", "gemma4"))
    return tiny_model(variant, rms_norm_eps=0.25) if is_sensitive else tiny_model(variant)


def on_one_device(model):
    """The plain `Context` with whole logits, which shares no code with the layouts."""
    weights = jax.device_get(model.weights())
    problem = Problem(model.trained(weights), model.frozen(weights) or None, as_batch())
    return solved(problem, Decoder.blank(model.architecture, lora=model.lora), LossWeights(), None).gradients


def assert_same(found, expected):
    def compare(path, x, y):
        np.testing.assert_allclose(x, y, rtol=0, atol=1e-5 * max(0.1, np.abs(y).max()), err_msg=str(path))

    assert max(np.abs(x).max() for x in jax.tree.leaves(expected)) > 1e-3
    jax.tree.map_with_path(compare, jax.device_get(found), expected)


@pytest.mark.parametrize("variant", grid(VARIANTS, quick=["gpt2"], in_ci=["qwen3_next", "gemma4"]))
def test_gradients_are_the_trainers_and_one_devices_on_a_mesh_with_other_names(variant):
    tensor = 1 if variant == "gemma" else 2  # it has one KV head
    model = jaxcp.hf.from_torch(oracle(variant), mesh=mesh_with(z=2, x=2, y=tensor), axis="z", tensor_axis="y")
    found = jax.jit(jax.grad(mean_loss))(model).weights()
    assert_same(found, on_one_device(model))

    sizes = "data={seq_len: 27, batch_size: 3}", "parallel={context: 3, strategy: auto}"
    stepper, _ = make_stepper(*sizes, architecture=model.architecture)
    sharded = ShardedModel(stepper.model, stepper.layout)
    _, gradients = jax.jit(sharded.metrics_and_gradients)(
        jax.device_get(model.weights()), stepper.layout.distribute(as_batch())
    )
    assert_same(found, jax.device_get(gradients))


OPTIONS = {
    "experts": ("mixtral", {"fsdp": 2, "sequence": 2}, {"expert": 4, "strategy": "all_gather", "remat": "full"}),
    "tiles": ("olmo3", {"model": 2, "sequence": 2}, {"head_tile": 1, "mlp_tile": 5, "strategy": "ulysses"}),
    "offload": ("llama3", {"sequence": 3}, {"remat": "offload", "strategy": "ring"}),
    "offload inputs": ("llama3", {"sequence": 2}, {"remat": "offload_inputs", "prefetch_weights": False}),
    "two axes": ("mistral", {"b": 2, "a": 2}, {"axis": ("a", "b"), "strategy": "hierarchical", "ulysses_size": 2}),
    "latent": ("deepseek_v3", {"sequence": 2, "pipeline": 2}, {"strategy": "latent_ring", "expert": 2}),
    "odd tensor axis": ("llama2", {"tensor": 3, "sequence": 1}, {"remat": "none"}),
    "pallas": ("llama3", {"sequence": 2}, {"implementation": "pallas"}),
}


@pytest.mark.parametrize("name", grid(OPTIONS, in_ci=["experts", "tiles", "offload"]))
def test_no_option_changes_the_gradients(name):
    variant, sizes, options = OPTIONS[name]
    model = jaxcp.hf.from_torch(oracle(variant), mesh=mesh_with(**sizes), **options)
    assert_same(jax.jit(jax.grad(mean_loss))(model).weights(), on_one_device(model))


@pytest.mark.parametrize(
    ("variant", "options", "sign"),
    [
        ("llama3", {"strategy": "ulysses"}, "all_to_all"),
        ("llama3", {"implementation": "pallas"}, "pallas_call"),
        ("llama3", {"quantize": "fp8"}, "f8_e4m3fn"),
        ("llama3", {"quantize_linear": "fp8"}, "f8_e5m2"),
        ("llama3", {"remat": "offload"}, "Host"),
        ("llama3", {"gradient_dtype": "bfloat16"}, "bf16"),
        ("mixtral", {"expert": 2}, "all_to_all"),
    ],
)
def test_an_option_reaches_the_program(variant, options, sign):
    def program(**options):
        model = jaxcp.hf.from_torch(oracle(variant), mesh=mesh_with(sequence=2), **{"strategy": "ring"} | options)
        return str(jax.make_jaxpr(jax.grad(mean_loss))(model))

    assert sign in program(**options)
    assert sign not in program()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remat": "some"}, "remat='some' should be 'none', 'products', 'layer'"),
        ({"head_tiles": 2}, "head_tiles"),
        ({"head_tile": 3}, "^head_tile=3 must divide a device's 4 query heads"),
        ({"expert": 2}, "^expert=2 has no effect, since this model has no experts"),
        ({"strategy": "halo"}, "^strategy='halo' needs a window"),
        ({"ulysses_size": 2}, "^ulysses_size=2 has no effect with strategy='auto'"),
        ({"implementation": "mosaic"}, "^implementation=mosaic needs an NVIDIA GPU"),
        ({"tensor_axis": "y"}, "^tensor=3 does not divide the model's num_key_value_heads=2"),
        ({"tensor_axis": "w"}, "has no axis 'w'"),
        ({"lora": {"targets": ["nothing"]}}, "which is no linear layer here"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(y=3, sequence=2), **options)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_logits_and_their_gradients_with_a_split_vocabulary(axis_type):
    alone = jaxcp.hf.from_torch(oracle("gemma2"))
    model = jaxcp.hf.from_torch(oracle("gemma2"), mesh=mesh_with(axis_type, tensor=2, sequence=2))
    assert model.embed_tokens.embedding[...].sharding.spec[0] == "tensor"
    differentiate = jax.jit(jax.grad(lambda model: (jnp.sin(x := model(TOKENS)).mean(), x), has_aux=True))
    gradients, logits = differentiate(model)
    np.testing.assert_allclose(logits, logits_of(oracle("gemma2"), TOKENS), atol=1e-4)
    assert_same(gradients.weights(), jax.device_get(differentiate(alone)[0].weights()))


@pytest.mark.parametrize("mode", grid(["shard_map", "vmap", "vmap over a mesh axis"], in_ci=["shard_map"]))
def test_inside_the_users_own_transformations(mode):
    mesh = mesh_with(data=3, sequence=2)
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh)
    score = lambda model, tokens, ids: model.log_probs(tokens, ids)  # noqa: E731
    if mode == "shard_map":
        by_row = jax.P("data")
        mapped = jax.shard_map(
            score, mesh=mesh, in_specs=(jax.P(), by_row, by_row), out_specs=by_row, axis_names={"data"}, check_vma=False
        )
    else:
        name = None if mode == "vmap" else "data"
        mapped = jax.vmap(lambda model, *x: score(model, *(y[None] for y in x)), (None, 0, 0), spmd_axis_name=name)
    count = (as_batch().targets >= 0).sum()
    gradients = jax.jit(jax.grad(lambda model: -mapped(model, TOKENS, IDS).sum() / count))(model)
    assert_same(gradients.weights(), on_one_device(model))


@pytest.mark.parametrize(
    ("axis", "check_vma", "message"),
    [("sequence", False, "call the model outside, with whole rows"), ("data", True, "pass check_vma=False")],
)
def test_a_shard_map_that_would_give_wrong_results_is_refused(axis, check_vma, message):
    model = jaxcp.hf.from_torch(oracle("llama3"))
    options = {"mesh": mesh_with(data=3, sequence=3), "axis_names": {axis}, "check_vma": check_vma}
    with pytest.raises(ValueError, match=message):
        jax.jit(jax.shard_map(model, in_specs=jax.P(None, axis), out_specs=jax.P(None, axis), **options))(TOKENS)


@pytest.mark.slow
def test_new_adapters_are_trained_alone_and_merged_when_saved(tmp_path):
    lora = {"rank": 2, "also_train": ["norms"]}
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(tensor=2, sequence=2), lora=lora)
    np.testing.assert_allclose(model(TOKENS), logits_of(oracle("llama3"), TOKENS), atol=1e-4)
    differentiate = jax.jit(jax.grad(mean_loss))
    for _ in range(2):  # the first step moves `lora_b` off zero, and gives `lora_a` no gradient
        gradients = differentiate(model)
        assert_same(gradients.trained_weights(), on_one_device(model))
        updated = jax.tree.map(jnp.subtract, model.trained_weights(), gradients.trained_weights())
        model = model.with_weights(updated)
    assert not any(x.any() for x in jax.tree.leaves(gradients.frozen(gradients.weights())))
    jaxcp.hf.save(model, tmp_path)
    for merged in (from_folder(tmp_path), jaxcp.hf.to_torch(model)):
        np.testing.assert_allclose(model(TOKENS), logits_of(merged, TOKENS), atol=1e-4)
    assert np.abs(logits_of(merged, TOKENS) - logits_of(oracle("llama3"), TOKENS)).max() > 0.1


def test_an_nnx_optimizer_trains_the_adapters_and_a_head_of_the_users_and_decays_nothing_else():
    model = jaxcp.hf.from_torch(oracle("llama3"), lora={"rank": 2})
    model.value = nnx.Linear(32, 1, rngs=nnx.Rngs(0))
    before = flatten_dict(model.weights())
    optimizer = nnx.Optimizer(model, optax.adamw(0.01, weight_decay=0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model.value(model.hidden_states(TOKENS)).mean())(model))

    step(model, optimizer)
    changed = {path for path, x in flatten_dict(model.weights()).items() if (x != before[path]).any()}
    assert changed == flatten_dict(model.trained_weights()).keys()
    assert changed == {path for path in before if path[0] == "value" or path[-1].startswith("lora")}


def test_with_weights_leaves_the_model_as_it_was_and_refuses_what_does_not_fit():
    model = jaxcp.hf.from_torch(oracle("llama3"))
    zeros = jax.tree.map(jnp.zeros_like, nnx.state(model))
    for given in (zeros, flax.serialization.to_state_dict(nnx.to_pure_dict(zeros))):
        assert not any(x.any() for x in jax.tree.leaves(model.with_weights(given)))
    assert all(x.any() for x in jax.tree.leaves(model))
    with pytest.raises(ValueError, match="'nrom'"):
        model.with_weights({"nrom": {"scale": 1}})
    with pytest.raises(ValueError, match=r"got shape \(1,\) for a weight of \(32,\)"):
        model.with_weights({"norm": {"scale": jnp.ones(1)}})


def test_gradient_dtype_is_refused_where_no_gradient_travels_in_it():
    with pytest.raises(ValueError, match="gradient_dtype has no effect"):
        jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(data=2, sequence=1), gradient_dtype="bfloat16")


@pytest.mark.slow
def test_a_lora_run_loads_with_its_adapters_unmerged(tmp_path):
    saved_model(tmp_path)
    train_lora(tmp_path)
    load = partial(jaxcp.hf.load, tmp_path / "run")
    model = load(mesh_with(sequence=2), merge_adapters=False)
    assert model.trained_weights()["layers"]["pattern"][0]["mlp"]["up_proj"]["lora_b"].any()
    np.testing.assert_allclose(model(TOKENS), logits_of(jaxcp.hf.to_torch(load()), TOKENS), atol=2e-4)
    with pytest.raises(ValueError, match="is no LoRA run"):
        jaxcp.hf.load(tmp_path / "base", merge_adapters=False)


@pytest.mark.slow
def test_weights_that_the_user_has_narrowed_get_gradients_of_their_type():
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(sequence=2), dtype="bfloat16")
    gradients = jax.jit(jax.grad(mean_loss))(jax.tree.map(lambda x: x.astype(jnp.bfloat16), model))
    for x, y in zip(jax.tree.leaves(gradients.weights()), jax.tree.leaves(on_one_device(model)), strict=True):
        assert x.dtype == jnp.bfloat16
        assert np.linalg.norm(np.float32(x) - y) < 0.1 * np.linalg.norm(y)


@pytest.mark.parametrize("axis_type", grid([AxisType.Auto, AxisType.Explicit], in_ci=[AxisType.Explicit]))
def test_a_jit_may_close_over_the_model(axis_type):
    model = jaxcp.hf.from_torch(oracle("llama3"), mesh=mesh_with(axis_type, sequence=2))
    logits = jax.jit(lambda tokens: model(tokens))(TOKENS)
    np.testing.assert_allclose(logits, logits_of(oracle("llama3"), TOKENS), atol=1e-4)


def test_a_nan_on_padding_changes_no_token():
    model = jaxcp.hf.from_torch(oracle("llama3"))
    table = model.weights()["embed_tokens"]["embedding"]
    spoilt = model.with_weights({"embed_tokens": {"embedding": table.at[0].set(jnp.nan)}})
    tokens, ids = np.array([[[5, 6, 7, 8, 9, 0, 0, 0]], [[0, 0, 0, 0, 0, -1, -1, -1]]])
    np.testing.assert_allclose(spoilt.hidden_states(tokens, ids)[:, :5], model.hidden_states(tokens[:, :5]), atol=1e-5)
