"""Plans the accumulators of each built-in aggregate, and turns their 64-bit words into its result column."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, bitmap_of, buffer_of, int64_array, numbers_of, view_of, words_array
from engine._arrow.rows import null_unless, plain
from engine._arrow.types import FLOAT64, INT64, UINT64, Array, ChunkedArray, duration_type, timestamp_type
from engine._errors import InputError
from engine._kernels.aggregates.accumulate import Accumulator, Edge, ExactSum, Extreme, Moments, RealSum
from engine._kernels.aggregates.bags import Chosen, Collection, DistinctCount
from engine._kernels.aggregates.counters import CounterReadings
from engine._kernels.aggregates.groups import ReadAs
from engine._kernels.aggregates.orders import ChosenBy, Ordering
from engine._kernels.aggregates.quantiles import ExactQuantiles
from engine._kernels.aggregates.sketches import HyperLogLog, RoundedQuantile
from engine._kernels.aggregates.word_sets import DistinctWordCount
from engine._plan.stores import LanePlan, Lanes, Store, offsets_of
from engine._plan.values import Values
from engine._plan.widened_sketches import lane_of_widened
from engine._spec import aggregates as kinds
from engine._times.ticks import DIGITS, Ticks

SKETCH_HASH = 2
"""The version of the hash of `approx_distinct`. Sketches merge, so a stream keeps the one that it began with."""

Finish: TypeAlias = Callable[[list[Any], "Present"], Array | ChunkedArray]


class Present:
    """The number of non-null values that each emitted window had in one lane."""

    def __init__(self, rows: pa.Buffer, nulls: pa.Buffer | None) -> None:
        self.rows, self.words, self.bitmap = rows, rows, None
        if nulls is not None:
            counts = view_of(rows, np.int64) - view_of(nulls, np.int64)
            self.words = buffer_of(counts)
            self.bitmap = None if counts.all() else bitmap_of(counts > 0)

    @property
    def counts(self) -> Int64s:
        return view_of(self.words, np.int64)


@dataclass(frozen=True)
class Measure:
    """The result column of one call: its type, where its state lies, and the function that computes it."""

    type: pa.DataType
    finish: Finish
    lane: int | None = None
    store: int | None = None
    is_count: bool = False
    """Whether a window with no values gives 0, and not null."""


class SumOverflow(Exception):
    def __init__(self, fits: NDArray[np.bool_]) -> None:
        self.position = int(fits.argmin())


def lane_of(column: str, read_as: ReadAs) -> LanePlan:
    return LanePlan(f"{read_as.name.lower()}({column})", (column,), read_as)


def ordered_by(aggregate: kinds.Aggregate, columns: tuple[str, ...]) -> tuple[str, ...]:
    """Return the columns that a call puts in order, such as that of `max`. They need not be numbers."""
    return columns[-1:] if isinstance(aggregate, kinds.Min | kinds.Max | kinds.MinBy | kinds.MaxBy | kinds.TopK) else ()


def _check_type(aggregate: kinds.Aggregate, argument: str, values: Values) -> None:
    if isinstance(aggregate, NUMERIC):
        type = values.stored
        number = values.real or values.decimal or pa.types.is_integer(type) or pa.types.is_boolean(type)
        is_length = pa.types.is_duration(type) and not isinstance(aggregate, kinds.Variance)
        if number or is_length or (pa.types.is_timestamp(type) and isinstance(aggregate, kinds.Mean)):
            return
        cause, cure = "needs numbers", "convert this one"
    elif values.supported:
        return
    else:
        cause, cure = "takes numbers, strings and times", "a field of this one"
    raise InputError(
        f"{aggregate} {cause}, but the column {argument!r} has the type {values.type}. Name another column, or {cure}."
    )


class Sketches(NamedTuple):
    """The settings by which the sketches of `approx_distinct` hash their values."""

    hash_version: int = SKETCH_HASH
    hashed_as_integers: Sequence[str] = ()


class MeasurePlanner:
    """Plans the built-in aggregates. Calls share an accumulator wherever they can."""

    def __init__(self, lanes: Lanes, sketches: Sketches, *, is_changelog: bool) -> None:
        self._is_changelog, self._collected = is_changelog, set[str]()
        self._lanes, self._shares = lanes, defaultdict[str, list[float]](list)
        self._planners: dict[Any, Any] = {
            kinds.Sum: _sum,
            kinds.Mean: _mean,
            (kinds.Variance, kinds.Stddev): _spread,
            (kinds.ApproxQuantile, kinds.ApproxPercentile): _quantile,
            (kinds.Min, kinds.Max, kinds.First, kinds.Last): _one_value,
            DISTINCT: partial(_distinct, sketches),
            (kinds.Quantile, kinds.Median): self._exact_quantile,
            (kinds.MinBy, kinds.MaxBy): self._chosen_by,
            kinds.TopK: self._top_k,
            (kinds.Collect, kinds.Increase): self._in_order_of_time,
        }

    def plan(self, aggregate: kinds.Aggregate, columns: Sequence[tuple[str, Values]]) -> Measure:
        """Plan one call. `columns` have the names under which their values are prepared."""
        if isinstance(aggregate, kinds.Count):
            lane = self._lanes.place(lane_of(columns[0][0], ReadAs.PRESENCE))[0] if columns else None
            return Measure(INT64, _count, lane, is_count=True)
        for argument, (_, values) in zip(kinds.arguments_of(aggregate), columns, strict=True):
            _check_type(aggregate, argument, values)
        planner = next(planner for kind, planner in self._planners.items() if isinstance(aggregate, kind))
        lane, store, type, finish = planner(aggregate, *chain.from_iterable(columns))
        return Measure(type, finish, *self._lanes.place(lane, store), is_count=isinstance(aggregate, DISTINCT))

    def _exact_quantile(self, aggregate: Any, column: str, values: Values) -> "Planned":
        shares = self._shares[column]
        shares[:] = sorted({*shares, aggregate.q})

        def finish(taken: list[Any], present: Present) -> Array:
            results = view_of(taken[1], np.float64)[shares.index(aggregate.q) :: len(shares)]
            return words_array(FLOAT64, buffer_of(np.ascontiguousarray(results)), present.bitmap)

        store = Store("values", partial(ExactQuantiles, shares), items=Values(FLOAT64))
        return _reals(column, values), store, *_in_units_of(values, finish)

    def _in_order_of_time(self, aggregate: Any, column: str, values: Values) -> "Planned":
        """`collect` and `increase` share a store, which may shorten its results only if `collect` does not read it."""
        if isinstance(aggregate, kinds.Collect):
            self._collected.add(column)

        def create() -> Accumulator:
            if column in self._collected or not values.word:
                return Collection(values.size)
            return CounterReadings(values.real, values.stored.bit_width == 64, not self._is_changelog)

        column_of = _lists_of if isinstance(aggregate, kinds.Collect) else _increase
        return lane_of(column, ReadAs.CELLS), Store("list", create, items=_items(values)), *column_of(values)

    def _chosen_by(self, aggregate: Any, column: str, values: Values, by: str, order: Values) -> "Planned":
        highest = isinstance(aggregate, kinds.MaxBy)
        store = _chosen_rows("max" if highest else "min", values, order, highest)
        return self._pairs(column, by, order), store, values.type, lambda taken, _: values.from_cells(taken[3])

    def _top_k(self, aggregate: Any, column: str, values: Values, *ordered: Any) -> "Planned":
        by, order = ordered or (column, values)
        store = _chosen_rows(f"top {aggregate.n}", values, order, True, aggregate.n)
        return self._pairs(column, by, order), store, *_lists_of(values, 3)

    def _pairs(self, column: str, by: str, order: Values) -> LanePlan:
        """Return the lane that reads `by`, with `column` as its partner, in the rows that have both."""

        def of_rows_with_both(keys: Array, chosen: Array, times: Array) -> Array:
            return null_unless(order.adapt(keys), plain(chosen).is_valid()) if _may_have_nulls(chosen) else keys

        partner, _ = self._lanes.place(lane_of(column, ReadAs.PRESENCE))
        return LanePlan(f"pairs({by}, {column})", (by, column), ReadAs.IDENTITIES, of_rows_with_both, partner)


def finish_of(aggregate: kinds.Aggregate, columns: Sequence[tuple[str, Values]]) -> Finish:
    """Return the function that makes a call's results, for another kernel whose output is like its accumulator's."""
    return MeasurePlanner(Lanes(), Sketches(), is_changelog=False).plan(aggregate, columns).finish


def ordering_of(values: Values) -> Ordering:
    if values.word:
        return Ordering.AS_REAL if values.real else Ordering.AS_SIGNED if values.signed else Ordering.AS_UNSIGNED
    return Ordering.AS_DECIMAL if values.decimal else Ordering.AS_TEXT


def _chosen_rows(name: str, values: Values, order: Values, highest: bool, n: int | None = None) -> Store:
    create = partial(ChosenBy, order.size, values.size, ordering_of(order), highest, n)
    return Store(name, create, items=Values(pa.large_binary()))


def plan_latest(lanes: Lanes) -> Measure:
    """Plan a measure that gives the time of each window's latest row, in ticks."""
    store = Store("max", partial(Extreme, True, False, True), {"value": INT64})
    lane = LanePlan("event times", (), ReadAs.WORDS, lambda times: times)
    return Measure(INT64, partial(_first_word, INT64), *lanes.place(lane, store))


