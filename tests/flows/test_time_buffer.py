"""The buffer gives back its rows in order, whatever their types and however they come."""

from decimal import Decimal
from unittest import mock

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from engine._graph import contract
from engine._operators import time_buffer
from engine._operators.time_buffer import TimeBuffer
from engine._plan.timing import END
from tests.effort import examples

CARRIED = [
    pa.array([True, None, False]),
    pa.array([1, 2, None], pa.int8()),
    pa.array([1, 2, 3], pa.int16()),
    pa.array([1.5, None, 3], pa.float32()),
    pa.array([Decimal(1), None, Decimal(-(10**50))], pa.decimal256(60, 0)),
    pa.array([b"abc", b"def", None], pa.binary(3)),
    pa.array(["", None, "more than sixteen bytes"]),
    pa.array(["a", "", "more than sixteen bytes"], pa.large_string()),
    pa.array(["a", None, "b"]).dictionary_encode(),
    pa.array([[1], None, []]),
    pa.array([{"a": 1}, None, {"a": None}]),
    pa.nulls(3),
]
ORDERS = [pa.array([3, 1, 2]), pa.array([2**63 - 1, None, -1]), pa.array(["b", None, "a"]), pa.array([0.5, -1, None])]


@examples(60)
@given(
    st.integers(0, 2**32),
    st.lists(st.sampled_from(ORDERS), max_size=2),
    st.lists(st.sampled_from(CARRIED), max_size=3),
    st.sampled_from([0, 4, 300]),
    st.sampled_from([2, 30, 300]),
)
def test_against_a_sort(seed, orders, carried, disorder, batch_rows):
    random, count = np.random.default_rng(seed), 300 if batch_rows > 2 else 100
    times = np.arange(count) // random.choice([1, 3, 50]) + random.integers(0, disorder + 1, count)
    columns = [times, *(each.take(random.integers(0, 3, count)) for each in orders), np.arange(count)]
    order = [f"order{n}" for n in range(len(columns))]
    columns += (each.take(random.integers(0, 3, count)) for each in carried)
    rows = pa.record_batch(columns, [*order, *(f"carried{n}" for n in range(len(carried)))])
    buffer, found, kept = TimeBuffer(rows.schema, order), [], np.ones(count, np.bool_)
    with (
        mock.patch.multiple(time_buffer, _SHORT_ROWS=8, _MOST_SHORT=4, _MOST_OVERLAPPING=2),
        mock.patch.object(contract, "OUTPUT_BYTES", random.choice([500, 1 << 22])),
    ):
        for start in range(0, count, batch_rows):
            own, positions = kept[start : start + batch_rows], None
            if random.random() < 0.3:
                own[:] = random.random(len(own)) < 0.7
                positions = np.flatnonzero(own).astype(np.int32)
            buffer.add(rows[start : start + batch_rows], positions)
            watermark = int(times[start + batch_rows :].min(initial=END))
            found += buffer.release(watermark, random.choice([500, 1 << 22]))
            assert buffer.lowest >= watermark
            assert sum(map(len, [*found, *buffer.dump()])) == kept[: start + batch_rows].sum()
    edges = [time for batch in found for time in {batch[order[0]][0].as_py(), batch[order[0]][-1].as_py()}]
    assert len(set(edges)) == len(edges), "the rows of one time are in two batches"
    expected = sorted(rows.filter(kept).to_pylist(), key=lambda row: [(row[name] is None, row[name]) for name in order])
    assert [row for batch in found for row in batch.to_pylist()] == expected
    assert buffer.nbytes == 0


def test_it_keeps_nothing_of_a_batch_that_its_owner_may_change():
    for times in (np.arange(10_000), np.arange(10_000)[::-1].copy()):
        rows = pa.record_batch({"time": times})
        buffer = TimeBuffer(rows.schema, ["time"])
        buffer.add(rows)
        early = list(buffer.release(5_000, 1 << 22))
        times[:] = -1
        assert pa.Table.from_batches([*early, *buffer.release(END, 1 << 22)])["time"].to_pylist() == list(range(10_000))


def test_many_small_batches_are_kept_as_few():
    buffer = TimeBuffer(pa.schema({"time": pa.int64()}), ["time"])
    for time in range(500, 0, -1):
        buffer.add(pa.record_batch({"time": [time]}))
        assert not list(buffer.release(0, 1 << 22))
    assert len(list(buffer.dump())) < 40
