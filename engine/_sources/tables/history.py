"""Describes a table's log in terms that Delta and Iceberg share: data files, and commits that add and remove them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from engine._errors import FloodmarkError, InputError
from engine._sources.tables.members import Member, Storage
from engine._spec.redaction import without_secrets


@dataclass(frozen=True)
class DataFile:
    key: str
    """The path from the table's folder, which survives a move of the table. A file elsewhere has its whole path."""
    partition: tuple[Any, ...]
    record: Any = field(repr=False)
    """The log's own entry for the file."""
    may_have_deletes: bool = False
    """Whether a file that a commit removes may have had some of its rows deleted before."""


@dataclass(frozen=True)
class Commit:
    version: int
    """The number of a Delta version, or the id of an Iceberg snapshot."""
    parent: int | None
    name: str
    """How messages name the commit."""
    added: Sequence[DataFile] = ()
    removed: Sequence[DataFile] = ()
    is_compaction: bool = False
    """Whether the added files hold exactly the rows of the removed ones."""
    is_restore: bool = False
    """Whether the added files may have been in the table before."""
    deletes_from: Callable[[], Collection[str] | None] = tuple
    """A function that returns the keys of files that stay but lose rows, or None if any may. It may do I/O."""


class ColumnBounds(NamedTuple):
    """What a log's statistics say of one column of a file. The bounds may be loose, and text may be cut short."""

    low: Any
    high: Any
    may_have_nulls: bool


class TableLog(ABC):
    """A table at one version."""

    kind: str
    identity: str
    """The id that the table was given when it was created. The oldest Iceberg tables have none, and give ""."""
    version: int | None
    """The version is None for an Iceberg table that has no snapshot."""
    sequence: int
    """A number that rises with each commit."""
    empty: Member
    """A `Member` with the table's columns that describes no file."""

    def __init__(self, store: Storage, folder: str, name: str) -> None:
        """`name` is what the user calls the folder, without any credentials."""
        self.store, self.folder, self.name = store, folder, name

    @cached_property
    def live(self) -> Mapping[str, tuple[DataFile, Member]]:
        """The files of this version, by key."""
        return self.read_live_files()

    @abstractmethod
    def read_live_files(self) -> Mapping[str, tuple[DataFile, Member]]: ...

    @abstractmethod
    def commits(self) -> Iterator[Commit]:
        """Yield the commits that lead to this version, newest first, until one is missing from the log."""

    @abstractmethod
    def at(self, version: int | None) -> "TableLog":
        """Return the same table at an earlier version."""

    @abstractmethod
    def member_of(self, file: DataFile) -> Member:
        """Describe a file that a commit lists, as if none of its rows were deleted."""

    @abstractmethod
    def age_of(self, file: DataFile) -> tuple[int, int]:
        """Return a sort key that puts older files first, as far as that can be told without their commits."""

    @abstractmethod
    def statistics_of(self, file: DataFile) -> tuple[int | None, dict[str, ColumnBounds]]:
        """Return a file's row count and the bounds of its top-level columns, as the log records them."""

    def path_of(self, key: str) -> str:
        """Return a file's path in `store`. A key outside the folder starts with a slash, even in an object store."""
        if not key.startswith("/"):
            return f"{self.folder}/{key}" if self.folder else key
        return key if self.folder.startswith("/") else key[1:]

    def key_of(self, path: str) -> str:
        return path[len(self.folder) + 1 :] if path.startswith(f"{self.folder}/") else "/" + path.lstrip("/")

    def name_of(self, key: str) -> str:
        if key.startswith("/"):
            return self.path_of(key)
        return key if self.name == "." else f"{self.name}/{key}"

    def __str__(self) -> str:
        return f"the {self.kind} table {self.name}"


@contextmanager
def reading_log(table: object, store: Storage, version: object = None) -> Iterator[None]:
    """Turn a library's failure to read the log of `table` into an InputError that reveals no secret."""
    try:
        yield
    except (FloodmarkError, MemoryError):
        raise
    except Exception as error:  # Each library has errors of its own, and passes on those of its parsers.
        text = without_secrets(error, [store.uri or ""], store.secrets)
        cause = text.strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__
        at = "" if version is None else f" at version {version}"
        # A traceback would show the library's message, with any secret in it.
        raise InputError(f"The log of {table} cannot be read{at}: {cause}.") from None
