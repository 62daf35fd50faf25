"""What a stream does with odd types, changing batches, limits and failures."""

import datetime as dt
import gc
import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from engine import InputError, Job, JobError, StateError
from engine.aggregates import Aggregate
from engine.watermarks import Strategy

JOB = Job(time="ts", window="tumbling(10s)", watermark="monotonic()")
HIGHEST = 2**63 - 1


def log(*seconds, unit="s", **columns):
    return pa.table({"ts": pa.array(seconds, pa.timestamp(unit)), **columns})


TYPED = [
    *(pa.array([-3, 100], type) for type in (pa.int8(), pa.int16(), pa.int32(), pa.int64())),
    *(pa.array([3, 2**type.bit_width - 1], type) for type in (pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64())),
    *(pa.array([-1.5, 2.25]).cast(type) for type in (pa.float16(), pa.float32(), pa.float64())),
    *(pa.array(["", "é" * 200], type) for type in (pa.string(), pa.large_string(), pa.string_view())),
    *(pa.array([b"\0", b"\xff" * 16], type) for type in (pa.binary(), pa.large_binary(), pa.binary_view())),
    *(
        pa.array([Decimal("-1.50"), Decimal("7.25")], kind(5, 2))
        for kind in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)
    ),
    *(pa.array([dt.date(1960, 1, 1), dt.date(2030, 1, 1)], type) for type in (pa.date32(), pa.date64())),
    *(pa.array([1, 2], type) for type in (pa.timestamp("ms", "Asia/Tokyo"), pa.duration("us"), pa.time32("s"))),
    pa.array([False, True]),
    pa.array([b"12345678", b"abcdefgh"], pa.binary(8)),
    pa.array([uuid.UUID(int=1).bytes, uuid.UUID(int=2).bytes], pa.uuid()),
]


