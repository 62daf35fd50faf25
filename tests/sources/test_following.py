"""Topics and folders that never end."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import Files, InputError, Job, JobError, Join, Side, doctor, tune
from engine._run.progress import observing
from engine._sources.files import following
from engine._write import checkpoints
from examples import kafka_stall
from tests.brokers import Topic, events, until
from tests.effort import scaled

ROOT = Path(__file__).parents[2]
JOB = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()")
FLAGS = ["--time", "ts", "--time-unit", "s", "--window", "tumbling(10s)", "--watermark", "monotonic()", "--follow"]


class Folder:
    """With the methods of a `Topic`."""

    def __init__(self, path):
        self.path, self.url, self._files = path, str(path), 0
        path.mkdir()

    def send(self, messages):
        (self.path / "next.tmp").write_text("".join(f"{json.dumps(value)}\n" for _, _, value in messages))
        self._files += 1
        return (self.path / "next.tmp").rename(self.path / f"{self._files}.jsonl")

    def source(self, end, **options):
        return Files(self.path, follow=end is None, **options)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "log")


@pytest.fixture(params=["topic", "folder"])
def log(request, folder):
    with closing(Topic(partitions=1)) as topic:
        yield topic if request.param == "topic" else folder


def test_a_result_follows_the_row_that_closes_it(log):
    log.send(events(0, 1, 2))
    with closing(JOB.replay(log.source(end=None))) as results:
        assert list(islice(results, 4))[-1].stats.emitted == 0
        log.send(events(0, 11))
        assert until(results, lambda each: each.stats.emitted).windows["count"].to_pylist() == [2]


def test_a_quiet_source_fires_only_behind_the_clock(log):
    log.send(events(0, 9, seen=9))
    with closing(JOB.replace(arrival="seen", watermark="behind_clock(0s)").replay(log.source(end=None))) as results:
        assert until(results, lambda each: each.stats.emitted).stats.clock.second == 10


def test_a_backlog_is_not_idleness():
    with closing(Topic(partitions=2)) as topic:
        topic.send(events(0, *range(3000)) + events(1, *range(3000)))
        job, lags = JOB.replace(idle_after="2s"), []
        with closing(job.replay(topic.source(end=None))) as results, observing(lambda now: lags.append(now.lag)):
            stats = until(results, lambda each: each.stats.rows == 6000).stats
        assert (stats.late, stats.emitted, lags[-1]) == (0, 299, {0: 0, 1: 0})


def test_the_example_shows_a_stall_and_its_cure(capsys):
    kafka_stall.main()
    stalled, cured = capsys.readouterr().out.split("With idle_after")
    assert "partition 2" in stalled and "1 windows" in stalled and "5 windows" in cured


def test_a_join_follows_both_sides(folder):
    with closing(Topic(partitions=1)) as topic:
        topic.send(events(0, 1))
        folder.send(events(0, 100))
        side = Side(time="ts", time_unit="s", watermark="monotonic()")
        with closing(
            Join(side, side, "interval(0s, 200s)").replay(topic.source(end=None), folder.source(None))
        ) as results:
            assert until(results, lambda each: each.stats.emitted).stats.emitted == 1
            folder.send(events(0, 150))
            assert until(results, lambda each: each.stats.emitted > 1).stats.emitted == 2


def test_what_needs_an_end_says_so(folder):
    for call in (JOB.run, lambda log: tune(JOB, log), lambda log: doctor(JOB, log)):
        with pytest.raises(JobError, match="needs a log that ends"):
            call(folder.source(None))


def test_files_that_are_half_written_moved_or_changed(folder):
    first = folder.send(events(0, 1))
    os.utime(first, (0, 0))
    (folder.path / "a.partial").write_text('{"ts":')
    os.utime(folder.path / "a.partial", (0, 0))
    young = folder.send(events(0, 2))
    options = {"exclude": "*.partial", "min_age": "1h"}
    assert JOB.run(folder.source("now", **options)).stats.rows == 1
    with closing(JOB.replay(folder.source(None, **options))) as results:
        assert list(islice(results, 3))[-1].stats.rows == 1
        first.rename(folder.path / "done.jsonl")
        os.utime(young, (5, 5))
        assert list(islice(results, 4))[-1].stats.rows == 2
        young.write_text('{"ts": 2}\n{"ts": 3}\n')
        with pytest.raises(InputError, match="has changed"):
            list(islice(results, 4))


def test_a_checkpoint_forgets_files_that_are_gone(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_RESULTS_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_COSTS_BETWEEN", 0)
    sent, sizes, out = [folder.send(events(0, 0))], [], {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}

    def replace_the_file(progress):
        if progress.stats.rows == len(sent) and progress.stats.emitted == len(sent) - 1:
            sizes.append(sum(each.stat().st_size for each in out["checkpoint"].iterdir()))
            if len(sent) == 120:
                raise KeyboardInterrupt
            sent[-1].unlink()
            sent.append(folder.send(events(0, 10 * len(sent))))

    with pytest.raises(KeyboardInterrupt), observing(replace_the_file):
        JOB.write(folder.source(None), **out)
    assert sizes[-1] < sizes[30] + 100
    assert JOB.write(folder.source("now"), **out).rows == 120
    assert pq.read_table(out["out"] / "windows")["count"].to_pylist() == [1] * 120


@contextmanager
def following_into(log, tmp_path):
    folders = ["--out", tmp_path / "out", "--checkpoint", tmp_path / "saved", "--log-format", "json"]
    command = [sys.executable, "-m", "engine", "run", log.url, *FLAGS, *folders]
    with subprocess.Popen([*command, "--checkpoint-every", "7"], cwd=ROOT, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def test_sigterm_takes_a_checkpoint_while_the_source_is_quiet(log, tmp_path):
    log.send(events(0, 1, 2))
    reports = []

    def terminate(progress):
        reports.append(progress)
        if len(reports) == 3:
            signal.raise_signal(signal.SIGTERM)

    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with pytest.raises(SystemExit), observing(terminate):
            JOB.write(log.source(end=None), tmp_path / "out", checkpoint=tmp_path / "saved", checkpoint_every="1h")
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert json.loads((tmp_path / "saved/checkpoint.json").read_text())["checkpoint"]["stats"]["rows"] == 2


@pytest.mark.parametrize(("log", "kills"), [("topic", scaled(4)), ("folder", scaled(3))], indirect=["log"])
def test_a_job_that_is_killed_gives_the_output_of_one_that_is_not(log, kills, tmp_path):
    rng, times = random.Random(2), []
    for _ in range(kills):
        times += [len(times) + number + rng.choice([15, 15, 15, 0]) for number in range(40)]
        log.send(events(0, *times[-40:]))
        with following_into(log, tmp_path) as process:
            assert [json.loads(process.stderr.readline())["event"] for _ in range(2)] == ["checkpoint"] * 2
            time.sleep(rng.random() * 0.02)
    stats, expected = (
        JOB.write(log.source(end="now"), tmp_path / "out", checkpoint=tmp_path / "saved"),
        JOB.run(pa.table({"ts": times})),
    )
    assert (stats.rows, stats.late) == (len(times), expected.stats.late)
    assert pq.read_table(tmp_path / "out/windows").to_pylist() == expected.windows.to_pylist()
    assert pq.read_table(tmp_path / "out/late")["_row"] == expected.late["_row"]


def test_a_trickle_of_tombstones_does_not_stop_the_clock():
    with closing(Topic(partitions=1)) as topic:
        topic.send(events(0, 9))
        job = JOB.replace(arrival="ts", watermark="behind_clock(0s)")
        with closing(job.replay(topic.source(end=None))) as results:
            assert until(results, lambda each: topic.send([(0, 0, None)]) or each.stats.emitted).stats.emitted == 1


@pytest.mark.parametrize("listed", [[], [0, 1]], ids=["under neither name", "under both"])
def test_a_file_that_is_listed_while_it_moves_is_read_once(folder, monkeypatch, listed):
    path = folder.send(events(0, 1))
    with closing(JOB.replay(folder.source(None))) as results, monkeypatch.context() as patch:
        next(results)
        names = following.list_files(folder.source(None))
        path.rename(folder.path / "done.jsonl")
        names += following.list_files(folder.source(None))
        patch.setattr(following, "list_files", lambda _: [names[each] for each in listed])
        list(islice(results, 3))
        patch.undo()
        assert list(islice(results, 3))[-1].stats.rows == 1


def test_a_file_is_forgotten_only_once_it_is_gone(folder, tmp_path):
    def follow(glob):
        def stop(_):
            if next(reports) == 4:
                raise KeyboardInterrupt

        reports = iter(range(5))
        with pytest.raises(KeyboardInterrupt), observing(stop):
            JOB.write(Files(folder.path / glob, follow=True), **out, checkpoint_every=1)

    out = {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}
    for number, glob in enumerate(["*", "2*", "3*", "*"]):
        folder.send(events(0, number))
        follow(glob)
    for path in folder.path.iterdir():
        path.unlink()
    assert JOB.write(folder.path, **out).rows == 4
