"""Aggregates rows before the shuffle.

A row that is ahead of the watermark joins its windows before any of them fires, so it makes no difference when its
owner hears of it. The owner merges these rows first, and then takes the rest. Ties by arrival come out right, because
of the rows with one key and one time, those that are combined come first: the watermark never falls, and a key that
has been given up is not taken back.
"""

import numpy as np
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import numbers_of
from engine._plan.plan import Plan
from engine._run.counts import NOTHING
from engine._run.prepare import Prepared
from engine._run.stages.contract import Dumps, KeyedRows
from engine._run.stages.shard import Shard, keys_of, shared_out
from engine._run.stages.windows import Windows
from engine._run.steps import NO_STEPS
from engine._spec.windows import Session

TRIAL_ROWS = 1 << 16
_LEAST_ROWS_PER_PANE = 3
"""A pane weighs about as much as this many rows."""


def can_combine(plan: Plan) -> bool:
    """Which session a row joins, what an early firing shows, and what is a duplicate, depend on when a row comes."""
    return not (isinstance(plan.job.window, Session) or plan.job.early is not None or plan.job.dedupe or plan.is_by_key)


class Combiner:
    """It tries every key group, and goes on with those whose rows shrink, such as a hot key's."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._shard = plan, Shard(plan)
        self._tried, self.counts = 0, NOTHING
        self._worthwhile: NDArray[np.bool_] | None = None

    def take(self, prepared: Prepared, ahead: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Gives which of the rows it took."""
        if self._worthwhile is None and self._tried >= TRIAL_ROWS:
            self._worthwhile = self._judge()
        if self._worthwhile is not None and not self._worthwhile.all():
            ahead = ahead & self._worthwhile[_core.key_groups(prepared.batch)]
        positions = np.flatnonzero(ahead).astype(np.int32)
        self._tried += len(positions)
        self.counts += self._shard.apply_whole(KeyedRows(prepared.batch, positions), NO_STEPS).counts
        return ahead

    def _judge(self) -> NDArray[np.bool_]:
        panes = self._shard.stage(Windows).dump()
        groups = _core.key_groups(keys_of(panes, self._plan))
        rows = np.bincount(groups, numbers_of(panes["rows"], np.int64), _core.KEY_GROUPS)
        return rows >= _LEAST_ROWS_PER_PANE * np.bincount(groups, minlength=_core.KEY_GROUPS)

    def panes(self, owners: int) -> list[Dumps]:
        return shared_out(self._shard.dump(), self._plan, owners)
