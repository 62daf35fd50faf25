"""The tree of an expression. Evaluation, the pruning of rows and the tracing of columns all work on this one tree."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow.compute as pc

from engine._arrow.types import Scalar
from engine._spec.functions import FUNCTIONS, Function, OfOperands
from engine._spec.operands import Takes
from engine._spec.places import Place
from engine._spec.time_comparisons import duration_nanos, is_time_literal, literal_text

COMPARISONS = {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
"""The name of Arrow's function for each operator that compares two values."""
MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Uses:
    """The columns of an expression, by what it does with them. `Needs` explains the first three."""

    numbers: set[str] = field(default_factory=set)
    ranked: set[str] = field(default_factory=set)
    worded: set[str] = field(default_factory=set)
    typed: set[str] = field(default_factory=set)
    """The columns that the expression computes with, whose text therefore needs a type."""
    counted: set[str] = field(default_factory=set)
    """The `typed` columns that cannot be words."""
    bounded: set[str] = field(default_factory=set)
    """The `typed` columns that are compared with a number, or for which a number may stand in."""
    copied: set[str] = field(default_factory=set)
    """The columns whose values the expression may return unchanged."""


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. The middle operand of a chain such as `a < b + 1 < c` is a single node with two parents."""

    place: Place
    syntax: ast.expr
    operands: tuple["Node", ...]
    bindings: list[Any] = field(default_factory=list, init=False, repr=False)
    """The cache of `evaluator_for`."""

    @cached_property
    def text(self) -> str:
        """The node's text, which is the same however the user spaced, quoted or bracketed it."""
        return ast.unparse(self.syntax)

    @property
    def name(self) -> str:
        """The name under which the type of this node's text is settled and saved."""
        return self.text

    @property
    def takes(self) -> Takes:
        return Takes.TEXT

    @property
    def copied(self) -> list[str]:
        """The columns whose values this node may return unchanged."""
        return []

    @property
    def reads_json(self) -> bool:
        """Whether this node may return a value that the function `json` has read."""
        return False

    @cached_property
    def descendants(self) -> tuple["Node", ...]:
        """This node and all below it, each once, from left to right."""
        return (self, *dict.fromkeys(node for each in self.operands for node in each.descendants))

    @cached_property
    def columns(self) -> dict[str, Place]:
        """The columns that this node reads, each with the place where it is first named."""
        places: dict[str, Place] = {}
        for node in self.descendants:
            if isinstance(node, Column):
                places.setdefault(node.name, node.place)
        return places

    @cached_property
    def always_read(self) -> frozenset[str]:
        """The columns whose values this node reads in every row."""
        if isinstance(self, Column):
            return frozenset([self.name])
        operands = self.operands[-1:] if isinstance(self, Choice | Masked) else self.operands
        counted = (each for each in operands if not (self.takes_words and isinstance(each, Column)))
        return frozenset().union(*(each.always_read for each in counted))

    @property
    def takes_words(self) -> bool:
        """Whether an operand that is a column of numbers is read with the words among them: see `as_written`."""
        return False

    @cached_property
    def uses(self) -> Uses:
        uses = Uses(copied=set(self.copied))
        for node in self.descendants:
            node.record(uses)
        return uses

    def record(self, uses: Uses) -> None:
        """Add what this node itself does with its operands."""


@dataclass(frozen=True, eq=False)
class Literal(Node):
    value: Scalar


@dataclass(frozen=True, eq=False)
class Column(Node):
    column: str

    @property
    def name(self) -> str:
        return self.column

    @property
    def copied(self) -> list[str]:
        return [self.column]


class Not(Node):
    pass


class And(Node):
    """A later operand counts only in the rows that the earlier ones leave open. The same holds for `Or`."""


class Or(Node):
    pass


class Chain(Node):
    """A chain such as `a < b < c`, whose operands are its comparisons."""


class Choice(Node):
    """`a if condition else b`, with the operands `a`, `b` and `condition`."""

    takes = Takes.ALIKE

    @property
    def copied(self) -> list[str]:
        return _copied_by(self.operands[:2])

    @property
    def reads_json(self) -> bool:
        return any(each.reads_json for each in self.operands[:2])

    def record(self, uses: Uses) -> None:
        _record_literals(uses, self.operands[:2], set())
        _record_computing(uses, self.operands[:2], self.takes)


class Masked(Node):
    """The first operand in the rows where the second is true, and otherwise null. This is an aggregate's `where`."""

    @cached_property
    def text(self) -> str:
        return " where ".join(each.text for each in self.operands)

    @property
    def copied(self) -> list[str]:
        return self.operands[0].copied

    @property
    def reads_json(self) -> bool:
        return self.operands[0].reads_json


@dataclass(frozen=True, eq=False)
class Sign(Node):
    factor: int
    takes = Takes.VALUES

    def record(self, uses: Uses) -> None:
        uses.numbers.update(_copied_by(self.operands))
        _record_computing(uses, self.operands, self.takes)


