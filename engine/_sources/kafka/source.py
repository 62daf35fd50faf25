"""Turns a topic's messages into batches of rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import numbers_of, validity
from engine._arrow.rows import empty_batch, take_rows
from engine._arrow.types import is_text
from engine._sources.contract import (
    BATCH_BYTES,
    OFFSET,
    PARTITION,
    TOMBSTONE,
    Altered,
    Begun,
    Chunk,
    Needs,
    Piece,
    Source,
    SourceEvents,
)
from engine._sources.kafka.client import KEY, TIMESTAMP, VALUE
from engine._sources.kafka.decoding import Decoder, decoder_for, spread
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.merging import joined
from engine._sources.kafka.reading import TopicReader
from engine._sources.kafka.spans import OffsetSpan, span_of
from engine._sources.schemas import conform, widened_schema

_TYPES: list[pa.DataType] = [pa.int32(), pa.int64(), pa.timestamp("ms", "UTC"), pa.binary()]
ADDED = pa.schema(zip((PARTITION, OFFSET, TIMESTAMP, KEY), _TYPES, strict=True))
BATCH_MESSAGES, SAMPLE_MESSAGES = 1 << 16, 1 << 14


class _Messages(NamedTuple):
    batch: pa.RecordBatch
    news: SourceEvents | None


def _batched(
    items: Iterable[pa.RecordBatch | SourceEvents], *, is_prompt: bool, reports_ends: bool
) -> Iterator[_Messages]:
    """Gather messages into batches, whose boundaries depend on the messages alone.

    With `is_prompt`, a batch also ends whenever no more messages are ready.
    """
    held, rows, nbytes, ended = list[pa.RecordBatch](), 0, 0, list[int]()

    def take(count: int) -> _Messages:
        nonlocal held, rows, nbytes, ended
        whole, news = joined(held), SourceEvents(ended=sorted(ended)) if ended else None
        held, rows, ended = [whole[count:]], rows - count, []
        nbytes = _sizes(held[0]).sum()
        return _Messages(whole[:count], news)

    for item in items:
        if not isinstance(item, SourceEvents):
            held.append(item)
            rows, nbytes = rows + len(item), nbytes + _sizes(item).sum()
            while rows >= BATCH_MESSAGES or nbytes >= BATCH_BYTES:
                held = [joined(held)]
                yield take(min(int(np.cumsum(_sizes(held[0])).searchsorted(BATCH_BYTES)) + 1, BATCH_MESSAGES, rows))
        elif reports_ends if item.ended else is_prompt:
            if rows:
                yield take(rows)
            ended += item.ended
            if not item.ended:
                yield _Messages(joined([]), item)
    if rows:
        yield take(rows)


def _sizes(messages: pa.RecordBatch) -> Any:
    return pc.binary_length(messages[VALUE]).fill_null(0).to_numpy()  # type: ignore[call-overload]


class KafkaSource(Source):
    waits = True

    def __init__(
        self,
        kafka: Kafka,
        needs: Needs,
        span: OffsetSpan | None = None,
        *,
        growing: bool = False,
        is_prompt: bool = False,
    ) -> None:
        """If the topic is `growing`, later calls read past this one's end. `_batched` explains `is_prompt`."""
        self._kafka, self._span = kafka, span or span_of(kafka)
        self._decoder: Decoder | None = None
        self._batching = {"is_prompt": is_prompt or kafka.end is None, "reports_ends": not growing}
        self._reader: TopicReader | None = None
        self._begun: Iterator[_Messages] | None = None
        starts, ends, _ = self._span
        self.rereadable, self.partitions = ends is not None, pa.array(sorted(starts), pa.int32())
        self.size = None if ends is None else sum(ends[number] - start.offset for number, start in starts.items())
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
        self.schema = needs.schema or self._infer_schema()

    def _read(self) -> Iterator[_Messages]:
        self._reader = TopicReader(self._kafka, *self._span, any(each.name == KEY for each in self._added))
        return _batched(self._reader, **self._batching)

    def _infer_schema(self) -> pa.Schema | None:
        """Read the first messages to find the schema. If the topic is followed, wait until it has a message."""
        rest, first, count, seen_all = self._read(), list[_Messages](), 0, True
        for messages in rest:
            news = messages.news or SourceEvents()
            if len(messages.batch) or news.begun:
                first.append(messages)
            count += len(messages.batch) - messages.batch[VALUE].null_count
            if count > SAMPLE_MESSAGES or (count and not self.rereadable and messages.news is not None):
                seen_all = False
                break
        self._begun = chain(first, rest)
        if not (count or (first and self.guesses_types)):
            return None
        sample = joined([each.batch for each in first])[VALUE].drop_null()[:SAMPLE_MESSAGES]
        decoder = self._decoder_of(sample if count else pa.array([b"{}"], sample.type), seen_all=seen_all)
        return pa.schema([*(each for each in decoder.schema if each.name not in ADDED.names), *self._added])

    def _decoder_of(self, sample: Any, *, seen_all: bool = False) -> Decoder:
        self._decoder = decoder = self._decoder or decoder_for(self._kafka, self._needs, sample, seen_all=seen_all)
        return decoder

    def widen(self, schema: pa.Schema) -> None:
        self.schema = schema
        own = pa.schema([each for each in schema if each.name not in ADDED.names])
        self._needs = replace(self._needs, schema=own)
        if self._decoder is not None:
            self._decoder.widen(own)

    @property
    def lag(self) -> Mapping[int, int]:
        return {} if self._reader is None else self._reader.lag

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        if self.schema is None:
            return
        begun, self._begun = self._begun, None
        for messages in begun or self._read():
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
        schema, name = self.schema, f"the topic {self._kafka.topic!r}"
        if self.guesses_types and len(values):
            decoded = pa.schema([each for each in chunk.batch.schema if each.name not in ADDED.names])
            schema = widened_schema(schema, decoded, name, to_text=True)
        rows = conform(pa.record_batch(columns), schema, {}, name)
        yield replace(chunk, batch=rows, news=messages.news)
