"""The contract of decoders, and the decoder that calls the user's function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, bitmap_of, buffer_of, nulls_of, words_array
from engine._arrow.columns import column_names
from engine._arrow.rows import empty_batch, join_batches, plain, take_rows
from engine._arrow.types import INT64, Array, logical_type
from engine._errors import FloodmarkError, InputError, JobError
from engine._sources.contract import Chunk, Needs
from engine._sources.kafka.description import Kafka, without_secrets
from engine._sources.memory import as_table
from engine._sources.schemas import conform, merge_schemas, needed_positions


class Decoder(ABC):
    """A decoder takes its schema from the first messages that have values, or from `needs.schema` on a restore."""

    schema: pa.Schema

    @property
    def names(self) -> Sequence[str]:
        """The names of all the fields that the messages have shown, whether the job reads them or not."""
        return list(column_names(self.schema))

    @abstractmethod
    def rows(self, values: Array) -> Chunk:
        """Decode messages, none of which is null. The rows may have wider types or more columns than `schema`."""

    def widen(self, schema: pa.Schema) -> None:  # noqa: B027
        """Read later messages in at least these types."""

    def look_for(self, names: Sequence[str], values: Array) -> None:  # noqa: B027
        """Add to `schema` those of these columns that the messages have."""


class Decoded:
    """Gathers the rows of one batch of messages, which are decoded in parts and in any order."""

    def __init__(self, kafka: Kafka, count: int) -> None:
        self._kafka, self._count = kafka, count
        self._rows: list[Int64s] = []
        self.batches: list[pa.RecordBatch] = []
        self.broken: dict[int, str] = {}

    def add(self, decode: Callable[[Array], pa.RecordBatch], values: Array, rows: Int64s) -> None:
        """Decode the messages that lie at `rows`. If that fails, bisection finds the messages at fault."""
        try:
            batch = decode(values)
        except (FloodmarkError, MemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {without_secrets(error, self._kafka)[:200]}" if len(rows) == 1 else ""
        else:
            self.batches.append(batch)
            self._rows.append(rows)
            return
        if half := len(rows) // 2:
            self.add(decode, values[:half], rows[:half])
            self.add(decode, values[half:], rows[half:])
        else:
            self.broken[int(rows[0])] = f"The message cannot be decoded: {cause}."

    def require_a_row(self) -> None:
        if not self.batches:
            reason = self.broken[0]
            raise InputError(f"None of the first messages of the topic {self._kafka.topic!r} can be read. {reason}")

    def chunk(self, schema: pa.Schema) -> Chunk:
        """Return the rows in the order of their messages. Every batch must have `schema`."""
        broken = dict(sorted(self.broken.items()))
        if not schema.names:
            return Chunk(pa.record_batch({"": nulls_of(self._count)}).select([]), None, broken)
        if len(self.batches) == 1 and not broken:
            return Chunk(self.batches[0])
        places, rows = np.full(self._count, -1), np.concatenate([np.empty(0, np.int64), *self._rows])
        places[rows] = np.arange(len(rows))
        batch = join_batches(self.batches or [empty_batch(schema)])
        return Chunk(take_rows(batch, indices_of(places, places >= 0)), None, broken)


def indices_of(places: Int64s, is_valid: NDArray[np.bool_]) -> Array:
    """Return indices for `take`, which are null where `is_valid` is false."""
    return words_array(INT64, buffer_of(places), bitmap_of(is_valid))


def spread(is_there: NDArray[np.bool_]) -> Array:
    """Return indices for `take` that move consecutive rows to the true places of a mask, with nulls between."""
    return indices_of(np.cumsum(is_there) - 1, is_there)


def fitted(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Convert to the schema. A value that does not fit raises ValueError, which makes its message a bad row."""
    try:
        conformed = conform(batch, schema, {}, "the message")
    except InputError as error:
        raise ValueError(error) from None
    columns = [plain(column).cast(type) for column, type in zip(conformed.columns, schema.types, strict=True)]
    return pa.RecordBatch.from_arrays(columns, schema=schema) if columns else conformed


class FunctionDecoder(Decoder):
    """Decodes with the topic's `decode`. The first messages settle the types for good."""

    def __init__(self, kafka: Kafka, needs: Needs, sample: Array) -> None:
        self._kafka = kafka
        if needs.schema is not None:
            self.schema = needs.schema
            return
        decoded = Decoded(kafka, len(sample))
        decoded.add(self._called, sample, np.arange(len(sample)))
        decoded.require_a_row()
        found, given = merge_schemas(("a message", each.schema) for each in decoded.batches), dict(kafka.column_types)
        fields = map(found.field, needed_positions(found, needs))
        types = {each.name: given.get(each.name, logical_type(each.type)) for each in fields}
        for name in (name for name, type in types.items() if pa.types.is_null(type)):
            types[name] = pa.float64() if name in needs.numbers | needs.ranked else pa.string()
        self.schema = pa.schema(types)

    def _called(self, values: Array) -> pa.RecordBatch:
        assert self._kafka.decode is not None
        given = self._kafka.decode(values.cast(pa.binary()))
        try:
            table = as_table(given)
        except InputError as error:
            raise ValueError(error) from None
        if len(table) != len(values):
            raise JobError(f"decode gave {len(table):,} rows for {len(values):,} messages. It must give one for each.")
        return join_batches(table.to_batches() or [empty_batch(table.schema)])

    def rows(self, values: Array) -> Chunk:
        decoded = Decoded(self._kafka, len(values))
        decoded.add(lambda some: fitted(self._called(some), self.schema), values, np.arange(len(values)))
        return decoded.chunk(self.schema)
