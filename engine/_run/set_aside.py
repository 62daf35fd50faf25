"""Builds the tables of late and rejected rows."""

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, pooled_int64s, repeated_text, text_array
from engine._arrow.types import Array
from engine._plan.inputs import take_carried
from engine._plan.plan import Plan
from engine._run.intake import Scanned


def origins(plan: Plan, scanned: Scanned, positions: Int64s) -> list[Array]:
    """Return some rows of the chunk as they came, with `_row` and `_file`."""
    assert scanned.prepared is not None
    chunk = scanned.prepared.chunk
    columns = take_carried(scanned.prepared.carried, positions, plan.carried)
    if chunk.numbers is None:
        columns.append(int64_array(np.add(positions, scanned.first_row, out=pooled_int64s(len(positions)))))
    else:
        columns.append(int64_array(chunk.numbers[positions]))
    if chunk.files is not None:
        columns.append(chunk.files.take(int64_array(positions)).cast(pa.string()))
    elif chunk.later_files:
        starts, names = zip((0, str(chunk.file)), *chunk.later_files, strict=True)
        columns.append(text_array(*names).take(int64_array(np.searchsorted(starts, positions, "right") - 1)))
    elif plan.from_files:
        columns.append(repeated_text(str(chunk.file), len(positions)))
    return columns


def late_rows(plan: Plan, scanned: Scanned, late: tuple[Int64s, Int64s] | None) -> pa.Table:
    """Return the table of late rows, given their positions among the rows that passed and their watermarks."""
    if late is None or scanned.prepared is None:
        return plan.no_late
    positions, watermarks = late
    if scanned.origins is not None:
        positions = scanned.origins[positions]
    columns = origins(plan, scanned, scanned.prepared.in_chunk(positions))
    return pa.Table.from_arrays([*columns, int64_array(watermarks, plan.timing.type)], schema=plan.late_schema)


def rejected_rows(plan: Plan, scanned: Scanned) -> pa.Table:
    validation = None if scanned.prepared is None else scanned.prepared.validation
    if validation is None or not len(validation.rejected):
        return plan.no_rejected
    columns = origins(plan, scanned, validation.rejected)
    return pa.Table.from_arrays([*columns, validation.reasons], schema=plan.rejected_schema)
