"""Connects the steps of a flow, wherever their rows are: at a log's inlet, in the front, or among later nodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import pyarrow as pa

from engine._graph.node import Outlet, Read, Source, StepUse
from engine._graph.row_type import FromLog, RowType
from engine._operators.branches import Applying, Branch, Exit, ExitByTime, Fan
from engine._operators.entries import CarriedEntry, Entry, EntryNode, LogInlet
from engine._operators.front import FrontNode, FrontRows, Tree
from engine._operators.row_steps import RowStep, RowStepsNode, through
from engine._plan.plan import Plan
from engine._sources.schemas import conform
from engine._spec.quantities import NANOS


class AtLog(NamedTuple):
    number: int
    rows: RowType
    is_settled: bool


class InFront(NamedTuple):
    log: int
    fan: Fan


@dataclass(frozen=True)
class Stream:
    """The rows after one step: where they come from, and the steps without state that are not yet connected there."""

    rows: RowType
    origin: AtLog | InFront | Source
    steps: tuple[RowStep, ...] = ()

    def then(self, step: RowStep) -> Self:
        return replace(self, rows=rows_after(step, self.rows), steps=(*self.steps, step))


def rows_after(step: RowStep, rows: RowType) -> RowType:
    """Return the type of what a step makes of these rows, with the way there from their log."""
    before = rows.from_log
    from_log = None if before is None else before._replace(rows=partial(_one_step_on, before, rows.schema, step))
    return replace(step.output, from_log=from_log)


def _one_step_on(before: FromLog, schema: pa.Schema, step: RowStep, rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    for batch in before.rows(rows):
        yield from through([step], conform(batch, schema, {}, "the first rows"))


class Wiring:
    def __init__(self, unit: str, step_use: StepUse) -> None:
        """`unit` is that of the flow's ticks, and `step_use` is what the front needs, if there is one."""
        self.unit, self.tick, self._front = unit, NANOS[unit], FrontNode(unit, step_use)
        self.window_plans: dict[str, Plan] = {}
        """The plan of each window step, by the name of its state."""

    def in_flow_ticks(self, rows: RowType) -> RowType:
        return replace(rows, time_type=pa.timestamp(self.unit, rows.time_type.tz))

    def connected(self, stream: Stream) -> Stream:
        """Connect a stream's steps, so that several others can follow them. A log's rows then go into the front."""
        origin = stream.origin
        if isinstance(origin, AtLog):
            read = self._read(stream, origin, CarriedEntry("the log", stream.rows, FrontRows(stream.rows)))
            self._front.add_tree(Tree(read, fan := Fan(), stream.rows.tick, origin.is_settled))
            return Stream(self.in_flow_ticks(stream.rows), InFront(origin.number, fan))
        if isinstance(origin, InFront):
            for step in stream.steps:
                origin.fan.following.append(Applying(step, fan := Fan()))
                origin = InFront(origin.log, fan)
            return Stream(stream.rows, origin)
        return Stream(stream.rows, RowStepsNode(origin, stream.steps) if stream.steps else origin)

    def _read(self, stream: Stream, log: AtLog, entry: Entry) -> Read:
        return Read(log.number, entry.edge, LogInlet(log.rows, stream.steps, entry, self.tick))

    def _in_front(self, stream: Stream) -> InFront:
        origin = self.connected(stream).origin
        assert isinstance(origin, InFront)
        return origin

    def branch(self, stream: Stream, make: Callable[[Fan], Branch]) -> Stream:
        """Add a branch to the front, and return the rows that it gives to its fan."""
        log, fan = self._in_front(stream)
        fan.following.append(make(following := Fan()))
        return Stream(stream.rows, InFront(log, following))

    def exit(self, stream: Stream, make: Callable[[int], Exit]) -> Outlet:
        """End a branch of the front. `make` is given the number of its outlet."""
        log, fan = self._in_front(stream)
        outlet = self._front.new_outlet(log)
        fan.following.append(make(outlet.number))
        return outlet

    def source(self, stream: Stream, exit: type[Exit] = ExitByTime) -> Source:
        """Return what a node can take a stream's tables from. `exit` judges those that are still in the front."""
        stream = self.connected(stream)
        if isinstance(stream.origin, AtLog | InFront):
            return self.exit(stream, lambda outlet: exit(outlet, stream.rows))
        return stream.origin

    def keyed(self, stream: Stream, entry: Entry) -> Source:
        """Return what a keyed node can take a stream's rows from. Rows of a log go there without the front."""
        if isinstance(stream.origin, AtLog):
            return self._read(stream, stream.origin, entry)
        return EntryNode(self.source(stream), entry)
