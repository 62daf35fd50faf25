"""What stands in the way of more cores: serial work, the busiest shard, and the GIL."""

import subprocess
import sys
import time
from collections import Counter
from functools import partial
from operator import truediv
from pathlib import Path

import pytest

from benchmarks import scores
from benchmarks.workloads import JOBS
from engine import Job
from engine._exec.executor import Executor

CORES = 16
PROGRAM = """
import sys
from benchmarks.workloads import JOBS
from engine import Job
def replay():
    list(Job(**JOBS[sys.argv[1]]).replay(sys.argv[2], threads=1))
def run():
    Job(**JOBS[sys.argv[1]]).run(sys.argv[2], threads=1)
for _ in range(int(sys.argv[3])):
    replay()
    run()
"""


def cpu_seconds(run, source, threads, monkeypatch):
    """All, the serial part, and the busiest shard's. CPU time leaves out a thread's wait for a core."""
    spent = Counter()

    def timed(method):
        def call(executor, *arguments):
            start = time.thread_time()
            result = method(executor, *arguments)
            spent[arguments[1] if method.__name__ == "apply" else "serial"] += time.thread_time() - start
            return result

        return call

    with monkeypatch.context() as patch:
        for name in ("scan", "apply", "collect", "rebalance"):
            patch.setattr(Executor, name, timed(getattr(Executor, name)))
        start = time.process_time()
        run(source, threads=threads)
        return time.process_time() - start, spent.pop("serial"), max(spent.values())


def replayed(job, source, threads):
    return list(job.replay(source, threads=threads))


def samples(name, path, runs, out, *flags):
    """Return the number of samples within `run` and within `replay`."""
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--format=raw", "--rate=500", "--output", out, *flags]
    command = [*spy, "--", sys.executable, "-c", PROGRAM, name, path, str(runs)]
    subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)  # Its exit code is not reliable.
    lines = out.read_text().splitlines()
    return [sum(int(line.split()[-1]) for line in lines if f"{call} (<string>" in line) for call in ("run", "replay")]


@pytest.mark.parametrize("name", JOBS)
def test_cores(reference_file, monkeypatch, tmp_path, name):
    job = Job(**JOBS[name])
    alone, _, _ = min(cpu_seconds(job.run, reference_file, 1, monkeypatch) for _ in range(3))
    work, _, busiest = min(cpu_seconds(job.run, reference_file, CORES, monkeypatch) for _ in range(3))
    # Two threads show the serial share of many, without the cost of waiting for a core, if their batches are as small.
    on_two, serial, _ = min(cpu_seconds(partial(replayed, job), reference_file, 2, monkeypatch) for _ in range(3))
    serial *= alone / on_two
    runs = round(1.5 / alone) + 1
    holding, total = (
        samples(name, reference_file, runs, tmp_path / "gil", "--gil"),
        samples(name, reference_file, runs, tmp_path / "all"),
    )
    # On one thread, `run` reads larger batches than on many, and `replay` does not.
    gil, gil_on_many = map(truediv, holding, total)
    amdahl = alone / (serial + (alone - serial) / CORES)
    limits = {"amdahl": amdahl, "by_work": CORES * alone / work, "by_shard": alone / busiest, "by_gil": 1 / gil_on_many}
    scores.record(
        "cores",
        workload=name,
        serial=serial / alone,
        gil=gil,
        gil_on_many=gil_on_many,
        **limits,
        bound=min(limits.values()),
    )
