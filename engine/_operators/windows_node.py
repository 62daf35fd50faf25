"""What the executor may assume of the operator that puts rows in windows."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import take_rows
from engine._graph.contract import Context, KeyedRows, Operator
from engine._graph.growth import Forecast
from engine._graph.node import Deferral, Read, Scope, Source, StepUse
from engine._graph.shortcuts import TakesLogRows
from engine._graph.tables import StateTable
from engine._kernels.aggregates.groups import ReadAs
from engine._kernels.windows.combiner import Combiner
from engine._kernels.windows.operator import Role
from engine._operators.shelves import ShelvingWindows
from engine._operators.window_growth import window_forecast
from engine._operators.window_rows import WindowRows
from engine._operators.windows import Windows, new_groups
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.counts import Size
from engine._run.steps import CLOCK, WATERMARK, Steps
from engine._run.widening import widened_windows
from engine._spec.windows import Cumulative, Session, Sliding, Tumbling, stride_of


class WindowsNode(TakesLogRows):
    scope, allows_coarse_steps = Scope.ONE_KEY, True

    def __init__(self, source: Source, plans: Sequence[Plan], table: str) -> None:
        """`plans` are those of the stages so far. The last is its own, and `merge` takes states from the others."""
        super().__init__(source)
        self._plans, self._plan, self._table, job = plans, plans[-1], table, plans[-1].job
        self.step_use = StepUse.AT_ROWS if job.emit == "final" else StepUse.EVERY
        # Which session a row joins, and what an early firing shows, depend on when the row comes.
        self.allows_combining = not (isinstance(job.window, Session) or job.early is not None or self._plan.is_by_key)

    def operator(self, context: Context) -> Operator[KeyedRows, pa.Table]:
        create, (reached,) = partial(Windows, self._plan, table=self._table, log=self.log), context.reached
        return create(reached) if context.disk is None else ShelvingWindows(self._plan, create, reached, context.disk)

    def reads_log(self) -> bool:
        source = self.inputs[0]
        return isinstance(source, Read) and source.inlet is None and type(source.gives) is WindowRows

    def combiner(self) -> Combiner | None:
        plan = self._plan
        if not self.allows_combining or plan.timing.even_panes() is None:
            return None
        if any(lane.read_as == ReadAs.STATES or any(store.items for store in lane.stores) for lane in plan.lanes):
            return None
        return Combiner(plan.timing.grid(), new_groups(plan)[0], plan.timing.lateness_rule, plan.job.emit == "final")

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        return {self._table: StateTable.with_keys(Windows(self._plan).state().schema, len(self._plan.keys))}

    def measure(self, table: str, rows: pa.RecordBatch) -> Size:
        return Size(int(np.count_nonzero(_is_open(rows))))

    def viewable(self, table: str, rows: pa.RecordBatch) -> pa.RecordBatch:
        return take_rows(rows, int64_array(np.flatnonzero(_is_open(rows))))

    def converted(self, table: str, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        columns = widened_windows(earlier._plans, self._plans, rows)
        return pa.record_batch({name: columns[name] for name in self.tables[table].schema.names})

    def forecast(self) -> Forecast:
        return window_forecast(self._plan, self.edge(), self.tables[self._table].schema, self.keys_of)

    def cause_of_size(self, size: Size) -> str:
        return (
            f"{size.open_windows:,} open windows. A watermark that moves closes them: try bounded(...), "
            "a shorter allowed_lateness, or idle_after for silent partitions"
        )

    def horizon(self, watermarks: Int64s) -> Int64s:
        if self._plan.is_by_key:
            return super().horizon(watermarks)
        return self._plan.timing.horizon(watermarks)  # type: ignore[no-any-return]

    def combining_horizon(self, watermarks: Int64s) -> Int64s:
        """The pane that holds the horizon has no closed window, so the combiner takes all its rows."""
        horizons, panes = self.horizon(watermarks), self._plan.timing.even_panes()
        assert panes is not None
        length, phase = panes
        before_pane = horizons - (horizons % length - phase) % length - 1
        return np.where((horizons > UNSET + length) & (horizons != END), before_pane, horizons)

    def visible_steps(self, steps: Steps) -> NDArray[np.bool_]:
        """Final results do not show when they fired, so they need only the last step."""
        plan, job, span = self._plan, self._plan.job, self._plan.timing.span
        visible = np.zeros(len(steps), np.bool_)
        if plan.shows_steps:
            marks, window = steps[:, WATERMARK], job.window
            if isinstance(window, Tumbling | Sliding | Cumulative) and plan.timing.calendar is None and not plan.later:
                marks = _periods(marks, stride_of(window) // plan.timing.tick, span(window.offset) + span(window.size))
            visible[1:] = marks[1:] != marks[:-1]
            if job.early is not None:
                ticks = _periods(steps[:, CLOCK], span(job.early), 0)
                visible[1:] |= ticks[1:] != ticks[:-1]
            visible[:1] = True
        visible[-1:] = True
        return visible

    def may_emit(self, deferral: Deferral) -> bool:
        plan, timing, window = self._plan, self._plan.timing, self._plan.job.window
        (before, clock_before), (after, clock_after) = deferral.before, deferral.after
        if after == END or plan.is_by_key or (plan.job.early is not None and clock_after != clock_before):
            return True
        if after == before and not deferral.has_rows_behind:
            return False
        has_gaps = isinstance(window, Sliding) and window.slide.nanos > window.size.nanos
        if isinstance(window, Session) or has_gaps or plan.next is not None or before == UNSET:
            return True
        ends = timing.windows_after(min(deferral.lowest_time, int(timing.horizon(before))))[1]
        return not len(ends) or bool(ends[0] <= timing.horizon(after))


def _is_open(windows: pa.RecordBatch) -> NDArray[np.bool_]:
    return np.not_equal(numbers_of(windows["role"], np.int64), Role.REPLACED)


def _periods(times: Int64s, period: int, offset: int) -> Int64s:
    """Number the times, so that the number changes at `offset` plus each multiple of `period`. Nothing overflows."""
    whole, rest = np.divmod(times, period)
    numbers: Int64s = whole - (rest < offset % period)
    return numbers
