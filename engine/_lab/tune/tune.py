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
from engine._lab.tune.by_key import try_by_key
from engine._lab.tune.comparison import HOLDOUT_SCHEMA, TABLE_SCHEMA, Grounds, Traces
from engine._lab.tune.contest import Contest, may_save_rows
from engine._lab.tune.demands import Demands, keeps_loss
from engine._lab.tune.rounding import HEADROOM, rounded_up
from engine._lab.tune.settings import settings_for
from engine._lab.tune.survey import Survey
from engine._lab.tune.trial import Trial
from engine._lab.tune.tuning import Tuning
from engine._plan.needs import needs_of, time_order_of
from engine._plan.timing import END, UNSET
from engine._run.log import Log, fitted_to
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
_WORTH_AN_ESTIMATE = 0.8
"""A bound is easier to reason about and to paste elsewhere, so another strategy must wait this much less."""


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

    With no strategies, it tries a spread that suits the log. `max_loss` is a share of the rows, 0.001 by default.
    `max_wrong_windows` is a number of windows or a share of them, and `max_wait` limits the mean wait.
    """
    if not isinstance(job, Options):
        raise JobError(f"tune needs a Job and then a source, but was first given {show(job)}.")
    require_end("tune", source)
    job = fitted_to(job, source)
    demands = Demands.parse(max_loss, max_wrong_windows, max_wait)
    if strategies is not None and (isinstance(strategies, str) or not isinstance(strategies, Iterable)):
        strategies = [strategies]
    threads = Resources.parse(threads, None).threads
    given = [job.replace(watermark=each).watermark for each in strategies or ()]
    marks = tuple(name for each in given or [job.watermark] for name in _mark_columns(job, each))
    needs = needs_of(job.replace(watermark=None, keep=None), threads)
    columns = tuple(dict.fromkeys(needs.columns + marks))
    needs = dataclasses.replace(needs, columns=columns, times=needs.times | {*marks}, time_order=time_order_of(job))
    with rereadable(source, needs) as log, changing_state():
        return in_widest_types(log, lambda: _Lab(job, log, demands, threads).tuning(given))


def _mark_columns(job: Options, strategy: Strategy) -> list[str]:
    return [strategy.column] if isinstance(strategy, Punctuated) and strategy.column not in job.columns else []


def _identity(strategy: Strategy) -> object:
    """Two of a user's strategies may share a text."""
    return str(strategy) if type(strategy).watermarks is Strategy.watermarks else id(strategy)


def _distinct(strategies: Iterable[Strategy]) -> list[Strategy]:
    return list({_identity(each): each for each in strategies}.values())


def _quickest(trials: Iterable[Trial], halves: slice = slice(2)) -> Trial | None:
    """Of equals, the first. `hindsight()` cannot run live, so it is only the limit."""
    fit = [each for each in trials if not isinstance(each.strategy, Hindsight)]
    waits = [math.inf if (wait := each.mean_wait(halves)) is None else wait for each in fit]
    return fit[waits.index(min(waits))] if fit else None


