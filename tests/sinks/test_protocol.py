"""The protocol, with users' own sinks."""

import itertools
import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from engine import Files, FloodmarkWarning, Flow, Job, JobError, Join, Side, StateError
from engine._run.progress import observing
from engine._write import checkpoints, delivery
from engine.sinks import Delta, Layout, Parquet, Sink
from tests.folders import JOB, contents, visible
from tests.pools import InProcess, standing_in
from tests.sinks.calls import LOG, OUT, SAVED, Crash, Memory, Steps, nights, start_afresh, write
from tests.sinks.targets import FINAL, IcebergTarget, ParquetTarget, assert_holds
from tests.write.test_checkpoints import Crash as DiskCrash
from tests.write.test_checkpoints import break_disk

SIDE = Side(time="ts", key="user", watermark="bounded(2s)", on_invalid="reject", keep=["amount"])


class Forgetful(Memory):
    committed = Sink.committed


class Upserting(Memory):
    upserts = True

    def open(self, layout):
        self.layout = layout


def test_each_table_goes_to_its_sink_and_the_rest_stay_in_the_folder():
    windows, late, expected = Memory(), Memory(), JOB.run(LOG)
    stats = write(LOG, {"windows": windows, "late": late}, JOB, checkpoint_every=100)
    assert windows.rows() == expected.windows and late.rows() == expected.late
    assert [number for _, number, _ in windows.calls] == [1, 2, 3, 4]
    assert len({run for run, *_ in windows.calls + late.calls}) == 2
    assert sorted(each.name for each in OUT.glob("[!.]*")) == ["rejected", "stats.json"]
    assert not (OUT / ".staging").exists() and stats.emitted == len(expected.windows)
    before = contents(OUT, SAVED)
    assert write(LOG, {"windows": windows, "late": late}, JOB) == stats
    assert contents(OUT, SAVED) == before and len(windows.calls) == 4


def test_without_a_checkpoint_there_is_one_delivery_and_a_failed_one_leaves_nothing():
    with pytest.raises(ZeroDivisionError):
        FINAL.write(LOG, OUT, to=Steps(0, ZeroDivisionError).on(Memory()))
    assert not OUT.exists()
    FINAL.write(LOG, OUT, to=(sink := Memory()))
    assert len(sink.calls) == 1 and sink.rows() == FINAL.run(LOG).windows and (OUT / "stats.json").exists()


def test_a_table_with_no_rows_is_published_once():
    sink = Memory()
    for day in nights():
        write(day, {"late": sink}, FINAL.replace(watermark="bounded(1h)"), finish=False)
    assert [(len(rows), "_watermark" in rows.column_names) for *_, rows in sink.calls] == [(0, True)]


@pytest.mark.filterwarnings("ignore:The run waits")
@pytest.mark.parametrize("crashing", [True, False], ids=["crash", "full disk"])
def test_any_step_of_the_disk_can_fail(crashing, monkeypatch):
    expected = FINAL.run(LOG[:60])
    for step in itertools.count():
        windows, late = ParquetTarget("."), Memory()
        to, options = {"windows": windows.sink(), "late": late}, {"checkpoint_every": 60}
        with monkeypatch.context() as patch, suppress(DiskCrash, StateError):
            steps = break_disk(patch, step, crashing=crashing)
            write(LOG[:60], to, **options)
        if (OUT / "stats.json").exists():
            assert len(pq.read_table(windows.path)) == len(expected.windows)
        write(LOG[:60], to, **options)
        assert sorted(pq.read_table(windows.path)["total"].to_pylist()) == sorted(expected.windows["total"].to_pylist())
        assert late.rows() == expected.late and not list(OUT.rglob("*.staged"))
        if len(steps) <= step:
            break
        start_afresh()
    assert step > 40


def test_a_sink_that_cannot_tell_what_it_holds_gets_only_the_unacknowledged_rows_again():
    sink = Forgetful()
    with pytest.raises(Crash):
        write(LOG, Steps(3).on(sink), checkpoint_every=100)
    write(LOG, sink, checkpoint_every=100)
    assert [number for _, number, _ in sink.calls] == [1, 2, 2, 3, 4]
    assert sink.calls[1][2] == sink.calls[2][2]


def test_a_sink_that_is_away_holds_the_run_back_and_loses_nothing():
    sink, read, seen = Memory(), [], []

    def publish(*arguments):
        if len(seen) < 5:
            seen.append((read[-1], sorted(OUT.rglob("*.staged"))))
            raise ConnectionError("no route to https://me:hush@example.invalid")
        Memory.publish(sink, *arguments)

    sink.publish = publish
    with pytest.warns(FloodmarkWarning) as said, observing(lambda progress: read.append(progress.stats.rows)):
        write(LOG, sink, checkpoint_every=100)
    (message,) = (str(each.message) for each in said if "waits" in str(each.message))
    assert "the sink Memory" in message and "no route" in message and "hush" not in message
    assert seen == [(100, seen[0][1])] * 5 and len(seen[0][1]) == 1
    assert_holds(sink, FINAL.run(LOG).windows)


