"""The interfaces between sources and the rest of the engine: `Needs`, `Source`, `Piece`, `Chunk` and `Cursor`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from itertools import pairwise
from time import monotonic_ns
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, nulls_of
from engine._arrow.bad_cells import BadCells
from engine._arrow.columns import missing_column, search_fields
from engine._arrow.rows import empty_batch, join_batches, take_rows
from engine._arrow.types import Array
from engine._errors import InputError
from engine._sources.time_order import TimeOrder
from engine._spec.places import Place
from engine._spec.relevance import Relevance
from engine._spec.sieve import Sieve

BATCH_ROWS = 1 << 17
BATCH_BYTES = 8 << 20
BYTES_PER_ROW = 32
"""The assumed size of a row in a part of a file that has not been read."""


def rows_that_fit(row_bytes: float, most: int) -> int:
    """Return how many rows of this size fit in BATCH_BYTES, from 1 to `most`."""
    return max(min(int(BATCH_BYTES / max(row_bytes, 1)), most), 1)


def scale_of(batch_rows: int) -> int:
    """Return how many times the usual rows, and so the usual bytes, a batch may have under `Needs.batch_rows`."""
    return max(batch_rows // Needs.batch_rows, 1)


@dataclass(frozen=True)
class Needs:
    """The columns that a job reads from its source, with hints on how it uses them."""

    columns: tuple[str, ...]
    """The input columns that the job names. Each is looked up as a whole name first, then as a path into structs."""
    everything: bool = False
    """Whether all other columns must be read too."""
    labels: frozenset[str] = frozenset()
    """Key, partition and distinct columns. In these, `007` differs from `7`, and dictionary encoding is kept."""
    times: frozenset[str] = frozenset()
    """Time columns, which text formats leave unparsed."""
    numbers: frozenset[str] = frozenset()
    """Columns that the job does arithmetic on."""
    ranked: frozenset[str] = frozenset()
    """Columns that the job orders or adds. Text allows that too, but would put 9 after 10."""
    paired: frozenset[str] = frozenset()
    """The `ranked` columns that are compared or combined with another column."""
    worded: frozenset[str] = frozenset()
    """Columns that the job compares with text."""
    threads: int = 1
    side_by_side: bool = False
    """Whether all files are read at once, so that a batch of each may be in memory."""
    batch_rows: int = 2 * BATCH_ROWS
    """The most rows of a file to decode at a time. See also `scale_of`."""
    schema: pa.Schema | None = None
    """The types of the earlier rows of this input. New rows start from these types, and may widen them."""
    sieve: Sieve | None = None
    """A test of column bounds, by which a source may skip rows that the job's filter would drop."""
    relevance: Relevance | None = None
    """A filter for type inference: rows that it rules out do not affect the type of a text column."""
    valued: frozenset[str] | None = None
    """The columns whose values the job uses, or None for all. The others are carried as they came."""
    as_in_format_2: bool = False
    """Whether the run began in format 2, which parsed carried numbers in any spelling and kept text as text."""
    fallbacks: Mapping[str, "Needs"] = field(default_factory=dict)
    """Maps each of `columns` that the input may lack to what the job needs if it does."""
    optional: frozenset[str] = frozenset()
    """The `columns` that the job can do without."""
    places: Mapping[str, Place] = field(default_factory=dict)
    """The position of each column's name in the job's expressions, for error messages."""
    awaited: frozenset[str] = frozenset()
    """The `columns` that read as null, without an error, while a growing input still lacks them."""
    is_growing: bool = False
    """Whether later calls will bring more rows."""
    time_order: TimeOrder | None = None
    """The time column, if the order of rows can make some late. A table merges its overlapping files by it."""

    @property
    def required(self) -> list[str]:
        return [name for name in self.columns if name not in self.optional]

    def given(self, has: Callable[[str], object]) -> "Needs":
        """Resolve `fallbacks` for an input whose columns `has` reports. If `schema` is set, it overrides `has`."""
        if not self.fallbacks:
            return self
        if (schema := self.schema) is not None:
            has = partial(search_fields, schema)
        chosen = [self, *(each for name, each in self.fallbacks.items() if not has(name))]
        columns = tuple(dict.fromkeys(name for each in chosen for name in each.columns))
        hints: Any = {use: frozenset().union(*(getattr(each, use) for each in chosen)) for use in HINTS}
        optional = frozenset(columns).difference(*(each.required for each in chosen))
        places = {name: place for each in reversed(chosen) for name, place in each.places.items()}
        valued = None if self.valued is None else self.valued.union(*(each.columns for each in chosen[1:]))
        needs = replace(self, columns=columns, fallbacks={}, optional=optional, places=places, valued=valued, **hints)
        return needs if schema is None else needs.without(name for name in optional if not has(name))

    def without(self, names: Iterable[str]) -> "Needs":
        gone = frozenset(names)
        hints: Any = {use: getattr(self, use) - gone for use in (*HINTS, "optional")}
        return replace(self, columns=tuple(name for name in self.columns if name not in gone), **hints)

    def missing(self, name: str, choices: Iterable[str], where: str = "The input", cure: str = "") -> InputError:
        """Return the error for a missing column. If its whole expression resembles a column's name, blame that."""
        place, known = self.places.get(name), list(choices)
        if place is not None and any(near not in place.text for near in get_close_matches(place.text, known, 1, 0.8)):
            name, place = place.text, None
        return InputError(f"{missing_column(name, known, where)} {cure}".rstrip() + (place.pointer() if place else ""))


