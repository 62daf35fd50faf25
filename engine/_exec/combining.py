"""Aggregates the rows of batches with few keys before they reach their shards. `windows/combiner.pyx` has the rules.

This changes the speed, and never the result. Threads do it as they read, and Ray's workers before the shuffle.
"""

from typing import Self

from engine import _core
from engine._graph.contract import KeyedRows
from engine._graph.segment import Segment
from engine._graph.shortcuts import TakesLogRows, first_node
from engine._kernels.windows.combiner import Combiner
from engine._run.prepare import Prepared
from engine._run.steps import Steps
from engine._run.time import Time

LEAST_ROWS = 1 << 14
LEAST_HEAD = 1 << 11
_BATCHES_TO_REST, _ROWS_PER_HEAD_ROW = 16, 8
_MOST_SHARDS = 4
"""Shards that only merge and fire have little to do, and each costs Python calls for every batch."""
_ROWS_PER_RESULT = 32
"""Merging and firing a window takes about as long as this many rows would."""


class Combining:
    """Combines the batches of one log, and skips a few after one for which that did not pay. Threads share it."""

    def __init__(self, node: TakesLogRows, first: Combiner, threads: int) -> None:
        self.node, self._idle, self._rest = node, [first], 0
        # With one thread, no batch is scanned between the making of a `ScanAhead` and its turn.
        self._least_head = self._head = 0 if threads == 1 else LEAST_HEAD
        self._rows = 0
        """The number of rows that have been combined and confirmed."""

    @classmethod
    def of(cls, segment: Segment, log: int, threads: int = 1) -> Self | None:
        node = first_node(segment, log)
        first = None if node is None else node.combiner()
        return None if node is None or first is None else cls(node, first, threads)

    def _is_worth_trying(self, rows: KeyedRows) -> bool:
        if rows.batch.rows < LEAST_ROWS or rows.batch.key_codes is None or rows.positions is not None:
            return False
        is_rested, self._rest = self._rest <= 0, self._rest - 1
        return is_rested

    def _combined(self, rows: KeyedRows, first_row: int, steps: Steps, watermark: int) -> KeyedRows | None:
        try:
            combiner: Combiner | None = self._idle.pop()
        except IndexError:
            combiner = self.node.combiner()
        assert combiner is not None
        found = _core.combine(combiner, rows.batch, first_row, steps, watermark)
        self._idle.append(combiner)
        if found is None:
            self._rest = _BATCHES_TO_REST
            return None
        return KeyedRows(*found, rows.columns)

    def after_scan(self, rows: KeyedRows, steps: Steps, watermark: int) -> KeyedRows | None:
        """Combine rows that meet no higher watermarks than this one and then those of the steps."""
        return self._combined(rows, 0, steps, watermark) if self._is_worth_trying(rows) else None

    def before_scan(self, time: Time, prepared: Prepared, rows: KeyedRows) -> KeyedRows | None:
        """Combine rows by a scan ahead of their turn. The result holds only if `confirm` says so after the scan."""
        if not self._is_worth_trying(rows):
            return None
        prepared.ahead = ahead = time.scan_ahead(prepared, min(self._head, rows.batch.rows // _ROWS_PER_HEAD_ROW))
        return None if ahead is None else self._combined(rows, ahead.head, ahead.steps, ahead.watermark)

    def confirm(self, prepared: Prepared, combined: KeyedRows) -> bool:
        """Return whether the scan ahead was right. If not, later ones leave more rows to the serial scan."""
        ahead, rows = prepared.ahead, combined.batch.rows
        assert ahead is not None
        if ahead.is_confirmed:
            self._head = max(self._head * 15 // 16, self._least_head)
            self._rows += rows - combined.count_of_rows
        elif ahead.head < rows // _ROWS_PER_HEAD_ROW:
            self._head = max(2 * ahead.head, LEAST_HEAD)
        else:
            self._rest = _BATCHES_TO_REST
        return ahead.is_confirmed

    def load_left(self, rows: int, results: int) -> tuple[int, int]:
        """Return the work that so many rows and results have left to the shards, and the most shards that could pay."""
        if 2 * self._rows <= rows:
            return rows, _core.KEY_GROUPS
        return rows - self._rows + _ROWS_PER_RESULT * results, _MOST_SHARDS
