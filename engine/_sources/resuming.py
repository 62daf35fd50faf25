"""Opens a source where a checkpoint left it."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from engine._arrow.rows import plain
from engine._arrow.types import Array
from engine._errors import AFRESH, InputError, JobError, StateError
from engine._migrations.checkpoints import decoded_as_in_format_2
from engine._sources.contract import Cursor, Needs
from engine._sources.description import Files
from engine._sources.files.cursor import FileCursor
from engine._sources.files.following import FollowedFiles
from engine._sources.kafka.description import Kafka
from engine._sources.locations import Location
from engine._sources.memory import TableSource
from engine._sources.opening import is_followed, open_source

_CHECKSUM_ROWS = 1 << 17
"""Checkpoints store a checksum that depends on this number, so it must not change."""


class SavedCursor(NamedTuple):
    """A checkpoint's folder, with the cursor and the status of its last commit."""

    folder: Path
    saved: dict[str, Any] | None
    """The result of `Cursor.to_json`, or None before the first commit."""
    status: str | None


def resume(
    source: object,
    locations: Sequence[Location],
    needs: Needs,
    saved_cursor: SavedCursor,
    *,
    fixed: bool,
    growing: bool,
) -> Cursor:
    """Return a cursor at the saved position in a source. For `Files`, `locations` is their listing.

    `fixed` forbids the input to change, because the job looks ahead. `growing` says that later calls add input.
    """
    folder, saved, status = saved_cursor
    kind = "files" if isinstance(source, Files) else "a topic" if isinstance(source, Kafka) else "a table"
    if saved is not None:
        was = "files" if "files" in saved else "a topic" if "topic" in saved else "a table"
        if kind != was:
            raise InputError(f"The checkpoint in {folder} was made from {was}. Give the same source, or {AFRESH}.")
    if is_followed(source) and status == "finished":
        raise StateError(f"The run in {folder} has finished, and its windows are closed. To follow its log, {AFRESH}.")
    if isinstance(source, Kafka):
        from engine._sources.kafka.cursor import KafkaCursor  # Other jobs need not wait for these imports.

        return KafkaCursor(source, needs, folder, saved, status=status, fixed=fixed, growing=growing)
    if isinstance(source, Files):
        if source.follow:
            return FollowedFiles(source, needs, folder, saved, status)
        if all(location.filesystem is not None for location in locations):
            return FileCursor(source, locations, needs, folder, saved, status=status, fixed=fixed, growing=growing)
    elif growing:
        raise JobError(
            "finish=False goes on with new files, and this source is not files. "
            "Save each increment as a file, or use job.start() and stream.snapshot()."
        )
    elif isinstance(opened := open_source(source, needs), TableSource):
        return _MemoryCursor(opened, saved)
    raise JobError(
        "A checkpoint resumes by reading the source again, and this source can be read only once. "
        "Save it to files, or use job.start() and stream.snapshot()."
    )


class _MemoryCursor(Cursor):
    """A cursor in a table in memory. The run's row count is the position, so it saves only the table's checksum."""

    def __init__(self, source: TableSource, saved: dict[str, Any] | None) -> None:
        self.source, self._identity = source, {"rows": source.size, "crc32": _checksum(source.table)}
        if saved not in (None, self._identity) and not _matches_in_format_2(source, saved):
            raise InputError(f"The table has changed since the checkpoint read it. Give the same table, or {AFRESH}.")

    def to_json(self) -> dict[str, Any]:
        return self._identity


def _matches_in_format_2(source: TableSource, saved: dict[str, Any] | None) -> bool:
    with suppress(pa.ArrowException):
        return saved == {"rows": source.size, "crc32": _checksum(source.table, decoded_as_in_format_2)}
    return False


def _checksum(table: pa.Table, decode: Callable[[Array], Array] = plain) -> int:
    """Return a CRC of the table's values that does not depend on their chunks or their encoding."""
    checksum = 0
    for column in table.columns:
        for start in range(0, len(column), _CHECKSUM_ROWS):
            values = pa.concat_arrays([decode(chunk) for chunk in column[start : start + _CHECKSUM_ROWS].chunks])
            if values.null_count:  # The bytes under a null are arbitrary.
                checksum = zlib.crc32(values.is_valid().cast(pa.uint8()).buffers()[1][: len(values)], checksum)  # type: ignore[index]
                values = values.drop_null()
            checksum = zlib.crc32(pa.record_batch([values], [""]).serialize(), checksum)
    return checksum
