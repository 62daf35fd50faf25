"""Explains what one window is waiting for."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from engine import _core
from engine._api import wording
from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._errors import JobError
from engine._exec.executor import Executor
from engine._graph.contract import KeyedRows, Message
from engine._operators.windows import Windows
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET, Timing
from engine._run.log_state import LogState
from engine._run.steps import NO_STEPS
from engine._spec.options import Options
from engine._spec.quantities import Instant, show
from engine._spec.watermarks import BehindClock, Bounded, Monotonic, Never, Punctuated
from engine._spec.windows import Session

Bounds = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """An explanation says why a window has or has not fired. Printing it gives the message.

    Attributes:
        message: The explanation in words.
        window_start: The start of the window. Like every attribute below, this is None if it does not apply.
        window_end: The end of the window.
        needs: The watermark at which the window gives its result.
        watermark: The watermark as it is.
        held_by: The partition that holds the watermark back.
        fired: Whether the window has fired.
        fired_at: The clock when it fired. Only the doctor knows that, since a stream keeps no history.
        side: The side of a join that holds the output back: "left" or "right".
        log: The name of the flow's log that holds the output back.
        step: The flow's step at which that log does so, such as "step 2 (join)".
    """

    message: str
    window_start: datetime | None = None
    window_end: datetime | None = None
    needs: datetime | None = None
    watermark: datetime | None = None
    held_by: Any = None
    fired: bool = False
    fired_at: datetime | None = None
    side: str | None = None
    log: str | None = None
    step: str | None = None

    def __str__(self) -> str:
        return self.message


def moment(timing: Timing, ticks: int) -> str:
    """Spell a time for people to read, however far off it is."""
    known = timing.datetime(int(ticks))
    if known is None:
        year = 1970 + int(ticks) * timing.tick // 31_556_952_000_000_000
        # The mean length of a year puts the first hours after 9999 a little too early.
        return f"the year {max(year, 10_000) if ticks > 0 else year:,}"
    digits = "microseconds" if known.microsecond % 1000 else "milliseconds" if known.microsecond else "seconds"
    return known.isoformat(" ", digits).replace("+00:00", "Z")


def length(timing: Timing, ticks: float) -> str:
    return wording.span(ticks * timing.tick / 1e9)


def spelled(value: Any) -> str:
    """Spell a user's key or partition for use in a sentence."""
    return "null" if value is None else show(value) if isinstance(value, str | bytes | tuple) else str(value)


def partition_phrase(log: LogState, number: int) -> str:
    if log.plan.partition is None:
        return "the log"
    name = log.time.name(number)
    return f"partition {spelled(name)}" if log.plan.job.align is None else f"the file {name}"


def needed_by(job: Options, timing: Timing, end: int) -> int:
    """Return the watermark at which the window with this end gives its result."""
    return min(end + timing.lateness, END) if job.emit == "final" else end


def first_window_holding(plan: Plan, time: int) -> Bounds | None:
    """Return the first window, of any kind but sessions, that holds a time. The operator is asked, with one row."""
    timing = plan.timing
    if not timing.lowest <= time <= timing.highest:
        return None
    windows = Windows(Plan(Options(time="time", window=plan.job.window), pa.schema({"time": timing.type})))
    times = int64_array(np.array([time]))
    next(windows.process(0, Message(KeyedRows(_core.Batch(times, edges=timing.edges(times)), None), NO_STEPS)))
    return windows.oldest_open()


def open_session_holding(executor: Executor[Any, Any], time: int) -> Bounds | None:
    """Return the first to end of the open sessions that hold a time."""
    found = []
    for windows in executor.operators("windows"):
        state = windows.state()
        found.append(first_holding(numbers_of(state["start"], np.int64), numbers_of(state["end"], np.int64), time))
    return first_to_end(found)


def first_holding(starts: Int64s, ends: Int64s, time: int) -> Bounds | None:
    holding = np.flatnonzero((starts <= time) & (time < ends))
    return first_to_end(
        (int(starts[at]), int(ends[at])) for at in holding[np.argsort(ends[holding], kind="stable")[:1]]
    )


def first_to_end(candidates: Iterable[Bounds | None]) -> Bounds | None:
    return min(filter(None, candidates), key=lambda bounds: bounds[::-1], default=None)


def oldest_open(executor: Executor[Any, Any]) -> Bounds | None:
    return first_to_end(windows.oldest_open() for windows in executor.operators("windows"))


def window_phrase(job: Options, timing: Timing, bounds: Bounds) -> str:
    kind = "session" if isinstance(job.window, Session) else "window"
    needed = needed_by(job, timing, bounds[1])
    lateness = f" (its end, plus the allowed_lateness of {job.allowed_lateness})" if needed != bounds[1] else ""
    return (
        f"The {kind} [{moment(timing, bounds[0])}, {moment(timing, bounds[1])}) "
        f"needs the watermark {moment(timing, needed)}{lateness}."
    )


