"""`floodmark sample`, `floodmark tune` and its report."""

import io
import json

import pytest
from rich.console import Console
from typer.testing import CliRunner

import engine
from engine import Job
from engine._cli import app
from engine._lab.tune.summary import cells, print_summaries
from tests.custom import Trailing
from tests.samples import sample_table

FLAGS = ["--time", "ts", "--arrival", "arrival", "--window", "tumbling(2s)"]
JOB = Job(time="ts", arrival="arrival", window="tumbling(2s)")


def floodmark(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.csv", "a.jsonl", "new/A.CSV.gz", "a.jsonl.zst"])
def test_a_sample_is_the_same_log_in_every_format(name, tmp_path):
    assert floodmark("sample", tmp_path / name, "--rows", 900, "--scenario", "heavy_tail", "--seed", 3).exit_code == 0
    job = JOB.replace(key=["device", "user"], aggregates={"most": "max(amount)"}, watermark="monotonic()")
    written, made = (job.run(log).windows.to_pylist() for log in (tmp_path / name, sample_table("heavy-tail", 900, 3)))
    assert sorted(map(str, written)) == sorted(map(str, made))


def test_tune_prints_what_the_function_gives(tmp_path):
    floodmark("sample", tmp_path / "a.parquet", "--rows", 2000)
    tuning = engine.tune(JOB, tmp_path / "a.parquet", ["bounded(1s)", "adaptive(1%)"], 0.02)
    arguments = "tune", tmp_path / "a.parquet", *FLAGS, "--try", "bounded(1s)", "--try", "adaptive(1%)", "--max-loss=2%"
    printed = json.loads(floodmark(*arguments, "--json").stdout)
    assert printed["smallest_bound"] == str(tuning.smallest_bound)
    assert [row["late"] for row in printed["table"]] == tuning.table["late"].to_pylist()
    assert printed["curve"][-1] == {"delay": tuning.curve["delay"][-1].value / 1000, "late": 0, "late_share": 0}
    assert f"Recommended: {tuning.recommended}\n" in floodmark(*arguments).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample", "a.txt"], "does not tell a format"),
        (["sample", "a.csv", "--scenario", "burst"], "Did you mean 'bursts'"),
        (["tune", "a.csv", *FLAGS, "--max-loss", "5"], "Did you mean 5%"),
        (["tune", "a.csv", *FLAGS], "a.csv"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = floodmark(*arguments)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


def test_a_narrow_terminal_shows_every_figure():
    tuning, text = engine.tune(JOB, sample_table("drift", 3000)), io.StringIO()
    print_summaries({"": tuning}, Console(file=text, width=80))
    for row in tuning.table.to_pylist():
        lines = [line.split() for line in text.getvalue().splitlines() if line.startswith(row["strategy"])]
        shown = [word for line in lines for word in line[len(row["strategy"].split()) :] if word != "*"]
        assert shown == " ".join(cells(tuning, row)).split()


def test_a_report_of_an_empty_log(tmp_path):
    pytest.importorskip("matplotlib")
    engine.tune(JOB, sample_table("ordered", 0)).write_report(tmp_path / "report.html")
    assert "0 rows in 0 windows" in (tmp_path / "report.html").read_text("utf-8")


def test_the_report_in_a_browser(open_page, tmp_path):
    pytest.importorskip("matplotlib")
    name = '_<script>alert("$x^$")</script>\x01'
    strange = type("Strange", (Trailing,), {"__str__": lambda self: name})(10**9)
    log = sample_table("drift", 5000).rename_columns({"ts": "<img src=x>"})
    tuning = engine.tune(JOB.replace(time="<img src=x>"), log, [strange, "adaptive(1%)", "never()"])
    tuning.write_report(tmp_path / "report.html")
    page = open_page(tmp_path / "report.html")
    assert page.locator("img").count() == 3
    assert page.locator("#strategies td:first-child").all_text_contents() == [name, "adaptive(loss=1%)", "never()"]
    assert page.locator("header code").text_content() == "<img src=x>"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert "\x01" not in str(tuning)
