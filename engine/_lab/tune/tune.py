"""This module chooses the strategies to try, runs the passes over the log, and assembles the `Tuning`."""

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
from engine._lab.tune.by_key import try_by_key
from engine._lab.tune.comparison import HOLDOUT_SCHEMA, TABLE_SCHEMA, Grounds, Traces
from engine._lab.tune.constraints import Constraints, keeps_loss
from engine._lab.tune.rounding import HEADROOM, rounded_up
from engine._lab.tune.settings import settings_for
from engine._lab.tune.survey import Survey
from engine._lab.tune.trial import Trial
from engine._lab.tune.trial_pass import TrialPass, may_save_rows
from engine._lab.tune.tuning import Tuning
from engine._plan.needs import needs_of, time_order_of
from engine._plan.timing import END, UNSET
from engine._run.job_sources import fitted_to
from engine._run.log import Log
from engine._run.reading import in_widest_types
from engine._run.resources import Resources
from engine._sources.opening import require_end
from engine._spec.options import Options, could_go_by_key, windows_alone
from engine._spec.quantities import NANOS, Duration, DurationLike, show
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
from engine._spec.windows import Session, length_of, stride_of

_RIGHT_SHARE, _BOUNDS_A_PASS = 0.99, 3
_SHARE_TO_BEAT_A_BOUND = 0.8
"""A fixed bound is simpler and portable, so another strategy wins only with at most this share of its wait."""


def tune(
    job: Options,
    source: object,
    strategies: Iterable[Strategy | str] | Strategy | str | None = None,
    max_loss: float | str | None = None,
    *,
    max_wrong_windows: int | float | str | None = None,
    max_wait: DurationLike | None = None,
    threads: int | None = None,
) -> Tuning:
    """Replay a log under each strategy in place of the job's own, and say which waits least within `max_loss`.

    With no strategies, `tune` tries a range that suits the log. `max_loss` is a share of the rows, 0.001 by default.
    `max_wrong_windows` is a number of windows or a share of them, and `max_wait` limits the mean wait.
    """
    if not isinstance(job, Options):
        raise JobError(f"tune needs a Job and then a source, but was first given {show(job)}.")
    require_end("tune", source)
    job = fitted_to(job, source)
    limits = Constraints.parse(max_loss, max_wrong_windows, max_wait)
    if strategies is not None and (isinstance(strategies, str) or not isinstance(strategies, Iterable)):
        strategies = [strategies]
    threads = Resources.parse(threads, None).threads
    given = [job.replace(watermark=each).watermark for each in strategies or ()]
    marks = tuple(name for each in given or [job.watermark] for name in _punctuation_input_columns(job, each))
    needs = needs_of(job.replace(watermark=None, keep=None), threads)
    columns = tuple(dict.fromkeys(needs.columns + marks))
    needs = dataclasses.replace(needs, columns=columns, times=needs.times | {*marks}, time_order=time_order_of(job))
    with rereadable(source, needs) as log, changing_state():
        return in_widest_types(log, lambda: _Tuner(job, log, limits, threads).tuning(given))


def _punctuation_input_columns(job: Options, strategy: Strategy) -> list[str]:
    return [strategy.column] if isinstance(strategy, Punctuated) and strategy.column not in job.columns else []


def _identity(strategy: Strategy) -> object:
    """Return a key that tells strategies apart. Two user-defined strategies may have the same text."""
    return str(strategy) if type(strategy).watermarks is Strategy.watermarks else id(strategy)


def _distinct(strategies: Iterable[Strategy]) -> list[Strategy]:
    return list({_identity(each): each for each in strategies}.values())


def _least_waiting(trials: Iterable[Trial], halves: slice = slice(2)) -> Trial | None:
    """Return the first trial with the least mean wait, ignoring `hindsight()`, which cannot run live."""
    fit = [each for each in trials if not isinstance(each.strategy, Hindsight)]
    waits = [math.inf if (wait := each.mean_wait(halves)) is None else wait for each in fit]
    return fit[waits.index(min(waits))] if fit else None


