"""The operator that holds the rows of both sides of a join, and emits the joined rows."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, is_true, nulls_of, numbers_of
from engine._arrow.layouts import laid_out
from engine._arrow.rows import plain, row_bytes
from engine._arrow.types import Array
from engine._errors import InputError
from engine._graph import contract
from engine._graph.contract import KeyedRows, Losses, Message, Operator
from engine._graph.tables import TableRows
from engine._join.candidates import RowNumbers
from engine._join.column_types import is_compared_as_it_is
from engine._join.plan import ORDER, JoinPlan, Origin
from engine._join.probing import Pairs, Prober
from engine._join.store import Chunks, Stored, rows_at
from engine._kernels.base.columns import Column
from engine._kernels.joins.matchers import BackwardMatcher, ForwardMatcher, IntervalMatcher, Matcher
from engine._plan.timing import END, UNSET
from engine._run.counts import Counts, Size
from engine._run.steps import NO_STEPS, WATERMARK
from engine._spec.expressions import Expression
from engine._spec.joins import LEFT, RIGHT, SIDES
from engine._spec.matches import Asof

PENDING = "left pending", "right pending"
"""The tables of the rows that wait, unmatched and as they came, until the types of both sides are known."""
_MOST_PAIRS = 1 << 17
_FEW_PAIRS, _FEW_PAIRS_PER_ROW = 1024, 32
"""Up to so many, a semi or anti join tests every pair, which costs less than choosing among them."""


def side_of(table: str) -> int:
    return LEFT if table.startswith(SIDES[LEFT]) else RIGHT


class _PairRun(NamedTuple):
    """Pairs whose rows lie in one chunk of each side, or in none."""

    pairs: Pairs
    chunks: tuple[Stored | None, ...]
    positions: tuple[Int64s, ...]
    times: tuple[Int64s, ...]

    def part(self, picks: slice | NDArray[np.intp]) -> "_PairRun":
        positions, times = (tuple(each[picks] for each in both) for both in (self.positions, self.times))
        return _PairRun(np.ascontiguousarray(self.pairs[:, picks]), self.chunks, positions, times)


class JoinOperator(Operator[KeyedRows, pa.Table]):
    """A row of a window join is held once for each of its windows, at the window's last tick."""

    def __init__(self, plan: JoinPlan, watermarks: Sequence[int]) -> None:
        """Each watermark is in the ticks of its own log."""
        self._plan, self._watermarks, match = plan, list(watermarks), plan.join.match
        self._matcher: Matcher
        if isinstance(match, Asof):
            kind = ForwardMatcher if match.forward else BackwardMatcher
            self._matcher = kind(len(plan.keys), plan.shows_unmatched, plan.timing.span(match.within, END))
        else:
            self._matcher = IntervalMatcher(len(plan.keys), plan.shows_unmatched, plan.low, plan.high)
        self._sides = Chunks(self._matcher.left, plan.stored[LEFT]), Chunks(self._matcher.right, plan.stored[RIGHT])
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
        batches, effort = list[pa.RecordBatch](), 0
        for batch, spent in self._joined(port, message.rows):
            if effort >= 2 * contract.OUTPUT_BYTES:
                yield Message(pa.Table.from_batches(batches) if batches else None, NO_STEPS, False)
                batches, effort = [], 0
            if batch is not None:
                batches.append(batch)
            effort += spent
        for side, chunks in enumerate(self._sides):
            if chunks.wants_sweep:
                self._matcher.sweep(side)
                chunks.repack()
        yield Message(pa.Table.from_batches(batches) if batches else None, NO_STEPS, message.last)

    def take_losses(self) -> Sequence[Losses]:
        unassigned, self._unassigned = self._unassigned, [0, 0]
        both = enumerate(zip(self._matcher.take_unmatched(), unassigned, strict=True))
        return [Losses(side, Counts(unmatched=one, unassigned=other)) for side, (one, other) in both if one or other]

    @property
    def size(self) -> Size:
        waiting = [each.held.count - each.held.done for each in self._sides]
        state_bytes = self._matcher.state_bytes + sum(each.nbytes for each in self._sides)
        hold = self.earliest(LEFT) if self._plan.left_rows_hold_time_back else END
        for side, rows in self._pending:
            waiting[side] += rows.num_rows
            state_bytes += row_bytes(rows) * rows.num_rows
            hold = min(hold, self._plan.in_ticks(side, _core.extent(rows.column(0))[0]))
        return Size(0, state_bytes, tuple(waiting), hold)

    def earliest(self, side: int) -> int:
        """Return the lowest time among the held rows of one side."""
        return self._sides[side].held.earliest()

    def _joined(self, port: int, rows: KeyedRows | None) -> Iterator[tuple[pa.RecordBatch | None, int]]:
        """Yield batches of joined rows, each with about the bytes that it took to make it."""
        matcher, plan = self._matcher, self._plan
        pending, self._pending = self._pending, []
        additions = [(side, self._add(side, *plan.admitted(side, columns))) for side, columns in pending]
        if rows is not None and 2 * rows.count_of_rows < rows.batch.rows:
            few = _rows_that_count(rows.columns, rows.positions)  # The other shards' rows are not worth holding.
            additions.append((port, self._add(port, *plan.admitted(port, few))))
        elif rows is not None:
            additions.append(
                (port, self._add(port, *plan.admitted(port, rows.columns), rows.positions, rows.batch.keys))
            )
        for side, counts in additions:
            for count in counts:
                if isinstance(matcher, IntervalMatcher):
                    yield from self._new_matches(matcher, side, count)
        matcher.advance(*map(plan.in_ticks, (LEFT, RIGHT), self._watermarks))
        pairs = matcher.take()
        yield from self._rows_of(np.ascontiguousarray(pairs[:, pairs[RIGHT] < 0]) if plan.join.how == "anti" else pairs)

    def _add(
        self,
        side: int,
        columns: pa.RecordBatch,
        times: Int64s,
        positions: NDArray[np.int32] | None = None,
        keys: tuple[Column, ...] | None = None,
        matched: Int64s | None = None,
    ) -> Iterator[int]:
        """Add rows in parts, and yield the size of each. Only rows from a dump say whether they have `matched`."""
        places = np.arange(len(times), dtype=np.int32) if positions is None else positions
        if not len(places):
            return
        plan, chunk = self._plan, self._sides[side].add(columns)
        keys = keys or tuple(map(Column, plan.key_arrays(columns)))
        if self._grid is None or matched is not None:
            self._matcher.add(side, keys, places, times if positions is None else times[positions], chunk, matched)
            yield len(places)
            return
        edges = plan.timing.edges(int64_array(times))
        for first in range(0, len(places), plan.rows_at_once):
            rows, ends, in_gaps = self._grid.windows_of(times, places[first : first + plan.rows_at_once], edges)
            self._unassigned[side] += in_gaps
            self._matcher.add(side, keys, rows, ends - 1, chunk)
            yield len(rows)

    def _new_pairs(self, matcher: IntervalMatcher, side: int, rows: int) -> Iterator[Pairs]:
        """Yield the pairs to emit or to test, for the rows that were just added."""
        plan = self._plan
        if plan.shows_right:
            while (pairs := matcher.search(_MOST_PAIRS, plan.join.condition is None)).size:
                yield pairs
        elif plan.join.condition is None:
            matcher.confirm_all()
        else:
            allowed = _FEW_PAIRS + _FEW_PAIRS_PER_ROW * rows
            while allowed and (pairs := matcher.search(min(allowed, _MOST_PAIRS), False)).size:
                allowed -= pairs.shape[1]
                yield pairs
            if not allowed:
                yield from Prober(matcher, plan.conjuncts, self._values_of, _MOST_PAIRS).pairs(side)

    def _values_of(self, expression: Expression, side: int, rows: RowNumbers) -> Array | None:
        """Evaluate a part of the condition that reads one side, for these rows of that side."""
        plan, pairs = self._plan, np.full((2, len(rows)), -1, np.int32)
        columns = {name: plan.tested[name] for name in expression.columns or ()}
        pairs[side], numbers, parts = rows, [], []
        try:
            for run, _ in self._runs(pairs):
                numbers.append(run.pairs[side])
                parts.append(plain(expression.evaluate(self._batch(run, columns), plan.spelling)))
            values = pa.concat_arrays(parts)
        except (InputError, pa.ArrowException):  # The rest of the condition may guard against this fault.
            return None
        if not is_compared_as_it_is(values.type, columns, plan.spelling):
            return None  # The condition converts these before it compares them.
        places = np.empty(len(rows), np.int64)
        places[np.argsort(rows)] = np.argsort(np.concatenate(numbers))
        return values.take(int64_array(places))

    def _new_matches(
        self, matcher: IntervalMatcher, side: int, rows: int
    ) -> Iterator[tuple[pa.RecordBatch | None, int]]:
        plan = self._plan
        condition = plan.join.condition
        for pairs in self._new_pairs(matcher, side, rows):
            for run, spent in self._runs(pairs):
                if condition is not None:
                    tested = self._batch(run, plan.tested)
                    run = run.part(np.flatnonzero(is_true(plain(condition.evaluate(tested, plan.spelling)))))
                    matcher.confirm(run.pairs)
                yield self._output(run) if plan.shows_right and run.pairs.size else None, spent
        first_matches = matcher.take()
        if plan.join.how == "semi":
            yield from self._rows_of(first_matches)

    def _rows_of(self, pairs: Pairs) -> Iterator[tuple[pa.RecordBatch, int]]:
        for first in range(0, pairs.shape[1], _MOST_PAIRS):
            for run, spent in self._runs(np.ascontiguousarray(pairs[:, first : first + _MOST_PAIRS])):
                yield self._output(run), spent

    def _runs(self, pairs: Pairs) -> Iterator[tuple[_PairRun, int]]:
        """Cut pairs into runs of a bounded number of bytes, and yield each with its bytes."""
        if not pairs.size:
            return
        left, right = self._sides
        by_left, starts = left.held.by_chunk(pairs, LEFT, len(left.all))
        for left_chunk in np.flatnonzero(np.diff(starts)).tolist():
            some = np.ascontiguousarray(by_left[:, starts[left_chunk] : starts[left_chunk + 1]])
            by_right, own = right.held.by_chunk(some, RIGHT, len(right.all))
            for right_chunk in np.flatnonzero(np.diff(own)).tolist():
                part = np.ascontiguousarray(by_right[:, own[right_chunk] : own[right_chunk + 1]])
                yield from _bounded(self._run_of(part, (left_chunk - 1, right_chunk - 1)))

    def _run_of(self, pairs: Pairs, numbers: tuple[int, int]) -> _PairRun:
        chunks = tuple(
            None if number < 0 else side.all[number] for side, number in zip(self._sides, numbers, strict=True)
        )
        found = {side: self._sides[side].held.look_up(pairs[side]) for side in (LEFT, RIGHT) if chunks[side]}
        both = [found.get(side, found.get(1 - side)) for side in (LEFT, RIGHT)]
        return _PairRun(pairs, chunks, *(tuple(each[row] for each in both if each is not None) for row in range(2)))

    def _column(self, run: _PairRun, origin: Origin) -> Array:
        plan, type = self._plan, self._plan.type_of(origin)
        if origin.kind == "bound":
            ends = run.times[LEFT] + 1
            return int64_array(ends if origin.position else plan.timing.starts_of(ends), type)
        side = RIGHT if origin.kind == "key" and run.chunks[LEFT] is None else origin.side
        if (chunk := run.chunks[side]) is None:
            return nulls_of(run.pairs.shape[1], type)
        return laid_out(chunk.take(origin.position, run.positions[side]), type)

    def _batch(self, run: _PairRun, columns: Mapping[str, Origin]) -> pa.RecordBatch:
        arrays = [self._column(run, origin) for origin in columns.values()]
        return pa.record_batch(arrays, names=list(columns)) if arrays else rows_at(pa.record_batch({}), run.times[LEFT])

    def _output(self, run: _PairRun) -> pa.RecordBatch:
        plan = self._plan
        if plan.later is None:
            return self._batch(run, plan.columns)
        columns = {name: self._column(run, plan.columns[name]) for name in plan.used_later}
        first = RIGHT if run.chunks[LEFT] is None else LEFT
        hidden = [self._own_times(run, first)]
        for side in (LEFT, RIGHT) if plan.is_ordered else ():
            chunk = run.chunks[side] if plan.shows_right or side == LEFT else None
            last = np.full(run.pairs.shape[1], END)
            hidden.append(
                int64_array(last) if chunk is None else chunk.take(len(plan.stored[side]) - 1, run.positions[side])
            )
        return pa.record_batch(columns | dict(zip(ORDER, hidden, strict=False)))

    def _own_times(self, run: _PairRun, side: int) -> Array:
        chunk, plan = run.chunks[side], self._plan
        if plan.window is None or chunk is None:
            return int64_array(run.times[side], plan.timing.type)
        return chunk.take(plan.time_position(side), run.positions[side]).view(plan.timing.type)

    def dump(self) -> Iterator[TableRows]:
        for name, chunks in zip(SIDES, self._sides, strict=True):
            yield from ((name, rows) for rows in chunks.dump())
        yield from ((PENDING[side], rows) for side, rows in self._pending)

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        times = numbers_of(rows["time"], np.int64)
        if ((times == UNSET) | (times == END)).any():
            raise ValueError("a row's time is out of range")
        if table in PENDING:
            self._pending.append((side_of(table), rows))
            return
        columns, matched = rows.select(range(rows.num_columns - 2)), numbers_of(rows["matched"], np.int64)
        deque(self._add(side_of(table), columns, times, matched=matched), maxlen=0)


def _rows_that_count(columns: pa.RecordBatch, positions: NDArray[np.int32] | None) -> pa.RecordBatch:
    return columns if positions is None else rows_at(columns, positions.astype(np.int64))


def _bounded(run: _PairRun) -> Iterator[tuple[_PairRun, int]]:
    count, most = run.pairs.shape[1], 2 * contract.OUTPUT_BYTES
    present = [(chunk, positions) for chunk, positions in zip(run.chunks, run.positions, strict=True) if chunk]
    each = 16 + sum(chunk.row_bytes for chunk, _ in present)
    extras = [chunk.extra[positions] for chunk, positions in present if chunk.extra is not None]
    if not extras and count * each <= most:
        yield run, count * each
        return
    totals = np.cumsum(np.full(count, each) + sum(extras))
    cuts = np.flatnonzero(np.diff(totals // most)) + 1
    for first, stop in pairwise([0, *cuts.tolist(), count]):
        yield run.part(slice(first, stop)), int(totals[stop - 1] - (totals[first - 1] if first else 0))
