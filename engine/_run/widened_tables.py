"""Joins the results of one run, whose types may have widened between them."""

from collections.abc import Sequence

import pyarrow as pa

from engine._arrow.layouts import laid_out
from engine._arrow.rows import join_tables
from engine._sources.schemas import conform, widened_schema

_WHAT = "an earlier result"


def as_one_table(tables: Sequence[pa.Table]) -> pa.Table:
    """Return the rows of all the tables, in types that hold them all. Nothing is copied if the types are the same."""
    schema, filled = tables[-1].schema, [table for table in tables if table.num_rows]
    others = [table.schema for table in filled if table.schema != schema]
    if not others:
        return join_tables(tables)
    for other in dict.fromkeys(others):
        schema = widened_schema(schema, other, _WHAT, to_text=True)
    batches = (batch for table in filled for batch in table.to_batches())
    return pa.Table.from_batches([_converted(batch, schema) for batch in batches], schema)


def _converted(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    for position, field in enumerate(batch.schema):
        # A large integer is rounded, as it would have been in a column that had held floats from the start.
        if pa.types.is_integer(field.type) and pa.types.is_floating(type := schema.field(field.name).type):
            batch = batch.set_column(position, field.name, batch.column(position).cast(type, safe=False))
    columns = conform(batch, schema, {}, _WHAT).columns
    return pa.RecordBatch.from_arrays(list(map(laid_out, columns, schema.types)), schema=schema)
