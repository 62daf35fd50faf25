"""Converts keys to another type by value. A key that has no equal in that type becomes null, and so matches nothing."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import bitmap_of, buffer_of, is_true, nulls_of, text_buffers
from engine._arrow.rows import null_unless
from engine._arrow.types import FLOAT64, Array, as_decimal, is_bytes, is_number, is_text, timestamp_type
from engine._arrow.uuids import uuid_texts
from engine._kernels.text.times import INSTANT, ZONELESS
from engine._times.spelling import Spelling
from engine._times.text import parse_text
from engine._times.ticks import Ticks

TEXT: Any = pa.large_string()
BYTES: Any = pa.large_binary()
UUID_BYTES: Any = pa.binary(16)
_UUID = r"^(?i:urn:uuid:)?\{?[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){4}[0-9a-fA-F]{8}\}?$"
_HYPHENATED_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){4}[0-9a-fA-F]{8}$"
_PRINTABLE_UTF8 = (
    r"^([\x20-\x7e]|[\xc2-\xdf][\x80-\xbf]|(\xe0[\xa0-\xbf]|\xed[\x80-\x9f]|[\xe1-\xec\xee\xef][\x80-\xbf])[\x80-\xbf]"
    r"|(\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2})*$"
)
_EXACT_FLOAT_DIGITS = 15


def is_binary(type: pa.DataType) -> bool:
    return is_bytes(type) or pa.types.is_fixed_size_binary(type)


def is_zoned(type: pa.DataType) -> bool:
    return getattr(type, "tz", None) is not None


def keys_as(keys: Any, type: Any) -> Array:
    """Convert plain keys, where neither type is an extension. Raise ArrowException if no value could be converted."""
    own = keys.type
    if own == type:
        return keys  # type: ignore[no-any-return]
    if keys.null_count == len(keys):
        return nulls_of(len(keys), type)
    if is_text(type):
        return _as_text(keys).cast(type)
    if is_text(own):
        return _from_text(keys.cast(TEXT), type)
    if is_binary(own) and pa.types.is_fixed_size_binary(type):
        return _only(keys.cast(BYTES), _call("equal", _call("binary_length", keys), type.byte_width)).cast(type)
    if is_number(own) and is_number(type):
        return _as_number(keys, type)
    if pa.types.is_temporal(own):
        cast = keys.cast(type, safe=False)
        return null_unless(cast, _call("equal", cast.cast(own, safe=False), keys))
    return keys.cast(type)  # type: ignore[no-any-return]


def without_zero_fraction(texts: Array) -> Array:
    """Replace `7.0` with `7`. pandas writes the former in a column of integers that has a null."""
    if not (_has_point(texts) and _call("match_substring", texts, options=pc.MatchSubstringOptions(".0")).true_count):
        return texts
    return _replaced(texts, r"^(-?[0-9]+)\.0+$", r"\1")


def in_one_spelling(texts: Array, type: pa.DataType) -> Array:
    """Give one spelling to all the texts that stand for one value of `type`. The other texts stay as they are."""
    values = keys_as(texts, type)
    if pa.types.is_floating(type):
        values = _call("add", values, 0.0)  # The sum turns -0.0 into 0.0.
    return _call("coalesce", keys_as(values, TEXT), texts)  # type: ignore[no-any-return]


def without_leading_zeros(texts: Array) -> Array:
    return _replaced(texts, r"^(-?)0+([0-9])", r"\1\2")


def with_uuids_as_bytes(values: Array) -> Array:
    """Convert text to bytes. A UUID's text becomes its 16 bytes, because Polars gives UUIDs as unmarked bytes."""
    values = values.cast(BYTES)
    is_uuid = _matches(values, _HYPHENATED_UUID)
    return _call("if_else", is_uuid, _uuids_of(values).cast(BYTES), values) if is_uuid.true_count else values


def _uuids_of(texts: Array) -> Array:
    is_uuid = is_true(_matches(texts, _UUID))
    digits = texts.filter(pa.array(is_uuid)).cast(TEXT)
    digits = _call("replace_substring", digits, options=pc.ReplaceSubstringOptions("-", ""))
    if len(text_buffers(digits)[1]) != 32 * len(digits):
        digits = _replaced(digits, "^.*[:{]|}$", "")
    letters = text_buffers(digits)[1].reshape(-1, 32)
    values = (letters & 15) + 9 * (letters >> 6)  # The letters of both cases end in the bits of 1 to 6.
    raw = np.zeros((len(texts), 16), np.uint8)
    raw[is_uuid] = values[:, ::2] << 4 | values[:, 1::2]
    return pa.Array.from_buffers(UUID_BYTES, len(texts), [bitmap_of(is_uuid), buffer_of(raw)])


