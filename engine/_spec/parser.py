"""Parses the text of an expression into its tree. Python's parser reads the syntax, and nothing is run as Python."""

import ast
import re
import warnings
from collections.abc import Mapping
from itertools import pairwise
from keyword import iskeyword
from typing import Any

import pyarrow as pa

from engine._errors import JobError, suggest
from engine._spec import tree
from engine._spec.functions import FUNCTIONS
from engine._spec.operands import OperandError
from engine._spec.places import Place

MAX_DEPTH = 100
_GRAMMAR = (
    'Use columns (col("unit price") for odd names), literals, + - * / // % **, comparisons, '
    "and, or, not, in, is None, a if condition else b, and functions."
)
_TOO_DEEP = f"An expression can nest {MAX_DEPTH} deep. Split this one into several columns."
_QUOTED_OR_LINE_END = re.compile(
    r"""(?P<kept>('{3}|"{3}|'|")(?:\\.|(?!\2)[^\\])*\2)|\#[^\r\n]*|\\?(?:\r\n?|\n)""", re.DOTALL
)
_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


def parse_tree(text: str, calls: Mapping[Place, str] | None = None) -> tree.Node:
    """`calls` are the places of a formula's aggregates. Each becomes a column with the given name."""
    parser = _Parser(text, calls or {})
    return parser.node(parser.syntax(), 0)


def column_node(name: str) -> tree.Column:
    """Return the tree that reads one column, as if the user had written its name or `col(name)`."""
    syntax: ast.expr = ast.Name(name)
    if not (name.isascii() and name.isidentifier()) or iskeyword(name):
        syntax = ast.Call(ast.Name("col"), [ast.Constant(name)], [])
    text = ast.unparse(syntax)
    return tree.Column(Place(text, 0, len(text)), syntax, (), name)


