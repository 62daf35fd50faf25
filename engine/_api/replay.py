"""Defines `Replay`, which gives a run's results one at a time, or its output as a stream of Arrow batches."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, Generic, Self

import pyarrow as pa

from engine._arrow.layouts import laid_out
from engine._errors import InputError, StateError
from engine._exec.replay import open_replay
from engine._graph.query import Account, Outcome, Query
from engine._run.resources import Resources
from engine._run.result_base import library, output_of
from engine._sources.schemas import cast_column

Limits = tuple[int | None, int | str | None, object]
"""The arguments `threads`, `memory_limit` and `spill`, as the caller gave them."""


class Replay(Generic[Outcome, Account]):
    """A run that goes on only as far as it is read, so that its output never has to fit in memory.

    `Job.replay`, `Join.replay` and `Flow.replay` make one. Iterating over it gives the results, each with its late and
    rejected rows. `to_reader()`, `lazy()` and Arrow's stream protocol give the output alone, and `stats` then counts
    the rows that were left out.

    Each reader, and each query of the LazyFrame or by DuckDB, gets the whole output. Files, tables in memory and
    topics with an end are replayed again for that. With any other source, a second reading is a `StateError`.

    Example:
        ```python
        import polars as pl
        from floodmark import Job

        rows = {"ts": ["2025-03-01 10:05", "2025-03-01 10:50", "2025-03-01 11:20"]}
        replay = Job(time="ts", window="tumbling(1h)").replay(rows)
        print(replay.lazy().select(pl.col("count").max()).collect().item())
        ```

        ```text
        2
        ```
    """

    stats: Account | None
    """The counts as of the latest result that has been read, or None before the first."""

    def __init__(self, query: Query[Outcome, Account], sources: Sequence[object], limits: Limits) -> None:
        self._query, self._sources, self._limits = query, sources, limits
        results, is_rereadable = open_replay(query, sources, Resources.parse(*limits))
        # An iterator of paths names files that can be read again, but is itself used up.
        self._can_begin_again = is_rereadable and not any(isinstance(each, Iterator) for each in sources)
        self._unread = [results]
        """This list holds a reading from the start until someone takes it. `pop` lets only one thread do that."""
        self._iterated: Generator[Outcome, None, None] | None = None
        self._schema: pa.Schema | None = None
        self.stats = None

    def __repr__(self) -> str:
        return f"<Replay of {self._query.output_name}>"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Outcome:
        if self._iterated is None:
            self._iterated = self._reading()
        return self._noted(next(self._iterated))

    def close(self) -> None:
        """Stop the iteration early, and free its threads and files. Leaving a `with` block does the same."""
        if self._iterated is None:
            self._iterated = self._unread.pop() if self._unread else (each for each in list[Outcome]())
        self._iterated.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def schema(self) -> pa.Schema:
        """The schema of the output. To learn it, the replay runs up to its first row of output, and loses nothing."""
        if self._schema is None:
            results, read = self._reading(), deque[Outcome]()
            for result in results:
                read.append(result)
                if len(output_of(result)):
                    break
            self._schema = output_of(read[-1]).schema  # The end of the input always gives a result.
            self._unread.append(_chained(read, results))
        return self._schema

    def to_reader(self) -> pa.RecordBatchReader:
        """Return the output as a pyarrow `RecordBatchReader`.

        A reader has one schema. If a column's type widens later in the log, and a value no longer fits, reading fails
        with an error that names the column.
        """
        return pa.RecordBatchReader.from_batches(schema := self.schema, self._batches(schema))

    def __arrow_c_schema__(self) -> Any:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Give the output through Arrow's stream protocol, so that DuckDB can query a replay by its name."""
        return self.to_reader().__arrow_c_stream__(requested_schema)  # type: ignore[no-untyped-call]

    def lazy(self) -> Any:
        """Return the output as a Polars LazyFrame, which runs the replay when it is collected or sunk."""
        polars, schema = library("polars"), self.schema

        def frames(columns: list[str] | None, predicate: Any, most_rows: int | None, _: object) -> Iterator[Any]:
            with closing(self._batches(schema)) as batches:
                for batch in batches:
                    frame = polars.from_arrow(batch)
                    if most_rows is not None:
                        frame = frame.head(most_rows)
                        most_rows -= len(frame)
                    frame = frame if predicate is None else frame.filter(predicate)
                    yield frame if columns is None else frame.select(columns)
                    if most_rows == 0:
                        return

        empty = polars.from_arrow(schema.empty_table())
        return library("polars.io.plugins").register_io_source(frames, schema=empty.schema)

    def _noted(self, result: Outcome) -> Outcome:
        self.stats = result.stats  # type: ignore[attr-defined]
        return result

    def _reading(self) -> Generator[Outcome, None, None]:
        """Return all the results from the start."""
        try:
            return self._unread.pop()
        except IndexError:
            if not self._can_begin_again:
                raise StateError(
                    "This replay has been read already, and its source can be read only once. Call replay again with "
                    "a new source, or call run and use its result as often as you like."
                ) from None
        return open_replay(self._query, self._sources, Resources.parse(*self._limits))[0]

    def _batches(self, schema: pa.Schema) -> Generator[pa.RecordBatch, None, None]:
        """Yield the whole output. Nothing is used up before the first batch is asked for."""
        with closing(self._reading()) as results:
            for result in results:
                for batch in output_of(self._noted(result)).to_batches():
                    if len(batch):
                        yield batch if batch.schema == schema else _in_schema(batch, schema)


def _chained(first: deque[Outcome], rest: Generator[Outcome, None, None]) -> Generator[Outcome, None, None]:
    with closing(rest):
        while first:
            yield first.popleft()
        yield from rest


def _in_schema(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Convert a batch whose types have widened since the first, if that loses nothing."""
    cure = "Declare the log's types with Files(column_types=...), or use run or write, which widen earlier rows."
    if batch.schema.names != schema.names:
        raise InputError(f"The output's columns changed to {batch.schema.names} in the middle of the log. {cure}")
    columns = []
    for field, column in zip(schema, batch.columns, strict=True):
        try:
            columns.append(laid_out(cast_column(column, field.type), field.type))
        except pa.ArrowException:
            raise InputError(
                f"The output's column {field.name!r} began as {field.type}, and now needs {column.type}. {cure}"
            ) from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)
