"""Does arithmetic on arrays of ticks, marking values that overflow as invalid."""

from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, bitmap_of, buffer_of, numbers_of, validity
from engine._arrow.types import Array

TimeUnit: TypeAlias = Literal["s", "ms", "us", "ns"]
DIGITS: dict[str, int] = {"s": 0, "ms": 3, "us": 6, "ns": 9}
"""A second has 10 ** DIGITS[unit] ticks."""
HIGHEST = 2**63 - 1


class Ticks(NamedTuple):
    values: Int64s
    """A value is arbitrary where `valid` is false."""
    valid: NDArray[np.bool_]

    @classmethod
    def of_integers(cls, array: Array) -> Self:
        values = numbers_of(array.cast(pa.int64(), safe=False), np.int64).view(np.int64)
        valid = validity(array)
        return cls(values, valid & (values >= 0) if array.type == pa.uint64() else valid)

    @classmethod
    def of_floats(cls, array: Array, factor: int) -> Self:
        """Round `array * factor` to ticks. The fraction is scaled separately so that it keeps its precision."""
        values = numbers_of(array.cast(pa.float64()), np.float64).view(np.float64)
        with np.errstate(invalid="ignore"):
            valid = validity(array) & (np.abs(values) < (HIGHEST - 2048) // factor - 1)
        fraction, whole = np.modf(np.where(valid, values, 0))
        return cls(whole.astype(np.int64) * factor + np.rint(fraction * factor).astype(np.int64), valid)

    def times(self, factor: int) -> "Ticks":
        if factor == 1:
            return self
        limit = HIGHEST // factor
        return Ticks(self.values * factor, self.valid & (self.values <= limit) & (self.values >= -limit))

    def minus(self, amounts: Int64s) -> "Ticks":
        result = self.values - amounts
        return Ticks(result, self.valid & ((result < self.values) == (amounts > 0)))

    def to_arrow(self) -> Array:
        bitmap = None if self.valid.all() else bitmap_of(self.valid)
        return pa.Array.from_buffers(pa.int64(), len(self.values), [bitmap, buffer_of(self.values)])
