"""The operators that change results and keep no state: formulas, `having` and `rank`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, is_true, numbers_of
from engine._arrow.rows import take_rows, take_table, whole_column
from engine._arrow.types import Array
from engine._graph.node import Scope, Source, Transform
from engine._graph.order import ResultOrder
from engine._kernels.base.sorting import time_order
from engine._kernels.keys.ledger import number_rows
from engine._kernels.stages.rank import contenders
from engine._plan.outputs import with_narrow_decimals
from engine._plan.plan import Plan
from engine._plan.values import Values
from engine._spec.ranks import RANK_COLUMN, Ranking


class _OfResults(Transform):
    def __init__(self, source: Source, plan: Plan) -> None:
        super().__init__(source)
        self._plan = plan


class Formulas(_OfResults):
    def change(self, results: pa.Table) -> pa.Table:
        return pa.Table.from_batches([self._plan.outputs.with_formulas(batch) for batch in results.to_batches()])


class Having(_OfResults):
    """Filters results. A withdrawal repeats its row exactly, so both pass or fail alike, and no state is needed."""

    def change(self, results: pa.Table) -> pa.Table:
        return pa.Table.from_batches(map(self._passing, results.to_batches()), results.schema)

    def _passing(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        passed = is_true(self._plan.outputs.having(batch))
        return batch if passed.all() else take_rows(batch, int64_array(np.flatnonzero(passed)))


class Narrowing(_OfResults):
    def change(self, results: pa.Table) -> pa.Table:
        return with_narrow_decimals(results)


def comparable(results: pa.Table, name: str) -> Array:
    """Return the column in a type that both Arrow and the kernels can compare."""
    column = whole_column(results, name)
    return Values(column.type).adapt(column)


def holds_int64s(column: Array) -> bool:
    return bool(pa.types.is_int64(column.type) or pa.types.is_timestamp(column.type))


def order_by_words(keys: Sequence[Int64s]) -> Int64s:
    """Return the stable order of rows by these keys, of which the first counts most."""
    order = time_order(keys[-1])
    for numbers in reversed(keys[:-1]):
        order = order.take(time_order(numbers.take(order)))
    return order


def order_of(columns: list[Array], descending: int = -1) -> Array:
    """Return the order of the rows by these columns, of which one may descend. Nulls are last, and NaN is highest."""
    if descending < 0 and all(holds_int64s(each) and not each.null_count for each in columns):
        return int64_array(order_by_words([numbers_of(column, np.int64) for column in columns]))
    keys: list[tuple[Array, Any]] = []
    for position, column in enumerate(columns):
        if position == descending and pa.types.is_floating(column.type):
            keys.append((pc.is_nan(column), "descending"))
        keys.append((column, "descending" if position == descending else "ascending"))
    batch = pa.record_batch({str(number): column for number, (column, _) in enumerate(keys)})
    return pc.sort_indices(batch, [(str(number), way) for number, (_, way) in enumerate(keys)])


class Contenders(_OfResults):
    """Drops the results that cannot rank in the top n. Each shard can do this for its own part of a window."""

    @property
    def _rank(self) -> Ranking:
        assert self._plan.job.rank is not None
        return self._plan.job.rank

    def _values(self, results: pa.Table) -> Array:
        values = self._plan.outputs.ranked_values(whole_column(results, self._rank.by))
        return Values(values.type).adapt(values)

    def change(self, results: pa.Table) -> pa.Table:
        rank = self._rank
        if results.num_rows <= rank.n or not Values((values := self._values(results)).type).word:
            return results
        ends, groups = numbers_of(whole_column(results, "window_end"), np.int64), None
        if rank.per:
            groups = number_rows([comparable(results, name) for name in ("window_end", *rank.per)])
        elif ends[0] != ends[-1]:
            groups = np.cumsum(_changes(ends), dtype=np.int32) - np.int32(1)
        count = 1 if groups is None else int(groups.max()) + 1
        kept = contenders(values, groups, count, rank.n, rank.highest)
        return results if len(kept) == results.num_rows else take_table(results, int64_array(kept))


class Rank(Contenders):
    """Keeps the best keys of each window, and gives each its rank."""

    scope, order = Scope.ALL_ROWS, ResultOrder(are_final=True, whole_windows=True)

    def change(self, results: pa.Table) -> pa.Table:
        rank, results = self._rank, super().change(results)
        within = [comparable(results, name) for name in ("window_end", *rank.per)]
        values = self._values(results)
        keys = [comparable(results, name) for name in self._plan.job.key if name not in rank.per]
        order = numbers_of(order_of([*within, values, *keys], len(within) if rank.highest else -1), np.int64)
        places, firsts = np.arange(len(order)), _changes(number_rows(within)[order])
        leaders = (
            np.maximum.accumulate(places * (firsts | _changes(number_rows([values])[order]))) if rank.ties else places
        )
        ranks = leaders - np.maximum.accumulate(places * firsts) + 1
        best = take_table(results, int64_array(order[ranks <= rank.n]))
        return best.append_column(RANK_COLUMN, int64_array(ranks[ranks <= rank.n]))


def _changes(numbers: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the first number, and each that differs from the one before."""
    return np.append(True, numbers[1:] != numbers[:-1])
