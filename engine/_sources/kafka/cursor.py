"""Where a checkpoint stands in a topic."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import numbers_of, python_values
from engine._errors import AFRESH, InputError, JobError, StateError, warn
from engine._sources.contract import (
    OFFSET,
    PARTITION,
    Chunk,
    Cursor,
    Needs,
)
from engine._sources.kafka.client import TIMESTAMP
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.reading import Mark
from engine._sources.kafka.source import KafkaSource
from engine._sources.kafka.spans import OffsetSpan, span_of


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
        if saved is None and kafka.start == "latest" and kafka.end is not None:
            raise JobError("From start='latest' to an end, there is never a message. Give a time, or follow the topic.")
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


def _saved_span(saved: Mapping[str, Any]) -> OffsetSpan:
    try:
        listed = {int(each["partition"]): each for each in saved["partitions"]}
        marks = {
            number: Mark(int(each["offset"]), each["last"] and tuple(each["last"])) for number, each in listed.items()
        }
        return OffsetSpan(
            marks, {number: int(each["end"]) for number, each in listed.items() if each["end"] is not None} or None
        )
    except (LookupError, TypeError, ValueError) as error:
        raise StateError(f"The checkpoint's offsets are damaged. Bring it back, or {AFRESH}.") from error
