"""The cost of `tune` in plain runs, its memory, and each strategy's speed against that of `bounded`."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet
import pytest

from benchmarks.workloads import JOBS, make_log
from engine import Job, tune

ESTIMATORS = ["percentile(99%)", "lag_stddev(4)", "by_rate(100)", "adaptive(0.1%)", "hindsight()"]
TEN = ["monotonic()", *(f"bounded({seconds}s)" for seconds in (1, 5, 10, 30)), *ESTIMATORS]
PEAK = """
import re, sys
from pathlib import Path
from benchmarks.test_tune import JOBS, TEN, Job, tune
tune(Job(**JOBS["few-keys"]), sys.argv[1], TEN)
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def best_seconds(contenders, rounds):
    """They take turns, so that a slow spell of the machine falls on all."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


@pytest.fixture
def threads(request):
    return request.config.getoption("--threads")


@pytest.mark.parametrize("workload", JOBS)
def test_cost_of_ten_strategies(workload, reference_file, threads, capsys):
    job = Job(**JOBS[workload])
    contenders = {
        "run": partial(job.run, reference_file, threads=threads),
        "tune": partial(tune, job, reference_file, TEN, threads=threads),
    }
    seconds = best_seconds(contenders, 1 if workload in ("many-keys", "session") else 2)
    with capsys.disabled():
        print(f"\n{workload}: tune takes {seconds['tune']:.2f} s, {seconds['tune'] / seconds['run']:.1f} plain runs")


@pytest.mark.parametrize("workload", ["few-keys", "partitioned"])
def test_speed_of_each_strategy(workload, reference_file, threads, capsys):
    jobs = {each: Job(**JOBS[workload]).replace(watermark=each) for each in ["bounded(5s)", *ESTIMATORS]}
    seconds = best_seconds({name: partial(job.run, reference_file, threads=threads) for name, job in jobs.items()}, 3)
    with capsys.disabled():
        print(
            f"\n{workload}:", ", ".join(f"{name} {seconds['bounded(5s)'] / seconds[name]:.2f}" for name in ESTIMATORS)
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_follow_the_log(reference_log, reference_file, tmp_path, capsys):
    quarter = tmp_path / "quarter.parquet"
    pyarrow.parquet.write_table(reference_log[: len(reference_log) // 4], quarter)
    short, long = (
        int(subprocess.check_output([sys.executable, "-c", PEAK, path], cwd=Path(__file__).parents[1])) // 1024
        for path in (quarter, reference_file)
    )
    with capsys.disabled():
        print(f"\npeak memory: {short} MiB for a quarter of the log, {long} MiB for all")
    assert long < 1.5 * short


@pytest.mark.parametrize("options", [{}, {"idle_after": "1m", "partition": "part"}], ids=["plain", "idle"])
def test_the_line_for_flink_compiles(flink_jars, tmp_path, options):
    line = tune(Job(time="ts", window="tumbling(1m)", **options), make_log(50_000)).settings["flink"]
    (tmp_path / "Pasted.java").write_text(
        "import java.time.Duration; import org.apache.flink.api.common.eventtime.WatermarkStrategy;\n"
        f"class Pasted {{ static class Event {{ long ts; }} WatermarkStrategy<Event> strategy = {line}; }}"
    )
    subprocess.run(["javac", "-proc:none", "-cp", flink_jars[1], tmp_path / "Pasted.java"], check=True)
    assert (tmp_path / "Pasted.class").exists()
