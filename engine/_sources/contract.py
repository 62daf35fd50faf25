"""What every source of rows looks like to the rest of the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

BATCH_ROWS = 1 << 17


@dataclass(frozen=True)
class Needs:
    """What a job asks of its source."""

    columns: tuple[str, ...]
    """Input columns that the job names. Each is tried whole, then as a path into structs."""
    everything: bool = False
    """Read the other columns too."""
    labels: frozenset[str] = frozenset()
    """Keys, partitions and distinct values: `007` must stay apart from `7`, and dictionaries are welcome."""
    times: frozenset[str] = frozenset()
    """Columns of instants, which text formats hand over unparsed."""
    numbers: frozenset[str] = frozenset()
    """Columns that the job does arithmetic on."""
    ranked: frozenset[str] = frozenset()
    """Columns whose least or greatest value is wanted: as text, 9 would beat 10."""
    threads: int = 1
    side_by_side: bool = False
    """A batch of every file may be in memory at once."""
    batch_rows: int = BATCH_ROWS
    """About how much of a file to decode at a time."""
    schema: pa.Schema | None = None
    """The types that earlier files of the same log have settled, to which these files are held."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one piece."""

    batch: pa.RecordBatch
    file: str | None = None
    broken: Mapping[int, str] = field(default_factory=dict)
    """Positions in `batch` of lines that could not be read, with the reason. Their columns are null."""


@dataclass(frozen=True)
class FileMark:
    """Identifies a file's contents well enough to notice that they changed."""

    path: str
    size: int
    modified_ns: int | None


class Piece(ABC):
    """A run of rows that any thread can read apart from the others, such as a Parquet row group.

    Pieces of files are picklable, and give the same chunks on every reading.
    """

    file: str | None = None
    index: int = 0
    """The position among the pieces of the same file."""
    rows: int | None = None
    """The number of rows, where that is known without reading them."""
    size: int = 0
    """This piece's share of `Source.size`."""
    held: int = 0
    """The bytes of the log that it carries with it."""

    def without(self, columns: frozenset[str]) -> "Piece":
        """The same rows, for a reader that has no use for these columns."""
        return self

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """The rows in order, at most twice `BATCH_ROWS` at a time, on the calling thread alone."""

    def drop_head(self, rows: int) -> int:
        """Leave out as many of the first `rows` as can be passed over unread, and give their number."""
        return 0


class Source(ABC):
    """An opened log."""

    schema: pa.Schema | None
    """The logical schema of every chunk; a chunk may dictionary-encode any column. None when there are no batches."""
    rereadable: bool = False
    files: Sequence[FileMark] = ()
    """In reading order. Empty for sources that are not files."""
    size: int | None = None
    """The whole, in any unit, for showing progress."""

    @abstractmethod
    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        """The pieces in order, lazily; with `files`, only the pieces of those paths."""
