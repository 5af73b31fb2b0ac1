"""How close a result must come to its reference in each type, and how that distance is measured."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Weights
from jaxcp.models.execution import Execution
from jaxcp.train.config import Config

# These are relative to a tensor's largest value. bfloat16's rounding can hide a fault, so float32 is checked too.
TOLERANCES = {"float32": 2e-4, "bfloat16": 0.15, "fp8": 0.4, "fp8 linear layers": 0.6}
# At a gain of 1, random weights magnify the rounding of FP8 linear layers until it is as large as some gradients.
_GAIN_IN_FP8 = 0.25


class Precision(NamedTuple):
    """The type and the options of one check."""

    dtype: str
    execution: Execution

    @property
    def name(self) -> str:
        """The loosest type that the check computes in."""
        if self.execution.quantize_linear:
            return "fp8 linear layers"
        return self.execution.quantize or (self.execution.gradient_dtype if self.dtype == "float32" else self.dtype)

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.name]

    @property
    def gain(self) -> float:
        """By about this factor, each of the random linear layers multiplies the size of its input."""
        return _GAIN_IN_FP8 if self.execution.quantize_linear else 1

    def applied_to(self, execution: Execution) -> Execution:
        """Changes only the options that decide the precision."""
        keys = {"implementation", "quantize", "quantize_linear", "gradient_dtype"}
        return execution.model_copy(update=self.execution.model_dump(include=keys))

    def routed(self, architecture: Architecture) -> Architecture:
        """In a narrow type it sends each token to all experts, since rounding would change which are its top k."""
        is_exact = self.dtype == "float32" and not (self.execution.quantize or self.execution.quantize_linear)
        if is_exact or not (architecture.expert_layers and (moe := architecture.moe)):
            return architecture
        return architecture.changed(**architecture.keys_for_experts(moe.num_experts, moe.num_experts))

    def gradient_errors(
        self, found: Weights, wanted: Weights, architecture: Architecture
    ) -> Iterator[tuple[str, float]]:
        """Yields the name and the relative error of each gradient, on this process's shards."""
        wanted_gradients = jax.tree.leaves(wanted)
        # A gradient that is zero but for rounding has no scale of its own.
        usual = np.median([np.abs(x).max() for x in wanted_gradients])
        for (path, gradient), expected in zip(jax.tree.leaves_with_path(found), wanted_gradients, strict=True):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            # Without RoPE, the keys' bias moves all of a query's logits alike.
            is_zero = name.endswith("k_proj.bias") and not architecture.rotary_dim
            largest = np.abs(expected).max()
            gap = relative_error(gradient, expected, usual if is_zero else max(largest, 1e-2 * usual))
            if self.execution.quantize_linear and not is_zero and largest > 1e-2 * usual:
                gap = max(gap, _error_of_scale(gradient, expected))
            yield name, gap


def precisions_of(config: Config) -> list[Precision]:
    """Lists the checks of a config: first float32 in a kernel that takes it, and then the config's own.

    FP8 linear layers are checked last and on milder weights, so all else is checked without them too.
    """
    execution = config.execution
    dtype = config.train.dtype
    implementation = execution.implementation if execution.implementation in ("xla", "pallas") else "auto"
    wide = execution.model_copy(update={"quantize_linear": None})
    exact = wide.model_copy(update={"gradient_dtype": "float32", "implementation": implementation, "quantize": None})
    return list(dict.fromkeys([Precision("float32", exact), Precision(dtype, wide), Precision(dtype, execution)]))


def relative_error(found: jax.Array, wanted: np.ndarray, scale: float) -> float:
    """Reads only this process's shards. NaN counts as a huge error."""
    gap = np.max([np.abs(np.asarray(shard.data) - wanted[shard.index]).max() for shard in found.addressable_shards])
    return float(np.nan_to_num(gap / scale, nan=1e30, posinf=1e30))


def _error_of_scale(found: jax.Array, wanted: np.ndarray) -> float:
    """Returns by how many doublings `found` is off along `wanted`.

    FP8's tolerance would pass a gradient that a wrong scale has halved. Rounding errors cancel in this sum.
    """
    along = sum(np.vdot(shard.data, wanted[shard.index]) for shard in found.addressable_shards)
    whole = sum(np.square(wanted[shard.index]).sum() for shard in found.addressable_shards)
    return abs(math.log2(max(along / whole, 1e-9))) if whole else 0.0
