"""What holds for the stream of a job holds for that of a join. Each test feeds a join through its left side."""

import threading
from datetime import datetime

import pyarrow as pa
import pytest
from prometheus_client import CollectorRegistry

from engine import InputError, Job, JobError, Join, Side, StateError
from engine.metrics import Collector

READING = {"time": "ts", "key": "k", "watermark": "bounded(5s)", "partition": "p"}
SCHEMA = pa.schema({"ts": pa.timestamp("s"), "k": pa.string(), "p": pa.string(), "v": pa.int64()})


def rows(*times, k="a", p="x", v=1):
    return pa.table(
        {
            "ts": pa.array(times, pa.timestamp("s")),
            **{n: [each] * len(times) for n, each in (("k", k), ("p", p), ("v", v))},
        }
    )


class OfJob:
    """Each row is alone in a window of one second, and comes out with its value."""

    def __init__(self, **options):
        self.query = Job(**READING | options, window="tumbling(1s)", aggregates={"v": "sum(v)"})

    def start(self, schema=None, **options):
        return self.query.start(schema, **options)

    def push(self, stream, batch):
        return stream.push(batch)

    def own(self, result_or_stats):
        return result_or_stats

    def output(self, result):
        return result.windows


class OfJoin:
    """Each row comes out unmatched. The right side has its types, and only its time moves."""

    def __init__(self, **options):
        self.query = Join(Side(**READING | options), Side(time="ts", key="k", keep=[]), "interval(0s, 0s)", how="left")

    def start(self, schema=None, **options):
        return self.query.start(schema, SCHEMA, **options)

    def push(self, stream, batch):
        return stream.push(left=batch)

    def own(self, result_or_stats):
        return result_or_stats.left

    def output(self, result):
        return result.joined


@pytest.fixture(params=[OfJob, OfJoin])
def kind(request):
    return request.param


def values(way, *results):
    return sorted(value for each in results for value in way.output(each)["v"].to_pylist())


def test_every_row_is_counted_once(kind):
    way = kind(on_invalid="reject", where="v > 0")
    stream = way.start()
    result = way.push(stream, pa.concat_tables([rows(20, 3, None), rows(21, v=0)]))
    stats = way.own(stream.stats)
    assert (stats.rows, stats.accepted, stats.late, stats.rejected, stats.filtered) == (4, 1, 1, 1, 1)
    assert [each["_row"].to_pylist() for each in (way.own(result).late, way.own(result).rejected)] == [[1], [2]]


@pytest.mark.parametrize("bad", [rows(30, None), rows(30).drop_columns("ts"), [1]])
def test_a_push_that_fails_changes_nothing(kind, bad):
    way = kind()
    stream = way.start()
    first = way.push(stream, rows(1, 2))
    before = stream.snapshot()
    with pytest.raises(InputError):
        way.push(stream, pa.concat_tables([rows(25, v=0.5), rows(None, v=0.5)]))  # It would also have widened a type.
    with pytest.raises(InputError):
        way.push(stream, bad)
    assert stream.snapshot() == before
    assert values(way, first, way.push(stream, rows(3)), stream.finish()) == [1, 1, 1]


def test_a_push_that_fails_does_not_settle_the_zone(kind):
    way = kind()
    stream = way.start(SCHEMA.set(0, pa.field("ts", pa.string())))
    with pytest.raises(InputError):
        way.push(stream, [{"ts": each, "k": "a", "p": "x", "v": 1} for each in ("1970-01-01T00:00:01Z", "never")])
    result = way.push(stream, [{"ts": "1970-01-01T00:00:01", "k": "a", "p": "x", "v": 7}])
    assert values(way, result, stream.finish()) == [7]


@pytest.mark.parametrize("schema", [None, SCHEMA])
@pytest.mark.parametrize("restores", [False, True])
def test_time_can_move_before_the_first_row(kind, schema, restores):
    way = kind()
    stream = way.start(schema)
    stream.advance(watermark="1970-01-01T00:00:10")
    stream = way.query.restore(stream.snapshot()) if restores else stream
    assert way.own(stream.stats).watermark == datetime(1970, 1, 1, 0, 0, 10)
    assert way.own(way.push(stream, rows(3, 12))).late["_row"].to_pylist() == [0]


