"""Keeps a changelog's withdrawals equal to the rows that they withdraw, when the job or the release has changed.

A withdrawal is not stored as a row. The kernels work it out again from the state of a window that has fired.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import numbers_of
from engine._kernels.windows.operator import Role
from engine._snapshot.checks import checked
from engine._snapshot.container import Section
from engine._snapshot.upgrade import not_upgradable
from engine._spec.options import Options


def has_fired(windows: pa.RecordBatch) -> NDArray[np.bool_]:
    return np.not_equal(numbers_of(windows["role"], np.int64), Role.CHANGED)


def check_withdrawals(job: Options, windows: Section, changed: Collection[str], redefined: Collection[str]) -> None:
    """Refuse an upgrade after which emitted rows could not be withdrawn. `redefined` are names of aggregates."""
    if job.emit != "changelog" or not ("having" in changed or redefined):
        return
    batches = (checked(windows.schema, windows.schema.names, batch) for batch in windows.batches)
    if any(has_fired(batch).any() for batch in batches):
        cause = (
            f"{min(redefined)!r} would have other values in those withdrawals (a new aggregate needs a new name)"
            if redefined
            else "the new having would choose other withdrawals than the rows that the old one let through"
        )
        raise not_upgradable(f"the changelog has emitted rows that it may yet withdraw, and {cause}")
