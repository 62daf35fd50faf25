"""The flags for sinks, their metrics, and the example."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from engine._cli import app
from engine._lab.prometheus import serving
from engine._run.progress import observing
from engine._sinks.parsing import parse_sink
from tests.kafka_broker.cluster import wait_for
from tests.sinks.calls import LOG, Memory, Steps, write
from tests.sinks.servers import SECRET
from tests.sinks.targets import FINAL, DeltaTarget, KafkaTarget, ParquetTarget, PostgresTarget

ROOT = Path(__file__).parents[2]
TIME = ["--time", "ts", "--time-unit", "s", "--watermark", "monotonic()"]
RUN = ["run", "logs", *TIME, "--window", "tumbling(10s)", "--out", "out", "--checkpoint", "saved"]


@pytest.fixture(autouse=True)
def logs(quick):
    Path("logs").mkdir()
    Path("logs/1.csv").write_text("ts,k\n1,a\n2,a\n11,a\n3,a\nnever,a\n21,a\n")


def command(*arguments):
    return CliRunner().invoke(app, [*arguments, "--on-invalid", "reject"])


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("delta:s3://me:hush@lake/a", "Delta('s3://***@lake/a')"),
        ("gs://lake/a", "Parquet('gs://lake/a')"),
        ("iceberg:prod:sales.windows", "Iceberg('sales.windows')"),
        ("kafka://a:1,b:2/results", "KafkaTopic('a:1,b:2', 'results')"),
        ("postgres://me:hush@host/db?table=a%20b&sslmode=require", "Postgres(..., 'a b')"),
    ],
)
def test_a_sink_has_a_text_form(text, shown):
    assert repr(parse_sink(text)) == shown


def test_each_table_has_a_flag_and_the_results_are_still_printed():
    windows, late, rejected = DeltaTarget("."), ParquetTarget("."), ParquetTarget(".")
    flags = "--to", windows.text, "--late-to", late.text, "--rejected-to", rejected.text
    result = command(*RUN, *flags, "--format", "jsonl")
    assert [json.loads(line)["count"] for line in result.stdout.splitlines()] == [2, 1, 1]
    assert [len(each.rows()) for each in (windows, late, rejected)] == [3, 1, 1]
    assert "3 results in Delta(" in result.stderr and "The reasons are in Parquet(" in result.stderr
    assert "Sink of late: it has acknowledged checkpoint 1" in CliRunner().invoke(app, ["state", "saved"]).stdout


def test_a_join_names_the_side_whose_late_rows_a_sink_takes():
    join = "join", "logs", "logs", *TIME, "--key", "k", "--match", "asof()", "--out", "out", "--to", "parquet:joined"
    assert "as in --late-to left=SINK" in command(*join, "--late-to", "parquet:late").stderr
    assert command(*join, "--late-to", "right=parquet:a=b").exit_code == 0
    assert (len(pq.read_table("joined")), len(pq.read_table("a=b"))) == (4, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([*RUN[:-4], "--to", "delta:t"], "Add --out DIR"),
        ([*RUN, "--to", f"postgresql://me:{SECRET}@host/db"], "?table=NAME"),
        ([*RUN, "--to", f"kafka://me:{SECRET}@host/topic"], "kafka://HOST:PORT/TOPIC"),
        ([*RUN, "--to", f"postgresql+psycopg://me:{SECRET}@127.0.0.1/db?table=t"], "is written as"),
        ([*RUN, "--to", "delta://dev/null/t"], "with no //"),
        ([*RUN, "--to", "late=delta:a", "--late-to", "delta:b"], "two sinks"),
        ([*RUN, "--to", "delta:t", "--to-kafka-config", "file"], "is for a sink such as"),
    ],
)
def test_mistakes_in_the_flags(flags, message):
    result = command(*flags)
    assert result.exit_code == 2 and message in result.stderr and SECRET not in result.stderr


@pytest.mark.parametrize("to", [[], ["--to", "parquet:results"]], ids=["folder", "sink"])
def test_a_run_that_follows_prints_each_commits_results(to):
    def go_on(progress):
        if not Path("saved/checkpoint.json").exists():
            return
        emitted = json.loads(Path("saved/checkpoint.json").read_text())["checkpoint"]["stats"]["emitted"]
        if emitted == 2 and not Path("logs/2.csv").exists():
            Path("logs/2.csv").write_text("ts,k\n22,a\n23,a\n31,a\n")
        if emitted == 3:
            raise KeyboardInterrupt

    with observing(go_on):
        result = command(*RUN, *to, "--follow", "--format", "jsonl", "--checkpoint-every", "10ms")
    assert [json.loads(line)["count"] for line in result.stdout.splitlines()] == [2, 1, 3]


@pytest.mark.filterwarnings("ignore:The run waits")
def test_a_sink_that_is_away_shows_in_the_metrics():
    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
        return {name: float(value) for name, value in re.findall(r'floodmark_sink_(\w+){.*"windows"} (.*)', text)}

    sink, seen, rows = Memory(), [], len(FINAL.run(LOG).windows)
    sink.publish = Steps(0, ConnectionError).watched("", lambda *arguments: seen.append(scrape()))
    with serving("127.0.0.1", 0) as port:
        write(LOG, sink)
        (away,), back = seen, scrape()
    assert away.items() >= {"up": 0, "pending_rows": rows, "rows_total": 0, "failures_total": 1}.items()
    assert back.items() >= {"up": 1, "pending_rows": 0, "rows_total": rows, "waiting_seconds": 0}.items()
    assert 0 < away["waiting_seconds"] < back["busy_seconds_total"]


@contextmanager
def example(**settings):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        ["sh", ROOT / "examples/topic_to_postgres.sh"], env=os.environ | settings | {"PATH": path}
    ) as run:
        try:
            yield
            run.terminate()
            assert run.wait(60) == -signal.SIGTERM
        finally:
            run.kill()


def test_the_example_follows_a_topic_into_postgres(broker, postgres):
    from confluent_kafka import Producer

    clicks, table, late = (
        broker.create_topic(),
        PostgresTarget(postgres.dsn, "clicks_by_minute"),
        KafkaTarget(broker.servers),
    )
    producer, late.name = Producer({"bootstrap.servers": broker.servers}), f"{clicks}-late"

    def click(*times):
        for at in times:
            producer.produce(clicks, json.dumps({"ts": f"2025-06-01T12:{at}Z", "page": "/"}))
        producer.flush()

    def counts():
        return len(rows := table.rows()) and rows.sort_by("window_start")["clicks"].to_pylist()

    settings = {
        "KAFKA": broker.servers,
        "TOPIC": clicks,
        "POSTGRES": f"postgresql://tester@127.0.0.1:{postgres.port}/postgres",
    }
    with example(**settings, PGPASSWORD=SECRET):
        click("00:01", "00:02", "01:30")
        wait_for(lambda: counts() == [2], "the first minute has fired")
    with example(**settings, PGPASSWORD=SECRET):
        click("00:03", "30:00", "00:04")
        wait_for(lambda: counts() == [3, 1], "a row has updated the first minute")
    assert [row["ts"] for row in late.rows()] == ["2025-06-01T12:00:04Z"]
