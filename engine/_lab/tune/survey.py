"""The first pass: the least delay that saves each row, and what the second pass must know of the rows to come."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from engine._arrow.arrays import Int64s
from engine._lab.tune.baseline import Baseline, BaselineScan
from engine._lab.tune.loops import saving_delays, step_at
from engine._lab.tune.tally import Tally
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._run.deadlines import deadlines
from engine._run.log import Log
from engine._run.outlook import Outlook
from engine._run.progress import report
from engine._run.results import Stats
from engine._run.steps import CLOCK, WATERMARK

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
    def __init__(self, log: Log, plan: Plan, max_loss: float) -> None:
        self.max_loss, self.delays, self.outlook = max_loss, Tally(), Outlook(plan)
        self.partitions = log.known_partitions
        if plan.job.known_partitions == "scan":
            self.partitions = log.look_ahead(log.pieces()).partitions
        self.rows = self.counted = 0
        self._splits, baseline = [Split(0, UNSET, 0, 0)], BaselineScan(plan, self.partitions)
        with log.prefetched(plan, log.pieces()) as batches:
            for prepared in batches:
                self.outlook.note(prepared)
                self._note(plan, baseline.scan(prepared))
                report(prepared.fraction, Stats(rows=self.rows))
        self.timing, self.first_clock, self.last_clock = plan.timing, baseline.time.first_clock, baseline.time.clock
        self.half = min(self._splits, key=lambda split: abs(2 * split.row - self.rows))

    def _note(self, plan: Plan, scanned: Baseline) -> None:
        prepared, size = scanned.prepared, scanned.stop_row - scanned.first_row
        due = deadlines(plan, prepared.times, prepared.edges)
        rows, delays = saving_delays(due, scanned.steps, scanned.before[WATERMARK])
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
        self.rows = scanned.stop_row
