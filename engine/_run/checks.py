"""Decides which rows are filtered or rejected, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, is_true, text_array, validity
from engine._arrow.rows import plain
from engine._arrow.types import Array
from engine._kernels.base.columns import Column
from engine._kernels.base.gather import true_positions
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET, gap_column
from engine._spec.quantities import show
from engine._times.ticks import Ticks

# A row gets the first reason that applies. `on_invalid` covers the reasons before OUT_OF_RANGE.
REASONS = (
    "",
    "unreadable line",
    "null event time",
    "unreadable event time",
    "event time out of range",
    "null arrival time",
    "unreadable arrival time",
    "session gap is null or not positive",
    "outside valid_range",
    "past max_future",
)
PASSED, BROKEN, NULL_TIME, BAD_TIME, UNFIT, NULL_ARRIVAL, BAD_ARRIVAL, BAD_GAP, OUT_OF_RANGE, FUTURE = range(10)
_ANY_SPAN, _NO_REASONS, _BOOL = END - UNSET, text_array(), pa.bool_()


class Times(NamedTuple):
    """The event times, arrival times, watermark column and session gaps of rows, in ticks and with no nulls."""

    events: Array
    arrivals: Array | None = None
    marks: Array | None = None
    gaps: Array | None = None


class Fault(NamedTuple):
    """The first invalid row of a chunk, under `on_invalid="raise"`."""

    position: int
    cause: str


@dataclass(frozen=True)
class Validation:
    """The rows of a chunk that were accepted, rejected or filtered, with the reason for each rejection."""

    passed: NDArray[np.intp] | None
    """The positions of the accepted rows in the chunk, or None if all are accepted."""
    rejected: NDArray[np.intp]
    reasons: Array
    filtered: int
    ignored_marks: int
    fault: Fault | None


def time_limits(plan: Plan) -> _core.TimeLimits:
    timing = plan.timing
    lowest, highest = max(timing.lowest, timing.valid_from), min(timing.highest, timing.valid_until - 1)
    return _core.TimeLimits(lowest, max(highest, UNSET), min(timing.span(plan.job.max_future, _ANY_SPAN), _ANY_SPAN))


def all_pass(limits: _core.TimeLimits, ticks: Mapping[str, Array]) -> bool:
    """Tell from the least and greatest times alone whether every row is valid, so that `validate` can be skipped."""
    arrivals = ticks.get("arrival")
    return "mark" not in ticks and limits.hold(Column(ticks["time"]), None if arrivals is None else Column(arrivals))


def kept_by(wanted: Array) -> Int64s:
    """Return the positions of the rows for which the value of `where` is true."""
    return true_positions(wanted if wanted.type == _BOOL else wanted.cast(_BOOL))


def only_filtered(rows: int, passed: NDArray[np.intp]) -> Validation | None:
    """Return the account of a chunk of valid rows, of which `where` has kept those that `passed`."""
    return None if len(passed) == rows else Validation(passed, passed[:0], _NO_REASONS, rows - len(passed), 0, None)


def _is_past_max_future(plan: Plan, times: Int64s, arrivals: Int64s) -> NDArray[np.bool_]:
    ahead: NDArray[np.bool_] = (times - arrivals).view(np.uint64) > plan.timing.span(plan.job.max_future)
    return ahead & (times > arrivals)


def _is_outside_valid_range(plan: Plan, times: Int64s) -> NDArray[np.bool_]:
    return (times < plan.timing.valid_from) | (times >= plan.timing.valid_until)


def validate(
    plan: Plan,
    raw: Mapping[str, Array],
    ticks: Mapping[str, Array],
    wanted: Array | None,
    broken: Mapping[int, str],
) -> tuple[Times, Validation]:
    """Validate each row, and return the times of the accepted rows with an account of the others.

    `raw` and `ticks` hold the time columns by role, before and after parsing. `wanted` is the result of `where`, and
    `broken` maps unreadable rows to their reasons.
    """
    job, timing = plan.job, plan.timing
    times, readable = Ticks.of_integers(ticks["time"])
    arrivals = Ticks.of_integers(ticks["arrival"]) if "arrival" in ticks else None
    gaps = timing.gaps(raw["gap"]) if "gap" in raw else None
    codes = np.zeros(len(times), np.uint8)

    def reject(code: int, rows: NDArray[np.bool_]) -> None:
        if rows.any():
            codes[rows & (codes == PASSED)] = code

    def fit(times: Int64s) -> NDArray[np.bool_]:
        inside = (times >= timing.lowest) & (times <= timing.highest)
        return inside if gaps is None else inside & (~gaps.valid | (times <= END - 1 - np.maximum(gaps.values, 0)))

    if arrivals is not None:
        arrivals = Ticks(arrivals.values, arrivals.valid & (arrivals.values > UNSET) & (arrivals.values < END))
        if job.on_invalid == "arrival":
            replaced = ~(readable & fit(times)) & arrivals.valid
            times, readable = np.where(replaced, arrivals.values, times), readable | replaced
    codes[list(broken)] = BROKEN
    if not readable.all():
        reject(NULL_TIME, ~readable & ~validity(plain(raw["time"])))
        reject(BAD_TIME, ~readable)
    reject(UNFIT, ~fit(times))
    if arrivals is not None and not arrivals.valid.all():
        reject(NULL_ARRIVAL, ~validity(plain(raw["arrival"])))
        reject(BAD_ARRIVAL, ~arrivals.valid)
    if gaps is not None:
        reject(BAD_GAP, ~gaps.valid | (gaps.values <= 0))
    if job.valid_range is not None:
        reject(OUT_OF_RANGE, _is_outside_valid_range(plan, times))
    if arrivals is not None and job.max_future is not None:
        reject(FUTURE, _is_past_max_future(plan, times, arrivals.values))

    passing, filtered = codes == PASSED, 0
    if wanted is not None:
        unwanted = ~is_true(wanted) & (codes != BROKEN)
        codes[unwanted], passing, filtered = PASSED, passing & ~unwanted, int(np.count_nonzero(unwanted))
    marks, ignored = None, 0
    if "mark" in ticks:
        marks, usable = Ticks.of_integers(ticks["mark"])
        if job.valid_range is not None:
            usable = usable & ~_is_outside_valid_range(plan, marks)
        if arrivals is not None and job.max_future is not None:
            usable = usable & ~_is_past_max_future(plan, marks, arrivals.values)
        ignored = int(np.count_nonzero(passing & ~usable & validity(plain(raw["mark"]))))
        marks = np.where(usable, marks, UNSET)

    passed = None if passing.all() else np.flatnonzero(passing)
    rejected = np.flatnonzero(codes)
    invalid = rejected[codes[rejected] < OUT_OF_RANGE]
    fault = None
    if len(invalid) and job.on_invalid == "raise":
        first = int(invalid[0])
        cause = broken.get(first) or _describe_fault(plan, raw, first, int(codes[first]))
        fault = Fault(first, cause[0].lower() + cause[1:])
    columns = (times, arrivals and arrivals.values, marks, gaps and gaps.values)
    kept = [None if each is None else int64_array(each if passed is None else each[passed]) for each in columns]
    reasons = pa.array(REASONS).take(codes[rejected])
    if broken:
        texts = [broken.get(at, reason) for at, reason in zip(rejected.tolist(), reasons.to_pylist(), strict=True)]
        reasons = pa.array(texts, pa.string())
    return Times._make(kept), Validation(passed, rejected, reasons, filtered, ignored, fault)


def value_at(array: Array, position: int) -> Any:
    """Return one value as a Python object, or as an integer if it is a time that Python cannot represent."""
    value = plain(array[position : position + 1])
    try:
        return value[0].as_py()
    except (OverflowError, ValueError):
        return value.view(pa.int32() if value.type.bit_width == 32 else pa.int64())[0].as_py()


def _describe_fault(plan: Plan, raw: Mapping[str, Array], position: int, code: int) -> str:
    job, timing = plan.job, plan.timing
    role = "gap" if code == BAD_GAP else "arrival" if code in (NULL_ARRIVAL, BAD_ARRIVAL) else "time"
    name = {"gap": gap_column(job), "arrival": job.arrival, "time": job.time}[role]
    value = value_at(raw[role], position)
    shown = "null" if value is None else show(value) if isinstance(value, str | bytes) else str(value)
    if code == BAD_GAP:
        why = " A session gap must be positive."
    elif code == UNFIT:
        why = f" Its windows do not fit in timestamps that count in {timing.unit}. Check the unit of the times."
    else:
        why = "" if value is None else " " + timing.readers[role].why_unreadable(value)
    return f"the column {name!r} holds {shown}.{why}"
