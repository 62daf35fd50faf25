"""What CSV and JSON Lines have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from engine._sources.text.blocks import Block
from engine._sources.text.cells import Converted, TextColumn

FieldPath = tuple[str, ...]


def folded(name: str) -> str:
    return name.strip().casefold()


def same_name(name: str, choices: Iterable[str]) -> list[str]:
    """The choices that equal `name` or, failing that, differ only by case and surrounding spaces."""
    listed = list(choices)
    return [each for each in listed if each == name] or [each for each in listed if folded(each) == folded(name)]


class TextLayout(ABC):
    """How one text file is laid out, as told from its first lines. Picklable, and never changed once in use."""

    names: list[str]
    """All the columns that the first lines show."""
    found: dict[str, FieldPath]
    """The columns to read that the first lines show, each with its place among structs."""
    start = 0
    """Where the first row starts."""
    advice = ""
    """What to try if a column is missing."""

    @abstractmethod
    def cut(self, text: bytes, start: int) -> tuple[int, bool]:
        """See `RowFinder`."""

    @abstractmethod
    def parse(self, block: Block, columns: Mapping[str, TextColumn]) -> tuple[list[Converted], int, dict[int, str]]:
        """Those of `columns` that the file can hold; the number of rows; and the unreadable rows, with reasons."""
