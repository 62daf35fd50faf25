"""The tables of late and rejected rows."""

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, text_array
from engine._arrow.types import Array
from engine._plan.inputs import take_carried
from engine._plan.plan import Plan
from engine._run.intake import Scanned


def origins(plan: Plan, scanned: Scanned, positions: Int64s) -> list[Array]:
    """Some rows of the chunk as they came, with `_row` and `_file`."""
    assert scanned.prepared is not None
    chunk, picks = scanned.prepared.chunk, int64_array(positions)
    columns = take_carried(scanned.prepared.carried, picks, plan.carried)
    columns.append(int64_array(positions + scanned.first_row if chunk.numbers is None else chunk.numbers[positions]))
    if chunk.files is not None:
        columns.append(chunk.files.take(picks).cast(pa.string()))
    elif plan.from_files:
        columns.append(text_array(str(chunk.file)).take(int64_array(np.zeros_like(positions))))
    return columns


def late_rows(plan: Plan, scanned: Scanned, late: Int64s | None) -> pa.Table:
    """`late` is as in `Losses`."""
    if late is None or scanned.prepared is None:
        return plan.no_late
    columns = origins(plan, scanned, scanned.prepared.in_chunk(late[:, 0]))
    return pa.Table.from_arrays([*columns, int64_array(late[:, 1], plan.timing.type)], schema=plan.late_schema)


def rejected_rows(plan: Plan, scanned: Scanned) -> pa.Table:
    verdict = None if scanned.prepared is None else scanned.prepared.verdict
    if verdict is None or not len(verdict.rejected):
        return plan.no_rejected
    columns = origins(plan, scanned, verdict.rejected)
    return pa.Table.from_arrays([*columns, verdict.reasons], schema=plan.rejected_schema)
