"""Makes the columns of joined rows from pairs of held rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, int64_array, nulls_of, numbers_of
from engine._arrow.layouts import laid_out
from engine._arrow.types import Array, is_text
from engine._join.candidates import Pairs
from engine._join.plan import ORDER, JoinPlan, Origin
from engine._join.store import Store, extra_bytes, no_columns
from engine._kernels.joins.chunks import Picked
from engine._plan.timing import END
from engine._spec.joins import LEFT, RIGHT


class PairRun(NamedTuple):
    """Pairs of which either all or none have a left row, with each side's rows found in its store."""

    pairs: Pairs
    rows: tuple[Picked, Picked]
    key_side: int
    """The side from which a key is copied if it is the same on both."""

    @property
    def leading_side(self) -> int:
        """The side that gives the joined rows their key and their time."""
        return LEFT if self.rows[LEFT].chunks else RIGHT


class JoinedRows:
    def __init__(self, plan: JoinPlan, stores: Sequence[Store]) -> None:
        self._plan, self._stores = plan, stores
        self._is_same_key = [_is_same_on_both_sides(plan, position) for position in range(len(plan.keys))]

    def run_of(self, pairs: Pairs, key_side: int) -> PairRun:
        return PairRun(pairs, (self._stores[LEFT].pick(pairs[LEFT]), self._stores[RIGHT].pick(pairs[RIGHT])), key_side)

    def runs(self, pairs: Pairs, most: int, key_side: int = LEFT) -> Iterator[tuple[PairRun, int]]:
        """Cut pairs into runs of about `most` bytes or fewer, and yield each with its bytes.

        `key_side` may be the right only if every pair has a right row. The side that has just come is faster to read.
        """
        if not (count := len(pairs[LEFT])):
            return
        run, each, extras = self.run_of(pairs, key_side), 16, list[Int64s]()
        for rows in run.rows:
            row_bytes, has_extra = rows.row_bytes()
            each += row_bytes
            if has_extra:
                extras.append(extra_bytes(rows))
        if not extras and count * each <= most:
            yield run, count * each
            return
        extra = np.sum(extras, axis=0) if extras else np.empty(0, np.int64)
        if extras:
            cuts = (np.flatnonzero(np.diff(np.cumsum(extra + each) // most)) + 1).tolist()
        else:
            step = math.ceil(count / math.ceil(count * each / most))
            cuts = list(range(step, count, step))
        for first, stop in pairwise([0, *cuts, count]):
            part = self.run_of((pairs[LEFT][first:stop], pairs[RIGHT][first:stop]), key_side)
            yield part, (stop - first) * each + int(extra[first:stop].sum())

    def batch(self, run: PairRun, columns: Mapping[str, Origin]) -> pa.RecordBatch:
        arrays = [self._column(run, origin) for origin in columns.values()]
        return pa.record_batch(arrays, names=list(columns)) if arrays else no_columns(len(run.pairs[LEFT]))

    def output(self, run: PairRun) -> pa.RecordBatch:
        plan = self._plan
        if plan.later is None:
            return self.batch(run, plan.columns)
        columns = {name: self._column(run, plan.columns[name]) for name in plan.used_later}
        hidden = [self._own_times(run)]
        if plan.is_ordered:
            hidden += [self._row_numbers(run, LEFT), self._row_numbers(run, RIGHT)]
        return pa.record_batch(columns | dict(zip(ORDER, hidden, strict=False)))

    def _column(self, run: PairRun, origin: Origin) -> Array:
        plan, type, side = self._plan, self._plan.type_of(origin), origin.side
        if origin.kind == "bound":
            ends = self._held_times(run) + 1
            return int64_array(ends if origin.position else plan.timing.starts_of(ends), type)
        if origin.kind == "key":
            side = run.key_side if run.key_side == RIGHT and self._is_same_key[origin.position] else run.leading_side
        if not run.rows[side].chunks:
            return nulls_of(run.rows[side].count, type)
        return laid_out(self._stores[side].column(run.rows[side], origin.position), type)

    def _held_times(self, run: PairRun) -> Int64s:
        return self._stores[run.leading_side].held.times_of(run.pairs[run.leading_side])

    def _own_times(self, run: PairRun) -> Array:
        plan, side = self._plan, run.leading_side
        if plan.window is None:
            return int64_array(self._held_times(run), plan.timing.type)
        return self._stores[side].column(run.rows[side], plan.time_position(side)).view(plan.timing.type)

    def _row_numbers(self, run: PairRun, side: int) -> Array:
        """Return the position in its log of each row of one side, or END where that side has no row to show."""
        plan, rows = self._plan, run.rows[side]
        if not rows.chunks or (side == RIGHT and not plan.shows_right):
            return int64_array(np.full(rows.count, END))
        numbers = self._stores[side].column(rows, len(plan.stored[side]) - 1)
        if numbers.null_count:
            return int64_array(np.where(run.pairs[side] < 0, END, numbers_of(numbers, np.int64)))
        return numbers


def _is_same_on_both_sides(plan: JoinPlan, position: int) -> bool:
    """Whether keys that match are shown alike. Text may have several spellings, and a float's zero two signs."""
    match = plan.keys[position]
    if all(is_text(side.projection.stored.types[position]) for side in plan.sides):
        return not match.strips_fractions
    return pa.types.is_integer(match.type)
