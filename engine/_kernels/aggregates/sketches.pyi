from engine._kernels.aggregates.accumulate import Accumulator

class HyperLogLog(Accumulator):
    def __init__(self, hash_version: int) -> None: ...

class RoundedQuantile(Accumulator):
    def __init__(self, q: float) -> None: ...
