"""Turns the start and the end that the user gave into offsets and a selection by time."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import NamedTuple

from engine._errors import InputError, warn
from engine._sources.kafka.client import TopicMissing, Unreachable
from engine._sources.kafka.description import Bound, Kafka
from engine._sources.kafka.inspecting import Extent, Inspector, TopicState
from engine._sources.kafka.selection import Selection
from engine._sources.kafka.watching import Doubt, TopicWatch, doubt_about
from engine._spec.quantities import Instant


class Position(NamedTuple):
    """The offset from which a partition is read next."""

    offset: int
    last: tuple[int, int] | None = None
    """The offset and the timestamp of the last message seen. A recreated topic has another timestamp there."""


class OffsetSpan(NamedTuple):
    """The messages that one call reads. `ends` is None if the call follows the topic."""

    starts: dict[int, Position]
    ends: dict[int, int] | None
    selection: Selection
    cluster_id: str | None = None
    topic_id: str | None = None


@contextmanager
def inspecting(kafka: Kafka) -> Iterator[Inspector]:
    """Yield an inspector for a call that is starting, to which brokers that do not answer are an InputError."""
    with closing(Inspector(kafka)) as inspector:
        try:
            yield inspector
        except Unreachable as cause:
            raise inspector.no_answer(cause) from None
        except TopicMissing as error:
            raise InputError(str(error)) from None


def span_of(kafka: Kafka, saved: OffsetSpan | None = None) -> OffsetSpan:
    """Ask the brokers for the span. After `saved`, a partition that is new is read from its first offset."""
    with inspecting(kafka) as inspector:

        def check(state: TopicState) -> Doubt | None:
            if saved is None:
                return None
            # A copy of the topic in another cluster has an id of its own, and may still have the same offsets.
            known_id = saved.topic_id if saved.cluster_id == state.cluster_id else None
            offsets = {number: each.offset for number, each in saved.starts.items()}
            return doubt_about(kafka.topic, state, known_id, offsets, offsets)

        cluster_id, topic_id, extents = TopicWatch(inspector, check, is_known=saved is not None).first_state()
        if saved is None:
            starts = {number: Position(at) for number, at in _start_offsets(inspector, kafka, extents).items()}
            selection = Selection(_millis(kafka.start), _millis(kafka.end))
        else:
            starts = dict.fromkeys(extents, Position(0)) | saved.starts
            selection = Selection(saved.selection.since, _millis(kafka.end), saved.selection.taken)
            if kafka.end is not None:
                _check_for_open_transactions(inspector, kafka.topic, saved.starts, extents)
    if kafka.end is None:
        return OffsetSpan(starts, None, selection, cluster_id, topic_id)
    # A message before an end in time may lie at any offset, so the partitions are read to their present ends.
    ends = {number: extent.high for number, extent in extents.items()} | _given_offsets(kafka, "end", extents)
    ends = {number: max(ends[number], start.offset) for number, start in starts.items()}
    return OffsetSpan(starts, ends, selection, cluster_id, topic_id)


def _check_for_open_transactions(
    inspector: Inspector, topic: str, starts: Mapping[int, Position], extents: Mapping[int, Extent]
) -> None:
    """Warn of a partition that a transaction has kept from moving since the last call."""
    unmoved = [number for number, start in starts.items() if extents[number].high == start.offset]
    if not unmoved:
        return
    highs = inspector.ends(unmoved, with_open_transactions=True).wait_for_answer()
    # This is asked last, so that a message that has just come is not taken for an open transaction.
    committed = inspector.ends(unmoved).wait_for_answer()
    for number in unmoved:
        if committed[number] == starts[number].offset < highs[number]:
            warn_of_open_transaction(topic, number, committed[number], highs[number])


def warn_of_open_transaction(topic: str, partition: int, offset: int, high: int) -> None:
    warn(
        f"An open transaction at offset {offset:,} of partition {partition} of the topic {topic!r} holds back "
        f"{high - offset:,} offsets. If its producer is gone, find it with kafka-transactions.sh find-hanging.",
        again=True,
    )


def _millis(bound: Bound | None) -> int | None:
    return max(-(-bound.nanos // 10**6), 0) if isinstance(bound, Instant) else None


def _start_offsets(inspector: Inspector, kafka: Kafka, extents: Mapping[int, Extent]) -> dict[int, int]:
    lows, highs = ({number: extent[side] for number, extent in extents.items()} for side in (0, 1))
    if (millis := _millis(kafka.start)) is None:
        return highs if kafka.start == "latest" else lows | _given_offsets(kafka, "start", extents)
    # An answer of -1 means that all messages are earlier. A broker with no index of times gives it even for time 0.
    firsts, found = (inspector.offsets_at(extents, each).wait_for_answer() for each in (0, millis))
    return {number: at if at >= 0 else (highs if firsts[number] >= 0 else lows)[number] for number, at in found.items()}


def _given_offsets(kafka: Kafka, name: str, extents: Mapping[int, Extent]) -> dict[int, int]:
    """Return the offsets that the argument `name` lists, once they are known to exist."""
    offsets = dict(bound) if isinstance(bound := getattr(kafka, name), Mapping) else {}
    for number, offset in offsets.items():
        if number not in extents or offset > extents[number].high:
            has = f"ends at offset {extents[number].high:,}" if number in extents else "does not exist"
            raise InputError(f"{name} names offset {offset:,} of partition {number} of {kafka.topic!r}, which {has}.")
    return offsets
