"""Times and durations as languages, loggers and phones write them, and local times that come twice."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from engine import FloodmarkWarning, InputError, Job, JobError
from engine._spec.quantities import parse_instant
from tests.answers import answer, saved
from tests.effort import examples

PARIS = ZoneInfo("Europe/Paris")


def start_of(text, **options):
    return Job(time="ts", window="tumbling(1s)", **options).run({"ts": [text]}).windows["window_start"][0].as_py()


@pytest.mark.parametrize(
    "text",
    [
        "2025-01-29T14:05:07+01:00[Europe/Paris]",
        "2025-01-29T13:05:07Z[UTC]",
        "2025-01-29T14:05:07+01:00[Europe/Paris][u-ca=iso8601]",
        "2025-01-29T14:05:07[Europe/Paris]",
        "2025-01-29 14:05:07.000 Europe/Paris",
        "2025-01-29 08:05:07 America/New_York",
        "2025-01-29 14:05:07 CET",
        "2025-01-29 14:05:07.123 +0100 CET m=+0.000012",
        "2025-01-29 17:05:07 +0400 +04",
        "Wed Jan 29 14:05:07 CET 2025",
        "Wed Jan 29 01:05:07 PM UTC 2025",
        "Wed Jan 29 14:05:07 2025 +0100",
        "Wed Jan 29 13:05:07 +0000 2025",
        "Wed 29 Jan 13:05:07 GMT 2025",
        "Wed Jan 29 2025 14:05:07 GMT+0100 (Central European Standard Time)",
        "Wed, 29 Jan 2025 08:05:07 EST",
        "Jan 29, 2025, 2:05:07\u202fPM GMT+1",
        "Wednesday, January 29th, 2025 at 6:35:07 p.m. UTC+5:30",
        "1/29/2025 5:05:07 AM -08:00",
        "/Date(1738155907000+0100)/",
    ],
)
def test_instants(text):
    assert start_of(text) == datetime(2025, 1, 29, 13, 5, 7, tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    [
        "Wed Jan 29 13:05:07 2025",
        "[Wed Jan 29 13:05:07.123456 2025]",
        "Jan 29, 2025 @ 13:05:07.123",
        "29 January 2025 at 13:05:07",
        "Jan. 29, 2025, 1:05:07 p.m.",
        "2025:01:29 13:05:07",
        "2025-01-29 at 13.05.07",
        "2025-01-29_13-05-07",
        "2025-01-29-13.05.07.123456",
        "20250129_130507",
        "20250129-13:05:07.123",
        "2025-Jan-29 13:05:07",
        "29JAN2025:13:05:07",
        "29-JAN-25 01.05.07.000000 PM",
        "2025年1月29日 13:05:07",
        "29.01.2025 13:05:07",
        "29/01/2025, 13:05:07",
        "1/29/25, 1:05:07\u202fPM",
    ],
)
def test_wall_times(text):
    assert start_of(text) == datetime(2025, 1, 29, 13, 5, 7)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("2025-01-29 13:05:07 CST", "several zones"),
        ("2025-01-29 13:05:07 Mars/Olympus", "time_format"),
        ("2025-01-29-05:00", "time_format"),
        ("2025-01-29 13.50", "time_format"),
        ("29.01.25", "its day or its year"),
        ("01.02.2025", "order of day and month"),
        ("45686.5", "serial dates"),
    ],
)
def test_what_could_be_misread_is_refused(text, advice):
    with pytest.raises(InputError, match=advice) as caught:
        start_of(text)
    assert "time_unit='s'" not in str(caught.value)


def test_abbreviations_are_those_of_the_time_zone():
    paris = {"time_zone": "Europe/Paris", "time_format": "%Y-%m-%d %H:%M:%S %Z"}
    for name, hour in (("CET", 1), ("CEST", 0), ("UTC", 2)):
        assert start_of(f"2025-10-26 02:30:00 {name}", **paris).astimezone(UTC).hour == hour
    for zone, hour in (("America/Chicago", 18), ("Asia/Shanghai", 4)):
        assert start_of("2025-01-29 12:00 CST", time_zone=zone).astimezone(UTC).hour == hour
    assert parse_instant("2025-01-29 14:00 Europe/Paris") == parse_instant("2025-01-29T13:00Z")


def test_the_whole_column_tells_the_order_of_day_and_month(tmp_path):
    job, doubtful = Job(time="ts", window="calendar(month)"), "01.02.2025,00:00\n" * 200_000
    files = saved(tmp_path, f"ts,clock\n{doubtful}13.02.2025,00:00\n")
    for each in (job, job.replace(time="t", columns={"t": "ts + ' ' + clock"})):
        assert each.run(files).windows["window_start"].to_pylist() == [datetime(2025, 2, 1)]
    with pytest.raises(InputError, match="in doubt"):
        job.run(saved(tmp_path, f"ts,clock\n13.02.2025,0\n{doubtful}02.13.2025,0\n"))
    stream = job.start()
    stream.push({"ts": ["13.02.2025"]})
    stream = job.restore(stream.snapshot())
    stream.push({"ts": ["01.02.2025"]})
    assert stream.finish().windows["count"].to_pylist() == [2]


def test_exponents():
    assert start_of("1.73815591E9", time_unit="s") == datetime.fromtimestamp(1738155910, UTC)
    assert start_of("1.7E12", time_unit="ms") == datetime.fromtimestamp(1_700_000_000, UTC)
    with pytest.raises(InputError, match="lost its last digits"):
        start_of("1.73816E+09", time_unit="s")


@pytest.mark.parametrize(
    "text",
    [
        "1 days 02:03:04.500000",
        "1 day, 2:03:04.5",
        "26:03:04.5",
        "1.02:03:04.5",
        "P1DT2H3M4.5S",
        "PT93784.5S",
        "26h3m4.5s",
        "1d 2h 3m 4s 500ms",
    ],
)
def test_durations(text):
    assert answer({"ts": ["2025-01-01"], "v": [text]}) == timedelta(days=1, hours=2, minutes=3, seconds=4.5)


@pytest.mark.parametrize(
    "text", ["-1 days +23:58:30", "-1 day, 23:58:30", "-00:01:30", "-PT1M30S", "PT-1M-30S", "-1m30s"]
)
def test_negative_durations(text):
    assert answer({"ts": ["2025-01-01"], "v": [text]}) == timedelta(seconds=-90)


@pytest.mark.parametrize(("given", "stored"), [("utc", "UTC"), ("Z", "UTC"), ("+0100", "+01:00"), ("-03:30", "-03:30")])
def test_a_zone_is_stored_as_other_tools_read_it(given, stored):
    windows = Job(time="ts", window="tumbling(1s)", time_zone=given).run({"ts": ["2025-01-01"]}).windows
    assert windows["window_start"].type.tz == stored


def test_times_in_a_wrong_unit_are_refused():
    micros = 1_738_155_907_000_000
    job, cause = Job(time="ts", window="tumbling(1s)", time_unit="ms"), r"year 57\d+.*count in us"
    for times in ([micros], [str(micros)]):
        with pytest.raises(InputError, match=cause):
            job.run({"ts": times})
        with pytest.warns(FloodmarkWarning, match=cause):
            assert job.replace(valid_range=("2000-01-01", None)).run({"ts": times}).stats.accepted == 1
    with pytest.warns(FloodmarkWarning, match=cause):
        job.run({"ts": pa.array([micros], pa.timestamp("ms"))})


def test_a_calendar_must_choose_between_two_zones():
    rows = {"ts": pa.array([0], pa.timestamp("us", "UTC"))}
    job = Job(time="ts", window="calendar(day)", time_zone="Europe/Paris")
    with pytest.raises(InputError, match=r"calendar\(day, tz=Europe/Paris\).*add tz=UTC"):
        job.start().push(rows)
    for zone, hour in (("Europe/Paris", 23), ("UTC", 0)):
        assert job.replace(window=f"calendar(day, tz={zone})").run(rows).windows["window_start"][0].as_py().hour == hour


HOURLY = Job(time="ts", time_zone="Europe/Paris", window="tumbling(1h)", ambiguous="infer")


def counts(job, clocks, **others):
    rows = {"ts": [f"2025-10-26 {clock}" for clock in clocks.split()], **others}
    windows = job.run(rows).windows.sort_by("window_start")
    return windows["count"].to_pylist()


@pytest.mark.parametrize(
    ("ambiguous", "expected"),
    [("infer", [1, 2, 2, 1]), ("earliest", [1, 4, 1]), ("latest", [1, 4, 1]), ("invalid", [1, 1])],
)
def test_a_repeated_hour(ambiguous, expected):
    job = HOURLY.replace(ambiguous=ambiguous, on_invalid="reject")
    assert counts(job, "01:30 02:00 02:30 02:00 02:30 03:00") == expected
    if ambiguous in ("earliest", "latest"):
        start = start_of("2025-10-26 02:30", time_zone="Europe/Paris", ambiguous=ambiguous)
        assert start.astimezone(UTC).hour == (ambiguous == "latest")


def test_what_is_inferred():
    assert counts(HOURLY, "01:00 01:00 02:00 02:00 02:00 02:00 03:00") == [2, 2, 2, 1]
    assert counts(HOURLY, "02:10:05 02:10:03 02:59:58 02:00:01 02:59:59 02:00:03") == [4, 2]
    assert counts(HOURLY, "02:50 02:10+02:00 02:10") == [2, 1]
    assert counts(HOURLY.replace(partition="p"), "02:50 02:10 02:20 02:55 02:15", p=list("abbba")) == [4, 1]
    assert counts(HOURLY.replace(where="p == 'b'"), "02:50 02:10 02:20", p=list("abb")) == [2]
    with pytest.raises(JobError, match="time_zone"):
        HOURLY.replace(time_zone=None)


@examples(8)
@given(st.lists(st.sampled_from([1, 7, 15, 20, 30, 60]), min_size=1, max_size=3), st.integers(5, 30))
@example([30, 60], 100)
def test_regular_logs_get_their_instants_back_through_any_restores(tmp_path_factory, paces, pushes):
    start = datetime(2025, 10, 25, 22, tzinfo=UTC)
    rows = sorted((start + timedelta(minutes=at), p) for p, pace in enumerate(paces) for at in range(0, 300, pace))
    local = [time.astimezone(PARIS).replace(tzinfo=None) for time, _ in rows]
    table = pa.table({"ts": local, "p": [p for _, p in rows]})
    job = HOURLY.replace(partition="p", key="p", window="tumbling(1m)")
    stream, batch = job.start(), -(-len(table) // pushes)
    for at in range(0, len(table), batch):
        stream.push(table[at : at + batch])
        stream = job.restore(stream.snapshot())
    folder = tmp_path_factory.mktemp("infer")
    job.write(table, folder / "out", checkpoint=folder / "state", checkpoint_every=100, threads=2)
    for windows in (stream.finish().windows, pq.read_table(folder / "out" / "windows")):
        assert sorted((row["window_start"].astimezone(UTC), row["p"]) for row in windows.to_pylist()) == rows
