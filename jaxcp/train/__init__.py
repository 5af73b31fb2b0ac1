"""The trainer. The names listed here are public."""

from collections.abc import Sequence
from os import PathLike, fspath

from jaxcp.train.callbacks import Callback, Result, Step

__all__ = ["Result", "Step", "run"]


def run(config: str | PathLike[str], overrides: Sequence[str] = (), callbacks: Sequence[Callback] = ()) -> Result:
    """What `jaxcp train --config CONFIG OVERRIDES...` does. Every process calls each callback after each step.

    Raises:
        ValueError: The config, a file or the machine cannot be used.
        RuntimeError: The run had to stop.
    """
    from jaxcp.train.stop import Signals

    if isinstance(overrides, str) or not all(isinstance(override, str) for override in overrides):
        raise TypeError(f"overrides={overrides!r} must be a list of texts, such as ['train.steps=100'].")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks={callbacks!r} must be a list of functions that take a Step.")
    with Signals().caught() as signals:  # before the imports, which take seconds
        from jaxcp.train.config import load_config

        settings = load_config(fspath(config), overrides)
        from jaxcp.train.start import train

        return train(settings, callbacks, signals)
