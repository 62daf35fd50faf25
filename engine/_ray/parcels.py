"""What an owner is sent of one bundle."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.rows import bytes_of
from engine._plan.plan import Plan
from engine._run.portable import in_batches
from engine._run.stages.contract import Dumps
from engine._run.steps import Steps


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
        sizes = (
            bytes_of(each) if isinstance(each, pa.RecordBatch) else each.nbytes for each in parts if each is not None
        )
        return sum(sizes)

    def portions(self, plan: Plan) -> Iterator["Portion"]:
        for start, rows, steps in in_batches(plan, self.rows, self.steps):
            yield Portion(self, start, rows, steps)


class Portion(NamedTuple):
    """A batch of a parcel's rows, with the position of the first, and their share of the steps."""

    parcel: Parcel
    start: int
    rows: pa.RecordBatch | None
    steps: Steps
