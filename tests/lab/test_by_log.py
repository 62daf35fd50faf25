"""`tune` and the doctor take joins and flows log by log, and their figures are those of the whole query."""

import numpy as np
import pyarrow.compute as pc
import pytest

from engine import Flow, JobError, Join, Side, doctor, tune
from tests.doctoring import millis
from tests.samples import sample_table

NEAR, FAR = sample_table("jitter", 5000), sample_table("heavy-tail", 5000, 1)
OPTIONS = {"time": "ts", "arrival": "arrival", "watermark": "bounded(100ms)"}
JOIN = Join(Side(**OPTIONS, key="user"), Side(**OPTIONS, key="user", dedupe="amount", dedupe_for="1s"), "asof()")
ONE, OTHER = Flow(name="near", **OPTIONS), Flow(name="far", **OPTIONS)
SECONDS = {"window": "tumbling(1s)", "key": "partition"}
EXACT = {
    "window": ONE.window(**SECONDS, allowed_lateness="200ms"),
    "sessions": ONE.where("amount > 100").window("session(100ms)", key="partition"),
    "steps before a window": ONE.with_log("near", where="partition != 2")
    .columns({"large": "amount > 250"})
    .where("large or partition == 1")
    .select("large")
    .window("sliding(2s, 1s)", key="large"),
    "an arrow condition": ONE.where(pc.field("amount") > 400).sort(),
    "dedupe and a window": ONE.dedupe(["partition", "user"], within="5s").window(**SECONDS),
    "a window on each log": ONE.window(**SECONDS).union(OTHER.window(**SECONDS)),
    "rolling": ONE.rolling(key="user", columns={"n": "count(over=1s)"}).window("tumbling(1m)"),
    "join": ONE.join(OTHER.where("amount > 100"), key="user", match="asof()"),
    "branches": ONE.where("amount > 100").window(**SECONDS).select("partition").union(ONE.select("partition")),
    "a watermark for each key": ONE.with_log("near", watermark_per="key").window(**SECONDS),
}
INEXACT = {
    "dedupe alone": ONE.dedupe("amount", within="500ms"),
    "a function": ONE.columns({"odd": lambda rows: pc.greater(rows["amount"], 250)}).where("odd").window(**SECONDS),
    "two windows": ONE.window(**SECONDS).union(ONE.where("amount > 9").window("tumbling(700ms)", key="partition")),
    "dedupe before a join": ONE.dedupe("user", within="5s").join(OTHER, key="user", match="asof()"),
}


def logs_of(flow):
    return {name: {"near": NEAR, "far": FAR}[name] for name in flow.logs}


def late_rows(flow):
    return {name: each.stats.late for name, each in flow.run(logs_of(flow)).logs.items()}


def test_a_join_is_tuned_side_by_side():
    tuning = tune(JOIN, NEAR, FAR, max_loss="1%")
    before, after = JOIN.run(NEAR, FAR), tuning.job.run(NEAR, FAR)
    for name, own in tuning.logs.items():
        assert (own.before.late, own.after.late) == (getattr(before, name).stats.late, getattr(after, name).stats.late)
        assert own.after.late <= 50 < own.before.late
        assert getattr(tuning.job, name).watermark == own.recommended
    assert tuning.job.left.watermark != tuning.job.right.watermark
    assert "On the right side" in str(tuning) and "windows" not in str(tuning)
    assert tune(JOIN, {"left": NEAR, "right": FAR}, max_loss="1%").job == tuning.job


def test_a_row_of_a_join_waits_until_the_watermark_passes_it():
    strategies = ["bounded(1s)", "adaptive(1%)", "hindsight()"]
    rows = tune(JOIN, {"left": NEAR, "right": FAR[:9]}, strategies).logs["left"].table.to_pylist()
    for row in rows:
        join = JOIN.replace(left=JOIN.left.replace(watermark=row["strategy"]))
        assert row["late"] == join.run(NEAR, FAR[:9]).left.stats.late
    times, clocks = millis(NEAR), millis(NEAR, "arrival")
    watermarks = np.maximum.accumulate(times) - 1000
    waiting = times[np.append(True, times[1:] >= watermarks[:-1])]
    waits = np.append(clocks, clocks[-1])[np.searchsorted(watermarks, waiting, "right")] - waiting - 1
    assert rows[0]["wait_mean"] == pytest.approx(waits[waits >= 0].mean() / 1000)
    own = doctor(JOIN.replace(left=JOIN.left.replace(watermark="bounded(1s)")), NEAR, FAR).left.before
    assert (own.late, own.wait_mean) == (rows[0]["late"], pytest.approx(rows[0]["wait_mean"]))


def test_a_join_gets_a_prescription_for_each_side():
    diagnosis = doctor(JOIN, NEAR, FAR.sort_by("partition"))
    assert list(diagnosis.prescription["left"]) == ["watermark"]
    assert diagnosis.prescription["right"]["order"] == "arrival"
    result = diagnosis.job.run(NEAR, FAR.sort_by("partition"))
    assert (diagnosis.left.after.late, diagnosis.right.after.late) == (result.left.stats.late, result.right.stats.late)
    assert doctor(diagnosis.job, NEAR, FAR.sort_by("partition")).findings == []


@pytest.mark.parametrize("name", [*EXACT, *INEXACT])
def test_the_figures_of_a_flow_are_those_of_its_runs(name):
    flow = (EXACT | INEXACT)[name]
    tuning, diagnosis = tune(flow, logs_of(flow), max_loss="1%"), doctor(flow, logs_of(flow))
    before = late_rows(flow)
    for advice, most in ((tuning, 50), (diagnosis, 5)):
        assert {log: each.before.late for log, each in advice.logs.items()} == before
        assert {log: each.after.late for log, each in advice.logs.items()} == (after := late_rows(advice.job))
        assert max(after.values()) <= most
        assert ("the flow's own" in str(advice)) == (name in INEXACT)
    if name in EXACT:
        log = flow.logs[-1]
        assert diagnosis.logs[log].stats.late == before[log] or name == "sessions"
        for row in tuning.logs[log].table.to_pylist()[1::3]:
            assert row["late"] == late_rows(tuning.job.with_log(log, watermark=row["strategy"]))[log], row["strategy"]


def test_a_flow_that_needs_no_watermark():
    with pytest.raises(JobError, match="none to tune"):
        tune(ONE.where("amount > 0"), NEAR)
    assert doctor(ONE.where("amount > 0"), NEAR).findings == []


def test_one_report_has_a_section_for_each_log(tmp_path):
    pytest.importorskip("matplotlib")
    flow, logs = EXACT["join"], {"near": NEAR[:500], "far": FAR[:500]}
    tune(flow, logs, "bounded(1s)").write_report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8").count('<h1 class="log">In the log') == 2
