"""Keeps a changelog's withdrawals equal to the rows that they withdraw, when the job or the release has changed.

A withdrawal is not stored as a row. The kernels work it out again from the state of a window that has fired.
"""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import numbers_of
from engine._kernels.windows.operator import Role
from engine._run.stages.contract import mapped
from engine._snapshot.checks import checked
from engine._snapshot.container import Section
from engine._snapshot.upgrade import not_upgradable
from engine._spec.options import Options

_SKETCH = re.compile(r"\) quantile ([0-9.e-]+)$")
_PINNED = np.uint64(0xFFF8 << 48)


def _has_fired(windows: pa.RecordBatch) -> NDArray[np.bool_]:
    return np.not_equal(numbers_of(windows["role"], np.int64), Role.CHANGED)


def check_withdrawals(job: Options, windows: Section, changed: Collection[str], redefined: Collection[str]) -> None:
    """Refuses an upgrade after which emitted rows could not be withdrawn. `redefined` are names of aggregates."""
    if job.emit != "changelog" or not ("having" in changed or redefined):
        return
    batches = (checked(windows.schema, windows.schema.names, batch) for batch in windows.batches)
    if any(_has_fired(batch).any() for batch in batches):
        cause = (
            f"{min(redefined)!r} would have other values in those withdrawals (a new aggregate needs a new name)"
            if redefined
            else "the new having would choose other withdrawals than the rows that the old one let through"
        )
        raise not_upgradable(f"the changelog has emitted rows that it may yet withdraw, and {cause}")


def with_quantiles_pinned(job: Options, sections: Mapping[str, Section]) -> dict[str, Section]:
    """For state of format 1 or 2, in which `approx_quantile` had the rank `floor(q * (n - 1))`, counted from 0.

    Each sketch that a changelog has emitted gains an item with the value that it had then. That value stands until
    the window takes another row.
    """
    if job.emit != "changelog" or "windows" not in sections:
        return dict(sections)
    saved = sections["windows"]
    return {**sections, "windows": saved._replace(batches=mapped(partial(_pinned_batch, saved.schema), saved.batches))}


def _pinned_batch(schema: pa.Schema, windows: pa.RecordBatch) -> pa.RecordBatch:
    windows = checked(schema, schema.names, windows)
    for position, field in enumerate(schema):
        if sketch := _SKETCH.search(field.name):
            pinned = _pinned(windows.column(position), float(sketch[1]), _has_fired(windows))
            windows = windows.set_column(position, field, pinned)
    return windows


def _pinned(sketches: Any, q: float, has_fired: NDArray[np.bool_]) -> Any:
    offsets = numbers_of(sketches.offsets, np.int64) - sketches.offsets[0].as_py()
    items, lengths = sketches.flatten(), np.diff(offsets)
    values, counts = numbers_of(items.field("value"), np.float64), numbers_of(items.field("word"), np.int64)
    order = np.lexsort((values, np.repeat(np.arange(len(sketches)), lengths)))
    passed = np.append(0, np.cumsum(counts[order]))
    is_pinned = has_fired & (lengths > 0)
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