class _Lab:
    def __init__(self, job: Options, source: object, demands: Demands, threads: int) -> None:
        self._job, self._demands, self._threads = job, demands, threads
        self._trials: dict[object, Trial] = {}
        self._counting = windows_alone(job).replace(
            aggregates=None, watermark=None, emit="updates", early=None, keep=None
        )
        self._log = Log(self._counting, source, Resources(threads))
        self._survey = Survey(self._log, self._log.plan.for_time_alone(), demands.loss)
        self._rows_may_be_saved = may_save_rows(job)
        self._bounds = BoundSearch(self._survey, self._late_at, rows_may_be_saved=self._rows_may_be_saved)

    def _bounded(self, delay: int) -> Bounded | None:
        """None if no duration is that long."""
        nanos = delay * self._survey.timing.tick
        return Bounded(Duration(nanos)) if nanos <= END and delay < END else None

    def _round_bounds(self) -> list[Strategy]:
        """The last keeps the loss. Where merges save rows, a shorter one may. Disorder always gets some delay."""
        survey, window = self._survey, self._job.window
        if (safe := survey.safe_delay()) is None:
            return [Never()]
        least = 0.0
        if survey.out_of_order:
            scale = (window.gap or Duration(NANOS["m"])).nanos if isinstance(window, Session) else stride_of(window)
            least = max(min(scale / 100, NANOS["s"]) / survey.timing.tick, 1)
        wanted = (min(HEADROOM * self._bounds.within(self._bounds.allowed), safe), safe)
        delays = [rounded_up(max(each, least), survey.ladder) or 0 for each in wanted[not self._rows_may_be_saved :]]
        return _distinct(self._bounded(delay) or Never() if delay else Monotonic() for delay in delays)

    def _judge(self, strategies: Iterable[Strategy]) -> Contest:
        contest = Contest(self._job, self._log, list(strategies), self._survey, self._threads, judged=True)
        self._trials = {_identity(trial.strategy): trial for trial in contest.trials} | self._trials
        return contest

    def _fixed(self) -> dict[int, Trial]:
        """The bounds that have been tried, by their delays."""
        span = self._survey.timing.span
        fixed = (each for each in self._trials.values() if isinstance(each.strategy, Monotonic | Bounded))
        return {span(getattr(each.strategy, "delay", None)): each for each in fixed}

    def _bound_with(self, most_wrong: int, contest: Contest, passes: int) -> Strategy | None:
        """A round one, and the least if the contest can tell it or there are enough passes to find it."""
        if (not_right := contest.not_right_by_delay) is None:
            return self._search_for_bound(most_wrong, passes)
        enough = self._survey.ladder[not_right <= most_wrong].tolist()
        return (self._bounded(enough[0]) if enough[0] else Monotonic()) if enough else None

    def _search_for_bound(self, most_wrong: int, passes: int) -> Strategy | None:
        """A longer delay spoils no window."""
        survey, window = self._survey, self._job.window
        # No row lags further than the one that needs the longest delay, and a window more.
        reach = (window.gap or Duration(NANOS["d"])).nanos if isinstance(window, Session) else length_of(window)
        sure = self._bounds.within(0) + survey.timing.lateness + reach // survey.timing.tick
        ladder = survey.ladder[: np.searchsorted(survey.ladder, sure) + 1].tolist()
        while True:
            fixed = self._fixed()
            low = max((delay for delay, each in fixed.items() if each.not_right > most_wrong), default=-1)
            enough = [delay for delay in fixed if delay > low]
            best = min((delay for delay in ladder if delay in enough), default=None)
            top = rounded_up(min(enough), survey.ladder) if enough else None
            between = [delay for delay in ladder if low < delay <= (top or sure * 2) and delay not in fixed]
            between = [delay for delay in between if best is None or delay < best]
            if not between or (best is not None and passes <= 0):
                return None if best is None else fixed[best].strategy
            picks = np.unique(np.linspace(len(between) - 1, 0, _BOUNDS_A_PASS + 1)[:-1].astype(int))
            self._judge(Bounded(Duration(between[at] * survey.timing.tick)) for at in picks)
            passes -= 1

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

    def _trials_of(self, strategies: Iterable[Strategy]) -> list[Trial]:
        return [self._trials[_identity(each)] for each in strategies]

    def _choose(
        self, bound: Trial, rivals: list[Trial], contest: Contest, *, prefers_bounds: bool
    ) -> tuple[Trial, bool]:
        """The recommendation or else what comes closest, and whether it keeps the limits."""
        survey, demands, windows = self._survey, self._demands, contest.exact_windows
        offered, most_wrong = [bound, *rivals], demands.most_wrong(windows)
        if bound.not_right > most_wrong and (longer := self._bound_with(most_wrong, contest, len(survey.ladder))):
            if _identity(longer) not in self._trials:
                self._judge([longer])
            offered += self._trials_of([longer])
        safe = [each for each in offered if keeps_loss(each, survey) and not isinstance(each.strategy, Hindsight)]
        safe = safe or [bound]
        fit = [each for each in safe if demands.excess(each, windows) <= 1]
        best, simple = _quickest(fit), _quickest(each for each in fit if each in self._fixed().values())
        if best is None:
            return min(safe, key=lambda each: (demands.excess(each, windows), each.not_right)), False
        if simple and prefers_bounds and (best.mean_wait() or 0) > _WORTH_AN_ESTIMATE * (simple.mean_wait() or 0):
            return simple, True
        return best, True

    def _holdout(self, candidates: list[Trial]) -> pa.Table:
        """The first of them is the first half's smallest bound."""
        allowed = self._survey.allowed_by_half[0]
        choice = _quickest((each for each in candidates if each.late[0] <= allowed), slice(1)) or candidates[0]
        return pa.Table.from_pylist(
            list(map(self._holdout_row, dict.fromkeys([choice, candidates[0]]))), HOLDOUT_SCHEMA
        )

    def _curve(self) -> pa.Table:
        known, tick = dict(self._bounds.late), self._survey.timing.tick
        if self._rows_may_be_saved:
            known |= {delay: sum(each.late) for delay, each in self._fixed().items() if each.tick == tick or not delay}
        delays = sorted(known)
        late = np.array([known[delay] for delay in delays], np.int64)
        spans = pa.array(delays, duration_type(self._survey.timing.unit))
        return pa.table({"delay": spans, "late": late, "late_share": late / max(self._survey.counted, 1)})

    def tuning(self, given: list[Strategy]) -> Tuning:
        survey, bounds, demands = self._survey, self._bounds, self._demands
        smallest = self._bounded(bounds.within(bounds.allowed))
        first_half_bound = self._bounded(bounds.first_half) or Never()
        shown, rounds = given or _distinct(self._spread()), self._round_bounds()
        tried = _distinct([smallest or Never(), *shown, *rounds, first_half_bound, Monotonic()])
        # A plan reads one column of marks, in a unit of its own.
        contest = self._judge(each for each in tried if not isinstance(each, Punctuated))
        for each in (each for each in tried if isinstance(each, Punctuated)):
            self._judge([each])
        windows = contest.exact_windows

        # The spread's bounds come from the whole log, with no headroom, and the first half must not know them.
        blind = given or [each for each in shown if not isinstance(each, Bounded) or each == self._job.watermark]
        rivals = self._trials_of(each for each in blind if given or not isinstance(each, Monotonic))
        round_ones = self._trials_of(rounds)
        bound = next((each for each in round_ones if keeps_loss(each, survey)), round_ones[-1])
        chosen, is_fit = self._choose(bound, rivals, contest, prefers_bounds=not given)
        few = int((1 - _RIGHT_SHARE) * windows + 1e-9)
        right = bound.strategy if bound.not_right <= few else self._bound_with(few, contest, passes=1)
        pasted = chosen.strategy if isinstance(chosen.strategy, Bounded | Monotonic) else bound.strategy
        per_key, tries_keys = None, False
        if not given and could_go_by_key(self._job) and isinstance(bound.strategy, Bounded):
            per_key, tries_keys = try_by_key(self._counting, self._log, survey, bound.strategy, self._threads), True
        return Tuning(
            table=pa.Table.from_pylist([self._row(trial) for trial in self._trials_of(shown)], TABLE_SCHEMA),
            curve=self._curve(),
            smallest_bound=smallest,
            recommended=chosen.strategy if is_fit else None,
            per_key=per_key,
            settings=settings_for(self._job, chosen.strategy, pasted) if is_fit else {},
            holdout=self._holdout(self._trials_of([first_half_bound, *blind])),
            max_loss=survey.max_loss,
            rows=survey.counted,
            windows=windows,
            clock="event time" if self._job.arrival is None else "arrival",
            _traces=self._traces(contest, self._trials_of(_distinct([*shown, chosen.strategy, pasted]))),
            _grounds=Grounds(
                chosen.strategy,
                pasted,
                right,
                demands.most_wrong(windows) if demands.wrong_windows is not None else None,
                demands.wait,
                tries_keys,
                np.concatenate(survey.holdups) * (survey.timing.tick / 1e9),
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

    def _traces(self, contest: Contest, shown: list[Trial]) -> Traces:
        def seconds(ticks: list[Int64s], tick: int) -> NDArray[np.float64]:
            joined = np.concatenate([np.empty(0, np.int64), *ticks])
            return np.where(joined == UNSET, np.nan, joined * (tick / 1e9))

        tried = self._trials.values()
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
            watermarks=[(each.strategy, seconds(each.watermarks, each.tick)) for each in shown],
            delays=np.concatenate([np.empty(0), *contest.delays]) * (contest.tick / 1e9),
        )
