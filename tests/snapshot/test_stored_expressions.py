"""What format 2 stored of expressions still opens, and goes on to the results that its release gave."""

import pickle
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import feather

from tests.stored.expressions import JOBS, rest_of


def stored(name):
    with tarfile.open(Path(__file__).parents[1] / "stored" / "v2" / "expressions.tar.xz") as archive:
        return archive.extractfile(f"./{name}").read()


def expected(name):
    return feather.read_table(pa.BufferReader(stored(f"{name}.rest")))


@pytest.mark.parametrize("name", JOBS)
def test_a_snapshot_goes_on(name):
    job = JOBS[name]
    assert rest_of(job.restore(job.restore(stored(f"{name}.snapshot")).snapshot())) == expected(name)


@pytest.mark.parametrize("name", JOBS)
def test_a_pickled_job_is_the_same_job(name):
    assert pickle.loads(stored(f"{name}.pickle")) == JOBS[name]


def test_a_snapshot_goes_on_under_another_spacing():
    job = JOBS["formula"].replace(aggregates={"a": "sum(n * 2, where=n < 100)/count()"})
    assert rest_of(job.restore(stored("formula.snapshot"))) == expected("formula")
