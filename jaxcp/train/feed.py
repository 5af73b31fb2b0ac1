"""The protocol by which a run makes the records of its steps itself, as it does when it trains on its own samples."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pydantic import JsonValue

from jaxcp.runs.settings import Settings
from jaxcp.train.watch import Metrics

if TYPE_CHECKING:
    from jaxcp.train.loop import Loop


class Supply(NamedTuple):
    """What a feed gives for one step. It is the same in all processes."""

    records: Sequence[Any]
    metrics: Metrics  # numbers, which join the step's line
    carry: JsonValue  # what the feed needs to know after this step
    samples: Sequence[Metrics] = ()  # the step's lines of `samples.jsonl`


class Feed(Protocol):
    """A feed keeps no state. `Loop.carry` holds what it gave with the last finished step, and checkpoints store that.

    So a run goes on exactly after a resume, and after a step that has failed.
    """

    def describe(self) -> list[str]:
        """Returns the lines to print when the run starts."""

    def supply(self, loop: "Loop", given: Sequence[Any] | None) -> Supply:
        """All processes call it before each step, with the records that the user has `given` in place of the files'.

        If it raises `InputError`, `RunError` or `Interrupted`, it must do so in all. The loop then saves the last step.
        """

    def score(self, loop: "Loop") -> Metrics:
        """Scores `data.held_out`. The checkpoints are ranked by the result's `loss`. It fails as `supply` does."""

    def held_out_digest(self, settings: Settings) -> str | None:
        """Identifies what `score` measures in a run of these settings."""
