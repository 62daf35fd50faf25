"""Turns the syntax tree of an expression into nested functions, refusing all syntax that it does not know."""

import ast
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import plain
from engine._arrow.types import Scalar
from engine._errors import InputError, JobError, suggest
from engine._spec import operators
from engine._spec.choices import Evaluator, connected, either
from engine._spec.functions import FUNCTIONS
from engine._spec.operands import READING, OperandError, Value, report
from engine._spec.operations import Operand, Operation, Takes
from engine._spec.places import Place
from engine._spec.time_comparisons import duration_nanos, is_time_literal

MAX_DEPTH = 100
_MIDDLES: ContextVar[dict[object, Value]] = ContextVar("middles")

_ARITHMETIC: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
}
COMPARISONS: dict[type[ast.AST], str] = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
GRAMMAR = (
    'Use columns (col("unit price") for odd names), literals, + - * / // % **, comparisons, '
    "and, or, not, in, is None, a if condition else b, and functions."
)


@dataclass(frozen=True)
class Uses:
    """What an expression takes its columns for. See `Needs`."""

    numbers: set[str] = field(default_factory=set)
    ranked: set[str] = field(default_factory=set)
    worded: set[str] = field(default_factory=set)
    typed: set[str] = field(default_factory=set)
    """The columns that it computes with, whose text therefore needs a type."""
    counted: set[str] = field(default_factory=set)
    """Those of `typed` that cannot be words."""
    bounded: set[str] = field(default_factory=set)
    """Those of `typed` that it compares with a number, or has one stand in for."""
    copied: set[str] = field(default_factory=set)
    """The columns whose values it may give unchanged."""


def as_written(name: str) -> str:
    """The name under which a batch may also have a column of numbers as text, with the words that lie among them."""
    return f"{name}\0"


class Failure(Exception):
    """Its cause is what went wrong at this place."""

    def __init__(self, place: Place) -> None:
        self.place = place


def too_deep() -> JobError:
    return JobError(f"An expression can nest {MAX_DEPTH} deep. Split this one into several columns.")


