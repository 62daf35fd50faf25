"""A flow as a query: how its logs are read, its graph, and the shape of its results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa

from engine._arrow.arrays import int64_array
from engine._arrow.rows import take_rows
from engine._errors import InputError
from engine._graph.graph import Graph
from engine._graph.query import OutputShape, Query, SetAside
from engine._lowering.flow.demands import FlowDemands
from engine._lowering.flow.description import describe_flow
from engine._lowering.flow.lowering import FlowAsGraph, Lowering
from engine._lowering.flow.reading import Start, Way, reading_job, with_lookups_read
from engine._lowering.job import ending_in_changelog, shape_of_windows
from engine._lowering.join import BATCH_ROWS_OF_SEVERAL_LOGS, lead_of
from engine._run.counts import Size
from engine._run.flow_results import FlowResult, FlowStats, LogResult, all_together, flow_stats
from engine._run.log_state import LogState, naming_log
from engine._run.prepare import Prepared
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._spec import flow_steps as steps
from engine._spec.combinations import EMIT_COLUMNS
from engine._spec.flow_graph import FlowGraph
from engine._spec.matches import reach_of
from engine._spec.options import describe


class FlowQuery(Query[FlowResult, FlowStats]):
    output_name = "rows"

    def __init__(self, flow: FlowGraph) -> None:
        flow.check_complete()
        self.start, self._demands = Start.of(flow), FlowDemands(flow)
        jobs = [reading_job(flow, at, self.start, self._demands) for at in flow.logs]
        self.flow, self.jobs = with_lookups_read(flow, jobs, self._demands)
        self.log_names = [log.name for log in flow.logs.values()]
        self.has_job_windows = self.start.way is Way.AS_A_JOB
        self.batch_rows = BATCH_ROWS_OF_SEVERAL_LOGS if len(jobs) > 1 else None
        first = flow[self.start.step] if self.start.way is Way.DIRECTLY else None
        self._match = first.match if isinstance(first, steps.JoinStep) else None

    @property
    def calls_function_after_inlet(self) -> bool:
        """Whether a user's function may fail when some state has changed already."""
        flow = self.flow
        calling = (at for at, (step, _) in enumerate(flow.placed) if isinstance(step, steps.Columns) and step.functions)
        return any(not _is_at_inlet(flow, at) for at in calling)

    def describe(self) -> dict[str, str]:
        return describe_flow(self.flow, self.start.step if self.has_job_windows else None)

    def saved_job(self, log: int, saved: Mapping[str, str], learned: Any) -> Mapping[str, str]:
        """Only a window that has been read as a job all along is the log's own to check and to upgrade."""
        if self.has_job_windows and learned["is_job"]:
            return saved
        own = {name: text for name, text in saved.items() if name in steps.LOG_OPTION_NAMES}
        return describe(self.jobs[log]) | own

    def lower(self, logs: Sequence[LogState], earlier: Graph | None = None, learned: Any = None) -> Graph:
        assert earlier is None or isinstance(earlier, FlowAsGraph)
        return Lowering(self.flow, self.start, self._demands, logs, earlier, learned, {}).graph()

    def with_text_settled(self, graph: Graph, logs: Sequence[LogState], log: int, prepared: Prepared) -> Graph:
        assert isinstance(graph, FlowAsGraph)
        if log not in graph.awaits_text or prepared.rows is None or not len(prepared.times.events):
            return graph
        passed = None if prepared.validation is None else prepared.validation.passed
        rows = prepared.rows if passed is None else take_rows(prepared.rows, int64_array(passed))
        if not any(each.is_shown_by(rows) for each in graph.learning.awaited if each.from_log.log == log):
            return graph
        return Lowering(self.flow, self.start, self._demands, logs, graph, None, {log: rows}).graph()

    def portable(self, graph: Graph) -> Self:
        return self

    def log_phrase(self, log: int) -> str:
        return f"In the log {self.log_names[log]!r}"

    @contextmanager
    def naming(self, log: int) -> Iterator[None]:
        """A source knows which columns it has, and only the flow knows which step asks for one that it lacks."""
        try:
            yield
        except InputError as error:
            named = (at for at in self._steps_after(log) if self._is_about(at, str(error)))
            if not str(error).startswith("In step "):
                step = next((f", for {self.flow.name(at)}" for at in named), "")
                with naming_log(log, self.log_phrase(log) + step):
                    raise
            raise
        except Exception:
            with naming_log(log, self.log_phrase(log)):
                raise

    def _steps_after(self, log: int) -> Iterator[int]:
        position = list(self.flow.logs)[log]
        return (at for at in range(position + 1, len(self.flow)) if position in self.flow.upstream(at))

    def _is_about(self, at: int, message: str) -> bool:
        step, asked = self.flow[at], self._demands.own[at]
        names = {*asked["required"], *asked["read"], *(step.right_key if isinstance(step, steps.JoinStep) else ())}
        return any(f"column {name!r}" in message for name in names)

    def stats(self, logs: Sequence[LogState], size: Size, emitted: int) -> FlowStats:
        return flow_stats(dict(zip(self.log_names, logs, strict=True)), size, emitted)

    def stats_by_log(self, stats: FlowStats) -> Sequence[Stats]:
        return list(stats.logs.values())

    def result(self, graph: Graph, rows: pa.Table | None, set_aside: SetAside | None, stats: FlowStats) -> FlowResult:
        tables = [(plan.no_late, plan.no_rejected) for plan in graph.plans]
        if set_aside is not None:
            tables[set_aside.log] = set_aside.late, set_aside.rejected
        logs = {name: LogResult(*own, stats.logs[name]) for name, own in zip(self.log_names, tables, strict=True)}
        return FlowResult(graph.no_results() if rows is None else rows, logs, stats)

    def concatenated(self, results: Sequence[FlowResult]) -> FlowResult:
        return all_together(results)

    def memory_advice(self, resources: Resources) -> str:
        return (
            "Give every log a watermark that moves, bound rolling and sequence with forget_after and within, and "
            "select fewer columns. Results that are held take memory too: write (--out) lets go of them."
        )

    def lead(self, log: int) -> int:
        return 0 if self._match is None else lead_of(self._match, log)

    def reach(self, log: int) -> int | None:
        return None if self._match is None else reach_of(self._match, is_left=log == 0)

    def output_shape(self) -> OutputShape:
        flow = self.flow
        updates = any(isinstance(step, steps.Windows) and step.stages[-1].emit != "final" for step, _ in flow.placed)
        at = flow.last_with_state(len(flow) - 1)
        if not isinstance(windows := flow[at], steps.Windows):
            return OutputShape(updates)
        shape, later = shape_of_windows(windows.stages[-1], self._as_changelog), range(at + 1, len(flow))
        if not all(_keeps(flow[each], shape.key) for each in later):
            return OutputShape(updates)
        # A withdrawal must fare in every later step as the row that it withdraws did.
        read = set[str]().union(*(self._demands.own[each]["read"] for each in later))
        sees_firings = any(name in EMIT_COLUMNS["changelog"] or name.startswith("\0") for name in read)
        return shape._replace(as_changelog=None) if sees_firings else shape

    def _as_changelog(self) -> "FlowQuery":
        flow = self.flow
        windows = flow[at := flow.last_with_state(len(flow) - 1)]
        assert isinstance(windows, steps.Windows)
        first, *later = windows.stages
        stage = first.replace(then=ending_in_changelog(later)) if later else first.replace(emit="changelog")
        flow = flow.with_step(at, steps.Windows(stage))
        for each in range(at + 1, len(flow)):
            if isinstance(step := flow[each], steps.Select) and "_diff" not in step.names:
                flow = flow.with_step(each, replace(step, names=(*step.names, "_diff")))
        return FlowQuery(flow)


def _is_at_inlet(flow: FlowGraph, at: int) -> bool:
    while flow.inputs(at):
        if flow[at].keeps_state or isinstance(flow[at], steps.Explode) or len(flow.consumers[flow.inputs(at)[0]]) > 1:
            return False
        (at,) = flow.inputs(at)
    return True


def _keeps(step: steps.Step, key: Sequence[str]) -> bool:
    """Whether a step without state gives at most one row for each, with these columns as they were."""
    if isinstance(step, steps.Select):
        return set(key) <= set(step.names)
    if isinstance(step, steps.Columns):
        return set(step.names).isdisjoint([*key, "_diff"])
    return not isinstance(step, steps.Explode)
