"""The operator that holds the rows of both sides of a join, and emits the joined rows."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, is_true, numbers_of
from engine._arrow.rows import plain, row_bytes
from engine._arrow.types import Array
from engine._errors import InputError, naming_step
from engine._graph import contract
from engine._graph.contract import KeyedRows, Losses, Message, Operator
from engine._graph.tables import TableRows
from engine._join.candidates import Pairs, RowNumbers
from engine._join.column_types import is_compared_as_it_is
from engine._join.output import JoinedRows
from engine._join.plan import JoinPlan
from engine._join.probing import Prober
from engine._join.store import Store, rows_at
from engine._kernels.base.columns import Column
from engine._kernels.joins.asof import AsofMatcher
from engine._kernels.joins.interval import IntervalMatcher, by_left_row, pairs_where
from engine._plan.timing import END, UNSET
from engine._run.counts import Counts, Size
from engine._run.steps import NO_STEPS, WATERMARK
from engine._spec.expressions import Expression
from engine._spec.joins import LEFT, RIGHT, SIDES
from engine._spec.matches import Asof

PENDING = "left pending", "right pending"
"""The tables of the rows that wait, unmatched and as they came, until the types of both sides are known."""
_MOST_PAIRS, _MOST_SPARE_ROWS = 1 << 17, 1 << 18
_USUAL_BATCH_ROWS = 1 << 16
_LINK_STEPS = 4096, 8
"""The steps along a key's links, for a batch and for each of its rows, beyond which sorted lists cost less."""
_FEW_PAIRS, _FEW_PAIRS_PER_ROW = 1024, 32
"""Up to so many, a semi or anti join tests every pair, which costs less than choosing among them."""


def side_of(table: str) -> int:
    return LEFT if table.startswith(SIDES[LEFT]) else RIGHT


@dataclass
class Effort:
    """What the operators of one node have done. It only decides about shards, so a lost update is harmless."""

    pairs: int = 0


def _matcher_for(plan: JoinPlan) -> IntervalMatcher | AsofMatcher:
    match, shared = plan.join.match, (len(plan.keys), plan.shows_unmatched, _LINK_STEPS)
    if isinstance(match, Asof):
        within = plan.timing.span(match.within, END)
        return AsofMatcher(*shared, not match.forward, match.looks_forward, match.strict, within)
    return IntervalMatcher(*shared, plan.low, plan.high)


