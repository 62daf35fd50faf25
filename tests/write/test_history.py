"""A checkpoint takes a job that has changed, goes back to an earlier call, and writes only what has changed."""

import itertools
import json
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from engine import FloodmarkWarning, InputError, Job, JobError, Join, Side, StateError
from engine._cli import app
from tests.custom import Spread
from tests.effort import scaled
from tests.folders import JOB, assert_folder_holds, contents, make_log, visible, write_files
from tests.fuzz import fuzz_pages
from tests.write.test_checkpoints import Crash, break_disk, in_tmp_path, manifest, quick_disk  # noqa: F401

OUT, SAVED, LOGS = Path("out"), Path("saved"), Path("logs")


def write(source, job=JOB, **arguments):
    return job.write(source, OUT, **{"checkpoint": SAVED, "finish": False} | arguments)


def state(*arguments):
    result = CliRunner().invoke(app, ["state", str(SAVED), *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def days():
    return write_files(LOGS, make_log(400), 4)


def test_the_last_calls_are_kept_and_no_others(days):
    for number, day in enumerate(days):
        write(day, checkpoint_every=30, **({} if number else {"keep_checkpoints": 2}))
    assert len(list(SAVED.glob("*.snapshot"))) == 2
    assert [line.split(":")[0] for line in state().splitlines()[-2:]] == ["  call 3", "  call 4"]
    before = contents(OUT, SAVED)
    for call in (2, 5):
        with pytest.raises(StateError, match="keeps the end of these calls: 3, 4"):
            write(days[3], rewind_to=call)
    assert contents(OUT, SAVED) == before


def test_a_rewind_removes_later_output_and_can_be_repeated(days):
    for day in days[:3]:
        write(day, keep_checkpoints=3)
    write(days[3], finish=True)
    for _ in range(2):
        stats = write(days[3], finish=True, rewind_to=2, keep_checkpoints=1)
        assert_folder_holds(OUT, JOB, JOB.run([*days[:2], days[3]]), stats)
        assert (stats.this_call.rows, manifest()["calls"]) == (100, 3)


def test_a_rewind_with_nothing_to_read_leaves_the_folder_as_it_was_then(days):
    stats = write(days[0], keep_checkpoints=2)
    then = {path: data for path, (data, _) in contents(OUT).items()}
    write(days[1])
    assert write(days[0], rewind_to=1) == stats
    assert {path: data for path, (data, _) in contents(OUT).items()} == then


def test_a_rewind_that_cannot_go_on_removes_nothing(days):
    write(days[0], keep_checkpoints=2)
    write(days[1])
    before = contents(OUT, SAVED)
    with pytest.raises(StateError, match="No upgrade can change window"):
        write(days[1], JOB.replace(window="tumbling(1m)"), rewind_to=1, upgrade=True)
    with pytest.raises(InputError, match="absent"):
        write(days[1], JOB.replace(where="absent > 1"), rewind_to=1, upgrade=True)
    assert contents(OUT, SAVED) == before


@pytest.mark.parametrize("crashing", [True, False], ids=["crash", "full disk"])
def test_any_step_of_a_rewind_can_fail(days, crashing, monkeypatch):
    monkeypatch.setattr("engine._snapshot.pages.LEAST_BYTES", 1)
    for day in days[:3]:
        write(day, keep_checkpoints=3)
    for folder in (OUT, SAVED):
        shutil.copytree(folder, f"{folder}-before")
    expected = JOB.run([days[0], days[3]])
    for step in itertools.count():
        with monkeypatch.context() as patch, suppress(Crash, StateError):
            steps = break_disk(patch, step, crashing=crashing)
            write(days[3], rewind_to=1, finish=True)
        if len(steps) <= step:
            break
        assert_folder_holds(OUT, JOB, expected, write(days[3], rewind_to=1, finish=True))
        for folder in (OUT, SAVED):
            shutil.rmtree(folder)
            shutil.copytree(f"{folder}-before", folder)


@pytest.mark.parametrize("arguments", [{"upgrade": True}, {"keep_checkpoints": 2}, {"rewind_to": 1}])
def test_these_need_a_checkpoint(days, arguments):
    with pytest.raises(JobError, match="Add checkpoint"):
        JOB.write(days, OUT, **arguments)


def test_there_is_no_going_back_before_the_first_call(days):
    with pytest.raises(StateError, match="no call"):
        write(days, rewind_to=1)
    assert not OUT.exists()


def test_one_far_future_row_is_cured_by_going_back_with_a_guard():
    job = Job(time="ts", window="tumbling(1m)", watermark="bounded(5s)")
    LOGS.mkdir()

    def night(number, stray=()):
        times = [*range(number * 600, number * 600 + 600), *stray]
        pq.write_table(pa.table({"ts": pa.array(times, pa.timestamp("s"))}), LOGS / f"{number}.parquet")
        return write(LOGS, job).this_call

    night(0)
    for number, stray, late in ((1, [4 * 10**9], 0), (2, [], 600)):
        with pytest.warns(FloodmarkWarning, match="leapt to 2096.*--rewind-to 1 --upgrade"):
            assert night(number, stray).late == late
    assert "call 1, the last before the watermark leapt" in state()
    guarded = job.replace(valid_range=(None, "2000-01-01"), on_invalid="reject")
    with warnings.catch_warnings(action="error"):
        stats = write(LOGS, guarded, rewind_to=1, upgrade=True, finish=True)
    assert (stats.accepted, stats.late, stats.rejected) == (1800, 0, 1)
    assert visible(OUT, "windows")["count"].to_pylist() == [60] * 30
    assert not len(visible(OUT, "late"))


def test_the_cure_for_a_bad_row_says_that_it_needs_an_upgrade():
    job = Job(time="ts", window="tumbling(1m)", watermark="monotonic()")
    for name, times in (("a", [1]), ("b", [None, 2])):
        pq.write_table(pa.table({"ts": pa.array(times, pa.timestamp("s"))}), f"{name}.parquet")
    write("a.parquet", job)
    with pytest.raises(InputError, match=r"--on-invalid reject.*--upgrade"):
        write("b.parquet", job)
    assert write("b.parquet", job.replace(on_invalid="reject"), upgrade=True).rejected == 1


@pytest.mark.parametrize("ending", ["parquet", "csv"])
@pytest.mark.parametrize("at_once", [True, False], ids=["with new rows", "alone"])
def test_an_upgrade_reads_new_columns(ending, at_once):
    job = Job(time="ts", window="tumbling(1m)", watermark="monotonic()", time_unit="s")
    changed = job.replace(aggregates={"count": "count()", "slowest": "max(took)"}, where="kind != 'x'")
    LOGS.mkdir()

    def arrive(name, **columns):
        (pq.write_table if ending == "parquet" else pyarrow.csv.write_csv)(pa.table(columns), LOGS / f"{name}.{ending}")

    arrive("a", ts=[1], took=["9s"], kind=["x"])
    write(LOGS, job)
    if not at_once:
        write(LOGS, changed, upgrade=True)
    arrive("b", ts=[2, 61, 62, 63], took=["1s", "9s", "10s", "1m"], kind=["y", "y", "y", "x"])
    write(LOGS, changed, upgrade=at_once, finish=True)
    windows = visible(OUT, "windows")
    assert windows["count"].to_pylist() == [2, 2]
    assert [each and each.seconds for each in windows["slowest"].to_pylist()] == [None, 10]


@pytest.mark.parametrize(
    ("change", "values"),
    [
        ({}, ["total,mean", "3,1.5"]),
        ({"emit": "changelog", "early": "1s"}, ["total,mean", "3,1.5"]),
        ({"aggregates": {"own": Spread("v"), "n": "count()"}}, ["n", "2"]),
        ({"lookup": {"k": pa.table({"k": ["a"]})}}, ["rows", "2"]),
    ],
)
def test_state_prints_the_open_windows(change, values):
    aggregates = {"total": "sum(v)", "mean": "total / count()"}
    job = Job(time="ts", key="k", window="tumbling(10s)", watermark="monotonic()", aggregates=aggregates)
    pq.write_table(
        pa.table({"ts": pa.array([1000, 12_000, 15_000], pa.timestamp("ms")), "k": ["a"] * 3, "v": [7, 1, 2]}),
        "a.parquet",
    )
    write("a.parquet", job.replace(**change))
    header, row = state("--windows").splitlines()
    assert header == f"k,window_start,window_end,{values[0]}"
    assert row.startswith("a,1970-01-01") and "00:00:10" in row and row.endswith(f",{values[1]}")
    assert "3 rows, 0 late" in state()


KEYS = 60_000


def touch(number, share):
    """A file with a row for that share of the keys."""
    rng = np.random.default_rng(number)
    keys = rng.permutation(KEYS)[: int(share * KEYS)]
    values = np.where(keys % 1000, rng.random(len(keys)), np.nan)
    columns = {"ts": pa.array(np.zeros(len(keys), np.int64), pa.timestamp("ms")), "k": keys.astype(str), "v": values}
    LOGS.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), LOGS / f"{number:02}.parquet")


