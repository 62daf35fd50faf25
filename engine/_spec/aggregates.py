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
from engine._spec.quantities import number_text, parse_count, parse_share, show

_MOST_TOP_VALUES = 1_000_000_000


class Aggregate:
    """This is the base of all aggregates. To write your own, override `lift`, `combine` and `lower`.

    Those methods are called with NumPy arrays, and never once for each row. A *state* is one row across a tuple of
    arrays, each of one or two dimensions.

    - **All state is in the arrays.** The engine keeps them and saves them in snapshots. The methods must change neither
      the instance nor their arguments.
    - **Types are fixed.** The engine learns the arrays' types and widths by calling all three methods on one sample
      value. `combine` must return the types that it is given.
    - **Order is not kept.** States meet in any order and grouping. An aggregate that needs order keeps `times` in its
      state.
    - **A window with no values is null**, and `lower` never has to make a result for it.
    - **Settings are attributes**, and a dataclass with a `column` field works too. A snapshot records `str(aggregate)`,
      which by default is the class's name and its attributes, and `restore` refuses a job in which that differs. A
      change to the code alone goes unnoticed, so rename the class when its state changes meaning.

    Args:
        column: The column or expression whose values `lift` is given, or a list of them.
        *more: More columns. With several, `self.column` and `values` are tuples, and a row with a null in any of them
            is skipped.
        where: A condition that chooses the rows. By default all rows count.
    """

    column: str | None

    def __init__(self, column: str | Sequence[str], *more: str, where: str | None = None) -> None:
        """With several columns, `self.column` is a tuple of them, and `lift` is given a tuple of arrays."""
        columns: Any = (column, *more) if more else tuple(column) if isinstance(column, list) else column
        self.column = columns
        if where is not None:
            self._only_where = _condition(where)

    def lift(self, values: Any, times: NDArray[np.datetime64]) -> tuple[NDArray[Any], ...]:
        """Return one state for each row, given the values and the event times of the rows that have no null."""
        raise NotImplementedError

    def combine(self, states: tuple[NDArray[Any], ...], starts: NDArray[np.intp]) -> tuple[NDArray[Any], ...]:
        """Merge each run of states that begins at one of `starts` into one, as `np.add.reduceat` does.

        States meet in any order and grouping, so merging must be associative and commutative.
        """
        raise NotImplementedError

    def lower(self, states: tuple[NDArray[Any], ...]) -> "NDArray[Any] | Array":
        """Return the result for each state, as a NumPy or Arrow array."""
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


KINDS: dict[str, type[Aggregate]] = {}
"""The built-in aggregates by their names in text. Each class adds itself."""


