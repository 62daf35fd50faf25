"""Warnings for a run whose output nobody may be watching."""

import numpy as np

from engine._arrow.arrays import numbers_of
from engine._errors import LateRowsWarning, warn
from engine._plan.timing import END, UNSET, Timing
from engine._run.prepare import Prepared
from engine._run.results import Stats
from engine._spec.changes import upgrade_note
from engine._spec.options import Options
from engine._spec.watermarks import Adaptive, Never, Strategy

WORRYING_LATE_SHARE = 0.01
_LOSS_TOLERANCE, _FEW_ROWS = 1.25, 10
_RECENT_ROWS, _LEAST_ROWS = 1000, 10
_LEAP_IN_SPREADS, _LEAST_LEAP_NANOS = 10, 86_400 * 10**9


def warn_if_nothing_fires(job: Options) -> None:
    if isinstance(job.watermark, Never) and job.early is None:
        warn(
            "Under the watermark never(), results come only when the log ends, so a run with finish=False "
            "(--no-finish) or --follow writes none. Set a watermark such as 'bounded(5m)'; "
            "floodmark tune compares them."
        )


def warn_if_loss_is_missed(strategy: Strategy, stats: Stats, rows: str = "rows") -> None:
    """Warn if `adaptive` has lost more rows than its target. A watermark never falls, so some logs force that."""
    counted = stats.rows - stats.filtered
    if isinstance(strategy, Adaptive) and stats.late > max(_LOSS_TOLERANCE * strategy.loss * counted, _FEW_ROWS):
        warn(
            f"{strategy} has missed its target: {stats.late:,} of {counted:,} {rows} ({stats.late_share:.2%}) were "
            "late. Their delays grew faster than it could learn; floodmark tune finds a bound that holds for this "
            f"log. {upgrade_note(['watermark'])}",
            again=True,
        )


def warn_of_late_rows(strategy: Strategy, stats: Stats, rows: str = "rows") -> None:
    """Warn at the end of a whole log, or of a call of `write`, if many of its rows were late."""
    warn_if_loss_is_missed(strategy, stats, rows)
    if (own := stats.this_call or stats).late_share > WORRYING_LATE_SHARE:
        warn(
            f"{own.late:,} of {own.rows - own.filtered:,} {rows} ({own.late_share:.2%}) came too late to count, and "
            "are in the table of late rows. Wait longer with the options watermark or allowed_lateness (floodmark.tune "
            "compares delays), or let floodmark.doctor find the cause.",
            again=True,
            category=LateRowsWarning,
        )


class LeapWatch:
    """Reports once if the watermark passes 90% of the latest rows by a day, and by ten times their spread."""

    def __init__(self) -> None:
        self._tick, self._recent, self._has_warned = 0, np.empty(0, np.int64), False

    def see(self, timing: Timing, prepared: Prepared, watermark: int) -> str | None:
        if timing.tick != self._tick:
            self._tick, self._recent = timing.tick, self._recent[:0]
        times = numbers_of(prepared.times.events, np.int64)[-_RECENT_ROWS:]
        if self._has_warned or not len(times):
            return None
        self._recent = np.concatenate([self._recent, times])[-_RECENT_ROWS:]
        if len(self._recent) < _LEAST_ROWS or watermark in (UNSET, END):
            return None
        ordered = np.sort(self._recent)
        low, high = int(ordered[len(ordered) // 10]), int(ordered[-1 - len(ordered) // 10])
        if watermark - high > max(_LEAP_IN_SPREADS * (high - low), _LEAST_LEAP_NANOS // timing.tick):
            self._has_warned = True
            shown = [timing.datetime(each) or "a time past the year 9999" for each in (watermark, high)]
            return (
                f"The watermark has leapt to {shown[0]}, far past the rest of the log, which is at {shown[1]}. Rows "
                "before it will be late."
            )
        return None
