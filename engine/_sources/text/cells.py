"""Gives types to the columns of text files, and converts their cells.

A column's type is a guess from the rows seen so far, so a conversion also returns the column, widened to hold its
cells. No value is ever changed to fit a guess.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Context, Decimal
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import bitmap_of, buffer_of, nulls_of, text_buffers
from engine._arrow.bad_cells import BadCells
from engine._arrow.types import Array, duration_type, is_number, is_text, timestamp_type
from engine._errors import InputError
from engine._kernels.text.times import DAY_FIRST_ANY_YEAR, MONTH_FIRST
from engine._times.spelling import NULL_WORDS, Spelling
from engine._times.text import parse_lengths
from engine._times.ticks import Ticks
from engine._times.values import bad_cells, count_durations, count_times, read_moments

_SPACERS = " '\u00a0\u202f"
_WHOLE = r"^-?[0-9]+$"
_SAMPLE_CELLS = 1024
_DIGITS = {
    mark: rf"[+-]?(([0-9]+|[1-9][0-9]{{0,2}}([{other}{_SPACERS}][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
    r"([eE][+-]?[0-9]+)?"
    for mark, other in (".,", ",.")
}
_NUMBER = {mark: f"^({digits}|[+-]?(?i:nan|inf|infinity))$" for mark, digits in _DIGITS.items()}
_EXACT = Context(prec=400, Emax=400, Emin=-400)


class ColumnUse(Enum):
    """What the job does with a column, which decides how cells of an unexpected kind are treated."""

    TIME = auto()
    LABEL = auto()
    NUMBER = auto()
    RANKED = auto()
    """The job orders the values. They stay text unless some are numbers."""
    VALUE = auto()
    """The job names the column, and accepts numbers or text."""
    CARRIED = auto()
    """Only `keep` names the column."""


@dataclass(frozen=True)
class TextColumn:
    name: str
    use: ColumnUse
    type: pa.DataType = field(default_factory=pa.null)
    """The type is null until a value has been seen."""
    pinned: bool = False
    """Whether the user gave the type."""
    decimal_mark: str | None = None
    null_words: tuple[str, ...] = NULL_WORDS
    is_paired: bool = False
    """Whether the job adds the column to another or compares the two, so that 09 is a number and no code."""
    may_count: bool = False
    """Whether this is a column of times with which the job also computes, if they are numbers."""
    keeps_spelling: bool = False
    """Whether the column is only carried, so that a cell is a number only if it prints back the same."""
    holds_times: bool = False
    """Whether the column's text is times or durations, which the job parses later."""
    code_digits: int = 0
    """The length of the column's codes, such as 00501, or 0. Codes of one length sort as their numbers do."""
    late_path: tuple[str, ...] = ()
    """The path of a JSON field that the first lines of its file lack. Other columns have an empty path."""

    @property
    def is_final(self) -> bool:
        """Whether no later cell can change the type."""
        if self.use in (ColumnUse.LABEL, ColumnUse.CARRIED):
            return self.pinned or is_text(self.type)
        if self.use is ColumnUse.RANKED and is_text(self.type):
            return self.pinned or self.holds_times
        return self.pinned or self.type in (pa.string(), pa.float64())


class Converted(NamedTuple):
    column: TextColumn
    values: Array
    bad_cells: Sequence[BadCells] = ()


def cells_array(offsets: NDArray[np.int32], characters: NDArray[np.uint8], valid: NDArray[np.bool_]) -> Array:
    validity = None if valid.all() else bitmap_of(valid)
    return pa.Array.from_buffers(pa.string(), len(valid), [validity, buffer_of(offsets), buffer_of(characters)])


def without_words(texts: Array, words: tuple[str, ...]) -> Array:
    """Return `texts` with null in place of each of `words`."""
    shortest = pc.min(pc.binary_length(texts)).as_py()  # type: ignore[call-overload]
    if shortest is None or shortest > max((len(word.encode()) for word in words), default=-1):
        return texts
    return pc.if_else(pc.is_in(texts, pa.array(words, texts.type)), None, texts)  # type: ignore[no-any-return]


