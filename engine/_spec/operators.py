"""The operators of expressions on Arrow values. They follow Python's arithmetic and SQL's nulls."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import reduce
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import int64_array, numbers_of, pooled_int64s
from engine._arrow.rows import plain
from engine._arrow.types import Scalar, as_decimal, is_number, is_text
from engine._spec.operands import Names, OperandError, Value, describe, mismatch
from engine._spec.time_arithmetic import calculate_times
from engine._spec.time_comparisons import compare_times, is_time_literal

_CHECKED = {"+": "add_checked", "-": "subtract_checked", "*": "multiply_checked", "**": "power_checked"}
_MOST_DIGITS = 76


def widened(value: Value) -> Value:
    """Cast narrow numbers to 64 bits, so that they neither overflow nor round where Python's would not."""
    if pa.types.is_integer(value.type) or pa.types.is_boolean(value.type):
        return value.cast(pa.int64())
    if pa.types.is_decimal(value.type) and value.type.byte_width < 16:  # Arrow has few functions for these.
        return value.cast(pa.decimal128(value.type.precision, value.type.scale))
    return value.cast(pa.float64()) if pa.types.is_floating(value.type) else value


def as_float(value: Value) -> Value:
    return value.cast(pa.float64(), safe=False) if is_number(value.type) else value


def _without_zeros(divisor: Value) -> Value:
    """Division by zero gives null, so that a condition such as `n != 0 and total / n > 1` can guard it."""
    if not (pa.types.is_integer(divisor.type) or pa.types.is_floating(divisor.type)):
        return divisor
    return pc.if_else(pc.equal(divisor, 0), pa.scalar(None, divisor.type), divisor)  # type: ignore[call-overload]


def calculate(symbol: str, left: Value, right: Value, names: Names = ("", "")) -> Value:
    if pa.types.is_null(left.type) or pa.types.is_null(right.type):
        return pa.NA  # Later rows may show the operand to be a number, a time or a duration.
    if (of_times := calculate_times(symbol, left, right, names, calculate)) is not None:
        return of_times
    if symbol == "+" and is_text(left.type) and is_text(right.type):
        parts = (part.cast(pa.large_string()) for part in (left, right, pa.scalar("")))
        return pc.binary_join_element_wise(*parts)
    types = (left.type, right.type)
    inexact = any(map(pa.types.is_floating, types)) or (any(map(pa.types.is_decimal, types)) and symbol not in "+-*")
    if inexact or symbol == "/":
        left, right = as_float(left), as_float(right)
    left, right = widened(left), widened(right)
    if symbol in "+-*" and any(map(pa.types.is_decimal, types)) and not inexact:
        left, right = _roomy_decimal(left), _roomy_decimal(right)
        if all(map(is_number, types)) and _digits_of_result(symbol, left.type, right.type)[0] > _MOST_DIGITS:
            widest = pa.decimal256(_MOST_DIGITS, min(_digits_of_result(symbol, left.type, right.type)[1], _MOST_DIGITS))
            left, right = _tight_decimal(left), _tight_decimal(right)
            if _digits_of_result(symbol, left.type, right.type)[0] > _MOST_DIGITS:
                raise OperandError(f"a result needs over {_MOST_DIGITS} digits. Multiply by 1.0 first to use floats")
            return pc.call_function(_CHECKED[symbol], [left, right]).cast(widest)
    try:
        if symbol in _CHECKED:
            # Floats do not overflow, and the kernels that check are slower.
            kernel = _CHECKED[symbol].removesuffix("_checked") if inexact and symbol != "**" else _CHECKED[symbol]
            return pc.call_function(kernel, [left, right])
        if symbol == "/":
            return pc.divide(left, _without_zeros(right))
    except pa.ArrowNotImplementedError:
        raise mismatch(f"combined with {symbol}", left, right) from None
    if not {left.type, right.type} <= {pa.int64(), pa.float64()}:
        raise mismatch(f"combined with {symbol}", left, right)
    return _floor_division(symbol, left, _without_zeros(right))


def _roomy_decimal(value: Value) -> Value:
    """Widen a decimal, because Arrow refuses arithmetic whose result could exceed the type's precision."""
    if pa.types.is_decimal(value.type) and value.type.precision > 18:
        return value.cast(pa.decimal256(value.type.precision, value.type.scale))
    return value


def _digits_of_result(symbol: str, left: pa.DataType, right: pa.DataType) -> tuple[int, int]:
    """Return the precision and the scale of a result by Arrow's rules."""
    first, second = as_decimal(left), as_decimal(right)
    if symbol == "*":
        return first.precision + second.precision + 1, first.scale + second.scale
    scale = max(first.scale, second.scale)
    return max(first.precision - first.scale, second.precision - second.scale) + scale + 1, scale


