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
        """Return one state for each row, given the values and the event times of the rows that have no null."""
        raise NotImplementedError

    def combine(self, states: tuple[NDArray[Any], ...], starts: NDArray[np.intp]) -> tuple[NDArray[Any], ...]:
        """Merge each run of states that begins at one of `starts` into one, as `np.add.reduceat` does.

        States meet in any order and grouping, so merging must be associative and commutative.
        """
        raise NotImplementedError

    def lower(self, states: tuple[NDArray[Any], ...]) -> "NDArray[Any] | Array":
        """Return the result for each state."""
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
    """The number of rows or, given a column, of its values that are not null."""

    column: str | None = None


@dataclass(frozen=True, repr=False)
class _OfColumn(BuiltIn):
    column: str


class Sum(_OfColumn, name="sum"):
    """The sum, which is exact for integers and decimals."""


class Min(_OfColumn, name="min"):
    """The lowest value."""


class Max(_OfColumn, name="max"):
    """The highest value. NaN sorts above all numbers."""


class Mean(_OfColumn, name="mean"):
    """The arithmetic mean."""


class Variance(_OfColumn, name="variance"):
    """The variance of a sample, which is null for fewer than two values."""


class Stddev(_OfColumn, name="stddev"):
    """The standard deviation of a sample, which is null for fewer than two values."""


class First(_OfColumn, name="first"):
    """The earliest value by event time, then by arrival."""


class Last(_OfColumn, name="last"):
    """The latest value by event time, then by arrival."""


class CountDistinct(_OfColumn, name="count_distinct"):
    """The exact number of distinct values."""


class ApproxDistinct(_OfColumn, name="approx_distinct"):
    """The number of distinct values, in bounded memory, with a standard error of about 0.8 %."""


@dataclass(frozen=True, init=False, repr=False)
class _OfShare(_OfColumn):
    q: float

    def __init__(self, column: str, q: float | str, *, where: str | None = None) -> None:
        set_attributes(self, column=column, q=parse_share(q, f"The q of {self._name}()"), where=where)
        self.__post_init__()


class ApproxQuantile(_OfShare, name="approx_quantile"):
    """Another name for `ApproxPercentile`: within 1 % of the value at rank `ceil(q * n)`, counted from 1."""


class ApproxPercentile(_OfShare, name="approx_percentile"):
    """Within 1 % of the value at rank `ceil(q * n)` among the n sorted values, counted from 1."""


class Quantile(_OfShare, name="quantile"):
    """The exact quantile, interpolated linearly between two values."""


class Median(_OfColumn, name="median"):
    """The exact quantile 0.5."""

    q: ClassVar[float] = 0.5


@dataclass(frozen=True, repr=False)
class _OfPair(_OfColumn):
    by: str

    def _columns(self) -> list[Any]:
        return [self.column, self.by]


class MinBy(_OfPair, name="min_by"):
    """The value in the row with the lowest `by`. Ties go to the earlier event time, then to the earlier arrival."""


class MaxBy(_OfPair, name="max_by"):
    """The value in the row with the highest `by`. Ties go to the earlier event time, then to the earlier arrival."""


@dataclass(frozen=True, init=False, repr=False)
class TopK(_OfColumn, name="top_k"):
    """A list of the `n` highest values or, with `by`, of the values in the `n` rows with the highest `by`.

    The highest comes first. Ties go to the earlier event time, then to the earlier arrival.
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
    """A counter's growth within the window, in the order of event time. A fall is a restart from 0."""


class Merge(_OfColumn, name="merge"):
    """In `then`, the earlier stage's aggregate of this name, taken over the rows of all the windows that arrive."""


class Collect(_OfColumn, name="collect"):
    """The values as a list, by event time and then by arrival."""


def condition_of(aggregate: Aggregate) -> str | None:
    """Return the aggregate's `where`. A user's own aggregate may use an attribute of that name for something else."""
    return aggregate.where if isinstance(aggregate, BuiltIn) else getattr(aggregate, "_only_where", None)


def arguments_of(aggregate: Aggregate) -> tuple[str, ...]:
    """Return the names of the columns, or the texts of the expressions, that the aggregate takes."""
    if isinstance(aggregate, BuiltIn):
        return tuple(aggregate._columns())
    column: Any = aggregate.column
    return () if column is None else (column,) if isinstance(column, str) else tuple(column)
