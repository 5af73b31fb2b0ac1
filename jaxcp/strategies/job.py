"""What every strategy is given: an axis to exchange over, and the kernel to call in between."""

from dataclasses import dataclass

import jax

from jaxcp._arrays import Tree
from jaxcp.kernels.contract import Attended, Gradients, Kernel, Keys, Queries, Scoring, Upstream
from jaxcp.layout.routes import Axis

Residuals = tuple[Queries, Keys, Attended]


@dataclass(frozen=True)
class Job:
    axis: Axis
    kernel: Kernel
    scoring: Scoring

    def forward(self, queries: Queries, keys: Keys) -> Attended:
        return self.kernel.forward(queries, keys, self.scoring)

    def backward(self, queries: Queries, keys: Keys, upstream: Upstream) -> Gradients:
        return self.kernel.backward(queries, keys, upstream, self.scoring)


def added(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jax.numpy.add, a, b)


def rounded_like(gradients: Tree, inputs: Tree) -> Tree:
    return jax.tree.map(lambda gradient, x: gradient.astype(x.dtype), gradients, inputs)
