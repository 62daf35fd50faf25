"""The operator that adds to each row values over the earlier rows of its key."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import numbers_of
from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import empty_batch
from engine._errors import naming_step
from engine._graph.contract import Context
from engine._graph.edge import key_batch
from engine._graph.growth import Forecast
from engine._graph.node import Source
from engine._graph.row_type import RowType, StagePlanner
from engine._graph.tables import StateTable, TableRows
from engine._operators.bounded_frames import BoundedFrame
from engine._operators.frames import Argument, Call, FramePlan, Keying, OrderedRows, Results
from engine._operators.running_frames import RunningFrame
from engine._operators.sort import Sort, SortNode
from engine._plan.demands import copied_columns
from engine._plan.lineage import exported_type
from engine._plan.measures import Sketches
from engine._plan.ordered_steps import call_name, calls_stage, computed_rows, formulas_stage
from engine._plan.text_plan import value_name
from engine._run.counts import Size
from engine._run.widening import converting
from engine._spec.aggregates import Median, Quantile
from engine._spec.options import STAGE_TIME
from engine._spec.rolling import MOST_FRAME_ROWS, Frame, FramedCall, Rolling

_BYTES_A_CALL = 96


class RollingNode(SortNode):
    """Takes `CarriedRows` of the type `rows`, and gives tables of the type `output`."""

    def __init__(self, source: Source, step: Rolling, rows: RowType, plan: StagePlanner, table: str) -> None:
        super().__init__(source, [STAGE_TIME, *rows.order.names], table)
        self.step, self._of_calls = step, plan(calls_stage(step), rows)
        framed = defaultdict[Frame, list[Call]](list)
        for call in sorted(step.calls, key=str):
            framed[_kept_frame(call)].append(self._call(call))
        keying = Keying(self.edge().keys, rows.tick, step.forget_after)
        self.frames = {
            f"{table} frame {number}": self._frame(frame, calls, keying)
            for number, (frame, calls) in enumerate(framed.items())
        }
        """The plan of each frame, by the name of its table."""
        calls = [call for listed in framed.values() for call in listed]
        self._arguments = {name: values for call in calls for name, values in call.arguments}
        with_calls = self._with_calls(rows, calls)
        self._of_formulas, self._with_calls_schema = plan(formulas_stage(step), with_calls), with_calls.schema
        self.output = self._output(rows, with_calls)

    def _call(self, call: FramedCall) -> Call:
        plan, name = self._of_calls, call_name(call)
        names = list(plan.calls[name].columns)
        if plan.text.is_taken_as_value(plan.calls[name]):
            names[-1] = value_name(names[-1])
        arguments = list(map(Argument, names, plan.values_of(plan.calls[name])))
        return Call(name, call.aggregate, arguments, plan.measures[name].type)

    def _frame(self, frame: Frame, calls: Sequence[Call], keying: Keying) -> FramePlan:
        if frame.is_bounded:
            return BoundedFrame(frame, calls, keying)
        known = self._of_calls.conventions
        return RunningFrame(frame, calls, keying, Sketches(known.sketch_hash, next(iter(known.hashed_as_integers), ())))

    def _with_calls(self, rows: RowType, calls: Sequence[Call]) -> RowType:
        plan = self._of_calls
        columns = pa.schema([*rows.columns, *(pa.field(call.name, call.type) for call in calls)])
        copied = {name: name for name in rows.columns.names}
        for name, column in copied_columns(plan.job, plan.calls).items():
            copied[name] = plan.rules.arguments.sources.get(column, column)
        return rows.derived(
            columns, copied, {call.name: exported_type(call.name, plan.outputs.spelling) for call in calls}
        )

    def _output(self, rows: RowType, with_calls: RowType) -> RowType:
        plan = self._of_formulas
        computed = computed_rows(plan, empty_batch(with_calls.schema)).schema
        fields = {each.name: each for each in rows.columns}
        fields |= {name: pa.field(name, computed.field(name).type) for name in self.step.columns}
        copied = {name: name for name in rows.columns.names if name not in self.step.columns}
        for name, expression in plan.job.columns.items():
            if len(sources := expression.uses.copied) == 1:
                copied[name] = next(iter(sources))
        types = {name: exported_type(name, plan.spelling) for name in self.step.columns}
        return with_calls.derived(pa.schema(fields.values()), copied, types)

    def operator(self, context: Context) -> "RollingOperator":
        return RollingOperator(self, context)

    def ordered(self, rows: pa.RecordBatch) -> OrderedRows:
        """Compute the calls' arguments for rows that are in order."""
        with naming_step(self.step_name):
            computed = computed_rows(self._of_calls, rows)
        arguments = {
            name: values.adapt(read_column(computed, find_column(computed.schema, name)))
            for name, values in self._arguments.items()
        }
        return OrderedRows(self.edge().keys_of(rows).keys, numbers_of(rows[STAGE_TIME], np.int64), arguments)

    def with_results(self, rows: pa.RecordBatch, results: Results) -> pa.RecordBatch:
        """Return the output for some rows, given their calls' results."""
        columns = [results[name] if name in results else rows[name] for name in self._with_calls_schema.names]
        with_calls = pa.RecordBatch.from_arrays(columns, schema=self._with_calls_schema)
        with naming_step(self.step_name):
            computed = computed_rows(self._of_formulas, with_calls)
        return pa.RecordBatch.from_arrays(
            [computed[name] for name in self.output.schema.names], schema=self.output.schema
        )

    def own_tables(self) -> Mapping[str, StateTable]:
        return {table: frame.table for table, frame in self.frames.items()}

    def keys_of(self, table: str, rows: pa.RecordBatch) -> _core.Batch:
        if table == self.table:
            return super().keys_of(table, rows)
        return key_batch(rows.columns[: len(self.step.key)], rows.num_rows)

    def converted(self, table: str, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        if table == self.table:
            return super().converted(table, rows, earlier)
        with converting("the frames of rolling"):
            return self.frames[table].converted(rows, earlier.frames[table])

    def forecast(self) -> Forecast:
        return Forecast(_BYTES_A_CALL * (len(self.frames) + len(self.step.calls)))


def _kept_frame(call: FramedCall) -> Frame:
    """Return the frame that computes a call. An exact quantile of all rows so far must keep them all."""
    if not call.frame.is_bounded and isinstance(call.aggregate, Quantile | Median):
        return replace(call.frame, rows=MOST_FRAME_ROWS)
    return call.frame


class RollingOperator(Sort):
    def __init__(self, node: RollingNode, context: Context) -> None:
        super().__init__(node, context)
        self._node, self._states = node, {table: frame.state() for table, frame in node.frames.items()}

    def take(self, rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        ordered = self._node.ordered(rows)
        self._forget(int(ordered.times[0]))
        parts = [state.results(ordered) for state in self._states.values()]
        for start, count, results in _side_by_side(parts, rows.num_rows):
            yield self._node.with_results(rows.slice(start, count), results)

    def advance(self, watermark: int) -> Iterator[pa.RecordBatch]:
        self._forget(watermark)
        return iter(())

    def _forget(self, now: int) -> None:
        for state in self._states.values():
            state.forget(now)

    @property
    def own_size(self) -> Size:
        return Size(0, sum(state.state_bytes for state in self._states.values()))

    def large_parts(self, whole: Size) -> dict[str, int]:
        cause = "the frames that rolling keeps for its keys. Set forget_after, or use shorter frames with over or rows"
        # The frames are named if they take more than half of the whole.
        return {cause: 2 * self.own_size.state_bytes}

    def dump(self) -> Iterator[TableRows]:
        yield from super().dump()
        yield from ((table, state.dump(self.reached[0])) for table, state in self._states.items())

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        if table in self._states:
            self._states[table].load(rows)
        else:
            super().load(table, rows)


def _side_by_side(frames: Sequence[Iterator[Results]], total: int) -> Iterator[tuple[int, int, Results]]:
    """Yield the first row, the number of rows and all frames' results, for each stretch that no frame has cut."""
    waiting: list[Results] = [{} for _ in frames]
    start = 0
    while start < total:
        waiting = [each or next(frame) for each, frame in zip(waiting, frames, strict=True)]
        lengths = [len(next(iter(each.values()))) for each in waiting]
        count = min(lengths, default=total)
        yield start, count, {name: values[:count] for each in waiting for name, values in each.items()}
        waiting = [
            {name: values[count:] for name, values in each.items()} if length > count else {}
            for each, length in zip(waiting, lengths, strict=True)
        ]
        start += count
    for frame in frames:
        next(frame, None)  # A frame lets go of the rows when it is asked for more.
