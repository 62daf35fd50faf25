"""This module explains when the window of a given time fired, and which partition had held it back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from engine._api.explain import (
    Bounds,
    Explanation,
    explain,
    explain_window,
    first_holding,
    first_to_end,
    first_window_holding,
    length,
    moment,
    needed_by,
    obstacle,
    oldest_open,
    partition_phrase,
    window_phrase,
)
from engine._arrow.arrays import Int64s
from engine._exec.executor import Executor
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._run.log_state import LogState
from engine._spec.options import Options
from engine._spec.quantities import NANOS, Instant
from engine._spec.watermarks import Never
from engine._spec.windows import Session


class FiringWatch:
    """A `FiringWatch` waits for the step at which the watermark reaches the window that holds `time`."""

    def __init__(self, job: Options, plan: Plan, time: Instant) -> None:
        self._job, self._plan, self.time = job, plan, time
        self._sessions = isinstance(job.window, Session)
        self.bounds: Bounds | None = None
        self._fired: Bounds | None = None
        """This is the session to explain, if the current batch has fired it."""
        self._reached: tuple[int, int, int, int] | None = None

    def follow(self, steps: Int64s, holders: Int64s, row_of: Callable[[int], int]) -> None:
        if self._reached is not None or not len(steps):
            self._fired = None
            return
        timing = self._plan.timing
        if self._sessions:
            self.bounds, self._fired = self._fired, None
        elif self.bounds is None:  # This waits for a batch, as text may reveal its zone late.
            self.bounds = first_window_holding(self._plan, timing.instant(self.time))
        if self.bounds is not None:
            at = int(steps[:, 1].searchsorted(needed_by(self._job, timing, self.bounds[1])))
            if at < len(steps):
                position, watermark, clock = steps[at].tolist()
                self._reached = row_of(position - 1), watermark, clock, int(holders[at])

    def see_sessions(self, windows: pa.Table) -> None:
        """Look among fired sessions for those that hold `time`, and keep the one that ends first."""
        timing = self._plan.timing
        if "_firing" in windows.column_names:
            windows = windows.filter(windows["_firing"].to_numpy() != "early")
        starts, ends = (
            windows[name].cast(pa.int64()).to_numpy() * (NANOS[timing.bound_unit] // timing.tick)
            for name in ("window_start", "window_end")
        )
        self._fired = first_to_end([self._fired, first_holding(starts, ends, timing.instant(self.time))])

    def explanation(self, executor: Executor[Any, Any], watermark: int) -> Explanation:
        if self._reached is None or self.bounds is None:
            return _at_the_end(explain(executor, self.time, self._job, watermark))
        timing, (row, reached, clock, holder) = self._plan.timing, self._reached
        needed = needed_by(self._job, timing, self.bounds[1])
        text = f"{window_phrase(self._job, timing, self.bounds)} The watermark got there at about row {row:,}"
        if clock != UNSET:
            wait = clock - self.bounds[1]
            text += f", and it fired when the clock read {moment(timing, clock)}"
            text += f", {length(timing, abs(wait))} {'after' if wait >= 0 else 'before'} its end"
        named = self._plan.partition is not None and holder >= 0
        text += f". The last to hold it back was {partition_phrase(executor.logs[0], holder)}." if named else "."
        return Explanation(
            message=text,
            window_start=timing.datetime(self.bounds[0]),
            window_end=timing.datetime(self.bounds[1]),
            needs=timing.datetime(needed),
            watermark=timing.datetime(reached),
            held_by=executor.logs[0].time.name(holder) if named else None,
            fired=True,
            fired_at=timing.datetime(clock),
        )


def oldest_at_the_end(
    executor: Executor[Any, Any], job: Options, watermark: int, forgotten: list[Bounds]
) -> Explanation:
    timing = executor.logs[0].plan.timing
    candidates = [each for each in forgotten if needed_by(job, timing, each[1]) > watermark]
    bounds = first_to_end([oldest_open(executor), *candidates])
    if bounds is not None and needed_by(job, timing, bounds[1]) <= watermark:
        # The doctor keeps windows until they expire. For a job that emits updates, this one has fired.
        bounds = first_window_holding(executor.logs[0].plan, watermark)
    if bounds is None:
        return Explanation(message="No window is open when the log ends.", watermark=timing.datetime(watermark))
    return _at_the_end(explain_window(executor.logs[0], job, bounds, watermark))


def explain_row(log: LogState, job: Options, time: int, watermark: int) -> Explanation:
    """Explain what a row at this time waits for when the log ends, where rows are judged by their own times."""
    timing = log.plan.timing
    if time == UNSET:
        return Explanation(message="The log has no usable row.")
    text = f"A row at {moment(timing, time)} waits until the watermark has passed it."
    is_waiting = watermark <= time and not isinstance(job.watermark, Never)
    if isinstance(job.watermark, Never):
        text += " The log's watermark is never(), so that happens only when the input ends."
    else:
        level = "there is no watermark" if watermark == UNSET else f"the watermark is {moment(timing, watermark)}"
        text += f" When the log ends, {level}.{' ' + obstacle(log, time + 1) if is_waiting else ''}"
    return Explanation(
        message=text,
        needs=timing.datetime(time + 1),
        watermark=timing.datetime(watermark),
        held_by=log.time.held_by() if is_waiting else None,
        fired=watermark > time,
    )


def _at_the_end(explanation: Explanation) -> Explanation:
    if explanation.fired or explanation.needs is None:
        return explanation
    return replace(explanation, message=f"Still open when the log ends. {explanation.message}")
