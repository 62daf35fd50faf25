"""Memory, open files and the checkpoint's size, while a folder is followed through many polls and files."""

import os
import sys
from pathlib import Path

import pytest

from benchmarks import scores
from engine import Files, Job
from engine._run.progress import observing
from engine._sources.files import following

COUNT, FILES_AT_ONCE = 100_000, 100


class Done(Exception):
    pass


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("what", ["polls", "files"])
def test_following_stays_flat(what, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0)
    (logs := tmp_path / "logs").mkdir()
    written, polls, marks = 0, 0, [COUNT // 10, COUNT]

    def replace_the_files(count):
        nonlocal written
        for path in list(logs.iterdir()):
            path.unlink()
        for number in range(written, written := written + count):
            (logs / f"{number}.csv").write_text(f"ts\n{number}\n")

    def watch(progress):
        nonlocal polls
        polls += 1
        if (polls if what == "polls" else progress.stats.rows) >= marks[0]:
            megabytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
            saved = sum(each.stat().st_size for each in (tmp_path / "saved").iterdir())
            opened = len(os.listdir("/proc/self/fd"))
            scores.record("following", of=what, after=marks.pop(0), MB=megabytes, open=opened, checkpoint=saved)
        if not marks:
            raise Done
        if progress.stats.rows == written:
            replace_the_files(FILES_AT_ONCE if what == "files" else 0)

    replace_the_files(FILES_AT_ONCE)
    job = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()")
    with pytest.raises(Done), observing(watch):
        job.write(Files(logs, follow=True), tmp_path / "out", checkpoint=tmp_path / "saved")