@pytest.mark.parametrize("pair", TYPED, ids=lambda pair: str(pair.type))
@pytest.mark.parametrize("rows", [4, 6000])
def test_every_type_is_a_key_and_a_value(pair, rows):
    low, high = pair.to_pylist()
    values = pa.concat_arrays([pair, pa.nulls(1, pair.type), pair[:1]] * (rows // 4))
    table = log(*[1] * rows, value=values)
    by_key = JOB.replace(key="value", partition="value").run(table).windows
    assert by_key["value"].type == (pa.decimal128(5, 2) if pa.types.is_decimal256(pair.type) else pair.type)
    counts = dict(zip(by_key["value"].to_pylist(), by_key["count"].to_pylist(), strict=True))
    assert counts == {low: rows // 2, high: rows // 4, None: rows // 4}

    names = ("min", "max", "first", "last", "count_distinct", "approx_distinct", "collect")
    job = JOB.replace(aggregates={name: f"{name}(value)" for name in names})
    stream = job.start()
    stream.push(table)
    (row,) = job.restore(stream.snapshot()).finish().windows.select(names).to_pylist()
    assert list(row.values()) == [low, high, low, low, 2, 2, [low, high, low] * (rows // 4)]


def test_later_batches_may_have_any_type_that_fits():
    stream = JOB.replace(key="key", aggregates={"total": "sum(n)"}).start()
    results = [
        stream.push(log(1, key=["a"], n=pa.array([1], pa.int32()))),
        stream.push(log(2, key=pa.array(["a"]).dictionary_encode(), n=[2])),
        stream.push(log(13, 3, key=pa.array(["a", "a"], pa.string_view()), n=[4.0, 8.0])),
        stream.push(log(14, key=[None], n=[None]).select(["n", "key", "ts"])),
        stream.finish(),
    ]
    assert pa.concat_tables(each.windows for each in results)["total"].to_pylist() == [3, 4, None]
    assert pa.concat_tables(each.late for each in results)["n"].to_pylist() == [8]


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (log(2, n=["1"]), "began with int32"),
        (log(2, m=[1]), "no column 'n'"),
        ([1], "not a batch of rows"),
    ],
)
def test_a_later_batch_that_does_not_fit_changes_nothing(later, message):
    stream = JOB.replace(aggregates={"total": "sum(n)"}).start()
    stream.push(log(1, n=pa.array([1], pa.int32())))
    with pytest.raises(InputError, match=message):
        stream.push(later)
    assert stream.finish().windows["total"].to_pylist() == [1]


@pytest.mark.parametrize(
    ("later", "total"), [(log(2, n=[2**40]), 2**40 + 1), (log(2, n=[1.5]), 2.5), (log(2, unit="ns", n=[1]), 2)]
)
def test_a_later_batch_may_widen_the_types(later, total):
    stream = JOB.replace(aggregates={"total": "sum(n)"}).start()
    stream.push(log(1, n=pa.array([1], pa.int32())))
    stream.push(later)
    assert stream.finish().windows["total"].to_pylist() == [total]


def test_time_can_move_before_the_types_are_known():
    stream = JOB.start()
    stream.advance(watermark="1970-01-01T00:00:10")
    assert stream.stats.watermark == dt.datetime(1970, 1, 1, 0, 0, 10)
    assert stream.push(log(3, 12)).late["_row"].to_pylist() == [0]


def test_every_result_has_the_schema_of_the_first():
    job = JOB.replace(key="key", emit="changelog", keep="note", on_invalid="reject")
    table = log(1, 12, 3, None, key=["a"] * 4, note=[1, 2, 3, 4])
    stream = job.start(table.schema)
    results = [stream.advance(clock="1969-01-01"), stream.push(table[:0]), stream.push(table), stream.finish()]
    for name in ("windows", "late", "rejected"):
        assert len(pa.concat_tables(getattr(each, name) for each in results))


def test_a_log_with_no_batches_has_no_windows():
    job = JOB.replace(key="key", aggregates={"total": "sum(n)"}, columns={"n": "a + b"}, where="a > 1")
    for result in (job.run([]), job.start().finish()):
        assert result.windows.column_names == ["key", "window_start", "window_end", "total"]
        assert result.stats.rows == len(result.windows) == 0


def test_a_finished_stream_takes_nothing_more():
    stream = JOB.start()
    stream.push(log(1))
    assert stream.finish().stats == stream.stats
    with pytest.raises(StateError, match="has finished"):
        stream.push(log(2))


@pytest.mark.parametrize(
    "values",
    [
        pa.array([HIGHEST, 1]),
        pa.array([-HIGHEST, -2]),
        pa.array([2**64 - 1, 1], pa.uint64()),
        pa.array([10**38 - 1, 1], pa.decimal128(38, 0)),
        pa.array([1 - 10**76, -1], pa.decimal256(76, 0)),
    ],
    ids=lambda values: str(values[0]),
)
def test_a_sum_that_does_not_fit_names_its_window(values):
    job = JOB.replace(key="key", aggregates={"total": "sum(n)"})
    assert job.run(log(1, key=["a"], n=values[:1])).windows["total"].to_pylist() == values[:1].to_pylist()
    stream = job.start()
    stream.push(log(11, 12, key=["a", "a"], n=values))
    with pytest.raises(StateError, match=r"'total' does not fit.*00:00:10.*key a.*sum floats"):
        stream.advance(watermark="1970-01-02")
    with pytest.raises(StateError, match="cannot go on"):
        stream.finish()


def test_a_sum_may_overflow_on_its_way():
    table = log(1, 2, 3, n=[HIGHEST, HIGHEST, -HIGHEST])
    assert JOB.replace(aggregates={"total": "sum(n)"}).run(table).windows["total"].to_pylist() == [HIGHEST]


@pytest.mark.parametrize("window", ["tumbling(1h)", "sliding(1h, 7m)", "cumulative(1h, 1m)", "session(1h)"])
def test_times_whose_windows_overflow_are_invalid(window):
    hour = 3600 * 10**9
    table = log(-HIGHEST - 1, -HIGHEST + 2 * hour, HIGHEST - 2 * hour, HIGHEST - 5, unit="ns")
    job = Job(time="ts", window=window, allowed_lateness="1w", watermark="bounded(1w)")
    with pytest.raises(InputError, match=r"row 0.*do not fit"):
        job.run(table)
    result = job.replace(on_invalid="reject").run(table)
    assert result.rejected["_row"].to_pylist() == [0, 3]
    starts, ends = (result.windows[name].cast(pa.int64()).to_numpy() for name in ("window_start", "window_end"))
    assert len(starts) >= 2
    assert all(0 < int(end) - int(start) <= hour for start, end in zip(starts, ends, strict=True))


@pytest.fixture(scope="module")
def distinct():
    numbers = np.arange(400_000)
    return pa.table({"ts": pa.array(numbers, pa.timestamp("ms")), "id": numbers})


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": "id"}, "open windows. A watermark"),
        ({"partition": "id"}, "partitions"),
        ({"aggregates": {"ids": "count_distinct(id)"}}, "the values that 'ids'"),
    ],
)
def test_the_memory_limit_names_what_grew(distinct, options, cause, threads):
    job = Job(time="ts", window="tumbling(1h)", **options)
    with pytest.raises(StateError, match=f"memory_limit of 1,000,000.*{cause}"):
        job.run(distinct, memory_limit="1MB", threads=threads)
    assert not [thread for thread in threading.enumerate() if thread.name == "floodmark"]


def test_a_million_partitions():
    numbers = np.arange(1_000_000)
    stream = JOB.replace(partition="device", idle_after="100s").start()
    stream.push(pa.table({"ts": pa.array(numbers, pa.timestamp("ms")), "device": numbers}))
    assert len(stream.partitions) == 1_000_000
    assert stream.stats.held_by == 899_999


@pytest.mark.parametrize("window", ["tumbling(1s)", "sliding(2s, 1s)", "cumulative(2s, 1s)", "session(1s)"])
def test_state_is_flat_when_keys_never_repeat(distinct, window):
    stream = JOB.replace(key="id", window=window).start(threads=1)
    sizes = [stream.push(batch).stats.state_bytes for batch in distinct.to_batches(10_000)]
    assert max(sizes) < 1.5 * max(sizes[:5])


def test_streams_run_side_by_side(distinct):
    job = JOB.replace(key="id", window="session(1s)")
    with ThreadPoolExecutor(3) as pool:
        assert [len(each.windows) for each in pool.map(job.run, [distinct] * 3)] == [len(distinct)] * 3


def test_a_replay_that_is_dropped_stops_its_threads(distinct):
    results = JOB.replay(pa.concat_tables([distinct] * 20), threads=3)
    next(results)
    assert [thread for thread in threading.enumerate() if thread.name == "floodmark"]
    del results
    gc.collect()
    assert not [thread for thread in threading.enumerate() if thread.name == "floodmark"]


def test_rows_before_a_bad_one_give_their_results(distinct):
    rows = 0
    with pytest.raises(InputError, match="row 400000"):
        for result in JOB.replay(pa.concat_tables([distinct, log(None, unit="ms", id=[0])]), threads=3):
            rows = result.stats.rows
    assert rows == len(distinct)


ENDLESS = """
import numpy as np, pyarrow as pa, sys
from engine import Job
log = pa.table({"ts": pa.array(np.zeros(1 << 20, np.int64), pa.timestamp("s")), "id": np.arange(1 << 20)})
log = pa.concat_tables([log] * 20_000)
results = Job(time="ts", key="id", window="tumbling(1s)").replay(log, threads=int(sys.argv[1]))
next(results)
print(flush=True)
list(results)
"""


@pytest.mark.parametrize("threads", ["1", "3"])
def test_ctrl_c_stops_a_run(threads):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ENDLESS, threads], **pipes) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        try:
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


