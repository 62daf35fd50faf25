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
    """Back-to-back windows of one size, counted from the Unix epoch plus `offset`."""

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
    """Windows of one size, one of which starts every `slide`. They overlap, or leave gaps if `size` is smaller."""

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
    """Windows that share a start and grow by `step` until they reach `size`, as in "the day so far".

    With `tz`, all three lengths are in that zone's wall time, so a day starts at local midnight.
    """

    size: Duration
    step: Duration
    offset: Duration
    tz: str | None = None
    """The default serves pickles from before this argument."""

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
    """A key's burst of rows, which ends after a silence of `gap`, or of each row's own gap in `column`.

    With `within`, it also ends with the tumbling period of that length in which it lies.
    """

    gap: Duration | None
    column: str | None
    within: Duration | None = None
    """The default serves pickles from before this argument."""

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
    """A local hour, day, week (from Monday), month, quarter or year, or a step that divides a day, such as "6h".

    `tz` defaults to the zone of the event-time column, and `offset` is wall-clock time.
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
