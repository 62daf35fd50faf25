"""Locates an input file, and checks that it has not changed since it was listed."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from engine._errors import InputError, JobError
from engine._sources.contract import FileMark
from engine._sources.file_parts import FilePart, PartReader, checksum_of_ends
from engine._sources.tables.history import TableLog
from engine._sources.tables.members import Member
from engine._sources.tables.selection import Selection, TableInput
from engine._sources.time_order import TimeOrder
from engine._spec.quantities import show
from engine._spec.redaction import without_secrets

STANDARD_INPUT = "-"


class Merge(NamedTuple):
    """Files of a table that are read as one, in the order of their times."""

    files: tuple["Location", ...]
    order: TimeOrder | None
    """The column to merge by, or None to read the files one after the other."""
    lows: tuple[list[int], ...]
    """For each file, a lower bound on the sort keys of each of its pieces."""


@dataclass(frozen=True)
class Location:
    """An input file, a pipe, or a whole table that has not yet been expanded into files."""

    name: str
    """The path as the user wrote it, without any credentials."""
    path: str
    filesystem: fs.FileSystem | None
    """The file system is None for standard input and other pipes, which can be read only once."""
    size: int = 0
    modified_ns: int | None = None
    member: Member | None = field(default=None, compare=False)
    """What a table's log says of this file. For a table itself, it gives only the table's columns."""
    table: TableInput | None = field(default=None, compare=False)
    """The table, if the location stands for one whose files have yet to be chosen and put in order."""
    merge: Merge | None = field(default=None, compare=False)
    """The files to merge, if the location stands for several files of a table or for one that must be sorted."""
    part: FilePart | None = None
    """The range to read of a followed file. `size` is then the size of that range."""

    @classmethod
    def of_table(cls, log: TableLog, selection: Selection | None = None) -> Self:
        """Return the location of a selection of a table's files or, with None, of its columns with no rows."""
        table = None if selection is None else TableInput(log, selection)
        return cls(log.name, log.empty.table, log.store.filesystem, member=log.empty, table=table)

    @property
    def mark(self) -> FileMark:
        return FileMark(self.name, self.size, self.modified_ns)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def open(self) -> pa.NativeFile:
        assert self.filesystem is not None
        file = self.filesystem.open_input_file(self.path)
        if self.part is None:
            return file
        if file.size() < self.part.end or checksum_of_ends(file, self.part.end) != self.part.ends:
            file.close()
            raise self._changed_error()
        return pa.PythonFile(PartReader(file, self.part), "r")

    def _changed_error(self) -> InputError:
        return InputError(f"{self.name} changed while the log was read. Run again once nothing writes to it.")

    @contextmanager
    def unchanged(self) -> Iterator[pa.NativeFile]:
        """Open the file, and raise InputError if it changes."""
        with self.open() as file, self.watched():
            yield file

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Raise InputError if the file, which is open, changes. That error replaces any that the change has caused."""
        if self.is_local:
            self.check_unchanged()
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise
        self.check_unchanged()

    def check_unchanged(self, file: pa.NativeFile | None = None, ends: int | None = None) -> None:
        """Raise InputError if the file has changed. Given `file` and its earlier checksum `ends`, it may have grown."""
        assert self.filesystem is not None
        if self.part is not None:  # `open` has checked the part, and the file may since have grown or moved.
            return
        now = self.filesystem.get_file_info(self.path)
        # An object store's listing gives a finer time than its answer about one object.
        slack = 0 if self.is_local else 10**9 - 1
        same = now.size == self.size and abs((now.mtime_ns or 0) - (self.modified_ns or 0)) <= slack
        if not same and file is not None and ends is not None:
            same = (now.size or 0) > self.size and self.checksum_of_ends(file) == ends
        if not same:
            raise self._changed_error()

    def checksum_of_ends(self, file: pa.NativeFile) -> int:
        """Return the checksum of the file's ends, for the size that it had when it was listed."""
        return checksum_of_ends(file, self.size)

    def hive_values(self) -> dict[str, str | None]:
        """Return the `name=value` folders above the file or, for a table's file, those above the table."""
        if "=" not in (self.path if self.member is None else self.member.table):
            return {}
        folders = self.path.split("/")[:-1] if self.member is None else self.member.table.split("/")
        return {
            unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for name, equals, value in (folder.partition("=") for folder in folders)
            if name and equals
        }


@contextmanager
def reading(name: str, cure: str = "Check that the file is whole and readable.") -> Iterator[None]:
    """Turn a library's failure to read `name` into an InputError."""
    try:
        yield
    except MemoryError:
        raise
    except (OSError, EOFError, UnicodeError, pa.ArrowException) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            cure = "Raise the limit with `ulimit -n`: align keeps open all the files that overlap in time."
        elif "CRC checksum" in cause:
            cure = "The file is damaged. Bring back a good copy."
        raise InputError(f"{name} cannot be read: {cause}. {cure}") from error


def local_path(given: str) -> Path | None:
    """Convert a path or a file:// URI to a Path. Return None for any other URI."""
    if given.startswith("file://"):
        return Path(fs.FileSystem.from_uri(quote(given, safe=":/%?=&"))[1])
    return None if "://" in given else Path(os.path.expanduser(given))


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


FolderLike: TypeAlias = str | os.PathLike[str]


def parse_folder(given: object, option: str) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text or "\0" in text:
        raise JobError(f"{option} cannot be {show(given)}. Give the path of a folder.")
    try:
        path = local_path(text)
    except ValueError as error:
        raise JobError(
            f"{option} is not a valid URI: {without_secrets(error, [text])}. Give the path of a folder."
        ) from None
    if path is None:
        raise JobError(
            f"{option} cannot be a {text.partition(':')[0]}:// URI, because it needs locks and atomic renames. "
            "Write to a local or mounted folder, and copy that."
        )
    if os.path.lexists(path) and not os.path.isdir(path):
        raise JobError(f"{option} must be a folder, and {path} is not one. Name another.")
    return path.absolute()