def plan_unseen(lanes: Lanes) -> Measure:
    """Plan a count of each window's rows from before an aggregate was added. An upgrade saves them as nulls."""

    def finish(taken: list[Any], present: Present) -> Array:
        return int64_array(view_of(present.rows, np.int64) - present.counts)

    lane = LanePlan("rows seen", (), ReadAs.PRESENCE, lambda times: times)
    return Measure(INT64, finish, lanes.place(lane)[0], is_count=True)


Planned: TypeAlias = tuple[LanePlan, Store, pa.DataType, Finish]


def _may_have_nulls(array: Array) -> bool:
    return bool(array.null_count or (isinstance(array, pa.DictionaryArray) and array.dictionary.null_count))


def _count(taken: list[Any], present: Present) -> Array:
    return words_array(INT64, present.words)


def _first_word(type: pa.DataType, taken: list[Any], present: Present) -> Array:
    return words_array(type, taken[0], present.bitmap)


def _total(column: str, values: Values) -> tuple[LanePlan, Store]:
    if values.real:
        return lane_of(column, ReadAs.WORDS), Store("sum", RealSum, {"total": FLOAT64})
    width = values.size // 8
    store = Store("sum", partial(ExactSum, width, values.signed), {f"word{n}": UINT64 for n in range(width + 1)})
    return lane_of(column, ReadAs.WORDS if values.word else ReadAs.CELLS), store


