"""Expressions for `columns`, `where` and `having`. Text is parsed with Python's grammar, and never run as Python."""

import ast
import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.bad_cells import BadCells
from engine._arrow.columns import find_column, read_column
from engine._arrow.rows import plain
from engine._arrow.types import Array, Scalar
from engine._errors import InputError, JobError
from engine._spec import operators
from engine._spec.operands import READING, Names, OperandError, Reading, Value
from engine._times.spelling import Spelling

MAX_LENGTH = 10_000
MAX_DEPTH = 100

Evaluator = Callable[[pa.RecordBatch], Value]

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
_GRAMMAR = (
    'Use columns (col("unit price") for odd names), literals, + - * / // % **, comparisons, '
    "and, or, not, in and is None."
)


@dataclass(frozen=True)
class Uses:
    """What an expression takes its columns for. See `Needs`."""

    numbers: set[str] = field(default_factory=set)
    ranked: set[str] = field(default_factory=set)
    worded: set[str] = field(default_factory=set)
    added: set[str] = field(default_factory=set)
    """The operands of + and -."""
    copied: set[str] = field(default_factory=set)
    """The column, if the expression is nothing else."""


def as_written(name: str) -> str:
    """The name under which a batch may also have a column of numbers as text, with the words that lie among them."""
    return f"{name}\0"


