"""Finds the files that paths, folders, globs and URIs stand for."""

import fnmatch
import glob
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from engine._errors import InputError, JobError, suggest, warn
from engine._sources.description import Files
from engine._sources.locations import STANDARD_INPUT, Location, reading
from engine._sources.tables.history import reading_log
from engine._sources.tables.kinds import kind_of, open_log, open_log_of
from engine._sources.tables.members import Storage, TableFolder
from engine._sources.tables.objects import TablePath
from engine._sources.tables.selection import Selection, is_excluded, remainders
from engine._sources.tables.spark import committed_files
from engine._spec.redaction import redacted, split_uri, without_secrets

_WILDCARD = re.compile(r"[*?[]")
_NO_DATA = re.compile(r"^~\$|(\.(tmp|_COPYING_|crdownload|inprogress)|_\$folder\$)$", re.IGNORECASE)
"""Matches files that are still being written, a spreadsheet's lock file, and Hadoop's folder marker."""


def natural_order(path: str) -> tuple[list[list[str | int]], str]:
    """Return a sort key that puts `month=2` before `month=10`."""
    parts = (re.split("([0-9]+)", part) for part in path.split("/"))
    return [[int(run) if index % 2 else run for index, run in enumerate(runs)] for runs in parts], path


def is_hidden_folder(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_hidden_file(name: str) -> bool:
    return name.startswith(("_", ".")) or bool(_NO_DATA.search(name))


class NoFiles(InputError):
    """A folder or a glob has no files, though it may get some later."""


class NoSuchPath(InputError):
    """A path does not exist. A run that follows a folder waits for it to come back."""


def is_young(location: Location, files: Files) -> bool:
    """Whether a file is newer than `min_age`. A table's files never are, as its log lists only complete ones."""
    if files.min_age is None or location.modified_ns is None or location.member is not None:
        return False
    return time.time_ns() - location.modified_ns < files.min_age.nanos


def _list_path(path: str, files: Files) -> list[Location]:
    """List one path's files, applying `exclude`. Unless they are followed, apply `min_age` and require a file."""
    try:
        if isinstance(path, TablePath):
            found = [Location.of_table(open_log_of(path.table, files.version, latest=files.follow), Selection())]
        else:
            found = _expand(path, files.version)
    except NoFiles:
        if files.follow:
            return []
        raise
    kept = (_with_exclusions(each, files.exclude) for each in found if not is_excluded(each.name, files.exclude))
    return [each for each in kept if files.follow or not is_young(each, files)]


def _with_exclusions(location: Location, patterns: Sequence[str]) -> Location:
    """Add `exclude` to a table's selection. A pattern that starts with the table's folder applies within it."""
    if location.table is None or not patterns:
        return location
    log, selection = location.table
    parts, within = log.name.split("/"), list(patterns)
    for pattern in patterns:
        for start in range(len(parts)):
            within += filter(None, map("/".join, remainders(parts[start:], pattern.strip("/").split("/"))))
    # A remainder of wildcards alone would match at every depth.
    kept = {each for each in within if each in patterns or each.strip("*/")}
    return Location.of_table(log, selection._replace(exclude=tuple(sorted(kept))))


def list_files(files: Files) -> list[Location]:
    """Return the files in reading order. A Delta or Iceberg table is a single location, whose `table` is set."""
    found: dict[str, Location] = {}
    for path in files.paths:
        if files.follow and path.endswith(".metadata.json"):
            raise JobError(f"{redacted(path)} never changes, so it cannot be followed. Give the table or its folder.")
        for location in _list_path(path, files):
            found[location.path] = _combine(found[location.path], location) if location.path in found else location
    first = redacted(files.paths[0])
    if not found and not files.follow:
        raise InputError(f"exclude and min_age leave no file of {first} to read.")
    if files.version is not None and not any(location.table for location in found.values()):
        raise InputError(f"version is for Delta and Iceberg tables, and {first} is neither. Remove it.")
    named = set(files.paths)
    _check_files_in_tables([each for each in found.values() if each.name in named and each.is_local and each.size])
    return list(found.values())


def _combine(first: Location, second: Location) -> Location:
    """Combine two different globs into one table. Raise InputError for anything else that is named twice."""
    if first.table is not None and second.table is not None and first.table.log.identity == second.table.log.identity:
        globs = (*first.table.selection.globs, *second.table.selection.globs)
        if "" not in globs and len(set(globs)) == len(globs):
            return replace(first, table=first.table._replace(selection=first.table.selection._replace(globs=globs)))
    raise InputError(f"{second.name} is named twice, so its rows would count twice. Name it once.")


def _check_files_in_tables(named: Sequence[Location]) -> None:
    """Refuse a list of files, such as a shell's expansion of a glob, that has a table's outdated files."""
    if len(named) < 2:
        return
    store = Storage(fs.LocalFileSystem())
    search, by_table = _Search(store, None), defaultdict(list)
    for each in named:
        by_table[search.table_above(each.path)].append(each)
    for table, files in by_table.items():
        if table is None or len(files) == 1:
            continue
        try:
            whole = _intact_files(table, store)
        except InputError:
            warn(
                f"The files that are named lie in the {table.kind} table {table.path}, whose log cannot be read. "
                "They may hold rows that the table has replaced or deleted."
            )
            continue
        if stale := [each.name for each in files if each.path not in whole]:
            raise InputError(
                f"{stale[0]} lies in the {table.kind} table {table.path}, which has replaced or deleted rows of it, "
                "or never committed it. Name the table's folder, with version (--version) for an earlier state."
            )


def _intact_files(table: TableFolder, store: Storage) -> set[str]:
    """Return the paths of the table's live files that have no deleted rows."""
    with reading_log(table.path, store):
        if table.kind == "Spark":
            return set(committed_files(table, store))
        log = open_log(table, store, None, table.path)
        return {log.path_of(key) for key, (_, member) in log.live.items() if not len(member.deleted)}


def _expand(given: str, version: int | str | None) -> list[Location]:
    """Return the locations that one path, folder, glob or URI stands for."""
    if given == STANDARD_INPUT:
        return [Location("standard input", given, None)]
    if not given or "\0" in given:
        raise InputError(f"{redacted(given)!r} is not a path. Name a file, a folder, a glob or a URI.")
    if uri := split_uri(given):
        if "?" in uri.credentials:
            raise InputError(
                f"{redacted(given)} cannot be opened. Write a ? in its password as %3F, and an @ in an option as %40."
            )
        shown, escaped = uri.name, "".join(uri._replace(path=quote(os.fsencode(uri.path))))
        try:
            filesystem, path = fs.FileSystem.from_uri(escaped)
        except (OSError, ValueError, pa.ArrowException) as error:
            cause = without_secrets(str(error).replace(escaped, shown), [given]).rstrip(".")
            raise InputError(f"{shown} cannot be opened: {cause}. Check the URI, or download the files.") from None
        # `%3A` is a colon in a URI, and also how Hive spells one in a folder's name.
        store, spellings = Storage(filesystem, escaped), [unquote(path), path]
    else:
        shown, store = given, Storage(fs.LocalFileSystem())
        spellings = [Path(os.path.expanduser(given)).absolute().as_posix()]
        if _is_pipe(spellings[0]):
            return [Location(given, spellings[0], None)]
    search = _Search(store, version)
    with reading(redacted(shown), "Check the path, and the right to read it."):
        for path in dict.fromkeys(spellings):
            if found := search.locations(path.rstrip("/") or "/", shown):
                return found
        if _WILDCARD.search(shown):
            raise NoFiles(f"No file matches {redacted(shown)}. Check the pattern.")
        folder, _, name = path.rstrip("/").rpartition("/")
        hint = suggest(name, (sibling.base_name for sibling in store.children(folder or "/")))
        raise NoSuchPath(f"{redacted(shown)} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}")


def _is_pipe(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:
        return False


class _Search:
    """Expands folders and globs on one file system, and recognises the tables among the folders."""

    def __init__(self, store: Storage, version: int | str | None) -> None:
        self._store, self._version = store, version
        self._tables: dict[str, TableFolder | None] = {}

    def locations(self, path: str, shown: str) -> list[Location]:
        """Return what a path or a glob matches, or an empty list. `shown` is the path as the user wrote it."""
        info = self._store.filesystem.get_file_info(path)
        if info.type == fs.FileType.File:
            if not path.endswith(".metadata.json"):
                return [Location(shown, path, self._store.filesystem, info.size, info.mtime_ns)]
            table = TableFolder("Iceberg", path.rsplit("/", 2)[0], path)
            name = re.sub(r"([^/]*/)?[^/]*$", "", shown, count=1).rstrip("/") or "."
            return [Location.of_table(open_log(table, self._store, self._version, name), Selection())]
        if info.type == fs.FileType.Directory:
            if (
                self._store.uri is None
                and (target := os.path.realpath(path)) != path
                and self.table_above(f"{target}/")
            ):
                path = target  # A link into a table would hide the table's log.
            root, shown_root, found = path, shown.rstrip("/") + "/", list(self._files_under(path))
            patterns: list[str] = []
            if not found:
                raise NoFiles(
                    f"The folder {shown} holds no files, apart from any that are hidden or half written, "
                    "such as _SUCCESS and part.tmp."
                )
        elif wildcard := _WILDCARD.search(shown):
            shown_root = shown[: shown.rfind("/", 0, wildcard.start()) + 1]
            depth = sum(part not in ("", ".") for part in shown[len(shown_root) :].split("/"))
            root, *patterns = path.rsplit("/", depth)
            found = list({each.path: each for each in self._match_glob(root or "/", patterns)}.values())
        else:
            return []
        return self._group(found, root, patterns, shown_root)

    def _group(self, found: list[fs.FileInfo], root: str, patterns: list[str], shown_root: str) -> list[Location]:
        """Sort the files and table folders in `found`, and replace each table's files by that table."""
        groups: dict[TableFolder | str, list[fs.FileInfo]] = {}
        for each in sorted(found, key=lambda each: natural_order(each.path)):
            groups.setdefault(self._tables.get(each.path) or self.table_above(each.path) or each.path, []).append(each)
        locations = []
        for group, files in groups.items():
            if isinstance(group, TableFolder):
                selection = Selection()
                if files[0].path != group.path:
                    rests = remainders(group.path.split("/"), [*glob.escape(root).split("/"), *patterns])
                    selection = Selection(tuple(sorted(set(map("/".join, rests)))))
                locations += self._table_locations(group, selection, root, shown_root)
            else:
                name = _shown_name(group, root, shown_root)
                locations.append(Location(name, group, self._store.filesystem, files[0].size, files[0].mtime_ns))
        return locations

    def _table_locations(self, table: TableFolder, selection: Selection, root: str, shown_root: str) -> list[Location]:
        shown = _shown_name(table.path, root, shown_root).rstrip("/") or "."
        if root.startswith(f"{table.path}/"):  # The source names a folder within the table.
            within = root[len(table.path) :]
            shown = shown_root.rstrip("/").removesuffix(within) if shown_root.endswith(f"{within}/") else shown
        if table.kind != "Spark":
            return [Location.of_table(open_log(table, self._store, self._version, shown), selection)]
        with reading_log(f"the Spark table {shown}", self._store):
            paths = [each for each in committed_files(table, self._store) if selection.has(each[len(table.path) + 1 :])]
        locations = []
        for path, file in zip(paths, self._store.filesystem.get_file_info(paths), strict=True):
            name = _shown_name(path, root, shown_root)
            if file.type != fs.FileType.File:
                raise InputError(f"The log of the Spark table {shown} lists {name}, which is missing. Bring it back.")
            locations.append(Location(name, path, self._store.filesystem, file.size, file.mtime_ns))
        if not locations:
            raise InputError(f"The log of {shown} lists none of the files that were asked for.")
        return locations

    def _table_at(self, folder: str) -> TableFolder | None:
        if folder not in self._tables:
            kind = kind_of(self._store, folder)
            self._tables[folder] = None if kind is None else TableFolder(kind, folder)
        return self._tables[folder]

    def table_above(self, path: str) -> TableFolder | None:
        """Return the table that contains a path, if any.

        The search climbs through folders that were listed already, and out of `name=value` and `data` folders.
        """
        folder, within = path.rpartition("/")[0], True
        with suppress(OSError):  # A user who may read a folder may not be allowed to read its parent.
            while folder and (within or self._store.has_listed(folder)):
                if table := self._table_at(folder):
                    return table
                folder, _, name = folder.rpartition("/")
                within = "=" in name or name == "data"
        return None

    def _files_under(self, folder: str) -> Iterator[fs.FileInfo]:
        if self._table_at(folder):
            yield fs.FileInfo(folder, fs.FileType.Directory)
            return
        for child in self._store.children(folder):
            if child.type == fs.FileType.Directory:
                if not is_hidden_folder(child.base_name):
                    yield from self._files_under(child.path)
            elif not _is_hidden_file(child.base_name):
                yield _require_regular_file(child)

    def _match_glob(self, folder: str, patterns: Sequence[str]) -> Iterator[fs.FileInfo]:
        if not patterns:
            yield from self._files_under(folder)
            return
        pattern, rest = patterns[0], patterns[1:]
        if pattern == "**":
            yield from self._match_glob(folder, rest)
        for child in self._store.children(folder):
            is_folder = child.type == fs.FileType.Directory
            is_hidden = is_hidden_folder if is_folder else _is_hidden_file
            if fnmatch.fnmatchcase(child.base_name, pattern) and (is_hidden(pattern) or not is_hidden(child.base_name)):
                if is_folder:
                    yield from self._match_glob(child.path, patterns if pattern == "**" else rest)
                elif not rest:
                    yield _require_regular_file(child)


def _shown_name(path: str, root: str, shown_root: str) -> str:
    return shown_root + path[len(root) :].lstrip("/") if f"{path}/".startswith(f"{root.rstrip('/')}/") else path


def _require_regular_file(file: fs.FileInfo) -> fs.FileInfo:
    if file.type != fs.FileType.File:
        raise InputError(f"{file.path} is a broken link, or not a regular file. Remove it, or choose files by a glob.")
    return file