def _tight_decimal(value: Value) -> Value:
    """Cast a decimal to the least precision that holds its values."""
    value = value.cast(as_decimal(value.type))
    ends = [value] if isinstance(value, pa.Scalar) else pc.min_max(value).values()
    whole = max((end.as_py().adjusted() + 1 for end in ends if end.is_valid), default=0)
    return value.cast(pa.decimal256(max(max(whole, 0) + value.type.scale, 1), value.type.scale))


def _floor_division(symbol: str, left: Value, right: Value) -> Value:
    """Compute `//` or `%` with NumPy, which rounds down as Python does. Arrow rounds towards zero."""
    whole = right.as_py() if isinstance(right, pa.Int64Scalar) and right.is_valid else 0
    if isinstance(left, pa.Int64Array) and not left.null_count and whole > 0:
        # NumPy has a fast loop for `//` by one number, but none for `%`.
        values = numbers_of(left, np.int64)
        out = np.floor_divide(values, whole, out=pooled_int64s(len(values)))
        return int64_array(out if symbol == "//" else np.subtract(values, np.multiply(out, whole, out), out))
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
    """Return `value` in a type that Arrow compares correctly with `other`."""
    if isinstance(value, pa.Scalar) and is_text(value.type) and value.is_valid:
        if other.type == pa.binary(16):
            with suppress(ValueError):
                return pa.scalar(UUID(value.as_py()).bytes, other.type)
    elif pa.types.is_timestamp(value.type) and value.type.tz:
        return value.cast(pa.timestamp(value.type.unit, "UTC"))
    elif pa.types.is_floating(other.type) and pa.types.is_integer(value.type):
        return as_float(value)
    elif pa.types.is_integer(value.type) and other.type != value.type and pa.uint64() in (value.type, other.type):
        return value.cast(pa.decimal128(20, 0))
    elif isinstance(value, pa.Scalar) and pa.types.is_floating(value.type) and value.is_valid:
        # The column holds 0.1 as the user wrote it, and not the nearest double.
        if pa.types.is_decimal(other.type) and 1e-18 < abs(value.as_py()) < 1e18:
            return pa.scalar(Decimal(repr(value.as_py())))
        if other.type == pa.float32() and abs(value.as_py()) < 1e38:
            return value.cast(pa.float32())
    return value


def _unwrapped(value: Value) -> Value:
    """JSON is compared as its text, and a UUID as its bytes."""
    return plain(value.storage) if isinstance(value, pa.ExtensionArray) else value


def compare(function: str, left: Value, right: Value, names: Names = ("", "")) -> Value:
    if pa.types.is_null(left.type) or pa.types.is_null(right.type):
        return pa.scalar(None, pa.bool_())
    left, right = _unwrapped(left), _unwrapped(right)
    if (by_time := compare_times(function, left, right, names)) is not None:
        return by_time
    try:
        return pc.call_function(function, [_comparable(left, right), _comparable(right, left)])
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
        if any(is_time_literal(one) and is_number(other.type) for one, other in ((left, right), (right, left))):
            raise OperandError("numbers are compared with a time. If they count from 1970, set time_unit") from None
        raise mismatch("compared", left, right) from None


def condition(value: Value) -> Value:
    if not (pa.types.is_boolean(value.type) or pa.types.is_null(value.type)):
        raise OperandError(f"and, or, not and if take true or false, not {describe(value)}. Write a comparison")
    return value if pa.types.is_boolean(value.type) else value.cast(pa.bool_())


def connect(function: str, conditions: Iterable[Value]) -> Value:
    return reduce(lambda left, right: pc.call_function(function, [left, right]), map(condition, conditions))


def is_among(value: Value, choices: Sequence[Scalar], name: str) -> Value:
    """Test for `in`. A null is among the choices only if None is one of them, as in Python."""
    value, present = _unwrapped(value), [choice for choice in choices if choice.is_valid]
    all_text = is_text(value.type) and all(is_text(each.type) and not is_time_literal(each) for each in present)
    all_integers = pa.types.is_signed_integer(value.type) and all(choice.type == pa.int64() for choice in present)
    if all_text or all_integers:
        value = widened(value)
        return pc.is_in(value, pa.array([choice.as_py() for choice in choices], value.type))
    tests = [pc.fill_null(compare("equal", value, choice, (name, "")), False) for choice in present]  # type: ignore[type-var]
    return connect("or_kleene", [pc.and_(pc.is_null(value), len(present) < len(choices)), *tests])  # type: ignore[call-overload]


def is_within(part: Value, whole: Value) -> Value:
    """A null contains nothing, so that `'bot' not in agent` keeps the rows that have no agent."""
    whole = _unwrapped(whole)
    if not (is_text(whole.type) or pa.types.is_null(whole.type)):
        raise OperandError(f"'in' looks for text in text, not in {describe(whole)}")
    return pc.fill_null(pc.match_substring(whole.cast(pa.large_string()), part.as_py()), False)  # type: ignore[type-var]
