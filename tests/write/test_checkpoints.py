"""A checkpointed `write` gives each row of output once, whatever stops it."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from engine import InputError, JobError, StateError
from engine._run.progress import observing
from tests.folders import JOB, assert_folder_holds, contents, make_log, visible, write_files

LOG = make_log(300)
OUT, SAVED, LOGS = Path("out"), Path("saved"), Path("logs")


class Crash(BaseException):
    pass


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def days(in_tmp_path):
    return write_files(LOGS, LOG)


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    """No test cuts the power, so none need wait for the disk."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def write(source=LOGS, job=JOB, **arguments):
    return job.write(source, OUT, **{"checkpoint": SAVED, "checkpoint_every": 50} | arguments)


def after(rows, action):
    """Acts once, when a replay has passed this many rows."""
    actions = [action]
    return observing(lambda progress: progress.stats.rows > rows and actions and actions.pop()())


def crash():
    raise Crash


def write_until(rows, *arguments, **options):
    with pytest.raises(Crash), after(rows, crash):
        write(*arguments, **options)


def manifest():
    return json.loads((SAVED / "checkpoint.json").read_text())["checkpoint"]


def spoil(path, start=0, stop=None):
    """So that reading these bytes fails, while the file looks as it did."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[start:stop] = b"\xff" * len(data[start:stop])
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


DISK_STEPS = [
    *((os, name) for name in ("fsync", "replace", "unlink", "mkdir", "rmdir")),
    (Path, "write_bytes"),
    (pq.ParquetWriter, "write_table"),
    (pq.ParquetWriter, "close"),
]


def break_disk(patch, step, *, crashing):
    """Step number `step` fails. In a crash so do all after it, as a dead process cleans nothing up."""
    steps = []

    def failing(name, act):
        def attempt(subject, *arguments, **options):
            in_memory = isinstance(getattr(subject, "where", None), pa.NativeFile)
            if not in_memory and not str(subject).endswith(".lock"):
                steps.append(name)
                if len(steps) == step + 1 or (crashing and len(steps) > step):
                    if name == "write_bytes":
                        act(subject, arguments[0][:20])
                    raise Crash if crashing else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return act(subject, *arguments, **options)

        return attempt

    for owner, name in DISK_STEPS:
        patch.setattr(owner, name, failing(name, getattr(owner, name)))
    return steps


@pytest.mark.parametrize("crashing", [True, False], ids=["crash", "full disk"])
def test_any_step_of_a_commit_can_fail(crashing, monkeypatch):
    write_files(LOGS, LOG[:100], 2)
    expected, failed = JOB.run(LOGS), set()
    JOB.write(LOG[200:], "earlier")
    earlier = visible(Path("earlier"), "windows")
    for step in itertools.count():
        shutil.copytree("earlier", OUT)
        # The second failure falls in the recovery from the first.
        for failing_step in (step, step % 9):
            with monkeypatch.context() as patch:
                steps = break_disk(patch, failing_step, crashing=crashing)
                try:
                    with suppress(Crash):
                        write(overwrite=True, threads=1 + step % 2)
                except StateError as error:
                    assert "No space left" in str(error)
            if failing_step == step and len(steps) <= step:
                assert failed == {name for _, name in DISK_STEPS}
                return
            failed.update(steps[failing_step : failing_step + 1])
            if not (SAVED / "checkpoint.json").exists():
                assert visible(OUT, "windows") == earlier
            elif not any(OUT.glob("*/part-000000.parquet")):
                assert_folder_holds(OUT, JOB, expected, so_far=True)
        assert_folder_holds(OUT, JOB, expected, write(overwrite=True))
        assert len(list(SAVED.glob("[!.]*"))) == 2
        shutil.rmtree(OUT)
        shutil.rmtree(SAVED)


def test_all_that_a_manifest_names_is_synced_before_it_takes_effect(days, monkeypatch):
    synced, replace, checked = set(), os.replace, []

    def checking(source, target):
        needed = [source]
        if target.name == "checkpoint.json":
            new = json.loads(source.read_text())["checkpoint"]
            needed += [*SAVED.glob("*.snapshot"), *(OUT / ".staging" / name for name in new["staged"].values())]
            needed += [SAVED, OUT / ".staging", *OUT.glob("*/*.parquet"), *filter(Path.is_dir, OUT.iterdir())]
            checked.append(new["number"])
        elif target.suffix == ".parquet":
            needed.append(SAVED)
        assert {path.stat().st_ino for path in needed} <= synced
        replace(source, target)
        synced.discard(target.parent.stat().st_ino)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", checking)
    write()
    assert checked == [1, 2, 3, 4, 5, 6, 7]


def as_text(days, suffix):
    for day in days:
        table, path = pq.read_table(day), day.with_suffix(suffix)
        if suffix == ".arrow":
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
        elif suffix == ".jsonl":
            path.write_text("".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist()))
        else:
            with pa.output_stream(path) as file:
                pyarrow.csv.write_csv(table, file)
        day.unlink()


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (".parquet", {"window": "session(3s)"}),
        (".csv.gz", {}),
        (".jsonl", {"keep": True}),
        (".arrow", {}),
        ("table", {}),
        (".parquet", {"watermark": "hindsight()"}),
        (".parquet", {"partition": "user", "known_partitions": "scan"}),
        (".parquet", {"order": "arrival", "arrival": "seen"}),
        (".parquet", {"align": "60s"}),
    ],
    ids=str,
)
def test_a_run_that_keeps_crashing_ends_as_one_that_never_did(days, form, options):
    if form not in (".parquet", "table"):
        as_text(days, form)
    job, source = JOB.replace(**options), LOG if form == "table" else LOGS
    for rows, threads in ((10, 1), (75, 3), (140, 1), (215, 2), (299, 3)):
        write_until(rows, source, job, threads=threads, checkpoint_every=35)
        assert rows - 70 < (manifest()["stats"]["rows"] if rows > 35 else 0) <= rows
    assert_folder_holds(OUT, job, job.run(source), write(source, job))


def test_finished_files_and_row_groups_are_not_read_again(days):
    expected = JOB.run(LOGS)
    write_until(100)
    spoil(days[0])
    write_until(150)
    spoil(days[1], 4, pq.read_metadata(days[1]).row_group(2).column(0).dictionary_page_offset)
    assert_folder_holds(OUT, JOB, expected, write())


def test_a_finished_run_repeated_does_nothing(days):
    stats, before = write(), contents(OUT, SAVED)
    for day in days:
        spoil(day)
    assert write() == write(overwrite=True) == write(finish=False) == stats
    assert contents(OUT, SAVED) == before
    pq.write_table(LOG, LOGS / "more.parquet")
    with pytest.raises(StateError, match=r"has finished.*more\.parquet"):
        write()


@pytest.mark.parametrize("form", [".parquet", ".csv"])
def test_increments_equal_one_run(days, form):
    if form != ".parquet":
        as_text(days, form)
    expected = JOB.run(LOGS)
    LOGS.rename("coming")
    LOGS.mkdir()
    for number, day in enumerate(sorted(Path("coming").iterdir()), 1):
        day = day.rename(LOGS / day.name)
        write_until(100 * number - 40, finish=False)
        assert not (OUT / "stats.json").exists()
        stats, before = write(finish=False), contents(OUT, SAVED)
        assert stats.rows == json.loads((OUT / "stats.json").read_text())["rows"] == 100 * number
        assert stats.open_windows > 0
        assert_folder_holds(OUT, JOB, expected, so_far=True)
        spoil(day)
        assert write(finish=False) == stats
        assert contents(OUT, SAVED) == before
    assert_folder_holds(OUT, JOB, expected, write())


def test_old_files_can_go_once_the_source_names_only_new_ones(days):
    expected = JOB.run(LOGS)
    shutil.copy(days[0], "copy.parquet")
    for day in days:
        write(day, finish=False)
        day.unlink()
    with pytest.raises(InputError, match=r"copy of .*day-0"):
        write("copy.parquet", finish=False)
    Path("empty.csv").touch()
    assert_folder_holds(OUT, JOB, expected, write("empty.csv"))


def test_a_new_file_is_read_though_its_name_comes_first(days):
    days[0].rename("held")
    write_until(60, finish=False)
    Path("held").rename(days[0])
    assert_folder_holds(OUT, JOB, JOB.run([days[1], days[0], days[2]]), write())


def test_moved_files_are_recognised(days):
    write_until(160)
    assert write(LOGS.absolute(), finish=False).rows == 300
    LOGS.rename("archive")
    assert write("archive").rows == 300


def test_later_text_is_read_with_the_types_of_the_first():
    LOGS.mkdir()
    for number, rows in enumerate(["1,007,0.5\n2,7,1\n", "3,7,2\n", "4,8,\n"]):
        (LOGS / f"shop={'x12'[number]}").mkdir()
        (LOGS / f"shop={'x12'[number]}" / "log.csv").write_text(f"ts,user,amount\n{rows}")
        write(job=(job := JOB.replace(time_unit="s", key=["user", "shop"])), finish=False)
    paths = [LOGS / f"shop={shop}" / "log.csv" for shop in "x12"]
    assert_folder_holds(OUT, job, job.run(paths), write(job=job))


def test_a_later_file_may_need_wider_types():
    LOGS.mkdir()
    job = JOB.replace(time_unit="s")
    (LOGS / "1.csv").write_text("ts,user,amount\n1,a,2\n")
    write(job=job, finish=False)
    (LOGS / "2.csv").write_text("ts,user,amount\n2,a,2.5\n")
    assert_folder_holds(OUT, job, job.run(LOGS), write(job=job))


@pytest.mark.parametrize("day", [0, 1])
def test_a_changed_file_is_noticed(days, day):
    write_until(160)
    pq.write_table(LOG[:120], days[day])
    with pytest.raises(InputError, match=f"day-{day}.parquet has changed"):
        write()


@pytest.mark.parametrize("day", [0, 1, 2])
@pytest.mark.parametrize("interrupted", [True, False])
def test_a_missing_file_is_noticed(days, day, interrupted):
    write_until(160) if interrupted else write(finish=False)
    days[day].unlink()
    for source in (LOGS, sorted(LOGS.iterdir())):
        with pytest.raises(InputError, match=f"day-{day}.parquet is part of the checkpoint's input, and is missing"):
            write(source)


def test_a_file_that_stopped_the_run_can_be_mended(days):
    data = days[2].read_bytes()
    spoil(days[2], 4, 200)
    with pytest.raises(InputError, match="day-2"):
        write()
    assert manifest()["stats"]["rows"] == 200
    days[2].write_bytes(data)
    assert_folder_holds(OUT, JOB, JOB.run(LOGS), write())


def test_a_changed_table_is_noticed_but_its_chunks_do_not_matter(days):
    write_until(160, LOG)
    for other in (LOG.set_column(3, "amount", LOG["amount"][::-1]), LOGS):
        with pytest.raises(InputError, match=r"table.*Give the same"):
            write(other)
    assert_folder_holds(OUT, JOB, JOB.run(LOG), write(pa.concat_tables([LOG[:7], LOG[7:]])))


def test_a_job_that_looks_ahead_takes_no_more_files(days):
    job = JOB.replace(watermark="hindsight()")
    with pytest.raises(JobError, match="hindsight"):
        write(job=job, finish=False)
    write_until(160, job=job)
    pq.write_table(LOG, LOGS / "more.parquet")
    with pytest.raises(InputError, match=r"more\.parquet is new"):
        write(job=job)


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: shutil.rmtree(OUT), "missing or has changed"),
        (lambda: JOB.write(LOGS, OUT, overwrite=True), "missing or has changed"),
        (lambda: next(OUT.glob("late/*")).write_text(""), "missing or has changed"),
        (lambda: next(SAVED.glob("*.snapshot")).unlink(), "Cannot read"),
        (lambda: spoil(next(SAVED.glob("*.snapshot")), 900, 901), "snapshot is damaged"),
        (lambda: edit(SAVED / "checkpoint.json", b'"rows": 50', b'"rows": 51'), "checksum"),
        (lambda: edit(SAVED / "checkpoint.json", b'"version": 3', b'"version": 4'), "newer"),
        (lambda: (SAVED / "checkpoint.json").write_text("[]"), "damaged"),
    ],
)
def test_a_checkpoint_that_cannot_be_trusted_is_refused(days, harm, message):
    write_until(160)
    harm()
    before = contents(OUT, SAVED)
    with pytest.raises(StateError, match=message):
        write(overwrite=True)
    assert contents(OUT, SAVED) == before


def test_another_job_or_a_lost_checkpoint_is_refused(days):
    write_until(160)
    with pytest.raises(StateError, match="checkpoint is of another job: window was"):
        write(job=JOB.replace(window="tumbling(1m)"), overwrite=True)
    shutil.rmtree(SAVED)
    with pytest.raises(JobError, match="other output"):
        write()


def test_passing_the_memory_limit_leaves_the_last_checkpoint_good():
    table = make_log(6000, users=10**6, rows_per_second=1000)
    write_files(LOGS, table)
    with pytest.raises(StateError, match="memory_limit"):
        write(memory_limit=JOB.start().push(table[:3000]).stats.state_bytes, checkpoint_every=1000)
    assert 1000 <= manifest()["stats"]["rows"] < 6000
    assert_folder_holds(OUT, JOB, JOB.run(LOGS), write(checkpoint_every=None))


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_at_a_checkpoint(threads):
    write_files(LOGS, LOG, 30)
    with pytest.raises(KeyboardInterrupt) as caught, after(15, lambda: signal.raise_signal(signal.SIGINT)):
        write(checkpoint_every=None, threads=threads)
    assert "saved in the checkpoint" in caught.value.__notes__[0]
    assert manifest()["stats"]["rows"] >= 20
    if threads == 1:  # A second thread may have read the rest of so short a log before the signal.
        assert manifest()["stats"]["rows"] < 300
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_folder_holds(OUT, JOB, JOB.run(LOGS), write())


def test_a_second_ctrl_c_stops_at_once(days):
    with pytest.raises(KeyboardInterrupt), after(15, lambda: [signal.raise_signal(signal.SIGINT) for _ in "12"]):
        write(checkpoint_every=None)
    assert not (SAVED / "checkpoint.json").exists()


def test_a_second_process_is_refused_and_sigterm_stops_the_first_at_a_checkpoint(days):
    script = """
from engine._run.progress import observing
from tests.folders import JOB
with observing(lambda progress: progress.stats.rows == 100 and input("reading\\n")):
    JOB.write("logs", "out", checkpoint="saved", threads=1)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as first:
        assert first.stdout.readline() == b"reading\n"
        for out, checkpoint in ((OUT, SAVED), (OUT, None), ("other", SAVED)):
            with pytest.raises(StateError, match="in use by another run"):
                JOB.write(LOGS, out, checkpoint=checkpoint)
        first.terminate()
        first.communicate(b"\n")
    assert first.returncode == -signal.SIGTERM
    assert manifest()["stats"]["rows"] == 200
    assert_folder_holds(OUT, JOB, JOB.run(LOGS), write())
