"""Keeps a run that follows its log from writing a file for every commit.

Merging small files later would show their rows twice, or not at all, to a reader that lists the folder meanwhile. So
a commit appends to a table's last file while that has room: a copy with the old rows and the new replaces it at once.
The room is padding before the footer, so a file keeps its size. Polars finds the footer by the size in the listing.
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from engine._write.parts import PartFile
from engine._write.tables import ParquetWriter, staged_path

LEAST_BYTES, MOST_BYTES, MOST_ROWS = 32 << 10, 2 << 20, 1 << 17
"""Every commit writes the file again, so its size bounds the cost of a commit."""
_MOST_DECODED_BYTES, _BATCH_ROWS = 16 << 20, 1 << 13


class Appender:
    """Appends to the last file of one table. A method that returns another staged file removes the one it was given."""

    def __init__(self) -> None:
        self.name: str | None = None
        """The file to which the next commit may append, within the output folder."""
        self._size = LEAST_BYTES
        """The size of the next file. It doubles whenever a file fills up, so that sparse output wastes little."""

    def opened(self, name: str, staged: Path) -> Path:
        """Make a new file the one to append to, if it is small. Return the file to publish."""
        size = max(self._size, 4 * staged.stat().st_size)
        self.name = name if size <= MOST_BYTES else None
        return staged if self.name is None else _padded(staged, size)

    def appended(self, published: Path, staged: Path) -> Path | None:
        """Return a file with the rows of both, or None if they do not fit, their columns differ or one is gone."""
        try:
            size = published.stat().st_size
            if staged.stat().st_size > size or (both := _joined(published, staged)) is None:
                return None
        except FileNotFoundError:
            return None
        if both.stat().st_size > size:
            both.unlink()
            self._size = min(2 * max(size, self._size), MOST_BYTES)
            return None
        staged.unlink()
        return _padded(both, size)


def _joined(first: Path, second: Path) -> Path | None:
    old, new = PartFile.read(first), PartFile.read(second)
    has_same_columns = (old.stored, old.original, old.moved) == (new.stored, new.original, new.moved)
    if old.rows + new.rows > MOST_ROWS or not has_same_columns:
        return None
    batches, nbytes = [], 0
    for path in (first, second):
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow  # This has the metadata of a file that was converted.
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                batches.append(batch)
                if (nbytes := nbytes + batch.nbytes) > _MOST_DECODED_BYTES:
                    return None
    with ParquetWriter(both := staged_path(second.parent), schema) as writer:
        writer.write_table(pa.Table.from_batches(batches, schema))
    return both


def _padded(staged: Path, size: int) -> Path:
    """Move a file's footer back, which leaves it valid: all offsets in Parquet count from the start."""
    content = staged.read_bytes()
    footer_bytes = int.from_bytes(content[-8:-4], "little") + 8
    with (padded := staged_path(staged.parent)).open("wb") as file:
        file.write(content[:-footer_bytes])
        file.seek(size - footer_bytes)
        file.write(content[-footer_bytes:])
    staged.unlink()
    return padded
