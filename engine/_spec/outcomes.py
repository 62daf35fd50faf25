"""What a condition may come to where some of its tests cannot be told."""

import ast
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine._arrow.arrays import is_true, validity
from engine._arrow.types import Array
from engine._spec.expressions import Expression, parse_expression

Flags: TypeAlias = NDArray[np.bool_]
_parsed = lru_cache(maxsize=1024)(parse_expression)


class Outcomes(NamedTuple):
    """Whether it may be true, and whether it may be false. Null is neither."""

    true: Flags
    false: Flags

    @classmethod
    def of(cls, conditions: Array) -> "Outcomes":
        true = is_true(conditions)
        return cls(true, validity(conditions) & ~true)

    def negated(self) -> "Outcomes":
        return Outcomes(self.false, self.true)

    def both(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(self.true & other.true, self.false | other.false)

    def either(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(self.true | other.true, self.false & other.false)


def outcomes_of(node: ast.expr, of_test: Callable[[ast.expr], Outcomes]) -> Outcomes:
    """`of_test` is asked about each part that has no `and`, `or`, `not` or chain of comparisons."""
    match node:
        case ast.UnaryOp(op=ast.Not()):
            return outcomes_of(node.operand, of_test).negated()
        case ast.BoolOp():
            join = Outcomes.both if isinstance(node.op, ast.And) else Outcomes.either
            return reduce(join, (outcomes_of(each, of_test) for each in node.values))
        case ast.Compare(ops=[_, _, *_]):
            links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
            return reduce(Outcomes.both, (of_test(ast.Compare(a, [op], [b])) for a, op, b in links))
    return of_test(node)


def expression_of(node: ast.expr) -> Expression:
    return _parsed(ast.unparse(node))
