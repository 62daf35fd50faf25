"""`columns` and `where`, and which bad cells matter: only those of rows that `where` may keep."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import int64_array, is_true, nulls_of, python_texts, validity
from engine._arrow.bad_cells import BadCells
from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import plain, take_rows
from engine._arrow.types import Array, is_number
from engine._errors import InputError
from engine._plan.inputs import named_columns, needs_of
from engine._spec.expressions import Expression, as_written, syntax_of
from engine._spec.options import Options
from engine._spec.outcomes import Flags, Outcomes, expression_of, outcomes_of
from engine._times import Spelling


class Computed(NamedTuple):
    batch: pa.RecordBatch
    """With the computed columns."""
    bad_cells: Sequence[BadCells]
    """Those of the input, and those that the computing met."""
    unknown: Mapping[str, Flags]
    """By column, the rows whose value is null only because of a bad cell."""


class RowRules:
    def __init__(self, job: Options, schema: pa.Schema, spelling: Spelling) -> None:
        self._schema = schema
        self._job, self.spelling, needs = job, spelling, needs_of(job)
        self.mixed = sorted(needs.worded & (needs.numbers | needs.ranked) - needs.times)
        """Columns that the job takes for numbers and also compares with words, as in `v != 'open'`."""
        read = {name for each in job.columns.values() for name in each.columns or needs.columns}
        self._only_tested = set((job.where and job.where.columns) or ()) - read - set(named_columns(job))

    def computed(self, batch: pa.RecordBatch, bad_cells: Sequence[BadCells] = ()) -> Computed:
        """Each of `columns` is computed from the row as it came, and replaces any column of its name."""
        job, unknown = self._job, _by_column(bad_cells)
        if job.columns and pa.null() in batch.schema.types:
            batch = self._with_planned_types(batch)
        for name in self.mixed:
            if is_number((values := plain(read_column(batch, find_column(batch.schema, name)))).type):
                words = [each.texts.cast(pa.large_string()) for each in bad_cells if each.column == name]
                batch = batch.append_column(as_written(name), pc.coalesce(*words, values.cast(pa.large_string())))
        given = Computed(batch, bad_cells, unknown)
        if not job.columns:
            return given
        try:
            return self._with(job.columns, given, batch)
        except InputError:
            if job.where is None or job.where.columns is None:
                raise
        # The row that cannot be computed, by an overflow for one, may be one that `where` drops.
        tested = {name: each for name, each in job.columns.items() if name in job.where.columns}
        dropped = ~self._outcomes(job.where, self._with(tested, given, batch)).true
        return self._with(job.columns, given, take_rows(batch, pa.array(np.arange(len(batch)), mask=dropped)))

    def _with_planned_types(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A batch's column that has only nulls may have no type, and would change that of what is computed."""
        for position, field in enumerate(batch.schema):
            if pa.types.is_null(field.type) and self._schema.get_field_index(field.name) >= 0:
                batch = batch.set_column(
                    position, field.name, nulls_of(len(batch), self._schema.field(field.name).type)
                )
        return batch

    def kept_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """With the computed columns."""
        rows = self.computed(batch)
        wanted = self.wanted(rows)[0]
        return rows.batch if wanted is None else take_rows(rows.batch, int64_array(np.flatnonzero(is_true(wanted))))

    def _with(self, columns: Mapping[str, Expression], given: Computed, kept_rows: pa.RecordBatch) -> Computed:
        batch, bad_cells, unknown = given.batch, list(given.bad_cells), dict(given.unknown)
        tested = (self._job.where and self._job.where.columns) or ()
        replaced = {*columns, *map(as_written, columns)}
        kept = [position for position, name in enumerate(batch.schema.names) if name not in replaced]
        fields, arrays = [*map(batch.field, kept)], [*map(batch.column, kept)]
        for name, expression in columns.items():
            met: list[BadCells] = []
            arrays.append(expression.evaluate(batch if name in tested else kept_rows, self.spelling, met))
            fields.append(pa.field(name, arrays[-1].type))
            if met or given.unknown:
                unknown[name] = self._unknown_to(expression, given, met)
                bad_cells += met
        return Computed(pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields)), bad_cells, unknown)

    def _unknown_to(self, expression: Expression, rows: Computed, met: Iterable[BadCells]) -> Flags:
        read = set(rows.unknown if expression.columns is None else expression.columns)
        uses = expression.uses
        read -= (uses.worded - uses.numbers - uses.ranked).intersection(self.mixed)
        masks = [rows.unknown[name] for name in read if name in rows.unknown] + [validity(each.texts) for each in met]
        return _any(masks, len(rows.batch))

    def _outcomes(self, condition: Expression, rows: Computed) -> Outcomes:
        def of_test(node: ast.expr) -> Outcomes:
            test, met = expression_of(node), list[BadCells]()
            true, false = Outcomes.of(plain(test.evaluate(rows.batch, self.spelling, met)))
            unknown = self._unknown_to(test, rows, met)
            return Outcomes(true | unknown, false | unknown)

        if condition.columns is not None:
            return outcomes_of(syntax_of(condition.source), of_test)
        # A pyarrow expression cannot be taken apart. It has seen nulls, and what is false all the same is false.
        true, false = Outcomes.of(plain(condition.evaluate(rows.batch)))
        return Outcomes(~false, ~true)

    def wanted(self, rows: Computed, more: Sequence[BadCells] = ()) -> tuple[Array | None, dict[int, str]]:
        """The value of `where`; and the rows that it does not drop and that have a bad cell, with the reason."""
        where, met, count = self._job.where, list[BadCells](), len(rows.batch)
        wanted = None if where is None else plain(where.evaluate(rows.batch, self.spelling, met))
        if not (rows.bad_cells or more or met):
            return wanted, {}
        kept = undecided = np.ones(count, np.bool_)
        if where is not None and wanted is not None:
            kept, may_be_false = self._outcomes(where, rows)
            undecided = kept & (may_be_false | ~is_true(wanted))
        reasons: dict[int, str] = {}
        judged = [(each, undecided if each.column in self._only_tested else kept) for each in (*rows.bad_cells, *more)]
        for cells, matters in reversed([*judged, *((each, undecided) for each in met)]):
            at = np.flatnonzero(validity(cells.texts) & matters)
            reasons |= dict(zip(at.tolist(), map(cells.reason, python_texts(cells.texts.take(at))), strict=True))
        return wanted, reasons


def _any(masks: Sequence[Flags], count: int) -> Flags:
    return np.logical_or.reduce(masks) if masks else np.zeros(count, np.bool_)


def _by_column(bad_cells: Sequence[BadCells]) -> dict[str, Flags]:
    unknown: dict[str, Flags] = {}
    for each in bad_cells:
        unknown[each.column] = validity(each.texts) | unknown.get(each.column, False)
    return unknown
