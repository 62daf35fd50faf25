"""Decides when two keys of different types are equal. Joins and lookups share these rules."""

from typing import Any

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.layouts import laid_out, plain_type
from engine._arrow.rows import plain
from engine._arrow.types import FLOAT64, Array, is_bytes, is_number, is_text, logical_type
from engine._plan.key_values import (
    BYTES,
    TEXT,
    UUID_BYTES,
    in_one_spelling,
    is_binary,
    is_zoned,
    keys_as,
    with_uuids_as_bytes,
    without_zero_fraction,
)
from engine._plan.values import Values
from engine._sources.schemas import widen
from engine._spec.time_comparisons import is_moment


class IncomparableError(Exception):
    """No value of one key column could equal a value of the other."""


class KeyMatch:
    """Compares the values of two key columns.

    Text that meets another type is read as that type. Text that meets text is compared as it is, unless it is
    `guessed`: a key in CSV or JSON is a number or text only by the look of its neighbours, so `7.0` stands for `7`.

    With `in_first`, keys are compared in the first type where that loses nothing, so that only the second column is
    converted. Raises IncomparableError.
    """

    def __init__(self, first: pa.DataType, second: pa.DataType, *, guessed: bool, in_first: bool = False) -> None:
        first, second = logical_type(first), logical_type(second)
        self.type = _common_type(first, second)
        """The type that holds both columns.

        If it is a float or text, `widened` shows the values that it cannot hold.
        """
        both = [_storage(each) for each in (first, second)]
        has_text = any(map(is_text, both))
        other = both[1] if is_text(both[0]) else both[0]
        self.strips_fractions = guessed and all(map(is_text, both))
        self._finds_uuids = has_text and is_bytes(other)
        self._reads_floats = any(map(pa.types.is_floating, both)) and (has_text or any(map(pa.types.is_decimal, both)))
        self._spelled_as = None
        if has_text and not in_first and (is_number(other) or pa.types.is_boolean(other)):
            # The other column may yet widen to text, so a key that spells no value of its type must stay a key.
            self.compared, self._spelled_as = TEXT, FLOAT64 if self._reads_floats else other
        elif self._reads_floats:
            self.compared = FLOAT64
        elif self._finds_uuids:
            self.compared = BYTES
        elif has_text and pa.null() not in both and not is_text(other):
            self.compared = other
        else:
            self.compared = both[0] if in_first and pa.null() not in both else _storage(self.type)
        self.values = Values(self.compared)

    def widened(self, keys: Array) -> Array:
        """Return keys of either column in the plain layout of `type`, with a null for each that it cannot hold."""
        type = plain_type(self.type)
        if keys.type == type:
            return keys
        keys = _unwrapped(keys)
        return laid_out(keys_as(keys if is_text(type) else self._as_written(keys), _storage(type)), type)

    def comparable(self, keys: Array, *, exact: bool = False) -> Array:
        """Return keys of either column, or of `type`, as the kernels compare them. One that can equal nothing is null.

        With `exact`, guessed text stays as it is. Raises ArrowException for text that is a time of the other kind.
        """
        is_respelled = self._finds_uuids or self._spelled_as is not None or (self.strips_fractions and not exact)
        if not is_respelled and self.values.reads_in_place(keys.type):
            return keys
        if isinstance(keys, pa.DictionaryArray) and len(keys.dictionary) <= len(keys):
            entries = self.comparable(dictionary := keys.dictionary, exact=exact)
            return keys if entries is dictionary else plain(entries).take(keys.indices)
        keys = _unwrapped(keys)
        if pa.types.is_null(keys.type):
            return nulls_of(len(keys), self.values.stored)
        if self._spelled_as is not None:
            return in_one_spelling(keys_as(keys, TEXT), self._spelled_as)
        if is_respelled:
            return with_uuids_as_bytes(keys) if self._finds_uuids else without_zero_fraction(keys)
        return self.values.adapt(keys_as(self._as_written(keys), self.compared))

    def _as_written(self, keys: Array) -> Array:
        """Widen a narrow float by its shortest text, to 0.1 and not 0.10000000149, if it meets text or decimals."""
        if self._reads_floats and pa.types.is_floating(keys.type) and keys.type != FLOAT64:
            return keys.cast(pa.float32()).cast(TEXT).cast(FLOAT64)
        return keys


def _storage(type: pa.DataType) -> Any:
    type = plain_type(type)
    return type.storage_type if isinstance(type, pa.BaseExtensionType) else type


def _unwrapped(keys: Array) -> Array:
    keys = plain(keys)
    return keys.storage if isinstance(keys, pa.ExtensionArray) else keys


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second or pa.null() in (first, second):
        return second if first == pa.null() else first
    both = [_storage(first), _storage(second)]
    if any(map(is_text, both)):
        text, other = both if is_text(both[0]) else reversed(both)
        if is_text(other):
            return TEXT  # type: ignore[no-any-return]
        if is_number(other) or is_binary(other) or is_moment(other) or pa.types.is_boolean(other):
            return next((each for each in (first, second) if is_text(each)), text)
    elif all(map(is_binary, both)):
        return first if both == [UUID_BYTES, UUID_BYTES] else widen(*both) or BYTES
    elif (wider := _wider(*both)) is not None:
        return wider
    raise IncomparableError


def _wider(first: Any, second: Any) -> pa.DataType | None:
    both = first, second
    if all(map(is_number, both)) and any(map(pa.types.is_floating, both)):
        return FLOAT64
    if all(map(pa.types.is_integer, both)) and pa.uint64() in both and any(map(pa.types.is_signed_integer, both)):
        return pa.decimal128(20, 0)
    if all(map(is_moment, both)):
        if is_zoned(first) != is_zoned(second):
            return None
        if pa.types.is_date(first) != pa.types.is_date(second):
            return second if pa.types.is_date(first) else first  # type: ignore[no-any-return]
    elif is_number(first) != is_number(second) or pa.types.is_temporal(first) != pa.types.is_temporal(second):
        return None
    return widen(first, second)
