"""The classes behind `engine.aggregates`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from engine._arrow.types import Array
from engine._errors import JobError
from engine._spec.attributes import set_attributes, stable_text
from engine._spec.expressions import parse_expression
from engine._spec.grammar import call_text, column_name, quote
from engine._spec.quantities import number_text, parse_share, show


class Aggregate:
    """The base of all aggregates. To write your own, subclass it and override `lift`, `combine` and `lower`.

    A state is one row across a tuple of arrays, each of one or two dimensions. The engine keeps the states, saves
    them in snapshots, and gives null for a window with no values. It learns the types by calling the three methods
    on one sample value.
    """

    column: str | None

    def __init__(self, column: str | Sequence[str], *more: str, where: str | None = None) -> None:
        """With several columns, `self.column` is a tuple of them, and `lift` is given a tuple of arrays."""
        columns: Any = (column, *more) if more else tuple(column) if isinstance(column, list) else column
        self.column = columns
        if where is not None:
            self._only_where = _condition(where)

    def lift(self, values: Any, times: NDArray[np.datetime64]) -> tuple[NDArray[Any], ...]:
        """One state for each row, given the values and the event times of the rows in which none is null."""
        raise NotImplementedError

    def combine(self, states: tuple[NDArray[Any], ...], starts: NDArray[np.intp]) -> tuple[NDArray[Any], ...]:
        """Merge each run of states that begins at one of `starts` into one, as `np.add.reduceat` does.

        States meet in any order and grouping, so merging must be associative and commutative.
        """
        raise NotImplementedError

    def lower(self, states: tuple[NDArray[Any], ...]) -> "NDArray[Any] | Array":
        """The result for each state."""
        raise NotImplementedError

    def __str__(self) -> str:
        """Snapshots compare this text, so it is the same in every process."""
        return stable_text(self)

    def __repr__(self) -> str:
        return f"<{self}>"


def _condition(where: object) -> str:
    if not isinstance(where, str):
        raise JobError(f"An aggregate's where must be the text of a condition, not {show(where)}.")
    return str(parse_expression(where))


@dataclass(frozen=True, repr=False)
class BuiltIn(Aggregate):
    _name: ClassVar[str]
    where: str | None = field(default=None, kw_only=True)
    """It takes only the rows for which this is true."""

    def __post_init__(self) -> None:
        for argument in () if isinstance(self, Count) and self.column is None else self._columns():
            column_name(argument, f"The argument of {self._name}()")
        if self.where is not None:
            set_attributes(self, where=_condition(self.where))

    def _columns(self) -> list[Any]:
        return [self.column]

    def __str__(self) -> str:
        share = number_text(self.q) if isinstance(self, _OfShare) else None
        return call_text(self._name, *map(quote, arguments_of(self)), share, where=self.where)


@dataclass(frozen=True, repr=False)
class Count(BuiltIn):
    """The number of rows or, given a column, of its values that are not null."""

    _name = "count"
    column: str | None = None


@dataclass(frozen=True, repr=False)
class _OfColumn(BuiltIn):
    column: str


@dataclass(frozen=True, repr=False)
class Sum(_OfColumn):
    """The sum, which is exact for integers and decimals."""

    _name = "sum"


@dataclass(frozen=True, repr=False)
class Min(_OfColumn):
    """The lowest value."""

    _name = "min"


@dataclass(frozen=True, repr=False)
class Max(_OfColumn):
    """The highest value. NaN sorts above all numbers."""

    _name = "max"


@dataclass(frozen=True, repr=False)
class Mean(_OfColumn):
    """The arithmetic mean."""

    _name = "mean"


@dataclass(frozen=True, repr=False)
class Variance(_OfColumn):
    """The variance of a sample, which is null for fewer than two values."""

    _name = "variance"


@dataclass(frozen=True, repr=False)
class Stddev(_OfColumn):
    """The standard deviation of a sample, which is null for fewer than two values."""

    _name = "stddev"


@dataclass(frozen=True, repr=False)
class First(_OfColumn):
    """The earliest value by event time, then by arrival."""

    _name = "first"


@dataclass(frozen=True, repr=False)
class Last(_OfColumn):
    """The latest value by event time, then by arrival."""

    _name = "last"


@dataclass(frozen=True, repr=False)
class CountDistinct(_OfColumn):
    """The exact number of distinct values."""

    _name = "count_distinct"


@dataclass(frozen=True, repr=False)
class ApproxDistinct(_OfColumn):
    """The number of distinct values, in bounded memory, with a standard error of about 0.8 %."""

    _name = "approx_distinct"


@dataclass(frozen=True, init=False, repr=False)
class _OfShare(_OfColumn):
    q: float

    def __init__(self, column: str, q: float | str, *, where: str | None = None) -> None:
        set_attributes(self, column=column, q=parse_share(q, f"The q of {self._name}()"), where=where)
        self.__post_init__()


@dataclass(frozen=True, init=False, repr=False)
class ApproxQuantile(_OfShare):
    """Another name for `ApproxPercentile`: within 1 % of the value at rank `ceil(q * n)`, counted from 1."""

    _name = "approx_quantile"


@dataclass(frozen=True, init=False, repr=False)
class ApproxPercentile(_OfShare):
    """Within 1 % of the value at rank `ceil(q * n)` among the n sorted values, counted from 1."""

    _name = "approx_percentile"


@dataclass(frozen=True, init=False, repr=False)
class Quantile(_OfShare):
    """The exact quantile, interpolated linearly between two values."""

    _name = "quantile"


@dataclass(frozen=True, repr=False)
class Median(_OfColumn):
    """The exact quantile 0.5."""

    _name = "median"
    q: ClassVar[float] = 0.5


@dataclass(frozen=True, repr=False)
class _OfPair(_OfColumn):
    by: str

    def _columns(self) -> list[Any]:
        return [self.column, self.by]


@dataclass(frozen=True, repr=False)
class MinBy(_OfPair):
    """The value in the row with the lowest `by`. Ties go to the earlier event time, then to the earlier arrival."""

    _name = "min_by"


@dataclass(frozen=True, repr=False)
class MaxBy(_OfPair):
    """The value in the row with the highest `by`. Ties go to the earlier event time, then to the earlier arrival."""

    _name = "max_by"


@dataclass(frozen=True, repr=False)
class Increase(_OfColumn):
    """A counter's growth within the window, in the order of event time. A fall is a restart from 0."""

    _name = "increase"


