"""Converts the state of a running job for a plan with wider types, or with finer ticks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, nulls_of, numbers_of
from engine._arrow.rows import with_large_offsets
from engine._arrow.types import Array
from engine._errors import InputError
from engine._plan.derivation import state_name
from engine._plan.plan import Plan
from engine._plan.values import TEXT, Values
from engine._plan.widened_stores import Accumulated, NotConvertible, in_finer_ticks, widened_state, widened_values
from engine._run.repeats import ClockChangeState, empty_clock_changes
from engine._run.time import SavedTime, Time
from engine._run.time_by_key import time_of
from engine._spec.aggregates import Merge
from engine._spec.formulas import owner_of
from engine._spec.watermarks import Strategy


@contextmanager
def converting(what: str) -> Iterator[None]:
    try:
        yield
    except NotConvertible as error:
        raise InputError(
            f"Later rows have wider types than the first ones, and {what} cannot be converted to them: {error}. "
            "Start afresh with types that hold all the rows, given in column_types or start(schema=...)."
        ) from None


def _tick_ratio(old: Plan, new: Plan) -> int:
    return old.timing.tick // new.timing.tick


def widened_times(column: Array, old: Plan, new: Plan) -> Array:
    return _scaled(column, _tick_ratio(old, new))


def _scaled(column: Array, factor: int) -> Array:
    return int64_array(in_finer_ticks(numbers_of(column, np.int64), factor))


def widened_keys(keys: Array, old: Values, new: Values) -> Array:
    """Convert keys in the layout in which they are saved. Two keys never become one."""
    if old.type == new.type:
        return keys
    if pa.types.is_null(old.type) or pa.types.is_null(new.type):
        keys = nulls_of(len(keys))
    elif old.size == TEXT:
        return keys
    converted = widened_values(keys, new)
    return with_large_offsets(converted).view(pa.large_binary()) if new.size == TEXT else converted


def widened_time(old: Plan, new: Plan, saved: SavedTime) -> SavedTime:
    """Convert the watermark, the clock and the partitions."""
    factor, partitions = _tick_ratio(old, new), saved.partitions
    columns: dict[str, Any] = dict(zip(partitions.schema.names, partitions.columns, strict=True))
    with converting("the partitions"):
        if "name" in columns:
            columns["name"] = _partition_names(old, new, columns["name"])
        if factor == 1:
            return SavedTime(saved.numbers, pa.record_batch(columns))
        times = {name: value for name, value in saved.numbers.items() if name != "rows"}
        numbers = dict(zip(times, in_finer_ticks(np.array(list(times.values())), factor).tolist(), strict=True))
        columns |= {
            name: _scaled(columns[name], factor) for name in columns.keys() & {"proposal", "last_clock", "published"}
        }
        if "recent" in columns:
            width = new.job.confirm_rows + 2
            recent = numbers_of(columns["recent"].flatten(), np.int64).reshape(-1, width).copy()
            is_time = np.arange(width) != width - 2  # The last but one counts rows.
            recent[:, is_time] = in_finer_ticks(recent[:, is_time], factor)
            columns["recent"] = pa.FixedSizeListArray.from_arrays(int64_array(recent.ravel()), width)
    if "strategy" in columns and type(new.job.watermark).watermarks is Strategy.watermarks:
        columns["strategy"] = _new_estimates(time_of(new), pa.record_batch(columns))
    return SavedTime(saved.numbers | numbers, pa.record_batch(columns))


def _new_estimates(time: Time, partitions: pa.RecordBatch) -> Array:
    """Return blank estimates for the partitions, since a built-in strategy's are in the old ticks."""
    time.declare_saved(partitions)
    return time.dump().partitions["strategy"][: partitions.num_rows]


def _partition_names(old: Plan, new: Plan, names: Any) -> Array:
    if not old.is_by_key:
        assert old.partition is not None and new.partition is not None
        return widened_keys(names, old.partition, new.partition)
    if len(old.keys) == 1:
        return widened_keys(names, old.keys[0], new.keys[0])
    return pa.StructArray.from_arrays(list(map(widened_keys, names.flatten(), old.keys, new.keys)), list(new.job.key))


def widened_clock_changes(old: Plan, new: Plan, clock_changes: ClockChangeState | None) -> ClockChangeState | None:
    if clock_changes is None or (blank := empty_clock_changes(new)) is None:
        return None
    columns = [clock_changes.column(0).cast(blank.schema.types[0])]
    with converting("the state of ambiguous='infer'"):
        for name in clock_changes.schema.names[1:]:
            columns.append(
                _scaled(clock_changes[name], _tick_ratio(old, new) if name.endswith(("highest", "pace")) else 1)
            )
    return pa.RecordBatch.from_arrays(columns, schema=blank.schema)


def widened_keys_and_times(old: Plan, new: Plan, rows: pa.RecordBatch) -> dict[str, Array]:
    """Return the columns of saved state, with its key and its times converted."""
    columns: dict[str, Array] = dict(zip(rows.schema.names, rows.columns, strict=True))
    with converting("the keys and the times that the job keeps"):
        for number, pair in enumerate(zip(old.keys, new.keys, strict=True)):
            columns[f"key{number}"] = widened_keys(columns[f"key{number}"], *pair)
        for name in columns.keys() & {"start", "end", "watermark", "time"}:
            columns[name] = widened_times(columns[name], old, new)
    return columns


def widened_windows(olds: Sequence[Plan], news: Sequence[Plan], rows: pa.RecordBatch) -> dict[str, Array]:
    """Return the converted columns of the last stage's saved windows, among others that are of no more use."""
    # A lane with no earlier self reads a column that has had no value, so all its rows so far count as nulls.
    blank = {f"{lane.name} nulls": rows["rows"] for lane in news[-1].lanes}
    return blank | widened_keys_and_times(olds[-1], news[-1], rows) | _widened_lanes(olds, news, rows)


def _widened_lanes(olds: Sequence[Plan], news: Sequence[Plan], rows: pa.RecordBatch) -> dict[str, Array]:
    """Convert each measure's columns. Its lane may have another name now, as that tells how the column is read."""
    old, new, columns = olds[-1], news[-1], {}
    for name, measure in new.measures.items():
        before = old.measures[name]
        if measure.lane is None or before.lane is None:
            continue
        was, lane = old.lanes[before.lane], new.lanes[measure.lane]
        columns[f"{lane.name} nulls"] = nulls = rows[f"{was.name} nulls"]
        if measure.store is None or before.store is None or not lane.stores:
            continue
        stores = was.stores[before.store], lane.stores[measure.store]
        present = numbers_of(nulls, np.uint64) != numbers_of(rows["rows"], np.uint64)
        source, target = (
            Accumulated(stores[0], _columns_of(olds, name)),
            Accumulated(stores[1], _columns_of(news, name)),
        )
        with converting(f"the state of the aggregate {owner_of(name)!r}"):
            state = widened_state(rows[f"{was.name} {stores[0].name}"], present, source, target, _tick_ratio(old, new))
        columns[f"{lane.name} {stores[1].name}"] = state
    return columns


def _columns_of(plans: Sequence[Plan], measure: str) -> Sequence[Values]:
    """Return the types that a measure of the last plan accumulates. For a `merge`, an earlier stage has them."""
    plan = plans[-1]
    calls: Mapping[str, str] = {each: name for name in plan.calls for each in (name, state_name(name))}
    if measure not in calls:
        return ()
    call = plan.calls[calls[measure]]
    if isinstance(call.aggregate, Merge):
        return _columns_of(plans[:-1], call.aggregate.column)
    return plan.values_of(call)
