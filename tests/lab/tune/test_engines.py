"""Advice for another engine compares only what that engine can do. `tests/flink` runs the text on Flink."""

import pytest

from engine import Flow, InputError, Job, JobError, tune
from engine.watermarks import Bounded
from tests.doctoring import HOUR, planted, sample

JOB = Job(time="ts", arrival="arrival", partition="partition", window="tumbling(10s)")
LOG = sample("drift", 20_000)
RICH = JOB.replace(watermark="adaptive(1%)", allowed_lateness="1s", max_hold="1m", confirm_rows=2, idle_after="1m")


@pytest.mark.parametrize(
    ("engine", "kept", "interval"),
    [
        ("flink", {"allowed_lateness", "partition", "idle_after"}, "200ms"),
        ("flink-sql", {"partition", "idle_after"}, "200ms"),
        ("spark", set(), "1s"),
    ],
)
def test_only_what_the_engine_has_is_compared(engine, kept, interval):
    tuning = tune(RICH, LOG, max_loss="1%", engine=engine)
    names = ("allowed_lateness", "partition", "idle_after", "max_hold", "confirm_rows")
    assert {name for name in names if getattr(tuning.job, name) == getattr(RICH, name)} == kept
    assert str(tuning.job.watermark_interval) == interval
    assert tuning.job.known_partitions == (tuple(range(8)) if "partition" in kept else None)
    for row in tuning.table.to_pylist():
        assert row["strategy"].startswith(("bounded", "monotonic"))
        assert row["late"] == tuning.job.replace(watermark=row["strategy"]).run(LOG).stats.late
    text = str(tuning)
    assert (
        text.partition("Recommended for ")[2].splitlines()[1].strip() == tuning.settings[tuning.engine].split("\n")[0]
    )
    assert "adaptive" not in text and "watermark_per" not in text
    assert "allowed_lateness=" not in text


def test_the_default_shows_no_text_that_was_not_replayed():
    tuning = tune(JOB, LOG, max_loss="1%")
    assert "Flink" not in str(tuning)
    assert tuning.settings["flink_sql"].startswith("WATERMARK FOR `ts` AS `ts` - INTERVAL '")


def test_the_sql_is_round_and_a_millisecond_longer_than_the_bound():
    tuning = tune(JOB, sample("silent-partition"), engine="flink-sql")
    assert tuning.settings["flink_sql"].splitlines() == [
        "WATERMARK FOR `ts` AS `ts` - INTERVAL '0.1' SECOND",
        "SET 'pipeline.auto-watermark-interval' = '200 ms';",
        "SET 'table.exec.source.idle-timeout' = '10 s';",
    ]
    assert tuning.recommended == Bounded("99ms")
    assert "99ms" not in str(tuning)


@pytest.mark.parametrize("window", ["tumbling(10s)", "session(1s)"])
def test_the_rows_that_where_drops_move_the_watermark_in_sql(window):
    job = JOB.replace(where="amount > 450", window=window, key="device")
    tuning = tune(job, LOG, ["bounded(1s)", "bounded(5s)"], engine="flink-sql")
    for row in tuning.table.to_pylist():
        options = tuning.changes | {"watermark": row["strategy"]}
        flow = Flow(time="ts", arrival="arrival", partition="partition", **options).where(job.where)
        assert row["late"] == flow.window(window, key="device").run(LOG).stats.late
        assert row["late"] > job.replace(**options).run(LOG).stats.late


def test_strays_are_dropped_first_or_stop_it():
    log = planted([5000], lambda times: times + 9000 * HOUR, sample(rows=20_000))
    first, _ = tune(JOB, log, engine="flink").settings["flink"].splitlines()
    assert first == "// Before watermarks are assigned, drop the rows whose ts is over 1s after their arrival."
    with pytest.raises(InputError, match="Spark has no guard"):
        tune(JOB.replace(arrival=None), log, engine="spark")


def test_a_name_stays_a_name():
    name = "a`b\n\\u000a*/"
    job = Job(time=name, window="tumbling(1s)", on_invalid="reject")
    settings = tune(job, LOG[:200].rename_columns({"ts": name}), "bounded(1s)").settings
    assert "WATERMARK FOR `a``b\n\\u000a*/` AS" in settings["flink_sql"]
    assert [len(settings[each].splitlines()) for each in ("flink", "spark")] == [2, 2]
    assert "\\" not in settings["flink"]


@pytest.mark.parametrize(
    ("job", "arguments", "message"),
    [
        (JOB, {"engine": "flinksql"}, "Did you mean 'flink-sql'"),
        (JOB, {"engine": "flink", "strategies": "adaptive(1%)"}, "Flink has no equal of adaptive"),
        (JOB.replace(window="calendar(month)"), {"engine": "spark"}, "Spark has no equal of calendar"),
        (Flow(time="ts").window("tumbling(1s)", allowed_lateness="1s"), {"engine": "flink-sql"}, "no allowed lateness"),
    ],
)
def test_what_the_engine_lacks_is_refused(job, arguments, message):
    with pytest.raises(JobError, match=message):
        tune(job, LOG, **arguments)
