"""Keeps the withdrawals of `approx_quantile` exact for a changelog that began in version 1 or 2."""

import re
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import numbers_of
from engine._graph.tables import mapped
from engine._snapshot.checks import checked
from engine._snapshot.container import Section
from engine._snapshot.withdrawals import has_fired

_SKETCH = re.compile(r"\) quantile ([0-9.e-]+)$")
_PINNED = np.uint64(0xFFF8 << 48)


def with_quantiles_pinned(saved: Section) -> Section:
    """Convert a changelog's windows from format 1 or 2, where `approx_quantile` had the rank `floor(q * (n - 1))`.

    Each sketch that a changelog has emitted gains an item with the value that it had then. That value stands until
    the window takes another row.
    """
    return saved._replace(batches=mapped(partial(_pinned_batch, saved.schema), saved.batches))


def _pinned_batch(schema: pa.Schema, windows: pa.RecordBatch) -> pa.RecordBatch:
    windows = checked(schema, schema.names, windows)
    for position, field in enumerate(schema):
        if sketch := _SKETCH.search(field.name):
            pinned = _pinned(windows.column(position), float(sketch[1]), has_fired(windows))
            windows = windows.set_column(position, field, pinned)
    return windows


def _pinned(sketches: Any, q: float, fired: NDArray[np.bool_]) -> Any:
    offsets = numbers_of(sketches.offsets, np.int64) - sketches.offsets[0].as_py()
    items, lengths = sketches.flatten(), np.diff(offsets)
    values, counts = numbers_of(items.field("value"), np.float64), numbers_of(items.field("word"), np.int64)
    order = np.lexsort((values, np.repeat(np.arange(len(sketches)), lengths)))
    passed = np.append(0, np.cumsum(counts[order]))
    is_pinned = fired & (lengths > 0)
    starts, ends = offsets[:-1][is_pinned], offsets[1:][is_pinned]
    totals = passed[ends] - passed[starts]
    ranks = passed[starts] + (q * (totals - 1)).astype(np.int64)
    shown = values[order][np.searchsorted(passed, ranks, side="right") - 1]
    columns = [
        np.insert(values.view(np.uint64), ends, _PINNED + totals.astype(np.uint64)).view(np.float64),
        np.insert(counts, ends, shown.view(np.int64)),
    ]
    items = pa.StructArray.from_arrays([pa.array(each) for each in columns], fields=list(items.type))
    return pa.LargeListArray.from_arrays(offsets + np.append(0, np.cumsum(is_pinned)), items, type=sketches.type)
