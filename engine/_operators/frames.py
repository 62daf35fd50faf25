"""What the two kinds of frames of `rolling` share. All the calls with one frame are computed together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, nulls_of, numbers_of
from engine._arrow.types import Array
from engine._errors import StateError
from engine._graph.tables import StateTable
from engine._kernels.base.columns import Column
from engine._plan.measures import Finish, Present, SumOverflow
from engine._plan.timing import END
from engine._plan.values import Values, Written
from engine._plan.widened_stores import in_finer_ticks
from engine._run.widening import widened_keys
from engine._spec.aggregates import Aggregate
from engine._spec.quantities import Duration
from engine._spec.rolling import Frame


class Argument(NamedTuple):
    """A column that a call takes, by its name among the rows with their computed columns."""

    name: str
    values: Values


class Call(NamedTuple):
    name: str
    aggregate: Aggregate
    arguments: Sequence[Argument]
    type: pa.DataType


class Keying(NamedTuple):
    """The settings that all the frames of a step share."""

    keys: Sequence[Values]
    tick: int
    """The nanoseconds in a tick."""
    forget_after: Duration | None

    @property
    def sizes(self) -> list[int]:
        return [each.size for each in self.keys]

    @property
    def patience(self) -> int:
        """The longest gap, in ticks, after which a key does not start afresh."""
        return END if self.forget_after is None else min(self.forget_after.nanos // self.tick, END - 1)


class OrderedRows(NamedTuple):
    """Rows in order of time, as the frames' kernels take them."""

    keys: tuple[Column, ...]
    times: Int64s
    arguments: Mapping[str, Array]


Results: TypeAlias = dict[str, Array]
"""Each call's results for some consecutive rows, by the call's name."""


class FramePlan(ABC):
    """The calls that have one frame, fitted to their types. Its state is one table of keys, times and other columns."""

    def __init__(self, frame: Frame, calls: Sequence[Call], keying: Keying) -> None:
        self.frame, self.calls, self.keying = frame, calls, keying
        self.saved_keys = [each.as_saved() for each in keying.keys]
        arguments = {each.name: each for call in calls for each in call.arguments}
        self.saved_names = {name: f"value{number}" for number, name in enumerate(arguments)}
        """The name of each argument in the state, which does not depend on how it is spelled."""

    @abstractmethod
    def state(self) -> "FrameState":
        """Return a state that has no keys."""

    @abstractmethod
    def widened_values(self, rows: pa.RecordBatch, earlier: Self) -> dict[str, Array]:
        """Convert the columns of dumped state that follow the key and the time."""

    @cached_property
    def table(self) -> StateTable:
        schema = self.state().dump(END).schema
        return StateTable(schema, set(schema.names) - {"time"})

    def converted(self, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        keys = map(widened_keys, rows.columns, earlier.keying.keys, self.keying.keys)
        times = in_finer_ticks(numbers_of(rows["time"], np.int64), earlier.keying.tick // self.keying.tick)
        values = self.widened_values(rows, earlier)
        columns = [*keys, int64_array(times), *(values[name] for name in self.table.schema.names if name in values)]
        return pa.RecordBatch.from_arrays(columns, schema=self.table.schema)

    def dumped(self, keys: Sequence[Written], times: Int64s, others: Mapping[str, Array]) -> pa.RecordBatch:
        columns = {f"key{n}": each.whole_from_cells(keys[n]) for n, each in enumerate(self.saved_keys)}
        return pa.record_batch({**columns, "time": int64_array(times), **others})

    def keys_and_times(self, dumped: pa.RecordBatch) -> tuple[tuple[Column, ...], Int64s]:
        return tuple(map(Column, dumped.columns[: len(self.saved_keys)])), numbers_of(dumped["time"], np.int64)


class FrameState(ABC):
    """The state of one `FramePlan` for the keys of a shard."""

    @abstractmethod
    def results(self, rows: OrderedRows) -> Iterator[Results]:
        """Take rows, and yield their results in parts of a bounded size."""

    @abstractmethod
    def forget(self, now: int) -> None:
        """Free, sooner or later, what cannot matter to the rows from this time on."""

    @property
    @abstractmethod
    def state_bytes(self) -> int: ...

    @abstractmethod
    def dump(self, now: int) -> pa.RecordBatch:
        """Return what can matter to the rows from this time on."""

    @abstractmethod
    def load(self, rows: pa.RecordBatch) -> None: ...


def finished(call: Call, finish: Finish, taken: list[object], present: Present) -> Array:
    """Turn the output of a kernel into a call's results."""
    try:
        results = finish(taken, present)
    except SumOverflow:
        raise StateError(
            f"The sum of {call.name} does not fit in {call.type}. Cast the column to a wider decimal, or multiply it "
            "by 1.0 to sum floats."
        ) from None
    if results.type != call.type:  # The type of the call depends on that of a column which has had no value.
        return nulls_of(len(results), call.type)
    return results.combine_chunks() if isinstance(results, pa.ChunkedArray) else results