def convert(column: TextColumn, texts: Array, *, dots_may_group: bool = False) -> Converted:
    """Read cells as the column's type, or as a wider one. With `dots_may_group`, 1.234 may mean 1234."""
    if column.use is ColumnUse.RANKED and is_text(column.type) and not column.is_final:
        if column.code_digits:
            return _codes(column, texts)
        if _count_numbers(texts):
            column = replace(column, type=pa.null())
    if is_text(column.type):
        return Converted(column, _times(column, texts) if column.use is ColumnUse.TIME or column.holds_times else texts)
    if texts.null_count == len(texts):
        return Converted(column, nulls_of(len(texts), column.type))
    if column.keeps_spelling and not column.pinned:
        return _keeping_spelling(column, texts)
    if column.use is ColumnUse.LABEL and not column.pinned and column.type != pa.float64():
        return _labels(column, texts)
    if (values := _plain_numbers(column, texts)) is not None:
        return Converted(column, _without_sentinels(column, values))
    cells = without_words(pc.utf8_trim_whitespace(texts), column.null_words)
    if cells.null_count == len(cells):
        return Converted(column, nulls_of(len(cells), column.type))
    if column.pinned and not is_number(column.type):
        return _pinned(column, cells)
    if column.use is not ColumnUse.NUMBER and not is_number(column.type) and (flags := _booleans(cells)) is not None:
        return Converted(replace(column, type=pa.bool_()), flags)
    if column.use in (ColumnUse.NUMBER, ColumnUse.RANKED, ColumnUse.TIME) and pa.types.is_null(column.type):
        if _are_times(cells) or (column.use is ColumnUse.TIME and 2 * _count_numbers(cells) <= len(cells.drop_null())):
            return convert(replace(column, type=pa.string(), holds_times=True), texts)
        if column.use is ColumnUse.RANKED and not column.is_paired and (digits := _digits_of_codes(cells)):
            return _codes(replace(column, type=pa.string(), code_digits=digits), texts)
        if column.use is ColumnUse.RANKED and not _count_numbers(cells):
            return _as_text(column, texts)
    converted = _numbers(column, texts, cells, dots_may_group)
    return converted._replace(values=_without_sentinels(converted.column, converted.values))


def _times(column: TextColumn, texts: Array) -> Array:
    """Replace null words in times. Epoch numbers stay text here, so a null word -1 also matches -1.00."""
    wholes = [found[1] for word in column.null_words if (found := re.fullmatch(r"(-?[0-9]+)([.,]0*)?", word))]
    if wholes:
        texts = pc.if_else(pc.match_substring_regex(texts, f"^({'|'.join(wholes)})([.,]0*)?$"), None, texts)
    return without_words(texts, column.null_words)


def _as_text(column: TextColumn, texts: Array) -> Converted:
    return Converted(replace(column, type=pa.string()), texts)


def _count_numbers(texts: Array) -> int:
    """Count the numbers that have a digit. Nan and Inf do not count, since they may be names."""
    offsets, characters = text_buffers(texts)
    firsts = characters[offsets[:-1][np.diff(offsets) > 0]]
    if not (firsts <= ord("9")).any():
        return 0
    return _count(pc.match_substring_regex(texts, rf"^\s*({_DIGITS['.']}|{_DIGITS[',']})\s*$"))


def _are_times(cells: Array) -> bool:
    sample = cells.drop_null()[:_SAMPLE_CELLS]
    times = max(count_times(sample, Spelling(order=order)) for order in (DAY_FIRST_ANY_YEAR, MONTH_FIRST))
    return max(times, count_durations(sample)) > 0 and not _count_numbers(without_words(cells, ("0",)))


def _digits_of_codes(cells: Array) -> int:
    """Return the cells' common length if they are codes (a leading zero, or too long for int64), and otherwise 0."""
    lengths = np.diff(text_buffers(cells.drop_null())[0])
    shortest, longest = int(lengths.min()), int(lengths.max())
    are_digits = shortest == longest > 1 and pc.all(pc.ascii_is_decimal(cells)).as_py()
    return longest if are_digits and (_count(pc.starts_with(cells, "0")) or _try_cast(cells, pa.int64()) is None) else 0


def _codes(column: TextColumn, texts: Array) -> Converted:
    cells = without_words(pc.utf8_trim_whitespace(texts), column.null_words)
    fits = pc.match_substring_regex(cells, f"^[0-9]{{{min(column.code_digits, 1000)}}}$")
    why = f"which is not {column.code_digits} digits like the first. Say in column_types if it has numbers or text."
    return Converted(column, pc.if_else(fits, cells, None), _bad_cells(column, cells, fits, why))


def _without_sentinels(column: TextColumn, values: Array) -> Array:
    """Replace the numbers that `null_values` lists with null. They match by value, so -200 is also -200.0."""
    if column.null_words == NULL_WORDS or not is_number(values.type):
        return values
    sentinels = []
    for word in column.null_words:
        with suppress(ArithmeticError, ValueError, pa.ArrowException):
            number = Decimal(word.replace(",", ".") if column.decimal_mark == "," else word)
            sentinels.append(pa.array([format(number.normalize(_EXACT), "f")]).cast(values.type))
    return pc.if_else(pc.is_in(values, pa.concat_arrays(sentinels)), None, values) if sentinels else values


