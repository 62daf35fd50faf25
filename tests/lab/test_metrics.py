"""The collector, `--metrics-port`, and the rules and dashboard in examples/, against a real Prometheus."""

import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from engine import Job, JobError
from engine._cli import app
from engine.metrics import Collector

ROOT = Path(__file__).parents[2]
RULES, DASHBOARD = ROOT / "examples" / "alerts.yml", ROOT / "examples" / "dashboard.json"
JOB = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="bounded(2s)", partition="p")
FLAGS = ["--time", "ts", "--time-unit", "s", "--window", "tumbling(10s)", "--watermark", "bounded(2s)"]
ODD_NAMES = ["<script>", 'a"b', "back\\slash", "two\nlines", "x} 1\nforged 2"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool on the PATH"
)


def exposed(streams, **options):
    registry = CollectorRegistry()
    registry.register(Collector(streams, **options))
    return generate_latest(registry).decode()


def values(text, name, label="stream"):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    pairs = [(each.labels[label], each.value) for each in samples if each.name == f"floodmark_{name}"]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def stream_of(times, partitions, job=JOB):
    stream = job.start()
    stream.push(pa.table({"ts": times, "p": partitions}))
    return stream


def test_the_collector_gives_the_account_and_the_vital_signs():
    stream = stream_of([1, 2, 30, 24, 3], ["a", "b", "a", "b", "a"])
    text = exposed(stream)
    fates = {"accepted": 4, "late": 1, "rejected": 0, "filtered": 0, "unassigned": 0}
    assert values(text, "rows_total", "fate") == fates
    for name, value in {
        "input_rows_total": 5,
        "watermark_timestamp_seconds": 22,
        "clock_timestamp_seconds": 30,
        "watermark_lag_seconds": 8,
        "watermark_delay_seconds": 2,
        "partition_spread_seconds": 6,
        "late_ratio": 0.2,
        "open_windows": 2,
        "state_bytes": stream.stats.state_bytes,
    }.items():
        assert values(text, name) == {"default": value}
    assert values(text, "partition_watermark_timestamp_seconds", "partition") == {"a": 28, "b": 22}
    assert values(text, "held_by", "partition") == {"b": 1}
    assert min(values(text, "busy_seconds_total", "stage").values()) > 0


def test_streams_may_come_and_go():
    streams, registry = {"new": JOB.start()}, CollectorRegistry()
    registry.register(Collector(streams))
    streams["done"] = stream_of([1], ["a"])
    streams["done"].finish()
    text = generate_latest(registry).decode()
    assert values(text, "input_rows_total") == {"new": 0, "done": 1}
    assert values(text, "watermark_timestamp_seconds") == values(text, "held_by") == {}
    with pytest.raises(JobError, match=r"streams that start\(\) gives"):
        Collector(JOB)


def test_only_the_lowest_active_partitions_are_shown():
    stream = stream_of(list(range(1000)), list(range(1000)), JOB.replace(idle_after="499s"))
    text = exposed(stream, max_partitions=3)
    assert list(values(text, "partition_watermark_timestamp_seconds", "partition")) == ["500", "501", "502"]
    assert values(text, "partitions", "state") == {"idle": 500, "active": 500}
    assert len(values(exposed(stream), "partition_watermark_timestamp_seconds", "partition")) == 100


def test_names_stay_text_and_stay_apart():
    names = [*ODD_NAMES, "null", None, "x" * 300 + "1", "x" * 300 + "2"]
    labels = values(exposed(stream_of([1] * len(names), names)), "partition_watermark_timestamp_seconds", "partition")
    assert set(ODD_NAMES) < set(labels)
    assert len(labels) == len(names)


def test_scraping_is_safe_while_partitions_multiply():
    stream, done = stream_of([0], ["first"]), threading.Event()

    def feed():
        for step in range(20):
            stream.push(pa.table({"ts": [step] * 5000, "p": [f"partition {step} {n:012}" for n in range(5000)]}))
        done.set()

    threading.Thread(target=feed).start()
    while not done.is_set():
        assert values(exposed(stream, max_partitions=2), "held_by", "partition")
    assert values(exposed(stream), "partitions", "state")["active"] == 100_001


