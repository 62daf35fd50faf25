"""The branches that a log's rows take, up to the steps that judge which of them are late.

They form a tree for each log. A batch goes through the whole tree at once, so that each row gets one fate.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import take_rows
from engine._graph.contract import Message, late_among
from engine._graph.edge import steps_among
from engine._graph.row_type import RowType
from engine._kernels.base.columns import Column
from engine._kernels.joins.matchers import find_late
from engine._kernels.stages.dedupe import Verdict
from engine._operators.dedupe import identities_of
from engine._operators.dedupe_memory import DedupeRules
from engine._operators.entries import PreparedEntry
from engine._operators.row_steps import RowStep
from engine._operators.windows_node import WindowsNode
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.steps import POSITION, WATERMARK, Steps
from engine._spec.options import STAGE_TIME
from engine._spec.windows import Session, Sliding, overlaps


class Fate(IntEnum):
    """What a branch has done with a row. Of several fates, the highest counts."""

    FILTERED = 0
    DUPLICATE = 1
    UNASSIGNED = 2
    ACCEPTED = 3
    PARTLY_LATE = 4
    LATE = 5


Fates: TypeAlias = NDArray[np.uint8]
Visit: TypeAlias = Generator[Message[pa.Table], None, Fates]
"""Yields the messages for the outlets, and returns the fate of each row."""
Holders: TypeAlias = Mapping["Branch", Any]
"""The state of each branch that keeps any."""


class Rows(NamedTuple):
    """A batch, with the steps among its rows. One with no rows may have any columns."""

    batch: pa.RecordBatch
    steps: Steps
    before: int
    """The watermark before the first step."""

    @property
    def times(self) -> Int64s:
        return numbers_of(self.batch[STAGE_TIME], np.int64)

    def late(self, deadlines: Int64s) -> Int64s:
        """Return the positions of the rows that have met a watermark above their deadline."""
        return find_late(deadlines, self.steps, self.before)[0]

    def only(self, positions: Int64s) -> "Rows":
        if len(positions) == len(self.batch):
            return self
        return Rows(take_rows(self.batch, int64_array(positions)), steps_among(positions, self.steps), self.before)

    def up_to(self, position: int) -> tuple["Rows", "Rows"]:
        """Return the same batch twice: with the steps that the row at this position has met, and with the others."""
        met = int(np.searchsorted(self.steps[:, POSITION], position, "right"))
        after = int(self.steps[met - 1, WATERMARK]) if met else self.before
        return self._replace(steps=self.steps[:met]), Rows(self.batch, self.steps[met:], after)


class Deadlines(NamedTuple):
    """For each row, the highest watermark under which the next steps that keep state take it."""

    possible: Int64s
    certain: Int64s
    """These are lower where a row is late unless it can join a session that is open."""


class Branch(ABC):
    following: Sequence["Branch"] = ()

    @abstractmethod
    def visit(self, rows: Rows, holders: Holders) -> Visit: ...

    def deadlines(self, times: Int64s) -> Deadlines | None:
        """Return the strictest deadlines of this branch, or None if nothing in it judges rows."""
        found = [each for branch in self.following if (each := branch.deadlines(times)) is not None]
        if len(found) < 2:
            return found[0] if found else None
        return Deadlines(*(np.minimum.reduce(each) for each in zip(*found, strict=True)))

    @property
    def lateness(self) -> int:
        """The longest allowed lateness of the windows that judge its rows, in the flow's ticks."""
        return max((branch.lateness for branch in self.following), default=0)

    def walk(self) -> Iterator["Branch"]:
        yield self
        for branch in self.following:
            yield from branch.walk()


def _all(rows: Rows, fate: Fate) -> Fates:
    return np.full(len(rows.batch), fate, np.uint8)


def _later(times: Int64s, ticks: int) -> Int64s:
    return np.minimum(times, END - max(ticks, 0)) + ticks


class Fan(Branch):
    """Gives the same rows to each of the branches that follow it."""

    def __init__(self) -> None:
        self.following: list[Branch] = []

    def visit(self, rows: Rows, holders: Holders) -> Visit:
        fates = _all(rows, Fate.FILTERED)
        for branch in self.following:
            fates = np.maximum(fates, (yield from branch.visit(rows, holders)))
        return fates


