from engine._kernels.aggregates.accumulate import Accumulator

class BagAccumulator(Accumulator):
    gives_states: bool

class DistinctCount(Accumulator):
    def __init__(self, size: int) -> None: ...

class Collection(Accumulator):
    def __init__(self, size: int) -> None: ...

class Chosen(Accumulator):
    def __init__(self, size: int, highest: bool, by_time: bool, decimal: bool) -> None: ...