@dataclass(frozen=True, eq=False)
class Arithmetic(Node):
    symbol: str

    @cached_property
    def takes(self) -> Takes:
        return Takes.VALUES if self.symbol != "+" else Takes.TEXT if _is_words(self) else Takes.SUM

    def record(self, uses: Uses) -> None:
        _record_literals(uses, self.operands, uses.ranked if self.symbol in "+-" else uses.numbers)
        _record_computing(uses, self.operands, self.takes)


@dataclass(frozen=True, eq=False)
class Comparison(Node):
    """`symbol` is one of `COMPARISONS`, "is None", "in" with the choices as further operands, or "in text"."""

    symbol: str
    is_negated: bool = False

    @property
    def is_ordered(self) -> bool:
        return self.symbol[0] in "<>"

    @property
    def takes(self) -> Takes:
        if self.symbol == "in" and any(map(_is_number, self.operands[1:])):
            return Takes.VALUES
        if self.symbol not in COMPARISONS or any(text_of(each) is not None for each in self.operands):
            return Takes.TEXT  # The literal says whether text is compared as a time, a duration or text.
        return Takes.ORDER if self.is_ordered else Takes.ALIKE

    @property
    def takes_words(self) -> bool:
        return not self.is_ordered and any(map(_is_text, self.operands))

    def record(self, uses: Uses) -> None:
        _record_literals(uses, self.operands, uses.ranked if self.is_ordered else set())
        _record_computing(uses, self.operands, Takes.ORDER if self.is_ordered else Takes.ALIKE)


@dataclass(frozen=True, eq=False)
class Call(Node):
    function: Function
    apply: OfOperands
    """The function with its literal arguments filled in. Those are not among the operands."""
    has_settings: bool

    @property
    def takes(self) -> Takes:
        # The second argument of time() says how its text is read.
        return Takes.TEXT if self.has_settings and self.function.reads_times else self.function.text

    @property
    def takes_words(self) -> bool:
        return "worded" in self.function.uses

    @property
    def copied(self) -> list[str]:
        return _copied_by(self.operands) if self.function.chooses else []

    @property
    def reads_json(self) -> bool:
        if self.function.chooses:
            return any(each.reads_json for each in self.operands)
        return self.function is FUNCTIONS["json"]

    def record(self, uses: Uses) -> None:
        _record_computing(uses, self.operands, self.takes)
        if self.function.chooses:
            _record_literals(uses, self.operands, set())
        for use in self.function.uses:
            getattr(uses, use).update(_copied_by(self.operands))


@dataclass(frozen=True, eq=False)
class ArrowExpression(Node):
    """A pyarrow expression, which cannot be taken apart. Its place holds its description."""

    expression: pc.Expression

    @cached_property
    def text(self) -> str:
        return self.place.text


def text_of(node: Node) -> str | None:
    """Return the node's value if it is a text literal."""
    return literal_text(node.value) if isinstance(node, Literal) else None


def is_time_or_duration(node: Node) -> bool:
    """Return whether the node is a literal that spells a time or a duration."""
    return isinstance(node, Literal) and (duration_nanos(text_of(node)) is not None or is_time_literal(node.value))


def _is_text(node: Node) -> bool:
    """Return whether the node is a text literal, or is joined to one."""
    if isinstance(node, Arithmetic) and node.symbol == "+":
        return text_of(node.operands[1]) is not None or _is_text(node.operands[0])
    return text_of(node) is not None


def _is_words(node: Node) -> bool:
    """Return whether the node is a text literal that is neither a time nor a duration, or is joined to one."""
    if isinstance(node, Arithmetic) and node.symbol == "+":
        return any(map(_is_words, node.operands))
    return text_of(node) is not None and not is_time_or_duration(node)


def _is_number(node: Node) -> bool:
    node = node.operands[0] if isinstance(node, Sign) else node
    return isinstance(node, Literal) and type(node.value.as_py()) in (int, float)


def _copied_by(nodes: Sequence[Node]) -> list[str]:
    return [name for node in nodes for name in node.copied]


def _record_literals(uses: Uses, operands: Sequence[Node], otherwise: set[str]) -> None:
    """A column that meets a number or a text literal is taken to hold the same kind of value."""
    kinds = ((uses.numbers, _is_number), (uses.worded, _is_text))
    for use in [use for use, is_kind in kinds if any(map(is_kind, operands))] or [otherwise]:
        use.update(_copied_by(operands))


def _record_computing(uses: Uses, operands: Sequence[Node], takes: Takes) -> None:
    names = _copied_by(operands)
    if takes is Takes.VALUES or any(map(_is_number, operands)):
        (uses.counted if takes in (Takes.VALUES, Takes.SUM) else uses.bounded).update(names)
    elif takes not in (Takes.SUM, Takes.ORDER) or any(map(_is_words, operands)):
        return
    uses.typed.update(names)
