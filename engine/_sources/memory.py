"""Reads objects in this process: tables, streams of batches and lazy queries."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from engine._arrow.columns import search_fields
from engine._arrow.rows import join_batches, row_bytes
from engine._errors import InputError
from engine._sources.contract import BATCH_BYTES, BATCH_ROWS, Chunk, Needs, Piece, Source, rows_that_fit, scale_of
from engine._sources.python_data import chunk_of, from_python, is_of_bad_cells, is_python_table
from engine._sources.relations import RelationReader, is_relation
from engine._sources.schemas import conform, likely_columns, merge_schemas, needed_positions, widened_schema

_SMALL_BATCH = BATCH_ROWS // 32
_SAMPLE_ROWS = 256


class BatchPiece(Piece):
    """A piece whose rows are in memory already."""

    def __init__(self, batch: pa.RecordBatch, size: int, file: str | None = None) -> None:
        self.batch, self.size, self.file = batch, size, file
        self.rows, self.held = batch.num_rows, size

    def __getstate__(self) -> dict[str, Any]:
        # A slice would be pickled with all of the buffers that it is cut from.
        return {**self.__dict__, "batch": join_batches([self.batch])}

    def chunks(self) -> Iterator[Chunk]:
        yield chunk_of(self.batch, self.file)


def sliced(batch: pa.RecordBatch, scale: int = 1) -> Iterator[pa.RecordBatch]:
    """Slice a large batch. The slices are twice the usual size, because no decoder has to keep them in cache."""
    most = 2 * rows_that_fit(row_bytes(batch) / scale, scale * BATCH_ROWS)
    return (batch.slice(start, most) for start in range(0, batch.num_rows, most))


def resized(batches: Iterable[pa.RecordBatch], scale: int = 1) -> Iterator[pa.RecordBatch]:
    """Yield the same rows, with large batches sliced and consecutive small ones concatenated."""
    small: list[pa.RecordBatch] = []
    rows = nbytes = 0
    for batch in batches:
        size = batch.num_rows * row_bytes(batch) if batch.num_rows < _SMALL_BATCH else BATCH_BYTES
        if small and (nbytes + size > BATCH_BYTES or rows + batch.num_rows > BATCH_ROWS):
            yield from _try_to_join(small)
            small, rows, nbytes = [], 0, 0
        if size >= BATCH_BYTES:
            yield from sliced(batch, scale)
        elif batch.num_rows:
            small.append(batch)
            rows, nbytes = rows + batch.num_rows, nbytes + size
    yield from _try_to_join(small)


def _try_to_join(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    try:
        return [join_batches(batches)] if len(batches) > 1 else batches
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError):
        return batches  # Their dictionaries or strings do not fit in one array.


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for an instance of a library's class, without importing the library."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_arrow(value: object) -> bool:
    return hasattr(value, "__arrow_c_stream__") or hasattr(value, "__arrow_c_array__")


@contextmanager
def _explaining_conversion_errors(data: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, ValueError, TypeError, OverflowError, OSError) as error:
        raise InputError(
            f"The {type(data).__name__} cannot be read as a table of named columns, each of one type: {error}"
        ) from error


def as_table(data: Any, needs: Needs | None = None) -> pa.Table:
    """Convert any library's batch or table to Arrow. Data frames convert only the columns in `needs`."""
    if isinstance(data, pa.Table):
        return data
    is_rows = isinstance(data, list | tuple) and all(isinstance(each, Mapping) for each in data[:1])
    if not (is_arrow(data) or is_rows or is_python_table(data)):
        raise InputError(
            f"A {type(data).__name__} is not a batch of rows. Give a pyarrow, Polars or pandas table, "
            "a list of dicts, or a dict of columns."
        )
    with _explaining_conversion_errors(data):
        if not is_arrow(data):
            return from_python(data, needs)
        if needs is not None and _is_empty_frame(data, needs):
            return pa.table({})
        if is_instance(data, "pandas", "DataFrame"):
            named_index = any(name is not None for name in data.index.names)
            if needs is not None:
                data = data[likely_columns(list(data.columns), needs, data.index.names)]
            return pa.Table.from_pandas(data, preserve_index=named_index, nthreads=1)
        if is_instance(data, "polars", "DataFrame"):
            data = data if needs is None else data.select(likely_columns(data.columns, needs))
            # Old versions of Polars abort the process on some lists in __arrow_c_stream__.
            return data.to_arrow(compat_level=sys.modules["polars"].CompatLevel.newest())  # type: ignore[no-any-return]
        return pa.table(data)


def _is_empty_frame(data: Any, needs: Needs) -> bool:
    """Whether `data` is a data frame that has no rows and lacks a required column, which is then no error."""
    if not any(is_instance(data, library, "DataFrame") for library in ("pandas", "polars")) or len(data):
        return False
    return not {name.partition(".")[0] for name in needs.given(data.columns.__contains__).required} <= set(data.columns)


