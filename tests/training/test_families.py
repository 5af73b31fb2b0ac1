"""Latent attention, experts, recurrence, learned positions and later tokens, in the train step."""

from functools import cache, partial

import jax
import numpy as np
import pytest
import torch
from transformers.modeling_layers import MtpLayer
from transformers.models.qwen3_next.modeling_qwen3_next import load_balancing_loss_func

import jaxcp
from jaxcp._errors import InputError
from jaxcp.data.batches import Rows
from jaxcp.data.config import DataConfig
from jaxcp.data.corpus import Corpus
from jaxcp.hf.weights import named_arrays
from jaxcp.models.decoder import Decoder
from jaxcp.models.parsing import read_architecture
from jaxcp.parallel.batch import Row
from tests.hf.helpers import tiny_model
from tests.training.helpers import make_stepper
from tests.training.test_dynamic import LENGTH, batch_of
from tests.training.test_step import PLAIN_SGD

# Documents shorter than the convolution and the depths, and shards and rows of padding alone.
BATCH = batch_of([LENGTH], [1, 2, 30, 3, 1, 9], [5], [12, 6, 24, 2])
FAVOURITES = [7, 200, 250]  # the likeliest tokens, and most targets
TARGETS = np.choose(BATCH.tokens % 5, [-1, BATCH.targets, *FAVOURITES]).astype(np.int32)
BATCH = BATCH._replace(targets=np.where(BATCH.segment_ids < 0, -1, TARGETS))
DEPTHS = {"deepseek_v3": 2, "qwen3_next": 1, "gpt2": 1}
BALANCING = {"deepseek_v3": 0.25, "qwen3_next": 0.25}


def in_transformers(variant):
    # Qwen3-Next normalises its recurrence's small outputs. With the usual epsilon, a change of the weights' last bit
    # moves its gradients by more than the tolerance of these tests.
    model = tiny_model(variant, rms_norm_eps=0.25) if variant == "qwen3_next" else tiny_model(variant)
    model.lm_head.weight.data[FAVOURITES] *= 4
    return model


@cache
def model_of(variant):
    """The depths of prediction and the routers' loads are noise."""
    model = jaxcp.hf.from_torch(in_transformers(variant))
    architecture, rng = model.architecture.changed(mtp_depth=DEPTHS[variant]), np.random.default_rng(0)

    def filled(path, x):
        noise = 0.2 * rng.standard_normal(x.shape, np.float32)
        return np.asarray(x) if isinstance(x, jax.Array) and path[-1].key != "load" else noise + (x.ndim == 1) / 2

    return architecture, jax.tree.map_with_path(filled, Decoder.blank(architecture).weights() | model.weights())


@cache
def step_of(variant, *overrides):
    """What a step takes off the weights, and its outcome."""
    architecture, weights = model_of(variant)
    balancing = [f"train.expert_balancing={BALANCING[variant]}"] if variant in BALANCING else []
    sizes = (
        f"data={{seq_len: {LENGTH}, batch_size: 8}}",
        "parallel={context: 1, strategy: auto}",
        "train.mtp_weight=0.6",
    )
    stepper, mesh = make_stepper(PLAIN_SGD, *sizes, *balancing, *overrides, architecture=architecture)
    with jax.set_mesh(mesh):
        state, _ = stepper.start(jax.device_put(weights, jax.tree.map(lambda x: x.sharding, stepper.sharded.shapes)))
        state, outcome = jax.device_get(stepper.step(state, stepper.layout.distribute(BATCH)))
    return jax.tree.map(np.subtract, weights, state.weights), outcome, stepper.layout.describe_strategy()


def assert_close(found, expected, name, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * max(0.1, np.abs(expected).max()), err_msg=name)