class Failing(Strategy):
    def watermarks(self, times, clocks):
        raise ZeroDivisionError("of its own")


def test_a_failure_midway_is_a_state_error():
    stream = JOB.replace(watermark=Failing()).start()
    with pytest.raises(StateError, match="ZeroDivisionError: of its own"):
        stream.push(log(1))
    with pytest.raises(StateError, match="cannot go on"):
        stream.push(log(1))


class Total(Aggregate):
    def lift(self, values, times):
        return (values,)

    def combine(self, states, starts):
        return (np.add.reduceat(states[0], starts),)

    def lower(self, states):
        return states[0]


def test_a_users_aggregate_keeps_one_state_for_each_window(distinct):
    stream = Job(time="ts", window="tumbling(1h)", aggregates={"total": Total("id")}).start()
    assert stream.push(distinct).stats.state_bytes < 300_000
    assert stream.finish().windows["total"].to_pylist() == [sum(range(len(distinct)))]


def test_a_users_aggregate_must_keep_its_contract():
    class Bare(Total):
        def lift(self, values, times):
            return values

    with pytest.raises(JobError, match="must return a tuple"):
        JOB.replace(aggregates={"total": Bare("n")}).run(log(1, n=[1]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": "usr"}, InputError, "no column 'usr'.*'user'"),
        ({"key": "tags"}, InputError, "cannot be a key"),
        ({"aggregates": {"total": "sum(user)"}}, InputError, "needs numbers"),
        ({"aggregates": {"low": "min(tags)"}}, InputError, "takes numbers, strings and times"),
        ({"where": "user"}, JobError, "true or false"),
        ({"window": "session(column=user)"}, InputError, "Give durations"),
        ({"window": "calendar(day, tz=Europe/Paris)"}, JobError, "Set time_zone"),
        ({"partition": "ts", "known_partitions": ["soon"]}, JobError, "lists 'soon'"),
    ],
)
def test_a_job_that_does_not_fit_the_log(options, error, message):
    with pytest.raises(error, match=message):
        JOB.replace(**options).run(log(1, user=["a"], tags=[["x"]]))


