"""The functions of expressions. A null gives null, and the type of a result follows from those of the arguments."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute

from engine._arrow.arrays import is_true, validity
from engine._arrow.rows import null_unless
from engine._arrow.types import (
    FLOAT64,
    INT64,
    decimal_type,
    is_bytes,
    is_list,
    is_number,
    is_text,
    timestamp_type,
)
from engine._arrow.uuids import uuid_texts
from engine._spec import choices
from engine._spec.json_text import json_field, parse_path
from engine._spec.operands import READING, OperandError, Takes, Value, describe, report
from engine._spec.operators import as_float, widened
from engine._spec.time_arithmetic import as_timestamps
from engine._spec.time_comparisons import as_durations, is_moment
from engine._times.meanings import REAL
from engine._times.ticks import DIGITS, Ticks
from engine._times.values import NO_TIME, bad_cells, read_moments, without_guessing
from engine._times.zones import offsets_at, zone_info

pc: Any = pyarrow.compute
"""The stubs of this module accept no Python numbers, and cannot follow types that are known only at run time."""

OfOperands: TypeAlias = Callable[[Sequence[Value], str], Value]
"""Computes a function from its operands and the name of the first."""
OfOneOperand: TypeAlias = Callable[[Value, str], Value]
Setting = TypeVar("Setting")

_WHOLE = r"^[+-]?0*[0-9]{1,19}(\.[0-9]*)?$"
_GROUP = re.compile(r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|(\((?!\?)|\(\?P?<\w+>)", re.DOTALL)


@dataclass(frozen=True)
class Function:
    form: str
    """The arguments, as messages show them. All but the first are literals, unless `chooses`. `=` marks a default."""
    given: Callable[..., OfOperands]
    """Checks those literals, and returns the function of the operands."""
    uses: tuple[str, ...] = ()
    """The fields of `Uses` that the operands belong in."""
    chooses: bool = False
    """Whether the function takes any number of operands, and returns one of them."""
    text: Takes = Takes.TEXT
    """What the function does with text, unless a further argument says how to read that."""

    @property
    def reads_times(self) -> bool:
        """Whether the result depends on the job's time unit, format or zone."""
        return "ranked" in self.uses and not self.chooses

    def takes(self, arguments: int) -> bool:
        most = len(self.form.split(", "))
        return arguments > 0 if self.chooses else most - self.form.count("=") <= arguments <= most


def _of_one(
    form: str, make: Callable[..., OfOneOperand], stand_in: pa.DataType | None, *uses: str, text: Takes = Takes.TEXT
) -> Function:
    """Define a function of one operand. An untyped operand is cast to `stand_in`, or else gives an untyped null."""

    def given(*settings: object) -> OfOperands:
        compute = make(*settings)

        def apply(values: Sequence[Value], name: str) -> Value:
            if stand_in is None and pa.types.is_null(values[0].type):
                return pa.NA
            value = values[0].cast(stand_in) if pa.types.is_null(values[0].type) else values[0]
            if isinstance(value, pa.Scalar):
                return compute(choices.broadcast(value, 1), name)[0]
            return compute(value, name)

        return apply

    return Function(form, given, uses, text=text)


def _choosing(choose: Callable[[Sequence[Value]], Value], text: Takes, *uses: str) -> Function:
    return Function("a, b, ...", lambda: lambda values, name: choose(values), uses, chooses=True, text=text)


def _setting(value: object, kind: type[Setting]) -> Setting:
    if type(value) is not kind:
        raise OperandError(f"{value!r:.80} is not {'text' if kind is str else 'a whole number'}")
    return value


def _number(value: Value) -> Value:
    if not (is_number(value.type) or pa.types.is_boolean(value.type)):
        raise OperandError(f"this function takes numbers, not {describe(value)}. Convert with float() or seconds()")
    return value if value.type == pa.uint64() else widened(value)


