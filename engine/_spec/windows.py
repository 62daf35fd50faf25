"""The classes behind `engine.windows`, and the parsing of their text."""

from dataclasses import dataclass
from typing import TypeGuard

from engine._errors import JobError, suggest
from engine._spec.attributes import set_attributes
from engine._spec.grammar import call_text, column_name, parse_call, quote
from engine._spec.quantities import NANOS, Duration, DurationLike, parse_duration, parse_span, show
from engine._times import zone_info

MOST_WINDOWS_PER_ROW = 1_000_000
_DAYS = {"week": (7, 7), "month": (28, 31), "quarter": (89, 92), "year": (365, 366)}
_CALENDAR_UNITS = ("hour", "day", "week", "month", "quarter", "year")


class Window:
    """The base of the five kinds of window. `str()` gives the text form."""

    def __repr__(self) -> str:
        return f"<{self}>"


def _unless_zero(offset: Duration) -> Duration | None:
    return offset if offset.nanos else None


def parse_time_zone(tz: object) -> str | None:
    if tz is None:
        return None
    zone_info(str(tz))  # A ZoneInfo gives its name.
    return str(tz)


def _divides_a_day(step: Duration) -> bool:
    return step.nanos % NANOS["s"] == 0 and NANOS["d"] % step.nanos == 0


def _check_local(length: Duration, name: str) -> None:
    if abs(length.nanos) > 366 * NANOS["d"]:
        raise JobError(f"A calendar window's {name} must lie between -366d and 366d, not {length}.")


def _calendar_unit(unit: object) -> str:
    if isinstance(unit, str) and not unit.strip()[:1].isdigit():
        if unit.lower() not in _CALENDAR_UNITS:
            raise JobError(f"{show(unit)} is not a calendar unit. {suggest(unit, _CALENDAR_UNITS)}")
        return unit.lower()
    step = parse_span(unit, "A calendar window's step")
    if not _divides_a_day(step):
        raise JobError(
            f"A calendar window's step must be whole seconds that divide a day, such as 15m or 6h, not {step}. "
            f"For longer windows, choose from {', '.join(_CALENDAR_UNITS[2:])}."
        )
    return {NANOS["h"]: "hour", NANOS["d"]: "day"}.get(step.nanos, str(step))


