"""How a job's times are written, and what its columns of text hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from engine._kernels.text.times import NO_ORDER

Ambiguous: TypeAlias = Literal["earliest", "latest", "infer", "invalid"]
Meaning: TypeAlias = Literal["number", "instant", "wall time", "duration", "text", "undecided"]
"""What a column of text holds. It is undecided, and computes as null, while the rows have shown no value."""

NULL_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "NaT", "\\N")
"""What stands for null among numbers and times. In other text, `NA` may well be Namibia."""


class TimeRules(NamedTuple):
    """The options by which one log's times are read."""

    unit: str | None = None
    format: str | None = None
    zone: str | None = None
    ambiguous: Ambiguous = "earliest"
    order: int = NO_ORDER


class ColumnType(NamedTuple):
    """What the job knows of a column besides its Arrow type. It follows the column's values through every stage."""

    meaning: Meaning | None = None
    """None unless the column is text that the job computes with."""
    ordered_as_text: bool = False
    """Whether it stays text under `min`, `max`, `rank` and beside other such text, as digits and ISO dates do."""
    is_time: bool = False
    """Whether its values come from one of a job's time columns."""
    rules: TimeRules | None = None
    """The rules of the log or the window that it comes from. None stands for those of the stage that reads it."""

    @property
    def is_converted(self) -> bool:
        return self.meaning not in (None, "text")


UNTYPED = ColumnType()


@dataclass(frozen=True)
class Spelling:
    unit: str | None = None
    format: str | None = None
    zone: str | None = None
    ambiguous: Ambiguous = "earliest"
    order: int = NO_ORDER
    """The order of day and month, as the log has shown it."""
    types: Mapping[str, ColumnType] = field(default_factory=dict, hash=False)
    """By the name of a column, or by the text of an operand that an expression computes."""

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
        return self if rules is None or rules == self.rules else Spelling(*rules, self.types)

    def with_types(self, types: Mapping[str, ColumnType]) -> "Spelling":
        return replace(self, types=types)
