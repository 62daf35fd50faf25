"""Says which log and which step of a flow its output waits for."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from engine._api.explain import Explanation, explain, first_to_end, first_window_holding, length, moment, obstacle
from engine._arrow.types import timestamp_type
from engine._errors import JobError
from engine._exec.executor import Executor
from engine._graph.ticks import moment_in_ticks
from engine._lowering.flow.lowering import FlowAsGraph
from engine._lowering.flow.query import FlowQuery
from engine._lowering.flow.stateful import table_prefix
from engine._operators.join_node import JoinNode
from engine._operators.windows_node import WindowsNode
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET, Timing
from engine._run.log_state import LogState
from engine._spec import flow_steps as steps
from engine._spec.options import STAGE_TIME
from engine._spec.quantities import Instant
from engine._spec.watermarks import Never
from engine._spec.windows import Session


def explain_flow(executor: Executor[Any, Any], time: Instant | None) -> Explanation:
    query, logs = executor.query, executor.logs
    assert isinstance(query, FlowQuery)
    if all(log.time.watermark == END for log in logs):
        return Explanation(message="The input has ended, and every row has been given.", fired=True)
    flow, last = query.flow, query.flow.last_with_state(len(query.flow) - 1)
    if query.has_job_windows and last == query.start.step:
        found = explain(executor, time, logs[0].job, logs[0].time.watermark)
        if found.fired or found.needs is None:
            return found
        return _naming(found, query.log_names[0], flow.name(last))
    for at, log in zip(flow.logs, logs, strict=True):
        if not (log.is_typed and log.plan.timing.readers["time"].decided) and log.time.watermark != END:
            found = Explanation(message="It has sent no row with a time.")
            return _naming(found, flow.logs[at].name, flow.name(_waiting_step(query, at)))
    if not flow.is_judged[-1]:
        return Explanation(message="No step of this flow waits for the watermark.", fired=True)
    return _Wait(executor, query).explanation(time)


def _naming(found: Explanation, log: str, step: str) -> Explanation:
    message = f"The log {log!r} holds the output back at {step}. {found.message}"
    return replace(found, message=message, log=log, step=step)


def _waiting_step(query: FlowQuery, log: int) -> int:
    """Return the first step at which a log meets another, or else the first that holds its rows."""
    flow = query.flow
    later = [at for at in range(log, len(flow)) if log in flow.upstream(at)]
    meeting = [at for at in later if len(flow.logs.keys() & set(flow.upstream(at))) > 1]
    return next(iter(meeting or [at for at in later if flow[at].judges_rows]), later[-1])


class _Wait:
    """Works out how the watermark of the output follows from those of the logs. Times are in the flow's ticks."""

    def __init__(self, executor: Executor[Any, Any], query: FlowQuery) -> None:
        assert isinstance(executor.graph, FlowAsGraph)
        self._executor, self._query, self._flow, self._graph = executor, query, query.flow, executor.graph
        self._logs: Mapping[int, LogState] = dict(zip(self._flow.logs, executor.logs, strict=True))
        zone = next(log.plan.timing.zone for log in executor.logs if log.is_typed)
        clock = steps.row_stage(time_zone=executor.logs[0].job.time_zone if zone else None)
        self._timing: Timing = Plan(clock, pa.schema({STAGE_TIME: timestamp_type(self._graph.unit, zone)})).timing
        self._marks = {at: self._own(log.time.watermark, log.plan.timing) for at, log in self._logs.items()}

    def _own(self, time: int, timing: Timing) -> int:
        return moment_in_ticks((time, UNSET), timing.tick, self._timing.tick)[0]

    def _after(self, at: int, inputs: Sequence[int]) -> int:
        step, watermark, timing = self._flow[at], min(inputs), self._timing
        if watermark in (UNSET, END):
            return watermark
        if isinstance(step, steps.JoinStep):
            node = self._graph.owners[f"{self._flow.state_names[at]} left"]
            assert isinstance(node, JoinNode)
            own = (moment_in_ticks((each, UNSET), timing.tick, node.plan.timing.tick)[0] for each in inputs)
            return self._own(node.plan.complete_to(*own), node.plan.timing)
        if isinstance(step, steps.SequenceStep):
            return watermark - timing.span(step.spec.within)
        if isinstance(step, steps.Windows) and step.stage.emit == "final":
            is_first = not self._flow.is_judged[self._flow.inputs(at)[0]]
            return watermark - timing.span(step.stage.allowed_lateness if is_first else None)
        return watermark

    def _output(self, marks: Mapping[int, int]) -> int:
        """Return the time before which the output is whole, if the logs that have no mark here have ended."""
        found: list[int] = []
        for at in range(len(self._flow)):
            inputs = [found[each] for each in self._flow.inputs(at)]
            found.append(self._after(at, inputs) if inputs else marks.get(at, END))
        return found[-1]

    def _window(self, time: int | None) -> tuple[int, int] | None:
        """Return the bounds of the window to explain, if the flow ends in windows that are not folded into others."""
        at = self._flow.last_with_state(len(self._flow) - 1)
        if not isinstance(step := self._flow[at], steps.Windows) or len(step.stages) > 1:
            return None
        name = self._flow.state_names[at]
        if (plan := self._graph.window_plans.get(name)) is None:
            return None
        if time is None and isinstance(self._graph.owners[table := f"{table_prefix(name)}windows"], WindowsNode):
            bounds = first_to_end(windows.oldest_open() for windows in self._executor.operators(table))
        elif time is not None and not isinstance(step.stage.window, Session):
            bounds = first_window_holding(plan, time * self._timing.tick // plan.timing.tick)
        else:
            return None
        return None if bounds is None else (self._own(bounds[0], plan.timing), self._own(bounds[1], plan.timing))

    def explanation(self, instant: Instant | None) -> Explanation:
        timing, marks = self._timing, self._marks
        time = None if instant is None else timing.instant(instant)
        if time is not None and not UNSET < time < END - 1:
            raise JobError(f"{instant} lies outside the times that this flow can count. Give a time within the logs.")
        holder = min(marks, key=lambda at: self._output({at: marks[at]}))
        reached, window = self._output(marks), self._window(time)
        if window is not None:
            goal, subject = window[1], f"The window [{moment(timing, window[0])}, {moment(timing, window[1])})"
        elif time is not None:
            goal, subject = time + 1, f"A row at {moment(timing, time)}"
        else:
            others = self._output({at: mark for at, mark in marks.items() if at != holder})
            goal = others if reached < others < END else reached + 1
            subject = "The output" if reached == UNSET else f"The output is whole up to {moment(timing, reached)}, and"
        found = Explanation(
            message="",
            window_start=window and timing.datetime(window[0]),
            window_end=window and timing.datetime(window[1]),
            watermark=timing.datetime(marks[holder]),
        )
        if (stuck := self._open_attempt(goal)) is not None:
            return replace(found, message=f"The output waits at {stuck[1]}. {stuck[0]}", step=stuck[1])
        if reached >= goal:
            return replace(found, message=f"{subject} has been given, as every log is past it.", fired=True)
        return self._of_log(found, holder, goal, subject)

    def _open_attempt(self, goal: int) -> tuple[str, str] | None:
        """Return the cause and the step, if an attempt with no deadline keeps later steps waiting."""
        for at, name in self._flow.state_names.items():
            step = self._flow[at]
            if (
                isinstance(step, steps.SequenceStep)
                and step.spec.within is None
                and any(self._flow.next_with_state(at))
            ):
                backend = next(each for each in self._executor.pipeline.backends if name in each.segment.owners)
                if backend.size.hold < goal:
                    began = moment(self._timing, backend.size.hold)
                    return f"An attempt that began at {began} is still open. Set within.", self._flow.name(at)
        return None

    def _of_log(self, found: Explanation, at: int, goal: int, subject: str) -> Explanation:
        timing, log, watermark = self._timing, self._logs[at], self._marks[at]
        # No step makes a watermark higher than its input's by more than a duration, which fits in 63 bits.
        candidates = range(max(goal - (1 << 61), UNSET + 1), min(goal + (1 << 61), END))
        needs = candidates[
            min(bisect_left(candidates, goal, key=lambda mark: self._output({at: mark})), len(candidates) - 1)
        ]
        if isinstance(log.job.watermark, Never):
            state = f"{subject} waits for the end of the input, as the log's watermark is never(). Set one that moves."
        elif goal == UNSET + 1:
            state = "It has no watermark yet."
        else:
            has = "It has none yet."
            if watermark != UNSET:
                has = f"It is at {moment(timing, watermark)}, {length(timing, needs - watermark)} short."
            own = -(-needs * timing.tick // log.plan.timing.tick)
            state = f"{subject} needs that log's watermark to reach {moment(timing, needs)}. {has} {obstacle(log, own)}"
        found = replace(
            found, message=state, needs=timing.datetime(needs) if goal > UNSET + 1 else None, held_by=log.time.held_by()
        )
        return _naming(found, self._flow.logs[at].name, self._flow.name(_waiting_step(self._query, at)))
