"""Watches that a topic is still the one that was being read.

Brokers may disagree about a topic for half a minute. An answer that contradicts the reader therefore raises only a
doubt, and the run stops once every answer has done so for long enough.
"""

from collections.abc import Callable, Collection, Mapping
from time import monotonic, sleep
from typing import NamedTuple

from engine._errors import AFRESH, InputError
from engine._sources.kafka import inspecting
from engine._sources.kafka.client import TopicMissing, Unreachable
from engine._sources.kafka.inspecting import Inspector, Question, TopicState

CHECK_SECONDS, _RETRY_SECONDS = 3.0, 0.5
DOUBT_SECONDS, BRIEF_DOUBT_SECONDS = 30.0, 2.0
"""The brief doubt is for what lagging metadata hardly explains: another id, or a topic that was never seen."""
_SLOW_SECONDS = 2.0


class Doubt(NamedTuple):
    error: InputError
    seconds: float


def recreated(topic: str, sign: str) -> InputError:
    return InputError(
        f"The topic {topic!r} is not the one that was being read: {sign}. It has been deleted and made again, or cut "
        f"back. With a checkpoint, {AFRESH}."
    )


def doubt_about(
    topic: str, state: TopicState, known_id: str | None, partitions: Collection[int], least_ends: Mapping[int, int]
) -> Doubt | None:
    """Compare an answer with the id, the partitions and the offsets that the topic is known to have had."""
    if None not in (known_id, state.topic_id) and known_id != state.topic_id:
        return Doubt(recreated(topic, f"its id is {state.topic_id}, and was {known_id}"), BRIEF_DOUBT_SECONDS)
    if absent := sorted(set(partitions) - state.extents.keys()):
        return Doubt(recreated(topic, f"it has no partition {absent[0]}"), DOUBT_SECONDS)
    for number, offset in least_ends.items():
        if (high := state.extents[number].high) < offset:
            sign = f"its partition {number} ends at offset {high:,}, short of {offset:,}"
            return Doubt(recreated(topic, sign), DOUBT_SECONDS)
    return None


class TopicWatch:
    """Asks for the topic's state every few seconds, without holding up the caller."""

    def __init__(self, inspector: Inspector, check: Callable[[TopicState], Doubt | None], *, is_known: bool) -> None:
        """`is_known` says that the topic has been seen before, so that its name cannot be a mistake."""
        self._inspector, self._check, self._is_known = inspector, check, is_known
        self._question: Question[TopicState] | None = None
        self._answered_at, self._pause = monotonic(), 0.0
        self._doubted_since: float | None = None
        self.failure: Unreachable | None = None
        """Why the latest question got no answer, if it got none."""
        self.is_confirmed = False
        """Whether the latest answer agreed with the reader, and the reader has met no error since."""

    @property
    def is_well(self) -> bool:
        is_slow = self._question is not None and monotonic() - self._question.asked_at > _SLOW_SECONDS
        return self.is_confirmed and not is_slow

    def suspect(self) -> None:
        """Ask again soon, because something has gone wrong."""
        self.is_confirmed, self._pause = False, min(self._pause, _RETRY_SECONDS)

    def new_state(self, seconds: float = 0) -> TopicState | None:
        """Return the state if an answer that raises no doubt comes within `seconds`."""
        if self._question is None:
            if monotonic() - self._answered_at < self._pause:
                sleep(seconds)
                return None
            self._question = self._inspector.state()
        state, doubt = None, None
        try:
            if (state := self._question.answer(seconds)) is None:
                return None
            self.failure, doubt = None, self._check(state)
        except Unreachable as failure:
            self.failure = Unreachable(str(failure))  # The traceback would keep the old connections open.
        except TopicMissing as error:
            self.failure = None
            doubt = Doubt(InputError(str(error)), DOUBT_SECONDS if self._is_known else BRIEF_DOUBT_SECONDS)
        self._question, self._answered_at = None, monotonic()
        if doubt is None:
            self._doubted_since = None
        elif self._doubted_since is None:
            self._doubted_since = monotonic()
        elif monotonic() - self._doubted_since >= doubt.seconds:
            raise doubt.error
        self.is_confirmed = state is not None and doubt is None
        self._pause = CHECK_SECONDS if self.is_confirmed else _RETRY_SECONDS
        if self.is_confirmed:
            return state
        self._inspector.close()  # The next question may reach a broker that knows better.
        return None

    def first_state(self) -> TopicState:
        """Wait for a state that raises no doubt. Raise `Unreachable` if the brokers do not answer in time."""
        deadline = monotonic() + inspecting.PATIENCE
        while (state := self.new_state(_RETRY_SECONDS / 5)) is None:
            if self.failure is not None and monotonic() >= deadline:
                raise self.failure
        return state
