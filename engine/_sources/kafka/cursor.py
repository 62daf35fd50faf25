"""Tracks the offsets that a checkpoint stores for a topic."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import numbers_of, python_values
from engine._errors import AFRESH, InputError, JobError, StateError, warn
from engine._sources.contract import OFFSET, PARTITION, Chunk, Cursor, Needs
from engine._sources.kafka.client import TIMESTAMP
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.latest import with_fixed_start
from engine._sources.kafka.reading import Position
from engine._sources.kafka.selection import Selection
from engine._sources.kafka.source import KafkaSource
from engine._sources.kafka.spans import OffsetSpan, span_of


class KafkaCursor(Cursor):
    def __init__(
        self,
        kafka: Kafka,
        needs: Needs,
        folder: Path,
        saved: dict[str, Any] | None,
        *,
        status: str | None,
        fixed: bool,
        growing: bool,
    ) -> None:
        """A job that looks ahead is `fixed`: it reads the whole span again, and skips the rows that it has taken."""
        self._topic, self._fixed, known = kafka.topic, fixed, None if saved is None else _saved_span(saved)
        if saved is not None and saved["topic"] != kafka.topic:
            raise InputError(f"The checkpoint was made from the topic {saved['topic']!r}. Give that one, or {AFRESH}.")
        if any(name in (PARTITION, OFFSET, TIMESTAMP) for name, _ in kafka.column_types):
            raise JobError(f"A checkpoint needs {PARTITION}, {OFFSET} and {TIMESTAMP} as they are. Leave their types.")
        span = span_of(with_fixed_start(kafka, folder) if known is None else kafka, known)
        if known is not None and known.ends is not None and status != "waiting" and kafka.end is not None:
            if status == "finished" and (span.ends != known.ends or span.selection.until != known.selection.until):
                warn(
                    "The run has finished, so it takes no new messages. To go on later, use finish=False (--no-finish)."
                )
            span = known
        self._positions, self._ends, self._selection = dict(span.starts), span.ends, span.selection
        self.source = KafkaSource(kafka, needs, span, growing=growing, is_prompt=not fixed)
        self.has_more, self.has_decided = self.source.size != 0, span != known
        if self.source.schema is None:
            raise InputError(
                f"The topic {kafka.topic!r} has no message to read, so the types of its columns cannot be told. "
                "Call again once it has one, or follow it."
            )
        if not self.has_more:
            for _ in self.source.pieces():  # Reading notices a topic that was recreated with as many messages.
                pass

    def rows_to_skip(self, rows_taken: int) -> int:
        return rows_taken if self._fixed else 0

    def take(self, chunk: Chunk) -> None:
        if self._fixed:
            return
        self._advance_to({} if chunk.news is None else chunk.news.passed)
        numbers, back = np.unique(numbers_of(chunk.batch[PARTITION], np.int32)[::-1], return_index=True)
        lasts = chunk.batch.select([OFFSET, TIMESTAMP]).take(len(chunk.batch) - 1 - back)
        times = lasts[TIMESTAMP].cast(pa.int64()).fill_null(-1)
        for number, offset, time in zip(
            numbers.tolist(), python_values(lasts[OFFSET]), python_values(times), strict=True
        ):
            self._positions[number] = Position(offset + 1, (offset, time))

    def _advance_to(self, offsets: Mapping[int, int]) -> None:
        for number, offset in offsets.items():
            position = self._positions.get(number, Position(0))
            self._positions[number] = position._replace(offset=max(position.offset, offset))

    def reach_end(self) -> None:
        self._advance_to(self._ends or {})

    def to_json(self) -> dict[str, Any]:
        partitions, selection = list(map(self._partition_to_json, self._positions)), self._selection
        return {"topic": self._topic, "partitions": partitions, "since": selection.since, "until": selection.until}

    def _partition_to_json(self, number: int) -> dict[str, Any]:
        """The next call goes back to the first deferred message, and skips the later ones that have been taken."""
        (offset, last), until = self._positions[number], self._selection.until
        taken = [list(pair) for pair in self._selection.taken.get(number, ())]
        deferred = self._selection.first_deferred.get(number)
        if until is not None and deferred is not None and deferred[0] < offset:
            taken = [*(pair for pair in taken if pair[0] > offset or pair[1] > until), [offset, until]]
            offset, last = deferred[0], deferred
        return {
            "partition": number,
            "offset": offset,
            "last": last and list(last),
            "end": (self._ends or {}).get(number),
            "taken": [pair for pair in taken if pair[0] > offset],
        }


def _saved_span(saved: Mapping[str, Any]) -> OffsetSpan:
    starts, ends, taken = {}, {}, {}
    try:
        for each in saved["partitions"]:
            number = int(each["partition"])
            starts[number] = Position(int(each["offset"]), each["last"] and tuple(each["last"]))
            if each["end"] is not None:
                ends[number] = int(each["end"])
            if each.get("taken"):
                taken[number] = [(int(offset), int(time)) for offset, time in each["taken"]]
    except (LookupError, TypeError, ValueError) as error:
        raise StateError(f"The checkpoint's offsets are damaged. Bring it back, or {AFRESH}.") from error
    return OffsetSpan(starts, ends or None, Selection(saved.get("since"), saved.get("until"), taken))
