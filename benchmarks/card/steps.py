"""Times a train step of one of the cases of `benchmarks.step_counts`, and writes its profile to FOLDER/PART.profile."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.card.attention import Result
from benchmarks.card.runner import records, wait_for_the_card
from benchmarks.gpu_train import compiled_apart, measure
from tests.instruments.step_counts import Case

_MOST_APART = 0.02  # the losses of two steps that are compared, of which one may be in FP8


def timed_step(case: Case, folder: Path, part: str, peer: str | None) -> Iterator[Result]:
    """`peer` is "transformers", or an earlier part that trains the same model."""
    step = compiled_apart(case)
    wait_for_the_card()
    earlier = next((line for line in records(folder) if line["part"] == peer and "seconds" in line), None)
    for result in measure(step, folder / f"{part}.profile", beside_transformers=peer == "transformers"):
        yield beside(result, earlier) if earlier and "seconds" in result else result


def beside(result: Result, peer: Result) -> Result:
    """A ratio of times means nothing if the two do not train alike."""
    if not np.allclose(result["losses"], peer["losses"], rtol=_MOST_APART, atol=0):
        return result | {"failure": f"its losses differ from those of {peer['part']}"}
    return result | {"peer": peer["part"], "speed_over_peer": peer["seconds"] / result["seconds"]}
