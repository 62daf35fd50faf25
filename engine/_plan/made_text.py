"""Settles the types of text that a stage's formulas make, and previews its results for the stages that follow.

A plan is made before any window has fired. But the text among a window's results comes from its keys and from the
aggregates that copy a value, so a sample row can stand in for a window. All other aggregates are null in a preview.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import empty_batch, plain
from engine._arrow.types import is_text, logical_type
from engine._errors import InputError
from engine._plan.date_order import Batches
from engine._plan.demands import copied_columns, result_demands
from engine._plan.lineage import formula_spelling
from engine._plan.outputs import formula_input
from engine._plan.rows import RowRules, rows_that_may_pass
from engine._plan.text_types import TextSurvey
from engine._spec.formulas import formulas_of, part_name
from engine._spec.options import Options
from engine._times.spelling import ColumnType, Spelling


class ResultPreview:
    def __init__(
        self, stages: Sequence[Options], rules: RowRules, schema: pa.Schema, spelling: Spelling, sample: Batches
    ) -> None:
        """`schema` and `spelling` describe the results of the first stage's calls, and `sample` gives its input."""
        self._job, self._rules, self._schema, self._sample = stages[0], rules, schema, sample
        self._survey = TextSurvey(spelling, result_demands(self._job, stages[1:]), (), {}, inherits=True)

    def settle(self) -> Mapping[str, ColumnType]:
        """Return the types of the formulas' text, and of the text that formulas and `having` compute with."""
        with suppress(InputError):  # The plan, or the row at fault, reports the error in its own terms.
            self._survey.read([empty_batch(self._schema)], self._results)
            if self._survey.undecided:
                self._survey.read(map(self._as_windows, self._sample()), self._results)
        return self._survey.settled

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Yield the previewed results, with every column of the next stage's schema."""
        for batch in map(self._results, map(self._as_windows, self._sample())):
            absent = {each.name: nulls_of(len(batch), each.type) for each in schema}
            yield pa.record_batch(absent | dict(zip(batch.schema.names, batch.columns, strict=True)))

    def _as_windows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        rows = self._rules.kept_rows(batch)
        columns = {each.name: nulls_of(len(rows), each.type) for each in self._schema}
        for name, source in copied_columns(self._job, self._rules.arguments.calls).items():
            values, type = plain(read_column(rows, find_column(rows.schema, source))), logical_type(columns[name].type)
            if values.type == type or (is_text(values.type) and is_text(type)):
                columns[name] = values
        return pa.record_batch(columns)

    def _results(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        survey = self._survey

        def type_within(formula: str, operand: str, *facts: Any) -> ColumnType:
            return survey.type_of(part_name(formula, operand), *facts)

        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, formula in formulas_of(self._job.aggregates).items():
            rows, spelling = (
                formula_input(name, formula, batch, columns),
                formula_spelling(name, formula, survey.spelling),
            )
            columns[name] = formula.expression.evaluate(rows, spelling, [], survey=partial(type_within, name))
        batch = pa.record_batch(columns)
        if self._job.having is None:
            return batch
        return rows_that_may_pass(batch, self._job.having.evaluate(batch, survey.spelling, [], survey=survey.type_of))
