"""The keyed rows that pass into an operator: their time, their key, and their form on disk or between machines."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array
from engine._arrow.rows import row_bytes
from engine._arrow.types import Array
from engine._graph.contract import KeyedRows, LateRows
from engine._kernels.joins.matchers import find_late, without_late
from engine._plan.values import Values
from engine._run.counts import Counts
from engine._run.intake import Scanned
from engine._run.prepare import Prepared
from engine._run.steps import POSITION, Steps
from engine._sources.contract import BATCH_ROWS, rows_that_fit


class Inlet(ABC):
    """Puts the rows of a log on an edge."""

    drops_late_rows = False
    """Whether a row before its log's watermark is set aside at once. Otherwise the operators judge it."""

    def rows_of(self, prepared: Prepared) -> KeyedRows:
        """Convert a prepared batch. Any thread may call it."""
        raise NotImplementedError

    @abstractmethod
    def admit(self, rows: KeyedRows, scanned: Scanned, watermark: int) -> tuple[KeyedRows, LateRows | None]:
        """Return the scanned rows that go on to the operators, and the late ones. `watermark` is that before them.

        An inlet that has dropped rows changes the steps, the origins and the counts of `scanned` to match.
        """


class Edge(Inlet):
    """One edge of a graph that carries `KeyedRows`. Threads share it."""

    keys: Sequence[Values]
    """The types in which the key's columns are compared. With none, all rows have one key."""
    most_rows: int | None = None
    """The most rows that the operators want in one batch."""

    def admit(self, rows: KeyedRows, scanned: Scanned, watermark: int) -> tuple[KeyedRows, LateRows | None]:
        if not self.drops_late_rows:
            return rows, None
        late = LateRows(*find_late(self.times_of(rows.columns), scanned.steps, watermark))
        if not len(late.positions):
            return rows, None
        scanned.counts += Counts(late=len(late.positions))
        return rows.only(without_late(np.arange(rows.batch.rows, dtype=np.int32), late.positions)), late

    @abstractmethod
    def portable(self, rows: KeyedRows) -> pa.RecordBatch:
        """Return the rows that count, in types that are the same for every batch."""

    @abstractmethod
    def restored(self, portable: pa.RecordBatch) -> KeyedRows: ...

    def keys_of(self, portable: pa.RecordBatch) -> _core.Batch:
        return self.restored(portable).batch

    @abstractmethod
    def times_of(self, columns: Any) -> Int64s:
        """Return the event times of all the rows in the `columns` of `KeyedRows`, or in a portable batch."""

    def own_watermarks(self, portable: pa.RecordBatch) -> Int64s | None:
        """Return the watermark of each row's key, if keys have their own."""
        return None

    def late_before(self, watermarks: Int64s) -> Int64s:
        """Return, for each watermark, the time before which a row that meets it may be late."""
        return watermarks

    def in_batches(
        self, portable: pa.RecordBatch | None, steps: Steps
    ) -> Iterator[tuple[int, pa.RecordBatch | None, Steps]]:
        """Cut rows into one batch or more. Each comes with the position of its first row and its share of the steps."""
        if portable is None or not portable.num_rows:
            yield 0, None, steps.copy()
            return
        most = rows_that_fit(row_bytes(portable), min(self.most_rows or BATCH_ROWS, BATCH_ROWS))
        if portable.num_rows <= most:
            yield 0, portable, steps.copy()
            return
        starts = range(0, portable.num_rows, most)
        shares = np.split(steps, np.searchsorted(steps[:, POSITION], starts[1:]))
        for start, own in zip(starts, shares, strict=True):
            yield start, portable.slice(start, most), own - np.array([start, 0, 0])


def key_batch(keys: Sequence[Array], rows: int) -> _core.Batch:
    """Wrap key columns for `_core.route` and `_core.key_groups`."""
    return _core.Batch(int64_array(np.empty(rows, np.int64)), keys)


def steps_among(positions: NDArray[Any] | None, steps: Steps) -> Steps:
    """Return the steps with positions that count only among these rows of their batch."""
    if positions is None:
        return steps
    moved = steps.copy()
    moved[:, POSITION] = np.searchsorted(positions, steps[:, POSITION].astype(positions.dtype))
    return moved
