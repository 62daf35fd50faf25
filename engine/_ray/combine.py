"""Aggregates rows before the shuffle, for a segment that allows it.

Batches with few keys are combined as threads combine them, and an operator takes what else is ahead of the watermark.
The owner merges all that state first, and then takes the remaining rows. Ties by arrival come out right, because among
the rows of one key and one time, those that are combined come first: the watermark never falls, and a key that has been
given up is not taken back.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s
from engine._exec.combining import Combining
from engine._exec.shard import Shard
from engine._graph.contract import KeyedRows
from engine._graph.edge import steps_among
from engine._graph.segment import Segment
from engine._graph.tables import TableRows
from engine._plan.timing import UNSET
from engine._run.counts import NOTHING
from engine._run.steps import NO_STEPS, POSITION, WATERMARK, Steps

TRIAL_ROWS = 1 << 16
_LEAST_ROWS_PER_STATE = 3
"""A row of state weighs about as much as this many rows of input."""


def positions_of(rows: KeyedRows) -> NDArray[np.int32]:
    return np.arange(rows.batch.rows, dtype=np.int32) if rows.positions is None else rows.positions


def are_ahead(
    rows: KeyedRows, times: Int64s, steps: Steps, bound: int, horizon: Callable[[Int64s], Int64s]
) -> NDArray[np.bool_]:
    """Tell for each row that counts whether it lies past the horizon of its step's watermark and of `bound`."""
    times = times if rows.positions is None else times[rows.positions]
    horizons = horizon(np.maximum(np.append(UNSET, steps[:, WATERMARK]), bound))
    lengths = np.diff(steps_among(rows.positions, steps)[:, POSITION], prepend=0, append=len(times))
    return times > np.repeat(horizons, lengths)


class Combiner:
    """Pre-aggregates every key group on trial, and continues with those whose rows shrink, such as a hot key's."""

    def __init__(self, segment: Segment, log: int) -> None:
        self._segment, self._shard, self.counts = segment, Shard(segment), NOTHING
        self._edge, self._few_keys = segment.edges[log], Combining.of(segment, log)
        # Both ways must take a row up to the same watermark, or a later one of its time might overtake it.
        self._horizon = self._few_keys.node.combining_horizon if self._few_keys else partial(segment.horizon, log)
        self._tried = np.zeros(_core.KEY_GROUPS, np.int64)
        """The rows of each key group that it has taken on trial."""
        self._worthwhile: NDArray[np.bool_] | None = None

    def take(self, rows: KeyedRows, steps: Steps, bound: int) -> KeyedRows:
        """Aggregate some of the rows that are ahead of both their steps and `bound`, and return the others."""
        if self._worthwhile is None and self._tried.sum() >= TRIAL_ROWS:
            kept = sum(_count_by_group(self._segment.key_groups(*each)) for each in self._shard.dump())
            self._worthwhile = self._tried >= _LEAST_ROWS_PER_STATE * kept
        takes_all = self._worthwhile is None or self._worthwhile.all()
        combined = self._few_keys.after_scan(rows, steps, bound) if self._few_keys and takes_all else None
        offered = positions_of(combined or rows)
        is_taken = are_ahead(combined or rows, self._edge.times_of(rows.columns), steps, bound, self._horizon)
        if not takes_all and self._worthwhile is not None:
            is_taken &= self._worthwhile[_core.key_groups(rows.batch)[offered]]
        left = offered[~is_taken]
        if self._worthwhile is None:
            groups = _core.key_groups(rows.batch)
            self._tried += _count_by_group(groups) - _count_by_group(groups[left])
        for losses in self._shard.apply_whole((combined or rows).only(offered[is_taken]), NO_STEPS):
            self.counts += losses.counts
        return rows.only(left)

    def shares(self, owners: int) -> list[list[TableRows]]:
        """Return each owner's share of the state."""
        shares: list[list[TableRows]] = [[] for _ in range(owners)]
        for owner, rows in self._segment.shares(self._shard.dump(), owners):
            shares[owner].append(rows)
        return shares


def _count_by_group(key_groups: NDArray[np.uint16]) -> Int64s:
    return np.bincount(key_groups, minlength=_core.KEY_GROUPS)
