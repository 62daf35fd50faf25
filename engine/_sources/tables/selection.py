"""Selects the files of a table that a source's globs and exclusions name."""

import fnmatch
from collections.abc import Sequence
from typing import NamedTuple

from engine._sources.tables.history import TableLog


class Selection(NamedTuple):
    """Selects files by their keys instead of from a listing, so that it also applies to files that are gone."""

    globs: tuple[str, ...] = ("",)
    """A file is chosen if one of these matches it or a folder above it. The empty glob is the table's own folder."""
    exclude: tuple[str, ...] = ()

    def has(self, key: str) -> bool:
        is_named = "" in self.globs or any(_matches(key.split("/"), each.split("/")) for each in self.globs)
        return is_named and not is_excluded(key, self.exclude)

    def covers(self, other: "Selection") -> bool:
        """Whether this selection certainly includes every file of `other`."""
        return ("" in self.globs or set(other.globs) <= set(self.globs)) and set(self.exclude) <= set(other.exclude)


class TableInput(NamedTuple):
    log: TableLog
    selection: Selection = Selection()


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches any run of whole components of the path."""
    return any(fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern.strip('/')}/*") for pattern in patterns)


def remainders(parts: Sequence[str], patterns: Sequence[str]) -> list[Sequence[str]]:
    """Return what is left of a glob after it has matched the components of a path, for each way that it can."""
    if not parts or not patterns:
        return [patterns]
    if patterns[0] == "**":
        return remainders(parts, patterns[1:]) + remainders(parts[1:], patterns)
    return remainders(parts[1:], patterns[1:]) if fnmatch.fnmatchcase(parts[0], patterns[0]) else []


def _matches(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    return not all(remainders(parts, patterns))
