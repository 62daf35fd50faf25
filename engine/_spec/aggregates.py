"""The classes behind `engine.aggregates`, and the reading of their text."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from engine._arrow.types import Array
from engine._errors import JobError
from engine._spec.attributes import set_attributes, stable_text
from engine._spec.grammar import call_text, column_name, parse_call, quote
from engine._spec.quantities import number_text, parse_share, show


class Aggregate:
    """The base of all aggregates. To write your own, subclass it and override `lift`, `combine` and `lower`.

    A state is one row across a tuple of arrays, each of one or two dimensions. The engine keeps the states, saves
    them in snapshots, and gives null for a window with no values. It learns the types by calling the three methods
    on one sample value.
    """

    column: str | None

    def __init__(self, column: str) -> None:
        self.column = column

    def lift(self, values: NDArray[Any], times: NDArray[np.datetime64]) -> tuple[NDArray[Any], ...]:
        """One state for each row, given the column's values that are not null and their event times."""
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


@dataclass(frozen=True, repr=False)
class Count(Aggregate):
    """The number of rows or, given a column, of its values that are not null."""

    _name: ClassVar[str] = "count"
    column: str | None = None

    def __post_init__(self) -> None:
        if self.column is not None:
            column_name(self.column, "The argument of count()")

    def __str__(self) -> str:
        return call_text(self._name, self.column and quote(self.column))


@dataclass(frozen=True, repr=False)
class _OfColumn(Aggregate):
    _name: ClassVar[str]
    column: str

    def __post_init__(self) -> None:
        column_name(self.column, f"The argument of {self._name}()")

    def __str__(self) -> str:
        return call_text(self._name, quote(self.column))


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
class ApproxQuantile(_OfColumn):
    """Within 1 % of the value at rank `floor(q * (n - 1))` among the n sorted values."""

    _name = "approx_quantile"
    q: float

    def __init__(self, column: str, q: float | str) -> None:
        set_attributes(self, column=column, q=parse_share(q, "The q of approx_quantile()"))
        self.__post_init__()

    def __str__(self) -> str:
        return call_text(self._name, quote(self.column), number_text(self.q))


@dataclass(frozen=True, repr=False)
class Collect(_OfColumn):
    """The values as a list, by event time and then by arrival."""

    _name = "collect"


_KINDS: dict[str, type[Aggregate]] = {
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
    "collect": Collect,
}


_ELSEWHERE = {
    name: advice
    for names, advice in {
        "avg average": "the average is called mean, as in mean(amount)",
        "median approx_median": "for the median, use approx_quantile(amount, 0.5)",
        "quantile percentile approx_percentile": "use approx_quantile, with a share: approx_quantile(amount, 0.99)",
        "count_if countif sum_if sumif": "compute the condition in columns, as in failed='status >= 500', and sum that",
        "n_unique nunique distinct": "use count_distinct, as in count_distinct(user)",
        "min_by max_by arg_min arg_max": "first and last give a column's value at the earliest and the latest time",
    }.items()
    for name in names.split()
}
"""Other tools' names, whose nearest in spelling here would give another answer."""


def parse_aggregate(value: object) -> Aggregate:
    if isinstance(value, str):
        if advice := _ELSEWHERE.get(value.partition("(")[0].strip().lower()):
            raise JobError(f"Cannot read the aggregate {show(value)}: {advice}.")
        return parse_call(value, "aggregate", _KINDS, "sum(amount)")
    if not isinstance(value, Aggregate):
        raise JobError(f"{show(value)} is not an aggregate. Give text such as 'sum(amount)', or an Aggregate instance.")
    kind = type(value)
    own = [getattr(kind, method) is not getattr(Aggregate, method) for method in ("lift", "combine", "lower")]
    built_in = isinstance(value, tuple(_KINDS.values()))
    if any(own) if built_in else not all(own):
        raise JobError(f"{kind.__name__} must subclass Aggregate itself, and override lift, combine and lower.")
    if not built_in:
        column_name(getattr(value, "column", None), f"{kind.__name__}.column")
    return value
