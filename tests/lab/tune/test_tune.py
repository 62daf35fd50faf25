"""Whatever `tune` says of a strategy, a run with that strategy must show."""

import math
from collections import Counter
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import engine
from engine import InputError, Job, JobError
from engine._lab.tune import scoring, tally
from engine._sources.files.source import FileSource
from engine.watermarks import Bounded
from tests.custom import Spread, Trailing
from tests.samples import sample_table

JOB = Job(time="ts", arrival="arrival", key="partition", window="tumbling(2s)")
PARTITIONED = {"partition": "partition", "known_partitions": "scan", "idle_after": "200ms"}
VARIANTS = {
    "tumbling": {},
    "lateness": {"allowed_lateness": "700ms", "key": ["device", "long"], "aggregates": {"total": "sum(amount)"}},
    "partitions": {**PARTITIONED, "allowed_lateness": "100ms", "key": None},
    "held": {"partition": "device", "max_hold": "300ms", "watermark_interval": "200ms", "confirm_rows": 2},
    "sliding": {"window": "sliding(2500ms, 1s)", "allowed_lateness": "300ms", "key": "long", "arrival": None},
    "gaps": {"window": "sliding(1s, 3s)", "where": "amount > 100", "aggregates": {"n": "count_distinct(user)"}},
    "cumulative": {"window": "cumulative(3s, 1s)", "emit": "changelog", "early": "500ms"},
    "calendar": {"window": "calendar(hour, offset=20s)", "aggregates": {"spread": Spread("amount")}},
    "by key": {"watermark_per": "key"},
    "by key, held": {"watermark_per": "key", "key": "device", "max_hold": "3s", "watermark_interval": "200ms"},
    "sessions by key": {"watermark_per": "key", "window": "session(150ms)", "max_hold": "1s"},
    "sessions": {"window": "session(150ms)"},
    "late sessions": {"window": "session(150ms)", "allowed_lateness": "200ms", **PARTITIONED},
}
STRATEGIES = ["monotonic()", "bounded(900ms)", "percentile(90%)", "adaptive(2%)", "behind_clock(1s)", "hindsight()"]


@pytest.fixture(scope="module")
def log():
    table = sample_table("heavy-tail", 4000)
    names = pc.binary_join_element_wise("a name too long for one cell", table["partition"].cast(pa.string()), "")
    return table.append_column("long", names)


