"""From a start and an end, as the user gave them, to offsets."""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

from engine._arrow.arrays import numbers_of
from engine._errors import InputError
from engine._sources.contract import (
    OFFSET,
    PARTITION,
    News,
)
from engine._sources.kafka.client import PATIENCE, TIMESTAMP, Client, Extent, Unreachable
from engine._sources.kafka.description import Bound, Kafka
from engine._sources.kafka.reading import Mark, TopicReading
from engine._spec.quantities import Instant


class OffsetSpan(NamedTuple):
    """What a call reads."""

    marks: dict[int, Mark]
    ends: dict[int, int] | None


def span_of(kafka: Kafka, marks: Mapping[int, Mark] | None = None) -> OffsetSpan:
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
    return OffsetSpan(
        starts, ends and {number: max(ends.get(number, 0), mark.offset) for number, mark in starts.items()}
    )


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
    for messages in TopicReading(kafka, marks, ends, False) if marks else ():
        if not isinstance(messages, News):
            later = messages.filter(numbers_of(messages[TIMESTAMP], np.int64) >= millis)
            numbers, firsts = np.unique(numbers_of(later[PARTITION], np.int32), return_index=True)
            found = (
                dict(zip(numbers.tolist(), numbers_of(later[OFFSET], np.int64)[firsts].tolist(), strict=True)) | found
            )
    return found
