"""The step after a save overwrites an offloaded optimizer's state while Orbax is still writing the checkpoint."""

import jax
import numpy as np
import pytest

for package in ("flax", "grain", "optax", "orbax.checkpoint", "pydantic"):  # a machine with a GPU may lack them
    pytest.importorskip(package)

from orbax.checkpoint._src.serialization import replica_slices  # noqa: E402

from jaxcp.models.families.llama import Llama  # noqa: E402
from jaxcp.runs.checkpoint import Checkpoint  # noqa: E402
from jaxcp.runs.config import CheckpointConfig  # noqa: E402
from jaxcp.runs.saver import Saver  # noqa: E402
from tests.training.helpers import SIZES, batches_of, make_stepper  # noqa: E402


@pytest.mark.parametrize(
    "platform", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_step_follows_a_save_that_is_still_being_written(platform, tmp_path, monkeypatch):
    being_written, transfer = [], replica_slices.transfer_arrays_to_host

    def transfer_and_hold(*arguments, **options):
        """Holds what Orbax writes from, as slow storage would."""
        arrays = transfer(*arguments, **options)
        being_written.extend(piece.unsliced_data for array in arrays for piece in array.replica_slices)
        return arrays

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", transfer_and_hold)
    stepper, mesh = make_stepper(
        "parallel.context=1",
        "data={seq_len: 16, batch_size: 1}",
        "train={offload_optimizer: true, implementation: xla}",
        architecture=Llama(**SIZES | {"num_hidden_layers": 1}),
        devices=jax.devices(platform)[:1],
    )
    with jax.set_mesh(mesh):
        batch = stepper.layout.distribute(batches_of([bytes(range(40))], 16, 1).read(1))
        state, _ = stepper.step(stepper.start()[0], batch)
        saved = jax.tree.map(np.array, state)
        moments = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state) if x.sharding.memory_kind == "pinned_host"}
        saver = Saver(tmp_path, CheckpointConfig(), {})
        saver.save(1, state)
        state, outcome = stepper.step(state, batch)
        saver.wait()
        restored = Checkpoint(tmp_path / "1").state(stepper.abstract_state)
        jax.tree.map(np.testing.assert_array_equal, jax.tree.map(np.array, restored), saved)
        _, resumed = stepper.step(restored, batch)
    assert outcome.is_finite
    assert resumed.loss == outcome.loss
    assert moments
    assert being_written
    assert not moments & {array.ctypes.data for array in being_written}
