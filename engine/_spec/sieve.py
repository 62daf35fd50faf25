"""Tells from the bounds of their columns which blocks of rows a condition excludes whole."""

import ast
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import is_true, validity
from engine._arrow.types import Array, is_text
from engine._errors import InputError, JobError
from engine._spec import operators
from engine._spec.expressions import COMPARISONS, Expression, parse_expression, syntax_of

Flags: TypeAlias = NDArray[np.bool_]
"""One for each block."""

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


class _Outcomes(NamedTuple):
    """Whether a condition may be true, and may be false, for some row of each block. Null is neither."""

    true: Flags
    false: Flags

    def negated(self) -> "_Outcomes":
        return _Outcomes(self.false, self.true)

    def both(self, other: "_Outcomes") -> "_Outcomes":
        return _Outcomes(self.true & other.true, self.false | other.false)

    def either(self, other: "_Outcomes") -> "_Outcomes":
        return _Outcomes(self.true | other.true, self.false & other.false)


@dataclass(frozen=True)
class Sieve:
    condition: Expression
    """One that was written as text."""
    spelling: operators.Spelling
    columns: tuple[str, ...]
    """Those of the condition's columns that stand in the log as the condition sees them."""

    def excludes(self, bounds: Mapping[str, Ranges], blocks: int) -> Flags:
        """The blocks in which the condition is true for no row. Any of `columns` may lack bounds."""
        return ~_Judge(bounds, blocks, self.spelling).outcomes(syntax_of(self.condition.source)).true


class _Judge:
    """Values are compared by the operators that rows meet, so types, zones and rounding are treated alike."""

    def __init__(self, bounds: Mapping[str, Ranges], blocks: int, spelling: operators.Spelling) -> None:
        self._bounds, self._spelling = bounds, spelling
        self._all = np.ones(blocks, np.bool_)

    def outcomes(self, node: ast.expr) -> _Outcomes:
        match node:
            case ast.UnaryOp(op=ast.Not()):
                return self.outcomes(node.operand).negated()
            case ast.BoolOp():
                join = _Outcomes.both if isinstance(node.op, ast.And) else _Outcomes.either
                return reduce(join, map(self.outcomes, node.values))
            case ast.Compare(ops=[_, _, *_]):
                links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
                return reduce(_Outcomes.both, (self.outcomes(ast.Compare(a, [op], [b])) for a, op, b in links))
        outcomes = _Outcomes(self._all, self._all)
        # A test that fails on the bounds excludes nothing. If it fails on the rows too, they will say so.
        with contextlib.suppress(InputError, JobError, operators.OperandError, pa.ArrowException):
            test = _expression(node)
            if test.columns and all(name in self._bounds for name in test.columns):
                if isinstance(node, ast.Compare):
                    outcomes = self._by_range(node.left, node.ops[0], node.comparators[0]) or outcomes
                outcomes = self._where_constant(test, outcomes)
        return outcomes

    def _where_constant(self, test: Expression, otherwise: _Outcomes) -> _Outcomes:
        """One row speaks for a block in which none of the test's columns varies, whatever the test is."""
        columns = {name: self._bounds[name] for name in test.columns or ()}
        constant = np.all([bounds.constant() for bounds in columns.values()], axis=0)
        if not constant.any():
            return otherwise
        rows = pa.record_batch({name: bounds.low for name, bounds in columns.items()}).filter(constant)
        values = operators.condition(test.evaluate(rows, self._spelling))
        true, false = otherwise.true.copy(), otherwise.false.copy()
        true[constant], false[constant] = is_true(values), _is_false(values)
        return _Outcomes(true, false)

    def _by_range(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> _Outcomes | None:
        """For a column that is compared with literals."""
        kind = type(operator)
        if kind in COMPARISONS and _is_column(right):
            left, kind, right = right, _MIRRORED.get(kind, kind), left
        if not _is_column(left) or (kind in COMPARISONS and _expression(right).columns):
            return None
        bounds = self._bounds[(_expression(left).columns or ())[0]]
        if kind in (ast.Is, ast.IsNot):
            outcomes = _Outcomes(bounds.may_have_nulls, bounds.may_have_values)
        elif kind in (ast.In, ast.NotIn):
            if not isinstance(right, ast.List | ast.Tuple | ast.Set):
                return None
            matches = (self._may_hold(bounds, choice) for choice in right.elts)
            outcomes = _Outcomes(reduce(np.logical_or, matches, ~self._all), self._all)
        elif kind in (ast.Eq, ast.NotEq):
            outcomes = _Outcomes(self._may_hold(bounds, right), bounds.may_have_values)
        else:
            return self._ordered(bounds, COMPARISONS[kind], self._value(right))
        return outcomes.negated() if kind in (ast.IsNot, ast.NotIn, ast.NotEq) else outcomes

    def _may_hold(self, bounds: Ranges, literal: ast.expr) -> Flags:
        value = self._value(literal)
        if not value.is_valid:
            return bounds.may_have_nulls
        # Equal texts are equal letter by letter, even if they look like times.
        compare = _compare_texts if is_text(bounds.low.type) else operators.compare
        outside = is_true(compare("greater", bounds.low, value)) | is_true(compare("less", bounds.high, value))
        return bounds.may_have_values & ~outside

    def _ordered(self, bounds: Ranges, function: str, value: operators.Value) -> _Outcomes | None:
        # Text is compared with a date as a time, but its bounds are alphabetical.
        if not value.is_valid or (is_text(bounds.low.type) and operators.is_time_literal(value)):
            return None
        ends = [operators.compare(function, end, value) for end in (bounds.low, bounds.high)]
        always = is_true(ends[0]) & is_true(ends[1]) & (not bounds.may_have_nan)
        never = _is_false(ends[0]) & _is_false(ends[1])
        return _Outcomes(bounds.may_have_values & ~never, bounds.may_have_values & ~always)

    def _value(self, node: ast.expr) -> operators.Value:
        return _expression(node).evaluate(pa.record_batch({"row": pa.nulls(1)}), self._spelling)[0]


def _is_false(conditions: Array) -> Flags:
    return validity(conditions) & ~is_true(conditions)


def _expression(node: ast.expr) -> Expression:
    return parse_expression(ast.unparse(node))


def _is_column(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Attribute | ast.Call)


def _compare_texts(function: str, left: operators.Value, right: operators.Value) -> operators.Value:
    return pc.call_function(function, [left, right])
