"""The classes behind `engine.windows`, and the reading of their text."""

from dataclasses import dataclass
from typing import Literal

from engine._errors import JobError, suggest
from engine._spec.attributes import set_attributes
from engine._spec.grammar import call_text, column_name, parse_call, quote
from engine._spec.quantities import NANOS, Duration, DurationLike, parse_duration, parse_span, show
from engine._times import zone_info

_MOST_WINDOWS_PER_ROW = 1_000_000
_CALENDAR_UNITS = ("hour", "day", "week", "month", "quarter", "year")


class Window:
    """The base of the five kinds of window. `str()` gives the text form."""

    def __repr__(self) -> str:
        return f"<{self}>"


def _unless_zero(offset: Duration) -> Duration | None:
    return offset if offset.nanos else None


def _check_overlap(window: Window, size: Duration, stride: Duration, stride_name: str) -> None:
    count = -(-size.nanos // stride.nanos)
    if count > _MOST_WINDOWS_PER_ROW:
        raise JobError(
            f"{window} puts a row in up to {count:,} windows, and the limit is {_MOST_WINDOWS_PER_ROW:,}. "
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
    """Windows that share a start and grow by `step` until they reach `size`, as in "the day so far"."""

    size: Duration
    step: Duration
    offset: Duration

    def __init__(self, size: DurationLike, step: DurationLike, offset: DurationLike = 0) -> None:
        set_attributes(
            self,
            size=parse_span(size, "A window's size"),
            step=parse_span(step, "A window's step"),
            offset=parse_duration(offset, "The offset"),
        )
        if self.size.nanos % self.step.nanos:
            raise JobError(f"In {self}, the size must be a multiple of the step, as in cumulative(1d, 1h).")
        _check_overlap(self, self.size, self.step, "step")

    def __str__(self) -> str:
        return call_text("cumulative", self.size, self.step, offset=_unless_zero(self.offset))


@dataclass(frozen=True, init=False, repr=False)
class Session(Window):
    """A key's burst of rows, which ends after a silence of `gap`, or of each row's own gap in `column`."""

    gap: Duration | None
    column: str | None

    def __init__(self, gap: DurationLike | None = None, column: str | None = None) -> None:
        if (gap is None) == (column is None):
            raise JobError("A session takes either a gap or a column of gaps: session(30m) or session(column=timeout).")
        set_attributes(
            self,
            gap=None if gap is None else parse_span(gap, "A session's gap"),
            column=None if column is None else column_name(column, "A session's column"),
        )

    def __str__(self) -> str:
        return call_text("session", self.gap, column=self.column and quote(self.column))


@dataclass(frozen=True, init=False, repr=False)
class Calendar(Window):
    """A local hour, day, week (from Monday), month, quarter or year.

    `tz` defaults to the zone of the event-time column, and `offset` is wall-clock time.
    """

    unit: Literal["hour", "day", "week", "month", "quarter", "year"]
    tz: str | None
    offset: Duration

    def __init__(self, unit: str, tz: str | None = None, offset: DurationLike = 0) -> None:
        if str(unit).lower() not in _CALENDAR_UNITS:
            raise JobError(f"{show(unit)} is not a calendar unit. {suggest(str(unit), _CALENDAR_UNITS)}")
        if tz is not None:
            tz = str(tz)  # A ZoneInfo gives its name.
            zone_info(tz)
        set_attributes(self, unit=unit.lower(), tz=tz, offset=parse_duration(offset, "The offset"))
        if abs(self.offset.nanos) > 366 * NANOS["d"]:
            raise JobError(f"A calendar window's offset must lie between -366d and 366d, not {self.offset}.")

    def __str__(self) -> str:
        return call_text("calendar", self.unit, tz=self.tz and quote(self.tz), offset=_unless_zero(self.offset))


_KINDS: dict[str, type[Window]] = {
    "tumbling": Tumbling,
    "sliding": Sliding,
    "cumulative": Cumulative,
    "session": Session,
    "calendar": Calendar,
}


def parse_window(value: object) -> Window:
    if isinstance(value, str):
        return parse_call(value, "window", _KINDS, "tumbling(1m)")
    if isinstance(value, Window) and isinstance(value, tuple(_KINDS.values())):
        return value
    raise JobError(f"window cannot be {show(value)}. Give text such as 'tumbling(1m)', or Tumbling('1m').")