HINTS = ("labels", "times", "numbers", "ranked", "paired", "worded")
"""The fields of `Needs` that are sets of columns with a certain use."""


PARTITION, OFFSET = "_partition", "_offset"
"""The columns that hold a message's position in its topic."""
TOMBSTONE = "The message has no value."
"""The reason in `Chunk.broken` that marks a row as filtered instead of rejected."""


class SourceEvents(NamedTuple):
    """Changes in a source's partitions and idleness. They take effect before the rows of their chunk."""

    begun: Sequence[int] = ()
    """The new values of PARTITION."""
    ended: Sequence[int] = ()
    """The partitions that have no more rows."""
    waited: int | None = None
    """If the source has caught up, the nanoseconds for which it has been idle since the last report."""


@dataclass(slots=True)
class Chunk:
    """Consecutive rows of one piece."""

    batch: pa.RecordBatch
    file: str | None = None
    """The file of the first row."""
    broken: Mapping[int, str] = field(default_factory=dict)
    """Positions in `batch` of lines that could not be read, with the reason. Their columns are null."""
    files: Array | None = None
    """Each row's file, if the rows come from several."""
    numbers: Int64s | None = None
    """Each row's position in the input, where that is not the order of reading."""
    finished: int | None = None
    """The number of a partition that has no rows after these."""
    ends_file: bool = False
    """Whether these are known to be the last rows of their last file."""
    unread: pa.Schema | None = None
    """If the rows were counted but not decoded, the schema that they would have had. `batch` then has no columns."""
    bad_cells: Sequence[BadCells] = ()
    """Values that could not be parsed. They are null in `batch`, and matter only in rows that the job keeps."""
    news: SourceEvents | None = None
    """A chunk that has news is passed on even if it has no rows."""
    later_files: Sequence[tuple[int, str]] = ()
    """If the rows go on in further files, the position of each one's first row, with its name."""

    def file_at(self, position: int) -> tuple[int, str | None]:
        """Return the position at which a row's file begins in the chunk, with that file's name."""
        for start, name in reversed(self.later_files):
            if start <= position:
                return start, name
        return 0, self.file

    def by_file(self) -> list["Chunk"]:
        """Split the chunk into one for each of its files."""
        if not self.later_files:
            return [self]
        bounds = [0, *(position for position, _ in self.later_files), self.batch.num_rows]
        return [self.slice(start, stop) for start, stop in pairwise(bounds)]

    def slice(self, start: int, stop: int) -> "Chunk":
        to_the_end = stop >= self.batch.num_rows
        return Chunk(
            self.batch[start:stop],
            self.file_at(start)[1],
            {at - start: reason for at, reason in self.broken.items() if start <= at < stop},
            None if self.files is None else self.files[start:stop],
            None if self.numbers is None else self.numbers[start:stop],
            self.finished if to_the_end else None,
            self.ends_file if to_the_end else any(at == stop for at, _ in self.later_files),
            self.unread,
            [each._replace(texts=each.texts[start:stop]) for each in self.bad_cells],
            None if start else self.news,
            [(at - start, name) for at, name in self.later_files if start < at < stop],
        )

    def take(self, rows: Int64s) -> "Chunk":
        """Return the rows at these positions, with only their `file`, `broken` and `bad_cells`."""
        places = np.flatnonzero(np.isin(rows, list(self.broken))).tolist() if self.broken else []
        indices = int64_array(rows)
        return Chunk(
            take_rows(self.batch, indices),
            self.file,
            {place: self.broken[int(rows[place])] for place in places},
            bad_cells=[each._replace(texts=each.texts.take(indices)) for each in self.bad_cells],
        )

    @staticmethod
    def joined(parts: Sequence["Chunk"]) -> "Chunk":
        """Concatenate chunks, keeping only their `broken` and `bad_cells`."""
        broken, start = {}, 0
        texts: dict[tuple[str, str], list[Array]] = {}
        for number, part in enumerate(parts):
            broken.update({start + row: reason for row, reason in part.broken.items()})
            start += part.batch.num_rows
            for cells in part.bad_cells:
                if (kind := (cells.column, cells.why)) not in texts:
                    texts[kind] = [nulls_of(each.batch.num_rows, cells.texts.type) for each in parts]
                texts[kind][number] = cells.texts
        bad_cells = [BadCells(column, pa.concat_arrays(arrays), why) for (column, why), arrays in texts.items()]
        return Chunk(join_batches([part.batch for part in parts]), None, broken, bad_cells=bad_cells)

    def cut(self, most: int | None) -> list["Chunk"]:
        """Split the chunk into chunks of at most `most` rows, between files wherever that is possible.

        A checkpoint may follow any chunk, and a file with a bad row can be replaced only if no checkpoint has read it.
        """
        rows = self.batch.num_rows
        if most is None or rows <= most:
            return [self]
        file_ends, bounds = [*(at for at, _ in self.later_files), rows], [0]
        while (start := bounds[-1]) < rows:
            bounds.append(max((end for end in file_ends if start < end <= start + most), default=start + most))
        return [self.slice(start, stop) for start, stop in pairwise(bounds)]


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
    rows: int | None = None
    """The number of rows, where that is known without reading them."""
    size: int = 0
    """This piece's share of `Source.size`."""
    held: int = 0
    """The bytes of input data that the piece holds in memory."""
    excluded: bool = False
    """Whether `Needs.sieve` rules out all its rows, so that they need only be counted."""

    @property
    def likely_rows(self) -> int:
        return self.held // BYTES_PER_ROW + 1 if self.rows is None else self.rows

    def stand_for(self, other: "Piece") -> None:
        """Copy the file, the sizes and `excluded` from a piece that this one wraps or replaces."""
        self.file, self.rows, self.size, self.held = other.file, other.rows, other.size, other.held
        self.excluded = other.excluded

    def without(self, columns: frozenset[str], *, sifted: bool = False) -> "Piece":
        """Return a piece that need not decode these columns. With `sifted`, an excluded piece may decode none."""
        return self

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """Yield the rows in order, in chunks sized by `rows_that_fit`, using only the calling thread."""

    def drop_head(self, rows: int) -> int:
        """Drop as many of the first `rows` as can be skipped without decoding, and return their number."""
        return 0


