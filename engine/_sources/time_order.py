"""The column by which a source may sort rows that have no order of their own."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s
from engine._arrow.rows import plain
from engine._arrow.types import Array, is_text
from engine._errors import InputError
from engine._times import Spelling, TimeReader

NO_TIME = -(2**63)
"""The sort key of a value that is null or is no time."""


class TimeOrder(NamedTuple):
    """A column of times, with the job's `time_unit` and `time_format`."""

    column: str
    unit: str | None = None
    format: str | None = None

    def agrees_with_statistics(self, type: pa.DataType) -> bool:
        """Whether the least and the greatest value of this type are also the earliest and the latest time."""
        return not is_text(type) and not (pa.types.is_integer(type) and self.format is not None)

    def sort_keys(self, values: Array) -> Int64s:
        """Return integers that sort as the times do. Only keys from values of one type are comparable."""
        values = plain(values)
        if pa.types.is_integer(values.type) and self.format is None:
            return np.asarray(values.cast(pa.int64(), safe=False).fill_null(NO_TIME))
        # The job itself reports a column that holds no times.
        with suppress(InputError):
            reader = TimeReader(self.column, values.type, None, Spelling(self.unit, self.format, "UTC"))
            return np.asarray(reader.read(values, reader.unit).fill_null(NO_TIME))
        return np.full(len(values), NO_TIME)
