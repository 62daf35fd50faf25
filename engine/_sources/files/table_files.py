"""Turns the unread part of a table into the files to read, in order.

Commits keep their order, and a rewritten file goes back to the commits that appended its rows. The files of one
commit have no order of their own. They are sorted by their times, and merged where these overlap.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pyarrow import fs

from engine._arrow.columns import search_fields
from engine._errors import AFRESH, InputError
from engine._sources.contract import Needs
from engine._sources.files.merging import TimeBounds
from engine._sources.files.parquet import ParquetFile
from engine._sources.files.projection import Projections
from engine._sources.files.recovery import narrowed_to
from engine._sources.listing import natural_order
from engine._sources.locations import Location, Merge
from engine._sources.tables.history import TableLog, reading_log
from engine._sources.tables.increments import BEFORE_HISTORY, Increment, MixedRows, UnreadFile, increment_of
from engine._sources.tables.members import Member
from engine._sources.time_order import NO_TIME, TimeOrder


class TableRead(NamedTuple):
    """A unit of reading, which is one file or a merge of several."""

    location: Location
    files: dict[str, Location]
    """The files that are opened, by key."""
    covers: dict[str, int]
    """Maps the key of each unread file whose rows this read yields to that file's count of deleted rows."""


@dataclass
class _Candidate:
    """An unread file, or the compacted files that stand in for some."""

    unread: UnreadFile
    files: dict[str, Location]
    covers: dict[str, int]


def with_tables_opened(locations: Sequence[Location], needs: Needs) -> list[Location]:
    """Replace each location that stands for a table by the table's files, in reading order."""
    opened = []
    for location in locations:
        if location.table is None:
            opened.append(location)
            continue
        log = location.table.log
        with reading_log(log, log.store):
            reads = reads_of(log, increment_of(location.table), needs.time_order)
        opened += [each.location for each in reads] or [Location.of_table(log)]
    return opened


def reads_of(
    log: TableLog, increment: Increment, order: TimeOrder | None, listed: Sequence[str] = ()
) -> list[TableRead]:
    """Return the reads of an increment, in order. The `listed` files come first, unmerged and in the given order."""
    found = existing_files(log, {key: log.live[key][1] for key in increment.unread})
    candidates = [_candidate(each, found) for each in increment.unread.values()]
    for mixture in increment.mixtures:
        candidates += _unread_rows_of(log, mixture)
    if order is not None and search_fields(log.empty.schema, order.column) is None:
        order = None
    by_key = {each.unread.file.key: each for each in candidates}
    first = [by_key.pop(key) for key in listed if key in by_key]
    reads = list(_in_time_order(log, first, None))
    for group in _overlapping_commits(list(by_key.values()), increment.taken.values()):
        group.sort(key=lambda each: _position(log, each.unread))
        reads += _in_time_order(log, group, order)
    return reads


def _find(log: TableLog, members: dict[str, Member]) -> dict[str, Location]:
    """Locate a table's files by key, leaving out those that are missing."""
    filesystem, paths = log.store.filesystem, list(map(log.path_of, members))
    return {
        key: Location(log.name_of(key), path, filesystem, info.size, info.mtime_ns, member)
        for (key, member), path, info in zip(members.items(), paths, filesystem.get_file_info(paths), strict=True)
        if info.type == fs.FileType.File
    }


def existing_files(
    log: TableLog, members: dict[str, Member], cure: str = "If old files have been cleaned away, read a later version."
) -> dict[str, Location]:
    """Locate a table's files by key, and raise InputError if one is missing."""
    found = _find(log, members)
    if missing := members.keys() - found.keys():
        raise InputError(f"The log of {log} lists {log.name_of(min(missing))}, which is missing. {cure}")
    return found


def _candidate(unread: UnreadFile, locations: dict[str, Location]) -> _Candidate:
    key = unread.file.key
    member = locations[key].member
    return _Candidate(unread, {key: locations[key]}, {key: 0 if member is None else len(member.deleted)})


