"""What every source of rows looks like to the rest of the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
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
"""A guess, for a part of a file that has not been read."""


def rows_that_fit(row_bytes: float, most: int) -> int:
    """How many rows of this size make a batch."""
    return max(min(int(BATCH_BYTES / max(row_bytes, 1)), most), 1)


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
    """Columns whose values are put in order, or added, which text allows too. As text, 9 would beat 10."""
    paired: frozenset[str] = frozenset()
    """Those of `ranked` that meet another column."""
    worded: frozenset[str] = frozenset()
    """Columns that the job compares with text."""
    threads: int = 1
    side_by_side: bool = False
    """A batch of every file may be in memory at once."""
    batch_rows: int = 2 * BATCH_ROWS
    """The most rows of a file to decode at a time."""
    schema: pa.Schema | None = None
    """The types that earlier rows of the same log have had. These rows start from them, and may widen them."""
    sieve: Sieve | None = None
    """The job drops every row that it excludes."""
    relevance: Relevance | None = None
    """The rows that it rules out do not choose the type of a column of text."""
    valued: frozenset[str] | None = None
    """The columns whose values the job uses, or None for all. The others are carried as they came."""
    as_in_format_2: bool = False
    """The run began in format 2, and so goes on to read carried numbers in any spelling, and text as text."""
    fallbacks: Mapping[str, "Needs"] = field(default_factory=dict)
    """For those of `columns` that the log may lack: what the job needs in their stead."""
    optional: frozenset[str] = frozenset()
    """Those of `columns` that the job can do without."""
    places: Mapping[str, Place] = field(default_factory=dict)
    """Where in the job's texts columns are named."""
    awaited: frozenset[str] = frozenset()
    """Those of `columns` that are null, and no mistake, if the log lacks them so far and may still get them."""
    is_growing: bool = False
    """Whether later calls will bring more rows."""
    time_order: TimeOrder | None = None
    """Set if the order of rows can make some late. A table then merges its overlapping files by this column."""

    @property
    def required(self) -> list[str]:
        return [name for name in self.columns if name not in self.optional]

    def given(self, has: Callable[[str], object]) -> "Needs":
        """For a log that is known to have some columns. Where there is a `schema`, that has made the choice."""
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
        """A text that was read as an expression may have been meant for a name."""
        place, known = self.places.get(name), list(choices)
        if place is not None and any(near not in place.text for near in get_close_matches(place.text, known, 1, 0.8)):
            name, place = place.text, None
        return InputError(f"{missing_column(name, known, where)} {cure}".rstrip() + (place.pointer() if place else ""))


HINTS = ("labels", "times", "numbers", "ranked", "paired", "worded")


PARTITION, OFFSET = "_partition", "_offset"
"""The columns that say where a message stands in its topic."""
TOMBSTONE = "The message has no value."
"""The reason in `Chunk.broken` for a row that is filtered, and is no fault."""


class News(NamedTuple):
    """What a source has learned besides rows. It takes effect before the rows of its chunk."""

    begun: Sequence[int] = ()
    """Values of PARTITION that are new."""
    ended: Sequence[int] = ()
    """Those that have no more rows."""
    waited: int | None = None
    """The source has caught up, and has been so for this many more nanoseconds."""
    passed: Mapping[int, int] = {}
    """By partition, an offset before which all has been given."""


