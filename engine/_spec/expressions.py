"""Expressions. Text is parsed with Python's grammar, and never run as Python."""

import ast
import hashlib
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from keyword import iskeyword
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.bad_cells import BadCells
from engine._arrow.rows import plain
from engine._arrow.types import Array
from engine._errors import InputError, JobError
from engine._spec.choices import Evaluator, broadcast, only_where, under
from engine._spec.compiler import GRAMMAR, Compiler, Failure, Uses, is_column, too_deep
from engine._spec.operands import READING, OperandError, Reading, Survey
from engine._spec.places import Place
from engine._times.spelling import Spelling

MAX_LENGTH = 10_000
_QUOTED_OR_LINE_END = re.compile(
    r"""(?P<kept>('{3}|"{3}|'|")(?:\\.|(?!\2)[^\\])*+\2)|\#[^\r\n]*|\\?(?:\r\n?|\n)""", re.DOTALL
)


@dataclass(frozen=True)
class Expression:
    """A computation on each row of a batch."""

    source: Any = field(compare=False)
    """The text or the `pyarrow.compute.Expression` that this was made from."""
    columns: Mapping[str, Place] | None = field(compare=False)
    """The names that it reads, or None if they cannot be told."""
    uses: Uses = field(compare=False)
    _identity: tuple[str, str] = field(repr=False)
    _evaluator: Evaluator = field(compare=False, repr=False)
    always_read: frozenset[str] = field(default=frozenset(), compare=False)
    """Those of `columns` whose values it reads in every row."""
    is_column: bool = field(default=False, compare=False)
    """Whether it is nothing but a column's name."""

    def __str__(self) -> str:
        return str(self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_expression, (self.source,)

    @property
    def whole_text(self) -> str:
        """Unlike `str`, it tells apart the long lists that Arrow shortens."""
        return self._identity[1] if self._identity[0] == "arrow" else str(self)

    @property
    def meaning(self) -> str:
        """The same however it is spaced, quoted or bracketed."""
        return self._identity[1]

    def evaluate(
        self,
        batch: pa.RecordBatch,
        spelling: Spelling | None = None,
        bad_cells: list[BadCells] | None = None,
        doubts: Sequence[BadCells] = (),
        only: Array | None = None,
        survey: Survey | None = None,
    ) -> Array:
        """One value for each row, or at least for those where `only` is true. See `Reading` for the rest."""
        READING.set(Reading(spelling or Spelling(), bad_cells, doubts, survey=survey))
        try:
            value = self._evaluator(batch) if only is None else under(only, self._evaluator, batch)
        except MemoryError:
            raise
        except (pa.ArrowException, OperandError) as error:
            raise self._failed(error, "") from None
        except Failure as failure:
            raise self._failed(failure.__cause__, failure.place.pointer()) from None
        return broadcast(value, batch.num_rows)

    def _failed(self, error: BaseException | None, pointer: str) -> InputError:
        if isinstance(error, InputError):
            return InputError(f"{error}{pointer}")
        cause = str(error).partition("\n")[0].rstrip(".")
        if cause == "overflow":
            cause = "a result does not fit in 64 bits. Multiply by 1.0 first to compute with floats"
        return InputError(f"The expression {str(self)[:200]!r} cannot be computed: {cause}.{pointer}")

    def where(self, condition: "Expression") -> "Expression":
        """Null, and never at fault, in the rows for which the condition is not true. Both were text."""
        own, other = vars(self.uses), vars(replace(condition.uses, copied=set()))
        return Expression(
            f"{self} where {condition}",
            {**(condition.columns or {}), **(self.columns or {})},
            Uses(**{use: own[use] | other[use] for use in own}),
            ("where", str((self._identity, condition._identity))),
            partial(only_where, condition._evaluator, self._evaluator),
            condition.always_read,
        )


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
    return compiled(value.strip(), value.strip())


def compiled(text: str, shown: str) -> Expression:
    """Messages quote `shown`, which is as long as `text`."""
    tree, compiler = syntax_of(text, shown), Compiler(_on_one_line(text), shown)
    evaluator = compiler.compile(tree, 0)
    compiler.note(compiler.uses.copied, tree)
    identity = "text", ast.dump(tree)
    always_read = frozenset(compiler.always_read)
    return Expression(shown, compiler.places, compiler.uses, identity, evaluator, always_read, is_column(tree))


def column_expression(name: str) -> Expression:
    return parse_expression(
        name if name.isascii() and name.isidentifier() and not iskeyword(name) else f"col({name!r})"
    )


def _on_one_line(text: str) -> str:
    """Put spaces in place of line ends and comments, so that no brackets are needed and every place stays true."""
    lines = _QUOTED_OR_LINE_END.sub(lambda part: part["kept"] or " " * len(part[0]), text)
    return text if lines[:1].isspace() else lines


def syntax_of(text: str, shown: str = "") -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(_on_one_line(text), mode="eval").body
    except (SyntaxError, ValueError) as error:
        cause, shown, pointer = "it holds a character that is not allowed", shown or text, ""
        if isinstance(error, SyntaxError):
            at = min(error.offset or len(text), len(text)) - 1
            cause, pointer = error.msg, Place(shown, at, at + 1).pointer() if error.lineno == 1 and text else ""
        cure = "Compare with ==." if "=" in text and not any(sign + "=" in text for sign in "=!<>") else GRAMMAR
        raise JobError(f"The expression {shown[:200]!r} cannot be read: {cause}. {cure}{pointer}") from None
    except (RecursionError, MemoryError):
        raise too_deep() from None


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
