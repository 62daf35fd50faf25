"""Faults that users of other engines have reported, each reduced to a few rows. Times are seconds."""

import time
from datetime import UTC, datetime, timedelta
from itertools import combinations, pairwise, permutations

import numpy as np
import pyarrow as pa
import pytest

from engine import Job
from tests.compare import output_of, rows_of

SECOND = 10**9


def make_job(**options):
    return Job(**{"time": "ts", "window": "tumbling(10s)", "watermark": "monotonic()"} | options)


def seconds(times):
    return pa.array([round(each * 1000) for each in times], pa.timestamp("ms", "UTC"))


def log(*times, **columns):
    return pa.table({"ts": seconds(times), **columns})


def at(second):
    return datetime.fromtimestamp(second, UTC)


def spans(*results, columns=("count",)):
    """(start, end, count) of each emitted row."""
    rows = output_of(*results).windows
    return [(row["window_start"] / SECOND, row["window_end"] / SECOND, *(row[c] for c in columns)) for row in rows]


def calendar_bounds(window, *instants):
    times = pa.array([datetime.fromisoformat(each) for each in instants], pa.timestamp("s", "UTC"))
    windows = make_job(window=window, watermark="never()").run(pa.table({"ts": times})).windows
    return [
        [f"{row[bound]:%Y-%m-%dT%H:%MZ}" for bound in ("window_start", "window_end")] for row in windows.to_pylist()
    ]


def test_a_quiet_keys_window_closes():
    stream = make_job(key="key").start()
    assert spans(stream.push(log(1, 2, key=["a", "b"]))) == []
    assert sorted(spans(stream.push(log(12, key=["a"])), columns=["key"])) == [(0, 10, "a"), (0, 10, "b")]
    assert spans(stream.advance(watermark=at(20)), columns=["key"]) == [(10, 20, "a")]
    assert spans(stream.advance(watermark=at(20)), stream.finish()) == []


def test_an_empty_partition_is_named_as_what_blocks_the_stream():
    stream = make_job(partition="part", known_partitions=[0, 1]).start()
    assert spans(stream.push(log(1, 12, 25, part=[0, 0, 0]))) == []
    assert stream.stats.held_by == 1


def test_an_empty_partition_turns_idle():
    stream = make_job(partition="part", known_partitions=[0, 1], idle_after="5s").start()
    assert spans(stream.push(log(1, 12, 25, part=[0, 0, 0]))) == [(0, 10, 1), (10, 20, 1)]


def test_a_slow_reader_is_not_taken_for_idle():
    stream = make_job(window="tumbling(10ms)", partition="part", known_partitions=[0, 1], idle_after="30ms").start()
    for second in (0.001, 0.012, 0.025):
        assert spans(stream.push(log(second, part=[0]))) == []
        time.sleep(0.04)
    assert spans(stream.push(log(0.032, part=[0]))) == [(0, 0.01, 1), (0.01, 0.02, 1), (0.02, 0.03, 1)]


@pytest.mark.parametrize("cuts", [cuts for count in range(3) for cuts in combinations([1, 2], count)])
def test_results_do_not_change_with_batch_size(cuts):
    stream, rows = make_job().start(), log(1, 12, 3)
    results = [*(stream.push(rows[start:end]) for start, end in pairwise([0, *cuts, 3])), stream.finish()]
    assert spans(*results) == [(0, 10, 1), (10, 20, 1)]
    assert [row["_row"] for row in output_of(*results).late] == [2]


def test_dropped_rows_are_visible():
    result = make_job(allowed_lateness="10s", emit="updates").run(log(1, 12, 3, 21, 4))
    assert spans(result, columns=["count", "_firing"])[:2] == [(0, 10, 1, "on_time"), (0, 10, 2, "late")]
    assert result.late.to_pylist() == [{"ts": at(4), "_row": 4, "_watermark": at(21)}]


@pytest.mark.parametrize(("delay", "lost"), [("0s", 2), ("3s", 1), ("6s", 0)])
def test_a_row_behind_the_watermark_is_not_always_lost(delay, lost):
    assert make_job(watermark=f"bounded({delay})").run(log(1, 12, 8, 25, 19)).stats.late == lost


@pytest.mark.parametrize("times", [(0, 120, 86_400, 180, 240), (86_400, 0, 60)])
def test_one_fast_clock_does_not_make_later_rows_late(times):
    job = make_job(window="tumbling(1m)")
    assert job.run(log(*times)).stats.late == 2
    assert job.replace(confirm_rows=2).run(log(*times)).stats.late == 0


def test_time_moves_on_after_a_real_outage():
    stream = make_job(window="tumbling(1m)", confirm_rows=2).start()
    assert spans(stream.push(log(0, 120, 86_400, 86_401, 86_402))) == [(0, 60, 1), (120, 180, 1)]


@pytest.mark.parametrize("times", list(permutations([0, 8, 4])))
def test_sessions_do_not_depend_on_input_order(times):
    assert spans(make_job(window="session(5s)", watermark="bounded(10s)").run(log(*times))) == [(0, 13, 3)]