def _count(mask: Any) -> int:
    return int(mask.true_count)


def _try_cast(texts: Array, type: pa.DataType) -> Array | None:
    try:
        texts.slice(0, 64).cast(type)  # Arrow goes on to the end after a failure, and each failure is slow.
        return texts.cast(type)
    except pa.ArrowInvalid:
        return None


def _booleans(cells: Array) -> Array | None:
    lower = pc.ascii_lower(cells)
    words = pc.is_in(lower, pa.array(["true", "false", None]))
    return pc.equal(lower, "true") if _count(words) == len(cells) else None  # type: ignore[call-overload]


def _labels(column: TextColumn, texts: Array) -> Converted:
    """Labels are integers only if each is spelled as its integer would be, which keeps 007 apart from 7."""
    if column.type != pa.bool_() and (values := _try_cast(texts, pa.int64())) is not None:
        if values.cast(texts.type).equals(texts):
            return Converted(replace(column, type=pa.int64()), values)
    elif column.type != pa.int64() and (flags := _booleans(texts)) is not None:
        return Converted(replace(column, type=pa.bool_()), flags)
    return _as_text(column, texts)


def _keeping_spelling(column: TextColumn, texts: Array) -> Converted:
    """Choose the narrowest type, from the column's own on, in which every cell prints as it was written."""
    cells = without_words(texts, column.null_words)
    if cells.null_count == len(cells):
        return Converted(column, nulls_of(len(cells), column.type))
    wider: dict[Any, list[Any]] = {
        pa.null(): [pa.int64(), pa.float64(), pa.bool_()],
        pa.int64(): [pa.int64(), pa.float64()],
    }
    for type in wider.get(column.type, [column.type]):
        if (values := _try_cast(cells, type)) is not None and values.cast(cells.type).equals(cells):
            return Converted(replace(column, type=type), _without_sentinels(column, values))
    return _as_text(column, texts)


def _has_codes(column: TextColumn, texts: Array) -> bool:
    """Return whether any value, such as a postal code, has a leading 0 or + that a number would lose."""
    if column.pinned or column.use in (ColumnUse.NUMBER, ColumnUse.RANKED, ColumnUse.TIME):
        return False
    suspects = texts.filter(pc.or_(pc.starts_with(texts, "0"), pc.starts_with(texts, "+")))
    return bool(_count(pc.match_substring_regex(suspects, r"^(0[0-9]+|\+[0-9]{7,})$")))


def _plain_numbers(column: TextColumn, texts: Array) -> Array | None:
    """Convert with Arrow's cast, which is fast, or return None if any cell needs more care."""
    if not is_number(column.type) or (column.decimal_mark != "." and not pa.types.is_integer(column.type)):
        return None
    values = _try_cast(texts, column.type)
    if values is None or (column.type == pa.int64() and _has_codes(column, texts)):
        return None
    # Arrow accepts 0x1F and nan(1), and `_numbers` does not. The result must not depend on which path a block takes.
    odd = ord("(") if pa.types.is_floating(column.type) else ord("x")
    characters = text_buffers(texts)[1]
    return None if ((characters | 32) == odd).any() else values


