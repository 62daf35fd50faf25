"""The radix sort gives the order of NumPy's stable sort."""

import numpy as np
import pytest

from engine._kernels.base.sorting import time_order

LOWEST, HIGHEST = -(2**63), 2**63 - 1
SHAPES = {
    "in order": lambda rng, count: np.arange(count) // 3,
    "reversed": lambda rng, count: -np.arange(count) // 3,
    "nearly in order": lambda rng, count: 1_700_000_000_000_000 + 100 * np.arange(count) - rng.integers(0, 9999, count),
    "one stray": lambda rng, count: np.where(np.arange(count) == 1, 10**9, rng.integers(0, 99_999, count)),
    "few values": lambda rng, count: rng.integers(-2, 3, count),
    "any value": lambda rng, count: rng.integers(LOWEST, HIGHEST, count, endpoint=True),
    "clusters far apart": lambda rng, count: (
        rng.choice([LOWEST, 0, HIGHEST - 999], count) + rng.integers(0, 999, count)
    ),
    "every magnitude": lambda rng, count: rng.integers(0, HIGHEST, count) >> rng.integers(0, 63, count),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_order_is_by_time_and_then_by_position(shape):
    rng = np.random.default_rng(0)
    for count in (0, 1, 2, 24, 25, 700, 4095, 4096, 70_000):
        times = SHAPES[shape](rng, count)
        assert np.array_equal(time_order(times), np.argsort(times, kind="stable"))
