"""The trainer. The names in `__all__` are public.

`start` takes all processes from a config to a `loop`, which makes one step at a time with the program in `step`.
`running` drives that loop for `run`, and `trainer` hands it to the user's program.
"""

from collections.abc import Callable, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import optax

    from jaxcp.objectives import Objective
    from jaxcp.runtime.model import LanguageModel
    from jaxcp.train.trainer import Trainer

__all__ = ["Result", "Step", "Trainer", "run"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module 'jaxcp.train' has no attribute {name!r}")
    from jaxcp.train.trainer import Trainer  # its imports take seconds, and `run` catches signals before them

    return Trainer


class Step:
    """A step that has just been made.

    Attributes:
        metrics: Its line of `metrics.jsonl`, with NaN or infinity where the file has null.
    """

    def __init__(self, metrics: dict[str, Any], make_model: Callable[[], "LanguageModel"]) -> None:
        self.metrics = metrics
        self._make_model = make_model
        self._stops = False

    @property
    def model(self) -> "LanguageModel":
        """The model on the run's mesh, in the form that `jaxcp.hf.load` returns.

        Under LoRA it keeps its adapters unmerged. The next step reuses the memory of its arrays, so copy any that you
        want to keep.
        """
        return self._make_model()

    def stop(self) -> None:
        """Makes all processes save this step and stop."""
        self._stops = True


Callback = Callable[[Step], object]


class Result(NamedTuple):
    """How a run ended, and the last step that it saved.

    The outcome is `stopped` after `train.stop_after` or a callback's `stop`, and `preempted` after a signal.
    """

    outcome: Literal["finished", "stopped", "preempted"]
    step: int


def run(
    config: str | PathLike[str],
    overrides: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    *,
    objective: "Objective | None" = None,
    optimizer: "optax.GradientTransformation | None" = None,
) -> Result:
    """Does what `jaxcp train --config CONFIG OVERRIDES...` does. Every process calls each callback after each step.

    With an `objective`, the run minimises that in place of the next token's loss.

    An `optimizer` of optax replaces the config's section of that name, and is the whole update, with no clipping
    added. It gets the trained weights as nested dicts, in which each layer has arrays of its own, and the loss as
    `value`.

    Raises:
        ValueError: The config, a file or the machine cannot be used.
        RuntimeError: The run had to stop.
    """
    from jaxcp.train.stop import Signals

    check_overrides(overrides)
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks={callbacks!r} must be a list of functions that take a Step.")
    with Signals().caught() as signals:  # before the imports, which take seconds
        from jaxcp.train.config import load_config

        settings = load_config(fspath(config), overrides)
        from jaxcp.train.running import train

        check_objective(objective)
        check_optimizer(optimizer)
        return train(settings, callbacks, signals, objective, optimizer)


def check_overrides(overrides: Sequence[str]) -> None:
    if isinstance(overrides, str) or not all(isinstance(override, str) for override in overrides):
        raise TypeError(f"overrides={overrides!r} must be a list of texts, such as ['train.steps=100'].")


def check_objective(objective: "Objective | None") -> None:
    from jaxcp.objectives import Objective

    if objective is not None and not isinstance(objective, Objective):
        raise TypeError(f"objective={objective!r} must be a jaxcp.objectives.Objective; wrap your function in one.")


def check_optimizer(optimizer: "optax.GradientTransformation | None") -> None:
    if optimizer is not None and not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer={optimizer!r} must be an optax.GradientTransformation; make one, as in optax.lion(1e-4)."
        )