class JoinOperator(Operator[KeyedRows, pa.Table]):
    """A row of a window join is held once for each of its windows, at the window's last tick."""

    def __init__(
        self, plan: JoinPlan, watermarks: Sequence[int], prefix: str, effort: Effort, *, has_limit: bool = False
    ) -> None:
        """Each watermark is in the ticks of its own log, and the names of the tables begin with `prefix`."""
        self._prefix, self._effort = prefix, effort
        self._plan, self._watermarks, self._matcher = plan, list(watermarks), _matcher_for(plan)
        self._stores = Store(self._matcher.left, plan.stored[LEFT]), Store(self._matcher.right, plan.stored[RIGHT])
        self._rows = JoinedRows(plan, self._stores)
        self._spare_rows, self._most_spare_rows = [0, 0], 0 if has_limit else _MOST_SPARE_ROWS
        """Unless memory is limited, each ring keeps room for a batch like its last, and so is not made anew."""
        self._scale, self._most_scale = 1, 1 if has_limit else _MOST_SPARE_ROWS // _USUAL_BATCH_ROWS
        """A batch that is so many times longer than usual gives longer results, since each result has a fixed cost."""
        self._grid = None if plan.window is None else plan.timing.grid()
        self._unassigned = [0, 0]
        self._pending: list[tuple[int, pa.RecordBatch]] = []

    def process(self, port: int, message: Message[KeyedRows]) -> Iterator[Message[pa.Table]]:
        if len(message.steps):
            self._watermarks[port] = int(message.steps[-1, WATERMARK])
        if not self._plan.can_match(self._watermarks):
            if message.rows is not None and message.rows.count_of_rows:
                columns = message.rows.columns.select(self._plan.sides[port].projection.with_times.names)
                self._pending.append((port, _rows_that_count(columns, message.rows.positions)))
            yield Message(None, NO_STEPS, message.last)
            return
        count = 0 if message.rows is None else message.rows.count_of_rows
        self._scale = min(max(-(-count // _USUAL_BATCH_ROWS), 1), self._most_scale)
        batches, effort = list[pa.RecordBatch](), 0
        for batch, spent in self._joined(port, message.rows):
            if effort >= self._run_bytes:
                yield Message(pa.Table.from_batches(batches) if batches else None, NO_STEPS, False)
                batches, effort = [], 0
            if batch is not None:
                batches.append(batch)
            effort += spent
        self._release_finished_rows()
        yield Message(pa.Table.from_batches(batches) if batches else None, NO_STEPS, message.last)

    @property
    def _run_bytes(self) -> int:
        return 2 * contract.OUTPUT_BYTES * self._scale

    def _in_parts(self, pairs: Pairs) -> Iterator[Pairs]:
        """Cut pairs into parts of equal length."""
        count = len(pairs[LEFT])
        parts = -(-count // (_MOST_PAIRS * self._scale))
        for part in range(parts):
            cut = slice(count * part // parts, count * (part + 1) // parts)
            yield pairs[LEFT][cut], pairs[RIGHT][cut]

    def take_losses(self) -> Sequence[Losses]:
        unassigned, self._unassigned = self._unassigned, [0, 0]
        both = enumerate(zip(self._matcher.take_unmatched(), unassigned, strict=True))
        return [Losses(side, Counts(unmatched=one, unassigned=other)) for side, (one, other) in both if one or other]

    @property
    def size(self) -> Size:
        waiting = [each.held.live for each in self._stores]
        state_bytes = self._matcher.state_bytes + sum(each.nbytes for each in self._stores)
        hold = self.earliest(LEFT) if self._plan.left_rows_hold_time_back else END
        for side, rows in self._pending:
            waiting[side] += rows.num_rows
            state_bytes += row_bytes(rows) * rows.num_rows
            hold = min(hold, self._plan.in_ticks(side, _core.extent(rows.column(0))[0]))
        return Size(0, state_bytes, tuple(waiting), hold)

    def earliest(self, side: int) -> int:
        """Return the lowest time among the held rows of one side."""
        return self._stores[side].held.earliest()

    def _joined(self, port: int, rows: KeyedRows | None) -> Iterator[tuple[pa.RecordBatch | None, int]]:
        """Yield batches of joined rows, each with about the bytes that it took to make it."""
        matcher, plan = self._matcher, self._plan
        pending, self._pending = self._pending, []
        additions = [(side, self._add(side, *plan.admitted(side, columns))) for side, columns in pending]
        if rows is not None:
            additions.append(
                (port, self._add(port, *plan.admitted(port, rows.columns), rows.positions, rows.batch.keys))
            )
        for side, parts in additions:
            for _ in parts:
                if isinstance(matcher, IntervalMatcher):
                    yield from self._new_matches(matcher, side)
        matcher.advance(*map(plan.in_ticks, (LEFT, RIGHT), self._watermarks))
        lefts, rights = matcher.take()
        if plan.join.how == "anti":
            lefts, rights = pairs_where((lefts, rights), (rights < 0).view(np.uint8))
        with_left = int(np.count_nonzero(lefts >= 0)) if plan.shows_unmatched[RIGHT] else len(lefts)
        yield from self._rows_of((lefts[:with_left], rights[:with_left]))
        yield from self._rows_of((lefts[with_left:], rights[with_left:]))

    def _add(
        self,
        side: int,
        columns: pa.RecordBatch,
        times: Int64s,
        positions: NDArray[np.int32] | None = None,
        keys: tuple[Column, ...] | None = None,
        matched: Int64s | None = None,
    ) -> Iterator[None]:
        """Add rows in parts, and yield after each. Only rows from a dump say whether they have `matched`."""
        if not (count := len(times if positions is None else positions)):
            return
        plan, store = self._plan, self._stores[side]
        keys = keys or tuple(map(Column, plan.key_arrays(columns)))
        self._spare_rows[side] = min(count, self._most_spare_rows)
        if self._grid is not None and matched is None:
            places = np.arange(count, dtype=np.int32) if positions is None else positions
            yield from self._add_windows(side, columns, keys, times, places)
            return
        if positions is None or 8 * count >= 7 * len(times):
            store.add(columns, None)  # The few rows left out get numbers too, so that a number tells a row's position.
            self._matcher.add(side, keys, times, positions, matched)
        else:
            store.add(columns, positions)
            self._matcher.add_some(side, keys, times, positions, True)
        yield

    def _add_windows(
        self, side: int, columns: pa.RecordBatch, keys: tuple[Column, ...], times: Int64s, places: NDArray[np.int32]
    ) -> Iterator[None]:
        assert self._grid is not None
        plan = self._plan
        edges = plan.timing.edges(int64_array(times))
        for first in range(0, len(places), plan.rows_at_once):
            rows, ends, in_gaps = self._grid.windows_of(times, places[first : first + plan.rows_at_once], edges)
            self._unassigned[side] += in_gaps
            if not len(rows):
                continue
            ends -= 1
            if len(rows) == len(times) == len(places) <= plan.rows_at_once and not in_gaps:  # Each has one window.
                self._stores[side].add(columns, None)
                self._matcher.add(side, keys, ends)
            else:
                self._stores[side].add(columns, rows)
                self._matcher.add_some(side, keys, ends, rows, False)
            yield

    def _new_pairs(self, matcher: IntervalMatcher, side: int) -> Iterator[Pairs]:
        """Yield the pairs to emit or to test, for the rows that were just added."""
        plan = self._plan
        found = matcher.take_found()
        # It costs far less to order the pairs here than their columns in the sort that follows.
        yield from self._in_parts(by_left_row(found) if plan.is_ordered and side == RIGHT else found)
        if not matcher.listed_rows:
            return
        if plan.shows_right:
            while len((pairs := matcher.search(_MOST_PAIRS))[LEFT]):
                yield pairs
        elif plan.join.condition is None:
            matcher.confirm_all(plan.join.how == "semi")
        else:
            allowed = _FEW_PAIRS + _FEW_PAIRS_PER_ROW * matcher.listed_rows
            while allowed and len((pairs := matcher.search(min(allowed, _MOST_PAIRS)))[LEFT]):
                allowed -= len(pairs[LEFT])
                yield pairs
            if not allowed:
                yield from Prober(matcher, plan.conjuncts, self._values_of, _MOST_PAIRS).pairs(side)

    def _values_of(self, expression: Expression, side: int, rows: RowNumbers) -> Array | None:
        """Evaluate a part of the condition that reads one side, for these rows of that side."""
        plan, none = self._plan, np.full(len(rows), -1, np.int32)
        columns = {name: plan.tested[name] for name in expression.columns or ()}
        try:
            values = pa.concat_arrays(
                plain(expression.evaluate(self._rows.batch(run, columns), plan.spelling))
                for run, _ in self._rows.runs((none, rows) if side == RIGHT else (rows, none), self._run_bytes)
            )
        except (InputError, pa.ArrowException):  # The rest of the condition may guard against this fault.
            return None
        # The condition converts some values before it compares them.
        return values if is_compared_as_it_is(values.type, columns, plan.spelling) else None

    def _new_matches(self, matcher: IntervalMatcher, side: int) -> Iterator[tuple[pa.RecordBatch | None, int]]:
        plan, rows = self._plan, self._rows
        condition, is_semi = plan.join.condition, plan.join.how == "semi"
        for pairs in self._new_pairs(matcher, side):
            self._effort.pairs += len(pairs[LEFT])
            if condition is None:
                matcher.confirm(pairs, is_semi)
                if plan.shows_right:
                    yield from self._rows_of(pairs, side)
                continue
            for run, spent in rows.runs(pairs, self._run_bytes, side):
                with naming_step(plan.step_name):
                    passed = is_true(plain(condition.evaluate(rows.batch(run, plan.tested), plan.spelling)))
                matches = pairs_where(run.pairs, passed.view(np.uint8))
                matcher.confirm(matches, is_semi)
                is_shown = plan.shows_right and len(matches[LEFT])
                yield rows.output(rows.run_of(matches, side)) if is_shown else None, spent
        if is_semi:
            yield from self._rows_of(matcher.take())

    def _rows_of(self, pairs: Pairs, key_side: int = LEFT) -> Iterator[tuple[pa.RecordBatch, int]]:
        for part in self._in_parts(pairs):
            for run, spent in self._rows.runs(part, self._run_bytes, key_side):
                yield self._rows.output(run), spent

    def _release_finished_rows(self) -> None:
        for side, store in enumerate(self._stores):
            spare = 0 if self._watermarks[side] == END and not store.held.live else self._spare_rows[side]
            if self._matcher.release(side, spare) | store.release(spare):
                store.renumber(self._matcher.sweep(side, spare))

    def dump(self) -> Iterator[TableRows]:
        for name, store in zip(SIDES, self._stores, strict=True):
            yield from ((self._prefix + name, rows) for rows in store.dump())
        yield from ((self._prefix + PENDING[side], rows) for side, rows in self._pending)

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        table, times = table.removeprefix(self._prefix), numbers_of(rows["time"], np.int64)
        if ((times == UNSET) | (times == END)).any():
            raise ValueError("a row's time is out of range")
        if table in PENDING:
            self._pending.append((side_of(table), rows))
            return
        columns, matched = rows.select(range(rows.num_columns - 2)), numbers_of(rows["matched"], np.int64)
        deque(self._add(side_of(table), columns, times, matched=matched), maxlen=0)


def _rows_that_count(columns: pa.RecordBatch, positions: NDArray[np.int32] | None) -> pa.RecordBatch:
    return columns if positions is None else rows_at(columns, positions.astype(np.int64))
