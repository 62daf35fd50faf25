"""What the operators of an expression share."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from engine._arrow.bad_cells import BadCells
from engine._arrow.rows import null_unless
from engine._arrow.types import Array, is_text
from engine._times.spelling import ColumnType, Spelling

Value: TypeAlias = Any
"""An Arrow array or scalar."""
Names: TypeAlias = tuple[str, str]
"""Of two operands: a column's, or the text of anything else."""
Survey: TypeAlias = Callable[[str, Array, bool], ColumnType]
"""Settles the type of text, given its name, its values, and whether the operator has no meaning for words."""


class Reading(NamedTuple):
    """Of the expression that is being computed."""

    spelling: Spelling
    bad_cells: list[BadCells] | None
    """Takes the cells that an operator could not read. Without it, the first is an error."""
    doubts: Sequence[BadCells] = ()
    """Bad cells of the input that matter only in the rows where they are read."""
    guards: tuple[Array, ...] = ()
    """The conditions under which the part in hand counts."""
    survey: Survey | None = None
    """It is set only while a plan learns from its log."""


READING: ContextVar[Reading] = ContextVar("reading")


class OperandError(Exception):
    """An operator was given values that it has no meaning for."""


def report(found: list[BadCells]) -> None:
    known, guards = READING.get().bad_cells, READING.get().guards
    for guard in guards if found else ():
        found = [each._replace(texts=null_unless(each.texts, guard)) for each in found]
        found = [each for each in found if each.texts.null_count < len(each.texts)]
    if known is not None:
        known += found
    elif found:
        reason = found[0].reason(found[0].texts.drop_null()[0].as_py())
        raise OperandError(reason[0].lower() + reason[1:])


def describe(value: Value) -> str:
    return "text" if is_text(value.type) else str(value.type)


def mismatch(action: str, left: Value, right: Value) -> OperandError:
    cure = "Check the columns' types; those of a text file can be set with column_types"
    return OperandError(f"{describe(left)} and {describe(right)} cannot be {action}. {cure}")
