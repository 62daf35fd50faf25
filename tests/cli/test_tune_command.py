"""`floodmark sample`, `floodmark tune` and its report."""

import io
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from rich.console import Console
from typer.testing import CliRunner

import engine
from engine import Job
from engine._cli import app
from engine._lab.tune.summary import cells, print_summaries
from tests.custom import Trailing
from tests.lab.faults import random_case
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
    assert page.locator("img").count() == 4
    assert page.locator("#strategies td:first-child").all_text_contents() == [name, "adaptive(loss=1%)", "never()"]
    assert page.locator("header code").text_content() == "<img src=x>"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert "\x01" not in str(tuning)


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(random_case(3, faults={"dumped", "silent", "zeros"}).log, "export.parquet")
    return "export.parquet"


@pytest.mark.parametrize("engine_name", ["floodmark", "spark"])
def test_the_saved_job_runs_as_promised(export, engine_name):
    Path("devices.csv").write_text("id,site\n1,a\n")
    flags = *FLAGS, "--partition", "partition", "--lookup", "device=devices.csv", "--lookup-on", "device=id"
    arguments = "tune", export, *flags, "--key", "device.site", "--for", engine_name, "--save", "job.toml", "--json"
    printed, saved = json.loads(floodmark(*arguments).stdout), Job.from_toml("job.toml")
    stats = saved.run(export).stats
    assert (stats.late, stats.rejected) == (printed["after"]["late"], 12)
    assert (saved.order, saved.key, saved.partition is None) == ("arrival", ("device.site",), engine_name == "spark")
    assert floodmark("doctor", export, "--job", "job.toml").exit_code == 0


def test_no_job_is_saved_if_none_keeps_the_limits(export):
    assert floodmark("tune", export, *FLAGS, "--max-wait", "1ms", "--save", "job.toml").exit_code == 1
    assert not Path("job.toml").exists()


@pytest.mark.parametrize(
    ("kind", "names", "text"),
    [
        (engine.Join, ("left", "right"), 'key = "device"\nmatch = "asof()"'),
        (engine.Flow, ("a", "b"), '[logs.a]\n[logs.b]\n[[steps]]\njoin = "b"\nkey = "device"\nmatch = "asof()"'),
    ],
)
def test_joins_and_flows_take_their_logs_by_name(export, kind, names, text):
    Path("given.toml").write_text(f'time = "ts"\nwatermark = "monotonic()"\nconfirm_rows = 2\n{text}')
    logs = [f"{name}={export}" for name in names]
    result = floodmark("doctor", *logs, "--job", "given.toml", "--arrival", "arrival", "--json")
    assert result.exit_code == 1
    assert [each["prescription"]["order"] for each in json.loads(result.stdout)["logs"].values()] == ["arrival"] * 2
    arguments = "tune", *logs, "--job", "given.toml", "--arrival", "arrival", "--for", "flink", "--save", "job.toml"
    printed = json.loads(floodmark(*arguments, "--json").stdout)["logs"]
    saved = kind.from_toml("job.toml")
    stats = saved.run(export, export).stats if kind is engine.Join else saved.run(dict.fromkeys(names, export)).stats
    own = [stats.left, stats.right] if kind is engine.Join else stats.logs.values()
    assert [each.late for each in own] == [printed[name]["after"]["late"] for name in names]
    assert "confirm_rows" not in repr(saved)
