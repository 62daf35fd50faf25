"""The wheel works far from the checkout, with only its declared dependencies.

`make wheel` has pip build it from the source distribution, so this also shows that the latter is complete.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.packages


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "FLOODMARK_BUILD")}
    return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_it_installs_and_runs_the_readme_and_the_tutorial(tmp_path):
    (wheel,), tools = (ROOT / "dist").glob("*.whl"), tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", folder=tmp_path)
    install = sys.executable, "-m", "pip", "--python", "venv", "install", "-q", "--no-compile"
    run(*install, f"{wheel}[report]", folder=tmp_path)
    pages = "README.md", "docs/tutorial.md"
    ran = run(tools / "python", "-P", ROOT / "tests" / "examples.py", *pages, folder=tmp_path)
    assert ran == "README.md 1\ndocs/tutorial.md 7\n"
    run(tools / "floodmark", "sample", "log.parquet", "--rows", "2000", folder=tmp_path)
    job = "log.parquet", "--time", "ts", "--window", "tumbling(1m)"
    assert run(tools / "floodmark", "run", *job, folder=tmp_path).startswith("window_start,window_end,count\n")
    run(tools / "floodmark", "tune", *job, "--report", "report.html", folder=tmp_path)
    assert "image/svg" in (tmp_path / "report.html").read_text()
