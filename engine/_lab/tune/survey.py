"""The first pass finds the least delay that saves each row, and what the second pass must know in advance."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from engine._arrow.arrays import Int64s, numbers_of
from engine._lab.tune.baseline import Baseline, BaselineScan
from engine._lab.tune.loops import saving_delays
from engine._lab.tune.rounding import HEADROOM, round_delays
from engine._lab.tune.tally import Tally
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._run.deadlines import deadlines
from engine._run.log import Log
from engine._run.outlook import Outlook
from engine._run.progress import report
from engine._run.results import Stats
from engine._run.steps import WATERMARK

_LAG_SAMPLES = 1000
_SPLIT_SPACING = 25
"""The log's length is unknown, so a candidate midpoint is recorded whenever the row count has grown by a 25th."""


def most_late(max_loss: float, rows: int) -> int:
    return int(Fraction(str(max_loss)) * rows)


def losses(delays: Tally) -> tuple[Int64s, Int64s]:
    """Return 0 and each delay at which the number of late rows falls, and that number at each."""
    values, above, total = delays.above()
    return np.append(0, values), np.append(total, above)


@dataclass(frozen=True)
class Split:
    """A split describes the log up to one row, which is a candidate for its midpoint."""

    row: int
    clock: int
    counted: int
    """This many of the rows passed `where`."""
    bound: int
    """This delay keeps the rows within the loss, and is the least unless sessions merge or the tally has rounded."""
    late: Int64s
    """At most this many rows are late under each round delay divided by `HEADROOM`."""


class Survey:
    def __init__(self, log: Log, plan: Plan, max_loss: float) -> None:
        self.max_loss, self.delays, self.outlook = max_loss, Tally(), Outlook(plan)
        self.partitions = log.known_partitions
        if plan.job.known_partitions == "scan":
            self.partitions = log.look_ahead(log.pieces()).partitions
        self.rows, self.counted, self._highest, self._next_split = 0, 0, UNSET, 1
        self.round_delays, self.out_of_order, self.partition_lags = round_delays(plan.timing.tick), 0, [np.empty(0)]
        self._splits, baseline = [Split(0, UNSET, 0, 0, 0 * self.round_delays)], BaselineScan(plan, self.partitions)
        with log.prefetched(plan, log.pieces()) as batches:
            for prepared in batches:
                self.outlook.note(prepared)
                self._note(plan, baseline.scan(prepared))
                report(prepared.fraction, Stats(rows=self.rows))
        self.timing, self.first_clock, self.last_clock = plan.timing, baseline.time.first_clock, baseline.time.clock
        self.half = min(self._splits, key=lambda split: abs(2 * split.row - self.rows))

    def _without_headroom(self, bounds: Int64s, late: Int64s) -> Int64s:
        return late[np.searchsorted(bounds, self.round_delays / HEADROOM, "right") - 1]

    def safe_delay(self) -> int | None:
        """Return the least round delay that stays within the loss on each half, with headroom."""
        first, second = self.half.late, self._without_headroom(*losses(self.delays)) - self.half.late
        enough = self.round_delays[(first <= self.allowed_by_half[0]) & (second <= self.allowed_by_half[1])]
        return int(enough[0]) if len(enough) else None

    @property
    def allowed_by_half(self) -> tuple[int, int]:
        return most_late(self.max_loss, self.half.counted), most_late(self.max_loss, self.counted - self.half.counted)

    def _note_partition_lags(self, scanned: Baseline) -> None:
        """Sample how far the slowest partition holds the watermark behind the highest event time."""
        times = numbers_of(scanned.prepared.times.events, np.int64)
        if len(times):
            rows = np.arange(0, len(times), max(self.rows // _LAG_SAMPLES, len(times) // _LAG_SAMPLES) + 1)
            highest = np.maximum(np.maximum.accumulate(np.maximum.reduceat(times, rows)), self._highest)
            marks = scanned.watermarks_at(np.append(rows[1:], len(times)))
            self.partition_lags.append((highest.astype(float) - marks)[marks > UNSET])
            self._highest = int(highest[-1])

    def _note(self, plan: Plan, scanned: Baseline) -> None:
        prepared, size = scanned.prepared, scanned.stop_row - scanned.first_row
        due = deadlines(plan, prepared.times, prepared.edges)
        rows, delays = saving_delays(due, scanned.steps_of_rows(), scanned.before[WATERMARK])
        self.out_of_order += scanned.out_of_order
        if plan.partition is not None:
            self._note_partition_lags(scanned)
        counted, taken = size - (prepared.validation.filtered if prepared.validation else 0), 0
        while (row := self._next_split) <= scanned.stop_row:
            self._next_split = row * (_SPLIT_SPACING + 1) // _SPLIT_SPACING + 1
            if 2 * self._next_split <= scanned.stop_row:
                continue  # The next candidate is nearer to the middle.
            passed = int(scanned.passed_before(row))
            stop = int(np.searchsorted(rows, passed))
            self.delays.add(delays[taken:stop])
            taken = stop
            # Rejected rows are taken to be spread evenly over the batch.
            so_far = self.counted + passed + (counted - prepared.batch.rows) * (row - scanned.first_row) // size
            bounds, late = losses(self.delays)
            bound = bounds[np.argmax(late <= most_late(self.max_loss, so_far))]
            clock = scanned.clocks_at(np.array([passed - 1]))[0]
            self._splits.append(Split(row, int(clock), so_far, int(bound), self._without_headroom(bounds, late)))
        self.delays.add(delays[taken:])
        self.counted += counted
        self.rows = scanned.stop_row