def _numbers(column: TextColumn, texts: Array, cells: Array, dots_may_group: bool) -> Converted:
    marks = column.decimal_mark or ".,"
    fits = {mark: pc.match_substring_regex(cells, _NUMBER[mark]) for mark in marks}
    mark = max(marks, key=lambda each: _count(fits[each]))
    present, numbers = len(cells) - cells.null_count, _count(fits[mark])
    if not column.pinned and column.use not in (ColumnUse.NUMBER, ColumnUse.RANKED, ColumnUse.TIME):
        few_numbers = column.use is ColumnUse.VALUE and pa.types.is_null(column.type) and numbers * 2 <= present
        strict = column.use is not ColumnUse.VALUE and numbers < present
        if few_numbers or strict or column.type == pa.bool_():
            return _as_text(column, texts)
        if column.type != pa.float64() and _has_codes(column, cells):
            return _as_text(column, texts)
    written = pc.if_else(fits[mark], cells, None)
    if column.decimal_mark is None:
        if numbers == _count(fits["." if mark == "," else ","]) and (
            ambiguous := _ambiguous_number(written, dots_may_group)
        ):
            if column.use is ColumnUse.CARRIED:
                return _as_text(column, texts)
            raise InputError(
                f"The column {column.name!r} holds numbers such as {ambiguous!r}, whose mark could set off decimals or "
                "thousands. Set decimal_mark (--decimal-mark) to '.' or ','."
            )
        if _count(pc.match_substring_regex(written, "[.,]")):
            column = replace(column, decimal_mark=mark)
    digits = _bare_digits(written, mark)
    why = "which is not a number. If it stands for no value, list it in null_values"
    why += (
        "." if column.use is ColumnUse.NUMBER or column.pinned else "; if the column is text, say so in column_types."
    )
    problems = _bad_cells(column, cells, fits[mark], why)
    if not numbers:
        return Converted(column, nulls_of(len(cells), column.type), problems)
    if column.pinned:
        if pa.types.is_integer(column.type):  # pandas writes 7.0 in a column of integers that has a null.
            digits = pc.replace_substring_regex(digits, r"\.0*$", "")
        return Converted(column, _cast_pinned(column, digits), problems)
    if column.type != pa.float64():
        if (values := _try_cast(digits, pa.int64())) is not None:
            return Converted(replace(column, type=pa.int64()), values, problems)
        if column.use is not ColumnUse.NUMBER and _count(pc.match_substring_regex(digits, _WHOLE)) == numbers:
            if column.use is ColumnUse.RANKED:
                raise InputError(
                    f"The column {column.name!r} holds whole numbers that do not fit in 64 bits. "
                    "Give it the type decimal(38,0) or string, in column_types."
                )
            return _as_text(column, texts)  # Identifiers too long for an integer would lose digits as floats.
    return Converted(replace(column, type=pa.float64()), digits.cast(pa.float64()), problems)


def _ambiguous_number(numbers: Array, dots_may_group: bool) -> str | None:
    """Given numbers that fit both decimal marks, return one whose value depends on the mark, or None."""
    marked = numbers.filter(pc.match_substring_regex(numbers, "[.,]"))
    if not len(marked):
        return None
    example: str = marked[0].as_py()
    # A dot is taken for a possible thousands separator only if some numbers are too small to have one.
    some_unmarked = len(marked) < len(numbers) - numbers.null_count
    return example if "," in example or (dots_may_group and some_unmarked) else None


def _bare_digits(numbers: Array, mark: str) -> Array:
    grouping = f"^[+]|[{'.' if mark == ',' else ','}{_SPACERS}]"
    if _count(pc.match_substring_regex(numbers, grouping)):
        numbers = pc.replace_substring_regex(numbers, grouping, "")
    return pc.replace_substring(numbers, ",", ".") if mark == "," else numbers


def _bad_cells(column: TextColumn, cells: Array, fits: Array, why: str) -> list[BadCells]:
    if _count(fits) == len(cells) - cells.null_count:
        return []
    return [BadCells(column.name, pc.if_else(fits, None, cells), why)]


def _pinned(column: TextColumn, cells: Array) -> Converted:
    """Convert to a type that the user gave and that is not numeric."""
    type, cure = column.type, "If it stands for no value, list it in null_values; or change column_types."
    if pa.types.is_boolean(type):
        fits = pc.match_substring_regex(cells, "^(?i:true|false|0|1)$")
        bad = _bad_cells(column, cells, fits, f"which is not true or false. {cure}")
        return Converted(column, pc.if_else(fits, cells, None).cast(type), bad)
    if pa.types.is_duration(type) and _try_cast(cells, pa.int64()) is None:
        ticks, unit = parse_lengths(cells), "us"
    elif pa.types.is_timestamp(type) and _try_cast(cells, type) is None:
        unit = "ns" if type.unit == "ns" else "us"
        ticks, _, zoned = read_moments(cells, Spelling(zone=type.tz), unit)
        ticks = Ticks(ticks.values, ticks.valid & (zoned == bool(type.tz)))
    else:
        return Converted(column, _cast_pinned(column, cells.cast(pa.int64()) if pa.types.is_duration(type) else cells))
    read_as = duration_type(unit) if pa.types.is_duration(type) else timestamp_type(unit, type.tz)
    bad = bad_cells(column.name, cells, ticks.valid, f"which is no {type}. {cure}")
    return Converted(column, _cast_pinned(column, ticks.to_arrow().view(read_as)), bad)


def _cast_pinned(column: TextColumn, cells: Array) -> Array:
    try:
        return cells.cast(column.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"The column {column.name!r} cannot be read as {column.type}: {error}. Change it in column_types."
        ) from None
