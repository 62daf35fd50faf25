"""One reading of a topic: fetches within a bound on memory, merges, and notices what would lose a message."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from time import monotonic, monotonic_ns, sleep
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, numbers_of
from engine._errors import AFRESH, InputError, warn
from engine._sources.contract import OFFSET, PARTITION, News, Waiting
from engine._sources.kafka.client import TIMESTAMP, Client, Extent, Polled, Unreachable
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.merging import PartitionQueue, merged

QUEUED_BYTES = 256 << 20
"""Past this, the partitions that are furthest ahead are not fetched."""
CHECK_SECONDS, REMINDER_SECONDS = 3.0, 60.0
GIVE_UP_SECONDS = 600.0
"""For a reading that has an end."""


class Mark(NamedTuple):
    """Where a partition is to be read from."""

    offset: int
    last: tuple[int, int] | None = None
    """The offset and the timestamp of the message before. A topic that was made again has another one there."""


@dataclass
class _Fetch:
    mark: Mark
    """After what has been queued."""
    end: int | None
    given: int
    """The offset after those that have left the queue."""
    reached: int = -1
    """The offset that the consumer has come to. It starts at the message before the mark, so as to compare it."""
    high: int = 0
    is_assigned: bool = False
    is_caught_up: bool = False
    queue: PartitionQueue = field(default_factory=PartitionQueue)

    @property
    def is_done(self) -> bool:
        return self.end is not None and self.reached >= self.end


class TopicReading:
    def __init__(
        self, kafka: Kafka, marks: Mapping[int, Mark], ends: Mapping[int, int] | None, with_keys: bool
    ) -> None:
        """Without `ends`, it follows the topic."""
        self._kafka, self._follows, self._with_keys = kafka, ends is None, with_keys
        self._fetches = {
            partition: _Fetch(mark, None if ends is None else ends[partition], mark.offset)
            for partition, mark in marks.items()
        }
        self._extents: Mapping[int, Extent] = {}
        self._checked = -CHECK_SECONDS
        self._away_since: float | None = None
        self._reminders = 0

    @property
    def lag(self) -> dict[int, int]:
        fetches = self._fetches.items()
        return {number: max((each.high if each.end is None else each.end) - each.given, 0) for number, each in fetches}

    @property
    def _is_caught_up(self) -> bool:
        return all(each.is_caught_up for each in self._fetches.values())

    def __iter__(self) -> Iterator[pa.RecordBatch | News]:
        """Empty news says only that no more is at hand."""
        waiting = Waiting()
        with closing(Client(self._kafka, len(self._fetches))) as client:
            self._check(client)
            yield News(ended=[number for number, each in self._fetches.items() if each.end == each.mark.offset])
            while not all(each.is_done and not each.queue.parts for each in self._fetches.values()):
                is_due = (
                    client.is_in_doubt or self._away_since is not None or monotonic() - self._checked > CHECK_SECONDS
                )
                if is_due and (begun := self._check(client)):
                    yield News(begun=begun)
                if self._away_since is not None:
                    waiting.interrupt()
                    sleep(0.1)
                    yield News()
                    continue
                self._assign(client)
                was_caught_up, began = self._is_caught_up, monotonic_ns()
                polled = client.poll(with_keys=self._with_keys)
                if was_caught_up and len(polled.messages) and not polled.is_full:
                    yield News(waited=monotonic_ns() - began)
                ended = self._take_in(client, polled)
                yield from [News(ended=ended)] if ended else ()
                yield from self._in_order()
                if len(polled.messages) or client.is_in_doubt:
                    waiting.interrupt()
                if self._is_caught_up:
                    passed = {number: each.given for number, each in self._fetches.items()}
                    yield News(waited=waiting.goes_on(), passed=passed)
                elif not (polled.is_full if self._follows else len(polled.messages)):
                    yield News()

    def _in_order(self) -> Iterator[pa.RecordBatch | News]:
        """A partition that has nothing queued may yet have the next message, unless it is done or has caught up."""
        fetches = self._fetches
        while all(each.queue.parts or each.is_done or each.is_caught_up for each in fetches.values()):
            queues = [(number, each.queue) for number, each in fetches.items() if each.queue.parts]
            if not queues:
                break
            messages, dry = merged(queues)
            for number, queue in queues:
                fetches[number].given = (
                    queue.parts[0][0][OFFSET][0].as_py() if queue.parts else fetches[number].mark.offset
                )
            yield messages
            yield from [News(ended=[dry])] if fetches[dry].is_done else ()

    def _take_in(self, client: Client, polled: Polled) -> list[int]:
        """Gives the partitions that have turned out to have no more, and have none queued."""
        wanting = [number for number, each in self._fetches.items() if each.end not in (None, each.mark.offset)]
        partitions = numbers_of(polled.messages[PARTITION], np.int32)
        order, counts = int64_array(np.argsort(partitions, kind="stable")), np.bincount(partitions)
        for number, (count, stop) in enumerate(zip(counts.tolist(), counts.cumsum().tolist(), strict=True)):
            if count and self._fetches[number].is_assigned:
                self._queue(number, polled.messages.take(order[stop - count : stop]))
                if self._follows:  # Under a steady trickle, no fetch comes back empty to say so.
                    fetch, high = self._fetches[number], client.last_known_high(number)
                    fetch.high, fetch.is_caught_up = max(fetch.high, high), 0 <= high <= fetch.reached
        for number, offset in polled.ends.items():
            if (fetch := self._fetches[number]).is_assigned and offset >= fetch.reached:
                fetch.reached, fetch.is_caught_up = offset, self._follows
        for fetch in self._fetches.values():
            # Transactions and compaction leave offsets that no message has.
            passed = fetch.reached if fetch.end is None else min(fetch.reached, fetch.end)
            fetch.mark, fetch.high = fetch.mark._replace(offset=max(fetch.mark.offset, passed)), max(fetch.high, passed)
            fetch.given = fetch.given if fetch.queue.parts else fetch.mark.offset
        return [number for number in wanting if self._fetches[number].is_done and not self._fetches[number].queue.parts]

    def _queue(self, number: int, messages: pa.RecordBatch) -> None:
        fetch = self._fetches[number]
        offsets, times = (numbers_of(messages[name], np.int64) for name in (OFFSET, TIMESTAMP))
        if (last := fetch.mark.last) is not None and offsets[0] == last[0] and times[0] != last[1]:
            raise self._made_again(f"the message at offset {last[0]:,} of its partition {number} is another one")
        # After a restart the consumer goes back, and what it fetched before that may still come.
        is_new = offsets > np.maximum.accumulate(np.concatenate([[fetch.mark.offset - 1], offsets[:-1]]))
        kept = np.flatnonzero(is_new if fetch.end is None else is_new & (offsets < fetch.end))
        fetch.reached, fetch.is_caught_up = int(offsets[-1]) + 1, False
        if len(kept):
            fetch.queue.add(messages if len(kept) == len(messages) else messages.take(kept))
            fetch.mark = Mark(int(offsets[kept[-1]]) + 1, (int(offsets[kept[-1]]), int(times[kept[-1]])))

    def _assign(self, client: Client) -> None:
        """To go on from a stated offset is surer than to pause and resume."""
        fetches, share = self._fetches, QUEUED_BYTES // len(self._fetches)
        is_full = sum(each.queue.nbytes for each in fetches.values()) > QUEUED_BYTES
        stopped, started = [], {}
        for number, each in fetches.items():
            if each.is_assigned and (each.is_done or (is_full and each.queue.nbytes > share)):
                each.is_assigned = each.is_caught_up = False
                stopped.append(number)
            elif not (each.is_assigned or each.is_done) and each.queue.nbytes <= share // 2:
                before = each.mark.last
                each.reached = before[0] if before and before[0] >= self._extents[number].low else each.mark.offset
                if not each.is_done:
                    each.is_assigned, started[number] = True, each.reached
        client.unassign(stopped)
        client.assign(started)

    def _check(self, client: Client) -> list[int]:
        """Gives the partitions that are new."""
        needs_restart = client.is_in_doubt or self._away_since is not None
        try:
            self._extents = extents = client.extents()
        except Unreachable as cause:
            self._note_absence(cause)
            return []
        self._checked, self._away_since, self._reminders = monotonic(), None, 0
        begun = sorted(extents.keys() - self._fetches.keys()) if self._follows else []
        self._fetches |= {number: _Fetch(Mark(0), None, 0) for number in begun}
        for number, fetch in self._fetches.items():
            if number not in extents:
                raise self._made_again(f"it has no partition {number}")
            (low, fetch.high), offset = extents[number], fetch.mark.offset
            if fetch.high < max(offset, fetch.end or 0) and (needs_restart or not fetch.is_assigned):
                raise self._made_again(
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

    def _note_absence(self, cause: Unreachable) -> None:
        self._away_since = self._away_since or monotonic()
        seconds, servers = monotonic() - self._away_since, self._kafka.servers
        if seconds > GIVE_UP_SECONDS and not self._follows:
            raise InputError(f"No broker has answered at {servers} for {seconds:.0f} s: {cause}. Call again later.")
        if seconds >= self._reminders * REMINDER_SECONDS:
            self._reminders += 1
            warn(f"The brokers at {servers} do not answer ({cause}). Trying again; nothing is lost.", again=True)

    def _made_again(self, sign: str) -> InputError:
        return InputError(
            f"The topic {self._kafka.topic!r} is not the one that was being read: {sign}. It has been deleted and made "
            f"again, or cut back. With a checkpoint, {AFRESH}."
        )
