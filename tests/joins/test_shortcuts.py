"""The shortcuts that joins take in planning and in handling columns give what the plain way gives."""

import gc
import weakref

import numpy as np
import pyarrow as pa
import pytest

from engine import Join, Side
from engine._arrow.arrays import is_true
from engine._join.sides import reading_job
from engine._kernels.joins.chunks import Chunk, Picked
from engine._operators.results import order_of
from engine._plan.needs import needs_of


def test_what_is_derived_from_a_join_is_its_own_and_dies_with_it():
    side = Side(time="ts", key="k", keep=["a", "b"])
    joins = [Join(side, side, "interval(0s, 1s)", condition=f"left.{name} * 2 > 1") for name in "ab"]
    jobs = [reading_job(join, 0) for join in joins]
    assert jobs[0] == jobs[1]
    assert [needs_of(job).numbers & {"a", "b"} for job in jobs] == [{"a"}, {"b"}]
    assert needs_of(jobs[0]) is needs_of(reading_job(joins[0], 0))
    watched = [weakref.ref(each) for each in (joins[0], jobs[0], needs_of(jobs[0]))]
    del joins, jobs
    gc.collect()
    assert [each() for each in watched] == [None] * 3


@pytest.mark.parametrize("start", [0, 3, 8, 21])
def test_the_truths_of_a_slice(start):
    values = (np.random.default_rng(0).random(40) < 0.5).tolist()
    assert is_true(pa.array(values)[start : start + 13]).tolist() == values[start : start + 13]


def test_integers_and_times_sort_stably():
    columns = np.random.default_rng(0).choice([-(2**63), -1, 0, 5, 2**63 - 1], (2, 300))
    order = order_of([pa.array(columns[0], pa.timestamp("ns")), pa.array(columns[1])])
    assert order.to_pylist() == np.lexsort(columns[::-1]).tolist()


@pytest.mark.parametrize("type", [pa.int64(), pa.float64(), pa.timestamp("us", "UTC"), pa.int32()])
@pytest.mark.parametrize("rows", [[70, 64, 73], [74, 73, 83, 64], [93, 64, 80], [64, -1, 75]])
def test_held_rows_are_taken_from_slices_of_any_number_of_batches(type, rows):
    whole = pa.record_batch({"v": pa.array(range(100), pa.int64()).cast(type)})
    chunks = [Chunk(whole[first : first + 10], first, None) for first in (64, 74, 84)]
    taken = Picked(chunks, np.array(rows, np.int32)).take(0, type)
    assert taken.equals(whole["v"].take(pa.array([None if row < 0 else row for row in rows])))
