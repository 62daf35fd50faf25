"""Records output folders whose files differ in their columns, as an upgrade left them in version 2.

python tests/stored/outputs.py tests/stored/v2/outputs.tar.xz, with that release on the path

nightly/    two calls, the second with an upgrade; both are kept
followed/   a nightly call, then a run that followed with an upgrade, wrote 20 files, and forgot one file of input
"""

import os
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

from engine import Files, Job
from engine._run.progress import observing

FIRST = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()")
UPGRADED = FIRST.replace(aggregates={"total": "sum(v)", "count": "count()"})
FOLDERS = {"out": "out", "checkpoint": "saved"}
FOLLOWED_ROWS = 22


def date(path):
    os.utime(path, (1_700_000_000 + int(path.stem),) * 2)


def arrive(number):
    """Add a file whose one row closes the window of the file before."""
    Path("logs").mkdir(exist_ok=True)
    Path("next").write_text(f"ts,v\n{10 * number},{number}\n")
    date(Path("next").rename(f"logs/{number:02}.csv"))


def _first_call():
    arrive(0)
    arrive(1)
    FIRST.write("logs", **FOLDERS, finish=False, keep_checkpoints=2)
    arrive(2)


def _nightly():
    _first_call()
    UPGRADED.write("logs", **FOLDERS, finish=False, upgrade=True)


def _followed():
    _first_call()
    sent = [3]

    def send(progress):
        if len(list(Path("out/windows").iterdir())) == sent[0] - 1 == progress.stats.rows - 1:
            if sent[0] == FOLLOWED_ROWS:
                raise KeyboardInterrupt
            if sent[0] == 5:
                Path("logs/03.csv").unlink()
            arrive(sent[0])
            sent[0] += 1

    with suppress(KeyboardInterrupt), observing(send):
        UPGRADED.write(Files("logs", follow=True), **FOLDERS, upgrade=True, checkpoint_every=1)


def record(archive):
    base = str(Path(archive).absolute()).removesuffix(".tar.xz")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, write in {"nightly": _nightly, "followed": _followed}.items():
            Path(name).mkdir()
            with chdir(name):
                write()
        for lock in Path().rglob("*.lock"):
            lock.unlink()
        shutil.make_archive(base, "xztar", owner="root", group="root")


if __name__ == "__main__":
    record(sys.argv[1])
