"""Reads one column of times, whatever its type."""

import copy
import math
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, nulls_of, python_values
from engine._arrow.rows import plain
from engine._arrow.types import INT64, Array, is_number, is_text, value_type
from engine._errors import InputError
from engine._kernels.text.times import INSTANT, UNREADABLE, ZONELESS
from engine._times.spelling import Spelling
from engine._times.text import NUMBER, compile_format, parse_text, spelling_advice
from engine._times.ticks import DIGITS, Ticks, TimeUnit
from engine._times.zones import DAY, EPOCH, arrow_name, first_passes, to_instants, zone_info


class MissingUnit(InputError):
    """The times are numbers, and `time_unit` is not set."""

    likely: TimeUnit | None = None


def likely_unit(number: float | None) -> TimeUnit | None:
    """Return the coarsest unit in which `number` is within about 300 years of the epoch, or None."""
    fitting = (unit for unit in get_args(TimeUnit) if number is not None and abs(number) < 10 ** (DIGITS[unit] + 10))
    return next(fitting, None)


def _unit_advice(number: float | None) -> str:
    unit = likely_unit(number)
    if number is None or unit is None:
        return "Set time_unit to 's', 'ms', 'us' or 'ns'."
    date = EPOCH + timedelta(seconds=number / 10 ** DIGITS[unit])
    return f"Their size suggests time_unit='{unit}' (--time-unit {unit}), which puts them at {date:%Y-%m-%d}."


