"""The second pass: every strategy takes the same batches, which are read and prepared once."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._lab.tune.baseline import Baseline, BaselineScan
from engine._lab.tune.loops import step_at, thin
from engine._lab.tune.scoring import Scorer
from engine._lab.tune.survey import Survey
from engine._lab.tune.trial import Fired, Timeline, Trial
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.driver import drive, drive_one
from engine._run.intake import FINISH, Move
from engine._run.log import Log
from engine._run.prepare import Prepared
from engine._run.program import Program
from engine._run.progress import report
from engine._run.results import Stats
from engine._run.stages.contract import KeyedRows
from engine._run.stages.shard import Shard
from engine._run.steps import CLOCK, WATERMARK, Steps, step_to
from engine._spec import aggregates
from engine._spec.options import Options, windows_alone
from engine._spec.quantities import NANOS, Duration
from engine._spec.watermarks import Bounded, Hindsight, Punctuated, Strategy
from engine._spec.windows import Session

_STRIDE = 1024
_BATCHES_BETWEEN_TRIES_TO_THIN = 16
_WATERMARK_SAMPLES, _DELAY_SAMPLES = 600, 100_000
_OF_FIXED_SIZE = tuple(
    getattr(aggregates, name) for name in ("Count", "Sum", "Min", "Max", "Mean", "Variance", "Stddev", "First", "Last")
)


def _planned_for(strategies: Sequence[Strategy]) -> Strategy:
    """A strategy whose plan has the columns, and a tick fine enough, for all of these."""
    for strategy in strategies:
        if isinstance(strategy, Punctuated):
            return strategy
    spans = [span.nanos for each in strategies for span in vars(each).values() if isinstance(span, Duration)]
    return Bounded(Duration(next(tick for tick in NANOS.values() if not any(span % tick for span in spans))))


class _TrialWork(NamedTuple):
    """What every trial is to do with one batch, or with the end of the log."""

    scanned: Baseline | None
    rows: Sequence[KeyedRows | None]
    steps: list[Steps]
    complete_to: int
    """The lowest of the trials' watermarks after it."""


