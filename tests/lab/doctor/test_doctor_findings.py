"""Each fault is planted in a healthy log; the doctor must name the culprit, and its fix must cure it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from engine import FloodmarkWarning, Job, doctor
from tests.doctoring import (
    HOUR,
    JOB,
    MINUTE,
    PARTITIONED,
    ROWS,
    SECOND,
    START,
    TIMED,
    codes,
    diagnosed,
    log_of,
    millis,
    planted,
    sample,
    with_column,
)

LATE = ["late-share"]
BARE = Job(time="ts", window="tumbling(1m)")


# Healthy logs


@pytest.mark.parametrize("scenario", ["ordered", "jitter", "bursts"])
@pytest.mark.parametrize(
    "job",
    [
        BARE,
        JOB.replace(watermark="bounded(10s)"),
        PARTITIONED.replace(watermark="bounded(10s)", idle_after="1m", watermark_interval="200ms", emit="updates"),
        TIMED.replace(partition="device", watermark="never()"),
        TIMED.replace(watermark="behind_clock(1m)", window="sliding(5m, 10s)", confirm_rows=3),
        TIMED.replace(watermark="percentile(99.9%)", allowed_lateness="10s", window="calendar(hour)"),
        TIMED.replace(watermark="hindsight()", window="session(2s)"),
    ],
    ids=range(7),
)
def test_a_healthy_log_has_no_findings(scenario, job):
    diagnosis = doctor(job, sample(scenario))
    assert diagnosis.findings == []
    assert all(vital.healthy for vital in diagnosis.vitals.values())


def hourly_logs():
    random, hours = np.random.default_rng(0), np.repeat(np.arange(72), 8) * HOUR
    meters = np.tile(np.arange(8), 72)
    yield "on the hour", log_of(hours, hours + random.integers(0, 20 * SECOND, len(hours)), meter=meters)
    yield "staggered", log_of(hours + meters * 7 * MINUTE, hours + meters * 7 * MINUTE + 300, meter=meters)
    times = np.sort(random.integers(0, 72 * HOUR, 3000))
    meters = random.integers(0, 8, len(times))
    yield "at random", log_of(times, times + random.integers(0, 50 * MINUTE, len(times)), meter=meters)
    yield "uploaded hourly", log_of(times, (times // HOUR + 1) * HOUR + random.integers(0, 9000, 3000), meter=meters)
    yield "stamped to the hour", log_of(times // HOUR * HOUR, times, meter=meters)


@pytest.mark.parametrize("options", [{}, {"arrival": "arrival"}, {"arrival": "arrival", "partition": "meter"}])
@pytest.mark.parametrize(("name", "log"), list(hourly_logs()), ids=lambda each: each if isinstance(each, str) else "")
def test_a_healthy_hourly_job_raises_nothing(name, log, options):
    diagnosis = doctor(Job(time="ts", key="meter", window="tumbling(1h)", watermark="bounded(1h)", **options), log)
    assert diagnosis.findings == []
    assert all(vital.healthy for vital in diagnosis.vitals.values())


@pytest.mark.parametrize("job", [JOB, PARTITIONED])
def test_a_pause_of_the_whole_log_is_no_fault(job):
    table, later = sample(), (millis(sample()) > START + 5 * MINUTE) * 3 * HOUR
    table = with_column(with_column(table, "ts", millis(table) + later), "arrival", millis(table, "arrival") + later)
    assert codes(job, table.sort_by("arrival")) == []


def test_stragglers_after_the_end_are_no_stall():
    assert codes(PARTITIONED.replace(watermark="bounded(30s)"), sample("heavy-tail")) == []


@pytest.mark.parametrize("times", [range(0, 4000), range(1000, 3000), range(-(10**9), 2 * 10**9, 10**6)], ids=str)
def test_times_near_the_epoch_can_be_meant(times):
    log = pa.table({"ts": list(times)})
    assert codes(BARE.replace(time_unit="s", watermark="monotonic()"), log) == []


# bad-times


def test_null_times():
    log = with_column(sample(), "ts", millis(sample()), mask=np.arange(ROWS) % 1000 == 7)
    assert diagnosed(JOB, log, "bad-times", "60 rows", "null event time", "row 7").options == {"on_invalid": "reject"}
    assert diagnosed(TIMED, log, "bad-times").options == {"on_invalid": "arrival"}


def test_an_unreadable_time_is_traced_to_its_file(tmp_path):
    (tmp_path / "a.csv").write_text("ts\n2024-01-01T00:00:00\n2024-01-01T00:00:01\n")
    (tmp_path / "b.csv").write_text("ts\n2024-01-01T00:00:02\nsoon\n")
    diagnosed(BARE, tmp_path, "bad-times", "row 3, which is row 1 of", "b.csv", "'soon'")


def test_time_formats_are_offered_for_dates_in_doubt():
    log = pa.table({"ts": [f"{day:02}/01/2024 12:00:00" for day in range(1, 13)]})
    with pytest.warns(FloodmarkWarning, match="in doubt"):
        finding = diagnosed(BARE, log, "bad-times")
    assert finding.options == {"time_format": "%d/%m/%Y %H:%M:%S"} and "also fit '%m/%d/%Y" in finding.fix


@pytest.mark.parametrize(("value", "word"), [(0, "zero"), (-1, "negative"), (-62_135_596_800_000, "negative")])
def test_placeholder_times(value, word):
    log = planted(slice(5, None, 200), lambda times: value)
    diagnosed(JOB, log, "bad-times", word, "300 rows", "row 5", "2023-01-01", also=LATE)


def test_times_that_never_advance():
    log = planted(slice(None), lambda times: START)
    diagnosed(TIMED, log, "bad-times", "never advances", "time='arrival'")
    diagnosed(JOB, log, "bad-times", "never advances", curable=False)


def test_a_range_that_rejects_most_rows():
    diagnosed(JOB.replace(valid_range=("2025-01-01", None)), sample(), "bad-times", "valid_range", curable=False)


# unit-mismatch


def test_seconds_read_as_milliseconds():
    log = pa.table({"ts": [1_700_000_000]})
    finding = diagnosed(BARE.replace(time_unit="ms"), log, "unit-mismatch", "January 1970", "2023-11-14")
    assert finding.options == {"time_unit": "s"}


@pytest.mark.parametrize("type", [pa.int64(), pa.string()])
@pytest.mark.parametrize(
    ("unit", "read_as"), [("ms", "s"), ("us", "s"), ("ns", "ms"), ("ms", "ns"), ("ms", "us"), ("ms", None)]
)
def test_any_unit_read_as_another(unit, read_as, type):
    numbers = pa.array(millis(sample()[:5000]) * {"ms": 1, "us": 1000, "ns": 10**6}[unit]).cast(type)
    finding = diagnosed(BARE.replace(time_unit=read_as), pa.table({"ts": numbers}), "unit-mismatch")
    assert finding.options == {"time_unit": unit}


def test_a_timestamp_column_of_the_wrong_unit():
    diagnosed(JOB, planted(slice(None), lambda times: times // 1000), "unit-mismatch", "1970", curable=False)


@pytest.mark.parametrize("job", [JOB, TIMED])
@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda times: times // 1000, "seconds read as milli"), (lambda times: times * 1000, "microseconds read as")],
)
def test_some_rows_in_another_unit(change, words, job):
    diagnosed(job, planted(slice(900, None, 100), change), "unit-mismatch", words, "row 900", also=LATE)


# zone-offset


@pytest.mark.parametrize(("minutes", "zone"), [(120, "Etc/GMT-2"), (-300, "Etc/GMT+5"), (330, "Asia/Kolkata")])
def test_local_times_read_as_utc(minutes, zone):
    log = with_column(sample(), "ts", millis(sample()) + minutes * MINUTE, pa.timestamp("ms"))
    assert diagnosed(TIMED, log, "zone-offset", f"{abs(minutes) / 60:g} h").options == {"time_zone": zone}


def test_a_zone_with_summer_time():
    arrivals = pa.array(START + np.arange(0, 200 * 24) * HOUR, pa.timestamp("ms", "America/Chicago"))
    log = pa.table({"ts": pc.local_timestamp(arrivals), "arrival": arrivals})
    assert diagnosed(BARE.replace(arrival="arrival"), log, "zone-offset").options == {"time_zone": "America/Chicago"}


def test_one_partition_in_another_zone():
    log = planted(sample()["partition"].to_numpy() == 5, lambda times: times + HOUR)
    diagnosed(PARTITIONED, log, "zone-offset", "partition 5", "1 h after", curable=False)


# clock-skew and future-outlier


def test_a_fast_clock():
    diagnosed(TIMED, sample("bad-clock"), "clock-skew", "'device-011'", "10 min", also=LATE)
    log = planted(sample()["partition"].to_numpy() == 2, lambda times: times + 90 * SECOND)
    assert diagnosed(PARTITIONED, log, "clock-skew", "from partition 2").severity == "warning"


def test_rejecting_is_no_cure_when_every_clock_is_fast():
    diagnosed(TIMED, planted(slice(None), lambda times: times + 20 * SECOND), "clock-skew", curable=False)


@pytest.mark.parametrize("rows", [[0], [1], [20_000], [20_000, 20_001, 20_002], [9000, 40_000]], ids=str)
@pytest.mark.parametrize(("job", "option"), [(JOB, "confirm_rows"), (TIMED, "max_future")])
def test_a_stray_row(job, option, rows):
    log = planted(rows, lambda times: START + 400 * 24 * HOUR)
    finding = diagnosed(job, log, "future-outlier", f"ow {rows[0]:,} has", "2025-02-04", "came late", also=LATE)
    assert (finding.severity, list(finding.options)) == ("error", [option])


@pytest.mark.parametrize("seconds", [[0, 120, 86_400, 180, 240], [86_400, 0, 60]])
def test_a_stray_row_among_few(seconds):
    job = BARE.replace(watermark="monotonic()")
    finding = diagnosed(job, log_of(np.array(seconds) * SECOND), "future-outlier", also=LATE)
    assert finding.options == {"confirm_rows": 2}


def test_a_stray_row_in_a_sparse_log_is_found_with_no_watermark():
    times = np.arange(200) * HOUR
    times[77] += 1000 * HOUR
    assert diagnosed(BARE, log_of(times), "future-outlier", "Row 77", "would push").severity == "warning"


# not-in-arrival-order and files-overlap


@pytest.mark.parametrize("order", [[("arrival", "descending")], "user", "partition"], ids=str)
def test_a_log_sorted_otherwise(order):
    log = sample().sort_by(order)
    assert diagnosed(TIMED, log, "not-in-arrival-order", also=LATE).options == {"order": "arrival"}
    assert diagnosed(JOB, log, "not-in-arrival-order", also=LATE).options == {"watermark": "hindsight()"}


@pytest.mark.parametrize("job", [JOB, TIMED, PARTITIONED])
def test_files_that_overlap(job, tmp_path):
    for number in range(3):
        pq.write_table(sample().filter(pc.field("partition") == number), tmp_path / f"host-{number}.parquet")
    also = [] if job.partition else LATE
    diagnosed(job, tmp_path, "files-overlap", "host-", ".parquet has already", "2 files of 3", also=also)


@pytest.mark.parametrize("job", [BARE, JOB, TIMED])
def test_files_that_follow_one_another(job, tmp_path):
    for number in range(6):
        pq.write_table(sample().slice(number * 10_000, 10_000), tmp_path / f"part-{number}.parquet")
    assert codes(job, tmp_path) == []


# idle-partition, slow-partition and watermark-stall


@pytest.mark.parametrize(
    "options", [{}, {"arrival": None}, {"watermark_interval": "1s"}, {"idle_after": "1d"}, {"watermark": "never()"}]
)
def test_a_silent_partition(options):
    words = "Partition 3 was silent for 3.99 min", "from 2024-01-01 00:0"
    finding = diagnosed(PARTITIONED.replace(**options), sample("silent-partition"), "idle-partition", *words)
    assert finding.severity == ("warning" if "watermark" in options else "error")


def test_a_partition_that_never_sends():
    job = BARE.replace(window="tumbling(10s)", watermark="monotonic()", partition="p", known_partitions=[0, 1])
    log = log_of([1000, 12_000, 25_000], p=[0, 0, 0])
    finding = diagnosed(job, log, "idle-partition", "Partition 1", "never sent")
    assert doctor(job.replace(**finding.options), log).stats.emitted == 2


def test_one_silent_partition_among_a_thousand():
    table = sample(rows=240_000)
    log = table.filter((pc.field("user") != "user-123") | (pc.field("ts") < table["ts"][60_000]))
    diagnosed(TIMED.replace(partition="user"), log, "idle-partition", "Partition 'user-123'", "to the end")


@pytest.mark.parametrize("options", [{}, {"arrival": None}, {"idle_after": "20s", "known_partitions": None}])
def test_a_slow_partition(options):
    job = PARTITIONED.replace(allowed_lateness="1m", **options)
    finding = diagnosed(job, sample("slow-partition"), "slow-partition", "Partition 3 trails", "by 45")
    assert doctor(job.replace(**finding.options), sample("slow-partition")).vitals["watermark_lag"].healthy


def test_times_that_stop_for_a_while():
    log = planted(slice(20_000, 40_000), lambda times: times[0])
    words = "stayed at 2024-01-01 00:03:1", "Waiting costs less than the cure", "behind_clock"
    assert diagnosed(TIMED, log, "watermark-stall", *words, curable=False).severity == "warning"


def test_marks_that_stop_for_a_while():
    marks = pa.array(millis(sample()) - 3 * SECOND, sample()["ts"].type, mask=np.abs(np.arange(ROWS) - 30_000) < 9000)
    job = JOB.replace(watermark="punctuated(mark)")
    diagnosed(job, sample().append_column("mark", marks), "watermark-stall", "No row raised 'mark'", "bounded(")


def test_a_source_that_falls_behind():
    log = planted(slice(None), lambda times: START + (times - START) // 2)
    diagnosed(TIMED, log, "watermark-stall", "gains only 0.5", curable=False)


# late-share, state-growth and hot-key


@pytest.mark.parametrize(
    "options",
    [{}, {"window": "sliding(1m, 10s)"}, {"window": "session(1s)"}, {"watermark": "percentile(90%)"}],
    ids=str,
)
def test_lost_rows(options):
    job, log = JOB.replace(**options), sample("offline")
    diagnosed(job, log, "late-share", f"{job.run(log).stats.late:,} rows")


def test_the_windows_that_differ_most_are_those_of_a_real_run():
    job, log = JOB.replace(key=None), sample("drift")
    got, exact = (each.run(log).windows.to_pylist() for each in (job, job.replace(watermark="never()")))
    has, whole = max(zip(got, exact, strict=True), key=lambda pair: pair[1]["count"] - pair[0]["count"])
    words = f"keys: the one that ends at {has['window_end']:%F %T}Z has {has['count']:,} of its {whole['count']:,} rows"
    diagnosed(job.replace(key="user", aggregates={"total": "sum(amount)"}, emit="updates"), log, "late-share", words)


def test_the_source_of_lost_rows_is_named():
    diagnosed(JOB.replace(key="partition"), sample("slow-partition"), "late-share", "Most are from key 3", "bounded(4")


def test_the_threshold_of_loss_can_be_changed():
    assert codes(JOB, sample("offline"), max_late="5%") == []


def test_lateness_that_no_row_needs():
    job = JOB.replace(window="tumbling(1s)", allowed_lateness="1h")
    finding = diagnosed(job, sample(), "state-growth", "3,600 times")
    before, after = (doctor(each, sample()).stats for each in (job, job.replace(**finding.options)))
    assert after.open_windows < before.open_windows / 20


def test_a_session_that_never_closes():
    users = np.where(np.arange(ROWS) % 100, np.arange(ROWS) // 10, -1).astype(str)
    job = JOB.replace(key="user", window="session(10s)")
    diagnosed(job, with_column(sample(), "user", users, pa.string()), "state-growth", "1 session", "key '-1'")
    diagnosed(job.replace(key="partition"), sample(), "state-growth", "8 sessions", "window='session(", leaves=[])


@pytest.mark.parametrize(("key", "name"), [('a"b', "'a\"b'"), (None, "null")])
def test_a_hot_key(key, name):
    log = sample().set_column(
        3, "device", pc.if_else(np.arange(ROWS) % 5 < 2, pa.scalar(key, pa.string()), sample()["device"])
    )
    diagnosed(JOB, log, "hot-key", f"Key {name} has about 40%")


def test_faults_are_told_apart_and_the_worst_comes_first():
    log = planted([50_000], lambda times: times + 24 * HOUR, sample("silent-partition"))
    log = with_column(log, "ts", millis(log), mask=np.arange(ROWS) == 10)
    assert codes(PARTITIONED, log) == ["bad-times", "idle-partition", "future-outlier"]