@dataclass(slots=True)
class Chunk:
    """Consecutive rows of one piece."""

    batch: pa.RecordBatch
    file: str | None = None
    broken: Mapping[int, str] = field(default_factory=dict)
    """Positions in `batch` of lines that could not be read, with the reason. Their columns are null."""
    # For rows that are not in the order of one file:
    files: Array | None = None
    numbers: Int64s | None = None
    """Each row's position in the input, where that is not the order of reading."""
    finished: int | None = None
    """The number of a partition that has no rows after these."""
    ends_file: bool = False
    """These are known to be the last rows of `file`."""
    unread: pa.Schema | None = None
    """For rows that were only counted: the columns that they would have had. `batch` gives their number alone."""
    bad_cells: Sequence[BadCells] = ()
    """They are null in `batch`, and matter only in rows that the job keeps."""
    news: News | None = None
    """A chunk that has some is passed on even if it has no rows."""

    def slice(self, start: int, stop: int) -> "Chunk":
        to_the_end = stop >= self.batch.num_rows
        return Chunk(
            self.batch[start:stop],
            self.file,
            {at - start: reason for at, reason in self.broken.items() if start <= at < stop},
            None if self.files is None else self.files[start:stop],
            None if self.numbers is None else self.numbers[start:stop],
            self.finished if to_the_end else None,
            self.ends_file and to_the_end,
            self.unread,
            [each._replace(texts=each.texts[start:stop]) for each in self.bad_cells],
            None if start else self.news,
        )

    def take(self, rows: Int64s) -> "Chunk":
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
        """Their rows end to end, of no file."""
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
        rows = self.batch.num_rows
        return [self] if most is None or rows <= most else [self.slice(at, at + most) for at in range(0, rows, most)]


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
    """The bytes of the log that it carries with it."""
    excluded: bool = False
    """None of its rows passes `Needs.sieve`, so to count them is enough."""

    @property
    def likely_rows(self) -> int:
        return self.held // BYTES_PER_ROW + 1 if self.rows is None else self.rows

    def stand_for(self, other: "Piece") -> None:
        self.file, self.rows, self.size, self.held = other.file, other.rows, other.size, other.held
        self.excluded = other.excluded

    def without(self, columns: frozenset[str], *, sifted: bool = False) -> "Piece":
        """The same rows, for a reader that has no use for these columns nor, if `sifted`, for an excluded piece."""
        return self

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """The rows in order, in batches of about `rows_that_fit`, on the calling thread alone."""

    def drop_head(self, rows: int) -> int:
        """Leave out as many of the first `rows` as can be passed over unread, and give their number."""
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
    """A piece whose chunks are at hand or under way, such as one whose first has been read to plan from."""

    def __init__(self, chunks: Iterable[Chunk], like: Piece | None = None) -> None:
        if like is not None:
            self.stand_for(like)
        self._chunks = chunks

    def chunks(self) -> Iterator[Chunk]:
        return iter(self._chunks)


def piece_of_news(schema: pa.Schema, news: News) -> Piece:
    return Begun([Chunk(empty_batch(schema), news=news)])


class Waiting:
    """Measures how long a source stays caught up. Nothing else in a run reads the wall clock into its results."""

    def __init__(self) -> None:
        self._since: int | None = None

    def goes_on(self) -> int:
        """The nanoseconds since the last call, unless it was interrupted."""
        before, self._since = self._since, monotonic_ns()
        return 0 if before is None else self._since - before

    def interrupt(self) -> None:
        self._since = None


class Source(ABC):
    """An opened log."""

    schema: pa.Schema | None
    """The logical schema of the first chunks, or None when there are no batches.

    A later chunk may have wider types or more columns, and any chunk may dictionary-encode a column.
    """
    rereadable: bool = False
    files: Sequence[FileMark] = ()
    """In reading order. Empty for sources that are not files."""
    size: int | None = None
    """The whole, in any unit, for showing progress."""
    guesses_types: bool = False
    """Some of it is text, whose columns are numbers or not by the look of their values."""
    declared_text: frozenset[str] = frozenset()
    """Columns that the user has said are text, whatever they look like."""
    waits: bool = False
    """Listing its pieces may take any time, so that is left to the caller's thread, which Ctrl-C can reach."""
    partitions: Array | None = None
    """The values of PARTITION that are known from the start."""

    @property
    def lag(self) -> Mapping[int, int]:
        """By partition, the messages that the latest reading has yet to give."""
        return {}

    def widen(self, schema: pa.Schema) -> None:
        """Read the rows that are yet to come in at least these types, which hold those of `self.schema`."""
        self.schema = schema

    @abstractmethod
    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        """The pieces in order, lazily; with `files`, only the pieces of those paths."""


class Cursor(ABC):
    """Where a checkpoint stands in its source. It is saved as JSON, from which `resume` goes back there."""

    source: Source
    """The log from the last checkpoint on, once its first `rows_to_skip` are left out."""
    has_more: bool = False
    """Whether the source has rows that no earlier call knew of or took."""

    has_decided: bool = False
    """Whether it has made a choice that a retry must repeat, such as where the log ends."""

    def rows_to_skip(self, rows_taken: int) -> int:
        """Given the rows of all earlier calls. Ask before `advance`."""
        return rows_taken

    def advance(self, file: str, rows: int, ends_file: bool = False) -> None:  # noqa: B027
        """The next rows were taken."""

    def take(self, chunk: Chunk) -> None:
        """The same, for a reader that has the rows at hand."""
        if chunk.file is not None:
            self.advance(chunk.file, chunk.batch.num_rows, chunk.ends_file)

    def reach_end(self) -> None:  # noqa: B027
        """All the rows were taken."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...
