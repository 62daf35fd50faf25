"""Parses durations, instants, sizes and plain numbers from the forms in which users write them."""

import math
import numbers
import os
import re
import reprlib
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from decimal import Decimal
from fractions import Fraction
from functools import total_ordering
from typing import TypeAlias

import numpy as np

from engine._errors import JobError
from engine._kernels.text.times import parse_literal
from engine._spec.redaction import redacted, redacted_repr
from engine._times.zone_names import named_zone
from engine._times.zones import zone_info

NANOS = {
    "w": 7 * 86_400 * 10**9,
    "d": 86_400 * 10**9,
    "h": 3_600 * 10**9,
    "m": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}
INT64_MAX = 2**63 - 1

_LONGEST_TEXT = 100
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_REAL = re.compile(rf"[+-]?{_NUMBER}(?:[eE][+-]?[0-9]{{1,3}})?")
_AMOUNT = re.compile(rf"({_NUMBER})\s*([^\W\d_]+)\s*")
_UNIT_WORDS = {
    "w": "week weeks",
    "d": "day days",
    "h": "hr hrs hour hours",
    "m": "min mins minute minutes",
    "s": "sec secs second seconds",
    "ms": "millisecond milliseconds",
    "us": "\N{GREEK SMALL LETTER MU}s microsecond microseconds",
    "ns": "nanosecond nanoseconds",
}
_UNITS = {word: NANOS[unit] for unit, words in _UNIT_WORDS.items() for word in (unit, *words.split())}
_CALENDAR_WORDS = {"mo", "month", "months", "q", "quarter", "quarters", "y", "yr", "year", "years"}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("b", 1000), ("", 1024), ("i", 1024), ("ib", 1024))
}
_EPOCH = datetime(1970, 1, 1)
_LAST_SECOND = (datetime.max - _EPOCH) // timedelta(seconds=1)
_MICROSECOND = timedelta(microseconds=1)


class _BriefRepr(reprlib.Repr):
    """Masks credentials before it cuts a value short, as a cut URI can no longer be told apart."""

    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(redacted(text), level)

    def repr_instance(self, value: object, level: int) -> str:
        return redacted_repr(value) if isinstance(value, os.PathLike) else super().repr_instance(value, level)


_brief = _BriefRepr()
_brief.maxstring = _brief.maxother = 80


