"""Chooses the tick in which a run counts time, and converts the job's durations and instants to ticks."""

import math
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, bitmap_of, buffer_of, int64_array, numbers_of, view_of, words_array
from engine._arrow.rows import plain
from engine._arrow.types import INT64, Array, is_number, logical_type, timestamp_type
from engine._errors import InputError, JobError
from engine._kernels.windows.grids import CumulativeGrid, Grid, ListedGrid, LocalCumulativeGrid, SlidingGrid
from engine._plan.calendar import CalendarEdges, CumulativeEdges, Edges
from engine._spec.options import Options, stages_after
from engine._spec.quantities import INT64_MAX, NANOS, Duration, Instant
from engine._spec.watermarks import BehindClock, Punctuated, Strategy
from engine._spec.windows import Cumulative, Session, Sliding, Tumbling, is_local, length_of
from engine._times import TimeReader, zone_info
from engine._times.ticks import DIGITS, Ticks
from engine._times.zones import greatest_change

UNSET, END = -INT64_MAX - 1, INT64_MAX
"""The two values that lie below and above every time."""

_EPOCH = datetime(1970, 1, 1)
_WINDOWS_AT_ONCE = 1024


class ZonesDiffer(InputError):
    """A row's fate would depend on the unknown zone of some times."""


def time_columns(job: Options) -> dict[str, str]:
    """Return the names of the job's time columns, by their roles: "time", "arrival" and "mark"."""
    mark = job.watermark.column if isinstance(job.watermark, Punctuated) else None
    return {role: name for role, name in (("time", job.time), ("arrival", job.arrival), ("mark", mark)) if name}


def gap_column(job: Options) -> str | None:
    return job.window.column if isinstance(job.window, Session) else None


def _durations(job: Options) -> list[Duration]:
    """Return the durations that must be whole numbers of ticks. The others are only compared with differences."""
    built_in = type(job.watermark).watermarks is Strategy.watermarks
    values = [*vars(job.window).values(), *(vars(job.watermark).values() if built_in else ())]
    values += [job.allowed_lateness, job.early, job.watermark_interval, job.max_hold]
    return [value for value in values if isinstance(value, Duration)]


def finest(units: Iterable[str]) -> str:
    return max(units, key=DIGITS.__getitem__)


def _gap_unit(job: Options, type: pa.DataType) -> str:
    if pa.types.is_duration(type):
        return str(type.unit)
    if pa.types.is_null(type):
        return job.time_unit or "us"
    if not is_number(type):
        raise InputError(f"The gap column {gap_column(job)!r} has the type {type}. Give durations, or numbers.")
    if job.time_unit is None:
        raise InputError(
            f"The gap column {gap_column(job)!r} holds numbers, and their unit is not given. "
            "Set time_unit to 's', 'ms', 'us' or 'ns'."
        )
    return job.time_unit if pa.types.is_integer(type) else finest([job.time_unit, "us"])


def expiry_at(watermarks: Any, lateness: int, since: int = UNSET, floor: int = UNSET) -> Any:
    """Return the time up to which windows have expired, for one watermark or for an array of them."""
    trailing = np.maximum(np.maximum(watermarks, UNSET + lateness) - lateness, floor)
    return np.where(watermarks <= since, floor, np.where(watermarks == END, END, trailing))


