"""Implements `ambiguous="infer"`, which resolves local times in an hour that clocks repeat by the order of rows."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import int64_array, is_true, nulls_of, numbers_of
from engine._arrow.rows import empty_batch, with_large_offsets
from engine._arrow.types import INT64, Array
from engine._kernels.text.repeats import choose_passes
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._times.ticks import Ticks

ClockChangeState: TypeAlias = pa.RecordBatch
"""The inference state, with a row for each partition. It is immutable, so each batch can keep the state after it."""

_FIELDS = ("highest", "pace", "rows", "rows before")


def empty_clock_changes(plan: Plan) -> ClockChangeState | None:
    """Return the empty inference state, or None for a job that does not infer."""
    if plan.job.ambiguous != "infer":
        return None
    names = with_large_offsets(nulls_of(0, INT64 if plan.partition is None else plan.partition.stored))
    fields = [(f"{role} {field}", INT64) for role in plan.timing.readers for field in _FIELDS]
    return empty_batch(pa.schema([("partition", names.type), *fields]))


def infer_passes(
    plan: Plan,
    clock_changes: ClockChangeState,
    raw: Mapping[str, Array],
    ticks: Mapping[str, Array],
    partitions: Array | None,
    wanted: Array | None,
) -> tuple[dict[str, Array], ClockChangeState]:
    """Move each ambiguous time to the occurrence that its partition has reached. Return the ticks and the new state.

    `ticks` holds every ambiguous time as its first occurrence. Rows that are not `wanted` by `where` are ignored.
    """
    known, count = clock_changes.column(0), len(ticks["time"])
    partitions = nulls_of(count, known.type) if partitions is None else with_large_offsets(partitions).cast(known.type)
    names = pc.unique(pa.concat_arrays([known, partitions]))
    codes = numbers_of(pc.index_in(partitions, names, skip_nulls=False), np.int32)
    columns, inferred = [names], {}
    for role, reader in plan.timing.readers.items():
        state = np.full((len(names), len(_FIELDS)), UNSET, np.int64)
        state[: len(known)] = np.column_stack(
            [numbers_of(clock_changes[f"{role} {field}"], np.int64) for field in _FIELDS]
        )
        first = Ticks.of_integers(ticks[role])
        rows = np.flatnonzero(first.valid if wanted is None else first.valid & is_true(wanted))
        shifts, changes = reader.repeats(raw[role], first, plan.timing.unit)
        times, chosen = first.values.copy(), first.values[rows]
        choose_passes(chosen, shifts[rows], changes[rows], codes[rows], state)
        times[rows] = chosen
        inferred[role] = Ticks(times, first.valid).to_arrow()
        columns += map(int64_array, state.T)
    return inferred, pa.RecordBatch.from_arrays(columns, schema=clock_changes.schema)
