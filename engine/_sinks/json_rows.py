"""Encodes Arrow values as JSON, a column at a time, so that a reader can recover each value exactly."""

import base64
import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import python_values
from engine._arrow.layouts import laid_out
from engine._arrow.types import Array, inner_fields, is_bytes, is_list, is_text
from engine._arrow.uuids import uuid_texts
from engine._sinks.columns import Unstorable
from engine._sinks.texts import TEXT, change_where, decimal_texts, joined, timestamp_texts
from engine._times.ticks import DIGITS


def json_type(type: pa.DataType) -> pa.DataType:
    """Return the type itself, or raise `Unstorable` if JSON has no form for some of its values."""
    own = getattr(type, "storage_type", type)
    if pa.types.is_union(own) or pa.types.is_interval(own):
        raise Unstorable("Leave it out, or convert it.")
    for field in inner_fields(own):
        json_type(field.type)
    return type


def json_objects(names: list[str], columns: list[Array], count: int) -> Array:
    """Return a JSON object for each of `count` rows."""
    if not names:
        return pa.repeat(pa.scalar("{}", TEXT), count)
    parts = list[Array | str]()
    for name, column in zip(names, columns, strict=True):
        parts += (
            f"{',' if parts else '{'}{json.dumps(name, ensure_ascii=False)}:",
            json_values(column).fill_null("null"),
        )
    return joined(*parts, "}")


def json_values(array: Any) -> Array:
    """Return the JSON text of each value, and null for null."""
    type = array.type
    if type == pa.uuid():
        return _quoted(uuid_texts(array.storage))
    if isinstance(type, pa.BaseExtensionType):
        return array.storage.cast(TEXT) if type.extension_name == "arrow.json" else json_values(array.storage)
    if pa.types.is_struct(type):
        objects = json_objects([field.name for field in type], array.flatten(), len(array))
        return pc.if_else(array.is_valid(), objects, None)  # type: ignore[no-any-return]
    if is_list(type) or pa.types.is_map(type):
        return _containers(array)
    if is_text(type):
        escaped = pc.replace_substring(pc.replace_substring(array.cast(TEXT), "\\", "\\\\"), '"', '\\"')
        return _quoted(change_where(escaped, r"[\x00-\x1f]", lambda text: text.translate(_CONTROLS)))
    if is_bytes(type) or pa.types.is_fixed_size_binary(type):
        coded = array.dictionary_encode()
        return _quoted(pa.array(map(base64.b64encode, python_values(coded.dictionary)), TEXT).take(coded.indices))
    if pa.types.is_temporal(type):
        return _quoted(_time_texts(array))
    if pa.types.is_floating(type):
        array = array.cast(pa.float32()) if type == pa.float16() else array
        if pc.all(pc.is_finite(array)).as_py() is False:
            return change_where(array.cast(TEXT), "n", lambda text: f'"{json.dumps(float(text))}"')
    return decimal_texts(array) if pa.types.is_decimal(type) else array.cast(TEXT)


_CONTROLS = {code: f"\\u{code:04x}" for code in range(32)}


def _quoted(texts: Array) -> Array:
    return joined('"', texts, '"')


def _containers(array: Any) -> Array:
    """Encode lists as arrays. A map whose keys are text is an object, and any other is an array of its entries."""
    lists: Any = laid_out(array, pa.large_list(array.type.field(0)))
    if pa.types.is_map(array.type) and is_text(array.type.key_type):
        keys, values = map(json_values, lists.values.flatten())
        items, (opening, closing) = joined(keys, ":", values.fill_null("null")), "{}"
    else:
        items, (opening, closing) = json_values(lists.values).fill_null("null"), "[]"
    inner = pc.binary_join(pa.LargeListArray.from_arrays(lists.offsets, items), pa.scalar(",", TEXT))
    return pc.if_else(lists.is_valid(), joined(opening, inner, closing), None)  # type: ignore[arg-type, no-any-return]


def _time_texts(array: Any) -> Array:
    type = array.type
    if pa.types.is_timestamp(type):
        return timestamp_texts(array, "T")
    if pa.types.is_date(type):
        return pc.replace_substring(timestamp_texts(array.cast(pa.timestamp("s")), "T"), "T00:00:00", "")
    if pa.types.is_duration(type):
        seconds = array.view(pa.int64()).cast(pa.decimal128(19)).view(pa.decimal128(19, DIGITS[type.unit]))
        return joined(pc.replace_substring_regex(decimal_texts(seconds), r"\.0*$|(\.[0-9]*[1-9])0+$", r"\1"), "s")
    return array.cast(TEXT)  # type: ignore[no-any-return]
