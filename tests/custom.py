"""Aggregates and strategies as users write them."""

from dataclasses import dataclass

import numpy as np

from engine.aggregates import Aggregate
from engine.watermarks import Strategy


class Spread(Aggregate):
    """The highest value less the lowest."""

    def lift(self, values, times):
        return values, values

    def combine(self, states, starts):
        return np.minimum.reduceat(states[0], starts), np.maximum.reduceat(states[1], starts)

    def lower(self, states):
        return states[1] - states[0]


@dataclass(frozen=True)
class CommonestRemainder(Aggregate):
    """Its state has two dimensions."""

    column: str
    modulus: int = 3

    def lift(self, values, times):
        return (np.eye(self.modulus, dtype=np.int64)[values % self.modulus],)

    def combine(self, states, starts):
        return (np.add.reduceat(states[0], starts),)

    def lower(self, states):
        return states[0].argmax(axis=1)


class Trailing(Strategy):
    """Trails by `delay` nanoseconds, but speaks only at every second row. When quiet, it trails the clock."""

    def __init__(self, delay):
        self.delay = np.timedelta64(delay, "ns")
        self.rows = 0

    def watermarks(self, times, clocks):
        numbers = self.rows + np.arange(len(times))
        self.rows += len(times)
        marks = times - self.delay.astype(f"timedelta64[{np.datetime_data(times.dtype)[0]}]")
        marks[numbers % 2 == 0] = np.datetime64("NaT", "s")
        return marks

    def on_clock(self, clock):
        return clock - 3 * self.delay


class WeightedMean(Aggregate):
    def lift(self, values, times):
        prices, weights = (each.astype(np.float64) for each in values)
        return prices * np.abs(weights), np.abs(weights)

    def combine(self, states, starts):
        return tuple(np.add.reduceat(part, starts) for part in states)

    def lower(self, states):
        return states[0] / np.maximum(states[1], 1)
