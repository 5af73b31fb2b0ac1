"""What a run minimises, as a function of the log-probabilities of a step's targets. The names in `__all__` are public.

An objective sees the whole step at once, as flat arrays with one entry for each slot of the batch. The entries are in
no particular order, so the objective knows nothing of rows, devices or microbatches, and the layout cannot change it.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.ops.head import checked_temperature

__all__ = ["Objective", "Targets"]


@dataclass(frozen=True)
class Targets:
    """Describes the entries of `log_probs`. Each array has one value for each entry, which is 0 where it is no target.

    Attributes:
        is_target: Whether the entry is a token that the model is trained to predict.
        columns: The objective's `columns`, by name, in float32. A value of a whole record is repeated for its targets.
        reference_log_probs: The log-probabilities under the model that the run started from, or None if the objective
            did not ask for them.
    """

    is_target: Array
    columns: dict[str, Array]
    reference_log_probs: Any
    _samples: Array  # the number of each entry's sample
    _slots: int  # how many numbers there are

    def sum_by_sample(self, x: Array) -> Array:
        """Sums `x` over the targets of each sample. A sample is a text, or a prompt with its answers.

        The result has more entries than there are samples, and `is_sample` tells which are real. In preference data,
        each chosen answer has an even index, and its rejected answer comes next.
        """
        return jax.ops.segment_sum(jnp.where(self.is_target, x, 0), self._samples, self._slots)

    @property
    def is_sample(self) -> Array:
        return self.sum_by_sample(self.is_target.astype(jnp.int32)) > 0


@dataclass(frozen=True)
class Objective:
    """A loss of your own, for `jaxcp.train.run` and `jaxcp.train.Trainer`.

    Attributes:
        function: It takes `(log_probs, targets)`, and returns the step's loss. It may also return a pair of the loss
            and a dict of further metrics. All must be scalars.
        columns: The columns of the records that it needs. Each holds one number, or one number for each token.
        uses_reference: Whether it needs `targets.reference_log_probs`. They cost one more forward pass.
        on_pairs: Whether the data is preference data, with a chosen and a rejected answer in each record.
        temperature: It divides the logits of `log_probs` and of the reference's, after any soft cap. For sampled
            rollouts, give the sampler's.
    """

    function: Callable[[Array, Targets], Any]
    _: KW_ONLY
    columns: Sequence[str] = ()
    uses_reference: bool = False
    on_pairs: bool = False
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function={self.function!r} must be a function of (log_probs, targets).")
        if isinstance(self.columns, str) or not all(isinstance(name, str) for name in self.columns):
            raise TypeError(f"columns={self.columns!r} must be a list of names, such as ['advantage'].")
        object.__setattr__(self, "columns", tuple(dict.fromkeys(self.columns)))
        object.__setattr__(self, "temperature", checked_temperature(self.temperature))


class SumOverTokens(Objective):
    """An objective whose loss adds up a term for each entry, which reads no other entry. Its metrics may be anything.

    Each microbatch can then take its gradient as soon as its own forward pass is done.
    """


def evaluate(objective: Objective, log_probs: Array, targets: Targets) -> tuple[Array, dict[str, Array]]:
    """Returns the loss and the metrics in float32."""
    result = objective.function(log_probs, targets)
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, dict) or not all(isinstance(name, str) for name in metrics):
        raise TypeError("the objective's second result must be a dict from names to scalars.")
    for name, x in [("loss", loss), *metrics.items()]:
        if not isinstance(x, Array | np.ndarray | np.number | int | float) or jnp.ndim(x):
            found = getattr(x, "shape", type(x).__name__)
            raise TypeError(f"the objective's {name} is {found}, but must be a scalar; sum it, or take its mean.")
    return jnp.float32(loss), {name: jnp.float32(x) for name, x in metrics.items()}
