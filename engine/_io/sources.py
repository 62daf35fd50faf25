"""Opens whatever the user gives as a log."""

import itertools
import os
from collections.abc import Iterable, Mapping

import pyarrow as pa

from engine._errors import InputError
from engine._io import memory
from engine._io.files import Files
from engine._io.folder import FileSource
from engine._io.pieces import Needs, Source


def open_source(source: object, needs: Needs) -> Source:
    """Checks that the source has the columns needed, reading no more of it than that takes."""
    if isinstance(source, Files):
        return FileSource(source, needs)
    if isinstance(source, str | os.PathLike):
        return FileSource(Files(source), needs)
    if memory.is_instance(source, "polars", "LazyFrame"):
        return memory.open_lazy_frame(source, needs)
    if memory.is_instance(source, "pyarrow.dataset", "Dataset"):
        return memory.open_dataset(source, needs)
    if _is_in_memory(source):
        return memory.TableSource(memory.as_table(source, needs), needs)
    if memory.is_arrow(source):
        return memory.open_stream(source, needs)
    if isinstance(source, Iterable) and not isinstance(source, Mapping | bytes) and not hasattr(source, "read"):
        return _open_items(source, needs)
    raise InputError(
        f"A {type(source).__name__} is not a source of rows. Give a path, a list of paths, "
        "a pyarrow, Polars, pandas or DuckDB table, or an iterable of batches."
    )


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
    rest = iter(items)
    for first in rest:
        if isinstance(first, str | os.PathLike):
            return FileSource(Files([first, *rest]), needs)  # type: ignore[list-item]
        return memory.open_iterable(itertools.chain([first], rest), needs)
    return memory.open_iterable((), needs)


def as_batches(data: object) -> tuple[pa.Schema, list[pa.RecordBatch]]:
    """What `push` was given, as pyarrow batches."""
    if isinstance(data, pa.RecordBatch):
        return data.schema, [data]
    table = memory.as_table(data)
    return table.schema, list(memory.resized(table.to_batches()))
