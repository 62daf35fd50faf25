"""Computes the columns of a stage's results, from those that its windows give to those that it hands on."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import text_array, view_of, words_array
from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import empty_batch, null_unless, plain
from engine._arrow.types import INT64, Array, ChunkedArray, is_text, logical_type, narrowed
from engine._errors import InputError, JobError
from engine._kernels.base.gather import gather
from engine._kernels.windows.operator import Firing
from engine._plan.lineage import formula_spelling
from engine._plan.measures import Measure
from engine._plan.timing import Timing
from engine._plan.values import Values
from engine._spec.combinations import BOUNDS, EMIT_COLUMNS
from engine._spec.expressions import Expression
from engine._spec.formulas import Formula, formulas_of, part_name
from engine._spec.options import Options
from engine._spec.ranks import RANK_COLUMN
from engine._spec.untyped_text import check_text_order, is_untyped
from engine._times import Spelling
from engine._times.meanings import read_values

LATEST = "\0latest"
"""The column in which `fill` finds the time of each window's latest row, in ticks."""
FIRINGS = text_array(*(firing.name.lower() for firing in sorted(Firing)))


def unseen_name(aggregate: str) -> str:
    """Return the name of the column that counts a window's rows from before an upgrade added this aggregate."""
    return part_name(aggregate, "unseen")


def calls_schema(
    job: Options, keys: Sequence[Values], measures: Mapping[str, Measure], timing: Timing, bound_type: pa.DataType
) -> pa.Schema:
    """Return the schema of results as the windows give them, with a column for each call."""
    types = [*(values.type for values in keys), bound_type, bound_type, *(each.type for each in measures.values())]
    types += [pa.string(), timing.type, timing.type, pa.int8()][: len(EMIT_COLUMNS[job.emit])]
    return pa.schema(zip([*job.key, *BOUNDS, *measures, *EMIT_COLUMNS[job.emit]], types, strict=True))


def formula_input(name: str, formula: Formula, calls: pa.RecordBatch, earlier: dict[str, Array]) -> pa.RecordBatch:
    """Return the columns that a formula reads: the results before it, and those of its own calls."""
    return pa.record_batch(earlier | {each: calls[part_name(name, each)] for each in formula.calls})