DYNAMIC_WITH_TENSOR = "parallel={dynamic: true, fsdp: 2, tensor: 2, context: 2, tokens_per_device: 16}"
STATIC = "parallel={fsdp: 2, tensor: 2, context: 2}"
PIPELINE = "parallel={pipeline: 2, context: 2}"
SLOW = [
    ("deepseek_v3", "latent_ring, in zigzag", STATIC, "train.microbatches=2"),
]
EXHAUSTIVE = [
    ("qwen3_next", "dynamic", DYNAMIC_WITH_TENSOR, "parallel={strategy: hierarchical, ulysses_size: 2}"),
    ("gpt2", "dynamic", DYNAMIC_WITH_TENSOR),
    ("deepseek_v3", "sending the latent", DYNAMIC_WITH_TENSOR, "parallel.strategy=latent_ring", "train.mlp_tile=7"),
    ("deepseek_v3", "ulysses", PIPELINE, "parallel.strategy=ulysses", "train.microbatches=4"),
    ("qwen3_next", "ring, in zigzag", STATIC, "parallel={strategy: ring, context: 3}", "train.microbatches=2"),
    ("qwen3_next", "dealt", PIPELINE, "parallel={strategy: all_gather, order: dealt}", "train.remat=none"),
    ("gpt2", "ring, in striped", "parallel={context: 2, strategy: ring, order: striped}"),
]


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW),
        *(pytest.param(case, marks=pytest.mark.exhaustive) for case in EXHAUSTIVE),
    ],
    ids=" ".join,
)
def test_every_layout_makes_one_devices_step(case):
    variant, strategy, *overrides = case
    (update, outcome, description), (expected, alone, _) = step_of(variant, *overrides), step_of(variant)
    assert strategy in description
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), outcome.metrics, alone.metrics)
    jax.tree.map_with_path(lambda path, *both: assert_close(*both, str(path)), update, expected)


class Oracle:
    """transformers' model and its layers for later tokens, which run the batch's documents one by one."""

    def __init__(self, variant):
        self.model, (self.architecture, self.weights) = in_transformers(variant), model_of(variant)
        self.names = dict(self.model.named_parameters())
        base, depth = self.model.model, self.architecture.num_hidden_layers
        stored = dict(named_arrays(self.architecture, self.weights, in_memory=True))
        last = self.architecture.kinds.index("full_attention") if variant == "qwen3_next" else depth - 1
        self.depths = []
        for number in range(self.architecture.mtp_depth):
            self.depths.append(layer := MtpLayer(self.model.config, type(base.layers[0]), type(base.norm), last))
            for own, x in layer.state_dict(keep_vars=True).items():
                self.names[name := self._stored_name(variant, own, depth + number)] = x
                x.data = torch.tensor(stored[name])
        layers = [*base.layers, *(each.mtp_block for each in self.depths)]
        self.routed = {layer.mlp.gate: [] for layer in layers if hasattr(layer.mlp, "gate")}
        for router, outputs in self.routed.items():
            router.register_forward_hook(lambda _, __, output, outputs=outputs: outputs.append(output))

    @staticmethod
    def _stored_name(variant, own, depth):
        if variant == "deepseek_v3":
            return f"model.layers.{depth}." + own.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        part, _, rest = own.partition(".")
        parts = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
        return f"mtp.{parts.get(part, 'layers.0')}.{rest}"

    def logits(self, tokens):
        base = self.model.model
        yield self.model.lm_head(hidden := base(tokens[None], use_cache=False).last_hidden_state)[0]
        for ahead, layer in enumerate(self.depths[: len(tokens) - 1], 1):
            positions, embedded = torch.arange(ahead, len(tokens))[None], base.embed_tokens(tokens[None, ahead:])
            mask = torch.full([len(tokens) - ahead] * 2, -torch.inf).triu(1)
            hidden = layer(embedded, hidden[:, :-1], base.rotary_emb(embedded, positions), mask, positions, None)
            yield self.model.lm_head(hidden)[0]

    def scores(self):
        """Each depth's mean loss, share of hits, and count of targets."""
        found = [[] for _ in range(1 + len(self.depths))]
        for index in range(len(BATCH.tokens)):
            lengths = Row.of(BATCH, index).documents.tolist()
            row = (torch.tensor(x[index, : sum(lengths)]).long().split(lengths) for x in (BATCH.tokens, BATCH.targets))
            for tokens, targets in zip(*row, strict=True) if lengths else ():
                for ahead, logits in enumerate(self.logits(tokens)):
                    found[ahead].append((logits[targets[ahead:] >= 0], targets[ahead:][targets[ahead:] >= 0]))
        for logits, targets in (map(torch.cat, zip(*each, strict=True)) for each in found):
            loss = torch.nn.functional.cross_entropy(logits, targets)
            yield loss, (logits.argmax(-1) == targets).float().mean(), len(targets)


def router_leaves(tree, name):
    """In the order of the layers, which is the tree's for these models' stacks."""
    found = [x for path, x in jax.tree.leaves_with_path(tree) if path[-1].key == name]
    stacked = np.stack([x for x in found if x.ndim == 2], axis=1)
    return np.concatenate([stacked.reshape(-1, stacked.shape[-1]), [x for x in found if x.ndim == 1]])


