"""`floodmark run`, as a user calls it."""

import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import fields
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from engine._cli import app
from engine._cli.flags import JobFlags
from engine._cli.printers import Format, LinePrinter
from engine._spec.options import OPTION_NAMES

JOB = ["--time", "ts", "--time-unit", "s", "--window", "tumbling(10s)"]
COMMAND = [sys.executable, "-m", "engine", "run"]
ROOT = Path(__file__).parents[2]


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("ts,seen,user,amount\n1,5,ann,1.5\n12,13,bob,2\n3,4,ann,4\n")
    return path


def run(*arguments, code=0, **options):
    result = CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False, **options)
    assert result.exit_code == code, result.stderr
    return result


def rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_every_job_option_has_a_flag():
    assert {field.name for field in fields(JobFlags)} == {"job", "lookup_on", *OPTION_NAMES}


def test_results_go_to_standard_output_and_the_account_to_standard_error(log):
    result = run(log, *JOB, "--key", "user", "--agg", "total=sum(amount)", "--agg", "count()")
    assert result.stdout.splitlines() == [
        "user,window_start,window_end,total,count",
        "ann,1970-01-01 00:00:00Z,1970-01-01 00:00:10Z,5.5,2",
        "bob,1970-01-01 00:00:10Z,1970-01-01 00:00:20Z,2,1",
    ]
    assert result.stderr.startswith("3 rows: 3 accepted, 0 late, 0 rejected.")
    assert "Warning" not in result.stderr


def test_flags_override_a_job_file(log, tmp_path):
    path = tmp_path / "job.toml"
    path.write_text('time = "ts"\ntime_unit = "s"\nwindow = "tumbling(1s)"\n[aggregates]\nn = "sum(big)"\n')
    result = run(log, "--job", path, "--window", "tumbling(1m)", "--column", "big=amount >= 2", "--format", "jsonl")
    expected = {"window_start": "1970-01-01T00:00:00Z", "window_end": "1970-01-01T00:01:00Z", "n": 2}
    assert json.loads(result.stdout) == expected


def test_standard_input_and_the_input_flags():
    flags = ["--delimiter", ":", "--encoding", "latin-1", "--null-values", "-", "--column-type", "n=float64"]
    result = run("-", *JOB, *flags, "--key", "user", "--agg", "n=sum(n)", input=b"ts:user:n\n1:zo\xeb:1\n2:zo\xeb:-\n")
    assert [(row["user"], row["n"]) for row in rows(result)] == [("zoë", "1")]


def test_partitions_and_a_range_as_flags(tmp_path):
    (tmp_path / "log.csv").write_text("ts,part\n25,0\n1,1\n-5,1\n31,0\n31,1\n2,1\n")
    flags = ["--partition", "part", "--known-partitions", "0,1", "--valid-range", "1970-01-01T00:00Z,"]
    result = run(tmp_path, *JOB, "--watermark", "monotonic()", *flags)
    assert "4 accepted, 1 late, 1 rejected" in result.stderr


def test_no_windows_still_gives_a_header(log):
    assert run(log, *JOB, "--where", "amount > 9").stdout == "window_start,window_end,count\n"


def test_lost_rows_bring_warnings_with_cures_and_can_fail_a_pipeline(log):
    lossy = [log, *JOB, "--watermark", "monotonic()", "--arrival", "seen"]
    warnings = run(*lossy, "--max-late", "50%").stderr
    assert "33.3% of the rows came too late" in warnings
    assert "backwards at 1 row" in warnings
    assert "--order arrival" in warnings
    assert len(rows(run(*lossy, "--max-late", "1%", code=1))) == 2
    assert "Warning" not in run(*lossy, "--order", "arrival", "--max-late", "0%").stderr


def test_out_writes_a_folder_once(log, tmp_path):
    arguments = [log, *JOB, "--watermark", "monotonic()", "--keep", "*", "--out", tmp_path / "out"]
    assert run(*arguments).stdout == ""
    assert pq.read_table(tmp_path / "out" / "late")["amount"].to_pylist() == [4]
    assert json.loads((tmp_path / "out" / "stats.json").read_text())["late"] == 1
    assert "overwrite" in run(*arguments, code=2).stderr
    assert [row["count"] for row in rows(run(*arguments, "--overwrite", "--format", "csv"))] == ["1", "1"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--key", "usr"], "Did you mean 'user'?"),
        (["--key", "[red]\x1b"], r"'[red]\x1b'"),
        (["--allowed-lateness", "5"], "unit"),
        (["--agg", "total"], "total=sum(amount)"),
        (["--agg", "n=count()", "--agg", "n=sum(amount)"], "twice"),
        (["--column", "amount == 2"], "needs a name"),
        (["--valid-range", "2025"], "a start and an end"),
        (["--max-late", "5"], "Did you mean 5%?"),
        (["--checkpoint", "saved"], "Add --out"),
        (["--threads", "0"], "threads"),
        (["--job", "absent.toml"], "absent.toml"),
        (["absent.csv"], "does not exist"),
    ],
)
def test_a_mistake_is_one_message_and_exit_code_2(log, flags, message):
    result = run(log, *JOB, *flags, code=2)
    assert message in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


KEYS = ["=1+1", "+1", "-a", "@a", " =1", "\t=1", "-5", 'a,"b"\n', "a;=1", "\x1b[2J\x9b\u202e", "[bold]x", "\\", ""]


@pytest.fixture
def hostile(tmp_path):
    path = tmp_path / "log.parquet"
    pq.write_table(pa.table({"ts": range(0, 10 * len(KEYS), 10), "=key": KEYS}), path)
    return [path, *JOB, "--key", "=key"]


