"""The large sections of a checkpoint, in files that later checkpoints share. docs/reference/formats.md describes them.

A page is a batch. A checkpoint writes those of its rows that the page's blocks lack, and where each row now stands.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.blocks import BlockWriter, SavedBlock
from engine._arrow.rows import bytes_of, join_batches, one_batch, row_bytes, take_rows
from engine._errors import StateError
from engine._exec.disk.buckets import grouped
from engine._graph.tables import OnDisk
from engine._snapshot.checks import check_batch, reading_snapshot, typed
from engine._snapshot.container import Section
from engine._snapshot.differences import places_in

PageTable: TypeAlias = dict[str, list[dict[str, Any]]]
"""The pages of each section in order, as JSON."""
PAGES_FILE = re.compile(r"state-[0-9]{6,}-[0-9a-f]{8}\.pages")

LEAST_BYTES = 1 << 20
"""A smaller section stays within its snapshot."""
MOST_FILES, _MOST_PAGE_BYTES, GROUPS_IN_RANGE = 32, 16 << 20, 16
_PAGES_TO_REST = 7
_PICKS = pa.schema({"step": pa.int32()})


def files_of(table: PageTable) -> set[str]:
    """Return the files that pages lie in. Raises ValueError, LookupError or TypeError for what is no table of pages."""
    names = set()
    for page in (page for pages in table.values() for page in pages):
        typed(page["name"], str, "a page's name"), typed(page["size"], int, "a page's size")
        for name, *numbers in [*page["blocks"], *filter(None, [page["picks"]])]:
            if not PAGES_FILE.fullmatch(name) or list(map(type, numbers)) != [int] * 3:
                raise ValueError("a block is not valid")
            names.add(name)
    return names


class Pages(NamedTuple):
    """The pages of one checkpoint. A snapshot within a join's, as version 2 has, finds its own by a `prefix`."""

    folder: Path
    table: PageTable
    prefix: str = ""

    def within(self, prefix: str) -> "Pages":
        return self._replace(prefix=self.prefix + prefix)

    def filled(self, sections: Mapping[str, Section], names: list[str]) -> dict[str, Section]:
        """Give the named sections, of which the snapshot has only the schemas, their rows."""
        paged = {
            name: Section(
                schema := sections[name].schema, OnDisk(partial(self._read, self.table[self.prefix + name], schema))
            )
            for name in names
        }
        return {**sections, **paged}

    def _read(self, pages: list[dict[str, Any]], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        for page in pages:
            with reading_snapshot():
                rows, picks = self.rows_of(page, schema), self.picks_of(page)
                rows = rows if picks is None else take_rows(rows, int64_array(picks))
            yield rows

    def _block(self, name: str, *numbers: int) -> pa.RecordBatch:
        return SavedBlock(str(self.folder / name), *numbers).batch()

    def rows_of(self, page: Mapping[str, Any], schema: pa.Schema) -> pa.RecordBatch:
        """Return all the rows that a page's blocks hold."""
        batches = [self._block(*each) for each in page["blocks"]]
        for batch in batches:
            check_batch(batch, schema, schema.names)
        return one_batch(batches)

    def picks_of(self, page: Mapping[str, Any]) -> Int64s | None:
        """Return the positions of the page's current rows among `rows_of`, or None if they are all of those."""
        if page["picks"] is None:
            return None
        check_batch(steps := self._block(*page["picks"]), _PICKS, ())
        return np.cumsum(numbers_of(steps["step"], np.int32), dtype=np.int64)


class PageWriter:
    """Writes the pages of a new checkpoint. It makes its file only if it has something to write."""

    def __init__(self, path: Path, last: Pages) -> None:
        self._path, self._last = path, last if _is_worth_sharing(last) else last._replace(table={})
        self._writer: BlockWriter | None = None
        self._resting = 0
        self.table: PageTable = {}

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def take(self, sections: Mapping[str, Section]) -> tuple[dict[str, Section], list[str]]:
        """Return the sections as the snapshot is to hold them, and the names of those that it took."""
        taken = [name for name, section in sections.items() if _is_large(section)]
        for name in taken:
            earlier = {page["name"]: page for page in self._last.table.get(name, ())}
            pages = _pages_of(sections[name])
            self.table[name] = [self._page(title, rows, earlier.get(title)) for title, rows in pages]
        return {**sections, **{name: Section(sections[name].schema, []) for name in taken}}, taken

    def _write_block(self, rows: pa.RecordBatch, *, compressed: bool = False) -> list[Any]:
        self._writer = self._writer or BlockWriter(self._path)
        return [self._path.name, *self._writer.add(rows, compressed=compressed)[1:]]

    def _page(self, name: str, rows: pa.RecordBatch, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """Write a page, or only its changes. After one that has mostly changed, the next few are not compared."""
        page: dict[str, Any] = {"name": name, "size": row_bytes(rows) * rows.num_rows}
        if earlier is not None and not self._resting:
            # Damage to an earlier page is healed by writing it whole.
            with suppress(StateError, ValueError, pa.ArrowException):
                known, were = self._last.rows_of(earlier, rows.schema), self._last.picks_of(earlier)
                picks = places_in(known, rows)
                if 2 * np.count_nonzero(picks < 0) < rows.num_rows:
                    return page | self._write_changes(rows, picks, known.num_rows, earlier, were)
            self._resting = _PAGES_TO_REST + 1
        self._resting = max(self._resting - 1, 0)
        return page | {"blocks": [self._write_block(rows)], "picks": None}

    def _write_changes(
        self, rows: pa.RecordBatch, picks: Int64s, known: int, earlier: Mapping[str, Any], were: Int64s | None
    ) -> dict[str, Any]:
        if np.array_equal(picks, np.arange(known) if were is None else were):
            return {"blocks": earlier["blocks"], "picks": earlier["picks"]}
        new, picks = np.flatnonzero(picks < 0), picks.copy()
        picks[new] = known + np.arange(len(new))
        added = [self._write_block(take_rows(rows, int64_array(new)))] if len(new) else []
        steps = pa.record_batch([np.diff(picks, prepend=0).astype(np.int32)], schema=_PICKS)
        return {"blocks": [*earlier["blocks"], *added], "picks": self._write_block(steps, compressed=True)}


def _is_worth_sharing(pages: Pages) -> bool:
    """Whether new pages may build on these. Otherwise all is written anew, which is what bounds the folder."""
    paths = [pages.folder / name for name in files_of(pages.table)]
    if len(paths) >= MOST_FILES or not all(path.exists() for path in paths):
        return False
    needed = sum(page["size"] for section in pages.table.values() for page in section)
    return sum(path.stat().st_size for path in paths) <= 2 * needed + LEAST_BYTES


def _is_large(section: Section) -> bool:
    batches = section.batches
    return isinstance(batches, OnDisk) or sum(row_bytes(each) * each.num_rows for each in batches) >= LEAST_BYTES


def _pages_of(section: Section) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Cut a section into named pages. A name stands for much the same rows from one checkpoint to the next."""
    made = defaultdict[int, int](int)
    for number, rows in _in_ranges(section):
        most = max(_MOST_PAGE_BYTES // max(row_bytes(rows), 1), 1)
        for start in range(0, rows.num_rows, most):
            made[number] += 1
            yield f"{number}.{made[number]}", rows[start : start + most]


def _in_ranges(section: Section) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the rows of each range of key groups, sorted by key group. Each key's rows stay in order."""
    if (groups_of := section.key_groups) is None:
        yield from ((0, batch) for batch in section.batches)
        return
    waiting = defaultdict[int, list[tuple[pa.RecordBatch, Int64s]]](list)

    def whole(number: int) -> tuple[int, pa.RecordBatch]:
        rows = join_batches([take_rows(batch, int64_array(positions)) for batch, positions in waiting.pop(number)])
        return number, take_rows(rows, int64_array(np.argsort(groups_of(rows), kind="stable")))

    for batch in section.batches:
        ranges = dict(grouped(groups_of(batch) // np.uint16(GROUPS_IN_RANGE)))
        for number in sorted(waiting) if isinstance(section.batches, OnDisk) else ():
            if number not in ranges or sum(bytes_of(each) for each, _ in waiting[number]) >= _MOST_PAGE_BYTES:
                yield whole(number)
        for number, positions in ranges.items():
            waiting[number].append((batch, positions))
    yield from map(whole, sorted(waiting))
