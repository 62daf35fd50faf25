"""Tells from the bounds of their columns which blocks of rows a condition excludes whole."""

import ast
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import is_true, validity
from engine._arrow.types import Array, is_number, is_text
from engine._errors import InputError, JobError
from engine._spec import operators
from engine._spec.compiler import COMPARISONS, is_column
from engine._spec.expressions import Expression, syntax_of
from engine._spec.operands import OperandError, Value
from engine._spec.outcomes import Flags, Outcomes, expression_of, outcomes_of
from engine._spec.quantities import read_instant
from engine._spec.time_comparisons import duration_nanos, literal_text
from engine._times.spelling import Spelling

_MIRRORED: dict[type[ast.cmpop], type[ast.cmpop]] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}


@dataclass(frozen=True)
class Ranges:
    """What is known of one column in each block. Bounds may be loose, are null where unknown, and leave NaN out."""

    low: Array
    high: Array
    may_have_nulls: Flags
    may_have_values: Flags

    @property
    def may_have_nan(self) -> bool:
        return bool(pa.types.is_floating(self.low.type))

    def constant(self) -> Flags:
        """Where every row holds `low`."""
        alike = is_true(pc.call_function("equal", [self.low, self.high])) & ~self.may_have_nulls
        return (alike & (not self.may_have_nan)) | ~(self.may_have_values | validity(self.low))


@dataclass(frozen=True)
class Sieve:
    condition: Expression
    """One that was written as text."""
    spelling: Spelling
    columns: tuple[str, ...]
    """Those of the condition's columns that stand in the log as the condition sees them."""

    def excludes(self, bounds: Mapping[str, Ranges], blocks: int) -> Flags:
        """The blocks in which the condition is true for no row. Any of `columns` may lack bounds."""
        return ~outcomes_of(syntax_of(self.condition.source), _Judge(bounds, blocks, self.spelling).outcomes).true


class _Judge:
    """Values are compared by the operators that rows meet, so types, zones and rounding are treated alike."""

    def __init__(self, bounds: Mapping[str, Ranges], blocks: int, spelling: Spelling) -> None:
        self._bounds, self._spelling = bounds, spelling
        self._all = np.ones(blocks, np.bool_)

    def outcomes(self, node: ast.expr) -> Outcomes:
        outcomes = Outcomes(self._all, self._all)
        # A test that fails on the bounds excludes nothing. If it fails on the rows too, they will say so.
        with contextlib.suppress(InputError, JobError, OperandError, pa.ArrowException):
            test = expression_of(node)
            if test.columns and all(name in self._bounds for name in test.columns):
                if isinstance(node, ast.Compare):
                    outcomes = self._by_range(node.left, node.ops[0], node.comparators[0]) or outcomes
                outcomes = self._where_constant(test, outcomes)
        return outcomes

    def _where_constant(self, test: Expression, otherwise: Outcomes) -> Outcomes:
        """One row speaks for a block in which none of the test's columns varies, whatever the test is."""
        columns = {name: self._bounds[name] for name in test.columns or ()}
        constant = np.all([bounds.constant() for bounds in columns.values()], axis=0)
        if not constant.any():
            return otherwise
        rows = pa.record_batch({name: bounds.low for name, bounds in columns.items()}).filter(constant)
        values = operators.condition(test.evaluate(rows, self._spelling))
        true, false = otherwise.true.copy(), otherwise.false.copy()
        true[constant], false[constant] = Outcomes.of(values)
        return Outcomes(true, false)

    def _by_range(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> Outcomes | None:
        """For a column that is compared with literals."""
        kind = type(operator)
        if kind in COMPARISONS and is_column(right):
            left, kind, right = right, _MIRRORED.get(kind, kind), left
        if not is_column(left) or (kind in COMPARISONS and expression_of(right).columns):
            return None
        bounds = self._bounds[next(iter(expression_of(left).columns or ()))]
        if kind in (ast.Is, ast.IsNot):
            outcomes = Outcomes(bounds.may_have_nulls, bounds.may_have_values)
        elif kind in (ast.In, ast.NotIn):
            if not isinstance(right, ast.List | ast.Tuple | ast.Set):
                return None
            matches = (self._may_hold(bounds, choice) for choice in right.elts)
            outcomes = Outcomes(reduce(np.logical_or, matches, ~self._all), self._all)
        elif kind in (ast.Eq, ast.NotEq):
            outcomes = Outcomes(self._may_hold(bounds, right), bounds.may_have_values)
        else:
            return self._ordered(bounds, COMPARISONS[kind], self._value(right))
        return outcomes.negated() if kind in (ast.IsNot, ast.NotIn, ast.NotEq) else outcomes

    def _may_hold(self, bounds: Ranges, literal: ast.expr) -> Flags:
        value = self._value(literal)
        if not value.is_valid:
            return bounds.may_have_nulls
        if self._is_out_of_order(bounds, value):
            return bounds.may_have_values
        above, below = operators.compare("greater", bounds.low, value), operators.compare("less", bounds.high, value)
        return bounds.may_have_values & ~is_true(above) & ~is_true(below)

    def _is_out_of_order(self, bounds: Ranges, value: Value) -> bool:
        """Whether the column's values are read as times, whose order is not that of its bounds."""
        text, type = literal_text(value), bounds.low.type
        is_read = is_text(type) or (is_number(type) and not self._spelling.unit)
        return is_read and text is not None and (read_instant(text) or duration_nanos(text)) is not None

    def _ordered(self, bounds: Ranges, function: str, value: Value) -> Outcomes | None:
        if not value.is_valid or self._is_out_of_order(bounds, value):
            return None
        low, high = (Outcomes.of(operators.compare(function, end, value)) for end in (bounds.low, bounds.high))
        always, never = low.true & high.true & (not bounds.may_have_nan), low.false & high.false
        return Outcomes(bounds.may_have_values & ~never, bounds.may_have_values & ~always)

    def _value(self, node: ast.expr) -> Value:
        return expression_of(node).evaluate(pa.record_batch({"row": pa.nulls(1)}), self._spelling)[0]