def show(value: object) -> str:
    """Return a user's value for an error message, cut to a readable length."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"
    return _brief.repr(value)


def _nanos_of(delta: timedelta) -> int:
    # pandas' Timedelta is a timedelta that keeps its last three digits in `nanoseconds`.
    micros = (delta.days * 86_400 + delta.seconds) * 10**6 + delta.microseconds
    return micros * 1000 + getattr(delta, "nanoseconds", 0)


@total_ordering
@dataclass(frozen=True, eq=False, repr=False)
class Duration:
    """A fixed length of time, exact to the nanosecond. It compares equal to the same `timedelta`."""

    nanos: int

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Duration):
            return self.nanos == other.nanos
        return self.nanos == _nanos_of(other) if isinstance(other, timedelta) else NotImplemented

    def __lt__(self, other: "Duration | timedelta") -> bool:
        if isinstance(other, Duration):
            return self.nanos < other.nanos
        return self.nanos < _nanos_of(other) if isinstance(other, timedelta) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.nanos if self.nanos % 1000 else self.to_timedelta())

    def __str__(self) -> str:
        if not self.nanos:
            return "0s"
        sign, rest = "-" if self.nanos < 0 else "", abs(self.nanos)
        unit = next(unit for unit, nanos in NANOS.items() if rest % nanos == 0)
        if rest // NANOS[unit] < 10_000:
            return f"{sign}{rest // NANOS[unit]}{unit}"
        parts = []
        for unit in ("d", "h", "m", "s", "ms", "us", "ns"):
            amount, rest = divmod(rest, NANOS[unit])
            if amount:
                parts.append(f"{amount}{unit}")
        return sign + "".join(parts)

    def __repr__(self) -> str:
        return f"<Duration {self}>"

    def to_timedelta(self) -> timedelta:
        """Return the same length, rounded down to a microsecond."""
        return timedelta(microseconds=self.nanos // 1000)

    def total_seconds(self) -> float:
        return self.nanos / 10**9


@dataclass(frozen=True)
class Instant:
    """Nanoseconds since the epoch. Wall time that has no zone is read as UTC, with `zoned` false."""

    nanos: int
    zoned: bool

    def __str__(self) -> str:
        seconds, fraction = divmod(self.nanos, 10**9)
        return f"{np.datetime64(seconds, 's')}{f'.{fraction:09}'.rstrip('.0')}{'Z' if self.zoned else ''}"

    def nanos_in(self, zone: str | None) -> int:
        """Return the nanoseconds since the epoch. An instant with no zone of its own is wall time in this one."""
        return self.nanos if self.zoned or zone is None else _instant_of(self.nanos, zone_info(zone))


def _instant_of(wall_nanos: int, zone: tzinfo) -> int:
    wall = _EPOCH + timedelta(seconds=min(wall_nanos // 10**9, _LAST_SECOND))
    return wall_nanos - _nanos_of(wall.replace(tzinfo=zone).utcoffset() or timedelta())


DurationLike: TypeAlias = Duration | timedelta | np.timedelta64 | str | int
InstantLike: TypeAlias = Instant | datetime | date | np.datetime64 | str


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool | np.timedelta64)


def _duration_of_text(text: str, name: str) -> Fraction:
    wrong = f"{name} cannot be {show(text)}"
    body = text.strip()
    sign = -1 if body.startswith("-") else 1
    body = body[1:] if body.startswith(("+", "-")) else body
    if len(body) <= _LONGEST_TEXT and re.fullmatch(_NUMBER, body):
        if Fraction(body):
            raise JobError(f"{wrong}: a duration needs a unit. Write {body}s for seconds or {body}ms for milliseconds.")
        return Fraction(0)
    if not body or len(body) > _LONGEST_TEXT or _AMOUNT.sub("", body):
        raise JobError(f"{wrong}: that is not a duration. Write one such as 250ms, 90s, 1.5h, 1h30m or 2d.")
    total = Fraction(0)
    for amount, unit in _AMOUNT.findall(body):
        if unit in ("M", "MS") or unit.casefold() in _CALENDAR_WORDS:
            raise JobError(
                f"{wrong}: months, quarters and years have no fixed length. "
                "Use a window such as calendar(month), or write days (30d), minutes (1m) or milliseconds (1ms)."
            )
        if unit.casefold() not in _UNITS:
            raise JobError(f"{wrong}: {unit!r} is not a unit of time. Use one of {', '.join(reversed(NANOS))}.")
        total += Fraction(amount) * _UNITS[unit.casefold()]
    return sign * total


def _numpy_nanos(value: "np.timedelta64 | np.datetime64", name: str) -> Fraction:
    """Return the exact nanoseconds, even where NumPy's own cast to nanoseconds would wrap."""
    unit, count = np.datetime_data(value.dtype)
    nanos = NANOS.get({"W": "w", "D": "d"}.get(unit, unit))
    if np.isnat(value) or nanos is None:
        raise JobError(f"{name} cannot be {show(value)}. Give a value in a unit from weeks to nanoseconds.")
    return Fraction(int(value.astype(np.int64)) * count * nanos)


def parse_duration(value: object, name: str = "A duration") -> Duration:
    """Read a duration of either sign, up to about 292 years. `name` is what error messages call it."""
    if isinstance(value, Duration):
        nanos = Fraction(value.nanos)
    elif isinstance(value, timedelta):
        nanos = Fraction(_nanos_of(value))
    elif isinstance(value, np.timedelta64):
        nanos = _numpy_nanos(value, name)
    elif isinstance(value, str):
        nanos = _duration_of_text(value, name)
    elif _is_number(value):
        nanos = _duration_of_text(show(value.item() if isinstance(value, np.generic) else value), name)
    else:
        raise JobError(f"{name} cannot be {show(value)}. Give a timedelta, or text such as '90s'.")
    if nanos.denominator != 1:
        raise JobError(f"{name} cannot be {show(value)}: it is not a whole number of nanoseconds. Round it.")
    if abs(nanos) > INT64_MAX:
        raise JobError(f"{name} cannot be {show(value)}: the longest duration is 106751d, about 292 years.")
    return Duration(int(nanos))


def parse_span(value: object, name: str, *, zero: bool = False) -> Duration:
    """Read a duration that is positive, or with `zero` not negative."""
    duration = parse_duration(value, name)
    if duration.nanos < (0 if zero else 1):
        raise JobError(f"{name} must be {'zero or more' if zero else 'more than zero'}, not {duration}.")
    return duration


