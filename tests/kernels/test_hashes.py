"""No word of a key hides the rest of it from a hash."""

import numpy as np
import pyarrow as pa
import pytest

from engine import Job, _core

KEYS = 20_000
# A hash that multiplies by a word mixed with a constant loses the other factor where the two are equal.
WORDS = [0, 2**64 - 1, 0x8BB84B93962EACC9, 0x2D358DCCAA6C78A5, 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93]


def keys_around(word, length, varying):
    """All their bytes repeat `word`, but for a counter at the byte `varying`."""
    data = np.full((KEYS, 6), word, "<u8").view(np.uint8)[:, :length].copy()
    data[:, varying : varying + 2] = np.arange(KEYS, dtype="<u2")[:, None].view(np.uint8)
    return pa.array([row.tobytes() for row in data])


@pytest.mark.parametrize("word", WORDS, ids=hex)
@pytest.mark.parametrize(("length", "varying"), [(12, 8), (16, 0), (16, 8), (32, 8), (32, 24), (41, 39)])
def test_keys_that_differ_in_one_place(word, length, varying):
    keys = keys_around(word, length, varying)
    log = pa.table({"ts": pa.array(np.zeros(KEYS, np.int64), pa.timestamp("s")), "id": keys})
    aggregates = {"about": "approx_distinct(id)", "exactly": "count_distinct(id)"}
    (window,) = Job(time="ts", window="tumbling(1s)", aggregates=aggregates).run(log).windows.to_pylist()
    assert window["exactly"] == KEYS
    assert window["about"] == pytest.approx(KEYS, rel=0.05)
    sizes = np.bincount(_core.key_groups(_core.Batch(log["ts"].chunk(0), [keys], [])))
    assert sizes.max() < 3 * KEYS / 1024
