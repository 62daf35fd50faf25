"""Works out which rows of a table are unread, by replaying its commits since those that were read."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from engine._errors import AFRESH, InputError
from engine._sources.tables.history import Commit, DataFile, TableLog
from engine._sources.tables.selection import Selection, TableInput

BEFORE_HISTORY = -1
"""The commit number that stands for all the commits that a log no longer keeps."""


class ReadVersion(NamedTuple):
    """A version up to which a selection of the table has been read whole."""

    selection: Selection
    version: int | None
    sequence: int
    files: int
    digest: str
    """A hash of the version's file keys. With the count `files`, it identifies them after the version expires."""
    deleted: int
    """The number of rows that were deleted within those files."""

    @classmethod
    def of(cls, table: TableInput) -> Self:
        log, selection = table
        keys = list(filter(selection.has, log.live))
        deleted = sum(len(log.live[key][1].deleted) for key in keys)
        return cls(selection, log.version, log.sequence, len(keys), _digest(keys), deleted)


def _digest(keys: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(keys)).encode(errors="surrogatepass")).hexdigest()[:32]


@dataclass(frozen=True)
class UnreadFile:
    file: DataFile
    first: int
    last: int
    """The commits that appended the rows lie from `first` to `last`, which are positions in `History.commits`."""
    is_rewritten: bool = False
    """Whether the rows may no longer be in the order in which they were appended."""
    deletes_as_of: int | None = None
    """If the file had deleted rows when it left the table, a version that says which rows those were."""


@dataclass(eq=False)
class MixedRows:
    """Unread rows that a commit has rewritten into the same files as rows that were read."""

    originals: list[UnreadFile]
    """The files that held only the unread rows. They have left the table, but exist until a vacuum."""
    holders: set[str]
    """The keys of the table's files that hold the rows now."""
    commit: str
    is_whole: bool = True
    """Whether the rows are certainly unchanged. A skipped commit may have deleted or changed some."""


@dataclass
class Increment:
    """The unread rows of a table, in files of their own and in files that also hold rows that were read."""

    unread: dict[str, UnreadFile] = field(default_factory=dict)
    mixtures: list[MixedRows] = field(default_factory=list)
    taken: dict[str, UnreadFile] = field(default_factory=dict)
    """The files that an interrupted call has already consumed."""


class History:
    """The commits that a replay needs, oldest first, and the files that the table had before them."""

    def __init__(self, log: TableLog, since: int | None = None) -> None:
        self.commits: list[Commit] = []
        self.base = {key: file for key, (file, _) in log.live.items()}
        self.reaches_back = since is not None and since == log.version
        """Whether the commits begin right after `since`."""
        if self.reaches_back:
            return
        for commit in log.commits():
            self.commits.append(commit)
            for file in commit.added:
                self.base.pop(file.key, None)
            self.base |= {file.key: file for file in commit.removed}
            if since is not None and commit.parent == since:
                self.reaches_back = True
                break
        self.commits.reverse()

    def all_keys(self) -> set[str]:
        """Return the keys of all the files that the table has had during these commits."""
        return {*self.base, *(file.key for commit in self.commits for file in commit.added)}


def increment_of(
    table: TableInput, read: Sequence[ReadVersion] = (), taken: Mapping[str, int] = {}, *, skip_changes: bool = False
) -> Increment:
    """Return what is unread, given the versions that were `read`, oldest first, and the files `taken` since.

    `taken` maps each file's key to the number of its rows that were deleted when it was read.
    """
    start = max((at for at, each in enumerate(read) if each.selection.covers(table.selection)), default=None)
    history = History(table.log, None if start is None else read[start].version)
    replay = _Replay(table, history, taken, skip_changes=skip_changes, has_read_version=bool(read))
    later = defaultdict(list)
    versions = {commit.version for commit in history.commits}
    for each in read[start or 0 :]:
        if each.version in versions:
            later[each.version].append(each.selection)
        elif any(each.selection.has(key) and table.selection.has(key) for key in history.all_keys()) or (
            each.selection.covers(table.selection)
        ):
            replay.mark_read(_files_of(each, table.log, history, skip_changes=skip_changes))
    for number, commit in enumerate(history.commits):
        replay.apply(commit, number)
        for selection in later[commit.version]:
            replay.mark_read({key for key in replay.unread_keys() if selection.has(key)})
    return replay.result()