def _text(value: Value) -> Value:
    if not is_text(value.type):
        raise OperandError(f"this function takes text, not {describe(value)}. Convert with str()")
    return value


def _abs(value: Value, name: str) -> Value:
    if pa.types.is_duration(value.type):
        return _abs(value.view(INT64), name).view(value.type)
    return pc.abs_checked(_number(value))


def _rounding(mode: Any, digits: object = 0) -> OfOneOperand:
    places = _setting(digits, int)
    if abs(places) > 300:
        raise OperandError("The digits must lie between -300 and 300")

    def compute(value: Value, name: str) -> Value:
        value = _number(value)
        if pa.types.is_integer(value.type) and places >= 0:
            return value
        if pa.types.is_decimal(value.type):  # Rounding up may take one digit more.
            value = value.cast(decimal_type(min(value.type.precision + 1, 76), value.type.scale))
        return pc.round(value, places, mode)

    return compute


def _sqrt(value: Value, name: str) -> Value:
    """A negative value gives null, as a division by zero does."""
    reals = as_float(_number(value))
    return null_unless(pc.sqrt(reals), pc.invert(pc.less(reals, 0)))


def _log(base: Any = None) -> OfOneOperand:
    if base is not None and not (type(base) in (int, float) and base > 0 and base != 1):
        raise OperandError("The base must be a positive number other than 1")

    exact = {2: "log2", 10: "log10"}.get(base) if base else "ln"

    def compute(value: Value, name: str) -> Value:
        reals = as_float(_number(value))
        logs = (
            pc.call_function(exact, [reals]) if exact else pc.call_function("logb", [reals, as_float(pa.scalar(base))])
        )
        return null_unless(logs, pc.invert(pc.less_equal(reals, 0)))

    return compute


def _of_text(function: str, *settings: object) -> OfOneOperand:
    texts = [_setting(each, str) for each in settings]
    getattr(pc, function)(pa.array([""]), *texts)
    return lambda value, name: getattr(pc, function)(_text(value), *texts)


def _strip(characters: object = None) -> OfOneOperand:
    return _of_text("utf8_trim_whitespace") if characters is None else _of_text("utf8_trim", characters)


def _replace(old: object, new: object) -> OfOneOperand:
    if old == "":  # Arrow would loop for ever.
        raise OperandError("The text to replace cannot be empty")
    return _of_text("replace_substring", old, new)


def _length(value: Value, name: str) -> Value:
    function = "list_value_length" if is_list(value.type) else "binary_length" if is_bytes(value.type) else None
    return pc.call_function(function or "utf8_length", [value if function else _text(value)]).cast(INT64)


def _split_part(separator: object, number: object) -> OfOneOperand:
    """Parts count from 1 or back from -1, and a missing part is empty text, as in SQL."""
    between, wanted = _setting(separator, str), _setting(number, int)
    if not between or not 0 < abs(wanted) < 2**31:
        raise OperandError("The separator cannot be empty, and parts count from 1, or back from -1")

    def compute(value: Value, name: str) -> Value:
        lists: Any = pc.split_pattern(_text(value), between)
        offsets = lists.offsets.to_numpy().astype(np.int64) if len(lists) else np.zeros(1, np.int64)
        picks = offsets[:-1] + wanted - 1 if wanted > 0 else offsets[1:] + wanted
        parts = lists.values.take(pa.array(picks, mask=np.diff(offsets) < abs(wanted)))
        return null_unless(parts.fill_null(""), value.is_valid())

    return compute


def _extract(pattern: object, group: object = None) -> OfOneOperand:
    """Arrow accepts only named groups, so each group of the pattern is given a name."""
    _of_text("match_substring_regex", pattern)
    numbers = count(1)
    named = _GROUP.sub(lambda part: f"(?P<g{next(numbers)}>" if part[1] else part[0], str(pattern))
    groups = next(numbers) - 1
    wanted = min(groups, 1) if group is None else _setting(group, int)
    if not 0 <= wanted <= groups:
        raise OperandError(f"The pattern has no group {wanted}")
    matches = _of_text("extract_regex", f"(?P<g0>{named})")
    return lambda value, name: pc.struct_field(matches(value, name), [wanted])