def test_merged_sessions_are_withdrawn():
    job = make_job(window="session(5s)", key="key", allowed_lateness="20s", emit="changelog")
    changes = spans(job.run(log(0, 8, 14, 4, key=list("aaba"))), columns=["count", "_diff", "key"])
    of_a = [change[:4] for change in changes if change[4] == "a"]
    assert of_a[:2] == [(0, 5, 1, 1), (8, 13, 1, 1)]
    assert sorted(of_a[2:4]) == [(0, 5, 1, -1), (8, 13, 1, -1)]
    assert of_a[4:] == [(0, 13, 3, 1)]


def test_a_row_whose_own_window_equals_the_merged_session_forgets_nothing():
    rows = log(0, 3, 0, gap=[timedelta(seconds=gap) for gap in (5, 7, 10)])
    assert spans(make_job(window="session(column=gap)").run(rows)) == [(0, 10, 3)]


def test_no_extra_window_when_size_is_no_multiple_of_slide():
    assert spans(make_job(window="sliding(5500ms, 5s)").run(log(513.04))) == [(510, 515.5, 1)]


def test_a_job_finer_than_its_times_gets_finer_bounds():
    result = make_job(window="sliding(5500ms, 5s)").run(pa.table({"ts": pa.array([513], pa.timestamp("s"))}))
    assert spans(result) == [(510, 515.5, 1)]
    assert result.windows["window_end"].type == pa.timestamp("ms")


def test_times_before_1970_are_rounded_down():
    assert spans(make_job().run(log(-11, -1, 0))) == [(-20, -10, 1), (-10, 0, 1), (0, 10, 1)]


def test_first_and_last_follow_event_time():
    job = make_job(aggregates={"first": "first(price)", "last": "last(price)"})
    assert spans(job.run(log(8, 3, price=[900, 1000])), columns=["first", "last"]) == [(0, 10, 1000, 900)]


def test_days_with_an_offset_do_not_slip_at_a_clock_change():
    assert calendar_bounds("calendar(day, tz=Europe/Paris, offset=6h)", "2023-03-25T14:56Z", "2023-03-26T14:56Z") == [
        ["2023-03-25T05:00Z", "2023-03-26T04:00Z"],
        ["2023-03-26T04:00Z", "2023-03-27T04:00Z"],
    ]


def test_a_repeated_local_hour_is_two_windows():
    assert calendar_bounds("calendar(hour, tz=America/Chicago)", "2021-11-07T06:30Z", "2021-11-07T07:30Z") == [
        ["2021-11-07T06:00Z", "2021-11-07T07:00Z"],
        ["2021-11-07T07:00Z", "2021-11-07T08:00Z"],
    ]


def test_months_follow_the_zone():
    assert calendar_bounds("calendar(month, tz=Europe/Amsterdam)", "2020-10-24T22:00Z") == [
        ["2020-09-30T22:00Z", "2020-10-31T23:00Z"]
    ]


@pytest.mark.parametrize("watermark", ["monotonic()", "never()"])
@pytest.mark.parametrize(
    ("window", "count"),
    [("tumbling(1ms)", 10), ("sliding(2ms, 1ms)", 20), ("cumulative(2ms, 1ms)", 20), ("session(1ms)", 10)],
)
def test_cost_follows_the_rows_and_not_the_time_span(window, count, watermark):
    """Walking the 300 billion empty windows, or clock periods, between these rows would never end."""
    job = make_job(window=window, watermark=watermark)
    rows = log(*(year * 365 * 86_400 for year in range(10)))
    assert len(job.run(rows).windows) == count
    assert job.replace(emit="updates", early="1ms", watermark_interval="1ms").run(rows).stats.accepted == 10


@pytest.mark.parametrize("key_type", [pa.int64(), pa.string()], ids=str)
@pytest.mark.parametrize(
    "window", ["tumbling(10s)", "sliding(10s, 5s)", "cumulative(10s, 5s)", "session(5s)", "calendar(hour)"]
)
def test_keys_that_never_repeat_do_not_leak(window, key_type):
    stream = make_job(window=window, key="key", watermark="bounded(5s)").start(threads=1)
    sizes = []
    for batch in range(60):
        numbers = np.arange(batch * 5_000, (batch + 1) * 5_000)
        times = pa.array(numbers * (720 if "calendar" in window else 2), pa.timestamp("ms"))
        stream.push(pa.table({"ts": times, "key": pa.array(numbers + 10**6).cast(key_type)}))
        sizes.append(stream.stats.state_bytes)
    assert 0 < max(sizes[15:]) <= 1.5 * max(sizes[:15])


def test_a_partition_found_at_its_first_row_joins_after_the_watermark_is_published():
    job = make_job(partition="part", arrival="arrival", watermark_interval="5s")
    result = job.run(log(1, 12, 3, part=[0, 0, 1], arrival=seconds([0, 1, 5])))
    assert rows_of(result.late, ["ts", "_watermark"]) == [{"ts": 3 * SECOND, "_watermark": 12 * SECOND}]
