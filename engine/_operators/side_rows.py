"""The edge from one log of a join: each row's time, the columns that the join holds, and those that dedupe compares."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import int64_array, nulls_of
from engine._arrow.rows import with_large_offsets
from engine._arrow.types import Array, is_text
from engine._graph.contract import Context, KeyedRows, LateRows, Losses, Message
from engine._graph.edge import key_batch
from engine._graph.node import Read
from engine._join.plan import JoinPlan
from engine._kernels.base.columns import Column
from engine._kernels.joins.matchers import find_late
from engine._kernels.stages.dedupe import Verdict
from engine._operators.dedupe import Remembering, RememberingNode
from engine._operators.dedupe_memory import DedupeRules
from engine._operators.key_by import CarriedRows
from engine._plan.plan import Plan
from engine._plan.values import Values
from engine._run.counts import Counts
from engine._run.intake import Scanned
from engine._run.prepare import Prepared
from engine._run.steps import Steps


class SideRows(CarriedRows):
    """An edge that keeps times and steps in the log's own ticks, and keys as they came. The join converts them."""

    def __init__(self, plan: JoinPlan, side: int) -> None:
        self._plan, self._side, self._projection = plan, side, plan.sides[side].projection
        self.time, self.keys = "time", [match.values for match in plan.keys]
        self.schema = self._projection.with_times
        self._lanes = len(plan.sides[side].plan.lanes)
        self.drops_late_rows = not plan.sides[side].plan.job.dedupe  # As in a job, a late copy is a duplicate.

    def rows_of(self, prepared: Prepared) -> KeyedRows:
        """Convert a prepared batch. `admit` adds the rows' numbers later, if they need any."""
        columns = [prepared.times.events, *self._projection.columns(prepared)]
        names = self.schema.names[: len(columns)] + [f"lane{n}" for n in range(self._lanes)]
        return self.checked(pa.record_batch([*columns, *map(with_large_offsets, prepared.lanes)], names=names))

    def checked(self, columns: pa.RecordBatch) -> KeyedRows:
        """Return the columns as keyed rows. Raise InputError for a time or a key that the join cannot hold."""
        self._plan.check_times(self._side, self.times_of(columns))
        return self.restored(columns)

    def restored(self, portable: pa.RecordBatch) -> KeyedRows:
        lanes = [portable.column(at) for at in range(portable.num_columns - self._lanes, portable.num_columns)]
        return KeyedRows(_core.Batch(portable.column(0), self.compared_keys(portable), lanes), None, portable)

    def compared_keys(self, columns: pa.RecordBatch) -> list[Array]:
        return self.compared(map(columns.column, range(1, 1 + len(self.keys))))

    def compared(self, own_keys: Iterable[Array]) -> list[Array]:
        """Convert this side's keys to the form in which they meet those of the other side."""
        widened = (self._plan.widened(self._side, at, keys) for at, keys in enumerate(own_keys))
        return [match.comparable(keys) for match, keys in zip(self._plan.keys, widened, strict=True)]

    def admit(self, rows: KeyedRows, scanned: Scanned, watermark: int) -> tuple[KeyedRows, LateRows | None]:
        if self._projection.is_numbered and (prepared := scanned.prepared) is not None:
            first, numbers = scanned.first_row, prepared.chunk.numbers
            if numbers is None:
                numbers = np.arange(first, first + len(prepared.chunk.batch))
            if prepared.validation is not None and prepared.validation.passed is not None:
                numbers = numbers[prepared.validation.passed]
            rows = rows._replace(
                columns=rows.columns.add_column(len(self.schema) - 1, self.schema.names[-1], int64_array(numbers))
            )
        return super().admit(rows, scanned, watermark)


class SideDedupeNode(RememberingNode):
    """Dedupes a side by its keys as they came, since the join may convert several different keys to one.

    The state still goes wherever the join's own form of those keys goes.
    """

    def __init__(self, source: Read, plan: Plan, table: str) -> None:
        super().__init__(source, DedupeRules(plan, knows_windows=False), table)
        self.gives = source.gives

    def operator(self, context: Context) -> "SideDedupe":
        return SideDedupe(self, context)

    def keys_of(self, table: str, rows: pa.RecordBatch) -> _core.Batch:
        keys = map(_as_it_came, self.plan.keys, rows.columns)
        return key_batch(self.edge().compared(keys), rows.num_rows)


class SideDedupe(Remembering[KeyedRows]):
    """Drops the duplicates, and then the rows that are late for the join."""

    def __init__(self, node: SideDedupeNode, context: Context) -> None:
        super().__init__(node, context)
        self._node = node

    def process(self, port: int, message: Message[KeyedRows]) -> Iterator[Message[KeyedRows]]:
        rows = None if message.rows is None else self._sifted(message.rows, message.steps)
        self._advance(message.steps)
        yield Message(rows, message.steps, message.last)

    def _sifted(self, rows: KeyedRows, steps: Steps) -> KeyedRows:
        plan, batch, kernel = self._node.plan, rows.batch, self._memory.kernel
        keys = (Column(key.adapt(rows.columns.column(at))) for at, key in enumerate(plan.keys, 1))
        columns = (*keys, *(batch.lanes[lane] for lane in plan.dedupe_lanes))
        behind, watermarks = find_late(self._node.edge().times_of(rows.columns), steps, self._memory.watermark)
        verdicts = np.zeros(batch.rows, np.uint8)
        verdicts[behind] = Verdict.LATE
        self._memory.recall(columns, batch.rows)
        kept, _ = kernel.sift(columns, batch.times, None, rows.positions, steps, 0, None, verdicts)
        is_late, duplicates = verdicts[kept] == Verdict.LATE, rows.count_of_rows - len(kept)
        late = kept[is_late].astype(np.int64)
        found = LateRows(late, watermarks[np.searchsorted(behind, late)]) if len(late) else None
        self._losses.append(
            Losses(self._node.log, Counts(filtered=duplicates, duplicates=duplicates, late=len(late)), found)
        )
        return rows.only(kept[~is_late])


def _as_it_came(key: Values, saved: Array) -> Array:
    if pa.types.is_null(key.type):
        return nulls_of(len(saved))
    if key.real:
        return saved.cast(key.type)
    return saved.view(pa.large_string()) if is_text(key.stored) else saved
