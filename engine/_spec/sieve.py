"""Tells from the bounds of their columns which blocks of rows a condition excludes whole."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import is_true, validity
from engine._arrow.types import Array, is_number, is_text
from engine._errors import InputError
from engine._spec import operators
from engine._spec.expressions import Expression
from engine._spec.operands import READING, OperandError, Reading, Value
from engine._spec.outcomes import Flags, Outcomes, outcomes_of
from engine._spec.quantities import read_instant
from engine._spec.time_comparisons import duration_nanos, literal_text
from engine._spec.tree import COMPARISONS, MIRRORED, Column, Comparison, Literal, Node
from engine._times.spelling import ColumnType, Spelling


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
        """Return the blocks in which every row holds `low`."""
        alike = is_true(pc.call_function("equal", [self.low, self.high])) & ~self.may_have_nulls
        return (alike & (not self.may_have_nan)) | ~(self.may_have_values | validity(self.low))


@dataclass(frozen=True)
class Sieve:
    """A job's `where`, as a filter on the statistics of blocks such as Parquet's row groups."""

    condition: Expression
    spelling: Spelling
    columns: tuple[str, ...]
    """The condition's columns that are read from the log, and neither computed nor looked up."""

    def excludes(self, bounds: Mapping[str, Ranges], blocks: int) -> Flags:
        """Return the blocks in which the condition is true for no row. Any of `columns` may lack bounds."""
        return ~outcomes_of(self.condition.root, _BlockTests(bounds, blocks, self.spelling).outcomes).true


def _unless_order_is_unsettled(name: str, texts: Array, needs_values: bool, known: ColumnType) -> ColumnType:
    """Blocks are chosen before the plan has settled whether two texts are compared, or added, as words or as values."""
    if not needs_values:
        raise OperandError("the type of this text is not settled yet")
    return known


class _BlockTests:
    """Tests bounds with the same operators as rows, so that types, zones and rounding are treated alike."""

    def __init__(self, bounds: Mapping[str, Ranges], blocks: int, spelling: Spelling) -> None:
        self._bounds, self._spelling = bounds, spelling
        self._all = np.ones(blocks, np.bool_)

    def outcomes(self, test: Node) -> Outcomes:
        outcomes = Outcomes(self._all, self._all)
        # A test that fails on the bounds excludes nothing. If it fails on the rows too, the job reports that.
        with contextlib.suppress(InputError, OperandError, pa.ArrowException):
            if test.columns and all(name in self._bounds for name in test.columns):
                if isinstance(test, Comparison):
                    outcomes = self._by_range(test) or outcomes
                outcomes = self._where_constant(test, outcomes)
        return outcomes

    def _where_constant(self, test: Node, otherwise: Outcomes) -> Outcomes:
        """Decide any test from one row, in the blocks where none of its columns varies."""
        columns = {name: self._bounds[name] for name in test.columns}
        constant = np.all([bounds.constant() for bounds in columns.values()], axis=0)
        if not constant.any():
            return otherwise
        rows = pa.record_batch({name: bounds.low for name, bounds in columns.items()}).filter(constant)
        values = Expression.of(test).evaluate(rows, self._spelling, survey=_unless_order_is_unsettled)
        true, false = otherwise.true.copy(), otherwise.false.copy()
        true[constant], false[constant] = Outcomes.of(operators.condition(values))
        return Outcomes(true, false)

    def _by_range(self, test: Comparison) -> Outcomes | None:
        """Decide a test that compares a column with constants. Return None for any other."""
        symbol, (column, *others) = test.symbol, test.operands
        if symbol in COMPARISONS and isinstance(others[0], Column):
            symbol, column, others = MIRRORED[symbol], others[0], [column]
        if not isinstance(column, Column) or any(each.columns for each in others):
            return None
        bounds, values = self._bounds[column.name], [self._constant(each) for each in others]
        READING.set(Reading(self._spelling, None))
        if test.is_ordered:
            return self._ordered(bounds, COMPARISONS[symbol], values[0])
        if symbol == "is None":
            outcomes = Outcomes(bounds.may_have_nulls, bounds.may_have_values)
        else:
            may_match = reduce(np.logical_or, (self._may_hold(bounds, each) for each in values), ~self._all)
            outcomes = Outcomes(may_match, self._all if symbol == "in" else bounds.may_have_values)
        return outcomes.negated() if test.is_negated or symbol == "!=" else outcomes

    def _may_hold(self, bounds: Ranges, value: Value) -> Flags:
        if not value.is_valid:
            return bounds.may_have_nulls
        if self._is_out_of_order(bounds, value):
            return bounds.may_have_values
        above, below = operators.compare("greater", bounds.low, value), operators.compare("less", bounds.high, value)
        return bounds.may_have_values & ~is_true(above) & ~is_true(below)

    def _is_out_of_order(self, bounds: Ranges, value: Value) -> bool:
        """Return whether the column's values are read as times, whose order is not that of its bounds."""
        text, type = literal_text(value), bounds.low.type
        is_read = is_text(type) or (is_number(type) and not self._spelling.unit)
        return is_read and text is not None and (read_instant(text) or duration_nanos(text)) is not None

    def _ordered(self, bounds: Ranges, function: str, value: Value) -> Outcomes | None:
        if not value.is_valid or self._is_out_of_order(bounds, value):
            return None
        low, high = (Outcomes.of(operators.compare(function, end, value)) for end in (bounds.low, bounds.high))
        always, never = low.true & high.true & (not bounds.may_have_nan), low.false & high.false
        return Outcomes(bounds.may_have_values & ~never, bounds.may_have_values & ~always)

    def _constant(self, node: Node) -> Value:
        if isinstance(node, Literal):
            return node.value
        return Expression.of(node).evaluate(pa.record_batch({"row": pa.nulls(1)}), self._spelling)[0]
