"""What the operators of an expression do to Arrow values: Python's arithmetic, with SQL's nulls."""

import re
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from decimal import Decimal
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import python_values
from engine._arrow.types import Array, Scalar, is_number, is_text, timestamp_type
from engine._kernels.text.times import UNREADABLE, ZONELESS
from engine._spec.quantities import INT64_MAX, read_instant
from engine._times.text import NUMBER, compile_format, day_month_advice, parse_text
from engine._times.ticks import Ticks
from engine._times.zones import to_instants, zone_info

Value: TypeAlias = Any
"""An Arrow array or scalar."""

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d)")
_CHECKED = {"+": "add_checked", "-": "subtract_checked", "*": "multiply_checked", "**": "power_checked"}


class Spelling(NamedTuple):
    """How the job reads times that are text."""

    format: str | None = None
    zone: str | None = None
    strict: bool = False
    """Text that is no time is an error, and not null."""


SPELLING: ContextVar[Spelling] = ContextVar("spelling")


class OperandError(Exception):
    """An operator was given values that it has no meaning for."""


def _describe(value: Value) -> str:
    return "text" if is_text(value.type) else str(value.type)


def _mismatch(action: str, left: Value, right: Value) -> OperandError:
    cure = "Check the columns' types; those of a text file can be set with column_types"
    return OperandError(f"{_describe(left)} and {_describe(right)} cannot be {action}. {cure}")


def _widened(value: Value) -> Value:
    """Narrow integers must not overflow, nor narrow floats round, where Python's would not."""
    if pa.types.is_integer(value.type) or pa.types.is_boolean(value.type):
        return value.cast(pa.int64())
    return value.cast(pa.float64()) if pa.types.is_floating(value.type) else value


def _as_float(value: Value) -> Value:
    return value.cast(pa.float64(), safe=False) if is_number(value.type) else value


def _without_zeros(divisor: Value) -> Value:
    """Division by zero gives null, so that a condition such as `n != 0 and total / n > 1` can guard it."""
    if not (pa.types.is_integer(divisor.type) or pa.types.is_floating(divisor.type)):
        return divisor
    return pc.if_else(pc.equal(divisor, 0), pa.scalar(None, divisor.type), divisor)  # type: ignore[call-overload]


def calculate(symbol: str, left: Value, right: Value) -> Value:
    if pa.types.is_null(left.type) or pa.types.is_null(right.type):
        return pa.scalar(None, pa.float64() if symbol == "/" else pa.int64())
    if symbol == "+" and is_text(left.type) and is_text(right.type):
        parts = (part.cast(pa.large_string()) for part in (left, right, pa.scalar("")))
        return pc.binary_join_element_wise(*parts)
    types = (left.type, right.type)
    inexact = any(map(pa.types.is_floating, types)) or (any(map(pa.types.is_decimal, types)) and symbol not in "+-*")
    if inexact or symbol == "/":
        left, right = _as_float(left), _as_float(right)
    left, right = _widened(left), _widened(right)
    if symbol in "+-*" and any(map(pa.types.is_decimal, types)) and not inexact:
        left, right = _roomy_decimal(left), _roomy_decimal(right)
    try:
        if symbol in _CHECKED:
            return pc.call_function(_CHECKED[symbol], [left, right])
        if symbol == "/":
            return pc.divide(left, _without_zeros(right))
    except pa.ArrowNotImplementedError:
        raise _mismatch(f"combined with {symbol}", left, right) from None
    if not {left.type, right.type} <= {pa.int64(), pa.float64()}:
        raise _mismatch(f"combined with {symbol}", left, right)
    return _floor_division(symbol, left, _without_zeros(right))


def _roomy_decimal(value: Value) -> Value:
    """Arrow refuses decimal arithmetic whose result could pass the type's precision, so lend it the wider type."""
    if pa.types.is_decimal(value.type) and value.type.precision > 18:
        return value.cast(pa.decimal256(value.type.precision, value.type.scale))
    return value