def _json(path: object) -> OfOneOperand:
    return partial(json_field, parse_path(_setting(path, str)))


def _well_formed(texts: Value, name: str, pattern: str, kind: str) -> Value:
    trimmed = pc.utf8_trim_whitespace(texts)
    good = pc.match_substring_regex(trimmed, pattern)
    report(bad_cells(name, texts, is_true(good), f"which is not {kind}. Guard it with if and matches()."))
    return pc.utf8_ltrim(pc.if_else(good, trimmed, None), "+")


def _int(value: Value, name: str) -> Value:
    """Convert to an integer, rounding towards zero."""
    if is_text(value.type):
        digits = pc.replace_substring_regex(_well_formed(value, name, _WHOLE, "a whole number"), r"\..*", "")
        whole = digits.cast(pa.decimal128(20, 0))
    elif pa.types.is_integer(_number(value).type):
        whole = _number(value)
    else:
        whole = _rounding("towards_zero")(value, name)
    reals = as_float(whole)
    if pa.types.is_floating(whole.type):
        fits = pc.and_(pc.greater_equal(reals, -(2.0**63)), pc.less(reals, 2.0**63))
    else:
        back = whole.cast(INT64, safe=False)
        fits = pc.less(pc.abs(pc.subtract(reals, as_float(back))), 2.0**62)
    why = "which does not fit in an integer of 64 bits."
    report(bad_cells(name, value, is_true(fits) | ~validity(whole), why))
    return null_unless(whole.cast(INT64, safe=False), fits)


def _float(value: Value, name: str) -> Value:
    number = _well_formed(value, name, REAL, "a number") if is_text(value.type) else _number(value)
    return number.cast(FLOAT64, safe=False)


def _str(value: Value, name: str) -> Value:
    if value.type == pa.uuid():
        return uuid_texts(value.storage).cast(pa.string())
    value = value.storage if isinstance(value, pa.ExtensionArray) else value
    if pa.types.is_timestamp(value.type) and value.type.tz:  # Arrow knows zones only from the system's files.
        utc = value.view(timestamp_type(value.type.unit, None)).cast(pa.string())
        return pc.binary_join_element_wise(utc, "Z", "")
    return value if is_text(value.type) else value.cast(pa.string())


def _time(spelled: object = None) -> OfOneOperand:
    if spelled is not None and spelled not in DIGITS and "%" not in _setting(spelled, str):
        raise OperandError("Give a unit, such as 'ms', or a strptime format, such as '%d/%m/%Y'")
    changes: Any = (
        {} if spelled is None else {"unit": spelled, "format": None} if spelled in DIGITS else {"format": spelled}
    )

    def compute(value: Value, name: str) -> Value:
        if is_moment(value.type):
            return value if pa.types.is_timestamp(value.type) else value.cast(pa.timestamp("s"))
        reading = READING.get()
        spelling = replace(reading.spelling, **changes)
        has_offsets = spelled in DIGITS or "%z" in str(spelled)
        if spelled is not None and not has_offsets:
            value = _str(value, name)
        READING.set(reading._replace(spelling=spelling))
        try:
            return as_timestamps(_moment(value), value, name, has_offsets=has_offsets)
        finally:
            READING.set(reading)

    return compute


def _moment(value: Value) -> Value:
    if not (is_moment(value.type) or is_text(value.type) or (is_number(value.type) and READING.get().spelling.unit)):
        raise OperandError(f"this function takes times, not {describe(value)}. For epoch numbers, set time_unit")
    return value


