"""Columns keep their values in every layout, whichever library exported them."""

import random

import pyarrow as pa
import pytest

from engine._arrow.layouts import laid_out, plain_type, roomy_type
from engine._arrow.rows import join_batches, plain, row_bytes, take
from engine._arrow.types import logical_type
from tests.exported import KINDS, POOL, pool, values_of

pytestmark = pytest.mark.parametrize("kind", KINDS)


def slices(kind):
    rng = random.Random(kind)
    cuts = [(0, POOL), (5, 5), *(sorted(rng.sample(range(POOL), 2)) for _ in range(4))]
    return [pool(kind)[start:stop] for start, stop in cuts]


def test_a_layout_changes_no_value(kind):
    for array in slices(kind):
        for type in (plain_type(array.type), logical_type(array.type), roomy_type(array.type)):
            changed = laid_out(array, type)
            back = laid_out(changed, array.type)
            for each in (changed, back):
                each.validate(full=True)
                assert values_of(each) == values_of(array)
            assert (changed.type, back.type) == (type, array.type)
        assert not any(word in str(plain(array).type) for word in ("view", "dictionary", "run_end"))


def test_rows_are_taken_in_their_own_type(kind):
    rng = random.Random(0)
    for array in slices(kind):
        picks, values = rng.choices([None, *range(len(array))], k=30), values_of(array)
        taken = take(array, pa.array(picks, pa.int64()))
        assert taken.type == array.type
        assert taken.to_pylist() == [None if pick is None else values[pick] for pick in picks]


def test_plain_rows_of_any_dictionaries_join_and_hold_only_their_own_bytes(kind):
    arrays = [pool(kind, seed)[row : row + 2] for seed in range(3) for row in range(0, POOL, 4)]
    joined = join_batches([pa.record_batch({"a": plain(each)}) for each in arrays])
    assert joined["a"].to_pylist() == [value for each in arrays for value in values_of(each)]
    assert joined.serialize().size < 1000 + 2 * row_bytes(joined) * len(joined) < 100_000