def test_a_port_in_use_is_explained(tmp_path):
    (tmp_path / "log.csv").write_text("ts\n1\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = CliRunner().invoke(app, ["run", str(tmp_path / "log.csv"), *FLAGS, "--metrics-port", port])
    assert result.exit_code == 2
    assert f"Cannot serve metrics on 127.0.0.1, port {port}" in result.stderr


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *map(str, arguments)], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_prometheus
def test_promtool_accepts_the_rules_and_the_metrics():
    promtool("check", "rules", RULES)
    promtool("check", "metrics", text=exposed(stream_of([1] * len(ODD_NAMES), ODD_NAMES)))


@needs_prometheus
def test_the_alerts_fire_for_a_sick_stream_and_not_for_a_healthy_one(tmp_path):
    signs = {
        "input_rows_total": ("0+6000x90", "0+6000x90"),
        'rows_total{fate="accepted"': ("0+6000x90", "0+5900x90"),
        'rows_total{fate="late"': ("0x90", "0+100x90"),
        "watermark_timestamp_seconds": ("0+60x90", "0x90"),
        "watermark_delay_seconds": ("3600x90", "5x90"),
        "watermark_lag_seconds": ("3601x90", "0+60x90"),
        "watermark_rate_ratio": ("1x90", "0x90"),
        "partition_spread_seconds": ("1x90", "0+60x90"),
        'consumer_lag_messages{partition="0"': ("9000000-90000x90", "0+9000x90"),
        "sink_waiting_seconds": ("1x90", "0+60x90"),
        "state_bytes": ("2000000000x90", "0+100000000x90"),
    }
    series = [
        {"series": f'floodmark_{name}{"," if "{" in name else "{"}stream="{stream}"}}', "values": numbers}
        for name, both in signs.items()
        for stream, numbers in zip(("healthy", "sick"), both, strict=True)
    ]
    series.append({"series": 'floodmark_input_rows_total{stream="unset"}', "values": "0+6000x90"})
    series.append({"series": 'floodmark_input_rows_total{stream="stopped"}', "values": "6000x90"})
    streams = {"FloodmarkNoWatermark": "unset", "FloodmarkInputStopped": "stopped"}
    alerts = re.findall(r"alert: (\w+)", RULES.read_text())
    expected = [
        {"labels": f'{{alertname="{name}", stream="{streams.get(name, "sick")}"}}', "value": 1} for name in alerts
    ]
    check = {"expr": 'sum by (alertname, stream) (ALERTS{alertstate="firing"})', "eval_time": "90m"}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check | {"exp_samples": expected}]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, text=True, cwd=ROOT, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(ask):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(OSError):
            if answer := ask():
                return answer
        time.sleep(0.1)
    pytest.fail("No answer came within a minute.")


@needs_prometheus
def test_prometheus_scrapes_a_running_replay(tmp_path):
    command = [sys.executable, "-m", "engine", "run", "-", "--input-format", "jsonl", *FLAGS, "--partition", "p"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with running([*command, "--metrics-port", "0"], **pipes) as replay:
        target = re.search(r"http://(127\.0\.0\.1:\d+)/metrics", replay.stderr.readline())[1]
        rows = [{"ts": second, "p": name} for second in range(200) for name in ODD_NAMES] + [{"ts": 0, "p": "<script>"}]
        replay.stdin.write("".join(json.dumps(row) + "\n" for row in rows))
        replay.stdin.flush()

        scrapes = [{"job_name": "floodmark", "static_configs": [{"targets": [target]}]}]
        settings = {"global": {"scrape_interval": "250ms"}, "rule_files": [str(RULES)], "scrape_configs": scrapes}
        (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
        log = tmp_path / "prometheus.log"
        server = ["prometheus", f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
        with log.open("w") as errors, running([*server, "--web.listen-address=127.0.0.1:0"], stderr=errors):
            address = eventually(lambda: re.search(r'"Listening on".* address=(127\.0\.0\.1:\d+)', log.read_text()))[1]

            def query(expression):
                with DIRECT.open(
                    f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
                ) as got:
                    return json.load(got)["data"]["result"]

            eventually(lambda: query(f"floodmark_input_rows_total == {len(rows)}"))
            partitions = query("floodmark_partition_watermark_timestamp_seconds == 197")
            assert sorted(each["metric"]["partition"] for each in partitions) == sorted(ODD_NAMES)
            assert query('floodmark_busy_seconds_total{stage="reading"} > 0')
            for panel in json.loads(DASHBOARD.read_text())["panels"]:
                expression = panel["targets"][0]["expr"].replace("$stream", ".*").replace("$__rate_interval", "1m")
                eventually(lambda expression=expression: query(expression))
        replay.stdin.close()
        assert replay.wait(30) == 0
