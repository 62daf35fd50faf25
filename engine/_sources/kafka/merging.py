"""Merges partitions. The next message is the queue head with the lowest timestamp, or at a tie the lowest partition.

That order equals a sort by each partition's running maximum of timestamps, so many messages are sorted at once.
A reader that starts in the middle continues in the same order.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import empty_batch, one_batch
from engine._sources.kafka.fetching import MESSAGES, TIMESTAMP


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


def merged(queues: Iterable[tuple[int, PartitionQueue]]) -> tuple[pa.RecordBatch, int]:
    """Merge non-empty queues until one is empty. Return the messages, and that queue's partition."""
    listed = sorted(queues, key=lambda each: each[0])
    limit, emptied = min((queue.highest, partition) for partition, queue in listed)
    taken = [part for partition, queue in listed for part in queue.take_below(limit + (partition <= emptied))]
    if len(taken) == 1:
        return taken[0][0], emptied
    order = np.argsort(np.concatenate([highest for _, highest in taken]), kind="stable")
    return joined([messages for messages, _ in taken]).take(int64_array(order)), emptied


def joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return one_batch(batches) if batches else empty_batch(MESSAGES)
