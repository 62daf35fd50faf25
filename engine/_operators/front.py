"""The first operator of a flow whose logs branch or meet in several places. It gives each row of each log its fate."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._arrow.rows import bytes_of
from engine._arrow.types import timestamp_type
from engine._graph.contract import Context, KeyedRows, LateRows, Losses, Message, Operator
from engine._graph.node import Fork, Outlet, Read, StepUse
from engine._graph.row_type import RowType
from engine._graph.tables import StateTable, TableRows
from engine._graph.ticks import moment_in_ticks, steps_in_ticks, times_in_ticks
from engine._operators.branches import Branch, Deduping, Exit, Fan, Fate, Fates, Rows, Sessions
from engine._operators.dedupe_memory import CAUSE_OF_SIZE, DedupeMemory
from engine._operators.key_by import CarriedRows
from engine._plan.timing import END, UNSET
from engine._run.counts import EMPTY, Counts, Size
from engine._run.steps import NO_STEPS, POSITION, START, WATERMARK, Moment, Steps, moment_after, step_to
from engine._sources.schemas import conform
from engine._spec.options import STAGE_TIME
from engine._spec.quantities import NANOS

_STEPS = pa.schema({"position": pa.int64(), "watermark": pa.int64(), "clock": pa.int64()})
_NO_ROWS = pa.record_batch({})


class FrontRows(CarriedRows):
    """The edge from a log into the front, whose branches judge the rows."""

    drops_late_rows = False

    def __init__(self, rows: RowType) -> None:
        super().__init__(rows.schema, STAGE_TIME, ())

    def late_before(self, watermarks: Int64s) -> Int64s:
        """A dedupe that remembers rows for no time takes one at the watermark itself as late."""
        return np.minimum(watermarks, END - 1) + 1


class Tree(NamedTuple):
    """One log's part of the front."""

    read: Read
    root: Fan
    tick: int
    is_settled: bool
    """Whether the log has shown its types, and the zone of its times."""


