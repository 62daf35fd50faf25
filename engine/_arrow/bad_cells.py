"""Records the cells whose text could not be converted to the column's type."""

from typing import NamedTuple

from engine._arrow.types import Array


class BadCells(NamedTuple):
    """The unreadable cells of one column of a batch. Messages are built on demand, since most are never shown."""

    column: str
    texts: Array
    """This array has the text of each bad cell, and is null in the other rows."""
    why: str
    """This clause follows the quoted cell in the message, and gives the cause and the cure."""

    def reason(self, text: str) -> str:
        return f"The column {self.column!r} holds {text[:80]!r}, {self.why}"