def _as_text(keys: Any) -> Array:
    """Spell keys so that `_from_text` reads each text back as the key that it came from."""
    type = keys.type
    if type == UUID_BYTES:
        return uuid_texts(keys)
    if is_binary(type):
        keys = keys.cast(BYTES)
        texts = _only(keys, _matches(keys, _PRINTABLE_UTF8)).cast(TEXT)
        return _call("coalesce", texts, uuid_texts(keys_as(keys, UUID_BYTES)))  # type: ignore[no-any-return]
    if pa.types.is_decimal(type):
        return _decimal_texts(keys)
    return (keys.cast(timestamp_type(type.unit, "UTC")) if is_zoned(type) else keys).cast(TEXT)  # type: ignore[no-any-return]


def _decimal_texts(decimals: Any) -> Array:
    """Spell decimals with no exponent, which Arrow would use for small ones."""
    scale = max(decimals.type.scale, 0)
    units = decimals.cast(pa.decimal256(76, scale)).view(pa.decimal256(76, 0)).cast(TEXT)
    if not scale:
        return units  # type: ignore[no-any-return]
    padded = _replaced(units, "^(-?)", r"\1" + "0" * scale)
    return without_leading_zeros(_replaced(padded, f"([0-9]{{{scale}}})$", r".\1"))


def _from_text(texts: Any, type: Any) -> Array:
    """Read keys from text. A number has no leading zeros, so `007` is a name and becomes null."""
    if pa.types.is_integer(type):
        with suppress(pa.ArrowInvalid):  # Usually each text is an integer's own, and then no pattern is needed.
            if (integers := texts.cast(type)).cast(TEXT).equals(texts):
                return integers  # type: ignore[no-any-return]
        return _as_number(_decimals_of(texts, pa.decimal128(20, 0)), type)
    if pa.types.is_decimal(type):
        return _decimals_of(texts, type)
    if pa.types.is_floating(type):
        return _as_number(_floats_of(texts), type)
    if type == UUID_BYTES:
        return _call("coalesce", _uuids_of(texts), keys_as(texts.cast(BYTES), type))  # type: ignore[no-any-return]
    if is_binary(type):
        return keys_as(texts.cast(BYTES), type)
    if pa.types.is_boolean(type):
        return _only(texts, _matches(texts, "^(?i:true|false|0|1)$")).cast(type)
    if pa.types.is_timestamp(type) or pa.types.is_date(type):
        return _times_of(texts, type)
    raise pa.ArrowNotImplementedError(f"text is not read as {type}")


def _decimals_of(texts: Any, type: Any) -> Array:
    scale = max(type.scale, 0)
    whole = f"(0|[1-9][0-9]{{0,{type.precision - type.scale - 1}}})" if type.precision > type.scale else "0"
    texts = _only(texts, _matches(texts, rf"^-?{whole}(\.[0-9]{{0,{scale}}}0*)?$"))
    if _has_point(texts):
        texts = _replaced(texts, r"\.0*$|(\.[0-9]*[1-9])0+$", r"\1")
    return texts.cast(type) if type.scale >= 0 else _as_number(texts.cast(pa.decimal256(76, 0)), type)


def _floats_of(texts: Any) -> Array:
    """Read floats. A fraction may be rounded, but a long whole number may be an id and must be exact."""
    texts = _only(texts, _matches(texts, r"^-?((0|[1-9][0-9]*)(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?|(?i:inf|nan))$"))
    floats = texts.cast(FLOAT64)
    is_long = _matches(texts, f"^-?[0-9]{{{_EXACT_FLOAT_DIGITS + 1},}}$")
    if not is_long.true_count:
        return floats  # type: ignore[no-any-return]
    return null_unless(floats, _call("or", _call("invert", is_long), _are_spelled_by(floats, texts)))


def _are_spelled_by(floats: Any, texts: Array) -> Any:
    """Return whether the shortest text of each float has the same digits as the text from which it was read."""
    return _call(
        "equal", *(_replaced(each, r"e.*$|^[-0.]+|[0.]+(e.*)?$|\.", "") for each in (floats.cast(TEXT), texts))
    )


