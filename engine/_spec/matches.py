"""The kinds of `match` by which a join pairs rows, and the parsing of their text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from engine._errors import JobError
from engine._spec.grammar import call_text, parse_call
from engine._spec.option_values import choice
from engine._spec.quantities import Duration, parse_duration, parse_span, show
from engine._spec.windows import WINDOW_KINDS, Session, Window, length_of, parse_window


@dataclass(frozen=True)
class Interval:
    """A right row at r matches a left row at t if `t + low <= r <= t + high`."""

    low: Duration
    high: Duration

    def __str__(self) -> str:
        return call_text("interval", self.low, self.high)


@dataclass(frozen=True)
class Asof:
    """Matches each left row with at most one right row, which by default is the latest at or before it."""

    within: Duration | None
    """How far away the match may be, or None for any distance."""
    forward: bool
    """Whether the match is the earliest right row at or after the left row."""
    nearest: bool = False
    """Whether the match is the nearer of those before and after, or the earlier of two as near."""
    strict: bool = False
    """Whether right rows with the left row's own time are left out."""

    def __post_init__(self) -> None:
        if self.nearest and self.forward:
            raise JobError("asof has one direction. Choose forward or nearest.")

    @property
    def looks_forward(self) -> bool:
        """Whether the match may be later than the left row."""
        return self.forward or self.nearest

    def __str__(self) -> str:
        direction = "nearest" if self.nearest else "forward" if self.forward else None
        return call_text("asof", within=self.within, direction=direction, strict="true" if self.strict else None)


Match: TypeAlias = Interval | Asof | Window


def _interval(low: str, high: str) -> Interval:
    interval = Interval(parse_duration(low, "An interval's low"), parse_duration(high, "An interval's high"))
    if interval.low.nanos > interval.high.nanos:
        raise JobError(f"No row can match in {interval}, whose low is above its high. Swap them.")
    return interval


def _asof(within: str = "none", direction: str = "backward", strict: str = "false") -> Asof:
    span = None if within.lower() == "none" else parse_span(within, "asof's within", zero=True)
    way = choice(direction.lower(), "asof's direction", ("backward", "forward", "nearest"))
    is_strict = choice(strict.lower(), "asof's strict", ("true", "false")) == "true"
    return Asof(span, forward=way == "forward", nearest=way == "nearest", strict=is_strict)


def parse_match(value: object) -> Match:
    if isinstance(value, str):
        makers: dict[str, Callable[..., object]] = {"interval": _interval, "asof": _asof, **WINDOW_KINDS}
        value = parse_call(value, "match", makers, "interval(0s, 15m)")
    if isinstance(value, Interval | Asof):
        return value
    if isinstance(value, Session):
        raise JobError("A join cannot match by sessions, which each side would form apart. Use interval(low, high).")
    if not isinstance(value, Window):
        raise JobError(
            f"match cannot be {show(value)}. Give text such as 'interval(0s, 15m)', 'asof()' or 'tumbling(1m)'."
        )
    return parse_window(value)


def reach_of(match: Match, *, is_left: bool) -> int | None:
    """Return the nanoseconds after a row by which the other side's watermark usually settles all its matches.

    A right row of an as-of join has none, as it waits for the next row of its own side.
    """
    if isinstance(match, Interval):
        return match.high.nanos if is_left else -match.low.nanos
    if isinstance(match, Asof):
        return 0 if is_left else None
    return length_of(match)


def durations_of(match: Match) -> list[Duration]:
    return [value for value in vars(match).values() if isinstance(value, Duration)]
