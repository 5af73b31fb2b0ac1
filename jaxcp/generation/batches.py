"""Sorts a call's prompts into batches. Every process finds the same ones.

A batch holds prompts of similar lengths, each in a row. Its number of rows on a device is a power of two, so that few
shapes are compiled.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcp.generation.layout import GenerationLayout, Shape
from jaxcp.generation.memory import GenerationMemory
from jaxcp.generation.request import PromptError

_SHARE_OF_MEMORY = 0.8  # that a batch of several rows may take, by the estimate
_WORTH_SPLITTING = 2048  # tokens of a prompt for each device
# A step of decoding is bound by memory, and takes about as long as prefill takes for this many tokens.
_TOKENS_IN_A_STEP = {"cpu": 8}
_TOKENS_IN_AN_ACCELERATORS_STEP = 256


class Row(NamedTuple):
    """A text to go on with: a prompt, and after a change of RoPE also the part of one answer that is drawn already."""

    tokens: np.ndarray
    prompt: int  # its index in the call
    samples: range  # their numbers
    drawn: int
    limit: int  # how many tokens to draw now


class RowBatch(NamedTuple):
    shape: Shape
    rows: Sequence[Row]


def fitted_layout(layout: GenerationLayout, rows: Sequence[Row], free_bytes: float) -> GenerationLayout:
    """Lets the row axes split the sequence too, as far as a long prompt needs them or would leave them idle.

    It refuses a prompt that fits in no such layout.
    """
    longest = max(rows, key=lambda row: len(row.tokens))
    length = len(longest.tokens)
    while True:
        shape = layout.shape(1, length, len(longest.samples), max(row.limit for row in rows))
        memory = GenerationMemory.of(layout, shape)
        is_idle = 2 * len(rows) <= layout.row_devices and length >= 2 * _WORTH_SPLITTING * layout.devices
        if not layout.row_axes or not (is_idle or sum(memory) > free_bytes):
            break
        layout = layout.widened()
    if memory.least > free_bytes:
        raise PromptError(longest.prompt, _does_not_fit(longest, memory, free_bytes))
    return layout


def _does_not_fit(row: Row, memory: GenerationMemory, free_bytes: float) -> str:
    weights, prompts, answers, free = (f"{x / 2**30:,.2f} GiB" for x in (*memory[:3], free_bytes))
    return (
        f"has {len(row.tokens):,} tokens, and does not fit: each device has {free} free, but needs {prompts} for the "
        f"prompt's cache, {answers} for that of the answers and {weights} for the weights that decoding reads; use "
        "more devices, bfloat16, a shorter prompt, or lower samples or max_new_tokens."
    )


def in_batches(layout: GenerationLayout, rows: Sequence[Row], free_bytes: float) -> Iterator[RowBatch]:
    """All rows have the same number of samples. A batch grows while it fits, and while its padding costs little."""
    waiting = sorted(rows, key=lambda row: -len(row.tokens))
    samples = len(waiting[0].samples)
    new_tokens = max(row.limit for row in rows)
    step = _TOKENS_IN_A_STEP.get(layout.device.platform, _TOKENS_IN_AN_ACCELERATORS_STEP)
    cost_of_a_batch = layout.row_devices * new_tokens * step

    def shape_of(count: int, first: Row) -> Shape:
        return layout.shape(count, len(first.tokens), samples, new_tokens)

    def is_worthwhile(shape: Shape) -> bool:
        needed = sum(shape_of(1, row).length for row in waiting[: shape.rows])
        has_little_padding = shape.rows * shape.length - needed <= max(cost_of_a_batch, needed / 4)
        return has_little_padding and sum(GenerationMemory.of(layout, shape)) <= _SHARE_OF_MEMORY * free_bytes

    while waiting:
        shape = shape_of(1, waiting[0])
        while shape.rows < len(waiting) and is_worthwhile(larger := shape._replace(rows=2 * shape.rows)):
            shape = larger
        yield RowBatch(shape, waiting[: shape.rows])
        waiting = waiting[shape.rows :]
