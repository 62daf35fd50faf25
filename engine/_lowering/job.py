"""Lowers a job: one log, through its stages of windows."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import pyarrow as pa

from engine._graph.graph import Graph
from engine._graph.node import Node, Read, Source
from engine._graph.query import OutputShape, Query, SetAside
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
from engine._spec.combinations import BOUNDS
from engine._spec.options import Options, describe, stages_after
from engine._spec.windows import Calendar, Cumulative, Sliding, Tumbling, length_of, stride_of


def window_stages(source: Source, plans: Sequence[Plan], prefix: str = "") -> Node:
    """Add the nodes of the last plan's stage and of all later ones. Their tables' names begin with `prefix`."""
    plan, job, node = plans[-1], plans[-1].job, source
    if job.dedupe:
        node = DedupeNode(node, plan, f"{prefix}dedupe")
    last = after_windows(WindowsNode(node, plans, f"{prefix}windows"), plans, prefix)
    assert isinstance(last, Node)
    return last


def after_windows(node: Source, plans: Sequence[Plan], prefix: str) -> Source:
    """Add the nodes that take the last plan's windows from this source, and return the last of them, or the source."""
    plan, job = plans[-1], plans[-1].job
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


def shape_of_windows(stage: Options, as_changelog: Callable[[], Query[Any, Any]]) -> OutputShape:
    """Describe results that are the windows of this stage."""
    window = stage.window
    has_whole_micros = isinstance(window, Tumbling | Sliding | Cumulative | Calendar) and not any(
        nanos % 1000 for nanos in (length_of(window), stride_of(window), window.offset.nanos)
    )
    return OutputShape(stage.emit != "final", (*stage.key, *BOUNDS), as_changelog, BOUNDS if has_whole_micros else ())


def ending_in_changelog(stages: Sequence[Options]) -> Any:
    """Return the value of `then` for these stages, with a changelog from the last."""
    return [*stages[:-1], stages[-1].replace(emit="changelog")]


class JobQuery(Query[Result, Stats]):
    output_name, has_job_windows = "windows", True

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

    def concatenated(self, results: Sequence[Result]) -> Result:
        return join_results(results)

    def output_shape(self) -> OutputShape:
        job, later = self.jobs[0], stages_after(self.jobs[0])
        if later:
            return shape_of_windows(later[-1], lambda: JobQuery(job.replace(then=ending_in_changelog(later))))
        return shape_of_windows(job, lambda: JobQuery(job.replace(emit="changelog")))

    def memory_advice(self, resources: Resources) -> str:
        return memory_advice(self.jobs[0], resources)