@dataclass(frozen=True, repr=False)
class BuiltIn(Aggregate):
    _name: ClassVar[str]
    where: str | None = field(default=None, kw_only=True)
    """The aggregate takes only the rows for which this condition is true."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls._name, KINDS[name] = name, cls

    def __post_init__(self) -> None:
        for argument in self._columns():
            column_name(argument, f"The argument of {self._name}()")
        if self.where is not None:
            set_attributes(self, where=_condition(self.where))

    def _columns(self) -> list[Any]:
        return [] if isinstance(self, Count) and self.column is None else [self.column]

    def __str__(self) -> str:
        share = number_text(self.q) if isinstance(self, _OfShare) else None
        return call_text(self._name, *map(quote, arguments_of(self)), share, where=self.where)


@dataclass(frozen=True, repr=False)
class Count(BuiltIn, name="count"):
    """`count()` is the number of rows, and `count(c)` the number of values of any type that are not null."""

    column: str | None = None


@dataclass(frozen=True, repr=False)
class _OfColumn(BuiltIn):
    column: str


class Sum(_OfColumn, name="sum"):
    """`sum(c)` is the sum of numbers or durations.

    Sums of integers and decimals are exact. One that does not fit its type is a `StateError` that names the window.
    """


class Min(_OfColumn, name="min"):
    """`min(c)` is the lowest value."""


class Max(_OfColumn, name="max"):
    """`max(c)` is the highest value."""


class Mean(_OfColumn, name="mean"):
    """`mean(c)` is the arithmetic mean: a float for numbers, a duration for durations, and a time for times."""


class Variance(_OfColumn, name="variance"):
    """`variance(c)` is the sample variance of numbers. It is null for fewer than two values."""


class Stddev(_OfColumn, name="stddev"):
    """`stddev(c)` is the sample standard deviation of numbers or durations. It is null for fewer than two values."""


class First(_OfColumn, name="first"):
    """`first(c)` is the earliest value by event time, and then by arrival."""


class Last(_OfColumn, name="last"):
    """`last(c)` is the latest value by event time, and then by arrival."""


class CountDistinct(_OfColumn, name="count_distinct"):
    """`count_distinct(c)` is the exact number of distinct values. Its state grows with that number."""


class ApproxDistinct(_OfColumn, name="approx_distinct"):
    """`approx_distinct(c)` estimates the number of distinct values in bounded memory, with HyperLogLog.

    The standard error is about 0.8 %. Small groups are exact, and take little memory.
    """


@dataclass(frozen=True, init=False, repr=False)
class _OfShare(_OfColumn):
    q: float

    def __init__(self, column: str, q: float | str, *, where: str | None = None) -> None:
        set_attributes(self, column=column, q=parse_share(q, f"The q of {self._name}()"), where=where)
        self.__post_init__()


class ApproxQuantile(_OfShare, name="approx_quantile"):
    """`approx_quantile(c, q)` is another name for `approx_percentile`."""


class ApproxPercentile(_OfShare, name="approx_percentile"):
    """`approx_percentile(c, 99%)` estimates a percentile of numbers or durations, as Spark defines it.

    The result is within 1 % of the value at rank `ceil(q * n)` among the n sorted values, counted from 1. The state
    grows with the logarithm of the values' range.
    """


class Quantile(_OfShare, name="quantile"):
    """`quantile(c, q)` is the exact quantile of numbers or durations, interpolated as by DuckDB's `quantile_cont`.

    Numbers are taken as floats. The state takes 8 to 16 bytes for each value, and a column's quantiles share it. A late
    update does not read all of the window's values again.
    """


class Median(_OfColumn, name="median"):
    """`median(c)` is `quantile(c, 0.5)`."""

    q: ClassVar[float] = 0.5


@dataclass(frozen=True, repr=False)
class _OfPair(_OfColumn):
    by: str

    def _columns(self) -> list[Any]:
        return [self.column, self.by]


class MinBy(_OfPair, name="min_by"):
    """`min_by(c, by)` is the value of c in the row with the lowest `by`, among the rows that have both.

    Ties go to the earlier event time, and then to the earlier arrival.
    """


class MaxBy(_OfPair, name="max_by"):
    """`max_by(c, by)` is the value of c in the row with the highest `by`, among the rows that have both.

    Ties go to the earlier event time, and then to the earlier arrival.
    """


@dataclass(frozen=True, init=False, repr=False)
class TopK(_OfColumn, name="top_k"):
    """`top_k(c, n)` lists the n highest values, and `top_k(c, n, by=b)` the values in the n rows with the highest b.

    The highest comes first, and ties go as in `max_by`. For the lowest numbers, negate `by`. The state is up to 1.5 n
    rows, of 24 bytes each plus any text or decimals.
    """

    n: int
    by: str | None

    def __init__(self, column: str, n: int | str, by: str | None = None, *, where: str | None = None) -> None:
        count = parse_count(n, "The n of top_k()", _MOST_TOP_VALUES)
        set_attributes(self, column=column, n=count, by=by, where=where)
        self.__post_init__()

    def _columns(self) -> list[Any]:
        return [self.column] if self.by is None else [self.column, self.by]

    def __str__(self) -> str:
        by = None if self.by is None else quote(self.by)
        return call_text(self._name, quote(self.column), self.n, by=by, where=self.where)


class Increase(_OfColumn, name="increase"):
    """`increase(c)` is a counter's growth from its first value in the window, in the order of event time.

    It takes numbers or durations, and a fall counts as a restart from 0. The state grows with the values. A late update
    reads them all again only if they are decimals, negative or not finite. Under `emit="changelog"`, it also does so
    for floats with fractions.
    """


class Merge(_OfColumn, name="merge"):
    """In a later stage, `merge(name)` is an earlier aggregate over all the rows behind the windows that reach it.

    A day's distinct users can thus come from its hours. The earlier aggregate must be one call, and the earlier windows
    must not overlap. Rows of one time that lie in different windows count in the order of their keys, and not of their
    arrival. An aggregate whose state grows keeps it twice while a later stage merges it.
    """


class Collect(_OfColumn, name="collect"):
    """`collect(c)` lists the values by event time, and then by arrival. Its state grows with them."""


def condition_of(aggregate: Aggregate) -> str | None:
    """Return the aggregate's `where`. A user's own aggregate may use an attribute of that name for something else."""
    return aggregate.where if isinstance(aggregate, BuiltIn) else getattr(aggregate, "_only_where", None)


def arguments_of(aggregate: Aggregate) -> tuple[str, ...]:
    """Return the names of the columns, or the texts of the expressions, that the aggregate takes."""
    if isinstance(aggregate, BuiltIn):
        return tuple(aggregate._columns())
    column: Any = aggregate.column
    return () if column is None else (column,) if isinstance(column, str) else tuple(column)