@pytest.mark.filterwarnings("ignore:The run waits")
def test_a_run_with_an_end_gives_up_and_a_run_that_follows_waits_for_a_signal(monkeypatch):
    monkeypatch.setattr(delivery, "PATIENCE", 0)
    days, sink, attempts = nights(), Memory(), itertools.count()
    with pytest.raises(StateError, match=r"gave up on the sink Memory.*TimeoutError"):
        write("logs", Steps("before publish", TimeoutError).on(sink), finish=False)
    assert not (OUT / "stats.json").exists() and visible(OUT, "late")
    start_afresh()

    def publish(*arguments):
        if next(attempts) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        raise TimeoutError

    sink.publish = publish
    with pytest.raises(KeyboardInterrupt):
        write(Files("logs", follow=True), sink)
    del sink.publish
    write("logs", sink)
    assert_holds(sink, FINAL.run(days).windows)


def test_rows_that_wait_for_delivery_must_still_be_there():
    with pytest.raises(Crash):
        write(LOG, Steps(0).on(Forgetful()))
    (waiting,) = OUT.rglob("*.staged")
    waiting.unlink()
    with pytest.raises(StateError, match="missing or has changed"):
        write(LOG, Forgetful())


def test_rows_that_a_sink_refuses_are_not_committed():
    days, sink = nights(), Memory()
    write(days[0], sink, finish=False)
    before = contents(OUT, SAVED)
    sink.check = lambda rows: 1 / (not len(rows))
    with pytest.raises(ZeroDivisionError):
        write(days[1], sink, finish=False)
    assert contents(OUT, SAVED) == before


def test_only_an_upgrade_changes_which_tables_have_sinks():
    days, sink = nights(), Memory()
    first = write(days[0], None, finish=False).emitted
    with pytest.raises(StateError, match=r"'windows' to the output folder.*upgrade=True"):
        write(days[1], sink, finish=False)
    second = write(days[1], sink, finish=False, upgrade=True, keep_checkpoints=3).emitted
    with pytest.raises(StateError, match="'windows' to a sink, and this call has none"):
        write(days[2], None)
    with pytest.raises(JobError, match="past a change"):
        write(days[1:], sink, rewind_to=1)
    write(days[2], None, upgrade=True)
    assert len(sink.rows()) == second - first
    assert sorted(pa.concat_tables([sink.rows(), visible(OUT, "windows")]).to_pylist(), key=repr) == sorted(
        FINAL.run(days).windows.to_pylist(), key=repr
    )
    with pytest.raises(StateError, match="To deliver all of its rows"):
        write(days[2], sink, upgrade=True)


def test_a_rewind_is_refused_unless_every_sink_can_go_back():
    days, files = nights(), ParquetTarget(".")
    to = {"windows": files.sink(), "late": Memory()}
    for day in days[:2]:
        write(day, to, finish=False, keep_checkpoints=2)
    before = contents(OUT, SAVED, files.path)
    with pytest.raises(JobError, match="the sink Memory cannot"):
        write(days[1:], to, rewind_to=1)
    assert contents(OUT, SAVED, files.path) == before


@pytest.mark.parametrize("later", [False, True], ids=["job", "then"])
def test_a_sink_that_upserts_gets_a_changelog_and_its_key(later):
    def job(emit):
        return FINAL.then(window="session(15s)", key="user", emit=emit) if later else FINAL.replace(emit=emit)

    write(LOG, sink := Upserting(), job("updates"))
    assert sink.rows() == job("changelog").run(LOG).windows
    bounds = "window_start", "window_end"
    assert sink.layout == Layout(("user", *bounds), True, () if later else bounds)


def test_a_join_takes_sinks():
    join, joined, late = Join(SIDE, SIDE, "asof()"), Upserting(), Memory()
    join.write(LOG, LOG, OUT, to={"joined": joined, "right_late": late}, checkpoint=SAVED, checkpoint_every=100)
    assert_holds(joined, join.run(LOG, LOG).joined)
    assert_holds(late, join.run(LOG, LOG).right.late)
    assert joined.layout == Layout()
    join.then(window="tumbling(1m)", emit="updates").write(LOG, LOG, "windows", to=(sink := Upserting()))
    assert "_diff" in sink.rows().column_names


