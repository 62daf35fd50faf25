"""Finds the files that paths, folders, globs and URIs stand for."""

import errno
import fnmatch
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from engine._errors import InputError, suggest
from engine._sources.contract import FileMark

STANDARD_INPUT = "-"
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Location:
    """One file."""

    name: str
    """What the user calls it, without any credentials."""
    path: str
    filesystem: fs.FileSystem | None
    """None for standard input and other pipes, which can be read only once."""
    size: int = 0
    modified_ns: int | None = None

    @property
    def mark(self) -> FileMark:
        return FileMark(self.name, self.size, self.modified_ns)

    def open(self) -> pa.NativeFile:
        assert self.filesystem is not None
        return self.filesystem.open_input_file(self.path)

    def hive_values(self) -> dict[str, str | None]:
        """The `name=value` folders above the file."""
        parts = (part.partition("=") for part in self.path.split("/")[:-1])
        return {
            unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for name, equals, value in parts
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
        raise InputError(f"{name} cannot be read: {cause}. {cure}") from error


def natural_order(path: str) -> tuple[list[list[str | int]], str]:
    """A sort key that puts `month=2` before `month=10`."""
    parts = (re.split("([0-9]+)", part) for part in path.split("/"))
    return [[int(run) if index % 2 else run for index, run in enumerate(runs)] for runs in parts], path


def list_files(paths: Sequence[str]) -> list[Location]:
    """The files in reading order."""
    found: dict[str, Location] = {}
    for path in paths:
        for location in _expand(path):
            if location.path in found:
                raise InputError(f"{location.name} is named twice, so its rows would count twice. Name it once.")
            found[location.path] = location
    return list(found.values())


def _expand(given: str) -> list[Location]:
    if given == STANDARD_INPUT:
        return [Location("standard input", given, None)]
    if not given or "\0" in given:
        raise InputError(f"{given!r} is not a path. Name a file, a folder, a glob or a URI.")
    if _URI.match(given):
        shown = re.sub(r"(?<=://)[^?]*:[^?]*@", "", given).partition("?")[0]
        try:
            filesystem, path = fs.FileSystem.from_uri(given)
        except (OSError, ValueError, pa.ArrowException) as error:
            cause = str(error).replace(given, shown).rstrip(".")
            raise InputError(f"{shown} cannot be opened: {cause}. Check the URI, or download the files.") from None
    else:
        shown, filesystem = given, fs.LocalFileSystem()
        path = Path(os.path.expanduser(given)).absolute().as_posix()
        if _is_pipe(path):
            return [Location(given, path, None)]
    with reading(shown, "Check the path, and the right to read it."):
        return _search(filesystem, path.rstrip("/") or "/", shown)


def _is_pipe(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:
        return False


def _search(filesystem: fs.FileSystem, path: str, shown: str) -> list[Location]:
    info = filesystem.get_file_info(path)
    if info.type == fs.FileType.File:
        return [Location(shown, path, filesystem, info.size, info.mtime_ns)]
    if info.type == fs.FileType.Directory:
        root, shown_root, files = path, shown.rstrip("/") + "/", list(_walk(filesystem, path))
        if not files:
            raise InputError(f"The folder {shown} holds no files, apart from any whose names start with _ or a dot.")
    elif wildcard := _WILDCARD.search(shown):
        shown_root = shown[: shown.rfind("/", 0, wildcard.start()) + 1]
        patterns = [part for part in shown[len(shown_root) :].split("/") if part not in ("", ".")]
        root = path.rsplit("/", len(patterns))[0]
        files = list({file.path: file for file in _match(filesystem, root or "/", patterns)}.values())
        if not files:
            raise InputError(f"No file matches {shown}. Check the pattern.")
    else:
        folder, _, name = path.rpartition("/")
        hint = suggest(name, (sibling.base_name for sibling in _children(filesystem, folder or "/")))
        raise InputError(f"{shown} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}")
    files.sort(key=lambda file: natural_order(file.path))
    return [
        Location(shown_root + file.path[len(root) :].lstrip("/"), file.path, filesystem, file.size, file.mtime_ns)
        for file in files
    ]


def _children(filesystem: fs.FileSystem, folder: str) -> list[fs.FileInfo]:
    return list(filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True)))


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def _walk(filesystem: fs.FileSystem, folder: str) -> Iterator[fs.FileInfo]:
    for child in _children(filesystem, folder):
        if not _is_hidden(child.base_name):
            yield from _walk(filesystem, child.path) if child.type == fs.FileType.Directory else [_present(child)]


def _present(file: fs.FileInfo) -> fs.FileInfo:
    if file.type != fs.FileType.File:
        raise InputError(f"{file.path} is a broken link, or not a regular file. Remove it, or choose files by a glob.")
    return file


def _match(filesystem: fs.FileSystem, folder: str, patterns: Sequence[str]) -> Iterator[fs.FileInfo]:
    if not patterns:
        yield from _walk(filesystem, folder)
        return
    pattern, rest = patterns[0], patterns[1:]
    if pattern == "**":
        yield from _match(filesystem, folder, rest)
    for child in _children(filesystem, folder):
        if not fnmatch.fnmatchcase(child.base_name, pattern) or (
            _is_hidden(child.base_name) and not _is_hidden(pattern)
        ):
            continue
        if child.type == fs.FileType.Directory:
            yield from _match(filesystem, child.path, patterns if pattern == "**" else rest)
        elif not rest:
            yield _present(child)


def local_path(given: str) -> Path | None:
    """None for a URI of another file system."""
    if given.startswith("file://"):
        return Path(fs.FileSystem.from_uri(given)[1])
    return None if "://" in given else Path(os.path.expanduser(given))


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
