"""Has pyarrow read the Parquet columns that the page reader does not, in batches of a bounded size."""

from collections.abc import Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from engine._arrow.rows import row_bytes
from engine._sources.contract import rows_that_fit
from engine._sources.files.flat_columns import LOCAL_BUFFER, REMOTE_BUFFER, SAMPLE_ROWS, is_dictionary_coded
from engine._sources.files.footers import SharedFooter, open_with_pyarrow
from engine._sources.files.projection import Projection

_LONG_VALUE = 64
"""Writers leave out bounds that are long, or cut them to this length."""


class PyarrowBatches:
    """Reads some row groups of an open file."""

    def __init__(self, footer: SharedFooter, file: pa.NativeFile, groups: list[int], projection: Projection) -> None:
        self._file, self._metadata, self._groups, self._projection = file, footer.metadata(file), groups, projection
        self._buffer = LOCAL_BUFFER if footer.location.is_local else REMOTE_BUFFER
        # Reading any other column as a dictionary is far slower.
        self._coded = [leaf for leaf in projection.labels if all(self._is_coded(group, leaf) for group in groups)]
        self._rows = rows_that_fit(max(map(self._row_bytes, groups)), projection.batch_rows)

    def read(self, leaves: list[int], int96_unit: str = "us") -> Iterator[pa.RecordBatch]:
        options = {"metadata": self._metadata, "read_dictionary": self._coded or None, "buffer_size": self._buffer}
        parquet = open_with_pyarrow(self._file, int96_unit, **options)
        for groups in [[group] for group in self._groups] if self._projection.nests_dictionaries else [self._groups]:
            yield from parquet.iter_batches(self._rows, groups, leaves, use_threads=False)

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
            coded = [leaf for leaf in doubtful if chunks[leaf].has_dictionary_page] or None
            options = {"metadata": self._metadata, "read_dictionary": coded, "buffer_size": LOCAL_BUFFER}
            parquet = open_with_pyarrow(self._file, "us", **options)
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