def _on_the_clock(function: str, value: Value, name: str) -> Value:
    """Return a field of a time, such as its hour, in `time_zone` or else in the column's own zone."""
    spelling = without_guessing(READING.get().spelling)
    if pa.types.is_time(value.type) or (pa.types.is_temporal(_moment(value).type) and not getattr(value.type, "tz", 0)):
        return pc.call_function(function, [value.cast(pa.timestamp("ms")) if pa.types.is_date(value.type) else value])
    ticks, unit, _ = read_moments(value, replace(spelling, ambiguous="earliest"))
    report(bad_cells(name, value, ticks.valid, NO_TIME))
    seconds = ticks.values // 10 ** DIGITS[unit]
    if zone := spelling.zone or getattr(value.type, "tz", None):
        seconds += offsets_at(Ticks(seconds, ticks.valid), zone_info(zone), 1)
    return pc.call_function(function, [Ticks(seconds, ticks.valid).to_arrow().view(pa.timestamp("s"))])


def _seconds(value: Value, name: str) -> Value:
    """Return the seconds in a duration, or those from 1970 to a time."""
    spelling = READING.get().spelling
    if is_moment(value.type) or (spelling.type_of(name).is_time and not pa.types.is_duration(value.type)):
        value = _time()(value, name)
    elif not pa.types.is_duration((value := as_durations(value, name)).type):
        raise OperandError(f"this function takes durations and times, not {describe(value)}")
    return pc.divide(as_float(value.view(INT64)), 10.0 ** DIGITS[value.type.unit])


def _numeric(form: str, make: Callable[..., OfOneOperand], stand_in: pa.DataType | None = None) -> Function:
    return _of_one(form, make, stand_in, "numbers", text=Takes.VALUES)


def _textual(form: str, make: Callable[..., OfOneOperand]) -> Function:
    return _of_one(form, make, pa.string(), "worded")


def _clock(function: str) -> Function:
    return _of_one("time", lambda: partial(_on_the_clock, function), pa.timestamp("s"), "ranked")


FUNCTIONS = {
    "abs": _numeric("x", lambda: _abs),
    "round": _numeric("x, digits=0", partial(_rounding, "half_to_even")),
    "floor": _numeric("x", partial(_rounding, "down")),
    "ceil": _numeric("x", partial(_rounding, "up")),
    "sqrt": _numeric("x", lambda: _sqrt, FLOAT64),
    "log": _numeric("x, base=e", _log, FLOAT64),
    "least": _choosing(partial(choices.extreme, "less"), Takes.ORDER, "ranked"),
    "greatest": _choosing(partial(choices.extreme, "greater"), Takes.ORDER, "ranked"),
    "coalesce": _choosing(choices.coalesce, Takes.ALIKE),
    "lower": _textual("text", partial(_of_text, "utf8_lower")),
    "upper": _textual("text", partial(_of_text, "utf8_upper")),
    "strip": _textual("text, characters=spaces", _strip),
    "len": _textual("text", lambda: _length),
    "startswith": _textual("text, prefix", partial(_of_text, "starts_with")),
    "endswith": _textual("text, suffix", partial(_of_text, "ends_with")),
    "replace": _textual("text, old, new", _replace),
    "split_part": _textual("text, separator, number", _split_part),
    "matches": _textual("text, pattern", partial(_of_text, "match_substring_regex")),
    "extract": _textual("text, pattern, group=1", _extract),
    "json": _textual("text, path", _json),
    "int": _of_one("x", lambda: _int, INT64),
    "float": _of_one("x", lambda: _float, FLOAT64),
    "str": _textual("x", lambda: _str),
    "time": _of_one("x, unit or format=the job's", _time, None, "ranked", text=Takes.VALUES),
    **{name: _clock(name) for name in ("year", "month", "day", "hour", "minute")},
    "weekday": _clock("day_of_week"),
    "seconds": _of_one("duration", lambda: _seconds, pa.duration("us"), "ranked", text=Takes.VALUES),
}