def _check_overlap(window: Window, size: Duration, stride: Duration, stride_name: str) -> None:
    count = -(-size.nanos // stride.nanos)
    if count > MOST_WINDOWS_PER_ROW:
        raise JobError(
            f"{window} puts a row in up to {count:,} windows, and the limit is {MOST_WINDOWS_PER_ROW:,}. "
            f"Use a longer {stride_name} or a shorter size."
        )


@dataclass(frozen=True, init=False, repr=False)
class Tumbling(Window):
    """`tumbling(size, offset=0)` gives back-to-back windows of one size.

    They are counted from the Unix epoch plus `offset`, before 1970 too. So `tumbling(1d)` gives UTC days, and
    `tumbling(1w)` gives weeks from Thursday. For local days, and weeks from Monday, use `Calendar`.

    Args:
        size: The length of a window.
        offset: How far all windows are shifted. It may be negative, and the default is 0.
    """

    size: Duration
    offset: Duration

    def __init__(self, size: DurationLike, offset: DurationLike = 0) -> None:
        set_attributes(self, size=parse_span(size, "A window's size"), offset=parse_duration(offset, "The offset"))

    def __str__(self) -> str:
        return call_text("tumbling", self.size, offset=_unless_zero(self.offset))


class NoWindow(Tumbling):
    """A log of a join or a flow is read as a job is, and a job has a window. No row ever joins this one."""

    def __init__(self, tick: DurationLike = "1s") -> None:
        """The job counts time in ticks of at most this length."""
        super().__init__(tick)


@dataclass(frozen=True, init=False, repr=False)
class Sliding(Window):
    """`sliding(size, slide, offset=0)` gives windows of one size, one of which starts every `slide`.

    A row may lie in up to 1,000,000 windows. The work for a row does not grow with their number, but each window is a
    row of output.

    Args:
        size: The length of a window. It need not be a multiple of `slide`. If it is smaller, the rows in the gaps count
            as `unassigned`.
        slide: The time between the starts of two windows.
        offset: How far all windows are shifted from the Unix epoch. The default is 0.
    """

    size: Duration
    slide: Duration
    offset: Duration

    def __init__(self, size: DurationLike, slide: DurationLike, offset: DurationLike = 0) -> None:
        set_attributes(
            self,
            size=parse_span(size, "A window's size"),
            slide=parse_span(slide, "A window's slide"),
            offset=parse_duration(offset, "The offset"),
        )
        _check_overlap(self, self.size, self.slide, "slide")

    def __str__(self) -> str:
        return call_text("sliding", self.size, self.slide, offset=_unless_zero(self.offset))


@dataclass(frozen=True, init=False, repr=False)
class Cumulative(Window):
    """`cumulative(size, step)` gives windows that share a start and grow by `step` until they reach `size`.

    `cumulative(1d, 1h)` is "today so far", every hour.

    Args:
        size: The length of the last window, after which they start again. It must be a multiple of `step`.
        step: How much longer each window is than the one before.
        offset: How far all windows are shifted from the Unix epoch. The default is 0.
        tz: A zone whose wall clock the windows follow, as those of `Calendar` do. A day then begins at local midnight,
            and may have 25 windows. The size and the step must be whole days, up to 366, or divide a day. By default
            the windows follow UTC.
    """

    size: Duration
    step: Duration
    offset: Duration
    tz: str | None = None  # The default serves pickles from before this argument.

    def __init__(self, size: DurationLike, step: DurationLike, offset: DurationLike = 0, tz: str | None = None) -> None:
        set_attributes(
            self,
            size=parse_span(size, "A window's size"),
            step=parse_span(step, "A window's step"),
            offset=parse_duration(offset, "The offset"),
            tz=parse_time_zone(tz),
        )
        if self.size.nanos % self.step.nanos:
            raise JobError(f"In {self}, the size must be a multiple of the step, as in cumulative(1d, 1h).")
        _check_overlap(self, self.size, self.step, "step")
        if tz is not None:
            if not all(_divides_a_day(each) or each.nanos % NANOS["d"] == 0 for each in (self.size, self.step)):
                raise JobError(
                    f"In {self}, the size and the step must be whole days, or whole seconds that divide one."
                )
            _check_local(self.size, "size")
            _check_local(self.offset, "offset")

    def __str__(self) -> str:
        return call_text(
            "cumulative", self.size, self.step, offset=_unless_zero(self.offset), tz=self.tz and quote(self.tz)
        )


@dataclass(frozen=True, init=False, repr=False)
class Session(Window):
    """`session(gap)` gives a window for each burst of a key's rows, which ends after a silence of `gap`.

    A row at t opens `[t, t + gap)`, which merges with each unexpired session of its key that it overlaps or touches.
    The merged session replaces its parts, and decides whether the row is late.

    - A session's end includes the gap.
    - Rows exactly one gap apart merge, unless the first one's session expired in between.
    - Once a session has expired, a straggler can open a new one that overlaps it.
    - A session that has fired can still merge into a larger one. `emit="changelog"` then withdraws the parts, and
      `emit="updates"` does not.

    Args:
        gap: The silence that ends a session. Give either this or `column`.
        column: A column with each row's own gap, as a duration or as a number in the job's `time_unit`. A gap that is
            null or not positive makes a bad row.
        within: With `within=1d`, rows in different periods of `tumbling(1d)` never merge, and a session ends with its
            period at the latest. A key that never rests then still fires. By default a session may last for ever.
    """

    gap: Duration | None
    column: str | None
    within: Duration | None = None  # The default serves pickles from before this argument.

    def __init__(
        self, gap: DurationLike | None = None, column: str | None = None, within: DurationLike | None = None
    ) -> None:
        if (gap is None) == (column is None):
            raise JobError("A session takes either a gap or a column of gaps: session(30m) or session(column=timeout).")
        set_attributes(
            self,
            gap=None if gap is None else parse_span(gap, "A session's gap"),
            column=None if column is None else column_name(column, "A session's column"),
            within=None if within is None else parse_span(within, "A session's within"),
        )

    def __str__(self) -> str:
        return call_text("session", self.gap, column=self.column and quote(self.column), within=self.within)


@dataclass(frozen=True, init=False, repr=False)
class Calendar(Window):
    """`calendar(unit, tz=zone)` gives the hours, days, weeks, months, quarters or years of a local calendar.

    The rules of zones come from Python's `zoneinfo`. The bounds in the output are in the zone of the event-time column,
    whatever `tz` is.

    - A window of over an hour begins at the first instant at which the wall clock reaches its start. So a day may last
      23 or 25 hours, a day whose midnight is skipped begins when the clock jumps, and a skipped day has no window.
    - A window of an hour or less ends when the wall clock leaves it or is set back. So a repeated hour is two windows,
      and where clocks move by 30 minutes, there is a window of 30 minutes.

    Args:
        unit: `hour`, `day`, `week`, `month`, `quarter` or `year`. Weeks begin on Monday. It may also be whole seconds
            that divide a day, such as `15m` or `6h`, which count from local midnight.
        tz: An IANA name such as `Europe/Paris`. The default is the zone of the event-time column. Times with no zone
            get windows on their own wall clock; to use `tz` with them, set the job's `time_zone`. If the column has a
            zone and the job's `time_zone` is another, `tz` must be given.
        offset: A shift in wall-clock time, of up to 366 days either way. `calendar(day, offset=6h)` begins at 06:00 all
            year, and `calendar(week, offset=-1d)` on Sunday. The default is 0.
    """

    unit: str
    tz: str | None
    offset: Duration

    def __init__(self, unit: DurationLike, tz: str | None = None, offset: DurationLike = 0) -> None:
        set_attributes(
            self, unit=_calendar_unit(unit), tz=parse_time_zone(tz), offset=parse_duration(offset, "The offset")
        )
        _check_local(self.offset, "offset")

    def __str__(self) -> str:
        return call_text("calendar", self.unit, tz=self.tz and quote(self.tz), offset=_unless_zero(self.offset))


WINDOW_KINDS: dict[str, type[Window]] = {
    "tumbling": Tumbling,
    "sliding": Sliding,
    "cumulative": Cumulative,
    "session": Session,
    "calendar": Calendar,
}


def parse_window(value: object) -> Window:
    if isinstance(value, str):
        return parse_call(value, "window", WINDOW_KINDS, "tumbling(1m)")
    if isinstance(value, Window) and isinstance(value, tuple(WINDOW_KINDS.values())):
        return value
    raise JobError(f"window cannot be {show(value)}. Give text such as 'tumbling(1m)', or Tumbling('1m').")


def local_step(window: Calendar) -> Duration | None:
    """Return the length of a calendar window, or None for a week or longer."""
    if window.unit in _CALENDAR_UNITS[2:]:
        return None
    return parse_duration({"hour": "1h", "day": "1d"}.get(window.unit, window.unit))


def is_local(window: Window) -> TypeGuard[Calendar | Cumulative]:
    """Return whether the window's bounds follow a zone's clocks."""
    return isinstance(window, Calendar) or (isinstance(window, Cumulative) and window.tz is not None)


def stride_of(window: Window) -> int:
    """Return the least nanoseconds between the ends of two windows of a grid, if no clock is changed."""
    if isinstance(window, Calendar):
        return step.nanos if (step := local_step(window)) else _DAYS[window.unit][0] * NANOS["d"]
    assert isinstance(window, Tumbling | Sliding | Cumulative)
    return (window.slide if isinstance(window, Sliding) else getattr(window, "step", window.size)).nanos


def length_of(window: Window) -> int:
    """Return the nanoseconds in the longest window of a grid, if no clock is changed."""
    if isinstance(window, Calendar):
        return step.nanos if (step := local_step(window)) else _DAYS[window.unit][1] * NANOS["d"]
    assert isinstance(window, Tumbling | Sliding | Cumulative)
    return window.size.nanos


def overlaps(window: Window) -> bool:
    """Return whether a row can be in several windows."""
    return isinstance(window, Sliding | Cumulative) and length_of(window) > stride_of(window)
