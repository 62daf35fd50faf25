"""Kills a checkpointed `write` at random moments: `python -m tests.soak --kills 200`.

Each run is started again until it finishes. What a reader finds after a kill must be whole and stay as it is, and
the finished folder must equal that of a run that nothing disturbed.
"""

import argparse
import multiprocessing
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

from tests.folders import JOB, TABLES, make_log, visible, write_files

JOBS = [
    JOB.replace(window="sliding(30s, 10s)"),
    JOB.replace(window="session(4s)", emit="final"),
    JOB.replace(window="tumbling(20s)", emit="updates", early="9s", partition="user", arrival="seen", idle_after="5s"),
]


def work(job, days, folder, threads, nights_left, started):
    started.set()
    arguments = {"checkpoint": folder / "saved", "checkpoint_every": 10_000, "threads": threads}
    while nights_left.value:
        job.write(days[-nights_left.value], folder / "out", finish=False, **arguments)
        nights_left.value -= 1
    job.write(days, folder / "out", **arguments)


def in_order(out, name):
    """The sort is stable, so each key's windows are still in firing order."""
    table = visible(out, name)
    return table.sort_by("user") if name == "windows" else table


def published(out):
    return {path: path.read_bytes() for path in out.glob("*/*.parquet")}


def soak(kills, seed, root):
    rng, context, outcomes = random.Random(seed), multiprocessing.get_context("forkserver"), Counter()
    context.set_forkserver_preload(["tests.folders"])
    days = write_files(root / "logs", make_log(120_000, users=20_000, rows_per_second=2000), 4, 7000)
    seconds = []
    for number, job in enumerate(JOBS):
        began = time.monotonic()
        job.write(days, root / f"steady-{number}")
        seconds.append(time.monotonic() - began)
    while outcomes["kills"] < kills:
        number, folder, seen = rng.randrange(len(JOBS)), root / "run", {}
        nights_left = context.RawValue("i", rng.choice([0, 0, len(days)]))
        while True:
            started = context.Event()
            process = context.Process(
                target=work, args=(JOBS[number], days, folder, rng.randint(1, 3), nights_left, started)
            )
            process.start()
            started.wait()
            process.join(rng.uniform(0, 1.5 * seconds[number]))
            process.kill()
            process.join()
            files = published(folder / "out")
            assert seen.items() <= files.items(), "a published file changed"
            for path in files.keys() - seen.keys():
                pq.ParquetFile(path).read()
            seen = files
            if process.exitcode == 0:
                break
            assert process.exitcode == -9
            outcomes["kills"] += 1
            outcomes["kills that left staged files"] += any(folder.rglob("*.staged"))
        for name in TABLES:
            assert in_order(folder / "out", name) == in_order(root / f"steady-{number}", name), name
        assert not any(folder.rglob("*.staged"))
        outcomes["runs that equal the undisturbed one"] += 1
        shutil.rmtree(folder)
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        for outcome, count in soak(arguments.kills, arguments.seed, Path(root)).items():
            print(f"{count:6} {outcome}")
