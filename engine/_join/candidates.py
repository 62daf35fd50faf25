"""The pairs that new rows may form with held ones, kept as ranges so that they need not be listed."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s
from engine._spec.outcomes import Flags

RowNumbers: TypeAlias = NDArray[np.int32]
Pairs: TypeAlias = tuple[RowNumbers, RowNumbers]
"""The numbers of held left rows and of right ones, or -1 for no row."""


class Candidates(NamedTuple):
    """Each of `rows`, which are of `side`, pairs with `others[start:stop]`. Both `starts` and `stops` rise."""

    side: int
    rows: RowNumbers
    starts: Int64s
    stops: Int64s
    others: RowNumbers

    @property
    def pair_count(self) -> int:
        return int((self.stops - self.starts).sum())

    def pairs(self, rows: RowNumbers, places: Int64s) -> Pairs:
        """Pair these rows with these positions in `others`. The result has the left side first."""
        return (self.others[places], rows) if self.side else (rows, self.others[places])

    def turned(self) -> "Candidates":
        """Return the same pairs, as ranges for the other side's rows."""
        places = np.arange(len(self.others))
        starts, stops = (np.searchsorted(edges, places, "right") for edges in (self.stops, self.starts))
        return Candidates(1 - self.side, self.others, starts, stops, self.rows)

    def only(self, side: int, kept: Flags) -> "Candidates":
        """Drop the pairs of this side's rows that are not `kept`."""
        if side == self.side:
            return Candidates(side, self.rows[kept], self.starts[kept], self.stops[kept], self.others)
        before = np.append(0, np.cumsum(kept))
        return Candidates(self.side, self.rows, before[self.starts], before[self.stops], self.others[kept])

    def of_side(self, side: int) -> RowNumbers:
        return self.rows if side == self.side else self.others

    def where_equal(self, own: Int64s, theirs: Int64s) -> "Candidates":
        """Keep the pairs whose two ranks are equal. `own` ranks `rows`, and `theirs` ranks `others`."""
        width = len(self.others) + 1
        places = np.sort(theirs * width + np.arange(len(theirs)))
        order = np.argsort(own, kind="stable")
        starts, stops = (np.searchsorted(places, (own * width + edges)[order]) for edges in (self.starts, self.stops))
        return Candidates(self.side, self.rows[order], starts, stops, self.others[places % width])

    def highest(self, theirs: Int64s) -> Int64s:
        """Return the position of the highest rank in each row's range. No range may be empty."""
        width, lengths = len(theirs), self.stops - self.starts
        best, found, span = theirs * width + np.arange(width), np.zeros(len(lengths), np.int64), 1
        # `best[i]` is the best of the `span` places from i on. Two such spans cover a range of up to twice the length.
        while (fitting := lengths >= span).any():
            at = np.flatnonzero(fitting & (lengths < 2 * span))
            found[at] = np.maximum(best[self.starts[at]], best[self.stops[at] - span])
            best, span = np.maximum(best[:-span], best[span:]), 2 * span
        return found % max(width, 1)
