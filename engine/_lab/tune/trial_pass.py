"""A trial pass runs every strategy on the same batches, which are read and prepared only once."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, numbers_of
from engine._kernels.watermarks.scanner import EXACT_ROWS
from engine._lab.tune.baseline import Baseline, BaselineScan, TunedLog
from engine._lab.tune.cost import MOST_ROWS
from engine._lab.tune.feeds import BatchWork, CombiningFeed, CountingFeed, Feed, may_skip_rows
from engine._lab.tune.row_feed import RowFeed
from engine._lab.tune.scoring import Firings, Scorer
from engine._lab.tune.sharing import SHAREABLE, SharingFeed
from engine._lab.tune.survey import Survey
from engine._lab.tune.timeline import Timeline, TimelineScan
from engine._lab.tune.trial import Trial
from engine._plan.timing import END, UNSET
from engine._run.driver import drive, drive_one
from engine._run.prepare import Prepared
from engine._run.program import Program
from engine._run.progress import report
from engine._run.results import Stats
from engine._run.steps import step_to
from engine._spec.options import Options, windows_alone
from engine._spec.quantities import NANOS, Duration
from engine._spec.watermarks import Bounded, Hindsight, Monotonic, Punctuated, Strategy
from engine._spec.windows import Session

_WATERMARK_SAMPLES, _DELAY_SAMPLES = 600, 100_000
_ROWS_WORTH_ESTIMATES = 1 << 15
"""A log with fewer rows is quick anyway, so its peak state is measured and not estimated."""
_ROWS_WORTH_COARSE_STEPS = _WATERMARK_SAMPLES * EXACT_ROWS
"""A log with fewer rows keeps every watermark step, because the chart samples it more often than `EXACT_ROWS`."""
_FIRINGS_AT_ONCE = 1 << 16


def may_save_rows(job: Options) -> bool:
    """Return whether a row past its deadline may escape being late, by merging into a session or as a duplicate."""
    return isinstance(job.window, Session) or bool(job.dedupe)


def _planned_for(strategies: Sequence[Strategy]) -> Strategy:
    """Return a strategy whose plan has the columns that all these strategies need, and a fine enough tick."""
    for strategy in strategies:
        if isinstance(strategy, Punctuated):
            return strategy
    spans = [span.nanos for each in strategies for span in vars(each).values() if isinstance(span, Duration)]
    return Bounded(Duration(next(tick for tick in NANOS.values() if not any(span % tick for span in spans))))


class _Fired(NamedTuple):
    """One trial gives this bounded part of its firings for a batch."""

    trial: int
    windows: list[Firings]
    last: bool


class _BatchTrial(Program[BatchWork, BatchWork, _Fired, None]):
    """This program runs one batch through every trial's windows, with a branch for each trial."""

    def __init__(self, trials: int, scorer: Scorer | None) -> None:
        self._trials, self._scorer = trials, scorer

    @property
    def branches(self) -> int:
        return self._trials

    def rows_in(self, work: BatchWork) -> int:
        return work.rows

    def scan(self, item: BatchWork) -> BatchWork:
        return item

    def apply(self, work: BatchWork, branch: int) -> _Fired:
        windows, count = [], 0
        for each in work.runs[branch]:
            windows.append(each)
            if (count := count + each.shape[1]) >= _FIRINGS_AT_ONCE:
                return _Fired(branch, windows, False)
        return _Fired(branch, windows, True)

    def collect(self, work: BatchWork, applied: Sequence[_Fired]) -> None:
        if self._scorer:
            for trial, parts, _ in applied:
                for windows in parts:
                    self._scorer.add(trial, windows)


