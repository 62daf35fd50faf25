"""Compares the CPU time of `tune` with that of another build, on healthy logs and on logs that need mending.

python -m benchmarks.tune_cost OTHER_CHECKOUT [--rows N]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.workloads import JOBS, make_log
from tests.samples import sample_table

SAMPLE_JOB = {"time": "ts", "arrival": "arrival", "window": "tumbling(1m)", "watermark": "bounded(5s)"}
BY_PARTITION = SAMPLE_JOB | {"partition": "partition", "key": "device"}
SCENARIOS = {"export": BY_PARTITION, "silent-partition": BY_PARTITION, "bad-clock": SAMPLE_JOB}
TIMING = """
import json, sys, time, warnings
from engine import Job, tune

warnings.simplefilter("ignore")
for options, path in json.loads(sys.argv[1]):
    job, seconds = Job(**options), []
    for _ in range(2):
        start = time.process_time()
        tuning = tune(job, path, threads=1)
        seconds.append(time.process_time() - start)
    tuned = getattr(tuning, "job", None) or job.replace(watermark=tuning.recommended)
    assert tuned.run(path).stats.late <= tuning.rows / 1000
    print(min(seconds))
"""


def seconds_in(checkout, cases):
    """Python looks in its working folder first, so it imports that checkout's build."""
    return map(float, subprocess.check_output([sys.executable, "-c", TIMING, json.dumps(cases)], cwd=checkout).split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rows", type=int, default=2_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(make_log(arguments.rows), reference := f"{folder}/reference.parquet")
        cases = {name: (JOBS[name], reference) for name in ("few-keys", "partitioned")}
        for name, job in SCENARIOS.items():
            pq.write_table(sample_table(name, arguments.rows), path := f"{folder}/{name}.parquet")
            cases[name] = job, path
        ours, theirs = (seconds_in(each, list(cases.values())) for each in (Path(__file__).parents[1], arguments.other))
    for name, own, other in zip(cases, ours, theirs, strict=True):
        print(f"{name}: {own:.2f} s, {own / other:.2f} times the other build's")


if __name__ == "__main__":
    main()
