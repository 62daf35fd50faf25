from engine._kernels.aggregates.accumulate import Accumulator

class CounterReadings(Accumulator):
    def __init__(self, real: bool, saves_words: bool, may_round: bool) -> None: ...
