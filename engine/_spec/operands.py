"""The context, the errors and the type aliases that the operators of an expression share."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from engine._arrow.arrays import python_texts
from engine._arrow.bad_cells import BadCells
from engine._arrow.rows import null_unless
from engine._arrow.types import Array, is_text
from engine._times.spelling import ColumnType, Spelling

Value: TypeAlias = Any
"""An Arrow array or scalar."""
Names: TypeAlias = tuple[str, str]
"""The names of two operands: see `Node.name`."""
Survey: TypeAlias = Callable[[str, Array, bool, ColumnType], ColumnType]
"""Settles the type of a text from its name, its values, whether words would be an error, and its type so far."""


class Takes(Enum):
    """What an operator does with text."""

    TEXT = auto()
    """The operator takes text as it is, or reads it in a way that its other arguments give."""
    VALUES = auto()
    """The operator has no meaning for text, which must hold numbers, times or durations."""
    SUM = auto()
    """The operator adds times and durations, and joins other text."""
    ORDER = auto()
    """The operator puts values in order, and text too."""
    ALIKE = auto()
    """The operator tests for equality or chooses, so text is converted only beside a number or a time."""


class Reading(NamedTuple):
    """The context in which an expression is being computed."""

    spelling: Spelling
    bad_cells: list[BadCells] | None
    """Collects the cells that an operator could not read. If it is None, the first such cell is an error."""
    doubts: Sequence[BadCells] = ()
    """Bad cells of the input that matter only in the rows where they are read."""
    guards: tuple[Array, ...] = ()
    """The conditions that a row must meet for the current operation's result to be used."""
    survey: Survey | None = None
    """This is set only while the types of text are not settled."""


READING: ContextVar[Reading] = ContextVar("reading")


class OperandError(Exception):
    """An operator was given values that it has no meaning for."""


def report(found: list[BadCells]) -> None:
    """Hand bad cells to the current `Reading`, leaving out the rows that its guards exclude."""
    known, guards = READING.get().bad_cells, READING.get().guards
    for guard in guards if found else ():
        found = [each._replace(texts=null_unless(each.texts, guard)) for each in found]
        found = [each for each in found if each.texts.null_count < len(each.texts)]
    if known is not None:
        known += found
    elif found:
        reason = found[0].reason(python_texts(found[0].texts.drop_null()[:1])[0])
        raise OperandError(reason[0].lower() + reason[1:])


def describe(value: Value) -> str:
    return "text" if is_text(value.type) else str(value.type)


def mismatch(action: str, left: Value, right: Value) -> OperandError:
    cure = "Check the columns' types; those of a text file can be set with column_types"
    return OperandError(f"{describe(left)} and {describe(right)} cannot be {action}. {cure}")
