"""A log that is judged by row has no windows: each row is late, or waits until the watermark passes its time."""

from collections.abc import Iterator

import numpy as np

from engine._arrow.arrays import Int64s, numbers_of
from engine._lab.tune.baseline import Baseline
from engine._lab.tune.feeds import BatchWork, Feed
from engine._lab.tune.scoring import Firings
from engine._lab.tune.timeline import TimelineScan
from engine._lab.tune.trial import Trial
from engine._plan.plan import Plan
from engine._run.steps import CLOCK, WATERMARK


class RowFeed(Feed):
    """Each trial keeps the sorted times of its waiting rows, and counts every row as a window of one tick."""

    def __init__(self, plan: Plan, trials: list[Trial], *, marks: bool) -> None:
        super().__init__(plan, plan, [], marks=marks)
        self._trials, self._waiting = trials, [np.empty(0, np.int64) for _ in trials]

    def work_for(self, scanned: Baseline, scans: list[TimelineScan], stretches: Int64s) -> BatchWork:
        times = numbers_of(scanned.prepared.times.events, np.int64)
        positions, timing = np.arange(len(times)), self._plan.timing

        def run(number: int, scan: TimelineScan) -> Iterator[Firings]:
            watermarks = scan.watermarks_at(positions)
            behind = np.flatnonzero(times < watermarks)
            self._trials[number].note_late(behind[times[behind] < timing.expiry(watermarks[behind])], stretches)
            self._waiting[number] = np.sort(np.concatenate([self._waiting[number], np.delete(times, behind)]))
            yield from self._release(number, scan, at_the_end=False)

        return BatchWork(list(map(run, range(len(scans)), scans)), len(times))

    def final_work(self, scans: list[TimelineScan]) -> BatchWork:
        runs = [self._release(number, scan, at_the_end=True) for number, scan in enumerate(scans)]
        return BatchWork(runs, max(map(len, self._waiting)))

    def _release(self, number: int, scan: TimelineScan, *, at_the_end: bool) -> Iterator[Firings]:
        """Record the waits of the rows that the scan's watermark has passed. There are no firings to score."""
        waiting = self._waiting[number]
        passed, self._waiting[number] = np.split(waiting, [np.searchsorted(waiting, scan.after)])
        steps = np.searchsorted(scan.steps[:, WATERMARK], passed, "right")
        self._trials[number].note_firings(passed + 1, scan.steps[steps, CLOCK], None, at_the_end=at_the_end)
        yield from ()
