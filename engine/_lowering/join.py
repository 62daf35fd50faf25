"""Lowers a join: two logs, through the join and any stages of windows after it."""

from collections.abc import Sequence
from typing import Any, Self

import pyarrow as pa

from engine._graph.graph import Graph
from engine._graph.node import Node, Read
from engine._graph.query import OutputShape, Query, SetAside
from engine._join.plan import ORDER, JoinPlan
from engine._join.results import JoinResult, JoinStats, SideResult, SideStats, all_together
from engine._join.sides import JoinSide, reading_job
from engine._lowering.job import ending_in_changelog, shape_of_windows, window_stages
from engine._operators.events import JoinedAsEventsNode
from engine._operators.join_node import JoinNode
from engine._operators.key_by import CarriedRows, KeyBy
from engine._operators.side_rows import SideDedupeNode, SideRows
from engine._operators.sort import SortNode
from engine._plan.lookups import with_tables_read
from engine._plan.plan import Learned, Plan
from engine._plan.widening import widened_plan
from engine._run.counts import EMPTY, Size
from engine._run.log_state import LogState
from engine._run.resources import Resources
from engine._run.results import Stats, stats_of
from engine._spec.joins import LEFT, RIGHT, SIDES, JoinOptions, describe_join, job_after, stages_of
from engine._spec.matches import Interval, Match, reach_of
from engine._spec.options import STAGE_TIME, stages_after

BATCH_ROWS_OF_SEVERAL_LOGS = 1 << 16
"""A log is held for about a batch of another, so shorter batches keep less in memory and more in the caches."""


class JoinQuery(Query[JoinResult, JoinStats]):
    log_names = SIDES
    batch_rows = BATCH_ROWS_OF_SEVERAL_LOGS

    def __init__(self, join: JoinOptions) -> None:
        self.join, self.jobs = join, [reading_job(join, side) for side in (LEFT, RIGHT)]
        later = job_after(join)
        self.output_name = "joined" if later is None else "windows"
        self._later_job = None if later is None else with_tables_read(later)

    def describe(self) -> dict[str, str]:
        return describe_join(self.join)

    def lower(self, logs: Sequence[LogState], earlier: Graph | None = None, learned: Any = None) -> Graph:
        sides = [JoinSide(self.join, side, log.plan, log.is_typed) for side, log in enumerate(logs)]
        plan = JoinPlan(self.join, sides, self._later_job)
        if (fresh := plan.later) is not None and plan.is_settled:
            if learned is not None:
                plan.later = Plan(fresh.job, fresh.schema, learned=Learned.from_json(fresh.job, learned))
            elif earlier is not None and earlier.later is not None:
                plan.later = widened_plan(earlier.later, fresh.schema, None, given=fresh.conventions.text_types)
        node: Node = JoinNode(_side(plan, LEFT), _side(plan, RIGHT), plan)
        if plan.later is not None:
            if plan.is_ordered:
                keyed = KeyBy(node, CarriedRows(plan.schema_for_then, STAGE_TIME, plan.key_of_then))
                node = SortNode(keyed, ORDER, "waiting", owns_rows=True)
            node = window_stages(JoinedAsEventsNode(node, plan, "then clock"), [plan.later], "then ")
        no_results = plan.no_results
        return Graph(node, [log.plan for log in logs], lambda: no_results, plan.later if plan.is_settled else None)

    def portable(self, graph: Graph) -> Self:
        left, right = (
            getattr(self.join, name).replace(lookup=graph.plans[n].job.lookup) for n, name in enumerate(SIDES)
        )
        later = [] if self._later_job is None else [self._later_job, *stages_after(self._later_job)]
        stages: Any = [
            stage.replace(lookup=read.lookup) for stage, read in zip(stages_of(self.join), later, strict=True)
        ]
        return type(self)(self.join.replace(left=left, right=right, then=stages))

    def stats(self, logs: Sequence[LogState], size: Size, emitted: int) -> JoinStats:
        left, right = (
            stats_of(SideStats, log.counts, log.status, EMPTY, unmatched=log.counts.unmatched, waiting=waiting)
            for log, waiting in zip(logs, size.waiting or (0, 0), strict=True)
        )
        state_bytes = size.state_bytes + left.state_bytes + right.state_bytes
        return JoinStats(
            left=left, right=right, emitted=emitted, open_windows=size.open_windows, state_bytes=state_bytes
        )

    def stats_by_log(self, stats: JoinStats) -> Sequence[Stats]:
        return stats.left, stats.right

    def result(self, graph: Graph, rows: pa.Table | None, set_aside: SetAside | None, stats: JoinStats) -> JoinResult:
        tables = [(plan.no_late, plan.no_rejected) for plan in graph.plans]
        if set_aside is not None:
            tables[set_aside.log] = set_aside.late, set_aside.rejected
        left, right = SideResult(*tables[LEFT], stats.left), SideResult(*tables[RIGHT], stats.right)
        return JoinResult(self.output_name, graph.no_results() if rows is None else rows, left, right, stats)

    def concatenated(self, results: Sequence[JoinResult]) -> JoinResult:
        return all_together(results)

    def output_shape(self) -> OutputShape:
        if not (later := stages_of(self.join)):
            return OutputShape(updates=False)
        return shape_of_windows(later[-1], lambda: JoinQuery(self.join.replace(then=ending_in_changelog(later))))

    def memory_advice(self, resources: Resources) -> str:
        return (
            "Give both sides a watermark that moves, and keep fewer columns. Results that are held take memory too: "
            "write (--out) lets go of them."
        )

    def lead(self, log: int) -> int:
        return lead_of(self.join.match, log)

    def reach(self, log: int) -> int | None:
        return reach_of(self.join.match, is_left=log == LEFT)


def lead_of(match: Match, side: int) -> int:
    """Return `Query.lead` for one side of a join."""
    return min(max(0, match.low.nanos), match.high.nanos) if side == RIGHT and isinstance(match, Interval) else 0


def _side(plan: JoinPlan, side: int) -> Node | Read:
    read, own = Read(side, SideRows(plan, side)), plan.sides[side].plan
    return SideDedupeNode(read, own, f"{SIDES[side]} dedupe") if own.job.dedupe else read
