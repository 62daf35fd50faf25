"""Turns a topic's messages into batches of rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import bitmap_of, buffer_of, numbers_of, validity, words_array
from engine._arrow.columns import search_fields
from engine._arrow.rows import empty_batch, take_rows
from engine._arrow.types import Array, is_text
from engine._errors import AFRESH, InputError
from engine._sources.contract import (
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
from engine._sources.kafka.batching import Messages, batched
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.fetching import KEY, TIMESTAMP, VALUE
from engine._sources.kafka.formats.decoding import Decoder, FunctionDecoder, spread
from engine._sources.kafka.formats.json_messages import JsonDecoder
from engine._sources.kafka.formats.registered import RegisteredDecoder
from engine._sources.kafka.merging import joined
from engine._sources.kafka.reading import TopicReader
from engine._sources.kafka.spans import OffsetSpan, span_of
from engine._sources.schemas import awaited_columns, conform, widened_schema

_TYPES: list[pa.DataType] = [pa.int32(), pa.int64(), pa.timestamp("ms", "UTC"), pa.binary()]
ADDED = pa.schema(zip((PARTITION, OFFSET, TIMESTAMP, KEY), _TYPES, strict=True))
SAMPLE_MESSAGES = 1 << 14


@dataclass
class Memory:
    """What the readings of a topic have found out. A checkpoint hands it to the next call."""

    messages: int | None = None
    """The number of messages in the span, once it has been read to its end."""
    schemas: list[bytes] = field(default_factory=list)
    """The registry's ids of the schemas that messages have had. The decoder appends to it."""