class Contest(Program[Prepared | Move, _TrialWork, Fired, None]):
    """Runs when it is made, with a branch for each trial. If one strategy is `punctuated`, it must be the only one.

    Unless `judged`, it finds only the late rows and the waits.
    """

    def __init__(
        self, job: Options, log: Log, strategies: Sequence[Strategy], survey: Survey, threads: int, *, judged: bool
    ) -> None:
        job = windows_alone(job).replace(watermark=_planned_for(strategies), emit="updates", early=None, keep=None)
        self._plan = plan = log.plan_for(job)
        self._baseline, self._survey, self.tick = BaselineScan(plan, survey.partitions), survey, plan.timing.tick
        if judged:
            strategies = [Hindsight(), *(each for each in strategies if not isinstance(each, Hindsight))]
        weighted, weight = _with_weights(plan)
        half_clock = survey.half.clock * (survey.timing.tick // self.tick)
        self.trials = [Trial(each, weighted, weight, min(max(half_clock, UNSET), END)) for each in strategies]
        self._timelines = [Timeline(each, self._baseline) for each in strategies]
        sessions = isinstance(job.window, Session)
        self._scorer = Scorer(len(strategies), sessions=sessions) if judged else None
        self._can_thin = not (sessions or job.dedupe or plan.is_by_key) and all(
            isinstance(each, _OF_FIXED_SIZE) for each in job.aggregates.values()
        )
        self._unthinned = 0
        self.clocks: list[Int64s] = []
        self.delays: list[NDArray[np.float64]] = []
        self._timed_rows = 0
        parts = log.parts(plan, log.pieces(), survey.outlook)
        deque(drive(self, parts, threads, log.may_read_ahead(plan)), maxlen=0)
        deque(drive_one(self, FINISH, threads), maxlen=0)
        for number, trial in enumerate(self.trials):
            trial.close()
            if self._scorer:
                trial.score = self._scorer.scores[number]
                trial.peak_bytes += self._timelines[number].time.status()["state_bytes"]

    @property
    def exact_windows(self) -> int:
        return self._scorer.exact_windows if self._scorer else 0

    @property
    def branches(self) -> int:
        return len(self.trials)

    def rows_in(self, work: _TrialWork) -> int:
        return self._survey.rows

    def scan(self, item: Prepared | Move) -> _TrialWork:
        if isinstance(item, Move):
            count = len(self.trials)
            return _TrialWork(None, [None] * count, [step_to(END, self._baseline.time.clock)] * count, END)
        scanned = self._baseline.scan(item)
        steps = [timeline.scan(scanned) for timeline in self._timelines]
        positions, weights = self._thin(item, self._sample(scanned, steps))
        for timeline, its_steps in zip(self._timelines, steps, strict=True):
            timeline.before = its_steps[-1].copy() if len(its_steps) else timeline.before
        lanes = [*item.lanes, int64_array(weights)]
        rows = list[KeyedRows]()
        for timeline in self._timelines:
            if not rows or timeline.marks is not None:
                batch = _core.Batch(item.times.events, item.keys, lanes, gaps=item.times.gaps, edges=item.edges)
                batch.marks = timeline.marks
            rows.append(KeyedRows(batch, positions))
        complete_to = min(int(timeline.before[WATERMARK]) for timeline in self._timelines)
        return _TrialWork(scanned, rows, steps, complete_to)

    def apply(self, work: _TrialWork, branch: int) -> Fired:
        first_half = 0 if work.scanned is None else int(work.scanned.passed_before(self._survey.half.row))
        return Fired(branch, *self.trials[branch].apply(work.rows[branch], work.steps[branch], first_half))

    def collect(self, work: _TrialWork, applied: Sequence[Fired]) -> None:
        scanned, last = work.scanned, applied[0].last
        if self._scorer:
            self._scorer.add({each.trial: each.windows for each in applied if each.windows is not None})
            if last:
                self._scorer.complete_to(work.complete_to, last=scanned is None)
        if last and scanned is not None:
            if self._scorer and scanned.prepared.batch.rows > 8 * self._timed_rows:
                self._timed_rows = scanned.prepared.batch.rows
                self._time(scanned)
            report(scanned.prepared.fraction, Stats(rows=scanned.stop_row))

    def _thin(self, prepared: Prepared, ceilings: Int64s) -> tuple[Any, Int64s]:
        """With few keys, most rows are the same to every strategy, and are counted once for all."""
        if self._can_thin and self._unthinned % _BATCHES_BETWEEN_TRIES_TO_THIN == 0:
            times = numbers_of(prepared.times.events, np.int64)
            if thinned := thin(self._plan.timing.grid(), prepared.edges, times, prepared.keys, ceilings, _STRIDE):
                return thinned
        self._unthinned += 1
        return None, np.ones(prepared.batch.rows, np.int64)

    def _sample(self, scanned: Baseline, timelines: list[Steps]) -> Int64s:
        """Takes notes for the charts. Gives the highest of all watermarks at the end of each stride."""
        times, rows = scanned.prepared.times, self._spaced(scanned, _DELAY_SAMPLES)
        if times.arrivals is None:
            arrivals = step_at(scanned.before, scanned.steps, rows)[:, CLOCK]
        else:
            arrivals = numbers_of(times.arrivals, np.int64)[rows]
        self.delays.append(arrivals.astype(np.float64) - numbers_of(times.events, np.int64)[rows])
        rows = self._spaced(scanned, _WATERMARK_SAMPLES)
        self.clocks.append(step_at(scanned.before, scanned.steps, rows)[:, CLOCK])
        wanted = np.append(rows, np.arange(0, scanned.prepared.batch.rows, _STRIDE) + _STRIDE - 1)
        marks = [step_at(each.before, steps, wanted) for each, steps in zip(self._timelines, timelines, strict=True)]
        for trial, mark in zip(self.trials, marks, strict=True):
            if len(rows):
                trial.watermarks.append(mark[: len(rows), WATERMARK].copy())
        ceilings: Int64s = np.max([mark[len(rows) :, WATERMARK] for mark in marks], axis=0)
        return ceilings

    def _spaced(self, scanned: Baseline, most: int) -> NDArray[np.intp]:
        """This batch's part of at most so many rows, evenly spaced over the log."""
        spacing = self._survey.rows // most + 1
        first = scanned.first_row + -scanned.first_row % spacing
        rows: NDArray[np.intp] = scanned.passed_before(np.arange(first, scanned.stop_row, spacing))
        return rows[rows < scanned.prepared.batch.rows]

    def _time(self, scanned: Baseline) -> None:
        """The trials share work, so their speed is that of a run of their own over one batch."""
        prepared = replace(scanned.prepared)  # A scan by key leaves its marks on the batch.
        batch, scanned = prepared.batch, replace(scanned, prepared=prepared)
        for trial in self.trials:
            timeline = Timeline(trial.strategy, self._baseline, shortcut=False)
            shard, start = Shard(self._plan), time.thread_time()
            shard.apply_whole(KeyedRows(batch, None), timeline.scan(scanned))
            trial.rows_per_second = batch.rows / max(time.thread_time() - start, 1e-9)


def _with_weights(plan: Plan) -> tuple[Plan, str]:
    """The plan with one more lane, the last, which sums how many rows each row stands for."""
    job, name = plan.job, "_rows"
    while name in (*plan.schema.names, *job.columns, *job.aggregates):
        name += "_"
    job = job.replace(aggregates={**job.aggregates, name: aggregates.Sum(name)})
    return Plan(job, plan.schema.append(pa.field(name, pa.int64())), learned=plan.learned), name
