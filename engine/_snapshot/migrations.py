"""Brings what an earlier release saved up to the present version, one version at a time."""

from typing import Any, TypeAlias

from engine._snapshot.container import VERSION, Section
from engine._snapshot.text_types import conventions_from_2

Contents: TypeAlias = tuple[Any, list[Section]]
"""A header and its sections."""


def _from_1(header: Any, sections: list[Section]) -> Contents:
    """Sections had no names, two of the counts stood among the times, and results had other conventions."""
    if not sections:
        return header | {"sections": []}, sections
    time = {name.replace("_lap_", "_sample_"): value for name, value in header["time"].items()}
    counts = header["counts"] | {name: time.pop(name) for name in ("out_of_order", "arrival_backwards")}
    counts["duplicates"] = 0
    sketch_hash = 1 if any(batch.num_rows for batch in sections[2].batches) else 2
    conventions = {"sketch_hash": sketch_hash, "narrows_decimals": False}
    added = {"sections": ["input", "time", "windows"], "conventions": conventions}
    return header | added | {"time": time, "counts": counts}, sections


def _from_2(header: Any, sections: list[Section]) -> Contents:
    """Quantiles took the rank below, and times with no zone counted as UTC beside times that had one."""
    header = header | {"quantiles_rounded_down": True}
    if not sections:
        return header, sections
    times = {role: reader | {"assumes_utc": True} for role, reader in header["times"].items()}
    return header | {"times": times, "conventions": conventions_from_2(header["conventions"])}, sections


_MIGRATIONS = {1: _from_1, 2: _from_2}


def up_to_date(version: int, header: Any, sections: list[Section]) -> Contents:
    for earlier in range(version, VERSION):
        header, sections = _MIGRATIONS[earlier](header, sections)
    return header, sections