def _sum(aggregate: Any, column: str, values: Values) -> Planned:
    stored = values.stored
    if values.real:
        return *_total(column, values), FLOAT64, partial(_first_word, FLOAT64)
    if values.decimal:
        type = pa.decimal128(38, stored.scale) if values.size == 16 else pa.decimal256(76, stored.scale)
        return *_total(column, values), type, partial(_decimal_sum, type)
    return *_total(column, values), _whole_type(stored), partial(_integer_sum, _whole_type(stored))


def _whole_type(stored: pa.DataType) -> pa.DataType:
    return stored if pa.types.is_duration(stored) or stored == UINT64 else INT64


def _integer_sum(type: pa.DataType, taken: list[Any], present: Present) -> Array:
    low, high = view_of(taken[0], np.int64), view_of(taken[1], np.int64)
    fits = high == (0 if type == UINT64 else low >> 63)
    if not fits.all():
        raise SumOverflow(fits)
    return words_array(type, taken[0], present.bitmap)


def _magnitudes(taken: list[Any]) -> tuple[NDArray[np.bool_], list[NDArray[np.uint64]]]:
    """Return the signs of two's complement numbers, and the words of their absolute values, lowest first."""
    negative = view_of(taken[-1], np.int64) < 0
    carry, words = negative, []
    for buffer in taken:
        word = view_of(buffer, np.uint64)
        words.append(np.where(negative, ~word, word) + carry)
        carry = carry & (word == 0)
    return negative, words


def _decimal_sum(type: Any, taken: list[Any], present: Present) -> Array:
    words = _magnitudes(taken)[1]
    fits = np.zeros(len(words[0]), np.bool_)
    for position, word in enumerate(words):
        limit = np.uint64(10**type.precision >> 64 * position & 2**64 - 1)
        fits = (word < limit) | ((word == limit) & fits)
    if not fits.all():
        raise SumOverflow(fits)
    packed = np.stack([view_of(word, np.uint64) for word in taken[:-1]], axis=1)
    return pa.Array.from_buffers(type, len(fits), [present.bitmap, buffer_of(packed)])


