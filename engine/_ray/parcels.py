"""What an owner is sent of one bundle."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.rows import row_bytes, take, with_large_offsets
from engine._plan.plan import Plan
from engine._run.prepare import Prepared
from engine._run.stages.contract import Dumps, KeyedRows
from engine._run.steps import POSITION, Steps
from engine._sources.contract import BATCH_ROWS, rows_that_fit


@dataclass(frozen=True)
class Parcel:
    steps: Steps
    """Those that the owner could tell from their neighbours. Positions count in `rows`."""
    combined: Dumps = field(default_factory=dict)
    """Rows that were aggregated already."""
    rows: pa.RecordBatch | None = None
    """The other rows, in order, as `columns_of` gives them."""
    suspects: NDArray[np.int64] | None = None
    """The positions of those that may be late."""
    origins: pa.RecordBatch | None = None
    """The suspects as `late` would show them, without their watermarks."""

    @property
    def nbytes(self) -> int:
        parts = [self.steps, self.rows, self.suspects, self.origins, *chain.from_iterable(self.combined.values())]
        return sum(part.nbytes for part in parts if part is not None)

    def portions(self, plan: Plan) -> Iterator["Portion"]:
        if self.rows is None:
            yield Portion(self, 0, None, self.steps.copy())
            return
        most = rows_that_fit(row_bytes(self.rows), min(plan.most_rows or BATCH_ROWS, BATCH_ROWS))
        starts = range(0, self.rows.num_rows, most)
        shares = np.split(self.steps, np.searchsorted(self.steps[:, POSITION], starts[1:]))
        for start, steps in zip(starts, shares, strict=True):
            rows = KeyedRows(batch_of(plan, self.rows.slice(start, most)), None)
            yield Portion(self, start, rows, steps - np.array([start, 0, 0]))


class Portion(NamedTuple):
    """A batch of a parcel's rows, with the position of the first, and their share of the steps."""

    parcel: Parcel
    start: int
    rows: KeyedRows | None
    steps: Steps
    nbytes: int = 0


def columns_of(prepared: Prepared, positions: NDArray[np.intp] | None) -> pa.RecordBatch:
    """What the windows read of some rows, or of all, in types that are the same for every batch."""
    times = prepared.times
    columns = [times.events, *prepared.keys, *prepared.lanes, *([] if times.gaps is None else [times.gaps])]
    if positions is not None:
        picks = pa.array(positions)
        columns = [take(column, picks) for column in columns]
    return pa.record_batch({str(number): with_large_offsets(column) for number, column in enumerate(columns)})


def batch_of(plan: Plan, rows: pa.RecordBatch) -> _core.Batch:
    times, *rest = rows.columns
    keys, lanes = rest[: len(plan.keys)], rest[len(plan.keys) :]
    gaps = lanes.pop() if len(lanes) > len(plan.lanes) else None
    return _core.Batch(times, keys, lanes, gaps=gaps, edges=plan.timing.edges(times))