def _files_of(read: ReadVersion, log: TableLog, history: History, *, skip_changes: bool) -> set[str]:
    """Return the keys of a read version's files, among those that predate `history`, or raise InputError."""
    files = [file for key, file in history.base.items() if read.selection.has(key)]
    if len(files) > read.files and not history.reaches_back:
        # If the commits that the log has forgotten only appended, the oldest files are those that were read.
        files = sorted(files, key=log.age_of)[: read.files]
    keys = {file.key for file in files}
    if _digest(keys) != read.digest:
        if history.reaches_back:
            cause = "had other files at that version, so it is a copy that has gone its own way"
        elif log.sequence < read.sequence:
            cause = f"is at the earlier version {log.version}. If it was not rolled back, name its latest state"
        else:
            cause = (
                "has since rewritten or removed files that were read, and its history no longer goes back to that "
                "version: it has expired, or was rolled back. So the new rows cannot be told from the old. "
                "Keep a table's history for longer than the time between two calls"
            )
        raise InputError(f"The checkpoint has read version {read.version}, and {log} {cause}. To go on, {AFRESH}.")
    deleted = sum(len(log.live[key][1].deleted) for key in keys if key in log.live)
    if deleted > read.deleted and not history.reaches_back and not skip_changes:
        raise _changed_rows_error(f"A commit after version {read.version}", log)
    return keys


def _changed_rows_error(commit: str, log: TableLog) -> InputError:
    return InputError(
        f"{commit} of {log} deletes or changes rows in files that the checkpoint has read. To pass over such "
        f"commits, with all the rows that they write, use Files(..., skip_changes=True) (--skip-changes); or {AFRESH}."
    )


