"""The edge into a stage of windows: each row's time, its key, and the lanes that the aggregates read."""

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import take, with_large_offsets
from engine._graph.contract import KeyedRows
from engine._graph.edge import Edge, key_batch
from engine._kernels.aggregates.groups import ReadAs
from engine._plan.plan import Plan
from engine._run.codebooks import Codebooks
from engine._run.prepare import Prepared


class WindowRows(Edge):
    """An edge whose rows' `columns` are their `Prepared` batch or, once restored, their portable form."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._codebooks = plan, Codebooks(plan.job)
        self.keys, self.most_rows = plan.keys, plan.most_rows
        self._of_states = [(at, lane) for at, lane in enumerate(plan.lanes) if lane.read_as == ReadAs.STATES]
        """The lanes of `merge`. They are no Arrow arrays, so the portable form has the columns that they come from."""

    def rows_of(self, prepared: Prepared) -> KeyedRows:
        self._codebooks.add_to(prepared.batch)
        return KeyedRows(prepared.batch, None, prepared)

    def portable(self, rows: KeyedRows) -> pa.RecordBatch:
        prepared: Prepared = rows.columns
        lanes = list(prepared.lanes)
        for at, lane in self._of_states:
            lanes[at] = prepared.passed_values(lane.columns[0])
        columns = [prepared.times.events, *prepared.keys, *lanes]
        if prepared.times.gaps is not None:
            columns.append(prepared.times.gaps)
        if (marks := rows.batch.marks) is not None:
            columns += (int64_array(np.ascontiguousarray(each)) for each in marks.T)
        if rows.positions is not None:
            picks = pa.array(rows.positions)
            columns = [take(column, picks) for column in columns]
        return pa.record_batch({str(number): with_large_offsets(column) for number, column in enumerate(columns)})

    def restored(self, portable: pa.RecordBatch) -> KeyedRows:
        plan, marks, (times, *rest) = self._plan, None, portable.columns
        if plan.is_by_key:
            rest, marks = rest[:-2], np.column_stack([numbers_of(each, np.int64) for each in rest[-2:]])
        keys, lanes = rest[: len(plan.keys)], rest[len(plan.keys) :]
        gaps = lanes.pop() if len(lanes) > len(plan.lanes) else None
        for at, lane in self._of_states:
            assert lane.convert is not None
            lanes[at] = lane.convert(lanes[at], times)
        batch = _core.Batch(times, keys, lanes, gaps=gaps, edges=plan.timing.edges(times))
        batch.marks = marks
        return KeyedRows(batch, None, portable)

    def times_of(self, columns: Prepared | pa.RecordBatch) -> Int64s:
        return numbers_of(columns.times.events if isinstance(columns, Prepared) else columns.column(0), np.int64)

    def keys_of(self, portable: pa.RecordBatch) -> _core.Batch:
        return key_batch(portable.columns[1 : 1 + len(self.keys)], portable.num_rows)

    def own_watermarks(self, portable: pa.RecordBatch) -> Int64s | None:
        return numbers_of(portable.column(portable.num_columns - 2), np.int64) if self._plan.is_by_key else None

    def late_before(self, watermarks: Int64s) -> Int64s:
        return self._plan.timing.expiry(watermarks)  # type: ignore[no-any-return]
