"""Finds the parts of a join's condition that can be judged without going through every pair."""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from engine._spec.expressions import Expression, syntax_of
from engine._spec.joins import LEFT, RIGHT
from engine._spec.outcomes import expression_of

_OPERATORS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


class SideComparison(NamedTuple):
    """`operands[LEFT] operator operands[RIGHT]`, where each operand reads only its own side."""

    operator: str
    operands: tuple[Expression, Expression]


class Conjuncts(NamedTuple):
    """A pair matches only if all of these are true. The condition may ask for more."""

    filters: list[tuple[int, Expression]]
    """Tests that read one side, each with that side."""
    comparisons: list[SideComparison]
    """Equalities come first, since they narrow the most."""


def conjuncts_of(condition: Expression, sides: Mapping[str, int]) -> Conjuncts:
    """`sides` has the side of each column that the condition reads."""
    found = Conjuncts([], [])
    if condition.columns is None:
        return found

    def sides_of(expression: Expression) -> set[int]:
        return {sides[name] for name in expression.columns or ()}

    for node in _parts(syntax_of(condition.source)):
        if len(read := sides_of(test := expression_of(node))) <= 1:
            found.filters.append((max(read, default=LEFT), test))
        elif isinstance(node, ast.Compare) and (operator := _OPERATORS.get(type(node.ops[0]))):
            first, second = map(expression_of, (node.left, *node.comparators))
            if (sides_of(first), sides_of(second)) == ({LEFT}, {RIGHT}):
                found.comparisons.append(SideComparison(operator, (first, second)))
            elif (sides_of(first), sides_of(second)) == ({RIGHT}, {LEFT}):
                found.comparisons.append(SideComparison(MIRRORED[operator], (second, first)))
    found.comparisons.sort(key=lambda each: each.operator != "==")
    return found


def _parts(node: ast.expr) -> Iterator[ast.expr]:
    """The terms of `and`, and the links of a chain of comparisons."""
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        for value in node.values:
            yield from _parts(value)
    elif isinstance(node, ast.Compare):
        for first, operator, second in zip([node.left, *node.comparators], node.ops, node.comparators, strict=False):
            yield ast.Compare(first, [operator], [second])
    else:
        yield node
