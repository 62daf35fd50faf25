"""The rows that deduplication remembers, in memory and on disk."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import int64_array, numbers_of, view_of
from engine._arrow.blocks import SavedBlock
from engine._arrow.rows import take_rows
from engine._graph.contract import Disk
from engine._graph.tables import StateTable
from engine._kernels.base.columns import Column
from engine._kernels.stages.dedupe import Remembered
from engine._operators.shelves import in_blocks
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._run.widening import converting, widened_keys, widened_times
from engine._spec.windows import Session

CAUSE_OF_SIZE = (
    "the rows that dedupe remembers. A watermark that moves lets it forget them: try bounded(...), "
    "or a shorter dedupe_for (in a flow, within)"
)
_BLOCKS_IN_ROOM = 16


class DedupeRules:
    """What identifies a row and how long it is remembered, by the options of one plan. Threads share it."""

    def __init__(self, plan: Plan, *, knows_windows: bool, lateness: int | None = None) -> None:
        """With `knows_windows`, a row that is late for the plan's windows is not remembered.

        `lateness` takes the place of the plan's own, in ticks.
        """
        self.plan, self._knows_windows = plan, knows_windows
        self._lateness = plan.timing.lateness_rule | ({} if lateness is None else {"span": lateness})
        values = (plan.values[name] for name in plan.job.dedupe)
        self.saved_types = [each.as_saved() for each in (*plan.keys, *values)]

    def kernel(self, watermark: int) -> Remembered:
        """Return an empty set of rows."""
        timing, window, width = self.plan.timing, self.plan.job.window, len(self.plan.keys)
        grid, least_gap = None, 1
        if self._knows_windows and not isinstance(window, Session):
            grid = timing.grid()
        elif self._knows_windows and isinstance(window, Session) and window.within is None:
            least_gap = timing.span(window.gap, 1)
        sizes = [each.size for each in self.saved_types]
        return Remembered(
            sizes[:width], sizes[width:], grid, least_gap, self._lateness, timing.dedupe_span(), watermark
        )

    def state_table(self) -> StateTable:
        return StateTable.with_keys(DedupeMemory(self, UNSET, None).state().schema, len(self.plan.keys))

    def converted(self, rows: pa.RecordBatch, earlier: "DedupeRules") -> pa.RecordBatch:
        """Convert dumped rows from the rules of an earlier plan, whose types were narrower."""
        old, new = earlier.plan, self.plan
        with converting("the rows that dedupe remembers"):
            columns = list(map(widened_keys, rows.columns, old.keys, new.keys))
            for at, name in enumerate(new.job.dedupe, len(new.keys)):
                columns.append(widened_keys(rows.column(at), old.values[name], new.values[name]))
            return pa.record_batch([*columns, widened_times(rows["time"], old, new)], names=rows.schema.names)


class DedupeMemory:
    """One shard's remembered rows. `kernel` has those in memory, so `recall` must come before it sifts a batch."""

    def __init__(self, rules: DedupeRules, watermark: int, disk: Disk | None) -> None:
        self._rules, self.watermark, self._disk = rules, watermark, disk
        self.kernel = rules.kernel(watermark)
        self._shelved: list[tuple[SavedBlock, SavedBlock, int]] | None = None
        """Blocks on disk, each sorted by a hash: the hashes, the rows and their highest time."""

    def advance(self, watermark: int) -> None:
        self.watermark = watermark
        self.kernel.advance(watermark)

    def state(self) -> pa.RecordBatch:
        """Return the rows that are remembered in memory."""
        (cells, times), width = self.kernel.dump(), len(self._rules.plan.keys)
        names = [f"key{n}" if n < width else f"value{n - width}" for n in range(len(cells))]
        columns = [values.whole_from_cells(each) for values, each in zip(self._rules.saved_types, cells, strict=True)]
        return pa.record_batch([*columns, int64_array(times)], names=[*names, "time"])

    def dump(self) -> Iterator[pa.RecordBatch]:
        yield from (block.batch() for _, block, _ in self._shelved or ())
        yield self.state()

    def load(self, rows: pa.RecordBatch) -> None:
        """Load remembered rows. Where a row has several copies, the highest time counts."""
        if self._shelved is None:
            self._remember(rows)
        else:
            self._shelve(rows)

    def _remember(self, rows: pa.RecordBatch) -> None:
        self.kernel.load(tuple(map(Column, rows.columns[:-1])), numbers_of(rows["time"], np.int64))

    def make_room(self) -> None:
        assert self._disk is not None
        if 4 * self.kernel.state_bytes > self._disk.room:
            self._shelve(self.state())
            self.kernel = self._rules.kernel(self.watermark)

    def _shelve(self, state: pa.RecordBatch) -> None:
        assert self._disk is not None
        hashes, self._shelved = _core.key_hashes(tuple(state.columns[:-1]), state.num_rows), self._shelved or []
        order = np.argsort(hashes)
        with self._disk.scratch.writer() as writer:
            for part, rows in in_blocks(state, order, self._disk.room // _BLOCKS_IN_ROOM):
                highest = _core.extent(rows["time"])[1]
                self._shelved.append((writer.add(hashes[order[part]].tobytes()), writer.add(rows), highest))

    def recall(self, columns: tuple[Column, ...], count: int) -> None:
        """Load from disk every remembered row that these keys and values may duplicate."""
        if not self._shelved:
            return
        assert self._disk is not None
        paths, forgotten = {block.path for _, block, _ in self._shelved}, self.kernel.forgotten_until
        self._shelved = [each for each in self._shelved if each[2] > forgotten]
        self._disk.scratch.remove(paths - {block.path for _, block, _ in self._shelved})
        wanted = np.sort(_core.key_hashes(columns, count))
        for index, block, _ in self._shelved:
            hashes = view_of(index.read(), np.uint64)
            near = wanted[np.searchsorted(wanted, hashes[0]) : np.searchsorted(wanted, hashes[-1], "right")]
            if len(found := near[hashes[np.searchsorted(hashes, near)] == near]):
                self._remember(
                    take_rows(block.batch(), int64_array(np.flatnonzero(np.isin(hashes, found, kind="sort"))))
                )