@dataclass(frozen=True, repr=False)
class Merge(_OfColumn):
    """In `then`: the earlier stage's aggregate of this name, over all the rows behind the windows that reach it."""

    _name = "merge"


@dataclass(frozen=True, repr=False)
class Collect(_OfColumn):
    """The values as a list, by event time and then by arrival."""

    _name = "collect"


KINDS: dict[str, type[Aggregate]] = {
    "count": Count,
    "sum": Sum,
    "min": Min,
    "max": Max,
    "mean": Mean,
    "variance": Variance,
    "stddev": Stddev,
    "first": First,
    "last": Last,
    "count_distinct": CountDistinct,
    "approx_distinct": ApproxDistinct,
    "approx_quantile": ApproxQuantile,
    "approx_percentile": ApproxPercentile,
    "quantile": Quantile,
    "median": Median,
    "min_by": MinBy,
    "max_by": MaxBy,
    "increase": Increase,
    "merge": Merge,
    "collect": Collect,
}


def condition_of(aggregate: Aggregate) -> str | None:
    """Its `where`. A user's own aggregate may have an attribute of that name, with a meaning of its own."""
    return aggregate.where if isinstance(aggregate, BuiltIn) else getattr(aggregate, "_only_where", None)


def arguments_of(aggregate: Aggregate) -> tuple[str, ...]:
    """The columns, or the expressions, that it takes."""
    if isinstance(aggregate, MinBy | MaxBy):
        return aggregate.column, aggregate.by
    column: Any = aggregate.column
    return () if column is None else (column,) if isinstance(column, str) else tuple(column)