class Altered(Piece):
    """A piece whose chunks pass through a function."""

    def __init__(self, piece: Piece, alter: Callable[[Iterator[Chunk]], Iterator[Chunk]]) -> None:
        self.stand_for(piece)
        self._piece, self._alter = piece, alter

    def without(self, columns: frozenset[str], *, sifted: bool = False) -> Piece:
        return Altered(self._piece.without(columns, sifted=sifted), self._alter)

    def chunks(self) -> Iterator[Chunk]:
        return self._alter(self._piece.chunks())


class Begun(Piece):
    """A piece that wraps existing chunks or a running iterator of them, and so may be readable only once."""

    def __init__(self, chunks: Iterable[Chunk], like: Piece | None = None) -> None:
        if like is not None:
            self.stand_for(like)
        self._chunks = chunks

    def chunks(self) -> Iterator[Chunk]:
        return iter(self._chunks)


def piece_of_news(schema: pa.Schema, news: SourceEvents) -> Piece:
    return Begun([Chunk(empty_batch(schema), news=news)])


class Waiting:
    """Measures how long a source stays idle. This is the only way in which the wall clock affects results."""

    def __init__(self) -> None:
        self._since: int | None = None

    def goes_on(self) -> int:
        """Return the nanoseconds since the last call, or 0 for the first call and the first after `interrupt`."""
        before, self._since = self._since, monotonic_ns()
        return 0 if before is None else self._since - before

    def interrupt(self) -> None:
        self._since = None


