"""Times the decode kernel, and gives the bytes of keys and values that it reads each second over the card's copy rate.

A timed call attends several times and merges the parts. It goes through layers that together far exceed the L2 cache.
The copy rate counts the bytes that one pass over 4 GiB reads and writes, and is taken in turns with the kernel.
On a CPU, the command tries the plain form at tiny sizes.

python -m benchmarks.decode_kernel
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp._terminal import table
from jaxcp.attn.merge import merged
from jaxcp.kernels.accuracy import largest_error, most_apart
from jaxcp.ops.decode.contract import CachedKeys, DecodeCall, DecodeKernel
from jaxcp.ops.decode.registry import DECODE
from jaxcp.tools.timing import Compiled, race

_LAYERS = 4
_CALLS = 16


class Shape(NamedTuple):
    rows: int
    kv_heads: int
    queries: int
    keys: int  # that each row sees
    dim: int
    latent_dim: int | None = None  # of the values, if they are in the keys

    @property
    def call(self) -> DecodeCall:
        is_latent = self.latent_dim is not None
        return DecodeCall("bfloat16", self.dim, self.latent_dim or self.dim, self.dim**-0.5, None, is_latent)

    @property
    def bytes_read(self) -> int:
        return 2 * self.rows * self.kv_heads * self.keys * self.dim * (1 if self.latent_dim else 2)


SHAPES = {
    "128K keys": Shape(1, 8, 4, 131_072, 128),
    "128K keys, 8 samples": Shape(1, 8, 32, 131_072, 128),
    "128K keys, 32 samples": Shape(1, 8, 128, 131_072, 128),
    "32K keys at dim 64": Shape(1, 8, 4, 32_768, 64),
    "512 rows of 256 keys": Shape(512, 8, 4, 256, 128),
    "128K keys at dim 512": Shape(1, 2, 8, 131_072, 512),
    "128K latents, 16 heads": Shape(1, 1, 16, 131_072, 576, latent_dim=512),
}
_REHEARSED = {"64 keys": Shape(1, 2, 4, 64, 16)}


def random_inputs(shape: Shape) -> tuple[Array, CachedKeys]:
    """Returns the queries of each call, and the cache."""
    seeds = jax.random.split(jax.random.key(0), 3)
    q = jax.random.normal(seeds[0], (_CALLS, shape.rows, shape.kv_heads, shape.queries, shape.dim), jnp.bfloat16)
    sizes = _LAYERS, shape.rows, shape.kv_heads, shape.keys, shape.dim
    k = jax.random.normal(seeds[1], sizes, jnp.bfloat16)
    v = None if shape.latent_dim else jax.random.normal(seeds[2], sizes, jnp.bfloat16)
    return q, CachedKeys(k, v, 0, jnp.zeros(shape.rows, jnp.int32), jnp.full(shape.rows, shape.keys, jnp.int32))


def attend(kernel: DecodeKernel, call: DecodeCall, calls: int, q: Array, keys: CachedKeys) -> list[Array]:
    """Each call's queries depend on the call before, as a model's layers do, so no two calls overlap."""
    outs = [jnp.zeros((*q.shape[1:4], 1), q.dtype)]
    for index in range(calls):
        parts = kernel.attend(q[index] + outs[-1][..., :1], keys._replace(layer=(index + 1) % _LAYERS), call)
        outs.append(merged(parts, axis=0).out.astype(q.dtype))
    return outs[1:]


class Trial(NamedTuple):
    """The compiled programs of one shape."""

    name: str
    shape: Shape
    kernel: str
    make_inputs: Callable[[], tuple[Array, CachedKeys]]
    timed: jax.stages.Compiled
    plain: jax.stages.Compiled  # only the first call

    @classmethod
    def compile(cls, name: str, shape: Shape) -> "Trial":
        device = jax.devices()[0]
        call = shape.call
        kernel = DECODE.make(DECODE.usable(device, call)[0], device, call)
        make_inputs = jax.jit(partial(random_inputs, shape)).lower()
        timed = jax.jit(partial(attend, kernel, call, _CALLS)).lower(*make_inputs.out_info)
        plain = jax.jit(partial(attend, DECODE.make("xla", device, call), call, 1)).lower(*make_inputs.out_info)
        return cls(name, shape, kernel.name, make_inputs.compile(), timed.compile(), plain.compile())

    def result(self, copy: Compiled) -> dict[str, Any]:
        inputs = self.make_inputs()
        error = largest_error(self.timed(*inputs)[:1], self.plain(*inputs))
        result = {"name": self.name, "kernel": self.kernel, **self.shape._asdict(), "error": error}
        if error > most_apart("bfloat16"):
            return result | {"failure": f"it differs from the plain form by {error:.1e}"}
        seconds = race({"kernel": Compiled(self.timed, inputs), "copy": copy}, rounds=9)
        rate = _CALLS * self.shape.bytes_read / seconds["kernel"]
        copy_rate = 2 * copy.arguments[0].nbytes / seconds["copy"]
        rates = {"bytes_per_second": rate, "copied_bytes_per_second": copy_rate}
        ratio = {"peer": "a copy", "speed_over_peer": rate / copy_rate}
        return result | {"seconds": seconds["kernel"] / _CALLS} | rates | ratio


def beside_a_copy(wait: Callable[[], None] = lambda: None) -> Iterator[dict[str, Any]]:
    """It calls `wait` once it has compiled everything, and before it runs anything."""
    is_rehearsal = jax.default_backend() == "cpu"
    trials = [Trial.compile(*each) for each in (_REHEARSED if is_rehearsal else SHAPES).items()]
    words = jax.ShapeDtypeStruct((2**10 if is_rehearsal else 2**30,), jnp.uint32)
    one_pass = jax.jit(jnp.invert).lower(words).compile()
    wait()
    copy = Compiled(one_pass, (jnp.zeros_like(words),))
    for trial in trials:
        yield trial.result(copy)


def main() -> int:
    results = list(beside_a_copy())
    rows = [["", "kernel", "microseconds", "GB/s", "over the copy rate"]]
    for result in results:
        if "failure" in result:
            print(f"{result['name']}: {result['failure']}")
            continue
        figures = f"{1e6 * result['seconds']:,.1f}", f"{result['bytes_per_second'] / 1e9:,.0f}"
        rows.append([result["name"], result["kernel"], *figures, f"{result['speed_over_peer']:.2f}"])
    print(*table(rows), sep="\n")
    return int(any("failure" in result for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
