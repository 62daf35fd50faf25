"""Lowers a job: one log, through its stages of windows."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import pyarrow as pa

from engine._graph.graph import Graph
from engine._graph.node import Node, Read
from engine._graph.query import Query, SetAside
from engine._operators.dedupe import DedupeNode
from engine._operators.events import WindowsAsEventsNode
from engine._operators.fill import FillNode
from engine._operators.results import Contenders, Formulas, Having, Narrowing, Rank
from engine._operators.window_rows import WindowRows
from engine._operators.windows_node import WindowsNode
from engine._plan.plan import Plan
from engine._run.counts import Size
from engine._run.log_state import LogState
from engine._run.resources import Resources, memory_advice
from engine._run.results import Result, Stats, join_results, stats_of
from engine._spec.options import Options, describe


def window_stages(source: Node | Read, plans: Sequence[Plan], prefix: str = "") -> Node:
    """Add the nodes of the last plan's stage and of all later ones. Their tables' names begin with `prefix`."""
    plan, job, node = plans[-1], plans[-1].job, source
    if job.dedupe:
        node = DedupeNode(node, plan, f"{prefix}dedupe")
    node = WindowsNode(node, plans, f"{prefix}windows")
    if job.fill is not None:
        node = FillNode(node, plan, f"{prefix}fill")
    if plan.outputs.needs_formulas:
        node = Formulas(node, plan)
    if job.having is not None:
        node = Having(node, plan)
    if job.rank is not None:
        node = Rank(Contenders(node, plan) if job.fill is None else node, plan)
    if plan.next is not None:
        return window_stages(WindowsAsEventsNode(node, plan), [*plans, plan.next], f"{prefix}then ")
    return Narrowing(node, plan) if plan.narrows else node


def job_graph(plan: Plan) -> Graph:
    return Graph(window_stages(Read(0, WindowRows(plan)), [plan]), [plan], lambda: plan.no_windows)


class JobQuery(Query[Result, Stats]):
    output_name = "windows"

    def __init__(self, job: Options) -> None:
        self.jobs = [job]

    def describe(self) -> dict[str, str]:
        return describe(self.jobs[0])

    def lower(self, logs: Sequence[LogState], earlier: Graph | None = None, learned: Any = None) -> Graph:
        return job_graph(logs[0].plan)

    def portable(self, graph: Graph) -> Self:
        return type(self)(graph.plans[0].job)

    def stats(self, logs: Sequence[LogState], size: Size, emitted: int) -> Stats:
        return stats_of(Stats, logs[0].counts, logs[0].status, size, emitted=emitted)

    def stats_by_log(self, stats: Stats) -> Sequence[Stats]:
        return [stats]

    def result(self, graph: Graph, rows: pa.Table | None, set_aside: SetAside | None, stats: Stats) -> Result:
        (plan,) = graph.plans
        windows = graph.no_results() if rows is None else rows
        if set_aside is None:
            return Result(windows, plan.no_late, plan.no_rejected, stats)
        return Result(windows, set_aside.late, set_aside.rejected, stats)

    def tables_of(self, result: Result) -> Mapping[str, pa.Table]:
        return {"windows": result.windows, "late": result.late, "rejected": result.rejected}

    def concatenated(self, results: Sequence[Result]) -> Result:
        return join_results(results)

    def memory_advice(self, resources: Resources) -> str:
        return memory_advice(self.jobs[0], resources)
