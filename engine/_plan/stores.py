"""The accumulators that a job's aggregates share, and their state as Arrow arrays."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import numbers_of, view_of, words_array
from engine._arrow.types import INT64, Array
from engine._kernels.aggregates.accumulate import Accumulator
from engine._kernels.aggregates.groups import ReadAs
from engine._kernels.base.columns import Column
from engine._plan.values import Values


@dataclass(frozen=True)
class Store:
    """One accumulator. Its state is a few named words or, with `items`, a list of values that each have a word.

    Snapshots hold the names and types of lanes, stores and words: a change to them needs a new format version.
    """

    name: str
    create: Callable[[], Accumulator]
    words: Mapping[str, pa.DataType] = field(default_factory=dict)
    items: Values | None = None
    compact: Callable[[Array], Array] | None = None
    """A function that turns states into smaller ones that mean the same."""
    row_type: np.dtype[Any] | None = None
    """For a user's aggregate, the NumPy record type whose bytes each item holds."""

    @property
    def state_type(self) -> pa.DataType:
        if self.items is None:
            return pa.struct(self.words.items())
        return pa.large_list(pa.struct([("value", self.items.type), ("word", INT64)]))

    def to_state(self, taken: list[Any]) -> Array:
        if self.items is None:
            return pa.StructArray.from_arrays(list(map(words_array, self.words.values(), taken)), list(self.words))
        lengths, words, cells, *_ = taken
        values = self.items.whole_from_cells(cells)
        items = pa.StructArray.from_arrays([values, words_array(INT64, words)], ["value", "word"])
        return pa.LargeListArray.from_arrays(offsets_of(lengths), items)

    def from_state(self, state: Any) -> list[Any]:
        if self.items is None:
            return [numbers_of(words, np.uint64) for words in state.flatten()]
        values, words = state.values.flatten()
        return [numbers_of(state.offsets, np.int64), numbers_of(words, np.int64), Column(self.items.adapt(values))]


def offsets_of(lengths: pa.Buffer) -> Any:
    offsets = np.zeros(lengths.size // 8 + 1, np.int64)
    np.cumsum(view_of(lengths, np.int64), out=offsets[1:])
    return offsets


@dataclass
class LanePlan:
    """One way to read some columns, and the accumulators that it feeds."""

    name: str
    columns: tuple[str, ...]
    read_as: ReadAs
    convert: Callable[..., Any] | None = None
    """A function from the columns and their rows' ticks to what the kernels read. A lone column may need none."""
    partner: int = -1
    """The position of another lane, whose column the accumulators read too."""
    stores: list[Store] = field(default_factory=list)


def own_prefix(aggregate: str) -> str:
    return f"for {aggregate!r}: "


class Lanes:
    """Collects the lanes of a job, so that `sum(x)` and `mean(x)` keep one sum."""

    def __init__(self) -> None:
        self.all: list[LanePlan] = []
        self._positions: dict[str, int] = {}
        self._prefix = ""

    def apart(self, aggregate: str) -> "Lanes":
        """Return a view whose lanes are shared with no others, for an added aggregate that has missed earlier rows."""
        view = copy.copy(self)
        view._prefix = own_prefix(aggregate)
        return view

    def place(self, lane: LanePlan, store: Store | None = None) -> tuple[int, int]:
        """Add a lane and a store, unless ones with their names exist.

        Return the lane's position and the store's in it.
        """
        lane = replace(lane, name=self._prefix + lane.name)
        position = self._positions.setdefault(lane.name, len(self.all))
        if position == len(self.all):
            self.all.append(lane)
        if store is None:
            return position, 0
        stores = self.all[position].stores
        names = [each.name for each in stores]
        if store.name not in names:
            stores.append(store)
        return position, [*names, store.name].index(store.name)
