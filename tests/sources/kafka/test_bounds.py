"""Where the reading of a topic starts and ends."""

import random
import shutil
import warnings
from contextlib import closing, suppress
from unittest import mock

import pyarrow.parquet as pq
import pytest

from engine import Join, Side, StateError
from engine._sources.kafka.reading import TopicReader
from tests.brokers import Topic, events
from tests.stored import VERSIONS
from tests.stored.topics import JOB, at, filled_topic, interrupt_after

NUMBERED = JOB.replace(aggregates={"all": "collect(n)"})


def collected(windows):
    return sorted(value for values in windows["all"].to_pylist() for value in values)


def send_at_random(topic, rng, sent, count):
    """Send numbered messages with timestamps in no order, and append each one's second to `sent`."""
    numbers = range(len(sent), len(sent) + count)
    sent += [rng.randrange(100) for _ in numbers]
    topic.send((rng.randrange(3), sent[n] * 1000, {"ts": sent[n], "n": n}) for n in numbers)


def test_a_message_from_the_future_hides_no_other(topic):
    topic.send(events(0, 1, 2, 10**8, 3, 4, 10**8))
    assert collected(JOB.run(topic.source(end=at(5))).windows) == [1, 2, 3, 4]
    assert collected(JOB.run(topic.source(start=at(5))).windows) == [10**8] * 2


def test_a_start_and_an_end_select_by_each_timestamp(topic):
    rng, sent = random.Random(0), []
    send_at_random(topic, rng, sent, 300)
    for start, end in (sorted(rng.sample(range(101), 2)) for _ in range(4)):
        result = NUMBERED.run(topic.source(start=at(start), end=at(end)))
        assert collected(result.windows) == [n for n, second in enumerate(sent) if start <= second < end]


@pytest.mark.parametrize("seed", range(3))
def test_calls_with_any_ends_take_each_message_once(topic, tmp_path, seed):
    rng, sent = random.Random(seed), []
    folders = {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}
    taken = set()
    for end in (50, *rng.sample(range(20, 100), 3)):
        send_at_random(topic, rng, sent, 40)
        source = topic.source(start=at(10), end=at(end))
        with suppress(KeyboardInterrupt), interrupt_after(len(taken) + rng.randrange(12)):
            NUMBERED.write(source, **folders, finish=False, checkpoint_every=5)
        taken |= {n for n, second in enumerate(sent) if 10 <= second < end}
        assert NUMBERED.write(source, **folders, finish=False).rows == len(taken)
    NUMBERED.write(topic.source(), **folders)
    assert collected(pq.read_table(tmp_path / "out/windows")) == [n for n, second in enumerate(sent) if second >= 10]


@pytest.mark.parametrize(("status", "end", "more"), [("running", at(7), []), ("waiting", "now", [7, 8, 9])])
def test_a_released_checkpoint_goes_on_between_the_offsets_that_it_chose(tmp_path, status, end, more):
    shutil.unpack_archive(VERSIONS[1] / "topics.tar.xz", tmp_path)
    with closing(filled_topic()) as topic:
        JOB.write(topic.source(start=at(2), end=end), tmp_path / status / "out", checkpoint=tmp_path / status / "saved")
    assert collected(pq.read_table(tmp_path / status / "out/windows")) == [1, 2, 3, 4, 5, 6, *more]


def stopped_while_waiting():
    return mock.patch.object(TopicReader, "_in_order", side_effect=KeyboardInterrupt)


@pytest.mark.parametrize("earlier", [[], [1]])
@pytest.mark.parametrize("saved", ["saved", "out/_saved"])
def test_latest_is_kept_by_a_run_that_stops_before_its_first_message(topic, tmp_path, earlier, saved):
    topic.send(events(0, *earlier))
    folders = {"out": tmp_path / "out", "checkpoint": tmp_path / saved}
    with pytest.raises(KeyboardInterrupt), stopped_while_waiting():
        JOB.write(topic.source(start="latest", end=None), **folders)
    topic.send(events(0, 61) + events(2, 62))
    with pytest.raises(KeyboardInterrupt), interrupt_after(0), warnings.catch_warnings(action="ignore"):
        JOB.write(topic.source(start="latest", end=None), **folders, checkpoint_every=1)
    JOB.write(topic.source(start="latest"), **folders)
    assert collected(pq.read_table(tmp_path / "out/windows")) == [61, 62]


@pytest.mark.filterwarnings("ignore:Under the watermark never")
@pytest.mark.parametrize(("start", "earlier"), [("latest", [1]), ("latest", []), ("earliest", [])])
def test_a_first_call_that_finds_no_message_stores_its_place(topic, tmp_path, start, earlier):
    topic.send(events(0, *earlier))
    folders = {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}
    for _ in range(2):
        assert JOB.write(topic.source(start=start), **folders, finish=False).rows == 0
    topic.send(events(0, 61) + events(2, 62))
    assert JOB.write(topic.source(start=start), **folders, finish=False).rows == 2
    JOB.write(topic.source(start=start), **folders)
    assert collected(pq.read_table(tmp_path / "out/windows")) == [61, 62]


def test_a_damaged_start_is_an_error(topic, tmp_path):
    source, folders = (
        topic.source(start="latest", end=None),
        {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"},
    )
    with pytest.raises(KeyboardInterrupt), stopped_while_waiting():
        JOB.write(source, **folders)
    (path,) = folders["checkpoint"].iterdir()
    path.write_text("[")
    with pytest.raises(StateError, match="start afresh"):
        JOB.write(source, **folders)


def test_both_sides_of_a_join_fix_latest_before_either_waits(topic, tmp_path):
    side, folders = Side(time="ts", time_unit="s"), {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}
    join = Join(side, side, "asof()")
    with closing(Topic()) as other:
        with pytest.raises(KeyboardInterrupt), stopped_while_waiting():
            join.write(*(each.source(start="latest", end=None) for each in (topic, other)), **folders)
        topic.send(events(0, 2))
        other.send(events(0, 1))
        assert join.write(*(each.source(start="latest") for each in (topic, other)), **folders).emitted == 1
