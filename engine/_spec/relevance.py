"""Tells a source of text in which rows a column may matter, so that the other rows do not choose its type."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from engine._arrow.types import Array
from engine._errors import InputError, JobError
from engine._spec import operators
from engine._spec.compiler import is_column
from engine._spec.expressions import Expression, syntax_of
from engine._spec.operands import OperandError
from engine._spec.outcomes import Flags, Outcomes, expression_of, outcomes_of
from engine._spec.time_comparisons import duration_nanos, is_time_literal


class Tested(NamedTuple):
    values: Array
    unknown: Flags
    """The rows that are null only because their cells are bad."""


@dataclass(frozen=True)
class Relevance:
    where: Expression | None
    guards: Mapping[str, Sequence[Expression]]
    """For a column that only calls with a `where` of their own read, those conditions."""
    computed: Mapping[str, Expression]
    """The job's `columns`."""
    stored: frozenset[str]
    """The input columns that the conditions read, directly or through one of `computed`."""

    def kept(self, columns: Mapping[str, Tested], count: int) -> Flags:
        """Return the rows that `where` may keep, as far as these columns tell."""
        return np.ones(count, np.bool_) if self.where is None else self._may_hold(self.where, columns, count)

    def read(self, name: str, columns: Mapping[str, Tested], count: int) -> Flags:
        """Return the rows in which a call may read one of the columns of `guards`."""
        return reduce(np.logical_or, (self._may_hold(each, columns, count) for each in self.guards[name]))

    def _may_hold(self, condition: Expression, columns: Mapping[str, Tested], count: int) -> Flags:
        def of_input(node: ast.expr) -> Outcomes:
            return _outcomes(node, columns, count)

        def of_test(node: ast.expr) -> Outcomes:
            inlined = cast(ast.expr, _Inliner(self.computed).visit(syntax_of(ast.unparse(node))))
            return outcomes_of(inlined, of_input)

        return outcomes_of(syntax_of(condition.source), of_test).true


class _Inliner(ast.NodeTransformer):
    """Puts the expression of each computed column in place of its name."""

    def __init__(self, computed: Mapping[str, Expression]) -> None:
        self._computed = computed

    def visit(self, node: ast.AST) -> ast.AST:
        if not (isinstance(node, ast.expr) and is_column(node)):
            return self.generic_visit(node)
        name = next(iter(expression_of(node).columns or ()))
        if name not in self._computed:
            return node
        expression = self._computed[name]
        return ast.Name("_unknown_") if expression.columns is None else syntax_of(expression.source)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Call):  # The name of a function is no column.
            node.args = [self.visit(each) for each in node.args]  # type: ignore[misc]
            return node
        return super().generic_visit(node)


def _outcomes(node: ast.expr, columns: Mapping[str, Tested], count: int) -> Outcomes:
    """Only a test of one column that involves no time is judged. The plan has yet to settle how others come out."""
    anything = np.ones(count, np.bool_)
    with suppress(InputError, JobError, OperandError, pa.ArrowException):
        test = expression_of(node)
        names = list(test.columns or ())
        if len(names) == 1 and names[0] in columns and not test.uses.ranked and not _has_time_literal(node):
            values, unknown = columns[names[0]]
            true, false = Outcomes.of(operators.condition(test.evaluate(pa.record_batch([values], names))))
            return Outcomes(true | unknown, false | unknown)
    return Outcomes(anything, anything)


def _has_time_literal(node: ast.expr) -> bool:
    texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str))
    return any(duration_nanos(text) is not None or is_time_literal(pa.scalar(text)) for text in texts)
