"""Plans `merge`: one stage hands on the state of a call beside its result, and the next merges those states."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import words_array
from engine._arrow.types import INT64, Array
from engine._kernels.aggregates.accumulate import Accumulator
from engine._kernels.aggregates.bags import BagAccumulator
from engine._kernels.aggregates.groups import ReadAs, SavedStates
from engine._plan.measures import Measure, Present
from engine._plan.stores import LanePlan, Lanes, Store


class Mergeable(NamedTuple):
    """A call of the stage before, with the accumulator whose state it hands on."""

    measure: Measure
    store: Store | None


def mergeable(measure: Measure, lanes: Lanes) -> Mergeable:
    has_store = measure.lane is not None and measure.store is not None
    return Mergeable(measure, lanes.all[measure.lane or 0].stores[measure.store or 0] if has_store else None)


def plan_state(call: Mergeable, lanes: Lanes) -> Measure:
    """Plan a column of the call's count of values and its state. A state that is a list needs a second store."""
    measure, store = call
    position = measure.store
    if store is not None and store.items is not None:
        twin = replace(store, name=f"{store.name} to merge", create=partial(_giving_states, store))
        _, position = lanes.place(lanes.all[measure.lane or 0], twin)
    type = pa.struct([("count", INT64), *([] if store is None else [("state", store.state_type)])])

    def finish(taken: list[Any], present: Present) -> Array:
        parts = [words_array(INT64, present.words), *([] if store is None else [store.to_state(taken)])]
        return pa.StructArray.from_arrays(parts, fields=list(type))

    return Measure(type, finish, measure.lane, position)


def _giving_states(store: Store) -> Accumulator:
    accumulator = store.create()
    assert isinstance(accumulator, BagAccumulator)
    accumulator.gives_states = True
    return accumulator


def plan_merge(call: Mergeable, column: str, lanes: Lanes) -> Measure:
    """Plan a `merge`. Its lane reads a state for each store, because `plan_state` may add a copy of the first."""
    measure, store = call

    def as_saved(states: Any, times: Array) -> SavedStates:
        saved = SavedStates(pc.struct_field(states, "count"))
        saved.states = [each.from_state(states.field("state")) for each in lanes.all[position].stores]
        return saved

    position, stored = lanes.place(LanePlan(f"merged({column})", (column,), ReadAs.STATES, as_saved), store)
    return replace(measure, lane=position, store=None if store is None else stored)