def _mean(aggregate: Any, column: str, values: Values) -> Planned:
    def finish(taken: list[Any], present: Present) -> Array:
        if values.real:
            totals = view_of(taken[0], np.float64)
        else:
            negative, words = _magnitudes(taken)
            totals = np.where(negative, -1.0, 1.0) * sum(word * 2.0 ** (64 * n) for n, word in enumerate(words))
            totals /= 10.0**values.stored.scale if values.decimal else 1
        return words_array(FLOAT64, buffer_of(totals / np.maximum(present.counts, 1)), present.bitmap)

    if pa.types.is_temporal(values.stored):
        return *_total(column, values), _fine(values.stored), partial(_mean_of_ticks, values.stored)
    return *_total(column, values), FLOAT64, finish


def _fine(type: Any) -> Any:
    """Return a type that is fine enough for a result between two ticks, such as a mean of times or durations."""
    unit = "ns" if type.unit == "ns" else "us"
    return duration_type(unit) if pa.types.is_duration(type) else timestamp_type(unit, type.tz)


def _mean_of_ticks(type: Any, taken: list[Any], present: Present) -> Array:
    """Compute an exact mean of times. A float gives an estimate, and the remainder then fits in one word."""
    negative, (low, high) = _magnitudes(taken)
    counts, factor = np.maximum(present.counts, 1), 10 ** (DIGITS[_fine(type).unit] - DIGITS[type.unit])
    estimates = np.where(negative, -1.0, 1.0) * (low + high * 2.0**64) / counts
    if not (fits := np.abs(estimates) * factor < 2.0**63 - 2**11).all():
        raise SumOverflow(fits)
    whole = estimates.astype(np.int64)
    rest = np.rint((view_of(taken[0], np.int64) - whole * counts) / counts * factor).astype(np.int64)
    return words_array(_fine(type), buffer_of(whole * factor + rest), present.bitmap)


def _in_units_of(values: Values, finish: Finish) -> tuple[pa.DataType, Finish]:
    """Return the type and the finishing function of a float result, which becomes a duration if the values are."""
    if not pa.types.is_duration(values.stored):
        return FLOAT64, finish
    type = _fine(values.stored)
    factor = 10 ** (DIGITS[type.unit] - DIGITS[values.stored.unit])

    def as_durations(taken: list[Any], present: Present) -> Array:
        reals: Any = finish(taken, present)
        return Ticks.of_floats(reals, factor).to_arrow().view(type)

    return type, as_durations


def _reals(column: str, values: Values) -> LanePlan:
    lane = lane_of(column, ReadAs.REALS)
    if values.decimal:
        lane.convert = lambda array, times: values.adapt(array).cast(FLOAT64)
    elif pa.types.is_duration(values.stored):
        lane.convert = lambda array, times: values.adapt(array).view(INT64)
    return lane


def _spread(aggregate: Any, column: str, values: Values) -> Planned:
    def finish(taken: list[Any], present: Present) -> Array:
        counts = present.counts
        with np.errstate(invalid="ignore"):
            variance = view_of(taken[2], np.float64) / np.maximum(counts - 1, 1)
            result = np.sqrt(variance) if isinstance(aggregate, kinds.Stddev) else variance
        return words_array(FLOAT64, buffer_of(result), bitmap_of(counts > 1))

    store = Store("moments", Moments, dict.fromkeys(("count", "mean", "squares"), FLOAT64))
    return _reals(column, values), store, *_in_units_of(values, finish)


def _quantile(aggregate: Any, column: str, values: Values) -> Planned:
    """Plan `approx_quantile` or `approx_percentile`. They are the same, but their saved stores differ in name."""
    name = f"{'percentile' if isinstance(aggregate, kinds.ApproxPercentile) else 'quantile'} {aggregate.q}"
    store = Store(name, partial(RoundedQuantile, aggregate.q), items=Values(FLOAT64))
    return _reals(column, values), store, *_in_units_of(values, partial(_first_word, FLOAT64))


