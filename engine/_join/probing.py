"""Chooses the pairs on which a semi or anti join tests its condition.

Such a join only needs to know which rows have a match, so a pair is worth testing only while one of its rows has none.
The condition's conjuncts first rule out what they can. Each row then tries its remaining candidates in rounds of
growing size, and stops at its first match. Only the whole condition ever makes a pair a match.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import Int64s, is_true, validity
from engine._arrow.types import Array, is_number, is_text
from engine._join.candidates import Candidates, Pairs, RowNumbers
from engine._join.conjuncts import MIRRORED, Conjuncts, SideComparison
from engine._kernels.joins.interval import IntervalMatcher, scattered
from engine._sources.schemas import widen
from engine._spec.expressions import Expression
from engine._spec.joins import LEFT, RIGHT

Evaluate: TypeAlias = Callable[[Expression, int, RowNumbers], Array | None]
"""Gives an expression's values for held rows of one side, or None if they cannot be used apart from the condition."""
_LEAST_PAIRS = 1024
"""A round costs about as much as the test of so many pairs."""
_PAIRS_TO_NARROW = 8
"""With fewer pairs for each row than this, it costs less to test them than to rule them out."""


class Prober:
    def __init__(self, matcher: IntervalMatcher, conjuncts: Conjuncts, evaluate: Evaluate, most: int) -> None:
        self._matcher, self._conjuncts, self._evaluate, self._most = matcher, conjuncts, evaluate, most
        self._held = matcher.left, matcher.right

    def pairs(self, side: int) -> Iterator[Pairs]:
        """Yield about `most` pairs at a time for the matcher's listed rows. Confirm matches before asking for more."""
        found = Candidates(side, *self._matcher.candidates())
        for own, test in self._conjuncts.filters:
            if _is_worth_narrowing(found) and (values := self._evaluate(test, own, found.of_side(own))) is not None:
                found = found.only(own, is_true(values))
        for comparison in self._conjuncts.comparisons:
            if _is_worth_narrowing(found) and (ranked := self._ranked(found, comparison)) is not None:
                found, ranks = ranked
                if comparison.operator == "==":
                    found = found.where_equal(ranks[found.side], ranks[1 - found.side])
                    continue
                for _ in (LEFT, RIGHT):
                    found, likeliest = _within_reach(found, ranks, comparison.operator)
                    yield from self._with_an_unmatched_row(likeliest)
                    found = found.turned()
        yield from self._rounds(found)
        # A row that is still unmatched has been tested against all its candidates, so they need not try it again.
        yield from self._rounds(found.only(side, self._held[side].are_matched(found.rows)).turned())

    def _ranked(self, found: Candidates, comparison: SideComparison) -> tuple[Candidates, list[Int64s]] | None:
        """Return the candidates whose operands are not null, and each side's ranks among the values of both."""
        left, right = (self._evaluate(each, side, found.of_side(side)) for side, each in enumerate(comparison.operands))
        if left is None or right is None or (ranks := _ranks(left, right)) is None:
            return None
        if is_text(left.type) and comparison.operator not in ("==", "!="):  # Text may be ordered as times or durations.
            return None
        present = validity(left), validity(right)
        for side in (LEFT, RIGHT):
            found = found.only(side, present[side])
        return found, [ranks[: len(left)][present[LEFT]], ranks[len(left) :][present[RIGHT]]]

    def _with_an_unmatched_row(self, pairs: Pairs) -> Iterator[Pairs]:
        for first in range(0, len(pairs[LEFT]), self._most):
            lefts, rights = (rows[first : first + self._most] for rows in pairs)
            is_open = ~(self._held[LEFT].are_matched(lefts) & self._held[RIGHT].are_matched(rights))
            yield lefts[is_open], rights[is_open]

    def _rounds(self, found: Candidates) -> Iterator[Pairs]:
        """Yield pairs of each unmatched row and its untried candidates, in rounds of growing size."""
        rows, starts, lengths, tried = found.rows, found.starts, found.stops - found.starts, 0
        while (seeking := (lengths > tried) & ~self._held[found.side].are_matched(rows)).any():
            rows, starts, lengths = rows[seeking], starts[seeking], lengths[seeking]
            width = min(max(tried, _LEAST_PAIRS // len(rows), 1), self._most)
            counts = np.minimum(lengths - tried, width)
            cuts = np.flatnonzero(np.diff(np.cumsum(counts) // self._most)) + 1
            for first, stop in pairwise([0, *cuts.tolist(), len(rows)]):
                some = slice(first, stop)
                places = scattered(starts[some], lengths[some], tried, counts[some])
                yield found.pairs(np.repeat(rows[some], counts[some]), places)
            tried += width


def _is_worth_narrowing(found: Candidates) -> bool:
    return found.pair_count > _PAIRS_TO_NARROW * (len(found.rows) + len(found.others))


def _ranks(left: Array, right: Array) -> Int64s | None:
    """Return dense ranks of both arrays end to end, or None if the condition may order the values otherwise."""
    if pa.null() in (left.type, right.type):
        return np.zeros(len(left) + len(right), np.int64)
    kinds = is_number, is_text, pa.types.is_timestamp, pa.types.is_date, pa.types.is_duration, pa.types.is_boolean
    if not any(kind(left.type) and kind(right.type) for kind in kinds) or not (type := widen(left.type, right.type)):
        return None
    try:
        values = pa.concat_arrays([left.cast(type), right.cast(type)])
        if pa.types.is_floating(type):
            values = pc.call_function("add", [values.cast(pa.float64()), pa.scalar(0.0)])  # -0.0 becomes 0.0.
            if pc.call_function("is_nan", [values]).true_count:
                return None
        ranks: Int64s = pc.rank(values, tiebreaker="dense").to_numpy().astype(np.int64)
    except pa.ArrowException:
        return None
    return ranks


def _within_reach(found: Candidates, ranks: list[Int64s], operator: str) -> tuple[Candidates, Pairs]:
    """Drop the rows that even their best candidate would fail, from `ranks` too. Give the rest with that candidate."""
    side, has_some = found.side, found.starts < found.stops
    found, own, theirs = found.only(side, has_some), ranks[side][has_some], ranks[1 - side]
    operator = operator if side == LEFT else MIRRORED[operator]
    best = found.highest(theirs.max(initial=0) - theirs if operator[0] == ">" else theirs)
    if operator == "!=":
        best = np.where(theirs[best] != own, best, found.highest(theirs.max(initial=0) - theirs))
    holds = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "!=": np.not_equal}
    kept = holds[operator](own, theirs[best])
    ranks[side] = own[kept]
    return found.only(side, kept), found.pairs(found.rows[kept], best[kept])
