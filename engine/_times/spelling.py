"""How a job's times are written."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from engine._kernels.text.times import NO_ORDER

Ambiguous: TypeAlias = Literal["earliest", "latest", "infer", "invalid"]

NULL_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "NaT", "\\N")
"""What stands for null among numbers and times. In other text, `NA` may well be Namibia."""


@dataclass(frozen=True)
class Spelling:
    unit: str | None = None
    format: str | None = None
    zone: str | None = None
    ambiguous: Ambiguous = "earliest"
    order: int = NO_ORDER
    """Of day and month, as the log has shown it."""
    columns: frozenset[str] = frozenset()
    """Those that are known to hold times."""
    instants: frozenset[str] = frozenset()
    """Columns of text whose times have offsets."""
    durations: frozenset[str] = frozenset()
    """Columns of text that hold durations."""
