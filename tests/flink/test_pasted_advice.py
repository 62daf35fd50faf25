"""The text that `tune` gives for Flink and Flink SQL loses, on a real Flink, the rows that `tune` predicted.

pip install --no-deps --target flink apache-flink-libraries==2.3.0
FLINK_JARS=flink/pyflink/lib pytest tests/flink/test_pasted_advice.py
"""

import json
import os
import subprocess
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from engine import Flow, Job, tune
from engine._lab.tune.settings import sql_interval
from engine.watermarks import Bounded
from tests.doctoring import millis, with_column
from tests.lab.faults import random_case

pytestmark = pytest.mark.skipif("FLINK_JARS" not in os.environ, reason="FLINK_JARS names no folder of Flink's jars")

JOB = Job(time="ts", arrival="arrival", partition="partition", window="tumbling(1m)")
WHERE = "amount > 20"
IDS = (
    "SELECT LISTAGG(CAST(id AS STRING)) FROM TABLE(TUMBLE(TABLE events, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) "
    "WHERE {} GROUP BY window_start, window_end"
)
INTERVALS = [1, 250, 5000, 5001, 110_000, 300_001, 1_200_001, 9_000_000, 86_400_000, 365 * 86_400_000, 10**10 + 1]


@pytest.fixture(scope="module")
def log():
    """Every time in this export is a millisecond short of a whole second, so that a millisecond of delay matters."""
    table = random_case(1, 20_000, {"dumped", "silent", "dead", "tail"}).log
    table = with_column(table, "ts", millis(table) // 1000 * 1000 - 1).rename_columns({"device": "amount"})
    return table.append_column("id", [np.arange(len(table))])


@pytest.fixture(scope="module")
def tunings(log):
    jobs = {"flink": (JOB, "flink"), "sql": (JOB, "flink-sql"), "where": (JOB.replace(where=WHERE), "flink-sql")}
    return {name: tune(job, log, max_loss="2%", engine=engine) for name, (job, engine) in jobs.items()}


@pytest.fixture(scope="module")
def answers(log, tunings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flink")
    source = Path(__file__).with_name("Pasted.java").read_text()
    (folder / "Pasted.java").write_text(source.replace("PASTED_STRATEGY", tunings["flink"].settings["flink"]))
    (folder / "META-INF/services").mkdir(parents=True)
    (folder / "META-INF/services/org.apache.flink.table.factories.Factory").write_text("Pasted$Factory")
    events = log.sort_by("arrival")
    for name in ("ts", "arrival"):
        events = with_column(events, name, millis(events, name), "int64")
    intervals = (sql_interval(Bounded(f"{each - 1}ms")) for each in INTERVALS)
    sums = ", ".join(f"CAST(TIMESTAMP '2000-01-01 00:00:00.001' + {each} AS TIMESTAMP(3))" for each in intervals)
    asked = {
        "events": events.to_pylist(),
        "sql": [tunings[name].settings["flink_sql"] for name in ("sql", "where", "sql")],
        "queries": [IDS.format("TRUE"), IDS.format(WHERE), f"SELECT {sums}"],
    }
    (folder / "in").write_text(json.dumps(asked))
    classpath = f"{Path(os.environ['FLINK_JARS'], '*').absolute()}{os.pathsep}{folder}"
    subprocess.run(["javac", "-nowarn", "-proc:none", "-cp", classpath, folder / "Pasted.java"], check=True)
    java = ["java", "-XX:TieredStopAtLevel=1", "-cp", classpath]
    subprocess.run([*java, "Pasted", folder / "in", folder / "out"], check=True, timeout=600)
    return dict(zip(("flink", "sql", "where", "intervals"), json.loads((folder / "out").read_text()), strict=True))


def ids_in(windows):
    return {int(each) for listed in windows for each in listed.split(",")}


def test_the_data_stream_line(log, tunings, answers):
    tuning = tunings["flink"]
    assert "withIdleness" in tuning.settings["flink"]
    assert sorted(answers["flink"]) == sorted(tuning.job.run(log).late["_row"].to_pylist())
    assert len(answers["flink"]) == tuning.after.late > 0


def test_the_sql_lines(log, tunings, answers):
    tuning, late = tunings["sql"], set(range(len(log))) - ids_in(answers["sql"])
    assert "idle-timeout" in tuning.settings["flink_sql"]
    assert late == set(tuning.job.run(log).late["_row"].to_pylist())
    assert len(late) == tuning.after.late > 0
    as_written = Bounded(f"{tuning.recommended.delay.nanos + 10**6}ns")
    assert tuning.job.replace(watermark=as_written).run(log).stats.late < len(late)


def test_the_rows_that_where_drops_move_the_watermark(log, tunings, answers):
    tuning = tunings["where"]
    late = set(np.flatnonzero(log["amount"].to_numpy() > 20).tolist()) - ids_in(answers["where"])
    assert len(late) == tuning.after.late > tuning.job.run(log).stats.late
    flow = Flow(time="ts", arrival="arrival", partition="partition", **tuning.changes).where(WHERE).window(JOB.window)
    assert late == set(flow.run(log).late["_row"].to_pylist())


def test_flink_reads_every_form_of_interval(answers):
    expected = [datetime(2000, 1, 1) + timedelta(milliseconds=1 + each) for each in INTERVALS]
    assert list(map(datetime.fromisoformat, answers["intervals"])) == expected
