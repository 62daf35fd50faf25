"""The stage of the option `dedupe`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, numbers_of
from engine._kernels.base.columns import Column
from engine._kernels.stages.dedupe import Remembered
from engine._plan.plan import Plan
from engine._run.counts import Counts, Size
from engine._run.stages.contract import NO_LOSSES, Flow, KeyedRows, Losses, Stage, joined_losses
from engine._run.steps import NO_STEPS, POSITION, WATERMARK
from engine._spec.windows import Session


class Dedupe(Stage[KeyedRows, KeyedRows]):
    """Only the `windows` that follow it know which rows were late for a session, so it takes over their losses."""

    section = "dedupe"

    def __init__(self, plan: Plan, watermark: int, windows: Stage[KeyedRows, Any]) -> None:
        self._plan, self._windows, self._watermark = plan, windows, watermark
        self._saved = [each.as_saved() for each in (*plan.keys, *(plan.values[name] for name in plan.job.dedupe))]
        self._losses: list[Losses] = []
        self._start()

    def _start(self) -> None:
        timing, window, width = self._plan.timing, self._plan.job.window, len(self._plan.keys)
        grid, least_gap, self._zone = None, 1, timing.zone
        if not isinstance(window, Session):
            grid = timing.grid()
        elif window.within is None:
            least_gap = timing.span(window.gap, 1)
        sizes = [each.size for each in self._saved]
        settings = grid, least_gap, timing.lateness_rule, timing.dedupe_span(), self._watermark
        self._remembered = Remembered(sizes[:width], sizes[width:], *settings)

    def process(self, flow: Flow[KeyedRows]) -> Iterator[Flow[KeyedRows]]:
        if self._zone != self._plan.timing.zone:  # Text shows its zone with its first row, so nothing is lost.
            self._start()
        remembered, steps, rows = self._remembered, flow.steps, None
        if flow.rows is not None:
            batch, positions = flow.rows
            columns = (*batch.keys, *(batch.lanes[lane] for lane in self._plan.dedupe_lanes))
            done, total = 0, batch.rows if positions is None else len(positions)
            while done < total:
                kept, stop = remembered.sift(columns, batch.times, batch.edges, positions, steps, done, batch.marks)
                duplicates, remembered.duplicates = remembered.duplicates, 0
                if duplicates:
                    self._losses.append(Losses(Counts(filtered=duplicates, duplicates=duplicates)))
                done = stop
                if not remembered.in_doubt:
                    rows = KeyedRows(batch, kept)
                    break
                reached = np.searchsorted(steps[:, POSITION], kept[-1], "right")
                yield Flow(KeyedRows(batch, kept), steps[:reached], False)
                steps, losses = steps[reached:], self._windows.take_losses()
                self._losses.append(losses)
                remembered.settle(
                    columns, batch.times, NO_STEPS[:, 0] if losses.late is None else losses.late.positions
                )
        if len(flow.steps):
            self._watermark = int(flow.steps[-1, WATERMARK])
            remembered.advance(self._watermark)
        yield Flow(rows, steps, flow.last)

    def take_losses(self) -> Losses:
        losses, self._losses = self._losses, []
        return joined_losses(losses) if losses else NO_LOSSES

    @property
    def size(self) -> Size:
        return Size(0, self._remembered.state_bytes)

    def causes_of_size(self, open_windows: int) -> dict[str, int]:
        return {
            "the rows that dedupe remembers. A watermark that moves lets it forget them: try bounded(...), "
            "or a shorter dedupe_for": self.size.state_bytes
        }

    def dump(self) -> pa.RecordBatch:
        """A row for each that is remembered."""
        (cells, times), width = self._remembered.dump(), len(self._plan.keys)
        names = [f"key{n}" if n < width else f"value{n - width}" for n in range(len(cells))]
        columns = [values.whole_from_cells(each) for values, each in zip(self._saved, cells, strict=True)]
        return pa.record_batch([*columns, int64_array(times)], names=[*names, "time"])

    def load(self, state: pa.RecordBatch) -> None:
        self._remembered.load(tuple(map(Column, state.columns[:-1])), numbers_of(state["time"], np.int64))
