"""`--threads N` sets the threads of every contender, and the ratios are printed at the end."""

import importlib.metadata
import os
import shutil

import pytest

from benchmarks import scores
from benchmarks.workloads import make_log


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, default=None, help="for Floodmark and its peers; all cores by default")
    parser.addoption("--rows", type=int, default=20_000_000, help="the length of the reference log")
    parser.addoption("--seconds", type=float, default=8, help="about how long each race goes on")


def pytest_configure(config):
    if config.getoption("--threads"):
        for variable in ("POLARS_MAX_THREADS", "TOKIO_WORKER_THREADS"):
            os.environ[variable] = str(config.getoption("--threads"))
    scores.race_seconds = config.getoption("--seconds")


def pytest_terminal_summary(terminalreporter):
    for line in scores.lines():
        terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def peer_threads(request):
    import polars

    assert request.config.getoption("--threads") in (None, polars.thread_pool_size())
    return polars.thread_pool_size()


@pytest.fixture(scope="session")
def reference_log(request):
    return make_log(request.config.getoption("--rows"))


@pytest.fixture(scope="session")
def reference_file(reference_log, tmp_path_factory):
    import pyarrow.parquet

    path = tmp_path_factory.mktemp("reference") / "log.parquet"
    pyarrow.parquet.write_table(reference_log, path)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def flink_jars(tmp_path_factory):
    """Flink's version, a class path, and the folder at its end for compiled classes."""
    try:
        package = importlib.metadata.distribution("apache-flink-libraries")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("Flink's jars are absent: pip install --no-deps apache-flink-libraries")
    if not (shutil.which("java") and shutil.which("javac")):
        pytest.skip("Flink needs java and javac, 17 or later")
    classes = tmp_path_factory.mktemp("classes")
    return package.version, f"{package.locate_file('pyflink/lib/*')}{os.pathsep}{classes}", classes
