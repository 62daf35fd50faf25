"""Decides what to try, runs the passes, and puts the result together."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s
from engine._arrow.types import duration_type
from engine._errors import JobError, changing_state
from engine._lab.tune.baseline import rereadable
from engine._lab.tune.bounds import BoundSearch
from engine._lab.tune.comparison import HOLDOUT_SCHEMA, TABLE_SCHEMA, Traces
from engine._lab.tune.contest import Contest
from engine._lab.tune.settings import settings_for
from engine._lab.tune.survey import Survey, most_late
from engine._lab.tune.trial import Trial
from engine._lab.tune.tuning import Tuning
from engine._plan.needs import needs_of
from engine._plan.timing import END, UNSET
from engine._run.log import Log, fitted_to
from engine._run.resources import Resources
from engine._sources.opening import require_end
from engine._spec.options import Options, windows_alone
from engine._spec.quantities import NANOS, Duration, parse_share, show
from engine._spec.watermarks import (
    Adaptive,
    Bounded,
    Hindsight,
    LagStddev,
    Monotonic,
    Never,
    Percentile,
    Punctuated,
    Strategy,
)
from engine._spec.windows import Session

DEFAULT_MAX_LOSS = 0.001


def tune(
    job: Options,
    source: object,
    strategies: Iterable[Strategy | str] | Strategy | str | None = None,
    max_loss: float | str | None = None,
    *,
    threads: int | None = None,
) -> Tuning:
    """Replay a log under each strategy in place of the job's own, and say which waits least within `max_loss`.

    With no strategies, it tries a spread that suits the log. `max_loss` is a share of the rows, 0.001 by default.
    """
    if not isinstance(job, Options):
        raise JobError(f"tune needs a Job and then a source, but was first given {show(job)}.")
    require_end("tune", source)
    job = fitted_to(job, source)
    loss = DEFAULT_MAX_LOSS if max_loss is None else parse_share(max_loss, "max_loss")
    if strategies is not None and (isinstance(strategies, str) or not isinstance(strategies, Iterable)):
        strategies = [strategies]
    threads = Resources.parse(threads, None).threads
    given = [job.replace(watermark=each).watermark for each in strategies or ()]
    marks = tuple(name for each in given or [job.watermark] for name in _mark_columns(job, each))
    needs = needs_of(job.replace(watermark=None, keep=None), threads)
    needs = dataclasses.replace(needs, columns=(*dict.fromkeys(needs.columns + marks),), times=needs.times | {*marks})
    with rereadable(source, needs) as log, changing_state():
        return _Lab(job, log, loss, threads).tuning(given)


def _mark_columns(job: Options, strategy: Strategy) -> list[str]:
    return [strategy.column] if isinstance(strategy, Punctuated) and strategy.column not in job.columns else []


def _identity(strategy: Strategy) -> object:
    """Two of a user's strategies may share a text."""
    return str(strategy) if type(strategy).watermarks is Strategy.watermarks else id(strategy)


def _distinct(strategies: Iterable[Strategy]) -> list[Strategy]:
    return list({_identity(each): each for each in strategies}.values())


def _best(trials: Sequence[Trial], allowed: int, halves: slice) -> Trial | None:
    """Of equals, the first. `hindsight()` cannot run live, so it is only the limit."""
    fit = [each for each in trials if sum(each.late[halves]) <= allowed and not isinstance(each.strategy, Hindsight)]
    waits = [math.inf if (wait := each.mean_wait(halves)) is None else wait for each in fit]
    return fit[waits.index(min(waits))] if fit else None


