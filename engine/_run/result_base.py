"""Defines what the results of jobs, joins and flows have in common: how they are shown, drawn and handed on."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

import pyarrow as pa

from engine._display import require_extra
from engine._display.tables import lines_html, table_html, table_text
from engine._errors import JobError


class ResultBase(ABC):
    @abstractmethod
    def _tables(self) -> dict[str, pa.Table]:
        """Return the tables by the names of their folders. The output comes first."""

    @abstractmethod
    def _accounts(self) -> list[str]:
        """Return a sentence for each log that says what became of its rows."""

    def _shown_tables(self) -> list[tuple[str, pa.Table]]:
        return [pair for at, pair in enumerate(self._tables().items()) if at == 0 or len(pair[1])]

    def __str__(self) -> str:
        (_, output), *set_aside = self._shown_tables()
        parts = [table_text(output), *(f"{name}:\n{table_text(table)}" for name, table in set_aside)]
        return "\n\n".join([*parts, "\n".join(self._accounts())])

    def _repr_html_(self) -> str:
        return "".join(table_html(name, table) for name, table in self._shown_tables()) + lines_html(self._accounts())

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Give the output through Arrow's stream protocol, so that `pl.DataFrame(result)` and DuckDB can read it."""
        return output_of(self).__arrow_c_stream__(requested_schema)  # type: ignore[no-untyped-call]

    def to_polars(self) -> Any:
        """Return the output, without the late and rejected rows, as a Polars DataFrame."""
        return library("polars").from_arrow(output_of(self))

    def to_pandas(self) -> Any:
        """Return the output as a pandas DataFrame. Integers stay integers where some are null."""
        pandas, table = library("pandas"), output_of(self)
        frame = table.to_pandas()
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_integer(column.type) and column.null_count:
                frame[name] = pandas.arrays.ArrowExtensionArray(column)
        return frame

    def plot(self, value: str | None = None, *, time: str | None = None, ax: Any = None) -> Any:
        """Draw the output over time, with the late rows, and return the matplotlib axes. This needs the extra `report`.

        Windows get a line for each key, for up to the eight keys with the highest total. A window that fired several
        times shows its last value. Other rows are drawn as points. Red bars count the late rows, at the watermark
        that each of them met.

        Args:
            value: The column to draw. The default is the first numeric one that is no key. Durations are in seconds.
            time: The column for the horizontal axis. The default is `window_end`, or else the first of timestamps.
            ax: The axes to draw on. By default a new pyplot figure is made.
        """
        require_extra("plot()")
        from engine._display.plot import plot  # Other calls need not wait for matplotlib.

        output, *set_aside = self._tables().items()
        return plot(output[1], [table for name, table in set_aside if name.endswith("late")], value, time, ax)


def tables_of(result: ResultBase) -> dict[str, pa.Table]:
    """Return a result's tables by the names of their folders. The output comes first."""
    return result._tables()


def output_of(result: ResultBase) -> pa.Table:
    return next(iter(result._tables().values()))


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise JobError(f"This call needs {name}, which is not installed. Run: pip install {name}") from None
