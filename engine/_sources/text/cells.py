"""Gives types to the columns of text files, and converts their cells.

A column's type is only ever a guess from the rows seen so far, so converting also returns the column
as these cells show it to be. No value is ever changed to fit a guess.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import bitmap_of, buffer_of, nulls_of, python_values
from engine._arrow.types import Array, is_number, is_text
from engine._errors import InputError

NULL_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N")
"""What stands for null among numbers and times. In other text, `NA` may well be Namibia."""

_SPACERS = " '\u00a0\u202f"
_WHOLE = r"^-?[0-9]+$"
_NUMBER = {
    mark: (
        rf"^[+-]?((([0-9]+|[1-9][0-9]{{0,2}}([{other}{_SPACERS}][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"([eE][+-]?[0-9]+)?|(?i:nan|inf|infinity))$"
    )
    for mark, other in (".,", ",.")
}


class ColumnUse(Enum):
    """What the job does with a column, which settles what odd cells in it mean."""

    TIME = auto()
    LABEL = auto()
    NUMBER = auto()
    VALUE = auto()
    """Named by the job, which would take numbers or text."""
    CARRIED = auto()
    """Not named by the job."""


@dataclass(frozen=True)
class TextColumn:
    name: str
    use: ColumnUse
    type: pa.DataType = field(default_factory=pa.null)
    """Null until a value has been seen."""
    pinned: bool = False
    """The user gave the type."""
    decimal_mark: str | None = None
    null_words: tuple[str, ...] = NULL_WORDS

    @property
    def settled(self) -> bool:
        """No later cell can change the type."""
        if self.use in (ColumnUse.LABEL, ColumnUse.CARRIED):
            return self.pinned or is_text(self.type)
        return self.pinned or self.type in (pa.string(), pa.float64())


class Converted(NamedTuple):
    column: TextColumn
    values: Array
    problems: dict[int, str]
    """The rows whose cell cannot be read, with the reason."""


def cells_array(offsets: NDArray[np.int32], characters: NDArray[np.uint8], valid: NDArray[np.bool_]) -> Array:
    validity = None if valid.all() else bitmap_of(valid)
    return pa.Array.from_buffers(pa.string(), len(valid), [validity, buffer_of(offsets), buffer_of(characters)])


def without_words(texts: Array, words: tuple[str, ...]) -> Array:
    """`texts`, with null in place of each of `words`."""
    shortest = pc.min(pc.binary_length(texts)).as_py()  # type: ignore[call-overload]
    if shortest is None or shortest > max((len(word.encode()) for word in words), default=-1):
        return texts
    return pc.if_else(pc.is_in(texts, pa.array(words, texts.type)), None, texts)  # type: ignore[no-any-return]


def convert(column: TextColumn, texts: Array, *, dots_may_group: bool = False) -> Converted:
    """Reads cells as the column's type, or as a wider one. With `dots_may_group`, 1.234 could be a thousand."""
    if is_text(column.type):
        return Converted(column, without_words(texts, column.null_words) if column.use is ColumnUse.TIME else texts, {})
    if texts.null_count == len(texts):
        return Converted(column, nulls_of(len(texts), column.type), {})
    if column.use is ColumnUse.LABEL and not column.pinned and column.type != pa.float64():
        return _labels(column, texts)
    if (values := _plain_numbers(column, texts)) is not None:
        return Converted(column, values, {})
    cells = without_words(pc.utf8_trim_whitespace(texts), column.null_words)
    if cells.null_count == len(cells):
        return Converted(column, nulls_of(len(cells), column.type), {})
    if column.pinned and not is_number(column.type):
        return Converted(column, _cast_pinned(column, cells), {})
    if column.use is not ColumnUse.NUMBER and not is_number(column.type) and (flags := _booleans(cells)) is not None:
        return Converted(replace(column, type=pa.bool_()), flags, {})
    return _numbers(column, texts, cells, dots_may_group)


def _as_text(column: TextColumn, texts: Array) -> Converted:
    return Converted(replace(column, type=pa.string()), texts, {})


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
            return Converted(replace(column, type=pa.int64()), values, {})
    elif column.type != pa.int64() and (flags := _booleans(texts)) is not None:
        return Converted(replace(column, type=pa.bool_()), flags, {})
    return _as_text(column, texts)


