"""These are the watermark strategies. A job takes an object, or its text: `Bounded("5s")` is `"bounded(5s)"`.

Each partition runs its own copy of the strategy. A row's *lag* is the highest event time that its partition has seen,
that row's included, minus the row's own time.

`Percentile`, `LagStddev`, `ByRate` and `Adaptive` estimate their delay from the log. Each gives one answer for one log,
but a later release may estimate better.
"""

from engine._spec.watermarks import (
    Adaptive,
    BehindClock,
    Bounded,
    ByRate,
    Hindsight,
    LagStddev,
    Monotonic,
    Never,
    Percentile,
    Punctuated,
    Strategy,
)

__all__ = [
    "Adaptive",
    "BehindClock",
    "Bounded",
    "ByRate",
    "Hindsight",
    "LagStddev",
    "Monotonic",
    "Never",
    "Percentile",
    "Punctuated",
    "Strategy",
]
