"""Reads a topic once: fetches within a memory limit, merges the partitions, and fails if a message would be lost."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from time import monotonic, monotonic_ns

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, numbers_of
from engine._errors import AFRESH, InputError, warn
from engine._sources.contract import OFFSET, SourceEvents, Waiting
from engine._sources.kafka.client import TopicMissing, Unreachable
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.fetching import POLL_SECONDS, TIMESTAMP, Fetcher, Polled
from engine._sources.kafka.inspecting import Inspector, Question, TopicState
from engine._sources.kafka.merging import PartitionQueue, merged
from engine._sources.kafka.spans import OffsetSpan, Position, warn_of_open_transaction
from engine._sources.kafka.watching import Doubt, TopicWatch, doubt_about, recreated

QUEUED_BYTES = 256 << 20
"""Once this many bytes are queued, the partitions that are furthest ahead are not fetched."""
REMINDER_SECONDS, _GRACE_SECONDS = 60.0, 1.5
GIVE_UP_SECONDS = 600.0
"""A reader that has an end waits this long for its next message."""


@dataclass
class _Fetch:
    """The state of one partition."""

    position: Position
    """The position after the messages that have been queued."""
    end: int | None
    reached: int = -1
    """The consumer's offset. The consumer starts at `position.last`, so that its timestamp can be compared."""
    last_queued: int = -1
    low: int = 0
    high: int = 0
    """The end of the log, with its open transactions."""
    committed_end: int = 0
    """The latest word on where the committed messages end. The reader of a followed topic keeps it."""
    blocked_since: float | None = None
    """Since when an open transaction has kept the reader at its position."""
    is_assigned: bool = False
    queue: PartitionQueue = field(default_factory=PartitionQueue)

    @property
    def is_done(self) -> bool:
        return self.end is not None and self.reached >= self.end

    @property
    def is_caught_up(self) -> bool:
        return self.end is None and self.is_assigned and self.reached >= self.committed_end

    @property
    def lag(self) -> int:
        given = self.queue.parts[0][0][OFFSET][0].as_py() if self.queue.parts else self.position.offset
        return max((self.high if self.end is None else self.end) - int(given), 0)

    def reach(self, offset: int) -> None:
        """Move past offsets that no message has, which transactions and compaction leave."""
        if offset > self.reached:
            self.reached, self.blocked_since = offset, None
            passed = offset if self.end is None else min(offset, self.end)
            self.position = self.position._replace(offset=max(self.position.offset, passed))


