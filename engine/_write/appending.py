"""Keeps a run that follows its log from writing a file for every commit.

Merging small files later would show their rows twice, or not at all, to a reader that lists the folder meanwhile. So
a commit appends to a table's last file while that is small: a copy with the old rows and the new replaces it at once.
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from engine._write.parts import PartFile
from engine._write.tables import ParquetWriter, staged_path

MOST_BYTES, MOST_ROWS = 2 << 20, 1 << 17
"""Every commit writes the file again, so its size bounds the cost of a commit."""
_MOST_DECODED_BYTES, _BATCH_ROWS = 16 << 20, 1 << 13


def appended(published: Path, staged: Path) -> Path | None:
    """Stage a file with the rows of both, beside `staged`. Return None if it would be large or their columns differ."""
    if published.stat().st_size + staged.stat().st_size > MOST_BYTES:
        return None
    old, new = PartFile.read(published), PartFile.read(staged)
    if old.rows + new.rows > MOST_ROWS or (old.stored, old.original, old.moved) != (
        new.stored,
        new.original,
        new.moved,
    ):
        return None
    batches, nbytes = [], 0
    for path in (published, staged):
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow  # This has the metadata of a file that was converted.
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                batches.append(batch)
                if (nbytes := nbytes + batch.nbytes) > _MOST_DECODED_BYTES:
                    return None
    with ParquetWriter(both := staged_path(staged.parent), schema) as writer:
        writer.write_table(pa.Table.from_batches(batches, schema))
    return both
