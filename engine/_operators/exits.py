"""Gives the results of windows and of joins their event time and their order, as rows of a flow."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import int64_array, numbers_of
from engine._arrow.types import Array
from engine._graph.node import Source, Transform
from engine._graph.row_type import RowType
from engine._graph.ticks import steps_in_ticks, times_in_ticks
from engine._plan.timing import Timing
from engine._run.steps import WATERMARK, Moment, Steps
from engine._spec.options import STAGE_TIME
from engine._spec.quantities import NANOS


class _Exit(Transform):
    def __init__(self, source: Source, output: RowType, timing: Timing, copied: Mapping[str, str]) -> None:
        """`copied` maps each of the output's columns that is a column of the results to that column."""
        super().__init__(source)
        self._output, self._timing, self._copied = output, timing, copied

    def _made(self, results: pa.RecordBatch) -> Mapping[str, Array]:
        raise NotImplementedError

    def change(self, results: pa.Table) -> pa.Table:
        return pa.Table.from_batches(map(self._rows, results.to_batches()))

    def _rows(self, results: pa.RecordBatch) -> pa.RecordBatch:
        made, names = self._made(results), self._output.schema.names
        return pa.record_batch([made[name] if name in made else results[self._copied[name]] for name in names], names)

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        return steps_in_ticks(steps, self._timing.tick, self._output.tick)


class WindowsExit(_Exit):
    """Each window becomes a row one tick before its end."""

    def _made(self, results: pa.RecordBatch) -> Mapping[str, Array]:
        tick, ends = NANOS[self._timing.bound_unit], numbers_of(results["window_end"], np.int64)
        finer = min(tick, self._output.tick)
        times = times_in_ticks(times_in_ticks(ends, tick, finer) - 1, finer, self._output.tick)
        return {STAGE_TIME: int64_array(times, self._output.time_type)}

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        steps = steps[-2:].copy()
        steps[:, WATERMARK] = self._timing.expiry(steps[:, WATERMARK])
        return super().output_steps(steps, reached, hold)


class JoinExit(_Exit):
    """A joined row has the time of its left row, or else of its right one."""

    def __init__(
        self,
        source: Source,
        output: RowType,
        timing: Timing,
        copied: Mapping[str, str],
        times: Sequence[str],
        alone: str,
    ) -> None:
        """`times` are the results' columns of the sides' times. The hidden column `alone` marks a lone right row."""
        super().__init__(source, output, timing, copied)
        self._times, self._alone = times, alone

    def _made(self, results: pa.RecordBatch) -> Mapping[str, Array]:
        times = [results[name].cast(self._output.time_type) for name in self._times]
        if len(times) == 1:
            return {STAGE_TIME: times[0]}
        return {STAGE_TIME: pc.coalesce(*times), self._alone: times[0].is_null().cast(pa.int64())}
