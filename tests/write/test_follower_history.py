"""A run that only follows keeps calls to go back to."""

import math
import random
import re
import signal
import warnings
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import Files, FloodmarkWarning, InputError, Job
from engine._run.progress import observing
from engine._sources.files import following
from engine._write import checkpoints, history
from tests.effort import seeds
from tests.folders import contents, visible
from tests.write.test_checkpoints import Crash, in_tmp_path, manifest, quick_disk  # noqa: F401
from tests.write.test_history import state

OUT, SAVED, LOGS = Path("out"), Path("saved"), Path("logs")
JOB = Job(time="ts", window="tumbling(10s)", watermark="monotonic()")
GUARDED = JOB.replace(valid_range=(None, "2000-01-01"), on_invalid="reject")
FAR = 4 * 10**9


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0)
    for name in ("_RESULTS_SECONDS", "_ROWS_SECONDS", "_COSTS_BETWEEN", "_QUIET_SECONDS"):
        monkeypatch.setattr(checkpoints, name, 0)


class Log:
    """Each file has its own window, unless it is given other times."""

    def __init__(self):
        self.times, self._numbers = [], count()
        LOGS.mkdir()

    def add(self, times=None):
        number = next(self._numbers)
        self.times += (times := times or [10 * number, 10 * number + 1])
        pq.write_table(pa.table({"ts": pa.array(times, pa.timestamp("s"))}), "next")
        Path("next").rename(LOGS / f"{number:03}.parquet")

    def follow(self, *steps, job=JOB, stop=Crash, **arguments):
        """Take each step once all the rows before it are committed, and then stop the run."""
        waiting = list(steps)

        def step(progress):
            if not (SAVED / "checkpoint.json").exists() or progress.stats.rows < len(self.times):
                return
            if manifest()["stats"]["rows"] == len(self.times) and manifest()["number"] > first:
                if waiting:
                    waiting.pop(0)()
                elif stop is Crash:
                    raise Crash
                else:
                    signal.raise_signal(signal.SIGINT)

        first = manifest()["number"] if SAVED.exists() else 0
        with pytest.raises(stop), observing(step):
            job.write(Files(LOGS, follow=True), OUT, checkpoint=SAVED, **arguments)

    def finish(self, job=JOB, **arguments):
        job.write(LOGS, OUT, checkpoint=SAVED, **arguments)
        expected = job.run(pa.table({"ts": pa.array(self.times, pa.timestamp("s"))}))
        assert visible(OUT, "windows").to_pylist() == expected.windows.to_pylist()
        assert len(visible(OUT, "late")) == len(expected.late)


@pytest.fixture
def log():
    log = Log()
    log.add()
    return log


def calls():
    return {int(call): int(rows) for call, rows in re.findall(r"call (\d+)[^:\n]*: (\d+) rows", state())}


@pytest.mark.parametrize("stop", [Crash, KeyboardInterrupt])
def test_each_stop_ends_a_call(log, stop):
    for _ in range(3):
        log.follow(log.add, stop=stop)
        log.add()
    assert calls() == {1: 4, 2: 8, 3: 12}
    assert "call 3, so far" in state()
    log.finish(rewind_to=1)


def test_a_run_that_goes_on_ends_a_call_now_and_then_and_keeps_few(log, monkeypatch):
    monkeypatch.setattr(history, "_FOLLOWED_CALL_SECONDS", 0)
    log.follow(*[log.add] * 24)
    assert calls() == {22: 44, 23: 46, 24: 48, 25: 50}
    assert len(list(SAVED.glob("*.snapshot"))) == 4
    log.follow(log.add, rewind_to=22)
    log.finish()


@pytest.mark.parametrize("seed", seeds(6))
def test_the_advice_after_a_leap_cures_it(log, seed, monkeypatch):
    """The leap may come before there are enough rows to notice it, and before a restart."""
    rng = random.Random(seed)
    monkeypatch.setattr(history, "_FOLLOWED_CALL_SECONDS", rng.choice([0, 3600]))
    steps = [*[log.add] * rng.choice([0, 2, 8]), lambda: log.add([FAR]), *[log.add] * rng.choice([0, 1, 18])]
    with pytest.warns(FloodmarkWarning, match="leapt") as caught:
        log.follow(*steps, keep_checkpoints=1)
        for files in (1, 6, 1):
            log.add()
            log.follow(*[log.add] * files, stop=rng.choice([Crash, KeyboardInterrupt]))
    (call,) = {int(re.search(r"--rewind-to (\d+)", str(each.message))[1]) for each in caught}
    assert f"call {call}, the last before the watermark leapt" in state()
    assert calls()[call] == log.times.index(FAR) and len(calls()) <= 3
    with warnings.catch_warnings(action="error"):
        log.follow(log.add, job=GUARDED, rewind_to=call, upgrade=True)
        log.finish(GUARDED)


def test_a_rewind_that_follows_waits_until_it_has_read_what_it_discards(log, monkeypatch):
    monkeypatch.setattr(checkpoints, "_QUIET_SECONDS", math.inf)
    log.follow(log.add)
    log.add()
    log.follow(log.add, log.add)
    pq.write_table(pa.table({"ts": pa.array([None], pa.timestamp("s"))}), LOGS / "004.parquet")
    before = contents(OUT, SAVED)
    with pytest.raises(InputError, match="004"):
        log.follow(rewind_to=1)
    assert contents(OUT, SAVED) == before


@pytest.mark.parametrize("files", [1, 20])
def test_a_rewind_needs_the_files_that_the_run_has_forgotten(log, files):
    def archive():
        for path in sorted(LOGS.iterdir()):
            path.rename(Path("archive", path.name))
        log.add()

    Path("archive").mkdir()
    log.follow()
    log.add()
    log.follow(*[archive] * files, log.add, log.add, log.add)
    before = contents(OUT, SAVED)
    for path in sorted(Path("archive").iterdir())[1:]:
        with pytest.raises(InputError, match=rf"{path.name} was read after call 1|no longer has its name"):
            log.finish(rewind_to=1)
        path.rename(LOGS / path.name)
    assert contents(OUT, SAVED) == before
    log.finish(rewind_to=1)


def test_a_later_file_of_the_same_name_does_not_stand_in_for_one_that_is_gone(log):
    def add_under_the_old_name():
        log.add()
        max(LOGS.iterdir()).rename(LOGS / "001.parquet")

    log.follow()
    log.add()
    log.follow(lambda: Path("logs/001.parquet").rename("gone.parquet"), *[log.add] * 3, add_under_the_old_name)
    with pytest.raises(InputError, match=r"001\.parquet was read after call 1"):
        log.finish(rewind_to=1)
