"""Names a strategy, or picks the one that sends the least."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, get_args

from jaxcp._arrays import divisors_of
from jaxcp.kernels.contract import Attended, Keys, Queries
from jaxcp.strategies.all_gather import all_gather
from jaxcp.strategies.dynamic import walk
from jaxcp.strategies.halo import Reach, halo
from jaxcp.strategies.job import Job
from jaxcp.strategies.ring import ring
from jaxcp.strategies.ulysses import share_of_heads, ulysses

StrategyName = Literal["auto", "ring", "all_gather", "ulysses", "hierarchical", "halo"]
LATENT_RING = "latent_ring"  # only for models whose keys and values come from a latent

# A byte between hosts counts as this many inside one: about NVLink's bandwidth over a network card's.
BETWEEN_HOSTS = 8


class Choice(NamedTuple):
    strategy: str
    ulysses_size: int | None = None  # for "hierarchical" and "dynamic"


@dataclass(frozen=True)
class Problem:
    """One row of attention, as one device of the sequence axis sees it."""

    devices: int
    devices_per_host: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    width: int  # dim + value_dim
    itemsize: int
    halo: Reach | str  # or why there is none
    needs_zigzag: bool  # tokens in natural order under a causal mask, which a ring or a gather must balance
    latent_width: int | None = None  # the values of a token, if keys may travel as a latent

    def group_size(self, choice: Choice) -> int:
        """The ring and Ulysses are the two ends of the hierarchical form."""
        return self.devices if choice.strategy == "ulysses" else choice.ulysses_size or 1

    def needs_balance(self, choice: Choice) -> bool:
        """Ulysses gives every device all tokens, and a halo gives every token the same work."""
        return choice.strategy != "halo" and self.group_size(choice) < self.devices

    def moves_to_zigzag(self, choice: Choice) -> bool:
        return self.needs_zigzag and self.needs_balance(choice)

    def cost(self, choice: Choice) -> float:
        """Values of K, V, Q and the output and their gradients that the busiest device sends, in weighted bytes."""
        far = BETWEEN_HOSTS if self.devices > self.devices_per_host else 1
        there_and_back = 2 * self.itemsize * self.width
        if choice.strategy == "halo" and isinstance(self.halo, Reach):
            before, after, chunks = self.halo
            return far * there_and_back * self.key_heads * chunks * (before + after)

        size = self.group_size(choice)
        share = share_of_heads(self.heads, self.key_heads, size)
        on_same_host = min(size, self.devices_per_host) if self._groups_align_with_hosts(size) else 1
        peers = (on_same_host - 1) + BETWEEN_HOSTS * (size - on_same_host)
        cost = peers * there_and_back * (self.queries * share.heads + self.keys * share.key_heads)
        of_key = self.latent_width if choice.strategy == LATENT_RING else None
        if hops := self.devices // size - 1:
            bytes_per_value = hops * (2 * self.itemsize + 4) + self.itemsize
            cost += far * bytes_per_value * self.keys * (of_key or self.width * size * share.key_heads)
        if self.moves_to_zigzag(choice):
            moved = self.queries * self.heads * self.width + self.keys * (of_key or self.key_heads * self.width)
            cost += far * 2 * self.itemsize * moved
        return cost

    def _groups_align_with_hosts(self, size: int) -> bool:
        return self.devices_per_host % size == 0 or size % self.devices_per_host == 0


def choose(strategy: str, ulysses_size: int | None, problem: Problem, within_host: bool = False) -> Choice:
    """`within_host` keeps an all-to-all inside one, unless it is asked for by name or size."""
    if strategy not in (*get_args(StrategyName), *[LATENT_RING] * bool(problem.latent_width)):
        raise ValueError(f"strategy={strategy!r} is unknown; use one of {', '.join(get_args(StrategyName))}.")
    sizes = divisors_of(problem.devices)
    if ulysses_size is not None:
        if strategy != "hierarchical":
            raise ValueError(
                f"ulysses_size={ulysses_size!r} has no effect with strategy={strategy!r}; "
                "use strategy='hierarchical', or leave it out."
            )
        if isinstance(ulysses_size, bool | float) or ulysses_size not in sizes:
            raise ValueError(
                f"ulysses_size={ulysses_size!r} does not divide the {problem.devices} devices of the sequence axis; "
                f"use {' or '.join(', '.join(map(str, sizes)).rsplit(', ', 1))}."
            )
        return Choice(strategy, int(ulysses_size))
    if strategy == "halo" and isinstance(problem.halo, str):
        raise ValueError(f"strategy='halo' {problem.halo}, or use strategy='auto'.")
    if strategy not in ("auto", "hierarchical"):
        return Choice(strategy)

    # A head of padding wastes compute, which the cost does not count.
    whole = [
        size for size in sizes if size * share_of_heads(problem.heads, problem.key_heads, size)[0] == problem.heads
    ]
    whole = [size for size in whole if not within_host or problem.devices_per_host % size == 0]
    if strategy == "hierarchical":
        return min((Choice(strategy, size) for size in whole), key=problem.cost)
    ends = {problem.devices: Choice("ulysses"), 1: Choice("ring")}
    candidates = [ends.get(size, Choice("hierarchical", size)) for size in whole]
    if isinstance(problem.halo, Reach):
        candidates.append(Choice("halo"))
    if problem.latent_width:
        candidates.append(Choice(LATENT_RING))
    return min(candidates, key=problem.cost)


def attend(choice: Choice, problem: Problem, job: Job, queries: Queries, keys: Keys) -> Attended:
    if problem.devices > 1 and choice.strategy == "all_gather":
        return all_gather(job, queries, keys)
    if problem.devices > 1 and choice.strategy == "halo" and isinstance(problem.halo, Reach):
        return halo(job, problem.halo, queries, keys)
    size = problem.group_size(choice)
    across_groups = walk if choice.strategy == "dynamic" and size < problem.devices else ring
    return ulysses(job, size, partial(across_groups, job, size), queries, keys)
