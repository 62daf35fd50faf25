"""The windows of a range of key groups: one operator, its output as a table, and its state as a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, numbers_of, text_array, words_array
from engine._arrow.types import INT64, UINT64
from engine._errors import StateError
from engine._kernels.aggregates.groups import Groups, Lane
from engine._kernels.base.columns import Column
from engine._kernels.windows.operator import Emit, Firing, Operator
from engine._kernels.windows.panes import PaneOperator
from engine._kernels.windows.sessions import SessionOperator
from engine._plan.measures import Present, SumOverflow
from engine._plan.plan import Plan
from engine._plan.values import Values
from engine._spec.windows import Session

_FIRINGS = text_array(*(firing.name.lower() for firing in sorted(Firing)))
_LEAST_ROWS_BETWEEN_COMPACTIONS = 256


class Outcome(NamedTuple):
    """What one shard made of one batch, and its counts after it."""

    windows: pa.Table | None
    late_rows: pa.Buffer | None
    late: int
    unassigned: int
    partly_late: int
    open_windows: int
    state_bytes: int


class Shard:
    def __init__(self, plan: Plan, watermark: int, clock: int, interrupt: Callable[[Any], None] | None = None) -> None:
        job, timing = plan.job, plan.timing
        self._plan = plan
        self._accumulators = [[store.create() for store in lane.stores] for lane in plan.lanes]
        lanes = [Lane(lane.read_as, each) for lane, each in zip(plan.lanes, self._accumulators, strict=True)]
        self._groups = Groups([key.size for key in plan.keys], lanes)
        settings = self._groups, len(plan.keys), Emit[job.emit.upper()], timing.lateness, timing.span(job.early)
        self.operator: Operator
        if isinstance(job.window, Session):
            self.operator = SessionOperator(timing.span(job.window.gap), *settings)
        else:
            self.operator = PaneOperator(timing.grid(), *settings)
        self.operator.start_at(watermark, clock)
        self.operator.interrupt = interrupt
        self._compactable = [
            (store, accumulator)
            for lane, accumulators in zip(plan.lanes, self._accumulators, strict=True)
            for store, accumulator in zip(lane.stores, accumulators, strict=True)
            if store.compact is not None
        ]
        self._rows_since_compaction = 0
        # One array of these types holds any number of keys.
        self._saved_keys = [Values(pa.large_binary()) if key.size < 0 else Values(key.stored) for key in plan.keys]

    @property
    def live(self) -> int:
        return self._groups.live

    def apply(self, batch: _core.Batch | None, steps: Int64s, positions: NDArray[np.int32] | None) -> Outcome:
        operator = self.operator
        _core.apply(operator, batch, steps, positions)
        windows = self._windows() if operator.spooled else None
        if self._compactable:
            self._rows_since_compaction += 0 if batch is None else batch.rows if positions is None else len(positions)
            if self._rows_since_compaction >= max(self.live, _LEAST_ROWS_BETWEEN_COMPACTIONS):
                self._compact()
        return Outcome(
            windows,
            operator.take_late(),
            operator.late,
            operator.unassigned,
            operator.partly_late,
            operator.open_windows,
            operator.state_bytes,
        )

    def _compact(self) -> None:
        self._rows_since_compaction = 0
        for store, accumulator in self._compactable:
            assert store.compact is not None
            state = store.compact(store.to_state(self._groups.states_of(accumulator)))
            self._groups.replace_states(accumulator, store.from_state(state))

    def bytes_by_store(self) -> dict[tuple[int, int], int]:
        return {
            (lane, store): accumulator.state_bytes
            for lane, accumulators in enumerate(self._accumulators)
            for store, accumulator in enumerate(accumulators)
        }

    def _windows(self) -> pa.Table:
        plan, timing = self._plan, self._plan.timing
        _, (starts, ends), (firings, watermarks, clocks, diffs), (keys, rows, lanes) = self.operator.take_output()
        columns = [values.from_cells(key) for values, key in zip(plan.keys, keys, strict=True)]
        columns += timing.bounds(starts), timing.bounds(ends)
        present = [Present(rows, nulls) for nulls, _ in lanes]
        for name, measure in plan.measures.items():
            if measure.lane is None:
                columns.append(words_array(INT64, rows))
                continue
            taken = [] if measure.store is None else lanes[measure.lane][1][measure.store]
            try:
                columns.append(measure.finish(taken, present[measure.lane]))
            except SumOverflow as overflow:
                raise self._overflow(name, columns, overflow.position) from None
        if plan.job.emit != "final":
            columns.append(_FIRINGS.take(words_array(INT64, firings)))
            columns += (timing.timestamps(np.frombuffer(ticks, np.int64)) for ticks in (watermarks, clocks))
        if plan.job.emit == "changelog":
            columns.append(words_array(INT64, diffs).cast(pa.int8()))
        return pa.Table.from_arrays(columns, schema=plan.windows_schema)

    def _overflow(self, name: str, columns: list[pa.Array], position: int) -> StateError:
        job = self._plan.job
        *key, start, end = (column[position] for column in columns[: len(job.key) + 2])
        of_key = f" of the key {', '.join(map(str, key))}" if key else ""
        column = job.aggregates[name].column
        return StateError(
            f"The sum {name!r} does not fit in {self._plan.measures[name].type} in the window [{start}, {end})"
            f"{of_key}. Cast the column to a wider decimal, or sum floats with "
            f"columns={{'x': 'col({column!r}) * 1.0'}}."
        )

    def dump(self) -> pa.RecordBatch:
        """The whole state, a row for each pane, session or window. The shard goes on as it was."""
        count, (starts, ends), (roles, *_), (keys, rows, lanes) = self.operator.dump()
        columns = {f"key{n}": each.from_cells(keys[n]) for n, each in enumerate(self._saved_keys)}
        for name, words in (("start", starts), ("end", ends), ("role", roles)):
            columns[name] = words_array(INT64, words)
        columns["rows"] = words_array(UINT64, rows)
        for lane, (nulls, taken) in zip(self._plan.lanes, lanes, strict=True):
            zeros = pa.py_buffer(np.zeros(count, np.uint64))
            columns[f"{lane.name} nulls"] = words_array(UINT64, zeros if nulls is None else nulls)
            for store, each in zip(lane.stores, taken, strict=True):
                columns[f"{lane.name} {store.name}"] = store.to_state(each)
        return pa.record_batch(columns)

    def load(self, state: pa.RecordBatch) -> None:
        """Merge in rows of a `dump`. Raises ValueError for what no run can have left."""
        if not state.num_rows:
            return
        self._rows_since_compaction += state.num_rows
        lanes = []
        for lane in self._plan.lanes:
            nulls = numbers_of(state[f"{lane.name} nulls"], np.uint64)
            stores = [store.from_state(state[f"{lane.name} {store.name}"]) for store in lane.stores]
            lanes.append((nulls if nulls.any() else None, stores))
        keys = tuple(Column(key) for key in state.columns[: len(self._saved_keys)])
        starts, ends, roles = (numbers_of(state[name], np.int64) for name in ("start", "end", "role"))
        self.operator.load(keys, starts, ends, roles, (numbers_of(state["rows"], np.uint64), lanes))


def keys_of(state: pa.RecordBatch, plan: Plan) -> _core.Batch:
    """The keys of a dump, for `_core.route` and `_core.key_groups`."""
    return _core.Batch(state["start"], state.columns[: len(plan.keys)])
