"""Watermark strategies. Each partition runs its own copy.

M is the highest event time that a partition has seen, and a row's lag is M (that row included) minus its time.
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
