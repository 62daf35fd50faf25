"""The wheel and the source distribution work far from the checkout. These tests compile, and install dependencies."""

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


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel is built from the source distribution."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
    return folder


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz"])
def test_it_installs_and_runs_the_readme(built, pattern, tmp_path):
    (package,), tools = built.glob(pattern), tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", "venv", folder=tmp_path)
    run(tools / "pip", "install", "-q", f"{package}[report]", folder=tmp_path)
    assert run(tools / "python", "-P", ROOT / "tests" / "readme.py", folder=tmp_path) == "1 examples ran\n"
    run(tools / "floodmark", "sample", "log.parquet", "--rows", "2000", folder=tmp_path)
    job = "log.parquet", "--time", "ts", "--window", "tumbling(1m)"
    assert run(tools / "floodmark", "run", *job, folder=tmp_path).startswith("window_start,window_end,count\n")
    run(tools / "floodmark", "tune", *job, "--report", "report.html", folder=tmp_path)
    assert "image/svg" in (tmp_path / "report.html").read_text()
