"""Text that should have been a value of some kind."""

from typing import NamedTuple

from engine._arrow.types import Array


class BadCells(NamedTuple):
    """Of one column of a batch. Most are never reported, so no message is made until it is needed."""

    column: str
    texts: Array
    """One for each row; null where the cell is good."""
    why: str
    """Ends the sentence that quotes a cell, and gives the cure."""

    def reason(self, text: str) -> str:
        return f"The column {self.column!r} holds {text[:80]!r}, {self.why}"
