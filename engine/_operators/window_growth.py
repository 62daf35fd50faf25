"""Estimates the memory that rows and steps add to windows. A group is one key's state in one pane or window."""

import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import int64_array
from engine._arrow.rows import row_bytes
from engine._arrow.types import Array
from engine._graph.contract import KeyedRows
from engine._graph.edge import Edge
from engine._graph.growth import Forecast
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.counts import Size
from engine._run.steps import WATERMARK, Moment, Steps, moment_after
from engine._spec.windows import length_of, overlaps, stride_of

_GROUP_BYTES, _TREE_BYTES, _KEY_BITS = 64, 96, 16
_MIXER = np.uint64(0x9E3779B97F4A7C15)
"""The hashes of one bucket's keys share some bits, and multiplying by this number spreads them again."""


def window_forecast(
    plan: Plan, edge: Edge, state: pa.Schema, keys_of: Callable[[str, pa.RecordBatch], _core.Batch]
) -> Forecast:
    widths = [each.byte_width if pa.types.is_primitive(each) and each != pa.bool_() else 0 for each in state.types]
    group_bytes = _GROUP_BYTES + sum(width or 32 for width in widths)
    if not overlaps(plan.job.window):
        return Forecast(group_bytes)
    return _Overlapping(plan, edge, keys_of, group_bytes, keeps_values=not all(widths[len(plan.keys) :]))


class _Overlapping(Forecast):
    """A row goes to one pane, but a step may copy each pane into many windows.

    No window has more groups than there are keys, so it counts the keys, by linear counting of their hashes.
    """

    def __init__(
        self,
        plan: Plan,
        edge: Edge,
        keys_of: Callable[[str, pa.RecordBatch], _core.Batch],
        group_bytes: int,
        *,
        keeps_values: bool,
    ) -> None:
        super().__init__(group_bytes)
        self._plan, self._edge, self._keys_of, self._keeps_values = plan, edge, keys_of, keeps_values
        window, timing, self.depends_on_state = plan.job.window, plan.timing, not plan.is_by_key
        self._stride = max(stride_of(window) // timing.tick, 1)
        self._phase = (length_of(window) // timing.tick) + timing.span(getattr(window, "offset", None))
        self._overlap = -(-length_of(window) // stride_of(window))
        self._kept = 0 if plan.job.emit == "final" else -(-timing.lateness // self._stride)
        """The most windows that are kept for late rows at one time."""
        self._seen = np.zeros(1 << _KEY_BITS, np.bool_)
        self._keys, self._lowest, self._highest, self._value_bytes = 0, END, UNSET, 0

    def note_rows(self, rows: KeyedRows) -> None:
        if self._keeps_values and rows.batch.rows:
            sample = rows.only(np.arange(0, rows.batch.rows, rows.batch.rows // 64 + 1, dtype=np.int32))
            is_restored = isinstance(rows.columns, pa.RecordBatch)
            self._value_bytes = row_bytes(rows.columns if is_restored else self._edge.portable(sample))
        if self.depends_on_state:
            self._note(rows.batch, int64_array(self._edge.times_of(rows.columns)))

    def note_state(self, table: str, rows: pa.RecordBatch) -> None:
        self._note(self._keys_of(table, rows), rows["start"])

    def _note(self, keys: _core.Batch, times: Array) -> None:
        lowest, highest = _core.extent(times)
        self._lowest, self._highest = min(self._lowest, lowest), max(self._highest, highest)
        self._seen[(_core.key_hashes(keys.keys, keys.rows) * _MIXER >> (64 - _KEY_BITS)).view(np.int64)] = True
        free = 1 - int(np.count_nonzero(self._seen)) / len(self._seen)
        self._keys = math.ceil(-len(self._seen) * math.log(free)) if free else END

    def _ends_between(self, low: int, high: int) -> int:
        """Count the windows that may have rows, and end after one time and at or before another."""
        if high <= (low := max(low, self._lowest)):
            return 0
        ends = (high - self._phase) // self._stride - (low - self._phase) // self._stride
        return ends + (self._plan.timing.calendar is not None)

    def growth(self, size: Size, before: Moment, rows: int, steps: Steps) -> int:
        timing, overlap, each = self._plan.timing, self._overlap, self.row_bytes + self._value_bytes
        if self._plan.is_by_key:  # It has no panes, and each window is a node of its key's tree.
            return rows * overlap * (each + _TREE_BYTES)
        after, groups, added = moment_after(steps, before), size.open_windows + rows, rows * each
        keys, copies = min(self._keys, groups), 0
        if self._ends_between(int(timing.horizon(before[0])), int(timing.horizon(after[0]))):
            # Closing a window merges blocks of 2, 4, 8... panes, which are kept for the next windows.
            copies += min(groups * overlap.bit_length(), keys * overlap)
        if self._kept:
            moving = steps[: np.searchsorted(steps[:, WATERMARK], END)]  # The end of the input keeps no window.
            closed = min(self._ends_between(before[0], moment_after(moving, before)[0]), self._kept)
            copies += min(rows * min(overlap, self._kept) + keys * closed, keys * self._kept, groups * overlap)
            if self._keeps_values:
                added += min(closed, overlap) * (size.state_bytes + rows * self._value_bytes)
        if (early := timing.span(self._plan.job.early)) and before[1] // early != after[1] // early:
            copies += min(groups * overlap, keys * (self._ends_between(before[0], self._highest) + overlap))
        if self._keeps_values:
            each = max(each, size.state_bytes // max(groups, 1))
        return added + copies * each
