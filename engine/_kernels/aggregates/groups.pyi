from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from engine._kernels.aggregates.accumulate import Accumulator

class ReadAs(IntEnum):
    PRESENCE = 0
    WORDS = 1
    REALS = 2
    CELLS = 3
    IDENTITIES = 4

class Lane:
    def __init__(self, read_as: ReadAs, accumulators: Iterable[Accumulator]) -> None: ...

class Groups:
    def __init__(self, key_sizes: Iterable[int], lanes: Iterable[Lane]) -> None: ...
    @property
    def live(self) -> int: ...
    def states_of(self, accumulator: Accumulator) -> list[Any]: ...
    def replace_states(self, accumulator: Accumulator, saved: list[Any]) -> None: ...
