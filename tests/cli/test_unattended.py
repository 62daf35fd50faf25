"""Nightly calls, as cron makes them."""

import json

import pytest
from typer.testing import CliRunner

from engine._cli import app


@pytest.fixture
def night(tmp_path):
    (logs := tmp_path / "logs").mkdir()

    def call(times, *flags, watermark="monotonic()"):
        if times:
            (logs / f"{len(list(logs.iterdir()))}.csv").write_text("ts,v\n" + "".join(f"{at},1\n" for at in times))
        job = ["--time", "ts", "--time-unit", "s", "--window", "tumbling(10s)", "--watermark", watermark]
        folders = ["--out", str(tmp_path / "out"), "--checkpoint", str(tmp_path / "saved"), "--no-finish"]
        return CliRunner().invoke(app, ["run", str(logs), *job, *folders, "--on-invalid", "reject", *flags])

    return call


def test_each_call_is_judged_by_its_own_rows(night, tmp_path):
    limits = ["--max-late", "5%", "--max-rejected", "0"]
    assert night(range(1000), *limits).exit_code == 0
    bad = night([1, 2, 1001], *limits)
    assert bad.exit_code == 1 and "66.7% of the rows were late" in bad.stderr
    assert bad.stderr.startswith("3 rows: 1 accepted, 2 late") and "With the earlier calls, 1,003 rows" in bad.stderr
    (tmp_path / "out/stats.json").unlink()  # As if it had been killed before it could publish.
    assert night([], *limits).exit_code == 1
    assert json.loads((tmp_path / "out/stats.json").read_text())["this_call"]["late"] == 2
    assert night([], *limits).exit_code == 0
    assert "50% of the rows were rejected" in night([1002, "never"], *limits).stderr
    assert night([1003], *limits).exit_code == 0


def test_each_call_prints_its_own_results(night):
    def printed(times):
        return [json.loads(line)["count"] for line in night(times, "--format", "jsonl").stdout.splitlines()]

    assert [printed([1, 11, 12]), printed([21]), printed([]), printed([22])] == [[1], [2], [], []]


def test_a_run_that_can_write_nothing_says_so(night):
    assert "never(), results come only when the log ends" in night([1, 11], watermark="never()").stderr


def test_a_watermark_that_leaps_is_reported_that_night(night):
    assert "Warning" not in night(range(0, 10**7, 10**5)).stderr
    assert "leapt to 2096" in night([*range(10**7, 10**7 + 50), 4 * 10**9]).stderr


def test_a_line_of_json_for_each_checkpoint_warning_and_error(night):
    result = night([11, 1, 12, 13], "--log-format", "json", "--checkpoint-every", "2", "--max-late", "0")
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert [line["event"] for line in lines] == [*["checkpoint"] * 3, "info", "info", "warning", "error"]
    assert [line["rows"] for line in lines[:3]] == [2, 4, 4]
    assert night([14], "--log-format", "json", "--checkpoint-every", "1h").stderr.count('"checkpoint"') == 1


@pytest.mark.parametrize("mistake", [["--windw", "x"], ["--threads", "many"], ["--time"]])
@pytest.mark.parametrize("format", [["--log-format", "json"], ["--log-format=json"]])
def test_a_usage_error_is_json_too(format, mistake):
    result = CliRunner().invoke(app, ["run", "log.parquet", *format, *mistake])
    line = json.loads(result.stderr)
    assert (result.exit_code, line["event"]) == (2, "error")
    assert mistake[0] in line["message"]
