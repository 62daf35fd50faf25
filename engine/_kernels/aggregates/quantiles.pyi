from collections.abc import Sequence

from engine._kernels.aggregates.accumulate import Accumulator

class ExactQuantiles(Accumulator):
    def __init__(self, shares: Sequence[float]) -> None: ...
