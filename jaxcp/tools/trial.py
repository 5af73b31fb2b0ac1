"""The work that `jaxcp doctor` does on a device, each piece in a process of its own, since a kernel may hang or crash.

python -m jaxcp.tools.trial TASK JSON
"""

import json
import statistics
import subprocess
import sys
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxcp.attn.agreement import PackedRow, both_passes, dense_attention, packed_ids
from jaxcp.attn.api import ring_attention
from jaxcp.attn.kernels.backend import Needs, settings_from
from jaxcp.attn.kernels.contract import Kernel, Keys, Queries, Scoring
from jaxcp.attn.kernels.registry import make_kernel
from jaxcp.attn.masks import Mask
from jaxcp.kernels.accuracy import TOLERANCES, token_error
from jaxcp.ops.decode.contract import DecodeCall
from jaxcp.ops.decode.registry import DECODE, against_plain_decoding
from jaxcp.ops.delta_rule.contract import DeltaCall
from jaxcp.ops.delta_rule.registry import DELTA_RULE, against_plain_form
from jaxcp.ops.grouped_matmul import GROUPED_PRODUCTS, GroupedCall, against_dense_products
from jaxcp.tools.timing import BenchmarkMask, forward_and_backward, race


class TrialError(Exception):
    pass


def in_a_subprocess(task: str, seconds: float, **arguments: Any) -> dict[str, Any]:
    command = [sys.executable, "-m", __spec__.name, task, json.dumps(arguments)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=seconds, encoding="utf-8", errors="replace")
    except subprocess.TimeoutExpired:
        raise TrialError(f"no answer in {seconds:g} s") from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line] or done.stderr.splitlines()
        raise TrialError(f"exit code {done.returncode}: {errors[-1][:300] if errors else 'no message'}")
    return json.loads(done.stdout.splitlines()[-1])


def survey() -> dict[str, Any]:
    device = jax.devices()[0]
    return {
        "device": [device.platform, device.device_kind, getattr(device, "compute_capability", None)],
        "count": jax.device_count(),
        "runtime": " ".join(device.client.platform_version.split()),
        "memory": (device.memory_stats() or {}).get("bytes_limit"),
        "cuda_failure": _cuda_failure(),
    }


def _cuda_failure() -> str | None:
    """Says why CUDA did not start. JAX itself falls back to the CPU with only a line in its log."""
    if jax.config.jax_platforms or not any(map(find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):  # type: ignore[attr-defined]
        return None
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def kernel(name: str, problem: list[Any], settings: Any, is_timed: bool) -> dict[str, Any]:
    """Measures a kernel's largest error against dense attention and, if that is small enough, its time for both passes.

    The time is the geometric mean over a causal row and a packed row, since some settings help only short documents.
    """
    needs = Needs(*problem[:3])
    device = jax.devices()[0]
    tried = make_kernel(name, device, settings and settings_from(settings))
    length = 600 if device.platform == "cpu" else 3000
    row = partial(PackedRow.random, needs, heads=4, kv_heads=2)
    plain = Scoring(Mask(right=0), needs.dim**-0.5)
    capped = Scoring(Mask(length // 3, 0), plain.scale, soft_cap=5.0)
    error = max(_error(tried, plain, row(np.zeros(length))), _error(tried, capped, row(packed_ids(length)), True))
    if settings is None:  # once, as users call it
        error = max(error, _error_on_mesh(name, needs, jax.devices()[:1]))

    causal = row(np.zeros(2048)) if device.platform == "cpu" else row(np.zeros(16_384), heads=32, kv_heads=8)
    # In float32, the tiles that fit `pallas` depend on the precision that each call asks for.
    tiles = None if (name, needs.dtype) == ("pallas", "float32") else tried.tiles(causal.queries, causal.keys, plain)
    found = {"error": error, "settings": tiles, "interpreted": tried.interpret}
    if is_timed and not tried.interpret and error <= TOLERANCES[needs.dtype]:
        ids = BenchmarkMask.named("packed", causal.dout.shape[1]).ids
        labels = causal.queries.labels._replace(segment=jnp.asarray(ids))
        rows = {"causal": causal, "packed": causal.with_labels(labels, labels)}
        calls = {kind: partial(both_passes, tried, plain, row) for kind, row in rows.items()}
        found["seconds"] = statistics.geometric_mean(race(calls, rounds=9).values())
    return found


def grouped(name: str, problem: list[Any]) -> dict[str, Any]:
    call = GroupedCall(*problem[:3])
    tried = GROUPED_PRODUCTS.make(name, jax.devices()[0], call)
    return {"error": against_dense_products(call)(tried)}


def delta_rule(name: str, problem: list[Any]) -> dict[str, Any]:
    call = DeltaCall(*problem[:3])
    tried = DELTA_RULE.make(name, jax.devices()[0], call)
    return {"error": against_plain_form(call)(tried)}


def decode(name: str, problem: list[Any]) -> dict[str, Any]:
    call = DecodeCall(*problem[:4])
    tried = DECODE.make(name, jax.devices()[0], call)
    return {"error": against_plain_decoding(call)(tried)}


def ring() -> dict[str, Any]:
    return {"error": _error_on_mesh("xla", Needs("float32", 32, 32), jax.devices())}


def _error_on_mesh(name: str, needs: Needs, devices: list[jax.Device]) -> float:
    row = PackedRow.random(needs, np.zeros(128 * len(devices)), heads=2, kv_heads=1)
    attend = partial(ring_attention, mesh=Mesh(devices, ("sequence",)), is_causal=True, implementation=name)
    with _precision_for(needs.dtype):
        found = forward_and_backward(attend, [row.queries.q, row.keys.k, row.keys.v, row.dout])()
        return token_error(found, _dense(Scoring(Mask(right=0), needs.dim**-0.5), *row))


@partial(jax.jit, static_argnums=0)
def _dense(scoring: Scoring, queries: Queries, keys: Keys, dout: jax.Array) -> tuple:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return dense_attention(queries._replace(q=q), keys._replace(k=k, v=v), scoring).out

    out, pull_back = jax.vjp(attend, *(x.astype(jnp.float32) for x in (queries.q, keys.k, keys.v)))
    return out, *pull_back(dout.astype(jnp.float32))


def _precision_for(dtype: str) -> AbstractContextManager:
    """A GPU would round float32 to TF32. The half types run as they do in training."""
    return jax.default_matmul_precision("highest" if dtype == "float32" else "default")


def _error(tried: Kernel, scoring: Scoring, row: PackedRow, in_halves: bool = False) -> float:
    with _precision_for(row.dout.dtype.name):
        return token_error(both_passes(tried, scoring, row, in_halves), _dense(scoring, *row))


if __name__ == "__main__":
    tasks: dict[str, Any] = {task.__name__: task for task in (survey, kernel, grouped, delta_rule, decode, ring)}
    print(json.dumps(tasks[sys.argv[1]](**json.loads(sys.argv[2]))))
