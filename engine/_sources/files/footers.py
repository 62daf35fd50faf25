"""Reads the footer of a Parquet file, which all the pieces of that file share."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow.parquet as pq

from engine._errors import InputError
from engine._kernels.parquet.footer import Footer
from engine._sources.files.random_access import RandomAccess
from engine._sources.locations import Location

CURE = "Check that it is a whole Parquet file: one that is cut short, or still being written, has no footer."
_LOCAL_TAIL, _REMOTE_TAIL = 4 << 10, 64 << 10
"""The bytes that the first read takes from a file's end, which usually hold the whole footer."""


def open_with_pyarrow(file: RandomAccess, int96_unit: str = "us", **options: Any) -> pq.ParquetReader:
    reader = pq.ParquetReader()
    # Pre-buffering keeps every byte that was read. INT96 in nanoseconds wraps after the year 2262.
    options |= {"arrow_extensions_enabled": True, "page_checksum_verification": True}
    reader.open(file.for_pyarrow(), pre_buffer=False, coerce_int96_timestamp_unit=int96_unit, **options)
    return reader


def read_footer(file: RandomAccess) -> Footer:
    """Raises OSError unless the file ends as Parquet does: with a footer, its length and four magic bytes."""
    size = file.size()
    wanted = min(size, _LOCAL_TAIL if file.location.is_local else _REMOTE_TAIL)
    tail = file.read_at(wanted, size - wanted)
    if tail.endswith(b"PARE"):
        raise OSError("Its footer is encrypted")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(b"PAR1") or length > size:
        raise OSError("It does not end in a Parquet footer")
    return Footer((tail if length <= len(tail) else file.read_at(length, size - length))[-length:-8], size)


@dataclass
class SharedFooter:
    """A file's footer. It is parsed on first use, and pickled unparsed."""

    location: Location
    group_rows: list[int]
    """The row count of each row group when the source was opened, by which a changed file is detected."""
    _footer: Footer | None = field(default=None, repr=False)
    _metadata: pq.FileMetaData | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_footer, (self.location, self.group_rows)

    def parsed(self, file: RandomAccess) -> Footer:
        if self._footer is None:
            footer = read_footer(file)
            if footer.group_rows != self.group_rows:
                raise InputError(f"{self.location.name} changed while the log was read. Run again once it is whole.")
            self._footer = footer
        return self._footer

    def metadata(self, file: RandomAccess) -> pq.FileMetaData:
        """Return the footer as pyarrow parses it, which takes far longer."""
        if self._metadata is None:
            self._metadata = open_with_pyarrow(file).metadata
        return self._metadata


_latest_footer: list[SharedFooter] = []


def _unpickle_footer(location: Location, group_rows: list[int]) -> SharedFooter:
    """Reuse this process's last footer if it is of the same file, as parsing can take longer than a piece."""
    for known in _latest_footer[:]:
        if (known.location, known.group_rows) == (location, group_rows) and location.modified_ns is not None:
            return known
    _latest_footer[:] = [footer := SharedFooter(location, group_rows)]
    return footer
