"""Defines the results and the stats of a join."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from engine._run.result_base import ResultBase, tables_of
from engine._run.results import Stats, account_of
from engine._run.widened_tables import as_one_table


@dataclass(frozen=True, kw_only=True, repr=False)
class SideStats(Stats):
    """These are the counts of one side of a join. Besides those of `Stats`, there are two.

    In those two, a window join counts a row once for each of its windows.

    Attributes:
        unmatched: The accepted rows that are known to have no match.
        waiting: The accepted rows that are held, since a later row may still match them.
    """

    unmatched: int = 0
    waiting: int = 0


@dataclass(frozen=True, kw_only=True)
class JoinStats:
    """These are the counts of a join since its start.

    Attributes:
        left: The counts of the left log.
        right: The counts of the right log.
        emitted: The rows of `joined`, or of `windows`.
        open_windows: The open windows of `then`.
        state_bytes: The memory that the state takes.
        this_call: From `write` with a checkpoint, the same counts for this call alone. Otherwise this is None.
    """

    left: SideStats
    right: SideStats
    emitted: int = 0
    open_windows: int = 0
    state_bytes: int = 0
    this_call: "JoinStats | None" = field(default=None, compare=False, repr=False)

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
    """This tells what became of the rows of one side of a join.

    Attributes:
        late: The rows that came behind their side's watermark, with the columns of `Result.late`.
        rejected: The bad rows, with the columns of `Result.rejected`.
        stats: The side's counts since the start.
    """

    late: pa.Table
    rejected: pa.Table
    stats: SideStats

    def __repr__(self) -> str:
        return f"<SideResult: {len(self.late):,} late, {len(self.rejected):,} rejected>"


@dataclass(frozen=True, repr=False)
class JoinResult(ResultBase):
    """This holds the output of a join, and each side's late and rejected rows.

    It prints and converts as a `Result` does.

    Attributes:
        left: What became of the rows of the left log.
        right: What became of the rows of the right log.
        stats: The counts since the start of the run.
    """

    _name: str
    _table: pa.Table
    left: SideResult
    right: SideResult
    stats: JoinStats

    @property
    def joined(self) -> pa.Table:
        """The joined rows, in no particular order.

        They have the key once, under the left's names, then the left's columns and then the right's. A right column
        whose name is taken gets `_right`. A window join adds `window_start` and `window_end`. Columns keep their types,
        except that dictionaries and runs are decoded at every depth.
        """
        return self._table_called("joined")

    @property
    def windows(self) -> pa.Table:
        """The windows, which a join with `then` gives in place of `joined`."""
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