def test_a_flow_takes_sinks():
    clicks = Flow(name="clicks", time="ts", watermark="bounded(2s)", on_invalid="reject")
    counts = clicks.window("tumbling(10s)", key="user", emit="updates", allowed_lateness="5s")
    write(LOG, {"rows": (rows := Upserting()), "clicks_late": (late := Memory())}, counts, checkpoint_every=100)
    assert_holds(late, counts.run(LOG).late)
    assert rows.layout.key == ("user", "window_start", "window_end") and -1 in rows.rows()["_diff"].to_pylist()
    with pytest.raises(JobError, match="These results update"):
        counts.select("user", "count").write(LOG, "other", to=Upserting())


def test_a_run_that_follows_keeps_to_its_sinks_pace_after_a_burst(monkeypatch):
    """The clock gains a second with each look at the folder, and each look finds a row that fires a window."""
    Path("logs").mkdir()
    sink, seconds = Memory(), [0]
    sink.commit_seconds = 10
    monkeypatch.setattr(checkpoints, "monotonic", lambda: seconds[0])
    monkeypatch.setattr(checkpoints, "_BURST_COMMITS", 3)

    def add_row(progress=None):
        if progress is not None and progress.stats.rows <= seconds[0]:
            return
        seconds[0] += progress is not None
        if seconds[0] > 24:
            raise Crash
        pq.write_table(pa.table({"ts": [seconds[0]]}), f"logs/{seconds[0]}.parquet")

    add_row()
    job = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="monotonic()")
    with pytest.raises(Crash), observing(add_row):
        write(Files("logs", follow=True), sink, job)
    assert [len(rows) for *_, rows in sink.calls] == [1, 1, 1, 8, 10]


def test_ray_delivers_each_row_once():
    days, windows, late = nights(), Memory(), Memory()
    with standing_in(InProcess(3, twice=True), 20):
        with pytest.raises(Crash):
            write(days, {"windows": Steps(1).on(windows), "late": late}, JOB, ray="auto", checkpoint_every=100)
        write(days, {"windows": windows, "late": late}, JOB, ray="auto", checkpoint_every=100)
    assert_holds(windows, JOB.run(days).windows)
    assert_holds(late, JOB.run(days).late)


def test_types_that_widen_within_a_checkpoint_arrive_as_one_table():
    batches = [LOG[:150], LOG[150:].set_column(3, "amount", pa.array([0.5] * 150))]
    FINAL.write(iter(batches), OUT, to=(sink := Memory()))
    assert sink.rows() == FINAL.run(iter(batches)).windows and sink.rows()["total"].type == pa.float64()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": {"lates": Memory()}}, "Did you mean 'late'"),
        ({"to": print}, "takes a sink from engine.sinks"),
        ({"to": "results/"}, "is written as parquet:PATH"),
        ({"to": dict.fromkeys(["late", "windows"], Parquet("both"))}, "given for two tables"),
        ({"to": "parquet:out/windows"}, "among the output"),
        ({"to": "delta:logs/results"}, "lies within the source"),
        ({"out": "s3://bucket/results"}, r"to=Parquet\(URI\)"),
        ({"out": "table"}, r"table of Delta.*to=Delta\(PATH\)"),
        ({"to": "parquet:table"}, r"table of Delta.*to=Delta\(PATH\)"),
        ({"to": "delta:a%20b"}, "cannot write to a path with '%20'"),
    ],
)
def test_mistakes_are_refused_and_leave_no_folder(options, message):
    nights()
    write_deltalake("table", LOG)
    with pytest.raises(JobError, match=message):
        FINAL.write("logs", **{"out": OUT, "checkpoint": SAVED} | options)
    assert sorted(os.listdir()) == ["logs", "table"] and len(os.listdir("table")) == 2


def test_out_is_refused_at_an_iceberg_table_and_above_a_delta_table(tmp_path):
    FINAL.write(LOG, OUT, to=(iceberg := IcebergTarget(tmp_path)).sink())
    with pytest.raises(JobError, match=r"to=Iceberg\(TABLE\)"):
        FINAL.write(LOG, iceberg.table().location())
    FINAL.write(LOG, "other", to=Delta("lake/windows"))
    with pytest.raises(JobError, match=r"to=Delta\(PATH\)"):
        FINAL.write(LOG, "lake", overwrite=True)


def test_overwrite_removes_an_earlier_flows_tables_and_no_other_folder():
    FINAL.write(LOG, "first")
    for name in ("rows", "clicks_late", "too_late"):
        shutil.copytree("first/late", OUT / name)
    Path(OUT / "stats.json").write_text(json.dumps({"logs": {"clicks": {}}}))
    FINAL.write(LOG, OUT, overwrite=True)
    assert [len(os.listdir(OUT / name)) for name in ("rows", "clicks_late", "too_late")] == [0, 0, 1]