class Timing:
    """Every time in a run is an int64 count of `unit` since the epoch."""

    def __init__(
        self,
        job: Options,
        readers: dict[str, TimeReader],
        gap_type: pa.DataType | None,
        kept_units: Sequence[str] | None = None,
        expired: Sequence[int] | None = None,
    ) -> None:
        """`Conventions.units` and `Conventions.expired` explain the last two arguments."""
        self._job, self.readers = job, readers
        units = [readers["time"].unit]
        self._rounded_up = _durations(job)
        if kept_units is None:
            units += [next(unit for unit in DIGITS if each.nanos % NANOS[unit] == 0) for each in self._rounded_up]
        if gap_type is not None:
            units.append(_gap_unit(job, logical_type(gap_type)))
        if job.on_invalid == "arrival":
            units.append(readers["arrival"].unit)
        self.bound_unit = finest([*units, *(kept_units or ())[:1]])
        self.unit = finest([self.bound_unit, *(kept_units or ()), *(reader.unit for reader in readers.values())])
        self.tick = NANOS[self.unit]
        self.lateness = self.span(job.allowed_lateness)
        self.lateness_rule = dict(
            zip(("span", "since", "floor"), (self.lateness, *(expired or (UNSET, UNSET))), strict=True)
        )
        """The fields of the kernels' `Lateness`."""
        self.fix_zone()

    @property
    def decided(self) -> bool:
        """Whether all text has shown if its times have offsets. Until then, only one thread may read at a time."""
        return all(reader.decided for reader in self.readers.values())

    def fix_zone(self) -> None:
        """Work out what depends on the zone, which text may reveal late."""
        job, reader = self._job, self.readers["time"]
        self.zone = reader.shown_zone
        self._shown_zone = None if self.zone is None else zone_info(self.zone)
        self.type, self.bound_type = timestamp_type(self.unit, self.zone), timestamp_type(self.bound_unit, self.zone)
        self.calendar: CalendarEdges | None = None
        if is_local(job.window):
            if job.window.tz is not None and self.zone is None and reader.decided:
                raise JobError(
                    f"{job.window} needs instants, but the times in {job.time!r} have no zone. "
                    "Set time_zone to the zone in which they were written, such as 'UTC'."
                )
            edges: Any = CumulativeEdges if isinstance(job.window, Cumulative) else CalendarEdges
            self.calendar = edges(job.window, job.window.tz or self.zone, self.unit)
        self.lowest, self.highest = self._times_that_fit()
        self._check_zones()
        start, end = job.valid_range or (None, None)
        self.valid_from = UNSET if start is None else self.instant(start, round_up=True)
        self.valid_until = END if end is None else self.instant(end, round_up=True)

    def _lacks_zone(self, role: str) -> bool:
        is_wall_time = self.readers[role].has_instants is False and self._job.time_zone is None
        return is_wall_time and not self.readers["time"].assumes_utc

    def _check_zones(self) -> None:
        """Refuse to decide a row's fate by comparing times that have no zone with instants."""
        job, readers = self._job, self.readers
        comparisons = {
            "behind_clock": (isinstance(job.watermark, BehindClock), "arrival"),
            "max_future": (job.max_future is not None, "arrival"),
            "on_invalid='arrival'": (job.on_invalid == "arrival", "arrival"),
            "punctuated": (isinstance(job.watermark, Punctuated), "mark"),
        }
        for option, (is_set, other) in comparisons.items():
            for wall, zoned in (("time", other), (other, "time")):
                if is_set and self._lacks_zone(wall) and readers[zoned].has_instants:
                    raise self._zones_differ(option, wall, f"those in {readers[zoned].name!r}, which have one")
        for instant in filter(None, job.valid_range or ()):
            self.check_comparable("time", instant, "valid_range")

    def check_comparable(self, role: str, instant: Instant, option: str) -> None:
        """Refuse an instant with an offset from UTC, if the column of this role has no zone."""
        if instant.zoned and self._lacks_zone(role):
            raise self._zones_differ(option, role, f"{instant}, which has an offset from UTC")

    def _zones_differ(self, option: str, role: str, other: str) -> "ZonesDiffer":
        return ZonesDiffer(
            f"{option} compares the times in {self.readers[role].name!r}, which have no zone, with {other}. "
            "Set time_zone (--time-zone) to the zone in which they were written, such as 'UTC'."
        )

    def span(self, duration: Duration | None, absent: int = 0) -> int:
        """Return a duration in ticks. One of `_durations` is rounded up, which only an upgrade can make necessary."""
        if duration is None:
            return absent
        ticks, rest = divmod(duration.nanos, self.tick)
        return ticks + bool(rest and duration in self._rounded_up)

    def expiry(self, watermarks: Any) -> Any:
        return expiry_at(watermarks, *self.lateness_rule.values())

    def expires_at(self, end: int) -> int:
        """Return the watermark at which a window with this end expires, if it has not expired yet."""
        return min(max(end + self.lateness, self.lateness_rule["since"] + 1), END)

    def horizon(self, watermarks: Any) -> Any:
        """Return the time up to which windows have given their results."""
        return self.expiry(watermarks) if self._job.emit == "final" else watermarks

    def instant(self, instant: Instant, *, round_up: bool = False) -> int:
        """Return clamped ticks. An instant with no zone is wall time in `time_zone`, or else in the column's zone."""
        nanos = instant.nanos_in(self._job.time_zone or self.zone)
        return min(max(-(-nanos // self.tick) if round_up else nanos // self.tick, UNSET), END)

    def datetime(self, ticks: int) -> datetime | None:
        if not UNSET < ticks < END - 1:
            return None
        try:
            moment = _EPOCH + timedelta(0, 0, ticks * self.tick // 1000)
            return moment if self._shown_zone is None else moment.replace(tzinfo=UTC).astimezone(self._shown_zone)
        except OverflowError:
            return None

    def timestamps(self, ticks: Int64s) -> Array:
        """Convert ticks to timestamps, with null for UNSET and END."""
        array = int64_array(ticks, self.type)
        lowest, highest = _core.extent(array)
        if lowest > UNSET and highest < END:
            return array
        return words_array(
            self.type, buffer_of(np.ascontiguousarray(ticks)), bitmap_of((ticks > UNSET) & (ticks < END))
        )

    def bounds(self, ticks: pa.Buffer) -> Array:
        if self.bound_unit != self.unit:
            ticks = buffer_of(view_of(ticks, np.int64) // (NANOS[self.bound_unit] // self.tick))
        return words_array(self.bound_type, ticks)

    def gaps(self, array: Array) -> Ticks:
        array = plain(array)
        if pa.types.is_duration(array.type):
            return Ticks.of_integers(array.view(INT64)).times(NANOS[array.type.unit] // self.tick)
        factor = NANOS[self._job.time_unit or self.unit] // self.tick
        if pa.types.is_integer(array.type):
            return Ticks.of_integers(array).times(factor)
        return Ticks.of_floats(array, factor)

    def edges(self, ticks: Array) -> Edges | None:
        """Return the calendar windows that hold these times, or None for any other kind of window."""
        return None if self.calendar is None else self.calendar.cover(numbers_of(ticks, np.int64))

    def _grid_settings(self) -> tuple[Callable[..., Grid], int, int, int] | None:
        """Return a fixed grid's class, size, step and offset within one period, or None for any other window."""
        window: Any = self._job.window
        if not isinstance(window, Tumbling | Sliding | Cumulative) or self.calendar is not None:
            return None
        size, offset = self.span(window.size), self.span(window.offset)
        if isinstance(window, Cumulative):
            return CumulativeGrid, size, self.span(window.step), offset % size
        slide = self.span(window.slide) if isinstance(window, Sliding) else size
        return SlidingGrid, size, slide, offset % slide

    def grid(self) -> Grid:
        """Return a new grid, which threads must not share. Sessions have no use for one."""
        window, settings = self._job.window, self._grid_settings()
        if settings is not None:
            return settings[0](*settings[1:])
        if isinstance(window, Cumulative):
            return LocalCumulativeGrid(self.span(window.size), self.span(window.step), NANOS["s"] // self.tick)
        return ListedGrid()

    def even_panes(self) -> tuple[int, int] | None:
        """Return the length and the phase of the panes, or None unless they have one length and leave no gaps."""
        settings = self._grid_settings()
        if settings is None or settings[1] % settings[2]:
            return None
        return settings[2], settings[3] % settings[2]

    def windows_after(self, time: int) -> tuple[Int64s, Int64s]:
        """Return the starts and the ends of the first few windows of a grid that end after this time, if any fit."""
        if self.calendar is not None:
            return self.calendar.following(time)
        kind, size, step, offset = self._grid_settings() or (None, 1, 1, 0)
        time = max(time, self.lowest)
        first = time + step - (time - offset - size) % step
        last = min(first + _WINDOWS_AT_ONCE * step, self.highest + (1 if kind is CumulativeGrid else size), END - 1)
        steps = np.arange(max((last - first) // step + 1, 0), dtype=np.uint64) * np.uint64(step)
        ends = (steps + np.uint64(first % 2**64)).view(np.int64)
        return self.starts_of(ends), ends

    def starts_of(self, ends: Int64s) -> Int64s:
        """Return the starts of the grid's windows that have these ends."""
        if self.calendar is not None:
            return self.calendar.starts_holding(ends - 1)
        kind, size, _, offset = self._grid_settings() or (None, 1, 1, 0)
        return ends - (((ends - 1) % size - offset) % size + 1 if kind is CumulativeGrid else size)

    def dedupe_span(self) -> int:
        """Return the ticks for which `dedupe` remembers a row, rounded up because a watermark is whole ticks."""
        job = self._job
        nanos = length_of(job.window) if job.dedupe_for is None else job.dedupe_for.nanos
        if job.dedupe_for is None and is_local(job.window) and (zone := job.window.tz or self.zone):
            nanos += greatest_change(zone_info(zone)) * NANOS["s"]
        return min(-(-nanos // self.tick), END)

    def grain(self) -> tuple[int, int] | None:
        """Return the spacing and the phase of the times at which windows end and expire, so the scan can skip others.

        Return None if anything else follows the watermark, or if those times lie so close that nothing would be saved.
        """
        settings = self._grid_settings()
        if (
            settings is None
            or self._job.early is not None
            or self._job.dedupe
            or stages_after(self._job)
            or self._job.watermark_per
        ):
            return None
        _, size, step, offset = settings
        grain = math.gcd(step, self.lateness)
        return (grain, (offset + size) % grain) if size >= step and step <= 16 * grain else None

    def _times_that_fit(self) -> tuple[int, int]:
        """Return the lowest and the highest time whose windows all lie strictly between UNSET and END."""
        if self.calendar is not None:
            return self.calendar.lowest, self.calendar.highest
        settings = self._grid_settings()
        if settings is None:
            return UNSET + 1, END - 1 - self.span(getattr(self._job.window, "gap", None), 1)
        kind, size, step, offset = settings
        period = size if kind is CumulativeGrid else step
        first_start = UNSET + 1 + (offset - UNSET - 1) % period
        last_start = END - 1 - max(size, period)
        last_start -= (last_start - offset) % period
        return first_start + max(size - period, 0), last_start + period - 1
