"""A timeline computes one strategy's watermarks, batch by batch."""

from dataclasses import replace
from time import thread_time
from typing import NamedTuple

import numpy as np

from engine._arrow.arrays import Int64s
from engine._lab.tune.baseline import Baseline, BaselineScan, TimedRows
from engine._lab.tune.loops import in_force, lowered, lowered_to_lines
from engine._plan.timing import UNSET
from engine._run.steps import WATERMARK, Steps
from engine._spec.watermarks import Bounded, Hindsight, Monotonic, Strategy

STRIDE_BITS = 6
_STRIDE = 1 << STRIDE_BITS


class TimelineScan(NamedTuple):
    """One strategy's watermark steps for one batch, or for the end of the log."""

    steps: Steps
    before: int
    """The watermark had this value before the first step."""
    marks: Int64s | None = None
    """With a watermark for each key, these are the rows' own watermarks, as in `Batch.marks`."""
    last: bool = True

    @property
    def after(self) -> int:
        return int(self.steps[-1, WATERMARK]) if len(self.steps) else self.before

    def watermarks_at(self, rows: Int64s) -> Int64s:
        return in_force(self.steps, WATERMARK, self.before, rows)


def ceilings_of(scans: list[TimelineScan], rows: int) -> Int64s:
    """Return the highest watermark of any strategy in each run of 2 ** `STRIDE_BITS` rows."""
    lasts = np.arange(_STRIDE - 1, rows + _STRIDE - 1, _STRIDE)
    ceilings = np.full(len(lasts), UNSET)
    for each in sorted(scans, key=lambda each: each.before, reverse=True):
        if len(lasts) and each.after > ceilings[0]:
            np.maximum(ceilings, each.watermarks_at(lasts), out=ceilings)
    return ceilings


class Timeline:
    """A `coarse` timeline is exact only where it reaches a window's end, and at multiples of `EXACT_ROWS` rows."""

    def __init__(self, strategy: Strategy, baseline: BaselineScan, *, coarse: bool) -> None:
        self._lines = baseline.plan.timing.grain() if coarse else None
        self.time, self._delay, self._is_by_key = baseline.time, None, baseline.plan.is_by_key
        self.watermark, self._looks_ahead = UNSET, isinstance(strategy, Hindsight)
        self.seconds = 0.0
        """A real run under this strategy would have spent this long on its scan."""
        if isinstance(strategy, Monotonic | Bounded):
            self._delay = baseline.plan.timing.span(getattr(strategy, "delay", None))
        else:
            self.time = baseline.time_under(strategy)
            self.time.leave_out_clock_steps()
            if self._lines:
                self.time.leave_out_steps_between_lines()

    def scan(self, scanned: Baseline) -> TimelineScan:
        scan = self._scan(scanned) if self._delay is None else self._lower(scanned, self._delay)
        self.watermark = scan.after
        return scan

    def _scan(self, scanned: Baseline) -> TimelineScan:
        # A scan by key leaves its marks on the batch, which other threads are reading.
        timed = TimedRows(scanned.prepared) if self._looks_ahead else scanned.timed
        prepared, start = replace(timed.prepared) if self._is_by_key else timed.prepared, thread_time()
        steps = self.time.scan(prepared, self.time.given(prepared))
        self.seconds += thread_time() - start
        steps, marks = timed.for_windows(steps, prepared.batch.marks)
        return TimelineScan(steps, self.watermark, marks)

    def _lower(self, scanned: Baseline, delay: int) -> TimelineScan:
        """Derive the steps of a fixed bound by lowering the baseline's steps by its delay."""
        self.seconds += scanned.scan_seconds
        if self._lines:
            return TimelineScan(lowered_to_lines(scanned.rises, delay, *self._lines), self.watermark)
        marks = None if scanned.marks is None else np.maximum(scanned.marks, UNSET + delay) - delay
        steps = scanned.steps if self._is_by_key else scanned.rises  # See `TimeByKey.leave_out_clock_steps`.
        return TimelineScan(lowered(steps, delay) if delay else steps, self.watermark, marks)
