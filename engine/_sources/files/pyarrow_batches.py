"""Has pyarrow read the Parquet columns that the page reader does not, in batches of a bounded size."""

from collections.abc import Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from engine._arrow.rows import row_bytes
from engine._sources.contract import rows_that_fit
from engine._sources.files.flat_columns import SAMPLE_ROWS, is_dictionary_coded
from engine._sources.files.footers import SharedFooter, open_with_pyarrow
from engine._sources.files.projection import Projection
from engine._sources.files.random_access import RandomAccess

_SAMPLE_BUFFER = 64 << 10
_LONG_VALUE = 64
"""Writers leave out bounds that are long, or cut them to this length."""


class PyarrowBatches:
    """Reads some row groups of an open file."""

    def __init__(self, footer: SharedFooter, file: RandomAccess, groups: list[int], projection: Projection) -> None:
        file.for_pyarrow()  # This must come before any kernel gets the file's descriptor.
        self._file, self._metadata, self._groups, self._projection = file, footer.metadata(file), groups, projection
        # Reading any other column as a dictionary is far slower.
        self._coded = [leaf for leaf in projection.labels if all(self._is_coded(group, leaf) for group in groups)]
        self._rows = rows_that_fit(max(map(self._row_bytes, groups)), projection.batch_rows)

    def read(self, leaves: list[int], int96_unit: str = "us") -> Iterator[pa.RecordBatch]:
        parquet = self._open(self._coded, self._file.buffer_size, int96_unit)
        for groups in [[group] for group in self._groups] if self._projection.nests_dictionaries else [self._groups]:
            yield from parquet.iter_batches(self._rows, groups, leaves, use_threads=False)

    def _open(self, coded: list[int], buffer_size: int, int96_unit: str = "us") -> pq.ParquetReader:
        return open_with_pyarrow(
            self._file, int96_unit, metadata=self._metadata, read_dictionary=coded or None, buffer_size=buffer_size
        )

    def _is_coded(self, group: int, leaf: int) -> bool:
        chunk = self._metadata.row_group(group).column(leaf)
        has_dictionary = any("DICTIONARY" in encoding for encoding in chunk.encodings)
        return is_dictionary_coded(has_dictionary, chunk.total_uncompressed_size, chunk.num_values)

    def _row_bytes(self, number: int) -> float:
        """Estimate the size of a row group's rows. Omitted columns count too, so that every reading is cut alike."""
        group = self._metadata.row_group(number)
        chunks = {leaf: group.column(leaf) for leaf in self._projection.roots}
        width = sum(map(_least_decoded_bytes, chunks.values())) / group.num_rows
        if doubtful := [leaf for leaf, chunk in chunks.items() if _may_expand(chunk, leaf in self._coded)]:
            # Reading a few rows loads the whole dictionary, which shows the length of its values.
            parquet = self._open([leaf for leaf in doubtful if chunks[leaf].has_dictionary_page], _SAMPLE_BUFFER)
            sample = parquet.iter_batches(SAMPLE_ROWS, [number], doubtful, use_threads=False)
            width += sum(map(row_bytes, islice(sample, 1)))
        return width


def _least_decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return max(chunk.total_uncompressed_size, 4 * chunk.num_values)


def _may_expand(chunk: pq.ColumnChunkMetaData, stays_coded: bool) -> bool:
    """Whether a column chunk's values may be far larger once decoded than they are in the file."""
    if "BYTE_ARRAY" not in chunk.physical_type or not (
        chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings
    ):
        return False
    bounds = chunk.statistics
    if bounds is None or not bounds.has_min_max or max(len(bounds.min_raw), len(bounds.max_raw)) >= _LONG_VALUE:  # type: ignore[arg-type]
        return True
    return not stays_coded and chunk.total_uncompressed_size < 16 * chunk.num_values
