"""The part of a table that a source names."""

import fnmatch
from collections.abc import Sequence
from typing import NamedTuple

from engine._sources.tables.history import TableLog


class Selection(NamedTuple):
    """Chooses files by their keys, and not from a listing, so that it also judges files that are gone."""

    globs: tuple[str, ...] = ("",)
    """A file is chosen if one of these matches it or a folder above it. The empty glob is the table's own folder."""
    exclude: tuple[str, ...] = ()

    def has(self, key: str) -> bool:
        is_named = "" in self.globs or any(_matches(key.split("/"), each.split("/")) for each in self.globs)
        return is_named and not is_excluded(key, self.exclude)

    def covers(self, other: "Selection") -> bool:
        return ("" in self.globs or set(other.globs) <= set(self.globs)) and set(self.exclude) <= set(other.exclude)


class TableInput(NamedTuple):
    log: TableLog
    selection: Selection = Selection()


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """A pattern is tried on every run of whole parts of the name."""
    return any(fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern.strip('/')}/*") for pattern in patterns)


def remainders(parts: Sequence[str], patterns: Sequence[str]) -> list[Sequence[str]]:
    """What is left of a glob once it has matched the parts of a path, for each way in which it can."""
    if not parts or not patterns:
        return [patterns]
    if patterns[0] == "**":
        return remainders(parts, patterns[1:]) + remainders(parts[1:], patterns)
    return remainders(parts[1:], patterns[1:]) if fnmatch.fnmatchcase(parts[0], patterns[0]) else []


def _matches(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    return not all(remainders(parts, patterns))
