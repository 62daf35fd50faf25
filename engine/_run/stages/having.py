"""The stage of the option `having`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import int64_array, is_true
from engine._arrow.rows import take_rows
from engine._plan.plan import Plan
from engine._run.stages.contract import Flow, Stage
from engine._run.steps import POSITION


class Having(Stage[pa.Table, pa.Table]):
    """Lets through the results for which a condition is true.

    It needs no state, even for a changelog: a withdrawal repeats its row exactly, so it passes just if that row did.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def process(self, flow: Flow[pa.Table]) -> Iterator[Flow[pa.Table]]:
        if flow.rows is None:
            yield flow
            return
        parts = [self._passing(batch) for batch in flow.rows.to_batches()]
        kept = pa.Table.from_batches([batch for batch, _ in parts], flow.rows.schema)
        steps = flow.steps.copy()
        steps[:, POSITION] = np.cumsum(np.concatenate([[0], *(passed for _, passed in parts)]))[steps[:, POSITION]]
        yield Flow(kept if kept.num_rows else None, steps, flow.last)

    def _passing(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, NDArray[np.bool_]]:
        passed = is_true(self._plan.having(batch))
        return batch if passed.all() else take_rows(batch, int64_array(np.flatnonzero(passed))), passed
