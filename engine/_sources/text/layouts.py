"""Defines the interface that the CSV and JSON Lines parsers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from engine._sources.text.blocks import Block
from engine._sources.text.cells import Converted, TextColumn

FieldPath = tuple[str, ...]


def folded(name: str) -> str:
    return name.strip().casefold()


def same_name(name: str, choices: Iterable[str]) -> list[str]:
    """Return the choices that equal `name` or, if none does, that differ only by case and surrounding spaces."""
    listed = list(choices)
    return [each for each in listed if each == name] or [each for each in listed if folded(each) == folded(name)]


class TextLayout(ABC):
    """Parses one text file, in the layout of its first lines. A layout is picklable, and never changes once in use."""

    names: list[str]
    """The names of all the columns in the first lines."""
    found: dict[str, FieldPath]
    """The wanted columns that the first lines have, each with its path in the output's structs."""
    start = 0
    """The byte offset of the first row."""
    advice = ""
    """Advice for the error message about a missing column."""

    @abstractmethod
    def cut(self, text: bytes, start: int) -> tuple[int, bool]:
        """Return where the last whole row after `start` ends, and whether the next row is damaged."""

    @abstractmethod
    def parse(self, block: Block, columns: Mapping[str, TextColumn]) -> tuple[list[Converted], int, dict[int, str]]:
        """Return the `columns` that the file can hold, the number of rows, and the reason for each unreadable row."""
