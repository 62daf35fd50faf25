"""What the planning of one step is given, and the adjustments of rows that many steps need."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.columns import column_type, find_column, read_column, search_fields
from engine._arrow.layouts import plain_type
from engine._arrow.types import Array
from engine._errors import InputError
from engine._graph.row_type import RowType, Sample, StagePlanner
from engine._lowering.flow.demands import ORDER, holders_of
from engine._lowering.flow.learning import Learning
from engine._lowering.flow.wiring import Stream, Wiring
from engine._operators.row_steps import Computing, RowStep
from engine._plan.demands import ANY_COLUMN, Demands
from engine._sources.schemas import conform
from engine._spec.options import STAGE_TIME


def narrowed(rows: RowType, asked: Demands) -> RowType:
    """Return the type without the columns, hidden or not, that are not wanted."""
    wanted = asked["wanted"]
    # The error for a column that is missing lists those that there are.
    if ANY_COLUMN not in wanted and (
        rows.is_open or all(search_fields(rows.columns, name) for name in asked["required"])
    ):
        rows = rows.only({holder for name in wanted for holder in holders_of(name)})
    order = rows.order if ORDER in wanted else pa.schema([])
    return replace(rows, has_time=rows.has_time and STAGE_TIME in wanted, order=order)


def sample_after(step: RowStep, rows: RowType) -> Sample:
    """Return the sample that a step makes of that of its input."""

    @cache
    def sample() -> pa.RecordBatch | None:
        with suppress(InputError):  # The row at fault reports the error in its turn.
            if (given := rows.sample()) is not None:
                return next(step.pieces(conform(given, rows.schema, {}, "the first rows"))).rows
        return None

    return sample


@dataclass(frozen=True)
class Site:
    """One step's place in the flow."""

    name: str
    """The words by which messages refer to the step."""
    text: str
    """What the step saves and learns is filed under this text."""
    after: Demands
    wiring: Wiring
    learning: Learning
    plan: StagePlanner

    def hidden(self, label: object) -> str:
        """Return a name for a hidden column that this step makes."""
        return f"{ORDER} of {self.text} {label}"

    def narrowed(self, stream: Stream, asked: Demands | None = None) -> Stream:
        """Drop the columns that are not asked for, by default by later steps."""
        rows = narrowed(stream.rows, self.after if asked is None else asked)
        return stream if rows.schema == stream.rows.schema else stream.then(Computing(self.name, rows))

    def with_nulls(self, stream: Stream, names: Iterable[str]) -> Stream:
        """Add those of these columns that rows lack only because their log has shown no types."""
        rows = stream.rows
        absent = [name for name in names if rows.is_open and search_fields(rows.columns, name) is None]
        if not absent:
            return stream
        output = replace(
            rows, columns=pa.schema([*rows.columns, *(pa.field(name, pa.null()) for name in sorted(absent))])
        )
        return stream.then(Computing(self.name, output, [partial(_nulls, absent)]))

    def with_fields(self, stream: Stream, names: Sequence[str]) -> Stream:
        """Make a column of each of these names that is a nested field. Raise InputError for one that is nothing."""
        rows = stream.rows
        paths = {name: find_column(rows.columns, name) for name in names}
        nested = {name: plain_type(column_type(rows.columns, path)) for name, path in paths.items() if len(path) > 1}
        if not nested:
            return stream
        columns = pa.schema(
            [*(each for each in rows.columns if each.name not in nested), *(pa.field(*each) for each in nested.items())]
        )
        output = rows.derived(columns, {name: name for name in columns.names})
        return stream.then(Computing(self.name, output, [partial(_fields, list(nested))]))


def _nulls(names: Iterable[str], rows: pa.RecordBatch) -> Mapping[str, Array]:
    return dict.fromkeys(names, nulls_of(len(rows)))


def _fields(names: Iterable[str], rows: pa.RecordBatch) -> Mapping[str, Array]:
    return {name: read_column(rows, find_column(rows.schema, name)) for name in names}