def explain(executor: Executor[Any, Any], time: Instant | None, job: Options, watermark: int) -> Explanation:
    """Explain a window of `job` under `watermark`. Both are arguments because the doctor runs a changed job."""
    plan = executor.logs[0].plan
    if watermark == END:
        return Explanation(message="The input has ended, and every window has fired.", fired=True)
    if time is None:
        bounds, absent = oldest_open(executor), "No window is waiting to fire."
    else:
        ticks = plan.timing.instant(time)
        if not UNSET < ticks < END:
            raise JobError(f"{time} lies outside the times that this job can count. Give a time within the log.")
        sessions = isinstance(plan.job.window, Session)
        bounds = open_session_holding(executor, ticks) if sessions else first_window_holding(plan, ticks)
        absent = f"No {'open session' if sessions else 'window'} holds {moment(plan.timing, ticks)}."
    if bounds is None:
        absent += "" if executor.stats.rows else " No row has come yet."
        return Explanation(message=absent, watermark=plan.timing.datetime(watermark))
    return explain_window(executor.logs[0], job, bounds, watermark)


def explain_window(log: LogState, job: Options, bounds: Bounds, watermark: int) -> Explanation:
    timing = log.plan.timing
    needed = needed_by(job, timing, bounds[1])
    if watermark >= needed:
        state = f"The watermark is {moment(timing, watermark)}, so the window has fired, if it had any rows."
    elif job.watermark_per is not None and not isinstance(job.watermark, Never):
        state = "Each key has its own, and the window waits only for the keys that are short of it. "
        state += _max_hold_sentence(job, timing, watermark)
    elif isinstance(job.watermark, Never):
        state = (
            "The job's watermark is never(), so nothing fires before the input ends. "
            "Set one that moves, such as watermark='bounded(5s)'."
        )
    else:
        state = "There is no watermark yet."
        if watermark != UNSET:
            state = f"The watermark is {moment(timing, watermark)}, {length(timing, needed - watermark)} short."
        state += " " + obstacle(log, needed)
    waiting = watermark < needed and not isinstance(job.watermark, Never)
    return Explanation(
        message=f"{window_phrase(job, timing, bounds)} {state}",
        window_start=timing.datetime(bounds[0]),
        window_end=timing.datetime(bounds[1]),
        needs=timing.datetime(needed),
        watermark=timing.datetime(watermark),
        held_by=log.time.held_by() if waiting else None,
        fired=watermark >= needed,
    )


def _max_hold_sentence(job: Options, timing: Timing, watermark: int) -> str:
    if job.max_hold is None:
        return "A key that sends no more rows keeps its windows open until the input ends; max_hold closes them."
    return (
        f"max_hold keeps every key's at {moment(timing, watermark)} or later."
        if watermark != UNSET
        else "None has one yet."
    )


def obstacle(log: LogState, needed: int) -> str:
    """Return sentences on what keeps the log's watermark below `needed`."""
    job, timing, time = log.plan.job, log.plan.timing, log.time
    (marks, rows, last_clocks, _), holder = time.partitions(), time.holder
    ready = int(np.count_nonzero(marks >= needed))
    if job.watermark_interval is not None and ready and (holder < 0 or marks[holder] >= needed):
        return f"It will rise when it is next published, at a multiple of {job.watermark_interval} on the clock."
    if log.plan.partition is None or holder < 0:
        return _what_it_waits_for(job, timing, needed, int(rows.sum()))
    who = partition_phrase(log, holder)
    silence = time.clock - max(int(last_clocks[holder]), time.first_clock)
    if not rows[holder]:
        text = f"It is held back by {who}, which has sent no row."
    else:
        mark = "has no watermark" if marks[holder] == UNSET else f"has reached {moment(timing, marks[holder])}"
        quiet = f", and has been silent for {length(timing, silence)}" if silence else ""
        text = f"It is held back by {who}, which {mark}{quiet}."
    if not ready:
        return f"{text} No partition is far enough yet. {_what_it_waits_for(job, timing, needed, int(rows[holder]))}"
    text += f" Of {len(marks):,} partitions, {ready:,} {'is' if ready == 1 else 'are'} far enough."
    if job.idle_after is None:
        return f"{text} idle_after stops the wait for a silent partition, and max_hold for a slow one."
    deadline = moment(timing, time.clock - silence + timing.span(job.idle_after))
    return f"{text} If it stays silent, it becomes idle once the clock passes {deadline}."


def _what_it_waits_for(job: Options, timing: Timing, needed: int, rows: int) -> str:
    if rows < job.confirm_rows > 1:
        return f"The strategy sees nothing until there are {job.confirm_rows:,} rows (confirm_rows)."
    if isinstance(job.watermark, Punctuated):
        return f"It waits for a row whose {job.watermark.column!r} reaches that watermark."
    delay = fixed_delay(job, timing)
    if delay is None:
        return f"It waits for later rows to move {job.watermark}."
    if isinstance(job.watermark, BehindClock):
        return f"It waits for the clock to reach {moment(timing, needed + delay)}."
    awaited = "a row" if job.confirm_rows == 1 else f"{job.confirm_rows:,} rows in a row"
    return f"With {job.watermark}, it waits for {awaited} at {moment(timing, needed + delay)} or later."


def fixed_delay(job: Options, timing: Timing) -> int | None:
    """Return the ticks by which the strategy trails, if that never varies."""
    if isinstance(job.watermark, Bounded | BehindClock):
        return timing.span(job.watermark.delay)
    return 0 if isinstance(job.watermark, Monotonic) else None
