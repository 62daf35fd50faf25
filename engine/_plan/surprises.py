"""Stops a new run whose options, on this log, would answer another question than the one that was meant."""

from statistics import median

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import numbers_of, python_texts, validity
from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import plain
from engine._errors import InputError, warn
from engine._plan.plan import Plan
from engine._spec.windows import Calendar
from engine._times.reader import likely_unit
from engine._times.text import NUMBER
from engine._times.ticks import DIGITS
from engine._times.zones import arrow_name

_SAMPLE_ROWS = 64
_YEAR = 31_556_952
_FAR_YEAR = 3000


def check_surprises(plan: Plan, sample: pa.RecordBatch) -> None:
    """Check a new run only. One that goes on from saved state keeps the meaning with which it began."""
    _check_calendar_zone(plan)
    _check_far_times(plan, sample)


def _check_calendar_zone(plan: Plan) -> None:
    job, window, zone = plan.job, plan.job.window, plan.job.time_zone
    if isinstance(window, Calendar) and window.tz is None and zone and plan.timing.zone != arrow_name(zone):
        raise InputError(
            f"{window} would follow the clocks of the column {job.time!r}, which is in {plan.timing.zone}: "
            f"time_zone only places times that have no zone. For the clocks of {zone}, add tz=, as in "
            f"{Calendar(window.unit, zone, window.offset)}; for the column's, add tz={plan.timing.zone}."
        )


def _check_far_times(plan: Plan, sample: pa.RecordBatch) -> None:
    job = plan.job
    if not (job.time_unit or pa.types.is_timestamp(plan.types[job.time])):
        return
    batch = plan.rules.computed(sample[:_SAMPLE_ROWS]).batch
    times, unit = plain(read_column(batch, find_column(batch.schema, job.time))), job.time_unit or ""
    if is_typed := pa.types.is_timestamp(times.type):
        numbers, unit = numbers_of(times, np.int64)[validity(times)].tolist(), times.type.unit
    else:
        texts = python_texts(times.drop_null().cast(pa.large_string()))
        numbers = [float(text.replace(",", ".")) for text in texts if NUMBER.fullmatch(text)]
    middle = float(median(numbers or [0]))
    if (year := 1970 + middle / 10 ** DIGITS[unit] / _YEAR) <= _FAR_YEAR:
        return
    likely = likely_unit(middle)
    found = f"The times in {job.time!r} lie around the year {int(year)}."
    cause = "Check the column." if likely is None else f"They seem to count in {likely}, and not in {unit}."
    # A column of timestamps states its own unit, and a job that guards against strays expects some.
    if is_typed or job.valid_range is not None or job.max_future is not None or job.confirm_rows > 1:
        warn(f"{found} {cause} For numbers, set time_unit.")
    else:
        raise InputError(f"{found} {cause} Correct time_unit or, if such times are meant, give valid_range.")
