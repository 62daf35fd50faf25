"""Takes the steps of a flow in order, and makes its graph."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import pyarrow as pa

from engine._arrow.layouts import plain_type
from engine._arrow.rows import empty_batch
from engine._arrow.types import INT64, logical_type, timestamp_type
from engine._errors import FloodmarkError, InputError, JobError, naming_step
from engine._graph.contract import Context, Message
from engine._graph.graph import Graph
from engine._graph.node import Node, Read, Source, StepUse
from engine._graph.row_type import FromLog, RowType
from engine._lowering.flow import merging, stateful, stateless
from engine._lowering.flow.demands import ORDER, FlowDemands, passed_on
from engine._lowering.flow.learning import Learning
from engine._lowering.flow.reading import Start, Way, finest_tick
from engine._lowering.flow.site import Site, narrowed
from engine._lowering.flow.wiring import AtLog, Stream, Wiring
from engine._lowering.job import window_stages
from engine._operators.branches import Exit
from engine._operators.row_steps import Conforming, RowStepsNode
from engine._operators.union import Union, UnionNode
from engine._operators.window_rows import WindowRows
from engine._plan.demands import ANY_COLUMN
from engine._plan.lineage import entry_type
from engine._plan.needs import needs_of
from engine._plan.plan import Plan
from engine._plan.timing import finest
from engine._run.log_state import LogState
from engine._spec import flow_steps as steps
from engine._spec.flow_graph import FlowGraph
from engine._spec.quantities import NANOS
from engine._spec.windows import Window, length_of

_CHOICES = re.compile(r"(has no column .*?\.) (Choose from .*\.|There are none\.)")


class FlowAsGraph(Graph):
    """A flow's graph, with what its steps have learned."""

    def __init__(
        self, last: Node, plans: Sequence[Plan], schema: pa.Schema, learning: Learning, wiring: Wiring, way: Way
    ) -> None:
        no_results = pa.Table.from_batches([], schema)
        super().__init__(last, plans, lambda: no_results)
        self.learning, self.unit, self.window_plans, self._way = learning, wiring.unit, wiring.window_plans, way
        self.awaits_text = {each.from_log.log for each in learning.awaited}

    @property
    def learned(self) -> Any:
        return self.learning.to_json() | {"unit": self.unit, "is_job": self._way is Way.AS_A_JOB}


class _Unplanned(UnionNode):
    """Stands in for a step that cannot be planned while a log has shown no types. Its error comes with a first row."""

    def __init__(self, error: FloodmarkError, *inputs: Source) -> None:
        super().__init__(*inputs)
        self.error = error

    def operator(self, context: Context) -> Union:
        error = self.error

        class Failing(Union):
            def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[pa.Table]]:
                if message.rows is not None:
                    raise InputError(f"{error} One of its logs has had no rows, and so has no types.")
                return super().process(port, message)

        return Failing(self, context.reached)


