"""Describes how a job's times are written, and what its text columns hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from engine._kernels.text.times import NO_ORDER

Ambiguous: TypeAlias = Literal["earliest", "latest", "infer", "invalid"]
Meaning: TypeAlias = Literal["number", "instant", "wall time", "duration", "text", "undecided"]
"""A meaning is what a text column holds. An undecided column has had no value yet, and evaluates to null."""

NULL_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "NaT", "\\N")
"""The words that mean null in a column of numbers or times. In other text they do not: `NA` may be Namibia."""


class TimeRules(NamedTuple):
    """The options by which one log's times are read."""

    unit: str | None = None
    format: str | None = None
    zone: str | None = None
    ambiguous: Ambiguous = "earliest"
    order: int = NO_ORDER


class ColumnType(NamedTuple):
    """What the job knows about a column besides its Arrow type. Every stage passes this on with the values."""

    meaning: Meaning | None = None
    """The meaning is None unless the column is text that the job computes with."""
    ordered_as_text: bool = False
    """If true, `min`, `max`, `rank` and comparisons with other such columns treat the values as text."""
    is_time: bool = False
    """If true, the values come from one of the job's time columns."""
    rules: TimeRules | None = None
    """The rules of the column's log or window. None means the rules of the stage that reads it."""
    is_json: bool = False
    """If true, the column is text that was read out of JSON. That matters only until its meaning is settled."""

    @property
    def is_converted(self) -> bool:
        return self.meaning not in (None, "text")


UNTYPED = ColumnType()


@dataclass(frozen=True)
class Spelling:
    """The options for reading times, together with what is known about each column's type."""

    unit: str | None = None
    format: str | None = None
    zone: str | None = None
    ambiguous: Ambiguous = "earliest"
    order: int = NO_ORDER
    """This is the order of day and month that was inferred from the log."""
    types: Mapping[str, ColumnType] = field(default_factory=dict, hash=False)
    """The keys are column names, or the source text of operands that an expression computes."""
    guesses_order: bool = False
    """Whether two texts with no common type are ordered pair by pair, as in runs that began in format 2 or earlier."""

    @property
    def rules(self) -> TimeRules:
        return TimeRules(self.unit, self.format, self.zone, self.ambiguous, self.order)

    @cached_property
    def has_other_rules(self) -> bool:
        return any(each.rules not in (None, self.rules) for each in self.types.values())

    def type_of(self, name: str) -> ColumnType:
        return self.types.get(name, UNTYPED)

    def rules_of(self, names: Iterable[str]) -> TimeRules | None:
        """Return the rules that these columns share, or None if they come from logs or windows that differ."""
        own = self.rules
        found = {self.type_of(name).rules or own for name in names} or {own}
        return found.pop() if len(found) == 1 else None

    def under(self, rules: TimeRules | None) -> "Spelling":
        return self if rules is None or rules == self.rules else Spelling(*rules, self.types, self.guesses_order)

    def with_types(self, types: Mapping[str, ColumnType]) -> "Spelling":
        return replace(self, types=types)