class _Replay:
    """Tracks the files that hold unread rows. Any other file of the table holds only rows that were read."""

    def __init__(
        self,
        table: TableInput,
        history: History,
        taken: Mapping[str, int],
        *,
        skip_changes: bool,
        has_read_version: bool,
    ) -> None:
        self._log, self._selection = table
        self._taken, self._skip_changes, self._has_read_version = taken, skip_changes, has_read_version
        self._found = Increment()
        self._unread = self._found.unread
        self._mixtures: dict[str, MixedRows] = {}
        """Maps the key of each file that holds mixed rows to its mixture."""
        self._dropped: set[str] = set()
        """The files that left the table before any of their rows was read."""
        self._last_added = {file.key: at for at, commit in enumerate(history.commits) for file in commit.added}
        for file in history.base.values():
            self._add(UnreadFile(file, BEFORE_HISTORY, BEFORE_HISTORY, is_rewritten=True), BEFORE_HISTORY)

    def _add(self, unread: UnreadFile, number: int) -> None:
        """Track an added file. A restore can add a file again, so a taken one counts as read from its last addition."""
        key = unread.file.key
        if key in self._taken and number == self._last_added.get(key, BEFORE_HISTORY):
            self._found.taken[key] = unread
        else:
            self._unread[key] = unread

    def _all_mixtures(self) -> list[MixedRows]:
        return list(dict.fromkeys([*self._found.mixtures, *self._mixtures.values()]))

    def unread_keys(self) -> list[str]:
        return [*self._unread, *(each.file.key for mixture in self._all_mixtures() for each in mixture.originals)]

    def mark_read(self, keys: Collection[str]) -> None:
        for key in keys:
            self._unread.pop(key, None)
        for mixture in self._all_mixtures():
            mixture.originals = [each for each in mixture.originals if each.file.key not in keys]

    def apply(self, commit: Commit, number: int) -> None:
        has_read = self._has_read_version or bool(self._taken)
        is_skipped = has_read and not commit.is_compaction and self._changes_what_was_read(commit)
        if is_skipped and not self._skip_changes:
            raise _changed_rows_error(commit.name, self._log)
        for removed, added in _by_partition(commit):
            is_mixed = has_read and commit.is_compaction and any(each.key not in self._unread for each in removed)
            if is_skipped or is_mixed:
                self._mix(commit, removed, added)
                continue
            sources = [self._unread.pop(each.key) for each in removed if each.key in self._unread]
            self._dropped.update(each.file.key for each in sources)
            first = min((each.first for each in sources), default=number)
            last = max((each.last for each in sources), default=number) if commit.is_compaction else number
            for file in added:
                self._add(UnreadFile(file, first, last, is_rewritten=bool(removed)), number)
        if is_skipped:
            for key in commit.deletes_from() or ():
                if key in self._mixtures:
                    self._mixtures[key].is_whole = False

    def _changes_what_was_read(self, commit: Commit) -> bool:
        losing_rows = commit.deletes_from()
        if losing_rows is None:
            return True
        touched = [
            *(each.key for each in commit.removed),
            *(key for key in losing_rows if not self._was_read_with_deletes(key)),
        ]
        if commit.is_restore and self._has_read_version:
            touched += [each.key for each in commit.added if each.key not in self._dropped]
        return any(key not in self._unread and self._selection.has(key) for key in touched)

    def _was_read_with_deletes(self, key: str) -> bool:
        """Whether a file was consumed with all the deletes that it has now."""
        return key in self._log.live and self._taken.get(key) == len(self._log.live[key][1].deleted)

    def _mix(self, commit: Commit, removed: Sequence[DataFile], added: Sequence[DataFile]) -> None:
        """Record that the added files hold rows that were read, so unread rows must come from the removed files."""
        mixture = MixedRows([], {each.key for each in added}, commit.name, is_whole=commit.is_compaction)
        for file in removed:
            if (unread := self._unread.pop(file.key, None)) is not None:
                mixture.originals.append(
                    replace(unread, deletes_as_of=commit.parent if file.may_have_deletes else None)
                )
                mixture.is_whole &= not file.may_have_deletes
        for earlier in dict.fromkeys(self._mixtures[each.key] for each in removed if each.key in self._mixtures):
            mixture.originals += earlier.originals
            mixture.holders |= earlier.holders
            mixture.is_whole &= earlier.is_whole
        for file in removed:
            mixture.holders.discard(file.key)
            self._mixtures.pop(file.key, None)
        if mixture.originals and not mixture.holders:
            self._found.mixtures.append(mixture)
        elif mixture.originals:
            self._mixtures |= dict.fromkeys(mixture.holders, mixture)

    def result(self) -> Increment:
        has, log = self._selection.has, self._log
        lost = [key for key in self._taken if has(key) and key not in self._found.taken]
        if lost:
            raise InputError(
                f"The checkpoint has read {log.name_of(lost[0])}, and the history of {log} no longer says what "
                f"became of that file, so the new rows cannot be told from the old. To go on, {AFRESH}."
            )
        losing_rows = [
            key for key, count in self._taken.items() if key in log.live and len(log.live[key][1].deleted) > count
        ]
        if losing_rows and not self._skip_changes:
            raise _changed_rows_error("A commit", log)
        mixtures = self._all_mixtures()
        for mixture in mixtures:
            mixture.originals = [each for each in mixture.originals if has(each.file.key)]
        live = (replace(each, file=log.live[key][0]) for key, each in self._unread.items() if key in log.live)
        unread = {each.file.key: each for each in live if has(each.file.key)}
        return Increment(unread, [each for each in mixtures if each.originals], self._found.taken)


def _by_partition(commit: Commit) -> Iterator[tuple[Sequence[DataFile], Sequence[DataFile]]]:
    """Yield each partition's removed and added files, or all at once if a compaction changes the partitioning."""
    removed: dict[Any, list[DataFile]] = defaultdict(list)
    added: dict[Any, list[DataFile]] = defaultdict(list)
    for files, by_partition in (commit.removed, removed), (commit.added, added):
        for file in files:
            by_partition[file.partition].append(file)
    if commit.is_compaction and removed.keys() != added.keys():
        yield commit.removed, commit.added
    else:
        yield from ((removed[each], added[each]) for each in [*{**removed, **added}])
