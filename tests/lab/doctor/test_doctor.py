"""The doctor's profile, its explanations, its command and its report."""

import base64
import json
import re
import shlex
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from engine import Job, doctor
from engine._cli import app
from tests.doctoring import HOUR, JOB, PARTITIONED, ROWS, TIMED, log_of, millis, planted, sample, with_column

FLAGS = ["--time", "ts", "--arrival", "arrival", "--partition", "partition", "--watermark", "bounded(5s)"]
NAMES = ["a", "b", "c", "<script>alert(1)</script>", 'a"b', "$x$", "_g", "\x1b[31m"]


def at(minutes):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=minutes)


def command(*arguments, code):
    result = CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.stdout + result.stderr
    return result


@pytest.fixture
def silent_log(tmp_path):
    table = sample("silent-partition")
    names = pa.array(NAMES).take(table["partition"]).combine_chunks()
    pq.write_table(with_column(table, "partition", names, pa.string()), tmp_path / "log.parquet")
    return tmp_path / "log.parquet"


def test_the_profile_agrees_with_numpy():
    log = sample("slow-partition")
    times, delays = millis(log), (millis(log, "arrival") - millis(log)) / 1000
    profile = doctor(PARTITIONED, log).profile
    assert (profile.rows, profile.span) == (ROWS, np.ptp(times) / 1000)
    assert profile.out_of_order == np.mean(times < np.maximum.accumulate(times))
    for name, share in {"p50": 0.5, "p99": 0.99, "max": 1}.items():
        assert profile.delays[name] == pytest.approx(np.quantile(delays, share), rel=0.035)
    slow = next(each for each in profile.partitions.to_pylist() if each["partition"] == 3)
    assert slow["rows"] == np.sum(log["partition"].to_numpy() == 3)
    assert slow["lag"] == pytest.approx(45.2, abs=0.2)
    assert slow["held"] > 0.9
    assert slow["rate"] == pytest.approx(slow["rows"] / 645, rel=0.01)


def test_a_diagnosis_depends_on_neither_batches_nor_threads():
    log = sample("offline")
    whole = doctor(TIMED.replace(partition="partition"), log, threads=2)
    pieces = doctor(TIMED.replace(partition="partition"), pa.Table.from_batches(log.to_batches(777)), threads=1)
    assert whole.findings
    assert str(whole) == str(pieces)
    once = doctor(TIMED.replace(partition="partition"), iter(log.to_batches(777)), threads=1)
    assert (once.findings, once.profile) == (whole.findings, whole.profile)


@pytest.mark.parametrize("options", [{}, {"watermark_interval": "2s"}, {"idle_after": "90s"}])
def test_why_gives_the_firing_of_a_real_run(options):
    job, log = PARTITIONED.replace(key=None, emit="updates", **options), sample("silent-partition")
    fired = next(each for each in job.run(log).windows.to_pylist() if each["window_start"] == at(4))
    why = doctor(job, log, why=at(4.5)).explanation
    assert (why.window_start, why.needs, why.fired, why.held_by) == (at(4), at(5), True, 3)
    assert (why.fired_at, why.watermark) == (fired["_fired_at"], fired["_watermark"])
    assert "partition 3" in why.message


def test_why_finds_a_session_and_a_window_that_never_fired():
    job = Job(time="ts", window="session(5s)", watermark="monotonic()")
    log = log_of([0, 3000, 20_000, 60_000])
    why = doctor(job, log, why=at(0.1)).explanation
    assert (why.window_end - why.window_start, why.fired_at) == (timedelta(seconds=8), at(1 / 3))
    assert "Still open" in doctor(job, log, why=at(1)).explanation.message
    assert "never()" in doctor(JOB.replace(watermark="never()"), sample()).explanation.message


def test_the_vital_signs_have_thresholds_that_can_be_changed():
    def unhealthy(**limits):
        vitals = doctor(PARTITIONED, sample("silent-partition"), **limits).vitals
        return [name for name, vital in vitals.items() if not vital.healthy]

    assert unhealthy() == ["watermark_lag", "watermark_rate", "partition_spread"]
    assert unhealthy(max_lag="5m", min_rate=0, max_spread="5m") == []