class Source(ABC):
    """An opened input, which yields its rows as pieces."""

    schema: pa.Schema | None
    """The logical schema of the first chunks, or None when there are no batches.

    A later chunk may have wider types or more columns, and any chunk may dictionary-encode a column.
    """
    rereadable: bool = False
    files: Sequence[FileMark] = ()
    """The files in reading order, or none if the source is not files."""
    size: int | None = None
    """The total size, in any unit, for showing progress."""
    guesses_types: bool = False
    """Whether some of the input is text, whose column types are inferred from the values."""
    declared_text: frozenset[str] = frozenset()
    """Columns that the user has said are text, whatever they look like."""
    waits: bool = False
    """Whether `pieces` can block indefinitely. It then runs on the caller's thread, which Ctrl-C can reach."""
    partitions: Array | None = None
    """The values of PARTITION that are known from the start."""

    @property
    def lag(self) -> Mapping[int, int]:
        """For each partition, the number of messages that the latest reading has not yet delivered."""
        return {}

    def widen(self, schema: pa.Schema) -> None:
        """Read all later rows in at least these types, which must hold those of `self.schema`."""
        self.schema = schema

    @abstractmethod
    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        """Yield the pieces lazily and in order. With `files`, yield only the pieces of those paths."""

    def joined_pieces(self) -> Iterator[Piece]:
        """Yield the same rows as `pieces`, in pieces that may span files and that need not be picklable."""
        return self.pieces()


class Cursor(ABC):
    """A checkpoint's position in a source. It is saved as JSON, from which `resume` restores it."""

    source: Source
    """The source whose rows, after the first `rows_to_skip`, are those that follow the checkpoint."""
    has_more: bool = False
    """Whether the source has rows that no earlier call has consumed."""
    has_decided: bool = False
    """Whether it has made a choice that a retry must repeat, such as where the log ends."""

    @property
    def has_moved(self) -> bool:
        """Whether it has moved since the last `to_json`, as a topic's can without any row being taken."""
        return False

    def rows_to_skip(self, rows_taken: int) -> int:
        """Return how many rows of `source` are among the `rows_taken` by earlier calls. Call it before `advance`."""
        return rows_taken

    def advance(self, file: str, rows: int, ends_file: bool = False) -> None:  # noqa: B027
        """Record that the next `rows` rows of `file` were consumed."""

    def take(self, chunk: Chunk) -> None:
        """Record that a chunk was consumed."""
        for part in chunk.by_file():
            if part.file is not None:
                self.advance(part.file, part.batch.num_rows, part.ends_file)

    def reach_end(self) -> None:  # noqa: B027
        """Record that all rows were consumed."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...
