"""The parts of an expression that choose among values: `if`, `and`, `or`, `coalesce`, `least` and `greatest`."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import is_true
from engine._arrow.rows import null_unless, take_rows
from engine._arrow.types import Array, as_decimal, decimal_type, duration_type, is_number, is_text, timestamp_type
from engine._spec import operators
from engine._spec.operands import READING, Value, mismatch
from engine._spec.operations import Operation
from engine._spec.time_arithmetic import literal_beside
from engine._spec.time_comparisons import as_durations, is_moment
from engine._times.ticks import DIGITS

Evaluator: TypeAlias = Callable[[pa.RecordBatch], Value]


def broadcast(value: Value, rows: int) -> Array:
    if not isinstance(value, pa.Scalar):
        return value  # type: ignore[no-any-return]
    if value.type == pa.bool_() and value.as_py():  # Arrow sets these bits one at a time.
        return pa.Array.from_buffers(value.type, rows, [None, pa.py_buffer(b"\xff" * (rows // 8 + 1))])
    return pa.repeat(value, rows)  # type: ignore[call-overload, no-any-return]


def under(guard: Array, evaluate: Evaluator, batch: pa.RecordBatch) -> Value:
    """What goes wrong in a row for which the guard is not true does not matter."""
    reading = READING.get()
    READING.set(reading._replace(guards=(*reading.guards, guard)))
    try:
        return evaluate(batch)
    except MemoryError:
        raise
    except Exception:
        if (counted := is_true(guard)).all():
            raise
        return evaluate(take_rows(batch, pa.array(np.arange(len(batch)), mask=~counted)))
    finally:
        READING.set(reading)


def _rows_where(test: Evaluator, batch: pa.RecordBatch) -> Value:
    """As in SQL, a null condition is not true."""
    chosen: Value = broadcast(operators.condition(test(batch)), len(batch))
    return chosen.fill_null(False) if chosen.null_count else chosen


def only_where(test: Evaluator, evaluate: Evaluator, batch: pa.RecordBatch) -> Value:
    chosen = _rows_where(test, batch)
    return null_unless(broadcast(under(chosen, evaluate, batch), len(batch)), chosen)


def either(
    choice: Operation, test: Evaluator, if_true: Evaluator, otherwise: Evaluator, batch: pa.RecordBatch
) -> Value:
    chosen = _rows_where(test, batch)
    guards = chosen, pc.call_function("invert", [chosen])

    def choose(first: Value, second: Value) -> Value:
        if pa.types.is_null(second.type):
            return null_unless(broadcast(first, len(batch)), chosen)
        return pc.if_else(chosen, *alike([first, second]))

    return choice.apply(choose, [under(guards[0], if_true, batch), under(guards[1], otherwise, batch)], guards)


def connected(all_must_hold: bool, parts: Sequence[Evaluator], batch: pa.RecordBatch) -> Value:
    """`and`, or else `or`. A part counts only in the rows that those before it leave open."""
    outcome = operators.condition(parts[0](batch))
    for part in parts[1:]:
        undecided: Value = broadcast(outcome if all_must_hold else pc.invert(outcome), len(batch))
        undecided = undecided.fill_null(True) if undecided.null_count else undecided
        value = under(undecided, part, batch)
        outcome = operators.connect("and_kleene" if all_must_hold else "or_kleene", [outcome, value])
    return outcome


def coalesce(values: Sequence[Value]) -> Value:
    values = alike(values)
    return values[0] if pa.types.is_null(values[0].type) else pc.coalesce(*values)


def extreme(function: str, values: Sequence[Value]) -> Value:
    """As under `min` and `max`, nulls are skipped and NaN is above all numbers."""

    def better(best: Value, other: Value) -> Value:
        wins = operators.compare(function, other, best)
        if pa.types.is_floating(best.type):
            wins = pc.or_(wins, pc.is_nan(other if function == "greater" else best))
        return pc.coalesce(pc.if_else(wins, other, best), best, other)

    values = alike(values)
    return values[0] if pa.types.is_null(values[0].type) else reduce(better, values)


def alike(values: Sequence[Value]) -> list[Value]:
    """In one type, which follows from their types alone."""
    typed = [each for each in values if not pa.types.is_null(each.type)]
    if like := next(([each] for each in typed if pa.types.is_temporal(each.type)), None):
        values = [_read_like(each, like[0]) for each in values]
        typed = [each for each in values if not pa.types.is_null(each.type)]
    type = typed[0].type if typed else pa.null()
    for each in typed[1:]:
        if (wider := _common_type(type, each.type)) is None:
            raise mismatch("the values of one column", typed[0], each)
        type = wider
    return [each if each.type == type else each.cast(type, safe=not pa.types.is_floating(type)) for each in values]


def _read_like(value: Value, other: Value) -> Value:
    if not is_text(value.type):
        return value
    if pa.types.is_duration(other.type):
        return as_durations(value, "text beside a duration")
    return literal_beside(value, other) if isinstance(value, pa.Scalar) and is_moment(other.type) else value


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    both = first, second
    if first == second:
        return first
    if all(map(is_text, both)):
        return pa.large_string()
    if all(is_number(each) or pa.types.is_boolean(each) for each in both):
        if any(map(pa.types.is_floating, both)):
            return pa.float64()
        if not any(map(pa.types.is_decimal, both)):
            return pa.uint64() if pa.uint64() in both else pa.int64()
        decimals = [as_decimal(pa.int8() if each == pa.bool_() else each) for each in both]
        scale = max(each.scale for each in decimals)
        return decimal_type(min(max(each.precision - each.scale for each in decimals) + scale, 76), scale)
    if all(map(pa.types.is_duration, both)) or (
        all(map(pa.types.is_timestamp, both)) and len({getattr(each, "tz", None) is None for each in both}) == 1
    ):
        unit = max((getattr(each, "unit", "s") for each in both), key=DIGITS.__getitem__)
        return duration_type(unit) if pa.types.is_duration(first) else timestamp_type(unit, getattr(first, "tz", None))
    return next(filter(pa.types.is_timestamp, both), None) if all(map(is_moment, both)) else None
