"""A contest runs the strategies on a log whose other options are settled, and picks the one to recommend."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s
from engine._arrow.types import duration_type
from engine._lab.outcome import Outcome, is_worse_in_both
from engine._lab.subjects import without_state
from engine._lab.tune.baseline import TunedLog
from engine._lab.tune.bounds import BoundSearch
from engine._lab.tune.by_key import try_by_key
from engine._lab.tune.comparison import HOLDOUT_SCHEMA, TABLE_SCHEMA, Grounds, Traces
from engine._lab.tune.confidence import caveats_of, stretches_of
from engine._lab.tune.constraints import Constraints, keeps_loss
from engine._lab.tune.engines import Engine
from engine._lab.tune.rounding import HEADROOM, rounded_up
from engine._lab.tune.settings import label_for
from engine._lab.tune.survey import Survey, by_half
from engine._lab.tune.trial import Trial
from engine._lab.tune.trial_pass import TrialPass, may_save_rows
from engine._lab.tune.tuning import Tuning
from engine._plan.timing import END, UNSET
from engine._spec.options import Options, could_go_by_key, windows_alone
from engine._spec.quantities import NANOS, Duration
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
from engine._spec.windows import Session, length_of

_RIGHT_SHARE, _BOUNDS_A_PASS = 0.99, 3
_SAVING_TO_BEAT_A_BOUND = 0.2
"""A fixed bound is simpler and portable, so another strategy wins only if it saves this share of the wait."""


def counting_job(job: Options, engine: Engine, *, by_row: bool) -> Options:
    """Return the job with only what decides its late rows and its waits."""
    job = without_state(job) if by_row else windows_alone(job)
    # Flink and Spark count in milliseconds, which this watermark makes the plan do too.
    watermark = "bounded(1ms)" if engine.is_other else None
    return job.replace(aggregates=None, watermark=watermark, emit="updates", early=None, keep=None)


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


class Contest:
    fixed_bound: Strategy
    """After `tuning`, this is the recommendation if that is a fixed bound, and otherwise the best fixed bound."""

    def __init__(
        self, job: Options, log: TunedLog, survey: Survey, limits: Constraints, engine: Engine, named: list[Strategy]
    ) -> None:
        """With no `named` strategies, the contest chooses some that suit the log."""
        self._by_row = log.subject.by_row
        self._job = without_state(job) if self._by_row else job
        self._log, self._survey, self._limits, self._engine, self._named = log, survey, limits, engine, named
        self._trials: dict[object, Trial] = {}
        self._rejected = 0
        self._counting_job = counting_job(job, engine, by_row=self._by_row)
        self._own = job.watermark if engine.allows(job.watermark) and not isinstance(job.watermark, Never) else None
        self._rows_may_be_saved = may_save_rows(self._job)
        self._bounds = BoundSearch(survey, self._late_at, rows_may_be_saved=self._rows_may_be_saved)

    def _bounded(self, delay: int) -> Bounded | None:
        """Return `bounded` with a delay of this many ticks, or None if no duration is that long."""
        nanos = delay * self._survey.timing.tick
        return Bounded(Duration(nanos)) if nanos <= END and delay < END else None

    def _presentable(self, delay: int) -> Bounded | None:
        """Return `bounded` with this delay rounded up to two digits, or None if no duration is that long."""
        exact = self._bounded(delay)
        return exact and Bounded(self._engine.presentable(exact.delay.nanos))

    def _round_bound(self, delay: float | None) -> Strategy:
        survey = self._survey
        rounded = None if delay is None else rounded_up(max(delay, survey.least_delay), survey.round_delays)
        if rounded is None:
            return Never()
        return self._bounded(rounded) or Never() if rounded else Monotonic()

    def _round_bounds(self) -> list[Strategy]:
        """Return candidate bounds with round delays, the last of which is sure to stay within the allowed loss.

        A shorter one comes first if session merges or dedupe may save rows.
        """
        safe = self._survey.safe_delay()
        wanted: list[float | None] = [safe]
        if self._rows_may_be_saved and safe is not None:
            wanted.insert(0, min(HEADROOM * self._bounds.within(self._bounds.allowed), safe))
        return _distinct(map(self._round_bound, wanted))

    def _bounds_by_half(self) -> list[Strategy]:
        """Return the round bound that each half of the log would get alone."""
        survey, found = self._survey, []
        for half, safe in enumerate(survey.safe_delays()):
            run = self._bounds.within_half(half, survey.allowed_by_half[half]) if self._rows_may_be_saved else None
            found.append(self._round_bound(safe if run is None or safe is None else min(HEADROOM * run, safe)))
        return found

    def _run_trials(self, strategies: Iterable[Strategy]) -> TrialPass:
        """Run these strategies in one pass, score their windows if there are any, and remember their trials."""
        replay = TrialPass(self._job, self._log, list(strategies), self._survey, scored=not self._by_row)
        self._trials = {_identity(trial.strategy): trial for trial in replay.trials} | self._trials
        self._rejected = replay.rejected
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
        replay = TrialPass(self._counting_job, self._log, strategies, self._survey, scored=False)
        return [by_half(trial.late) for trial in replay.trials]

    def _default_strategies(self) -> list[Strategy]:
        """Return the strategies to try when the caller names none."""
        survey, bounds, loss = self._survey, self._bounds, self._survey.max_loss
        delays = {bounds.within(allowed) for allowed in (10 * bounds.allowed, bounds.allowed, 0)} - {0}
        defaults: list[Strategy] = [Monotonic(), *filter(None, map(self._presentable, sorted(delays)))]
        own = [] if self._own is None or isinstance(self._own, Hindsight) else [self._own]
        if self._engine.is_other:
            return [*defaults, *own]
        defaults += [Percentile("99%"), Percentile("99.9%", rows=10_000)]
        thousand_rows = survey.clock_span * survey.timing.tick * 1000 / max(survey.rows, 1)
        over = next((unit for unit in "smhd" if NANOS[unit] >= thousand_rows), "w")
        defaults.append(LagStddev(4, over=f"1{over}"))
        if 0 < loss < 1:
            defaults.append(Adaptive(loss))
        return [*defaults, *own, Hindsight()]

    def _trials_of(self, strategies: Iterable[Strategy]) -> list[Trial]:
        return [self._trials[_identity(each)] for each in strategies]

    def _choose(self, bound: Trial, alternatives: list[Trial], main_pass: TrialPass) -> tuple[Trial, bool]:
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
        if (best := self._preferred(fit)) is None:
            return min(safe, key=lambda each: (limits.excess(each, windows), each.inexact_windows)), False
        if self._own is not None and not isinstance(self._own, Hindsight):
            (own,) = self._trials_of([self._own])
            if limits.excess(own, windows) <= 1 and is_worse_in_both(self._outcome(best), self._outcome(own)):
                return own, True
        return best, True

    def _preferred(self, trials: list[Trial], halves: slice = slice(2)) -> Trial | None:
        """Return the trial that waits least on these halves. Unless strategies are named, a fixed bound has an edge."""
        best = _least_waiting(trials, halves)
        simple = _least_waiting((each for each in trials if isinstance(each.strategy, Monotonic | Bounded)), halves)
        if best is None or simple is None or self._named:
            return best
        # A wait is negative where the source's clock is ahead of the one that stamps arrivals.
        wait = simple.mean_wait(halves) or 0
        return best if wait - (best.mean_wait(halves) or 0) >= _SAVING_TO_BEAT_A_BOUND * abs(wait) > 0 else simple

    def _pick_of_half(self, half: int, bound: Trial, alternatives: list[Trial]) -> Trial:
        """Return what one half of the log would pick alone, given its own round bound."""
        allowed = self._survey.allowed_by_half[half]
        safe = [each for each in alternatives if by_half(each.late)[half] <= allowed]
        return self._preferred([bound, *safe], slice(half, half + 1)) or bound

    def _outcome(self, trial: Trial) -> Outcome:
        rows, late = self._survey.counted, sum(trial.late)
        wait = None if isinstance(trial.strategy, Never) else trial.mean_wait()
        return Outcome(rows=rows, late=late, rejected=self._rejected, wait_mean=wait)

    def own_outcome(self) -> Outcome | None:
        """After `tuning`, return the outcome under the job's own strategy, or None if the contest does not know it."""
        if isinstance(self._job.watermark, Never):
            return Outcome(rows=self._survey.counted, late=0, rejected=self._rejected, wait_mean=None)
        return None if self._own is None else self._outcome(self._trials[_identity(self._own)])

    def _holdout(self, candidates: list[Trial]) -> pa.Table:
        """Tabulate the first half's choice on both halves. `candidates[0]` is the first half's smallest bound."""
        allowed = self._survey.allowed_by_half[0]
        choice = (
            _least_waiting((each for each in candidates if by_half(each.late)[0] <= allowed), slice(1)) or candidates[0]
        )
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

    def _run_all(self, strategies: Iterable[Strategy | None]) -> TrialPass:
        """Run the strategies, and return the pass that had most of them."""
        tried = _distinct(filter(None, strategies))
        # A plan reads only one column of watermarks, in that column's unit, so `punctuated` needs its own pass.
        main_pass = self._run_trials(each for each in tried if not isinstance(each, Punctuated))
        for each in tried:
            if isinstance(each, Punctuated):
                self._run_trials([each])
        return main_pass

    def tuning(self) -> Tuning:
        """Run the contest. The caller adds what concerns the job's other options."""
        survey, bounds, limits, named, own = self._survey, self._bounds, self._limits, self._named, self._own
        least = bounds.within(bounds.allowed)
        smallest, first_half_bound = self._presentable(least), self._bounded(bounds.first_half) or Never()
        shown = named or _distinct(self._default_strategies())
        rounds, halves = self._round_bounds(), self._bounds_by_half()
        main_pass = self._run_all([smallest or Never(), *shown, *rounds, *halves, first_half_bound, Monotonic(), own])
        windows = 0 if self._by_row else main_pass.exact_windows

        # The default bounds were fitted to the whole log with no headroom, so no choice may rest on them.
        unfitted = named or [each for each in shown if not isinstance(each, Bounded) or each == own]
        alternatives = self._trials_of(each for each in unfitted if named or not isinstance(each, Monotonic))
        *shorter, sure = self._trials_of(rounds)
        bound = next((each for each in shorter if keeps_loss(each, survey)), sure)
        chosen, is_fit = self._choose(bound, alternatives, main_pass)
        picks = [self._pick_of_half(half, each, alternatives) for half, each in enumerate(self._trials_of(halves))]
        few = int((1 - _RIGHT_SHARE) * windows + 1e-9)
        right = bound.strategy if bound.inexact_windows <= few else self._bound_with(few, main_pass, passes=1)
        self.fixed_bound = chosen.strategy if isinstance(chosen.strategy, Bounded | Monotonic) else bound.strategy
        is_whole_job = not self._log.subject.name
        may_try_keys = not named and is_whole_job and not self._engine.is_other and could_go_by_key(self._job)
        per_key, tries_keys = None, False
        if may_try_keys and isinstance(bound.strategy, Bounded):
            per_key, tries_keys = try_by_key(self._counting_job, self._log, survey, bound.strategy), True
        listed = shown if named else _distinct([*shown, chosen.strategy])
        charted = _distinct([*shown, chosen.strategy, own or chosen.strategy, self.fixed_bound])
        return Tuning(
            after=self._outcome(chosen) if is_fit else None,
            stretches=stretches_of(survey, picks),
            caveats=caveats_of(survey, self._job, by_row=self._by_row),
            engine=self._engine.name,
            table=pa.Table.from_pylist([self._row(trial) for trial in self._trials_of(listed)], TABLE_SCHEMA),
            curve=self._curve(),
            smallest_bound=self._bounded(least),
            recommended=chosen.strategy if is_fit else None,
            per_key=per_key,
            settings={},
            holdout=self._holdout(self._trials_of([first_half_bound, *unfitted])),
            max_loss=survey.max_loss,
            rows=survey.counted,
            windows=windows,
            clock="event time" if self._job.arrival is None else "arrival",
            _traces=self._traces(main_pass, self._trials_of(charted), right),
            _grounds=Grounds(
                closest=chosen.strategy,
                bound=self.fixed_bound,
                right=right,
                most_wrong=limits.most_wrong(windows) if limits.wrong_windows is not None else None,
                most_wait=limits.wait,
                has_tried_keys=tries_keys,
                smallest=smallest,
                own=own,
                keeps_each_half=keeps_loss(chosen, survey),
                may_trade_for_lateness=is_whole_job and "allowed_lateness" not in self._engine.lacks,
            ),
        )

    def _row(self, trial: Trial) -> dict[str, object]:
        row: dict[str, object] = {
            "strategy": str(trial.strategy),
            "late": sum(trial.late),
            "late_share": sum(trial.late) / max(self._survey.counted, 1),
            "wait_mean": trial.mean_wait(),
            "wait_median": trial.seconds(trial.waits.quantile(0.5)),
            "wait_p99": trial.seconds(trial.waits.quantile(0.99)),
        }
        if self._by_row:
            return row
        return row | {
            "wrong_windows": trial.score.wrong,
            "missing_windows": trial.score.missing,
            "worst_error": trial.score.worst_error,
            "refirings": trial.refirings,
            "peak_open_windows": trial.peak_windows,
            "peak_state_bytes": trial.peak_bytes,
            "rows_per_second": trial.rows_per_second,
        }

    def _holdout_row(self, trial: Trial) -> dict[str, object]:
        late, rows = by_half(trial.late), by_half(self._survey.counted_by_stretch)
        return {
            "strategy": str(trial.strategy),
            "first_late_share": late[0] / max(rows[0], 1),
            "first_wait_mean": trial.mean_wait(slice(1)),
            "second_late_share": late[1] / max(rows[1], 1),
            "second_wait_mean": trial.mean_wait(slice(1, 2)),
        }

    def _traces(self, main_pass: TrialPass, shown: list[Trial], right: Strategy | None) -> Traces:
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
            labels={
                str(each): label_for(self._engine, each)
                for each in (*(trial.strategy for trial in tried), right)
                if each
            },
            by_row=self._by_row,
            filters_after_watermarks=self._log.subject.stand_in.job.where is not None
            and self._engine.filters_after_watermarks,
        )