class KafkaSource(Source):
    waits = True

    def __init__(
        self,
        kafka: Kafka,
        needs: Needs,
        span: OffsetSpan | None = None,
        memory: Memory | None = None,
        *,
        growing: bool = False,
        is_prompt: bool = False,
    ) -> None:
        """If the topic is `growing`, later calls read past this one's end. `batched` explains `is_prompt`."""
        self._kafka, self._span, self.memory = kafka, span or span_of(kafka), memory or Memory()
        self._name, self._growing, self._is_prompt = f"the topic {kafka.topic!r}", growing, is_prompt
        self._counted_before = self.memory.messages
        self._decoder: Decoder | None = None
        self.reader: TopicReader | None = None
        """The reader of the latest pass over the topic."""
        self._begun: Iterator[Messages] | None = None
        starts, ends = self._span.starts, self._span.ends
        self.rereadable, self.partitions = ends is not None, pa.array(sorted(starts), pa.int32())
        self.size = None if ends is None else sum(ends[number] - start.offset for number, start in starts.items())
        given = dict(kafka.column_types)
        self.guesses_types = kafka.format == "json" and kafka.decode is None
        self.declared_text = frozenset(name for name, type in given.items() if is_text(type))
        named = {PARTITION, OFFSET, TIMESTAMP, *needs.given(lambda name: False).columns}
        self._added = [
            each.with_type(given.get(each.name, each.type)) for each in ADDED if needs.everything or each.name in named
        ]
        fallbacks = {
            text: each.without(ADDED.names) for text, each in needs.fallbacks.items() if text not in ADDED.names
        }
        own = None if needs.schema is None else _without_added(needs.schema)
        self._needs = replace(needs.without(ADDED.names), schema=own, fallbacks=fallbacks)
        self.schema = needs.schema or self._infer_schema()

    def _new_reader(self) -> TopicReader:
        return TopicReader(self._kafka, self._span, with_keys=any(each.name == KEY for each in self._added))

    def _read(self) -> Iterator[Messages]:
        self.reader = reader = self._new_reader()
        yield from batched(
            reader.read(), is_prompt=self._is_prompt or not self.rereadable, reports_ends=not self._growing
        )
        if self._counted_before not in (None, reader.count):
            raise InputError(
                f"The topic {self._kafka.topic!r} had {self._counted_before:,} messages to read before this retry, and "
                f"has been compacted to {reader.count:,}. The rows that were taken can no longer be told, so {AFRESH}."
            )
        self.memory.messages = reader.count

    def _infer_schema(self) -> pa.Schema | None:
        """Read the first messages to find the schema. If the topic is followed, wait until it has a message."""
        rest, first, count, seen_all = self._read(), list[Messages](), 0, True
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
        if self.rereadable and not seen_all:
            self._search_for_columns(decoder)
        if self._growing or not self.rereadable:
            has = partial(search_fields, decoder.schema)
            if awaited := awaited_columns(self._needs.given(has), has, decoder.names):
                decoder.widen(pa.schema([*decoder.schema, *((name, pa.null()) for name in awaited)]))
        if missing := self._missing_columns(decoder):
            cure = "If it comes later, list it in column_types."
            raise self._needs.missing(missing[0], decoder.names, f"The topic {self._kafka.topic!r}", cure)
        return pa.schema([*_without_added(decoder.schema), *self._added])

    def _missing_columns(self, decoder: Decoder) -> list[str]:
        has = partial(search_fields, decoder.schema)
        return [name for name in self._needs.given(has).required if not has(name)]

    def _search_for_columns(self, decoder: Decoder) -> None:
        """Read on until each column has shown itself. A name that is close to another's is likely a mistake."""
        missing = self._missing_columns(decoder)
        others = [name.casefold() for name in decoder.names if name not in self._needs.columns]
        if not missing or any(get_close_matches(name.casefold(), others, 1, 0.8) for name in missing):
            return
        with closing(self._new_reader().read()) as items:
            for messages in batched(items, is_prompt=False, reports_ends=False):
                decoder.look_for(missing, messages.batch[VALUE].drop_null())
                if not (missing := self._missing_columns(decoder)):
                    return

    def _decoder_of(self, sample: Array, *, seen_all: bool = False) -> Decoder:
        kafka, needs = self._kafka, self._needs
        if self._decoder is not None:
            return self._decoder
        if kafka.decode is not None:
            self._decoder = FunctionDecoder(kafka, needs, sample)
        elif kafka.format == "json":
            self._decoder = JsonDecoder(kafka, needs, sample, seen_all=seen_all)
        else:
            self._decoder = RegisteredDecoder(kafka, needs, sample, self.memory.schemas)
        return self._decoder

    def widen(self, schema: pa.Schema) -> None:
        self.schema, own = schema, _without_added(schema)
        self._needs = replace(self._needs, schema=own)
        if self._decoder is not None:
            self._decoder.widen(own)

    @property
    def lag(self) -> Mapping[int, int]:
        return {} if self.reader is None else self.reader.lag

    def pieces(self, files: Sequence[str] | None = None) -> Iterator[Piece]:
        if self.schema is None:
            return
        begun, self._begun = self._begun, None
        for messages in begun or self._read():
            piece = Altered(Begun(()), partial(self._chunks, messages))
            piece.size, piece.held = len(messages.batch), messages.batch.nbytes
            yield piece

    def _chunks(self, messages: Messages, _: object) -> Iterator[Chunk]:
        assert self.schema is not None
        batch = messages.batch
        if not len(batch):
            yield Chunk(empty_batch(self.schema), news=messages.news)
            return
        values = batch[VALUE].drop_null()
        chunk = self._decoder_of(values).rows(values) if len(values) else Chunk(batch.select([]))
        if len(values) < len(batch):
            is_there = validity(batch[VALUE])
            places, indices = np.flatnonzero(is_there), spread(is_there)
            broken = {int(places[row]): reason for row, reason in chunk.broken.items()}
            broken |= dict.fromkeys(np.flatnonzero(~is_there).tolist(), TOMBSTONE)
            bad_cells = [each._replace(texts=each.texts.take(indices)) for each in chunk.bad_cells]
            rows = take_rows(chunk.batch, indices) if chunk.batch.num_columns else chunk.batch
            chunk = Chunk(rows, None, dict(sorted(broken.items())), bad_cells=bad_cells)
        times = numbers_of(batch[TIMESTAMP], np.int64)
        columns = dict(zip(chunk.batch.schema.names, chunk.batch.columns, strict=True))
        columns |= {name: batch[name] for name in ADDED.names}
        has_time = None if times.min() >= 0 else bitmap_of(times >= 0)
        columns[TIMESTAMP] = words_array(ADDED.field(TIMESTAMP).type, buffer_of(times), has_time)
        schema = widened_schema(self.schema, _without_added(chunk.batch.schema), self._name, to_text=True)
        rows = conform(pa.record_batch(columns), schema, {}, self._name)
        yield replace(chunk, batch=rows, news=messages.news)


def _without_added(schema: pa.Schema) -> pa.Schema:
    return pa.schema([each for each in schema if each.name not in ADDED.names])
