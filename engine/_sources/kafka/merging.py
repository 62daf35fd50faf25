"""Merges partitions. The next message is the queue head with the lowest timestamp, or at a tie the lowest partition.

That order equals a sort by each partition's running maximum of timestamps, so many messages are sorted at once.
A reader that starts in the middle continues in the same order.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, bitmap_of, int64_array, nulls_of, numbers_of, validity
from engine._arrow.rows import empty_batch, join_batches, one_batch
from engine._arrow.types import Array
from engine._sources.contract import OFFSET, PARTITION
from engine._sources.kafka.collecting import gather_bytes
from engine._sources.kafka.fetching import KEY, MESSAGES, TIMESTAMP, VALUE, value_starts

_MESSAGES_AT_ONCE = 1 << 14


@dataclass
class PartitionQueue:
    """The messages of one partition that have been fetched, and not yet merged."""

    parts: list[tuple[pa.RecordBatch, Int64s]] = field(default_factory=list)
    """Each batch comes with the running maximum of its timestamps."""
    nbytes: int = 0
    """A part counts in full until its last message is taken, since a slice keeps all of it in memory."""

    def add(self, messages: pa.RecordBatch) -> None:
        highest = np.maximum.accumulate(numbers_of(messages[TIMESTAMP], np.int64))
        self.parts.append((messages, np.maximum(highest, self.highest) if self.parts else highest))
        self.nbytes += messages.get_total_buffer_size()

    @property
    def highest(self) -> int:
        return int(self.parts[-1][1][-1])

    def take_below(self, limit: int) -> list[tuple[pa.RecordBatch, Int64s]]:
        taken = []
        while self.parts and self.parts[0][1][0] < limit:
            messages, highest = self.parts.pop(0)
            count = int(highest.searchsorted(limit))
            taken.append((messages.slice(0, count), highest[:count]))
            if count < len(messages):
                self.parts.insert(0, (messages.slice(count), highest[count:]))
            else:
                self.nbytes -= messages.get_total_buffer_size()
        return taken


def merged(queues: Iterable[tuple[int, PartitionQueue]]) -> tuple[Iterator[pa.RecordBatch], int]:
    """Merge non-empty queues until one is empty. Return the messages, and that queue's partition."""
    listed = sorted(queues, key=lambda each: each[0])
    limit, emptied = min((queue.highest, partition) for partition, queue in listed)
    taken = [part for partition, queue in listed for part in queue.take_below(limit + (partition <= emptied))]
    if len(taken) == 1:
        return iter([taken[0][0]]), emptied
    order = np.argsort(np.concatenate([highest for _, highest in taken]), kind="stable")
    return _in_order([messages for messages, _ in taken], order), emptied


def _in_order(parts: list[pa.RecordBatch], order: Int64s) -> Iterator[pa.RecordBatch]:
    """Copy the keys and values straight from the parts, a few at a time, so that the copies reuse their memory."""
    numbers = join_batches([each.select([PARTITION, OFFSET, TIMESTAMP]) for each in parts])
    keys, values = (_gatherer([each[name] for each in parts]) for name in (KEY, VALUE))
    for start in range(0, len(order), _MESSAGES_AT_ONCE):
        rows = order[start : start + _MESSAGES_AT_ONCE]
        columns = [*numbers.take(int64_array(rows)).columns, keys(rows), values(rows)]
        yield pa.RecordBatch.from_arrays(columns, schema=MESSAGES)


def _gatherer(parts: list[Any]) -> Callable[[Int64s], Array]:
    """Return a `take` from these binary arrays, end to end. The caller must keep them alive while it is used."""
    if all(each.null_count == len(each) for each in parts):
        return lambda rows: nulls_of(len(rows), pa.large_binary())
    starts = list(map(value_starts, parts))
    bases = (data.address if (data := each.buffers()[2]) is not None else 0 for each in parts)
    addresses = np.concatenate([own[:-1] + base for own, base in zip(starts, bases, strict=True)])
    sizes = np.concatenate([own[1:] - own[:-1] for own in starts])
    is_valid = np.concatenate(list(map(validity, parts))) if any(each.null_count for each in parts) else None

    def take(rows: Int64s) -> Array:
        bitmap = None if is_valid is None else bitmap_of(is_valid[rows])
        return pa.Array.from_buffers(pa.large_binary(), len(rows), [bitmap, *gather_bytes(addresses, sizes, rows)])

    return take


def joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return one_batch(batches) if batches else empty_batch(MESSAGES)
