"""Turns the start and the end that the user gave into offsets and a selection by time."""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from engine._errors import InputError
from engine._sources.kafka.client import PATIENCE, Client, Extent, Unreachable
from engine._sources.kafka.description import Bound, Kafka
from engine._sources.kafka.reading import Position
from engine._sources.kafka.selection import Selection
from engine._spec.quantities import Instant


class OffsetSpan(NamedTuple):
    """The messages that one call reads. `ends` is None if the call follows the topic."""

    starts: dict[int, Position]
    ends: dict[int, int] | None
    selection: Selection


def span_of(kafka: Kafka, saved: OffsetSpan | None = None) -> OffsetSpan:
    """Ask the brokers for the span. After `saved`, a partition that is new is read from its first offset."""
    with closing(Client(kafka)) as client:
        try:
            extents = client.extents(PATIENCE)
            if saved is None:
                starts = {number: Position(at) for number, at in _start_offsets(client, kafka, extents).items()}
                selection = Selection(_millis(kafka.start), _millis(kafka.end))
            else:
                starts = dict.fromkeys(extents, Position(0)) | saved.starts
                selection = Selection(saved.selection.since, _millis(kafka.end), saved.selection.taken)
        except Unreachable as cause:
            raise client.no_answer(cause) from None
    if kafka.end is None:
        return OffsetSpan(starts, None, selection)
    # A message before an end in time may lie at any offset, so the partitions are read to their present ends.
    ends = {number: extent.high for number, extent in extents.items()} | _given_offsets(kafka, "end", extents)
    return OffsetSpan(starts, {number: max(ends.get(number, 0), at.offset) for number, at in starts.items()}, selection)


def _millis(bound: Bound | None) -> int | None:
    return max(-(-bound.nanos // 10**6), 0) if isinstance(bound, Instant) else None


def _start_offsets(client: Client, kafka: Kafka, extents: Mapping[int, Extent]) -> dict[int, int]:
    lows, highs = ({number: extent[side] for number, extent in extents.items()} for side in (0, 1))
    if (millis := _millis(kafka.start)) is None:
        return highs if kafka.start == "latest" else lows | _given_offsets(kafka, "start", extents)
    # An answer of -1 means that all messages are earlier. A broker with no index of times gives it even for time 0.
    firsts, found = client.offsets_at(extents, 0), client.offsets_at(extents, millis)
    return {number: at if at >= 0 else (highs if firsts[number] >= 0 else lows)[number] for number, at in found.items()}


def _given_offsets(kafka: Kafka, name: str, extents: Mapping[int, Extent]) -> dict[int, int]:
    """Return the offsets that the argument `name` lists, once they are known to exist."""
    offsets = dict(bound) if isinstance(bound := getattr(kafka, name), Mapping) else {}
    for number, offset in offsets.items():
        if number not in extents or offset > extents[number].high:
            has = f"ends at offset {extents[number].high:,}" if number in extents else "does not exist"
            raise InputError(f"{name} names offset {offset:,} of partition {number} of {kafka.topic!r}, which {has}.")
    return offsets