class TopicReader:
    def __init__(self, kafka: Kafka, span: OffsetSpan, *, with_keys: bool) -> None:
        self._kafka, self._span, self._follows, self._with_keys = kafka, span, span.ends is None, with_keys
        self._fetches = {
            partition: _Fetch(start, None if span.ends is None else span.ends[partition])
            for partition, start in span.starts.items()
        }
        self._inspector = Inspector(kafka)
        self._watch = TopicWatch(self._inspector, self._doubt_about, is_known=True)
        self._fetcher: Fetcher | None = None
        """There is no consumer at first, nor after one has stopped, until the brokers confirm the positions."""
        self._probe: Question[dict[int, int]] | None = None
        self._last_error: str | None = None
        self._stalled_seconds, self._next_reminder = 0.0, monotonic()
        self.count = 0
        """The number of messages that have been selected so far."""

    @property
    def lag(self) -> dict[int, int]:
        return {number: each.lag for number, each in self._fetches.items()}

    def past_gaps(self, offsets: Mapping[int, int]) -> dict[int, int]:
        """Return each partition's position if `offsets` is past all its queued messages, so that none lies between."""
        fetches = self._fetches.items()
        return {number: each.position.offset for number, each in fetches if offsets.get(number, 0) > each.last_queued}

    @property
    def _is_idle(self) -> bool:
        return self._watch.is_well and all(each.is_caught_up for each in self._fetches.values())

    def read(self) -> Generator[pa.RecordBatch | SourceEvents, None, None]:
        """Yield messages and news. Empty news means that no message is ready, and lets the run handle signals."""
        fetches, waiting = self._fetches, Waiting()
        yield SourceEvents(ended=[number for number, each in fetches.items() if each.end == each.position.offset])
        with closing(self._inspector):
            try:
                while not all(each.is_done and not each.queue.parts for each in fetches.values()):
                    yield from self._one_round(waiting)
            finally:
                self._stop_fetching()

    def _one_round(self, waiting: Waiting) -> Iterator[pa.RecordBatch | SourceEvents]:
        began = monotonic_ns()
        state = self._watch.new_state(POLL_SECONDS if self._fetcher is None else 0)
        if state is not None and (begun := self._accept(state)):
            yield SourceEvents(begun=begun)
        if self._fetcher is None:
            self._note_progress(False, began)
            waiting.interrupt()
            yield SourceEvents()
            return
        self._assign(self._fetcher)
        was_idle, count_before = self._is_idle, self.count
        polled = self._fetcher.poll()
        waited = monotonic_ns() - began
        ended = self._take_polled(self._fetcher, polled)
        self._note_progress(bool(polled.messages), began)
        if was_idle and polled.messages and not polled.is_full:
            yield SourceEvents(waited=waited)
        if ended:
            yield SourceEvents(ended=ended)
        yield from self._in_order()
        if polled.messages or not self._is_idle:
            waiting.interrupt()
        if self._is_idle:
            yield SourceEvents(waited=waiting.goes_on())
        elif self.count == count_before or (self._follows and not polled.is_full):
            yield SourceEvents()

    def _in_order(self) -> Iterator[pa.RecordBatch | SourceEvents]:
        """Merge the queues until one is empty whose partition may have the next message."""
        # While a leader does not answer, a partition that seems to have caught up may not have.
        fetches, knows_ends = self._fetches, self._watch.failure is None
        while all(each.queue.parts or each.is_done or (knows_ends and each.is_caught_up) for each in fetches.values()):
            queues = [(number, each.queue) for number, each in fetches.items() if each.queue.parts]
            if not queues:
                break
            messages, emptied = merged(queues)
            yield from messages
            if fetches[emptied].is_done:
                yield SourceEvents(ended=[emptied])

    def _take_polled(self, fetcher: Fetcher, polled: Polled) -> list[int]:
        """Queue the messages, and return the partitions that have just reached their ends with empty queues."""
        fetches = self._fetches
        unfinished = [number for number, each in fetches.items() if each.end not in (None, each.position.offset)]
        for number, messages in polled.messages.items():
            self._queue(number, messages)
        if self._follows:
            self._find_ends(fetcher, polled)
        for number, offset in polled.ends.items():
            if offset >= fetches[number].reached:
                fetches[number].reach(offset)
                fetches[number].committed_end = offset
        if polled.error is not None:
            self._last_error = polled.error
            self._watch.suspect()
        if polled.has_stopped:
            self._stop_fetching()
        return [number for number in unfinished if fetches[number].is_done and not fetches[number].queue.parts]

    def _find_ends(self, fetcher: Fetcher, polled: Polled) -> None:
        """Find out which partitions have caught up. While messages keep coming, the consumer reports no end."""
        fetches = self._fetches
        for number, fetch in fetches.items():
            if (high := fetcher.last_known_high(number)) >= 0:
                fetch.high = max(fetch.high, high)
                if number in polled.messages:
                    fetch.committed_end = high
        behind = [number for number, each in fetches.items() if each.is_assigned and each.reached < each.high]
        for number, offset in fetcher.positions(behind).items():
            fetches[number].reach(offset)
        # The high watermark counts open transactions, and only a broker can say where the first of those begins.
        if self._probe is not None:
            ends: dict[int, int] | None = {}
            if self._watch.is_confirmed:
                with suppress(Unreachable, TopicMissing):  # The watch deals with these.
                    ends = self._probe.answer()
            if ends is not None:
                self._probe = None
                for number, offset in ends.items():
                    fetches[number].committed_end = offset
        unsure = [number for number in polled.messages if fetches[number].reached < fetches[number].high]
        if unsure and self._probe is None and self._watch.is_confirmed and not polled.is_full:
            self._probe = self._inspector.ends(unsure)

    def _queue(self, number: int, messages: pa.RecordBatch) -> None:
        fetch = self._fetches[number]
        offsets, times = (numbers_of(messages[name], np.int64) for name in (OFFSET, TIMESTAMP))
        if (last := fetch.position.last) is not None and offsets[0] == last[0] and times[0] != last[1]:
            sign = f"the message at offset {last[0]:,} of its partition {number} is another one"
            raise recreated(self._kafka.topic, sign)
        # A partition that is assigned again goes back, and what was fetched before that may still come.
        is_new = offsets > np.maximum.accumulate(np.concatenate([[fetch.position.offset - 1], offsets[:-1]]))
        new = np.flatnonzero(is_new if fetch.end is None else is_new & (offsets < fetch.end))
        if len(new):
            fetch.position = Position(int(offsets[new[-1]]) + 1, (int(offsets[new[-1]]), int(times[new[-1]])))
        fetch.reach(int(offsets[-1]) + 1)
        if len(kept := new[self._span.selection.selects(number, offsets[new], times[new])]):
            fetch.queue.add(messages if len(kept) == len(messages) else messages.take(int64_array(kept)))
            fetch.last_queued = int(offsets[kept[-1]])
            self.count += len(kept)

    def _assign(self, fetcher: Fetcher) -> None:
        """Start and stop fetching partitions. Assigning an explicit offset is more reliable than pause and resume."""
        fetches, share = self._fetches, QUEUED_BYTES // len(self._fetches)
        is_full = sum(each.queue.nbytes for each in fetches.values()) > QUEUED_BYTES
        stopped, started = [], {}
        for number, each in fetches.items():
            if each.is_assigned and (each.is_done or (is_full and each.queue.nbytes > share)):
                each.is_assigned = False
                stopped.append(number)
            elif not (each.is_assigned or each.is_done) and each.queue.nbytes <= share // 2:
                before = each.position.last
                each.reached = before[0] if before and before[0] >= each.low else each.position.offset
                if not each.is_done:
                    each.is_assigned, started[number] = True, each.reached
        fetcher.unassign(stopped)
        fetcher.assign(started)

    def _stop_fetching(self) -> None:
        fetcher, self._fetcher, self._probe = self._fetcher, None, None
        for fetch in self._fetches.values():
            fetch.is_assigned = False
        if fetcher is not None:
            fetcher.close()

    def _doubt_about(self, state: TopicState) -> Doubt | None:
        # A partition that is being fetched may have moved on since the brokers answered.
        resting = {number: each for number, each in self._fetches.items() if not each.is_assigned}
        least_ends = {number: max(each.position.offset, each.end or 0) for number, each in resting.items()}
        return doubt_about(self._kafka.topic, state, self._span.topic_id, self._fetches, least_ends)

    def _accept(self, state: TopicState) -> list[int]:
        """Check that no unread offset has disappeared, and return the partitions that are new."""
        begun = sorted(state.extents.keys() - self._fetches.keys()) if self._follows else []
        if begun:
            self._fetches.update({number: _Fetch(Position(0), None) for number in begun})
            self._stop_fetching()  # The consumer's own metadata does not have them yet.
        for number, fetch in self._fetches.items():
            (fetch.low, fetch.committed_end), offset = state.extents[number], fetch.position.offset
            fetch.high = max(fetch.high, fetch.committed_end)
            # What the consumer has fetched already may be gone from the broker, and is not lost.
            if offset < fetch.low and offset != fetch.end and not fetch.is_assigned:
                raise InputError(
                    f"The offsets {offset:,} to {fetch.low - 1:,} of partition {number} of the topic "
                    f"{self._kafka.topic!r} were removed before they were read. Keep messages for longer, or run more "
                    f"often. To go on without them, give a later start or, with a checkpoint, {AFRESH}."
                )
            self._watch_transaction(number, fetch)
        if self._fetcher is None:
            self._fetcher = Fetcher(self._kafka, len(self._fetches), with_keys=self._with_keys)
        return begun

    def _watch_transaction(self, number: int, fetch: _Fetch) -> None:
        if not (fetch.is_caught_up and fetch.high > fetch.reached):
            fetch.blocked_since = None
        elif fetch.blocked_since is None:
            fetch.blocked_since = monotonic()
        elif monotonic() - fetch.blocked_since >= REMINDER_SECONDS:
            fetch.blocked_since = monotonic()
            warn_of_open_transaction(self._kafka.topic, number, fetch.reached, fetch.high)

    def _note_progress(self, has_messages: bool, round_began: int) -> None:
        """Warn while no message comes though some should. Time that the caller spends between rounds does not count."""
        failure, servers = self._watch.failure, self._kafka.servers
        if has_messages or self._is_idle:
            self._stalled_seconds, self._last_error = 0.0, None
            return
        seconds = self._stalled_seconds = self._stalled_seconds + (monotonic_ns() - round_began) / 1e9
        cause = failure or self._last_error or "they report no error"
        if seconds > GIVE_UP_SECONDS and not self._follows:
            raise InputError(f"No message has come from {servers} for {seconds:.0f} s: {cause}. Call again later.")
        if monotonic() >= self._next_reminder and seconds >= (REMINDER_SECONDS if failure is None else _GRACE_SECONDS):
            self._next_reminder = monotonic() + REMINDER_SECONDS
            warn(f"The brokers at {servers} do not answer ({cause}). Trying again; nothing is lost.", again=True)
