"""Calls a user's function for a column of a flow, and checks what it gives."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.layouts import laid_out, plain_type
from engine._arrow.rows import empty_batch
from engine._arrow.types import Array, is_text
from engine._errors import InputError
from engine._graph.row_type import RowType
from engine._sources.schemas import cast_column, conform, widen
from engine._spec.flow_steps import Function

_SAMPLE_ROWS = 256


class UserFunction:
    """A `Maker` of one column, whose type is fixed when the flow is planned."""

    def __init__(self, name: str, function: Function, rows: RowType, known: pa.DataType | None) -> None:
        """`known` is the type that the function has had so far in this run."""
        self._name, self._function, self._input = name, function, rows.without_hidden()
        self.type = self._declared_type() or known or self._observed_type()
        if known is not None:
            self.type = widen(known, self.type) or self.type

    def _declared_type(self) -> pa.DataType | None:
        """Return the type of the function's result for no rows, if that is Arrow's. NumPy and lists only guess one."""
        with suppress(Exception):
            values = self._function(empty_batch(self._input.schema))
            if isinstance(values, pa.Array | pa.ChunkedArray) and not pa.types.is_null(values.type):
                return plain_type(values.type)
        return None

    def _observed_type(self) -> pa.DataType:
        failure = None
        for rows in self._examples():
            try:
                if not pa.types.is_null(type := plain_type(self._values(rows).type)):
                    return type
            except InputError as error:
                failure = failure or error
        if failure is not None:
            raise failure
        return pa.null()

    def _examples(self) -> Iterator[pa.RecordBatch]:
        """Yield the first rows and then a made-up one. Values that take state to compute are made up in both."""
        schema, sample = self._input.schema, self._input.sample()
        if sample is not None and len(sample):
            rows = self._input.conformed(conform(sample[:_SAMPLE_ROWS], schema, {}, "the first rows"))
            columns = [each if each.null_count < len(rows) else _made_up(each.type, len(rows)) for each in rows.columns]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)
        yield pa.RecordBatch.from_arrays([_made_up(type, 1) for type in schema.types], schema=schema)

    def _values(self, rows: pa.RecordBatch) -> Array:
        try:
            given = self._function(rows)
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(f"The function for {self._name!r} raised {type(error).__name__}: {error}") from error
        try:
            values = _as_array(given)
        except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
            raise InputError(
                f"The function for {self._name!r} gave a {type(given).__name__} that is no array: {error}. "
                "Return a pyarrow or NumPy array, a series or a list."
            ) from None
        if len(values) != len(rows):
            raise InputError(
                f"The function for {self._name!r} gave {len(values):,} values for {len(rows):,} rows. "
                "Return one for each row."
            )
        return values

    def __call__(self, rows: pa.RecordBatch) -> Mapping[str, Array]:
        values = self._values(self._input.conformed(rows))
        with suppress(pa.ArrowException):
            if widen(self.type, values.type) is not None:
                return {self._name: laid_out(cast_column(values, self.type), self.type)}
        raise InputError(
            f"The function for {self._name!r} gave {values.type}, and the column has been planned as {self.type}. "
            "Give every result one type, as in pyarrow.array(values, pyarrow.float64())."
        )


def _as_array(given: Any) -> Array:
    if isinstance(given, str | bytes | Mapping | pa.RecordBatch | pa.Table):
        raise TypeError("it is not a column of values")
    if hasattr(given, "__arrow_c_stream__"):
        given = pa.chunked_array(given)
    values = given if isinstance(given, pa.Array | pa.ChunkedArray) else pa.array(given)
    values.validate()
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _made_up(type: pa.DataType, count: int) -> Array:
    with suppress(pa.ArrowException):
        return pa.repeat("1" if is_text(type) else 1, count).cast(type)
    return nulls_of(count, type)
