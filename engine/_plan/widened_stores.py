"""Converts the saved state of an accumulator to wider types of its columns, and to finer ticks.

docs/reference/formats.md lists the stores. Every conversion gives the state that the wider plan would have reached
by itself.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, buffer_of, int64_array, nulls_of, numbers_of, words_array
from engine._arrow.rows import with_large_offsets
from engine._arrow.types import FLOAT64, INT64, UINT64, Array
from engine._plan.stores import Store
from engine._plan.timing import END, UNSET
from engine._plan.values import TEXT, Values
from engine._sources.schemas import cast_column
from engine._times.ticks import DIGITS

_ALL_BITS, _SIGN = 2**64 - 1, 2**63
_WIDEST_SUM = 76


class NotConvertible(Exception):
    """The saved state cannot be expressed in the wider types."""


class Accumulated(NamedTuple):
    """A store, with the types of the columns that its aggregate takes."""

    store: Store
    columns: Sequence[Values]


def in_finer_ticks(times: Int64s, factor: int) -> Int64s:
    """Multiply times. The two that lie below and above every time stay as they are."""
    if factor == 1:
        return times
    is_real = (times != UNSET) & (times != END)
    if (np.abs(times[is_real]) > (END - 1) // factor).any():
        raise NotConvertible("a time lies outside the range of the finer unit")
    return np.where(is_real, times * factor, times)


def widened_values(array: Array, new: Values, *, may_round: bool = False) -> Array:
    """Convert values to the layout in which the kernels keep `new`. Only with `may_round` can digits be lost."""
    if pa.types.is_null(array.type):
        return new.adapt(nulls_of(len(array), new.type))
    try:
        if may_round and new.real:
            array = array.cast(new.type, safe=False)
        return new.adapt(cast_column(array, new.type))
    except pa.ArrowException as error:
        raise NotConvertible(str(error)) from None


def empty_state(store: Store, count: int) -> Array:
    """Return the state of windows that have had no value."""
    if store.items is not None:
        return _lists(np.zeros(count + 1, np.int64), nulls_of(0, store.items.type), np.empty(0, np.int64))
    words = (np.full(count, _empty_word(store, name), np.uint64) for name in store.words)
    return _words(store, list(words))


def _empty_word(store: Store, word: str) -> int:
    """Return the bits of a word that any value replaces: the highest for `min` and `first`, and else the lowest."""
    keeps_lowest = store.name in ("min", "first")
    if word != ("time" if "time" in store.words else "value"):
        return 0
    if store.words[word] == UINT64:
        return _ALL_BITS if keeps_lowest else 0
    if keeps_lowest:
        return _SIGN - 1
    return _ALL_BITS if store.words[word] == FLOAT64 else _SIGN


def widened_state(state: Any, present: NDArray[np.bool_], old: Accumulated, new: Accumulated, factor: int) -> Array:
    """Convert a store's state. `present` tells the windows that have had a value, and ticks get `factor` finer."""
    if not present.any():
        return empty_state(new.store, len(state))
    kind = new.store.name.removesuffix(" to merge")
    is_same = [each.type for each in old.columns] == [each.type for each in new.columns]
    if is_same and factor == 1:
        return state  # type: ignore[no-any-return]
    if new.store.row_type is not None:
        return _own_states(state, old.store, new.store, factor)
    if not new.columns:  # The latest event time of each window.
        return _words(new.store, [in_finer_ticks(numbers_of(state.field(0), np.int64), factor)])
    if len(new.columns) == 2 or kind.startswith("top "):
        return _chosen_rows(state, old.columns, new.columns, factor)
    (before,), (after,) = old.columns, new.columns
    if kind == "sum":
        return state if is_same else _sums(state, before, new.store, after)
    if kind in ("min", "max", "first", "last"):
        return _one_value(state, present, old.store, before, new.store, after, factor)
    if kind in ("list", "set"):
        assert new.store.items is not None
        items = new.store.items

        def convert(values: Array) -> Array:
            return widened_values(widened_values(values, after, may_round=True), items)

        return _with_items(state, convert, factor if kind == "list" else 1)
    # The other stores hold floats or hashes. A time's float counts its ticks, and a hash is that of the value's bytes.
    counts_ticks = pa.types.is_temporal(before.type) or (before.decimal and kind == "hashes")
    if counts_ticks and (_digits(before), before.size) != (_digits(after), after.size):
        raise NotConvertible(f"it counts in the units of {before.type}")
    return state  # type: ignore[no-any-return]


def _digits(values: Values) -> int:
    """Return the number of decimal places by which the integers of a type are scaled."""
    return int(values.stored.scale) if values.decimal else DIGITS.get(getattr(values.stored, "unit", "s"), 0)


def _words(store: Store, words: Sequence[NDArray[Any]]) -> Array:
    types = store.words.values()
    arrays = [words_array(type, buffer_of(np.ascontiguousarray(each))) for type, each in zip(types, words, strict=True)]
    return pa.StructArray.from_arrays(arrays, list(store.words))


def _lists(offsets: Int64s, values: Array, words: Int64s) -> Array:
    items = pa.StructArray.from_arrays([values, int64_array(words)], ["value", "word"])
    return pa.LargeListArray.from_arrays(int64_array(offsets), items)  # type: ignore[call-overload, no-any-return]


