"""`Stream.explain`, and the vital signs in `stats`."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from engine import Job


def at(seconds):
    return datetime(1970, 1, 1) + timedelta(seconds=seconds)


def rows(times, **columns):
    return pa.table({"ts": pa.array(times, pa.timestamp("s")), **columns})


def stream_of(table, **options):
    stream = Job(**{"time": "ts", "window": "tumbling(10s)", "watermark": "monotonic()"} | options).start()
    stream.push(table)
    return stream


def test_a_partition_that_never_sent_is_named():
    why = stream_of(rows([1, 12, 25], p=[0, 0, 0]), partition="p", known_partitions=[0, 1]).explain()
    assert (why.window_start, why.window_end, why.needs) == (at(0), at(10), at(10))
    assert (why.watermark, why.held_by, why.fired) == (None, 1, False)
    assert "partition 1, which has sent no row" in str(why)
    assert "idle_after" in str(why)


def test_a_silent_partition_is_given_its_deadline():
    why = stream_of(rows([1, 2, 25], p=["a", "b", "a"]), partition="p", idle_after="1m").explain()
    assert why.held_by == "b"
    assert "silent for 23 s" in why.message
    assert "passes 1970-01-01 00:01:02" in why.message


@pytest.mark.parametrize(
    ("options", "window", "needs", "words"),
    [
        ({"watermark": "bounded(5s)"}, (0, 10), 10, "a row at 1970-01-01 00:00:15 or later"),
        ({"allowed_lateness": "5s"}, (0, 10), 15, "allowed_lateness"),
        ({"allowed_lateness": "5s", "emit": "updates"}, (10, 20), 20, "8 s short"),
        ({"watermark": "never()"}, (0, 10), 10, "never()"),
        ({"window": "session(20s)"}, (1, 32), 32, "The session"),
        ({"window": "calendar(hour)"}, (0, 3600), 3600, "monotonic()"),
        ({"confirm_rows": 3}, (0, 10), 10, "confirm_rows"),
        ({"watermark_interval": "1m"}, (0, 10), 10, "next published"),
    ],
)
def test_the_oldest_open_window_says_what_it_waits_for(options, window, needs, words):
    why = stream_of(rows([1, 12]), **options).explain()
    assert (why.window_start, why.window_end, why.needs) == (*map(at, window), at(needs))
    assert words in why.message


def test_the_window_of_a_time_is_the_first_that_holds_it():
    stream = stream_of(rows([1, 32]), window="sliding(20s, 10s)")
    assert (stream.explain(at(15)).window_start, stream.explain(at(15)).fired) == (at(0), True)
    assert (stream.explain(at(31)).window_end, stream.explain(at(31)).fired) == (at(40), False)
    assert "No window holds" in stream_of(rows([1]), window="sliding(2s, 10s)").explain(at(5)).message
    assert stream_of(rows([1, 3]), window="session(5s)").explain(at(7)).window_end == at(8)


def test_a_calendar_window_is_explained_in_its_zone():
    table = pa.table({"ts": [datetime(2023, 3, 26, 14, tzinfo=UTC)]})
    why = stream_of(table, window="calendar(day, tz=Europe/Paris)").explain("2023-03-26T12:00Z")
    assert why.window_end - why.window_start == timedelta(hours=23)


def test_a_stream_explains_itself_before_its_first_row_and_after_its_last():
    stream = Job(time="ts", window="tumbling(10s)").start()
    assert "No row has come" in str(stream.explain())
    assert stream.explain(at(3)).window_end == at(10)
    stream.push(rows([1]))
    stream.finish()
    assert stream.explain().fired


def test_the_vital_signs_follow_a_stall():
    def log(seconds, partitions):
        times = [second for second in seconds for _ in partitions]
        return rows(times, p=list(partitions) * len(seconds))

    stream = stream_of(log(range(300), "ab"), partition="p", watermark="bounded(5s)")
    stats = stream.stats
    assert (stats.watermark_lag, stats.watermark_rate, stats.partition_spread, stats.late_share) == (5, 1, 0, 0)
    stats = stream.push(log(range(300, 500), "a")).stats
    assert (stats.watermark_lag, stats.watermark_rate, stats.partition_spread) == (205, 0, 200)
    assert stream.push(log([0] * 100, "a")).stats.late_share == 100 / 900
    stats = stream.finish().stats
    assert (stats.watermark_lag, stats.watermark_rate, stats.partition_spread) == (None, None, None)


def test_the_rate_does_not_depend_on_the_batches():
    table = rows([second // 2 for second in range(400)], arrival=pa.array(range(400), pa.timestamp("s")))
    whole, pieces = stream_of(table, arrival="arrival"), stream_of(table[:1], arrival="arrival")
    for batch in table[1:].to_batches(7):
        pieces.push(batch)
    assert whole.stats.watermark_rate == pieces.stats.watermark_rate == pytest.approx(0.5, abs=0.01)
