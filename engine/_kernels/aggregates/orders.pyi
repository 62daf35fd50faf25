from enum import IntEnum

from engine._kernels.aggregates.accumulate import Accumulator

class Ordering(IntEnum):
    AS_SIGNED = 0
    AS_UNSIGNED = 1
    AS_REAL = 2
    AS_DECIMAL = 3
    AS_TEXT = 4

class ChosenBy(Accumulator):
    def __init__(self, by_size: int, size: int, ordering: Ordering, highest: bool, n: int | None = None) -> None: ...
