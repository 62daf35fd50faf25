"""The first pass: the least delay that saves each row, and what the second pass must know of the rows to come."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from engine import _core
from engine._arrow.arrays import Int64s
from engine._errors import InputError
from engine._lab.tune.loops import saving_delays, step_at
from engine._lab.tune.reading import CLOCK, WATERMARK, Reading, Scanned, ahead
from engine._lab.tune.tally import Tally
from engine._plan.timing import END, UNSET
from engine._run.deadlines import deadlines

_SPLIT_SPACING = 25
"""The log's length is not known yet, so a place to halve it is noted each time that it grows by a 25th."""


def most_late(max_loss: float, rows: int) -> int:
    return int(Fraction(str(max_loss)) * rows)


def losses(delays: Tally) -> tuple[Int64s, Int64s]:
    """Each delay, from 0, at which fewer rows are late, and how many then are."""
    values, above, total = delays.above()
    return np.append(0, values), np.append(total, above)


@dataclass(frozen=True)
class Split:
    """The start of the log, up to some row."""

    row: int
    clock: int
    counted: int
    """The rows that `where` let through."""
    bound: int
    """A delay that keeps them within the loss: the least one, unless sessions merge or the tally has rounded."""


class Survey:
    def __init__(self, reading: Reading, max_loss: float) -> None:
        self.max_loss, self.delays = max_loss, Tally()
        self.counted = 0
        self._splits = [Split(0, reading.scanner.clock, 0, 0)]
        stops, lowest = [], []
        for scanned in ahead(iter(reading), reading.threads):
            self._note(reading, scanned)
            stops.append(scanned.stop_row)
            lowest.append(_core.extent(scanned.prepared.times.events)[0])
            reading.report(scanned)
        self.rows, self.timing, self.partitions = reading.counts["rows"], reading.plan.timing, reading.partitions
        self.first_clock, self.last_clock = reading.scanner.first_clock, reading.scanner.clock
        self.half = min(self._splits, key=lambda split: abs(2 * split.row - self.rows))
        self._stops = np.array(stops, np.int64)
        self._lowest_from = np.minimum.accumulate(np.array([*lowest, END])[::-1])[::-1]

    def _note(self, reading: Reading, scanned: Scanned) -> None:
        prepared, size = scanned.prepared, scanned.stop_row - scanned.first_row
        rows, delays = saving_delays(deadlines(reading.plan, prepared), scanned.steps, scanned.before[WATERMARK])
        counted, taken = size - (prepared.verdict.filtered if prepared.verdict else 0), 0
        while (row := self._splits[-1].row * (_SPLIT_SPACING + 1) // _SPLIT_SPACING + 1) <= scanned.stop_row:
            passed = int(scanned.passed_before(row))
            stop = int(np.searchsorted(rows, passed))
            self.delays.add(delays[taken:stop])
            taken = stop
            # Rejected rows are taken to be spread evenly over the batch.
            so_far = self.counted + passed + (counted - prepared.batch.rows) * (row - scanned.first_row) // size
            bounds, late = losses(self.delays)
            bound = bounds[np.argmax(late <= most_late(self.max_loss, so_far))]
            clock = step_at(scanned.before, scanned.steps, np.array([passed - 1]))[0, CLOCK]
            self._splits.append(Split(row, int(clock), so_far, int(bound)))
        self.delays.add(delays[taken:])
        self.counted += counted

    def looking_ahead(self, reading: Reading) -> Iterator[Scanned]:
        """A later reading's batches, each with the lowest time after it.

        With other columns it may cut the log elsewhere, so a batch waits for the rest of the survey's batch.
        """
        scale = self.timing.tick // reading.plan.timing.tick
        waiting: deque[Scanned] = deque()
        for latest in reading:
            waiting.append(latest)
            passed = int(np.searchsorted(self._stops, latest.stop_row, "right"))
            beyond = int(self._lowest_from[passed])
            beyond = END if beyond == END else max(min(beyond * scale, END), UNSET + 1)
            while waiting and passed and waiting[0].stop_row <= self._stops[passed - 1]:
                scanned = waiting.popleft()
                lowest = min([beyond, *(_core.extent(each.prepared.times.events)[0] for each in waiting)])
                yield replace(scanned, lowest_after=lowest)
        if waiting or reading.counts["rows"] != self.rows:
            raise InputError("The log changed between two readings. Tune a copy that nothing writes to.")
