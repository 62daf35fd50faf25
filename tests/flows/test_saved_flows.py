"""Flows in job files, on the command line, in nightly increments, and after an upgrade."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from engine import Flow, Job, JobError, StateError
from engine._cli import app
from tests.flows.logs import counted, log, values
from tests.folders import visible

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
A, B = (Flow(name=name, time="ts", watermark="bounded(5s)") for name in "ab")
FIRST, LATER = log([0, 10], k=[1, 1], v=[1, 2], w=[1, 1]), log([20, 30], k=[1, 1], v=[4, 8], w=[0, 1])
TOTAL = {"window": "tumbling(1m)", "key": "k", "aggregates": {"total": "sum(v)"}}
RUNNING = {"key": "k", "columns": {"total": "sum(v)"}}


def after_upgrade(old, new, way, folder):
    """Return the rows of a run that begins with one flow and ends with the other."""
    if way == "push":
        stream = old.start()
        stream.push(dict.fromkeys(old.logs, FIRST))
        with pytest.raises(StateError, match="another job"):
            new.restore(stream.snapshot())
        stream = new.restore(stream.snapshot(), upgrade=True)
        return pa.concat_tables([stream.push(dict.fromkeys(new.logs, LATER)).rows, stream.finish().rows])
    (folder / "log").mkdir()
    arguments = {"out": folder / "out", "checkpoint": folder / "saved"}
    pq.write_table(FIRST, folder / "log" / "1.parquet")
    earlier = old.write(dict.fromkeys(old.logs, folder / "log"), finish=False, **arguments).emitted
    pq.write_table(LATER, folder / "log" / "2.parquet")
    new.write(dict.fromkeys(new.logs, folder / "log"), upgrade=True, **arguments)
    return visible(folder / "out", "rows")[earlier:]


@pytest.mark.parametrize("way", ["push", "write"])
@pytest.mark.parametrize(
    ("old", "new", "totals"),
    [
        (A.window(**TOTAL), A.where("w > 0").window(**TOTAL), [11]),
        (A.where("w > 0").window(**TOTAL), A.window(**TOTAL), [15]),
        (A.where("v > 0").window(**TOTAL), A.where("v < 8").window(**TOTAL, having="total > 0"), [7]),
        (A.window(**TOTAL), A.window(**TOTAL).columns({"total": "total * 2"}), [30]),
        (A.window(**TOTAL), A.window(**TOTAL | {"aggregates": {"total": "sum(v)", "most": "max(w)"}}), [15]),
        (A.rolling(**RUNNING), A.with_log("a", watermark="bounded(1m)").rolling(**RUNNING), [3, 7, 15]),
        (A.rolling(**RUNNING).select("total"), A.where("w > 0").rolling(**RUNNING).select("total"), [3, 11]),
        (A.union(B).window(**TOTAL), A.union(B.where("w > 0")).window(**TOTAL), [26]),
    ],
)
def test_an_upgrade_keeps_the_state(old, new, totals, way, tmp_path):
    assert after_upgrade(old, new, way, tmp_path)["total"].to_pylist() == totals


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (A.rolling(**RUNNING), A.rolling(key="w", columns={"total": "sum(v)"})),
        (A.rolling(**RUNNING), A.rolling(key="k", columns={"total": "sum(w)"})),
        (A.rolling(**RUNNING), A.rolling(**RUNNING).sort()),
        (A.rolling(**RUNNING).sort(), A.rolling(**RUNNING)),
        (A.rolling(**RUNNING), A.columns({"k": "w"}).rolling(**RUNNING)),
        (A.rolling(**RUNNING), A.columns({"more": "w"}).rolling(**RUNNING)),
        (A.union(B).window(**TOTAL), A.window(**TOTAL)),
        (A.join(B, match="asof()"), B.join(A, match="asof()")),
        (A.dedupe("k", within="1m").window(**TOTAL), A.where("w > 0").dedupe("k", within="1m").window(**TOTAL)),
        (A.sort().window(**TOTAL), A.sort().window(**TOTAL | {"aggregates": {"total": "sum(w)"}})),
        (A.where("v > 0").window(**TOTAL), A.where("v > 0").window(**TOTAL, allowed_lateness="1s")),
    ],
)
def test_an_upgrade_that_the_state_would_not_survive_is_refused(old, new):
    stream = old.start()
    stream.push(dict.fromkeys(old.logs, FIRST))
    with pytest.raises(StateError, match="No upgrade can"):
        new.restore(stream.snapshot(), upgrade=True).push(dict.fromkeys(new.logs, LATER))


def test_a_job_and_a_flow_refuse_each_others_snapshots():
    flow, job = A.window(**TOTAL), Job(time="ts", **TOTAL)
    with pytest.raises(StateError, match="is of a flow, and this is a job"):
        job.restore(flow.start().snapshot())
    with pytest.raises(StateError, match="is of a job, and this is a flow"):
        flow.restore(job.start().snapshot())


def test_increments_give_the_rows_of_one_run(tmp_path):
    flow = A.dedupe("v", within="1m").join(B, key="k", match="asof()", how="left").select("v", "v_right")
    sources = {name: tmp_path / name for name in "ab"}
    arguments = {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}
    for folder in sources.values():
        folder.mkdir()
        pq.write_table(FIRST, folder / "1.parquet")
    flow.write(sources, finish=False, **arguments)
    for name, folder in sources.items():
        pq.write_table(LATER, folder / "2.parquet")
        stats = flow.write(sources, finish=False, **arguments)
        assert stats.logs[name].this_call.rows == stats.this_call.logs[name].rows == stats.this_call.rows == 2
    flow.write(sources, **arguments)
    assert counted(visible(tmp_path / "out", "rows")) == counted(flow.run(sources).rows)
    assert sorted(each.name for each in (tmp_path / "out").iterdir() if each.name[0] != ".") == [
        *("a_late", "a_rejected", "b_late", "b_rejected", "rows", "stats.json")
    ]
    assert json.loads((tmp_path / "out" / "stats.json").read_text())["logs"]["b"]["rows"] == 4


FILE = """
time = "ts"
[logs.a]
watermark = "bounded(5s)"
[logs.b]
watermark = "bounded(5s)"