class TrialPass(Program[Prepared, Baseline, TimelineScan, None]):
    """Constructing a `TrialPass` replays the log, with a branch that computes each strategy's watermarks.

    A `punctuated` strategy must be the only one. Unless `scored`, the pass finds only late rows and waits.
    """

    def __init__(
        self, job: Options, log: TunedLog, strategies: Sequence[Strategy], survey: Survey, *, scored: bool
    ) -> None:
        planned_for = _planned_for([*strategies, Bounded(Duration(survey.timing.tick))])
        job = windows_alone(job).replace(watermark=planned_for, emit="updates", early=None, keep=None)
        self._plan = plan = log.plan_for(job)
        self._baseline, self._survey, self.tick = BaselineScan(log, plan), survey, plan.timing.tick
        self._threads, asked = log.threads, len(strategies)
        self._may_estimate = survey.rows >= _ROWS_WORTH_ESTIMATES and may_skip_rows(plan)
        self._by_row = log.subject.by_row
        self._may_share = self._may_estimate and isinstance(job.window, SHAREABLE) and not self._by_row
        if scored or self._may_share:
            strategies = [Hindsight(), *(each for each in strategies if not isinstance(each, Hindsight))]
        finer = survey.timing.tick // self.tick
        self.trials = [Trial(each, self.tick, min(max(survey.half.clock * finer, UNSET), END)) for each in strategies]
        self._is_coarse = survey.rows >= _ROWS_WORTH_COARSE_STEPS
        self._timelines = [Timeline(each, self._baseline, coarse=self._is_coarse) for each in strategies]
        self._has_marks = scored and Monotonic() in strategies and not may_save_rows(job)
        reaches = (survey.round_delays * finer).astype(np.uint64) + np.uint64(plan.timing.lateness)
        sessions = isinstance(job.window, Session)
        scorer = Scorer(len(strategies), sessions=sessions, reaches=reaches if self._has_marks else None)
        self._scorer = scorer if scored else None
        self._feed: Feed | None = None
        self.clocks: list[Int64s] = []
        self.delays: list[NDArray[np.float64]] = []
        deque(
            drive(self, log.parts(plan, log.pieces(), survey.outlook), log.threads, log.may_read_ahead(plan)), maxlen=0
        )
        self.rejected = self._baseline.rejected
        self.exact_windows = self._finish() + scorer.exact_windows
        self.inexact_by_delay = scorer.overtaken()
        """This counts the inexact windows of `bounded` at each round delay, or is None if this pass cannot tell."""
        self.trials = self.trials if scored else self.trials[-asked:]

    @property
    def branches(self) -> int:
        return len(self._timelines)

    def rows_in(self, work: Baseline) -> int:
        return work.prepared.batch.rows

    def scan(self, item: Prepared) -> Baseline:
        return self._baseline.scan(item)

    def apply(self, work: Baseline, branch: int) -> TimelineScan:
        return self._timelines[branch].scan(work)

    def collect(self, work: Baseline, applied: Sequence[TimelineScan]) -> None:
        batch, scans = work.prepared.batch, list(applied)
        if self._feed is None and batch.rows:
            self._feed = self._feed_for(batch)(self._plan, self.trials, marks=self._has_marks)
        self._sample(work, scans)
        if (feed := self._feed) is not None:
            scorer = self._scorer if self._scorer and self._scorer.is_due else None
            feed.hold_firings(scorer is None)
            self._run(feed.work_for(work, scans, work.passed_before(self._survey.stretch_starts)))
            if scorer:
                scorer.complete_to(min(each.after for each in scans))
            if self._scorer and min(batch.rows, MOST_ROWS) > 8 * feed.cost.rows:
                typical = scans[min(len(scans) - 1, 1)]
                feed.measure(batch.with_lanes(batch.lanes, typical.marks), typical.steps)
        report(work.prepared.fraction, Stats(rows=work.stop_row))

    def _feed_for(self, batch: _core.Batch) -> type[RowFeed | SharingFeed | CombiningFeed]:
        if self._by_row:
            return RowFeed
        if self._may_share and (isinstance(self._plan.job.window, Session) or not batch.number_keys()):
            return SharingFeed
        return CountingFeed if self._may_estimate else CombiningFeed

    def _run(self, work: BatchWork) -> None:
        deque(drive_one(_BatchTrial(len(self.trials), self._scorer), work, self._threads), maxlen=0)

    def _finish(self) -> int:
        """Fire the remaining windows and complete the trials. Return the number of windows that needed no scoring."""
        feed = self._feed or CombiningFeed(self._plan, self.trials, marks=self._has_marks)
        self._run(feed.final_work([TimelineScan(step_to(END, self._baseline.time.clock), END)] * len(self.trials)))
        feed.close()
        self._feed = None
        if self._scorer:
            self._scorer.complete_to(END)
            for trial, timeline, score in zip(self.trials, self._timelines, self._scorer.scores, strict=True):
                trial.score = score
                trial.peak_bytes += timeline.time.status()["state_bytes"]
                if feed.cost.rows:
                    seconds_a_row = timeline.seconds / self._survey.rows + feed.cost.seconds_a_row
                    trial.rows_per_second = 1 / max(seconds_a_row, 1e-12)
        return feed.agreed_windows

    def _sample(self, scanned: Baseline, scans: list[TimelineScan]) -> None:
        """Record this batch's samples of delays and watermarks for the charts."""
        times, rows = scanned.prepared.times, self._sample_rows(scanned, _DELAY_SAMPLES)
        arrivals = scanned.clocks_at(rows) if times.arrivals is None else numbers_of(times.arrivals, np.int64)[rows]
        self.delays.append(arrivals.astype(np.float64) - numbers_of(times.events, np.int64)[rows])
        if len(rows := self._sample_rows(scanned, _WATERMARK_SAMPLES)):
            if self._is_coarse:
                rows -= rows % EXACT_ROWS
            self.clocks.append(scanned.clocks_at(rows))
            for trial, scan in zip(self.trials, scans, strict=True):
                trial.watermarks.append(scan.watermarks_at(rows))

    def _sample_rows(self, scanned: Baseline, most: int) -> Int64s:
        """Return the positions in this batch of a sample of at most `most` rows, evenly spaced over the log."""
        return scanned.sampled_rows(self._survey.rows // most + 1)
