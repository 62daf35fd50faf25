"""Formats whole columns as text, for the sinks and for the command line."""

import string
from collections.abc import Callable
from datetime import timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import python_values
from engine._arrow.types import Array
from engine._times.ticks import DIGITS, Ticks
from engine._times.zones import offsets_at, zone_info

TEXT = pa.large_string()

_WHOLE = {4: pa.decimal32(9, 0), 8: pa.decimal64(18, 0), 16: pa.decimal128(38, 0), 32: pa.decimal256(76, 0)}
"""The decimal types of scale 0, by their width in bytes."""


def joined(*parts: Array | str, separator: str = "") -> Array:
    values = (pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, separator))
    return pc.binary_join_element_wise(*values)  # type: ignore[return-value, type-var]


def change_where(texts: Array, pattern: str, change: Callable[[str], str]) -> Array:
    """Apply a Python function to the texts that match `pattern`, once for each distinct text."""
    odd = pc.unique(texts.filter(pc.match_substring_regex(texts, pattern)))
    if not len(odd):
        return texts
    changed = pa.array(map(change, python_values(odd)), TEXT)
    return pc.coalesce(changed.take(pc.index_in(texts, odd)), texts)


def timestamp_texts(times: Array, between: str) -> Array:
    """Format times with NumPy and `zoneinfo`, since Arrow needs the system's zone files and wraps years past 32767."""
    coded, type = times.dictionary_encode(), times.type
    ticks, per_second = Ticks.of_integers(coded.dictionary.view(pa.int64())), 10 ** DIGITS[type.unit]
    seconds, fractions = np.divmod(ticks.values, per_second)
    offsets = offsets_at(ticks, zone_info(type.tz), per_second) if type.tz else np.zeros_like(seconds)
    walls = pa.array(np.datetime_as_string((seconds + offsets).view("datetime64[s]")), TEXT)
    digits = pc.utf8_slice_codeunits(pa.array(fractions + per_second).cast(TEXT), 1)
    decimals = pc.utf8_rtrim(joined(".", digits), ".0")
    distinct, picks = np.unique(offsets, return_inverse=True)
    zones = pa.array([_offset_text(each, type.tz) for each in distinct.tolist()], TEXT).take(picks)
    return joined(pc.replace_substring(walls, "T", between), decimals, zones).take(coded.indices)


def _offset_text(seconds: int, zone: str | None) -> str:
    if zone in (None, "UTC"):
        return "Z" if zone else ""
    return timezone(timedelta(seconds=seconds)).tzname(None).removeprefix("UTC") or "+00:00"


def decimal_texts(array: Array) -> Array:
    """Format decimals in fixed notation. Arrow would write zeros and small values with an exponent, as in `0E-10`."""
    type = array.type
    unscaled = pa.Array.from_buffers(_WHOLE[type.byte_width], len(array), array.buffers(), offset=array.offset)
    texts = unscaled.cast(TEXT)
    if type.scale <= 0:
        return pc.replace_substring_regex(texts, "^(-?[1-9][0-9]*)$", r"\1" + "0" * -type.scale)
    digits = pc.utf8_lpad(pc.utf8_ltrim(texts, "-"), type.scale + 1, "0")
    whole, fraction = pc.utf8_slice_codeunits(digits, 0, -type.scale), pc.utf8_slice_codeunits(digits, -type.scale)
    return joined(pc.utf8_rtrim(texts, string.digits), whole, ".", fraction)
