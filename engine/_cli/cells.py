"""Spells Arrow values as the cells of a table, of CSV and of JSON, a column at a time."""

import json
import math
import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import python_values
from engine._arrow.rows import plain
from engine._arrow.types import Array, is_text
from engine._cli.terminal import CONTROL_CHARACTERS, printable

TEXT = pa.large_string()

_HAS_CONTROL = f"[{CONTROL_CHARACTERS}]"
_FORMULA = r"^[\s\pZ]*[-=+@＝＋－＠]|^[\t\r]"  # noqa: RUF001
_PLAIN_NUMBER = r"^-[0-9]+(\.[0-9]+)?$"


def joined(*parts: Array | str, separator: str = "") -> Array:
    values = (pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, separator))
    return pc.binary_join_element_wise(*values)  # type: ignore[return-value, type-var]


def _change_where(texts: Array, pattern: str, change: Callable[[str], str]) -> Array:
    """Applies a Python function to the few distinct texts that match."""
    odd = pc.unique(texts.filter(pc.match_substring_regex(texts, pattern)))
    if not len(odd):
        return texts
    changed = pa.array(map(change, python_values(odd)), TEXT)
    return pc.coalesce(changed.take(pc.index_in(texts, odd)), texts)


def _is_binary(type: pa.DataType) -> bool:
    return bool(pa.types.is_binary(type) or pa.types.is_large_binary(type) or pa.types.is_fixed_size_binary(type))


def _is_bare(type: pa.DataType) -> bool:
    """Whether JSON writes the type without quotes."""
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
    return any(test(type) for test in tests)


def _is_list(type: pa.DataType) -> bool:
    return bool(pa.types.is_list(type) or pa.types.is_large_list(type))


def _timestamps(times: Array, between: str) -> Array:
    coded = times.dictionary_encode()
    texts = coded.dictionary.cast(TEXT)
    for pattern, replacement in (
        (r"\.0+($|[Z+-])", r"\1"),
        (r"(\.[0-9]*[1-9])0+", r"\1"),
        (r"([+-][0-9]{2})([0-9]{2})$", r"\1:\2"),
        (r"([0-9]) ([0-9])", rf"\1{between}\2"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts.take(coded.indices)


def _python_json(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'"{value}"'
    return json.dumps(value, default=str)


def _spelled(array: Array, between: str = " ") -> Array:
    """Plain text for each value. Nulls stay null."""
    type = array.type
    if pa.types.is_timestamp(type):
        return _timestamps(array, between)
    if _is_list(type):
        items = pa.LargeListArray.from_arrays(array.offsets.cast(pa.int64()), json_cells(array.values))  # type: ignore[attr-defined]
        return pc.if_else(array.is_valid(), joined("[", pc.binary_join(items, pa.scalar(",", TEXT)), "]"), None)  # type: ignore[arg-type, no-any-return]
    if _is_binary(type):
        coded = array.dictionary_encode()
        texts = [value.decode(errors="backslashreplace") for value in python_values(coded.dictionary)]
        return pa.array(texts, TEXT).take(coded.indices)
    if pa.types.is_nested(type):
        return pa.array([None if value is None else _python_json(value) for value in array.to_pylist()], TEXT)
    if isinstance(type, pa.BaseExtensionType) or pa.types.is_duration(type):
        return pa.array([None if value is None else str(value) for value in array.to_pylist()], TEXT)
    return array.cast(TEXT)


def table_cells(array: Array) -> list[str]:
    array = plain(array)
    if pa.types.is_floating(array.type):
        return ["null" if value is None else f"{value:.12g}" for value in array.to_pylist()]
    return ["null" if text is None else printable(text) for text in _spelled(array).to_pylist()]


def csv_cells(array: Array, *, on_terminal: bool) -> Array:
    """Cells that neither a spreadsheet nor a terminal acts on. Null is an empty cell, and empty text is quoted."""
    array = plain(array)
    texts = _spelled(array)
    if not (_is_bare(array.type) or pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)):
        formulas = pc.and_not(pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _PLAIN_NUMBER))
        if formulas.true_count:
            texts = pc.if_else(formulas, joined("'", texts), texts)
        texts = _change_where(texts, _HAS_CONTROL, lambda text: printable(text, keep="" if on_terminal else "\n\t"))
        # Where a spreadsheet splits on semicolons or tabs, quotes keep what follows one from starting a cell.
        awkward = pc.match_substring_regex(texts, r'^$|[",;\t\n]')
        if awkward.true_count:
            texts = pc.if_else(awkward, joined('"', pc.replace_substring(texts, '"', '""'), '"'), texts)
    return texts.fill_null("")


def json_cells(array: Array) -> Array:
    """JSON for each value. NaN and the infinities, which JSON lacks, become text."""
    array = plain(array)
    texts = _spelled(array, "T")
    if pa.types.is_floating(array.type):
        texts = _change_where(texts, "n", lambda text: f'"{json.dumps(float(text))}"')
    elif not (_is_bare(array.type) or pa.types.is_nested(array.type)):
        if is_text(array.type) or _is_binary(array.type):
            texts = _change_where(texts, rf'{_HAS_CONTROL}|["\\]', _json_escaped)
        texts = joined('"', texts, '"')
    return texts.fill_null("null")


def _json_escaped(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    return re.sub(_HAS_CONTROL, lambda match: f"\\u{ord(match[0]):04x}", escaped)
