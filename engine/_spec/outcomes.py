"""Works out whether a condition may be true or false in rows, or in blocks of rows, where some tests are unknown."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine._arrow.arrays import is_true, validity
from engine._arrow.types import Array
from engine._spec.tree import And, Chain, Node, Not, Or

Flags: TypeAlias = NDArray[np.bool_]


class Outcomes(NamedTuple):
    """Where a condition may be true, and where it may be false. Null is neither."""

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


def outcomes_of(node: Node, of_test: Callable[[Node], Outcomes]) -> Outcomes:
    """Combine the outcomes of the tests that `and`, `or`, `not` and chains of comparisons join."""
    if isinstance(node, Not):
        return outcomes_of(node.operands[0], of_test).negated()
    if isinstance(node, And | Or | Chain):
        join = Outcomes.either if isinstance(node, Or) else Outcomes.both
        return reduce(join, (outcomes_of(each, of_test) for each in node.operands))
    return of_test(node)
