"""Runs a run's weights forward over rows that it does not train on: the held-out set, or records from memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcp._arrays import to_host
from jaxcp.data.batches import Batches, HeldOutBatches
from jaxcp.data.config import Reading
from jaxcp.data.memory import PLACE, RecordPacker, RowsInOrder, StepRecords
from jaxcp.data.prefetch import Prefetch
from jaxcp.distributed.hosts import Hosts
from jaxcp.models.decoder import Weights
from jaxcp.parallel.layout import Fetched, Layout
from jaxcp.parallel.sharded_model import Frozen
from jaxcp.train.program import StepPrograms
from jaxcp.train.step import Stepper
from jaxcp.train.watch import Metrics
from jaxcp.train.watchdog import Watchdog


class Scorer(NamedTuple):
    """Its methods need the run's mesh in context, and all processes must call them in the same order."""

    weights: Weights
    frozen: Frozen
    programs: StepPrograms
    packer: RecordPacker
    hosts: Hosts
    watchdog: Watchdog

    def means(self, stepper: Stepper, batches: HeldOutBatches | RowsInOrder) -> Metrics:
        """Returns the loss over all the batches, any further metrics of the objective, and the number of `tokens`."""
        scores = self._on_each_batch(stepper.score, stepper.layout, batches)
        scores = jax.tree.map(lambda x: x.item(), scores)
        total = jax.tree.map(lambda *x: sum(x), *scores)
        return {name: x / total.weight for name, x in total.sums.items()} | {"tokens": total.targets}

    def means_of_records(self, records: Sequence[Any]) -> Metrics:
        with self.hosts.together():
            packed = self.packer.pack(records, Reading())
        return self.means(*self._in_batches(packed))

    def log_probs(self, records: Sequence[Any]) -> list[np.ndarray]:
        """Returns the log-probabilities of each record's targets, as the objective would get them from these weights.

        The records need none of the objective's columns.
        """
        with self.hosts.together():
            packed = self.packer.pack_with_places(records, Reading())
        stepper, batches = self._in_batches(packed)
        results = self._on_each_batch(stepper.log_probs, stepper.layout, batches)
        places = np.concatenate([each.columns[PLACE][each.is_target] for each in results])
        return packed.by_record(places, np.concatenate([each.log_probs[each.is_target] for each in results]))

    def _in_batches(self, packed: StepRecords) -> tuple[Stepper, RowsInOrder]:
        stepper = self.programs.of(1, packed.has_trees).stepper
        return stepper, RowsInOrder(packed.rows, self.packer.config.batch_size)

    def _on_each_batch(
        self, function: jax.stages.Wrapped, layout: Layout, batches: HeldOutBatches | RowsInOrder
    ) -> list[Any]:
        """Applies a function of the weights, a batch and the frozen weights, and brings its results to the host."""
        results = []
        with on_devices(layout, batches, batches.steps) as ready:
            compiled = function.lower(self.weights, ready.peek().batch, self.frozen).compile()
            for _ in batches.steps:
                batch = ready.take().batch
                with self.watchdog.waiting():
                    result = compiled(self.weights, batch, self.frozen)
                    ready.top_up()
                    results.append(to_host(result))
        return results


def on_devices(layout: Layout, batches: Batches | HeldOutBatches | RowsInOrder, steps: range) -> Prefetch[Fetched]:
    return Prefetch(lambda step: layout.fetch(partial(batches.row, step), batches.size), steps)
