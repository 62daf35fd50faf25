"""The second pass: every strategy takes the same batches, which are read and prepared once."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, numbers_of
from engine._lab.tune.loops import step_at, thin
from engine._lab.tune.reading import CLOCK, WATERMARK, Reading, Scanned, Steps, ahead
from engine._lab.tune.scoring import Scorer
from engine._lab.tune.survey import Survey
from engine._lab.tune.trial import Timeline, Trial
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.prepare import Prepared
from engine._run.shard import Shard
from engine._spec import aggregates
from engine._spec.options import Options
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


class Contest:
    """Runs when it is made. If one strategy is `punctuated`, it must be the only one.

    Unless `judged`, it finds only the late rows and the waits.
    """

    def __init__(
        self,
        job: Options,
        source: object,
        strategies: Sequence[Strategy],
        survey: Survey,
        threads: int,
        *,
        judged: bool,
    ) -> None:
        job = job.replace(watermark=_planned_for(strategies), emit="updates", early=None, keep=None)
        self._reading, self._survey = Reading(job, source, threads, survey.partitions), survey
        self._plan = plan = self._reading.plan
        self.tick = plan.timing.tick
        if judged:
            strategies = [Hindsight(), *(each for each in strategies if not isinstance(each, Hindsight))]
        weighted, weight = _with_weights(plan)
        half_clock = survey.half.clock * (survey.timing.tick // self.tick)
        self.trials = [Trial(each, weighted, weight, min(max(half_clock, UNSET), END)) for each in strategies]
        self._timelines = [Timeline(each, self._reading) for each in strategies]
        sessions = isinstance(job.window, Session)
        self._scorer = Scorer(len(strategies), sessions=sessions) if judged else None
        self._can_thin = not sessions and all(isinstance(each, _OF_FIXED_SIZE) for each in job.aggregates.values())
        self._unthinned = 0
        self.clocks: list[Int64s] = []
        self.delays: list[NDArray[np.float64]] = []
        with ThreadPoolExecutor(threads, "floodmark") as executor:
            self._map: Callable[..., Iterator[Any]] = executor.map if threads > 1 else map
            self._run()

    @property
    def exact_windows(self) -> int:
        return self._scorer.exact_windows if self._scorer else 0

    def _run(self) -> None:
        longest = 0
        batches = self._survey.looking_ahead(self._reading)
        for scanned, timelines in ahead(map(self._scan, batches), self._reading.threads):
            if self._scorer and scanned.prepared.batch.rows > 8 * longest:
                longest = scanned.prepared.batch.rows
                self._time(scanned)
            self._apply(scanned, timelines)
            self._reading.report(scanned)
        fired = list(self._map(lambda trial: trial.finish(self._reading.scanner.clock), self.trials))
        if self._scorer:
            self._scorer.add(fired, END, last=True)
            for trial, score, timeline in zip(self.trials, self._scorer.scores, self._timelines, strict=True):
                trial.score = score
                trial.peak_bytes += timeline.scanner.state_bytes

    def _scan(self, scanned: Scanned) -> tuple[Scanned, list[Steps]]:
        spread = self._map if self._reading.threads > 2 else map
        return scanned, list(spread(lambda timeline: timeline.scan(scanned), self._timelines))

    def _apply(self, scanned: Scanned, timelines: list[Steps]) -> None:
        prepared, times = scanned.prepared, scanned.prepared.times
        positions, weights = self._thin(prepared, self._sample(scanned, timelines))
        lanes = [*prepared.lanes, pa.array(weights)]
        batch = _core.Batch(times.events, prepared.keys, lanes, gaps=times.gaps, edges=prepared.edges)
        first_half = int(scanned.passed_before(self._survey.half.row))
        spread = self._map if positions is None else map
        fired = list(
            spread(lambda trial, steps: trial.apply(batch, steps, positions, first_half), self.trials, timelines)
        )
        if self._scorer:
            self._scorer.add(fired, min(trial.before[WATERMARK] for trial in self.trials))

    def _thin(self, prepared: Prepared, ceilings: Int64s) -> tuple[Any, Int64s]:
        """With few keys, most rows are the same to every strategy, and are counted once for all."""
        if self._can_thin and self._unthinned % _BATCHES_BETWEEN_TRIES_TO_THIN == 0:
            times = numbers_of(prepared.times.events, np.int64)
            if thinned := thin(self._plan.timing.grid(), prepared.edges, times, prepared.keys, ceilings, _STRIDE):
                return thinned
        self._unthinned += 1
        return None, np.ones(prepared.batch.rows, np.int64)

    def _sample(self, scanned: Scanned, timelines: list[Steps]) -> Int64s:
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
        marks = [step_at(each.before, steps, wanted) for each, steps in zip(self.trials, timelines, strict=True)]
        for trial, mark in zip(self.trials, marks, strict=True):
            if len(rows):
                trial.watermarks.append(mark[: len(rows), WATERMARK].copy())
        ceilings: Int64s = np.max([mark[len(rows) :, WATERMARK] for mark in marks], axis=0)
        return ceilings

    def _spaced(self, scanned: Scanned, most: int) -> NDArray[np.intp]:
        """This batch's part of at most so many rows, evenly spaced over the log."""
        spacing = self._survey.rows // most + 1
        first = scanned.first_row + -scanned.first_row % spacing
        rows: NDArray[np.intp] = scanned.passed_before(np.arange(first, scanned.stop_row, spacing))
        return rows[rows < scanned.prepared.batch.rows]

    def _time(self, scanned: Scanned) -> None:
        """The trials share work, so their speed is that of a run of their own over one batch."""
        batch = scanned.prepared.batch
        for trial in self.trials:
            timeline = Timeline(trial.strategy, self._reading, shortcut=False)
            shard, start = Shard(self._plan, UNSET, UNSET), time.thread_time()
            shard.apply(batch, timeline.scan(scanned), None)
            trial.rows_per_second = batch.rows / max(time.thread_time() - start, 1e-9)


def _with_weights(plan: Plan) -> tuple[Plan, str]:
    """The plan with one more lane, the last, which sums how many rows each row stands for."""
    job, name = plan.job, "_rows"
    while name in (*plan.schema.names, *job.columns, *job.aggregates):
        name += "_"
    job = job.replace(aggregates={**job.aggregates, name: aggregates.Sum(name)})
    return Plan(job, plan.schema.append(pa.field(name, pa.int64())), readers=plan.timing.readers), name
