"""The operator of the option `fill`, which adds a key's empty windows."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, buffer_of, int64_array, nulls_of, numbers_of, validity
from engine._arrow.rows import take_table, whole_column
from engine._graph import contract
from engine._graph.contract import Context, Message, Operator
from engine._graph.node import Node, Source
from engine._graph.order import ResultOrder, emit_order
from engine._graph.tables import StateTable, TableRows
from engine._kernels.base.columns import Column
from engine._kernels.stages.fill import Filler
from engine._kernels.windows.operator import Emit, Firing
from engine._operators.results import comparable
from engine._plan.outputs import LATEST
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.counts import Size
from engine._run.steps import NO_STEPS, POSITION, WATERMARK, Steps
from engine._run.widening import widened_keys_and_times
from engine._spec.quantities import NANOS

_NO_RESULTS = np.empty((0, 5), np.int64)
_KINDS = 3


class FillNode(Node):
    """The node of `Fill`. It sees every key, because the end of the input fills up to the latest row of any key."""

    def __init__(self, source: Source, plan: Plan, table: str) -> None:
        super().__init__(source)
        self._plan, self._table, self.order = plan, table, ResultOrder(plan.job.emit == "final", True)

    def operator(self, context: Context) -> "Fill":
        return Fill(self._plan, context.reached[0][0], self._table)

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        ((_, state),) = Fill(self._plan, UNSET, self._table).dump()
        return {self._table: StateTable.with_keys(state.schema, len(self._plan.keys))}

    def converted(self, table: str, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        return pa.record_batch(widened_keys_and_times(earlier._plan, self._plan, rows))

    def cause_of_size(self, size: Size) -> str:
        return "the keys that fill remembers. Use a shorter fill"


class Fill(Operator[pa.Table, pa.Table]):
    def __init__(self, plan: Plan, watermark: int, table: str) -> None:
        job, timing = plan.job, plan.timing
        self._plan, self._table, self._saved_keys = plan, table, [key.as_saved() for key in plan.keys]
        self._filler = Filler(
            [key.size for key in plan.keys],
            Emit[job.emit.upper()],
            timing.span(job.fill),
            timing.lateness_rule,
            timing.windows_after,
            watermark,
            contract.OUTPUT_BYTES,
        )

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[pa.Table]]:
        results = message.rows
        keys = None if results is None else tuple(Column(comparable(results, name)) for name in self._plan.job.key)
        fired, steps = self._in_order(results, message.steps)
        row = step = 0
        while True:
            first, (row, step) = row, self._filler.follow(keys, fired, steps, row, step)
            table = self._with_filled(None if results is None or row == first else results[first:row], first)
            if row == len(fired) and step == len(steps):
                yield Message(table, message.steps, message.last)
                return
            yield Message(table, NO_STEPS, False)

    def _in_order(self, results: pa.Table | None, steps: Steps) -> tuple[Int64s, Steps]:
        """Return the results as the kernel takes them, and the steps in their places among those."""
        timing, final = self._plan.timing, self._plan.job.emit == "final"
        # The step before the end of the input fills all that it reaches, as the end itself does not.
        steps = np.concatenate([steps[steps[:, WATERMARK] < END][-1:], steps[-1:]]) if final else steps.copy()
        steps[:, POSITION] = 0 if results is None else results.num_rows
        if results is None:
            return _NO_RESULTS, steps
        watermarks, _, firings = emit_order(results, final=final)
        clocks = watermarks
        if not final:
            shown = whole_column(results, "_fired_at")
            clocks = np.where(validity(shown), numbers_of(shown, np.int64), UNSET)
            on_time = np.append(0, np.cumsum(firings == Firing.ON_TIME))
            low, high = (np.searchsorted(watermarks, steps[:, WATERMARK], side) for side in ("left", "right"))
            steps[:, POSITION] = low + on_time[high] - on_time[low]
        ends, latest = (numbers_of(whole_column(results, name), np.int64) for name in ("window_end", LATEST))
        ends = ends * (NANOS[timing.bound_unit] // timing.tick)
        return np.column_stack([ends, latest, firings, watermarks, clocks]), steps

    def _with_filled(self, results: pa.Table | None, first: int) -> pa.Table | None:
        plan, (keys, filled) = self._plan, self._filler.take()
        if not (count := len(filled)):
            return results
        befores, starts, ends, *marks = np.ascontiguousarray(filled.T)
        columns: list[Any] = [values.from_cells(key) for values, key in zip(plan.keys, keys, strict=True)]
        columns += (plan.timing.bounds(buffer_of(ticks)) for ticks in (starts, ends))
        zeros = int64_array(np.zeros(count, np.int64))
        columns += (zeros if each.is_count else nulls_of(count, each.type) for each in plan.measures.values())
        table = plan.outputs.table(columns, list(map(buffer_of, marks)))
        if results is None:
            return table
        order = np.argsort(np.append(befores - first, np.arange(results.num_rows)), kind="stable")
        return take_table(pa.concat_tables([table, results]), int64_array(order))

    @property
    def size(self) -> Size:
        return Size(0, self._filler.state_bytes)

    def dump(self) -> Iterable[TableRows]:
        """Return a row for each key's latest time, and for each of its closed windows that may fire again."""
        keys, times = self._filler.dump()
        columns = {f"key{n}": each.whole_from_cells(keys[n]) for n, each in enumerate(self._saved_keys)}
        kinds = np.repeat(np.arange(_KINDS), list(map(len, times)))
        columns |= {"kind": int64_array(kinds), "time": int64_array(np.concatenate(times))}
        return [(self._table, pa.record_batch(columns))]

    def load(self, table: str, state: pa.RecordBatch) -> None:
        kinds, times = (numbers_of(state[name], np.int64) for name in ("kind", "time"))
        if ((kinds < 0) | (kinds >= _KINDS)).any():
            raise ValueError("fill remembers a time of an unknown kind")
        self._filler.load(tuple(map(Column, state.columns[:-2])), kinds, times)
