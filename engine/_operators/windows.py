"""The operator that puts rows in windows: one kernel, its output as a table, and its state as a batch."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import buffer_of, numbers_of, view_of, words_array
from engine._arrow.types import INT64, UINT64, Array, ChunkedArray
from engine._errors import StateError
from engine._graph import contract
from engine._graph.contract import KeyedRows, LateRows, Losses, Message, Operator
from engine._graph.tables import TableRows
from engine._kernels.aggregates.accumulate import Accumulator
from engine._kernels.aggregates.groups import Groups, Lane
from engine._kernels.base.columns import Column
from engine._kernels.windows import operator as kernels
from engine._kernels.windows.by_key import ByKeyOperator
from engine._kernels.windows.panes import PaneOperator
from engine._kernels.windows.sessions import SessionOperator
from engine._plan.measures import Present, SumOverflow
from engine._plan.plan import Plan
from engine._run.counts import Counts, Size
from engine._run.steps import NO_STEPS, START, Moment
from engine._spec.formulas import owner_of
from engine._spec.windows import Session

_LEAST_ROWS_BETWEEN_COMPACTIONS = 256


def new_groups(plan: Plan) -> tuple[Groups, list[list[Accumulator]]]:
    """Return an empty pool of groups for the plan's keys and aggregates, and the accumulators of each lane."""
    accumulators = [[store.create() for store in lane.stores] for lane in plan.lanes]
    lanes = [Lane(lane.read_as, each, lane.partner) for lane, each in zip(plan.lanes, accumulators, strict=True)]
    return Groups([key.size for key in plan.keys], lanes), accumulators


