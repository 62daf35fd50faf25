"""Plans users' own aggregates.

The kernels keep a window's states as a list of packed rows, and Python combines them.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import bitmap_of, buffer_of, int64_array, nulls_of, numbers_of, validity
from engine._arrow.rows import plain
from engine._arrow.types import Array
from engine._errors import InputError, JobError
from engine._kernels.aggregates.bags import Collection
from engine._kernels.aggregates.groups import ReadAs
from engine._plan.measures import Measure, Present
from engine._plan.stores import LanePlan, Lanes, Store, offsets_of
from engine._plan.values import TEXT, Values
from engine._spec.aggregates import Aggregate, arguments_of

States: TypeAlias = tuple[NDArray[Any], ...]


def plan_custom(
    name: str, aggregate: Aggregate, columns: Sequence[tuple[str, Values]], unit: str, lanes: Lanes
) -> Measure:
    for argument, (_, values) in zip(arguments_of(aggregate), columns, strict=True):
        if not values.supported:
            raise InputError(
                f"The aggregate {name!r} takes numbers, strings and times, but the column {argument!r} has the "
                f"type {values.type}. Name another column, or a field of this one."
            )
    custom = _Custom(aggregate, [values for _, values in columns], unit)
    size = custom.packed.byte_width
    lane = LanePlan(f"states({name})", tuple(column for column, _ in columns), ReadAs.CELLS, custom.lift)
    store = Store("list", partial(Collection, size), {}, Values(custom.packed), custom.compact, custom.row_type)
    return Measure(custom.type, custom.finish, *lanes.place(lane, store))


def _sample(values: Values) -> Array:
    if values.size == TEXT:
        return pa.array(["1"]).cast(values.stored)
    if values.real or values.stored == pa.bool_():
        return pa.array([1]).cast(values.stored)
    one = buffer_of((1).to_bytes(values.stored.byte_width, "little"))
    return pa.Array.from_buffers(values.stored, 1, [None, one])


def _as_numpy(array: Array) -> NDArray[Any]:
    numbers: NDArray[Any] = plain(array).to_numpy(zero_copy_only=False)
    return numbers


class _Custom:
    def __init__(self, aggregate: Aggregate, columns: Sequence[Values], unit: str) -> None:
        self._aggregate, self._name, self._time_type = aggregate, type(aggregate).__name__, f"datetime64[{unit}]"
        with np.errstate(all="ignore"):
            states = self._lift(map(_sample, columns), np.zeros(1, np.int64))
            if not (isinstance(states, tuple) and states and all(map(_is_state_part, states))):
                raise JobError(
                    f"{self._name}.lift must return a tuple of NumPy arrays of numbers, booleans or times, each of "
                    "one or two dimensions. For one array, return (array,)."
                )
            self.row_type = np.dtype([(f"part{n}", part.dtype, part.shape[1:]) for n, part in enumerate(states)])
            self.packed = pa.binary(self.row_type.itemsize)
            combined = self._combine(self._pack(states, 1, "lift"), np.zeros(1, np.intp))
            self.type = self._lower(combined, None).type

    def _pack(self, states: States, count: int, method: str) -> NDArray[Any]:
        rows = np.empty(count, self.row_type)
        try:
            for name, part in zip(self.row_type.names or (), states, strict=True):
                if np.shape(part) != rows[name].shape:
                    raise ValueError(f"an array has the shape {np.shape(part)}, and not {rows[name].shape}")
                np.copyto(rows[name], part, casting="safe")
        except (TypeError, ValueError) as error:
            raise JobError(
                f"{self._name}.{method} must return {count} states, of the types and widths that lift gave for a "
                f"sample value: {error}. Have lift return the types that combine needs."
            ) from None
        return rows

    def _unpack(self, rows: NDArray[Any]) -> States:
        return tuple(np.ascontiguousarray(rows[name]) for name in self.row_type.names or ())

    def _combine(self, rows: NDArray[Any], starts: NDArray[np.intp]) -> NDArray[Any]:
        if not len(starts):
            return rows
        return self._pack(self._aggregate.combine(self._unpack(rows), starts), len(starts), "combine")

    def _lower(self, rows: NDArray[Any], type: pa.DataType | None) -> Array:
        result = self._aggregate.lower(self._unpack(rows))
        result = result if isinstance(result, pa.Array) else pa.array(result)
        if len(result) != len(rows):
            raise JobError(f"{self._name}.lower returned {len(result)} results for {len(rows)} states.")
        return result if type is None else result.cast(type)

    def _lift(self, columns: Iterable[Array], times: NDArray[np.int64]) -> States:
        values = tuple(map(_as_numpy, columns))
        is_lone = isinstance(self._aggregate.column, str)
        return self._aggregate.lift(values[0] if is_lone else values, times.view(self._time_type))

    def lift(self, *columns_and_ticks: Array) -> Array:
        *columns, ticks = map(plain, columns_and_ticks)
        valid = np.logical_and.reduce([validity(each) for each in columns])
        rows = np.zeros(len(ticks), self.row_type)
        if valid.any():
            times = numbers_of(ticks, np.int64)[valid]
            columns = columns if valid.all() else [each.filter(valid) for each in columns]
            rows[valid] = self._pack(self._lift(columns, times), len(times), "lift")
        return self._packed_array(rows, None if valid.all() else bitmap_of(valid))

    def _packed_array(self, rows: NDArray[Any], bitmap: pa.Buffer | None = None) -> Array:
        return pa.Array.from_buffers(self.packed, len(rows), [bitmap, buffer_of(rows.view(np.uint8))])

    def finish(self, taken: list[Any], present: Present) -> Array:
        has_values = present.counts > 0
        if not has_values.any():
            return nulls_of(len(has_values), self.type)
        rows = self._combine(np.frombuffer(taken[2][2], self.row_type), offsets_of(taken[0])[:-1][has_values])
        return self._lower(rows, self.type).take(pa.array(np.cumsum(has_values) - 1, mask=~has_values))

    def compact(self, state: Any) -> Array:
        """Combine each list into one state, in the order of `finish`, so that a withdrawal rounds the same way."""
        packed, words = state.values.flatten()
        offsets, times = numbers_of(state.offsets, np.int64), numbers_of(words, np.int64)
        lengths = np.diff(offsets)
        order = np.lexsort((times, np.repeat(np.arange(len(lengths)), lengths)))
        starts = offsets[:-1][lengths > 0].astype(np.intp)
        rows = self._combine(np.frombuffer(packed.buffers()[1], self.row_type, len(packed))[order], starts)
        items = pa.StructArray.from_arrays(
            [self._packed_array(rows), int64_array(times[order[starts]])], ["value", "word"]
        )
        return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths > 0)), items)  # type: ignore[call-overload, no-any-return]


def _is_state_part(part: object) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "biufcmM" and part.ndim in (1, 2) and part.size > 0