class FrontNode(Fork):
    """The planner adds a tree for each log, and lets each of its exits take an outlet.

    The later steps depend on the types and the ticks of all the logs. So the outlets' messages are held back until
    every log has shown those or has ended.
    """

    def __init__(self, unit: str, step_use: StepUse) -> None:
        """`unit` is that of the flow's ticks."""
        self.unit, self.tick, self.step_use, self.log = unit, NANOS[unit], step_use, 0
        self.trees: dict[int, Tree] = {}
        self._logs_of_outlets: list[int] = []

    def add_tree(self, tree: Tree) -> None:
        self.trees[tree.read.log] = tree
        self.inputs = tuple(self.trees[log].read for log in sorted(self.trees))

    def new_outlet(self, log: int) -> Outlet:
        self._logs_of_outlets.append(log)
        return Outlet(self, len(self._logs_of_outlets) - 1, log)

    def branches(self) -> Iterator[tuple[int, Branch]]:
        """Yield every branch with the number of its log."""
        return ((log, branch) for log, tree in self.trees.items() for branch in tree.root.walk())

    @cached_property
    def exits(self) -> dict[int, Exit]:
        return {branch.outlet: branch for _, branch in self.branches() if isinstance(branch, Exit)}

    @cached_property
    def keepers(self) -> dict[str, Deduping | Sessions]:
        """The branch that keeps each table, except for the tables of messages that are held back."""
        found: dict[str, Deduping | Sessions] = {}
        for _, branch in self.branches():
            if isinstance(branch, Deduping):
                found[branch.table] = branch
            elif isinstance(branch, Sessions):
                found |= dict.fromkeys(branch.node.tables, branch)
        return found

    @cached_property
    def held_tables(self) -> dict[str, tuple[int, bool]]:
        """For each table of held messages, their outlet and whether it has their steps in place of their rows."""
        if len(self.trees) == 1:
            return {}
        return {
            f"held {kind} {outlet}": (outlet, kind == "steps") for outlet in self.exits for kind in ("rows", "steps")
        }

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        tables = {
            name: branch.rules.state_table() if isinstance(branch, Deduping) else branch.node.tables[name]
            for name, branch in self.keepers.items()
        }
        for name, (outlet, has_steps) in self.held_tables.items():
            schema = self.exits[outlet].schema
            tables[name] = StateTable(_STEPS) if has_steps else StateTable(schema, set(schema.names) - {STAGE_TIME})
        return tables

    def converted(self, table: str, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        if table in self.held_tables:
            outlet, has_steps = self.held_tables[table]
            old, new = earlier.exits[outlet], self.exits[outlet]
            if has_steps:
                return _as_batch(steps_in_ticks(_as_steps(rows), old.tick, new.tick))
            return new.conformed(conform(rows, new.schema, {}, "the rows that wait for another log"))
        branch, before = self.keepers[table], earlier.keepers[table]
        if isinstance(branch, Deduping):
            assert isinstance(before, Deduping)
            return branch.rules.converted(rows, before.rules)
        assert isinstance(before, Sessions)
        return branch.node.converted(table, rows, before.node)

    def is_open(self, reached: Sequence[Moment]) -> bool:
        return len(reached) == 1 or all(tree.is_settled or reached[log][0] == END for log, tree in self.trees.items())

    def outlet_moment(self, number: int, reached: Sequence[Moment], hold: int) -> Moment:
        log = self._logs_of_outlets[number]
        if hold == UNSET or not self.is_open(reached):
            return START
        return moment_in_ticks(reached[log], self.trees[log].tick, self.exits[number].tick)

    def operator(self, context: Context) -> "Front":
        return Front(self, context)

    def cause_of_size(self, size: Size) -> str:
        if size.hold == UNSET:
            return "rows that wait until every log has shown its types. Push a row of each, or give start their schemas"
        if size.open_windows:
            return (
                f"{size.open_windows:,} open sessions, which stay in memory as they judge the rows of a log that "
                "branches. A watermark that moves closes them, and after sort() they can go to disk"
            )
        return CAUSE_OF_SIZE


def _as_batch(steps: Steps) -> pa.RecordBatch:
    return pa.record_batch([int64_array(np.ascontiguousarray(each)) for each in steps.T], schema=_STEPS)


def _as_steps(rows: pa.RecordBatch) -> Steps:
    return np.column_stack([numbers_of(each, np.int64) for each in rows.columns])


class _Held:
    """The messages that one outlet holds back. The positions of the steps count among all the rows."""

    def __init__(self) -> None:
        self.batches: list[pa.RecordBatch] = []
        self.steps: list[Steps] = []
        self.rows = self.nbytes = 0

    def add_rows(self, batch: pa.RecordBatch) -> None:
        self.batches.append(batch)
        self.rows, self.nbytes = self.rows + len(batch), self.nbytes + bytes_of(batch)

    def add_steps(self, steps: Steps) -> None:
        self.steps.append(steps)
        self.nbytes += steps.nbytes

    def load_steps(self, rows: pa.RecordBatch) -> None:
        steps = np.concatenate([step_to(UNSET, UNSET), *self.steps[-1:], _as_steps(rows)])[:, : WATERMARK + 1]
        if (steps[1:] < steps[:-1]).any():
            raise ValueError("the steps of time that wait are out of order")
        self.add_steps(_as_steps(rows))

    def messages(self, outlet: int) -> Iterator[Message[pa.Table]]:
        steps, first = np.concatenate([NO_STEPS, *self.steps]), 0
        for batch in self.batches:
            count = int(np.searchsorted(steps[:, POSITION], first + len(batch)))
            yield Message(pa.Table.from_batches([batch]), steps[:count] - np.array([first, 0, 0]), False, outlet)
            steps, first = steps[count:], first + len(batch)
        yield Message(None, steps * np.array([0, 1, 1]), False, outlet)


class Front(Operator[KeyedRows, pa.Table]):
    def __init__(self, node: FrontNode, context: Context) -> None:
        self._node, self._reached, self._losses = node, list(context.reached), list[Losses]()
        self._is_open, self._held = node.is_open(self._reached), dict[int, _Held]()
        self._holders: dict[Branch, Any] = {}
        for log, branch in node.branches():
            if isinstance(branch, Deduping):
                watermark = moment_in_ticks(self._reached[log], node.trees[log].tick, node.tick)[0]
                self._holders[branch] = DedupeMemory(branch.rules, watermark, context.disk)
            elif isinstance(branch, Sessions):
                reached = moment_in_ticks(self._reached[log], node.trees[log].tick, branch.tick)
                self._holders[branch] = branch.node.operator(Context([reached]))

    def process(self, port: int, message: Message[KeyedRows]) -> Iterator[Message[pa.Table]]:
        if self._is_open and self._held:
            yield from self._released()
        before = self._reached[port]
        self._reached[port] = moment_after(message.steps, before)
        for each in self._judged(port, message, before):
            if self._is_open:
                yield each
            elif self._node.trees[port].is_settled or each.rows is not None:
                self._hold(each)
        if not self._is_open and self._node.is_open(self._reached):
            self._is_open = True
            yield from self._released()
        yield Message(None, NO_STEPS, message.last)

    def _judged(self, port: int, message: Message[KeyedRows], before: Moment) -> Iterator[Message[pa.Table]]:
        node, tree = self._node, self._node.trees[port]
        batch = _NO_ROWS if message.rows is None else tree.read.gives.portable(message.rows)
        if len(batch) and tree.tick != node.tick:
            times = times_in_ticks(numbers_of(batch[STAGE_TIME], np.int64), tree.tick, node.tick)
            type = timestamp_type(node.unit, batch.schema.field(STAGE_TIME).type.tz)
            batch = batch.set_column(batch.schema.get_field_index(STAGE_TIME), STAGE_TIME, int64_array(times, type))
        steps = steps_in_ticks(message.steps, tree.tick, node.tick)
        rows = Rows(batch, steps, moment_in_ticks(before, tree.tick, node.tick)[0])
        fates = yield from tree.root.visit(rows, self._holders)
        if len(fates) and not (fates == Fate.ACCEPTED).all():
            self._losses.append(_losses_of(port, fates, message.steps, before[0]))

    def _hold(self, message: Message[pa.Table]) -> None:
        exit, held = self._node.exits[message.outlet], self._held.setdefault(message.outlet, _Held())
        steps, count = message.steps.copy(), 0 if message.rows is None else len(message.rows)
        steps[:, POSITION] = held.rows + (steps[:, POSITION] if exit.places_steps else count)
        held.add_steps(steps)
        for batch in () if message.rows is None else message.rows.to_batches():
            held.add_rows(exit.conformed(batch))

    def _released(self) -> Iterator[Message[pa.Table]]:
        """Yield all that was held back, and bring each outlet to the time of its log."""
        held, self._held = self._held, {}
        for outlet in self._node.exits:
            if outlet in held:
                yield from held.pop(outlet).messages(outlet)
            yield Message(None, step_to(*self._node.outlet_moment(outlet, self._reached, END)), False, outlet)

    def take_losses(self) -> Sequence[Losses]:
        losses, self._losses = self._losses, []
        return losses

    @property
    def size(self) -> Size:
        size = Size(0, sum(each.nbytes for each in self._held.values()), (), UNSET) if self._held else EMPTY
        for holder in self._holders.values():
            size += Size(0, holder.kernel.state_bytes) if isinstance(holder, DedupeMemory) else holder.size
        return size

    def dump(self) -> Iterator[TableRows]:
        for branch, holder in self._holders.items():
            if isinstance(branch, Deduping):
                yield from ((branch.table, rows) for rows in holder.dump())
            else:
                yield from holder.dump()
        for table, (outlet, has_steps) in self._node.held_tables.items():
            if (held := self._held.get(outlet)) is not None:
                batches = [_as_batch(np.concatenate([NO_STEPS, *held.steps]))] if has_steps else held.batches
                yield from ((table, rows) for rows in batches)

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        if isinstance(branch := self._node.keepers.get(table), Deduping):
            self._holders[branch].load(rows)
        elif branch is not None:
            self._holders[branch].load(table, rows)
        else:
            outlet, has_steps = self._node.held_tables[table]
            held = self._held.setdefault(outlet, _Held())
            (held.load_steps if has_steps else held.add_rows)(rows)

    def make_room(self) -> bool:
        for holder in self._holders.values():
            if isinstance(holder, DedupeMemory):
                holder.make_room()
        return True


def _losses_of(log: int, fates: Fates, steps: Steps, before: int) -> Losses:
    counts, late = np.bincount(fates, minlength=len(Fate)).tolist(), np.flatnonzero(fates == Fate.LATE)
    lost = Counts(
        filtered=counts[Fate.FILTERED] + counts[Fate.DUPLICATE],
        duplicates=counts[Fate.DUPLICATE],
        unassigned=counts[Fate.UNASSIGNED],
        partly_late=counts[Fate.PARTLY_LATE],
        late=len(late),
    )
    met = np.append(before, steps[:, WATERMARK])[np.searchsorted(steps[:, POSITION], late, "right")]
    return Losses(log, lost, LateRows(late, met) if len(late) else None)
