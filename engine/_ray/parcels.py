"""What an owner is sent of one bundle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import numbers_of
from engine._arrow.rows import plain, take
from engine._arrow.types import is_bytes, is_text
from engine._plan.plan import Plan
from engine._run.prepare import Prepared
from engine._sources.contract import BATCH_ROWS

Steps: TypeAlias = NDArray[np.int64]
"""A row of (position, watermark, clock) for each move of time."""
POSITION, WATERMARK, CLOCK = range(3)


@dataclass(frozen=True)
class Parcel:
    steps: Steps
    """Those that the owner could tell from their neighbours. Positions count in `rows`."""
    panes: pa.RecordBatch | None = None
    """Rows that were aggregated already, as `Shard.dump` gives them."""
    rows: pa.RecordBatch | None = None
    """The other rows, in order, as `columns_of` gives them."""
    suspects: NDArray[np.int64] | None = None
    """The positions of those that may be late."""
    origins: pa.RecordBatch | None = None
    """The suspects as `late` would show them, without their watermarks."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if part is not None)

    def batches(self, plan: Plan) -> Iterator[tuple[int, _core.Batch | None, Steps]]:
        """A few rows at a time, with the position of the first and their share of the steps."""
        if self.rows is None:
            yield 0, None, self.steps.copy()
            return
        most, total = min(plan.most_rows or BATCH_ROWS, BATCH_ROWS), self.rows.num_rows
        starts = range(0, total, most)
        shares = np.split(self.steps, np.searchsorted(self.steps[:, POSITION], starts[1:]))
        for start, steps in zip(starts, shares, strict=True):
            yield start, batch_of(plan, self.rows.slice(start, most)), steps - np.array([start, 0, 0])


def columns_of(prepared: Prepared, positions: NDArray[np.intp] | None) -> pa.RecordBatch:
    """What the windows read of some rows, or of all, in types that are the same for every batch."""
    times = prepared.times
    columns = [times.events, *prepared.keys, *prepared.lanes, *([] if times.gaps is None else [times.gaps])]
    if positions is not None:
        picks = pa.array(positions)
        columns = [take(column, picks) for column in columns]
    return pa.record_batch({str(number): _uniform(column) for number, column in enumerate(columns)})


def _uniform(column: pa.Array) -> pa.Array:
    column = plain(column)
    if is_text(column.type):
        return column.cast(pa.large_string())
    return column.cast(pa.large_binary()) if is_bytes(column.type) else column


def batch_of(plan: Plan, rows: pa.RecordBatch) -> _core.Batch:
    times, *rest = rows.columns
    keys, lanes = rest[: len(plan.keys)], rest[len(plan.keys) :]
    gaps = lanes.pop() if len(lanes) > len(plan.lanes) else None
    calendar = plan.timing.calendar
    edges = None if calendar is None else calendar.cover(numbers_of(times, np.int64))
    return _core.Batch(times, keys, lanes, gaps=gaps, edges=edges)
