"""The state of operators as named tables, which is the only form in which snapshots, disks and Ray see it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import pyarrow as pa

Tables: TypeAlias = Mapping[str, Iterable[pa.RecordBatch]]
"""The batches of each table, in the order in which they are to be loaded."""
TableRows: TypeAlias = tuple[str, pa.RecordBatch]
"""A batch with the name of its table."""


class StateTable(NamedTuple):
    schema: pa.Schema
    nullable: Collection[str] = ()

    @classmethod
    def with_keys(cls, schema: pa.Schema, key_count: int) -> Self:
        """Describe a table that begins with the key, and has nulls nowhere else."""
        return cls(schema, schema.names[:key_count])


@dataclass(frozen=True)
class OnDisk:
    """Batches that are read as they are asked for, mostly in the order of key groups. They may not fit in memory."""

    read: Callable[[], Iterator[pa.RecordBatch]]

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self.read()


def mapped(
    change: Callable[[pa.RecordBatch], pa.RecordBatch], batches: Iterable[pa.RecordBatch]
) -> Iterable[pa.RecordBatch]:
    """Change every batch. Batches on disk are changed only as they are read."""
    return OnDisk(lambda: map(change, batches)) if isinstance(batches, OnDisk) else list(map(change, batches))


def rows_of_tables(tables: Tables, names: Iterable[str]) -> Iterator[TableRows]:
    """Yield the batches that have rows, of the named tables that are present."""
    return ((name, rows) for name in names for rows in tables.get(name, ()) if rows.num_rows)


def as_tables(state: Iterable[TableRows]) -> Tables:
    tables = defaultdict[str, list[pa.RecordBatch]](list)
    for name, rows in state:
        tables[name].append(rows)
    return dict(tables)