def _has_codes(column: TextColumn, texts: Array) -> bool:
    """Whether there are values such as a postal code, whose leading zero a number would lose."""
    if column.pinned or column.use in (ColumnUse.NUMBER, ColumnUse.TIME):
        return False
    return bool(_count(pc.match_substring_regex(texts.filter(pc.starts_with(texts, "0")), "^0[0-9]+$")))


def _plain_numbers(column: TextColumn, texts: Array) -> Array | None:
    """The quick way, for cells that are all as Arrow expects them."""
    if not is_number(column.type) or (column.decimal_mark != "." and not pa.types.is_integer(column.type)):
        return None
    values = _try_cast(texts, column.type)
    return None if values is None or (column.type == pa.int64() and _has_codes(column, texts)) else values


def _numbers(column: TextColumn, texts: Array, cells: Array, dots_may_group: bool) -> Converted:
    marks = column.decimal_mark or ".,"
    fits = {mark: pc.match_substring_regex(cells, _NUMBER[mark]) for mark in marks}
    mark = max(marks, key=lambda each: _count(fits[each]))
    present, numbers = len(cells) - cells.null_count, _count(fits[mark])
    if not column.pinned and column.use not in (ColumnUse.NUMBER, ColumnUse.TIME):
        few_numbers = column.use is ColumnUse.VALUE and pa.types.is_null(column.type) and numbers * 2 <= present
        strict = column.use is not ColumnUse.VALUE and numbers < present
        if few_numbers or strict or column.type == pa.bool_():
            return _as_text(column, texts)
        if column.type != pa.float64() and _has_codes(column, cells):
            return _as_text(column, texts)
    written = pc.if_else(fits[mark], cells, None)
    if column.decimal_mark is None:
        if numbers == _count(fits["." if mark == "," else ","]) and (doubt := _doubtful(written, dots_may_group)):
            if column.use is ColumnUse.CARRIED:
                return _as_text(column, texts)
            raise InputError(
                f"The column {column.name!r} holds numbers such as {doubt!r}, whose mark could set off decimals or "
                "thousands. Set decimal_mark (--decimal-mark) to '.' or ','."
            )
        if _count(pc.match_substring_regex(written, "[.,]")):
            column = replace(column, decimal_mark=mark)
    digits = _bare_digits(written, mark)
    problems = _problems(column, cells, pc.invert(fits[mark]), "a number")
    if column.pinned:
        return Converted(column, _cast_pinned(column, digits), problems)
    if column.type != pa.float64():
        if (values := _try_cast(digits, pa.int64())) is not None:
            return Converted(replace(column, type=pa.int64()), values, problems)
        if column.use is not ColumnUse.NUMBER and _count(pc.match_substring_regex(digits, _WHOLE)) == numbers:
            return _as_text(column, texts)  # Identifiers too long for an integer would lose digits as floats.
    return Converted(replace(column, type=pa.float64()), digits.cast(pa.float64()), problems)


def _doubtful(numbers: Array, dots_may_group: bool) -> str | None:
    """One of `numbers`, which fit both decimal marks, whose value depends on the choice."""
    marked = numbers.filter(pc.match_substring_regex(numbers, "[.,]"))
    if not len(marked):
        return None
    example: str = marked[0].as_py()
    # Thousands are a real possibility for dots only where some numbers are too small to have one.
    some_unmarked = len(marked) < len(numbers) - numbers.null_count
    return example if "," in example or (dots_may_group and some_unmarked) else None


def _bare_digits(numbers: Array, mark: str) -> Array:
    grouping = f"^[+]|[{'.' if mark == ',' else ','}{_SPACERS}]"
    if _count(pc.match_substring_regex(numbers, grouping)):
        numbers = pc.replace_substring_regex(numbers, grouping, "")
    return pc.replace_substring(numbers, ",", ".") if mark == "," else numbers


def _problems(column: TextColumn, cells: Array, bad: Array, expected: str) -> dict[int, str]:
    rows = np.flatnonzero(bad.fill_null(False).to_numpy(zero_copy_only=False))
    cure = "If it stands for no value, list it in null_values"
    if column.use is not ColumnUse.NUMBER and not column.pinned:
        cure += "; if the column is text, say so in column_types"
    return {
        row: f"The column {column.name!r} holds {text[:80]!r}, which is not {expected}. {cure}."
        for row, text in zip(rows.tolist(), python_values(cells.take(rows)), strict=True)
    }


def _cast_pinned(column: TextColumn, cells: Array) -> Array:
    try:
        return cells.cast(column.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"The column {column.name!r} cannot be read as {column.type}: {error}. Change it in column_types."
        ) from None
