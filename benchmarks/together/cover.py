"""Chooses few runs that together hold every wanted pair of values. It builds each run greedily around an unmet pair."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, product
from typing import NamedTuple

Run = Mapping[str, str]  # the value of each feature
Choice = tuple[str, str]  # a feature and one of its values
Pair = frozenset[Choice]


class Space(NamedTuple):
    """The runs that one check can make. A feature's first value is the cheapest, and the one that rules out the least.

    That need not hold for the `enablers`, which are the features that some values depend on, as halo does on a model
    with windows. So if the first values make no accepted run of a pair under any enablers, no others would.
    """

    check: str
    features: Mapping[str, Sequence[str]]
    subjects: Collection[Choice] | None = None  # only a pair with one of these is wanted; by default all are
    enablers: Sequence[str] = ()
    costly: Sequence[str] = ()  # these features make a run slow, so it varies them only for this space's own pairs

    def pairs(self) -> Iterator[Pair]:
        for first, second in combinations(self.features, 2):
            for pair in map(frozenset, product(self._choices(first), self._choices(second))):
                if self.subjects is None or not pair.isdisjoint(self.subjects):
                    yield pair

    def simplest_runs(self, pair: Pair) -> Iterator[Run]:
        first_values = {name: values[0] for name, values in self.features.items()}
        free = [name for name in self.enablers if name not in dict(pair)]
        for enabling in product(*map(self._choices, free)):
            yield first_values | dict(enabling) | dict(pair)

    def _choices(self, name: str) -> list[Choice]:
        return [(name, value) for value in self.features[name]]


class Cover(NamedTuple):
    runs: list[tuple[str, Run]]  # each with the name of its check
    met: set[Pair]  # the wanted pairs that some run holds
    refused: dict[Pair, str | None]  # those that no accepted run can hold, with a reason


def pairs_of(run: Run) -> set[Pair]:
    return set(map(frozenset, combinations(run.items(), 2)))


def cover(spaces: Sequence[Space], refusal: Callable[[str, Run], str | None]) -> Cover:
    """The runs of an earlier space also count for the pairs of a later one. `refusal` takes a check and a run."""
    wanted = {pair for space in spaces for pair in space.pairs()}
    unmet = set(wanted)
    runs = []
    refused = {}
    for space in spaces:
        why_not = partial(refusal, space.check)
        for pair in (pair for pair in space.pairs() if pair in unmet):
            if simplest := next((run for run in space.simplest_runs(pair) if not why_not(run)), None):
                run = _improved(simplest, pair, space, unmet, why_not)
                runs.append((space.check, run))
                unmet -= pairs_of(run)
            else:
                refused[pair] = why_not(next(space.simplest_runs(pair)))
    met = wanted & {pair for _, run in runs for pair in pairs_of(run)}
    assert met | set(refused) == wanted
    assert met.isdisjoint(refused), f"the enablers are incomplete, since runs hold {met & set(refused)}"
    assert not (unused := set().union(*refused) - set().union(*met)), f"every run with one of {unused} is refused"
    return Cover(runs, met, refused)


def _improved(run: Run, pair: Pair, space: Space, unmet: set[Pair], why_not: Callable[[Run], str | None]) -> Run:
    """Changes one feature outside the pair at a time, for as long as that makes the run hold more unmet pairs."""
    unmet_of_space = unmet.intersection(space.pairs())

    def gain(name: str, value: str) -> int:
        pairs = {other: frozenset([(name, value), (other, run[other])]) for other in run if other != name}
        is_costly = {other: name in space.costly or other in space.costly for other in pairs}
        return sum(each in (unmet_of_space if is_costly[other] else unmet) for other, each in pairs.items())

    before = None
    while run != before:
        before = run
        for name in (name for name in space.features if name not in dict(pair)):
            gains = {value: gain(name, value) for value in space.features[name]}
            better = [value for value in gains if gains[value] > gains[run[name]]]
            candidates = ({**run, name: value} for value in sorted(better, key=gains.__getitem__, reverse=True))
            run = next((each for each in candidates if not why_not(each)), run)
    return run
