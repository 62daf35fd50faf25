"""Small inputs that a job multiplies, under a memory_limit of 50 MB. Each run has a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import scores
from tests.multiplying import JOBS

PROMISED_MB = 350
PROGRAM = """
import json, sys
from engine import StateError
from tests.multiplying import JOBS
name, folder, spills = json.loads(sys.argv[1])
job, *logs = JOBS[name](1)
try:
    rows = job.write(*logs, f"{folder}/out", memory_limit="50MB", spill=f"{folder}/spill" if spills else None).emitted
except StateError:
    rows = None
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([rows, int(peak) * 1024 / 1e6]))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")


def measured(name, folder, spills):
    """Return the rows written, or None after a StateError, and the peak in MB."""
    command = [sys.executable, "-c", PROGRAM, json.dumps([name, str(folder), spills])]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


@pytest.mark.parametrize("name", JOBS)
def test_the_peak_is_within_the_promise(name, tmp_path):
    rows, spilled = measured(name, tmp_path / "spilled", True)
    rows_in_memory, in_memory = measured(name, tmp_path / "in memory", False)
    peaks = {"with spill, MB": spilled, "without, MB": in_memory}
    scores.record("bound", job=name, rows=rows, **peaks, stops=rows_in_memory is None)
    assert rows
    assert rows_in_memory in (rows, None)
    assert max(peaks.values()) < PROMISED_MB
