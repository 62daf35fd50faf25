"""What an owner is sent of one bundle."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array
from engine._arrow.rows import bytes_of
from engine._graph.contract import LateRows
from engine._graph.tables import TableRows
from engine._plan.inputs import take_carried
from engine._plan.plan import Plan
from engine._run.steps import Steps


@dataclass(frozen=True)
class Parcel:
    log: int
    steps: Steps
    """The steps that make a difference to the owner. Their positions count in `rows`."""
    combined: Sequence[TableRows] = ()
    """The state of the rows that were aggregated already."""
    rows: pa.RecordBatch | None = None
    """The other rows, in order and in their portable form."""
    suspects: Int64s | None = None
    """The positions of the rows that may be late."""
    origins: pa.RecordBatch | None = None
    """The suspects as the table of late rows would show them."""

    @property
    def nbytes(self) -> int:
        batches = [each for each in (self.rows, self.origins, *(rows for _, rows in self.combined)) if each is not None]
        return self.steps.nbytes + sum(map(bytes_of, batches)) + (0 if self.suspects is None else self.suspects.nbytes)

    def late_rows(self, plan: Plan, start: int, late: LateRows) -> pa.Table:
        """Return the table of these late rows, whose positions count from `start`."""
        assert self.suspects is not None and self.origins is not None
        picks, schema = np.searchsorted(self.suspects, start + late.positions), plan.late_schema
        assert np.array_equal(self.suspects[picks], start + late.positions)
        columns = [*take_carried(self.origins, picks, schema)[:-1], int64_array(late.watermarks, plan.timing.type)]
        return pa.Table.from_arrays(columns, schema=schema)
