"""Resolves the zone names and abbreviations that can follow a time of day."""

from datetime import timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import available_timezones

from engine._times.zones import abbreviations, zone_info

_HOURS = {
    **{"UT": 0, "WET": 0, "WEST": 1, "WAT": 1, "CET": 1, "MET": 1, "CEST": 2, "MEST": 2, "EET": 2, "CAT": 2, "SAST": 2},
    **{"EEST": 3, "EAT": 3, "HKT": 8, "SGT": 8, "AWST": 8, "JST": 9, "KST": 9, "ACST": 9.5, "AEST": 10},
    **{"ACDT": 10.5, "AEDT": 11, "NZST": 12, "NZDT": 13, "HST": -10, "AKST": -9, "AKDT": -8},
    **{"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "EST": -5, "EDT": -4},
}
"""The abbreviations with one common meaning. CST, CDT, BST and IST have several, so they need `time_zone`."""


@lru_cache(maxsize=16)
def _short_names(local_zone: str | None) -> dict[str, tzinfo]:
    names: dict[str, tzinfo] = {name: timezone(timedelta(hours=hours)) for name, hours in _HOURS.items()}
    if local_zone is not None:
        zone = zone_info(local_zone)
        for name, (offset, *others) in abbreviations(zone).items():
            names[name] = zone if others else timezone(timedelta(seconds=offset))
    return names


@lru_cache(maxsize=1)
def _long_names() -> frozenset[str]:
    return frozenset(name for name in available_timezones() if "/" in name)


def known_names(local_zone: str | None, *, long: bool) -> list[str]:
    return [*_short_names(local_zone), *(_long_names() if long else ())]


def named_zone(name: str, local_zone: str | None) -> tzinfo | None:
    """Return the zone for a name, or None. The abbreviations of the job's `local_zone` take precedence."""
    if "/" in name:
        return zone_info(name) if name in _long_names() else None
    return _short_names(local_zone).get(name)
