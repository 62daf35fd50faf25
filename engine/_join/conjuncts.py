"""Finds the parts of a join's condition that can be judged without going through every pair."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from engine._spec.expressions import Expression
from engine._spec.joins import LEFT, RIGHT
from engine._spec.tree import COMPARISONS, And, Chain, Comparison, Node
from engine._spec.tree import MIRRORED as MIRRORED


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
    """Extract the filters and comparisons from a condition. `sides` has the side of each column that it reads."""
    found = Conjuncts([], [])
    if condition.columns is None:
        return found

    def sides_of(node: Node) -> set[int]:
        return {sides[name] for name in node.columns}

    for test in _terms(condition.root):
        if len(read := sides_of(test)) <= 1:
            found.filters.append((max(read, default=LEFT), Expression.of(test)))
        elif isinstance(test, Comparison) and test.symbol in COMPARISONS:
            first, second = map(Expression.of, test.operands)
            if (order := list(map(sides_of, test.operands))) == [{LEFT}, {RIGHT}]:
                found.comparisons.append(SideComparison(test.symbol, (first, second)))
            elif order == [{RIGHT}, {LEFT}]:
                found.comparisons.append(SideComparison(MIRRORED[test.symbol], (second, first)))
    found.comparisons.sort(key=lambda each: each.operator != "==")
    return found


def _terms(node: Node) -> Iterator[Node]:
    """Yield the terms of `and`, and the links of chains of comparisons."""
    if isinstance(node, And | Chain):
        for operand in node.operands:
            yield from _terms(operand)
    else:
        yield node