class _Parser:
    def __init__(self, text: str, calls: Mapping[Place, str]) -> None:
        self._text, self._calls = text, calls
        # Python cannot read aggregates, line ends or comments here. Blanking them out keeps every place true.
        letters = list(text)
        for place in calls:
            letters[place.start : place.stop] = "_" * len(place.part)
        masked = "".join(letters)
        line = _QUOTED_OR_LINE_END.sub(lambda part: part["kept"] or " " * len(part[0]), masked)
        self._line = masked if line[:1].isspace() else line

    def syntax(self) -> ast.expr:
        text = self._text
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self._line, mode="eval").body
        except (SyntaxError, ValueError) as error:
            cause, pointer = "it holds a character that is not allowed", ""
            if isinstance(error, SyntaxError):
                at = min(error.offset or len(text), len(text)) - 1
                cause, pointer = error.msg, Place(text, at, at + 1).pointer() if error.lineno == 1 and text else ""
            assigns = "=" in self._line and not any(sign + "=" in self._line for sign in "=!<>")
            cure = "Compare with ==." if assigns else _GRAMMAR
            if re.search(r"\bis\s+(not\s+)?null\b", text, re.IGNORECASE):
                cure = "Test for null with `is None` or `is not None`."
            raise JobError(f"The expression {text[:200]!r} cannot be read: {cause}. {cure}{pointer}") from None
        except (RecursionError, MemoryError):
            raise JobError(_TOO_DEEP) from None

    def _place(self, syntax: ast.expr) -> Place:
        return Place.of(syntax, self._line, self._text)

    def _refusal(self, syntax: ast.expr, cure: str = _GRAMMAR) -> JobError:
        place = self._place(syntax)
        return JobError(f"The expression {self._text[:200]!r} cannot use {place.part[:80]!r}. {cure}{place.pointer()}")

    def node(self, syntax: ast.expr, depth: int) -> tree.Node:
        if depth > MAX_DEPTH:
            raise JobError(_TOO_DEEP)
        place = self._place(syntax)

        def over(*operands: ast.expr) -> tuple[Place, ast.expr, tuple[tree.Node, ...]]:
            return place, syntax, tuple([self.node(each, depth + 1) for each in operands])

        match syntax:
            case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
                return self._literal(syntax)
            case ast.Name() | ast.Attribute() | ast.Call(func=ast.Name(id="col")):
                return tree.Column(place, syntax, (), self._column_name(syntax, depth))
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, syntax, depth + 1)
            case ast.IfExp():
                return tree.Choice(*over(syntax.body, syntax.orelse, syntax.test))
            case ast.UnaryOp(op=ast.Not()):
                return tree.Not(*over(syntax.operand))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return tree.Sign(*over(syntax.operand), -1 if isinstance(syntax.op, ast.USub) else 1)
            case ast.BinOp() if type(syntax.op) in _ARITHMETIC:
                return tree.Arithmetic(*over(syntax.left, syntax.right), _ARITHMETIC[type(syntax.op)])
            case ast.BoolOp():
                return (tree.And if isinstance(syntax.op, ast.And) else tree.Or)(*over(*syntax.values))
            case ast.Compare():
                parsed: dict[ast.expr, tree.Node] = {}
                pairs = zip(pairwise([syntax.left, *syntax.comparators]), syntax.ops, strict=True)
                links = [self._comparison(place, ast.Compare(a, [op], [b]), parsed, depth + 1) for (a, b), op in pairs]
                return links[0] if len(links) == 1 else tree.Chain(place, syntax, tuple(links))
        raise self._refusal(syntax)

    def _call(self, name: str, syntax: ast.Call, depth: int) -> tree.Call:
        if (function := FUNCTIONS.get(name)) is None:
            raise self._refusal(syntax.func, f"There is no such function. {suggest(name, FUNCTIONS)}")
        form = f"The form is {name}({function.form})."
        if syntax.keywords or not function.takes(len(syntax.args)):
            raise self._refusal(syntax, form)
        count = len(syntax.args) if function.chooses else 1
        settings = [self._literal(each).value.as_py() for each in syntax.args[count:]]
        try:
            apply = function.given(*settings)
        except (pa.ArrowException, OperandError) as error:
            raise self._refusal(syntax, f"{str(error).rstrip('.')}. {form}") from None
        operands = tuple([self.node(each, depth) for each in syntax.args[:count]])
        return tree.Call(self._place(syntax), syntax, operands, function, apply, bool(settings))

    def _comparison(self, place: Place, link: ast.Compare, parsed: dict[ast.expr, tree.Node], depth: int) -> tree.Node:
        """`parsed` holds the operands of the chain's earlier links, so that a middle operand is one node."""

        def operand(syntax: ast.expr) -> tree.Node:
            if syntax not in parsed:
                parsed[syntax] = self.node(syntax, depth)
            return parsed[syntax]

        left, operator, right = operand(link.left), type(link.ops[0]), link.comparators[0]
        is_none, is_negated = (
            isinstance(right, ast.Constant) and right.value is None,
            operator in (ast.IsNot, ast.NotIn),
        )
        if operator in _COMPARISONS:
            if is_none:
                raise self._refusal(right, "Test for nulls with 'is None' or 'is not None'.")
            return tree.Comparison(place, link, (left, operand(right)), _COMPARISONS[operator])
        if operator in (ast.Is, ast.IsNot):
            if not is_none:
                raise self._refusal(right, "Only None can follow 'is'. Compare other values with ==.")
            return tree.Comparison(place, link, (left,), "is None", is_negated)
        if isinstance(right, ast.List | ast.Tuple | ast.Set):
            return tree.Comparison(place, link, (left, *map(self._literal, right.elts)), "in", is_negated)
        if tree.text_of(left) is None:
            raise self._refusal(right, "Write 'in' as in: status in (404, 410), or: 'bot' in agent.")
        return tree.Comparison(place, link, (left, operand(right)), "in text", is_negated)

    def _column_name(self, syntax: ast.expr, depth: int) -> str:
        if depth > MAX_DEPTH:
            raise JobError(_TOO_DEEP)
        match syntax:
            case ast.Name():
                if self._calls:
                    syntax.id = self._calls.get(self._place(syntax), syntax.id)
                return syntax.id
            case ast.Attribute():
                return f"{self._column_name(syntax.value, depth + 1)}.{syntax.attr}"
            case ast.Call(func=ast.Name(id="col"), args=[ast.Constant(value=str() as name)], keywords=[]):
                return name
        raise self._refusal(syntax)

    def _literal(self, syntax: ast.expr) -> tree.Literal:
        value: object
        match syntax:
            case ast.Constant(value=None | int() | float() | str() | bytes()):
                value = syntax.value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                value = -number
            case _:
                raise self._refusal(syntax, "Only a number, text, True, False or None can stand here.")
        try:
            type: Any = pa.uint64() if isinstance(value, int) and value >= 2**63 else None
            scalar = pa.scalar(value, type)
        except (OverflowError, UnicodeError, pa.ArrowException):
            raise self._refusal(syntax, "Integers must fit in 64 bits, and text must be valid Unicode.") from None
        return tree.Literal(self._place(syntax), syntax, (), scalar)
