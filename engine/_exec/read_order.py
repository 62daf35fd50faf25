"""Decides which of several logs a replay reads next. The order changes the speed and the memory, and never the answer.

By default the log that is behind goes next. A join need not hold a row that comes after the other side's watermark has
passed all its matches. So if two logs are finite, the one with fewer bytes in a span of time is read ahead by that
much, and the rows of the other, *passing* log are never held. The order depends on the rows, and not on threads.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from engine._arrow.arrays import Int64s, numbers_of
from engine._arrow.rows import row_bytes
from engine._graph.query import Query
from engine._run.log import Log
from engine._run.prepare import Prepared
from engine._spec.watermarks import Bounded, Never

_SAMPLE_ROWS, _INDEX_BYTES = 255, 48
_MARGIN = 9 / 8
"""The next batch is expected to span as much time as the last, times this."""


class _Progress:
    """How far one log has been read. Times are in nanoseconds."""

    def __init__(self, log: Log) -> None:
        strategy = log.plan.job.watermark
        self.lag = strategy.delay.nanos if isinstance(strategy, Bounded) else inf if isinstance(strategy, Never) else 0
        """How far its watermark trails its times, as far as that is known without a scan."""
        self.reached = -inf
        """The median of its latest times, which no stray row moves."""
        self.span, self.held_bytes = 0.0, 0
        """The time that its last batch covered, and the bytes that a join would hold of that batch."""
        self._row_bytes = 0

    def note(self, prepared: Prepared, tick: int) -> None:
        if not len(times := numbers_of(prepared.times.events, np.int64)):
            return
        start = _median(times[:_SAMPLE_ROWS]) * tick if self.reached == -inf else self.reached
        self.reached = _median(times[-_SAMPLE_ROWS:]) * tick
        self.span = max(self.reached - start, 0)
        self._row_bytes = self._row_bytes or row_bytes(prepared.chunk.batch) + _INDEX_BYTES
        self.held_bytes = len(times) * self._row_bytes

    def is_much_denser(self, other: "_Progress") -> bool:
        return self.held_bytes * other.span > 2 * other.held_bytes * self.span


class ReadOrder:
    def __init__(self, query: Query[Any, Any], logs: Sequence[Log]) -> None:
        self._query, self._logs, self._progress = query, logs, [_Progress(log) for log in logs]
        self._reaches = {n: reach for n in range(len(logs)) if (reach := query.reach(n)) is not None}
        are_finite = all(log.source.rereadable and not log.source.waits for log in logs)
        self._passing = self._first_choice() if self._reaches and are_finite else None

    @property
    def _has_watermarks(self) -> bool:
        return any(each.lag != inf for each in self._progress)

    def _first_choice(self) -> int | None:
        """Choose the passing log before any rows have been read: the much larger one, or that of the least reach."""
        nearest = min(self._reaches, key=lambda number: (self._reaches[number], -number))
        if len(self._reaches) == 1:
            return nearest
        if (ratio := self._size_ratio(nearest)) is None:
            return nearest if self._has_watermarks else None  # Without watermarks, a wrong choice holds a whole log.
        return nearest if ratio >= (0.5 if self._has_watermarks else 1) else 1 - nearest

    def _size_ratio(self, number: int) -> float | None:
        """Return how many times larger a log is than the other, or None unless their sizes are in one unit."""
        own, other = self._logs[number].source, self._logs[1 - number].source
        if type(own) is not type(other) or own.size is None or other.size is None:
            return None
        return own.size / max(other.size, 1)

    def batch_scale(self, number: int) -> int:
        """Return how many times longer than the query's own a log's batches should be, as each has a fixed cost.

        The query keeps them short because a join holds both logs for the time that a batch spans. Here it holds only
        one, which costs little if that one is much the smaller. Files keep short batches, for a low peak of memory.
        """
        if self._passing is None or not self._can_pass(self._passing) or any(log.source.files for log in self._logs):
            return 1
        return 4 if number == self._passing and (self._size_ratio(number) or 0) > 2 else 2

    def note(self, number: int, prepared: Prepared) -> None:
        """Take account of a batch that has been read."""
        self._progress[number].note(prepared, self._logs[number].plan.timing.tick)
        if self._passing is not None and self._has_watermarks:
            passing, other = self._progress[self._passing], self._progress[1 - self._passing]
            if other.is_much_denser(passing):
                self._passing = 1 - self._passing

    def position(self, number: int) -> tuple[float, bool]:
        """Return a key that is lowest for the log to read next."""
        own, passing = self._progress[number], self._passing
        if passing is None or not self._can_pass(passing):
            return own.reached - self._query.lead(number), False
        if number == passing:
            return own.reached + _MARGIN * own.span + self._reaches[number], True
        return own.reached - own.lag, False

    def _can_pass(self, number: int) -> bool:
        """A log that has no watermark is worth reading ahead only if it would be held whole in any order."""
        return number in self._reaches and (self._progress[1 - number].lag != inf or not self._has_watermarks)


def _median(times: Int64s) -> float:
    return float(np.sort(times)[len(times) // 2])