def is_column(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "col"
    return isinstance(node, ast.Name | ast.Attribute)


def _is_text(node: ast.expr) -> bool:
    """A literal, or what is joined to one."""
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        if isinstance(node.right, ast.Constant) and isinstance(node.right.value, str):
            return True
        node = node.left
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_words(node: ast.expr) -> bool:
    """Whether it is text that is neither a time nor a duration: such a literal, or what is joined to one."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _is_words(node.right) or _is_words(node.left)
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        return False
    return duration_nanos(node.value) is None and not is_time_literal(pa.scalar(node.value))


def _is_number(node: ast.expr) -> bool:
    node = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def _is_simple(node: ast.expr) -> bool:
    return is_column(node) or isinstance(node, ast.Constant)


def _sources(node: ast.expr) -> list[ast.expr]:
    """The parts whose values it may give unchanged."""
    match node:
        case ast.IfExp():
            return _sources(node.body) + _sources(node.orelse)
        case ast.Call(func=ast.Name(id=name)) if name in FUNCTIONS and FUNCTIONS[name].chooses:
            return [source for each in node.args for source in _sources(each)]
    return [node]


def _read(name: str, batch: pa.RecordBatch) -> Value:
    if doubts := READING.get().doubts:
        report([each for each in doubts if each.column == name])
    return plain(read_column(batch, find_column(batch.schema, name)))


class Compiled(NamedTuple):
    evaluate: Evaluator
    operand: Operand


def _applying(takes: Takes, parts: Sequence[Compiled], compute: Callable[..., Value]) -> Evaluator:
    operation = Operation(takes, [part.operand for part in parts])
    return lambda batch: operation.apply(compute, [part.evaluate(batch) for part in parts])


def _once(evaluate: Evaluator, key: object) -> Evaluator:
    """The middle of a chain of comparisons is an operand of two links, which must not both compute it."""

    def remembered(batch: pa.RecordBatch) -> Value:
        known = _MIDDLES.get()
        if key not in known:
            known[key] = evaluate(batch)
        return known[key]

    return remembered


def _chained(links: Sequence[Evaluator], batch: pa.RecordBatch) -> Value:
    outer = _MIDDLES.set({})
    try:
        return operators.connect("and_kleene", (link(batch) for link in links))
    finally:
        _MIDDLES.reset(outer)


class Compiler:
    def __init__(self, text: str, shown: str) -> None:
        """Messages quote `shown`, which is as long as `text`."""
        self.text, self.shown = text, shown
        self.places: dict[str, Place] = {}
        """Where each column is first named."""
        self.always_read: set[str] = set()
        """The columns whose values it reads in every row."""
        self.uses = Uses()
        self._guarded = 0
        self._named: list[str] = []
        """Every column that it has met, in order and with repeats."""
        self._middles: dict[ast.expr, Compiled | None] = {}

    def place(self, node: ast.expr) -> Place:
        return Place.of(node, self.text, self.shown)

    def note(self, use: set[str], *operands: ast.expr) -> None:
        use.update(self.column_name(each, 0) for node in operands for each in _sources(node) if is_column(each))

    def note_meeting(self, operands: list[ast.expr], otherwise: set[str]) -> None:
        """A column that meets a literal holds its like."""
        literals = ((self.uses.numbers, _is_number), (self.uses.worded, _is_text))
        for use in [use for use, is_kind in literals if any(map(is_kind, operands))] or [otherwise]:
            self.note(use, *operands)

    def note_computing(self, takes: Takes, operands: list[ast.expr]) -> None:
        meets_number = any(map(_is_number, operands))
        if takes is Takes.VALUES or meets_number:
            self.note(self.uses.counted if takes in (Takes.VALUES, Takes.SUM) else self.uses.bounded, *operands)
        elif takes not in (Takes.SUM, Takes.ORDER) or any(map(_is_words, operands)):
            return
        self.note(self.uses.typed, *operands)

    def name(self, node: ast.expr) -> str:
        return self.column_name(node, 0) if is_column(node) else ast.unparse(node)

    def operand(self, node: ast.expr, depth: int, compile: Callable[..., Evaluator] | None = None) -> Compiled:
        if known := self._middles.get(node):
            self._named += known.operand.columns
            return known
        start = len(self._named)
        evaluate = (compile or self.compile)(node, depth)
        copied = tuple(self.column_name(each, 0) for each in _sources(node) if is_column(each))
        part = Compiled(evaluate, Operand(self.name(node), tuple(dict.fromkeys(self._named[start:])), copied))
        if node in self._middles:
            part = self._middles[node] = part._replace(evaluate=_once(evaluate, node))
        return part

    def refuse(self, node: ast.expr, cure: str = GRAMMAR) -> JobError:
        place = self.place(node)
        return JobError(f"The expression {self.shown[:200]!r} cannot use {place.part[:80]!r}. {cure}{place.pointer()}")

    def compile(self, node: ast.expr, depth: int) -> Evaluator:
        if depth > MAX_DEPTH:
            raise too_deep()
        evaluate = self._evaluator(node, depth)

        def located(batch: pa.RecordBatch) -> Value:
            try:
                return evaluate(batch)
            except MemoryError:
                raise
            except (pa.ArrowException, OperandError, InputError) as error:
                raise Failure(self.place(node)) from error

        return located

    def compile_guarded(self, node: ast.expr, depth: int) -> Evaluator:
        self._guarded += 1
        evaluate = self.compile(node, depth)
        self._guarded -= 1
        return evaluate

    def _evaluator(self, node: ast.expr, depth: int) -> Evaluator:
        match node:
            case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
                constant = self.literal(node)
                return lambda batch: constant
            case _ if is_column(node):
                name = self.column_name(node, depth)
                if name not in self.places:
                    self.places[name] = self.place(node)
                self._named.append(name)
                self.always_read.update(() if self._guarded else [name])
                return partial(_read, name)
            case ast.Call(func=ast.Name(id=name)):
                return self.call(name, node, depth + 1)
            case ast.IfExp():
                first, second = (
                    self.operand(each, depth + 1, self.compile_guarded) for each in (node.body, node.orelse)
                )
                self.note_meeting([node.body, node.orelse], set())
                self.note_computing(Takes.ALIKE, [node.body, node.orelse])
                choice = Operation(Takes.ALIKE, [first.operand, second.operand])
                return partial(either, choice, self.compile(node.test, depth + 1), first.evaluate, second.evaluate)
            case ast.UnaryOp(op=ast.Not()):
                operand = self.compile(node.operand, depth + 1)
                return lambda batch: pc.invert(operators.condition(operand(batch)))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                part = self.operand(node.operand, depth + 1)
                self.note(self.uses.numbers, node.operand)
                self.note_computing(Takes.VALUES, [node.operand])
                sign, names = pa.scalar(-1 if isinstance(node.op, ast.USub) else 1), (part.operand.name, "")
                return _applying(Takes.VALUES, [part], lambda value: operators.calculate("*", value, sign, names))
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                return self.arithmetic(_ARITHMETIC[type(node.op)], [node.left, node.right], depth + 1)
            case ast.BoolOp():
                parts = [self.compile(part, depth + 1) for part in node.values]
                return partial(connected, isinstance(node.op, ast.And), parts)
            case ast.Compare():
                links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
                self._middles |= {each: None for each in node.comparators[:-1] if not _is_simple(each)}
                tests = [self.comparison(*link, depth + 1) for link in links]
                return tests[0] if len(tests) == 1 else partial(_chained, tests)
        raise self.refuse(node)

    def arithmetic(self, symbol: str, operands: list[ast.expr], depth: int) -> Evaluator:
        left, right = (self.operand(each, depth) for each in operands)
        self.note_meeting(operands, self.uses.ranked if symbol in "+-" else self.uses.numbers)
        takes = Takes.VALUES if symbol != "+" else Takes.TEXT if any(map(_is_words, operands)) else Takes.SUM
        self.note_computing(takes, operands)
        names = left.operand.name, right.operand.name
        return _applying(takes, [left, right], partial(operators.calculate, symbol, names=names))

    def call(self, name: str, node: ast.Call, depth: int) -> Evaluator:
        if (function := FUNCTIONS.get(name)) is None:
            raise self.refuse(node.func, f"There is no such function. {suggest(name, FUNCTIONS)}")
        if node.keywords or not function.takes(len(node.args)):
            raise self.refuse(node, f"The form is {name}({function.form}).")
        operands = node.args if function.chooses else node.args[:1]
        try:
            apply = function.given(*(self.literal(each).as_py() for each in node.args[len(operands) :]))
        except (pa.ArrowException, OperandError) as error:
            raise self.refuse(node, f"{str(error).rstrip('.')}. The form is {name}({function.form}).") from None
        compile = self.compile_as_written if "worded" in function.uses else self.compile
        parts = [self.operand(each, depth, compile) for each in operands]
        names = [part.operand.name for part in parts]
        is_spelled = name == "time" and len(node.args) > 1
        takes = Takes.TEXT if is_spelled else function.text
        self.note_computing(takes, operands)
        if function.chooses:
            self.note_meeting(operands, set())
        for use in function.uses:
            self.note(getattr(self.uses, use), *operands)
        return _applying(takes, parts, lambda *values: apply(values, names))

    def compile_as_written(self, node: ast.expr, depth: int) -> Evaluator:
        if not is_column(node):
            return self.compile(node, depth)
        values = self.compile_guarded(node, depth)
        name = as_written(self.column_name(node, depth)).encode(errors="replace").decode()
        return lambda batch: values(batch) if batch.schema.get_field_index(name) < 0 else batch.column(name)

    def comparison(self, left_node: ast.expr, operator: ast.cmpop, right_node: ast.expr, depth: int) -> Evaluator:
        operands = [left_node, *getattr(right_node, "elts", [right_node])]
        is_ordered = isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
        compile = self.compile_as_written if not is_ordered and any(map(_is_text, operands)) else self.compile
        left = self.operand(left_node, depth, compile)
        self.note_meeting(operands, self.uses.ranked if is_ordered else set())
        takes = Takes.ORDER if is_ordered else Takes.ALIKE
        self.note_computing(takes, operands)
        if any(isinstance(each, ast.Constant) and isinstance(each.value, str) for each in operands):
            takes = Takes.TEXT  # The literal says whether text is compared as a time, a duration or text.
        is_none = isinstance(right_node, ast.Constant) and right_node.value is None
        if type(operator) in COMPARISONS:
            if is_none:
                raise self.refuse(right_node, "Test for nulls with 'is None' or 'is not None'.")
            right = self.operand(right_node, depth, compile)
            names = left.operand.name, right.operand.name
            return _applying(takes, [left, right], partial(operators.compare, COMPARISONS[type(operator)], names=names))
        test: Evaluator
        if isinstance(operator, ast.Is | ast.IsNot):
            if not is_none:
                raise self.refuse(right_node, "Only None can follow 'is'. Compare other values with ==.")
            test = lambda batch: pc.is_null(left.evaluate(batch))  # noqa: E731
        elif isinstance(right_node, ast.List | ast.Tuple | ast.Set):
            choices = [self.literal(choice) for choice in right_node.elts]
            takes = Takes.VALUES if any(map(_is_number, right_node.elts)) else Takes.TEXT
            test = _applying(takes, [left], lambda value: operators.is_among(value, choices, left.operand.name))
        elif isinstance(left_node, ast.Constant) and isinstance(left_node.value, str):
            part, whole = left_node.value, self.operand(right_node, depth, compile).evaluate
            test = lambda batch: operators.contains(whole(batch), part)  # noqa: E731
        else:
            raise self.refuse(right_node, "Write 'in' as in: status in (404, 410), or: 'bot' in agent.")
        return (lambda batch: pc.invert(test(batch))) if isinstance(operator, ast.IsNot | ast.NotIn) else test

    def column_name(self, node: ast.expr, depth: int) -> str:
        if depth > MAX_DEPTH:
            raise too_deep()
        match node:
            case ast.Name():
                return node.id
            case ast.Attribute():
                return f"{self.column_name(node.value, depth + 1)}.{node.attr}"
            case ast.Call(func=ast.Name(id="col"), args=[ast.Constant(value=str() as name)], keywords=[]):
                return name
        raise self.refuse(node)

    def literal(self, node: ast.expr) -> Scalar:
        value: object
        match node:
            case ast.Constant(value=None | int() | float() | str() | bytes()):
                value = node.value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                value = -number
            case _:
                raise self.refuse(node, "Only a number, text, True, False or None can stand here.")
        try:
            return pa.scalar(value, pa.uint64() if isinstance(value, int) and value >= 2**63 else None)
        except (OverflowError, UnicodeError, pa.ArrowException):
            raise self.refuse(node, "Integers must fit in 64 bits, and text must be valid Unicode.") from None
