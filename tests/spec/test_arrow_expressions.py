"""The description of a pyarrow expression depends on its values, and not on how pyarrow serializes it."""

import pickle
import re

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from engine import Job
from engine._spec.changes import changes_between
from engine._spec.options import describe


def job(values):
    return Job(time="ts", window="tumbling(1m)", where=pc.field("n").isin(values))


def as_in_format_2(text):
    return re.sub("#values:[0-9a-f]+", "#0123456789abcdef", text)


def test_the_digest_of_a_long_list_is_fixed():
    """This fails if pyarrow stops showing the lists in the file that it serializes an expression to."""
    assert describe(job(list(range(100))))["where"].endswith(" #values:c09547f1a906f1bb'")


@pytest.mark.parametrize("type", [pa.int64(), pa.string(), pa.timestamp("ns", "UTC"), pa.decimal128(20, 0)], ids=str)
def test_only_the_values_of_a_list_count(type):
    def values(numbers):
        return pa.array(numbers).cast(type)

    assert job(values(range(100))) == job(values(range(-5, 200))[5:105])
    assert job(values(range(100))) != job(values([*range(50), 500, *range(51, 100)]))


def test_a_description_in_format_2_still_matches():
    now = describe(job(list(range(100))))
    saved = {name: as_in_format_2(text) for name, text in now.items()}
    assert saved != now
    assert not changes_between(now, saved)
    assert list(changes_between(describe(job(list(range(101)))), saved)) == ["where"]


def test_a_job_that_format_2_pickled_equals_the_same_job():
    old = job(list(range(100)))
    vars(old)["_texts"]["where"] = as_in_format_2(describe(old)["where"])
    assert pickle.loads(pickle.dumps(old)) == job(list(range(100)))