def _floor_division(symbol: str, left: Value, right: Value) -> Value:
    """`//` and `%` by NumPy, which rounds as Python does. Arrow rounds towards zero."""
    constant = isinstance(left, pa.Scalar) and isinstance(right, pa.Scalar)
    rows = 1 if constant else len(right if isinstance(left, pa.Scalar) else left)
    left, right = (pa.repeat(side, rows) if isinstance(side, pa.Scalar) else side for side in (left, right))  # type: ignore[call-overload]
    absent = pc.or_(left.is_null(), right.is_null()).to_numpy(zero_copy_only=False)
    dividend, divisor = left.fill_null(0).to_numpy(), right.fill_null(1).to_numpy()
    if symbol == "//" and left.type == pa.int64() and ((dividend == -(2**63)) & (divisor == -1)).any():
        raise OperandError("overflow")
    with np.errstate(all="ignore"):
        result = pa.array(dividend // divisor if symbol == "//" else dividend % divisor, mask=absent)
    return result[0] if constant else result


def _comparable(value: Value, other: Value) -> Value:
    """`value`, or the same thing in a type that Arrow compares rightly with `other`."""
    if isinstance(value, pa.Scalar) and is_text(value.type) and value.is_valid:
        if pa.types.is_timestamp(other.type) or pa.types.is_date(other.type):
            return _instant(value.as_py(), other.type)
    elif pa.types.is_timestamp(value.type) and value.type.tz:
        return value.cast(pa.timestamp(value.type.unit, "UTC"))
    elif pa.types.is_floating(other.type) and pa.types.is_integer(value.type):
        return _as_float(value)
    elif pa.types.is_integer(value.type) and other.type != value.type and pa.uint64() in (value.type, other.type):
        return value.cast(pa.decimal128(20, 0))
    elif isinstance(value, pa.Scalar) and pa.types.is_floating(value.type) and value.is_valid:
        # The 0.1 that was written is what the column holds, not the nearest double.
        if pa.types.is_decimal(other.type) and 1e-18 < abs(value.as_py()) < 1e18:
            return pa.scalar(Decimal(repr(value.as_py())))
        if other.type == pa.float32() and abs(value.as_py()) < 1e38:
            return value.cast(pa.float32())
    return value


def _instant(text: str, type: pa.DataType) -> Scalar:
    instant, zone = read_instant(text), type.tz if pa.types.is_timestamp(type) else None
    if instant is None:
        raise OperandError(f"{text[:80]!r} is not a time in ISO 8601, such as '2025-01-29T13:05:00Z'")
    if zone is None and instant.zoned:
        raise OperandError(f"{text!r} has an offset from UTC, and the column has no zone. Leave the offset out")
    nanos = instant.nanos_in(zone)
    unit, ticks = ("ns", nanos) if nanos % 1000 else ("us", nanos // 1000)
    if abs(ticks) > INT64_MAX:
        raise OperandError(f"{text!r} lies outside the range of a timestamp")
    return pa.scalar(ticks, timestamp_type(unit, zone and "UTC"))


def is_time_literal(value: Value) -> bool:
    return isinstance(value, pa.Scalar) and is_text(value.type) and bool(_ISO_DATE.match(value.as_py() or ""))


def _as_times(texts: Array, literal: Scalar) -> tuple[Array, Scalar]:
    """The times of a text file arrive as text, whose alphabetical order is not that of time."""
    spelling = SPELLING.get()
    ticks, kinds = parse_text(texts, None, "us", None)
    if spelling.format is not None:
        formatted, its_kinds = parse_text(texts, compile_format(spelling.format), "us", None)
        read = its_kinds != UNREADABLE
        ticks, kinds = np.where(read, formatted, ticks), np.where(read, its_kinds, kinds)
    for text in python_values(pc.unique(texts.filter(kinds == UNREADABLE)).drop_null().slice(0, 100)):
        if day_month_advice(text) or NUMBER.fullmatch(text) or (spelling.strict and text):
            raise OperandError(f"{text[:80]!r} is not ISO 8601. To choose rows by event time, use valid_range")
    valid, zoneless = kinds != UNREADABLE, kinds == ZONELESS
    if spelling.zone is not None:
        local = to_instants(Ticks(ticks, zoneless), zone_info(spelling.zone), 10**6)
        ticks, valid = np.where(zoneless, local.values, ticks), np.where(zoneless, local.valid, valid)
    type = pa.timestamp("us", spelling.zone or (None if zoneless.any() else "UTC"))
    bound = _instant(literal.as_py(), type)
    return pa.array(ticks, mask=~valid).view(pa.timestamp("us", bound.type.tz)), bound


def compare(function: str, left: Value, right: Value) -> Value:
    if pa.types.is_null(left.type) or pa.types.is_null(right.type):
        return pa.scalar(None, pa.bool_())
    if function not in ("equal", "not_equal") and is_text(left.type) and is_text(right.type):
        if isinstance(left, pa.Array) and is_time_literal(right):
            left, right = _as_times(left, right)
        elif isinstance(right, pa.Array) and is_time_literal(left):
            right, left = _as_times(right, left)
    try:
        return pc.call_function(function, [_comparable(left, right), _comparable(right, left)])
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
        raise _mismatch("compared", left, right) from None


def condition(value: Value) -> Value:
    if not (pa.types.is_boolean(value.type) or pa.types.is_null(value.type)):
        raise OperandError(f"and, or and not take true or false, not {_describe(value)}. Write a comparison")
    return value.cast(pa.bool_())


def connect(function: str, conditions: Iterable[Value]) -> Value:
    return reduce(lambda left, right: pc.call_function(function, [left, right]), map(condition, conditions))


def is_among(value: Value, choices: Sequence[Scalar]) -> Value:
    """As in Python, a null is among the choices if None is one of them, and otherwise is not."""
    present = [choice for choice in choices if choice.is_valid]
    all_text = is_text(value.type) and all(is_text(choice.type) for choice in present)
    all_integers = pa.types.is_signed_integer(value.type) and all(choice.type == pa.int64() for choice in present)
    if all_text or all_integers:
        value = _widened(value)
        return pc.is_in(value, pa.array([choice.as_py() for choice in choices], value.type))
    tests = [pc.fill_null(compare("equal", value, choice), False) for choice in present]  # type: ignore[type-var]
    return connect("or_kleene", [pc.and_(pc.is_null(value), len(present) < len(choices)), *tests])  # type: ignore[call-overload]


def contains(whole: Value, part: str) -> Value:
    """A null contains nothing, so that `'bot' not in agent` keeps the rows that have no agent."""
    if not (is_text(whole.type) or pa.types.is_null(whole.type)):
        raise OperandError(f"'in' looks for text in text, not in {_describe(whole)}")
    return pc.fill_null(pc.match_substring(whole.cast(pa.large_string()), part), False)  # type: ignore[type-var]