class _Lab:
    def __init__(self, job: Options, source: object, max_loss: float, threads: int) -> None:
        self._job, self._threads = job, threads
        self._counting = windows_alone(job).replace(
            aggregates=None, watermark=None, emit="updates", early=None, keep=None
        )
        self._log = Log(self._counting, source, Resources(threads))
        self._survey = Survey(self._log, self._log.plan.for_time_alone(), max_loss)
        self._bounds = BoundSearch(
            self._survey, self._late_at, rows_may_be_saved=isinstance(job.window, Session) or bool(job.dedupe)
        )

    def _bounded(self, delay: int) -> Bounded | None:
        """None if no duration is that long."""
        nanos = delay * self._survey.timing.tick
        return Bounded(Duration(nanos)) if nanos <= END and delay < END else None

    def _late_at(self, delays: Sequence[int]) -> list[list[int]]:
        strategies = [Bounded(Duration(delay * self._survey.timing.tick)) for delay in delays]
        contest = Contest(self._counting, self._log, strategies, self._survey, self._threads, judged=False)
        return [trial.late for trial in contest.trials]

    def _spread(self) -> list[Strategy]:
        survey, bounds, loss = self._survey, self._bounds, self._survey.max_loss
        delays = {bounds.within(allowed) for allowed in (10 * bounds.allowed, bounds.allowed, 0)} - {0}
        spread: list[Strategy] = [Monotonic(), *filter(None, map(self._bounded, sorted(delays)))]
        spread += [Percentile("99%"), Percentile("99.9%", rows=10_000)]
        thousand_rows = (survey.last_clock - survey.first_clock) * survey.timing.tick * 1000 / max(survey.rows, 1)
        over = next((unit for unit in "smhd" if NANOS[unit] >= thousand_rows), "w")
        spread.append(LagStddev(4, over=f"1{over}"))
        if 0 < loss < 1:
            spread.append(Adaptive(loss))
        if not isinstance(self._job.watermark, Never | Hindsight):
            spread.append(self._job.watermark)
        return [*spread, Hindsight()]

    def tuning(self, given: list[Strategy]) -> Tuning:
        survey, bounds, half = self._survey, self._bounds, self._survey.half
        smallest = self._bounded(bounds.within(bounds.allowed))
        first_half_bound = self._bounded(bounds.first_half)
        shown = given or _distinct(self._spread())
        tried = _distinct([smallest or Never(), *shown, first_half_bound or Never(), Monotonic()])
        # A plan reads one column of marks, in a unit of its own.
        groups = [[each for each in tried if not isinstance(each, Punctuated)]]
        groups += [[each] for each in tried if isinstance(each, Punctuated)]
        contests = [Contest(self._job, self._log, group, survey, self._threads, judged=True) for group in groups]
        trials = {_identity(trial.strategy): trial for contest in contests[::-1] for trial in contest.trials}

        def trials_of(strategies: Iterable[Strategy]) -> list[Trial]:
            return [trials[_identity(each)] for each in strategies]

        best = _best(trials_of([smallest or Never(), *shown]), bounds.allowed, slice(2))
        assert best is not None
        # The spread's bounds come from the whole log, which the first half must not know.
        blind = given or [each for each in shown if not isinstance(each, Bounded) or each == self._job.watermark]
        candidates = trials_of([first_half_bound or Never(), *blind])
        choice = _best(candidates, most_late(survey.max_loss, half.counted), slice(1)) or candidates[0]
        delays = sorted(bounds.late)
        late = np.array([bounds.late[delay] for delay in delays], np.int64)
        return Tuning(
            table=pa.Table.from_pylist([self._row(trial) for trial in trials_of(shown)], TABLE_SCHEMA),
            curve=pa.table(
                {
                    "delay": pa.array(delays, duration_type(survey.timing.unit)),
                    "late": pa.array(late),
                    "late_share": pa.array(late / max(survey.counted, 1)),
                }
            ),
            smallest_bound=smallest,
            recommended=best.strategy,
            settings=settings_for(self._job, best.strategy, smallest),
            holdout=pa.Table.from_pylist(
                [self._holdout_row(trial) for trial in dict.fromkeys([choice, candidates[0]])], HOLDOUT_SCHEMA
            ),
            max_loss=survey.max_loss,
            rows=survey.counted,
            windows=contests[0].exact_windows,
            clock="event time" if self._job.arrival is None else "arrival",
            _traces=self._traces(contests[0], list(trials.values()), trials_of(shown)),
        )

    def _row(self, trial: Trial) -> dict[str, object]:
        return {
            "strategy": str(trial.strategy),
            "late": sum(trial.late),
            "late_share": sum(trial.late) / max(self._survey.counted, 1),
            "wrong_windows": trial.score.wrong,
            "missing_windows": trial.score.missing,
            "worst_error": trial.score.worst_error,
            "wait_mean": trial.mean_wait(),
            "wait_median": trial.seconds(trial.waits.quantile(0.5)),
            "wait_p99": trial.seconds(trial.waits.quantile(0.99)),
            "refirings": trial.refirings,
            "peak_open_windows": trial.peak_windows,
            "peak_state_bytes": trial.peak_bytes,
            "rows_per_second": trial.rows_per_second,
        }

    def _holdout_row(self, trial: Trial) -> dict[str, object]:
        first = self._survey.half.counted
        return {
            "strategy": str(trial.strategy),
            "first_late_share": trial.late[0] / max(first, 1),
            "first_wait_mean": trial.mean_wait(slice(1)),
            "second_late_share": trial.late[1] / max(self._survey.counted - first, 1),
            "second_wait_mean": trial.mean_wait(slice(1, 2)),
        }

    def _traces(self, contest: Contest, tried: list[Trial], shown: list[Trial]) -> Traces:
        def seconds(ticks: list[Int64s], tick: int) -> NDArray[np.float64]:
            joined = np.concatenate([np.empty(0, np.int64), *ticks])
            return np.where(joined == UNSET, np.nan, joined * (tick / 1e9))

        fixed = [each for each in tried if isinstance(each.strategy, Monotonic | Bounded)]
        return Traces(
            job=self._job,
            rows={str(each.strategy): self._row(each) for each in tried},
            bound_waits={
                getattr(each.strategy, "delay", Duration(0)).total_seconds(): wait
                for each in fixed
                if (wait := each.mean_wait()) is not None
            },
            clocks=seconds(contest.clocks, contest.tick),
            watermarks=[seconds(each.watermarks, each.tick) for each in shown],
            delays=np.concatenate([np.empty(0), *contest.delays]) * (contest.tick / 1e9),
        )
