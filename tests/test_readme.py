import re
from pathlib import Path

import jax
import numpy as np

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")


def test_the_example_runs_on_all_devices_and_is_attention(monkeypatch):
    devices = jax.devices()[:4]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    exec(example, names)

    x, y = np.asarray(names["x"]), names["y"]
    projected = names["Attention"](64, 4, names["nnx"].Rngs(0)).qkv(x)
    expected = jax.nn.dot_product_attention(*jax.numpy.unstack(projected, axis=2), is_causal=True)
    np.testing.assert_allclose(y, expected.reshape(x.shape), atol=1e-5)
    assert y.sharding.shard_shape(y.shape) == (1, 1000 // len(devices), 64)
