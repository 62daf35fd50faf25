"""Tracks the offsets that a checkpoint stores for a topic."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, numbers_of, python_values, validity
from engine._errors import AFRESH, InputError, JobError, StateError, warn
from engine._sources.contract import OFFSET, PARTITION, Chunk, Cursor, Needs
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.fetching import TIMESTAMP
from engine._sources.kafka.latest import with_fixed_start
from engine._sources.kafka.selection import Selection
from engine._sources.kafka.source import KafkaSource, Memory
from engine._sources.kafka.spans import OffsetSpan, Position, span_of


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
        """A job that looks ahead is `fixed`: both of its passes must get the same batches."""
        self._topic = kafka.topic
        known, memory = (None, Memory()) if saved is None else _from_json(saved)
        if saved is not None and saved["topic"] != kafka.topic:
            raise InputError(f"The checkpoint was made from the topic {saved['topic']!r}. Give that one, or {AFRESH}.")
        if any(name in (PARTITION, OFFSET, TIMESTAMP) for name, _ in kafka.column_types):
            raise JobError(f"A checkpoint needs {PARTITION}, {OFFSET} and {TIMESTAMP} as they are. Leave their types.")
        # Rows that are sorted by arrival have no place among the offsets, so they are read again and skipped by their
        # count. Before format 3, an interrupted call of any job that looks ahead went on in that way.
        self._counts_rows = saved is not None and status == "running" and bool(saved.get("counts_rows", fixed))
        span = span_of(with_fixed_start(kafka, folder) if known is None else kafka, known)
        if known is not None and known.ends is not None and status != "waiting" and kafka.end is not None:
            if status == "finished" and (span.ends != known.ends or span.selection.until != known.selection.until):
                warn(
                    "The run has finished, so it takes no new messages. To go on later, use finish=False (--no-finish)."
                )
            span = known._replace(cluster_id=span.cluster_id, topic_id=span.topic_id)
        self._span, self._positions = span, dict(span.starts)
        self._stored_positions = dict(span.starts)
        self.source: KafkaSource = KafkaSource(kafka, needs, span, memory, growing=growing, is_prompt=not fixed)
        self.has_more = self.source.size != 0
        self.has_decided = known is None or span[:3] != known[:3]
        if not self.has_more:
            for _ in self.source.pieces():  # Reading notices a topic that was recreated with as many messages.
                pass

    def rows_to_skip(self, rows_taken: int) -> int:
        return rows_taken if self._counts_rows else 0

    def take(self, chunk: Chunk) -> None:
        self._counts_rows |= chunk.numbers is not None
        if self._counts_rows or not len(chunk.batch):
            return
        partitions = numbers_of(chunk.batch[PARTITION], np.int32)
        last_rows = np.full(partitions.max() + 1, -1)
        np.maximum.at(last_rows, partitions, np.arange(len(partitions)))
        numbers = np.flatnonzero(last_rows >= 0)
        lasts = chunk.batch.select([OFFSET, TIMESTAMP]).take(int64_array(last_rows[numbers]))
        times = np.where(validity(lasts[TIMESTAMP]), numbers_of(lasts[TIMESTAMP].cast(pa.int64()), np.int64), -1)
        for number, offset, time in zip(numbers.tolist(), python_values(lasts[OFFSET]), times.tolist(), strict=True):
            self._positions[number] = Position(offset + 1, (offset, time))

    def _advance_to(self, offsets: Mapping[int, int]) -> None:
        for number, offset in offsets.items():
            position = self._positions.get(number, Position(0))
            self._positions[number] = position._replace(offset=max(position.offset, offset))

    def _pass_gaps(self) -> None:
        """Move past commit markers and aborted messages. Once retention has removed them, they would seem unread."""
        if not self._counts_rows and self.source.reader is not None:
            offsets = {number: each.offset for number, each in self._positions.items()}
            self._advance_to(self.source.reader.past_gaps(offsets))

    @property
    def has_moved(self) -> bool:
        self._pass_gaps()
        return self._positions != self._stored_positions

    def reach_end(self) -> None:
        self._advance_to(self._span.ends or {})
        self._counts_rows = False

    def to_json(self) -> dict[str, Any]:
        self._pass_gaps()
        span, memory, self._stored_positions = self._span, self.source.memory, dict(self._positions)
        return {
            "topic": self._topic,
            "partitions": list(map(self._partition_to_json, self._positions)),
            "since": span.selection.since,
            "until": span.selection.until,
            "cluster_id": span.cluster_id,
            "topic_id": span.topic_id,
            "counts_rows": self._counts_rows,
            "messages": memory.messages if self._counts_rows else None,
            "schemas": [each.hex() for each in memory.schemas],
        }

    def _partition_to_json(self, number: int) -> dict[str, Any]:
        """The next call goes back to the first deferred message, and skips the later ones that have been taken."""
        (offset, last), selection = self._positions[number], self._span.selection
        taken, until = [list(pair) for pair in selection.taken.get(number, ())], selection.until
        deferred = selection.first_deferred.get(number)
        if until is not None and deferred is not None and deferred[0] < offset:
            taken = [*(pair for pair in taken if pair[0] > offset or pair[1] > until), [offset, until]]
            offset, last = deferred[0], deferred
        return {
            "partition": number,
            "offset": offset,
            "last": last and list(last),
            "end": (self._span.ends or {}).get(number),
            "taken": [pair for pair in taken if pair[0] > offset],
        }


def _from_json(saved: Mapping[str, Any]) -> tuple[OffsetSpan, Memory]:
    starts, ends, taken = {}, {}, {}
    try:
        for each in saved["partitions"]:
            number = int(each["partition"])
            starts[number] = Position(int(each["offset"]), each["last"] and tuple(each["last"]))
            if each["end"] is not None:
                ends[number] = int(each["end"])
            if each.get("taken"):
                taken[number] = [(int(offset), int(time)) for offset, time in each["taken"]]
        memory = Memory(saved.get("messages"), list(map(bytes.fromhex, saved.get("schemas", ()))))
    except (LookupError, TypeError, ValueError) as error:
        raise StateError(f"The checkpoint's offsets are damaged. Bring it back, or {AFRESH}.") from error
    selection = Selection(saved.get("since"), saved.get("until"), taken)
    return OffsetSpan(starts, ends or None, selection, saved.get("cluster_id"), saved.get("topic_id")), memory