def _one_value(aggregate: Any, column: str, values: Values) -> Planned:
    highest, by_time = isinstance(aggregate, kinds.Max | kinds.Last), isinstance(aggregate, kinds.First | kinds.Last)
    name = ("last" if highest else "first") if by_time else "max" if highest else "min"
    if not values.word:
        store = Store(name, partial(Chosen, values.size, highest, by_time, values.decimal), items=_items(values))
        return lane_of(column, ReadAs.CELLS), store, values.type, lambda taken, _: values.from_cells(taken[2])
    word = FLOAT64 if values.real else INT64 if values.signed else UINT64
    if by_time:
        store = Store(name, partial(Edge, highest), {"value": word, "time": INT64})
    else:
        store = Store(name, partial(Extreme, highest, values.real, values.signed), {"value": word})
    lane = lane_of(column, ReadAs.WORDS)
    return lane, store, values.type, lambda taken, present: values.from_words(taken[0], present.bitmap)


def _items(values: Values) -> Values:
    """Return the type in which values are saved, of which one array holds any amount of text."""
    if values.size >= 0:
        return Values(values.stored)
    return Values(pa.large_binary() if "binary" in str(values.stored) else pa.large_string())


def _distinct(sketches: Sketches, aggregate: Any, column: str, values: Values) -> Planned:
    lane = lane_of(column, ReadAs.IDENTITIES)
    if isinstance(aggregate, kinds.ApproxDistinct):
        store = Store("hashes", partial(HyperLogLog, sketches.hash_version), items=Values(UINT64))
        if column in sketches.hashed_as_integers:
            lane = lane_of_widened(column)
    else:
        create = partial(DistinctWordCount, aggregate.column) if values.word else partial(DistinctCount, values.size)
        store = Store("set", create, items=_items(values))
    return lane, store, INT64, lambda taken, _: words_array(INT64, taken[0])


def _lists_of(values: Values, output: int = 2) -> tuple[pa.DataType, Finish]:
    """Plan a result that is a list, whose values are at position `output` in what the accumulator gives."""

    def lists(offsets: Int64s, items: Any, absent: NDArray[np.bool_]) -> list[Array]:
        part = items[offsets[0] : offsets[-1]]
        if isinstance(part, pa.ChunkedArray):
            if part.num_chunks > 1 and len(absent) > 1:
                half = len(absent) // 2
                return lists(offsets[: half + 1], items, absent[:half]) + lists(offsets[half:], items, absent[half:])
            part = pa.concat_arrays(part.chunks)
        return [pa.ListArray.from_arrays(pa.array(offsets - offsets[0], pa.int32()), part, mask=pa.array(absent))]

    def finish(taken: list[Any], present: Present) -> ChunkedArray:
        return pa.chunked_array(lists(offsets_of(taken[0]), values.from_cells(taken[output]), present.counts == 0))

    return pa.list_(values.type), finish


def _increase(values: Values) -> tuple[pa.DataType, Finish]:
    """Plan the result of `increase`. Every value is kept, since a row out of order can fall between any two."""
    stored = values.stored
    type = FLOAT64 if values.real or values.decimal else _whole_type(stored)
    number: Any = np.float64 if type == FLOAT64 else np.uint64 if type == UINT64 else np.int64

    def finish(taken: list[Any], present: Present) -> Array:
        if values.word:  # A shortened list holds an increase, which may be past the column's own type.
            readings = view_of(taken[2][2], number)
        else:
            readings = numbers_of(values.adapt(values.whole_from_cells(taken[2])).cast(type), number)
        has_values = present.counts > 0
        firsts, totals = offsets_of(taken[0])[:-1][has_values], np.zeros(len(has_values), number)

        def growth(readings: NDArray[Any], falls: NDArray[np.bool_]) -> NDArray[Any]:
            rises = np.where(falls, readings, readings - np.roll(readings, 1))
            rises[firsts] = 0
            return np.add.reduceat(rises, firsts)

        with np.errstate(all="ignore"):
            totals[has_values] = growth(readings, falls := readings < np.roll(readings, 1))
            fits = np.ones(len(totals), np.bool_)
            if type != FLOAT64:
                fits[has_values] = np.abs(growth(readings.astype(np.float64), falls) - totals[has_values]) < 2.0**63
        if not fits.all():
            raise SumOverflow(fits)
        return words_array(type, buffer_of(totals), present.bitmap)

    return type, finish


DISTINCT = (kinds.CountDistinct, kinds.ApproxDistinct)
_QUANTILES = (kinds.ApproxQuantile, kinds.ApproxPercentile, kinds.Quantile, kinds.Median)
NUMERIC = (kinds.Sum, kinds.Mean, kinds.Variance, kinds.Stddev, kinds.Increase, *_QUANTILES)