def _times_of(texts: Array, type: Any) -> Array:
    unit, zoned = getattr(type, "unit", "s"), is_zoned(type)
    ticks, kinds = parse_text(texts, Spelling(), unit)
    if (kinds == (ZONELESS if zoned else INSTANT)).any():
        raise pa.ArrowInvalid("times with a zone cannot be compared with times that have none")
    # The parser drops the digits that are finer than the unit.
    is_finer = is_true(_matches(texts, rf":[0-9]{{2}}[.,][0-9]{{{3 * ('s', 'ms', 'us', 'ns').index(unit)}}}0*[1-9]"))
    times = Ticks(ticks, (kinds == (INSTANT if zoned else ZONELESS)) & ~is_finer).to_arrow()
    return keys_as(times.view(timestamp_type(unit, getattr(type, "tz", None))), type)


def _as_number(keys: Any, type: Any) -> Array:
    own = keys.type
    if pa.types.is_decimal(own) and pa.types.is_floating(type):
        # Arrow's own cast does not always give the nearest float.
        texts: Any = _decimal_texts(keys)
        floats = texts.cast(FLOAT64)
        if own.precision > _EXACT_FLOAT_DIGITS:
            floats = null_unless(floats, _are_spelled_by(floats, texts))
        return keys_as(floats, type)
    if pa.types.is_decimal(type) and _holds_every_decimal_of(type, as_decimal(own)):
        return keys.cast(as_decimal(own)).cast(type)  # type: ignore[no-any-return]
    if type == FLOAT64 or (pa.types.is_integer(own) and pa.types.is_integer(type)):
        with suppress(pa.ArrowException):  # Usually every value fits, which Arrow checks far more quickly.
            return keys.cast(type)  # type: ignore[no-any-return]
    if pa.types.is_decimal(type) and not pa.types.is_floating(own):
        return _decimals_of(_as_text(keys), type) if type.scale >= 0 else _with_exact_casts(keys, type)
    if pa.types.is_float16(own):
        return keys_as(keys.cast(pa.float32()), type)
    return _with_exact_casts(keys_as(keys, FLOAT64) if pa.types.is_float16(type) else keys, type)


def _holds_every_decimal_of(wide: Any, narrow: Any) -> bool:
    if not pa.types.is_decimal(narrow):
        return False
    return bool(wide.scale >= narrow.scale and wide.precision - wide.scale >= narrow.precision - narrow.scale)


def _with_exact_casts(keys: Any, type: Any) -> Array:
    """Keep the values that come back from `type` unchanged, and that did not wrap around on the way."""
    cast = _cut_to(keys, type)
    before, after = (_cut_to(each, FLOAT64).fill_null(0).to_numpy() for each in (keys, cast))
    is_same = is_true(_call("equal", _cut_to(cast, keys.type), keys)) & ((before < 0) == (after < 0))
    for integer, real, floats in ((type, keys.type, before), (keys.type, type, after)):
        if pa.types.is_integer(integer) and pa.types.is_floating(real):
            # The float just past an integer type's range may be clipped to its highest value, which rounds to it.
            is_same = is_same & (floats < 2.0 ** (integer.bit_width - pa.types.is_signed_integer(integer)))
    return null_unless(cast, pa.array(is_same | (np.isnan(before) & np.isnan(after))))


def _cut_to(values: Any, type: Any) -> Any:
    """Cast without checks. Arrow casts integers only to decimals that could hold any integer."""
    if pa.types.is_decimal(type) and pa.types.is_integer(values.type):
        values = values.cast(pa.decimal128(20, 0))
    return values.cast(type, safe=False)


def _has_point(texts: Array) -> bool:
    offsets, letters = text_buffers(texts)
    return bool((letters[offsets[0] :] == ord(".")).any())


def _call(function: str, *arguments: Any, options: Any = None) -> Any:
    return pc.call_function(function, [*arguments], options)


def _matches(texts: Any, pattern: str) -> Any:
    return pc.match_substring_regex(texts, pattern)


def _replaced(texts: Any, pattern: str, replacement: str) -> Array:
    return pc.replace_substring_regex(texts, pattern, replacement)  # type: ignore[no-any-return]


def _only(values: Any, condition: Any) -> Array:
    """Null the other values. Unlike `null_unless`, this leaves nothing under the nulls that could fail a cast."""
    return _call("if_else", condition, values, pa.scalar(None, values.type))  # type: ignore[no-any-return]
