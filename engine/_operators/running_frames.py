"""Computes the calls whose frame is all of a key's rows so far. Their state is the accumulators of a window."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import buffer_of, int64_array, numbers_of, words_array
from engine._arrow.types import FLOAT64, INT64, UINT64, Array
from engine._graph import contract
from engine._kernels.aggregates.groups import Groups, Lane, ReadAs
from engine._kernels.base.columns import Column
from engine._kernels.rolling.running import Running, RunningIncrease, RunningQuantile
from engine._operators.frames import Call, FramePlan, FrameState, Keying, OrderedRows, Results, finished
from engine._plan.measures import Measure, MeasurePlanner, Present, Sketches, finish_of, lane_of
from engine._plan.stores import Lanes, Store
from engine._plan.values import Values
from engine._plan.widened_stores import Accumulated, widened_state, widened_values
from engine._spec import aggregates as kinds
from engine._spec.rolling import Frame

_INCREASE_WORDS = dict.fromkeys(("low", "high", "last", "has_readings"), UINT64)


class RunningFrame(FramePlan):
    def __init__(self, frame: Frame, calls: Sequence[Call], keying: Keying, sketches: Sketches) -> None:
        super().__init__(frame, calls, keying)
        names, self._lanes = self.saved_names, Lanes()
        sketches = sketches._replace(hashed_as_integers=[names.get(each, "") for each in sketches.hashed_as_integers])
        self._planner = MeasurePlanner(self._lanes, sketches, is_changelog=False)
        self.measures, self.lanes = list(map(self._measure, calls)), self._lanes.all

    def _measure(self, call: Call) -> Measure:
        """Plan a call as a window would, but with accumulators that can give a result for every row cheaply."""
        aggregate, columns = call.aggregate, [(self.saved_names[name], values) for name, values in call.arguments]
        if isinstance(aggregate, kinds.Increase):
            return self._increase(call, *columns[0])
        measure = self._planner.plan(aggregate, columns)
        if isinstance(aggregate, kinds.ApproxQuantile | kinds.ApproxPercentile):
            assert measure.lane is not None and measure.store is not None
            stores = self._lanes.all[measure.lane].stores
            stores[measure.store] = replace(stores[measure.store], create=partial(RunningQuantile, aggregate.q))
        return measure

    def _increase(self, call: Call, column: str, values: Values) -> Measure:
        """Plan an increase. Its first words are those of a sum of the call's type."""
        totals, lane = Values(call.type), lane_of(column, ReadAs.REALS if values.decimal else ReadAs.WORDS)
        if values.decimal:
            lane.convert = lambda array, times: array.cast(FLOAT64)
        store = Store("increase", partial(RunningIncrease, totals.real, values.signed), _INCREASE_WORDS)
        finish = finish_of(kinds.Sum(column), [(column, totals)])
        return Measure(call.type, finish, *self._lanes.place(lane, store))

    def state(self) -> "RunningState":
        return RunningState(self)

    def widened_values(self, rows: pa.RecordBatch, earlier: Self) -> dict[str, Array]:
        # A lane that no call has named before reads a column that has had no value.
        columns = {"rows": rows["rows"]} | {f"{lane.name} nulls": rows["rows"] for lane in self.lanes}
        factor = earlier.keying.tick // self.keying.tick
        for call, measure, old_call, old in zip(
            self.calls, self.measures, earlier.calls, earlier.measures, strict=True
        ):
            if measure.lane is None or old.lane is None:
                continue
            lane, old_lane = self.lanes[measure.lane], earlier.lanes[old.lane]
            columns[f"{lane.name} nulls"] = nulls = rows[f"{old_lane.name} nulls"]
            if measure.store is None or old.store is None:
                continue
            store, old_store = lane.stores[measure.store], old_lane.stores[old.store]
            state = rows[f"{old_lane.name} {old_store.name}"]
            if isinstance(call.aggregate, kinds.Increase):
                state = _widened_increase(state, Values(old_call.type), Values(call.type))
            else:
                present = numbers_of(nulls, np.uint64) != numbers_of(rows["rows"], np.uint64)
                before = Accumulated(old_store, [each.values for each in old_call.arguments])
                after = Accumulated(store, [each.values for each in call.arguments])
                state = widened_state(state, present, before, after, factor)
            columns[f"{lane.name} {store.name}"] = state
        return columns