def _positions_to_read(schema: pa.Schema, needs: Needs) -> tuple[list[int], list[int]]:
    """Return the positions of the needed columns, and those of the bad cells that came with them."""
    bad_cells = [position for position, name in enumerate(schema.names) if is_of_bad_cells(name)]
    return [position for position in needed_positions(schema, needs) if position not in bad_cells], bad_cells


class TableSource(Source):
    rereadable = True

    def __init__(self, table: pa.Table, needs: Needs) -> None:
        columns, bad_cells = _positions_to_read(table.schema, needs)
        self.table, self._scale = table.select(columns + bad_cells), scale_of(needs.batch_rows)
        self.schema, self.size = table.select(columns).schema, table.num_rows

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        return (BatchPiece(batch, batch.num_rows) for batch in resized(self.table.to_batches(), self._scale))


class NoRows(Source):
    """A source with neither rows nor columns."""

    schema, rereadable = None, True

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        return iter(())


class BatchSource(Source):
    """A stream of batches that can be read once. Small batches are not combined, as the next may come much later."""

    def __init__(self, schema: pa.Schema | None, batches: Iterator[pa.RecordBatch], needs: Needs) -> None:
        self._batches: Iterator[pa.RecordBatch] | None = batches
        self._needs, self._whole = replace(needs, schema=schema).given(bool) if schema else needs, schema
        self._columns, self._bad_cells = ([], []) if schema is None else _positions_to_read(schema, needs)
        self.schema = None if schema is None else pa.schema([schema.field(index) for index in self._columns])

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        batches, self._batches = self._batches, None
        if batches is None:
            raise InputError("This source can be read only once. Save it to a file, or collect it into a table.")
        return (BatchPiece(part, 0) for batch in batches for part in sliced(self._select_and_widen(batch)))

    def _select_and_widen(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if batch.schema == self._whole:
            return batch.select(self._columns + self._bad_cells)
        assert self.schema is not None
        columns, bad_cells = _positions_to_read(batch.schema, self._needs)
        rows = batch.select(columns)
        schema = widened_schema(self.schema, rows.schema, "a later batch", to_text=self.guesses_types)
        rows = conform(rows, merge_schemas([("a later batch", schema)]), {}, "a later batch")
        for position in bad_cells:
            rows = rows.append_column(batch.field(position), batch.column(position))
        return rows


def open_stream(source: Any, needs: Needs) -> Source:
    """Open a DuckDB relation, or any other object that has `__arrow_c_stream__`."""
    if is_relation(source):
        relation = RelationReader(source, needs)
        return BatchSource(relation.schema, iter(relation), needs)
    with _explaining_conversion_errors(source):
        reader = source if isinstance(source, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(source)

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            yield from reader
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"The stream of batches failed: {error}") from error

    return BatchSource(reader.schema, batches(), needs)


def open_dataset(dataset: Any, needs: Needs) -> Source:
    names = [dataset.schema.field(index).name for index in needed_positions(dataset.schema, needs)]
    options = {"columns": names, "use_threads": needs.threads > 1, "batch_readahead": 2, "fragment_readahead": 1}
    rows = BATCH_ROWS
    if is_instance(dataset, "pyarrow.dataset", "FileSystemDataset"):  # Other datasets may be readable only once.
        with _explaining_conversion_errors(dataset):
            first = dataset.head(_SAMPLE_ROWS, batch_size=_SAMPLE_ROWS, **options).to_batches()
        rows = rows_that_fit(max(map(row_bytes, first), default=0), rows)
    scanner = dataset.scanner(batch_size=rows, **options)
    return open_stream(scanner.to_reader(), needs)


def open_lazy_frame(frame: Any, needs: Needs) -> Source:
    def frames() -> Iterator[object]:
        try:
            query = frame.select(likely_columns(frame.collect_schema().names(), needs))
            yield query.clear().collect()
            # Polars before 1.34 can only give the whole result.
            yield from query.collect_batches() if hasattr(query, "collect_batches") else [query.collect()]
        except sys.modules["polars"].exceptions.PolarsError as error:
            raise InputError(f"The LazyFrame failed: {error}") from error

    return open_iterable(frames(), needs)


def open_iterable(items: Iterable[object], needs: Needs) -> Source:
    """Open an iterable of batches or tables of any library. The first item that has rows sets the types."""
    rest, first = iter(items), None
    tables = (as_table(item, replace(needs, is_growing=True)) for item in rest)
    for table in tables:
        has = partial(search_fields, table.schema)
        if table.num_rows or all(map(has, needs.given(has).required)):
            first = table
        if table.num_rows:
            break
    if first is None:
        return BatchSource(None, iter(()), needs)

    def batches(first: pa.Table) -> Iterator[pa.RecordBatch]:
        # A later row may lack a key that an earlier one had, so each list of rows is read with the schema so far.
        later = (as_table(item, needs if is_arrow(item) else replace(needs, schema=source.schema)) for item in rest)
        return (batch for table in itertools.chain([first], later) for batch in table.to_batches() if batch.num_rows)

    source = BatchSource(first.schema, batches(first), needs)
    return source
