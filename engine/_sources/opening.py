"""Opens any supported object as a `Source`."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import TypeGuard

import pyarrow as pa

from engine._arrow.columns import column_names
from engine._errors import InputError, JobError
from engine._sources import memory
from engine._sources.contract import BATCH_ROWS, Needs, Source
from engine._sources.description import Files
from engine._sources.files.following import FollowedFiles
from engine._sources.files.source import FileSource
from engine._sources.kafka.description import Kafka
from engine._sources.listing import list_files
from engine._sources.python_data import is_python_table, with_rows_gathered
from engine._sources.tables.objects import table_path


def open_source(source: object, needs: Needs) -> Source:
    """Open a source, and check that it has the needed columns. Read no more of it than that check takes."""
    if isinstance(source, Source):
        return source
    if isinstance(source, Kafka):
        from engine._sources.kafka.source import KafkaSource  # Other jobs need not wait for these imports.

        return KafkaSource(source, needs)
    files, source = named_files(source)
    if files is not None:
        return FollowedFiles(files, needs) if files.follow else FileSource(files, needs)
    if memory.is_instance(source, "polars", "LazyFrame"):
        return memory.open_lazy_frame(source, needs)
    if memory.is_instance(source, "pyarrow.dataset", "Dataset"):
        return memory.open_dataset(source, needs)
    if _is_in_memory(source) or is_python_table(source):
        table = memory.as_table(source, needs)
        return memory.TableSource(table, needs) if table.num_columns or table.num_rows else memory.NoRows()
    if memory.is_arrow(source):
        return memory.open_stream(source, needs)
    if _has_items(source):
        return _open_items(source, needs)
    raise InputError(
        f"A {type(source).__name__} is not a source of rows. Give a path, a list of paths, "
        "a pyarrow, Polars, pandas, DuckDB, Delta or Iceberg table, a list of dicts, or an iterable of batches."
    )


def names_of_columns(source: object) -> list[str]:
    """Return the names of all of a source's columns, or none unless it can be opened once more at no loss."""
    needs = Needs((), everything=True)
    # Looking for paths in any other iterable would use up its first item.
    files = named_files(source)[0] if isinstance(source, Files | str | os.PathLike | list | tuple) else None
    if files is not None:
        if all(each.filesystem is not None for each in list_files(files)):
            return list(column_names(FileSource(files, needs).schema))
    elif _is_in_memory(source) or is_python_table(source):
        return list(column_names(memory.as_table(source, needs).schema))
    return []


def is_followed(source: object) -> bool:
    return (isinstance(source, Kafka) and source.end is None) or (isinstance(source, Files) and source.follow)


def require_end(caller: str, *sources: object) -> None:
    if any(map(is_followed, sources)):
        raise JobError(
            f"{caller} needs a log that ends, and this one is followed. Give it an end; or follow it with replay, or "
            "with write and a checkpoint (--out DIR --checkpoint DIR)."
        )


def named_files(source: object) -> tuple[Files | None, object]:
    """Return the `Files` that a source names, or None, and the source to use instead of a consumed iterator."""
    if isinstance(source, Files):
        return source, source
    if isinstance(source, str | os.PathLike) or table_path(source):
        return Files(source), source
    if (
        _has_items(source)
        and not (_is_in_memory(source) or memory.is_arrow(source))
        and not memory.is_instance(source, "polars", "LazyFrame")
    ):
        rest = iter(source)
        first = list(itertools.islice(rest, 1))
        if first and (isinstance(first[0], str | os.PathLike) or table_path(first[0])):
            return named_files(Files([*first, *rest]))
        if first and not isinstance(source, list | tuple):
            return None, itertools.chain(first, rest)
    return None, source


def _has_items(source: object) -> TypeGuard[Iterable[object]]:
    return isinstance(source, Iterable) and not isinstance(source, Mapping | bytes) and not hasattr(source, "read")


def _is_in_memory(source: object) -> bool:
    return (
        isinstance(source, pa.Table | pa.ChunkedArray)
        or hasattr(source, "__arrow_c_array__")
        or any(memory.is_instance(source, library, "DataFrame") for library in ("polars", "pandas"))
    )


def _open_items(items: Iterable[object], needs: Needs) -> Source:
    if isinstance(items, list | tuple) and items and all(map(_is_in_memory, items)):
        tables = [memory.as_table(item, needs) for item in items]
        if all(table.schema == tables[0].schema for table in tables):
            return memory.TableSource(pa.concat_tables(tables), needs)
    return memory.open_iterable(with_rows_gathered(items), needs)


def as_batches(data: object, needs: Needs | None = None) -> tuple[pa.Schema, list[pa.RecordBatch]]:
    """Convert the argument of `push` to a schema and Arrow batches."""
    if isinstance(data, pa.RecordBatch):
        return data.schema, [data] if data.num_rows <= BATCH_ROWS else list(memory.sliced(data))
    table = memory.as_table(data, needs)
    return table.schema, list(memory.resized(table.to_batches()))
