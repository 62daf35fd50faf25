"""Maps a job's columns to the leaves of a Parquet file, and gives them the input's names and types."""

import base64
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from engine._arrow.columns import column_names, column_type, names_along, search_fields
from engine._arrow.types import Field, inner_fields, is_text, value_type
from engine._sources.contract import Needs
from engine._sources.files.defaults import roots_with_defaults, with_defaults
from engine._sources.files.flat_columns import FlatColumn, flat_column, has_faulty_writer
from engine._sources.files.footers import open_with_pyarrow
from engine._sources.files.random_access import RandomAccess
from engine._sources.files.statistics import has_bounds
from engine._sources.schemas import needed_paths
from engine._sources.tables.members import GONE, Member

NamePath = tuple[str, ...]


class Projection:
    """The mapping for all files of one schema. They share it, because it is slow to compute."""

    def __init__(self, parquet: pq.ParquetReader, needs: Needs, member: Member | None) -> None:
        stored, paths = parquet.schema_arrow, [tuple(path) for path in parquet.column_paths]
        self._table = None if member is None else Member(member.table, member.schema, defaults=member.defaults)
        whole = stored if member is None else member.renamed(stored)
        self.names, self.batch_rows = list(column_names(whole)), needs.batch_rows
        needed = (path for path in needed_paths(whole, needs) if not whole.field(path[0]).name.startswith(GONE))
        wanted = {names_along(stored, path) for path in needed}
        roots = dict(zip(stored.names, whole.names, strict=True))
        self._defaulted = set() if member is None else roots_with_defaults(member, whole, needs)
        """The columns that lack a nested field with a default. They are read whole, to know their nulls."""
        wanted |= {(name,) for name, root in roots.items() if root in self._defaulted}
        self.roots = {
            leaf: roots[path[0]]
            for leaf, path in enumerate(paths)
            if any(path[: end + 1] in wanted for end in range(len(path)))
        }
        """Maps the index of each leaf to read to the name of its top-level column."""
        self.int96 = [leaf for leaf in self.roots if parquet.metadata.schema.column(leaf).physical_type == "INT96"]
        self._instants = {paths[leaf] for leaf in self.int96 if _is_instant(paths[leaf], parquet.metadata, needs)}
        as_read = parquet.read_row_groups([], list(self.roots), use_threads=False).schema
        self.schema = self._as_in_input(as_read)
        self.nests_dictionaries = any(map(_nests_dictionaries, self.schema.types))
        """Whether a column has a nested dictionary, which pyarrow cannot read across row groups."""
        self.labels = [
            leaf
            for leaf, root in self.roots.items()
            if len(paths[leaf]) == 1 and root in needs.labels and _can_be_dictionary(value_type(whole.field(root).type))
        ]
        self.flat: dict[int, FlatColumn] = {}
        """The leaves whose types the page reader knows. It reads them wherever it knows the encodings too."""
        if not has_faulty_writer(parquet.metadata):
            for leaf in self.roots:
                if len(paths[leaf]) == 1 and (at := as_read.get_field_index(paths[leaf][0])) >= 0:
                    column = flat_column(parquet.metadata.schema.column(leaf), as_read.field(at), leaf in self.labels)
                    if column is not None:
                        self.flat[leaf] = column
        self.bounded: dict[NamePath, tuple[int, pa.DataType]] = {}
        """Maps the path of each column whose statistics are needed to its leaf and its type."""
        bounded = list(needs.sieve.columns if needs.sieve else ())
        if member is not None and needs.time_order is not None:
            bounded.append(needs.time_order.column)
        for name in bounded:
            path = search_fields(whole, name)
            if path and names_along(stored, path) in paths and has_bounds(type := value_type(column_type(whole, path))):
                self.bounded[names_along(whole, path)] = paths.index(names_along(stored, path)), type

    def reads_like(self, other: "Projection") -> bool:
        """Whether the page reader gives the same batches under both, although the files' metadata may differ."""
        return self is other or (self.flat == other.flat and self.schema.equals(other.schema))

    def _as_in_input(self, stored: pa.Schema) -> pa.Schema:
        if self._instants:
            stored = pa.schema(self._with_zones(stored, ()))
        return stored if self._table is None else self._table.renamed(stored)

    def _with_zones(self, fields: Iterable[Field], above: NamePath) -> list[Field]:
        zoned = []
        for field in fields:
            if (*above, field.name) in self._instants:
                field = field.with_type(pa.timestamp("us", "UTC"))
            elif pa.types.is_struct(field.type):
                field = field.with_type(pa.struct(self._with_zones(field.type, (*above, field.name))))
            zoned.append(field)
        return zoned

    def viewed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Give a batch of the file the input's column names, time zones and nested defaults."""
        if (self._table is None and not self._instants) or not batch.num_columns:
            return batch
        schema = self._as_in_input(batch.schema)
        columns = zip(batch.columns, schema.types, strict=True)
        arrays = [a if a.type == type else a.view(type) for a, type in columns]
        for at, name in enumerate(schema.names):
            if self._table is not None and name in self._defaulted:
                arrays[at] = with_defaults(arrays[at], self._table.schema.field(name).type, self._table.defaults)
        return pa.RecordBatch.from_arrays(arrays, schema.names)


class Projections:
    """Caches the last projection, and reuses it for the next file if that has the same schema."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._latest: tuple[object, Projection] | None = None

    def of(self, file: RandomAccess, description: bytes, member: Member | None) -> Projection:
        """Return the projection for a footer's `description`. Only for a new one must pyarrow open the file."""
        details = description, member and member.table
        if self._latest is None or self._latest[0] != details:
            self._latest = details, Projection(open_with_pyarrow(file), self._needs, member)
        return self._latest[1]


def _is_instant(names: NamePath, metadata: pq.FileMetaData, needs: Needs) -> bool:
    """Whether an INT96 column is in UTC. It is, unless the run's or the file's Arrow schema has it without a zone."""
    given, known = metadata.metadata or {}, needs.schema
    if known is None and b"ARROW:schema" in given and not any(key.startswith(b"org.apache.spark") for key in given):
        known = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(given[b"ARROW:schema"])))
    fields: Sequence[Field] = list(known or ())
    type = None
    for name in names:
        type = next((field.type for field in fields if field.name == name), pa.null())
        fields = inner_fields(type)
    return type is None or not pa.types.is_timestamp(type) or type.tz is not None


def _can_be_dictionary(type: pa.DataType) -> bool:
    return bool(is_text(type) or pa.types.is_binary(type) or pa.types.is_large_binary(type))


def _nests_dictionaries(type: pa.DataType) -> bool:
    inner = (type.field(index).type for index in range(type.num_fields))
    return any(pa.types.is_dictionary(each) or _nests_dictionaries(each) for each in inner)
