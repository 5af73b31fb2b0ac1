"""Describes a dataset: `jaxcp data show` prints a step's batch, and `jaxcp data stats` the documents' lengths."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from jaxcp._errors import InputError
from jaxcp.data.batches import Rows
from jaxcp.data.dataset import Dataset, Part
from jaxcp.data.prompt_set import PromptSet
from jaxcp.hf.tokenizer import Tokenizer

_ESCAPES = str.maketrans({"⟦": "\\u27e6", "⟧": "\\u27e7"})
_LONGEST_CHARACTER = 4  # a UTF-8 character has at most this many bytes, and so at most this many tokens


def show(dataset: Dataset, seed: int, step: int) -> Iterator[str]:
    """Yields the lines. Each line of a user's text starts with a bar, so that it cannot be mistaken for a boundary.

    A document that shares a prefix is indented under the text that it branches from.
    """
    if step <= dataset.start.step:
        raise InputError(
            f"the run took up this data after step {dataset.start.step}, so --step={step} had another batch; choose a "
            "later step, or set output_dir to a new folder."
        )
    if dataset.start.other_steps:
        yield "note: some steps were made from records in memory, so this holds only after the newest checkpoint."
    if isinstance(dataset, PromptSet):
        yield from _prompts(dataset, seed, step)
        return
    batches = dataset.batches(seed)
    yield f"step {step}; targets are in ⟦ ⟧"
    for index in range(batches.size):
        source, row = batches.locate(step, index)
        yield from ("", f"== row {index + 1} of {batches.size}")
        yield from _row(dataset.training[source], row, dataset.tokenizer)


def _prompts(prompts: PromptSet, seed: int, step: int) -> Iterator[str]:
    questions, _ = prompts.round_of(step, seed, prompts.start)
    yield f"step {step}; its round samples answers to these prompts"
    for question in questions:
        yield from ("", f"-- {question.origin}: {len(question.ids):,} tokens")
        text = _marked(question.ids, np.zeros(len(question.ids), bool), prompts.tokenizer)
        yield from (f"| {line}" for line in text.split("\n"))


def _row(part: Part, row: int, tokenizer: Tokenizer) -> Iterator[str]:
    batch = part.rows[row]
    start = 0
    forks: list[int] = []  # the depths at which the present document's path branches
    for _, document, offset, length in zip(*part.rows.pieces_of(row), strict=True):
        shared = part.rows.shared[document]
        forks = [fork for fork in forks if fork < shared] + ([shared] if shared else [])
        indent = "    " * len(forks)
        role = (", chosen", ", rejected")[part.rows.samples[document] % 2] if part.rows.purpose.on_pairs else ""
        ids = batch.tokens[start : start + length]
        targets = batch.targets[start : start + length]
        is_target = np.append(False, targets >= 0)
        start += length
        note = ", and the next as a target" if is_target[-1] else ""
        extent = f"tokens {offset + 1:,} to {offset + length:,} of {part.rows.lengths[document]:,}{note}"
        branch = f"; it shares the {shared:,} before them with the text above" if shared else ""
        yield f"{indent}-- {part.origin(document)}{role}: {extent}{branch}"
        ids = np.append(ids, targets[-1:]) if is_target[-1] else ids
        yield from (f"{indent}| {line}" for line in _marked(ids, is_target[: len(ids)], tokenizer).split("\n"))
    if padding := len(batch.tokens) - start:
        yield f"-- padding: {padding:,}"


def _marked(ids: np.ndarray, is_target: np.ndarray, tokenizer: Tokenizer) -> str:
    can_decode = ids.max() < tokenizer.size
    changes = (np.flatnonzero(np.diff(is_target)) + 1).tolist()
    if can_decode:
        changes = [_between_characters(ids, change, tokenizer) for change in changes]
    parts = []
    before = 0
    for start, end in itertools.pairwise(sorted({0, *changes, len(ids)})):
        if can_decode:
            text = _decoded(ids[before:end], start - before, tokenizer)
        else:  # the records held the ids of another tokenizer
            text = "".join(f"<{token}>" for token in ids[start:end])
        parts.append(f"⟦{text}⟧" if is_target[start] else text)
        before = start
    return "".join(parts)


def _decoded(ids: np.ndarray, start: int, tokenizer: Tokenizer) -> str:
    """Decodes `ids[start:]`. Where ordinary tokens spell a special one, its first character is shown as an escape."""
    specials = (start + np.flatnonzero(np.isin(ids[start:], list(tokenizer.spelled_out)))).tolist()
    parts = []
    before = 0
    for first, last in itertools.pairwise(sorted({start, len(ids), *specials, *(index + 1 for index in specials)})):
        # The previous tokens are decoded too, since a decoder drops the space at the start of a text.
        text = tokenizer.decode(ids[before:last])[len(tokenizer.decode(ids[before:first])) :].translate(_ESCAPES)
        if int(ids[first]) not in tokenizer.spelled_out:
            for spelling in filter(text.__contains__, tokenizer.spelled_out.values()):
                text = text.replace(spelling, f"\\u{ord(spelling[0]):04x}{spelling[1:]}")
        parts.append(text)
        before = first
    return "".join(parts)


def _between_characters(ids: np.ndarray, at: int, tokenizer: Tokenizer) -> int:
    """Returns the first token index from `at` on that does not fall among the bytes of one character."""
    indices = range(at, min(at + _LONGEST_CHARACTER, len(ids)))

    def starts_a_character(index: int) -> bool:
        sizes = range(1, _LONGEST_CHARACTER + 1)
        return any(not tokenizer.decode(ids[index : index + size]).startswith("\ufffd") for size in sizes)

    return next(filter(starts_a_character, indices), at)


CONTEXTS = {"4K": 4096, "8K": 8192, "32K": 32_768}
_BAR = 40


def stats(dataset: Dataset) -> Iterator[str]:
    yield from dataset.describe()
    for prompts in dataset.prompts if isinstance(dataset, PromptSet) else ():
        yield from ("", prompts.listing.key, *histogram(prompts.lengths))
    for key, part in dataset.parts.items():
        yield from ("", key, *histogram(part.rows.lengths[part.rows.lengths > 0]), "", *_percentages(shares(part.rows)))
    if len(dataset.training) > 1:
        mix = shares(*(part.rows for part in dataset.training), weights=dataset.config.shares)
        yield from ("", "the mix", *_percentages(mix))


def histogram(lengths: np.ndarray) -> Iterator[str]:
    """The bars show shares of the tokens, since a few long documents may hold most of them."""
    powers = np.frexp(lengths - 1)[1]  # the exponent of the least power of two that holds each length
    documents = np.bincount(powers)
    tokens = np.bincount(powers, lengths) / lengths.sum()
    yield f"{'length up to':>14}{'documents':>13}{'of tokens':>11}"
    for power in range(powers.min(), len(documents)):
        bar = "#" * round(_BAR * tokens[power] / tokens.max())
        yield f"{2**power:14,}{documents[power]:13,}{tokens[power]:11.1%}  {bar}".rstrip()


def shares(*sources: Rows, weights: Sequence[float] = (1,)) -> dict[str, float]:
    """Returns the fractions for a mix of sources, in which each source counts as often as the mix repeats it."""

    def total(count: Callable[[Rows], float]) -> float:
        return sum(count(rows) * weight / len(rows) for rows, weight in zip(sources, weights, strict=True))

    read = total(lambda rows: rows.lengths.sum())
    in_rows = total(lambda rows: rows.pieces.length.sum())
    cut = total(lambda rows: (rows.lengths - rows.kept).sum() + rows.idle_tokens)
    parted = total(lambda rows: rows.pieces.length[rows.is_continued].sum())
    saved = total(lambda rows: rows.shared.sum())
    with_context = {name: total(partial(_with_context, context=context)) for name, context in CONTEXTS.items()}
    return {
        "of the rows is padding": 1 - in_rows / total(lambda rows: len(rows) * rows.seq_len),
        "of the tokens are cut: truncated, dropped or in rows with no target": cut / read,
        "of the tokens are split from their document's start": parted / read,
        **({"of the tokens are saved by sharing prefixes": saved / read} if saved else {}),
        "of the rows' tokens have a target": total(lambda rows: rows.targets) / in_rows,
        **{
            f"of the rows' tokens have more than {name} of their own document before them": count / in_rows
            for name, count in with_context.items()
        },
    }


def _with_context(rows: Rows, context: int) -> int:
    depths = rows.shared[rows.pieces.document] + rows.pieces.length - 1
    return np.clip(depths - context, 0, rows.pieces.length).sum()


def _percentages(fractions: dict[str, float]) -> Iterator[str]:
    return (f"{share:9.2%} {name}" for name, share in fractions.items())
