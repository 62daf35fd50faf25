"""Time zones, and the instants that their wall clocks stand for.

The rules come from `zoneinfo`, because Arrow's can end in 2037.
"""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import numpy as np
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s
from engine._errors import JobError, suggest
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
def _wall_clock(zone: tzinfo, first: int, last: int) -> tuple[Int64s, Int64s, NDArray[np.bool_]]:
    """Edges that cut wall time into stretches; each stretch's offset; and whether the clock ever showed it."""
    edges: list[int] = []
    offsets, shown = [_offset_at(zone, first * SPAN)], [True]
    for span in range(first, last + 1):
        for instant, before, after in _changes(zone, span):
            # When clocks go back, the old offset lasts through the repeated times: they mean the earlier instant.
            edges += [instant + before, instant + max(before, after)]
            offsets += [after, after]
            shown += [False, True]
    return np.array(edges, np.int64), np.array(offsets, np.int64), np.array(shown)


def to_instants(local: Ticks, zone: tzinfo, per_second: int) -> Ticks:
    """The instants at which the zone's clocks showed these times. Skipped times become invalid."""
    if not local.valid.any():
        return local
    seconds = np.maximum(local.values // per_second, FIRST_RULE)
    if seconds.max() >= 2 * CYCLE:
        seconds = np.where(seconds >= 2 * CYCLE, seconds % CYCLE + CYCLE, seconds)
    present = seconds[local.valid]
    edges, offsets, shown = _wall_clock(zone, (int(present.min()) - DAY) // SPAN, (int(present.max()) + DAY) // SPAN)
    stretch = np.searchsorted(edges, seconds, side="right")
    return Ticks(local.values, local.valid & shown[stretch]).minus(offsets[stretch] * per_second)