def _widened_increase(state: Array, old: Values, new: Values) -> Array:
    """Convert the total and the last reading, which both fit the type of the result."""
    if old.type == new.type or pa.types.is_null(old.type):
        return state
    low, _, last, has_readings = state.flatten()  # type: ignore[attr-defined]
    low, last = (widened_values(each.view(old.stored), new, may_round=True).view(INT64) for each in (low, last))
    high = int64_array(numbers_of(low, np.int64) >> 63 if new.signed else np.zeros(len(low), np.int64))
    words = [each.view(UINT64) for each in (low, high, last, has_readings)]
    return pa.StructArray.from_arrays(words, list(_INCREASE_WORDS))


class RunningState(FrameState):
    def __init__(self, plan: RunningFrame) -> None:
        lanes = [Lane(each.read_as, [store.create() for store in each.stores], each.partner) for each in plan.lanes]
        self._plan = plan
        self._kernel = Running(plan.keying.sizes, Groups([], lanes), plan.frame.closed == "left", plan.keying.patience)

    def results(self, rows: OrderedRows) -> Iterator[Results]:
        plan, times = self._plan, int64_array(rows.times)
        arguments = {saved: rows.arguments[name] for name, saved in plan.saved_names.items()}
        columns = (
            lane.convert(*map(arguments.get, lane.columns), times) if lane.convert else arguments[lane.columns[0]]
            for lane in plan.lanes
        )
        self._kernel.begin(rows.keys, rows.times, tuple(map(Column, columns)))
        while self._kernel.advance(contract.OUTPUT_BYTES):
            yield self._take()
        self._kernel.end()

    def _take(self) -> Results:
        (rows, lanes), results = self._kernel.take(), {}
        # A frame that leaves out its own row may be empty, and null counts make `Present` look for that.
        none = buffer_of(np.zeros(rows.size // 8, np.int64)) if self._plan.frame.closed == "left" else None
        present = [Present(rows, none if nulls is None else nulls) for nulls, _ in lanes]
        for call, measure in zip(self._plan.calls, self._plan.measures, strict=True):
            if measure.lane is None:
                results[call.name] = finished(call, measure.finish, [], Present(rows, None))
            else:
                taken = [] if measure.store is None else lanes[measure.lane][1][measure.store]
                results[call.name] = finished(call, measure.finish, taken, present[measure.lane])
        return results

    def forget(self, now: int) -> None:
        self._kernel.forget(now)

    @property
    def state_bytes(self) -> int:
        return self._kernel.state_bytes

    def dump(self, now: int) -> pa.RecordBatch:
        self._kernel.forget(now, at_once=True)
        (keys, times), (rows, lanes) = self._kernel.dump(), self._kernel.take()
        columns, none = {"rows": words_array(UINT64, rows)}, buffer_of(np.zeros(len(times), np.uint64))
        for lane, (nulls, taken) in zip(self._plan.lanes, lanes, strict=True):
            columns[f"{lane.name} nulls"] = words_array(UINT64, none if nulls is None else nulls)
            for store, each in zip(lane.stores, taken, strict=True):
                columns[f"{lane.name} {store.name}"] = store.to_state(each)
        return self._plan.dumped(keys, times, columns)

    def load(self, rows: pa.RecordBatch) -> None:
        lanes = []
        for lane in self._plan.lanes:
            nulls = numbers_of(rows[f"{lane.name} nulls"], np.uint64)
            stores = [store.from_state(rows[f"{lane.name} {store.name}"]) for store in lane.stores]
            lanes.append((nulls if nulls.any() else None, stores))
        self._kernel.load(*self._plan.keys_and_times(rows), (numbers_of(rows["rows"], np.uint64), lanes))
