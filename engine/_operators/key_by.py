"""The edge for rows that keep all their columns, and the operator that puts a table on such an edge."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import long_batches, take_rows
from engine._graph.contract import Context, KeyedRows, Message, Operator
from engine._graph.edge import Edge, key_batch
from engine._graph.node import Source, Stateless
from engine._plan.values import Values
from engine._run.steps import NO_STEPS


class CarriedRows(Edge):
    """An edge whose rows keep their `columns` as a record batch, which is also their portable form."""

    drops_late_rows = True

    def __init__(self, schema: pa.Schema, time: str, key: Sequence[str]) -> None:
        self.schema, self.time, self._key = schema, time, key
        self.keys = [Values(schema.field(name).type) for name in key]

    def portable(self, rows: KeyedRows) -> pa.RecordBatch:
        columns: pa.RecordBatch = rows.columns
        return columns if rows.positions is None else take_rows(columns, int64_array(rows.positions.astype(np.int64)))

    def restored(self, portable: pa.RecordBatch) -> KeyedRows:
        keys = [values.adapt(portable[name]) for values, name in zip(self.keys, self._key, strict=True)]
        return KeyedRows(key_batch(keys, portable.num_rows), None, portable)

    def times_of(self, columns: pa.RecordBatch) -> Int64s:
        return numbers_of(columns[self.time], np.int64)


class KeyBy(Stateless, Operator[pa.Table, KeyedRows]):
    def __init__(self, source: Source, edge: CarriedRows) -> None:
        super().__init__(source)
        self.gives: CarriedRows = edge

    def operator(self, context: Context) -> Self:
        return self

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[KeyedRows]]:
        for batch in () if message.rows is None else long_batches(message.rows):
            yield Message(self.gives.restored(batch), NO_STEPS, False)
        yield Message(None, message.steps, message.last)
