"""A tally counts the occurrences of integers in bounded memory."""

import numpy as np
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s
from engine._plan.timing import UNSET

MOST_VALUES = 1 << 18
_KEPT_BITS = 10


class Tally:
    """Once a tally has over `MOST_VALUES` distinct values, it rounds the lower ones up by less than 0.2%.

    Even then, the number of occurrences above each stored value is exact.
    """

    def __init__(self) -> None:
        self._values: Int64s = np.empty(0, np.int64)
        self._counts: Int64s = np.empty(0, np.int64)
        self._unmerged: list[tuple[Int64s, Int64s]] = []
        self._unmerged_size = 0
        self.rounded_up_to = UNSET

    def add(self, values: Int64s, counts: Int64s | None = None) -> None:
        if len(values):
            self._unmerged.append(np.unique(values, return_counts=True) if counts is None else (values, counts))
            self._unmerged_size += len(self._unmerged[-1][0])
            if self._unmerged_size > MOST_VALUES:
                self._merge()

    def _merge(self) -> None:
        if not self._unmerged:
            return
        values, counts = map(np.concatenate, zip((self._values, self._counts), *self._unmerged, strict=True))
        self._unmerged, self._unmerged_size = [], 0
        order = np.argsort(values, kind="stable")
        values, counts = self._rounded(values[order], counts[order])
        if len(values) > MOST_VALUES:
            self.rounded_up_to = max(self.rounded_up_to, int(values[-MOST_VALUES // 2]))
            values, counts = self._rounded(values, counts)
        self._values, self._counts = values, counts

    def _rounded(self, values: Int64s, counts: Int64s) -> tuple[Int64s, Int64s]:
        low = values[: np.searchsorted(values, self.rounded_up_to)]
        spare_bits = np.maximum(np.frexp(low)[1] - _KEPT_BITS, 0).astype(np.int64)
        np.minimum(low | ((1 << spare_bits) - 1), self.rounded_up_to, out=low)
        starts = run_starts(values)
        return values[starts], np.add.reduceat(counts, starts)

    def above(self) -> tuple[Int64s, Int64s, int]:
        """Return the values in order, the number of occurrences above each, and the total number."""
        self._merge()
        total = int(self._counts.sum())
        return self._values, total - np.cumsum(self._counts), total

    def quantile(self, share: float) -> int | None:
        """Return the nearest-rank quantile, or None if the tally is empty."""
        values, above, total = self.above()
        return int(values[np.argmax(total - above >= share * total - 1e-9)]) if total else None


def run_starts(values: Int64s) -> NDArray[np.intp]:
    """Return the position at which each run of equal values begins."""
    return np.flatnonzero(np.append(len(values) > 0, values[1:] != values[:-1]))
