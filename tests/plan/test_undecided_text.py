"""A stream's `min` and `max` of text that has shown no value yet."""

from datetime import timedelta

import pyarrow as pa
import pytest

from engine import Job

JOB = Job(time="ts", time_unit="s", window="tumbling(1s)", watermark="monotonic()", aggregates={"a": "max(v)"})
NULLS = pa.table({"ts": [1, 5], "v": pa.array([None, None], pa.string())})
TWICE = JOB.then(window="tumbling(1s)", aggregates={"a": "max(a)"})


@pytest.mark.parametrize("job", [JOB, TWICE, JOB.replace(rank="top(1, by=a)")], ids=["plain", "then", "rank"])
@pytest.mark.parametrize(("texts", "highest"), [(["a", "b"], "b"), (["9s", "1m30s"], timedelta(seconds=90))])
def test_it_is_text_until_values_show_otherwise(job, texts, highest):
    stream = job.start()
    assert stream.push(NULLS).windows["a"] == pa.chunked_array([[None]], pa.string())
    stream = job.restore(stream.snapshot())
    stream.push(pa.table({"ts": [5, 5], "v": texts}))
    assert stream.finish().windows["a"].to_pylist() == [highest]
