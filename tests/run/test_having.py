"""`having`. The model covers it under every other option."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from typer.testing import CliRunner

from engine import InputError, Job, JobError, doctor, tune
from engine._cli import app
from tests.compare import fold, rows_of

LOG = pa.table(
    {"ts": pa.array([1, 2, 3, 12, 4, 5], pa.timestamp("s")), "user": list("aabbba"), "v": [1, 2, 9, 1, 1, 9]}
)
JOB = Job(time="ts", key="user", window="tumbling(10s)", aggregates={"n": "count()", "total": "sum(v)"})


@pytest.mark.parametrize(
    ("having", "totals"),
    [
        ("n >= 3", [12]),
        (pc.field("n") >= 3, [12]),
        ("user == 'b' and total / n > 2", [10]),
        ("window_start >= '1970-01-01T00:00:10'", [1]),
        ("total / (n - n) > 0", []),
    ],
)
def test_only_results_for_which_it_is_true_are_emitted(having, totals):
    result = JOB.replace(having=having).run(LOG)
    assert result.windows["total"].to_pylist() == totals
    assert (result.stats.emitted, result.stats.accepted) == (len(totals), 6)


def test_a_changelog_withdraws_a_row_that_stops_being_true():
    job = JOB.replace(having="total < 10", emit="changelog", watermark="monotonic()", allowed_lateness="1m")
    changes = rows_of(job.run(LOG).windows)
    assert [(row["total"], row["_diff"]) for row in changes if row["user"] == "a"] == [(3, 1), (3, -1)]
    assert [row["total"] for row in fold(changes)] == [1]


@pytest.mark.parametrize(
    ("having", "message"), [("v > 1", "use where"), ("totl > 1", "'total'"), ("_diff > 0", "_diff")]
)
def test_a_wrong_name_is_refused_when_the_job_is_built(having, message):
    with pytest.raises(JobError, match=message):
        JOB.replace(having=having, emit="changelog")


def test_a_wrong_type_is_refused_before_any_row_is_taken():
    with pytest.raises(JobError, match="having must be true or false"):
        JOB.replace(having="n + 1").start(LOG.schema)
    with pytest.raises(InputError, match="cannot be compared"):
        JOB.replace(having="user > 1").start(LOG.schema)
    with pytest.raises(InputError, match="_diff"):
        JOB.replace(having=pc.field("_diff") > 0, emit="changelog").start(LOG.schema)


def test_the_lab_judges_every_window():
    job = JOB.replace(having="total > 100", watermark="monotonic()")
    assert tune(job, LOG).windows == 3
    assert doctor(job, LOG).stats.late == 2


def test_the_flag_overrides_the_job_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("ts,user\n2025-01-01,a\n2025-01-01,a\n2025-01-01,b\n")
    (tmp_path / "job.toml").write_text('time = "ts"\nkey = "user"\nwindow = "tumbling(1d)"\nhaving = "count > 1"\n')
    for flags, users in (([], ["a"]), (["--having", "count == 1"], ["b"])):
        printed = CliRunner().invoke(app, ["run", "log.csv", "--job", "job.toml", *flags]).stdout
        assert [line[0] for line in printed.splitlines()[1:]] == users


def test_bounds_may_be_compared_with_an_instant_before_text_has_shown_its_zone():
    log = pa.table({"ts": ["2025-01-01T10:00Z", "2025-01-02T10:00Z"]})
    stream = Job(time="ts", window="tumbling(1d)", having="window_start >= '2025-01-02T00:00Z'").start(log.schema)
    stream.push(log)
    assert [start.day for start in stream.finish().windows["window_start"].to_pylist()] == [2]