class Applying(Branch):
    def __init__(self, step: RowStep, following: Branch) -> None:
        self._step, self.following = step, [following]

    def visit(self, rows: Rows, holders: Holders) -> Visit:
        if not len(rows.batch):
            return (yield from self.following[0].visit(rows, holders))
        fates = _all(rows, Fate.FILTERED)
        for batch, origins, is_last in self._step.pieces(rows.batch):
            if origins is None:
                return (yield from self.following[0].visit(rows._replace(batch=batch), holders))
            own, rows = (rows, rows) if is_last else rows.up_to(int(origins[-1]))
            made = Rows(batch, steps_among(origins, own.steps), own.before)
            np.maximum.at(fates, origins, (yield from self.following[0].visit(made, holders)))
        return fates


class Deduping(Branch):
    """Drops duplicates, and remembers the other rows unless they are late. Its holder is a `DedupeMemory`."""

    def __init__(self, plan: Plan, table: str, following: Branch) -> None:
        self._plan, self.table, self.following = plan, table, [following]

    @property
    def rules(self) -> DedupeRules:
        """A row is remembered for as long as any window could still take a copy of it."""
        return DedupeRules(self._plan, knows_windows=False, lateness=self.lateness)

    def _own_deadlines(self, times: Int64s) -> Deadlines:
        deadlines = _later(times, self._plan.timing.dedupe_span() - 1)
        return Deadlines(deadlines, deadlines)

    def deadlines(self, times: Int64s) -> Deadlines:
        return super().deadlines(times) or self._own_deadlines(times)

    def visit(self, rows: Rows, holders: Holders) -> Visit:
        memory = holders[self]
        if len(rows.batch):
            fates = yield from self._sifted(rows, holders)
        else:
            fates = yield from self.following[0].visit(rows, holders)
        if len(rows.steps):
            memory.advance(int(rows.steps[-1, WATERMARK]))
        return fates

    def _sifted(self, rows: Rows, holders: Holders) -> Visit:
        memory, times, count = holders[self], rows.times, len(rows.batch)
        later = super().deadlines(times)
        deadlines, verdicts = later or self._own_deadlines(times), np.zeros(count, np.uint8)
        if deadlines.certain is not deadlines.possible:
            verdicts[rows.late(deadlines.certain)] = Verdict.IN_DOUBT
        verdicts[rows.late(deadlines.possible)] = Verdict.LATE
        columns, ticks = identities_of(self._plan, rows.batch), Column(int64_array(times))
        memory.recall(columns, count)
        kernel, fates, done = memory.kernel, _all(rows, Fate.DUPLICATE), 0
        while done < count:
            # The kernel stops before a row that may repeat one in doubt, until the sessions have judged that one.
            found, done = kernel.sift(columns, ticks, None, None, rows.steps, done, None, verdicts)
            kept = found.astype(np.int64)
            if later is None:
                fates[kept[verdicts[kept] == Verdict.LATE]] = Fate.LATE
                kept = kept[verdicts[kept] != Verdict.LATE]
            own, rows = (rows, rows) if done == count else rows.up_to(done - 1)
            fates[kept] = yield from self.following[0].visit(own.only(kept), holders)
            if kernel.in_doubt:
                kernel.settle(columns, ticks, kept[(fates[kept] == Fate.LATE) & (verdicts[kept] == Verdict.IN_DOUBT)])
        return fates


class Exit(Branch):
    """Passes every row to an outlet of the front."""

    places_steps = False
    """Whether the outlet gets each step in its place among the rows, and not only the last ones after them."""

    def __init__(self, outlet: int, rows: RowType) -> None:
        self.outlet, self.schema, self.tick, self._type = outlet, rows.schema, rows.tick, rows

    def conformed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return self._type.conformed(batch)

    def _judged(self, rows: Rows) -> Fates:
        return _all(rows, Fate.ACCEPTED)

    def visit(self, rows: Rows, holders: Holders) -> Visit:
        fates = self._judged(rows) if len(rows.batch) else _all(rows, Fate.ACCEPTED)
        if len(fates) and not (is_taken := (fates == Fate.ACCEPTED) | (fates == Fate.PARTLY_LATE)).all():
            rows = rows.only(np.flatnonzero(is_taken))
        if len(rows.batch) or len(rows.steps):
            table = pa.Table.from_batches([rows.batch]) if len(rows.batch) else None
            # The step before the end of the input matters to `fill`.
            yield Message(table, rows.steps if self.places_steps else rows.steps[-2:], False, self.outlet)
        return fates