class Lowering:
    """Makes one graph. `earlier` and `saved` are as in `Query.lower`.

    `samples` has computed rows, by the number of their log, to learn from in place of that log's first rows.
    """

    def __init__(
        self,
        flow: FlowGraph,
        start: Start,
        demands: FlowDemands,
        logs: Sequence[LogState],
        earlier: FlowAsGraph | None,
        saved: Mapping[str, Any] | None,
        samples: Mapping[int, pa.RecordBatch],
    ) -> None:
        self._flow, self._demands, self._logs, self._samples = flow, demands, logs, samples
        # A step that cannot be planned yet needs the front to stand in for it.
        self.start = (
            Start(Way.BY_THE_FRONT) if start.way is Way.DIRECTLY and len(logs) == 1 and not logs[0].is_typed else start
        )
        self.learning = Learning(None if earlier is None else earlier.learning, saved)
        # Saved state can be converted only to finer ticks.
        units = [log.plan.timing.unit for log in logs if log.is_typed]
        units += [] if earlier is None else [earlier.unit]
        units += [] if saved is None else [saved["unit"]]
        unit = finest([*units, next(name for name, nanos in NANOS.items() if nanos == finest_tick(flow))])
        stages = (stage for step, _ in flow.placed if isinstance(step, steps.Windows) for stage in step.stages)
        self.wiring = Wiring(unit, StepUse.AT_ROWS if all(each.emit == "final" for each in stages) else StepUse.EVERY)
        self._numbers = {at: number for number, at in enumerate(flow.logs)}

    def graph(self) -> FlowAsGraph:
        flow, streams = self._flow, dict[int, Stream]()
        for at in range(len(flow)):
            if at in flow.logs:
                stream = self._log(at)
            elif self.start.way is Way.AS_A_JOB and at <= self.start.step:
                stream = self._job(at, streams[0])
            else:
                stream = self._step(at, [streams[each] for each in flow.inputs(at)])
            streams[at] = self.wiring.connected(stream) if len(flow.consumers[at]) > 1 else stream
        rows, last = stream.rows.without_hidden(), stream.origin
        if stream.steps or rows.schema != stream.rows.schema or not isinstance(last, Node):
            last = RowStepsNode(self.wiring.source(stream, Exit), [Conforming("the result", rows)])
        return FlowAsGraph(
            last, [log.plan for log in self._logs], rows.schema, self.learning, self.wiring, self.start.way
        )

    def _logs_of(self, at: int) -> list[int]:
        return [self._numbers[each] for each in self._flow.upstream(at) if each in self._numbers]

    def _site(self, at: int, part: str = "") -> Site:
        flow, is_settled = self._flow, all(_is_settled(self._logs[each]) for each in self._logs_of(at))
        text = flow.state_names.get(at) or str(flow[at])
        planner = self.learning.planner(text + part, is_settled=is_settled)
        return Site(flow.name(at), text, self._demands.after[at], self.wiring, self.learning, planner)

    def _log(self, at: int) -> Stream:
        number, asked = self._numbers[at], self._demands.after[at]
        log = self._logs[number]
        plan, settled = log.plan, [each for each in self._logs if _is_settled(each)]
        zone = (plan if _is_settled(log) else settled[0].plan).timing.zone if settled else "UTC"
        computed = plan.rules.computed(empty_batch(plan.schema)).batch.schema
        names = dict.fromkeys([*plan.schema.names, *plan.job.columns, *plan.rules.looked_up])
        if not log.is_typed:  # A blank plan has a null column even for a name that may turn out to be another log's.
            names = dict.fromkeys(needs_of(log.job).required)
        present = [name for name in names if computed.get_field_index(name) >= 0]
        columns = pa.schema([(name, plain_type(logical_type(computed.field(name).type))) for name in present])
        typed = {*present, *plan.spelling.types, *asked["read"]}

        @cache
        def sample() -> pa.RecordBatch | None:
            if number in self._samples:
                return self._samples[number]
            with suppress(InputError):  # The row at fault reports the error in its turn.
                return None if plan.sample is None else plan.rules.kept_rows(plan.sample)
            return None

        rows = RowType(
            columns,
            timestamp_type(plan.timing.unit if log.is_typed else self.wiring.unit, zone),
            order=pa.schema({f"{ORDER} of the log": INT64}),
            types={name: entry_type(name, plan.spelling, plan.timing.readers.values()) for name in typed},
            guessed=frozenset(plan.schema.names if plan.conventions.guesses_types else ()) - plan.job.columns.keys(),
            is_open=not log.is_typed,
            sample=(lambda: plan.sample) if self.start.way is Way.AS_A_JOB else sample,
            from_log=FromLog(number, sample, lambda batch: [batch]),
        )
        rows = narrowed(rows, asked)
        return Stream(rows, AtLog(number, rows, _is_settled(log)))

    def _job(self, at: int, log: Stream) -> Stream:
        """Return the rows after a step that is part of the job which reads the log."""
        if at < self.start.step:
            return log
        plan = self._logs[0].plan
        return stateful.window_results(window_stages(Read(0, WindowRows(plan)), [plan]), plan, log.rows, self._site(at))

    def _step(self, at: int, inputs: Sequence[Stream]) -> Stream:
        flow, site = self._flow, self._site(at)
        if flow[at].keeps_state and self.start.way is Way.BY_THE_FRONT:
            inputs = [self.wiring.connected(each) if isinstance(each.origin, AtLog) else each for each in inputs]
        try:
            with naming_step(site.name):
                return self._fitted(at, inputs, site)
        except (InputError, JobError) as error:
            if all(self._logs[each].is_typed for each in self._logs_of(at)) or at == self.start.step:
                if len(self._logs_of(at)) > 1 and ANY_COLUMN not in self._demands.before[at][0]["wanted"]:
                    # Each log has been asked only for the columns that are named, so the others are not known here.
                    error.args = (_CHOICES.sub(r"\1", str(error)),)
                raise
            rows = replace(inputs[0].rows, columns=pa.schema([]), is_open=True, from_log=None)
            if not flow.is_judged[at]:  # No row comes before the log has types, and the flow is then planned again.
                return replace(inputs[0], rows=rows)
            sources = (RowStepsNode(self.wiring.source(each), ()) for each in inputs)
            return Stream(replace(self.wiring.in_flow_ticks(rows), has_time=True), _Unplanned(error, *sources))

    def _fitted(self, at: int, inputs: Sequence[Stream], site: Site) -> Stream:
        flow, step, before = self._flow, self._flow[at], self._demands.before[at]
        inputs = [site.with_nulls(each, asked["required"]) for each, asked in zip(inputs, before, strict=True)]
        if step.keeps_state:
            inputs = [site.narrowed(each, asked) for each, asked in zip(inputs, before, strict=True)]
        if step.keeps_state and not isinstance(step, steps.Sort | steps.Dedupe):
            inputs = [self._with_text_typed(at, port, each) for port, each in enumerate(inputs)]
        match step:
            case steps.JoinStep():
                return merging.join(step, inputs, site, [flow.is_judged[each] for each in flow.inputs(at)])
            case steps.Union():
                return merging.union(step, inputs, site)
            case steps.SequenceStep():
                return stateful.sequence(step, inputs[0], site, self._logs_of(at))
            case steps.Dedupe():
                return stateful.dedupe(step, inputs[0], site, self._longest_window_after(at))
        return _OF_ONE_INPUT[type(step)](step, inputs[0], site)  # type: ignore[no-any-return]

    def _with_text_typed(self, at: int, port: int, stream: Stream) -> Stream:
        """Settle the text that passes through a step to later ones, which cannot see its values ahead of time."""
        step, asked = self._flow[at], self._demands.before[at][port]
        later = asked if isinstance(step, steps.JoinStep) else passed_on(step, port, self._demands.after[at])
        return stateless.with_text_typed(stream, later["typed"], asked, self._site(at, f" input {port}"))

    def _longest_window_after(self, at: int) -> Window | None:
        step = self._flow[at]
        if isinstance(step, steps.Dedupe) and step.within is not None:
            return None
        following = map(self._flow.__getitem__, self._flow.next_with_state(at))
        return max((each.stage.window for each in following if isinstance(each, steps.Windows)), key=length_of)


_OF_ONE_INPUT: Mapping[type[steps.Step], Any] = {
    steps.Where: stateless.where,
    steps.Columns: stateless.columns,
    steps.Select: stateless.select,
    steps.Explode: stateless.explode,
    steps.Lookups: stateless.lookup,
    steps.Sort: stateful.sort,
    steps.RollingStep: stateful.rolling,
    steps.Windows: stateful.window,
}


def _is_settled(log: LogState) -> bool:
    """Whether the log has shown its types, and the zone of its times."""
    return log.is_typed and log.plan.timing.readers["time"].decided
