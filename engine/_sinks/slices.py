"""Cuts a checkpoint's rows into parts that fit in memory, and finds what a part of a changelog comes to."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.types import Array

DIFF = "_diff"


def slices(rows: pa.Table, most_bytes: int, *, is_changelog: bool = False) -> Iterator[pa.Table]:
    """Yield slices of about `most_bytes`. A withdrawal stays in one slice with the row that replaces it."""
    length, start = max(most_bytes * len(rows) // max(rows.nbytes, 1), 1), 0
    while start < len(rows):
        stop = start + length
        if is_changelog and stop < len(rows):
            stop += max(pc.index(rows[DIFF].slice(stop - 1, length), 1).as_py(), 0)
        yield rows.slice(start, stop - start)
        start = stop


def is_last_of_its_key(keys: Sequence[Array]) -> NDArray[np.bool_]:
    """Mark the last row of each key. Null is a key like any other."""
    columns = {str(at): getattr(key, "storage", key) for at, key in enumerate(keys)}
    numbered = pa.table(columns | {"row": np.arange(len(keys[0]))})
    is_last = np.zeros(len(numbered), np.bool_)
    is_last[numbered.group_by(list(columns), use_threads=False).aggregate([("row", "max")])["row_max"].to_numpy()] = (
        True
    )
    return is_last
