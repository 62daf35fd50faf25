"""Aggregates rows before the shuffle, for a segment that allows it.

A row that is ahead of the watermark joins its windows before any of them fires, so it makes no difference when its
owner hears of it. The owner merges these rows first, and then takes the rest. Ties by arrival come out right, because
of the rows with one key and one time, those that are combined come first: the watermark never falls, and a key that
has been given up is not taken back.
"""

import numpy as np
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s
from engine._exec.shard import Shard
from engine._graph.contract import KeyedRows
from engine._graph.graph import Segment
from engine._graph.tables import TableRows
from engine._run.counts import NOTHING
from engine._run.steps import NO_STEPS

TRIAL_ROWS = 1 << 16
_LEAST_ROWS_PER_STATE = 3
"""A row of state weighs about as much as this many rows of input."""


class Combiner:
    """Pre-aggregates every key group on trial, and continues with those whose rows shrink, such as a hot key's."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._shard, self.counts = segment, Shard(segment), NOTHING
        self._tried = np.zeros(_core.KEY_GROUPS, np.int64)
        """The rows of each key group that it has taken on trial."""
        self._worthwhile: NDArray[np.bool_] | None = None

    def take(self, rows: KeyedRows, ahead: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Aggregate some of the rows that are `ahead`, and return a mask of those."""
        if self._worthwhile is None and self._tried.sum() >= TRIAL_ROWS:
            kept = sum(_count_by_group(self._segment.key_groups(*each)) for each in self._shard.dump())
            self._worthwhile = self._tried >= _LEAST_ROWS_PER_STATE * kept
        if self._worthwhile is None:
            self._tried += _count_by_group(_core.key_groups(rows.batch)[ahead])
        elif not self._worthwhile.all():
            ahead = ahead & self._worthwhile[_core.key_groups(rows.batch)]
        for losses in self._shard.apply_whole(rows.only(np.flatnonzero(ahead).astype(np.int32)), NO_STEPS):
            self.counts += losses.counts
        return ahead

    def shares(self, owners: int) -> list[list[TableRows]]:
        """Return each owner's share of the state."""
        shares: list[list[TableRows]] = [[] for _ in range(owners)]
        for owner, rows in self._segment.shares(self._shard.dump(), owners):
            shares[owner].append(rows)
        return shares


def _count_by_group(key_groups: NDArray[np.uint16]) -> Int64s:
    return np.bincount(key_groups, minlength=_core.KEY_GROUPS)
