"""Time zones, and the instants that their wall clocks stand for.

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
"""Clock changes are looked up, and remembered, for this many seconds at a time."""
FIRST_RULE = -200 * 365 * DAY
"""No zone changed its clocks before this."""
CYCLE = 146_097 * DAY
"""The calendar repeats every 400 years, and so do a zone's rules once its listed changes have ended."""
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def zone_info(name: str) -> tzinfo:
    """The zone with an IANA name, or a fixed offset such as ``+01:00``."""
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
    """The zone as Arrow's format spells it, which other readers insist on."""
    zone = zone_info(name)
    return (zone.tzname(None) or "").removeprefix("UTC") or "UTC" if isinstance(zone, timezone) else name


def _offset_at(zone: tzinfo, second: int) -> int:
    offset = (EPOCH + timedelta(seconds=second)).astimezone(zone).utcoffset()
    return int(offset.total_seconds()) if offset else 0


@lru_cache(maxsize=4096)
def _changes(zone: tzinfo, span: int) -> list[tuple[int, int, int]]:
    """The clock changes in one span: the instant, the offset before it and the offset after it."""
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
    """The instants of the clock changes in some spans, and the offsets before, between and after them."""
    changes = [change for span in range(first, last + 1) for change in _changes(zone, span)]
    offsets = [_offset_at(zone, first * SPAN), *(after for _, _, after in changes)]
    return np.array([instant for instant, _, _ in changes], np.int64), np.array(offsets, np.int64)


def _on_timeline(times: Ticks, zone: tzinfo, per_second: int) -> tuple[Int64s, Int64s, Int64s]:
    """The times in seconds, moved to years that have the same rules, and a timeline that covers them."""
    seconds = np.maximum(times.values // per_second, FIRST_RULE)
    if seconds.max(initial=0) >= 2 * CYCLE:
        seconds = np.where(seconds >= 2 * CYCLE, seconds % CYCLE + CYCLE, seconds)
    present = seconds[times.valid] if times.valid.any() else np.zeros(1, np.int64)
    return seconds, *_timeline(zone, (int(present.min()) - DAY) // SPAN, (int(present.max()) + DAY) // SPAN)


def to_instants(local: Ticks, zone: tzinfo, per_second: int, ambiguous: Ambiguous = "earliest") -> Ticks:
    """The instants at which the zone's clocks showed these times. Skipped times become invalid.

    With "infer", a repeated time is the earlier instant, for `first_passes` to find.
    """
    if not local.valid.any():
        return local
    seconds, changes, offsets = _on_timeline(local, zone, per_second)
    # Each change cuts wall time twice, around the stretch that it skips or repeats.
    before, after = offsets[:-1], offsets[1:]
    edges = np.column_stack([changes + np.minimum(before, after), changes + np.maximum(before, after)]).ravel()
    in_force = np.append(offsets[0], np.column_stack([after if ambiguous == "latest" else before, after]))
    shown = np.ones(len(in_force), np.bool_)
    shown[1::2] = (after < before) & (ambiguous != "invalid")
    stretch = np.searchsorted(edges, seconds, side="right")
    return Ticks(local.values, local.valid & shown[stretch]).minus(in_force[stretch] * per_second)


def offsets_at(instants: Ticks, zone: tzinfo, per_second: int) -> Int64s:
    """In seconds."""
    seconds, changes, offsets = _on_timeline(instants, zone, per_second)
    return offsets[np.searchsorted(changes, seconds, side="right")]


def first_passes(instants: Ticks, zone: tzinfo, per_second: int) -> tuple[Int64s, Int64s]:
    """For each instant whose wall time comes again: how much later, else 0; and when the clocks are set back."""
    seconds, changes, offsets = _on_timeline(instants, zone, per_second)
    following = np.searchsorted(changes, seconds, side="right")
    shifts, left = np.append(-np.diff(offsets), 0)[following], np.append(changes, 3 * CYCLE)[following] - seconds
    shifts = np.where(instants.valid & (left <= shifts), shifts, 0)
    return shifts * per_second, (instants.values // per_second + left) * per_second


@lru_cache(maxsize=64)
def abbreviations(zone: tzinfo) -> dict[str, set[int]]:
    """What the zone has called its offsets since 1970."""
    named: dict[str, set[int]] = {}
    for second in [0, *_timeline(zone, 0, 70 * 365 * DAY // SPAN)[0].tolist()]:
        name = (EPOCH + timedelta(seconds=second)).astimezone(zone).tzname()
        named.setdefault(name or "", set()).add(_offset_at(zone, second))
    return named


@lru_cache(maxsize=64)
def greatest_change(zone: tzinfo) -> int:
    """The most seconds by which the zone has set its clocks back since 1970."""
    return int(-np.diff(_timeline(zone, 0, 70 * 365 * DAY // SPAN)[1]).min(initial=0))