class TimeReader:
    """Converts successive arrays of one column to ticks since the epoch."""

    unit: str
    """The unit that the column's type and the options imply."""
    zone: str | None
    """Results are shown in this zone. It is None for wall-clock times whose zone is unknown."""

    assumes_utc = False
    """If true, zoneless times count as UTC when compared with instants. State from before format 3 needs this."""

    def __init__(self, name: str, type: pa.DataType, sample: Array | None, spelling: Spelling) -> None:
        self._configure(name, spelling)
        type, time_unit, time_zone = value_type(type), spelling.unit, spelling.zone
        fine_unit = "ns" if time_unit == "ns" else "us"
        if pa.types.is_timestamp(type):
            self.unit, self.zone = type.unit, type.tz or time_zone
            self._kind = INSTANT if type.tz else ZONELESS
        elif pa.types.is_date(type):
            self.unit, self.zone = "s" if pa.types.is_date32(type) else "ms", time_zone
            self._kind = ZONELESS
        elif is_text(type) or pa.types.is_null(type) or self._is_formatted_integer(type):
            self.unit = fine_unit
            if sample is not None:
                self._learn_from_text(plain(sample).cast(pa.large_string()))
            instants = self._kind == INSTANT or (self._kind == UNREADABLE and time_unit is not None)
            self.zone = time_zone or ("UTC" if instants else None)
        elif is_number(type):
            if time_unit is None:
                present: Any = [] if sample is None else plain(sample).drop_null()
                raise self._no_unit(float(present[len(present) // 2].as_py()) if len(present) else None)
            whole = pa.types.is_integer(type) or (pa.types.is_decimal(type) and type.scale == 0)
            self.unit, self.zone = time_unit if whole else fine_unit, time_zone or "UTC"
            self._kind = INSTANT
        else:
            raise self._wrong_type(type)

    def _configure(self, name: str, spelling: Spelling) -> None:
        self.name, self._spelling = name, spelling
        self._time_unit, self._time_zone = spelling.unit, spelling.zone
        self._pattern = None if spelling.format is None else compile_format(spelling.format)
        self._local_zone = None if spelling.zone is None else zone_info(spelling.zone)
        # The kind is ZONELESS or INSTANT, or UNREADABLE until a time has been read. Without `time_zone` the two kinds
        # cannot be compared, so times of the other kind are invalid.
        self._kind = UNREADABLE
        # Arrays of this type already hold ticks in this unit, so `read` can skip the conversion.
        self._ready: tuple[pa.DataType, str] = (INT64, "")

    @property
    def decided(self) -> bool:
        """Whether the zone is set, or a readable value has shown if the column's times have offsets."""
        return self._kind != UNREADABLE or self._time_zone is not None

    def _is_formatted_integer(self, type: pa.DataType) -> bool:
        return self._pattern is not None and self._time_unit is None and pa.types.is_integer(type)

    def _learn_from_text(self, sample: Array) -> None:
        self._read_text(sample.slice(0, 64), self.unit)
        if self._kind == UNREADABLE:
            self._read_text(sample, self.unit)
        if self._kind == UNREADABLE and self._time_unit is None and self._pattern is None:
            for text in python_values(sample.drop_null().slice(0, 64)):
                if NUMBER.fullmatch(text):
                    raise self._no_unit(float(text.replace(",", ".")))

    def _no_unit(self, number: float | None) -> InputError:
        advice, is_serial = _unit_advice(number), number is not None and 30_000 <= number <= 60_000
        if number is not None and 1900_01_01 <= number <= 2100_12_31:
            advice += " If they are dates, set time_format='%Y%m%d' instead."
        elif is_serial:
            advice = (
                "They look like a spreadsheet's serial dates, which count days: format the column as dates, and "
                "export it again. If they count from 1970, set time_unit."
            )
        error = MissingUnit(f"The time column {self.name!r} holds numbers, and their unit is not given. {advice}")
        error.likely = likely_unit(number)
        return error

    def _wrong_type(self, type: pa.DataType) -> InputError:
        cure = "Name a column of timestamps, dates, epoch numbers or text."
        if pa.types.is_struct(type) and type.num_fields:
            cure = f"Name one of its fields, such as '{self.name}.{type.field(0).name}'."
        elif pa.types.is_binary(type) or pa.types.is_large_binary(type):
            cure = f"If its bytes are text, say so in column_types (--column-type '{self.name}=string')."
        return InputError(f"The column {self.name!r} has the type {type}, which holds no instants. {cure}")

    def holds_ticks(self, type: pa.DataType, unit: str) -> bool:
        """Whether `read` has found that arrays of this type need no conversion."""
        return (type, unit) == self._ready

    def read(self, array: Array, unit: str) -> Array:
        """Return int64 ticks in `unit`. Null, unreadable, out-of-range and skipped local times give null."""
        type = array.type
        if (type, unit) == self._ready:
            return array.view(INT64)
        if pa.types.is_dictionary(type):
            return self.read(plain(array), unit)
        if pa.types.is_null(type):
            return nulls_of(len(array), INT64)
        if is_text(type) or self._is_formatted_integer(type):
            return self._read_text(array, unit).to_arrow()
        if pa.types.is_timestamp(type) or pa.types.is_date(type):
            return self._read_temporal(array, unit)
        if not is_number(type):
            raise self._wrong_type(type)
        if self._time_unit is None:
            raise self._no_unit(None)
        self._check_kind(INSTANT)
        factor = self._factor(self._time_unit, unit)
        if pa.types.is_floating(type):
            return Ticks.of_floats(array, factor).to_arrow()
        if pa.types.is_decimal(type):
            ticks, kinds = parse_text(array, Spelling(self._time_unit), unit)
            return Ticks(ticks, kinds != UNREADABLE).to_arrow()
        if type == INT64 and factor == 1:
            self._ready = (type, unit)
            return array
        return Ticks.of_integers(array).times(factor).to_arrow()

    def _factor(self, source_unit: str, unit: str) -> int:
        if DIGITS[source_unit] > DIGITS[unit]:
            raise InputError(
                f"The column {self.name!r} now counts in {source_unit}, finer than the {unit} that the stream began "
                "with. Give every batch the same type."
            )
        return int(10 ** (DIGITS[unit] - DIGITS[source_unit]))

    def _check_kind(self, kind: int) -> None:
        if self._kind == UNREADABLE:
            self._kind = kind
        if kind != self._kind and self._local_zone is None:
            raise InputError(
                f"The column {self.name!r} mixes times that have a zone with times that have none. "
                "Set time_zone to the zone of the latter."
            )

    def _read_temporal(self, array: Array, unit: str) -> Array:
        type = array.type
        zoneless = pa.types.is_date(type) or type.tz is None
        self._check_kind(ZONELESS if zoneless else INSTANT)
        zone = self._local_zone if zoneless else None
        if pa.types.is_date32(type):
            ticks = Ticks.of_integers(array.view(pa.int32())).times(DAY * self._factor("s", unit))
        else:
            factor = self._factor("ms" if pa.types.is_date64(type) else type.unit, unit)
            if factor == 1 and zone is None:
                self._ready = (type, unit)
                return array.view(INT64)
            ticks = Ticks.of_integers(array.view(INT64)).times(factor)
        return (ticks if zone is None else self._to_instants(ticks, unit)).to_arrow()

    def _to_instants(self, local: Ticks, unit: str) -> Ticks:
        assert self._local_zone is not None
        return to_instants(local, self._local_zone, 10 ** DIGITS[unit], self._spelling.ambiguous)

    def _read_text(self, array: Array, unit: str) -> Ticks:
        values, kinds = parse_text(array, self._spelling, unit)
        if self._kind == UNREADABLE:
            if not kinds.any():
                return Ticks(values, kinds != UNREADABLE)
            self._kind = int(kinds[np.argmax(kinds != UNREADABLE)])
        if self._local_zone is None:
            return Ticks(values, kinds == self._kind)
        instants = kinds == INSTANT
        local = self._to_instants(Ticks(values, kinds == ZONELESS), unit)
        return Ticks(np.where(instants, values, local.values), instants | local.valid)

    def repeats(self, array: Array, ticks: Ticks, unit: str) -> tuple[Int64s, Int64s]:
        """Return each tick's shift to its second occurrence in a repeated hour (0 if none), and the clock change."""
        assert self._local_zone is not None
        shifts, changes = first_passes(ticks, self._local_zone, 10 ** DIGITS[unit])
        type = value_type(array.type)
        if shifts.any() and (is_text(type) or self._is_formatted_integer(type)):
            return shifts * (parse_text(plain(array), self._spelling, unit)[1] == ZONELESS), changes
        return shifts * (pa.types.is_date(type) or (pa.types.is_timestamp(type) and type.tz is None)), changes

    def why_unreadable(self, value: object) -> str:
        """Return the cause and the cure for a non-null value that `read` turned into null."""
        too_large = "It lies outside the range of a timestamp."
        if isinstance(value, int | float | Decimal) and self._time_unit is not None:
            return f"{too_large} Check time_unit." if math.isfinite(value) else "It is not a finite number."
        if not isinstance(value, str | int):
            return too_large if self._local_zone is None else self._why_no_instant(pa.array([value]))
        text = str(value)
        array = pa.array([text.encode(errors="replace").decode()])
        kind = parse_text(array, self._spelling, self.unit)[1][0]
        if kind == ZONELESS and self._local_zone is not None:
            return self._why_no_instant(array)
        if kind != UNREADABLE and kind != self._kind and self._local_zone is None:
            this, others = ("no", "one") if kind == ZONELESS else ("an", "none")
            return (
                f"It has {this} offset from UTC, and earlier times have {others}. "
                "Set time_zone to the zone of those without."
            )
        if kind != UNREADABLE or parse_text(array, replace(self._spelling, unit=None), "s")[1][0] != UNREADABLE:
            return too_large
        if self._pattern is not None:
            return f"It is not a real date in the time_format {self._spelling.format!r}."
        if NUMBER.fullmatch(text):
            if self._time_unit is None:
                return "It is a number. Set time_unit to read epoch numbers."
            if "e" in text.lower():
                return "It has lost its last digits, as numbers do in a spreadsheet. Export the column in full."
            return f"{too_large} Check time_unit."
        return spelling_advice(text)

    def _why_no_instant(self, local: Array) -> str:
        """Give the cause and the cure for a local time that clocks showed twice or never."""
        lenient = copy.copy(self)
        lenient._spelling = replace(self._spelling, ambiguous="earliest")
        if lenient.read(local, "ns" if self.unit == "ns" else "us").null_count:
            return f"Clocks in {self._time_zone} skipped that time. Check time_zone."
        return (
            f"Clocks in {self._time_zone} showed that time twice, as they were set back. Say which is meant with "
            "ambiguous (--ambiguous): 'infer' tells by the order of the rows, and 'earliest' or 'latest' takes one."
        )

    @property
    def has_instants(self) -> bool | None:
        """Whether the column's times carry a zone or offset, or None if no time has been read."""
        return None if self._kind == UNREADABLE else self._kind == INSTANT

    @property
    def shown_zone(self) -> str | None:
        """The zone of the results as Arrow spells it: `zone`, or else UTC if the times have offsets."""
        return arrow_name(self.zone) if self.zone else "UTC" if self.has_instants else None

    def to_json(self) -> dict[str, Any]:
        """Return what the reader has inferred about the column, for a snapshot."""
        learned = {"unit": self.unit, "zone": self.zone, "instants": self.has_instants}
        return learned | {"assumes_utc": True} if self.assumes_utc else learned

    @classmethod
    def from_json(cls, name: str, saved: dict[str, Any], spelling: Spelling) -> Self:
        reader = cls.__new__(cls)
        reader._configure(name, spelling)
        if saved["unit"] not in DIGITS:
            raise ValueError("a unit of time is unknown")
        reader.unit, reader.zone, reader.assumes_utc = saved["unit"], saved["zone"], "assumes_utc" in saved
        reader._kind = {None: UNREADABLE, True: INSTANT, False: ZONELESS}[saved["instants"]]
        return reader