def read_instant(text: str) -> Instant | None:
    """Parse a time with the reader of time columns, so that it means the same wherever it is written."""
    found = parse_literal(text.strip().encode(errors="replace"))
    if found is None or found[2] is None:
        return None if found is None else Instant(*found[:2])
    zone = named_zone(found[2].decode(), None)
    return None if zone is None else Instant(_instant_of(found[0], zone), zoned=True)


def parse_instant(value: object, name: str = "An instant") -> Instant:
    """Read a point in time, keeping its nanoseconds. `name` is what error messages call it."""
    if isinstance(value, Instant):
        return value
    if isinstance(value, np.datetime64):
        in_days = np.datetime_data(value.dtype)[0] in ("Y", "M")
        return Instant(int(_numpy_nanos(value.astype("datetime64[D]") if in_days else value, name)), zoned=False)
    wrong = f"{name} cannot be {show(value)}. Give a datetime, or ISO 8601 text such as '2024-03-01T12:00:00Z'."
    extra = getattr(value, "nanosecond", 0)
    if isinstance(value, str) and (instant := read_instant(value)) is not None:
        return instant
    if not isinstance(value, date) or value != value:  # pandas' NaT is a datetime that differs from itself
        raise JobError(wrong)
    if not isinstance(value, datetime):
        value = datetime(value.year, value.month, value.day)
    if not 1 <= value.year <= 9999:
        raise JobError(f"{name} cannot be {show(value)}: instants lie in the years 1 to 9999.")
    wall = datetime(value.year, value.month, value.day, value.hour, value.minute, value.second, value.microsecond)
    offset = value.utcoffset()
    micros = (wall - _EPOCH - (offset or timedelta())) // _MICROSECOND
    return Instant(micros * 1000 + extra, zoned=offset is not None)


def _decimal(value: object) -> Decimal | None:
    """Return the finite number that a value or its text stands for, if there is one."""
    if isinstance(value, str):
        text = value.strip()
        return Decimal(text) if len(text) <= _LONGEST_TEXT and _REAL.fullmatch(text) else None
    if isinstance(value, numbers.Integral) and _is_number(value):
        return Decimal(int(value))
    if isinstance(value, numbers.Real | Decimal) and _is_number(value) and math.isfinite(value):
        return Decimal(repr(float(value)))
    return None


def parse_size(value: object, name: str = "A size") -> int:
    """Read a positive number of bytes, such as `4GiB` or `500MB`. A lone prefix, as in `4G`, is binary."""
    amount, scale = _decimal(value), 1
    if isinstance(value, str) and len(value) <= _LONGEST_TEXT and (match := _AMOUNT.fullmatch(value.strip())):
        amount, scale = Decimal(match[1]), _BYTES.get(match[2].lower(), 0)
    if amount is None or not 1 <= amount * scale <= INT64_MAX:
        raise JobError(f"{name} cannot be {show(value)}. Give a size from 1 byte to 8191PiB, such as 500MB or 4GiB.")
    return int(amount * scale)


def parse_share(value: object, name: str = "A share") -> float:
    """Read a percentage such as `0.1%`, or a fraction, and give the fraction."""
    percent = isinstance(value, str) and value.strip().endswith("%")
    amount = _decimal(str(value).strip()[:-1] if percent else value)
    if amount is not None and 0 <= amount <= (100 if percent else 1):
        return abs(float(amount / 100 if percent else amount))
    hint = f" Did you mean {amount}%?" if amount is not None and 1 < amount <= 100 else ""
    raise JobError(f"{name} cannot be {show(value)}. Give a percentage up to 100%, or a fraction from 0 to 1.{hint}")


def share_text(share: float) -> str:
    """Return the percentage that `parse_share` reads back as the same float."""
    percent = (Decimal(repr(share)) * 100).normalize()
    return f"{percent:f}%" if percent.adjusted() > -20 else f"{percent:e}%"


def parse_number(value: object, name: str) -> float:
    """Read a finite number that is zero or more."""
    amount = _decimal(value)
    if amount is None or amount < 0 or math.isinf(float(amount)):
        raise JobError(f"{name} cannot be {show(value)}. Give a number that is zero or more.")
    return abs(float(amount))


def number_text(number: float) -> str:
    return repr(number).removesuffix(".0")


def parse_count(value: object, name: str, most: int) -> int:
    """Read a whole number from 1 to `most`."""
    amount = _decimal(value)
    if amount is None or not 1 <= amount <= most or amount != int(amount):
        raise JobError(f"{name} cannot be {show(value)}. Give a whole number from 1 to {most:,}.")
    return int(amount)
