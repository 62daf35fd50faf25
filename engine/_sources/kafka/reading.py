"""Reads a topic once: fetches within a memory limit, merges the partitions, and fails if a message would be lost."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from time import monotonic, monotonic_ns, sleep
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, numbers_of
from engine._errors import AFRESH, InputError, warn
from engine._sources.contract import OFFSET, PARTITION, SourceEvents, Waiting
from engine._sources.kafka.client import TIMESTAMP, Client, Extent, Polled, Unreachable
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.merging import PartitionQueue, merged
from engine._sources.kafka.selection import Selection

QUEUED_BYTES = 256 << 20
"""Once this many bytes are queued, the partitions that are furthest ahead are not fetched."""
CHECK_SECONDS, REMINDER_SECONDS = 3.0, 60.0
GIVE_UP_SECONDS = 600.0
"""A reader that has an end waits this long for brokers that are down."""


class Position(NamedTuple):
    """The offset from which a partition is read next."""

    offset: int
    last: tuple[int, int] | None = None
    """The offset and the timestamp of the last message seen. A recreated topic has another timestamp there."""


@dataclass
class _Fetch:
    """The state of one partition."""

    position: Position
    """The position after the messages that have been queued."""
    end: int | None
    given: int
    """The offset after the messages that have left the queue."""
    reached: int = -1
    """The consumer's offset. The consumer starts at `position.last`, so that its timestamp can be compared."""
    high: int = 0
    is_assigned: bool = False
    is_caught_up: bool = False
    queue: PartitionQueue = field(default_factory=PartitionQueue)

    @property
    def is_done(self) -> bool:
        return self.end is not None and self.reached >= self.end