@dataclass(frozen=True)
class Expression:
    """A computation on each row of a batch."""

    source: Any = field(compare=False)
    """The text or the `pyarrow.compute.Expression` that this was made from."""
    columns: tuple[str, ...] | None = field(compare=False)
    """The names that it reads, or None if they cannot be told."""
    uses: Uses = field(compare=False)
    _identity: tuple[str, str] = field(repr=False)
    _evaluator: Evaluator = field(compare=False, repr=False)

    def __str__(self) -> str:
        return str(self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_expression, (self.source,)

    @property
    def whole_text(self) -> str:
        """Unlike `str`, it tells apart the long lists that Arrow shortens."""
        return self._identity[1] if self._identity[0] == "arrow" else str(self)

    def evaluate(
        self, batch: pa.RecordBatch, spelling: Spelling | None = None, bad_cells: list[BadCells] | None = None
    ) -> Array:
        """One value for each row. With `bad_cells`, text that should be a time is null, and is added to them."""
        READING.set(Reading(spelling or Spelling(), bad_cells))
        try:
            value = self._evaluator(batch)
        except MemoryError:
            raise
        except (pa.ArrowException, OperandError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            if cause == "overflow":
                cause = "a result does not fit in 64 bits. Multiply by 1.0 first to compute with floats"
            raise InputError(f"The expression {str(self)[:200]!r} cannot be computed: {cause}.") from None
        return pa.repeat(value, batch.num_rows) if isinstance(value, pa.Scalar) else value  # type: ignore[call-overload, no-any-return]


ExpressionLike: TypeAlias = str | pc.Expression | Expression


def parse_expression(value: ExpressionLike) -> Expression:
    """Checks an expression of at most MAX_LENGTH characters, nested at most MAX_DEPTH deep."""
    if isinstance(value, Expression):
        return value
    if isinstance(value, pc.Expression):
        shown = str(value)
        if "...," in shown or "...\n" in shown:
            shown += " #" + hashlib.sha256(value.__reduce__()[1][0]).hexdigest()[:16]  # type: ignore[arg-type]
        return Expression(value, None, Uses(), ("arrow", shown), lambda batch: _evaluate_arrow(value, batch))
    if not isinstance(value, str):
        raise JobError(f"An expression is text or a pyarrow.compute.Expression, not {type(value).__name__}.")
    if len(value) > MAX_LENGTH:
        raise JobError(f"An expression can have {MAX_LENGTH:,} characters, and this one has {len(value):,}.")
    text = value.strip()
    tree, compiler = syntax_of(text), _Compiler(text)
    evaluator = compiler.compile(tree, 0)
    compiler.note(compiler.uses.copied, tree)
    return Expression(text, tuple(compiler.columns), compiler.uses, ("text", ast.dump(tree)), evaluator)


def syntax_of(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else "it holds a character that is not allowed"
        cure = "Compare with ==." if "=" in text and not any(sign + "=" in text for sign in "=!<>") else _GRAMMAR
        raise JobError(f"The expression {text[:200]!r} cannot be read: {cause}. {cure}") from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None


def _too_deep() -> JobError:
    return JobError(f"An expression can nest {MAX_DEPTH} deep. Split this one into several columns.")


def _evaluate_arrow(expression: pc.Expression, batch: pa.RecordBatch) -> Array:
    from pyarrow import acero  # Slow to import, and only these expressions need it.

    table = pa.Table.from_arrays([plain(column) for column in batch.columns], names=batch.schema.names)
    plan = acero.Declaration.from_sequence(
        [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
            acero.Declaration("project", acero.ProjectNodeOptions([expression])),
        ]
    )
    return plan.to_table(use_threads=False).column(0).combine_chunks()


def is_column(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Attribute | ast.Call)


def _is_text(node: ast.expr) -> bool:
    """A literal, or what is joined to one."""
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        if isinstance(node.right, ast.Constant) and isinstance(node.right.value, str):
            return True
        node = node.left
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_number(node: ast.expr) -> bool:
    node = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


class _Compiler:
    """Turns a syntax tree into nested functions, refusing all syntax that it does not know."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: dict[str, None] = {}
        self.uses = Uses()

    def note(self, use: set[str], *operands: ast.expr) -> None:
        use.update(self.column_name(each, 0) for each in operands if is_column(each))

    def note_meeting(self, operands: list[ast.expr], otherwise: set[str]) -> None:
        """A column that meets a literal holds its like."""
        literals = ((self.uses.numbers, _is_number), (self.uses.worded, _is_text))
        for use in [use for use, is_kind in literals if any(map(is_kind, operands))] or [otherwise]:
            self.note(use, *operands)

    def names(self, left: ast.expr, right: ast.expr) -> Names:
        return self.name(left), self.name(right)

    def name(self, node: ast.expr) -> str:
        if is_column(node):
            return self.column_name(node, 0)
        return repr(node.value) if isinstance(node, ast.Constant) else "(computed)"

    def refuse(self, node: ast.expr, cure: str = _GRAMMAR) -> JobError:
        part = ast.get_source_segment(self.text, node) or self.text
        return JobError(f"The expression {self.text[:200]!r} cannot use {part[:80]!r}. {cure}")

    def compile(self, node: ast.expr, depth: int) -> Evaluator:
        if depth > MAX_DEPTH:
            raise _too_deep()
        match node:
            case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
                constant = self.literal(node)
                return lambda batch: constant
            case ast.Name() | ast.Attribute() | ast.Call():
                name = self.column_name(node, depth)
                self.columns[name] = None
                return lambda batch: plain(read_column(batch, find_column(batch.schema, name)))
            case ast.UnaryOp(op=ast.Not() | ast.USub() | ast.UAdd()):
                operand = self.compile(node.operand, depth + 1)
                if isinstance(node.op, ast.Not):
                    return lambda batch: pc.invert(operators.condition(operand(batch)))
                self.note(self.uses.numbers, node.operand)
                sign, names = pa.scalar(-1 if isinstance(node.op, ast.USub) else 1), self.names(node.operand, node)
                return lambda batch: operators.calculate("*", operand(batch), sign, names)
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                symbol = _ARITHMETIC[type(node.op)]
                left, right = self.compile(node.left, depth + 1), self.compile(node.right, depth + 1)
                self.note_meeting([node.left, node.right], self.uses.ranked if symbol in "+-" else self.uses.numbers)
                self.note(self.uses.added if symbol in "+-" else set(), node.left, node.right)
                names = self.names(node.left, node.right)
                return lambda batch: operators.calculate(symbol, left(batch), right(batch), names)
            case ast.BoolOp():
                function = "and_kleene" if isinstance(node.op, ast.And) else "or_kleene"
                parts = [self.compile(part, depth + 1) for part in node.values]
                return lambda batch: operators.connect(function, (part(batch) for part in parts))
            case ast.Compare():
                links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
                tests = [self.comparison(*link, depth + 1) for link in links]
                return lambda batch: operators.connect("and_kleene", (test(batch) for test in tests))
        raise self.refuse(node)

    def compile_as_written(self, node: ast.expr, depth: int) -> Evaluator:
        values = self.compile(node, depth)
        if not is_column(node):
            return values
        name = as_written(self.column_name(node, depth)).encode(errors="replace").decode()
        return lambda batch: values(batch) if batch.schema.get_field_index(name) < 0 else batch.column(name)

    def comparison(self, left_node: ast.expr, operator: ast.cmpop, right_node: ast.expr, depth: int) -> Evaluator:
        operands = [left_node, *getattr(right_node, "elts", [right_node])]
        is_ordered = isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
        compile = self.compile_as_written if not is_ordered and any(map(_is_text, operands)) else self.compile
        left, names = compile(left_node, depth), self.names(left_node, right_node)
        self.note_meeting(operands, self.uses.ranked if is_ordered else set())
        is_none = isinstance(right_node, ast.Constant) and right_node.value is None
        if type(operator) in COMPARISONS:
            if is_none:
                raise self.refuse(right_node, "Test for nulls with 'is None' or 'is not None'.")
            function, right = COMPARISONS[type(operator)], compile(right_node, depth)
            return lambda batch: operators.compare(function, left(batch), right(batch), names)
        test: Evaluator
        if isinstance(operator, ast.Is | ast.IsNot):
            if not is_none:
                raise self.refuse(right_node, "Only None can follow 'is'. Compare other values with ==.")
            test = lambda batch: pc.is_null(left(batch))  # noqa: E731
        elif isinstance(right_node, ast.List | ast.Tuple | ast.Set):
            choices = [self.literal(choice) for choice in right_node.elts]
            test = lambda batch: operators.is_among(left(batch), choices, names[0])  # noqa: E731
        elif isinstance(left_node, ast.Constant) and isinstance(left_node.value, str):
            part, whole = left_node.value, compile(right_node, depth)
            test = lambda batch: operators.contains(whole(batch), part)  # noqa: E731
        else:
            raise self.refuse(right_node, "Write 'in' as in: status in (404, 410), or: 'bot' in agent.")
        return (lambda batch: pc.invert(test(batch))) if isinstance(operator, ast.IsNot | ast.NotIn) else test

    def column_name(self, node: ast.expr, depth: int) -> str:
        if depth > MAX_DEPTH:
            raise _too_deep()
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
