"""This module formats Arrow values as cells of a table, of CSV or of JSON, a whole column at a time."""

import json
import math
import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import python_values
from engine._arrow.rows import plain
from engine._arrow.types import Array, is_bytes, is_number
from engine._cli.terminal import CONTROL_CHARACTERS, printable
from engine._sinks.texts import TEXT, change_where, decimal_texts, joined, timestamp_texts

_HAS_CONTROL = f"[{CONTROL_CHARACTERS}]"
_FORMULA = r"^[\s\pZ]*[-=+@＝＋－＠]|^[\t\r]"  # noqa: RUF001
_PLAIN_NUMBER = r"^-[0-9]+(\.[0-9]+)?$"


def _is_unquoted(type: pa.DataType) -> bool:
    return bool(is_number(type) or pa.types.is_boolean(type) or pa.types.is_null(type))


def _python_json(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'"{value}"'
    return json.dumps(value, default=_python_text)


def _python_text(value: object) -> str:
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def _as_text(array: Array, between: str = " ") -> Array:
    """Return plain text for each value, keeping nulls. `between` separates a timestamp's date from its time."""
    type = array.type
    if isinstance(type, pa.BaseExtensionType) and type.extension_name == "arrow.json":
        return array.storage.cast(TEXT)  # type: ignore[attr-defined, no-any-return]
    if pa.types.is_timestamp(type):
        return timestamp_texts(array, between)
    if pa.types.is_decimal(type):
        return decimal_texts(array)
    if pa.types.is_list(type) or pa.types.is_large_list(type):
        items = pa.LargeListArray.from_arrays(array.offsets.cast(pa.int64()), json_cells(array.values))  # type: ignore[attr-defined]
        return pc.if_else(array.is_valid(), joined("[", pc.binary_join(items, pa.scalar(",", TEXT)), "]"), None)  # type: ignore[arg-type, no-any-return]
    if is_bytes(type) or pa.types.is_fixed_size_binary(type):
        coded = array.dictionary_encode()
        texts = [value.decode(errors="backslashreplace") for value in python_values(coded.dictionary)]
        return pa.array(texts, TEXT).take(coded.indices)
    if pa.types.is_nested(type):
        return pa.array([None if value is None else _python_json(value) for value in array.to_pylist()], TEXT)
    if isinstance(type, pa.BaseExtensionType) or pa.types.is_duration(type):
        return pa.array([None if value is None else _python_text(value) for value in array.to_pylist()], TEXT)
    return array.cast(TEXT)


def table_cells(array: Array) -> list[str]:
    array = plain(array)
    if pa.types.is_floating(array.type):
        return ["null" if value is None else f"{value:.12g}" for value in array.to_pylist()]
    return ["null" if text is None else printable(text) for text in _as_text(array).to_pylist()]


def csv_cells(array: Array, *, on_terminal: bool) -> Array:
    """Return CSV cells that neither a spreadsheet nor a terminal acts on. Null is empty, and empty text is quoted."""
    array = plain(array)
    texts = _as_text(array)
    if not (_is_unquoted(array.type) or pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)):
        formulas = pc.and_not(pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _PLAIN_NUMBER))
        if formulas.true_count:
            texts = pc.if_else(formulas, joined("'", texts), texts)
        texts = change_where(texts, _HAS_CONTROL, lambda text: printable(text, keep="" if on_terminal else "\n\t"))
        # Where a spreadsheet splits on semicolons or tabs, quotes keep what follows one from starting a cell.
        awkward = pc.match_substring_regex(texts, r'^$|[",;\t\n]')
        if awkward.true_count:
            texts = pc.if_else(awkward, joined('"', pc.replace_substring(texts, '"', '""'), '"'), texts)
    return texts.fill_null("")


def json_cells(array: Array) -> Array:
    """Return JSON for each value. NaN and the infinities, which JSON lacks, become strings."""
    array = plain(array)
    texts = _as_text(array, "T")
    if pa.types.is_floating(array.type):
        texts = change_where(texts, "n", lambda text: f'"{json.dumps(float(text))}"')
    elif not (_is_unquoted(array.type) or pa.types.is_nested(array.type)):
        if not pa.types.is_temporal(array.type):
            texts = change_where(texts, rf'{_HAS_CONTROL}|["\\]', _json_escaped)
        texts = joined('"', texts, '"')
    return texts.fill_null("null")


def _json_escaped(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    return re.sub(_HAS_CONTROL, lambda match: f"\\u{ord(match[0]):04x}", escaped)