class TopicReader:
    def __init__(
        self,
        kafka: Kafka,
        starts: Mapping[int, Position],
        ends: Mapping[int, int] | None,
        selection: Selection,
        with_keys: bool,
    ) -> None:
        """Without `ends`, the reader follows the topic."""
        self._selection, self._selected = selection, 0
        self._kafka, self._follows, self._with_keys = kafka, ends is None, with_keys
        self._fetches = {
            partition: _Fetch(start, None if ends is None else ends[partition], start.offset)
            for partition, start in starts.items()
        }
        self._extents: Mapping[int, Extent] = {}
        self._checked = -CHECK_SECONDS
        self._down_since: float | None = None
        self._reminders = 0

    @property
    def lag(self) -> dict[int, int]:
        fetches = self._fetches.items()
        return {number: max((each.high if each.end is None else each.end) - each.given, 0) for number, each in fetches}

    @property
    def _is_caught_up(self) -> bool:
        return all(each.is_caught_up for each in self._fetches.values())

    def __iter__(self) -> Iterator[pa.RecordBatch | SourceEvents]:
        """Yield messages and news. Empty news means that no message is ready, and lets the run handle signals."""
        waiting = Waiting()
        with closing(Client(self._kafka, len(self._fetches))) as client:
            self._check(client)
            yield SourceEvents(
                ended=[number for number, each in self._fetches.items() if each.end == each.position.offset]
            )
            while not all(each.is_done and not each.queue.parts for each in self._fetches.values()):
                is_due = (
                    client.needs_check or self._down_since is not None or monotonic() - self._checked > CHECK_SECONDS
                )
                if is_due and (begun := self._check(client)):
                    yield SourceEvents(begun=begun)
                if self._down_since is not None:
                    waiting.interrupt()
                    sleep(0.1)
                    yield SourceEvents()
                    continue
                self._assign(client)
                was_caught_up, began = self._is_caught_up, monotonic_ns()
                polled = client.poll(with_keys=self._with_keys)
                if was_caught_up and len(polled.messages) and not polled.is_full:
                    yield SourceEvents(waited=monotonic_ns() - began)
                selected_before = self._selected
                if ended := self._queue_polled(client, polled):
                    yield SourceEvents(ended=ended)
                yield from self._in_order()
                if len(polled.messages) or client.needs_check:
                    waiting.interrupt()
                if self._is_caught_up:
                    passed = {number: each.given for number, each in self._fetches.items()}
                    yield SourceEvents(waited=waiting.goes_on(), passed=passed)
                elif self._selected == selected_before or (self._follows and not polled.is_full):
                    yield SourceEvents()

    def _in_order(self) -> Iterator[pa.RecordBatch | SourceEvents]:
        """Merge the queues until one is empty whose partition is neither done nor caught up, and so may be next."""
        fetches = self._fetches
        while all(each.queue.parts or each.is_done or each.is_caught_up for each in fetches.values()):
            queues = [(number, each.queue) for number, each in fetches.items() if each.queue.parts]
            if not queues:
                break
            messages, emptied = merged(queues)
            for number, queue in queues:
                fetches[number].given = (
                    queue.parts[0][0][OFFSET][0].as_py() if queue.parts else fetches[number].position.offset
                )
            yield messages
            if fetches[emptied].is_done:
                yield SourceEvents(ended=[emptied])

    def _queue_polled(self, client: Client, polled: Polled) -> list[int]:
        """Queue the messages, and return the partitions that have just reached their ends with empty queues."""
        unfinished = [number for number, each in self._fetches.items() if each.end not in (None, each.position.offset)]
        partitions = numbers_of(polled.messages[PARTITION], np.int32)
        order, counts = int64_array(np.argsort(partitions, kind="stable")), np.bincount(partitions)
        for number, (count, stop) in enumerate(zip(counts.tolist(), counts.cumsum().tolist(), strict=True)):
            if count and self._fetches[number].is_assigned:
                self._queue(number, polled.messages.take(order[stop - count : stop]))
                if self._follows:  # If messages keep coming, the consumer never reports the partition's end.
                    fetch, high = self._fetches[number], client.last_known_high(number)
                    fetch.high, fetch.is_caught_up = max(fetch.high, high), 0 <= high <= fetch.reached
        for number, offset in polled.ends.items():
            if (fetch := self._fetches[number]).is_assigned and offset >= fetch.reached:
                fetch.reached, fetch.is_caught_up = offset, self._follows
        for fetch in self._fetches.values():
            # Transactions and compaction leave offsets that no message has.
            passed = fetch.reached if fetch.end is None else min(fetch.reached, fetch.end)
            fetch.position, fetch.high = (
                fetch.position._replace(offset=max(fetch.position.offset, passed)),
                max(fetch.high, passed),
            )
            fetch.given = fetch.given if fetch.queue.parts else fetch.position.offset
        return [
            number for number in unfinished if self._fetches[number].is_done and not self._fetches[number].queue.parts
        ]

    def _queue(self, number: int, messages: pa.RecordBatch) -> None:
        fetch = self._fetches[number]
        offsets, times = (numbers_of(messages[name], np.int64) for name in (OFFSET, TIMESTAMP))
        if (last := fetch.position.last) is not None and offsets[0] == last[0] and times[0] != last[1]:
            raise self._recreated(f"the message at offset {last[0]:,} of its partition {number} is another one")
        # After a restart the consumer goes back, and what it fetched before that may still come.
        is_new = offsets > np.maximum.accumulate(np.concatenate([[fetch.position.offset - 1], offsets[:-1]]))
        new = np.flatnonzero(is_new if fetch.end is None else is_new & (offsets < fetch.end))
        fetch.reached, fetch.is_caught_up = int(offsets[-1]) + 1, False
        if len(new):
            fetch.position = Position(int(offsets[new[-1]]) + 1, (int(offsets[new[-1]]), int(times[new[-1]])))
        if len(kept := new[self._selection.selects(number, offsets[new], times[new])]):
            fetch.queue.add(messages if len(kept) == len(messages) else messages.take(kept))
            self._selected += len(kept)

    def _assign(self, client: Client) -> None:
        """Start and stop fetching partitions. Assigning an explicit offset is more reliable than pause and resume."""
        fetches, share = self._fetches, QUEUED_BYTES // len(self._fetches)
        is_full = sum(each.queue.nbytes for each in fetches.values()) > QUEUED_BYTES
        stopped, started = [], {}
        for number, each in fetches.items():
            if each.is_assigned and (each.is_done or (is_full and each.queue.nbytes > share)):
                each.is_assigned = each.is_caught_up = False
                stopped.append(number)
            elif not (each.is_assigned or each.is_done) and each.queue.nbytes <= share // 2:
                before = each.position.last
                each.reached = before[0] if before and before[0] >= self._extents[number].low else each.position.offset
                if not each.is_done:
                    each.is_assigned, started[number] = True, each.reached
        client.unassign(stopped)
        client.assign(started)

    def _check(self, client: Client) -> list[int]:
        """Check that no unread offset has disappeared, and return the partitions that are new."""
        needs_restart = client.needs_check or self._down_since is not None
        try:
            self._extents = extents = client.extents()
        except Unreachable as cause:
            self._note_brokers_down(cause)
            return []
        self._checked, self._down_since, self._reminders = monotonic(), None, 0
        begun = sorted(extents.keys() - self._fetches.keys()) if self._follows else []
        self._fetches |= {number: _Fetch(Position(0), None, 0) for number in begun}
        for number, fetch in self._fetches.items():
            if number not in extents:
                raise self._recreated(f"it has no partition {number}")
            (low, fetch.high), offset = extents[number], fetch.position.offset
            if fetch.high < max(offset, fetch.end or 0) and (needs_restart or not fetch.is_assigned):
                raise self._recreated(
                    f"its partition {number} ends at offset {fetch.high:,}, short of {max(offset, fetch.end or 0):,}"
                )
            # What the consumer has fetched already may be gone from the broker, and is not lost.
            if offset < low and offset != fetch.end and (needs_restart or not fetch.is_assigned):
                raise InputError(
                    f"The offsets {offset:,} to {low - 1:,} of partition {number} of the topic {self._kafka.topic!r} "
                    "were removed before they were read. Keep messages for longer, or run more often. To go on "
                    f"without them, give a later start or, with a checkpoint, {AFRESH}."
                )
        if needs_restart:
            client.unassign(number for number, each in self._fetches.items() if each.is_assigned)
            for fetch in self._fetches.values():
                fetch.is_assigned = fetch.is_caught_up = False
        return begun

    def _note_brokers_down(self, cause: Unreachable) -> None:
        self._down_since = self._down_since or monotonic()
        seconds, servers = monotonic() - self._down_since, self._kafka.servers
        if seconds > GIVE_UP_SECONDS and not self._follows:
            raise InputError(f"No broker has answered at {servers} for {seconds:.0f} s: {cause}. Call again later.")
        if seconds >= self._reminders * REMINDER_SECONDS:
            self._reminders += 1
            warn(f"The brokers at {servers} do not answer ({cause}). Trying again; nothing is lost.", again=True)

    def _recreated(self, sign: str) -> InputError:
        return InputError(
            f"The topic {self._kafka.topic!r} is not the one that was being read: {sign}. It has been deleted and made "
            f"again, or cut back. With a checkpoint, {AFRESH}."
        )
