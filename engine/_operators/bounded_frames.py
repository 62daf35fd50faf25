"""Computes the calls whose frame is a length of time or a number of rows. Their state is the frames' rows."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any, Self

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, buffer_of, int64_array, view_of
from engine._arrow.rows import null_unless, take
from engine._arrow.types import FLOAT64, INT64, Array
from engine._graph import contract
from engine._kernels.base.columns import Column
from engine._kernels.rolling.frames import Aggregator, FrameLane, Frames
from engine._kernels.rolling.ranks import Quantiles, TopValues
from engine._kernels.rolling.readers import Counts, DistinctCounts, Lags, Lists
from engine._kernels.rolling.summaries import Choices, DecimalSums, Extremes, Increases, IntegerSums, RealSums, Spreads
from engine._operators.frames import Argument, Call, FramePlan, FrameState, OrderedRows, Results, finished
from engine._plan.measures import DISTINCT, Finish, Present, finish_of, ordering_of
from engine._plan.ordered_steps import as_in_a_window
from engine._plan.timing import END
from engine._plan.values import Values
from engine._plan.widened_stores import widened_values
from engine._run.widening import widened_keys
from engine._spec import aggregates as kinds
from engine._spec.rolling import Lag

_PRESENCE = Values(INT64)


class _Form(Enum):
    """How a lane holds its column."""

    PRESENCE = auto()
    VALUES = auto()
    REALS = auto()
    IDENTITIES = auto()
    """Floats of which all NaNs are one value, as are 0.0 and -0.0."""


class BoundedFrame(FramePlan):
    def state(self) -> "BoundedState":
        return BoundedState(self)

    def sources(self) -> dict[str, tuple[int, int, Values]]:
        """Return for each argument a call that takes it, its place in that call, and the type in which it is kept.

        An argument that is only counted is kept as 1 or null.
        """
        found: dict[str, tuple[int, int, Values]] = {}
        for number, call in enumerate(self.calls):
            for place, (name, values) in enumerate(call.arguments):
                if isinstance(call.aggregate, kinds.Count):
                    found.setdefault(name, (number, place, _PRESENCE))
                else:
                    found[name] = number, place, values
        return found

    def widened_values(self, rows: pa.RecordBatch, earlier: Self) -> dict[str, Array]:
        columns, earlier_sources = {}, earlier.sources()
        for name, (number, place, new) in self.sources().items():
            earlier_name = earlier.calls[number].arguments[place].name
            saved, old = rows[earlier.saved_names[earlier_name]], earlier_sources[earlier_name][2]
            if new is _PRESENCE:
                saved = null_unless(int64_array(np.ones(len(saved), np.int64)), saved.is_valid())
            elif new.real and not pa.types.is_null(old.type):
                saved = widened_values(saved, new, may_round=True)
            else:
                saved = widened_keys(saved, old, new)
            columns[self.saved_names[name]] = saved
        return columns

    def limits(self) -> tuple[int, int]:
        """Return how many ticks before its row a frame of time reaches, or -1, and the rows of any other frame."""
        frame = self.frame
        if frame.over is None:
            return -1, frame.rows or 0
        return min((frame.over.nanos - (frame.closed == "right")) // self.keying.tick, END - 1), 0


class _Kernel:
    """The lanes and the aggregators of one frame. Only the arguments that are `nullable` may have nulls."""

    def __init__(self, plan: BoundedFrame, nullable: frozenset[str]) -> None:
        self.nullable, self._rows = nullable, plan.frame.rows or 0
        self._places: Int64s | None = None
        self.lanes: dict[tuple[str, _Form], FrameLane] = {}
        self.aggregators: dict[object, Aggregator] = {}
        self.kept = {name: values for name, (_, _, values) in plan.sources().items()}
        self.saved = {name: self._lane(Argument(name, values)) for name, values in self.kept.items()}
        """The lanes from which a dump is made."""
        self.outputs = [(call, self._counts(call), *self._planned(call)) for call in plan.calls]
        settings = *plan.limits(), plan.frame.closed == "left", plan.keying.patience
        self.frames = Frames(plan.keying.sizes, list(self.lanes.values()), list(self.aggregators.values()), *settings)

    def _lane(self, argument: Argument, form: _Form = _Form.VALUES) -> FrameLane:
        name, values = argument.name, self.kept[argument.name]
        if values is _PRESENCE:
            form = _Form.PRESENCE
        elif form is (_Form.REALS if values.real else _Form.IDENTITIES):
            form = _Form.VALUES
        width = 0 if form is _Form.PRESENCE else 1 if values.word or form is _Form.REALS else 2
        lane = FrameLane(width, values.size, name in self.nullable, form is _Form.IDENTITIES)
        return self.lanes.setdefault((name, form), lane)

    def _shared(self, kind: type[Aggregator], *settings: Any) -> Aggregator:
        """Return an aggregator, which calls such as `sum(x)` and `mean(x)` share."""
        return self.aggregators.setdefault((kind, *settings), kind(*settings))

    def _counts(self, call: Call) -> Aggregator:
        """Return an aggregator whose first output is 0 for the frames that have no value for a call."""
        if isinstance(call.aggregate, kinds.TopK):
            return self._top_values(call, call.aggregate.n)
        has_nulls = call.arguments and call.arguments[0].name in self.nullable
        return self._shared(Counts, self._lane(call.arguments[0]) if has_nulls else None)

    def _top_values(self, call: Call, n: int) -> Aggregator:
        first, last = call.arguments[0], call.arguments[-1]
        return self._shared(
            TopValues, self._lane(first), self._lane(last, _Form.IDENTITIES), ordering_of(last.values), n
        )

    def _planned(self, call: Call) -> tuple[Aggregator | None, Finish]:
        """Return the aggregator of a call, and the function that makes a column of its output."""
        aggregate: Any = call.aggregate
        finish = finish_of(as_in_a_window(aggregate), call.arguments)
        if isinstance(aggregate, kinds.Count):
            return None, finish
        first, last = call.arguments[0], call.arguments[-1]
        lane, values = self._lane(first), first.values

        def from_cells(taken: list[Any], present: Present) -> Any:
            return values.from_cells(taken[0])

        match aggregate:
            case Lag():
                return self._shared(Lags, lane, self._rows), from_cells
            case kinds.Sum() | kinds.Mean() if values.word and not values.real:
                return self._shared(IntegerSums, lane, values.signed), finish
            case kinds.Sum() | kinds.Mean():
                return self._shared(RealSums if values.real else DecimalSums, lane), finish
            case kinds.Variance() | kinds.Stddev():
                return self._shared(Spreads, self._lane(first, _Form.REALS)), finish
            case kinds.Min() | kinds.Max() if values.word:
                highest = isinstance(aggregate, kinds.Max)
                return self._shared(Extremes, lane, highest, values.real, values.signed), finish
            case kinds.Min() | kinds.Max() | kinds.MinBy() | kinds.MaxBy():
                by, highest = self._lane(last, _Form.IDENTITIES), isinstance(aggregate, kinds.Max | kinds.MaxBy)
                return self._shared(Choices, lane, by, highest, ordering_of(last.values)), from_cells
            case kinds.First() | kinds.Last():
                return self._shared(Choices, lane, lane, isinstance(aggregate, kinds.Last)), from_cells
            case kinds.Collect():
                return self._shared(Lists, lane), finish
            case kinds.TopK():
                return self._top_values(call, aggregate.n), finish
            case kinds.Increase():
                readings = self._lane(first, _Form.REALS) if values.decimal else lane
                totals = [Argument(first.name, Values(call.type))]
                aggregator = self._shared(Increases, readings, values.real or values.decimal, values.signed)
                return aggregator, finish_of(kinds.Sum(first.name), totals)
            case _ if isinstance(aggregate, DISTINCT):
                return self._shared(DistinctCounts, self._lane(first, _Form.IDENTITIES)), finish
        is_exact = isinstance(aggregate, kinds.Quantile | kinds.Median)
        return self._shared(Quantiles, self._lane(first, _Form.REALS), aggregate.q, is_exact), finish

    def begin(self, keys: tuple[Column, ...], times: Int64s, arguments: Mapping[str, Array]) -> None:
        columns = (_as_reals(arguments[name]) if form is _Form.REALS else arguments[name] for name, form in self.lanes)
        self._places = self.frames.begin(keys, times, tuple(map(Column, columns)))

    def take(self) -> Results:
        taken: dict[Aggregator | None, list[Any]] = {each: each.take() for each in self.aggregators.values()}
        present = {each: _present(taken[each][0]) for each in {counts for _, counts, _, _ in self.outputs}}
        results = {
            call.name: finished(call, finish, taken.get(aggregator, []), present[counts])
            for call, counts, aggregator, finish in self.outputs
        }
        if self._places is None:
            return results
        return {name: take(values, int64_array(self._places), checked=False) for name, values in results.items()}


def _as_reals(values: Array) -> Array:
    return (values.view(INT64) if pa.types.is_duration(values.type) else values).cast(FLOAT64, safe=False)


def _present(counts: pa.Buffer) -> Present:
    numbers = view_of(counts, np.int64)
    return Present(counts, None if numbers.all() else buffer_of(np.zeros(len(numbers), np.int64)))


class BoundedState(FrameState):
    def __init__(self, plan: BoundedFrame) -> None:
        self._plan, self._kernel = plan, _Kernel(plan, frozenset())

    def _begin(self, rows: OrderedRows) -> Frames:
        # Most columns never have a null, and their rows are smaller in a kernel that takes none.
        nullable = self._kernel.nullable.union(name for name in self._kernel.kept if rows.arguments[name].null_count)
        if nullable != self._kernel.nullable:
            state, self._kernel = self._dump(), _Kernel(self._plan, nullable)
            self.load(state)
        self._kernel.begin(*rows)
        return self._kernel.frames

    def results(self, rows: OrderedRows) -> Iterator[Results]:
        frames = self._begin(rows)
        while frames.advance(contract.OUTPUT_BYTES):
            yield self._kernel.take()
        frames.end()

    def forget(self, now: int) -> None:
        self._kernel.frames.forget(now)

    @property
    def state_bytes(self) -> int:
        return self._kernel.frames.state_bytes

    def dump(self, now: int) -> pa.RecordBatch:
        self._kernel.frames.forget(now, at_once=True)
        return self._dump()

    def _dump(self) -> pa.RecordBatch:
        kernel = self._kernel
        keys, times, written = kernel.frames.dump(list(kernel.saved.values()))
        columns = {
            self._plan.saved_names[name]: values.as_saved().whole_from_cells(cells)
            for (name, values), cells in zip(kernel.kept.items(), written, strict=True)
        }
        return self._plan.dumped(keys, times, columns)

    def load(self, rows: pa.RecordBatch) -> None:
        arguments = {name: rows[saved] for name, saved in self._plan.saved_names.items()}
        frames = self._begin(OrderedRows(*self._plan.keys_and_times(rows), arguments))
        frames.load()
        frames.end()
