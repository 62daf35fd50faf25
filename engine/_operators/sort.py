"""The operator that emits each key's rows in order of time. It is the base of those that need rows in that order."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

import pyarrow as pa

from engine import _core
from engine._graph import contract
from engine._graph.contract import Context, KeyedRows, Message, Operator
from engine._graph.node import Deferral, Node, Scope, Source, StepUse
from engine._graph.tables import StateTable, TableRows
from engine._operators.time_buffer import TimeBuffer
from engine._run.counts import Size
from engine._run.steps import NO_STEPS, Moment, moment_after

_LONGER_BATCHES = 3
"""Without a memory limit, batches are this much longer. More rows of a key then share one fetch of its state."""


class SortNode(Node):
    """Sorts `CarriedRows`. `order` names the column of the time, and then those that order the rows of one time."""

    scope, step_use = Scope.ONE_KEY, StepUse.LAST
    step_name = ""
    """The words by which an error in a row refers to the step of a flow."""

    def __init__(self, source: Source, order: Sequence[str], table: str, *, owns_rows: bool = False) -> None:
        """With `owns_rows`, nothing can change the memory of a batch that has come, so it is held without a copy."""
        super().__init__(source)
        self.sorted_by, self.table, self.owns_rows = order, table, owns_rows

    def operator(self, context: Context) -> "Sort":
        return Sort(self, context)

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        return {self.table: self.table_of(self.edge().schema), **self.own_tables()}

    def own_tables(self) -> Mapping[str, StateTable]:
        """Return the tables that a subclass keeps besides that of the rows which wait for the watermark."""
        return {}

    def table_of(self, schema: pa.Schema) -> StateTable:
        return StateTable(schema, set(schema.names) - {self.sorted_by[0]})

    def keys_of(self, table: str, rows: pa.RecordBatch) -> _core.Batch:
        return self.edge().keys_of(rows)  # type: ignore[no-any-return]

    def may_emit(self, deferral: Deferral) -> bool:
        return deferral.after[0] > deferral.before[0]


class Sort(Operator[KeyedRows, pa.Table]):
    """Holds rows until the watermark has passed them. A subclass gets them in order, through `take`."""

    def __init__(self, node: SortNode, context: Context) -> None:
        self._table, self._edge, self._disk = node.table, node.edge(), context.disk
        self._buffer = TimeBuffer(self._edge.schema, node.sorted_by)
        # A slice may keep a larger batch alive, which a memory limit would not see.
        self._copies = not node.owns_rows or context.has_limit or context.disk is not None
        self.batch_bytes = contract.OUTPUT_BYTES * (1 if context.has_limit or context.disk else _LONGER_BATCHES)
        self.reached: Moment = context.reached[0]
        """Where time stands after the latest message."""

    def take(self, rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Yield the results of the next rows, which include all the rows of their times."""
        yield rows

    def advance(self, watermark: int) -> Iterator[pa.RecordBatch]:
        """Yield the results that are due, now that all the rows before the watermark have been taken."""
        return iter(())

    def process(self, port: int, message: Message[KeyedRows]) -> Iterator[Message[pa.Table]]:
        if message.rows is not None:
            rows = self._edge.portable(message.rows.only(None))
            self._buffer.add(rows, message.rows.positions, is_borrowed=self._copies)
        self.reached = moment_after(message.steps, self.reached)
        watermark, latest = self.reached[0], None
        # The last results go with the steps, which saves a message.
        for batch in self._results(watermark):
            if latest is not None:
                yield Message(latest, NO_STEPS, False)
            latest = pa.Table.from_batches([batch])
        yield Message(latest, message.steps, message.last)

    def _results(self, watermark: int) -> Iterator[pa.RecordBatch]:
        yield from chain.from_iterable(map(self.take, self._buffer.release(watermark, self.batch_bytes)))
        yield from self.advance(watermark)

    @property
    def own_size(self) -> Size:
        """The size of what a subclass keeps besides the rows that wait for the watermark."""
        return Size()

    @property
    def size(self) -> Size:
        return self.own_size + Size(0, self._buffer.nbytes)

    def dump(self) -> Iterator[TableRows]:
        return ((self._table, batch) for batch in self._buffer.dump())

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        self._buffer.add(rows)

    def make_room(self) -> bool:
        assert self._disk is not None
        if 4 * self._buffer.nbytes > self._disk.room:
            self._buffer.shelve(self._disk)
        return self.own_size.state_bytes <= self._disk.limit
