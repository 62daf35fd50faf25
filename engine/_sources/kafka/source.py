"""A topic as a source, and where a checkpoint stands in it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import numbers_of, python_values, validity
from engine._arrow.rows import empty_batch, take_rows
from engine._arrow.types import is_text
from engine._errors import AFRESH, InputError, JobError, StateError, warn
from engine._sources.contract import (
    BATCH_BYTES,
    OFFSET,
    PARTITION,
    TOMBSTONE,
    Altered,
    Begun,
    Chunk,
    Cursor,
    Needs,
    News,
    Piece,
    Source,
)
from engine._sources.kafka.client import KEY, PATIENCE, TIMESTAMP, VALUE, Client, Extent, Unreachable
from engine._sources.kafka.decoding import Decoder, decoder_for, spread
from engine._sources.kafka.description import Bound, Kafka
from engine._sources.kafka.merging import joined
from engine._sources.kafka.reading import Mark, Reading
from engine._sources.schemas import conform
from engine._spec.quantities import Instant

_TYPES: list[pa.DataType] = [pa.int32(), pa.int64(), pa.timestamp("ms", "UTC"), pa.binary()]
ADDED = pa.schema(zip((PARTITION, OFFSET, TIMESTAMP, KEY), _TYPES, strict=True))
BATCH_MESSAGES, SAMPLE_MESSAGES = 1 << 16, 1 << 14


class Span(NamedTuple):
    """What a call reads."""

    marks: dict[int, Mark]
    ends: dict[int, int] | None


class _Messages(NamedTuple):
    batch: pa.RecordBatch
    news: News | None


def span_of(kafka: Kafka, marks: Mapping[int, Mark] | None = None) -> Span:
    """As the topic is now. With `marks`, a partition that they lack is new, and is read from its very start."""
    with closing(Client(kafka)) as client:
        try:
            extents = client.extents(PATIENCE)
            if marks is None:
                starts = {
                    number: Mark(at) for number, at in _offsets(client, kafka, kafka.start, extents, "start").items()
                }
            else:
                starts = dict.fromkeys(extents, Mark(0)) | dict(marks)
            ends = None if kafka.end is None else _offsets(client, kafka, kafka.end, extents, "end")
        except Unreachable as cause:
            raise client.no_answer(cause) from None
    return Span(starts, ends and {number: max(ends.get(number, 0), mark.offset) for number, mark in starts.items()})


def _offsets(client: Client, kafka: Kafka, bound: Bound, extents: Mapping[int, Extent], name: str) -> dict[int, int]:
    lows, highs = ({number: each[side] for number, each in extents.items()} for side in (0, 1))
    if isinstance(bound, str):
        return lows if bound == "earliest" else highs
    if isinstance(bound, Instant):
        millis = max(-(-bound.nanos // 10**6), 0)
        found = client.offsets_at(extents, millis)
        # -1 means that all are earlier, but some brokers keep no index of times. The last message tells which.
        doubtful = {number: max(lows[number], highs[number] - 1) for number in extents if found[number] < 0}
        unindexed = {number: lows[number] for number in _first_at(kafka, doubtful, highs, millis)}
        return (
            highs | {number: at for number, at in found.items() if at >= 0} | _first_at(kafka, unindexed, highs, millis)
        )
    for number, offset in bound.items():
        if number not in extents or offset > highs[number]:
            has = f"ends at offset {highs[number]:,}" if number in extents else "does not exist"
            raise InputError(f"{name} names offset {offset:,} of partition {number} of {kafka.topic!r}, which {has}.")
    return (lows if name == "start" else highs) | dict(bound)


def _first_at(kafka: Kafka, starts: Mapping[int, int], ends: Mapping[int, int], millis: int) -> dict[int, int]:
    """By reading the messages."""
    marks, found = {number: Mark(at) for number, at in starts.items() if at < ends[number]}, dict[int, int]()
    for messages in Reading(kafka, marks, ends, False) if marks else ():
        if not isinstance(messages, News):
            later = messages.filter(numbers_of(messages[TIMESTAMP], np.int64) >= millis)
            numbers, firsts = np.unique(numbers_of(later[PARTITION], np.int32), return_index=True)
            found = (
                dict(zip(numbers.tolist(), numbers_of(later[OFFSET], np.int64)[firsts].tolist(), strict=True)) | found
            )
    return found


def _batched(items: Iterable[pa.RecordBatch | News], *, is_prompt: bool, retires: bool) -> Iterator[_Messages]:
    """Unless it `is_prompt` with what it has, where batches end depends on the messages alone."""
    held, rows, nbytes, ended = list[pa.RecordBatch](), 0, 0, list[int]()

    def take(count: int) -> _Messages:
        nonlocal held, rows, nbytes, ended
        whole, news = joined(held), News(ended=sorted(ended)) if ended else None
        held, rows, ended = [whole[count:]], rows - count, []
        nbytes = _sizes(held[0]).sum()
        return _Messages(whole[:count], news)

    for item in items:
        if not isinstance(item, News):
            held.append(item)
            rows, nbytes = rows + len(item), nbytes + _sizes(item).sum()
            while rows >= BATCH_MESSAGES or nbytes >= BATCH_BYTES:
                held = [joined(held)]
                yield take(min(int(np.cumsum(_sizes(held[0])).searchsorted(BATCH_BYTES)) + 1, BATCH_MESSAGES, rows))
        elif item.ended and retires:
            yield from [take(rows)] if rows else ()
            ended += item.ended
        elif is_prompt and not item.ended:
            yield from [take(rows)] if rows else ()
            yield _Messages(joined([]), item)
    yield from [take(rows)] if rows else ()


def _sizes(messages: pa.RecordBatch) -> Any:
    return pc.binary_length(messages[VALUE]).fill_null(0).to_numpy()  # type: ignore[call-overload]


class KafkaSource(Source):
    waits = True

    def __init__(
        self, kafka: Kafka, needs: Needs, span: Span | None = None, *, growing: bool = False, is_prompt: bool = False
    ) -> None:
        """A topic that is `growing` has more to come after its end. See `_batched` for `is_prompt`."""
        self._kafka, self._span = kafka, span or span_of(kafka)
        self._decoder: Decoder | None = None
        self._batching = {"is_prompt": is_prompt or kafka.end is None, "retires": not growing}
        self._reading: Reading | None = None
        self._begun: Iterator[_Messages] | None = None
        marks, ends = self._span
        self.rereadable, self.partitions = ends is not None, pa.array(sorted(marks), pa.int32())
        self.size = None if ends is None else sum(ends[number] - mark.offset for number, mark in marks.items())
        given = dict(kafka.column_types)
        self.guesses_types = kafka.format == "json" and kafka.decode is None
        self.declared_text = frozenset(name for name, type in given.items() if is_text(type))
        named = {PARTITION, OFFSET, TIMESTAMP, *needs.given(lambda name: False).columns}
        self._added = [
            each.with_type(given.get(each.name, each.type)) for each in ADDED if needs.everything or each.name in named
        ]
        own = (
            None if needs.schema is None else pa.schema([each for each in needs.schema if each.name not in ADDED.names])
        )
        fallbacks = {
            text: each.without(ADDED.names) for text, each in needs.fallbacks.items() if text not in ADDED.names
        }
        self._needs = replace(needs.without(ADDED.names), schema=own, fallbacks=fallbacks)
        self.schema = needs.schema or self._survey()

    def _read(self) -> Iterator[_Messages]:
        self._reading = Reading(self._kafka, *self._span, any(each.name == KEY for each in self._added))
        return _batched(self._reading, **self._batching)

    def _survey(self) -> pa.Schema | None:
        """A topic that is followed is waited for, until it has a message."""
        rest, first, count, seen_all = self._read(), list[_Messages](), 0, True
        for messages in rest:
            news = messages.news or News()
            first += [messages] if len(messages.batch) or news.begun else []
            count += len(messages.batch) - messages.batch[VALUE].null_count
            if count > SAMPLE_MESSAGES or (count and not self.rereadable and messages.news is not None):
                seen_all = False
                break
        self._begun = chain(first, rest)
        if not first:
            return None
        sample = joined([each.batch for each in first])[VALUE].drop_null()[:SAMPLE_MESSAGES]
        decoder = self._decoder_of(sample if count else pa.array([b"{}"], sample.type), seen_all=seen_all)
        return pa.schema([*(each for each in decoder.schema if each.name not in ADDED.names), *self._added])

    def _decoder_of(self, sample: Any, *, seen_all: bool = False) -> Decoder:
        self._decoder = decoder = self._decoder or decoder_for(self._kafka, self._needs, sample, seen_all=seen_all)
        return decoder

    @property
    def lag(self) -> Mapping[int, int]:
        return {} if self._reading is None else self._reading.lag

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        begun, self._begun = self._begun, None
        for messages in () if self.schema is None else begun or self._read():
            piece = Altered(Begun(()), partial(self._chunks, messages))
            piece.size, piece.held = len(messages.batch), messages.batch.nbytes
            yield piece

    def _chunks(self, messages: _Messages, _: object) -> Iterator[Chunk]:
        assert self.schema is not None
        batch, is_there = messages.batch, validity(messages.batch[VALUE])
        if not len(batch):
            yield Chunk(empty_batch(self.schema), news=messages.news)
            return
        values = batch[VALUE].drop_null()
        chunk = self._decoder_of(values).rows(values) if len(values) else Chunk(batch.select([]))
        if len(values) < len(batch):
            places, indices = np.flatnonzero(is_there), spread(is_there)
            broken = {int(places[row]): reason for row, reason in chunk.broken.items()}
            broken |= dict.fromkeys(np.flatnonzero(~is_there).tolist(), TOMBSTONE)
            bad_cells = [each._replace(texts=each.texts.take(indices)) for each in chunk.bad_cells]
            rows = take_rows(chunk.batch, indices) if chunk.batch.num_columns else chunk.batch
            chunk = Chunk(rows, None, dict(sorted(broken.items())), bad_cells=bad_cells)
        times = numbers_of(batch[TIMESTAMP], np.int64)
        columns = dict(zip(chunk.batch.schema.names, chunk.batch.columns, strict=True))
        columns |= {name: batch[name] for name in ADDED.names}
        columns[TIMESTAMP] = pa.array(times, ADDED.field(TIMESTAMP).type, mask=times < 0)
        rows = conform(pa.record_batch(columns), self.schema, {}, f"the topic {self._kafka.topic!r}")
        yield replace(chunk, batch=rows, news=messages.news)


class KafkaCursor(Cursor):
    def __init__(
        self,
        kafka: Kafka,
        needs: Needs,
        saved: dict[str, Any] | None,
        *,
        status: str | None,
        fixed: bool,
        growing: bool,
    ) -> None:
        """A job that looks ahead is `fixed`: it reads the whole span again, and its place is its count of rows."""
        self._topic, self._fixed, known = kafka.topic, fixed, None if saved is None else _saved_span(saved)
        if saved is not None and saved["topic"] != kafka.topic:
            raise InputError(f"The checkpoint was made from the topic {saved['topic']!r}. Give that one, or {AFRESH}.")
        if any(name in (PARTITION, OFFSET, TIMESTAMP) for name, _ in kafka.column_types):
            raise JobError(f"A checkpoint needs {PARTITION}, {OFFSET} and {TIMESTAMP} as they are. Leave their types.")
        span = span_of(kafka, None if known is None else known.marks)
        if known is not None and known.ends is not None and status != "waiting" and kafka.end is not None:
            if status == "finished" and span.ends != known.ends:
                warn(
                    "The run has finished, so it takes no new messages. To go on later, use finish=False (--no-finish)."
                )
            span = known
        self._marks, self._ends = dict(span.marks), span.ends
        self.source = KafkaSource(kafka, needs, span, growing=growing, is_prompt=not fixed)
        self.has_more, self.has_decided = self.source.size != 0, span != known
        if self.source.schema is None:
            raise InputError(
                f"The topic {kafka.topic!r} has no message to read, so the types of its columns cannot be told. "
                "Call again once it has one, or follow it."
            )
        if not self.has_more:
            for _ in self.source.pieces():  # The topic may have been made again, with no more messages than it had.
                pass

    def rows_to_skip(self, rows_taken: int) -> int:
        return rows_taken if self._fixed else 0

    def take(self, chunk: Chunk) -> None:
        if self._fixed:
            return
        self._pass({} if chunk.news is None else chunk.news.passed)
        numbers, back = np.unique(numbers_of(chunk.batch[PARTITION], np.int32)[::-1], return_index=True)
        lasts = chunk.batch.select([OFFSET, TIMESTAMP]).take(len(chunk.batch) - 1 - back)
        times = lasts[TIMESTAMP].cast(pa.int64()).fill_null(-1)
        for number, offset, time in zip(
            numbers.tolist(), python_values(lasts[OFFSET]), python_values(times), strict=True
        ):
            self._marks[number] = Mark(offset + 1, (offset, time))

    def _pass(self, offsets: Mapping[int, int]) -> None:
        for number, offset in offsets.items():
            mark = self._marks.get(number, Mark(0))
            self._marks[number] = mark._replace(offset=max(mark.offset, offset))

    def reach_end(self) -> None:
        self._pass(self._ends or {})

    def to_json(self) -> dict[str, Any]:
        ends = self._ends or {}
        listed = [
            {"partition": number, "offset": mark.offset, "last": mark.last and list(mark.last), "end": ends.get(number)}
            for number, mark in self._marks.items()
        ]
        return {"topic": self._topic, "partitions": listed}


def _saved_span(saved: Mapping[str, Any]) -> Span:
    try:
        listed = {int(each["partition"]): each for each in saved["partitions"]}
        marks = {
            number: Mark(int(each["offset"]), each["last"] and tuple(each["last"])) for number, each in listed.items()
        }
        return Span(
            marks, {number: int(each["end"]) for number, each in listed.items() if each["end"] is not None} or None
        )
    except (LookupError, TypeError, ValueError) as error:
        raise StateError(f"The checkpoint's offsets are damaged. Bring it back, or {AFRESH}.") from error