class Outputs:
    """Computes the formulas, `having` and the values of `rank`. Decimals keep their widest types throughout."""

    def __init__(self, job: Options, of_calls: pa.Schema, timing: Timing, spelling: Spelling) -> None:
        """`spelling` has the types of the results' columns."""
        self._job, self.of_calls, self._timing, self.spelling = job, of_calls, timing, spelling
        self._frame, self._formulas = [*job.key, *BOUNDS], formulas_of(job.aggregates)
        self._spellings = {name: formula_spelling(name, each, spelling) for name, each in self._formulas.items()}
        measures = of_calls.names[len(self._frame) : len(of_calls) - len(EMIT_COLUMNS[job.emit])]
        self._states = [name for name in measures if "\0" not in name and name not in job.aggregates]
        self._added = {name for name in job.aggregates if unseen_name(name) in measures}
        self.needs_formulas = bool(self._formulas or self._added) or LATEST in measures
        self.of_aggregates = self._evaluate_formulas(empty_batch(self.of_calls)).schema
        self.ranked = self.of_aggregates.append(pa.field(RANK_COLUMN, INT64)) if job.rank else self.of_aggregates
        if job.having is not None:
            check_condition("having", job.having, self.having(empty_batch(self.of_aggregates)))
        if job.rank is not None and not Values(type := self.of_aggregates.field(job.rank.by).type).supported:
            raise JobError(f"{job.rank} needs values that have an order, and {job.rank.by!r} has the type {type}.")

    def table(self, columns: Sequence[Array | ChunkedArray], marks: Sequence[pa.Buffer]) -> pa.Table:
        """Return a table with the schema `of_calls`, given the columns of the keys, the bounds and the calls.

        `marks` are the firings, watermarks, clocks and diffs as words, as far as the job's `emit` shows them.
        """
        if self._job.emit != "final":
            firings, watermarks, clocks = (view_of(each, np.int64) for each in marks[:3])
            columns = [
                *columns,
                gather(FIRINGS, firings) or FIRINGS[:0],
                *map(self._timing.timestamps, (watermarks, clocks)),
            ]
        if self._job.emit == "changelog":
            columns = [*columns, words_array(INT64, marks[3]).cast(pa.int8())]
        return pa.Table.from_arrays(columns, schema=self.of_calls)

    def with_formulas(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Compute the formulas, turning a batch with the schema `of_calls` into one with `of_aggregates`."""
        made = self._evaluate_formulas(batch)
        return made if made.schema == self.of_aggregates else made.cast(self.of_aggregates)

    def _evaluate_formulas(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = {name: batch[name] for name in self._frame}
        for name in self._job.aggregates:
            columns[name] = self._value_of(name, batch, columns) if name in self._formulas else batch[name]
            if name in self._added:
                columns[name] = null_unless(columns[name], pc.equal(batch[unseen_name(name)], pa.scalar(0)))
        columns |= {name: batch[name] for name in (*self._states, *EMIT_COLUMNS[self._job.emit])}
        return pa.record_batch(columns)

    def _value_of(self, name: str, batch: pa.RecordBatch, earlier: dict[str, Array]) -> Array:
        formula = self._formulas[name]
        try:
            return formula.expression.evaluate(formula_input(name, formula, batch, earlier), self._spellings[name])
        except InputError as error:
            raise InputError(f"In aggregates, {name!r}: {error}") from None

    def having(self, windows: pa.RecordBatch) -> Array:
        """Return the value of `having` for each result. It sees only the columns that a withdrawal repeats."""
        assert self._job.having is not None
        repeated = windows.select(range(len(self._frame) + len(self._job.aggregates)))
        return plain(self._job.having.evaluate(repeated, self.spelling))

    def ranked_values(self, column: Array) -> Array:
        """Return the values by which `rank` orders the results, given the column of its aggregate."""
        assert self._job.rank is not None
        name = self._job.rank.by
        type = self.spelling.type_of(name)
        if is_text(column.type) and is_untyped(name, self.spelling):
            check_text_order(name, column)
        if not is_text(column.type) or type.meaning in (None, "text") or type.ordered_as_text:
            return column
        values, bad = read_values(name, column, type.meaning, self.spelling.under(type.rules))
        if bad:
            raise InputError(f"In rank: {bad[0].reason(bad[0].texts.drop_null()[0].as_py())}")
        return values


def with_narrow_decimals(table: pa.Table) -> pa.Table:
    """Cast the widest decimals to 38 digits, unless a value needs more."""
    with contextlib.suppress(pa.ArrowInvalid):
        # Arrow checks the digits only after it has cut a value to the narrower width.
        return table.cast(narrowed(table.schema, pa.decimal256)).cast(narrowed(table.schema))
    return table


def fits_narrow_decimals(sample: pa.RecordBatch, types: Mapping[str, pa.DataType]) -> bool:
    """Return whether the sample's decimals fit 38 digits. If not, the run keeps wide types for all its results."""
    wide = {name: type for name, type in types.items() if pa.types.is_decimal256(type)}
    try:
        for field in narrowed(pa.schema(wide), pa.decimal256):
            plain(read_column(sample, find_column(sample.schema, field.name))).cast(field.type)
    except pa.ArrowInvalid:
        return False
    return True


def check_condition(option: str, condition: Expression, values: Array) -> None:
    type = logical_type(values.type)
    if not pa.types.is_boolean(type) and not pa.types.is_null(type):
        raise JobError(f"{option} must be true or false, but {str(condition)!r} gives {type}. Compare it.")