class Windows(Operator[KeyedRows, pa.Table]):
    least_output = 1
    """Fewer results than this wait for a later message, in buffers that a dump or a compaction needs empty."""

    def __init__(self, plan: Plan, reached: Moment = START, table: str = "windows", log: int = 0) -> None:
        job, timing = plan.job, plan.timing
        self._plan, self.table, self._log = plan, table, log
        self._groups, self._accumulators = new_groups(plan)
        settings = (
            self._groups,
            len(plan.keys),
            kernels.Emit[job.emit.upper()],
            timing.lateness_rule,
            timing.span(job.early),
        )
        self._operator: kernels.Operator
        self._grid = timing.grid()
        gaps = [timing.span(getattr(job.window, name, None)) for name in ("gap", "within")]
        if plan.is_by_key:
            grid = None if isinstance(job.window, Session) else self._grid
            self._operator = ByKeyOperator(grid, gaps[0], gaps[1], *settings)
        elif isinstance(job.window, Session):
            self._operator = SessionOperator(gaps[0], gaps[1], *settings)
        else:
            self._operator = PaneOperator(self._grid, *settings)
        self._operator.start_at(*reached)
        self._operator.most_effort = contract.OUTPUT_BYTES
        self._compactable = [
            (store, accumulator)
            for lane, accumulators in zip(plan.lanes, self._accumulators, strict=True)
            for store, accumulator in zip(lane.stores, accumulators, strict=True)
            if store.compact is not None
        ]
        self._rows_since_compaction = 0
        self._saved_keys = [key.as_saved() for key in plan.keys]

    def process(self, port: int, message: Message[KeyedRows]) -> Iterator[Message[pa.Table]]:
        operator, (batch, positions, _) = self._operator, message.rows or (None, None, None)
        while not _core.apply(operator, batch, message.steps, positions):
            yield Message(self._take_windows(), NO_STEPS, False)
        compacts = False
        if self._compactable:
            self._rows_since_compaction += 0 if batch is None else batch.rows if positions is None else len(positions)
            compacts = self._rows_since_compaction >= max(self._groups.live, _LEAST_ROWS_BETWEEN_COMPACTIONS)
        windows = self._take_windows() if operator.spooled >= (1 if compacts else self.least_output) else None
        if compacts:
            self._compact()
        yield Message(windows, message.steps, message.last)

    def bare_kernel(self) -> kernels.Operator | None:
        return None if self._compactable else self._operator

    def take_losses(self) -> Sequence[Losses]:
        if (losses := self._operator.take_losses()) is None:
            return ()
        late, unassigned, partly_late, positions, watermarks = losses
        counts = Counts(late=late, unassigned=unassigned, partly_late=partly_late)
        found = LateRows(view_of(positions, np.int64), view_of(watermarks, np.int64)) if late else None
        return [Losses(self._log, counts, found)]

    @property
    def size(self) -> Size:
        return Size(self._operator.open_windows, self._operator.state_bytes)

    @property
    def peak(self) -> Size:
        """The largest size that the state had just before any firing."""
        return Size(self._operator.peak_windows, self._operator.peak_bytes)

    def oldest_open(self) -> tuple[int, int] | None:
        """Return the bounds of the next window to close."""
        return self._operator.oldest_open()

    def large_parts(self, whole: Size) -> dict[str, int]:
        plan, open_windows, causes = self._plan, whole.open_windows, {}
        for name, call in plan.calls.items():
            lane, store = plan.measures[name].lane, plan.measures[name].store
            if lane is not None and store is not None and plan.lanes[lane].stores[store].items is not None:
                # An aggregate is named if it takes more than half of the whole.
                causes[
                    f"the values that {owner_of(name)!r}, {call.aggregate}, keeps for {open_windows:,} open windows. "
                    "Use shorter windows, a watermark that moves, or an approximate aggregate"
                ] = 2 * self._accumulators[lane][store].state_bytes
        return causes

    def _compact(self) -> None:
        self._rows_since_compaction = 0
        for store, accumulator in self._compactable:
            assert store.compact is not None
            state = store.compact(store.to_state(self._groups.states_of(accumulator)))
            self._groups.replace_states(accumulator, store.from_state(state))

    def _take_windows(self) -> pa.Table | None:
        plan, timing = self._plan, self._plan.timing
        count, (starts, ends), marks, (keys, rows, lanes) = self._operator.take_output()
        if not count:
            return None
        columns = [values.from_cells(key) for values, key in zip(plan.keys, keys, strict=True)]
        columns += timing.bounds(starts), timing.bounds(ends)
        present = [Present(rows, nulls) for nulls, _ in lanes]
        for name, measure in plan.measures.items():
            if measure.lane is None:
                columns.append(measure.finish([], Present(rows, None)))
                continue
            taken = [] if measure.store is None else lanes[measure.lane][1][measure.store]
            try:
                columns.append(measure.finish(taken, present[measure.lane]))
            except SumOverflow as overflow:
                raise self._overflow(name, columns, overflow.position) from None
        return plan.outputs.table(columns, marks)

    def _overflow(self, name: str, columns: Sequence[Array | ChunkedArray], position: int) -> StateError:
        job = self._plan.job
        *key, start, end = (column[position] for column in columns[: len(job.key) + 2])
        of_key = f" of the key {', '.join(map(str, key))}" if key else ""
        column = self._plan.calls[name].aggregate.column
        return StateError(
            f"The sum {owner_of(name)!r} does not fit in {self._plan.measures[name].type} in the window "
            f"[{start}, {end}){of_key}. Cast the column to a wider decimal, or sum floats with "
            f"columns={{'x': 'col({column!r}) * 1.0'}}."
        )

    def dump(self) -> Iterable[TableRows]:
        return [(self.table, self.state())]

    def state(self) -> pa.RecordBatch:
        """Return a row for each pane, session or window."""
        count, (starts, ends), (roles, marks, *_), (keys, rows, lanes) = self._operator.dump()
        columns = {f"key{n}": each.from_cells(keys[n]) for n, each in enumerate(self._saved_keys)}
        for name, words in (("start", starts), ("end", ends), ("role", roles)):
            columns[name] = words_array(INT64, words)
        if self._plan.is_by_key and self._plan.job.early is not None:
            columns["watermark"] = words_array(INT64, marks)
        columns["rows"] = words_array(UINT64, rows)
        for lane, (nulls, taken) in zip(self._plan.lanes, lanes, strict=True):
            zeros = buffer_of(np.zeros(count, np.uint64))
            columns[f"{lane.name} nulls"] = words_array(UINT64, zeros if nulls is None else nulls)
            for store, each in zip(lane.stores, taken, strict=True):
                columns[f"{lane.name} {store.name}"] = store.to_state(each)
        return pa.record_batch(columns)

    def load(self, table: str, state: pa.RecordBatch) -> None:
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
        if (edges := self._plan.timing.edges(state["start"])) is not None:
            self._grid.bind(edges)
        marks = numbers_of(state["watermark"], np.int64) if "watermark" in state.schema.names else None
        self._operator.load(keys, starts, ends, roles, (numbers_of(state["rows"], np.uint64), lanes), marks)
