"""Gathers the messages of a reader into batches."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from engine._sources.contract import BATCH_BYTES, SourceEvents
from engine._sources.kafka.fetching import VALUE, value_starts
from engine._sources.kafka.merging import joined

BATCH_MESSAGES = 1 << 16


class Messages(NamedTuple):
    batch: pa.RecordBatch
    news: SourceEvents | None


def batched(
    items: Iterable[pa.RecordBatch | SourceEvents], *, is_prompt: bool, reports_ends: bool
) -> Iterator[Messages]:
    """Gather messages into batches, whose boundaries depend on the messages alone.

    With `is_prompt`, a batch also ends whenever no more messages are ready.
    """
    held, rows, nbytes, ended = list[pa.RecordBatch](), 0, 0, list[int]()

    def take() -> Messages:
        nonlocal held, rows, nbytes, ended
        messages = Messages(joined(held), SourceEvents(ended=sorted(ended)) if ended else None)
        held, rows, nbytes, ended = [], 0, 0, []
        return messages

    for item in items:
        if not isinstance(item, SourceEvents):
            rest = item
            while len(rest):
                starts = value_starts(rest[VALUE])
                count = min(
                    int(starts.searchsorted(starts[0] + BATCH_BYTES - nbytes)), BATCH_MESSAGES - rows, len(rest)
                )
                held.append(rest[:count])
                rest, rows, nbytes = rest[count:], rows + count, nbytes + int(starts[count] - starts[0])
                if rows >= BATCH_MESSAGES or nbytes >= BATCH_BYTES:
                    yield take()
        elif reports_ends if item.ended else is_prompt:
            if rows:
                yield take()
            ended += item.ended
            if not item.ended:
                yield Messages(joined([]), item)
    if rows:
        yield take()
