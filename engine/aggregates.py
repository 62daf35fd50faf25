"""These are the aggregates. A job takes an object, or its text: `Sum("amount")` is `"sum(amount)"`.

The first argument is a column, or an expression over the row. It is first tried whole as a column's name, as in
`sum(a-b)`, `sum(5xx)` or `sum("unit price")`, and a saved state keeps that choice. Every aggregate also takes `where=`,
a condition that chooses its rows. What cannot be read or computed in the other rows does not matter.

**Types.** Aggregates take numbers, strings and times unless their description says otherwise. `min`, `max`, `top_k` and
the aggregates of numbers read text as the type that it holds, so the `max` of `9s` and `1m30s` is a duration of 90
seconds. `first`, `last`, `collect` and the first argument of an aggregate with `by` give text as it came.

**Nulls** are skipped, as in SQL. With no values, the counts are 0 and the rest are null. While a column has had no
value at all, a result whose type depends on it has Arrow's null type.

**NaN** propagates through sums, and sorts above all numbers. All NaNs are one distinct value, and so are 0.0 and -0.0.
Float results can differ by rounding between runs, since batch sizes and threads change the order of additions.

**Decimal** results have at most 38 digits, which Polars and DuckDB can read. A result with a longer value is
`decimal256`, and so are all of them if the log's first rows have one.

**State** is one or a few values for each window and key, unless a description says otherwise.
"""

from engine._spec.aggregates import (
    Aggregate,
    ApproxDistinct,
    ApproxPercentile,
    ApproxQuantile,
    Collect,
    Count,
    CountDistinct,
    First,
    Increase,
    Last,
    Max,
    MaxBy,
    Mean,
    Median,
    Merge,
    Min,
    MinBy,
    Quantile,
    Stddev,
    Sum,
    TopK,
    Variance,
)

__all__ = [
    "Aggregate",
    "ApproxDistinct",
    "ApproxPercentile",
    "ApproxQuantile",
    "Collect",
    "Count",
    "CountDistinct",
    "First",
    "Increase",
    "Last",
    "Max",
    "MaxBy",
    "Mean",
    "Median",
    "Merge",
    "Min",
    "MinBy",
    "Quantile",
    "Stddev",
    "Sum",
    "TopK",
    "Variance",
]
