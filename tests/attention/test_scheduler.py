"""The scheduler, on the host."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcp import Costs, Scheduler


def assert_is_sound(scheduler, lengths):
    schedule, devices, slots = scheduler.plan(lengths), scheduler.devices, scheduler.tokens_per_device
    document = np.repeat(np.arange(len(lengths)), lengths)
    position = np.arange(len(document)) - np.repeat(np.cumsum(lengths) - lengths, lengths).astype(int)
    found = np.full((len(document), 2), -1)
    for number, microbatch in enumerate(schedule):
        assert microbatch.places.shape == (1, devices * slots)
        (slot,) = np.nonzero(microbatch.places[0] >= 0)
        places = microbatch.places[0, slot]
        assert len(set(places)) == len(places) > (number < len(schedule) - 1) * devices * slots / 2
        assert (found[places] == -1).all()
        np.testing.assert_array_equal(microbatch.positions[0, slot], position[places])
        found[places] = np.transpose([np.full_like(slot, number), slot // slots])

    assert [group is None for group in schedule.groups] == [length == 0 for length in lengths]
    number, first, size = np.reshape([schedule.groups[each] for each in document], (-1, 3)).astype(int).T
    assert ((size & size - 1 == 0) & (first % size == 0) & (first + size <= devices)).all()
    assert (size >= max(scheduler.min_group, scheduler.ulysses_size)).all()
    assert ((found[:, 0] == number) & (first <= found[:, 1]) & (found[:, 1] < first + size)).all()
    assert schedule.padding * len(schedule) * devices * slots == pytest.approx(
        len(schedule) * devices * slots - sum(lengths)
    )
    return schedule


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(0, 5), st.integers(1, 40))
def test_each_token_is_placed_once_in_an_aligned_group_within_the_budget(data, power, slots):
    sizes, most = st.sampled_from([1, 1, *(2**each for each in range(power + 1))]), 2**power * slots
    costs = Costs(
        tile=data.draw(st.sampled_from([0, 4, 128])),
        windows=data.draw(st.sampled_from([(None,), (3, None), (5,)])),
        attention_rate=data.draw(st.sampled_from([1e9, 1e14])),
        devices_per_host=data.draw(st.integers(1, 8)),
    )
    scheduler = Scheduler(2**power, slots, min_group=data.draw(sizes), ulysses_size=data.draw(sizes), costs=costs)
    assert_is_sound(scheduler, data.draw(st.lists(st.integers(0, most) | st.integers(0, min(most, 9)), max_size=60)))


@pytest.mark.parametrize(
    ("lengths", "microbatches", "sizes"),
    [
        ([], 0, set()),
        ([2], 1, {1}),
        ([1024] * 16, 2, {1}),
        ([2048] * 4, 1, {2}),
        ([2] * 8192, 2, {1}),
        ([8192], 1, {8}),
    ],
    ids=["none", "one tiny", "equal", "equal and long", "thousands of two tokens", "the whole pool"],
)
def test_plain_steps_get_the_plain_plan(lengths, microbatches, sizes):
    schedule = assert_is_sound(Scheduler(8, 1024), lengths)
    assert (len(schedule), {group.size for group in schedule.groups}) == (microbatches, sizes)


def test_documents_that_pack_badly_in_the_least_bins_get_larger_ones():
    assert len(Scheduler(8, 8192).plan([5000] * 100)) == 8


def test_a_window_makes_a_long_document_cheap():
    """Beside short ones it then needs no more devices than hold it."""
    lengths = [32_768, *[512] * 192]
    sizes = [
        Scheduler(8, 16_384, costs=Costs(windows=(window,) * 32)).plan(lengths).groups[0].size for window in (None, 256)
    ]
    assert sizes == [8, 2]


def test_slow_links_keep_groups_small():
    lengths = [16_384, *[512] * 224]
    costs = Costs(), Costs(bandwidth_inside=1e9)
    assert [Scheduler(8, 16_384, costs=each).plan(lengths).groups[0].size > 1 for each in costs] == [True, False]


def test_fitting_shrinks_the_slots_until_the_last_microbatch_is_nearly_full():
    rng = np.random.default_rng(0)
    steps = [np.diff([0, *np.sort(rng.integers(0, 80_000, 60)), 80_000]) for _ in range(3)]
    budget = Scheduler(8, 8192)
    assert budget.plan(steps[0]).padding > 0.3
    assert budget.fitted(steps, 16_384).plan(steps[0]).padding < 0.05
    assert budget.fitted(steps, 65_536).tokens_per_device == 8192


def test_another_process_makes_the_same_plan():
    code = "print(jaxcp.Scheduler(16, 512).plan([n * n % 3001 for n in range(90)]).groups)"
    other = subprocess.run([sys.executable, "-c", f"import jaxcp; {code}"], capture_output=True, text=True, check=True)
    assert other.stdout.strip() == str(Scheduler(16, 512).plan([n * n % 3001 for n in range(90)]).groups)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scheduler(6, 8), "devices=6 must be a power of two.*use 4"),
        (lambda: Scheduler(4, 8, min_group=8), "min_group=8 must be a power of two up to 4"),
        (lambda: Scheduler(4, 0.5), "tokens_per_device=0.5 must be a whole number"),
        (lambda: Scheduler(4, 2**30), "overflows int32"),
        (lambda: Scheduler(4, 8).plan([5, 33]), "33 tokens does not fit .* use at least 9"),
        (lambda: Scheduler(4, 8).plan([5, -1]), "lengths holds -1"),
        (lambda: Scheduler(4, 8).plan([[1, 2]]), "one per document"),
        (lambda: Scheduler(4, 8).plan([2**40]), "plan fewer at a time"),
        (lambda: Scheduler(4, 8).fitted([[]], 8), "has no tokens"),
        (lambda: Scheduler(4, 8).plan([20])[0].take(np.zeros((1, 20))), "with no batch axis"),
        (lambda: Scheduler(4, 8).plan([20])[0].take(np.zeros(20, "uint16"), -1), "does not fit uint16"),
        (lambda: Scheduler(4, 8).fitted([3, 4], 8), r"pass \[lengths\]"),
        (lambda: Costs(devices_per_host=8.0), "must be a whole number"),
        (lambda: Costs(linear_rate=0), "linear_rate=0 must be"),
        (lambda: Costs(dim=(64, 128)), "dim has 2 entries, but windows has 32"),
        (lambda: Costs(windows=()), "an entry for each layer"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