def _unread_rows_of(log: TableLog, mixture: MixedRows) -> list[_Candidate]:
    """Return the original files of the unread rows or, if some are gone, those rows within the compacted files."""
    originals = mixture.originals
    found = _find(log, {each.file.key: log.member_of(each.file) for each in originals})
    if len(found) == len(originals):
        for version in {each.deletes_as_of for each in originals} - {None}:
            live = log.at(version).live
            for key in (each.file.key for each in originals if each.deletes_as_of == version):
                found[key] = replace(found[key], member=replace(found[key].member, deleted=live[key][1].deleted))  # type: ignore[type-var]
        return [_candidate(each, found) for each in originals]
    narrowed = None
    if mixture.is_whole:
        holders = existing_files(log, {key: log.live[key][1] for key in sorted(mixture.holders)})
        narrowed = narrowed_to(list(holders.values()), [log.statistics_of(each.file) for each in originals])
    if narrowed is None:
        gone = next(each.file.key for each in originals if each.file.key not in found)
        raise InputError(
            f"{mixture.commit} of {log} rewrote new rows together with rows that the checkpoint has read, and a "
            f"vacuum or an expiry has since removed {log.name_of(gone)}, which held the new ones. The table's "
            f"statistics do not tell the two apart. Bring that file back, or {AFRESH}. "
            "Keep removed files for longer than the time between two calls."
        )
    keys = {location.path: key for key, location in holders.items()}
    first, last = min(each.first for each in originals), max(each.last for each in originals)
    unread = UnreadFile(originals[0].file, first, last, is_rewritten=True)
    covers = {each.file.key: 0 for each in originals}
    return [_Candidate(unread, {keys[each.path]: each for each in narrowed}, covers)]


def _overlapping_commits(candidates: Sequence[_Candidate], taken: Iterable[UnreadFile]) -> list[list[_Candidate]]:
    """Group files whose ranges of commits overlap. Consumed files count too, so a retry finds the same groups."""
    files = [*((each.unread, each) for each in candidates), *((each, None) for each in taken)]
    groups: list[list[_Candidate]] = []
    last = BEFORE_HISTORY - 1
    for unread, candidate in sorted(files, key=lambda pair: pair[0].first):
        if unread.first > last:
            groups.append([])
        last = max(last, unread.last)
        if candidate is not None:
            groups[-1].append(candidate)
    return groups


def _position(log: TableLog, unread: UnreadFile) -> tuple[object, ...]:
    """Return the sort key that orders files where their times do not."""
    file = unread.file
    age = log.age_of(file) if unread.first == BEFORE_HISTORY else (0, 0)
    partition = [(0, each) if isinstance(each, int) else (1, natural_order(str(each))) for each in file.partition]
    return unread.first, age[0], partition, age[1], natural_order(file.key)


def _in_time_order(log: TableLog, group: Sequence[_Candidate], order: TimeOrder | None) -> Iterator[TableRead]:
    """Sort a group's files by their times, and yield one merged read for each set of files that overlap."""
    if order is None or (len(group) == 1 and not group[0].unread.is_rewritten):
        for each in group:
            yield as_one(log, each.files, each.covers)
        return
    reader = TimeBounds(order)
    bounds = {key: reader.of(file) for each in group for key, file in each.files.items()}

    def extent(candidate: _Candidate) -> tuple[int, int]:
        known = [pair for key in candidate.files for pair in bounds[key] if pair[0] != NO_TIME] or [(NO_TIME, NO_TIME)]
        return min(low for low, _ in known), max(high for _, high in known)

    runs: list[list[_Candidate]] = []
    latest = NO_TIME
    for candidate in sorted(group, key=extent):
        low, high = extent(candidate)
        if low >= latest:
            runs.append([])
        runs[-1].append(candidate)
        latest = max(latest, high)
    for run in runs:
        files = {key: file for each in run for key, file in each.files.items()}
        covers = {key: count for each in run for key, count in each.covers.items()}
        needs_sorting = len(run) > 1 or run[0].unread.is_rewritten
        yield as_one(log, files, covers, order if needs_sorting else None, bounds)


def as_one(
    log: TableLog,
    files: dict[str, Location],
    covers: dict[str, int],
    order: TimeOrder | None = None,
    bounds: dict[str, list[tuple[int, int]]] | None = None,
) -> TableRead:
    """Return one read, named after the first file. It is a merge unless there is one file and no `order`."""
    first, size = next(iter(files.values())), sum(each.size for each in files.values())
    if order is None and len(files) == 1:
        return TableRead(first, files, covers)
    if order is None:
        projections = Projections(Needs(()))
        lows = [[NO_TIME for _ in ParquetFile(each, projections).pieces()] for each in files.values()]
    else:
        reader = TimeBounds(order)
        lows = [[low for low, _ in (reader.of(each) if bounds is None else bounds[key])] for key, each in files.items()]
    merge = Merge(tuple(files.values()), order, tuple(lows))
    return TableRead(replace(first, size=size, member=log.empty, merge=merge), files, covers)
