from engine._kernels.aggregates.accumulate import Accumulator

class DistinctWordCount(Accumulator):
    def __init__(self, source: str) -> None: ...
