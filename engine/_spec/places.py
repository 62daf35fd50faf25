"""Locates a part of a user's text, for messages that point at it."""

import ast
from typing import NamedTuple, Self

_MOST_BEFORE, _MOST_SHOWN = 60, 120


class Place(NamedTuple):
    text: str
    start: int
    stop: int

    @classmethod
    def of(cls, node: ast.expr, parsed: str, shown: str) -> Self:
        """Locate a node of the text `parsed` in `shown`, which is as long.

        Python counts the node's columns in bytes.
        """
        if node.end_lineno == 1 and parsed.isascii():
            return cls(shown, node.col_offset, node.end_col_offset or node.col_offset)
        lines = parsed.encode().splitlines(keepends=True)

        def offset(line: int, column: int) -> int:
            return len(b"".join([*lines[: line - 1], lines[line - 1][:column]]).decode())

        end = offset(node.end_lineno or node.lineno, node.end_col_offset or node.col_offset)
        return cls(shown, offset(node.lineno, node.col_offset), end)

    @property
    def part(self) -> str:
        return self.text[self.start : self.stop]

    def pointer(self) -> str:
        """Return two more lines for a message: the text, and carets under the place."""
        first = max(self.start - _MOST_BEFORE, 0)
        line = "".join(each if each.isprintable() else " " for each in self.text[first : first + _MOST_SHOWN])
        carets = "^" * max(min(self.stop - first, len(line)) - (self.start - first), 1)
        return f"\n    {line}\n    {' ' * (self.start - first)}{carets}"