def sizes():
    return {path.name: path.stat().st_size for path in SAVED.iterdir()}


@pytest.mark.parametrize("window", ["tumbling(1m)", "session(1m)"])
@pytest.mark.parametrize("spill", [{}, {"memory_limit": "2MB", "spill": "spill"}], ids=["in memory", "spilled"])
def test_a_checkpoint_writes_what_has_changed_and_the_folder_stays_bounded(window, spill, monkeypatch):
    monkeypatch.setattr("engine._snapshot.pages.MOST_FILES", 4)
    monkeypatch.setattr("engine._snapshot.pages.GROUPS_IN_RANGE", 256)
    aggregates = {"total": "sum(v)", "all": "collect(v)", "spread": "stddev(v)"}
    job = Job(time="ts", key="k", window=window, aggregates=aggregates, watermark="bounded(1h)")
    touch(0, 1)
    write(LOGS, job, **spill)
    whole, shares = sum(sizes().values()), []
    for number in range(1, 7):
        touch(number, 0.01)
        before = sizes()
        write(LOGS, job, threads=1 + number % 3, **spill)
        shares.append(sum(size for name, size in sizes().items() if name not in before) / whole)
        assert sum(sizes().values()) < 1.2 * whole
    assert [share < 0.03 for share in shares] == [True, True, True, False, True, True]
    write(LOGS, job, finish=True, **spill)
    got, wanted = (each.sort_by("k")["all"] for each in (visible(OUT, "windows"), job.run(LOGS).windows))
    assert repr(got.to_pylist()) == repr(wanted.to_pylist())


