"""Defines the results and the stats of a join."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from engine._run.result_base import ResultBase, tables_of
from engine._run.results import Stats, account_of
from engine._run.widened_tables import as_one_table


@dataclass(frozen=True, kw_only=True, repr=False)
class SideStats(Stats):
    """The counts of one side. Its accepted rows are those that took part in the join."""

    unmatched: int = 0
    """Accepted rows that are known to have no match. A window join counts each row once for each window."""
    waiting: int = 0
    """Accepted rows that are held, counted likewise."""


@dataclass(frozen=True, kw_only=True)
class JoinStats:
    left: SideStats
    right: SideStats
    emitted: int = 0
    """The number of rows in `joined`, or in `windows`."""
    open_windows: int = 0
    state_bytes: int = 0
    this_call: "JoinStats | None" = field(default=None, compare=False, repr=False)
    """From `write` with a checkpoint: the same counts, for this call alone."""

    @property
    def rows(self) -> int:
        """The rows read from both sides."""
        return self.left.rows + self.right.rows

    @property
    def late(self) -> int:
        """The late rows of both sides."""
        return self.left.late + self.right.late


@dataclass(frozen=True, repr=False)
class SideResult:
    """The late and rejected rows of one side, with its counts so far."""

    late: pa.Table
    rejected: pa.Table
    stats: SideStats

    def __repr__(self) -> str:
        return f"<SideResult: {len(self.late):,} late, {len(self.rejected):,} rejected>"


@dataclass(frozen=True, repr=False)
class JoinResult(ResultBase):
    """The output of a join: `joined` or, after `then`, `windows`, and each side's late and rejected rows."""

    _name: str
    _table: pa.Table
    left: SideResult
    right: SideResult
    stats: JoinStats

    @property
    def joined(self) -> pa.Table:
        return self._table_called("joined")

    @property
    def windows(self) -> pa.Table:
        return self._table_called("windows")

    def _table_called(self, name: str) -> pa.Table:
        if name != self._name:
            raise AttributeError(f"This join's results have {self._name}, in place of {name}.")
        return self._table

    def __repr__(self) -> str:
        late = f"{len(self.left.late):,} left and {len(self.right.late):,} right rows late"
        return f"<JoinResult: {len(self._table):,} {'joined rows' if self._name == 'joined' else 'windows'}, {late}>"

    def _tables(self) -> dict[str, pa.Table]:
        sides = {"left": self.left, "right": self.right}.items()
        set_aside = {f"{name}_{kind}": getattr(side, kind) for name, side in sides for kind in ("late", "rejected")}
        return {self._name: self._table, **set_aside}

    def _accounts(self) -> list[str]:
        return [f"left: {account_of(self.left.stats)}", f"right: {account_of(self.right.stats)}"]


def all_together(results: Sequence[JoinResult]) -> JoinResult:
    last = results[-1]
    if len(results) == 1:
        return last
    rows, left_late, left_rejected, right_late, right_rejected = map(
        as_one_table, zip(*(tables_of(each).values() for each in results), strict=True)
    )
    left, right = (
        SideResult(left_late, left_rejected, last.left.stats),
        SideResult(right_late, right_rejected, last.right.stats),
    )
    return JoinResult(last._name, rows, left, right, last.stats)