@pytest.fixture(scope="module")
def path(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("tune") / "log.parquet"
    pq.write_table(log, path, row_group_size=1100)
    return path


def late_with(job, log, delay):
    return job.replace(watermark=Bounded(delay)).run(log, threads=1).stats.late


def ticks(column):
    return column.cast(pa.int64()).to_pylist()


def firings(job, log, strategy):
    job = job.replace(watermark=strategy, emit="updates", early=None, aggregates={"n": "count()"}, having=None)
    result = job.run(log, threads=1)
    keys = [tuple(row.values()) for row in result.windows.select(job.key).to_pylist()]
    columns = (ticks(result.windows[name]) for name in ("window_start", "window_end", "n", "_fired_at"))
    kinds, marks = result.windows["_firing"].to_pylist(), ticks(result.windows["_watermark"])
    return result.stats, list(zip(keys, *columns, kinds, marks, strict=True))


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_the_curve_and_the_smallest_bound_are_those_of_real_runs(options, log, path):
    job = JOB.replace(**options)
    tuning = engine.tune(job, path, ["monotonic()"], max_loss=0.005)
    curve, tick = tuning.curve.to_pylist(), timedelta(milliseconds=1)
    assert (curve[0]["delay"], curve[-1]["late"]) == (timedelta(0), 0)
    for number in np.unique(np.linspace(0, len(curve) - 1, 8).astype(int)):
        assert late_with(job, log, curve[number]["delay"]) == curve[number]["late"]
        if number and "session" not in str(job.window):
            assert late_with(job, log, curve[number]["delay"] - tick) == curve[number - 1]["late"]
    bound, allowed = tuning.smallest_bound.delay.to_timedelta(), 0.005 * tuning.rows
    assert late_with(job, log, bound) <= allowed < (late_with(job, log, bound - tick) if bound else math.inf)


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_the_table_is_that_of_real_runs(options, log, path, monkeypatch):
    monkeypatch.setattr(scoring, "_LEAST_WORTH_SCORING", 1)
    job = JOB.replace(**options)
    strategies = [each for each in STRATEGIES if job.arrival or "clock" not in each]
    tuning = engine.tune(job, path, strategies)
    exact = firings(job, log, "never()")[1]
    assert tuning.windows == len(exact)
    for strategy, row in zip(strategies, tuning.table.to_pylist(), strict=True):
        stats, fired = firings(job, log, strategy)
        by_key = {}
        for key, start, end, rows, *_ in fired:
            by_key.setdefault(key, []).append((start, end, rows))
        found = []
        for key, start, end, rows, *_ in exact:
            pieces = "session" in str(job.window)
            inside = [n for s, e, n in by_key.get(key, ()) if (start <= s and e <= end if pieces else e == end)]
            found.append(max(inside, default=0) / rows)
        waits = sorted(
            (clock - end) / 1000
            for _, _, end, _, clock, kind, mark in fired
            if kind == "on_time" and (mark is not None or end <= clock)
        )
        expected = {
            "late": stats.late,
            "late_share": stats.late / (stats.rows - stats.filtered),
            "wrong_windows": sum(0 < share < 1 for share in found),
            "missing_windows": found.count(0),
            "worst_error": 1 - min(found),
            "refirings": Counter(each[5] for each in fired)["late"],
            "wait_mean": np.mean(waits),
            "wait_median": waits[math.ceil(len(waits) / 2) - 1],
            "wait_p99": waits[math.ceil(len(waits) * 0.99) - 1],
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected), strategy


def test_peaks_are_those_within_a_batch(log):
    job, rows = JOB.replace(key="device", watermark="bounded(1s)", arrival=None), log[:900]
    stream = job.start()
    peak = max(stream.push(batch).stats.open_windows for batch in rows.to_batches(1))
    tuning = engine.tune(job, rows, ["bounded(1s)", "never()"])
    bounded, never = tuning.table.to_pylist()
    assert peak <= bounded["peak_open_windows"] <= peak + 1 < never["peak_open_windows"] == tuning.windows
    assert 0 < bounded["peak_state_bytes"] < never["peak_state_bytes"]
    assert bounded["rows_per_second"] > 0


def test_more_keys_than_can_be_thinned():
    log = sample_table("jitter", 30_000)
    job = JOB.replace(key=["user", "device"])
    (row,) = engine.tune(job, log, "bounded(1s)").table.to_pylist()
    result = job.replace(watermark="bounded(1s)").run(log)
    assert (row["late"], row["missing_windows"]) == (result.stats.late, len(job.run(log).windows) - len(result.windows))


def test_the_bound_stays_exact_when_delays_are_too_many_to_keep(monkeypatch):
    monkeypatch.setattr(tally, "MOST_VALUES", 64)
    times = np.arange(3000) * 10**7 - np.random.default_rng(1).integers(0, 2 * 10**9, 3000)
    log, job = pa.table({"ts": pa.array(times, pa.timestamp("ns"))}), Job(time="ts", window="tumbling(1s)")
    tuning = engine.tune(job, log, "monotonic()", max_loss="10%")
    bound = tuning.smallest_bound.delay.nanos
    assert late_with(job, log, f"{bound}ns") <= 300 < late_with(job, log, f"{bound - 1}ns")
    for delay, late in list(zip(ticks(tuning.curve["delay"]), ticks(tuning.curve["late"]), strict=True))[::100]:
        assert late_with(job, log, f"{delay}ns") == late


def test_the_default_spread_and_its_recommendation():
    log, job = sample_table("drift", 60_000), JOB.replace(watermark="bounded(1m)")
    tuning = engine.tune(job, log, max_loss=0.01)
    rows = {row["strategy"]: row for row in tuning.table.to_pylist()}
    rounded = Bounded(f"{math.ceil(tuning.smallest_bound.delay.total_seconds())}s")
    assert {"monotonic()", "bounded(1m)", str(rounded), "hindsight()"} < set(rows)
    fit = [name for name, row in rows.items() if row["late_share"] <= 0.01 and name != "hindsight()"]
    assert str(tuning.recommended) == min(fit, key=lambda name: rows[name]["wait_mean"])
    assert tuning.recommended != tuning.smallest_bound
    assert f'watermark = "{tuning.recommended}"' in str(tuning)
    assert "event time" not in str(tuning)
    assert "waits are in event time" in str(engine.tune(job.replace(arrival=None), log[:100]))


def test_a_choice_on_the_first_half_is_tried_on_the_second():
    times = np.arange(2000) * 1000
    times[100:900:100] -= 5000
    times[1100::10] -= 20_000
    log, job = pa.table({"ts": pa.array(times, pa.timestamp("ms"))}), Job(time="ts", window="tumbling(1s)")
    tuning = engine.tune(job, log, "monotonic()", max_loss=0)
    (row,) = tuning.holdout.to_pylist()
    assert (str(tuning.smallest_bound), row["strategy"]) == ("bounded(18s1ms)", "bounded(3001ms)")
    assert (row["first_late_share"], row["second_late_share"]) == (0, pytest.approx(0.09, rel=0.03))
    assert "over the limit" in str(tuning)


def test_settings_for_other_engines():
    log = pa.table({'the "time"': pa.array([0, 2_500_001, 1], pa.timestamp("us"))})
    job = Job(time='the "time"', window="tumbling(1s)", allowed_lateness="1s", idle_after="1m")
    assert engine.tune(job, log, "bounded(1h)").settings == {
        "floodmark": 'watermark = "bounded(600ms)"',
        "flink": "WatermarkStrategy.<Event>forBoundedOutOfOrderness(Duration.ofMillis(600))"
        ".withTimestampAssigner((event, timestamp) -> event.the__time_).withIdleness(Duration.ofMillis(60000))",
        "flink_sql": 'WATERMARK FOR `the "time"` AS `the "time"` - INTERVAL \'1.601\' SECOND\n'
        "SET 'pipeline.auto-watermark-interval' = '200 ms';\nSET 'table.exec.source.idle-timeout' = '60 s';",
        "spark": r'.withWatermark("the \"time\"", "1600 milliseconds")',
    }


def test_marks_finer_delays_and_own_strategies_from_a_source_that_is_read_once(log):
    log = log.append_column("mark", pc.subtract(log["arrival"], timedelta(seconds=1)))
    strategies = ["punctuated(mark)", "bounded(1500us)", Trailing(10**9), "lag_stddev(2)", "by_rate(50)", "hindsight()"]
    tuning = engine.tune(JOB, iter(log.to_batches(700)), strategies, threads=1)
    assert ticks(tuning.table["late"]) == [JOB.replace(watermark=each).run(log).stats.late for each in strategies]
    assert tuning.smallest_bound == engine.tune(JOB, log).smallest_bound


@pytest.mark.parametrize("options", [{"align": "1s"}, {"order": "arrival"}])
def test_files_that_are_read_in_another_order(options, log, tmp_path):
    for number in range(3):
        pq.write_table(
            log.filter(np.arange(len(log)) % 3 == number)[: 900 + 200 * number], tmp_path / f"{number}.parquet"
        )
    job, strategies = JOB.replace(**options), ["bounded(100ms)", "percentile(90%)", "hindsight()"]
    late = ticks(engine.tune(job, tmp_path, strategies).table["late"])
    assert late == [job.replace(watermark=each).run(tmp_path).stats.late for each in strategies]


def test_a_file_is_read_four_times_and_threads_do_not_matter(path, monkeypatch):
    readings, pieces = [], FileSource.joined_pieces
    monkeypatch.setattr(FileSource, "joined_pieces", lambda *arguments: readings.append(1) or pieces(*arguments))
    one, four = (engine.tune(JOB, path, threads=threads).table for threads in (1, 4))
    assert len(readings) == 2 * 4
    assert one.drop(["rows_per_second", "peak_state_bytes"]) == four.drop(["rows_per_second", "peak_state_bytes"])


def test_logs_with_nothing_to_tune(log):
    for job, source in ((JOB, log[:0]), (JOB, iter(())), (JOB, log[:1]), (JOB.replace(where="amount < 0"), log)):
        tuning = engine.tune(job, source)
        assert (tuning.smallest_bound, set(ticks(tuning.table["late"]))) == (Bounded(0), {0})
        assert "Recommended" in str(tuning)


@pytest.mark.parametrize("window", ["tumbling(1s)", "session(1s)"])
def test_rows_too_old_for_any_bound(window):
    log = pa.table({"ts": pa.array([1_700_000_000, -60_000_000_000], pa.timestamp("s"))})
    tuning = engine.tune(Job(time="ts", window=window), log, "monotonic()", check=False)
    assert (tuning.smallest_bound, str(tuning.recommended)) == (None, "never()")
    assert "valid_range" in str(tuning)


def test_mistakes_are_named(log):
    with pytest.raises(JobError, match="bounded"):
        engine.tune(JOB, log, ["bonded(1s)"])
    with pytest.raises(JobError, match="needs arrival"):
        engine.tune(JOB.replace(arrival=None), log, ["behind_clock(1s)"])
    with pytest.raises(JobError, match="max_loss"):
        engine.tune(JOB, log, max_loss=5)
    with pytest.raises(InputError, match=r"row 1\b"):
        engine.tune(Job(time="ts", window="tumbling(1s)"), pa.table({"ts": pa.array([1, None], pa.timestamp("s"))}))