def test_an_early_advance_with_an_offset_is_not_compared_with_zoneless_rows(kind):
    way = kind()
    stream = way.query.start()
    stream.advance(watermark="1970-01-01T02:00:10+02:00")
    with pytest.raises(InputError, match="have no zone"):
        way.push(stream, rows(3))


def test_an_empty_frame_does_not_fix_the_types(kind):
    way = kind()
    stream = way.start()
    way.push(stream, rows(1, k=0.5).select(SCHEMA.names)[:0])
    assert way.output(way.push(stream, rows(1))).schema.field("k").type == pa.string()


def test_declared_types_give_every_result_one_schema(kind):
    way = kind()
    stream = way.start(SCHEMA)
    results = [
        stream.advance(clock="1969-01-01"),
        way.push(stream, rows(1)[:0]),
        way.push(stream, rows(20, 1)),
        stream.finish(),
    ]
    assert (
        len(pa.concat_tables(map(way.output, results)))
        == len(pa.concat_tables(way.own(each).late for each in results))
        == 1
    )


def test_a_snapshot_goes_on_with_any_number_of_threads(kind):
    way = kind()
    stream = way.start(threads=1)
    first = way.push(stream, rows(1, 20, v=1))
    restored = way.query.restore(stream.snapshot(), threads=3)
    for each in (stream, restored):
        assert values(way, first, way.push(each, rows(2, 21, v=2.5)), each.finish()) == [1, 1, 2.5]
        assert way.own(each.stats).late == 1


def test_partitions_are_listed_and_collected(kind):
    way, registry = kind(), CollectorRegistry()
    stream, labels = way.start(), {"stream": "default"} | ({"side": "left"} if kind is OfJoin else {})
    registry.register(Collector(stream))
    way.push(stream, pa.concat_tables([rows(10, p="slow"), rows(30, 31, p="quick")]))
    listed = [row for row in stream.partitions.to_pylist() if row.get("side") != "right"]
    assert [(row["partition"], row["rows"], row["watermark"].second) for row in listed] == [
        ("slow", 1, 5),
        ("quick", 2, 26),
    ]
    assert registry.get_sample_value("floodmark_input_rows_total", labels) == 3
    assert registry.get_sample_value("floodmark_held_by", labels | {"partition": "slow"}) == 1
    assert registry.get_sample_value("floodmark_state_bytes", {"stream": "default"}) == stream.stats.state_bytes


def test_a_finished_stream_takes_nothing_and_can_still_be_read(kind):
    way = kind()
    stream = way.start()
    way.push(stream, rows(1))
    stream.finish()
    for call in (
        lambda: way.push(stream, rows(2)),
        stream.finish,
        stream.snapshot,
        lambda: stream.advance(clock="1971-01-01"),
    ):
        with pytest.raises(StateError, match="has finished"):
            call()
    assert stream.explain().fired and way.own(stream.stats).rows == 1 and len(stream.partitions)


def test_a_stream_past_its_limit_refuses_further_use(kind):
    way = kind(watermark="never()")
    stream = way.start(memory_limit="200kB")
    with pytest.raises(StateError, match="past the memory_limit"):
        way.push(stream, rows(*range(50_000)))
    for call in (lambda: way.push(stream, rows(1)), stream.snapshot, stream.explain):
        with pytest.raises(StateError, match="cannot go on"):
            call()


def test_looking_ahead_is_refused(kind):
    with pytest.raises(JobError, match="which a stream cannot"):
        kind(watermark="hindsight()").start()


def test_calls_from_several_threads_take_turns(kind):
    way = kind(watermark="never()")
    stream = way.start()

    def feed(start):
        for time in range(start, start + 20):
            way.push(stream, rows(time))

    threads = [threading.Thread(target=feed, args=(100 * number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert values(way, stream.finish()) == [1] * 60