class ExitByTime(Exit):
    """Takes a row as late if its time is before the watermark."""

    def deadlines(self, times: Int64s) -> Deadlines:
        return Deadlines(times, times)

    def _judged(self, rows: Rows) -> Fates:
        fates = _all(rows, Fate.ACCEPTED)
        fates[rows.late(rows.times)] = Fate.LATE
        return fates


class ExitToWindows(Exit):
    """Judges rows as the windows of a grid will, which takes no state."""

    places_steps = True

    def __init__(self, outlet: int, rows: RowType, plan: Plan) -> None:
        super().__init__(outlet, rows)
        window, self._timing = plan.job.window, plan.timing
        self._overlaps = overlaps(window)
        self._has_gaps = isinstance(window, Sliding) and window.slide.nanos > window.size.nanos

    @property
    def lateness(self) -> int:
        return self._timing.lateness

    def _first_ends(self, times: Int64s) -> Int64s:
        ends = np.empty_like(times)
        self._timing.grid().first_ends(times, ends, self._timing.edges(int64_array(times)))
        return ends

    def deadlines(self, times: Int64s) -> Deadlines:
        # The windows themselves report a time that they cannot count.
        times, ends = times.clip(self._timing.lowest, self._timing.highest), np.empty_like(times)
        self._timing.grid().last_ends(times, ends, self._timing.edges(int64_array(times)), self.lateness)
        deadlines = ends - 1
        return Deadlines(deadlines, deadlines)

    def _judged(self, rows: Rows) -> Fates:
        fates, times = _all(rows, Fate.ACCEPTED), rows.times.clip(self._timing.lowest, self._timing.highest)
        if self._has_gaps:
            fates[self._first_ends(times) <= times] = Fate.UNASSIGNED
        behind, watermarks = find_late(times, rows.steps, rows.before)
        if len(behind):
            if self._overlaps:
                fates[behind[_later(self._first_ends(times[behind]), self.lateness) <= watermarks]] = Fate.PARTLY_LATE
            fates[behind[self.deadlines(times[behind]).possible < watermarks]] = Fate.LATE
        return fates


class Sessions(Exit):
    """Runs the sessions, since only their state tells which rows are late. Its outlet gives their results.

    Its holder is the operator of `node`.
    """

    def __init__(self, outlet: int, entry: PreparedEntry, node: WindowsNode) -> None:
        super().__init__(outlet, entry.input)
        self._entry, self.node, self.tick, self.schema = entry, node, entry.tick, entry.plan.outputs.of_calls
        self._ticks_in_one = entry.input.tick // entry.tick

    def conformed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch

    @property
    def lateness(self) -> int:
        return self._entry.plan.timing.lateness // self._ticks_in_one

    def deadlines(self, times: Int64s) -> Deadlines:
        window = self._entry.plan.job.window
        assert isinstance(window, Session)
        least_gap = 1 if window.within is not None else self._entry.plan.timing.span(window.gap, 1)
        return Deadlines(np.full_like(times, END), _later(times, least_gap // self._ticks_in_one + self.lateness - 1))

    def visit(self, rows: Rows, holders: Holders) -> Visit:
        windows, fates = holders[self], _all(rows, Fate.ACCEPTED)
        parts: Any = [(0, None, self._entry.own_steps(rows.steps))]
        for first, keyed, steps in self._entry.in_batches(rows.batch, rows.steps) if len(rows.batch) else parts:
            for message in windows.process(0, Message(keyed, steps)):
                yield Message(message.rows, message.steps, False, self.outlet)
            if (late := late_among(windows.take_losses())) is not None:
                fates[first + late.positions] = Fate.LATE
        return fates
