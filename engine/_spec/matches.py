"""The kinds of `match` by which a join pairs rows, and the parsing of their text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from engine._errors import JobError
from engine._spec.grammar import call_text, parse_call
from engine._spec.option_values import choice
from engine._spec.quantities import Duration, parse_duration, parse_span, show
from engine._spec.windows import WINDOW_KINDS, Session, Window, parse_window


@dataclass(frozen=True)
class Interval:
    """A right row at r matches a left row at t if `t + low <= r <= t + high`."""

    low: Duration
    high: Duration

    def __str__(self) -> str:
        return call_text("interval", self.low, self.high)


@dataclass(frozen=True)
class Asof:
    """Matches the latest right row at or before the left row or, if `forward`, the earliest at or after it."""

    within: Duration | None
    forward: bool

    def __str__(self) -> str:
        return call_text("asof", within=self.within, direction="forward" if self.forward else None)


Match: TypeAlias = Interval | Asof | Window


def _interval(low: str, high: str) -> Interval:
    interval = Interval(parse_duration(low, "An interval's low"), parse_duration(high, "An interval's high"))
    if interval.low.nanos > interval.high.nanos:
        raise JobError(f"No row can match in {interval}, whose low is above its high. Swap them.")
    return interval


def _asof(within: str = "none", direction: str = "backward") -> Asof:
    span = None if within.lower() == "none" else parse_span(within, "asof's within", zero=True)
    return Asof(span, choice(direction.lower(), "asof's direction", ("backward", "forward")) == "forward")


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


def durations_of(match: Match) -> list[Duration]:
    return [value for value in vars(match).values() if isinstance(value, Duration)]
