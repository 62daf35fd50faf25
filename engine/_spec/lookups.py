"""The tables of the option `lookup`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa

from engine._errors import JobError
from engine._spec.grammar import column_name
from engine._spec.quantities import show
from engine._spec.redaction import redacted_repr


@dataclass(frozen=True, eq=False, repr=False)
class Lookup:
    """A lookup names a table in which a column's values are looked up, and that table's key.

    - The table's columns are null for a row that matches nothing, and a null key matches nothing. A key that comes
      twice in the table is an `InputError`.
    - Keys meet by value, as in a join: `7` meets `7.0`, and a date or a UUID meets its text. Text meets only the same
      text, except that `7.0` stands for `7` in a log of CSV or JSON. The text `007` in a table matches the number 7 in
      a typed log, but not the text `7`.
    - The table is read into memory when a run starts or is restored. It is no part of a snapshot, so its rows may
      change between calls. A column whose type has changed is a `StateError`.

    Args:
        source: The table. This is any source that can be read twice, or a DuckDB relation.
        on: The table's key column. By default it has the name of the column that is looked up.
    """

    source: object
    on: str | None = None

    def __post_init__(self) -> None:
        if self.on is not None:
            column_name(self.on, "A lookup's on")
        if isinstance(self.source, Iterator | pa.RecordBatchReader):
            raise JobError(
                "A lookup's table is read at every run, and this one can be read only once. Collect it first."
            )
        if self.source is None or isinstance(self.source, int | float | bytes):
            raise JobError(f"A lookup's table cannot be {show(self.source)}. Give a path or a table.")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Lookup):
            return NotImplemented
        mine, theirs = self.source, other.source
        if mine is theirs or type(mine) is not type(theirs):
            return mine is theirs and self.on == other.on
        return self.on == other.on and (mine.equals(theirs) if hasattr(mine, "equals") else mine == theirs) is True

    def __hash__(self) -> int:
        return hash(self.on)

    def __repr__(self) -> str:
        return f"Lookup(source={redacted_repr(self.source)}, on={self.on!r})"


def parse_lookup(value: object) -> Lookup:
    """Accept a `Lookup`, a source, or a mapping of `source` and `on` as a TOML file gives it."""
    if isinstance(value, Mapping) and isinstance(value.get("source"), str):
        if unknown := [name for name in value if name not in ("source", "on")]:
            raise JobError(f"A lookup has a source and an on, and no {show(unknown[0])}.")
        return Lookup(**value)
    return value if isinstance(value, Lookup) else Lookup(value)


def lookup_of(name: str, lookups: Iterable[str]) -> str | None:
    """Return the lookup whose table holds the column of this name, such as `shop` for `shop.region`."""
    return max((each for each in lookups if name.startswith(f"{each}.")), key=len, default=None)
