"""Reads Arrow IPC files and streams."""

from collections.abc import Iterator

import pyarrow as pa

from engine._arrow.columns import column_names
from engine._arrow.rows import row_bytes
from engine._sources.contract import Needs, Piece
from engine._sources.locations import Location, reading
from engine._sources.memory import BatchPiece, resized
from engine._sources.schemas import needed_paths

_CURE = "Check that it is a whole Arrow IPC file."


def _open(file: pa.NativeFile, columns: list[int] | None) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if has_footer:
        reader = pa.ipc.open_file(file, options=options)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file, options=options)
    return stream.schema, iter(stream)


class IpcFile:
    """An `OpenFile` in Arrow's IPC format."""

    advice = ""

    def __init__(self, location: Location, needs: Needs) -> None:
        self.location = location
        with reading(location.name, _CURE), location.open() as file:
            whole, _ = _open(file, None)
        self.names = list(column_names(whole))
        self._columns = sorted({path[0] for path in needed_paths(whole, needs)})
        self.schema = pa.schema([whole.field(index) for index in self._columns])

    def pieces(self) -> Iterator[Piece]:
        with reading(self.location.name, _CURE), self.location.unchanged() as file:
            left = self.location.size
            for batch in resized(map(_validated, _open(file, self._columns)[1])):
                size = min(left, row_bytes(batch) * batch.num_rows)
                left -= size
                yield BatchPiece(batch, size, self.location.name)


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    # The file's offsets and codes reach the kernels as they are, so a damaged one must stop here.
    batch.validate(full=True)
    return batch