def test_csv_keys_stay_text(hostile):
    expected = [f"'{key}" for key in KEYS[:6]] + KEYS[6:9] + [r"\x1b[2J\x9b\u202e"] + KEYS[10:]
    assert [row["'=key"] for row in rows(run(*hostile))] == expected


def test_json_lines_are_exact_and_tables_are_tame(hostile):
    lines, table = (run(*hostile, "--format", format).stdout for format in ("jsonl", "table"))
    assert [json.loads(line)["=key"] for line in lines.splitlines()] == KEYS
    assert (lines + table).replace("\n", "").isprintable()
    assert "[bold]x" in table
    assert len(table.splitlines()) == len(KEYS) + 2


def test_every_type_can_be_printed(capsys):
    time = datetime(2025, 1, 1, 0, 0, 10, 500_000, UTC)
    values = {
        "float": ([float("nan"), 0.1], ["NaN", 0.1]),
        "time": (pa.array([time, None], pa.timestamp("ns", "Asia/Kolkata")), ["2025-01-01T05:30:10.5+05:30", None]),
        "date": ([date(2025, 1, 1), None], ["2025-01-01", None]),
        "decimal": ([Decimal("1.50"), None], [1.5, None]),
        "bytes": ([b"a\xff", None], ["a\\xff", None]),
        "list": (pa.array([["x"], ['"', None], None])[1:], [['"', None], None]),
        "coded": (pa.array(["a", None]).dictionary_encode(), ["a", None]),
        "flag": ([True, None], [True, None]),
    }
    table = pa.table({name: column for name, (column, _) in values.items()})
    LinePrinter(Format.jsonl).print(table)
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {name: [record[name] for record in records] for name in values} == {
        name: expected for name, (_, expected) in values.items()
    }
    LinePrinter(Format.csv).print(table)
    assert capsys.readouterr().out.splitlines()[2] == "0.1,,,,,,,"


@pytest.fixture
def long_log(tmp_path):
    path = tmp_path / "log.parquet"
    pq.write_table(pa.table({"ts": range(0, 200_000, 10)}), path)
    return path


def test_a_terminal_gets_a_progress_bar_and_a_short_table(long_log):
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, long_log, *JOB], stdout=terminal, stderr=terminal, cwd=ROOT, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while data := os.read(screen, 1 << 16):
                shown += data
    os.close(screen)
    assert process.returncode == 0
    assert b"20,000 rows, 0 late" in shown
    assert b"19,960 more rows" in shown


def test_a_closed_pipe_ends_the_command_quietly(long_log):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, long_log, *JOB], cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_a_live_pipe_gives_results_as_it_goes_and_can_be_interrupted():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*COMMAND, "-", *JOB, "--watermark", "monotonic()"],
        cwd=ROOT,
        **pipes,
    ) as process:
        watchdog = threading.Timer(20, process.kill)
        watchdog.start()
        process.stdin.write(b"ts\n1\n2\n3\n12\n")
        process.stdin.flush()
        lines = [process.stdout.readline() for _ in range(2)]
        process.send_signal(signal.SIGINT)
        errors = process.stderr.read()
        watchdog.cancel()
    assert lines[1].endswith(b",3\n")
    assert (process.returncode, errors) == (130, b"Error: Interrupted. The results are incomplete.\n")


def floodmark(*arguments, redirect=""):
    script = f'exec "$0" -m engine "$@" {redirect}'
    return subprocess.run(["sh", "-c", script, sys.executable, *map(str, arguments)], capture_output=True, text=True)


def test_closed_standard_streams(tmp_path):
    (tmp_path / "log.csv").write_text("2025-01-01\n")
    job = ["--time", "ts", "--window", "tumbling(1d)", "--column-names", "ts"]
    for log, redirect, cause in ((tmp_path / "log.csv", ">&-", "output is closed"), ("-", "<&-", "input is closed")):
        done = floodmark("run", log, *job, redirect=redirect)
        assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr
    assert (
        floodmark("run", tmp_path / "log.csv", *job, "--out", tmp_path / "out", redirect=">&- 2>&- <&-").returncode == 0
    )


def test_far_times_are_printed_rightly_with_a_warning_and_no_zone_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TZDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONTZPATH", "")
    documents = pa.array(['{"a": "b"}'], pa.json_())
    pq.write_table(pa.table({"ts": [1_735_689_600_000_000], "j": documents}), tmp_path / "log.parquet")
    job = ["--time", "ts", "--time-unit", "ms", "--time-zone", "Asia/Tokyo", "--window", "tumbling(1ms)", "--key", "j"]
    done = floodmark("run", tmp_path / "log.parquet", *job, "--valid-range", "2000-01-01,", "--format", "jsonl")
    row = json.loads(done.stdout)
    assert row["window_start"] == f"{np.datetime64(1_735_689_600_000 + 9 * 3600, 's')}+09:00"
    assert row["j"] == '{"a": "b"}' and "Warning: The times in 'ts' lie around the year 56971" in done.stderr


@pytest.mark.parametrize("command", ["sample", "doctor"])
def test_a_failed_file_leaves_the_old_one(tmp_path, command):
    (tmp_path / "log.csv").write_text("ts\n2025-01-01\n")
    (tmp_path / "old.csv").write_text("old")
    arguments = {"sample": "sample old.csv", "doctor": "doctor log.csv --time ts --report old.csv"}[command]
    done = subprocess.run(
        ["sh", "-c", f'ulimit -f 1; exec "$0" -B -m engine {arguments}', sys.executable],
        cwd=tmp_path,
        capture_output=True,
    )
    assert done.returncode == 2 and (tmp_path / "old.csv").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"log.csv", "old.csv"}
