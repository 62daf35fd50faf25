"""What is computed for each window. Nulls are skipped; with no values, the counts are 0 and the rest null."""

from engine._spec.aggregates import (
    Aggregate,
    ApproxDistinct,
    ApproxQuantile,
    Collect,
    Count,
    CountDistinct,
    First,
    Last,
    Max,
    Mean,
    Min,
    Stddev,
    Sum,
    Variance,
)

__all__ = [
    "Aggregate",
    "ApproxDistinct",
    "ApproxQuantile",
    "Collect",
    "Count",
    "CountDistinct",
    "First",
    "Last",
    "Max",
    "Mean",
    "Min",
    "Stddev",
    "Sum",
    "Variance",
]
