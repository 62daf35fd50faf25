"""A survey finds the least delay that saves each row, and what the trials must know in advance."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from engine._arrow.arrays import Int64s
from engine._lab.tune.baseline import Baseline, BaselineScan, TunedLog
from engine._lab.tune.engines import Engine
from engine._lab.tune.loops import saving_delays
from engine._lab.tune.rounding import HEADROOM
from engine._lab.tune.tally import Tally
from engine._plan.timing import UNSET
from engine._run.deadlines import deadlines
from engine._run.outlook import Outlook
from engine._run.progress import report
from engine._run.results import Stats
from engine._run.steps import WATERMARK
from engine._spec.options import Options
from engine._spec.quantities import NANOS, Duration
from engine._spec.windows import Session, stride_of

STRETCHES = 10
"""Late rows are counted in this many stretches of the log, which have equal numbers of rows."""
CELLS = 20 * STRETCHES
"""The survey cuts the log finer, to see whether late rows come in bursts."""
_LAG_SAMPLES = 2000


def most_late(max_loss: float, rows: int) -> int:
    return int(Fraction(str(max_loss)) * rows)


def losses(delays: Tally) -> tuple[Int64s, Int64s]:
    """Return 0 and each delay at which the number of late rows falls, and that number at each."""
    values, above, total = delays.above()
    return np.append(0, values), np.append(total, above)


def by_half(counts: Sequence[int] | Int64s) -> list[int]:
    """Add up the counts of the stretches, or of the cells, in each half of the log."""
    return [int(sum(counts[: len(counts) // 2])), int(sum(counts[len(counts) // 2 :]))]


@dataclass(frozen=True)
class FirstHalf:
    clock: int
    bound: int
    """This delay keeps the half within the loss, and is the least unless sessions merge or the tally has rounded."""
    late: Int64s
    """At most this many rows are late under each round delay divided by `HEADROOM`."""


class Survey:
    """Delays are in the survey's ticks. With sessions or dedupe, its counts of late rows are upper bounds."""

    def __init__(self, baseline: BaselineScan, rows: int, outlook: Outlook, max_loss: float, engine: Engine) -> None:
        """The log is expected to have this many `rows`, and the last stretch takes any more."""
        self._baseline, self._engine, self.outlook, self.max_loss = baseline, engine, outlook, max_loss
        self.timing, self.delays = baseline.plan.timing, Tally()
        self.round_delays = engine.round_delays(self.timing.tick)
        self.cell_starts = np.arange(CELLS) * rows // CELLS
        self.stretch_starts = self.cell_starts[:: CELLS // STRETCHES]
        self.counted_by_stretch = np.zeros(STRETCHES, np.int64)
        """Each stretch has this many rows that passed `where`."""
        self.rows = self._out_of_order = 0
        self.half = FirstHalf(UNSET, 0, np.zeros_like(self.round_delays))
        self._saved_from = np.zeros((CELLS, len(self.round_delays) + 1), np.int64)
        """For each cell, this counts the rows by the first round delay that saves them."""
        self._lag_spacing, self._lags = rows // _LAG_SAMPLES + 1, [np.empty(0)]

    @property
    def counted(self) -> int:
        return int(self.counted_by_stretch.sum())

    @property
    def rejected(self) -> int:
        return self._baseline.rejected

    @property
    def clock_span(self) -> int:
        time = self._baseline.time
        return time.clock - time.first_clock

    @property
    def allowed_by_half(self) -> list[int]:
        return [most_late(self.max_loss, rows) for rows in by_half(self.counted_by_stretch)]

    @property
    def mean_lag(self) -> float:
        """Return how far the watermark of `monotonic()` trails the clock, on average over the rows."""
        lags = np.concatenate(self._lags)
        return float(lags.mean()) if len(lags) else 0.0

    @property
    def least_delay(self) -> float:
        """Return the least delay to recommend. A log with any disorder gets some, even if it loses no row without."""
        if not self._out_of_order:
            return 0
        window = self._baseline.plan.job.window
        scale = (window.gap or Duration(NANOS["m"])).nanos if isinstance(window, Session) else stride_of(window)
        return max((min(scale / 100, NANOS["s"]) - self._engine.shortfall) / self.timing.tick, 1)

    def late_by_cell(self) -> Int64s:
        """Return the late rows of each cell, in a row for each round delay."""
        late: Int64s = np.cumsum(self._saved_from[:, :0:-1], axis=1)[:, ::-1].T
        return late

    def _without_headroom(self, bounds: Int64s, late: Int64s) -> Int64s:
        return late[np.searchsorted(bounds, self.round_delays / HEADROOM, "right") - 1]

    def safe_delays(self) -> list[int | None]:
        """Return, for each half of the log, the least round delay that keeps it within the loss with headroom."""
        late = self.half.late, self._without_headroom(*losses(self.delays)) - self.half.late
        enough = (self.round_delays[own <= allowed] for own, allowed in zip(late, self.allowed_by_half, strict=True))
        return [int(delays[0]) if len(delays) else None for delays in enough]

    def safe_delay(self) -> int | None:
        """Return the least round delay that keeps both halves within the loss, with headroom."""
        first, second = self.safe_delays()
        return None if first is None or second is None else max(first, second)

    def note(self, scanned: Baseline, due: Int64s) -> None:
        """Take in a batch, whose rows are late once the watermark reaches `due`."""
        rows, delays = saving_delays(due, scanned.steps_of_rows(), scanned.before[WATERMARK])
        self._out_of_order += scanned.out_of_order
        self.rows = scanned.stop_row
        self.counted_by_stretch += np.diff(scanned.counted_before(np.append(self.stretch_starts, self.rows)))
        cell_starts = np.searchsorted(rows, scanned.passed_before(self.cell_starts))
        shape = self._saved_from.shape
        cells = np.repeat(np.arange(CELLS) * shape[1], np.diff(cell_starts, append=len(rows)))
        places = cells + np.searchsorted(self.round_delays, delays)
        self._saved_from += np.bincount(places, minlength=self._saved_from.size).reshape(shape)
        self._note_lags(scanned)
        middle, taken = int(self.cell_starts[CELLS // 2]), 0
        if scanned.first_row < middle <= scanned.stop_row:
            taken = int(cell_starts[CELLS // 2])
            self.delays.add(delays[:taken])
            bounds, late = losses(self.delays)
            bound = bounds[np.argmax(late <= self.allowed_by_half[0])]
            clock = scanned.clocks_at(np.array([scanned.passed_before(middle) - 1]))[0]
            self.half = FirstHalf(int(clock), int(bound), self._without_headroom(bounds, late))
        self.delays.add(delays[taken:])

    def _note_lags(self, scanned: Baseline) -> None:
        rows = scanned.sampled_rows(self._lag_spacing)
        clocks, watermarks = scanned.clocks_at(rows), scanned.watermarks_at(rows)
        # Until there is a watermark, the first rows have been waiting since the clock began.
        watermarks = np.where(watermarks == UNSET, self._baseline.time.first_clock, watermarks)
        self._lags.append((clocks.astype(float) - watermarks)[clocks != UNSET])


def surveys_of(log: TunedLog, jobs: Sequence[Options], max_loss: float, engine: Engine) -> list[Survey]:
    """Survey variants of a job in one pass. They may differ only in how the watermark is made from the rows."""
    plans = [log.plan_for(job).for_time_alone() for job in jobs]
    first, outlook = plans[0], Outlook(plans[0])
    baselines = [BaselineScan(log, plan, encodes=plan is first) for plan in plans]
    surveys = [Survey(each, log.rows, outlook, max_loss, engine) for each in baselines]
    with log.prefetched(first, log.pieces()) as batches:
        for prepared in batches:
            outlook.note(prepared)
            due = deadlines(first, prepared.times, prepared.edges)
            for survey, baseline in zip(surveys, baselines, strict=True):
                survey.note(baseline.scan(prepared), due)
            report(prepared.fraction, Stats(rows=surveys[0].rows))
    return surveys