@pytest.mark.parametrize("watermark", ["never()", "bounded(5s)"])
def test_state_past_the_limit_is_dropped_and_the_account_stays_exact(watermark):
    job = JOB.replace(key=["user", "device"], window="tumbling(5m)", watermark=watermark)
    log = planted(slice(None, None, 50), lambda times: times - HOUR)
    diagnosis = doctor(job, log, memory_limit="400KiB", threads=1)
    assert "state-growth" in [each.code for each in diagnosis.findings]
    assert diagnosis.stats.open_windows < 15_000
    assert diagnosis.stats.late == job.run(log).stats.late


EXTREMES = [-(2**63) + 10**6, -1, 0, 1, 1_700_000_000_000, 253_402_300_799_000, 2**63 - 10**6, None]


@pytest.mark.parametrize("seed", range(40))
def test_any_log_gets_a_diagnosis_with_fixes_that_are_valid(seed, tmp_path):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def times(wild):
        return [pick(*EXTREMES) if random.random() < wild else 1_700_000_000_000 + 20_000 * n for n in range(rows)]

    rows, type = pick(0, 1, 2, 5, 40, 300), pa.timestamp("ms", pick(None, "UTC"))
    columns = {"ts": pa.array(times(pick(0, 0.05, 0.9)), type), "arrival": pa.array(times(pick(0, 0, 0.1)), type)}
    log = pa.table(columns | {"p": pa.array([pick("a", "a", "a", "b", None) for _ in range(rows)], pa.string())})
    job = Job(
        time="ts",
        key=pick(None, "p"),
        window=pick("tumbling(10s)", "sliding(1m, 20s)", "session(30s)", "calendar(day)"),
        watermark=pick("never()", "monotonic()", "hindsight()", "percentile(90%)", "punctuated(arrival)"),
        arrival=pick(None, "arrival"),
        confirm_rows=pick(1, 1, 3),
        **pick({}, {"partition": "p"}, {"partition": "p", "known_partitions": ["a", "z"], "idle_after": "1m"}),
    )
    diagnosis = doctor(job, log, why=pick(None, "2023-11-14T22:14"))
    assert diagnosis.stats.late == job.replace(on_invalid="reject").run(log).stats.late
    assert str(diagnosis)
    for finding in diagnosis.findings:
        assert job.replace(**finding.options) != job or not finding.options
    if seed % 20 == 5:
        diagnosis.write_report(tmp_path / "report.html")


def test_the_command_needs_only_the_time(tmp_path):
    (tmp_path / "log.csv").write_text("ts\n2024-01-01T00:00:00\n2024-01-01T00:00:01\n")
    assert command(tmp_path / "log.csv", "--time", "ts", code=0).stdout.startswith("No findings.")
    assert "no column" in command(tmp_path / "log.csv", "--time", "nope", code=2).stderr


def test_the_printed_flags_cure_the_fault(silent_log):
    printed = command(silent_log, *FLAGS, code=1).stdout
    assert "ERROR idle-partition" in printed
    assert "\x1b" not in printed
    fix = shlex.split(re.search(r"Fix: .*?\((--.*?)\)\.", printed)[1])
    assert command(silent_log, *FLAGS, *fix, code=0).stdout.startswith("No findings.")


def test_json(silent_log):
    answer = json.loads(command(silent_log, *FLAGS, "--json", "--why", "2024-01-01T00:05:30", code=1).stdout)
    assert answer["findings"][0]["options"] == {"idle_after": "10s"}
    assert answer["explanation"]["held_by"] == NAMES[3]
    assert sorted(each["partition"] for each in answer["profile"]["partitions"]) == sorted(NAMES)
    assert answer["vitals"]["watermark_lag"]["healthy"] is False


def test_names_stay_text_in_the_report(silent_log, tmp_path, open_page):
    command(silent_log, *FLAGS, "--report", tmp_path / "report.html", code=1)
    page = open_page(tmp_path / "report.html")
    assert NAMES[3] in page.locator(".card.error").inner_text()
    assert 'a"b' in page.locator("table").first.inner_text()
    assert page.locator("script").count() == 0
    assert page.locator("img.chart").count() == 8
    chart = base64.b64decode(page.locator("img.chart").first.get_attribute("src").split(",")[1]).decode()
    assert "&lt;script&gt;" in chart
    assert "Stall" in chart


def test_the_report_stays_small_with_a_thousand_partitions(tmp_path):
    doctor(TIMED.replace(partition="user"), sample()).write_report(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 1_000_000
    assert "Of 1,000 partitions" in (tmp_path / "report.html").read_text()
