"""Answers from a broker whose metadata lags. No broker lags on demand, so the answers are altered on their way."""

from contextlib import closing

import pytest

from engine import InputError, Job
from engine._sources.kafka import fetching, reading, watching
from engine._sources.kafka.client import TopicMissing
from engine._sources.kafka.inspecting import Extent, Inspector
from engine._sources.kafka.spans import span_of
from tests.brokers import events, until

JOB = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()")


def unknown_topic(state):
    raise TopicMissing("The topic does not exist.")


LAGS = {
    "does not exist": unknown_topic,
    "no partition 2": lambda state: state._replace(extents={0: state.extents[0], 1: state.extents[1]}),
    "short of 1": lambda state: state._replace(extents=state.extents | {2: Extent(0, 0)}),
}


@pytest.fixture
def stale_answers(monkeypatch):
    """A list of functions, each of which alters one of the next answers."""
    pending, real = [], Inspector._state

    def altered(self):
        state = yield from real(self)
        return pending.pop()(state) if pending else state

    monkeypatch.setattr(Inspector, "_state", altered)
    for name in ("CHECK_SECONDS", "_RETRY_SECONDS"):
        monkeypatch.setattr(watching, name, 0.05)
    return pending


@pytest.mark.parametrize("sign", LAGS)
def test_a_call_waits_out_stale_answers_but_not_lasting_ones(mock_topic, folders, stale_answers, sign, monkeypatch):
    mock_topic.send(events(2, 1))
    JOB.write(mock_topic.source(), **folders, finish=False)
    mock_topic.send(events(2, 2))
    with monkeypatch.context() as patch, pytest.raises(InputError, match=sign):
        patch.setattr(watching, "DOUBT_SECONDS", 0.2)
        stale_answers += [LAGS[sign]] * 100
        JOB.write(mock_topic.source(), **folders)
    del stale_answers[3:]
    assert JOB.write(mock_topic.source(), **folders).rows == 2


def test_a_follower_goes_on_through_stale_answers(mock_topic, stale_answers):
    mock_topic.send(events(2, 1))
    with closing(JOB.replay(mock_topic.source(end=None))) as results:
        until(results, lambda each: each.stats.rows)
        stale_answers += LAGS.values()
        until(results, lambda _: not stale_answers)
        mock_topic.send(events(2, 2))
        assert until(results, lambda each: each.stats.rows > 1).stats.rows == 2


def test_a_partition_that_is_far_ahead_is_not_fetched(topic, monkeypatch):
    monkeypatch.setattr(reading, "QUEUED_BYTES", 20_000)
    monkeypatch.setattr(fetching, "_POLL_MESSAGES", 100)
    for start in range(0, 3000, 500):
        topic.send(events(0, *range(3000 + start, 3500 + start)) + events(1, *range(start, start + 500)))
    reader, given = reading.TopicReader(topic.source(), span_of(topic.source()), with_keys=False), 0
    for item in reader.read():
        given += getattr(item, "num_rows", 0)
        assert reader.count - given < 1000
    assert given == 6000