def _with_items(state: Any, convert: Callable[[Array], Array], factor: int) -> Array:
    offsets = numbers_of(state.offsets, np.int64)
    values, words = state.flatten().flatten()
    return _lists(offsets - offsets[0], convert(values), in_finer_ticks(numbers_of(words, np.int64), factor))


def _sums(state: Any, before: Values, store: Store, after: Values) -> Array:
    if before.real:
        return state  # type: ignore[no-any-return]
    words = [numbers_of(each, np.uint64) for each in state.flatten()][:4]
    exact = pa.Array.from_buffers(
        pa.decimal256(_WIDEST_SUM, _digits(before)), len(state), [None, buffer_of(_sign_extended(words, 4))]
    )
    if after.real:
        return _words(store, [numbers_of(exact.cast(FLOAT64), np.uint64)])
    rescaled = widened_values(exact, Values(pa.decimal256(_WIDEST_SUM, _digits(after))))
    words = list(np.frombuffer(rescaled.buffers()[1], np.uint64, 4 * len(state)).reshape(-1, 4).T)  # type: ignore[call-overload]
    return _words(store, list(_sign_extended(words, 5).T)[: len(store.words)])


def _sign_extended(words: Sequence[NDArray[np.uint64]], count: int) -> NDArray[np.uint64]:
    """Return two's complement numbers as rows of `count` words, lowest first."""
    signs = (words[-1].view(np.int64) >> 63).view(np.uint64)
    return np.column_stack([*words, *[signs] * (count - len(words))])


def _one_value(
    state: Any, present: NDArray[np.bool_], old: Store, before: Values, new: Store, after: Values, factor: int
) -> Array:
    """Convert the state of `min`, `max`, `first` or `last`, which is words for numbers and a list for the rest."""
    if old.items is None:
        words = numbers_of(state.field("value"), np.uint64)[present]
        values = before.from_words(buffer_of(words), None)
        times = numbers_of(state.field("time"), np.int64)[present] if "time" in old.words else words.view(np.int64) * 0
    else:
        present = np.diff(numbers_of(state.offsets, np.int64)) > 0
        values, saved_times = state.flatten().flatten()
        times = numbers_of(saved_times, np.int64)
    values, times = widened_values(values, after, may_round=True), in_finer_ticks(times, factor)
    if new.items is not None:
        return _lists(np.append(0, np.cumsum(present)), widened_values(values, new.items), times)
    found = {"value": _as_words(values, after), "time": times.view(np.uint64)}
    columns = [np.full(len(state), _empty_word(new, name), np.uint64) for name in new.words]
    for name, column in zip(new.words, columns, strict=True):
        column[present] = found[name]
    return _words(new, columns)


def _as_words(values: Array, type: Values) -> NDArray[np.uint64]:
    if pa.types.is_temporal(values.type):
        values = values.view(INT64 if values.type.bit_width == 64 else pa.int32())
    return numbers_of(values.cast(FLOAT64 if type.real else INT64 if type.signed else UINT64), np.uint64)


def _chosen_rows(state: Any, before: Sequence[Values], after: Sequence[Values], factor: int) -> Array:
    """Convert the state of `min_by`, `max_by` or `top_k`, whose items are the bytes of `by` and then of the value.

    The last column is `by`, and the first is the value. They are one column in a `top_k` without `by`.
    """

    def convert(items: Array) -> Array:
        count = len(items) // 2
        halves = []
        for start, column in enumerate((-1, 0)):
            values = _from_bytes(items.take(int64_array(np.arange(start, len(items), 2))), before[column])
            halves.append(_as_bytes(widened_values(values, after[column], may_round=True), after[column]))
        return pa.concat_arrays(halves).take(int64_array(np.arange(2 * count).reshape(2, count).T.ravel()))

    return _with_items(state, convert, factor)


def _from_bytes(items: Array, type: Values) -> Array:
    if type.size == TEXT:
        return items.view(with_large_offsets(nulls_of(0, type.stored)).type)
    fixed: Any = items.cast(pa.binary(type.size))
    if type.word:
        return type.from_words(buffer_of(numbers_of(fixed, np.uint64)), None)
    return fixed.view(type.stored)  # type: ignore[no-any-return]


def _as_bytes(values: Array, type: Values) -> Array:
    if type.size == TEXT:
        return with_large_offsets(values).view(pa.large_binary())
    fixed = int64_array(_as_words(values, type).view(np.int64)) if type.word else values
    return fixed.view(pa.binary(type.size)).cast(pa.large_binary())


def _own_states(state: Any, old: Store, new: Store, factor: int) -> Array:
    """Convert the states of a user's aggregate, whose arrays follow the types that `lift` was given."""
    before, after = old.row_type, new.row_type
    assert before is not None and after is not None

    def convert(packed: Array) -> Array:
        rows = np.frombuffer(packed.buffers()[1], before, len(packed), packed.offset * before.itemsize)  # type: ignore[call-overload]
        converted = np.empty(len(rows), after)
        try:
            for name in after.names or ():
                np.copyto(converted[name], rows[name], casting="safe")
        except (TypeError, ValueError) as error:
            raise NotConvertible(f"the arrays that lift gives are now of other kinds: {error}") from None
        return pa.Array.from_buffers(pa.binary(after.itemsize), len(rows), [None, buffer_of(converted.view(np.uint8))])

    return _with_items(state, convert, factor)
