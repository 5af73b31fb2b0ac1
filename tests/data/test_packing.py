"""Rows and batches are checked against plain Python."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxcp.data.batches import Batches, HeldOutBatches, Rows
from jaxcp.data.config import DataConfig, HeldOut
from jaxcp.data.corpus import Corpus
from jaxcp.data.inspection import histogram, shares
from jaxcp.data.packing import pack
from jaxcp.data.prefetch import Prefetch
from jaxcp.parallel.batch import Batch
from tests.data.helpers import dataset
from tests.training.helpers import make_stepper

seeded = settings(derandomize=True, deadline=None, database=None)


def rows_of(documents, seq_len, **options):
    return Rows(Corpus.of(documents), DataConfig(seq_len=seq_len, **options))


def rows_with_lengths(lengths, seq_len, **options):
    return rows_of([np.zeros(length, int) for length in lengths], seq_len, **options)


@settings(seeded, max_examples=300)
@given(
    st.lists(
        st.lists(st.sampled_from([True, True, False]), min_size=1, max_size=30).filter(any), min_size=1, max_size=8
    ),
    st.integers(2, 12),
    st.sampled_from(["best_fit", "concatenate"]),
    st.sampled_from(["split", "truncate", "drop"]),
    st.booleans(),
    st.integers(1, 4),
    st.integers(0, 2),
)
def test_an_epoch_yields_every_target_exactly_once(masks, seq_len, packing, long_documents, document_mask, size, epoch):
    # Token 100 d + i is the i-th of document d.
    documents = [
        [100 * d + i if is_target else ~(100 * d + i) for i, is_target in enumerate([False, *mask])]
        for d, mask in enumerate(masks)
    ]
    kept = {
        "split": documents,
        "truncate": [document[:seq_len] for document in documents],
        "drop": [document for document in documents if len(document) <= seq_len],
    }[long_documents]
    expected = [token for document in kept for token in document if token >= 0]
    rows = rows_of(documents, seq_len, packing=packing, long_documents=long_documents, document_mask=document_mask)
    assert rows.targets == len(expected)
    assume(expected)

    batches, seen, places = Batches([rows], [1], size, seed=3), [], range(epoch * len(rows), (epoch + 1) * len(rows))
    for place in places:
        tokens, targets, positions, segments = (x[place % size] for x in batches.read(place // size + 1)[:4])
        assert (targets >= 0).any()
        assert (targets == tokens + 1)[targets >= 0].all()
        seen += targets[targets >= 0].tolist()
        real = tokens[segments >= 0].tolist()
        groups = [list(group) for _, group in itertools.groupby(real, lambda token: document_mask and token // 100)]
        assert segments.tolist() == [i for i, group in enumerate(groups) for _ in group] + [-1] * (seq_len - len(real))
        assert positions[: len(real)].tolist() == [position for group in groups for position in range(len(group))]
        for d, group in itertools.groupby(real, lambda token: token // 100):
            if packing == "best_fit" and len(documents[d]) <= seq_len:
                assert len(list(group)) == len(documents[d])
    assert sorted(seen) == expected


@seeded
@given(st.lists(st.integers(1, 20), min_size=1, max_size=40), st.integers(20, 40))
def test_best_fit_fills_rows_as_the_textbook_does(lengths, seq_len):
    filled = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row in range(len(filled)) if filled[row] + length <= seq_len]
        if fitting:
            filled[max(fitting, key=filled.__getitem__)] += length
        else:
            filled.append(length)
    pieces = pack(np.array(lengths), seq_len, "best_fit")
    assert sorted(np.bincount(pieces.row, pieces.length)) == sorted(filled)


def test_concatenating_pads_only_the_last_row():
    rows = rows_of([[1, 2, 3], [4, 5, 6, 7], [8, 9, 10]], 4, packing="concatenate")
    assert [rows[row].tokens.tolist() for row in range(len(rows))] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]]
    assert rows[0].targets.tolist() == [2, 3, -1, 5]


def test_best_fit_pads_under_one_percent_of_the_standard_library():
    assert shares(dataset(seq_len=32_768).training[0].rows)["of the rows is padding"] < 0.01


@pytest.mark.parametrize(
    ("documents", "targets"),
    [([range(1, 9)], [2, 3, 4, 5, 6, 7, 8, -1]), ([[1, 2, 3], range(4, 9)], [2, 3, -1, 5, 6, 7, 8, -1])],
)
def test_targets_are_shifted_before_the_tokens_are_dealt_out(documents, targets):
    layout = make_stepper("data.seq_len=8", "parallel.context=2")[0].layout
    batch = layout.reorder(Batches([rows_of(documents, 8)], [1], 1, seed=0).read(1))
    assert batch.tokens.array.tolist() == [[1, 2, 7, 8, 3, 4, 5, 6]]
    assert batch.targets.array[0].tolist() == [targets[token - 1] for token in batch.tokens.array[0]]


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    rows = rows_of([range(240)], 4)

    def starts(seed, steps):
        return np.concatenate([Batches([rows], [1], 6, seed).read(step).tokens[:, 0] for step in steps]).tolist()

    first, second = starts(0, range(1, 11)), starts(0, range(11, 21))
    assert sorted(first) == sorted(second) == sorted(starts(0, range(10**9 + 1, 10**9 + 11))) == list(range(0, 240, 4))
    assert len({tuple(first), tuple(second), tuple(starts(1, range(1, 11)))}) == 3
    # Stored runs resume by this order, so no new version of jaxcp or of grain may change it.
    assert first[:6] == [72, 220, 200, 28, 80, 180]
    batches = Batches([rows], [1], 6, 0)
    with Prefetch(lambda step: Batch.stack(batches.row(step, row).whole() for row in (1, 4)), range(8, 11)) as ready:
        for at in (42, 48, 54):
            assert ready.take().tokens[:, 0].tolist() == first[at + 1 : at + 6 : 3]
            ready.top_up()


def test_sources_are_mixed_by_weight_and_each_goes_through_its_own_epochs():
    batches = Batches([rows_with_lengths([4] * 5, 4), rows_with_lengths([4] * 100, 4)], [0.75, 0.25], 4, seed=0)
    places = [batches.locate(step, index) for step in range(1, 101) for index in range(4)]
    assert Counter(places) == {(0, row): 60 for row in range(5)} | {(1, row): 1 for row in range(100)}
    assert Counter(source for source, _ in places[:8]) == {0: 6, 1: 2}


@pytest.mark.parametrize(("limit", "rows"), [(None, 5), (3, 3), (9, 5)])
def test_held_out_rows_count_once(limit, rows):
    batches = HeldOutBatches([rows_of([range(21)], 4)], 4, HeldOut(files="f", rows=limit))
    targets = np.array([batches.row(step, row).whole().targets for step in batches.steps for row in range(4)])
    assert len(set(targets[targets >= 0])) == (targets >= 0).sum() == 4 * rows


def test_the_shares_are_what_the_rows_hold():
    lengths = [20_000, 9000, 5000, 10]
    rows = rows_with_lengths(lengths, 16_384)
    positions = np.concatenate([row.positions[row.segment_ids >= 0] for row in map(rows.__getitem__, range(len(rows)))])
    contexts = [np.mean(positions > context) for context in (4096, 8192, 32_768)]
    total = sum(lengths)
    assert [*shares(rows).values()] == pytest.approx([1 - total / 49_152, 0, 3616 / total, 1 - 4 / total, *contexts])
    for fate, cut in [("truncate", 3616), ("drop", 20_000)]:
        assert [*shares(rows_with_lengths(lengths, 16_384, long_documents=fate)).values()][1] == pytest.approx(
            cut / total
        )
    half_full, full = rows_with_lengths([5], 10), rows_with_lengths([10] * 7, 10)
    assert shares(half_full, full, weights=[0.8, 0.2])["of the rows is padding"] == pytest.approx(0.4)


def test_the_histogram():
    assert [line.split() for line in histogram(np.array([3, 4, 9]))][1:] == [
        ["4", "2", "43.8%", "#" * 31],
        ["8", "0", "0.0%"],
        ["16", "1", "56.2%", "#" * 40],
    ]
