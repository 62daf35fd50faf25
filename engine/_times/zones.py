"""Looks up time zones, and converts their wall-clock times to instants.

The rules come from `zoneinfo`, because Arrow's can end in 2037.
"""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np

from engine._arrow.arrays import Int64s
from engine._errors import JobError, suggest
from engine._times.spelling import Ambiguous
from engine._times.ticks import Ticks

DAY = 86_400
SPAN = 512 * DAY
"""Clock changes are looked up and cached in spans of this many seconds."""
FIRST_RULE = -200 * 365 * DAY
"""No zone changed its clocks before this."""
CYCLE = 146_097 * DAY
"""The calendar repeats every 400 years, and so do a zone's rules once its listed changes have ended."""
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def zone_info(name: str) -> tzinfo:
    """Return the zone for an IANA name or a fixed offset such as ``+01:00``. Raise JobError if it is unknown."""
    if name.upper() in ("UTC", "Z"):
        return UTC
    if fixed := re.fullmatch(r"([+-])([01][0-9]|2[0-3]):?([0-5][0-9])", name):
        offset = timedelta(hours=int(fixed[2]), minutes=int(fixed[3]))
        return timezone(-offset if fixed[1] == "-" else offset)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError, ImportError, TypeError, RecursionError):
        hint = suggest(name, sorted(available_timezones()))
        if not hint.startswith("Did"):
            hint = "Give a name such as 'Europe/Paris', or an offset such as '+01:00'."
        raise JobError(f"The time zone {name[:80]!r} is unknown. {hint}") from None


def arrow_name(name: str) -> str:
    """Return the zone's name in the form that Arrow's format specifies, which other readers require."""
    zone = zone_info(name)
    return (zone.tzname(None) or "").removeprefix("UTC") or "UTC" if isinstance(zone, timezone) else name


def _offset_at(zone: tzinfo, second: int) -> int:
    offset = (EPOCH + timedelta(seconds=second)).astimezone(zone).utcoffset()
    return int(offset.total_seconds()) if offset else 0


@lru_cache(maxsize=4096)
def _changes(zone: tzinfo, span: int) -> list[tuple[int, int, int]]:
    """Return the instant, the old offset and the new offset of each clock change in one span."""
    changes = []
    before = _offset_at(zone, span * SPAN)
    for day in range(span * SPAN, (span + 1) * SPAN, DAY):
        after = _offset_at(zone, day + DAY)
        if after != before:
            low, high = day, day + DAY
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if _offset_at(zone, middle) == before else (low, middle)
            changes.append((high, before, after))
        before = after
    return changes


@lru_cache(maxsize=64)
def _timeline(zone: tzinfo, first: int, last: int) -> tuple[Int64s, Int64s]:
    """Return the clock changes in spans `first` to `last`, and the offsets before, between and after them."""
    changes = [change for span in range(first, last + 1) for change in _changes(zone, span)]
    offsets = [_offset_at(zone, first * SPAN), *(after for _, _, after in changes)]
    return np.array([instant for instant, _, _ in changes], np.int64), np.array(offsets, np.int64)


def _on_timeline(times: Ticks, zone: tzinfo, per_second: int) -> tuple[Int64s, Int64s, Int64s]:
    """Return the times in seconds, with distant years mapped to equivalent ones, and the `_timeline` for them."""
    seconds = np.maximum(times.values // per_second, FIRST_RULE)
    if seconds.max(initial=0) >= 2 * CYCLE:
        seconds = np.where(seconds >= 2 * CYCLE, seconds % CYCLE + CYCLE, seconds)
    present = seconds[times.valid] if times.valid.any() else np.zeros(1, np.int64)
    return seconds, *_timeline(zone, (int(present.min()) - DAY) // SPAN, (int(present.max()) + DAY) // SPAN)


def to_instants(local: Ticks, zone: tzinfo, per_second: int, ambiguous: Ambiguous = "earliest") -> Ticks:
    """Convert wall-clock times in `zone` to instants. Times that the clocks skipped become invalid.

    With "infer", a repeated time becomes the earlier instant, which `first_passes` can then find.
    """
    if not local.valid.any():
        return local
    seconds, changes, offsets = _on_timeline(local, zone, per_second)
    # Each change adds two edges in wall time, one at each end of the interval that it skips or repeats.
    before, after = offsets[:-1], offsets[1:]
    edges = np.column_stack([changes + np.minimum(before, after), changes + np.maximum(before, after)]).ravel()
    in_force = np.append(offsets[0], np.column_stack([after if ambiguous == "latest" else before, after]))
    shown = np.ones(len(in_force), np.bool_)
    shown[1::2] = (after < before) & (ambiguous != "invalid")
    stretch = np.searchsorted(edges, seconds, side="right")
    return Ticks(local.values, local.valid & shown[stretch]).minus(in_force[stretch] * per_second)


def offsets_at(instants: Ticks, zone: tzinfo, per_second: int) -> Int64s:
    """Return the zone's offset from UTC at each instant, in seconds."""
    seconds, changes, offsets = _on_timeline(instants, zone, per_second)
    return offsets[np.searchsorted(changes, seconds, side="right")]


def first_passes(instants: Ticks, zone: tzinfo, per_second: int) -> tuple[Int64s, Int64s]:
    """Return the ticks until each instant's wall time repeats (0 if it does not), and the next clock change."""
    seconds, changes, offsets = _on_timeline(instants, zone, per_second)
    following = np.searchsorted(changes, seconds, side="right")
    shifts, left = np.append(-np.diff(offsets), 0)[following], np.append(changes, 3 * CYCLE)[following] - seconds
    shifts = np.where(instants.valid & (left <= shifts), shifts, 0)
    return shifts * per_second, (instants.values // per_second + left) * per_second


@lru_cache(maxsize=64)
def abbreviations(zone: tzinfo) -> dict[str, set[int]]:
    """Map each abbreviation that the zone has used since 1970 to its offsets in seconds."""
    named: dict[str, set[int]] = {}
    for second in [0, *_timeline(zone, 0, 70 * 365 * DAY // SPAN)[0].tolist()]:
        name = (EPOCH + timedelta(seconds=second)).astimezone(zone).tzname()
        named.setdefault(name or "", set()).add(_offset_at(zone, second))
    return named


@lru_cache(maxsize=64)
def greatest_change(zone: tzinfo) -> int:
    """Return the most seconds by which the zone has set its clocks back since 1970."""
    return int(-np.diff(_timeline(zone, 0, 70 * 365 * DAY // SPAN)[1]).min(initial=0))
