"""The operator that emits each key's rows in order of time, once the watermark has passed them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import int64_array, numbers_of
from engine._arrow.rows import bytes_of, join_batches, take_rows
from engine._graph import contract
from engine._graph.contract import Context, KeyedRows, Message, Operator
from engine._graph.node import Node, Read, Scope, StepUse
from engine._graph.tables import StateTable, TableRows
from engine._operators.shelves import in_blocks
from engine._run.counts import Size
from engine._run.steps import NO_STEPS, START, moment_after


class SortNode(Node):
    """Sorts `CarriedRows`. `order` names the columns of integers, or times, to sort by, with the time first."""

    scope, step_use = Scope.ONE_KEY, StepUse.LAST

    def __init__(self, source: Node | Read, order: Sequence[str], table: str) -> None:
        super().__init__(source)
        self.sorted_by, self.table = order, table

    def operator(self, context: Context) -> "Sort":
        return Sort(self)

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        schema = self.edge().schema
        return {self.table: StateTable(schema, set(schema.names).difference(self.sorted_by))}

    def keys_of(self, table: str, rows: pa.RecordBatch) -> _core.Batch:
        return self.edge().keys_of(rows)  # type: ignore[no-any-return]


class Sort(Operator[KeyedRows, pa.Table]):
    def __init__(self, node: SortNode) -> None:
        self._node, self._edge = node, node.edge()
        self._held: list[tuple[int, int, pa.RecordBatch]] = []
        """Batches, each with its lowest time and its bytes."""

    def process(self, port: int, message: Message[KeyedRows]) -> Iterator[Message[pa.Table]]:
        if message.rows is not None and message.rows.count_of_rows:
            self.load(self._node.table, self._edge.portable(message.rows))
        watermark = moment_after(message.steps, START)[0]
        if due := [batch for lowest, _, batch in self._held if lowest < watermark]:
            self._held, rows = [each for each in self._held if each[0] >= watermark], join_batches(due)
            is_ready = self._edge.times_of(rows) < watermark
            if not is_ready.all():
                self.load(self._node.table, take_rows(rows, int64_array(np.flatnonzero(~is_ready))))
            ready = np.flatnonzero(is_ready)
            order = np.lexsort([numbers_of(rows[name], np.int64)[ready] for name in reversed(self._node.sorted_by)])
            for _, batch in in_blocks(rows, ready[order], contract.OUTPUT_BYTES):
                yield Message(pa.Table.from_batches([batch]), NO_STEPS, False)
        yield Message(None, message.steps, message.last)

    @property
    def size(self) -> Size:
        return Size(0, sum(size for _, size, _ in self._held))

    def dump(self) -> Iterator[TableRows]:
        return ((self._node.table, batch) for _, _, batch in self._held)

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        self._held.append((int(self._edge.times_of(rows).min()), bytes_of(rows), rows))
