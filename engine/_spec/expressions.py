"""An expression as a job holds it: the text or the pyarrow expression that the user gave, and its tree."""

import ast
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.bad_cells import BadCells
from engine._arrow.types import Array
from engine._errors import InputError, JobError
from engine._spec.binding import Failure, evaluator_for, guarded
from engine._spec.choices import broadcast
from engine._spec.operands import READING, Reading, Survey
from engine._spec.parser import parse_tree
from engine._spec.places import Place
from engine._spec.tree import ArrowExpression, Masked, Node, Uses
from engine._times.spelling import Spelling

MAX_LENGTH = 10_000
_DEFAULT_SPELLING = Spelling()


@dataclass(frozen=True, eq=False)
class Expression:
    """A computation on each row of a batch. Two expressions are equal if they differ only in how they are spelled."""

    source: Any
    """The text or the `pyarrow.compute.Expression` that the user gave."""
    root: Node

    @classmethod
    def of(cls, node: Node) -> "Expression":
        """Return one node of a tree as an expression of its own."""
        return cls(node.text, node)

    def __str__(self) -> str:
        return str(self.source)

    def __repr__(self) -> str:
        return f"Expression({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and (type(self.root), self.meaning) == (type(other.root), other.meaning)

    def __hash__(self) -> int:
        return hash(self.meaning)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_expression, (self.source,)

    @property
    def columns(self) -> Mapping[str, Place] | None:
        """The names that the expression reads, or None for a pyarrow expression, which does not tell them."""
        return None if isinstance(self.root, ArrowExpression) else self.root.columns

    @property
    def uses(self) -> Uses:
        return self.root.uses

    @property
    def meaning(self) -> str:
        return self.root.text

    @property
    def description(self) -> str:
        """The text that snapshots store. Unlike `str`, it tells apart the long lists that Arrow shortens."""
        return self.meaning if self.columns is None else str(self)

    def evaluate(
        self,
        batch: pa.RecordBatch,
        spelling: Spelling | None = None,
        bad_cells: list[BadCells] | None = None,
        doubts: Sequence[BadCells] = (),
        only: Array | None = None,
        survey: Survey | None = None,
    ) -> Array:
        """Return a value for each row, or at least for those where `only` is true. `Reading` explains the rest."""
        READING.set(Reading(spelling or _DEFAULT_SPELLING, bad_cells, doubts, (), survey))
        try:
            evaluate = evaluator_for(self.root, batch.schema)
            return broadcast(evaluate(batch) if only is None else guarded(only, evaluate, batch), batch.num_rows)
        except Failure as failure:
            error, pointer = failure.__cause__, "" if self.columns is None else failure.place.pointer()
        if isinstance(error, InputError):
            raise InputError(f"{error}{pointer}")
        cause = str(error).partition("\n")[0].rstrip(".")
        if cause == "overflow":
            cause = "a result does not fit in 64 bits. Multiply by 1.0 first to compute with floats"
        raise InputError(f"The expression {str(self)[:200]!r} cannot be computed: {cause}.{pointer}")

    def where(self, condition: "Expression") -> "Expression":
        """Return an expression that is null, and cannot fail, in the rows where the condition is not true.

        Its text is only a name, which messages show and under which snapshots store the state of an aggregate.
        """
        masked = Masked(condition.root.place, self.root.syntax, (self.root, condition.root))
        return Expression(f"{self} where {condition}", masked)


ExpressionLike: TypeAlias = str | pc.Expression | Expression


def parse_expression(value: ExpressionLike) -> Expression:
    if isinstance(value, Expression):
        return value
    if isinstance(value, pc.Expression):
        text = str(value)
        if "...," in text or "...\n" in text:
            text += f" #values:{_digest_of_lists(value)}"
        return Expression(value, ArrowExpression(Place(text, 0, len(text)), ast.Constant(...), (), value))
    if not isinstance(value, str):
        library = type(value).__module__.partition(".")[0]
        kind = "one of Polars" if library == "polars" else type(value).__name__
        raise JobError(f"An expression is text, such as 'amount > 0', or a pyarrow.compute.Expression, not {kind}.")
    if len(value) > MAX_LENGTH:
        raise JobError(f"An expression can have {MAX_LENGTH:,} characters, and this one has {len(value):,}.")
    return _parsed(value.strip())


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Expression:
    return Expression(text, parse_tree(text))


def _digest_of_lists(expression: pc.Expression) -> str:
    """Hash the values of the expression's lists, whose middles Arrow leaves out when it prints them.

    pyarrow shows those values only in the Arrow file that it serializes an expression to. The digest depends on the
    values alone, and not on the bytes of that file, which may change from one version to the next.
    """
    serialized: Any = expression.__reduce__()[1][0]
    lists = []
    for options in pa.ipc.open_file(serialized).read_all().columns:
        for field in options.flatten():
            if pa.types.is_list(field.type):
                values: Any = field.combine_chunks()
                values = values.flatten()
                # Python's times lack nanoseconds, and print their zones variously.
                if pa.types.is_temporal(values.type):
                    values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
                lists.append(values.to_pylist())
    return hashlib.sha256(ascii(lists).encode()).hexdigest()[:16]
