"""What the executor may assume of the operator that joins two logs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import numbers_of
from engine._graph.contract import Context
from engine._graph.edge import key_batch
from engine._graph.growth import Forecast
from engine._graph.node import Node, Scope, Source, StepUse
from engine._graph.tables import StateTable
from engine._join.plan import JoinPlan
from engine._join.store import saved_schema
from engine._operators.join import PENDING, Effort, JoinOperator, side_of
from engine._plan.timing import END, UNSET
from engine._run.counts import Size
from engine._run.steps import NO_STEPS, Moment, Steps, step_to
from engine._run.widening import converting, widened_times
from engine._sources.schemas import conform
from engine._spec.joins import LEFT, RIGHT, SIDES
from engine._spec.windows import length_of, overlaps, stride_of

SPLIT_AT_ROWS = 1 << 17
_ENTRY_BYTES, _SPARE_THREADS = 160, 4


class JoinNode(Node):
    """The node of a join. Its answer is the same in any order of the sides, so it needs only each batch's last step."""

    scope, step_use = Scope.ONE_KEY, StepUse.LAST
    keeps_batches = True

    def __init__(self, left: Source, right: Source, plan: JoinPlan, prefix: str = "") -> None:
        """The names of its tables begin with `prefix`."""
        super().__init__(left, right)
        self.plan, self.prefix, self._effort = plan, prefix, Effort()

    def operator(self, context: Context) -> JoinOperator:
        watermarks = [watermark for watermark, _ in context.reached]
        return JoinOperator(self.plan, watermarks, self.prefix, self._effort, has_limit=context.has_limit)

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        watermarks = [watermark for watermark, _ in reached]
        if not self.plan.can_match(watermarks):
            return NO_STEPS
        return step_to(min(self.plan.complete_to(*map(self.plan.in_ticks, (LEFT, RIGHT), watermarks)), hold), UNSET)

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        schemas: dict[str, pa.Schema] = dict(zip(SIDES, map(saved_schema, self.plan.stored), strict=True))
        schemas |= {name: self.edge(side).schema for side, name in enumerate(PENDING)}
        return {
            self.prefix + name: StateTable(each, set(each.names) - {"time", "matched"})
            for name, each in schemas.items()
        }

    def keys_of(self, table: str, rows: pa.RecordBatch) -> _core.Batch:
        table = table.removeprefix(self.prefix)
        keys = self.plan.key_arrays(rows) if table in SIDES else self.edge(side_of(table)).compared_keys(rows)
        return key_batch(keys, rows.num_rows)

    def measure(self, table: str, rows: pa.RecordBatch) -> Size:
        table = table.removeprefix(self.prefix)
        side, lowest = side_of(table), _core.extent(rows["time"])[0]
        if table in PENDING:
            hold = self.plan.in_ticks(side, lowest)
        else:
            hold = lowest if side == LEFT and self.plan.left_rows_hold_time_back else END
        return Size(0, 0, (0, rows.num_rows) if side == RIGHT else (rows.num_rows, 0), hold)

    def converted(self, table: str, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        name = table.removeprefix(self.prefix)
        side = side_of(name)
        if name in SIDES:
            return self.plan.readmitted(side, rows, earlier.plan)
        old, new, what = earlier.plan.sides[side], self.plan.sides[side], "the rows that the join holds"
        with converting(what):
            times = widened_times(rows["time"], old.plan, new.plan)
        stored = rows.drop_columns("time").rename_columns(old.projection.stored.names)
        columns = conform(stored, new.projection.stored, {}, what).columns
        rows = pa.RecordBatch.from_arrays([times, *columns], schema=self.tables[table].schema)
        self.plan.check_times(side, numbers_of(times, np.int64))
        self.keys_of(table, rows)  # It raises for a key that the join cannot hold.
        return rows

    def forecast(self) -> Forecast:
        """A row of a window join has an entry for each of its windows."""
        window = self.plan.window
        return Forecast(_ENTRY_BYTES * (length_of(window) // stride_of(window) if window and overlaps(window) else 1))

    def cause_of_size(self, size: Size) -> str:
        left, right = size.waiting or (0, 0)
        fuller = RIGHT if right > left else LEFT
        return (
            f"{left:,} left rows and {right:,} right rows. The {SIDES[fuller]} ones go as the {SIDES[1 - fuller]} "
            "watermark moves: try bounded(...), idle_after for silent partitions, a narrower match, or fewer columns "
            "in keep"
        )

    def is_worth_splitting(self, size: Size, rows: int, threads: int) -> bool:
        """Shards add about half to the cost of a join that holds few rows and finds about one pair for each."""
        is_heavy = 2 * sum(size.waiting) >= SPLIT_AT_ROWS or self._effort.pairs > 2 * rows
        return rows >= SPLIT_AT_ROWS and (is_heavy or threads >= _SPARE_THREADS)