[[steps]]
from = "b"
name = "totals"
rolling = true
key = "k"
columns = { total = "sum(v)" }

[[steps]]
from = "a"
dedupe = "v"
within = "1m"

[[steps]]
join = "totals"
key = "k"
match = "asof()"

[[steps]]
select = ["v", "total"]
"""


def test_a_job_file_holds_a_flow_for_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flow.toml").write_text(FILE)
    flow = A.dedupe("v", within="1m").join(B.rolling(**RUNNING), key="k", match="asof()").select("v", "total")
    assert Flow.from_toml("flow.toml") == flow
    assert values(flow.run({"a": FIRST, "b": FIRST})) == [(1, 1), (2, 3)]
    pq.write_table(FIRST, "1.parquet")
    pq.write_table(LATER, "2.parquet")

    def run(arguments):
        return CliRunner().invoke(app, arguments.split(), catch_exceptions=False)

    printed = run("run --job flow.toml a=1.parquet b=1.parquet a=2.parquet")
    assert sorted(printed.stdout.split()) == ["1,1", "2,3", "4,3", "8,3", "v,total"]
    assert "a, 4 rows: 4 accepted" in printed.stderr
    assert run("run --job flow.toml a=1.parquet b=1.parquet --out out --checkpoint saved --no-finish").exit_code == 0
    assert "So far: a: 2 rows" in run("state saved").stdout
    for arguments, cause in (
        ("a=1.parquet", "'b' has no source"),
        ("1.parquet", "a=PATH b=PATH"),
        ("a=1 b=1 --key k", "step"),
    ):
        failed = run(f"run --job flow.toml {arguments}")
        assert (failed.exit_code, cause in failed.stderr) == (2, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('join = "totals"', 'join = "total"', "In step 3: No log or earlier step is called 'total'. Did you mean"),
        ('join = "totals"', 'join = "b"', "No later step takes the rows of step 1"),
        ('match = "asof()"', "", "In step 3: join is missing .*'match'"),
        ('within = "1m"', 'whithin = "1m"', "dedupe has no argument called 'whithin'"),
        ('select = ["v", "total"]', 'selekt = ["v"]', "Did you mean 'select'"),
        ("rolling = true", 'rolling = "k"', "Write rolling = true"),
        ('time = "ts"', 'window = "tumbling(1m)"', "a flow has no option called 'window'"),
    ],
)
def test_a_mistake_in_a_job_file_is_named(old, new, message, tmp_path):
    (tmp_path / "flow.toml").write_text(FILE.replace(old, new))
    with pytest.raises(JobError, match=message):
        Flow.from_toml(tmp_path / "flow.toml")


def test_a_step_in_a_job_file_may_give_its_keys_in_any_order(tmp_path):
    (tmp_path / "flow.toml").write_text(
        'time = "ts"\n[[steps]]\nkey = "k"\ncolumns = { total = "sum(v)" }\nrolling = true\n'
    )
    assert Flow.from_toml(tmp_path / "flow.toml") == Flow(time="ts").rolling(**RUNNING)


def test_an_upgrade_cannot_change_which_rows_of_a_changelog_pass():
    events = Flow(time="ts", time_unit="s", watermark="monotonic()")
    counts = events.window("tumbling(10s)", emit="changelog", allowed_lateness="1m")
    stream = counts.where("count < 5").start()
    stream.push({"ts": [1, 11]})
    for changed in (counts.where("count > 5"), counts.columns({"count": "count + 5"}).where("count < 5"), counts):
        with pytest.raises(StateError, match="No upgrade can"):
            changed.restore(stream.snapshot(), upgrade=True)
    longer = counts.where("count < 5").columns({"twice": "2 * count"}).restore(stream.snapshot(), upgrade=True)
    assert longer.push({"ts": [2]}).rows["_diff"].to_pylist() == [-1, 1]
