"""Finds where calendar windows begin and end, by the rules of `zoneinfo`."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from engine._arrow.arrays import Int64s
from engine._spec.quantities import INT64_MAX, NANOS, Duration
from engine._spec.windows import Calendar, Cumulative, local_step
from engine._times import zone_info

Edges: TypeAlias = tuple[Int64s, ...]
"""The starts and the ends of some windows, or the runs of `CumulativeEdges`, as a grid of the kernels takes them."""

_SECOND, _HOUR, _DAY = NANOS["s"], NANOS["h"], NANOS["d"]
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_SHORTEST = {"week": 7 * _DAY, "month": 28 * _DAY, "quarter": 89 * _DAY, "year": 365 * _DAY}
_MONDAY = -3 * _DAY
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# The limits lie a day inside the range of `datetime`, so that the local time fits too.
_EARLIEST = (datetime(1, 1, 2, tzinfo=UTC) - _EPOCH).days * _DAY
_LATEST = (datetime(9999, 12, 31, tzinfo=UTC) - _EPOCH).days * _DAY

_FEW_WINDOWS = 64
_MOST_CACHED = 1 << 17


class _LocalCalendar:
    """Finds one window at a time, in nanoseconds as Python integers, which cannot overflow."""

    def __init__(self, unit: str | Duration, offset: Duration, zone: str | None) -> None:
        self._months = _MONTHS.get(unit) if isinstance(unit, str) else None
        self.shortest = _SHORTEST[unit] if isinstance(unit, str) else unit.nanos
        self._shift = offset.nanos + (_MONDAY if unit == "week" else 0)
        self._zone = UTC if zone is None else zone_info(zone)

    def window(self, instant: int) -> tuple[int, int]:
        return self._short(instant) if self.shortest <= _HOUR else self._long(instant)

    def next_change(self, instant: int, limit: int) -> int:
        """Return the instant at which the zone's offset next changes, or `limit` if that comes first."""
        offset = self._offset(instant)
        for before in range(instant, limit, _DAY):
            if self._offset(after := min(before + _DAY, limit)) != offset:
                return self._change_between(before, after)
        return limit

    def _offset(self, instant: int) -> int:
        moment = _EPOCH + timedelta(seconds=min(max(instant, _EARLIEST), _LATEST) // _SECOND)
        offset = moment.astimezone(self._zone).utcoffset() or timedelta()
        return (offset.days * 86_400 + offset.seconds) * _SECOND

    def _change_between(self, before: int, after: int) -> int:
        """Return when the offset changes between two instants whose offsets differ. That is on a whole second."""
        low, high, first = before // _SECOND, after // _SECOND, self._offset(before)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._offset(middle * _SECOND) == first else (low, middle)
        return high * _SECOND

    def _short(self, instant: int) -> tuple[int, int]:
        """Find a window of up to an hour. It also ends when clocks are set back, so a repeated hour has its own."""
        offset, step = self._offset(instant), self.shortest
        wall = (instant + offset - self._shift) // step * step + self._shift
        start, end = wall - offset, wall + step - offset
        if (earlier := self._offset(start)) != offset:
            change = self._change_between(start, instant)
            start = min(change, wall - earlier) if earlier < offset else change
        if (later := self._offset(end - 1)) != offset:
            change = self._change_between(instant, end - 1)
            end = max(change, wall + step - later) if later > offset else change
        return start, end

    def _long(self, instant: int) -> tuple[int, int]:
        period = self._period(instant + self._offset(instant))
        start, end = self._first_reaching(self._wall_start(period)), self._first_reaching(self._wall_start(period + 1))
        # A clock that is set back across the start of a period does not reopen the one before.
        while end <= instant:
            period += 1
            start, end = end, self._first_reaching(self._wall_start(period + 1))
        return start, end

    def _period(self, wall: int) -> int:
        wall -= self._shift
        if self._months:
            month = np.datetime64(wall // _DAY, "D").astype("datetime64[M]")
            return int(month.astype(np.int64)) // self._months
        return wall // self.shortest

    def _wall_start(self, period: int) -> int:
        if self._months:
            day = np.datetime64(period * self._months, "M").astype("datetime64[D]")
            return int(day.astype(np.int64)) * _DAY + self._shift
        return period * self.shortest + self._shift

    def _first_reaching(self, wall: int) -> int:
        """Return the first instant at which the wall clock shows `wall` or later.

        That lies within a day of `wall` read as UTC, and no zone changes its offset twice in two days.
        """
        before, after = self._offset(wall - _DAY), self._offset(wall + _DAY)
        if before == after:
            return wall - before
        change = self._change_between(wall - _DAY, wall + _DAY)
        return wall - before if wall - before < change else max(change, wall - after)


class CalendarEdges:
    """The calendar windows of batches of times, in ticks of `unit`. A `zone` of None means zoneless wall time.

    It serves the ticks from `lowest` to `highest`, inclusive, whose windows fit both int64 and `datetime`.
    Threads may share it: the cache is a pair of arrays that is replaced whole and never changed.
    """

    def __init__(self, window: Calendar | Cumulative, zone: str | None, unit: str) -> None:
        length = window.size if isinstance(window, Cumulative) else local_step(window) or window.unit
        self._calendar = _LocalCalendar(length, window.offset, zone)
        self._tick = NANOS[unit]
        self._few_windows = _FEW_WINDOWS * self._calendar.shortest // self._tick
        self._cache: Edges = (np.empty(0, np.int64), np.empty(0, np.int64))
        # The extreme int64 values stay free, for "below every time" and "above every time".
        self.lowest = self._window(max(-INT64_MAX + 1, _EARLIEST // self._tick) - 1)[1]
        self.highest = self._window(min(INT64_MAX - 1, _LATEST // self._tick))[0] - 1

    def cover(self, ticks: Int64s) -> Edges:
        """Return the sorted starts and ends of disjoint windows that hold every tick. Callers must not alter them."""
        starts, ends = self._cache
        if not len(ticks):
            return starts[:0], ends[:0]
        low, high = int(ticks.min()), int(ticks.max())
        if low < self.lowest or high > self.highest:
            raise ValueError(f"calendar windows cannot be found for the ticks {low} to {high}")
        near = slice(np.searchsorted(ends, low, "right"), np.searchsorted(starts, high, "right"))
        starts, ends = starts[near], ends[near]
        if len(starts) and starts[0] <= low and high < ends[-1] and np.array_equal(starts[1:], ends[:-1]):
            return starts, ends
        if high - low <= self._few_windows:
            found = self._all_between(low, high)
        else:
            # A further slot, which holds no tick, serves the ticks that lie past every known window.
            slots = np.searchsorted(ends, ticks, "right")
            found = self._holding(np.sort(ticks[ticks < np.append(starts, INT64_MAX)[slots]]))
            if len(starts) > _MOST_CACHED:
                used = np.bincount(slots, minlength=len(starts) + 1)[:-1] > 0
                starts, ends = starts[used], ends[used]
        covering = _merged((starts, ends), found)
        self._cache = covering if len(self._cache[0]) > _MOST_CACHED else _merged(self._cache, found)
        return covering

    def starts_holding(self, ticks: Int64s) -> Int64s:
        """Return the start of each tick's window or, for cumulative windows, of its period."""
        starts, ends = CalendarEdges.cover(self, ticks)
        return starts[np.searchsorted(ends, ticks, "right")]

    def following(self, tick: int) -> tuple[Int64s, Int64s]:
        """Return the starts and the ends of the first few windows that end after this tick."""
        if (low := max(tick, self.lowest)) > self.highest:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        return self._windows_from(low)

    def _windows_from(self, low: int) -> tuple[Int64s, Int64s]:
        starts, ends = self.cover(np.array([low, min(low + self._few_windows, self.highest)]))
        return starts, ends

    def _window(self, tick: int) -> tuple[int, int]:
        start, end = self._calendar.window(tick * self._tick)
        return -(-start // self._tick), -(-end // self._tick)

    def _all_between(self, low: int, high: int) -> list[tuple[int, int]]:
        found = [self._window(low)]
        while found[-1][1] <= high:
            found.append(self._window(found[-1][1]))
        return found

    def _holding(self, ordered: Int64s) -> list[tuple[int, int]]:
        found, position = [], 0
        while position < len(ordered):
            found.append(self._window(int(ordered[position])))
            position = int(ordered.searchsorted(found[-1][1]))
        return found


class CumulativeEdges(CalendarEdges):
    """Gives local cumulative windows as runs of equal panes. A period is one run, or a few if clocks change in it."""

    def __init__(self, window: Cumulative, zone: str | None, unit: str) -> None:
        super().__init__(window, zone, unit)
        self._panes = _LocalCalendar(window.step, window.offset, zone)
        self._runs = lru_cache(maxsize=_MOST_CACHED)(self._runs_of)

    def cover(self, ticks: Int64s) -> Edges:
        """Return a row for each run: its start, its end, the length of its panes, and the bounds of its period."""
        starts, ends = super().cover(ticks)
        runs = [run for period in zip(starts.tolist(), ends.tolist(), strict=True) for run in self._runs(*period)]
        return (np.array(runs, np.int64).reshape(-1, 5),)

    def _windows_from(self, low: int) -> tuple[Int64s, Int64s]:
        (runs,) = self.cover(np.array([low]))
        ends = np.concatenate([np.arange(start + length, end + 1, length) for start, end, length, *_ in runs.tolist()])
        ends = ends[ends > low]
        return np.full(len(ends), runs[0, 3]), ends

    def _runs_of(self, period_start: int, period_end: int) -> list[list[int]]:
        runs, step = [], self._panes.shortest
        start, limit = period_start * self._tick, period_end * self._tick
        while start < limit:
            length = min(self._panes.window(start)[1], limit) - start
            # The pane in which the offset changes, or at whose end it does, is a run of its own.
            count = max((self._panes.next_change(start, limit) - 1 - start) // step, 1) if length == step else 1
            ticks = (each // self._tick for each in (start, start + count * length, length))
            runs.append([*ticks, period_start, period_end])
            start += count * length
        return runs


def _merged(known: Edges, found: list[tuple[int, int]]) -> Edges:
    starts, ends = known
    if not found:
        return known
    new = np.array(found, np.int64)
    places = np.searchsorted(starts, new[:, 0])
    fresh = places == np.searchsorted(starts, new[:, 0], "right")
    return np.insert(starts, places[fresh], new[fresh, 0]), np.insert(ends, places[fresh], new[fresh, 1])
