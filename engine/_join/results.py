"""Defines the results and the stats of a join."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from engine._run.display import table_html
from engine._run.results import Stats, as_pandas, as_polars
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
class JoinResult:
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

    def _repr_html_(self) -> str:
        tables = tables_of(self).items()
        return "".join(
            table_html(name.replace("_", ", ").capitalize(), each)
            for name, each in tables
            if len(each) or each is self._table
        )

    def to_polars(self) -> Any:
        """Return the joined rows, or the windows, as a Polars DataFrame."""
        return as_polars(self._table)

    def to_pandas(self) -> Any:
        """Return the joined rows, or the windows, as a pandas DataFrame. Integers with nulls stay integers."""
        return as_pandas(self._table)


def tables_of(result: JoinResult) -> dict[str, pa.Table]:
    """Return the tables by the names of their folders. The joined rows or the windows come first."""
    sides = {"left": result.left, "right": result.right}
    set_aside = {f"{name}_{kind}": getattr(side, kind) for name, side in sides.items() for kind in ("late", "rejected")}
    return {result._name: result._table, **set_aside}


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
