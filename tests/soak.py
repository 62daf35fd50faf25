"""Kills a checkpointed `write` at random moments: `python -m tests.soak --kills 200`.

Each run is started again until it finishes. What a reader finds after a kill must be whole and stay as it is, and
the finished folder must equal that of a run that nothing disturbed. With `--spill`, the state is ten times the
memory_limit, checkpoints are compacted often, and the system refuses the process more memory than it is promised.
"""

import argparse
import multiprocessing
import os
import random
import resource
import shutil
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

from engine import Join, LateRowsWarning, Side
from engine._exec.disk import buckets
from engine._snapshot import pages
from tests.folders import JOB, make_log, visible, write_files

warnings.simplefilter("ignore", LateRowsWarning)  # The logs have late rows on purpose.

SIDE = Side(time="ts", key=["user", "amount"], watermark="bounded(2s)", on_invalid="reject", keep=[])
JOBS = [
    Join(SIDE, SIDE.replace(dedupe="seen", dedupe_for="5s"), "interval(-3s, 3s)", how="full"),
    Join(SIDE, SIDE, "asof()", how="left").then(
        window="tumbling(10s)", key="user", aggregates={"last": "last(amount)"}
    ),
    JOB.replace(window="sliding(30s, 10s)"),
    JOB.replace(window="session(4s)", emit="final"),
    JOB.replace(window="tumbling(20s)", emit="updates", early="9s", partition="user", arrival="seen", idle_after="5s"),
]


LIMIT, CONSTANT = 4_000_000, 300_000_000
SPILLING_JOBS = [
    Join(SIDE, SIDE, "interval(0s, 1h)", how="left"),
    JOB.replace(window="tumbling(1h)", watermark="bounded(20s)", emit="final", dedupe="amount", dedupe_for="1h"),
    JOB.replace(window="session(5m)", watermark="bounded(20s)", emit="final"),
    JOB.replace(window="sliding(4m, 2m)", watermark="bounded(20s)"),
]


def spilling(folder):
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT + CONSTANT,) * 2)
    pages.MOST_FILES, buckets.FIRST_BUCKETS = 3, 16
    return {"memory_limit": LIMIT, "spill": folder / "spill", "checkpoint_every": 50_000}


def sources_of(job, files):
    return [files] * (2 if isinstance(job, Join) else 1)


def work(job, days, folder, threads, nights_left, started, spills):
    started.set()
    arguments = {"checkpoint": folder / "saved", "checkpoint_every": 10_000, "threads": threads}
    arguments |= spilling(folder) if spills else {}
    while nights_left.value:
        job.write(*sources_of(job, days[-nights_left.value]), folder / "out", finish=False, **arguments)
        nights_left.value -= 1
    job.write(*sources_of(job, days), folder / "out", **arguments)


def in_order(out, name):
    """The sort is stable, so each key's windows are still in firing order. Joined rows have no order."""
    table = visible(out, name)
    if name == "joined":
        return table.sort_by([(column, "ascending") for column in table.column_names])
    return table.sort_by("user") if name == "windows" else table


def published(out):
    return {path: path.read_bytes() for path in out.glob("*/*.parquet")}


def has_stray_pages(saved):
    manifest = (saved / "checkpoint.json").read_text() if (saved / "checkpoint.json").exists() else ""
    return any(path.name not in manifest for path in saved.glob("*.pages"))


def soak(kills, seed, root, spills=False):
    rng, context, outcomes = random.Random(seed), multiprocessing.get_context("forkserver"), Counter()
    context.set_forkserver_preload(["tests.folders"])
    log = make_log(*((400_000, 10**9) if spills else (120_000, 20_000)), rows_per_second=2000)
    days, jobs = write_files(root / "logs", log, 4, 7000), SPILLING_JOBS if spills else JOBS
    seconds = []
    for number, job in enumerate(jobs):
        began = time.monotonic()
        job.write(*sources_of(job, days), root / f"steady-{number}")
        seconds.append(time.monotonic() - began)
    while outcomes["kills"] < kills:
        number, folder, seen = rng.randrange(len(jobs)), root / "run", {}
        nights_left = context.RawValue("i", rng.choice([0, 0, len(days)]))
        longest = (6 if spills else 1.5) * seconds[number]
        while True:
            started = context.Event()
            process = context.Process(
                target=work, args=(jobs[number], days, folder, rng.randint(1, 3), nights_left, started, spills)
            )
            process.start()
            started.wait()
            process.join(rng.uniform(0, longest))
            longest *= 1.1  # One checkpoint may take longer than the whole undisturbed run, which has none.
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
            if spills:
                outcomes["kills that left spilled files"] += any(folder.rglob("*.spill"))
                outcomes["kills while pages were written or pruned"] += has_stray_pages(folder / "saved")
        for name in (path.name for path in (root / f"steady-{number}").glob("[!.]*/")):
            assert in_order(folder / "out", name) == in_order(root / f"steady-{number}", name), name
        assert not any(folder.rglob("*.staged")) and not any(folder.rglob("*.spill"))
        outcomes["runs that equal the undisturbed one"] += 1
        shutil.rmtree(folder)
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--spill", action="store_true")
    arguments = parser.parse_args()
    if arguments.spill:
        # The cap counts what is reserved, and Arrow's own allocator and OpenBLAS reserve far more than they use.
        os.environ.update(ARROW_DEFAULT_MEMORY_POOL="system", OPENBLAS_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as root:
        for outcome, count in soak(arguments.kills, arguments.seed, Path(root), arguments.spill).items():
            print(f"{count:6} {outcome}")