@pytest.mark.slow
@pytest.mark.parametrize("variant", BALANCING)
def test_a_packed_step_is_transformers_on_each_document(variant):
    oracle, (update, outcome, _), rate = Oracle(variant), step_of(variant), BALANCING[variant]
    losses, hits, targets = zip(*oracle.scores(), strict=True)
    objective = losses[0] + 0.6 * sum(losses[1:]) / len(oracle.depths)
    logits, chosen = ([torch.cat([x[part] for x in outputs]) for outputs in oracle.routed.values()] for part in (0, 2))
    counts = np.array([np.bincount(x.ravel(), minlength=8) for x in chosen])

    if variant == "deepseek_v3":
        moved = -router_leaves(update, "e_score_correction_bias")
        np.testing.assert_allclose(moved, rate * np.sign(counts.mean(1, keepdims=True) - counts), atol=1e-6)
    else:
        before = router_leaves(oracle.weights, "load")
        after = before - router_leaves(update, "load")
        for own, old, new in zip(logits, torch.tensor(before), after, strict=True):
            objective += rate * 8 * (old * own.softmax(-1)).sum() / len(logits[0]) / len(logits)
            # The next step's loss, on these tokens, is transformers' for the layer.
            next_loss = 8 * (new * own.softmax(-1).mean(0).detach().numpy()).sum()
            assert next_loss == pytest.approx(load_balancing_loss_func((own,), 8, 3).item(), rel=1e-5)

    objective.backward()
    np.testing.assert_allclose(outcome.metrics.losses, torch.stack(losses).detach(), rtol=1e-5)
    np.testing.assert_allclose(outcome.metrics.acceptance[1:], hits[1:], rtol=1e-6)
    assert tuple(outcome.metrics.targets) == targets and min(hits) > 0.05
    by_name = dict(named_arrays(oracle.architecture, update, in_memory=True))
    for name, weight in oracle.names.items():
        if weight.requires_grad:
            assert_close(by_name[name], weight.grad.numpy(), name, 2e-5)


@pytest.mark.parametrize("document_mask", [True, False])
def test_later_tokens_stay_inside_their_documents(document_mask):
    documents = [np.int32([1, 2, ~3, 4]), np.int32([5, 6])]  # 3 is no target
    row = Rows(Corpus.of(documents), DataConfig(seq_len=7, document_mask=document_mask)).row(0)
    first, second = row.looking_ahead(2).whole().ahead
    assert [x.tolist() for x in first] == [[2, 3, 4, -1, 6, -1, -1], [-1, 4, -1, -1, -1, -1, -1]]
    assert [x.tolist() for x in second] == [[3, 4, -1, -1, -1, -1, -1], [4, -1, -1, -1, -1, -1, -1]]


@pytest.mark.parametrize(
    ("model", "overrides", "description"),
    [
        ("deepseek_v3", [], "latent_ring, in dealt order"),
        ("deepseek_v3", ["train.quantize=fp8"], "ulysses, in contiguous order"),
        ("qwen3_next_80b", ["parallel.strategy=ring"], "ring, in zigzag order"),
    ],
)
def test_full_size_models_get_the_strategy_and_order_that_suit_them(model, overrides, description):
    sizes = "parallel={context: 8, strategy: auto}", "data.seq_len=131072"
    stepper, _ = make_stepper(*sizes, *overrides, architecture=read_architecture(f"models/{model}.yaml"))
    assert stepper.layout.describe_strategy() == description


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("llama", ["parallel.strategy=latent_ring"], "needs latent attention"),
        ("deepseek", ["parallel.strategy=latent_ring", "train.quantize=fp8"], "sends no heads"),
        ("llama", ["train.mtp_weight=0.3"], "no effect without model.mtp_depth"),
        ("llama", ["train.expert_balancing=0"], "no effect without experts"),
        ("llama", ["model.mtp_depth=9"], "model.mtp_depth='9' should be less than or equal to 8"),
        ("qwen3_next", ["parallel={tensor: 4, context: 1}"], "tensor=4 does not divide the model's linear_num_key"),
    ],
)
def test_what_cannot_be_is_refused(model, overrides, message):
    with pytest.raises(InputError, match=message):
        make_stepper(*overrides, architecture=read_architecture(f"models/{model}_tiny.yaml"))
