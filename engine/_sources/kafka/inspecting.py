"""Asks the brokers about a topic's partitions and offsets.

A broker answers the requests of one connection in order, so these have connections of their own. On the consumer's,
they would wait behind every fetch.
"""

from collections.abc import Callable, Collection, Generator, Mapping
from concurrent.futures import Future, wait
from threading import Thread
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from engine._errors import InputError
from engine._sources.kafka.client import Client, Unreachable
from engine._sources.kafka.description import Kafka

PATIENCE = 10.0
"""The brokers have this many seconds to answer a request."""
_WAIT_SECONDS = 0.1
Answer = TypeVar("Answer")
_Steps: TypeAlias = Generator[Collection[Future[Any]], None, Answer]
"""A generator that yields the futures which it needs next, and is resumed once they are done."""


class Extent(NamedTuple):
    """A partition's first offset, and the offset at which its first open transaction begins or else its log ends."""

    low: int
    high: int


class TopicState(NamedTuple):
    cluster_id: str | None
    topic_id: str | None
    """The id that the topic got when it was made. Brokers before Kafka 2.8 give none."""
    extents: Mapping[int, Extent]


class Question(Generic[Answer]):
    """Requests that are under way. Reading the answer may raise `Unreachable` or `TopicMissing`."""

    def __init__(self, steps: _Steps[Answer], serve_callbacks: Callable[[], None]) -> None:
        self.asked_at, self._steps, self._serve_callbacks = monotonic(), steps, serve_callbacks
        self._awaited = next(steps)

    def answer(self, seconds: float = 0) -> Answer | None:
        """Return the answer, or None if it does not come within `seconds`."""
        self._serve_callbacks()
        deadline = monotonic() + seconds
        while not wait(self._awaited, max(deadline - monotonic(), 0)).not_done:
            try:
                self._awaited = next(self._steps)
            except StopIteration as stop:
                answer: Answer = stop.value
                return answer
        return None

    def wait_for_answer(self) -> Answer:
        while (answer := self.answer(_WAIT_SECONDS)) is None:
            pass
        return answer


def _in_background(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Make a call that may block on a thread which does not keep the process from ending."""
    future = Future[Any]()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error.with_traceback(None))

    Thread(target=call, daemon=True).start()
    return future


class Inspector(Client):
    def __init__(self, kafka: Kafka) -> None:
        super().__init__(kafka)
        self._admin: Any = None
        self._first_error: str | None = None

    def close(self) -> None:
        """Drop the connections and the cached metadata. A later question connects again."""
        self._admin = None

    def state(self) -> Question[TopicState]:
        return self._ask(self._state())

    def ends(self, partitions: Collection[int], *, with_open_transactions: bool = False) -> Question[dict[int, int]]:
        return self._ask(self._offsets(partitions, self._library.admin.OffsetSpec.latest(), with_open_transactions))

    def offsets_at(self, partitions: Collection[int], millis: int) -> Question[dict[int, int]]:
        """Ask for each partition's first offset whose timestamp is at or after `millis`, or -1 if it has none."""
        return self._ask(self._offsets(partitions, self._library.admin.OffsetSpec.for_timestamp(millis)))

    def no_answer(self, cause: Unreachable) -> InputError:
        return InputError(
            f"No broker answers at {self._kafka.servers}: {cause}. "
            "Check the address, and the settings of TLS and SASL in config (--kafka-config)."
        )

    def _ask(self, steps: _Steps[Answer]) -> Question[Answer]:
        if self._admin is None:
            self._admin, self._first_error = self._connect(self._library.admin.AdminClient, {}, {}), None
        return Question(steps, self._serve_callbacks)

    def _serve_callbacks(self) -> None:
        self._admin.poll(0)
        errors = (self._text(each) for each in self._connection_errors if each.name() != "_ALL_BROKERS_DOWN")
        self._first_error = self._first_error or next(errors, None)
        self._connection_errors.clear()

    def _result(self, future: Future[Any]) -> Any:
        error: Any = future.exception()
        if error is None:
            self._first_error = None
            return future.result()
        failure = self._failure(error.args[0]) if isinstance(error, self._library.KafkaException) else error
        # A request only times out. The connection's first error tells a refused login from a closed port.
        raise Unreachable(self._first_error) if isinstance(failure, Unreachable) and self._first_error else failure

    def _state(self) -> _Steps[TopicState]:
        name, specs, topic_id = self._kafka.topic, self._library.admin.OffsetSpec, None
        yield [listed := _in_background(self._admin.list_topics, name, PATIENCE)]
        metadata = self._result(listed)
        if metadata.topics[name].error is not None:
            raise self._failure(metadata.topics[name].error)
        if not (partitions := sorted(metadata.topics[name].partitions)):
            raise Unreachable("the topic has no partitions yet")
        lows = yield from self._offsets(partitions, specs.earliest())
        highs = yield from self._offsets(partitions, specs.latest())
        # Only a description has the topic's id, and librdkafka asks nobody but a controller for one.
        if metadata.controller_id in metadata.brokers:
            topics = self._library.TopicCollection([name])
            yield [described := self._admin.describe_topics(topics, request_timeout=PATIENCE)[name]]
            uuid = self._result(described).topic_id
            topic_id = str(uuid) if uuid is not None and uuid.get_most_significant_bits() else None
        extents = {number: Extent(lows[number], highs[number]) for number in partitions}
        return TopicState(metadata.cluster_id, topic_id, extents)

    def _offsets(
        self, partitions: Collection[int], spec: Any, with_open_transactions: bool = False
    ) -> _Steps[dict[int, int]]:
        levels = self._library.IsolationLevel
        level = levels.READ_UNCOMMITTED if with_open_transactions else levels.READ_COMMITTED
        asked = {self._library.TopicPartition(self._kafka.topic, number): spec for number in partitions}
        futures = self._admin.list_offsets(asked, isolation_level=level, request_timeout=PATIENCE)
        yield list(futures.values())
        return {place.partition: self._result(future).offset for place, future in futures.items()}