@pytest.mark.parametrize(
    ("time", "options"),
    [
        ("20250129-100000", {"time_format": "%Y%m%d-%H%M%S"}),
        ("2025-01-29T10:00:00+09:00", {"time_zone": "Asia/Tokyo"}),
        ("2025-01-29 10:00:00", {"time_zone": "Asia/Tokyo"}),
    ],
)
def test_where_reads_text_times_as_the_job_does(time, options):
    for bound, accepted in (("09:59", 1), ("10:01", 0)):
        job = JOB.replace(where=f"ts >= '2025-01-29 {bound}'", **options)
        assert job.run(pa.table({"ts": [time]})).stats.accepted == accepted
    with pytest.raises(InputError, match="garbage"):
        job.run(pa.table({"ts": [time, "garbage"]}))


def test_where_compares_nanoseconds():
    job = JOB.replace(where="ts >= '1970-01-01T00:00:00.0000005'")
    assert job.run(log(499, 500, unit="ns")).stats.filtered == 1


def test_floats_are_never_narrowed_silently():
    first, job = log(1, key=pa.array([1], pa.float32())), JOB.replace(key="key")
    assert len(job.run([first, log(1, 1, key=[0.5, float("nan")])]).windows) == 3
    assert sorted(job.run([first, log(1, key=[16777217.0])]).windows["key"].to_pylist()) == [1, 16777217]


def test_jobs_differ_in_the_middle_of_a_long_list():
    def job(middle):
        return JOB.replace(where=pc.field("n").isin([*range(50), middle, *range(51, 100)]))

    assert job(50) == job(50) != job(500)


@pytest.mark.parametrize("later", [log(2, extra=[1], meta=[{"a": 1}]), log(2, meta=[{"a": 1, "extra": 1}])])
def test_a_column_that_comes_later_is_kept(later):
    first, job = log(100, meta=[{"a": 1}]), JOB.replace(keep=True)
    stream = job.start()
    stream.push(first)
    for result in (stream.push(later), job.run([first, later])):
        assert result.late.select(later.column_names).to_pylist() == later.to_pylist()


def test_frames_may_grow_their_categories_and_hold_anything_unused():
    def frame(second, keys):
        times = pd.to_datetime([second] * keys, unit="s")
        return pd.DataFrame({"ts": times, "key": pd.Categorical(map(str, range(keys))), "odd": [1, "a"] * (keys // 2)})

    stream = JOB.replace(key="key").start()
    stream.push(frame(100, 2))
    assert stream.push(frame(1, 300)).late["key"].to_pylist() == list(map(str, range(300)))


@pytest.mark.parametrize("empty", [log(key=pa.array([], pa.float64())), pd.DataFrame({"ts": [], "key": []})])
def test_an_empty_first_batch_does_not_fix_the_types(empty):
    stream = JOB.replace(key="key").start()
    stream.push(empty)
    stream.advance(watermark="1970-01-01T00:00:10")
    assert stream.push(log(1, 11, key=["a", "b"])).late["key"].to_pylist() == ["a"]


def test_sessions_come_in_order_when_their_expiry_saturates():
    times = [(1_700_000_000 + 10 * n) * 10**9 for n in range(5)]
    job = Job(time="ts", window="session(1s)", allowed_lateness="100000d")
    assert job.run(log(*times, unit="ns")).windows["window_start"].cast(pa.int64()).to_pylist() == times


def test_a_known_partition_must_fit_its_column():
    with pytest.raises(JobError, match=r"lists 1\.5"):
        JOB.replace(partition="part", known_partitions=[1.5]).run(log(1, part=[1]))


def test_a_computed_column_cannot_be_kept():
    with pytest.raises(JobError, match="is computed"):
        JOB.replace(columns={"twice": "n * 2"}, keep="twice")


def test_a_lazy_frame_that_fails_is_an_input_error():
    with pytest.raises(InputError, match="LazyFrame failed"):
        JOB.run(pl.LazyFrame({"ts": ["soon"]}).select(pl.col("ts").str.to_datetime("%Y-%m-%d")))