def test_a_join_writes_what_has_changed(monkeypatch):
    monkeypatch.setattr("engine._snapshot.pages.GROUPS_IN_RANGE", 256)
    side = Side(time="ts", key="k", watermark="bounded(1h)")
    join, arguments = Join(side, side, "interval(0s, 1s)", "full"), {"checkpoint": SAVED, "finish": False}
    touch(0, 1)
    join.write(LOGS, LOGS, OUT, **arguments)
    touch(1, 0.01)
    before = sizes()
    join.write(LOGS, LOGS, OUT, **arguments)
    assert sum(size for name, size in sizes().items() if name not in before) < 0.03 * sum(before.values())
    assert "left: 60,600 rows" in state()
    assert join.write(LOGS, LOGS, OUT, checkpoint=SAVED).emitted == KEYS + 3 * KEYS // 100


@pytest.mark.parametrize("damage", ["flipped", "cut", "removed"])
def test_a_damaged_page_is_an_error_and_nothing_is_published(damage):
    job = Job(time="ts", key="k", window="tumbling(1m)", watermark="bounded(1h)")
    touch(0, 1)
    write(LOGS, job)
    (path,), before = SAVED.glob("*.pages"), contents(OUT)
    data = path.read_bytes()
    path.write_bytes(data[:-100] if damage == "cut" else data[:5000] + bytes([data[5000] ^ 1]) + data[5001:])
    if damage == "removed":
        path.unlink()
    with pytest.raises(StateError, match=path.name):
        write(LOGS, job, finish=True)
    assert contents(OUT) == before
    with pytest.raises(StateError, match="part of a checkpoint"):
        job.restore(next(SAVED.glob("*.snapshot")).read_bytes())
    assert json.loads((SAVED / "checkpoint.json").read_text())["checkpoint"]["calls"] == 1


def test_wrong_pages_under_a_valid_checksum_are_refused_or_harmless(tmp_path):
    outcomes = fuzz_pages(scaled(75), 0, tmp_path)
    assert outcomes["wrong_pages", "refused"] > scaled(15) and outcomes["wrong_pages", "ran"] > scaled(5)
