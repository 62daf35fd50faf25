"""Tells a source of text in which rows a column may matter, so that the other rows do not choose its type."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import validity
from engine._arrow.bad_cells import BadCells
from engine._arrow.types import Array
from engine._errors import InputError
from engine._spec import operators
from engine._spec.expressions import Expression
from engine._spec.operands import OperandError
from engine._spec.outcomes import Flags, Outcomes, outcomes_of
from engine._spec.tree import Call, Column, Node, is_time_or_duration


class Tested(NamedTuple):
    """A column that a condition reads, as the source has converted it."""

    values: Array
    unknown: Flags
    """The rows that are null only because their cells are bad."""


@dataclass(frozen=True)
class Relevance:
    where: Expression | None
    guards: Mapping[str, Sequence[Expression]]
    """For each column that is read only by aggregates with a `where` of their own, those conditions."""
    computed: Mapping[str, Expression]
    """The job's `columns`."""
    stored: frozenset[str]
    """The input columns that the conditions read, directly or through one of `computed`."""

    def kept(self, columns: Mapping[str, Tested], count: int) -> Flags:
        """Return the rows that `where` may keep, as far as these columns tell."""
        return np.ones(count, np.bool_) if self.where is None else self._may_hold(self.where, columns, count)

    def read(self, name: str, columns: Mapping[str, Tested], count: int) -> Flags:
        """Return the rows in which an aggregate may read one of the columns of `guards`."""
        return reduce(np.logical_or, (self._may_hold(each, columns, count) for each in self.guards[name]))

    def _may_hold(self, condition: Expression, inputs: Mapping[str, Tested], count: int) -> Flags:
        def of_test(node: Node) -> Outcomes:
            if isinstance(node, Column) and node.name in self.computed:
                return outcomes_of(self.computed[node.name].root, lambda each: _outcomes(each, inputs, count))
            computed = {name: _value(self.computed[name].root, inputs) for name in node.columns.keys() & self.computed}
            return _outcomes(node, {**inputs, **computed}, count)

        return outcomes_of(condition.root, of_test).true


def _outcomes(test: Node, columns: Mapping[str, Tested | None], count: int) -> Outcomes:
    if (result := _value(test, columns)) is not None:
        with suppress(OperandError):
            true, false = Outcomes.of(operators.condition(result.values))
            return Outcomes(true | result.unknown, false | result.unknown)
    return Outcomes(np.ones(count, np.bool_), np.ones(count, np.bool_))


def _value(node: Node, columns: Mapping[str, Tested | None]) -> Tested | None:
    """Compute the node, unless it lacks a column or depends on how the plan will read times and text."""
    read = {name: column for name in node.columns if (column := columns.get(name)) is not None}
    if not read or len(read) < len(node.columns) or any(map(_involves_time, node.descendants)):
        return None
    rows, met = pa.record_batch({name: each.values for name, each in read.items()}), list[BadCells]()
    with suppress(InputError):
        values = Expression.of(node).evaluate(rows, None, met, survey=_refuse_text)
        unknown = [each.unknown for each in read.values()] + [validity(each.texts) for each in met]
        return Tested(values, np.logical_or.reduce(unknown))
    return None


def _involves_time(node: Node) -> bool:
    return is_time_or_duration(node) or (isinstance(node, Call) and node.function.reads_times)


def _refuse_text(*_: object) -> NoReturn:
    raise OperandError("the type of this text is not settled yet")
