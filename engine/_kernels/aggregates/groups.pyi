from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from engine._kernels.aggregates.accumulate import Accumulator
from engine._kernels.base.columns import Column

class ReadAs(IntEnum):
    PRESENCE = 0
    WORDS = 1
    REALS = 2
    CELLS = 3
    IDENTITIES = 4
    STATES = 5

class SavedStates(Column):
    states: list[Any]

class Lane:
    def __init__(self, read_as: ReadAs, accumulators: Iterable[Accumulator], partner: int = -1) -> None: ...

class Groups:
    def __init__(self, key_sizes: Iterable[int], lanes: Iterable[Lane]) -> None: ...
    @property
    def live(self) -> int: ...
    def states_of(self, accumulator: Accumulator) -> list[Any]: ...
    def replace_states(self, accumulator: Accumulator, saved: list[Any]) -> None: ...