class _Tuner:
    def __init__(self, job: Options, source: object, limits: Constraints, threads: int) -> None:
        self._job, self._limits, self._threads = job, limits, threads
        self._trials: dict[object, Trial] = {}
        self._counting_job = windows_alone(job).replace(
            aggregates=None, watermark=None, emit="updates", early=None, keep=None
        )
        self._log = Log(self._counting_job, source, Resources(threads))
        self._survey = Survey(self._log, self._log.plan.for_time_alone(), limits.loss)
        self._rows_may_be_saved = may_save_rows(job)
        self._bounds = BoundSearch(self._survey, self._late_at, rows_may_be_saved=self._rows_may_be_saved)

    def _bounded(self, delay: int) -> Bounded | None:
        """Return `bounded` with a delay of this many ticks, or None if no duration is that long."""
        nanos = delay * self._survey.timing.tick
        return Bounded(Duration(nanos)) if nanos <= END and delay < END else None

    def _round_bounds(self) -> list[Strategy]:
        """Return candidate bounds with round delays, the last of which is sure to stay within the allowed loss.

        A shorter one comes first if session merges or dedupe may save rows. A log with any disorder gets some delay.
        """
        survey, window = self._survey, self._job.window
        if (safe := survey.safe_delay()) is None:
            return [Never()]
        least = 0.0
        if survey.out_of_order:
            scale = (window.gap or Duration(NANOS["m"])).nanos if isinstance(window, Session) else stride_of(window)
            least = max(min(scale / 100, NANOS["s"]) / survey.timing.tick, 1)
        wanted: list[float] = [safe]
        if self._rows_may_be_saved:
            wanted.insert(0, min(HEADROOM * self._bounds.within(self._bounds.allowed), safe))
        delays = [rounded_up(max(each, least), survey.round_delays) or 0 for each in wanted]
        return _distinct(self._bounded(delay) or Never() if delay else Monotonic() for delay in delays)

    def _run_trials(self, strategies: Iterable[Strategy]) -> TrialPass:
        """Run and score these strategies in one pass, and remember their trials."""
        replay = TrialPass(self._job, self._log, list(strategies), self._survey, self._threads, scored=True)
        self._trials = {_identity(trial.strategy): trial for trial in replay.trials} | self._trials
        return replay

    def _fixed_trials(self) -> dict[int, Trial]:
        """Return the trials of fixed bounds so far, by their delay in ticks."""
        span = self._survey.timing.span
        fixed = (each for each in self._trials.values() if isinstance(each.strategy, Monotonic | Bounded))
        return {span(getattr(each.strategy, "delay", None)): each for each in fixed}

    def _bound_with(self, most_wrong: int, main_pass: TrialPass, passes: int) -> Strategy | None:
        """Return a round bound with at most `most_wrong` inexact windows: the least, unless `passes` run out."""
        if (inexact := main_pass.inexact_by_delay) is None:
            return self._search_for_bound(most_wrong, passes)
        enough = self._survey.round_delays[inexact <= most_wrong].tolist()
        return (self._bounded(enough[0]) if enough[0] else Monotonic()) if enough else None

    def _search_for_bound(self, most_wrong: int, passes: int) -> Strategy | None:
        """Narrow the round delays down with further passes. A longer delay never makes more windows inexact."""
        survey, window = self._survey, self._job.window
        # No row lags further than the one that needs the longest delay, and a window more.
        reach = (window.gap or Duration(NANOS["d"])).nanos if isinstance(window, Session) else length_of(window)
        sure = self._bounds.within(0) + survey.timing.lateness + reach // survey.timing.tick
        candidates = survey.round_delays[: np.searchsorted(survey.round_delays, sure) + 1].tolist()
        while True:
            fixed = self._fixed_trials()
            low = max((delay for delay, each in fixed.items() if each.inexact_windows > most_wrong), default=-1)
            enough = [delay for delay in fixed if delay > low]
            best = min((delay for delay in candidates if delay in enough), default=None)
            top = rounded_up(min(enough), survey.round_delays) if enough else None
            between = [delay for delay in candidates if low < delay <= (top or sure * 2) and delay not in fixed]
            between = [delay for delay in between if best is None or delay < best]
            if not between or (best is not None and passes <= 0):
                return None if best is None else fixed[best].strategy
            picks = np.unique(np.linspace(len(between) - 1, 0, _BOUNDS_A_PASS + 1)[:-1].astype(int))
            self._run_trials(Bounded(Duration(between[at] * survey.timing.tick)) for at in picks)
            passes -= 1

    def _late_at(self, delays: Sequence[int]) -> list[list[int]]:
        """Run `bounded` at each delay, and return its late rows in the two halves of the log."""
        strategies = [Bounded(Duration(delay * self._survey.timing.tick)) for delay in delays]
        replay = TrialPass(self._counting_job, self._log, strategies, self._survey, self._threads, scored=False)
        return [trial.late for trial in replay.trials]

    def _default_strategies(self) -> list[Strategy]:
        """Return the strategies to try when the caller names none."""
        survey, bounds, loss = self._survey, self._bounds, self._survey.max_loss
        delays = {bounds.within(allowed) for allowed in (10 * bounds.allowed, bounds.allowed, 0)} - {0}
        defaults: list[Strategy] = [Monotonic(), *filter(None, map(self._bounded, sorted(delays)))]
        defaults += [Percentile("99%"), Percentile("99.9%", rows=10_000)]
        thousand_rows = (survey.last_clock - survey.first_clock) * survey.timing.tick * 1000 / max(survey.rows, 1)
        over = next((unit for unit in "smhd" if NANOS[unit] >= thousand_rows), "w")
        defaults.append(LagStddev(4, over=f"1{over}"))
        if 0 < loss < 1:
            defaults.append(Adaptive(loss))
        if not isinstance(self._job.watermark, Never | Hindsight):
            defaults.append(self._job.watermark)
        return [*defaults, Hindsight()]

    def _trials_of(self, strategies: Iterable[Strategy]) -> list[Trial]:
        return [self._trials[_identity(each)] for each in strategies]

    def _choose(
        self, bound: Trial, alternatives: list[Trial], main_pass: TrialPass, *, prefers_bounds: bool
    ) -> tuple[Trial, bool]:
        """Return the recommended trial, or else the closest one, and whether it meets the limits."""
        survey, limits, windows = self._survey, self._limits, main_pass.exact_windows
        offered, most_wrong = [bound, *alternatives], limits.most_wrong(windows)
        passes = len(survey.round_delays)
        if bound.inexact_windows > most_wrong and (longer := self._bound_with(most_wrong, main_pass, passes)):
            if _identity(longer) not in self._trials:
                self._run_trials([longer])
            offered += self._trials_of([longer])
        safe = [each for each in offered if keeps_loss(each, survey) and not isinstance(each.strategy, Hindsight)]
        safe = safe or [bound]
        fit = [each for each in safe if limits.excess(each, windows) <= 1]
        best = _least_waiting(fit)
        simple = _least_waiting(each for each in fit if each in self._fixed_trials().values())
        if best is None:
            return min(safe, key=lambda each: (limits.excess(each, windows), each.inexact_windows)), False
        if simple and prefers_bounds and (best.mean_wait() or 0) > _SHARE_TO_BEAT_A_BOUND * (simple.mean_wait() or 0):
            return simple, True
        return best, True

    def _holdout(self, candidates: list[Trial]) -> pa.Table:
        """Tabulate the first half's choice on both halves. `candidates[0]` is the first half's smallest bound."""
        allowed = self._survey.allowed_by_half[0]
        choice = _least_waiting((each for each in candidates if each.late[0] <= allowed), slice(1)) or candidates[0]
        return pa.Table.from_pylist(
            list(map(self._holdout_row, dict.fromkeys([choice, candidates[0]]))), HOLDOUT_SCHEMA
        )

    def _curve(self) -> pa.Table:
        """Tabulate the late rows of `bounded` against its delay."""
        known, tick = dict(self._bounds.late), self._survey.timing.tick
        if self._rows_may_be_saved:
            fixed = self._fixed_trials()
            known |= {delay: sum(each.late) for delay, each in fixed.items() if each.tick == tick or not delay}
        delays = sorted(known)
        late = np.array([known[delay] for delay in delays], np.int64)
        spans = pa.array(delays, duration_type(self._survey.timing.unit))
        return pa.table({"delay": spans, "late": late, "late_share": late / max(self._survey.counted, 1)})

    def tuning(self, given: list[Strategy]) -> Tuning:
        survey, bounds, limits = self._survey, self._bounds, self._limits
        smallest = self._bounded(bounds.within(bounds.allowed))
        first_half_bound = self._bounded(bounds.first_half) or Never()
        shown, rounds = given or _distinct(self._default_strategies()), self._round_bounds()
        tried = _distinct([smallest or Never(), *shown, *rounds, first_half_bound, Monotonic()])
        # A plan reads only one column of watermarks, in that column's unit, so `punctuated` needs its own pass.
        main_pass = self._run_trials(each for each in tried if not isinstance(each, Punctuated))
        for each in tried:
            if isinstance(each, Punctuated):
                self._run_trials([each])
        windows = main_pass.exact_windows

        # The default bounds were fitted to the whole log with no headroom, so no choice may rest on them.
        unfitted = given or [each for each in shown if not isinstance(each, Bounded) or each == self._job.watermark]
        alternatives = self._trials_of(each for each in unfitted if given or not isinstance(each, Monotonic))
        round_ones = self._trials_of(rounds)
        bound = next((each for each in round_ones if keeps_loss(each, survey)), round_ones[-1])
        chosen, is_fit = self._choose(bound, alternatives, main_pass, prefers_bounds=not given)
        few = int((1 - _RIGHT_SHARE) * windows + 1e-9)
        right = bound.strategy if bound.inexact_windows <= few else self._bound_with(few, main_pass, passes=1)
        pasted = chosen.strategy if isinstance(chosen.strategy, Bounded | Monotonic) else bound.strategy
        per_key, tries_keys = None, False
        if not given and could_go_by_key(self._job) and isinstance(bound.strategy, Bounded):
            per_key = try_by_key(self._counting_job, self._log, survey, bound.strategy, self._threads)
            tries_keys = True
        return Tuning(
            table=pa.Table.from_pylist([self._row(trial) for trial in self._trials_of(shown)], TABLE_SCHEMA),
            curve=self._curve(),
            smallest_bound=smallest,
            recommended=chosen.strategy if is_fit else None,
            per_key=per_key,
            settings=settings_for(self._job, chosen.strategy, pasted) if is_fit else {},
            holdout=self._holdout(self._trials_of([first_half_bound, *unfitted])),
            max_loss=survey.max_loss,
            rows=survey.counted,
            windows=windows,
            clock="event time" if self._job.arrival is None else "arrival",
            _traces=self._traces(main_pass, self._trials_of(_distinct([*shown, chosen.strategy, pasted]))),
            _grounds=Grounds(
                chosen.strategy,
                pasted,
                right,
                limits.most_wrong(windows) if limits.wrong_windows is not None else None,
                limits.wait,
                tries_keys,
                np.concatenate(survey.partition_lags) * (survey.timing.tick / 1e9),
            ),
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

    def _traces(self, main_pass: TrialPass, shown: list[Trial]) -> Traces:
        def seconds(ticks: list[Int64s], tick: int) -> NDArray[np.float64]:
            joined = np.concatenate([np.empty(0, np.int64), *ticks])
            return np.where(joined == UNSET, np.nan, joined * (tick / 1e9))

        tried = self._trials.values()
        return Traces(
            job=self._job,
            rows={str(each.strategy): self._row(each) for each in tried},
            bound_waits={
                getattr(each.strategy, "delay", Duration(0)).total_seconds(): wait
                for each in tried
                if isinstance(each.strategy, Monotonic | Bounded) and (wait := each.mean_wait()) is not None
            },
            clocks=seconds(main_pass.clocks, main_pass.tick),
            watermarks=[(each.strategy, seconds(each.watermarks, each.tick)) for each in shown],
            delays=np.concatenate([np.empty(0), *main_pass.delays]) * (main_pass.tick / 1e9),
        )
