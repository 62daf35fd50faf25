"""One file of a log: where it is, and whether it is still as it was listed."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from engine._errors import InputError, JobError
from engine._sources.contract import FileMark
from engine._sources.file_parts import FilePart, PartReader, checksum_of_ends
from engine._sources.tables.members import Member
from engine._sources.tables.selection import TableInput
from engine._sources.time_order import TimeOrder
from engine._spec.quantities import show
from engine._spec.redaction import without_secrets

STANDARD_INPUT = "-"


class Merge(NamedTuple):
    """Files of a table that are read as one, in the order of their times."""

    files: tuple["Location", ...]
    order: TimeOrder | None
    """With None, the files are read one after the other."""
    lows: tuple[list[int], ...]
    """For each piece of each file, a sort key that none of its times is below."""


@dataclass(frozen=True)
class Location:
    name: str
    """What the user calls it, without any credentials."""
    path: str
    filesystem: fs.FileSystem | None
    """None for standard input and other pipes, which can be read only once."""
    size: int = 0
    modified_ns: int | None = None
    member: Member | None = field(default=None, compare=False)
    """For a file of a table. A table that has no files stands for itself, with a size of 0."""
    table: TableInput | None = field(default=None, compare=False)
    """Set while the location stands for a table whose files have yet to be chosen and put in order."""
    merge: Merge | None = field(default=None, compare=False)
    """Set if the location stands for several files of a table, or for one whose rows must be sorted."""
    part: FilePart | None = None
    """What to read of a followed file. `size` is then that of the part."""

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
            raise self._changed()
        return pa.PythonFile(PartReader(file, self.part), "r")

    def _changed(self) -> InputError:
        return InputError(f"{self.name} changed while the log was read. Run again once nothing writes to it.")

    @contextmanager
    def unchanged(self) -> Iterator[pa.NativeFile]:
        """The open file. A change since it was listed is an error, in place of any that the change has caused."""
        with self.open() as file:
            if self.is_local:
                self.check_unchanged(file)
            try:
                yield file
            except Exception:
                self.check_unchanged(file)
                raise
            self.check_unchanged(file)

    def check_unchanged(self, file: pa.NativeFile, ends: int | None = None) -> None:
        """With `ends`, from `checksum_of_ends`, it may have been appended to."""
        assert self.filesystem is not None
        if self.part is not None:  # It was checked when it was opened, and may since have grown or moved.
            return
        now = self.filesystem.get_file_info(self.path)
        # An object store's listing gives a finer time than its answer about one object.
        slack = 0 if self.is_local else 10**9 - 1
        same = now.size == self.size and abs((now.mtime_ns or 0) - (self.modified_ns or 0)) <= slack
        same = same or (ends is not None and (now.size or 0) > self.size and self.checksum_of_ends(file) == ends)
        if not same:
            raise self._changed()

    def checksum_of_ends(self, file: pa.NativeFile) -> int:
        """The checksum by the size that the file was listed with."""
        return checksum_of_ends(file, self.size)

    def hive_values(self) -> dict[str, str | None]:
        """The `name=value` folders above the file or, as a table's log speaks for those within it, above its table."""
        folders = self.path.split("/")[:-1] if self.member is None else self.member.table.split("/")
        return {
            unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for name, equals, value in (folder.partition("=") for folder in folders)
            if name and equals
        }


@contextmanager
def reading(name: str, cure: str = "Check that the file is whole and readable.") -> Iterator[None]:
    """Turns a library's failure to read `name` into an InputError."""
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
    """None for a URI of another file system."""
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
