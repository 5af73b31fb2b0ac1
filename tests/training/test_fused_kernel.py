"""Training with a kernel whose gradients round differently on each device and in each run, as `mosaic_fused`'s do."""

from collections import defaultdict
from functools import cache

import jax
import numpy as np
import pytest
from jax import lax

from jaxcp.attn.kernels.xla import XlaKernel
from tests.cases import relative_rms
from tests.grids import grid

for package in ("flax", "grain", "optax", "pydantic"):  # a machine that runs the GPU tests may lack them
    pytest.importorskip(package)

from jaxcp.models.families.llama import Llama  # noqa: E402
from jaxcp.parallel import kernels  # noqa: E402
from tests.training.helpers import SIZES, batches_of, make_stepper  # noqa: E402

PLAIN_SGD = "optimizer={name: sgd, learning_rate: 1, warmup_steps: 0, clip_norm: null, weight_decay: 0}"


def weights_around_a_step(length, *overrides, **options):
    rng = np.random.default_rng(0)
    batch = batches_of([rng.bytes(size) for size in rng.integers(2, length, 20)], length, 4).read(1)
    stepper, mesh = make_stepper(PLAIN_SGD, f"data={{seq_len: {length}, batch_size: 4}}", *overrides, **options)
    with jax.set_mesh(mesh):
        state = stepper.start()[0]
        before = jax.tree.map(np.array, state.weights)
        return before, stepper.step(state, stepper.layout.distribute(batch))[0].weights


class DiffersByDevice(XlaKernel):
    def backward(self, *arguments):
        gradients = super().backward(*arguments)
        axes = tuple(sorted(jax.typeof(gradients.queries.q).manual_axis_type.varying))
        device = lax.axis_index(axes or jax.sharding.get_abstract_mesh().manual_axes)
        return gradients.with_matrices(lambda x: x * (1 + device / 100))


@pytest.mark.parametrize(
    "parallel",
    grid(
        [
            "{data: 2, context: 2, tensor: 2}",
            "{data: 2, context: 2, pipeline: 2}",
            "{data: 2, context: 2, dynamic: true}",
        ],
        in_ci=["{data: 2, context: 2, tensor: 2}"],
    ),
)
def test_the_replicas_of_a_weight_stay_equal(parallel, monkeypatch):
    monkeypatch.setattr(kernels, "choose_kernel", lambda *_: DiffersByDevice())
    _, weights = weights_around_a_step(32, f"parallel={parallel}")
    for weight in jax.tree.leaves(weights):
        replicas = defaultdict(list)
        for shard in weight.addressable_shards:
            replicas[str(shard.index)].append(np.asarray(shard.data).tobytes())
        assert all(len(copies) > 1 and len(set(copies)) == 1 for copies in replicas.values())


@cache
def gradients_on_a_gpu(implementation, remat):
    wide = Llama(**SIZES | {"hidden_size": 512, "intermediate_size": 512, "initializer_range": 0.05})
    overrides = f"train={{implementation: {implementation}, remat: {remat}, dtype: bfloat16}}", "parallel.context=1"
    before, after = weights_around_a_step(1024, *overrides, architecture=wide, devices=jax.devices()[:1])
    return jax.tree.leaves(jax.tree.map(np.subtract, before, jax.device_get(after)))


@pytest.mark.gpu
@pytest.mark.parametrize("remat", ["none", "layer", "full", "offload", "offload_inputs"])
def test_a_step_on_a_gpu_has_the_gradients_of_the_xla_kernel(remat):
    """Only a card would show that XLA has given two of a kernel's results the same memory."""
    pairs = zip(gradients_on_a_gpu("auto", remat), gradients_on_a_gpu("xla", "layer"), strict=True)
    assert max(relative_rms(found, expected) for found, expected in pairs) < 0.05
