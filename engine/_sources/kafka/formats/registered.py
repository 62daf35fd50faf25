"""Decodes Avro and Protobuf, whose types come from the schemas in a registry."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s
from engine._arrow.columns import column_names
from engine._arrow.types import Array
from engine._errors import InputError, warn
from engine._migrations.avro_values import as_in_format_2
from engine._sources.contract import Chunk, Needs
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.formats.decoding import Decoded, Decoder, fitted
from engine._sources.kafka.formats.framing import (
    Frame,
    Framed,
    by_frame,
    large_binary,
    likely_format,
    schema_name,
    use_format,
)
from engine._sources.kafka.formats.registry import Registered, Registry, missing_packages
from engine._sources.schemas import widened_schema

_Decode: TypeAlias = Callable[[Array], pa.RecordBatch]


class _Format(Protocol):
    """The functions of the modules `avro` and `protobuf`."""

    def parse(self, schema: Registered) -> Any: ...

    def decoder(
        self, writer: Any, indexes: Sequence[int], readers: Sequence[Any], wanted: Collection[str], everything: bool
    ) -> _Decode:
        """Return a function that decodes the writer's payloads as the readers, newest first, would see them.

        Its batches have every field, but a field that no `wanted` name leads to may be null, unless `everything`.
        """


def _format_of(kafka: Kafka) -> _Format:
    try:
        if kafka.format == "avro":
            from engine._sources.kafka.formats import avro

            return avro
        from engine._sources.kafka.formats import protobuf

        return protobuf
    except ImportError:
        raise missing_packages(kafka.format.title()) from None


class RegisteredDecoder(Decoder):
    """The reader's schema is the subject's latest or, if there is none, the newest that a message has had."""

    def __init__(self, kafka: Kafka, needs: Needs, sample: Array, seen: list[bytes]) -> None:
        """`seen` has the ids of the schemas of earlier messages, and gains those of later ones."""
        self._kafka, self._needs, self._seen = kafka, needs, seen
        self._format, self._registry = _format_of(kafka), Registry(kafka)
        self._wanted = frozenset(needs.given(lambda name: False).columns) | frozenset(needs.columns)
        self._roots = {name.partition(".")[0] for name in self._wanted}
        self._parsed: dict[bytes, Any] = {}
        self._readers: list[Any] = []
        self._decoders: dict[Frame, _Decode] = {}
        self._names: dict[str, None] = {}
        self._pinned = {name: type for name, type in kafka.column_types if "." not in name}
        if needs.schema is not None:
            self.schema = needs.schema
            self._learn(list(seen))
            return
        self.schema = pa.schema([])
        decoded = self._decode(sample)
        if not decoded.batches and self._readers:
            with suppress(ValueError):  # The messages are bad rows, in the types of the reader's schema.
                self._decoder_for(self._readers[0], (0,))
        if not self._names:
            decoded.require_a_row()
        self._widen_for(pa.schema([each for each in self._pinned.items() if self._is_read(each[0])]))

    @property
    def names(self) -> Sequence[str]:
        return list(self._names)

    def widen(self, schema: pa.Schema) -> None:
        self.schema = widened_schema(schema, self.schema, "the messages at hand", to_text=True)

    def look_for(self, names: Sequence[str], values: Array) -> None:
        self._groups(values, Decoded(self._kafka, len(values)))

    def rows(self, values: Array) -> Chunk:
        return self._decode(values).chunk(self.schema)

    def _decode(self, values: Array) -> Decoded:
        decoded, is_framed = Decoded(self._kafka, len(values)), np.zeros(len(values), np.bool_)
        for group in self._groups(values, decoded):
            decoded.add(partial(self._in_schema, self._decoders[group.frame]), group.payloads, group.rows)
            is_framed[group.rows] = True
        for row in np.flatnonzero(~is_framed).tolist():
            if row not in decoded.broken:
                guess = likely_format(values[row].as_py(), self._kafka.format) or ""
                decoded.broken[row] = f"The message does not start with a schema's id. {guess}".rstrip()
        return decoded

    def _in_schema(self, decode: _Decode, payloads: Array) -> pa.RecordBatch:
        return fitted(decode(payloads), self.schema)

    def _groups(self, values: Array, decoded: Decoded) -> list[Framed]:
        """Return the groups of messages that have a decoder, and note why the others have none."""
        groups, readable = list(by_frame(values, has_indexes=self._kafka.format == "protobuf")), []
        refusals = self._learn([group.frame.schema for group in groups])

        def refuse(rows: Int64s, reason: str) -> None:
            decoded.broken |= dict.fromkeys(rows.tolist(), reason)

        for group in groups:
            schema, indexes = frame = group.frame
            if schema in refusals:
                refuse(group.rows, refusals[schema])
                continue
            try:
                self._decoders[frame] = self._decoders.get(frame) or self._decoder_for(self._parsed[schema], indexes)
            except ValueError as error:
                refuse(group.rows, f"The message cannot be read with its schema {schema_name(schema)}: {error}")
            else:
                readable.append(group)
        return readable

    def _learn(self, ids: Sequence[bytes]) -> dict[bytes, str]:
        """Fetch the schemas that are new, and choose the readers again. Return why some cannot be used."""
        refusals, count = {}, len(self._parsed)
        for id in dict.fromkeys(id for id in ids if id not in self._parsed):
            schema, name = self._registry.schema(id), schema_name(id)
            if schema is None:
                refusals[id] = f"The message cannot be decoded: the registry has no schema {name}."
            elif schema.format != self._kafka.format:
                kind = "JSON" if schema.format == "json" else schema.format.title()
                refusals[id] = f"The message has the schema {name}, which is for {kind}. {use_format(schema.format)}."
            else:
                self._parsed[id] = self._parse(schema, name)
                if id not in self._seen:
                    self._seen.append(id)
        if len(self._parsed) > count or not self._readers:
            # Ids rise as schemas are registered. GUIDs have no order, so the one that came last counts as newest.
            newest_first = sorted(self._seen, key=lambda id: b"" if id[0] else id)[::-1]
            self._readers = [self._parsed[id] for id in newest_first if id in self._parsed]
            if (latest := self._latest()) is not None:
                self._readers.insert(0, latest)
            self._decoders.clear()
        return refusals

    def _latest(self) -> Any:
        """Return the subject's latest schema. No message needs it to be read, so a registry may serve only ids."""
        try:
            latest = self._registry.latest()
            if latest is not None and latest.format == self._kafka.format:
                return self._parse(latest, "that is the subject's latest")
        except InputError as error:
            warn(f"Defaults and aliases come from the newest message's schema, and not the subject's latest. {error}")
        return None

    def _parse(self, schema: Registered, name: str) -> Any:
        try:
            return self._format.parse(schema)
        except ValueError as error:
            raise InputError(f"The schema {name} in the registry cannot be read: {error}. Use decode.") from None

    def _is_read(self, name: str) -> bool:
        return self._needs.everything or name in self._roots

    def _decoder_for(self, writer: Any, indexes: Sequence[int]) -> _Decode:
        """Make a decoder, and widen the schema for its columns. Raise ValueError if the schema cannot hold them."""
        try:
            decode = self._format.decoder(writer, indexes, self._readers, self._wanted, self._needs.everything)
            if self._needs.as_in_format_2:
                decode = partial(as_in_format_2, decode, self.schema)
            schema = decode(large_binary()).schema
        except RecursionError:
            raise ValueError("it nests too deeply.") from None
        self._names |= dict.fromkeys(column_names(schema))
        read = [each.with_type(self._pinned.get(each.name, each.type)) for each in schema if self._is_read(each.name)]
        try:
            self._widen_for(pa.schema(read))
        except InputError as error:
            raise ValueError(error) from None
        return decode

    def _widen_for(self, schema: pa.Schema) -> None:
        self.schema = widened_schema(self.schema, schema, "that schema", to_text=True)
